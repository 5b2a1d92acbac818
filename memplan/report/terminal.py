"""Prints a Result on the terminal: the verdict first, then what holds the peak, and warnings last."""

from rich.console import Console

from memplan.report import sketches, summary, tables, trace, verdicts, why, wording
from memplan.report.assumptions import split_warnings
from memplan.report.page import Page
from memplan.report.shell import shell_command
from memplan.result import PlanReport, Result

_MOST_NODES_SHOWN = 40
_DEPTH, _TOP_LAYERS, _TOP_ROWS = 2, 4, 8
_VERDICT_STYLES = {True: "bold green", False: "bold red", None: "bold"}


def render(
    result: Result, console: Console, depth: int | None = None, top: int | None = None, details: bool = False
) -> None:
    """Prints one screen, or all details. `depth` is that of the layer tree, and `top` a table's most rows."""
    page, details = Page(console), bool(details or depth or top)
    is_refusal = verdicts.is_refusal(result)
    has_trained = result.command == "train" and not is_refusal
    _verdict(page, result)
    if is_refusal:
        tables.levers(page, result, details)
    if has_trained:
        _training(page, result)
    if _compares_plans(result) or (details and (len(result.plans) > 1 or not has_trained)):
        tables.plans(page, result)
    if details and not result.why:
        _details(page, result, depth, top)
    elif not (has_trained or result.why):
        summary.peak_and_plan(page, result)
    for explained in result.why:
        why.explanation(page, explained)
    if not result.measurements:
        tables.servers(page, result)
    if result.trace:
        trace.comparison(page, result.trace, wording.observed(result))
    _warnings(page, result, details)


def _compares_plans(result: Result) -> bool:
    return result.command == "analyze" and len(result.plans) > 1


def _details(page: Page, result: Result, depth: int | None, top: int | None) -> None:
    shown, is_refusal = verdicts.judged_plan(result), verdicts.is_refusal(result)
    if result.trace is None:
        sketches.timelines(page, [result.plans[0], result.plans[-1]])
    sketches.layers(page, shown, depth or _DEPTH, top or _TOP_LAYERS)
    if result.command == "analyze" or is_refusal:
        tables.categories(page, shown)
        tables.tensors(page, shown, top or _TOP_ROWS)
    tables.candidates(page, result, top or _TOP_ROWS)
    tables.curve(page, result, top)
    _node_list(page, result)
    tables.kept_whole(page, result.plans[-1], top or _TOP_ROWS)
    if result.search_seconds is not None:
        page.gap()
        page.say(f"The search took {result.search_seconds:.1f} s.")


def _warnings(page: Page, result: Result, details: bool) -> None:
    assumed, warnings = ([], result.warnings) if details else split_warnings(result.warnings)
    if warnings or not details:
        page.gap()
    for warning in warnings:
        page.say(f"warning: {warning}", "yellow")
    if assumed:
        page.say(f"Assumed: {'; '.join(assumed)}.", "yellow")
    if not details:
        also = " and how to set what was assumed" * bool(assumed)
        page.say(f"--details prints the tables{also}, and --html FILE writes a page.", "dim")


def next_command(result: Result, console: Console) -> None:
    if result.next_command:
        page = Page(console)
        page.heading(wording.next_step(result))
        page.verbatim(shell_command(result.next_command))
        if result.rehearse_command:
            page.heading(wording.REHEARSE_HERE)
            page.verbatim(shell_command(result.rehearse_command))


def node_list_plan(result: Result) -> PlanReport | None:
    """Returns the best plain list of checkpoint nodes, which suggest gives beside the full plan."""
    return next((plan for plan in result.plans if plan.name == "node list"), None)


def _verdict(page: Page, result: Result) -> None:
    text, is_good = verdicts.verdict(result)
    page.say(text, _VERDICT_STYLES[is_good])
    if result.lower_bound:
        page.say(wording.LOWER_BOUND, "yellow")
    if result.data_dependent_ops:
        page.say(wording.DEPENDS_ON_DATA, "yellow")
    for sentence in [wording.subject(result), *wording.transforms(result), *verdicts.reasons(result)]:
        page.say(sentence)


def _node_list(page: Page, result: Result) -> None:
    plan = node_list_plan(result)
    if plan is None or result.fits is False:
        return
    page.heading("Plain node list, for --checkpoint-nodes")
    page.say(f"{verdicts.peak_verdict(plan, plan.fits, result.lower_bound)}, for {wording.extra_time(plan)}.")
    if len(plan.checkpoint_nodes) <= _MOST_NODES_SHOWN:
        page.verbatim(shell_command([",".join(plan.checkpoint_nodes)]))
    elif plan.fits is False:  # --nodes-only refuses a list that does not fit
        page.say(f"It has {len(plan.checkpoint_nodes):,} nodes. --json lists them.")
    else:
        page.say(f"It has {len(plan.checkpoint_nodes):,} nodes. Print them with --nodes-only.")
    if plan.fits is False:
        page.say("Only the full plan fits: save it with -o, and train with --plan.")


def _training(page: Page, result: Result) -> None:
    tables.measurements(page, result)
    heading, *facts = wording.training(result)
    page.heading(heading)
    for fact in facts:
        page.say(f"  {fact}")
