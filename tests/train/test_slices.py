"""A step in slices computes what the whole step does, dropout's masks included."""

import math

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from keras import layers

from memplan.analyze.devices.device import find_device
from memplan.analyze.devices.target import Target
from memplan.analyze.graph.variant import SLICES, Variant
from memplan.analyze.kernels.memory import buffer_owners
from memplan.analyze.search.goal import Goal
from memplan.analyze.search.planner import Planner
from memplan.analyze.simulate.inner_requests import inner_requests
from memplan.analyze.simulate.predictor import Predictor
from memplan.analyze.slices.spans import elements
from memplan.load.capture import positions
from memplan.load.capture.function import capture_step
from memplan.load.trace_file import allocations, fullest_allocator
from memplan.pipeline.stages import Pipeline
from memplan.train.measure import profiler

pytestmark = pytest.mark.slow

CPU = "/job:localhost/replica:0/task:0/device:CPU:0"
WIDTH, WORDS = 8, 200


def sliced(function, arguments, most_elements, xla=False):
    """Returns the step in slices as a function, and its graph."""
    trace = tf.function(function, jit_compile=xla or None).get_concrete_function(*arguments)
    whole = Pipeline(capture_step(trace, [CPU]), Target.whole(find_device("cpu")))
    plans = whole.plans.of(Variant(slice_elements=most_elements))
    if plans is None:
        return None, whole.graph
    plan = plans.from_order("plain", plans.planner.order(plans.planner.keeping_all()).tolist(), [])
    return whole.running(plan).lower(plan), plans.graph


def largest_made(graph):
    owners = ((at, graph.tensors[at]) for at in buffer_owners(graph))
    return max(
        elements(graph, at) for at, each in owners if each.resident is None and each.dtype != "variant"
    )


def transformer(length, dropout, precision=None):
    keras.utils.set_random_seed(0)
    tokens = keras.Input((length,), dtype="int32")
    x = layers.Embedding(WORDS, WIDTH, dtype=precision)(tokens)
    attention = layers.MultiHeadAttention(2, WIDTH // 2, dropout=dropout, dtype=precision, seed=1)
    x = x + attention(x, x, use_causal_mask=True)
    x = x + layers.Dense(WIDTH, dtype=precision)(layers.Dense(16 * WIDTH, "gelu", dtype=precision)(x))
    model = keras.Model(tokens, layers.Dense(WORDS, dtype="float32")(x))
    model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True), metrics=["accuracy"])
    model.optimizer.build(model.trainable_weights)
    model.optimizer.learning_rate = 1.0
    return model


@pytest.mark.parametrize(
    ("batch", "length", "dropout", "precision", "xla"),
    [
        pytest.param(1, 64, 0.5, None, False, marks=pytest.mark.every_version),
        pytest.param(2, 64, 0.5, None, True, marks=pytest.mark.every_version),
        (3, 67, 0.0, None, False),  # no number of slices divides the length
        (2, 64, 0.5, "mixed_bfloat16", False),
    ],
)
def test_a_transformer_trains_unchanged_with_no_large_tensor(batch, length, dropout, precision, xla):
    reference, model = transformer(length, dropout, precision), transformer(length, dropout, precision)
    data = tuple(tf.constant(np.random.default_rng(0).integers(WORDS, size=(2, batch, length)), tf.int32))
    most_elements = max(batch * length * WIDTH, WORDS * WIDTH)
    step, graph = sliced(model.train_step, [data], most_elements, xla)
    # Attention and the wide layer each run in both passes, and the head runs once with its gradients.
    assert graph.transforms[-1].regions == 5
    assert largest_made(graph) <= max(most_elements, length**2)
    plain = tf.function(reference.train_step, jit_compile=xla or None)
    tolerance = 1e-2 if precision else 1e-5
    for _ in range(3):
        logs, expected = step(data), plain(data)
        for name, value in expected.items():
            np.testing.assert_allclose(logs[name], value, rtol=tolerance)
    for weight, other in zip(model.get_weights(), reference.get_weights(), strict=True):
        np.testing.assert_allclose(weight, other, atol=tolerance)


@pytest.mark.parametrize("xla", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_a_slice_draws_the_numbers_of_the_whole_tensor(dtype, xla):
    def pick(columns, seed):
        noise = tf.random.stateless_uniform((3, 50, 64), seed, dtype=dtype)
        return tf.reduce_max(tf.cast(noise, tf.float32) * columns, axis=-1)

    arguments = tf.one_hot(tf.range(50), 64), tf.constant([1, 2])
    step, graph = sliced(pick, arguments, 3 * 64 * 7, xla)
    assert largest_made(graph) < 3 * 50 * 64 / 4
    np.testing.assert_array_equal(step(*arguments), tf.function(pick, jit_compile=xla or None)(*arguments))


OPS = {
    "tanh": tf.tanh,
    "softmax": tf.nn.softmax,
    "softmax down": lambda x: tf.nn.softmax(x, axis=1),
    "transpose": lambda x: tf.transpose(x, (0, 2, 1)),
    "square": lambda x: x * x,
    "symmetric": lambda x: x + tf.transpose(x, (0, 2, 1)),
    "center rows": lambda x: x - tf.reduce_mean(x, axis=2, keepdims=True),
    "center batch": lambda x: x - tf.reduce_mean(x, axis=0),
    "share of all": lambda x: x / tf.reduce_sum(x * x),
    "less its most": lambda x: x - tf.reduce_max(x, axis=1, keepdims=True),
    "merged": lambda x: tf.reshape(tf.sigmoid(tf.reshape(x, (-1, x.shape[2]))), x.shape),
    "flat": lambda x: tf.reshape(tf.sin(tf.reshape(x, (x.shape[0], -1))), x.shape),
    "dropout": lambda x: tf.nn.experimental.stateless_dropout(x, 0.5, seed=[1, 2]),
    "running sum": lambda x: tf.cumsum(x, axis=2),
    "joined": lambda x: tf.reduce_sum(tf.concat([x[..., None], tf.cos(x)[..., None]], -1), -1),
    "shifted": lambda x: tf.pad(x[:, :, :-1], [(0, 0), (0, 0), (1, 0)]),
    "tiled": lambda x: x * tf.tile(tf.reduce_sum(x, 1, keepdims=True), (1, x.shape[1], 1)),
}


@settings(max_examples=25, derandomize=True, deadline=None, phases=[Phase.generate])
@given(
    names=st.lists(st.sampled_from(sorted(OPS)), min_size=1, max_size=4),
    batch=st.sampled_from([1, 2, 5]),
    length=st.sampled_from([24, 29]),
    uses_einsum=st.booleans(),
)
def test_random_steps_give_the_same_loss_and_gradients(names, batch, length, uses_einsum):
    def step(left, right, values):
        with tf.GradientTape() as tape:
            tape.watch([left, right, values])
            x = tf.einsum("...id,jd->...ij", left, right) if uses_einsum else left @ tf.transpose(right)
            for name in names:
                x = OPS[name](x)
            loss = tf.reduce_mean(tf.sin(x @ values))
        return loss, tape.gradient(loss, [left, right, values])

    random = np.random.default_rng(0)
    shapes = (batch, length, 2), (length, 2), (batch, length, 2)
    arguments = [tf.constant(random.normal(0, 0.5, shape), tf.float32) for shape in shapes]
    function, graph = sliced(step, arguments, batch * length * 4)
    if function is None:
        assert set(names) - {"tanh", "softmax", "transpose", "square", "center rows", "merged"}
        return
    assert any(SLICES in op.attrs for op in graph.ops)
    for found, expected in zip(*map(tf.nest.flatten, (function(*arguments), step(*arguments))), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-4 * np.abs(expected).max())


IMAGE_OPS = {
    "conv": lambda x, w: tf.nn.relu(tf.nn.bias_add(tf.nn.conv2d(x, w[:3, :3], 1, "SAME"), w[0, 0, 0])),
    "even": lambda x, w: tf.tanh(tf.nn.conv2d(x, w[:2, :4], 1, "SAME")),
    "depthwise": lambda x, w: tf.nn.depthwise_conv2d(x, w[:3, :3, :, :1], [1] * 4, "SAME"),
    "transposed": lambda x, w: tf.nn.conv2d_transpose(x, w[:3, :2], x.shape, 1, "SAME"),
    "dropout": lambda x, _: tf.nn.experimental.stateless_dropout(x, 0.5, seed=[1, 2]),
    "joined": lambda x, w: tf.nn.conv2d(
        tf.concat([x, tf.cos(x)], -1), tf.tile(w[:1, :3], (1, 1, 2, 1)), 1, "SAME"
    ),
}
LAST_OPS = {
    "max": lambda x, _: tf.nn.max_pool2d(x, 2, 2, "VALID"),
    "mean": lambda x, _: tf.nn.avg_pool2d(x, 2, 2, "SAME"),
    "strided": lambda x, w: tf.nn.conv2d(x, w[:3, :3], 2, "SAME"),
}


@settings(max_examples=7, derandomize=True, deadline=None, phases=[Phase.generate])
@given(
    names=st.lists(st.sampled_from(sorted(IMAGE_OPS)), min_size=1, max_size=2),
    last=st.sampled_from(sorted(LAST_OPS)),
    shape=st.sampled_from([(1, 128, 6), (1, 6, 134), (2, 94, 4), (8, 6, 6)]),
    xla=st.sampled_from([False, False, True]),
)
def test_random_convolutions_give_the_same_in_tiles(names, last, shape, xla):
    def step(image, first, weights):
        with tf.GradientTape() as tape:
            tape.watch([image, first, weights])
            x = tf.sin(tf.nn.conv2d(image, first, 1, "SAME"))
            for name in names:
                x = IMAGE_OPS[name](x, weights)
            loss = tf.reduce_sum(tf.sin(tf.cumsum(LAST_OPS[last](x, weights))))
        return loss, tape.gradient(loss, [image, first, weights], unconnected_gradients="zero")

    random = np.random.default_rng(0)
    shapes = (*shape, 1), (3, 3, 1, 4), (4, 4, 4, 4)
    arguments = [tf.constant(random.normal(0, 0.3, each), tf.float32) for each in shapes]
    function, graph = sliced(step, arguments, math.prod(shape), xla)
    assert largest_made(graph) < 4 * math.prod(shape)
    for found, expected in zip(*map(tf.nest.flatten, (function(*arguments), step(*arguments))), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-4 * np.abs(expected).max())


@pytest.mark.parametrize("shape", [(1, 50), (50,), (40, 50)])
def test_labels_may_be_one_row_for_all(shape):
    def loss(x, weights, labels):
        return tf.raw_ops.SoftmaxCrossEntropyWithLogits(features=x @ weights, labels=labels)[0]

    arguments = [tf.random.stateless_uniform(each, [1, 2]) for each in ((40, 2), (2, 50), shape)]
    np.testing.assert_allclose(sliced(loss, arguments, 400)[0](*arguments), loss(*arguments), rtol=1e-5)


def test_a_long_causal_mask_is_computed_in_slices_too(monkeypatch):
    monkeypatch.setattr(positions, "_MOST_FOLDED_ELEMENTS", 0)
    reference, model = transformer(64, 0.5), transformer(64, 0.5)
    data = (tf.constant(np.random.default_rng(0).integers(WORDS, size=(1, 64)), tf.int32),) * 2
    step, graph = sliced(model.train_step, [data], WORDS * WIDTH)
    assert "Cumsum" not in {op.type for op in graph.ops}
    np.testing.assert_allclose(step(data)["loss"], tf.function(reference.train_step)(data)["loss"], rtol=1e-5)


def test_the_search_slices_only_what_it_may_and_counts_the_time():
    def step(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            loss = tf.reduce_sum(tf.cumsum(tf.nn.softmax(x @ tf.transpose(x)) @ x) ** 2)
        return tape.gradient(loss, x)

    trace = tf.function(step).get_concrete_function(tf.TensorSpec((4096, 16)))
    plans = Pipeline(capture_step(trace, [CPU]), Target.whole(find_device("cpu"))).plans
    matrix_bytes = 4096 * 4096 * 4
    plan = plans.quickly(Goal(matrix_bytes), None).prediction
    assert plan.required_bytes <= matrix_bytes
    assert 0.1 < plan.compute_overhead < 1  # the backward pass computes the scores again
    for goal in (Goal(matrix_bytes, may_split=False), Goal(matrix_bytes, max_overhead=0.01)):
        assert plans.quickly(goal, None).prediction.required_bytes > matrix_bytes


def test_a_sliced_step_makes_the_large_requests_that_are_simulated():
    """One more or less moves every later tensor in the heap, though the tensors' peak is the same."""

    def step(x, weights, labels):
        with tf.GradientTape() as tape:
            tape.watch([x, weights])
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, x @ weights))
        return [tf.reduce_sum(tf.sin(each)) for each in tape.gradient(loss, [x, weights])]

    arguments = tf.ones((1200, 96)), tf.ones((96, 1000)), tf.zeros(1200, tf.int32)
    function, graph = sliced(step, arguments, 200 * 1000)
    function(*arguments)
    records = fullest_allocator(allocations(profiler.profile(lambda: function(*arguments))))
    predictor = Predictor(graph, find_device("cpu"))
    timeline = predictor.predict(Planner(predictor).order(Planner(predictor).keeping_all())).timeline
    made = zip(timeline.events, timeline.event_runs, strict=True)
    outer = [timeline.sizes_bytes[e] for e, run in made if min(e, run) >= 0 and timeline.tensors[e] >= 0]
    gradient_bytes = 96 * 1000 * 4
    (loop,) = (op for op in graph.ops if SLICES in op.attrs)
    inner = inner_requests(graph, loop, predictor.device).sizes_bytes.tolist()
    # Outside the loop, the timeline also shows the list that holds the sum.
    expected = inner.count(gradient_bytes) + outer.count(gradient_bytes) - 1
    assert (
        sum(each.chunk_bytes > 0 and each.requested_bytes == gradient_bytes for each in records) == expected
    )
