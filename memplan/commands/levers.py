"""Finds what else would make a step fit. Each lever's figures come from its own trace and search."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Any

from memplan.analyze.graph.records import Category, Graph
from memplan.analyze.plans.plan import Plan
from memplan.analyze.plans.search_options import SearchOptions
from memplan.analyze.search.goal import Goal
from memplan.analyze.search.time_limit import TimeLimit
from memplan.commands.batch import divisors
from memplan.commands.graphs import GraphSource
from memplan.commands.max_batch import largest_within
from memplan.errors import InputError
from memplan.result import Lever
from memplan.sizes import GIB, Budget, round_up

_BATCH_NORM_NOTE = "batch norm then sees smaller batches"
_SEARCH_SHARE = 0.25  # of the time that is left, for one lever


class Price(IntEnum):
    """What a lever costs its user. Each costs more than all those before it together."""

    SHARDING = 1
    ACCUMULATION = 2
    OFFLOAD = 4
    PRECISION = 8
    OPTIMIZER = 16
    CARDS = 32


@dataclass(frozen=True, order=True)
class _Change:
    price: Price
    name: str
    flags: tuple[str, ...]
    request: Mapping[str, Any] = field(default_factory=dict, compare=False)
    note: str = ""
    offload_bytes: int = 0
    more_cards: int = 1  # a factor


_Changes = tuple[_Change, ...]


class _OutOfTimeError(Exception):
    pass


class Levers:
    """Tries the levers on a step whose best plan needs more than the goal allows."""

    def __init__(
        self,
        source: GraphSource,
        best: Plan,
        graph: Graph,
        goal: Goal,
        options: SearchOptions,
        limit: TimeLimit,
        trace_seconds: float,
    ) -> None:
        """A lever is only begun if the limit leaves `trace_seconds`, since a trace cannot be cut short."""
        assert goal.budget_bytes is not None
        self._source, self._graph, self._required_bytes = source, graph, best.prediction.required_bytes
        self._goal, self._budget_bytes, self._options = goal, goal.budget_bytes, options
        self._limit, self._trace_seconds = limit, trace_seconds
        self._weights_bytes = _resident_bytes(graph, Category.WEIGHTS)
        self._state_bytes = _resident_bytes(graph, Category.OPTIMIZER_STATE)
        self._trainable_bytes = min(4 * graph.model.trainable_parameters, self._weights_bytes)
        self._tried: dict[_Changes, Lever] = {}
        self.is_cut_short = False

    @property
    def may_help(self) -> bool:
        return not self._source.is_fixed and self._weights_bytes < self._budget_bytes

    def find(self, may_add_cards: bool) -> list[Lever]:
        """Returns each lever alone, and then sets of them. It marks the cheapest that fits."""
        found: list[_Changes] = []

        def add(make: Callable[[], _Changes]) -> None:
            with suppress(InputError):  # a lever does not apply where the command would refuse its flag
                if (changes := make()) and self._try(changes) and changes not in found:
                    found.append(changes)

        try:
            for make in (self._accumulation, self._precision, self._optimizer, self._offload, self._sharding):
                add(make)
            add(lambda: self._together(found))
            if may_add_cards:
                add(self._cards)
                if not any(self._tried[each].fits for each in found if _price(each) < Price.CARDS):
                    add(self._sharded_cards)
        except _OutOfTimeError:
            self.is_cut_short = True
        if fitting := [each for each in found if self._tried[each].fits]:
            self._tried[min(fitting, key=_cost)].is_cheapest = True
        return [self._tried[each] for each in found]

    def _together(self, found: list[_Changes]) -> _Changes:
        """Starts from all levers that help and cost less than one that fits, and drops the dearest first."""
        most_price = min((_price(each) for each in found if self._tried[each].fits), default=Price.CARDS)
        helpful = (each for each in found if self._tried[each].required_bytes < self._required_bytes)
        kept = tuple(sorted(change for each in helpful for change in each if change.price < most_price))
        if len(kept) < 2 or not self._try(kept).fits:
            return kept if most_price == Price.CARDS else ()
        for change in reversed(kept):
            others = tuple(each for each in kept if each is not change)
            if others and self._try(others).fits:
                kept = others
        others = tuple(each for each in kept if each.price is not Price.ACCUMULATION)
        return kept if others == kept else self._accumulation(others)

    def _accumulation(self, others: _Changes = ()) -> _Changes:
        def change(factor: int) -> _Change:
            count = self._graph.batch.accumulate * factor
            return _Change(
                Price.ACCUMULATION, "accumulation", ("--accumulate", str(count)), {"accumulate": count}
            )

        sums_bytes = 0 if self._graph.batch.accumulate > 1 else self._trainable_bytes
        return self._least_split(change, others, self._weights_bytes + self._state_bytes + sums_bytes)

    def _cards(self, others: _Changes = ()) -> _Changes:
        def change(factor: int) -> _Change:
            flags = "--num-clones", str(self._source.topology.num_clones * factor)
            return _Change(Price.CARDS, "more cards", flags, more_cards=factor)

        state_bytes = 0 if others or self._source.request.shard_optimizer else self._state_bytes
        return self._least_split(change, others, self._weights_bytes + state_bytes)

    def _sharding(self) -> _Changes:
        return self._shards if self._source.topology.num_replicas > 1 else ()

    def _sharded_cards(self) -> _Changes:
        return self._shards and self._cards(self._shards)

    @property
    def _shards(self) -> _Changes:
        if self._source.request.shard_optimizer or self._state_bytes < self._trainable_bytes / 2:
            return ()
        return (
            _Change(Price.SHARDING, "sharded optimizer", ("--shard-optimizer",), {"shard_optimizer": True}),
        )

    def _least_split(self, change: Callable[[int], _Change], others: _Changes, fixed_bytes: int) -> _Changes:
        """Returns the changes for the fewest parts of a batch that fit, or for the most if none does."""
        batch = self._graph.batch
        size = (batch.size or 0) // (batch.topology.num_replicas * batch.accumulate)
        if not (sizes := divisors(size)[:-1]):
            return ()

        def changes(smaller: int) -> _Changes:
            return tuple(sorted((*others, change(size // smaller))))

        guess = size * (self._budget_bytes - fixed_bytes) // max(self._required_bytes - fixed_bytes, 1)
        found = largest_within(
            lambda smaller: self._try(changes(smaller)).required_bytes,
            self._budget_bytes,
            guess,
            fixed_bytes,
            sizes=sizes,
        )
        return changes(found or 1)

    def _precision(self) -> _Changes:
        if self._graph.backend.precision != "float32":
            return ()
        device = self._source.device
        is_old = device.is_gpu and not device.has_tensor_cores("bfloat16")
        policy = "mixed_float16" if is_old else "mixed_bfloat16"
        flags, note = ("--precision", policy), "activations have 16 bits"
        return (_Change(Price.PRECISION, "mixed precision", flags, {"precision": policy}, note),)

    def _optimizer(self) -> _Changes:
        """Tries momentum where it may be enough, and else plain SGD."""
        sums_bytes = self._trainable_bytes if self._graph.batch.accumulate > 1 else 0
        slots = round((self._state_bytes - sums_bytes) / max(self._trainable_bytes, 1))
        if slots < 1:
            return ()

        def changes(name: str) -> _Changes:
            flags, note = ("--optimizer", name), "the optimizer needs its own learning rate"
            return (_Change(Price.OPTIMIZER, "lighter optimizer", flags, {"optimizer": name}, note),)

        may_suffice = self._required_bytes - (slots - 1) * self._trainable_bytes <= self._budget_bytes
        return changes(
            "momentum" if slots > 1 and may_suffice and self._try(changes("momentum")).fits else "sgd"
        )

    def _offload(self) -> _Changes:
        """Offers room for the optimizer's state, and for more tensors than the smallest plan holds."""
        if self._goal.offload_bytes or self._source.request.xla or not self._source.device.is_gpu:
            return ()
        host_bytes = round_up(self._state_bytes + 2 * self._required_bytes, GIB)
        options = replace(self._options, budget=Budget(self._budget_bytes), offload_bytes=host_bytes)
        state = options.for_offload(self._source.request, self._source.device).state_offload
        flags, request = ("--offload", f"{host_bytes // GIB}GiB"), {"xla": False, "state_offload": state}
        changes = (_Change(Price.OFFLOAD, "offload", flags, request, "the time is an estimate", host_bytes),)
        return changes if self._try(changes).required_bytes < self._required_bytes else ()

    def _try(self, changes: _Changes) -> Lever:
        if changes not in self._tried:
            if not self._limit.allows(self._trace_seconds):
                raise _OutOfTimeError
            self._tried[changes] = self._planned(changes)
        return self._tried[changes]

    def _planned(self, changes: _Changes) -> Lever:
        request = {name: value for change in changes for name, value in change.request.items()}
        topology = self._source.topology
        clones = topology.num_clones * max(change.more_cards for change in changes)
        source = self._source
        if clones != topology.num_clones:  # which a live step refuses
            source = source.over(replace(topology, num_clones=clones))
        source = source.changed(**request)
        offload_bytes = max(self._goal.offload_bytes, *(change.offload_bytes for change in changes))
        changes = tuple(sorted(changes, key=lambda change: change.price is not Price.CARDS))
        flags = [word for change in changes for word in change.flags]

        plans = source.plans(self._graph.batch.size, [])
        source.progress.stage(f"Trying {' '.join(flags)}")
        goal = replace(self._goal, offload_bytes=offload_bytes)
        prediction = plans.quickly(goal, self._limit.share(_SEARCH_SHARE)).prediction

        splits_batch = "--accumulate" in flags or ("--num-clones" in flags and not source.request.sync_bn)
        notes = [_BATCH_NORM_NOTE] * (splits_batch and plans.graph.model.has_batch_norm)
        notes += [change.note for change in changes if change.note]
        notes += ["it is not compiled with XLA"] * (self._graph.backend.xla and not plans.graph.backend.xla)
        return Lever(
            name=", ".join(change.name for change in changes),
            flags=flags,
            predicted_peak_bytes=prediction.peak.predicted_bytes,
            required_bytes=prediction.required_bytes,
            compute_overhead=prediction.compute_overhead,
            fits=prediction.required_bytes <= self._budget_bytes,
            note="; ".join(notes),
        )


def _price(changes: _Changes) -> int:
    return sum(change.price for change in changes)


def _cost(changes: _Changes) -> tuple[int, int]:
    return max(change.more_cards for change in changes), _price(changes)


def _resident_bytes(graph: Graph, category: Category) -> int:
    first = (tensor for tensor in graph.tensors if graph.ops[tensor.producer].clone == 0)
    return sum(tensor.size_bytes for tensor in first if tensor.resident is category)
