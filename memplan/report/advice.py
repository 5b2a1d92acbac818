"""Says what to do where a step does not fit. It never advises more memory than the card has."""

from memplan.report.wording import percent
from memplan.result import Lever, Result
from memplan.sizes import format_size, size_argument


def cheapest_lever(result: Result) -> Lever | None:
    fitting = [lever for lever in result.levers if lever.fits and result.card_holds(lever.required_bytes)]
    return max(fitting, key=lambda lever: lever.is_cheapest, default=None)


def smaller_batch_may_fit(result: Result) -> bool:
    room_bytes = min(filter(None, [result.budget_bytes, result.card_bytes]), default=None)
    has_room = room_bytes is None or result.state_bytes < room_bytes
    return has_room and (result.batch_size or 0) > result.topology.num_replicas * result.accumulate


def lever(option: Lever) -> str:
    """Describes a lever in one sentence, for places that have no table."""
    verdict = "fits" if option.fits else "does not fit"
    note = f"; {option.note}" if option.note else ""
    peak = format_size(option.predicted_peak_bytes)
    return f"With {option.name} ({' '.join(option.flags)}) the peak is {peak}, which {verdict}{note}."


def offer(result: Result) -> list[str]:
    if result.command == "train":
        return ["`memplan suggest` with the same model, batch size and budget lists what else would fit."]
    if (cheapest := cheapest_lever(result)) is None:
        return []
    though = f", though {cheapest.note}" if cheapest.note else ""
    return [f"The cheapest way to fit this batch size: add {' '.join(cheapest.flags)}{though}."]


def what_to_try(result: Result) -> str:
    required_bytes = result.plans[-1].required_bytes
    is_over = result.budget_bytes is None or required_bytes > result.budget_bytes
    is_script = result.script_arguments is not None
    fixes = [f"--budget {size_argument(required_bytes)}"] * (is_over and result.card_holds(required_bytes))
    if result.max_overhead is not None:
        fixes.append(f"a --max-overhead above {percent(result.max_overhead)}")
    if result.budget_bytes is not None and result.state_bytes >= result.budget_bytes:
        fixes.append(f"a smaller model or an {'optimizer' if is_script else '--optimizer'} with less state")
    elif smaller_batch_may_fit(result):
        fixes.append("a smaller batch" if is_script else "a smaller --batch-size")
    last_resort = "a larger --budget" if result.card_holds(required_bytes) else "a card with more memory"
    return f"Try {', or '.join(fixes) or last_resort}."
