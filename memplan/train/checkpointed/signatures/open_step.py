"""Runs every input up to the largest in one planned function, which was traced with open sizes."""

import dataclasses
import math
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, cast

from memplan.analyze.explain.breakdown import describe_plan
from memplan.analyze.graph.records import Graph
from memplan.analyze.kernels.cost import work
from memplan.errors import InputError, MemplanError, summarize
from memplan.load.capture.devices import step_devices
from memplan.load.capture.function import capture_step, resized
from memplan.load.capture.open_sizes import loses_slice_bounds
from memplan.pipeline.compiler import StepCompiler
from memplan.pipeline.stages import Pipeline
from memplan.step import Shapes
from memplan.train.checkpointed.planned_step import PlannedStep
from memplan.train.checkpointed.shapes import Axes, Call, smaller_axes
from memplan.train.checkpointed.signatures.tracer import Tracer

_MOST_SHAPES, _MOST_PREDICTIONS = 1024, 4  # that are remembered; a prediction holds a whole graph
_FOLDED_SHARE = 0.005  # of the FLOPs, which fixed sizes may turn into constants


class NeedsFixedSizesError(MemplanError):
    """One function cannot serve these shapes. The message says why, and follows "since"."""


class OpenStep:
    """A trace in which some axes are open. Its plan is made for the largest shapes."""

    def __init__(self, trace: Any, axes: Axes) -> None:
        self.trace, self.axes = trace, axes
        self.checked_axes: Axes = frozenset()
        self._predicted: Callable[[Shapes], PlannedStep]
        self._for_shapes: Callable[[Shapes], PlannedStep]

    @staticmethod
    def traced(tracer: Tracer, call: Call, largest: Shapes, earlier: "OpenStep | None") -> "OpenStep":
        """Returns a checked step for this call, which is `earlier` if that has the axes open.

        Only axes that have varied are opened, since layers need their numbers of features. The batch axis is
        tried too, so that the short batch at the end of an epoch takes no second search.
        """
        # The first trace builds layers and variables, and an error in it is the step's own.
        fixed = tracer.trace(call)
        expected = capture_step(fixed, step_devices(fixed)).graph
        if expected.is_compiled_in_parts:
            raise NeedsFixedSizesError("XLA compiles several replicas in parts of fixed sizes.")
        varied = smaller_axes(call.shapes, largest) | (earlier.checked_axes if earlier else frozenset())

        def checked(axes: Axes) -> OpenStep:
            step = earlier if earlier and varied <= earlier.axes else None
            step = step or OpenStep(_open_trace(tracer, call, largest, axes), axes)
            step._check(call.shapes, fixed, expected)
            step.checked_axes = varied
            return step

        batch = next(shape[:1] for shape in largest if shape)
        batch_axes = {(part, 0) for part, shape in enumerate(largest) if shape[:1] == batch != (1,)}
        try:
            return checked(varied | batch_axes)
        except NeedsFixedSizesError:
            if batch_axes <= varied or (earlier and varied <= earlier.axes):
                raise
            return checked(varied)

    def input_shapes(self, shapes: Shapes) -> Shapes:
        """Picks the shapes of the inputs that have an open axis."""
        return tuple(shapes[part] for part in sorted({part for part, _ in self.axes}))

    def use(self, planned: PlannedStep) -> None:
        self._predicted = lru_cache(_MOST_PREDICTIONS)(partial(_predicted_for, planned))
        self._for_shapes = lru_cache(_MOST_SHAPES)(partial(_smaller, planned, self._predicted))

    def for_shapes(self, shapes: Shapes) -> PlannedStep:
        return self._for_shapes(self.input_shapes(shapes))

    def _check(self, shapes: Shapes, fixed: Any, expected: Graph) -> None:
        """Compares with a trace for these very shapes, since `table[: x.shape[1]]` traces with None too."""
        differs = "it computes other sizes where one is None. Use tf.shape(x) in place of x.shape."
        if loses_slice_bounds(fixed.graph, self.trace.graph):
            raise NeedsFixedSizesError(differs)
        try:
            devices = step_devices(self.trace)
            graph = capture_step(self.trace, devices, input_shapes=self.input_shapes(shapes)).graph
        except InputError as error:
            raise NeedsFixedSizesError(f"{differs} {summarize(error)}") from error
        if graph.caveats.is_lower_bound and not expected.caveats.is_lower_bound:
            raise NeedsFixedSizesError("the sizes of some tensors do not follow from those of its inputs.")
        if not math.isclose(_flops(graph), _flops(expected), rel_tol=_FOLDED_SHARE):
            raise NeedsFixedSizesError(differs)


def _open_trace(tracer: Tracer, call: Call, largest: Shapes, axes: Axes) -> Any:
    shapes = [
        tuple(None if (part, axis) in axes else size for axis, size in enumerate(shape))
        for part, shape in enumerate(largest)
    ]
    try:
        return tracer.trace(call, shapes)
    except Exception as error:  # the user's code may do anything with a size of None
        raise NeedsFixedSizesError(
            "it cannot be traced with sizes of None. Use tf.shape(x) in place of x.shape. Tracing raised "
            f"{type(error).__name__}: {summarize(error)}"
        ) from error


def _flops(graph: Graph) -> int:
    return sum(work(graph, op)[0] for op in graph.ops)


class _SmallerStep:
    """Stands for the `PlannedStep` of smaller inputs. Predicting is slow, so it waits until someone asks."""

    def __init__(self, planned: PlannedStep, predicted: Callable[[], PlannedStep]) -> None:
        self._planned, self._predicted = planned, predicted

    def __getattr__(self, name: str) -> Any:
        return getattr(self._predicted() if name in ("pipeline", "chosen", "report") else self._planned, name)


def _smaller(planned: PlannedStep, predicted: Callable[[Shapes], PlannedStep], shapes: Shapes) -> PlannedStep:
    if shapes == planned.pipeline.step.input_shapes:
        return planned
    return cast(PlannedStep, _SmallerStep(planned, partial(predicted, shapes)))


def _predicted_for(planned: PlannedStep, input_shapes: Shapes) -> PlannedStep:
    """Predicts the same order for other input shapes."""
    largest, plan = planned.pipeline, planned.chosen.plan
    graph = resized(largest.step, planned.devices, input_shapes)
    # XLA's barriers were placed for the largest shapes, so that step is the one to compile.
    running = dataclasses.replace(largest.step, input_shapes=input_shapes)
    compiler = StepCompiler(graph, lambda: running, largest.target.device, is_absent=False)
    step = dataclasses.replace(running, graph=graph)
    pipeline = Pipeline(step, largest.target, compiler=compiler if graph.backend.xla else None)
    plans, order = pipeline.plans, plan.prediction.order.tolist()
    smaller = plans.from_order(plan.name, order, []) if plan.is_pinned else plans.baseline
    plan = dataclasses.replace(plan, prediction=smaller.prediction)
    chosen = dataclasses.replace(planned.chosen, plan=plan)
    report = describe_plan(pipeline.predictor, plan, chosen.budget_bytes)
    return dataclasses.replace(planned, pipeline=pipeline, chosen=chosen, report=report)
