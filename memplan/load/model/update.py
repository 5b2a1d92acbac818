"""Prepares a step's gradients for the optimizer."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from memplan.load.private import strategies as private_strategies
from memplan.load.replicas.reduction import summed
from memplan.load.replicas.sharding import Sharding


class NoGradientError(Exception):
    """The loss does not depend on these weights."""

    def __init__(self, weights: Sequence[Any]) -> None:
        super().__init__()
        self.weights = weights


@dataclass(frozen=True)
class Update:
    clip_norm: float | None = None  # infinite to measure the global norm without clipping

    @property
    def logged_names(self) -> tuple[str, ...]:
        return () if self.clip_norm is None else ("gradient_norm",)

    @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
    def prepare(
        self, model: Any, gradients: Sequence[Any], shared: Collection[int] = ()
    ) -> tuple[Sequence[Any], dict[str, Any]]:
        """Sums the scaled loss's gradients over the replicas and clips them. Also returns scalars to log.

        Keras would clip each replica's share before it adds them up. `shared` is from `shared_lookups`.
        """
        optimizer, weights, sharding = model.optimizer, model.trainable_weights, Sharding.of(model.optimizer)
        if tf.distribute.get_replica_context().num_replicas_in_sync > 1:
            private_strategies.skip_all_reduce(optimizer)
        if sharding is None:
            gradients = summed(gradients, shared)
        else:
            gradients = sharding.summed(gradients, weights, shared)
            sharding.clip_shards(weights)
        if self.clip_norm is None:
            return gradients, {}
        scale = optimizer.scale_loss(1.0)
        if sharding is None:
            norm = tf.linalg.global_norm(gradients)
        else:
            norm = tf.sqrt(tf.reduce_sum(sharding.squared_norms(gradients, weights)))
        if self.clip_norm < math.inf:
            gradients, _ = tf.clip_by_global_norm(gradients, self.clip_norm * scale, norm)
        return gradients, {"gradient_norm": norm / scale}
