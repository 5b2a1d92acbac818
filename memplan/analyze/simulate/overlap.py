"""Finds where a pinned step may run several ops at once. One at a time leaves a CPU's cores partly idle.

Ops that overlap allocate in an order that nothing predicts, so they may only where that cannot matter:
after the last time that memory nears its peak, in a heap with ample room.
"""

from typing import NamedTuple

import numpy as np

from memplan.analyze.kernels.collectives import is_all_reduce
from memplan.analyze.simulate.predictor import Prediction, Predictor

LANES = 4  # stretches under way at once
_AMPLE_ROOM = 2  # times what the plan requires
_WORTH_A_THREAD_SECONDS = 5e-4
_PINNING_OVERHEAD = 0.09  # fitted to four models on two cores


class Overlap(NamedTuple):
    stretches: frozenset[int] = frozenset()
    all_reduces: frozenset[int] = frozenset()


NO_OVERLAP = Overlap()


def pinning_overhead(predictor: Predictor) -> float:
    """Returns the share of a step that a fixed order costs. A GPU's stream and XLA have one anyway."""
    backend = predictor.graph.backend
    return 0.0 if predictor.device.is_gpu or backend.xla or backend.is_cost_graph else _PINNING_OVERHEAD


def find_overlap(predictor: Predictor, prediction: Prediction, limit_bytes: int) -> Overlap:
    return Overlap(
        frozenset(overlapping_stretches(predictor, prediction, limit_bytes)),
        frozenset(overlapping_all_reduces(predictor, prediction, limit_bytes)),
    )


def overlapping_stretches(predictor: Predictor, prediction: Prediction, limit_bytes: int) -> list[int]:
    """Returns where in the order each stretch starts. It waits for all but the `LANES - 1` before it."""
    graph, timeline = predictor.graph, prediction.timeline
    if (
        predictor.device.is_gpu
        or graph.num_clones > 1
        or graph.collectives
        or limit_bytes < _AMPLE_ROOM * prediction.required_bytes
    ):
        return []
    expensive_runs = np.flatnonzero(
        np.array(predictor.costs)[prediction.order[:-1]] > _WORTH_A_THREAD_SECONDS
    )
    starts = expensive_runs + 1
    first_events = np.searchsorted(timeline.event_runs, starts)
    live_bytes = np.cumsum(np.append(0, timeline.changes_bytes))[first_events]
    # At worst the stretches under way free nothing, and allocate all that they ever do.
    allocated_bytes = np.cumsum(np.append(0, np.maximum(timeline.changes_bytes, 0)))
    window_ends = np.append(first_events, [len(timeline.events)] * LANES)[LANES:]
    worst_bytes = live_bytes + allocated_bytes[window_ends] - allocated_bytes[first_events]
    crowded = np.flatnonzero(worst_bytes > prediction.tensor_peak_bytes - predictor.external_bytes)
    return [int(start) for start in starts[crowded.max(initial=-1) + 1 :]]


def overlapping_all_reduces(predictor: Predictor, prediction: Prediction, limit_bytes: int) -> set[int]:
    """Returns the numbers of the all-reduces that only their readers and the next collective wait for.

    NCCL reduces in place and allocates nothing. A ring's chunks come and go at any time until the sum is
    read, so they need ample room, and must stay below the peak.
    """
    graph, order = predictor.graph, prediction.order
    if not graph.collectives:
        return set()
    first_run = {op: run for run, op in reversed(list(enumerate(order.tolist())))}
    in_place = set(prediction.timeline.takeovers[:, 1].tolist())
    in_use_bytes = np.max([predictor.in_use_bytes(order, clone) for clone in range(graph.num_clones)], axis=0)
    has_room, peak_bytes, found = (
        limit_bytes >= _AMPLE_ROOM * prediction.required_bytes,
        in_use_bytes.max(),
        set(),
    )
    for number, members in graph.collectives.items():
        sums = [graph.ops[op].outputs[0] for op in members if is_all_reduce(graph.ops[op])]
        readers = [first_run[op] for tensor in sums for op in graph.consumers[tensor]]
        if not (readers and in_place.issuperset(sums)):
            continue
        start, chunks_bytes = first_run[members[0]], predictor.kernels[members[0]].transient_bytes
        most_bytes = in_use_bytes[start + len(members) : min(readers)].max(initial=0) + chunks_bytes
        if not chunks_bytes or (has_room and most_bytes <= peak_bytes):
            found.add(number)
    return found
