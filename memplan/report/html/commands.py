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


def point_command(result: Result, point: CurvePoint) -> list[str]:
    """Returns the command that trains with this very plan, or else one that searches for its memory."""
    step = ["memplan", "train", *result.origin.step_arguments] if result.origin else []
    if step and (limit_bytes := result.plans[0].workspace_limit_bytes) is not None:
        step += ["--workspace-limit", f"{limit_bytes // MIB}MiB"]
    if point.flags is None:
        return [*step, "--budget", size_argument(point.required_bytes), *script_tail(result)]
    flags = [word for word in point.flags if not (word == "--no-split" and word in step)]
    return [*step, *flags, *script_tail(result)]
