"""A user's program that trains under a hard limit, and prints its plan's figures and its peak as JSON.

python at_the_limit.py LIMIT_MIB [own] [keras_2] [accumulate] [xla]

It trains on all GPUs that it sees, or else on the CPU.
"""

import json
import sys
import warnings

import memplan
from memplan.analyze.search.effort import Effort

BATCH_SIZE, BATCHES, BLOCKS = 512, 3, 3
ROOMY_MIB = 1024


def assert_runs_at_its_limit(python, *words, **options):
    """A first process learns what the plan requires, and a second has just that."""

    def train(limit_mib):
        done = python(__file__, str(limit_mib), *words, **options)
        assert done.returncode == 0, done.stderr[-3000:]
        return json.loads(done.stdout.splitlines()[-1])

    limit_bytes = train(ROOMY_MIB)["required_bytes"]
    seen = train(limit_bytes >> 20)
    assert (seen["required_bytes"], seen["warnings"]) == (limit_bytes, []), seen
    assert seen["rerun_ops"] > 0
    assert seen["peak_bytes"] <= limit_bytes <= 1.05 * seen["peak_bytes"], seen
    assert seen["verdict"] == (None if "own" in words else "verified"), seen


def build(keras):
    """Making these weights leaves gaps of 2 MiB, which are too small for any activation."""
    layers = [keras.Input((64,))]
    for _ in range(BLOCKS):
        layers += [keras.layers.Dense(8192, "tanh"), keras.layers.Dense(64)]
    model = keras.Sequential(layers)
    model.compile("adam", "mse", jit_compile=False)
    return model


def main(limit_mib, words):
    memplan.configure()
    import numpy as np
    import tensorflow as tf

    rounds = Effort.rounds  # a short search that, unlike one against a clock, always ends alike
    Effort.rounds = lambda self, count, until: rounds(self, count // 128 + 1, until)
    gpus = tf.config.list_physical_devices("GPU")
    for gpu in gpus:
        tf.config.set_logical_device_configuration(gpu, [tf.config.LogicalDeviceConfiguration(limit_mib)])
    if not gpus:
        memplan.configure(cpu_memory_limit=f"{limit_mib}MiB")
    keras = __import__("tf_keras" if "keras_2" in words else "keras")
    with (tf.distribute.MirroredStrategy() if len(gpus) > 1 else tf.distribute.get_strategy()).scope():
        model = build(keras)
    accumulate = 2 if "accumulate" in words else 1
    size = BATCH_SIZE * accumulate * max(len(gpus), 1)
    # TensorFlow borrows an array that happens to be aligned, and copies any other into the heap.
    x = np.ones(BATCHES * size * 64 + 1, np.float32)[1:].reshape(-1, 64)
    choice = {"budget": "min", "split": False, "accumulate": accumulate, "xla": "xla" in words}
    devices = [f"GPU:{index}" for index in range(len(gpus))] or ["CPU:0"]
    check, peaks_bytes = memplan.VerifyMemory(steps=1, verbose=False), []

    def note_peaks(batch=None, logs=None):  # after every step, since the callback resets them
        peaks_bytes.extend(tf.config.experimental.get_memory_info(device)["peak"] for device in devices)

    def train_step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(model(x) - x))
        gradients = tape.gradient(loss, model.trainable_variables)
        model.optimizer.apply_gradients(zip(gradients, model.trainable_variables, strict=True))
        return loss

    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always", UserWarning)
        if "own" in words:
            step = memplan.checkpointed(train_step, **choice)
            losses = []  # which stay in the heap
            losses.extend(step(tf.constant(batch)) for batch in np.split(x, BATCHES))
            note_peaks()
        else:
            step = memplan.checkpointed(model, **choice).memplan
            callbacks = [check, keras.callbacks.LambdaCallback(on_batch_end=note_peaks)]
            model.fit(x, x, batch_size=size, epochs=2, verbose=0, callbacks=callbacks)
    return {
        "required_bytes": step.plan.required_bytes,
        "rerun_ops": step.plan.rerun_ops,
        "peak_bytes": max(peaks_bytes),
        "verdict": check.verdict,
        "warnings": [str(each.message) for each in warned if each.category is UserWarning],
    }


if __name__ == "__main__":
    print(json.dumps(main(int(sys.argv[1]), sys.argv[2:])))
