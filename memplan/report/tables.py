"""Prints the tables of a terminal report. Long names go in the last column, where they disturb nothing."""

from memplan.report.page import Page
from memplan.report.wording import IN_TOLERANCE, observed, percent, predicted_peak, predicted_range, shape_of
from memplan.result import CurvePoint, LiveTensor, PlanReport, Result
from memplan.sizes import format_size

_CURVE_ROWS = 7
_YES_NO = {True: "yes", False: "no", None: ""}


def _share(part_bytes: int, whole_bytes: int) -> str:
    return percent(part_bytes / whole_bytes) if whole_bytes else ""


def _shares(sizes_bytes: dict[str, int], whole_bytes: int) -> list[list[str]]:
    largest_first = sorted(sizes_bytes.items(), key=lambda item: -item[1])
    return [[format_size(size), _share(size, whole_bytes), name] for name, size in largest_first if size]


def categories(page: Page, plan: PlanReport) -> None:
    sizes_bytes = {name.replace("_", " "): size for name, size in plan.peak_bytes_by_category.items()}
    title = f"What the peak is made of ({format_size(plan.tensor_peak_bytes)} of tensors)"
    page.table(title, ["Size", "Share", "Kind"], _shares(sizes_bytes, plan.tensor_peak_bytes), {"Kind"})
    if plan.peak_op:
        page.gap()
        page.say(f"The peak comes at {plan.peak_op}")


def _tensor_row(tensor: LiveTensor) -> list[str]:
    op = tensor.name.rpartition("/")[2]
    origin = f"{tensor.layer} ({op})" if tensor.layer not in ("", tensor.name) else tensor.name
    if tensor.layer and tensor.category in ("weights", "optimizer_state"):  # the op only reads it
        origin = tensor.layer
    return [format_size(tensor.size_bytes), tensor.category.replace("_", " "), shape_of(tensor), origin]


def tensors(page: Page, plan: PlanReport, top: int) -> None:
    header = ["Size", "Kind", "Shape", "Layer (op)"]
    rows = [_tensor_row(tensor) for tensor in plan.largest_at_peak[:top]]
    page.table("Largest tensors at the peak", header, rows, header[1:])


def kept_whole(page: Page, plan: PlanReport, top: int) -> None:
    rows = [
        ["not counted" if part.size_bytes is None else format_size(part.size_bytes), part.kind, part.name]
        for part in plan.kept_whole
    ]
    shown = f" ({top} of {len(rows)}; --json lists all)" if len(rows) > top else ""
    header = ["Size", "Kind", "Node"]
    page.table(f"Kept whole, and never rerun{shown}", header, rows[:top], header[1:])


def candidates(page: Page, result: Result, top: int) -> None:
    rows = [
        [format_size(candidate.size_bytes), percent(candidate.saved_step_share), candidate.name]
        for candidate in result.checkpoint_candidates[:top]
    ]
    title = "Good checkpoint candidates (and the step time that keeping each saves)"
    page.table(title, ["Size", "Saves", "Node"], rows, {"Node"})


def plans(page: Page, result: Result) -> None:
    baseline_bytes = result.plans[0].predicted_peak_bytes
    rows = [
        [
            plan.name,
            predicted_peak(plan),
            format_size(plan.required_bytes),
            _share(baseline_bytes - plan.predicted_peak_bytes, baseline_bytes) if index else "-",
            percent(plan.compute_overhead) if index else "-",
            "" if plan.cost is None else f"{plan.cost:,.12g}",
            "maybe" if plan.fits and result.lower_bound else _YES_NO[plan.fits],
        ]
        for index, plan in enumerate(result.plans)
    ]
    header = ["Plan", "Predicted peak", "Required", "Saving", "Overhead", "Cost", "Fits"]
    page.table("Plans", header, rows, {"Plan", "Fits"})


def levers(page: Page, result: Result, with_notes: bool) -> None:
    rows = [
        [
            format_size(lever.required_bytes),
            percent(lever.compute_overhead),
            "maybe" if lever.fits and result.lower_bound else _YES_NO[lever.fits],
            " ".join(lever.flags),
        ]
        for lever in result.levers
    ]
    header = ["Required", "Overhead", "Fits", "Add"]
    page.table("Other levers, each with the plan of a quick search", header, rows, header[-2:])
    for lever in result.levers:
        if lever.note and with_notes:
            page.say(f"  {lever.name}: {lever.note}", "dim")


def _evenly_spaced(points: list[CurvePoint], count: int) -> list[CurvePoint]:
    """Returns at most `count` points, evenly spaced, with both ends."""
    if len(points) <= count:
        return points
    return [points[round(index * (len(points) - 1) / (count - 1))] for index in range(count)]


def curve(page: Page, result: Result, top: int | None) -> None:
    rows = [
        [
            format_size(point.required_bytes),
            format_size(point.predicted_peak_bytes),
            percent(point.compute_overhead),
        ]
        for point in _evenly_spaced(result.curve, max(top or _CURVE_ROWS, 2))
    ]
    page.table("Memory against time", ["Required", "Predicted peak", "Overhead"], rows)


def servers(page: Page, result: Result) -> None:
    rows = [[each.device, format_size(each.resident_bytes), predicted_peak(each)] for each in result.servers]
    header = ["Server", "Weights and state", "Predicted peak"]
    page.table("Parameter servers (in main memory)", header, rows, {"Server"})


def measurements(page: Page, result: Result) -> None:
    rows = [
        [
            measurement.device,
            format_size(measurement.predicted_peak_bytes),
            predicted_range(measurement),
            format_size(measurement.measured_peak_bytes),
            f"{measurement.point_error:+z.1%}",
            IN_TOLERANCE[measurement.verdict(result.tolerance)],
        ]
        for measurement in result.measurements
    ]
    header = ["Device", "Predicted", "Range", observed(result), "Error", "In tolerance"]
    page.table("Peak memory", header, rows, {"Device", "In tolerance"})
