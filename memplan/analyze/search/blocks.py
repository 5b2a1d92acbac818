"""Finds the nodes that repeat from block to block, so that one choice can be made for them all."""

import re

import numpy as np

from memplan.analyze.graph.records import Graph
from memplan.analyze.search.problem import Problem
from memplan.analyze.simulate.simulator import Integers

_NUMBERS = re.compile(r"_?\d+")


def twin_groups(graph: Graph, problem: Problem) -> Integers:
    """Gives nodes one number if they differ only in their layers' numbers, and read the same sizes."""

    def own(index: int) -> tuple[object, ...]:
        node = problem.nodes[index]
        op = graph.ops[node.op]
        scope, _, last = op.name.rpartition("/")
        return _NUMBERS.sub("", scope), last, op.type, node.size_bytes, node.rerunnable, node.forward

    numbers: dict[object, int] = {}
    kinds = [numbers.setdefault(own(index), len(numbers)) for index in range(len(problem.nodes))]
    keys = (
        (kinds[index], *sorted(problem.nodes[source].size_bytes for source in node.inputs))
        for index, node in enumerate(problem.nodes)
    )
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys], np.int64)
