"""Wraps the user's step function in the transforms that were asked for."""

from collections.abc import Callable
from typing import Any

from memplan.analyze.plans.choice import PlanChoice
from memplan.load.private.functions import is_compiled
from memplan.train.checkpointed.accumulated_step import AccumulatedStep
from memplan.train.checkpointed.shapes import LargestShape
from memplan.train.checkpointed.step import CheckpointedStep
from memplan.transforms.sharded_optimizer import ShardedOptimizer


def checkpointed_function(
    step: Callable[..., Any],
    choice: PlanChoice,
    largest_shape: LargestShape | None,
    xla: bool | None,
    accumulate: int,
    shard_optimizer: bool,
) -> CheckpointedStep:
    if shard_optimizer:
        step, xla = ShardedOptimizer().around(step), is_compiled(step) if xla is None else xla
    if accumulate > 1:
        return AccumulatedStep(step, accumulate, choice, largest_shape, xla)
    return CheckpointedStep(step, choice, largest_shape, xla)
