"""Finds what else would make a step fit. Each lever's figures come from its own trace and search."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial

from memplan.analyze.graph.records import Category, Graph
from memplan.analyze.plans.plan import Plan
from memplan.analyze.plans.search_options import SearchOptions
from memplan.analyze.search.goal import Goal
from memplan.commands.batch import divisors
from memplan.commands.graphs import GraphSource
from memplan.commands.max_batch import largest_within
from memplan.errors import InputError
from memplan.result import Lever
from memplan.sizes import GIB, Budget, round_up

_BATCH_NORM_NOTE = "batch norm then sees smaller batches"


class Levers:
    """Tries the levers on a step whose best plan needs `required_bytes`, more than the goal allows."""

    def __init__(
        self, source: GraphSource, best: Plan, graph: Graph, goal: Goal, options: SearchOptions
    ) -> None:
        assert goal.budget_bytes is not None
        self._source, self._graph, self._required_bytes = source, graph, best.prediction.required_bytes
        self._goal, self._budget_bytes, self._options = goal, goal.budget_bytes, options
        self._time_limit_seconds = options.time_limit_seconds  # of which a quick search takes under a third
        self._weights_bytes = _resident_bytes(graph, Category.WEIGHTS)
        self._state_bytes = _resident_bytes(graph, Category.OPTIMIZER_STATE)
        self._trainable_bytes = min(4 * graph.model.trainable_parameters, self._weights_bytes)

    def find(self, may_add_cards: bool) -> list[Lever]:
        """Returns the levers that help. There is none if the weights alone are over the budget."""
        if self._source.is_fixed or self._weights_bytes >= self._budget_bytes:
            return []
        makers = [self._accumulation, self._precision, self._optimizer, self._offload]
        makers += [self._cards] * may_add_cards + [partial(self._sharding, may_add_cards)]
        levers = []
        for make in makers:
            with suppress(InputError):  # a lever does not apply where the command would refuse its flag
                levers.append(make())
        return [lever for lever in levers if lever]

    def _accumulation(self) -> Lever | None:
        def lever(factor: int) -> Lever:
            count = self._graph.batch.accumulate * factor
            return self._try("accumulation", self._source.changed(accumulate=count), "--accumulate", count)

        sums_bytes = 0 if self._graph.batch.accumulate > 1 else self._trainable_bytes
        return self._least_split(lever, self._weights_bytes + self._state_bytes + sums_bytes)

    def _sharding(self, may_add_cards: bool) -> Lever | None:
        """Shards the optimizer over the cards that there are, and if that is not enough, over more."""
        if self._source.request.shard_optimizer or self._state_bytes < self._trainable_bytes / 2:
            return None
        source, lever = self._source.changed(shard_optimizer=True), None
        if source.topology.num_replicas > 1:
            lever = self._try("sharded optimizer", source, "--shard-optimizer", None)
        if may_add_cards and not (lever and lever.fits):
            with suppress(InputError):
                if (wider := self._cards(source)) is not None:
                    flags = [*wider.flags, "--shard-optimizer"]
                    return wider.model_copy(update={"name": "more cards, sharded optimizer", "flags": flags})
        return lever

    def _cards(self, source: GraphSource | None = None) -> Lever | None:
        source = source or self._source
        topology = source.topology

        def lever(factor: int) -> Lever:
            wider = replace(topology, num_clones=topology.num_clones * factor)
            return self._try("more cards", source.over(wider), "--num-clones", wider.num_clones)

        state_bytes = 0 if source.request.shard_optimizer else self._state_bytes
        return self._least_split(lever, self._weights_bytes + state_bytes)

    def _least_split(self, lever: Callable[[int], Lever], fixed_bytes: int) -> Lever | None:
        """Returns the lever for the fewest parts of a batch that fit, or for the most if none does."""
        graph = self._graph
        size = (graph.batch.size or 0) // (graph.batch.topology.num_replicas * graph.batch.accumulate)
        sizes: Sequence[int] = divisors(size)[:-1]
        if not sizes:
            return None
        at_size = cache(lambda smaller: lever(size // smaller))
        guess = size * (self._budget_bytes - fixed_bytes) // max(self._required_bytes - fixed_bytes, 1)
        found = largest_within(
            lambda smaller: at_size(smaller).required_bytes, self._budget_bytes, guess, fixed_bytes, 0, sizes
        )
        return at_size(found or 1)

    def _precision(self) -> Lever | None:
        if self._graph.backend.precision != "float32":
            return None
        device = self._source.device
        is_old = device.is_gpu and not device.has_tensor_cores("bfloat16")
        policy = "mixed_float16" if is_old else "mixed_bfloat16"
        source = self._source.changed(precision=policy)
        return self._try("mixed precision", source, "--precision", policy, "activations have 16 bits")

    def _optimizer(self) -> Lever | None:
        """Tries momentum where it may be enough, and else plain SGD."""
        sums_bytes = self._trainable_bytes if self._graph.batch.accumulate > 1 else 0
        slots = round((self._state_bytes - sums_bytes) / max(self._trainable_bytes, 1))
        if slots < 1:
            return None

        def lever(name: str) -> Lever:
            source = self._source.changed(optimizer=name)
            return self._try("lighter optimizer", source, "--optimizer", name, "needs its own learning rate")

        may_suffice = self._required_bytes - (slots - 1) * self._trainable_bytes <= self._budget_bytes
        if slots > 1 and may_suffice and (momentum := lever("momentum")).fits:
            return momentum
        return lever("sgd")

    def _offload(self) -> Lever | None:
        """Offers room for the optimizer's state, and for more tensors than the smallest plan holds."""
        if self._goal.offload_bytes or self._source.request.xla or not self._source.device.is_gpu:
            return None
        host_bytes = round_up(self._state_bytes + 2 * self._required_bytes, GIB)
        options = replace(self._options, budget=Budget(self._budget_bytes), offload_bytes=host_bytes)
        request = options.for_offload(self._source.request, self._source.device)
        source = self._source.changed(xla=False, state_offload=request.state_offload)
        goal = replace(self._goal, offload_bytes=host_bytes)
        lever = self._try(
            "offload", source, "--offload", f"{host_bytes // GIB}GiB", "its time is an estimate", goal
        )
        return lever if lever.required_bytes < self._required_bytes else None

    def _try(
        self,
        name: str,
        source: GraphSource,
        flag: str,
        value: object,
        note: str = "",
        goal: Goal | None = None,
    ) -> Lever:
        plans = source.plans(self._graph.batch.size, [])
        flags = [flag] if value is None else [flag, str(value)]
        source.progress.stage(f"Trying {' '.join(flags)}")
        prediction = plans.quickly(goal or self._goal, self._time_limit_seconds).prediction
        if flag in ("--accumulate", "--num-clones") and plans.graph.model.has_batch_norm:
            note = "" if flag == "--num-clones" and source.request.sync_bn else _BATCH_NORM_NOTE
        if self._graph.backend.xla and not plans.graph.backend.xla:
            note = "; ".join(filter(None, [note, "not compiled with XLA"]))
        return Lever(
            name=name,
            flags=flags,
            predicted_peak_bytes=prediction.peak.predicted_bytes,
            required_bytes=prediction.required_bytes,
            compute_overhead=prediction.compute_overhead,
            fits=prediction.required_bytes <= self._budget_bytes,
            note=note,
        )


def _resident_bytes(graph: Graph, category: Category) -> int:
    first = (tensor for tensor in graph.tensors if graph.ops[tensor.producer].clone == 0)
    return sum(tensor.size_bytes for tensor in first if tensor.resident is category)
