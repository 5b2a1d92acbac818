"""Lists a sharded optimizer among a step's transforms. `load/replicas/sharding.py` does the work."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

import tensorflow as tf

from memplan.analyze.graph.variant import SHARDED_OPTIMIZER
from memplan.load.capture.program import Program
from memplan.load.replicas.sharding import Sharding, sharding_optimizers
from memplan.result import TransformReport
from memplan.step import Step
from memplan.transforms.base import Transform, list_in_trace
from memplan.workload import ModelRequest

_NOTHING_TO_SHARD = (
    "The optimizer is not sharded. That takes a Keras 3 optimizer that the step applies on several replicas, "
    "as with --num-clones or under MirroredStrategy."
)


class ShardedOptimizer(Transform):
    def __init__(self) -> None:
        self.shardings: list[Sharding] = []  # of the optimizers that a trace has applied

    @classmethod
    def requested(cls, request: ModelRequest) -> Self | None:
        return cls() if request.shard_optimizer else None

    def report(self) -> TransformReport:
        count = max((sharding.count for sharding in self.shardings), default=1)
        description = f"Each replica holds and updates 1/{count} of the optimizer's state."
        description = description if count > 1 else "The optimizer's state stays whole."
        return TransformReport(kind=SHARDED_OPTIMIZER, description=description, shards=count)

    def before_tracing(self, program: Program) -> Program:
        def body(*arguments: Any) -> Any:
            with sharding_optimizers(self._note):
                return program.body(*arguments)

        return replace(program, body=body)

    def around(self, step: Callable[..., Any]) -> Callable[..., Any]:
        """Returns the user's step, which now shards each optimizer that it applies."""
        step = getattr(step, "python_function", step)
        sharding, listing = map(
            tf.autograph.experimental.do_not_convert, (sharding_optimizers, list_in_trace)
        )

        def sharded_step(*args: Any, **kwargs: Any) -> Any:
            listing(self)
            with sharding(self._note):
                return step(*args, **kwargs)

        sharded_step.__signature__ = inspect.signature(step)  # type: ignore[attr-defined]
        sharded_step.__qualname__ = getattr(step, "__qualname__", type(step).__name__)
        return sharded_step

    def _note(self, sharding: Sharding) -> None:
        self.shardings += [sharding] * (sharding not in self.shardings)

    def apply(self, step: Step) -> Step:
        return step if self.shardings else replace(step, graph=step.graph.with_warnings(_NOTHING_TO_SHARD))
