"""Finds the plan that best meets a goal.

A sweep down through all budgets gives a coarse curve and a start. By default `whole_curve` then refines all
of it. Against a clock, and for a cost graph, annealing lowers the cost near the goal alone, and small changes
are judged one by one on the allocator replay. The search steers by screened trials, and confirms those that
it returns.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np

from memplan.analyze.search import whole_curve
from memplan.analyze.search.anneal import Annealer, Chain, Point
from memplan.analyze.search.effort import Effort
from memplan.analyze.search.goal import Goal
from memplan.analyze.search.node_lists import ListAnnealer, keeping, kept_by
from memplan.analyze.search.planner import Planner, Trial
from memplan.analyze.search.whole_curve import pareto_front, smallest

# Temperatures are in typical costs of one op.
_HOT, _WARM, _MILD, _COLD = 0.1, 0.02, 0.01, 0.002
_REHEATS = (4.0, 2.0, 1.0, 0.5, 0.2)
_FEW_NODES = 40
_MANY_NODES = 1000  # beyond them, a round grows with the square root
_MOST_NODES_ONE_BY_ONE = 4000  # beyond them, blocks that repeat are searched once
_FEW_INNER_EVENTS = 4000
_SWEEP_FACTOR = 0.92  # from one budget to the next
_PATIENCE = 8  # rounds over a budget before it counts as out of reach
_BUDGET_STEP = 0.006
_OUT_OF_REACH = 0.8  # of the lowest peak so far


def _lists(trials: list[Trial]) -> list[Trial]:
    return [trial for trial in trials if trial.point.kept is not None]


class Search:
    """A search for one goal, which starts with a sweep. Its best is no worse than any of `known_lists`."""

    def __init__(
        self,
        planner: Planner,
        goal: Goal,
        effort: Effort,
        known_lists: Sequence[Point] = (),
        until_met: bool = False,
    ) -> None:
        """`until_met` ends the sweep at the first plan that meets the goal, which a whole one passes too."""
        self._planner = planner
        self._goal = goal
        count = len(planner.problem.nodes)
        self._moves = max(12 * min(count, math.isqrt(_MANY_NODES * count)), 4000)  # in a round
        # Every round ends with a replay, which long loops make slow.
        share = max(min(_FEW_INNER_EVENTS / (planner.predictor.inner_event_count + 1), 1), 1 / 8)
        self.effort = effort
        self._judged: dict[int, Trial] = {}  # by position in `trials`
        self.trials = [planner.screen(point) for point in (planner.keeping_all(), *known_lists)]
        self._start, self._is_by_block = self.trials[0].point, False  # where the sweep and the glides begin
        if planner.problem.nodes and not (until_met and self._is_met_by(self.trials[0])):
            is_large = count > _MOST_NODES_ONE_BY_ONE
            if is_large and (by_block := whole_curve.block_by_block(planner, effort.rounds(200, 0.15))):
                self.trials += by_block
                # Above their lowest peak, these lists leave little to gain.
                self._start, self._is_by_block = smallest(by_block).point, True
                share *= _MOST_NODES_ONE_BY_ONE / count
            self.trials += self._sweep(effort.rounds(400, 0.3), until_met)
        self._cooling_rounds, self._polishing_rounds = int(64 * share) + 1, int(160 * share) + 1

    def aim_at(self, goal: Goal) -> None:
        self._goal = goal

    @property
    def is_for_any_goal(self) -> bool:
        """Whether `refine` does the same for every goal."""
        return not (self.effort.has_limit or self._planner.predictor.graph.backend.is_cost_graph)

    @property
    def best(self) -> Trial:
        return self._confirmed(lambda trials: [min(trials, key=self._goal.rank)])[0]

    @property
    def best_list(self) -> Trial:
        """Returns the best of the plans that a list of nodes can state."""
        return self._confirmed(lambda trials: [min(_lists(trials), key=self._goal.rank)])[0]

    def front(self) -> list[Trial]:
        """Returns the Pareto front of memory and compute, by rising memory."""
        return self._confirmed(pareto_front)

    def _confirmed(self, choose: Callable[[list[Trial]], list[Trial]]) -> list[Trial]:
        """Judges the chosen trials until all are confirmed. The others can only turn out worse."""
        while True:
            trials = [self._judged.get(position, trial) for position, trial in enumerate(self.trials)]
            chosen = choose(trials)
            if (unsure := next((trial for trial in chosen if not trial.is_confirmed), None)) is None:
                return chosen
            judged = self._planner.judge(unsure.point, unsure.required_bytes)
            for position, trial in enumerate(trials):
                if np.array_equal(trial.point.schedule, unsure.point.schedule) and not trial.is_confirmed:
                    self._judged[position] = replace(judged, point=trial.point)

    def _is_met_by(self, trial: Trial) -> bool:
        if self._goal.is_met(trial) and not trial.is_confirmed:
            trial = self._planner.judge(trial.point, self._goal.budget_bytes)
        return self._goal.is_met(trial)

    @property
    def _favorite(self) -> Trial:
        return min(self.trials, key=self._goal.rank)

    def refine(self) -> None:
        goal = self._goal
        if self._planner.problem.nodes and self.is_for_any_goal:
            self._trace_whole_curve()
            return
        if not self._planner.problem.nodes or (goal.budget_bytes and self._is_met_by(self.trials[0])):
            return
        if goal.budget_bytes and goal.is_met(self.best):
            self._pursue(goal, polishes=2, until_share=1.0)
            return
        # Every budget out of the sweep's reach takes the path of `min`, so that what one finds all do.
        self._pursue(Goal(None, goal.max_overhead), polishes=1, until_share=0.8)
        reached_bytes = max(self._favorite.required_bytes, goal.budget_bytes or 0)
        self._cooling_rounds //= 3  # it starts close to its end
        self._pursue(Goal(reached_bytes, goal.max_overhead), polishes=1, until_share=1.0)

    def _trace_whole_curve(self) -> None:
        planner, moves, rounds = self._planner, self._moves, self.effort.rounds
        top, final_goal, self._goal = self._start, self._goal, Goal()
        glides = 3 * self._cooling_rounds // 2
        polishes = self._polishing_rounds = self._polishing_rounds // 2 + 1

        def lowest() -> list[Trial]:
            found = self._refine_plan(0.5)
            start = smallest([*self.trials, *found])
            return [*found, *whole_curve.defragment(planner, start, moves, rounds(polishes, 0.65))]

        def glide(start: Point, end: Point, temperature: float, until_share: float) -> list[Trial]:
            return whole_curve.glide(planner, start, end, temperature, moves, rounds(glides, until_share))

        def lists_or_glide() -> list[Trial]:
            if self._is_by_block:
                return glide(top, self._favorite.point, _MILD, 0.85)
            front, count = pareto_front(self.trials), self._cooling_rounds
            return whole_curve.lists_along(planner, front, min(moves // 32, 300), rounds(count, 0.85))

        if len(planner.problem.nodes) <= _FEW_NODES:
            self._in_parallel(*(partial(self._reheat, seed, 0.4) for seed in (7, 8)))
        self._in_parallel(lowest, lambda: glide(top, self._favorite.point, _COLD, 0.65))
        self._in_parallel(
            lambda: [*lists_or_glide(), *self._polish(3, 1.0)],
            lambda: [*glide(self._favorite.point, top, _MILD, 0.85), *self._polish(4, 1.0)],
        )
        self._goal = final_goal

    def _pursue(self, goal: Goal, polishes: int, until_share: float) -> None:
        final_goal, self._goal = self._goal, goal
        start_share = self.effort.done_share

        def until(part: float) -> float:
            return start_share + part * (until_share - start_share)

        if len(self._planner.problem.nodes) <= _FEW_NODES:
            self._in_parallel(*(partial(self._reheat, seed, until(0.2)) for seed in (7, 8)))
        self._in_parallel(partial(self._refine_plan, until(0.6)), partial(self._refine_list, until(0.6)))
        for done in range(1, polishes + 1):
            share = until(0.6 + 0.4 * done / polishes)
            self._in_parallel(*(partial(self._polish, 2 * done + 1 + lane, share) for lane in range(2)))
        self._goal = final_goal

    def _in_parallel(self, *jobs: Callable[[], list[Trial]]) -> None:
        """Runs the work in threads, which use several cores since compiled loops release the lock."""
        with ThreadPoolExecutor(len(jobs)) as pool:
            try:
                found = list(pool.map(lambda job: job(), jobs))
            except BaseException:
                self.effort.cancelled.set()
                raise
        self.trials += [trial for trials in found for trial in trials]

    def _sweep(self, rounds: Iterator[float], until_met: bool) -> list[Trial]:
        """Lowers the budget each time that the chain nears it, until the peak stops falling."""
        planner, start = self._planner, self._start
        chain = Annealer(planner.problem, planner.tables, start, seed=0)
        trials = []
        budget_bytes = lowest_bytes = start.peak_bytes
        stalled = 0
        for _ in rounds:
            point = chain.run(budget_bytes, _WARM, self._moves) or chain.current
            trials.append(planner.screen(point))
            stalled = 0 if point.peak_bytes < 0.995 * lowest_bytes else stalled + 1
            lowest_bytes = min(lowest_bytes, point.peak_bytes)
            if stalled > 2 * _PATIENCE or (until_met and self._is_met_by(trials[-1])):
                break
            if point.peak_bytes <= 1.01 * budget_bytes:
                budget_bytes = int(min(budget_bytes, point.peak_bytes) * _SWEEP_FACTOR)
        return trials

    def _reheat(self, seed: int, until_share: float) -> list[Trial]:
        """Anneals several times from a high temperature, which only a small problem has the time for."""
        planner, best = self._planner, self._favorite
        budget_bytes = best.point.peak_bytes - 1 if self._goal.budget_bytes is None else self._ceiling_bytes
        chain = Annealer(planner.problem, planner.tables, best.point, seed)
        trials = []
        for done, _ in enumerate(self.effort.rounds(120, until_share)):
            point = chain.run(budget_bytes, _REHEATS[done % len(_REHEATS)], self._moves // 4)
            if point is not None:
                trials.append(planner.screen(point))
                if self._goal.budget_bytes is None and self._goal.is_met(trials[-1]):
                    budget_bytes = point.peak_bytes - 1
        return trials

    def _refine_plan(self, until_share: float) -> list[Trial]:
        chain = Annealer(self._planner.problem, self._planner.tables, self._favorite.point, seed=1)
        return self._cool(chain, self._favorite, self._moves, until_share)

    def _refine_list(self, until_share: float) -> list[Trial]:
        planner = self._planner
        schedules = (trial.point.schedule for trial in pareto_front(self.trials))
        starts = [keeping(planner.tables, kept_by(planner.problem, schedule)) for schedule in schedules]
        start = min([*_lists(self.trials), *map(planner.screen, starts)], key=self._goal.rank)
        chain = ListAnnealer(planner.problem, planner.tables, start.point, seed=2)
        return [start, *self._cool(chain, start, min(self._moves // 16, 800), until_share)]

    def _cool(self, chain: Chain, start: Trial, moves: int, until_share: float) -> list[Trial]:
        """Cools a chain, while steering the problem's budget to where the real requirement meets the goal."""
        goal, ceiling_bytes = self._goal, self._ceiling_bytes
        budget_bytes = start.point.peak_bytes
        if goal.budget_bytes is not None:
            budget_bytes += goal.budget_bytes - start.required_bytes
        elif goal.max_overhead == math.inf:  # a budget out of reach presses on every peak at once
            budget_bytes = ceiling_bytes = int(budget_bytes * _OUT_OF_REACH)
        trials: list[Trial] = []
        misses = 0
        for along in self.effort.rounds(self._cooling_rounds, until_share):
            budget_bytes = min(budget_bytes, ceiling_bytes) if misses else budget_bytes
            within = chain.run(budget_bytes, _HOT * (_COLD / _HOT) ** along, moves)
            trials.append(self._planner.screen(within or chain.current))
            misses = 0 if within else misses + 1
            if misses >= _PATIENCE:
                budget_bytes = min(trial.point.peak_bytes for trial in trials[-misses:])
                misses = 0
            elif not goal.wants_less_memory(trials[-1]):
                budget_bytes = min(int(budget_bytes * (1 + 2 * _BUDGET_STEP)), ceiling_bytes)
            elif within:
                budget_bytes = min(int(budget_bytes * (1 - _BUDGET_STEP)), ceiling_bytes)
        return trials

    @property
    def _ceiling_bytes(self) -> int:
        """The highest peak at which a schedule can still meet the goal."""
        budget_bytes, predictor = self._goal.budget_bytes, self._planner.predictor
        if budget_bytes is None:
            return 1 << 62
        if predictor.graph.split_devices:
            return sum(budget_bytes - held for held in predictor.graph.resident_bytes_by_clone)
        return budget_bytes - predictor.resident_bytes

    def _polish(self, seed: int, until_share: float) -> list[Trial]:
        planner, random = self._planner, np.random.default_rng(seed)
        trials = [self._favorite]
        chain = Annealer(planner.problem, planner.tables, trials[0].point, seed, is_strict=True)
        for _ in self.effort.rounds(self._polishing_rounds, until_share):
            chain.current = trials[-1].point
            budget_bytes = int(chain.current.peak_bytes * random.uniform(0.98, 1.06))
            moves = int(self._moves / 4 * 0.02 ** random.random())
            point = chain.run(min(budget_bytes, self._ceiling_bytes), _COLD, moves)
            point, rank = point or chain.current, self._goal.rank(trials[-1])
            if point.cost > trials[-1].point.cost and not self._goal.wants_less_memory(trials[-1]):
                continue
            trial = planner.screen(point, max(trials[-1].required_bytes, self._goal.budget_bytes or 0))
            if self._goal.rank(trial) <= rank:
                trials.append(trial)
        return trials
