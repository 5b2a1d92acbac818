"""Timelines, batch curves and `--why` on a hand-made step, and how the terminal shows them."""

import io
import json
import subprocess
from pathlib import Path

import pytest
from rich.console import Console
from step_graphs import Builder, training_step

from memplan.analyze.devices.device import find_device
from memplan.analyze.explain.summary import build_result
from memplan.analyze.explain.why import explain, tensors_named
from memplan.analyze.graph.records import Batch, Phase
from memplan.analyze.plans.plan import Plans
from memplan.analyze.plans.plan_file import PlanFile
from memplan.analyze.simulate.predictor import Predictor
from memplan.errors import InputError
from memplan.report.saved import load_result, result_json
from memplan.report.shell import shell_command
from memplan.report.terminal import render
from memplan.result import Result
from memplan.sizes import MIB


def plans_of(graph):
    plans = Plans(Predictor(graph, find_device("cpu")))
    return plans, plans.baseline, plans.from_nodes(["a4", "a9"], "set 1")


@pytest.fixture(scope="module")
def step():
    return plans_of(training_step())


@pytest.fixture(scope="module")
def result(step):
    plans, *shown = step
    return build_result("analyze", "chain", plans.predictor, shown, None, [])


def rendered(result, encoding="utf-8", **options):
    file = io.TextIOWrapper(io.BytesIO(), encoding=encoding)
    render(result, Console(file=file, width=80), details=True, **options)
    file.flush()
    return file.buffer.getvalue().decode(encoding)


def test_a_timeline_reaches_the_peak_and_its_tensors_add_up_at_every_point(result):
    for plan in result.plans:
        timeline = plan.timeline
        totals = [sum(sizes) for sizes in zip(*timeline.bytes_by_category.values(), strict=True)]
        assert max(totals) == plan.tensor_peak_bytes
        assert timeline.ops[totals.index(max(totals))] == plan.peak_op
        live = [
            sum(t.size_bytes for t in timeline.tensors if t.start <= at <= t.end) for at in timeline.progress
        ]
        assert live == totals
    assert max(result.plans[1].timeline.in_use_bytes) == result.plans[1].predicted_peak_bytes


def test_a_plans_checkpoints_are_kept_and_the_rest_is_recomputed(result):
    baseline, plan = ({(t.name, t.fate) for t in each.timeline.tensors} for each in result.plans)
    assert {("a4", "kept"), ("a6", "kept"), ("dw3", "transient"), ("read3", "resident")} <= baseline
    assert {name for name, fate in plan if fate == "kept" and name != "loss"} == {"a4", "a9"}
    assert ("a6", "recomputed") in plan
    by_name = {layer.name: layer for layer in result.layers}
    assert {name for name, layer in by_name.items() if layer.kept_bytes >= MIB} == {"a4", "a9"}
    assert by_name["z4"].recomputed_bytes == 0 < by_name["z6"].recomputed_bytes


def test_why_agrees_with_the_table_on_every_tensor_that_is_kept(step, result):
    plans, *shown = step
    for plan, report in zip(shown, result.plans, strict=True):
        kept = [each.name for each in report.timeline.tensors if each.fate == "kept"]
        assert {explain(plans.predictor, plan, *tensors_named(plans.graph, n)).fate for n in kept} == {"kept"}


def test_the_peak_at_another_batch_size_is_near_that_of_a_real_step():
    def by_batch(batch_size):
        step = Builder()
        step.input("x", (batch_size, MIB + 1))
        step.variable("w", 5 * MIB + 1)
        step.op("y", "x", "w", size=(batch_size, 2 * MIB + 1))
        step.op("dy", "y", size=(batch_size, 2 * MIB + 1), phase=Phase.BACKWARD)
        predictor = Predictor(step.graph("dy", batch=Batch(batch_size)), find_device("cpu"))
        points = build_result("analyze", "", predictor, [Plans(predictor).baseline], None, []).by_batch
        return {point.batch_size: point.baseline_peak_bytes for point in points}

    assert by_batch(4)[16] == pytest.approx(by_batch(16)[16], rel=0.01)
    assert by_batch(4)[16] == pytest.approx(85 * MIB, rel=0.01)


@pytest.mark.parametrize(
    ("name", "is_planned", "fate", "holders", "words"),
    [
        ("a6", False, "kept", ["dz6", "dw7"], "Without a plan nothing is recomputed"),
        ("a4", True, "kept", ["dz4", "dw5"], "It is a checkpoint"),
        ("a6", True, "recomputed", ["dz6", "dw7"], "makes it again"),
        ("z6", False, "transient", ["a6"], "Only the forward pass reads it"),
        ("dw3", True, "transient", ["update3"], "The backward pass makes it once"),
        ("read3:0", True, "resident", None, "among the weights"),
    ],
)
def test_why_says_what_holds_a_tensor_and_why(step, name, is_planned, fate, holders, words):
    plans, *shown = step
    (tensor,) = tensors_named(plans.graph, name)
    why = explain(plans.predictor, shown[is_planned], tensor)
    assert (why.fate, len(why.spans)) == (fate, {"recomputed": 2, "resident": 0}.get(fate, 1))
    assert words in why.reason
    assert holders is None or why.spans[-1].last_reader in holders


def test_why_follows_a_view_and_knows_what_cannot_be_rerun():
    step = Builder()
    step.op("noise", step.input("x", MIB), size=MIB, stateful=True)
    step.op("flat", "noise", size=MIB, type="Reshape")
    step.op("loss", "flat", size=4)
    step.op("gradient", "loss", "flat", size=MIB, phase=Phase.BACKWARD)
    plans = Plans(Predictor(step.graph("gradient"), find_device("cpu")))
    why = explain(plans.predictor, plans.baseline, *tensors_named(plans.graph, "flat"))
    assert (why.view_of, why.readers, why.tensor.size_bytes) == ("noise", ["loss", "gradient"], MIB)
    assert "must run exactly once" in why.reason
    with pytest.raises(InputError, match="Did you mean noise"):
        tensors_named(plans.graph, "nosie")


def test_the_terminal_draws_the_plan_lower_than_the_baseline_within_80_columns(result):
    text = rendered(result)
    chart = text.split("Predicted memory through the step\n")[1].split("\n\n")[0].splitlines()
    baseline_rows = next(at for at, line in enumerate(chart) if "baseline" in line)
    assert 0 < len(chart) - baseline_rows - 2 < baseline_rows
    assert max(map(len, chart)) <= 80
    assert text.index("\nPlans\n") < text.index("Predicted memory") < text.index("Layers at the peak")
    assert rendered(result, "ascii").count("\n") == text.count("\n")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"depth": 1}, ["6.0 MiB conv2", "4.0 MiB head"]),
        (
            {"depth": 2, "top": 1},
            ["6.0 MiB conv2", "5.0 MiB ├ conv2_a", "1.0 MiB └ (1 more)", "4.0 MiB (1 more)"],
        ),
    ],
)
def test_the_layer_tree_follows_depth_and_top(result, options, expected):
    sizes_bytes = {"conv2_a_bn": 3 * MIB, "conv2_a_relu": 2 * MIB, "conv2_b": MIB, "head": 4 * MIB}
    plan = result.plans[0].model_copy(update={"peak_bytes_by_layer": sizes_bytes})
    text = rendered(result.model_copy(update={"plans": [plan]}), **options)
    rows = [line.split() for line in text.split("Layers at the peak")[1].split("\n\n")[0].splitlines()[2:]]
    assert [" ".join(row[:2] + row[3:]) for row in rows] == expected


def test_a_result_reads_back_as_it_was_printed(result, tmp_path):
    (tmp_path / "result.json").write_text(result_json(result), encoding="utf-8")
    assert load_result(tmp_path / "result.json") == result


def test_any_name_reaches_the_shell_as_one_word():
    words = ["<script>a</script>", 'it\'s "so"', "[red]$x`y`", "a\\b", "слой 層", "line\nbreak\x1b[2J\x9b'\\"]
    command = shell_command(words)
    assert command.isprintable()
    echoed = subprocess.run(["bash", "-c", f"printf '%s\\0' {command}"], capture_output=True, check=True)
    assert echoed.stdout.decode().split("\0")[:-1] == words


@pytest.mark.parametrize(("name", "model"), [("result", Result), ("plan", PlanFile)])
def test_the_published_schemas_are_those_of_the_code(name, model):
    path = Path(__file__).parents[2] / "docs" / f"{name}.schema.json"
    assert json.loads(path.read_text()) == model.model_json_schema(mode="serialization"), (
        "run docs/write_schemas.py"
    )
