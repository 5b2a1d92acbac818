"""Offload and loop segments run on a card under hard limits that reruns alone do not meet."""

import json

import pytest
import waiting_models
from waiting_models import ROWS

from memplan.sizes import MIB

pytestmark = pytest.mark.slow


def step(name, rows=ROWS):
    return f"{waiting_models.__file__}:{name}", "--batch-size", rows


def kinds(result):
    return [each["kind"] for each in result["plans"][-1]["transforms"]]


def assert_verified(result, *devices):
    assert [each["device"] for each in result["measurements"]] == list(devices)
    assert all(abs(each["error"]) < 0.02 for each in result["measurements"])


@pytest.mark.every_version
def test_a_lever_offers_offload_and_its_plan_runs(card, tmp_path):
    flags = *step("noisy"), "--budget", "30MiB", "--no-split", "--no-xla"
    refused = card.result("suggest", *flags, cwd=tmp_path, status=3)
    assert "RandomUniform, cannot run in slices" in " ".join(refused["plans"][-1]["why_not_split"].values())
    (lever,) = (each for each in refused["levers"] if each["name"] == "offload")
    assert lever["fits"]
    plan = card.result("suggest", *flags, *lever["flags"], "-o", "plan.json", cwd=tmp_path)["plans"][-1]
    assert "is an estimate" in plan["transforms"][0]["description"]

    limited = "--plan", "plan.json", "--memory-limit", plan["required_bytes"], "--steps", 3
    result = card.result("train", *step("noisy"), *limited, cwd=tmp_path)
    assert kinds(result) == ["offload"] and not result["xla"]
    assert_verified(result, "GPU:0", "host")
    assert result["measurements"][1]["measured_peak_bytes"] > 16 * MIB
    refusal = card.memplan("train", *step("noisy"), *limited, "--offload", "1MiB", cwd=tmp_path, status=2)
    assert "Allow that much" in refusal.stderr


def test_each_of_two_cards_offloads_its_own_tensors(card, tmp_path):
    flags = "--num-clones", 2, "--memory-limit", "36MiB", "--offload", "1GiB", "--no-split", "--steps", 3
    result = card.result("train", *step("noisy", 2 * ROWS), *flags, cwd=tmp_path, cards=2)
    assert_verified(result, "GPU:0", "GPU:1", "host")


@pytest.mark.every_version
def test_the_optimizers_state_stays_on_the_host_where_the_card_has_no_room(card, tmp_path):
    flags = *step("heavy", 32), "--offload", "64MiB"
    trained = card.result("train", *flags, "--memory-limit", "52MiB", "--steps", 3, cwd=tmp_path)
    assert kinds(trained) == ["offloaded_state"]
    assert trained["plans"][-1]["transforms"][0]["host_bytes"] == 48 * MIB
    assert_verified(trained, "GPU:0", "host")
    assert kinds(card.result("analyze", *flags, cwd=tmp_path)) == []  # a whole card has room


FIT = """
import json, memplan
memplan.configure()
import numpy as np, tensorflow as tf, waiting_models
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("GPU")[0], [tf.config.LogicalDeviceConfiguration(140)]
)
seen = []
for name, rows, budget in ("noisy", 128, "34MiB"), ("heavy", 32, "64MiB"):
    model = memplan.checkpointed(getattr(waiting_models, name)(), budget=budget, offload="1GiB", split=False)
    with tf.device("CPU"):
        arrays = tuple(np.ones((2 * rows - 3, *x[1:]), "f") for x in (model.input_shape, model.output_shape))
        data = tf.data.Dataset.from_tensor_slices(arrays).batch(rows)
    model.fit(data, epochs=2, verbose=0)
    model.save(f"{name}.keras")
    seen.append([each.kind for each in model.memplan.plan.transforms])
    model.memplan.remove()
print(json.dumps([seen, model.optimizer.variables[2].value.device]))
"""


def test_fit_offloads_with_a_short_last_batch(card, tmp_path):
    (tmp_path / "waiting_models.py").symlink_to(waiting_models.__file__)
    (tmp_path / "program.py").write_text(FIT)
    done = card.python("program.py", cwd=tmp_path)
    assert done.returncode == 0, done.stderr[-3000:]
    seen, device = json.loads(done.stdout)
    assert seen == [["offload"], ["offloaded_state"]] and "CPU" in device


@pytest.mark.parametrize("xla", ["--no-xla", "--xla"])
def test_a_loop_runs_in_segments(card, tmp_path, xla):
    flags = xla, "--memory-limit", "96MiB", "--budget", "80MiB" if xla == "--xla" else "64MiB", "--steps", 3
    result = card.result("train", *step("recurrent", 4 * ROWS), *flags, cwd=tmp_path)
    assert kinds(result) == ["segments"]
    assert_verified(result, "GPU:0")
