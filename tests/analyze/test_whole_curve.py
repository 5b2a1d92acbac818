"""All budgets pick from one curve, and blocks that repeat are searched once."""

import re
from dataclasses import replace
from itertools import pairwise
from unittest.mock import Mock

from step_graphs import training_step

from memplan.analyze.devices.device import find_device
from memplan.analyze.plans.plan import Plans
from memplan.analyze.search import best_plan, whole_curve
from memplan.analyze.search.blocks import twin_groups
from memplan.analyze.search.goal import Goal
from memplan.analyze.simulate.predictor import Predictor
from memplan.progress import Progress
from memplan.sizes import parse_size


def fresh_plans(graph):
    return Plans(Predictor(graph, find_device("t4")))


def suggest(graph, budget_bytes):
    return fresh_plans(graph).suggest(Goal(budget_bytes), None, Progress())


def test_min_is_the_least_of_any_budget_and_a_larger_budget_is_never_slower():
    graph = training_step()
    smallest = suggest(graph, None)
    low_bytes, high_bytes = smallest.curve[0].required_bytes, smallest.curve[-1].required_bytes
    budgets_bytes = range(low_bytes - (2 << 20), high_bytes, (high_bytes - low_bytes) // 6)
    found = [suggest(graph, each).full.prediction for each in budgets_bytes]
    assert min(each.required_bytes for each in found) == smallest.full.prediction.required_bytes
    assert all(tight.compute_overhead >= loose.compute_overhead for tight, loose in pairwise(found))
    assert found[0].compute_overhead > found[-1].compute_overhead
    for point in smallest.curve[::3]:
        again = suggest(graph, parse_size(point.flags[1], "budget")).full.curve_point()
        assert again.model_copy(update={"flags": point.flags}) == point


def test_a_deep_step_gets_one_list_for_its_blocks_and_nearly_as_cheap_a_plan(monkeypatch):
    graph = in_blocks(training_step(depth=96))
    planner = fresh_plans(graph).planner
    assert len(set(twin_groups(graph, planner.problem).tolist())) < len(planner.problem.nodes) / 10
    budget_bytes = fresh_plans(graph).baseline.prediction.required_bytes * 2 // 3
    one_by_one = suggest(graph, budget_bytes).full.prediction
    monkeypatch.setattr(best_plan, "_MOST_NODES_ONE_BY_ONE", 100)
    spy = Mock(wraps=whole_curve.block_by_block)
    monkeypatch.setattr(whole_curve, "block_by_block", spy)
    by_block = suggest(graph, budget_bytes).full.prediction
    spy.assert_called_once()
    assert by_block.required_bytes <= budget_bytes
    assert by_block.compute_overhead < one_by_one.compute_overhead + 0.03


def in_blocks(graph):
    """Names each op as in a layer, such as `layer12/dz`."""
    names = (re.sub(r"(\D+)(\d+)", r"layer\2/\1", op.name) for op in graph.ops)
    return replace(
        graph, ops=tuple(replace(op, name=name) for op, name in zip(graph.ops, names, strict=True))
    )
