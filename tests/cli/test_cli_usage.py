"""The command line's flags, streams and exit statuses. Made-up Results stand in for the slow work."""

import io
import json
import os
import shlex
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from rich.console import Console
from rich.live import Live

from memplan.cli.main import main
from memplan.cli.progress_display import LiveDisplay, LogDisplay
from memplan.cli.train_flags import RunFlags
from memplan.errors import InputError, TrainingError
from memplan.result import Lever, Measurement, PlanReport, Result
from memplan.train.settings import RunOptions
from memplan.workload import ModelRequest

MISS = Measurement(
    device="CPU:0", predicted_peak_bytes=100, measured_peak_bytes=120, error=0.2, within_tolerance=False
)
SGD = Lever(
    name="",
    flags=["--optimizer", "sgd"],
    predicted_peak_bytes=1,
    required_bytes=1,
    compute_overhead=0,
    fits=True,
)


def made_up(command="suggest", list_fits=True, **fields):
    sizes = {"tensor_peak_bytes": 90, "predicted_peak_bytes": 100, "required_bytes": 110}
    plans = [
        PlanReport(name=name, checkpoint_nodes=["a", "b/c"], compute_overhead=0.1, fits=list_fits, **sizes)
        for name in ("baseline", "node list", "full plan")
    ]
    defaults = {"model": "m", "device": "cpu", "batch_size": 8, "fits": True, "warnings": ["Chose a loss."]}
    return Result(
        command=command, trainable_parameters=1, resident_bytes=10, plans=plans, **defaults | fields
    )


@pytest.fixture
def work(monkeypatch):
    """Stands in for the function behind each command."""
    function = Mock(return_value=made_up())
    commands = SimpleNamespace(analyze_model=function, suggest_plan=function, train_model=function)
    monkeypatch.setitem(sys.modules, "memplan.commands", commands)
    return function


@pytest.fixture
def run(capfd):
    def run_command(line):
        with pytest.raises(SystemExit) as stop:
            main(shlex.split(line))
        out, err = capfd.readouterr()
        return SimpleNamespace(status=stop.value.code, out=out, err=err)

    return run_command


def status_and_imports(*arguments):
    command = [sys.executable, "-X", "importtime", "-m", "memplan", *arguments]
    process = subprocess.run(command, capture_output=True, text=True)
    return process.returncode, {line.split("|")[-1].strip() for line in process.stderr.splitlines()}


@pytest.mark.parametrize(
    ("line", "expected_status"),
    [
        ("--help", 0),
        ("--version", 0),
        ("train --help", 0),
        ("analyze", 2),
        ("analyze m --batch-size many", 2),
        ("suggest m --nodes-only --json", 2),
        ("train m --checkpoint-nodes a --checkpoint-nodes b", 2),
    ],
)
def test_help_and_usage_errors_import_nothing_heavy(line, expected_status):
    status, modules = status_and_imports(*line.split())
    assert status == expected_status
    assert "typer" in modules
    assert not modules & {"numpy", "tensorflow", "keras", "memplan.result"}
    assert "pydantic" not in modules or not line.startswith("--")  # Typer loads it for a command's flags


@pytest.fixture
def saved(tmp_path):
    path = tmp_path / "result.json"
    path.write_text(made_up().model_dump_json())
    return path


def test_report_needs_no_tensorflow(saved):
    status, modules = status_and_imports("report", str(saved))
    assert status == 0
    assert not modules & {"numpy", "tensorflow"}


def test_report_prints_a_saved_result_and_refuses_a_missing_one(run, saved):
    assert run(f"report '{saved}'").out.startswith("Fits")
    missing = run(f"report '{saved}.gone'")
    assert (missing.status, missing.out) == (2, "")
    assert missing.err.startswith("error: Cannot read")


def test_a_closed_pipe_is_quiet(saved):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "memplan", "report", str(saved)]
    process = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert process.stderr == b""


def test_flags_reach_the_command_as_typed(run, work):
    run(
        "analyze m.py:f --input-shape a=1 --input-shape b=2 --num-classes 3 --loss mse --weights w.h5 "
        "--optimizer sgd --learning-rate 0.5 --model-arg k=v --checkpoint-nodes a,b --checkpoint-nodes speed "
        "--budget '11 bananas' --no-cache"
    )
    assert work.call_args.args == (
        ModelRequest("m.py:f", ("a=1", "b=2"), 3, "mse", "w.h5", "sgd", 0.5, ("k=v",)),
    )
    expected = {"checkpoint_nodes": ["a,b", "speed"], "budget": "11 bananas", "use_cache": False}
    assert {key: work.call_args.kwargs.get(key) for key in expected} == expected


@pytest.mark.parametrize(
    ("command", "fields", "status"),
    [
        ("analyze", {"fits": False}, 0),
        ("suggest", {"fits": None}, 0),
        ("suggest", {"fits": False}, 3),
        ("train", {"fits": False}, 3),
        ("train", {"verified": True}, 0),
        ("train", {"verified": False}, 4),
    ],
)
def test_json_is_all_of_standard_output_whatever_the_status(run, work, command, fields, status):
    result = made_up(command, **fields)

    def noisy(*_, **__):
        print("from Python")
        os.write(1, b"from native code")
        return result

    work.side_effect = noisy
    outcome = run(f"{command} m --json")
    assert outcome.status == status
    printed = Result.model_validate(json.loads(outcome.out))
    assert printed.origin.command_line == ["memplan", command, "m", "--json"]
    assert printed.model_copy(update={"origin": None, "next_command": None}) == result
    assert "from Python" in outcome.err
    assert "from native code" in outcome.err
    assert run(f"{command} m").status == status


@pytest.mark.parametrize(
    ("error", "status", "message"),
    [
        (InputError("No [model]."), 2, "error: No [model].\n"),
        (TrainingError("Out of memory."), 5, "error: Out of memory.\n"),
        (KeyboardInterrupt(), 130, ""),
    ],
)
def test_failures_have_a_status_and_no_traceback(run, work, error, status, message):
    work.side_effect = error
    outcome = run("train m")
    assert (outcome.status, outcome.out, outcome.err) == (status, "", message)


def test_nodes_only_prints_just_the_list(run, work):
    outcome = run("suggest m --nodes-only")
    assert (outcome.status, outcome.out, outcome.err) == (0, "a,b/c\n", "warning: Chose a loss.\n")


@pytest.mark.parametrize(("fits", "advice"), [(True, "-o plan.json"), (False, "--budget 110")])
def test_nodes_only_prints_no_list_that_does_not_fit(run, work, fits, advice):
    work.return_value = made_up(list_fits=False, fits=fits)
    outcome = run("suggest m --nodes-only")
    assert (outcome.status, outcome.out) == (3, "")
    assert advice in outcome.err


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("-o 'my plan.json'", {"plan": Path("my plan.json"), "budget": None}),
        ("--max-overhead 20%", {"plan": None, "budget": "800 mb", "max_overhead": "20%"}),
    ],
)
def test_the_next_command_can_be_pasted(run, work, flags, expected):
    model = "'my model.py:f' --input-shape 8,8,3 --model-arg 'name=$a b' --learning-rate 1e-5"
    command = run(f"suggest {model} --max-batch --budget '800 mb' {flags}").out.splitlines()[-1]
    request = work.call_args.args
    assert command.startswith("memplan train ")
    assert run(command.removeprefix("memplan ")).status == 0
    assert work.call_args.args == request
    assert work.call_args.kwargs["batch_size"] == 8
    assert {key: work.call_args.kwargs.get(key) for key in expected} == expected


@pytest.mark.parametrize("fields", [{"batch_size": None}, {"fits": False}])
def test_no_next_command_where_there_is_nothing_to_train(run, work, fields):
    work.return_value = made_up(**fields)
    assert "memplan train" not in run("suggest m").out


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--log_memory --image_summaries=True --nosummaries", (True, True, False)),
        ("--log_memory=false --noimage_summaries --summaries=0", (False, False, False)),
        ("--nolog-memory --image-summaries true --summaries=true", (False, True, True)),
    ],
)
def test_switches_may_be_spelt_as_in_tensorflow_1(run, work, flags, expected):
    assert run(f"train m {flags} --model-arg --a_b --max_checkpoints_to_keep=3").status == 0
    options = work.call_args.kwargs
    assert (options["log_memory"], options["image_summaries"], options["summaries"]) == expected
    assert (work.call_args.args[0].model_args, options["max_checkpoints_to_keep"]) == (("--a_b",), 3)
    assert "true or false" in run("train m --log_memory=maybe").err


def test_the_run_flags_mirror_the_run_options():
    assert vars(RunFlags()) == vars(RunOptions())


def test_progress_is_seen_while_standard_error_is_hidden(run, work):
    def hiding(*_, progress, **__):
        saved_fd = os.dup(2)
        with Path(os.devnull).open("w") as null:
            os.dup2(null.fileno(), 2)
        progress.missed(MISS)
        os.dup2(saved_fd, 2)
        os.close(saved_fd)
        return made_up("train")

    work.side_effect = hiding
    assert "Measured 120 B on CPU:0, 20.0% above the predicted 100 B" in run("train m").err


def test_a_log_gets_occasional_steps_and_nothing_else():
    file = io.StringIO()
    display = LogDisplay(Console(file=file))
    display.stage("Tracing")
    display.search(0.5)
    for done in range(1, 1001):
        display.step(done, 1000, 0.5, 32.0, 2048)
    lines = file.getvalue().splitlines()
    assert len(lines) == 11
    assert lines[-1] == "step 1000/1000  loss 0.5  32.0 examples/s  peak 2.0 KiB"


def test_a_terminal_shows_stages_the_search_and_steps():
    file = io.StringIO()
    console = Console(file=file, force_terminal=True, width=80, _environ={})
    with Live(console=console, auto_refresh=False) as live:
        display = LiveDisplay(live)
        display.stage("Loading [/a].keras")
        display.search(0.5)
        live.refresh()
        display.step(1, 3, 0.5, 32.0, 2048)
    for text in ("Loading [/a].keras", "50%", "step 1/3  loss 0.5  32.0 examples/s  peak 2.0 KiB"):
        assert text in file.getvalue()


@pytest.mark.parametrize("command", ["analyze", "suggest", "train"])
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--html absent/page.html", "there is no folder"),
        ("--html .", "it is a folder"),
        ("--graph graph.jpg", ".svg, .png, .pdf, .dot"),
        ("--html net.py", "would overwrite net.py"),
        ("--html same.svg --graph same.svg", "would overwrite same.svg"),
    ],
)
def test_a_bad_report_path_is_refused_before_the_work(
    run, work, monkeypatch, tmp_path, command, flags, message
):
    monkeypatch.chdir(tmp_path)
    outcome = run(f"{command} net.py:build {flags}")
    assert (outcome.status, work.called) == (2, False)
    assert message in outcome.err


@pytest.mark.parametrize(
    ("line", "fields", "expected"),
    [
        ("analyze m --checkpoint-nodes a,b", {}, "train m --batch-size 8 --checkpoint-nodes a,b"),
        (
            "analyze m --device t4",
            {"fits": False},
            "suggest m --batch-size 8 --device t4 --budget 100 -o plan.json",
        ),
        ("suggest m --budget 100", {"fits": False}, "suggest m --batch-size 8 --budget 110 -o plan.json"),
        (
            "suggest m --optimizer adam",
            {"fits": False, "levers": [SGD]},
            "suggest m --batch-size 8 --budget 100 --optimizer sgd -o plan.json",
        ),
    ],
)
def test_the_next_command_follows_from_the_verdict_and_is_saved(run, work, tmp_path, line, fields, expected):
    work.return_value = made_up(line.split()[0], budget_bytes=100, **fields)
    assert run(line).out.splitlines()[-1] == f"memplan {expected}"
    (tmp_path / "saved.json").write_text(run(f"{line} --json").out)
    assert run(f"report {tmp_path / 'saved.json'}").out.splitlines()[-1] == f"memplan {expected}"


def test_a_name_in_an_error_or_a_node_list_stays_text(run, work):
    work.return_value.plans[1].checkpoint_nodes = ["$(a)", "b\\c"]
    assert "'$(a),b\\c'" in run("suggest m --details").out.splitlines()
    work.side_effect = InputError("No node \x1b[31m\u202e.")
    assert run("analyze m").err == "error: No node \\x1b[31m\\u202e.\n"
