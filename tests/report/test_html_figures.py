"""The figures and commands that the HTML report works out before it reaches a browser."""

from dataclasses import replace

import pytest
from step_graphs import Builder
from test_html import plan, point, result, scalable_result

from memplan.analyze.devices.device import find_device
from memplan.analyze.explain.charts import memory_timeline
from memplan.analyze.graph.records import Phase
from memplan.analyze.simulate.predictor import Peak, Predictor
from memplan.detail import BatchPoint, Origin
from memplan.report.html.batch_estimate import estimate_batches
from memplan.report.html.commands import point_command
from memplan.result import MaxBatch
from memplan.sizes import MIB

EXACT = ["--budget", "60MiB", "--no-split"]


@pytest.mark.parametrize(
    ("arguments", "flags", "expected"),
    [
        ("--no-split", EXACT, "--no-split --budget 60MiB"),
        ("--offload 8GiB", None, "--offload 8GiB --budget 60MiB"),
        ("--xla", ["--checkpoint-nodes", "a,b"], "--xla --checkpoint-nodes a,b"),
    ],
)
def test_a_points_command(arguments, flags, expected):
    origin = Origin(command_line=[], step_arguments=["fit.py", *arguments.split()])
    baseline = plan("baseline", 100)
    suggested = result("suggest", baseline, origin=origin, script_arguments=["--offload", "mine"])
    words = point_command(suggested, point(60, 0.3, [], flags))
    assert " ".join(words) == f"memplan train fit.py {expected} -- --offload mine"


FLAT = [BatchPoint(batch_size=size, baseline_peak_bytes=200 * MIB, plan_peak_bytes=None) for size in (8, 16)]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"budget_bytes": 110 * MIB}, [4, 8]),
        ({"budget_bytes": 110 * MIB - 1}, [3, 7]),
        ({"budget_bytes": 20 * MIB}, [0, 1]),
        ({"budget_bytes": 11_000 * MIB}, [400, 800]),
        ({"budget_bytes": 11_000 * MIB, "card_bytes": 220 * MIB}, [8, 16]),
        ({"budget_bytes": None, "card_bytes": 220 * MIB}, [8, 16]),
        ({"budget_bytes": None}, []),
        ({"budget_bytes": 200 * MIB, "num_clones": 2, "accumulate": 2}, [4, 12]),
        ({"budget_bytes": 300 * MIB, "by_batch": FLAT}, [None]),
        ({"max_batch": MaxBatch(without_plan=5, without_plan_at_best=5, with_plan=21)}, [5, 21]),
    ],
)
def test_the_largest_batch_goes_by_what_is_required(fields, expected):
    estimate = estimate_batches(scalable_result(curve=[], **fields))
    assert [mark.size for mark in estimate.marks] == expected
    assert {8, *filter(None, expected)} <= set(estimate.chart_sizes)


def test_the_timeline_reaches_a_peak_that_is_the_mean_of_several_heaps():
    step = Builder()
    step.input("x", (4, MIB))
    step.op("y", "x", size=(4, 2 * MIB))
    step.op("dy", "y", size=(4, 2 * MIB), phase=Phase.BACKWARD)
    graph = step.graph("dy")
    one_heap = Predictor(graph, find_device("cpu")).baseline
    before_bytes = memory_timeline(graph, one_heap).in_use_bytes
    peak_bytes = max(before_bytes) + MIB
    mean = replace(one_heap, peaks=(Peak(peak_bytes, peak_bytes, peak_bytes),))
    after_bytes = memory_timeline(graph, mean).in_use_bytes
    assert (min(after_bytes), max(after_bytes)) == (min(before_bytes), peak_bytes)
