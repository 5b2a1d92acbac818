"""Connects the planners' coarse problem to the real graph, where their schedules are judged."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from memplan.analyze.search import precompile
from memplan.analyze.search.anneal import Point
from memplan.analyze.search.coarsen import Buffers, coarsen
from memplan.analyze.search.expand import expand, prepare_expansion
from memplan.analyze.search.node_lists import keeping, kept_by
from memplan.analyze.search.problem import Schedule
from memplan.analyze.search.slots import tabulate
from memplan.analyze.simulate.predictor import Predictor
from memplan.analyze.simulate.simulator import Integers


@dataclass(frozen=True)
class Trial:
    """A schedule, with what the simulator and the allocator replay say of it."""

    point: Point
    required_bytes: int
    compute_overhead: float
    is_confirmed: bool = True  # or else its requirement is a lower bound


class Planner:
    def __init__(self, predictor: Predictor) -> None:
        self.predictor = predictor
        graph = predictor.graph
        self._buffers = Buffers(graph, predictor.kernels)
        problems = [
            coarsen(graph, predictor.kernels, self._buffers, predictor.costs, clone)
            for clone in ([None] if graph.split_devices else range(graph.num_clones))
        ]
        self.problem = problems[0]
        self.tables = tabulate(self.problem)
        self._expansion = prepare_expansion(graph, self._buffers, problems)
        self.node_of = {node.op: index for index, node in enumerate(self.problem.nodes)}

    def compile(self) -> None:
        """Runs each compiled function once, so that no search's clock counts the compiling."""
        self.screen(self.keeping_all())
        precompile.finish()

    def order(self, point: Point) -> Integers:
        return self.expand(point.schedule)

    def expand(self, schedule: Schedule) -> Integers:
        order, graph = expand(self._expansion, schedule), self.predictor.graph
        return order if graph.tail_start is None else np.array(graph.with_tail_last(order.tolist()), np.int64)

    def judge(self, point: Point, of_interest_bytes: int | None = None) -> Trial:
        """Gives the requirement that a plan would report, unless that is above `of_interest_bytes`."""
        order = self.order(point)
        required_bytes = self.predictor.required_bytes(order, of_interest_bytes)
        is_confirmed = of_interest_bytes is None or required_bytes <= of_interest_bytes
        return Trial(point, required_bytes, self._overhead(order), is_confirmed)

    def screen(self, point: Point, of_interest_bytes: int | None = None) -> Trial:
        """Is quick enough for every round of a search, but may favor a lucky order of a step with a loop."""
        order, predictor = self.order(point), self.predictor
        required_bytes = predictor.required_bytes(order, of_interest_bytes, is_screening=True)
        is_confirmed = not predictor.may_screen_too_low
        return Trial(point, required_bytes, self._overhead(order), is_confirmed)

    def _overhead(self, order: Integers) -> float:
        return self.predictor.compute_overhead(order)

    def twins(self, node: int) -> list[int]:
        """Returns the node's op on each clone."""
        rows = self._expansion.node_ops
        return list(rows.values[rows.start[node] : rows.start[node + 1]].tolist())

    def keeping_all(self) -> Point:
        return keeping(self.tables, range(len(self.problem.nodes)))

    def keeping(self, ops: Iterable[int]) -> Point:
        """Returns the schedule that keeps these ops, the sources of their views, and all small tensors."""
        outputs = (tensor for op in ops for tensor in self.predictor.graph.ops[op].outputs)
        owners = (self._buffers.producer(tensor) for tensor in outputs)
        return keeping(self.tables, [self.node_of[op] for op in owners if op in self.node_of])

    def kept_ops(self, point: Point) -> list[int]:
        return [self.problem.nodes[node].op for node in kept_by(self.problem, point.schedule)]
