"""Plans one trace of the user's training step, for the devices that its variables are on."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from memplan import runtime
from memplan.analyze.explain.breakdown import describe_plan
from memplan.analyze.graph.records import Category
from memplan.analyze.plans.choice import Chosen, PlanChoice
from memplan.errors import NoPlanFitsError
from memplan.load.capture.devices import step_devices
from memplan.load.capture.function import capture_step
from memplan.pipeline.stages import Pipeline
from memplan.report.verdicts import whole_tensors
from memplan.result import PlanReport
from memplan.sizes import format_size, size_argument
from memplan.step import Shapes, Step
from memplan.train.checkpointed.choice import ARRAYS_ON_THE_GPU, InProcessChoice
from memplan.train.checkpointed.layout import Layout
from memplan.train.checkpointed.memory import ProcessMemory, process_memory
from memplan.transforms.base import listed_in
from memplan.transforms.table import transformed


@dataclass(frozen=True)
class PlannedStep:
    run: Callable[..., Any]  # called like the trace, and keeps the heap laid out
    lowered: Callable[..., Any]  # the function that it calls
    pipeline: Pipeline
    whole: Pipeline  # the same, or that of the step before the search chose a variant
    devices: list[str]  # by clone
    chosen: Chosen
    report: PlanReport
    notices: list[str]
    memory: ProcessMemory  # as it was when the plan was made
    layout: Layout
    cap_bytes: int | None  # a budget that was given as a size, which covers what the process holds later too

    @property
    def is_crowded_out(self) -> bool:
        """Says whether other tensors have since taken memory that the plan needs."""
        required_bytes, capacity_bytes = self.report.required_bytes, self.pipeline.target.capacity_bytes
        held_bytes, gaps_bytes = self.layout.excess_bytes()
        is_over_limit = required_bytes <= capacity_bytes < required_bytes + held_bytes + gaps_bytes
        is_over_budget = required_bytes <= (self.cap_bytes or 0) < required_bytes + held_bytes
        if is_over_limit or is_over_budget:
            self.layout.release()
        return is_over_limit or is_over_budget


def plan_step(trace: Any, choice: PlanChoice, largest: Shapes = (), seen: Shapes = ()) -> PlannedStep:
    """Plans and lowers the concrete function `trace`. If XLA would compile it, XLA compiles the plan.

    `largest` and `seen` are shapes of the inputs that were traced with open sizes, if any were.
    """
    devices = step_devices(trace)
    captured = _with_batch_size(capture_step(trace, devices, input_shapes=largest, seen_shapes=seen))
    captured = transformed(captured, listed_in(trace))
    layout = Layout(captured, devices)
    memory = process_memory(captured.graph, devices)
    pipeline = Pipeline(captured, memory.target)
    chosen = pipeline.search(choice)
    if chosen.fits or chosen.budget_bytes == pipeline.target.capacity_bytes:
        gaps_bytes = layout.finish(pipeline.running(chosen.plan).predictor, chosen.plan.prediction)
        if gaps_bytes or memory.stranded_bytes:
            memory = memory.with_gaps(gaps_bytes, len(devices))
            pipeline = Pipeline(captured, memory.target)
            chosen = _still_fitting(pipeline, chosen) or pipeline.search(choice)
            layout.finish(pipeline.running(chosen.plan).predictor, chosen.plan.prediction)
    whole, pipeline = pipeline, pipeline.running(chosen.plan)
    predictor, capacity_bytes = pipeline.predictor, pipeline.target.capacity_bytes
    is_too_large = chosen.plan.prediction.required_bytes > memory.device.memory_bytes
    if chosen.budget_bytes == capacity_bytes and not (chosen.fits or is_too_large):
        chosen = dataclasses.replace(chosen, budget_bytes=memory.device.memory_bytes)  # the gaps may do
    report = describe_plan(predictor, chosen.plan, chosen.budget_bytes)
    if not chosen.fits:
        fix = f"Try budget='{size_argument(report.required_bytes)}', or a smaller batch."
        raise NoPlanFitsError(
            f"No plan fits {format_size(chosen.budget_bytes or 0)}. The smallest found needs "
            f"{format_size(report.required_bytes)}, of which {format_size(predictor.resident_bytes)} "
            f"stays between steps. {_shortage(memory) if is_too_large else fix}{_obstacle(report)}"
            + "".join(f" {sentence}" for sentence in whole_tensors(report))
        )
    notices = [*captured.graph.caveats.warnings, *chosen.plan.notices]
    if chosen.notice is not None:
        is_lowered = chosen.budget_bytes == capacity_bytes
        notices.append(f"{chosen.notice} {memory.description}" if is_lowered else chosen.notice)
    if report.required_bytes > capacity_bytes:
        notices.append(
            f"The plan needs {format_size(report.required_bytes)}, and may run out of memory. "
            f"{_shortage(memory)}"
        )
    # XLA fixes its workspaces as it compiles, and its figure has them.
    if predictor.workspace_limit_bytes is not None and not (
        runtime.is_configured() or captured.graph.backend.xla
    ):
        notices.append("cuDNN may exceed the budget. Call memplan.configure() before importing TensorFlow.")
    lowered = pipeline.lower(chosen.plan)
    run = layout.watch(chosen.plan, lowered)
    cap_bytes = choice.cap_bytes if isinstance(choice, InProcessChoice) else None
    return PlannedStep(
        run, lowered, pipeline, whole, devices, chosen, report, notices, memory, layout, cap_bytes
    )


def _still_fitting(pipeline: Pipeline, chosen: Chosen) -> Chosen | None:
    """Predicts a plan again for a heap with gaps, which may change the chunks that its tensors get."""
    plan, budget_bytes = chosen.plan, chosen.budget_bytes
    plans = pipeline.running(plan).plans
    order = plan.prediction.order.tolist()
    again = (plans.from_order(plan.name, order, []) if plan.is_pinned else plans.baseline).prediction
    again = dataclasses.replace(again, compute_overhead=plan.prediction.compute_overhead)
    if budget_bytes is not None and chosen.goal.budget_bytes is None:  # it is only what the plan needed
        budget_bytes = max(budget_bytes, again.required_bytes)
    elif budget_bytes is not None and again.required_bytes > pipeline.target.capacity_bytes:
        return None
    chosen = dataclasses.replace(
        chosen, plan=dataclasses.replace(plan, prediction=again), budget_bytes=budget_bytes
    )
    return chosen if chosen.fits else None


def _shortage(memory: ProcessMemory) -> str:
    if memory.device.is_gpu and memory.external_bytes > memory.device.memory_bytes // 10:
        return f"{memory.description} {ARRAYS_ON_THE_GPU} Or try a smaller batch."
    return f"{memory.description} Try a smaller batch, or give TensorFlow more memory."


def _obstacle(report: PlanReport) -> str:
    """Names the largest part of the step that cannot be recomputed in pieces, if it is large."""
    part = max(report.kept_whole, key=lambda part: part.size_bytes or 0, default=None)
    if part is None or (part.size_bytes or 0) < report.tensor_peak_bytes // 10:
        return ""
    fix = " Drop its jit_compile, and pass xla=True for the whole step." * part.kind.endswith("compiled call")
    return f" The {part.kind} {part.name} is kept whole, and takes {format_size(part.size_bytes or 0)}.{fix}"


def _with_batch_size(step: Step) -> Step:
    graph = step.graph
    lengths = (
        tensor.shape[0] for tensor in graph.tensors if tensor.resident is Category.INPUTS and tensor.shape
    )
    batch_size = next(lengths, 0) * graph.batch.topology.num_replicas or None
    batch = dataclasses.replace(graph.batch, size=batch_size)
    return dataclasses.replace(step, graph=dataclasses.replace(graph, batch=batch))
