"""Weighs the plans of the step as it is against those of its variants."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, cached_property

from memplan.analyze.graph.records import Graph
from memplan.analyze.graph.variant import Variant
from memplan.analyze.kernels.loops import saved_bytes
from memplan.analyze.plans.offloaded import plan_with_offload
from memplan.analyze.plans.plan import Plan, Plans, Suggestion
from memplan.analyze.search.effort import Effort
from memplan.analyze.search.goal import Goal
from memplan.analyze.search.planner import Planner
from memplan.analyze.search.time_limit import TimeLimit
from memplan.analyze.slices.cuts import Cutter
from memplan.analyze.slices.spans import largest_elements
from memplan.progress import Progress

# A step with no larger tensor gains little, and smaller slices leave a card idle.
LEAST_WHOLE_ELEMENTS, LEAST_SLICE_ELEMENTS = 1 << 23, 1 << 20
_LEAST_SAVED_BYTES = 8 << 20, 32 << 20  # in all loops: where less memory is asked for, and otherwise
_CHEAP_OVERHEAD = 0.1  # a plan that meets its budget with less is not worth another search
_NEGLIGIBLE_OVERHEAD, _DEAR_OVERHEAD = 0.02, 0.25
_MOST_OPS_FOR_ALL_VARIANTS = 1500  # a search of so few takes a few seconds
_ROOM_BYTES_PER_ELEMENT = 64  # a slice has several tensors at once, and shares the room with what is kept
_FIRST_COUNTS = 4, 16  # of slices in the largest tensor: at least, for a budget, and for the smallest plan
_SHRINKING = 4  # from one size of slices to the next
_MOST_SIZES = 3
_SHARE_OF_ONE_SEARCH = 0.5  # of the time that is left
_LEAST_GAIN = 0.05  # of the memory above the residents, for which another variant is worth its time

_Search = Callable[[Plans], Plan]


class PlansWithVariants(Plans):
    """Its baseline and its node lists are those of the step as it is."""

    def __init__(self, whole: Plans, variant: Callable[[Variant], Plans | None]) -> None:
        super().__init__(whole.predictor)
        self._whole, self._variant = whole, variant
        self._largest_elements = cache(self._find_largest_elements)

    @cached_property
    def planner(self) -> Planner:
        return self._whole.planner

    @cached_property
    def baseline(self) -> Plan:
        return self._whole.baseline

    def of(self, variant: Variant) -> Plans | None:
        return self._variant(variant) if variant else self

    def from_order(self, name: str, order: Sequence[int], checkpoint_nodes: list[str]) -> Plan:
        return self._whole.from_order(name, order, checkpoint_nodes)

    def from_nodes(self, names: Sequence[str], name: str) -> Plan:
        return self._whole.from_nodes(names, name)

    def cheapest(self, goal: Goal, time_limit_seconds: float | None, progress: Progress) -> Plan:
        limit = TimeLimit(time_limit_seconds)

        @cache
        def search(plans: Plans) -> Plan:
            return plans.cheapest(goal, limit.share(self._share(goal)), progress)

        # Under XLA, a search that cannot succeed would take minutes of compiling.
        if goal.budget_bytes and self._largest_elements(Variant()) > self._room_bytes(goal):
            first = next(self._in_slices(Variant(), goal, is_needed=True), None)
            if first is not None and _meets(plan := search(first), goal):
                return self._or_offloaded(self._adopted(plan), plan, goal, limit, progress)
        return self._best(search(self._whole), goal, search, limit, progress)

    def quickly(self, goal: Goal, time_limit_seconds: float | None) -> Plan:
        limit = TimeLimit(time_limit_seconds)

        def search(plans: Plans) -> Plan:
            return plans.quickly(goal, limit.share())

        plan = search(self._whole)
        return plan if _meets(plan, goal) else self._best(plan, goal, search, limit, Progress())

    def lowest_until_met(self, goal: Goal, time_limit_seconds: float | None, progress: Progress) -> int:
        limit = TimeLimit(time_limit_seconds)
        lowest_bytes = self._whole.lowest_until_met(goal, limit.share(self._share(goal)), progress)
        if lowest_bytes <= (goal.budget_bytes or 0):
            return lowest_bytes
        others = (
            self._with_loops_rerun(goal, is_needed=True),
            self._in_slices(Variant(), goal, is_needed=True),
        )
        if not (goal.offload_bytes or any(next(each, None) for each in others)):
            return lowest_bytes
        return min(lowest_bytes, self.quickly(goal, limit.share()).prediction.required_bytes)

    def suggest(
        self, goal: Goal, time_limit_seconds: float | None, progress: Progress, exact: bool = False
    ) -> Suggestion:
        if exact:  # the solver's bound is for the step as it is
            return self._whole.suggest(goal, time_limit_seconds, progress, exact)
        limit = TimeLimit(time_limit_seconds)
        found = self._whole.suggest(goal, limit.share(self._share(goal)), progress)

        def search(plans: Plans) -> Plan:
            return plans.cheapest(goal, limit.share(_SHARE_OF_ONE_SEARCH), progress)

        return replace(found, full=self._best(found.full, goal, search, limit, progress))

    def _share(self, goal: Goal) -> float:
        """Returns the share of the time that a search may take, which is all where no variant can follow."""
        may_split = goal.may_split and (
            sum(saved_bytes(self.graph)) >= _LEAST_SAVED_BYTES[0]
            or self._largest_elements(Variant()) >= 2 * LEAST_SLICE_ELEMENTS
        )
        return _SHARE_OF_ONE_SEARCH if may_split or goal.offload_bytes else 1.0

    def _best(self, whole: Plan, goal: Goal, search: _Search, limit: TimeLimit, progress: Progress) -> Plan:
        """Tries offload on the step as it is, and then on its best other variant."""
        best = self._or_offloaded(whole, whole, goal, limit, progress)
        if self._is_cheap(best, goal) or (split := self._best_split(whole, goal, search, limit)) is whole:
            return best
        return self._or_offloaded(self._better(best, split, goal), split, goal, limit, progress)

    def _or_offloaded(
        self, best: Plan, start: Plan, goal: Goal, limit: TimeLimit, progress: Progress
    ) -> Plan:
        is_free = _meets(best, goal) and best.prediction.compute_overhead <= _NEGLIGIBLE_OVERHEAD
        if is_free or not goal.offload_bytes:
            return best
        plans = self._variant(self._graph_of(start).variant) if self._graph_of(start).variant else self._whole
        progress.stage("Trying offload")
        effort = Effort(limit.share(_SHARE_OF_ONE_SEARCH), progress)
        plan = None if plans is None else plan_with_offload(plans, start, goal, effort)
        return best if plan is None else self._better(best, plan, goal)

    def _best_split(self, whole: Plan, goal: Goal, search: _Search, limit: TimeLimit) -> Plan:
        """Tries to rerun loops, and then slices on top of the better of the two.

        One of each kind is tried whatever the clock says, since nothing else may fit.
        """
        if self._is_cheap(whole, goal):
            return whole
        # What a tighter budget would try could be faster here too.
        is_dear = whole.prediction.compute_overhead > _DEAR_OVERHEAD
        best, is_needed = whole, not _meets(whole, goal) or is_dear or self._is_quick_to_search
        for plans in self._with_loops_rerun(goal, is_needed, is_in_haste=not limit.allows()):
            best = self._better(best, search(plans), goal)
            if _meets(best, goal):
                break
        earlier_bytes = None
        for plans in (
            ()
            if self._is_cheap(best, goal)
            else self._in_slices(self._graph_of(best).variant, goal, is_needed)
        ):
            plan = search(plans)
            best, required_bytes = self._better(best, plan, goal), plan.prediction.required_bytes
            has_stalled = earlier_bytes and not self._has_gained(earlier_bytes, required_bytes)
            if _meets(best, goal) or has_stalled or not limit.allows():
                break
            earlier_bytes = required_bytes
        return best

    @property
    def _is_quick_to_search(self) -> bool:
        return len(self.graph.ops) <= _MOST_OPS_FOR_ALL_VARIANTS and not self.graph.backend.xla

    def _is_cheap(self, plan: Plan, goal: Goal) -> bool:
        most_overhead = _NEGLIGIBLE_OVERHEAD if self._is_quick_to_search else _CHEAP_OVERHEAD
        return _meets(plan, goal) and plan.prediction.compute_overhead <= most_overhead

    def _better(self, best: Plan, plan: Plan, goal: Goal) -> Plan:
        is_smaller = self._has_gained(best.prediction.required_bytes, plan.prediction.required_bytes)
        is_better = goal.rank(plan.prediction) < goal.rank(best.prediction)
        return self._adopted(plan) if is_better and (is_smaller or _meets(plan, goal)) else best

    def _graph_of(self, plan: Plan) -> Graph:
        return plan.predictor_or(self.predictor).graph

    def _adopted(self, plan: Plan) -> Plan:
        """Drops what holds only for the variant: the names of its own ops, and that it needs no plan."""
        nodes = [name for name in plan.checkpoint_nodes if name in self.graph.op_by_name]
        return replace(plan, checkpoint_nodes=nodes, notices=())

    def _has_gained(self, earlier_bytes: int, later_bytes: int) -> bool:
        return earlier_bytes - later_bytes > _LEAST_GAIN * (earlier_bytes - self.predictor.resident_bytes)

    def _room_bytes(self, goal: Goal) -> int:
        return (goal.budget_bytes or 0) - self.predictor.resident_bytes

    def _with_loops_rerun(self, goal: Goal, is_needed: bool, is_in_haste: bool = False) -> Iterator[Plans]:
        """Whole loops come first where one fits the budget, since the search then reruns only some."""
        sizes_bytes = saved_bytes(self.graph)
        if not goal.may_split or sum(sizes_bytes) < _LEAST_SAVED_BYTES[not is_needed]:
            return
        choices = (False, True) if max(sizes_bytes) < self._room_bytes(goal) and not is_in_haste else (True,)
        yield from self._affordable([Variant(reruns_loops=True, in_segments=each) for each in choices], goal)

    def _in_slices(self, base: Variant, goal: Goal, is_needed: bool) -> Iterator[Plans]:
        least_elements = 2 * LEAST_SLICE_ELEMENTS if is_needed else LEAST_WHOLE_ELEMENTS
        if not goal.may_split or self._largest_elements(base) < least_elements:
            return
        room_bytes = self._room_bytes(goal)
        first = self._largest_elements(base) // _FIRST_COUNTS[room_bytes <= 0]
        first = min(first, room_bytes // _ROOM_BYTES_PER_ELEMENT) if room_bytes > 0 else first
        first = 1 << max(first, LEAST_SLICE_ELEMENTS).bit_length() - 1
        sizes = (max(first // _SHRINKING**step, LEAST_SLICE_ELEMENTS) for step in range(_MOST_SIZES))
        for size in dict.fromkeys(sizes):
            variant = replace(base, slice_elements=size)
            if self._variant(variant) is None and size * _FIRST_COUNTS[1] <= self._largest_elements(base):
                return  # smaller slices would leave the largest tensors whole too
            yield from self._affordable([variant], goal)

    def _affordable(self, variants: Sequence[Variant], goal: Goal) -> Iterator[Plans]:
        found = filter(None, map(self._variant, variants))
        return (plans for plans in found if plans.predictor.time_factor - 1 <= goal.max_overhead)

    def _find_largest_elements(self, base: Variant) -> int:
        graph = (self.of(base) or self).graph
        return largest_elements(graph, Cutter(graph))


def _meets(plan: Plan, goal: Goal) -> bool:
    """No plan ends a search for the smallest."""
    return goal.budget_bytes is not None and goal.is_met(plan.prediction)
