"""Says in a few lines what holds the peak, and what the plan does about it."""

from collections.abc import Mapping

from memplan.report.layer_tree import layer_tree
from memplan.report.page import Page
from memplan.report.verdicts import judged_plan
from memplan.report.wording import counted
from memplan.result import PlanReport, Result
from memplan.sizes import format_size

_MOST_PARTS = 3
_LEAST_SHARE = 0.01


def peak_and_plan(page: Page, result: Result) -> None:
    plan = judged_plan(result)
    by_layer = {name: size for name, size in plan.peak_bytes_by_layer.items() if name}
    by_group = {group.name: group.size_bytes(by_layer) for group in layer_tree(by_layer).children}
    by_kind = {name.replace("_", " "): size for name, size in plan.peak_bytes_by_category.items()}
    lines = {"At the peak": _largest(by_kind), "By layer": _largest(by_group)}
    if result.command == "suggest" and result.fits is not False:
        lines["The plan"] = _what_it_does(plan)
    page.gap()
    for label, text in lines.items():
        if text:
            page.say(f"{label}: {text}.")


def _largest(sizes_bytes: Mapping[str, int]) -> str:
    least_bytes = _LEAST_SHARE * sum(sizes_bytes.values())
    largest = sorted(
        (name for name, size in sizes_bytes.items() if size > least_bytes),
        key=lambda name: -sizes_bytes[name],
    )
    return ", ".join(f"{name} {format_size(sizes_bytes[name])}" for name in largest[:_MOST_PARTS])


def _what_it_does(plan: PlanReport) -> str:
    if not plan.rerun_ops:
        return "" if plan.transforms else "it reruns no op"
    kept, rerun = counted(len(plan.checkpoint_nodes), "tensor"), counted(plan.rerun_ops, "op")
    return f"it keeps {kept} for the backward pass, and reruns {rerun}"
