"""A model that is only analysed holds no large weights, and its code never saves the zeros in their place."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from processes import forked_python, memplan

from memplan.errors import InputError
from memplan.load.model import size_limit, weightless
from memplan.pipeline.loaded_model import LoadedModel
from memplan.sizes import MIB
from memplan.workload import ModelRequest

pytestmark = pytest.mark.every_version

CPU = "/job:localhost/replica:0/task:0/device:CPU:0"
CODE = """
import keras, numpy as np, tensorflow as tf

def build():
    model = keras.Sequential([keras.Input((1024,)), keras.layers.Dense(1024), keras.layers.Dense(1024)])
    {line}
    model.compile("adam", "mse")
    return model
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setattr(weightless, "_REAL_BYTES", 0)
    monkeypatch.chdir(tmp_path)

    def load(line, needs_values=False):
        (tmp_path / "model.py").write_text(CODE.format(line=line))
        return LoadedModel(ModelRequest("model.py:build"), [CPU], needs_values=needs_values)

    return load


def test_weights_and_state_take_no_memory_and_give_the_same_step(load):
    line = (
        "model.set_weights([np.ones(each.shape, 'f') for each in model.weights]); model(tf.ones((1, 1024)))"
    )
    before_bytes = tf.config.experimental.get_memory_info(CPU)["current"]
    empty = load(line)
    assert tf.config.experimental.get_memory_info(CPU)["current"] - before_bytes < MIB
    assert not empty.workload.model.get_weights()[0].any()
    assert empty.trace(2).graph.fingerprint == load(line, needs_values=True).trace(2).graph.fingerprint


@pytest.mark.parametrize(
    "line",
    [
        "model.save('saved.keras')",
        "tf.train.Checkpoint(model).save('saved')",
        "np.save('saved', model.weights[0])",
    ],
)
def test_code_that_saves_gets_real_values(load, line, tmp_path):
    assert load(line).workload.model.get_weights()[0].any()
    if (tmp_path / "saved.keras").exists():
        assert keras.saving.load_model("saved.keras").get_weights()[0].any()
    if (tmp_path / "saved.npy").exists():
        assert np.load("saved.npy").any()


def test_too_many_weights_or_ops_are_refused_with_the_limit(load, monkeypatch):
    model = load("pass")
    monkeypatch.setattr(size_limit, "MOST_OPS", 20)
    with pytest.raises(InputError, match="ops, and the limit is 20"):
        model.trace(2)
    monkeypatch.setattr(size_limit, "MOST_WEIGHTS", 3)
    with pytest.raises(InputError, match="over 3 trainable variables"):
        load("pass")


HUGE_BATCH = """
import resource, keras, memplan, numpy as np

model = keras.Sequential([keras.Input((64, 64, 64, 1)), keras.layers.Conv3D(1, 1, activation="sigmoid")])
model.compile("sgd", "binary_crossentropy", jit_compile=False)
batch = (np.zeros((1, 64, 64, 64, 1), "f"),) * 2
for size in (1, 1024):  # 1 GiB for the inputs, for the labels, and for the loss's zeros
    memplan.analyze_model(model, inputs=batch, batch_size=size, device="t4")
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10)
"""
SCRIPT = """
import keras, numpy as np, sys, tensorflow as tf

model = keras.Sequential([keras.Input((8192,)), keras.layers.Dense(8200, kernel_initializer="ones")])
model.compile("adam", "mse")
print("held", tf.config.experimental.get_memory_info("CPU:0")["current"] >> 20, file=sys.stderr)
if sys.argv[1:]:
    print("read", model.weights[0].numpy()[0, 0], file=sys.stderr)
model.fit(np.zeros((2, 8192)), np.zeros((2, 8200)))
"""


@pytest.mark.slow
def test_an_analysis_takes_no_memory_in_proportion_to_the_batch(tmp_path):
    small_mib, large_mib = map(int, forked_python("-c", HUGE_BATCH, cwd=tmp_path).stdout.split())
    assert large_mib - small_mib < 200


@pytest.mark.slow
def test_a_script_holds_no_weights_unless_it_reads_them(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    assert "held 0" in memplan("analyze", "script.py", cwd=tmp_path, cold=True).stderr  # Keras comes first
    again = memplan("analyze", "script.py", "--", "read", cwd=tmp_path).stderr
    assert "runs again with them" in again and "read 1.0" in again and "read 0.0" not in again
