"""Ways to run a step, each validated and predicted: unaided, from a list of nodes, or from a search."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np

from memplan.analyze.graph.records import Phase
from memplan.analyze.graph.validator import validate_order
from memplan.analyze.graph.variant import Variant
from memplan.analyze.node_names import resolve_nodes
from memplan.analyze.search.anneal import Point
from memplan.analyze.search.best_plan import Search
from memplan.analyze.search.effort import Effort
from memplan.analyze.search.exact_search import check_solvable, improve_exactly, is_quick_to_solve
from memplan.analyze.search.goal import Goal
from memplan.analyze.search.late_updates import with_late_updates
from memplan.analyze.search.planner import Planner, Trial
from memplan.analyze.search.rules import RULES
from memplan.analyze.search.whole_curve import pareto_front
from memplan.analyze.simulate.executor import orders_with_whole_sums, unpinned_orders
from memplan.analyze.simulate.predictor import Prediction, Predictor
from memplan.progress import Progress
from memplan.result import CurvePoint
from memplan.sizes import format_size, size_argument

NO_NODES, REFERENCE = "none", "reference"
_CURVE_POINTS = 32
_KEPT_PREDICTIONS = 8
_ALL_REDUCES_UNDER_WAY = 2, 1


@dataclass(frozen=True)
class Plan:
    name: str
    prediction: Prediction
    checkpoint_nodes: list[str]
    is_pinned: bool = True  # the baseline is not: TensorFlow orders it
    optimality_gap: float | None = None
    notices: tuple[str, ...] = ()

    def predictor_or(self, whole: Predictor) -> Predictor:
        """Returns the predictor of the step that the plan's order is for, since a variant has other ops."""
        return self.prediction.variant_predictor or whole

    def curve_point(self) -> CurvePoint:
        return CurvePoint(
            required_bytes=self.prediction.required_bytes,
            predicted_peak_bytes=self.prediction.peak.predicted_bytes,
            compute_overhead=self.prediction.compute_overhead,
            checkpoint_nodes=self.checkpoint_nodes,
        )


@dataclass(frozen=True)
class Suggestion:
    rules: list[Plan]
    node_list: Plan
    full: Plan
    curve: list[CurvePoint]
    seconds: float


def _thinned(front: list[Trial], best: Trial) -> list[Trial]:
    """Keeps at most one point in each equal stretch of memory, since each point lists its nodes."""
    low_bytes, high_bytes = front[0].required_bytes, front[-1].required_bytes
    stretches = [
        (t.required_bytes - low_bytes) * _CURVE_POINTS // (high_bytes - low_bytes or 1) for t in front
    ]
    return [t for i, t in enumerate(front) if t is best or stretches.index(stretches[i]) == i]


class Plans:
    """Makes the plans for one step on one device."""

    def __init__(self, predictor: Predictor, limit_bytes: int | None = None) -> None:
        """`limit_bytes` is the allocator's limit, where the step is about to run under one."""
        self.predictor = predictor
        self.graph = predictor.graph
        self.limit_bytes = limit_bytes
        self._for_any_goal: Search | None = None
        # Rules, lists and curve points often share an order, and a long loop takes seconds to predict.
        self._prediction = lru_cache(_KEPT_PREDICTIONS)(self._validated_prediction)

    @cached_property
    def planner(self) -> Planner:
        return Planner(self.predictor)

    @cached_property
    def baseline(self) -> Plan:
        return Plan("baseline", self.predictor.baseline, [], is_pinned=False)

    def of(self, variant: Variant) -> "Plans | None":
        """Returns the plans of that variant of the step, if it has it."""
        return None if variant else self

    def from_order(self, name: str, order: Sequence[int], checkpoint_nodes: list[str]) -> Plan:
        return Plan(name, self._prediction(tuple(order)), checkpoint_nodes)

    def _validated_prediction(self, order: tuple[int, ...]) -> Prediction:
        validate_order(self.graph, order)
        return self.predictor.predict(np.array(order, dtype=np.int64), self.limit_bytes)

    def from_nodes(self, names: Sequence[str], name: str) -> Plan:
        """Makes the plan that keeps these nodes. A single name may be a rule or `none`."""
        keyword = names[0].lower() if len(names) == 1 else ""
        if keyword == NO_NODES:
            return replace(self.baseline, name=NO_NODES)
        notices: list[str] = []
        if keyword in RULES:
            name, ops = keyword, RULES[keyword](self.graph, self.planner.problem)
        else:
            ops = resolve_nodes(self.graph, names, notices)
        return replace(self._from_point(name, self.planner.keeping(ops), ops), notices=tuple(notices))

    def cheapest(self, goal: Goal, time_limit_seconds: float | None, progress: Progress) -> Plan:
        """Returns the full plan of `suggest`, and skips the search if nothing has to be rerun."""
        plain = self.planner.judge(self.planner.keeping_all())
        if goal.budget_bytes is not None and goal.is_met(plain):
            return self._overlapped(
                self._or_unaided(self._from_point("full plan", plain.point, []), goal), goal
            )
        return self.suggest(goal, time_limit_seconds, progress).full

    def quickly(self, goal: Goal, time_limit_seconds: float | None) -> Plan:
        """Returns a plan from the start of `suggest`'s search, which therefore does at least as well."""
        lists = [self.planner.keeping(ops) for ops in self._rules.values()]
        search = Search(self.planner, goal, Effort(time_limit_seconds, Progress()), lists, until_met=True)
        # Where only fragmentation is in the way. Against a clock, `suggest` might not repeat what this finds.
        is_near = search.best.point.peak_bytes + self.predictor.resident_bytes <= (goal.budget_bytes or 0)
        if is_near and time_limit_seconds is None and not goal.is_met(search.best):
            search.refine()
        return self._or_unaided(self._from_trial("full plan", search.best), goal)

    def lowest_until_met(self, goal: Goal, time_limit_seconds: float | None, progress: Progress) -> int:
        """Returns the lowest requirement that `suggest` has seen once it knows whether the goal is met."""
        search = self._start_search(goal, time_limit_seconds, progress)
        if not goal.is_met(search.best):
            search.refine()
        found_bytes = min(t.required_bytes for t in search.front() if t.compute_overhead <= goal.max_overhead)
        return min([found_bytes, *(plan.prediction.required_bytes for plan in self._rivals(found_bytes))])

    def suggest(
        self, goal: Goal, time_limit_seconds: float | None, progress: Progress, exact: bool = False
    ) -> Suggestion:
        if exact:
            check_solvable(self.planner)
        started = time.monotonic()
        search = self._whole_search(goal, time_limit_seconds, progress, leave_time=exact)
        best, gap = search.best, None
        if exact or (time_limit_seconds is None and is_quick_to_solve(self.planner)):
            progress.stage("Solving exactly")
            left_seconds = time_limit_seconds and max(
                time_limit_seconds - search.effort.elapsed_seconds, 0.01
            )
            best, gap = improve_exactly(self.planner, goal, best, left_seconds)
        seconds = min(search.effort.elapsed_seconds, time.monotonic() - started)

        node_list = self._from_trial("node list", search.best_list)
        if self.graph.names.in_file:  # the names that people get may keep other tensors than the search did
            node_list = self.from_nodes(node_list.checkpoint_nodes, node_list.name)
        if self.baseline.prediction.required_bytes <= (goal.budget_bytes or 0):
            node_list = replace(self.baseline, name=node_list.name, checkpoint_nodes=[NO_NODES])
        searched = replace(self._from_trial("full plan", best), optimality_gap=gap)
        full = self._or_unaided(searched, goal)
        curve = [
            self._from_trial("", trial).curve_point()
            for trial in _thinned(pareto_front([*search.front(), best]), best)
        ]
        if full is not searched:  # it reruns nothing, so no larger point is worth having
            point = full.curve_point()
            curve = [*(each for each in curve if each.required_bytes < point.required_bytes), point]
        if search.is_for_any_goal and not goal.offload_bytes:  # the curve is that of the step as it is
            for point in curve:
                point.flags = ["--budget", size_argument(point.required_bytes), "--no-split"]
        return Suggestion(
            rules=[
                self._from_point(name, self.planner.keeping(ops), ops) for name, ops in self._rules.items()
            ],
            node_list=node_list,
            full=self._overlapped(full, goal),
            curve=curve,
            seconds=seconds,
        )

    def _overlapped(self, plan: Plan, goal: Goal) -> Plan:
        """Holds gradients for longer, as far as the budget allows, so that their all-reduces can overlap."""
        if not (self.graph.collectives and plan.is_pinned) or self.graph.backend.xla or self.graph.copy_count:
            return plan
        most_bytes = max(goal.budget_bytes or 0, plan.prediction.required_bytes)
        for under_way in _ALL_REDUCES_UNDER_WAY:
            order = with_late_updates(self.graph, plan.prediction.order.tolist(), under_way)
            if self.predictor.required_bytes(np.array(order, np.int64), most_bytes) <= most_bytes:
                return replace(plan, prediction=self.from_order(plan.name, order, []).prediction)
        return plan

    def _or_unaided(self, plan: Plan, goal: Goal) -> Plan:
        """Keeps a plan from needing more than the step without one, which a search alone cannot promise."""
        required_bytes = plan.prediction.required_bytes
        is_within = required_bytes <= (goal.budget_bytes or 0)
        if is_within and (self.graph.variant or required_bytes <= self.baseline.prediction.required_bytes):
            return plan
        return min([plan, *self._rivals(required_bytes)], key=lambda each: each.prediction.required_bytes)

    def _rivals(self, required_bytes: int) -> list[Plan]:
        """Returns the unaided plans, and saves the time to predict them where none can need less."""
        return self._unaided if required_bytes > self.baseline.prediction.peak.low_bytes else []

    @cached_property
    def _unaided(self) -> list[Plan]:
        """The orders that TensorFlow may take, and the baseline, since pinning a loop takes memory too."""
        graph = self.graph
        if graph.backend.is_cost_graph:
            return []
        orders = [*unpinned_orders(graph), *orders_with_whole_sums(graph)]
        if (
            graph.num_clones > 1 and not graph.split_devices
        ):  # in a plan all follow the first, so that a collective's members meet
            node_of = self.planner.node_of
            schedules = ([node_of[op] for op in order.tolist() if op in node_of] for order in orders)
            orders = [self.planner.expand(np.array(schedule, np.int64)) for schedule in schedules]
        distinct = dict.fromkeys(tuple(graph.with_tail_last(order.tolist())) for order in orders)
        pinned = [self.from_order("full plan", order, []) for order in distinct]
        return pinned if graph.variant else [*pinned, replace(self.baseline, name="full plan")]

    @cached_property
    def _rules(self) -> dict[str, list[int]]:
        lists = {"collection": self.graph.names.collection, REFERENCE: self.graph.names.reference_nodes}
        usable = (name for name in RULES if lists.get(name, True))
        return {name: RULES[name](self.graph, self.planner.problem) for name in usable}

    def _whole_search(
        self, goal: Goal, time_limit_seconds: float | None, progress: Progress, leave_time: bool = False
    ) -> Search:
        if time_limit_seconds is None and self._for_any_goal is not None:
            self._for_any_goal.aim_at(goal)
            return self._for_any_goal
        search = self._start_search(goal, time_limit_seconds, progress, leave_time)
        is_final = not (self.graph.backend.xla or self.graph.backend.is_cost_graph)  # XLA has the last word
        if (
            is_final
            and goal.budget_bytes
            and goal.is_met(search.best)
            and goal.budget_bytes <= self.predictor.device.memory_bytes
        ):
            progress.answered(f"A plan fits {format_size(goal.budget_bytes)}. Searching for the fastest.")
        search.refine()
        self._for_any_goal = search if search.is_for_any_goal else self._for_any_goal
        return search

    def _start_search(
        self, goal: Goal, time_limit_seconds: float | None, progress: Progress, leave_time: bool = False
    ) -> Search:
        progress.stage("Preparing the search (its first use compiles it)")
        self.planner.compile()
        effort = Effort(time_limit_seconds and time_limit_seconds / (2 if leave_time else 1), progress)
        return Search(self.planner, goal, effort, [self.planner.keeping(ops) for ops in self._rules.values()])

    def _from_trial(self, name: str, trial: Trial) -> Plan:
        # An empty list cannot be typed, and naming an input keeps nothing more.
        forward = (i for i, op in enumerate(self.graph.ops) if op.clone == 0 and op.phase is Phase.FORWARD)
        kept = list(filter(self.graph.listed_name, self.planner.kept_ops(trial.point)))
        return self._from_point(name, trial.point, kept or [next(filter(self.graph.listed_name, forward))])

    def _from_point(self, name: str, point: Point, kept_ops: Sequence[int]) -> Plan:
        names = list(dict.fromkeys(filter(None, map(self.graph.listed_name, kept_ops))))
        return self.from_order(name, self.planner.order(point).tolist(), names)
