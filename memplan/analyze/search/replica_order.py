"""Stores one replica's share of a plan, so that it carries over to a graph with more or fewer replicas."""

from collections.abc import Iterable
from typing import Self

import numpy as np
from pydantic import BaseModel, NonNegativeInt

from memplan.analyze.search.expand import Signature, matching_nodes, signatures
from memplan.analyze.search.planner import Planner
from memplan.analyze.simulate.simulator import Integers

_LEAST_MATCHED_SHARE = 0.9


class ReplicaOrder(BaseModel):
    nodes: list[Signature]
    schedule: list[NonNegativeInt]

    @classmethod
    def of(cls, planner: Planner, order: Integers) -> Self:
        schedule = [planner.node_of[op] for op in order.tolist() if op in planner.node_of]
        return cls(nodes=signatures(planner.predictor.graph, planner.problem), schedule=schedule)

    def on(self, planner: Planner) -> list[int] | None:
        """Returns an order of that planner's graph, or None if it is another step."""
        theirs = signatures(planner.predictor.graph, planner.problem)
        twin_of = dict(matching_nodes(self.nodes, theirs))
        # By bytes too, since the small ops around the all-reduces may be most of a small model's.
        by_count = len(twin_of) / max(len(self.nodes), len(theirs), 1)
        by_bytes = _bytes(theirs[at] for at in twin_of.values()) / max(_bytes(self.nodes), _bytes(theirs), 1)
        if max(by_count, by_bytes) < _LEAST_MATCHED_SHARE:
            return None
        schedule = np.array([twin_of[node] for node in self.schedule if node in twin_of], np.int64)
        return list(planner.expand(schedule).tolist())


def _bytes(nodes: Iterable[Signature]) -> int:
    return sum(size_bytes for _, size_bytes, _ in nodes)
