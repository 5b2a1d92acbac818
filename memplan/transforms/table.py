"""Lists the transforms in the order in which they apply."""

from collections.abc import Sequence
from dataclasses import replace

from memplan.step import Step
from memplan.transforms.accumulation import Accumulation
from memplan.transforms.base import Transform
from memplan.transforms.sharded_optimizer import ShardedOptimizer
from memplan.workload import ModelRequest

TRANSFORMS: tuple[type[Transform], ...] = (Accumulation, ShardedOptimizer)


def requested_transforms(request: ModelRequest) -> list[Transform]:
    return [transform for kind in TRANSFORMS if (transform := kind.requested(request))]


def transformed(step: Step, transforms: Sequence[Transform]) -> Step:
    for transform in transforms:
        step = transform.apply(step)
        reports = (*step.graph.transforms, transform.report())
        step = replace(step, graph=replace(step.graph, transforms=reports))
    return step
