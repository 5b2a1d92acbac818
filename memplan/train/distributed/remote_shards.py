"""Lets the chief save and restore an optimizer whose shards lie on all workers."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from memplan.load.replicas.slots import ShardedSlot
from memplan.train.distributed.team import Team


class RemoteShards:
    """Every worker makes one. The chief's methods then have the others send or take their shards."""

    def __init__(self, team: Team, slots: Sequence[ShardedSlot]) -> None:
        self._team, self._slots = team, slots
        self._positions = {id(slot): position for position, slot in enumerate(slots)}
        self._ranks: list[list[int]] = team.gather(slots[0].group.ranks)  # by worker
        slots[0].group.other_workers, team.serve = self, self._serve

    def fetch(self, slot: Any) -> dict[int, Any]:
        self._team.ask(["fetch", self._positions[id(slot)]])
        return self._gather(slot)

    def send(self, slot: Any, whole: Any) -> None:
        self._team.ask(["send", self._positions[id(slot)]])
        self._scatter(slot, whole)

    def _serve(self, request: Any) -> None:
        kind, slot = request[0], self._slots[request[1]]
        if kind == "fetch":
            self._gather(slot)
        else:
            self._scatter(slot, np.zeros(slot.shards.shape))

    def _gather(self, slot: Any) -> dict[int, Any]:
        own = np.stack(list(slot.own_shards().values()))
        return {
            rank: shard
            for worker, ranks in enumerate(self._ranks)
            for rank, shard in zip(ranks, self._team.array_from(worker, own), strict=True)
        }

    def _scatter(self, slot: Any, whole: Any) -> None:
        slot.take_own_shards(self._team.array_from(0, whole.astype(slot.value.dtype.as_numpy_dtype)))
