"""Joins a script's flags to the keywords of `checkpointed`, since its user can give only the flags."""

import ast
import re
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from memplan.errors import InputError
from memplan.workload import ModelRequest

_PACKAGE = Path(__file__).parents[1]
_AS_FLAGS = {
    r"\bbudget='(\w[\w.]*)'": r"--budget \1",
    r"\blargest_shape=(?=\S)": "--largest-shape ",
    r"\blargest_shape=?": "--largest-shape",
    r"\bbuckets=(?=[^\s,.])": "--buckets ",
    r"\bbuckets=|^buckets\b": "--buckets",
    r"\bshard_optimizer=True": "--shard-optimizer",
    r"(?<!\()\bxla=False": "--no-xla",
    r"(?<!\()\bxla=True": "--xla",
    r"(?<![-/\w])accumulate\b(?!/)": "--accumulate",
}


def shapes_and_buckets(request: ModelRequest) -> tuple[Any, Any]:
    """Reads `--largest-shape` and `--buckets`, which are typed as in Python but need no outer brackets."""
    shapes, buckets = (
        _literal(request.largest_shape, "--largest-shape", "32,512 or '(32,512),(32,512)'"),
        _literal(request.buckets, "--buckets", "128,256,384"),
    )
    if shapes is None and buckets is not None:
        raise InputError("--buckets needs --largest-shape, which says what inputs to pad.")
    return shapes, buckets


def _literal(text: str | None, flag: str, example: str) -> Any:
    try:
        value = None if text is None else ast.literal_eval(text.strip())
    except (SyntaxError, TypeError, ValueError):
        raise InputError(f"Cannot read {flag} {text}. Write it as in {example}.") from None
    return [value] if isinstance(value, int | dict) else value


def with_flags(message: str) -> str:
    """Rewrites advice on the keywords of `checkpointed` as advice on flags."""
    for keyword, flag in _AS_FLAGS.items():
        message = re.sub(keyword, flag, message)
    return message


def divert_warnings(note: Callable[[str], None]) -> None:
    """From now on passes memplan's own warnings to `note`, so that they show no line of its source."""
    show = warnings.showwarning

    def showing(message: Any, category: Any, filename: str, *args: Any, **kwargs: Any) -> None:
        if category is UserWarning and Path(filename).is_relative_to(_PACKAGE):
            note(with_flags(str(message)))
        else:
            show(message, category, filename, *args, **kwargs)

    warnings.showwarning = showing
