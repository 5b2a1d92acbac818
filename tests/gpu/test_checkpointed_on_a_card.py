"""`checkpointed` plans for the memory that TensorFlow has, and the commands take no more than they need.

TensorFlow sets its devices up once, so each program tries several things.
"""

import json
import re

import pytest

PREAMBLE = """
import json, warnings
import memplan

memplan.configure()
import keras, numpy as np, tensorflow as tf
from memplan.analyze.search.effort import Effort

rounds = Effort.rounds  # short searches that, unlike those against a clock, always end alike
Effort.rounds = lambda self, count, until: rounds(self, count // 128 + 1, until)
gpus, seen = tf.config.list_physical_devices("GPU"), {}


def limit(gpu, *limits_mib):
    logical = list(map(tf.config.LogicalDeviceConfiguration, limits_mib))
    tf.config.set_logical_device_configuration(gpu, logical)


def fit(name, batch_size, batches=2, xla=False, validation_rows=0, **choice):
    keras.utils.clear_session()
    layers = [keras.layers.Dense(256, "tanh") for _ in range(10)]
    model = keras.Sequential([keras.Input((256,)), *layers, keras.layers.Dense(1)])
    model.compile("sgd", "mse", jit_compile=xla)
    memplan.checkpointed(model, **choice)
    data, held_out = (
        (np.zeros((rows, 256), "f"), np.zeros(rows, "f")) for rows in (batches * batch_size, validation_rows)
    )
    check, plans = memplan.VerifyMemory(verbose=False, steps=1), []
    note = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: plans.append(model.memplan._step.largest))
    options = {"validation_data": held_out, "validation_batch_size": 4096} if validation_rows else {}
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always", UserWarning)
        try:
            model.fit(*data, batch_size=batch_size, epochs=2, verbose=0, callbacks=[check, note], **options)
        except memplan.NoPlanFitsError as error:
            seen[name] = str(error)
            return
    seen[name] = {
        "budgets_mib": [each.chosen.budget_bytes >> 20 for each in plans],
        "held_mib": [each.memory.external_bytes >> 20 for each in plans],
        "overhead": model.memplan.plan.compute_overhead,
        "verified": check.verified,
        "warnings": " ".join(str(each.message) for each in warned),
    }
"""


def run(card, folder, program, **options):
    (folder / "program.py").write_text(f"{PREAMBLE}\n{program}\nprint(json.dumps(seen))\n")
    done = card.python("program.py", cwd=folder, **options)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.every_version
def test_fit_keeps_to_a_hard_limit_beside_its_arrays_and_needs_no_nvidia_smi(card, tmp_path):
    program = """
import os
os.environ["PATH"] = os.pathsep.join(
    folder for folder in os.environ["PATH"].split(os.pathsep) if not os.path.exists(f"{folder}/nvidia-smi")
)
limit(gpus[0], 232)
tf.config.set_visible_devices(gpus[0], "GPU")
fit("default", 16384, validation_rows=49152, split=False)
fit("too high", 16384, budget="1GiB")
"""
    seen = run(card, tmp_path, program)
    default, too_high = seen["default"], seen["too high"]
    # The budget is the whole limit. It covers 32 MiB of arrays, and then 48 more for validation.
    assert default["budgets_mib"] == [232, 232], seen
    # By the second plan, the first one's small pool is held too.
    assert default["held_mib"] == [32, pytest.approx(80.5, abs=0.5)], seen
    assert (default["overhead"] > 0, default["verified"], default["warnings"]) == (True, True, ""), default
    assert too_high["budgets_mib"] == [232, 232], seen
    assert "The budget is above the 232.0 MiB" in too_high["warnings"]


def test_arrays_that_crowd_the_step_out_are_named(card, tmp_path):
    seen = run(card, tmp_path, "limit(gpus[0], 232)\nfit('crowded', 32768, batches=3, split=False)")
    # The arrays take 96.4 MiB, and the plugs between the weights a little more.
    assert re.search(r"TensorFlow has 232.0 MiB on GPU:0, and this process holds 9[67]\.", seen["crowded"])
    assert "under tf.device('CPU')" in seen["crowded"]


def test_xla_is_planned_for_the_logical_device_that_the_model_is_on(card, tmp_path):
    program = """
tf.config.set_visible_devices(gpus[1], "GPU")
limit(gpus[1], 2000, 200)
with tf.device("GPU:1"):
    fit("second", 16384, xla=True)
"""
    seen = run(card, tmp_path, program, cards=2)["second"]
    assert seen["budgets_mib"] == [200, 200]
    assert (seen["overhead"] > 0, seen["verified"]) == (True, True)


def test_a_growing_allocator_on_a_busy_card_is_planned_for_what_is_left(card, tmp_path):
    program = """
tf.config.experimental.set_memory_growth(gpus[0], True)
fit("grown", 16384)
"""
    seen = run(card, tmp_path, program, busy_mib=15360 - 400 - 500 - 225 - 220)["grown"]
    # Of 220 MiB, 34 lie unused in the regions of 64 MiB for the arrays and of 4 MiB for the weights.
    assert seen["budgets_mib"] == [186, 186]
    assert (seen["overhead"] > 0, seen["verified"]) == (True, True)


def test_analyze_leaves_the_card_free_and_a_later_call_cannot_change_the_allocator(card, tmp_path):
    program = """
import ctypes
request = memplan.ModelRequest("unet", optimizer="sgd", model_args=("depth=1",))
memplan.analyze_model(request, batch_size=1, use_cache=False)
driver, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
free, total = ctypes.c_size_t(), ctypes.c_size_t()
driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
driver.cuCtxSetCurrent(context)
driver.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total))
seen["free_share"] = free.value / total.value
for name, value in {"memory_limit": "500MiB", "allocator": "cuda_malloc_async"}.items():
    try:
        memplan.train_model(request, batch_size=1, **{name: value})
    except memplan.InputError as error:
        seen[name] = str(error)
seen["verified"] = memplan.train_model(request, batch_size=8, steps=2).verified
"""
    seen = run(card, tmp_path, program)
    assert seen["free_share"] > 0.8
    assert "already started on the GPU without a memory limit of 500.0 MiB" in seen["memory_limit"]
    assert "without the allocator cuda_malloc_async" in seen["allocator"]
    assert seen["verified"]
