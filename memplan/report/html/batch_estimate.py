"""Estimates the memory that other batch sizes require, and the largest size that fits."""

from bisect import bisect_left
from dataclasses import dataclass

from memplan.report import wording
from memplan.result import Result
from memplan.sizes import format_size

_CHART_POINTS = 200
_CHART_MARGIN = 1.25  # times the largest size that is marked


@dataclass(frozen=True)
class Series:
    kind: str  # baseline, plan or smallest, which sets its colour
    label: str
    sizes: list[int]  # of the batch, rising
    required_bytes: list[float]

    def at(self, size: int) -> int:
        """Returns the required bytes on the straight line through the two nearest sizes."""
        high = min(max(bisect_left(self.sizes, size), 1), len(self.sizes) - 1)
        low_bytes, high_bytes = self.required_bytes[high - 1 : high + 1]
        share = (size - self.sizes[high - 1]) / (self.sizes[high] - self.sizes[high - 1])
        return round(low_bytes + share * (high_bytes - low_bytes))

    def largest_within(self, limit_bytes: int, step: int) -> int | None:
        """Returns the largest multiple of `step` that fits: 0 if none does, and None if all do."""
        counts = range(1, 1 << 31)
        fitting = bisect_left(counts, True, key=lambda count: self.at(count * step) > limit_bytes)
        return None if fitting == len(counts) else fitting * step


@dataclass(frozen=True)
class Mark:
    kind: str
    label: str
    size: int | None  # the largest that fits


@dataclass(frozen=True)
class BatchEstimate:
    series: list[Series]
    limit_label: str
    limit_bytes: int | None
    marks: list[Mark]
    sentence: str
    chart_sizes: list[int]


def estimate_batches(result: Result) -> BatchEstimate | None:
    if len(result.by_batch) < 2 or result.batch_size is None:
        return None
    step = result.topology.num_replicas * result.accumulate  # each replica's micro-batches are equal
    series = _series(result, result.batch_size)
    limit_label, limit_bytes = _limit(result)
    marks, sentence = [], ""
    if result.max_batch:
        marks = [
            Mark("baseline", "without a plan", result.max_batch.without_plan),
            Mark("plan", "with a plan", result.max_batch.with_plan),
        ]
        sentence = wording.largest_batch(result.max_batch)
    elif limit_bytes is not None:
        marks = [Mark(each.kind, each.label, each.largest_within(limit_bytes, step)) for each in series]
        sizes = ", ".join(f"{_in_words(mark.size)} {mark.label}" for mark in marks)
        sentence = f"Largest batch size that fits {format_size(limit_bytes)}: {sizes}."
    if sentence and result.lower_bound:
        sentence += " That is at best, since some memory is not counted."

    marked = {result.batch_size, *(mark.size for mark in marks if mark.size)}
    last = round(_CHART_MARGIN * max(marked)) + step if marks else result.by_batch[-1].batch_size
    evenly = range(step, last + 1, step * max(last // step // _CHART_POINTS, 1))
    return BatchEstimate(series, limit_label, limit_bytes, marks, sentence, sorted({*evenly, *marked}))


def _in_words(size: int | None) -> str:
    return "any" if size is None else f"about {size:,}" if size else "none"


def _limit(result: Result) -> tuple[str, int | None]:
    """A budget above the card does not make a batch fit."""
    if result.card_bytes is not None and (result.budget_bytes or result.card_bytes + 1) > result.card_bytes:
        return "The card", result.card_bytes
    return "Budget", result.budget_bytes


def _series(result: Result, batch_size: int) -> list[Series]:
    sizes = [point.batch_size for point in result.by_batch]

    def scaled(kind: str, label: str, peaks_bytes: list[float], required_bytes: int) -> Series:
        """What is required grows as the peak does."""
        own_bytes = max(Series(kind, label, sizes, peaks_bytes).at(batch_size), 1)
        return Series(kind, label, sizes, [peak * required_bytes / own_bytes for peak in peaks_bytes])

    baseline, plan = result.plans[0], result.plans[-1]
    peaks_bytes: list[float] = [point.baseline_peak_bytes for point in result.by_batch]
    series = [scaled("baseline", "without a plan", peaks_bytes, baseline.required_bytes)]
    if result.by_batch[0].plan_peak_bytes is not None:
        peaks_bytes = [point.plan_peak_bytes or 0 for point in result.by_batch]
        series.append(scaled("plan", "with this plan", peaks_bytes, plan.required_bytes))

    # The plan is the cheapest that fits this batch, so it says little of how far another plan could go.
    fixed_bytes, like_bytes = result.resident_bytes, series[-1].at(batch_size)
    if result.curve and fixed_bytes < result.curve[0].required_bytes < min(like_bytes, plan.required_bytes):
        share = (result.curve[0].required_bytes - fixed_bytes) / (like_bytes - fixed_bytes)
        required_bytes = [fixed_bytes + share * (each - fixed_bytes) for each in series[-1].required_bytes]
        label = f"with the smallest plan ({wording.percent(result.curve[0].compute_overhead)} more time)"
        series.append(Series("smallest", label, sizes, required_bytes))
    return series
