"""Draws the terminal's pictures: memory through the step, and the layers at its peak as a tree."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence

from memplan.detail import MemoryTimeline
from memplan.report.layer_tree import Group, layer_tree
from memplan.report.page import Page
from memplan.report.wording import percent
from memplan.result import PlanReport
from memplan.sizes import format_size

COLUMNS = 60
_ROWS = 4
_LEAST_SHARE = 0.0005  # of the peak, which still rounds to 0.1%
_BARS, _PLAIN_BARS = " ▁▂▃▄▅▆▇█", " _.:-=+*#"
_BRANCHES, _PLAIN_BRANCHES = ("├ ", "└ ", "│ "), ("|-", "`-", "| ")


def bars(page: Page, heights: Sequence[float]) -> str:
    """Returns one character for each height from 0 to 1."""
    symbols = _BARS if page.is_unicode else _PLAIN_BARS
    return "".join(symbols[round(min(max(height, 0), 1) * (len(symbols) - 1))] for height in heights)


def timelines(page: Page, plans: Sequence[PlanReport]) -> None:
    """Draws each plan's timeline on one scale, so that a plan's saving shows."""
    shown = {plan.name: plan.timeline for plan in plans if plan.timeline is not None}
    if not shown:
        return
    top_bytes = max(max(timeline.in_use_bytes, default=0) for timeline in shown.values()) or 1
    page.heading("Predicted memory through the step")
    for name, timeline in shown.items():
        heights = [size * _ROWS / top_bytes for size in _by_column(timeline)]
        rows = [bars(page, [height - row for height in heights]) for row in reversed(range(_ROWS))]
        for position, row in enumerate([row for row in rows if row.strip()] or [""]):
            label = "" if position else format_size(max(timeline.in_use_bytes, default=0))
            page.verbatim(f"  {label:>14}  {row}".rstrip(), "cyan")
        page.verbatim(f"  {name:>14}  {_axis(timeline)}".rstrip(), "dim")


def _by_column(timeline: MemoryTimeline) -> Iterator[int]:
    """Yields the most bytes in use during each column. One large request can span several."""
    ends = [bisect_right(timeline.progress, (column + 1) / COLUMNS) for column in range(COLUMNS)]
    for start, end in zip([0, *ends], ends, strict=False):
        yield max(timeline.in_use_bytes[start:end] or timeline.in_use_bytes[end : end + 1] or [0])


def _axis(timeline: MemoryTimeline) -> str:
    if timeline.backward_start is None:
        return "forward"
    column = round(timeline.backward_start * COLUMNS)
    return f"{'forward' if column > len('forward') else '':<{column}}| backward"


def layers(page: Page, plan: PlanReport, depth: int, top: int) -> None:
    sizes_bytes = {name or "(no layer)": size for name, size in plan.peak_bytes_by_layer.items() if size}
    middle, last, through = _BRANCHES if page.is_unicode else _PLAIN_BRANCHES

    def size_of(group: Group) -> int:
        return group.size_bytes(sizes_bytes)

    def rows(group: Group, level: int, indent: str) -> Iterator[list[str]]:
        children = sorted(group.children, key=size_of, reverse=True)
        shown = (
            min(top, sum(size_of(each) >= _LEAST_SHARE * plan.tensor_peak_bytes for each in children)) or 1
        )
        if rest := children[shown:]:
            children[shown:] = [
                Group(f"({len(rest):,} more)", [name for each in rest for name in each.layers])
            ]
        for child in children:
            is_last, size_bytes = child is children[-1], size_of(child)
            branch = "" if level == 1 else last if is_last else middle
            share = percent(size_bytes / (plan.tensor_peak_bytes or 1))
            yield [format_size(size_bytes), share, f"{indent}{branch}{child.name}"]
            if level < depth:
                yield from rows(
                    child, level + 1, "" if level == 1 else indent + ("  " if is_last else through)
                )

    title = f"Layers at the peak ({plan.name})"
    page.table(title, ["Size", "Share", "Layer"], list(rows(layer_tree(sizes_bytes), 1, "")), {"Layer"})
