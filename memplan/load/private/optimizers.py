"""Wraps the private parts of Keras's optimizers and of their variables."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial, wraps
from typing import Any
from unittest import mock

import keras
import tensorflow as tf

from memplan.load.private.members import member, overwrite, patched
from memplan.load.private.strategies import outside_any_strategy


def known_weights(optimizer: Any) -> list[Any]:
    """Returns the weights that the optimizer was built for, which `apply` updates if it is given none."""
    return list(member(getattr(optimizer, "inner_optimizer", optimizer), "_trainable_variables"))


def strategy_of(optimizer: Any) -> Any:
    return member(optimizer, "_distribution_strategy")


def is_mirrored(strategy: Any) -> bool:
    return isinstance(strategy, tf.distribute.MirroredStrategy | tf.distribute.MultiWorkerMirroredStrategy)


class Hooks:
    """Replaces methods of single objects, past Keras's tracking of attributes."""

    def __init__(self) -> None:
        self._replaced: list[tuple[Any, str]] = []

    def wrap(self, owner: Any, name: str, hook: Callable[..., Any]) -> None:
        """The hook gets the class's method, and then that method's arguments."""
        member(type(owner), name)

        def method(*args: Any, **kwargs: Any) -> Any:
            return hook(partial(getattr(type(owner), name), owner), *args, **kwargs)

        vars(owner)[name] = tf.autograph.experimental.do_not_convert(method)
        self._replaced.append((owner, name))

    def remove(self) -> None:
        for owner, name in self._replaced:
            vars(owner).pop(name, None)


def before_tracking(optimizer: Any, action: Callable[[Any], None]) -> Any:
    """Returns a context in which `action` gets each new variable before the optimizer lists it."""
    track = member(type(optimizer), "_track_variable")

    def act_and_track(owner: Any, variable: Any) -> None:
        action(variable)
        track(owner, variable)

    return patched(type(optimizer), _track_variable=act_and_track)


@contextlib.contextmanager
def before_build_and_apply(action: Callable[[Any, bool], None]) -> Iterator[None]:
    """Calls `action` with each optimizer that is about to be built, or with True, to be applied."""

    def preceded(method: Any, is_applied: bool) -> Any:
        @wraps(method)
        def call(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
            action(optimizer, is_applied)
            return method(optimizer, *args, **kwargs)

        return tf.autograph.experimental.do_not_convert(call)

    base, scaled = keras.optimizers.Optimizer, keras.optimizers.LossScaleOptimizer
    with contextlib.ExitStack() as stack:
        for kind, name in ((base, "build"), (base, "apply"), (scaled, "apply")):
            stack.enter_context(mock.patch.object(kind, name, preceded(getattr(kind, name), name == "apply")))
        yield


def replace_value(variable: Any, strategy: Any, shape: Sequence[int]) -> None:
    """Gives a mirrored Keras variable zeros of another shape. An earlier trace with it then fails."""
    for part in variable.value.values:
        with tf.device(part.device):
            tf.raw_ops.DestroyResourceOp(resource=part.handle)
    with outside_any_strategy(), strategy.scope():
        value = tf.Variable(lambda: tf.zeros(shape, variable.dtype), trainable=False, name=variable.name)
    overwrite(variable, _value=value, _shape=tuple(shape), _ndim=len(shape))


class CheckpointedByValue:
    """Makes `tf.train.Checkpoint` save a Keras variable through its `numpy` and `assign`."""

    numpy: Callable[..., Any]
    assign: Callable[..., Any]

    def _serialize_to_tensors(self) -> dict[str, Any]:
        with tf.init_scope(), tf.device("CPU:0"):
            return {"VARIABLE_VALUE": tf.constant(self.numpy())}

    def _restore_from_tensors(self, restored_tensors: dict[str, Any]) -> None:
        self.assign(restored_tensors["VARIABLE_VALUE"])
