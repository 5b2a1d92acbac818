"""Failures that users can act on. Each message names the cause and the fix."""

import difflib
import re
from collections.abc import Iterable, Sequence
from typing import Any

_SIGNAL_STATUS = 128  # a shell adds the number of the signal
_CONTROLS = (*range(32), *range(127, 160), *range(0x202A, 0x202F), *range(0x2066, 0x206A))
_ESCAPED_CONTROLS = {
    code: f"\\x{code:02x}" if code < 256 else f"\\u{code:04x}"
    for code in _CONTROLS
    if chr(code) not in "\n\t"
}


class MemplanError(Exception):
    """Base class. The command line prints the message and exits with `exit_status`."""

    exit_status = 1
    origin: str | None = None  # the task of a cluster that raised it, if that is another process

    def report(self) -> tuple[int, str]:
        """Returns the exit status and the message, to send to another process."""
        return self.exit_status, str(self)

    @staticmethod
    def from_report(report: Sequence[Any], origin: str) -> "MemplanError":
        status, message = report[0], f"{origin}: {report[1]}"
        kinds = {kind.exit_status: kind for kind in (InputError, NoPlanFitsError)}
        is_stop = status > _SIGNAL_STATUS
        error = (
            StoppedError(message, status - _SIGNAL_STATUS)
            if is_stop
            else kinds.get(status, TrainingError)(message)
        )
        error.origin = origin
        return error


class InputError(MemplanError, ValueError):
    """An argument or a file cannot be used as given."""

    exit_status = 2


class NoPlanFitsError(MemplanError):
    """No plan that was found fits the budget."""

    exit_status = 3


class TrainingError(MemplanError):
    """The training run failed, for instance by running out of memory."""

    exit_status = 5


class WeightsNeededError(MemplanError):
    """A script reads or saves weights that were left out, and has to run again with them."""


class ScriptError(TrainingError):
    """A training script ended with a status of its own, which the command passes on."""

    def __init__(self, message: str, exit_status: int) -> None:
        super().__init__(message)
        self.exit_status = exit_status

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.exit_status)


class WorkersLostError(TrainingError):
    """Every asynchronous worker has ended. The servers still have the weights."""


class StoppedError(MemplanError):
    """A signal asked training to stop, and it did so between two steps."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.exit_status = _SIGNAL_STATUS + signal_number

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.exit_status - _SIGNAL_STATUS)


EXIT_OUTSIDE_TOLERANCE = 4


def nearest_names(name: str, known: Iterable[str], count: int = 3) -> list[str]:
    """Returns the known names most like a misspelt one, ignoring case. Completions come first."""
    by_lower = {candidate.lower(): candidate for candidate in known}
    completions = sorted((key for key in by_lower if name and key.startswith(name.lower())), key=len)
    matches = dict.fromkeys([*completions, *difflib.get_close_matches(name.lower(), by_lower, count, 0.4)])
    return [by_lower[match] for match in matches][:count]


def did_you_mean(name: str, known: Iterable[str], count: int = 3) -> str:
    """Returns a sentence to append to an error, or nothing where no name is close."""
    matches = nearest_names(name, known, count)
    return f" Did you mean {' or '.join(matches)}?" if matches else ""


def printable(text: str) -> str:
    """Escapes a name from a file, so that it cannot move the cursor, change colours or reverse text."""
    return text.translate(_ESCAPED_CONTROLS)


def some(names: Sequence[str], count: int = 3) -> str:
    return ", ".join(names[:count]) + (f" and {len(names) - count} more" if len(names) > count else "")


_AUTOGRAPH_FRAMES = re.compile(r"\Ain user code:\n\n(?:.+\n)+\n\s*")


def summarize(error: BaseException) -> str:
    """Puts another library's exception on one line, without its tracing detail."""
    message = _AUTOGRAPH_FRAMES.sub("", str(error), count=1).removeprefix(f"{type(error).__name__}: ")
    lines = [line.strip() for line in message.replace("\x1b[1m", "").replace("\x1b[0m", "").splitlines()]
    text = " ".join(line for line in lines if line).split("Arguments received by")[0].strip()
    return f"{type(error).__name__}: {text if len(text) <= 400 else text[:400] + '...'}"
