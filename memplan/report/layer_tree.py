"""Folds layers by the beginnings that their names share, as `conv2_block1` holds `conv2_block1_out`."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice

# Keras numbers its unnamed layers, and neither `dense_7` nor `max_pooling2d_7` is part of a group.
_UNNAMED = re.compile(r"([a-z]+(\dd)?_)+\d+")
_BOUNDARY = re.compile(r"(?<=[^/_])(/|_(?!\d+(/|$))| (?=\(\d+\)$))")  # `scope (2)` continues `scope`
_MOST_LEVELS = 32


@dataclass
class Group:
    name: str  # a layer's, or what those in it begin with; empty for the root
    layers: list[str] = field(default_factory=list)  # all that it holds, in the order given
    children: list["Group"] = field(default_factory=list)  # none for a single layer

    def size_bytes(self, by_layer: Mapping[str, int]) -> int:
        return sum(by_layer[name] for name in self.layers)


def layer_tree(names: Iterable[str]) -> Group:
    """Groups layers by name. Every group but the root has no children or at least two."""
    layers = list(dict.fromkeys(names))
    return Group("", layers, _split(layers, 0))


def _prefixes(name: str) -> Iterator[str]:
    if not _UNNAMED.fullmatch(name):
        yield from (name[: boundary.start()] for boundary in islice(_BOUNDARY.finditer(name), _MOST_LEVELS))
    yield name


def _split(layers: list[str], level: int) -> list[Group]:
    by_prefix: dict[str, list[str]] = {}
    for name in layers:
        prefixes = list(_prefixes(name))
        by_prefix.setdefault(prefixes[min(level, len(prefixes) - 1)], []).append(name)
    groups = []
    for prefix, members in by_prefix.items():
        children = _split(members, level + 1) if len(members) > 1 else [Group(members[0], members)]
        groups.append(children[0] if len(children) == 1 else Group(prefix, members, children))
    return groups[0].children if level == 0 and len(groups) == 1 and groups[0].children else groups
