"""Puts off each gradient's update, so that its all-reduce can run beside the rest of the backward pass."""

from collections.abc import Sequence

from memplan.analyze.graph.records import Graph, Phase
from memplan.analyze.kernels.collectives import is_all_reduce


def with_late_updates(graph: Graph, order: Sequence[int], under_way: int) -> list[int]:
    """Moves all that follows from an all-reduce to just before the one that comes `under_way` later."""
    result: list[int] = []
    waiting: dict[int, list[int]] = {}  # by the number of the all-reduce that they wait for
    waits_for: dict[int, int] = {}  # by op, until it is released
    started, latest = 0, None

    def release(last: int) -> None:
        for number in [number for number in waiting if number <= last]:
            for index in waiting.pop(number):
                result.append(index)
                waits_for.pop(index, None)

    for index in order:
        op = graph.ops[index]
        together = [index] if op.collective is None else graph.collectives[op.collective]
        earlier = (each for member in together for each in graph.predecessors[member])
        number = max((waits_for.get(each, -1) for each in earlier), default=-1)
        if number in waiting and op.phase is Phase.UPDATE and not graph.is_in_tail(index):
            waiting[number].append(index)
            waits_for[index] = number
            continue
        release(started if graph.is_in_tail(index) else number)
        if is_all_reduce(op):
            if op.collective != latest:
                started, latest = started + 1, op.collective
                release(started - under_way)
                waiting[started] = []
            waits_for[index] = started
        result.append(index)
    release(started)
    return result
