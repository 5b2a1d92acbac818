"""Plans a step that XLA compiles. The simulator guides the search, and the compiler gives each figure."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from memplan.analyze.graph.names import known_name
from memplan.analyze.graph.validator import validate_order
from memplan.analyze.kernels.cost import Work
from memplan.analyze.kernels.table import Role, role_of
from memplan.analyze.plans.autotuning import allowance_bytes, largest_workspace_bytes, with_allowance
from memplan.analyze.plans.fused import FusedPlans
from memplan.analyze.plans.plan import NO_NODES, Plan, Plans, Suggestion
from memplan.analyze.search.goal import Goal
from memplan.analyze.search.time_limit import TimeLimit
from memplan.analyze.simulate.predictor import Prediction, Predictor
from memplan.analyze.simulate.simulator import TEMPORARY, Timeline, highest, resident_tensors
from memplan.progress import Progress
from memplan.result import CurvePoint
from memplan.sizes import format_size

_MOST_COMPILES = 5  # of one search's plans
_MARGIN = 0.02  # of the budget: the next plan's buffers will not pack just as the last one's did
_MOST_OVERESTIMATE = 1.5  # beyond this many budgets, the simulator's word is enough that a step needs a plan


@dataclass(frozen=True)
class Value:
    """Something that the compiled program keeps in one of its allocations for a while."""

    op: str  # as the compiler names it
    size_bytes: int


@dataclass(frozen=True)
class BufferAssignment:
    allocations_bytes: list[int]  # what a run asks the allocator for, all at its start
    values: list[Value]
    events: list[int]  # a value's number as it is made, and `~number` as it dies
    work: Work | None = None


Compiler = Callable[[Sequence[int]], BufferAssignment]  # program order stands for XLA without a plan


class CompiledPlans(Plans):
    def __init__(
        self,
        predictor: Predictor,
        compiler: Compiler,
        progress: Progress,
        limit_bytes: int | None = None,
        is_untuned: bool = False,
    ) -> None:
        """`is_untuned` says that the compiler has no card on which to choose its kernels."""
        super().__init__(predictor, limit_bytes)
        self._compiler, self._progress, self._is_untuned = compiler, progress, is_untuned
        self._uncompiled = FusedPlans(predictor) if predictor.device.is_gpu else Plans(predictor)
        self._baseline_work: Work | None = None
        self._compiled: dict[tuple[int, ...], Plan] = {}

    @cached_property
    def baseline(self) -> Plan:
        self._say_estimate(
            "With a plan" if self.graph.variant else "Without a plan", self._uncompiled.baseline
        )
        return replace(self.from_order("baseline", range(len(self.graph.ops)), []), is_pinned=False)

    def from_order(self, name: str, order: Sequence[int], checkpoint_nodes: list[str]) -> Plan:
        if list(order) != list(range(len(self.graph.ops))):  # in which the clones' all-reduces lie apart
            validate_order(self.graph, order)
        if (key := tuple(order)) not in self._compiled:
            self._progress.stage(f"Compiling with XLA ({name})")
            prediction = self._predict(key, self._compiler(key))
            if self._is_untuned:
                prediction = with_allowance(prediction, self.predictor)
            self._compiled[key] = Plan(name, prediction, checkpoint_nodes)
        return Plan(name, self._compiled[key].prediction, checkpoint_nodes)

    def cheapest(self, goal: Goal, time_limit_seconds: float | None, progress: Progress) -> Plan:
        return (
            self._without_plan(goal) or self._tightened(goal, time_limit_seconds, progress, exact=False).full
        )

    def quickly(self, goal: Goal, time_limit_seconds: float | None) -> Plan:
        """Does a whole search, because only a compiled plan shows whether it fits."""
        return self.cheapest(goal, time_limit_seconds, Progress())

    def lowest_until_met(self, goal: Goal, time_limit_seconds: float | None, progress: Progress) -> int:
        """Compiles only the smallest plan, which `suggest` tries if no other fits."""
        if goal.max_overhead != math.inf:  # only the compiled baseline shows what is too slow
            return self.cheapest(goal, time_limit_seconds, progress).prediction.required_bytes
        found = self._uncompiled.suggest(Goal(None), time_limit_seconds, progress).full
        return self._compile(found).prediction.required_bytes

    def suggest(
        self, goal: Goal, time_limit_seconds: float | None, progress: Progress, exact: bool = False
    ) -> Suggestion:
        """Searches without the rules of thumb, since compiling is slow. The curve has only compiled plans."""
        if plain := self._without_plan(goal):
            node_list = replace(self.baseline, name="node list", checkpoint_nodes=[NO_NODES])
            return Suggestion([], node_list, plain, self._curve(), 0.0)
        found = self._tightened(goal, time_limit_seconds, progress, exact)
        nodes = found.node_list.checkpoint_nodes
        if nodes == [NO_NODES]:  # only the simulator's baseline fits
            nodes = found.full.checkpoint_nodes or nodes
        node_list = replace(self.from_nodes(nodes, "node list"), name="node list")
        return replace(found, rules=[], node_list=node_list, curve=self._curve())

    def _compile(self, simulated: Plan) -> Plan:
        self._say_estimate("With a plan", simulated)
        return self.from_order(
            simulated.name, simulated.prediction.order.tolist(), simulated.checkpoint_nodes
        )

    def _say_estimate(self, subject: str, simulated: Plan) -> None:
        size, peak_bytes = self.graph.batch.size, simulated.prediction.peak.predicted_bytes
        self._progress.estimated(
            f"{subject}, the simulator estimates {format_size(peak_bytes)} at batch size {size}. "
            "XLA's compiler gives the figure."
        )

    def _needs_baseline(self, goal: Goal) -> bool:
        """Saves a compilation where the baseline is far above the budget, and no time is held against it."""
        is_compiled = tuple(range(len(self.graph.ops))) in self._compiled
        if is_compiled or goal.budget_bytes is None or goal.max_overhead != math.inf:
            return True
        resident_bytes = self.predictor.resident_bytes
        own_bytes = self._uncompiled.baseline.prediction.tensor_peak_bytes - resident_bytes
        return own_bytes <= _MOST_OVERESTIMATE * (goal.budget_bytes - resident_bytes)

    def _without_plan(self, goal: Goal) -> Plan | None:
        budget_bytes = goal.budget_bytes or 0
        if not self._needs_baseline(goal) or self.baseline.prediction.required_bytes > budget_bytes:
            return None
        notice = f"XLA alone fits {format_size(budget_bytes)}, so the step needs no plan."
        return Plan("full plan", self.baseline.prediction, [], notices=(notice,))

    def _tightened(
        self, goal: Goal, time_limit_seconds: float | None, progress: Progress, exact: bool
    ) -> Suggestion:
        """Searches with a lower budget after each plan that compiles to too much memory."""
        tried: list[Plan] = []
        wanted_bytes, seconds = self._first_budget_bytes(goal), 0.0
        allowed = goal.max_overhead
        for left in reversed(range(_MOST_COMPILES)):
            wanted_bytes = wanted_bytes if left else None  # the last try is for the smallest plan
            # The compiler cannot be cut short, so only the searches count against the limit.
            left_seconds = TimeLimit(time_limit_seconds and time_limit_seconds - seconds).share(0.5)
            found = self._uncompiled.suggest(Goal(wanted_bytes, allowed), left_seconds, progress, exact)
            seconds += found.seconds
            simulated, plan = found.full.prediction, self._compile(found.full)
            if (too_slow := plan.prediction.compute_overhead - goal.max_overhead) > 0:
                if (allowed := simulated.compute_overhead - too_slow) < 0:
                    break
                continue
            tried.append(plan)
            if goal.budget_bytes is None or simulated.required_bytes > (wanted_bytes or 0):
                break  # there is no smaller plan to try
            excess_bytes = plan.prediction.required_bytes - goal.budget_bytes
            if excess_bytes <= 0:
                break
            wanted_bytes = max(simulated.required_bytes - excess_bytes - int(_MARGIN * goal.budget_bytes), 1)
        if self._needs_baseline(goal) or tried[-1].prediction.required_bytes > (goal.budget_bytes or 0):
            tried.insert(0, Plan("full plan", self.baseline.prediction, []))
        best = min(tried, key=lambda each: each.prediction.required_bytes)
        return replace(found, full=best, seconds=seconds)

    def _first_budget_bytes(self, goal: Goal) -> int | None:
        """Leaves room for as much of the baseline's excess as may be a workspace, which no plan shrinks."""
        if (budget_bytes := goal.budget_bytes) is None:
            return None
        simulated, predictor = self._uncompiled.baseline.prediction, self.predictor
        room_bytes = largest_workspace_bytes(predictor)
        if self._needs_baseline(goal):
            excess_bytes = self.baseline.prediction.peak.predicted_bytes - simulated.tensor_peak_bytes
            room_bytes = min(room_bytes, max(excess_bytes, 0))
        room_bytes += int(_MARGIN * max(budget_bytes - predictor.resident_bytes, 0))
        room_bytes += allowance_bytes(budget_bytes, predictor) if self._is_untuned else 0
        return max(min(budget_bytes - room_bytes, simulated.required_bytes), 1)

    def _curve(self) -> list[CurvePoint]:
        curve: list[CurvePoint] = []
        points = [plan.curve_point() for plan in self._compiled.values()]
        for plan, point in zip(self._compiled.values(), points, strict=True):
            if plan.name in ("baseline", "node list"):  # no budget leads to the others for certain
                point.flags = ["--checkpoint-nodes", ",".join(plan.checkpoint_nodes) or NO_NODES]
        for each in sorted(points, key=lambda point: (point.required_bytes, point.compute_overhead)):
            if not curve or each.compute_overhead < curve[-1].compute_overhead:
                curve.append(each)
        return curve

    def _requests(self, order: Sequence[int], assignment: BufferAssignment) -> Timeline:
        count = len(assignment.allocations_bytes)
        taken = [Value("", size_bytes) for size_bytes in assignment.allocations_bytes]
        return self._timeline(order, taken, [*range(count), *(~number for number in range(count))])

    def _predict(self, order: Sequence[int], assignment: BufferAssignment) -> Prediction:
        requests = self._requests(order, assignment)
        contents = self._timeline(order, assignment.values, assignment.events)
        return replace(
            self.predictor.predict(np.array(order, dtype=np.int64), self.limit_bytes, requests),
            compute_overhead=self._compute_overhead(order, assignment.work),
            contents=contents,
            tensor_peak_bytes=highest(contents.changes_bytes) + self.predictor.external_bytes,
        )

    def _compute_overhead(self, order: Sequence[int], work: Work | None) -> float:
        """Compares the compiled programs. A baseline that nothing else needs is not compiled for this."""
        if list(order) == list(range(len(self.graph.ops))):
            self._baseline_work = work
        if work is None or self._baseline_work is None:
            return self._uncompiled.predictor.compute_overhead(np.array(order, dtype=np.int64))
        seconds, baseline_seconds = (
            each.seconds(self.predictor.device) for each in (work, self._baseline_work)
        )
        return self.predictor.time_factor * max(seconds / (baseline_seconds or 1.0), 1.0) - 1

    def _timeline(self, order: Sequence[int], values: Sequence[Value], events: Sequence[int]) -> Timeline:
        """Builds a timeline. A value counts as the result of the op that it is named for, if sizes match."""
        graph = self.graph
        # Constants are part of the program's code, which no allocator holds.
        constants = {t for op in graph.ops if role_of(op) is Role.CONSTANT for t in op.outputs}
        tensors = [tensor for tensor in resident_tensors(graph) if tensor not in constants]
        tensors = [tensor for tensor in tensors if graph.ops[graph.tensors[tensor].producer].clone == 0]
        first, sizes_bytes = len(tensors), [graph.sizes_bytes[tensor] for tensor in tensors]
        last_runs = {op: position for position, op in enumerate(order)}
        first_runs = {op: position for position, op in reversed(list(enumerate(order)))}
        runs = []
        for value in values:
            op = graph.op_by_name.get(known_name(graph, value.op) or "")
            outputs = () if op is None or graph.is_source(op) else graph.ops[op].outputs
            tensors.append(next((t for t in outputs if graph.sizes_bytes[t] == value.size_bytes), TEMPORARY))
            sizes_bytes.append(value.size_bytes)
            runs.append(0 if op is None else (last_runs if "/rerun_" in value.op else first_runs)[op])
        return Timeline(
            np.array([*range(first), *(e + first if e >= 0 else e - first for e in events)], np.int64),
            np.array([-1] * first + [runs[max(event, ~event)] for event in events], np.int64),
            np.array(sizes_bytes, np.int64),
            np.array(tensors, np.int64),
        )
