"""Traces the whole curve of memory against time, for no budget in particular.

Every budget then picks from the same plans, so a larger one is never slower, and none beats the smallest.
Each function is one lane of work, and returns the trials that it has screened.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from memplan.analyze.search.anneal import Annealer, Point
from memplan.analyze.search.blocks import twin_groups
from memplan.analyze.search.goal import Goal
from memplan.analyze.search.node_lists import ListAnnealer, droppable, keeping, kept_by, spliced
from memplan.analyze.search.planner import Planner, Trial

_LEAST_REPEATS = 8
_BLOCK_FACTOR, _BLOCK_MOVES, _BLOCK_PATIENCE = 0.85, 150, 5
_SPLICES = 64
_TEMPERATURE = 0.01  # in typical costs of one op


def pareto_front(trials: Sequence[Trial]) -> list[Trial]:
    front: list[Trial] = []
    for trial in sorted(trials, key=lambda trial: (trial.required_bytes, trial.compute_overhead)):
        if not front or trial.compute_overhead < front[-1].compute_overhead:
            front.append(trial)
    return front


def _between(start: Point, end: Point, along: float) -> int:
    """Returns a peak on the way from one point to the other, in steps of equal ratio."""
    return int(max(start.peak_bytes, 1) * (max(end.peak_bytes, 1) / max(start.peak_bytes, 1)) ** along)


def glide(
    planner: Planner, start: Point, end: Point, temperature: float, moves: int, rounds: Iterator[float]
) -> list[Trial]:
    """Anneals one schedule while the budget moves slowly from the start's peak to the end's."""
    chain = Annealer(planner.problem, planner.tables, start, seed=3)
    points = (chain.run(_between(start, end, along), temperature, moves) or chain.current for along in rounds)
    return list(map(planner.screen, points))


def lists_along(planner: Planner, front: Sequence[Trial], moves: int, rounds: Iterator[float]) -> list[Trial]:
    """Anneals a list of nodes for falling budgets, from the last list or from what the front's plan keeps."""
    trials: list[Trial] = []
    chain = ListAnnealer(planner.problem, planner.tables, planner.keeping_all(), seed=2)
    for along in rounds:
        budget_bytes = _between(front[-1].point, front[0].point, along)
        near = min(front, key=lambda trial: abs(trial.point.peak_bytes - budget_bytes)).point
        points = [chain.run(budget_bytes, _TEMPERATURE, moves) or chain.current]
        points.append(keeping(planner.tables, kept_by(planner.problem, near.schedule)))
        chain.current = min(points, key=lambda each: (max(each.peak_bytes, 1.02 * budget_bytes), each.cost))
        trials.append(planner.screen(chain.current))
    return trials


def defragment(planner: Planner, start: Trial, moves: int, rounds: Iterator[float]) -> list[Trial]:
    """Walks among the plans that require no more than the start. Some pack better at a higher peak."""
    random, trials = np.random.default_rng(5), [start]
    chain = Annealer(planner.problem, planner.tables, start.point, seed=5, is_strict=True)
    for _ in rounds:
        last = trials[-1]
        chain.current, room_bytes = last.point, last.required_bytes - planner.predictor.resident_bytes
        peak_bytes = last.point.peak_bytes
        budget_bytes = int(random.uniform(0.98 * peak_bytes, max(room_bytes, 1.02 * peak_bytes)))
        temperature = _TEMPERATURE * 10 ** random.uniform(-1, 1)
        point = chain.run(budget_bytes, temperature, int(moves / 4 * 0.02 ** random.random()))
        trial = planner.screen(point or chain.current, last.required_bytes)
        if trial.required_bytes <= last.required_bytes:
            trials.append(trial)
    return trials[1:]


def block_by_block(planner: Planner, rounds: Iterator[float]) -> list[Trial]:
    """Searches one block's list for all blocks that are like it, and then mixes each list with the next.

    It returns nothing for a step that does not repeat itself.
    """
    tables, groups = planner.tables, twin_groups(planner.predictor.graph, planner.problem)
    choices = groups[droppable(tables)]
    if not 0 < _LEAST_REPEATS * len(set(choices.tolist())) <= len(choices):
        return []
    chain = ListAnnealer(planner.problem, tables, plain := planner.keeping_all(), seed=4)
    chain.groups, points, budget_bytes, stalled = groups, [plain], plain.peak_bytes, 0
    temperature = _TEMPERATURE / 2 * len(choices) / len(set(choices.tolist()))
    for _ in rounds:
        point = chain.run(budget_bytes, temperature, _BLOCK_MOVES) or chain.current
        stalled = 0 if point.peak_bytes < min(each.peak_bytes for each in points) else stalled + 1
        points.append(point)
        if stalled > 2 * _BLOCK_PATIENCE:
            break
        if point.peak_bytes <= budget_bytes:
            budget_bytes = int(point.peak_bytes * _BLOCK_FACTOR)
    front = pareto_front([Trial(point, point.peak_bytes, point.cost) for point in points])
    span = np.log(front[-1].required_bytes / max(front[0].required_bytes, 1)) or 1.0
    mixed = [trial.point for trial in front]
    for low, high in pairwise(front):
        count = int(_SPLICES * np.log(high.required_bytes / max(low.required_bytes, 1)) / span)
        mixed += [spliced(tables, low.point, high.point, (at + 1) / (count + 1)) for at in range(count)]
    return list(map(planner.screen, mixed))


def smallest(trials: Sequence[Trial]) -> Trial:
    return min(trials, key=Goal().rank)
