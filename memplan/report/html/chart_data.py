"""Prepares the data for the page's charts. A string that repeats is stored once, and used by position."""

from dataclasses import asdict
from typing import Any

from memplan.report import wording
from memplan.report.html.batch_estimate import BatchEstimate
from memplan.report.html.commands import point_command, unbroken_parts
from memplan.report.html.headline import leading_plan, measured_peak_bytes
from memplan.report.html.layer_rows import NO_LAYER, layer_rows
from memplan.report.wording import observed
from memplan.result import CurvePoint, PlanReport, Result
from memplan.sizes import format_size


class _Strings(dict[str, int]):
    def __missing__(self, text: str) -> int:
        self[text] = len(self)
        return self[text]


def chart_data(result: Result, batches: BatchEstimate | None) -> dict[str, Any]:
    strings = _Strings()
    ends = [result.plans[0], *result.plans[1:][-1:]]
    timelines = [_timeline(result, plan, strings) for plan in ends if plan.timeline]
    curve = [_curve_point(result, point, strings) for point in result.curve]
    return {
        "budget_bytes": result.budget_bytes,
        "card_bytes": result.card_bytes,
        "no_layer": NO_LAYER,
        "timelines": timelines,
        "observed": observed(result),
        "measured_peak_bytes": measured_peak_bytes(result),
        "measured_bytes": _measured_bytes(result),
        "curve": curve,
        "plan_required_bytes": result.plans[-1].required_bytes,
        "batches": batches and _batches(result, batches),
        "strings": list(strings),
    }


def _measured_bytes(result: Result) -> list[int]:
    trace = result.trace
    return [trace.start_bytes + size for size in trace.measured.timeline_bytes] if trace else []


def _timeline(result: Result, plan: PlanReport, strings: _Strings) -> dict[str, Any]:
    assert plan.timeline is not None
    highest_bytes = max(plan.timeline.in_use_bytes, default=0)
    return plan.timeline.model_dump(exclude={"ops", "tensors"}) | {
        "name": plan.name,
        "is_leading": plan is leading_plan(result),
        "is_baseline": plan is result.plans[0],
        "is_the_predicted_peak": format_size(highest_bytes) == format_size(plan.predicted_peak_bytes),
        "tensor_peak_bytes": plan.tensor_peak_bytes,
        "layers": [[row.level, strings[row.name], row.size_bytes] for row in layer_rows(plan)],
        "ops": [strings[op] for op in plan.timeline.ops],
        "tensors": [
            [
                tensor.size_bytes,
                tensor.start,
                tensor.end,
                *(strings[text] for text in (tensor.name, tensor.layer, tensor.category, tensor.fate)),
                strings[wording.shape_of(tensor)],
            ]
            for tensor in plan.timeline.tensors
        ],
    }


def _curve_point(result: Result, point: CurvePoint, strings: _Strings) -> dict[str, Any]:
    return point.model_dump(exclude={"checkpoint_nodes", "flags"}) | {
        "extra_time": wording.extra_time(
            result.plans[-1].model_copy(update={"compute_overhead": point.compute_overhead})
        ),
        "nodes": [strings[node] for node in point.checkpoint_nodes],
        "command": unbroken_parts(point_command(result, point)) if result.can_train else None,
        "is_repeatable": point.flags is not None,
    }


def _batches(result: Result, batches: BatchEstimate) -> dict[str, Any]:
    return {
        "batch_size": result.batch_size,
        "sizes": batches.chart_sizes,
        "series": [
            {
                "kind": each.kind,
                "label": each.label,
                "required_bytes": list(map(each.at, batches.chart_sizes)),
            }
            for each in batches.series
        ],
        "marks": list(map(asdict, batches.marks)),
        "limit_label": batches.limit_label,
        "limit_bytes": batches.limit_bytes,
    }
