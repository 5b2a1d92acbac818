"""An unchanged training script as the model of each command."""

import importlib.util
import json
import os
import shlex
import signal
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from processes import COLD_CHILDREN, Started, forked_python, memplan

from memplan import InputError, ModelRequest, NoPlanFitsError, analyze_model, train_model
from memplan.errors import ScriptError
from memplan.progress import Progress
from memplan.scripts.catcher import Catcher

pytestmark = pytest.mark.slow

FIT = """
import atexit, sys
import keras, numpy as np
assert __name__ == "__main__"
batch, saved = int(sys.argv[2]), sys.argv[3]
keras.utils.set_random_seed(0)
dense = [keras.layers.Dense(128, activation="relu") for _ in range(4)]
model = keras.Sequential([keras.Input((8,)), *dense, keras.layers.Dropout(0.2), keras.layers.Dense(1)])
model.compile("sgd", "mse")
x = np.random.rand(3 * batch, 8)
atexit.register(print, "goodbye")
print("hello")
try:
    model.fit(x, x[:, :1], batch, epochs=2, verbose=0, callbacks=[keras.callbacks.CSVLogger(saved + ".csv")])
finally:
    np.save(saved, np.concatenate([each.ravel() for each in model.get_weights()]))
"""
# Plain TensorFlow, which traces faster than Keras.
STEP = """
import numpy as np, tensorflow as tf
strategy = tf.distribute.MirroredStrategy() if {mirrored} else tf.distribute.get_strategy()
with strategy.scope():
    w = tf.Variable(tf.ones((8, 8)), aggregation=tf.VariableAggregation.SUM)
def gradient(x):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.tanh(x @ w / 8) ** 2)
    return tape.gradient(loss, w)
def step(x):
    w.assign_sub(gradient(x))
x = np.ones((6, 8), "float32")
"""
ITERATOR = "iter(tf.data.Dataset.from_tensor_slices(x).batch(2))"
HIDDEN_BATCH = """
batches = iter(tf.data.Dataset.from_tensor_slices(x).batch(4))
tf.function(lambda: step(next(batches)))()
"""
UNBUILT = """
scales = []
def scaled(x):
    if not scales:
        scales.append(tf.Variable(tf.reduce_mean(x)))
    step(x * scales[0])
tf.function(scaled)(x)
"""
SESSION = """
v1 = tf.compat.v1
with tf.Graph().as_default(), v1.Session() as session:
    loss = v1.get_variable("v", ()) ** 2
    update = v1.train.GradientDescentOptimizer(1.0).minimize(loss)
    session.run(v1.global_variables_initializer())
    session.run(loss)
    session.run({"update": update})
"""
LENGTHS = """
train = tf.function(step, input_signature=[tf.TensorSpec((None, None, 8))])
for length in (4, 4, 4096, 4):
    train(np.ones((6, length, 8), "float32"))
"""
LONGEST_BYTES = 6 * 4096 * 8 * 4


@pytest.fixture
def script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(ending, mirrored=False):
        Path("train.py").write_text(STEP.format(mirrored=mirrored) + ending)
        return "train.py"

    return write


@pytest.mark.every_version
def test_suggest_stops_a_fit_and_its_next_command_trains_the_same_weights(tmp_path):
    (tmp_path / "fit.py").write_text(FIT)
    flags = "--budget", "min", "--time-limit", 1, "-o", "plan.json", "--json"
    done = memplan("suggest", "fit.py", *flags, "--", "--batch", 2048, "planned", cwd=tmp_path)
    suggested = json.loads(done.stdout)
    assert suggested["batch_size"] == 2048
    assert suggested["plans"][-1]["rerun_ops"] > 0
    assert "hello" in done.stderr
    assert "goodbye" not in done.stderr
    assert {path.name for path in tmp_path.iterdir()} == {"fit.py", "plan.json"}
    command = suggested["next_command"]
    assert shlex.join(command) == "memplan train fit.py --plan plan.json -- --batch 2048 planned"

    done = memplan("train", "--json", *command[2:], cwd=tmp_path)
    trained = json.loads(done.stdout)
    assert (trained["verified"], trained["script_steps"]) == (True, 6)
    assert trained["plans"][-1]["rerun_ops"] == suggested["plans"][-1]["rerun_ops"]
    assert not any("planned again" in warning for warning in trained["warnings"])
    assert "goodbye" in done.stderr

    assert forked_python("fit.py", "--batch", 2048, "plain", cwd=tmp_path).returncode == 0
    np.testing.assert_allclose(np.load(tmp_path / "planned.npy"), np.load(tmp_path / "plain.npy"), atol=1e-6)
    assert len((tmp_path / "planned.csv").read_text().split()) == 3


@pytest.mark.every_version
def test_train_on_batch_is_a_step_and_the_script_sees_the_absent_card(script, monkeypatch):
    for variable, value in COLD_CHILDREN.items():  # so that the script's own imports set off the hooks
        monkeypatch.setenv(variable, value)
    name = script("""
import keras
tf.config.experimental.set_memory_growth(tf.config.list_physical_devices("GPU")[0], True)
model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(1)])
model.compile("sgd", "mse", jit_compile=False)
model.train_on_batch(x[:5], x[:5, :1])
""")
    result = analyze_model(name, device="t4")
    assert (result.batch_size, result.xla, result.trainable_parameters) == (5, False, 9)


@pytest.mark.every_version
def test_other_functions_run_as_ever_and_a_signature_converts_the_arguments(script, capfd):
    name = script("""
tf.function(lambda: w.assign(w * 2))()
gradient(x)
train = tf.function(step, input_signature=[tf.TensorSpec((None, 8))])
for _ in range(3):
    train(x.tolist())
print("weight", float(w[0, 0]))
""")
    result = train_model(name)
    assert (result.batch_size, result.script_steps, result.trainable_parameters) == (6, 3, 64)
    assert result.measurements
    assert forked_python(name, cwd=".").stdout in capfd.readouterr().out


@pytest.mark.every_version
def test_a_step_under_a_strategy_may_take_an_iterator(script):
    ending = """
batches = iter(strategy.experimental_distribute_dataset(tf.data.Dataset.from_tensor_slices(x).batch(4)))
tf.function(lambda batches: strategy.run(step, (next(batches),)))(batches)
"""
    result = analyze_model(script(ending, mirrored=True), num_clones=2)
    assert (result.batch_size, result.num_clones, result.lower_bound) == (4, 2, False)
    assert result.trainable_parameters == 64


@pytest.mark.parametrize(
    ("ending", "message"),
    [
        pytest.param("step(x)", "trains eagerly.*@tf.function", marks=pytest.mark.every_version),
        ("for _ in range(2): w.assign(w - gradient(x))", "trains eagerly"),
        ("tf.function(w.assign_sub)(tf.function(gradient)(x))", "in one place and applies them in another"),
        ("tf.function(lambda: tf.while_loop(lambda i: i < 2, lambda i: step(x) or i + 1, [0]))()", "whole"),
        ("tf.function(step).get_concrete_function(x)(tf.constant(x))", "concrete function"),
        (f"tf.function(lambda each: step(next(each) + next(each)))({ITERATOR})", "several batches"),
        (f"tf.function(lambda each: step(each.get_next_as_optional().get_value()))({ITERATOR})", "optional"),
        (HIDDEN_BATCH, "fetches its own batch"),
        pytest.param(UNBUILT, "new variables their first values", marks=pytest.mark.every_version),
        (SESSION, "TensorFlow 1 session"),
        ("import memplan; memplan.checkpointed(step)", "calls memplan.checkpointed"),
        ("raise SystemExit", "ended without a training step"),
    ],
)
def test_training_that_cannot_be_planned_is_stopped_and_explained(script, ending, message):
    with pytest.raises(InputError, match=message):
        train_model(script(f"{ending}\nopen('saved', 'w')"))
    assert not Path("saved").exists()


def test_another_backend_is_named(monkeypatch):
    keras = pytest.importorskip("keras")
    monkeypatch.setattr(keras.backend, "backend", lambda: "jax")
    command = mock.Mock(**{"stop.side_effect": lambda error: sys.exit(str(error))})
    with pytest.raises(SystemExit, match="the jax backend"):
        Catcher(ModelRequest("train.py"), None, command)._hook_keras(keras)


def test_a_script_may_override_the_backend_that_was_asked_for(script, monkeypatch):
    for variable, value in {**COLD_CHILDREN, "KERAS_BACKEND": "jax"}.items():
        monkeypatch.setenv(variable, value)
    name = script("tf.function(step)(x)")
    with pytest.raises(InputError, match="KERAS_BACKEND asks for the jax backend"):
        analyze_model(name)
    Path(name).write_text(f"import os\nos.environ['KERAS_BACKEND'] = 'tensorflow'\n{Path(name).read_text()}")
    assert analyze_model(name).batch_size == 6


@pytest.mark.every_version
def test_a_script_resumes_from_a_saved_model_with_its_optimizer(script):
    name = script("""
import keras
model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(8)])
model.compile("sgd", "mse")
model.optimizer.build(model.trainable_weights)
model.optimizer.iterations.assign(5)
model.save("saved.keras")
model = keras.models.load_model("saved.keras")
model.fit(x, x, epochs=2, verbose=0)
np.save("iterations", model.optimizer.iterations.numpy())
""")
    assert train_model(name).script_steps == 2
    assert np.load("iterations.npy") == 7


@pytest.mark.every_version
def test_a_keras_2_script_trains_in_micro_batches(script):
    if importlib.util.find_spec("tf_keras") is None:
        pytest.skip("tf-keras is not installed")
    name = script("""
import tf_keras as keras
model = keras.Sequential([keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")])
model.compile(keras.optimizers.SGD(0.5), "mse")
model.fit(np.eye(6), np.arange(6.0), batch_size=6, epochs=2, verbose=0)
np.save("weights", model.get_weights()[0].ravel())
""")
    result = train_model(ModelRequest(name, accumulate=2))
    assert (result.batch_size, result.accumulate, result.script_steps, result.verified) == (6, 2, 2, True)
    # Each update of the whole batch takes a weight a sixth of the way to its label.
    np.testing.assert_allclose(np.load("weights.npy"), np.arange(6) * (1 - (5 / 6) ** 2), rtol=1e-6)


def test_the_first_fit_checks_its_validation_before_it_trains(script):
    name = script("""
import keras
model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(1024), keras.layers.Dense(8)])
model.compile("sgd", "mse")
held_out = np.ones((1 << 15, 8))
model.fit(x, x, validation_data=(held_out, held_out), validation_batch_size=1 << 15, verbose=0)
""")
    with pytest.raises(NoPlanFitsError, match="Validation at batch size 32768"):
        train_model(name, memory_limit="32MiB")


def test_analyze_says_what_the_first_batch_leaves_out(script):
    result = analyze_model(script(f"data = tf.ones((1 << 20,)) + 1\n{LENGTHS}"))
    assert result.plans[0].predicted_peak_bytes < LONGEST_BYTES
    assert any("pass --largest-shape" in each for each in result.warnings)
    assert any("holds 4.0 MiB outside the step" in each for each in result.warnings)
    stated = analyze_model(ModelRequest(script(LENGTHS), largest_shape="12,4096,8"))
    assert (stated.batch_size, stated.warnings) == (12, [])
    assert stated.plans[0].predicted_peak_bytes > 2 * LONGEST_BYTES


def test_train_reports_the_plan_of_the_largest_batch(script):
    result = train_model(script(LENGTHS))
    assert (result.script_steps, result.verified) == (4, True)
    assert result.plans[-1].predicted_peak_bytes > LONGEST_BYTES


def test_advice_names_flags_and_shows_none_of_memplans_source(script, capfd):
    progress = mock.Mock(Progress)
    with pytest.raises(InputError, match="Raise --largest-shape, or cut"):
        train_model(ModelRequest(script(LENGTHS), largest_shape="6,8,8", buckets="8"), progress=progress)
    assert any(call.args[0].startswith("warning: step pads") for call in progress.log.call_args_list)
    assert "UserWarning" not in capfd.readouterr().err


def test_where_nothing_fits_the_script_is_stopped_before_it_trains(script):
    result = train_model(
        script("tf.function(step)(np.ones((1 << 16, 8), 'f'))\nopen('saved', 'w')"), budget="1MiB"
    )
    assert result.fits is False
    assert result.plans[-1].required_bytes > result.budget_bytes
    assert not Path("saved").exists()


def test_a_failing_status_is_passed_on(script):
    with pytest.raises(ScriptError, match="status 7") as raised:
        train_model(script("tf.function(step)(x)\nraise SystemExit(7)"))
    assert raised.value.exit_status == 7


def test_an_exception_keeps_its_traceback(script, capfd):
    with pytest.raises(ScriptError, match="status 1"):
        analyze_model(script("{}['absent']"))
    lines = capfd.readouterr().err.partition("Traceback (most recent call last):\n")[2].splitlines()
    assert "train.py" in lines[0]
    assert lines[-1] == "KeyError: 'absent'"


def test_a_signal_reaches_the_scripts_own_handler(tmp_path):
    (tmp_path / "wait.py").write_text(
        "import signal, sys, time\nsignal.signal(signal.SIGTERM, lambda *_: sys.exit(9))\n"
        "print('waiting', file=sys.stderr, flush=True)\ntime.sleep(60)"
    )
    with Started("train", "wait.py", cwd=tmp_path, **COLD_CHILDREN) as started:
        started.wait_for("waiting")
        os.kill(started.process.pid, signal.SIGTERM)
        started.ends_with(9)


@pytest.mark.parametrize(
    ("command", "fields", "keywords", "flag"),
    [
        (analyze_model, {}, {"batch_size": 8}, "--batch-size"),
        (analyze_model, {"optimizer": "sgd"}, {}, "--optimizer"),
        (analyze_model, {}, {"num_workers": 2}, "--num-workers"),
        (analyze_model, {"accumulate": 0}, {}, "--accumulate must be"),
        (analyze_model, {"largest_shape": "32x512"}, {}, "Cannot read --largest-shape"),
        (train_model, {"buckets": "8,16"}, {}, "--buckets needs --largest-shape"),
        (train_model, {}, {"logdir": "run"}, "--logdir"),
        (train_model, {}, {"export": "model.keras"}, "--export"),
        (train_model, {}, {"local_workers": 2}, "--local-workers"),
        (train_model, {}, {"steps": 3}, "--steps"),
    ],
)
def test_flags_that_a_script_decides_are_refused_before_it_runs(script, command, fields, keywords, flag):
    with pytest.raises(InputError, match=flag):
        command(ModelRequest(script("open('ran', 'w')"), **fields), **keywords)
    assert not Path("ran").exists()


def test_arguments_belong_to_a_script_and_come_last(script, tmp_path):
    with pytest.raises(InputError, match="Only a script takes arguments"):
        analyze_model(ModelRequest("gpt", script_arguments=("--epochs", "3")))
    with pytest.raises(InputError, match="are for a script"):
        analyze_model(ModelRequest("gpt", largest_shape="4,64"))
    assert "go last, after --" in memplan("train", script(""), "--epochs", 3, cwd=tmp_path, status=2).stderr
