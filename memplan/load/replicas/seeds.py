"""Gives each replica its own random numbers. Keras mirrors its seeds, so all would draw the same masks."""

from typing import Any

import tensorflow as tf

from memplan.load.replicas.reduction import replica_number

_STRIDE = 1_000_003  # layers often have seeds that differ by one
_SEEDS = 1 << 31


def give_replicas_own_seeds(model: Any, first_replica: int) -> None:
    """Takes a model whose replicas all have the seeds of replica 0, which are those that are saved."""
    for variable in (each for each in model.variables if each.name == "seed_generator_state"):
        state, parts = variable.numpy(), getattr(variable.value, "values", [variable.value])
        for number, part in enumerate(parts, start=first_replica):
            if number:
                own = state.copy()
                own[0] = (int(state[0]) + number * _STRIDE) % _SEEDS
                with tf.device(part.device):
                    part.assign(own, read_value=False)


@tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
def use_own_graph_seed() -> None:
    """Does the same for TensorFlow's own random ops, in the replica that is being traced."""
    graph = tf.compat.v1.get_default_graph()
    with tf.init_scope():
        seed, _ = tf.compat.v1.get_seed(0)
    if graph.seed is not None:
        graph.seed = (seed + replica_number() * _STRIDE) % _SEEDS
