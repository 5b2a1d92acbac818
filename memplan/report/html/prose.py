"""Marks up the commands and flags in a sentence. All of the sentence is escaped."""

import re

from markupsafe import Markup

_CODE_OR_FLAG = re.compile(r"`([^`]+)`|(?<!\S)(--[a-z][a-z-]*)")


def prose(sentence: str) -> Markup:
    pieces: list[str] = []
    for position, piece in enumerate(_CODE_OR_FLAG.split(sentence)):
        if piece:  # every third is the text between two matches
            pieces.append(Markup('<code class="part">{}</code>').format(piece) if position % 3 else piece)
    return Markup().join(pieces)
