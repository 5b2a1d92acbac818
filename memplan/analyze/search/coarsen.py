"""Reduces one clone's share of a step to the ops that move its memory.

Views and ops on small tensors are most of a graph and none of its peak. They leave the problem, their
ordering constraints stay, and `expand` puts them back.
"""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cached_property

from memplan.analyze.graph.records import Graph, Phase
from memplan.analyze.kernels.memory import KernelMemory
from memplan.analyze.search.problem import Node, Problem
from memplan.analyze.simulate.allocator import is_small
from memplan.ordering import dependencies_first

_SMALL_SHARE = 0.002  # of all bytes allocated in a step
_MOST_INHERITED_CONSTRAINTS = 16  # an op that joins more, such as a global norm, stays a node


class Buffers:
    """Knows which tensor owns each tensor's buffer, and which buffers are large enough to plan."""

    def __init__(self, graph: Graph, kernels: Sequence[KernelMemory]) -> None:
        self._graph = graph
        self.owner = list(range(len(graph.tensors)))
        self.is_view = [False] * len(graph.ops)
        for index, (op, kernel) in enumerate(zip(graph.ops, kernels, strict=True)):
            for port, position in kernel.shares.items():  # a call may return the weights that it read
                owner = self.owner[op.inputs[position]]
                if graph.tensors[owner].is_handle and graph.sizes_bytes[op.outputs[port]]:
                    self.owner[op.outputs[port]] = owner
            if len(kernel.shares) == len(op.outputs) and len(set(kernel.shares.values())) == 1:
                owner = self.owner[op.inputs[kernel.shares[0]]]
                # A view runs again with its source, which a stateful one cannot.
                if not op.stateful or graph.tensors[owner].resident is not None:
                    self.is_view[index] = True
                    for tensor in op.outputs:
                        self.owner[tensor] = owner

    @cached_property
    def small_bytes(self) -> int:
        """Returns the largest size that is left out of the problem."""
        graph = self._graph
        if graph.backend.is_cost_graph:
            return -1
        counts = Counter(graph.sizes_bytes[t] for t in set(self.owner) if graph.tensors[t].resident is None)
        allowance_bytes = _SMALL_SHARE * sum(size * count for size, count in counts.items())
        small_bytes = 0
        for size in sorted(counts):
            allowance_bytes -= size * counts[size]
            if not is_small(size) or allowance_bytes < 0:
                break
            small_bytes = size
        return small_bytes

    def is_planned(self, tensor: int) -> bool:
        owner = self.owner[tensor]
        return (
            self._graph.tensors[owner].resident is None and self._graph.sizes_bytes[owner] > self.small_bytes
        )

    def is_large_variable(self, tensor: int) -> bool:
        owner = self._graph.tensors[self.owner[tensor]]
        return owner.is_handle and not is_small(owner.size_bytes)

    def producer(self, tensor: int) -> int:
        return self._graph.tensors[self.owner[tensor]].producer


def coarsen(
    graph: Graph, kernels: Sequence[KernelMemory], buffers: Buffers, costs: Sequence[float], clone: int | None
) -> Problem:
    """Without a `clone` it takes all ops, and so adds up the memory of all devices."""
    constraints = _node_constraints(graph, kernels, buffers, clone)
    updates = _updates_to_precede(graph, kernels, buffers, constraints)
    independent = _independent_updates(graph, constraints)
    for reader, later in updates.items():
        for update in later:
            constraints[update].add(reader)
    order = _with_early_updates(graph, constraints, independent)
    node_of = {op: node for node, op in enumerate(order)}
    returned = {buffers.producer(tensor) for tensor in graph.fetches if buffers.is_planned(tensor)}
    unsized = {graph.tensors[tensor].producer for tensor in graph.unsized}

    def values(tensors: Sequence[int]) -> tuple[int, ...]:
        producers = (buffers.producer(tensor) for tensor in tensors if buffers.is_planned(tensor))
        return tuple(sorted({node_of[op] for op in producers if op in node_of}))

    nodes = []
    for index in order:
        op, kernel = graph.ops[index], kernels[index]
        unread = {op.outputs[port] for port in kernel.shares if not graph.consumers[op.outputs[port]]}
        planned = (t for t in op.outputs if buffers.is_planned(t) and t not in unread)
        outputs = [] if buffers.is_view[index] else list(planned)
        inputs = values(op.inputs)
        taken = [p for port, p in kernel.shares.items() if op.outputs[port] not in unread]
        taken += [p for ports in kernel.overwrites.values() for p in ports]
        whole = [op.inputs[p] for p in taken if _is_whole_value(graph, buffers, op.inputs[p])]
        nodes.append(
            Node(
                op=index,
                size_bytes=sum(graph.sizes_bytes[tensor] for tensor in outputs),
                cost=costs[index],
                inputs=inputs,
                after=tuple(sorted({node_of[earlier] for earlier in constraints[index]} - set(inputs))),
                before=tuple(sorted(node_of[update] for update in updates.get(index, ()))),
                overwrites=values(whole) if outputs else (),
                temporary_bytes=kernel.transient_bytes,
                rerunnable=bool(outputs) and not (op.stateful or index in returned or index in unsized),
                forward=op.phase is Phase.FORWARD,
                held_to_end=index in returned,
            )
        )
    return Problem(tuple(nodes))


def _is_whole_value(graph: Graph, buffers: Buffers, tensor: int) -> bool:
    return graph.sizes_bytes[tensor] == graph.sizes_bytes[buffers.owner[tensor]]


def _node_constraints(
    graph: Graph, kernels: Sequence[KernelMemory], buffers: Buffers, clone: int | None
) -> dict[int, set[int]]:
    """Maps each op that is a node, in graph order, to the nearest nodes that it depends on."""
    constraints: dict[int, set[int]] = {}
    inherited: dict[int, set[int]] = {}
    for index, op in enumerate(graph.ops):
        if clone not in (None, op.clone):
            continue
        nearest = set[int]().union(*(inherited.get(earlier, ()) for earlier in graph.predecessors[index]))
        moves_memory = (
            op.collective is not None
            or len(nearest) > _MOST_INHERITED_CONSTRAINTS
            or kernels[index].transient_bytes > max(buffers.small_bytes, 0)
            or any(buffers.is_planned(t) or buffers.is_large_variable(t) for t in (*op.inputs, *op.outputs))
        )
        if moves_memory and not (buffers.is_view[index] or graph.is_source(index)):
            constraints[index] = nearest
            nearest = {index}
        inherited[index] = nearest
    return constraints


def _updates_to_precede(
    graph: Graph, kernels: Sequence[KernelMemory], buffers: Buffers, nodes: dict[int, set[int]]
) -> dict[int, list[int]]:
    """Maps each reader of a large variable to its next update, which would copy it during the read."""
    writers: dict[int, list[int]] = defaultdict(list)
    for index in nodes:
        for position in (0,) if kernels[index].assigns else kernels[index].updates:
            writers[graph.ops[index].inputs[position]].append(index)
    updates: dict[int, list[int]] = defaultdict(list)
    for index in nodes:
        for tensor in graph.ops[index].inputs:
            if buffers.is_large_variable(tensor) and not graph.tensors[tensor].is_handle:
                later = writers[buffers.owner[tensor]]
                position = bisect_right(later, index)
                if position < len(later) and later[position] not in updates[index]:
                    updates[index].append(later[position])
    return updates


def _independent_updates(graph: Graph, constraints: dict[int, set[int]]) -> set[int]:
    """Returns the update's ops that need nothing from either pass, such as weight decay."""
    independent: set[int] = set()
    for op, earlier in constraints.items():
        if graph.ops[op].phase is Phase.UPDATE and earlier <= independent:
            independent.add(op)
    return independent


def _with_early_updates(graph: Graph, constraints: dict[int, set[int]], independent: set[int]) -> list[int]:
    """Returns program order, but with each weight update right after the last op that it waits for."""
    turn: dict[int, int] = {}
    for op, earlier in constraints.items():
        if graph.ops[op].phase is not Phase.UPDATE:
            turn[op] = op
        else:
            turn[op] = -1 if op in independent else max(turn[other] for other in earlier)
    # Independent ops run only when needed. Any earlier, weight decay could overtake a rerun of its layer.
    roots = sorted(constraints, key=lambda op: (turn[op] < 0, turn[op], op))
    return dependencies_first(roots, lambda op: sorted(constraints[op]))
