"""Lists the layers at a plan's peak as the rows of a tree, folded as the terminal folds them."""

from collections.abc import Iterator
from dataclasses import dataclass

from memplan.report.layer_tree import Group, layer_tree
from memplan.result import PlanReport

NO_LAYER = "(no layer)"


@dataclass(frozen=True)
class LayerRow:
    level: int  # from 1; the rows that follow at a deeper level are inside this one
    name: str
    size_bytes: int


def layer_rows(plan: PlanReport) -> list[LayerRow]:
    sizes_bytes = {name or NO_LAYER: size for name, size in plan.peak_bytes_by_layer.items() if size}

    def size_of(group: Group) -> int:
        return group.size_bytes(sizes_bytes)

    def rows(group: Group, level: int) -> Iterator[LayerRow]:
        for child in sorted(group.children, key=size_of, reverse=True):
            yield LayerRow(level, child.name, size_of(child))
            yield from rows(child, level + 1)

    return list(rows(layer_tree(sizes_bytes), 1))
