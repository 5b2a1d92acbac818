"""Tells whether an optimizer can update each shard of a weight by itself."""

from typing import Any

import keras
import tensorflow as tf

from memplan.analyze.kernels.table import Fusing, rule_for
from memplan.load.private.strategies import outside_any_strategy

_SHAPE = (6, 4)
_MOVING_TYPES = ("Identity", "AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp")
_FIX = "Choose another, such as Adam, AdamW, RMSprop or SGD, or do not shard it."


def why_not_shardable(optimizer: Any) -> str | None:
    name = type(optimizer).__name__
    if optimizer.gradient_accumulation_steps:
        return f"A sharded {name} cannot have gradient_accumulation_steps. Use memplan's accumulate instead."
    try:
        is_elementwise = _is_elementwise(optimizer)
    except (TypeError, ValueError, NotImplementedError):  # of an optimizer that cannot be made again
        return f"{name} cannot be made from its get_config(), so its update cannot be checked. {_FIX}"
    if not is_elementwise:
        return (
            f"The update of {name} reads the weight, or several elements at once, so it has no shards. {_FIX}"
        )
    return None


def _is_elementwise(optimizer: Any) -> bool:
    """Traces the update of a small weight by a copy of the optimizer, and looks at its ops."""
    with tf.init_scope(), outside_any_strategy(), tf.device("CPU:0"):
        copy = type(optimizer).from_config(optimizer.get_config())
        weight = keras.Variable(tf.zeros(_SHAPE), name="kernel")
        copy.build([weight])
        # It must write the weight through these, where the shards are gathered.
        vars(copy).update(dict.fromkeys(("assign", "assign_add", "assign_sub"), lambda *_: None))
        update = tf.function(lambda gradient: copy.update_step(gradient, weight.value, 0.1))
        graph = update.get_concrete_function(tf.TensorSpec(_SHAPE)).graph
    types = {op.type for op in graph.get_operations() if any(each.shape.rank for each in op.inputs)}
    return not any(handle is weight.value.handle for handle in graph.external_captures) and all(
        each in _MOVING_TYPES or rule_for(each).fusing is Fusing.ELEMENTWISE for each in types
    )
