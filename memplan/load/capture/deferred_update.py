"""Holds back the optimizer while a user's step is traced, so that its gradients can be added up first."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from unittest import mock

import keras
import tensorflow as tf

from memplan.errors import InputError
from memplan.load.private import keras_2
from memplan.load.private.functions import past_autograph
from memplan.load.private.optimizers import known_weights
from memplan.load.replicas.reduction import replica_number

OUT_OF_REACH = (
    "accumulate needs a step that calls a Keras optimizer itself, and not inside another tf.function, a loop "
    "or a conditional. Remove that wrapper, or leave out accumulate."
)


@dataclass(frozen=True)
class DeferredUpdate:
    """One replica's call of an optimizer, which has not been carried out."""

    optimizer: Any
    gradients: Sequence[Any]
    weights: Sequence[Any]
    apply: Callable[[Sequence[Any]], Any]  # carries it out with other gradients
    strategy: Any
    replica: int
    position: int  # how many ops had been traced before it


@contextlib.contextmanager
def deferring_updates() -> Iterator[list[DeferredUpdate]]:
    """Patches the optimizers' classes for the while, since a function does not say which one it will call."""
    updates: list[DeferredUpdate] = []
    graph = tf.compat.v1.get_default_graph()

    def defer(optimizer: Any, pairs: Any, apply: Callable[[Any], Any]) -> None:
        if tf.compat.v1.get_default_graph() is not graph:  # now, or that function would be kept without it
            raise past_autograph(InputError(OUT_OF_REACH))
        reached = [(gradient, weight) for gradient, weight in pairs if gradient is not None]
        weights = [weight for _, weight in reached]
        updates.append(
            DeferredUpdate(
                optimizer,
                [gradient for gradient, _ in reached],
                weights,
                lambda totals: apply(list(zip(totals, weights, strict=True))),
                tf.distribute.get_strategy(),
                replica_number(),
                len(graph.get_operations()),
            )
        )

    def in_keras_3(apply: Any) -> Any:
        def deferred(optimizer: Any, grads: Any, trainable_variables: Any = None) -> None:
            weights = known_weights(optimizer) if trainable_variables is None else trainable_variables
            defer(
                optimizer,
                zip(grads, weights, strict=True),
                lambda pairs: apply(optimizer, *map(list, zip(*pairs, strict=True))),
            )

        return deferred

    def in_keras_2(apply: Any) -> Any:
        def deferred(optimizer: Any, grads_and_vars: Any, *args: Any, **kwargs: Any) -> None:
            defer(optimizer, grads_and_vars, lambda pairs: apply(optimizer, pairs, *args, **kwargs))

        return deferred

    methods = [(keras.optimizers.Optimizer, "apply", in_keras_3)]
    if (tf_keras := keras_2.module()) is not None:
        bases = tf_keras.optimizers.Optimizer, tf_keras.optimizers.legacy.Optimizer
        methods += [(base, "apply_gradients", in_keras_2) for base in bases]
    with contextlib.ExitStack() as patches:
        # An override, such as a loss scale's, has to see the whole batch's gradients too.
        replacements = [
            (kind, name, tf.autograph.experimental.do_not_convert(replace(getattr(kind, name))))
            for base, name, replace in methods
            for kind in (base, *(each for each in _subclasses(base) if name in vars(each)))
        ]
        for replacement in replacements:
            patches.enter_context(mock.patch.object(*replacement))
        yield updates


def _subclasses(kind: type) -> set[type]:
    children: list[type] = kind.__subclasses__()
    return {each for child in children for each in (child, *_subclasses(child))}
