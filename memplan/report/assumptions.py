"""Tells the warnings that state an assumption from the others, so that they can share one line."""

import re
from collections.abc import Sequence

_ASSUMED = re.compile(r"(?:^Assumed|; assumed) (.+?)(?:[.;] |\.$)")
_ESTIMATES = {
    "cuDNN's scratch is estimated": "an estimate of cuDNN's scratch",
    "XLA compiled these figures on a dry card": "XLA's choices on a dry card",
}


def split_warnings(warnings: Sequence[str]) -> tuple[list[str], list[str]]:
    """Returns a few words for each assumption, and the other warnings whole."""
    phrases = {warning: _phrase(warning) for warning in warnings}
    assumed = dict.fromkeys(filter(None, phrases.values()))
    return list(assumed), [warning for warning, phrase in phrases.items() if not phrase]


def _phrase(warning: str) -> str:
    if match := _ASSUMED.search(warning):
        return match[1]
    return next((phrase for start, phrase in _ESTIMATES.items() if warning.startswith(start)), "")
