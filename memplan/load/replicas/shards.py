"""Cuts a weight's gradient and state into one equal shard for each replica."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import tensorflow as tf

LEAST_ELEMENTS = 1 << 14  # a smaller weight is not worth an all-gather
_LEAST_ROWS = 16  # in a shard, where padding to whole rows costs little


@dataclass(frozen=True)
class Shards:
    """The weight is seen as a matrix, padded with zeros to a multiple of `count` rows."""

    shape: tuple[int, ...]
    count: int

    @classmethod
    def of(cls, shape: Sequence[int], count: int) -> Self | None:
        """Returns None for a weight that every replica updates whole."""
        is_large = count > 1 and math.prod(shape) >= max(LEAST_ELEMENTS, 2 * count)
        return cls(tuple(shape), count) if is_large else None

    @property
    def columns(self) -> int:
        rows = math.prod(self.shape[:-1])
        return self.shape[-1] if rows % self.count == 0 or rows >= _LEAST_ROWS * self.count else 1

    @property
    def rows(self) -> int:
        return math.prod(self.shape) // self.columns

    @property
    def shard_shape(self) -> tuple[int, int]:
        return math.ceil(self.rows / self.count), self.columns

    @property
    def _padding(self) -> list[tuple[int, int]]:
        return [(0, -self.rows % self.count), (0, 0)]

    def cut(self, whole: Any, rank: Any) -> Any:
        """Copies one shard out, since a view would keep the whole."""
        if isinstance(whole, tf.IndexedSlices):
            return self._cut_rows(whole, rank)
        matrix = tf.reshape(whole, (self.rows, self.columns))
        padded = tf.pad(matrix, self._padding) if self.rows % self.count else matrix
        return tf.gather(tf.reshape(padded, (self.count, *self.shard_shape)), rank)

    def _cut_rows(self, whole: Any, rank: Any) -> Any:
        """Zeroes the rows of the other shards. It stays sparse, since Keras squares each row alone."""
        rows, per_index = self.shard_shape[0], self.rows // self.shape[0]
        offsets = tf.range(per_index, dtype=tf.int64) - rank * rows
        indices = tf.reshape(tf.cast(whole.indices, tf.int64)[:, None] * per_index + offsets, [-1])
        is_own = (indices >= 0) & (indices < rows)
        values = tf.reshape(whole.values, (-1, self.columns))
        return tf.IndexedSlices(
            tf.where(is_own[:, None], values, tf.zeros((), values.dtype)),
            tf.where(is_own, indices, tf.zeros((), tf.int64)),
            tf.constant(self.shard_shape),
        )

    def whole(self, gathered: Any) -> Any:
        """Takes all the shards, one below the other."""
        matrix = tf.slice(gathered, (0, 0), (self.rows, self.columns)) if self.rows % self.count else gathered
        return tf.reshape(matrix, self.shape)

    def split_array(self, whole: Any) -> list[Any]:
        return np.split(np.pad(np.reshape(whole, (self.rows, self.columns)), self._padding), self.count)

    def join_arrays(self, shards: Sequence[Any]) -> Any:
        return np.concatenate(shards)[: self.rows].reshape(self.shape)
