"""Buckets, shards, and which optimizers can have them."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from memplan.load.replicas.reduction import buckets
from memplan.load.replicas.shardable import why_not_shardable
from memplan.load.replicas.shards import Shards
from memplan.sizes import KIB, MIB


def test_small_neighbors_of_one_dtype_share_a_bucket_and_a_large_tensor_goes_alone():
    small = 400 * KIB, "float32"
    tensors = [small, (14 * MIB, "float32"), small, (8, "int64"), small, (None, "float32"), small]
    assert buckets(tensors) == [[0, 2], [1], [3], [4, 6], [5]]


@pytest.mark.parametrize("shape", [(256, 64), (301, 64), (3, 3, 65, 33), (5, 7001), (20001,)])
@pytest.mark.parametrize("count", [2, 3, 8])
def test_shards_join_to_the_whole_and_take_little_more(shape, count):
    shards, whole = Shards.of(shape, count), np.random.default_rng(0).normal(size=shape).astype("f")
    cut = [shards.cut(tf.constant(whole), tf.constant(rank, tf.int64)) for rank in range(count)]
    np.testing.assert_array_equal(cut, shards.split_array(whole))
    np.testing.assert_array_equal(shards.whole(tf.concat(cut, 0)), whole)
    np.testing.assert_array_equal(shards.join_arrays(cut), whole)
    assert np.size(cut) <= 1.07 * whole.size

    rows = tf.IndexedSlices(tf.constant(whole[[0, 2, 2]]), tf.constant([0, 2, 2]), tf.constant(shape))
    sparse = [tf.convert_to_tensor(shards.cut(rows, tf.constant(rank, tf.int64))) for rank in range(count)]
    np.testing.assert_array_equal(shards.join_arrays(sparse), tf.convert_to_tensor(rows))


@pytest.mark.every_version
@pytest.mark.parametrize(
    "name", ["Adam", "AdamW", "Adamax", "Adagrad", "Adadelta", "RMSprop", "Nadam", "Lion"]
)
def test_elementwise_optimizers_can_be_sharded(name):
    assert why_not_shardable(getattr(keras.optimizers, name)()) is None


@pytest.mark.parametrize("name", ["Adafactor", "Ftrl", "Lamb", "Muon"])
def test_optimizers_that_read_the_weight_or_a_whole_tensor_cannot(name):
    assert f"update of {name}" in why_not_shardable(getattr(keras.optimizers, name)())
