"""Works out the command for a point of the curve, and where a command may wrap."""

from collections.abc import Iterable

from memplan.report.shell import script_tail, shell_command
from memplan.result import CurvePoint, Result
from memplan.sizes import MIB, size_argument


def unbroken_parts(words: Iterable[str]) -> list[str]:
    """Quotes a command, in parts that each belong on one line: a word, or a flag with its value."""
    parts: list[list[str]] = []
    for word in words:
        is_value = parts and len(parts[-1]) == 1 and parts[-1][0].startswith("-") and not word.startswith("-")
        if is_value:
            parts[-1].append(word)
        else:
            parts.append([word])
    return list(map(shell_command, parts))


def is_repeatable(result: Result, point: CurvePoint) -> bool:
    # The flags go without --offload, which would bring the optimizer's state back to the card.
    is_state_on_host = any(each.kind == "offloaded_state" for each in result.plans[0].transforms)
    return point.flags is not None and not is_state_on_host


def point_command(result: Result, point: CurvePoint) -> list[str]:
    """Returns the command that trains with this very plan, or else one that searches for its memory."""
    step = ["memplan", "train", *result.origin.step_arguments] if result.origin else []
    if step and (limit_bytes := result.plans[0].workspace_limit_bytes) is not None:
        step += ["--workspace-limit", f"{limit_bytes // MIB}MiB"]
    if not is_repeatable(result, point):
        return [*step, "--budget", size_argument(point.required_bytes), *script_tail(result)]
    step = _without_offload(step)
    flags = [word for word in point.flags or [] if not (word == "--no-split" and word in step)]
    return [*step, *flags, *script_tail(result)]


def _without_offload(words: list[str]) -> list[str]:
    """Keeps XLA off, which --offload implied."""
    if "--offload" not in words:
        return words
    at = words.index("--offload")
    return [*words[:at], *words[at + 2 :], *["--no-xla"] * ("--no-xla" not in words)]
