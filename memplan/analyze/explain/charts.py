"""Computes the data behind a report's charts: memory through the step, and the peak at other batch sizes."""

import numpy as np

from memplan.analyze.explain.buffers import MADE_IN_THE_STEP, StepBuffers
from memplan.analyze.graph.records import Category, Graph
from memplan.analyze.kernels.rescale import growing_tensors
from memplan.analyze.simulate.predictor import Prediction
from memplan.analyze.simulate.simulator import SCRATCH, TEMPORARY, Integers, highest
from memplan.detail import BatchPoint, MemoryTimeline, TensorLife

TIMELINE_POINTS = 480
_LISTED_TENSORS = 1500
_BATCH_FACTORS = (0.125, 0.25, 0.5, 0.75, 1, 1.5, 2, 3, 4)


def memory_timeline(graph: Graph, prediction: Prediction) -> MemoryTimeline:
    buffers = StepBuffers(graph, prediction)
    timeline = buffers.timeline
    allocated_bytes = np.maximum(timeline.tensor_changes_bytes, 0) * (timeline.event_runs >= 0)
    # The smallest tensor takes a tick too, so that no two lives meet through rounding.
    ticks = np.cumsum(np.ceil(allocated_bytes / max(allocated_bytes.sum(), 1) * 1e7))
    progress = np.round(ticks / max(ticks[-1], 1), 8)
    stretches = np.where(timeline.event_runs < 0, -1, (progress * TIMELINE_POINTS).astype(int))
    starts = np.flatnonzero(np.diff(stretches, prepend=-2))
    ends = np.append(starts[1:], len(stretches))
    points = np.array([a + buffers.in_use_bytes[a:b].argmax() for a, b in zip(starts, ends, strict=True)])

    if prediction.contents is None:
        in_use_bytes = np.maximum.reduceat(np.cumsum(prediction.chunk_changes_bytes), starts)
    else:  # XLA holds all its memory throughout
        in_use_bytes = np.full(len(points), highest(prediction.chunk_changes_bytes))
    listable = np.flatnonzero(
        (buffers.made_at >= 0) & (timeline.tensors != SCRATCH) & (timeline.sizes_bytes > 0)
    )
    largest = listable[np.argsort(-timeline.sizes_bytes[listable], kind="stable")][:_LISTED_TENSORS]
    turn = buffers.backward_event
    return MemoryTimeline(
        progress=progress[points].tolist(),
        ops=[graph.ops[buffers.op_at(event)].name for event in points],
        bytes_by_category=_bytes_by_category(buffers, points, prediction.external_bytes),
        in_use_bytes=_reaching(in_use_bytes + prediction.external_bytes, prediction.peak.predicted_bytes),
        backward_start=None if turn is None else progress[turn],
        tensors=[
            TensorLife(
                **dict(buffers.describe(buffer)),
                start=progress[buffers.made_at[buffer]],
                end=progress[buffers.freed_at[buffer] - 1],
                fate=buffers.fate(buffer),
            )
            for buffer in largest
        ],
        unlisted_tensors=len(listable) - len(largest),
    )


def _reaching(in_use_bytes: Integers, peak_bytes: int) -> list[int]:
    """Without a plan the peak is a mean over several heaps. Their further slack grows with what is in use."""
    grown_bytes = in_use_bytes - in_use_bytes.min()
    shares = grown_bytes / grown_bytes.max() if grown_bytes.any() else np.ones(len(grown_bytes))
    slack_bytes = max(peak_bytes - int(in_use_bytes.max()), 0)
    return list((in_use_bytes + (slack_bytes * shares).astype(np.int64)).tolist())


def _bytes_by_category(buffers: StepBuffers, points: Integers, external_bytes: int) -> dict[str, list[int]]:
    """Adds up each category's bytes at each point. A variable's next value counts as a temporary."""
    timeline = buffers.timeline
    categories = np.array([buffers.category(buffer).value for buffer in range(len(timeline.sizes_bytes))])
    by_event, start = categories[timeline.buffers], np.count_nonzero(timeline.event_runs < 0)
    by_category = {}
    for category in Category:
        held_bytes = np.cumsum(timeline.tensor_changes_bytes * (by_event == category.value))
        most_bytes = held_bytes.max() if category in MADE_IN_THE_STEP else held_bytes[:start].max(initial=0)
        by_category[category.value] = np.minimum(held_bytes[points], most_bytes)
    by_category[Category.TEMPORARIES.value] += buffers.in_use_bytes[points] - sum(by_category.values())
    by_category["outside_the_step"] = np.full(len(points), external_bytes)
    return {name: values.tolist() for name, values in by_category.items() if values.any()}


def peaks_by_batch(graph: Graph, baseline: Prediction, plan: Prediction | None) -> list[BatchPoint]:
    """Scales each tensor that has a batch axis, and keeps the orders and the share of slack as they are."""
    parts = graph.batch.topology.num_replicas * graph.batch.accumulate
    size = (graph.batch.size or 0) // parts
    if not size:
        return []
    grows = np.zeros(len(graph.tensors), np.bool_)
    grows[list(growing_tensors(graph, size))] = True
    op_grows = np.array([grows[[*op.inputs, *op.outputs]].any() for op in graph.ops])

    others = sorted({max(round(size * factor), 1) for factor in _BATCH_FACTORS})

    def peaks_bytes(prediction: Prediction) -> list[int]:
        buffers = StepBuffers(graph, prediction)
        timeline = buffers.timeline
        makers = prediction.order[np.maximum(timeline.event_runs[buffers.made_at], 0)]
        by_buffer = np.where(timeline.tensors == TEMPORARY, op_grows[makers], grows[timeline.tensors])
        in_use_bytes = max(int(buffers.in_use_bytes.max()), 1)
        found = []
        for other in others:
            factors = np.where(by_buffer, other / size, 1)[timeline.buffers]
            scaled_bytes = np.cumsum(timeline.tensor_changes_bytes * factors)
            found.append(round(prediction.peak.predicted_bytes * float(scaled_bytes.max()) / in_use_bytes))
        return found

    baseline_bytes = peaks_bytes(baseline)
    plan_bytes = None if plan is None else peaks_bytes(plan)
    return [
        BatchPoint(
            batch_size=other * parts,
            baseline_peak_bytes=baseline_bytes[index],
            plan_peak_bytes=None if plan_bytes is None else plan_bytes[index],
        )
        for index, other in enumerate(others)
    ]
