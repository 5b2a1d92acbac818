"""Writes a report's verdict, and the sentences that follow it."""

from memplan.report.advice import offer, what_to_try
from memplan.report.wording import (
    devices_needed,
    extra_time,
    largest_batch,
    measured,
    need,
    observed,
    offset,
    percent,
    predicted_peak,
)
from memplan.result import PlanReport, Result, worst_measurement
from memplan.sizes import format_size


def is_refusal(result: Result) -> bool:
    return result.command != "analyze" and result.fits is False and not result.losses


def judged_plan(result: Result) -> PlanReport:
    """Returns the plan that the verdict is about."""
    return result.plans[0 if result.command == "analyze" else -1]


def exceeds_card(result: Result) -> bool:
    return not result.card_holds(judged_plan(result).required_bytes)


def verdict(result: Result) -> tuple[str, bool | None]:
    """A report's first sentence, and whether it is good news."""
    baseline, plan = result.plans[0], result.plans[-1]
    fits = baseline.fits if result.command == "analyze" else result.fits
    is_good = None if fits and result.lower_bound else fits
    if result.command != "train" and fits and exceeds_card(result):
        needs, offers = format_size(judged_plan(result).required_bytes), format_size(result.card_bytes or 0)
        subject = "the step" if result.command == "analyze" else "this plan"
        return f"Too large for the card: {subject} needs {needs}, and {result.device} offers {offers}.", False
    if result.command == "analyze":
        return f"{peak_verdict(baseline, fits, result.lower_bound)} without a plan.", is_good
    if is_refusal(result):
        return nothing_fits(result)[0], False
    if result.command == "suggest":
        return f"{peak_verdict(plan, fits, result.lower_bound)}, for {extra_time(plan)}.", is_good
    return _training_verdict(result), None if result.verdict == "in_range" else result.verified


def reasons(result: Result) -> list[str]:
    """Returns the sentences that follow the verdict."""
    baseline, plan = result.plans[0], result.plans[-1]
    baseline_needs, plan_needs = (
        need(each, result.budget_bytes, result.lower_bound) for each in (baseline, plan)
    )
    if result.command == "analyze":
        given = [f"With {plan.name} it {plan_needs}."] * (plan is not baseline)
        return [f"The step {baseline_needs}.", *given, *_card(result), *_limits(result)]
    if is_refusal(result):
        _, lowest, *causes = nothing_fits(result)
        return [lowest, *advised(result), *_limits(result), *causes, *_card(result)]
    if result.command == "train":
        worst = worst_measurement(result.measurements, result.tolerance)
        return [] if worst is None else [measured(worst, observed(result))]
    needs_no_plan = bool(baseline.fits) and result.card_holds(baseline.required_bytes)
    sentences = [
        f"The plan {plan_needs}.",
        f"Without a plan the peak is {predicted_peak(baseline)}{', which fits too' * needs_no_plan}.",
        *_pinning(plan),
        *_card(result),
        *_limits(result),
    ]
    if plan.host_range_bytes:
        sentences.append(f"The host holds up to {format_size(plan.host_range_bytes[1])} of pinned memory.")
    if (gap := plan.optimality_gap) is not None:
        sentences.append(f"Optimality gap: the cost is at most {gap:.2%} above the exact solver's bound.")
    return sentences


def advised(result: Result) -> list[str]:
    """The batch size is what the user came for, so a way to keep it comes first."""
    if offered := offer(result):
        return (
            [*offered, f"Or t{what_to_try(result)[1:]}"]
            if result.command == "suggest"
            else [what_to_try(result), *offered]
        )
    return [what_to_try(result)]


def _card(result: Result) -> list[str]:
    return [result.card_note] if result.card_note and exceeds_card(result) else []


def _pinning(plan: PlanReport) -> list[str]:
    if not plan.pinning_overhead:
        return []
    reruns = (
        f"Reruns take {percent(plan.compute_overhead)}" if plan.compute_overhead > 0 else "Nothing is rerun"
    )
    return [f"{reruns}, and a plan's fixed order takes about {percent(plan.pinning_overhead)} on a CPU."]


def _limits(result: Result) -> list[str]:
    sentences = [devices_needed(result)] if result.min_devices else []
    sentences += [largest_batch(result.max_batch)] if result.max_batch else []
    is_hopeful = sentences and result.lower_bound
    return [*sentences, "That is at best, since some memory is not counted."] if is_hopeful else sentences


def nothing_fits(result: Result) -> list[str]:
    """Gives the verdict that nothing fits, then the lowest peak found and what holds it up."""
    lowest = result.plans[-1]
    budget = "" if result.budget_bytes is None else f" {format_size(result.budget_bytes)}"
    overhead = "" if result.max_overhead is None else f" within {percent(result.max_overhead)} more step time"
    overhead += " for reruns" * bool(overhead and lowest.pinning_overhead)
    sentences = [
        f"No plan fits{budget}{overhead}.",
        f"The lowest peak found is {predicted_peak(lowest)}. "
        f"It needs {format_size(lowest.required_bytes)} and {extra_time(lowest)}.",
    ]
    if result.state_bytes:
        sentences.append(
            f"Of the peak, {format_size(result.state_bytes)} stays between steps "
            "(weights and optimizer state), which no plan can free."
        )
    return [*sentences, *whole_tensors(lowest)]


def whole_tensors(plan: PlanReport) -> list[str]:
    """Names the tensors that hold a plan's peak up, and why each is not split."""
    sizes = {tensor.name: f" ({format_size(tensor.size_bytes)})" for tensor in reversed(plan.largest_at_peak)}
    return [f"{name}{sizes.get(name, '')} stays whole: {why}." for name, why in plan.why_not_split.items()]


def peak_verdict(plan: PlanReport, fits: bool | None, is_lower_bound: bool = False) -> str:
    openings = {True: "Fits: predicted", False: "Does not fit: predicted", None: "Predicted"}
    if is_lower_bound:
        openings |= {True: "May fit: predicted", None: "Incomplete: predicted"}
    opening = openings[fits]
    likely = f" (most likely {format_size(plan.predicted_peak_bytes)})" if plan.workspace_limit_bytes else ""
    return f"{opening} peak {predicted_peak(plan)}{likely * bool(plan.predicted_range_bytes)}"


def _training_verdict(result: Result) -> str:
    if result.start_step and not result.losses:
        return f"Nothing to train: the checkpoint is at step {result.start_step:,}. Raise --steps to go on."
    if result.verified is None:
        return "Trained, but the peak was not verified."
    tolerance = "the tolerance" if result.tolerance is None else f"{result.tolerance * 100:g}%"
    peak = f"the {observed(result).lower()} peak"
    worst = worst_measurement(result.measurements, result.tolerance)
    if worst is not None and result.verdict == "in_range":
        return (
            f"In range only: {peak} is {offset(worst)} the prediction, but within {tolerance} of its range."
        )
    if result.verified:
        return f"Verified: {peak} is within {tolerance} of the prediction."
    return f"Not verified: {peak} is more than {tolerance} from the prediction."
