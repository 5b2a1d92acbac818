"""Predicts what a step adds to the bytes in use of a heap that also holds a program's other tensors."""

import numpy as np

from memplan.analyze.plans.plan import Plan
from memplan.analyze.simulate.predictor import Peak, Prediction, Predictor
from memplan.analyze.simulate.simulator import highest


def uncut_bytes(predictor: Predictor, prediction: Prediction) -> int:
    """Bounds what the allocator adds by handing one request the rest of the heap uncut."""
    timeline = prediction.timeline
    return predictor.allocator.most_slack_bytes(
        int(timeline.changes_bytes[timeline.event_runs >= 0].max(initial=0))
    )


def rises_above_held(predictor: Predictor, plan: Plan) -> list[Peak]:
    """Returns a peak for each clone. The graph fixes the requests, but the heap's holes decide their chunks.

    So the range spans from no slack at all to the most that the replays give.
    """
    prediction = plan.prediction
    timeline, fullest = prediction.timeline, prediction.peak
    resident_count = int(np.count_nonzero(timeline.event_runs < 0))
    held_bytes = int(prediction.chunk_changes_bytes[:resident_count].sum()) + prediction.external_bytes
    least_bytes = highest(timeline.tensor_changes_bytes[resident_count:])
    rises_bytes = [fullest.predicted_bytes - held_bytes]
    rises_bytes += [highest(each[resident_count:]) for each in predictor.allocator.shared_replays(timeline)]
    below_bytes = max(fullest.low_bytes - held_bytes - least_bytes, 0)
    above_bytes = max(rises_bytes) - rises_bytes[0]
    all_held_bytes = [held_bytes] * len(prediction.peaks)
    if predictor.graph.split_devices:
        slack_bytes = held_bytes - int(timeline.changes_bytes[:resident_count].sum())
        all_held_bytes = [size + slack_bytes for size in predictor.graph.resident_bytes_by_clone]
    return [
        Peak(
            peak.predicted_bytes - held,
            peak.low_bytes - held - below_bytes,
            peak.high_bytes - held + above_bytes,
        )
        for peak, held in zip(prediction.peaks, all_held_bytes, strict=True)
    ]
