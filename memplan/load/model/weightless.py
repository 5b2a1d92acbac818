"""Builds a model whose large variables take no memory, for the commands that never use their values."""

import contextlib
import math
import mmap
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import keras
import numpy as np
import tensorflow as tf

from memplan.load.private.variables import KerasVariable
from memplan.sizes import MIB

_LEAST_BYTES = MIB
_REAL_BYTES = 256 * MIB  # so that the code of an ordinary model sees the values that it always does
_WRITERS = (
    (keras.Model, ("save", "save_weights", "export")),
    (keras.saving, ("save_model", "save_weights")),
    (tf.train.Checkpoint, ("save", "write")),
    (tf.train.CheckpointManager, ("save",)),
    (tf.saved_model, ("save",)),
)


class ValuesNeeded(BaseException):
    """The model's code reads or saves a value that was left out. Its own handlers must not catch this."""


class Weightless:
    """In its context, all large Keras variables but the first few get zeros, whatever is loaded."""

    def __init__(self, on_needed: Callable[[], None] | None = None) -> None:
        """`on_needed` takes the place of raising `ValuesNeeded`."""
        self._on_needed = on_needed
        self._real_bytes = 0
        self._emptied: dict[int, Any] = {}  # by identity

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        create, assign = KerasVariable.__init__, KerasVariable.assign

        def create_empty(
            variable: Any, initializer: Any, shape: Any = None, dtype: Any = None, *args: Any, **options: Any
        ) -> None:
            size_bytes = _float_bytes(shape, dtype or keras.config.floatx())
            self._real_bytes += size_bytes
            if callable(initializer) and size_bytes >= _LEAST_BYTES and self._real_bytes > _REAL_BYTES:
                self._emptied[id(variable)], initializer = variable, untouched_zeros
            create(variable, initializer, shape, dtype, *args, **options)

        def assign_nothing(variable: Any, value: Any) -> Any:
            is_dropped = id(variable) in self._emptied and getattr(value, "shape", None) == variable.shape
            return variable.value if is_dropped and tf.executing_eagerly() else assign(variable, value)

        with contextlib.ExitStack() as stack:
            stack.enter_context(
                mock.patch.multiple(KerasVariable, __init__=create_empty, assign=assign_nothing)
            )
            for name in ("numpy", "__array__"):
                stack.enter_context(
                    self._guarded(KerasVariable, name, lambda own, *_: id(own) in self._emptied)
                )
            for owner, names in _WRITERS:
                for name in (name for name in names if hasattr(owner, name)):
                    stack.enter_context(self._guarded(owner, name, lambda *_: bool(self._emptied)))
            yield

    def _guarded(self, owner: Any, name: str, needs_values: Callable[..., bool]) -> Any:
        original = getattr(owner, name)

        def guarded(*args: Any, **kwargs: Any) -> Any:
            if needs_values(*args):
                if self._on_needed is not None:
                    self._on_needed()
                raise ValuesNeeded
            return original(*args, **kwargs)

        return mock.patch.object(owner, name, guarded)


def untouched_state() -> Any:
    """Returns a context in which a new optimizer's large zeros take no memory until it trains."""
    zeros = keras.initializers.Zeros.__call__

    def lazily(initializer: Any, shape: Any, dtype: Any = None) -> Any:
        is_large = _float_bytes(shape, dtype) >= _LEAST_BYTES
        return untouched_zeros(shape, dtype) if is_large else zeros(initializer, shape, dtype)

    return mock.patch.object(keras.initializers.Zeros, "__call__", lazily)


def _float_bytes(shape: Any, dtype: Any) -> int:
    is_float = str(getattr(dtype, "name", dtype)) in ("float16", "bfloat16", "float32", "float64")
    if not (is_float and isinstance(shape, Sequence | tf.TensorShape)):
        return 0
    return int(math.prod(size or 0 for size in shape) * tf.as_dtype(dtype).size)


def untouched_zeros(shape: Sequence[int], dtype: Any) -> Any:
    """Returns zeros on pages that the system supplies only once they are written."""
    dtype = tf.as_dtype(dtype)
    if not tf.executing_eagerly():
        return tf.zeros(shape, dtype)
    pages = mmap.mmap(-1, math.prod(shape) * dtype.size, mmap.MAP_PRIVATE)
    words = np.frombuffer(pages, f"int{8 * dtype.size}").reshape(tuple(shape))
    with tf.device("CPU:0"):
        return tf.bitcast(tf.experimental.dlpack.from_dlpack(words.__dlpack__()), dtype)
