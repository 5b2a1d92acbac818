"""A plan with slices goes through the commands, a plan file and `checkpointed` as any other does."""

import json

import numpy as np
import pytest
import wide_head
from fit_models import step_bytes
from processes import memplan as run_memplan
from wide_head import CLASSES, ROWS, build

import memplan
from memplan.sizes import MIB

pytestmark = pytest.mark.slow

LOGITS_BYTES = ROWS * CLASSES * 4
STEP = f"{wide_head.__file__}:build", "--batch-size", ROWS


@pytest.fixture
def run(tmp_path):
    def run(command, *flags, status=0):
        done = run_memplan(command, *STEP, *flags, "--json", cwd=tmp_path, status=status)
        return done.stderr if status == 2 else json.loads(done.stdout)

    return run


def test_a_saved_plan_runs_below_the_size_of_its_logits(run, tmp_path):
    refused = run("suggest", "--budget", "24MiB", "--no-split", "--no-levers", status=3)
    assert refused["plans"][-1]["required_bytes"] > LOGITS_BYTES
    assert "--no-split" in refused["next_command"]
    assert "none were allowed" in " ".join(refused["plans"][-1]["why_not_split"].values())
    # This finds the graph in the cache, which has too little to slice it.
    plan = run("suggest", "--budget", "24MiB", "-o", "plan.json", "--html", "plan.html")["plans"][-1]
    ((kind, layers),) = ((each["kind"], each["layers"]) for each in plan["transforms"])
    assert (kind, layers[0], plan["kept_whole"]) == ("slices", "head", [])
    assert plan["transforms"][0]["description"] in (tmp_path / "plan.html").read_text()
    analyzed = run("analyze", "--plan", "plan.json", "--why", "sequential/head/BiasAdd")
    assert (analyzed["why"], "slice by slice" in " ".join(analyzed["warnings"])) == ([], True)
    assert analyzed["plans"][-1]["required_bytes"] == plan["required_bytes"]

    limited = "--plan", "plan.json", "--memory-limit", plan["required_bytes"], "--tolerance", "2%"
    trained, plain = run("train", *limited, "--steps", 3), run("train", "--steps", 3)
    assert (trained["verified"], trained["warnings"]) == (True, [])
    assert trained["plans"][0]["predicted_peak_bytes"] > LOGITS_BYTES
    assert plain["plans"][-1]["transforms"] == []
    assert trained["losses"] == pytest.approx(plain["losses"], rel=1e-6)

    assert "has slices or reruns loops" in run("train", "--plan", "plan.json", "--no-split", status=2)
    stored = json.loads((tmp_path / "plan.json").read_text())
    stored["transforms"][0]["most_elements"] = "many"
    (tmp_path / "plan.json").write_text(json.dumps(stored))
    assert "is damaged" in run("train", "--plan", "plan.json", status=2)


def test_each_of_two_clones_is_measured_with_its_own_slices(run):
    result = run("train", "--num-clones", 2, "--budget", "12MiB", "--steps", 2, "--tolerance", "10%")
    assert [each["kind"] for each in result["plans"][-1]["transforms"]] == ["slices"]
    assert result["verified"]


def test_fit_trains_unchanged_in_slices_with_a_short_last_batch():
    random = np.random.default_rng(0)
    data = random.normal(size=(2 * ROWS - 7, 4)), random.integers(CLASSES, size=2 * ROWS - 7)
    reference, model = build(), memplan.checkpointed(build(), budget="30%")
    expected, found = (each.fit(*data, ROWS, 2, 0, shuffle=False).history for each in (reference, model))
    assert found["loss"] == pytest.approx(expected["loss"], rel=1e-5)
    for weight, other in zip(model.get_weights(), reference.get_weights(), strict=True):
        np.testing.assert_allclose(weight, other, atol=1e-6)
    for plan in (model.memplan.plan, model.memplan.latest_plan):
        assert step_bytes(plan) < 24 * MIB
    with pytest.raises(memplan.NoPlanFitsError):
        memplan.checkpointed(build(), budget="10%", split=False).train_on_batch(
            *(each[:ROWS] for each in data)
        )
