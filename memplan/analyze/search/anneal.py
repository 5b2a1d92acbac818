"""Anneals whole schedules toward the least cost, with a penalty on memory above the budget."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from memplan.analyze.search.moves import below, crowded_slot, keep_instead, relieve, shift, uniform
from memplan.analyze.search.problem import Problem, Schedule
from memplan.analyze.search.slots import (
    EMPTY,
    INPUTS,
    OVERWRITES,
    State,
    Tables,
    compiled,
    excess_bytes,
    lay_out,
    neighbors,
    schedule_of,
    undo,
    update_tree,
)

_PRICE_STEP = 1.5
_HIGHEST_PRICE = 1e3


@dataclass(frozen=True)
class Point:
    """A schedule with its cost and peak, as the problem counts them."""

    schedule: Schedule
    cost: float
    peak_bytes: int
    kept: NDArray[np.bool_] | None = None  # by node, where a list of kept values states the schedule


def measure(tables: Tables, schedule: Schedule) -> Point:
    cost, peak_bytes, _ = walk_back(tables, schedule, 0, np.empty(len(tables.nodes), np.int32))
    return Point(schedule, cost, peak_bytes)


@compiled
def walk_back(tables: Tables, schedule: Schedule, budget_bytes: int, is_live: Any) -> Any:
    """Returns the cost, the peak, and the excess bytes summed over all runs. `is_live` is work space."""
    live_bytes = 0
    for node in range(len(tables.nodes)):
        is_live[node] = tables.nodes[node].held_to_end
        live_bytes += is_live[node] * tables.nodes[node].size_bytes
    cost, peak_bytes, excess = 0.0, 0, 0
    for position in range(len(schedule) - 1, -1, -1):
        node = schedule[position]
        record = tables.nodes[node]
        live_bytes -= is_live[node] * record.size_bytes
        is_live[node] = False
        new_bytes = record.size_bytes
        for source in neighbors(tables, node, OVERWRITES):
            if not is_live[source]:
                new_bytes = 0
        for source in neighbors(tables, node, INPUTS):
            if not is_live[source]:
                is_live[source] = True
                live_bytes += tables.nodes[source].size_bytes
        used_bytes = live_bytes + new_bytes + record.temporary_bytes
        peak_bytes = max(peak_bytes, used_bytes)
        excess += max(used_bytes - budget_bytes, 0)
        cost += record.cost
    return cost, peak_bytes, excess


class Chain(ABC):
    """A walk over schedules. It raises the price of excess memory until it spends time within budget."""

    def __init__(
        self, problem: Problem, tables: Tables, start: Point, seed: int, is_strict: bool = False
    ) -> None:
        """Starts a chain. A strict one keeps the price of excess memory high."""
        self._tables = tables
        self._random = np.random.default_rng(seed)
        self.current = start
        values = [node for node in problem.nodes if node.rerunnable and node.size_bytes] or problem.nodes
        self._typical_cost = float(np.mean([node.cost for node in values])) or 1.0
        self._typical_bytes = float(np.mean([node.size_bytes for node in values])) or 1.0
        # In typical costs, for one typical tensor too many during one run.
        self._lowest_price = 30.0 if is_strict else 1e-4
        self._price = max(0.1, self._lowest_price)

    def run(self, budget_bytes: int, temperature: float, moves: int) -> Point | None:
        """Returns the cheapest schedule within budget that it passed. `temperature` is in typical costs."""
        cost_per_byte = self._price * self._typical_cost / self._typical_bytes
        self.current, best, share_within = self._walk(
            budget_bytes, temperature * self._typical_cost, cost_per_byte, moves
        )
        self._price *= _PRICE_STEP if share_within < 0.1 else 1 / _PRICE_STEP
        self._price = min(max(self._price, self._lowest_price), _HIGHEST_PRICE)
        return best

    @abstractmethod
    def _walk(
        self, budget_bytes: int, temperature: float, cost_per_byte: float, moves: int
    ) -> tuple[Point, Point | None, float]:
        """Returns the last point, the best within budget or None, and the share of moves within budget."""


class Annealer(Chain):
    def _walk(self, budget_bytes: int, temperature: float, cost_per_byte: float, moves: int) -> Any:
        state = lay_out(self._tables, self.current.schedule, int(self._random.integers(1 << 62)))
        best_slots = np.full(len(state.slots), EMPTY, np.int32)
        byte_slots = self._typical_bytes * len(state.slots) / len(self.current.schedule) / 4
        share_within = _anneal(state, best_slots, budget_bytes, temperature, cost_per_byte, byte_slots, moves)
        last = measure(self._tables, schedule_of(state))
        best = (
            measure(self._tables, best_slots[best_slots != EMPTY].astype(np.int64)) if share_within else None
        )
        return last, best, share_within


@compiled
def _anneal(
    state: State,
    best_slots: Any,
    budget_bytes: int,
    temperature: float,
    cost_per_byte: float,
    typical_byte_slots: float,
    moves: int,
) -> float:
    """Returns the share of the moves after which the schedule was within budget."""
    totals = state.totals[0]
    excess = excess_bytes(state, budget_bytes, math.inf)
    best_cost, next_copy, within = math.inf, 0, 0
    for move in range(moves + 1):
        if excess == 0:
            within += 1
            # Copying a long schedule after each small gain would take longer than the moves.
            if totals.cost <= best_cost and (move >= next_copy or move == moves):
                best_cost, next_copy = totals.cost * (1 - 1e-12), move + len(best_slots) // 256
                for slot in range(len(best_slots)):
                    best_slots[slot] = state.slots[slot].node

        totals.edits = 0
        cost, byte_slots = totals.cost, totals.byte_slots
        allowance = -temperature * math.log(1 - uniform(state))
        kind = uniform(state)
        if kind < 0.4:
            record = state.nodes[below(state, len(state.nodes))]
            shift(state, record.runs[below(state, record.count)])
            # A shift costs nothing, so short lifetimes are what gives it a direction.
            allowance -= temperature * (totals.byte_slots - byte_slots) / typical_byte_slots
        elif kind < 0.6:
            update_tree(state)
            slot = crowded_slot(state, budget_bytes) if below(state, 4) else below(state, len(state.slots))
            relieve(state, slot, EMPTY)
        else:
            kept = keep_instead(state)
            for _ in range(0 if kept == EMPTY else below(state, 3)):
                update_tree(state)
                if state.tree[1].peak_bytes > budget_bytes:
                    relieve(state, crowded_slot(state, budget_bytes), kept if below(state, 2) else EMPTY)
        if totals.edits == 0:
            continue

        most_excess = excess + (allowance - (totals.cost - cost)) / cost_per_byte
        if most_excess >= 0:
            update_tree(state)
            new_excess = excess_bytes(state, budget_bytes, most_excess)
            if new_excess <= most_excess:
                excess = new_excess
                continue
        undo(state)
    update_tree(state)
    return within / (moves + 1)


def cache_folder() -> Path | None:
    """Returns where Numba keeps the compiled annealer."""
    folder = cast(Any, _anneal).stats.cache_path
    return None if folder is None else Path(folder)
