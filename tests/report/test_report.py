"""Terminal reports and saved results, on made-up Results."""

import io
import json
import math

import pytest
from rich.console import Console

from memplan.errors import InputError
from memplan.report.saved import load_result
from memplan.report.terminal import render
from memplan.result import (
    Candidate,
    CurvePoint,
    LiveTensor,
    MaxBatch,
    Measurement,
    PlanReport,
    Result,
    Validation,
)
from memplan.sizes import MIB

NODES = [f"resnet50_1/conv{index}_block1_out_1/Relu" for index in range(12)]


def plan(name, peak_mib, overhead=0.0, **fields):
    tensor = LiveTensor(
        name="resnet50_1/conv2_block1_3_conv_1/BiasAdd",
        layer="conv2_block1_3_conv",
        category="activations",
        dtype="float32",
        shape=[16, 40, 40, 256],
        size_bytes=25 * MIB,
    )
    defaults = {
        "name": name,
        "checkpoint_nodes": [],
        "compute_overhead": overhead,
        "tensor_peak_bytes": peak_mib * MIB,
        "predicted_peak_bytes": peak_mib * MIB,
        "required_bytes": (peak_mib + 10) * MIB,
        "fits": peak_mib + 10 <= 520,
        "peak_op": "gradient_tape/conv5/Conv2DBackpropFilter",
        "peak_bytes_by_category": {"optimizer_state": 100 * MIB, "activations": (peak_mib - 100) * MIB},
        "peak_bytes_by_layer": {"conv1_bn": 50 * MIB},
        "largest_at_peak": [tensor],
    }
    return PlanReport(**defaults | fields)


BASELINE = plan("baseline", 1000, predicted_range_bytes=(980 * MIB, 1100 * MIB))


def result(command, *plans, **fields):
    defaults = {
        "command": command,
        "model": "keras:ResNet50",
        "device": "cpu",
        "batch_size": 16,
        "trainable_parameters": 25_583_592,
        "warnings": ["Chose the loss."],
        "resident_bytes": 100 * MIB,
        "budget_bytes": 520 * MIB,
        "fits": True,
        "plans": [BASELINE, *plans],
    }
    return Result(**defaults | fields)


def analysis(**fields):
    candidate = Candidate(name=NODES[0], layer="conv0_block1_out", size_bytes=MIB, saved_step_share=0.031)
    return result("analyze", plan("set 1", 400, 0.25), checkpoint_candidates=[candidate], **fields)


def suggestion(nodes=NODES, list_peak_mib=505, **fields):
    node_list = plan("node list", list_peak_mib, 0.18, checkpoint_nodes=nodes)
    return result("suggest", node_list, plan("full plan", 500, 0.12), **fields)


def failure(command="suggest", **fields):
    return result(command, plan("full plan", 600, 0.9), fits=False, **fields)


def training(error=0.02, **fields):
    measurements = [
        Measurement(
            device=device,
            predicted_peak_bytes=500 * MIB,
            measured_peak_bytes=round(500 * MIB * (1 + error)),
            error=error,
            within_tolerance=abs(error) <= 0.05,
        )
        for device in ("CPU:0", "CPU:1")
    ]
    defaults = {
        "num_clones": 2,
        "data": "synthetic",
        "tolerance": 0.05,
        "measurements": measurements,
        "verified": abs(error) <= 0.05,
        "losses": [7.25, 7.0, 6.5],
        "step_seconds": [9.0, 1.25, 1.0],
    }
    return result("train", plan("full plan", 500, 0.12), **defaults | fields)


def rendered(shown, terminal=False, details=True):
    file = io.StringIO()
    render(shown, Console(file=file, width=80, force_terminal=terminal, color_system=None), details=details)
    return file.getvalue()


def rows(text):
    return [" ".join(line.split()) for line in text.splitlines()]


@pytest.mark.parametrize("make", [analysis, suggestion, failure, training])
def test_every_report_names_its_subject_fits_80_columns_and_ends_with_warnings(make):
    lines = rendered(make(), terminal=True).splitlines()
    assert lines[1].startswith("keras:ResNet50 on cpu, batch size 16")
    assert lines[-1] == "warning: Chose the loss."
    assert [line for line in lines if len(line) > 80 and line != ",".join(NODES)] == []


def test_analysis_shows_the_range_its_parts_and_the_plans():
    lines = rows(rendered(analysis()))
    assert lines[0] == "Does not fit: predicted peak 980.0 MiB to 1.07 GiB without a plan."
    assert "100.0 MiB 10% optimizer state" in lines
    assert "50.0 MiB 5.0% conv1_bn" in lines
    assert "25.0 MiB activations float32 16x40x40x256 conv2_block1_3_conv (BiasAdd)" in lines
    assert f"1.0 MiB 3.1% {NODES[0]}" in lines
    assert "set 1 400.0 MiB 410.0 MiB 60% 25% yes" in lines


@pytest.mark.parametrize("terminal", [False, True])
def test_the_node_list_is_one_line_beside_its_own_prediction(terminal):
    lines = rendered(suggestion(), terminal).splitlines()
    assert lines[0] == "Fits: predicted peak 500.0 MiB, for 12% more step time."
    assert (
        lines[lines.index(",".join(NODES)) - 1] == "Fits: predicted peak 505.0 MiB, for 18% more step time."
    )


def test_a_long_node_list_is_counted():
    text = rendered(suggestion([f"node{index}" for index in range(41)]))
    assert "41 nodes. Print them with --nodes-only" in text
    assert "node7" not in text


def test_a_node_list_that_does_not_fit_points_to_the_full_plan():
    assert "Only the full plan fits" in rendered(suggestion(list_peak_mib=700))


def test_a_long_curve_is_thinned_and_keeps_its_ends():
    curve = [
        CurvePoint(required_bytes=mib * MIB, predicted_peak_bytes=mib * MIB, compute_overhead=1 - mib / 1000)
        for mib in range(300, 1001, 10)
    ]
    table = rows(rendered(suggestion(curve=curve)).split("Memory against time\n")[1].split("\n\n")[0])
    assert (len(table), table[1], table[-1]) == (8, "300.0 MiB 300.0 MiB 70%", "1000.0 MiB 1000.0 MiB 0%")


def test_the_largest_batch_is_given_with_and_without_a_plan():
    text = rendered(suggestion(max_batch=MaxBatch(without_plan=0, without_plan_at_best=0, with_plan=16)))
    assert "16 with a plan, none without" in text


def test_a_cost_graph_has_a_cost_and_a_gap_but_no_batch():
    text = rendered(
        result("suggest", plan("full plan", 500, cost=12345.0, optimality_gap=0.004), batch_size=None)
    )
    assert "12,345" in text
    assert "0.40% above" in text
    assert "batch" not in text


@pytest.mark.parametrize("command", ["suggest", "train"])
def test_when_nothing_fits_the_report_says_why_and_what_to_try(command):
    text = rendered(failure(command, max_overhead=0.2))
    assert text.startswith("No plan fits 520.0 MiB within 20% more step time.")
    assert "The lowest peak found is 600.0 MiB" in text
    assert "100.0 MiB stays between steps" in text
    assert "Conv2DBackpropFilter" in text
    assert "Try --budget 610MiB, or a --max-overhead above 20%, or a smaller --batch-size." in text


@pytest.mark.parametrize("fields", [{"batch_size": 1}, {"batch_size": None}, {"budget_bytes": 50 * MIB}])
def test_a_smaller_batch_is_not_advised_where_it_cannot_help(fields):
    assert "--batch-size" not in rendered(failure(**fields))


def test_training_puts_predicted_beside_measured():
    lines = rows(rendered(training()))
    assert lines[0] == "Verified: the measured peak is within 5% of the prediction."
    assert "CPU:1 500.0 MiB 510.0 MiB +2.0% yes" in lines
    assert "Data: synthetic, so the loss says nothing about the model" in lines
    assert "Loss: 7.25 at the first step, 6.5 at the last" in lines
    assert "Median step time: 1.25 s" in lines


def test_a_miss_leads_the_report():
    assert rendered(training(error=-0.2)).startswith("Not verified")


def test_users_text_stays_text():
    name = "[bold]a[/red]:smile:\\[b]"
    text = rendered(suggestion([name], model=name, warnings=[name, "\x1b[2J"]), terminal=True)
    assert text.count(name) == 3
    assert "\x1b" not in text


def test_a_saved_result_loads_unchanged(tmp_path):
    path = tmp_path / "result.json"
    path.write_text(analysis().model_dump_json(), encoding="utf-16")  # as PowerShell redirects
    assert load_result(path) == analysis()


def test_figures_that_are_not_finite_load_again(tmp_path):
    path = tmp_path / "result.json"
    validation = Validation(
        step=2,
        examples=1,
        loss=math.nan,
        accuracy=None,
        mean_iou=None,
        batch_size=1,
        measured_peak_bytes=None,
    )
    path.write_text(training(gradient_norms=[1.0, math.inf], validations=[validation]).model_dump_json())
    assert "Validation: loss nan on 1 example" in rendered(load_result(path))


def saved_with(**fields):
    return json.dumps(analysis().model_dump() | fields)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        pytest.param("", "not valid JSON", id="empty"),
        pytest.param("[1]", "not a memplan result", id="list"),
        pytest.param('{"nodes": []}', "not a memplan result", id="other file"),
        pytest.param('{"schema": 2}', "newer memplan", id="newer"),
        pytest.param(saved_with(plans=[]), "no plans", id="no plans"),
        pytest.param(saved_with(resident_bytes="lots"), "resident_bytes", id="wrong type"),
    ],
)
def test_a_bad_result_file_is_refused(tmp_path, text, message):
    path = tmp_path / "result.json"
    path.write_text(text)
    with pytest.raises(InputError, match=message):
        load_result(path)


def test_a_result_displays_as_its_report_and_names_stay_text():
    result = Result(
        command="analyze",
        model="<b>[red]net</b>",
        device="t4",
        batch_size=16,
        trainable_parameters=10,
        warnings=[],
        resident_bytes=0,
        plans=[plan("baseline", 700)],
    )
    shown = result._repr_mimebundle_(include=None, exclude=None)
    assert "700" in shown["text/plain"] and "<b>[red]net</b>" in shown["text/plain"]
    assert shown["text/html"].startswith("<pre") and "&lt;b&gt;[red]net&lt;/b&gt;" in shown["text/html"]
