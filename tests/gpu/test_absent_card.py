"""XLA's figures for a card that is not here, which a dry card compiles in another process."""

import json

import keras
import pytest
import tensorflow as tf
from processes import memplan

from memplan.analyze.devices.profiles import built_in_profile
from memplan.commands import analyze_model
from memplan.lower import xla_step
from memplan.lower.dry_compile import optimized_program_on_dry_card

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("dry_card")]

MODEL = """
import keras

def build():
    layers = [keras.layers.Dense(512, "tanh") for _ in range(8)]
    model = keras.Sequential([keras.Input((512,)), *layers, keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    return model
"""


@pytest.mark.every_version
def test_a_plan_for_keras_default_is_compiled_once_and_rehearses_as_predicted(tmp_path, monkeypatch):
    (tmp_path / "model.py").write_text(MODEL)
    model = "model.py:build", "--batch-size", 8192, "--device", "t4", "--json"
    done = memplan("suggest", *model, "--budget", "80%", "--no-split", "-o", "plan.json", cwd=tmp_path)
    suggested = json.loads(done.stdout)
    baseline, plan = suggested["plans"][0], suggested["plans"][-1]
    assert "the simulator estimates" in done.stderr
    assert (suggested["xla"], suggested["fits"]) == (True, True)
    assert plan["predicted_peak_bytes"] < plan["predicted_range_bytes"][1] <= plan["required_bytes"]
    assert baseline["peak_bytes_by_category"]["activations"] > baseline["predicted_peak_bytes"] / 2

    limited = "--plan", "plan.json", "--memory-limit", plan["required_bytes"], "--steps", 2, "--rehearse"
    trained = json.loads(memplan("train", *model, *limited, cwd=tmp_path).stdout)
    assert trained["xla"]
    assert not any("planned again" in warning for warning in trained["warnings"])
    assert trained["plans"][-1]["tensor_peak_bytes"] == pytest.approx(plan["tensor_peak_bytes"], rel=0.001)
    (peak,) = trained["measurements"]
    assert peak["measured_peak_bytes"] == pytest.approx(peak["predicted_peak_bytes"], rel=0.01)

    monkeypatch.delattr(xla_step, "optimized_program_on_dry_card")
    monkeypatch.chdir(tmp_path)
    again = analyze_model("model.py:build", plan="plan.json", device="t4").plans
    assert [each.required_bytes for each in again] == [baseline["required_bytes"], plan["required_bytes"]]


def test_the_compilers_complaint_comes_back():
    variable = keras.Variable(tf.ones(4))
    function = tf.function(lambda x: tf.strings.as_string(x * variable), jit_compile=True)
    with pytest.raises(ValueError, match="AsString"):
        optimized_program_on_dry_card(function.get_concrete_function(tf.ones(4)), built_in_profile("t4"))
