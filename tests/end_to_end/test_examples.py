"""memplan in a user's own process: the examples, a hard limit, two devices, and no global changes."""

import json
import re

import pytest
import user_processes
from processes import python

from memplan.sizes import MIB


def run(program, folder):
    done = python(user_processes.__file__, program, "result.json", cwd=folder)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads((folder / "result.json").read_text())


@pytest.fixture(scope="module")
def untouched(tmp_path_factory):
    return run("untouched", tmp_path_factory.mktemp("untouched"))


@pytest.fixture(scope="module")
def limited(tmp_path_factory):
    return run("limited", tmp_path_factory.mktemp("limited"))


def test_importing_memplan_changes_no_setting_and_patches_nothing(untouched):
    assert untouched["import is inert"]
    assert untouched["changed by importing"] == []
    noticed = " ".join(untouched["changed on purpose"])
    assert "'Model'" in noticed
    assert "optimizer options" in noticed


def test_a_plan_for_one_model_leaves_all_else_as_it_was(untouched):
    assert untouched["rerun ops"] > 0
    assert untouched["history"]["loss"] == pytest.approx(untouched["plain history"]["loss"], rel=1e-5)
    assert untouched["changed by training"] == []
    assert untouched["other model is as it was"]
    assert untouched["other function is as it was"]


def test_the_callback_says_why_it_cannot_measure_without_configure(untouched):
    assert untouched["verified"] is None
    assert sum("Call memplan.configure()" in warning for warning in untouched["warnings"]) == 1


def test_fit_runs_under_a_limit_where_it_is_out_of_memory_without_the_plan(limited):
    found = limited["limit"]
    assert found.get("plain") == "out of memory"
    assert found["plan"]["required_bytes"] <= user_processes.BUDGET_MIB * MIB
    (measurement,) = found["measurements"]
    assert measurement["within_tolerance"]
    low_bytes, high_bytes = measurement["predicted_range_bytes"]
    assert high_bytes < 1.25 * low_bytes


def test_mirrored_fit_is_unchanged_also_where_a_replica_is_short_or_empty(limited):
    found = limited["mirrored"]
    plain, planned = found["plain"], found["planned"]
    assert planned["history"]["loss"] == pytest.approx(plain["history"]["loss"], rel=1e-5)
    for weight, expected in zip(planned["weights"], plain["weights"], strict=True):
        assert weight == pytest.approx(expected, abs=1e-6)
    full, short = found["rerun ops"]
    assert full == short > 0
    assert [(each["device"], each["within_tolerance"]) for each in found["measurements"]] == [
        ("CPU:0", True),
        ("CPU:1", True),
    ]


@pytest.mark.parametrize("name", [path.stem for path in user_processes.EXAMPLES])
def test_each_example_runs_a_plan_that_recomputes(limited, name):
    output = limited["examples"][name]
    assert re.search(r"\b[1-9]\d* ops rerun", output), output
    assert "nan" not in output
    assert "Verdict: missed" not in output
