"""Wraps the private parts of Keras's `compile` and `compute_loss`."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import keras
import tensorflow as tf

from memplan import versions
from memplan.load.private.members import member
from memplan.load.private.strategies import spans_workers

_FIRST_KERAS_WITH_LOSS_HOOK = (3, 8)  # earlier ones widen each term themselves, and share out none


def compile_arguments(model: Any) -> dict[str, Any]:
    """Returns the objects that `compile` was given. `get_compile_config` only has their serialised form."""
    return dict(member(model, "_compile_config").config) if model.compiled else {}


def compute_loss(
    model: Any, inputs: Any, labels: Any, outputs: Any, training: bool, sample_weights: Any = None
) -> Any:
    """Returns one replica's share of the loss. As in `fit`, an override need not take `training`."""
    labels = labels if tf.nest.flatten(labels) else None
    loss = member(model, "_compute_loss")(
        x=inputs, y=labels, y_pred=outputs, sample_weight=sample_weights, training=training
    )
    replicas = tf.distribute.get_strategy().num_replicas_in_sync
    is_own = type(model).compute_loss is not keras.Model.compute_loss
    # An older Keras gives each replica its whole mean, and the summed gradients would grow with the replicas.
    is_whole = not (is_own or versions.release("keras") >= _FIRST_KERAS_WITH_LOSS_HOOK)
    return loss / replicas if is_whole and replicas > 1 else loss


def add_losses_in_float32(model: Any) -> None:
    """Makes `compute_loss` widen each 16-bit term of `add_loss`, which Keras cannot add to the others."""
    if versions.release("keras") < _FIRST_KERAS_WITH_LOSS_HOOK:
        return
    aggregate = member(type(model), "_aggregate_additional_loss")
    vars(model)["_aggregate_additional_loss"] = lambda loss: aggregate(model, widened(loss))


@contextlib.contextmanager
def fitting_on_workers(model: Any) -> Iterator[None]:
    """Mends the two places where Keras 3's `fit` fails under `MultiWorkerMirroredStrategy`.

    It reduces a whole batch as one tensor to build the model, and reduces scalar logs along an axis.
    """
    strategy = model.distribute_strategy
    if not (isinstance(model, keras.Model) and spans_workers(strategy)):
        yield
        return

    def reduce(owner: Any, kind: Any, value: Any, axis: int | None = None) -> Any:
        if owner is not strategy:
            return original(owner, kind, value, axis)
        if tf.nest.is_nested(value):  # only its shapes are used
            return strategy.experimental_local_results(value)[0]
        is_scalar = tf.convert_to_tensor(strategy.experimental_local_results(value)[0]).shape.rank == 0
        return original(strategy, kind, value, axis=None if is_scalar else axis)

    original = type(strategy).reduce
    with mock.patch.object(type(strategy), "reduce", reduce):
        yield


def widened(tensor: Any) -> Any:
    return tf.cast(tensor, tf.float32) if tensor.dtype in (tf.float16, tf.bfloat16) else tensor
