"""A plan with loop segments goes through the commands and a plan file as any other does."""

import json

import pytest
import waiting_models
from processes import memplan as run_memplan

pytestmark = pytest.mark.slow


def test_a_saved_plan_runs_below_what_its_loop_saves(tmp_path):
    def run(command, *flags, status=0):
        step = f"{waiting_models.__file__}:recurrent", "--batch-size", 4 * waiting_models.ROWS
        return json.loads(run_memplan(command, *step, *flags, "--json", cwd=tmp_path, status=status).stdout)

    refused = run("suggest", "--budget", "64MiB", "--no-split", "--no-levers", status=3)["plans"][-1]
    assert "a loop saves it" in " ".join(refused["why_not_split"].values())
    plan = run("suggest", "--budget", "64MiB", "-o", "plan.json")["plans"][-1]
    assert [(each["kind"], each["layers"]) for each in plan["transforms"]] == [("segments", ["rnn"])]
    assert 0.2 < plan["compute_overhead"] < 0.5 and not plan["kept_whole"]

    limited = "--plan", "plan.json", "--memory-limit", plan["required_bytes"], "--tolerance", "2%"
    trained, plain = run("train", *limited, "--steps", 2), run("train", "--steps", 2)
    assert (trained["verified"], trained["warnings"]) == (True, [])
    assert trained["losses"] == pytest.approx(plain["losses"], rel=1e-5)
