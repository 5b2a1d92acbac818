"""Searches among the plans that can be stated as a list of forward values to keep.

The backward pass makes every other forward value again, once, when it first needs it.
"""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from memplan.analyze.jit import jit
from memplan.analyze.search.anneal import Chain, Point, walk_back
from memplan.analyze.search.problem import Problem, Schedule
from memplan.analyze.search.slots import INPUTS, READERS, Tables, compiled, neighbors
from memplan.analyze.simulate.simulator import Integers

Kept = NDArray[np.bool_]  # by node
_SIDES: tuple[Any, ...] = "left", "right"


def droppable(tables: Tables) -> Kept:
    mask: Kept = tables.nodes["forward"] & tables.nodes["rerunnable"]
    return mask


def keeping(tables: Tables, nodes: Iterable[int]) -> Point:
    kept = ~droppable(tables)
    kept[list(nodes)] = True
    return _point(tables, kept)


def spliced(tables: Tables, first: Point, second: Point, share: float) -> Point:
    """Keeps what `first` does in this share of the forward pass, and what `second` does after it."""
    assert first.kept is not None and second.kept is not None
    choices = np.flatnonzero(droppable(tables))
    end = choices[int(share * (len(choices) - 1))]
    return _point(tables, np.concatenate([first.kept[:end], second.kept[end:]]))


def kept_by(problem: Problem, schedule: Schedule) -> list[int]:
    """Returns the forward values whose first run is read by the backward pass or by a rerun."""
    runs = [0] * len(problem.nodes)
    kept: set[int] = set()
    for index in schedule.tolist():
        node = problem.nodes[index]
        if runs[index] or not node.forward:
            kept.update(source for source in node.inputs if runs[source] == 1)
        runs[index] += 1
    return sorted(index for index in kept if problem.nodes[index].forward and problem.nodes[index].rerunnable)


def _point(tables: Tables, kept: Kept) -> Point:
    schedule = np.empty(2 * len(kept), np.int64)
    length, cost, peak_bytes, _ = _evaluate(tables, kept, 0, schedule, _scratch(tables))
    return Point(schedule[:length], cost, peak_bytes, kept)


def _scratch(tables: Tables) -> Any:
    return np.empty((2, len(tables.nodes) + len(tables.edges)), np.int32)


class ListAnnealer(Chain):
    """Anneals the list. Each move costs a pass over the whole schedule."""

    groups: Integers | None = None  # by node: those of one group are kept or dropped together

    def _walk(self, budget_bytes: int, temperature: float, cost_per_byte: float, moves: int) -> Any:
        assert self.current.kept is not None
        kept, best = self.current.kept.copy(), self.current.kept.copy()
        choices = np.flatnonzero(droppable(self._tables))
        groups = np.arange(len(kept)) if self.groups is None else self.groups
        if self.groups is not None:  # the middle one stands for its group, since it has typical neighbors
            members = (choices[groups[choices] == group] for group in np.unique(groups[choices]))
            choices = np.array(sorted(each[len(each) // 2] for each in members), np.int64)
        by_group = np.argsort(groups, kind="stable")
        twins = np.stack([by_group, *(np.searchsorted(groups[by_group], groups, side) for side in _SIDES)])
        draws = self._random.random((moves if len(choices) else 0, 4))
        work = np.empty(2 * len(kept), np.int64), _scratch(self._tables)
        share_within = _anneal(
            self._tables, kept, best, choices, twins, draws, budget_bytes, temperature, cost_per_byte, *work
        )
        return _point(self._tables, kept), _point(self._tables, best) if share_within else None, share_within


@compiled
def _decode(tables: Tables, kept: Kept, schedule: Schedule, scratch: Any) -> int:
    is_ready, pending = scratch[0], scratch[1]
    for node in range(len(kept)):
        is_ready[node] = kept[node]
    length = 0
    for node in range(len(kept)):
        pending[0], count = node, 1
        while count > 0:
            top, depth = pending[count - 1], count
            if not tables.nodes[node].forward:
                for source in neighbors(tables, top, INPUTS):
                    if not is_ready[source] and count == depth:
                        pending[count] = source
                        count += 1
            if count == depth:
                count -= 1
                schedule[length] = top
                length += 1
                if top != node:
                    is_ready[top] = True
    return length


@compiled
def _evaluate(tables: Tables, kept: Kept, budget_bytes: int, schedule: Schedule, scratch: Any) -> Any:
    """Returns the schedule's length, cost, peak, and bytes above the budget summed over its runs."""
    length = _decode(tables, kept, schedule, scratch)
    cost, peak_bytes, excess_bytes = walk_back(tables, schedule[:length], budget_bytes, scratch[0])
    return length, cost, peak_bytes, excess_bytes


@compiled
def _set_with_twins(kept: Kept, twins: Any, node: int, is_kept: bool) -> None:
    """`twins` has the nodes sorted by group, and for each node where its group starts and ends."""
    for position in range(twins[1, node], twins[2, node]):
        kept[twins[0, position]] = is_kept


@jit
def _anneal(
    tables: Tables,
    kept: Kept,
    best: Kept,
    choices: Any,
    twins: Any,
    draws: Any,
    budget_bytes: int,
    temperature: float,
    cost_per_byte: float,
    schedule: Schedule,
    scratch: Any,
) -> float:
    """Returns the share of the moves after which the list was within budget."""
    _, cost, _, excess = _evaluate(tables, kept, budget_bytes, schedule, scratch)
    best_cost, within = (cost, 1) if excess == 0 else (math.inf, 0)
    for pick, kind, direction, chance in draws:
        position = int(pick * len(choices))
        if kind < 0.7:  # most values are dropped, and the kept ones are those worth a second look
            for _ in range(len(choices)):
                if kept[choices[position]]:
                    break
                position = (position + 1) % len(choices)
        node = other = choices[position]
        if kind < 0.5:  # keep a value a few edges away instead
            for hop in range(1 + int(kind * 6)):
                others = neighbors(tables, other, INPUTS if direction < 0.5 else READERS)
                nearby = others[int(direction * 997 ** (hop + 1)) % len(others)] if len(others) else other
                if tables.nodes[nearby].forward and tables.nodes[nearby].rerunnable:
                    other = nearby
        was_kept = kept[node], kept[other]
        _set_with_twins(kept, twins, other, True)
        _set_with_twins(kept, twins, node, not was_kept[0])

        _, new_cost, _, new_excess = _evaluate(tables, kept, budget_bytes, schedule, scratch)
        if new_cost - cost + cost_per_byte * (new_excess - excess) <= -temperature * math.log(1 - chance):
            cost, excess = new_cost, new_excess
        else:
            _set_with_twins(kept, twins, node, was_kept[0])
            _set_with_twins(kept, twins, other, was_kept[1])
        if excess == 0:
            within += 1
            if cost < best_cost:
                best_cost = cost
                for index in range(len(kept)):
                    best[index] = kept[index]
    return within / (len(draws) + 1)
