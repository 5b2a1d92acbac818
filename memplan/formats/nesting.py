"""Measures how deeply text nests, before a recursive parser meets it."""

import itertools
import re
from pathlib import Path

from memplan.errors import InputError
from memplan.formats import limits

# A string may lack its closing quote, so that no quote starts a second search to the end of its line.
_STRING_OR_COMMENT = re.compile(r""""(?:[^"\\\n]++|\\.)*+"?|'(?:[^'\\\n]++|\\.)*+'?|#.*""")
_STEPS = dict.fromkeys(b"{[<", 1) | dict.fromkeys(b"}]>", -1)
_NOT_BRACKETS = bytes(byte for byte in range(256) if byte not in _STEPS)


def without_strings(text: str) -> str:
    """The structure of JSON or of a text protocol buffer. Comments go too."""
    return _STRING_OR_COMMENT.sub("", text)


def check_nesting(path: Path, structure: str) -> int:
    """Returns the number of brackets that are left open."""
    brackets = structure.encode(errors="replace").translate(None, _NOT_BRACKETS)
    limits.check_count(path, "pairs of brackets", len(brackets) // 2, limits.MAX_BRACKET_PAIRS)
    depth = 0
    for depth in itertools.accumulate(map(_STEPS.__getitem__, brackets)):
        if depth > limits.MAX_NESTING:
            raise InputError(
                f"{path} nests too deeply: the limit is {limits.MAX_NESTING} levels of brackets. "
                "Check that it is the right file."
            )
    return depth
