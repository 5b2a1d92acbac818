"""Trains a model on one device and split over two, and prints what was planned and measured as JSON."""

import json
import sys

import short_searches

import memplan

memplan.configure()
short_searches.Effort.rounds = short_searches.rounds

import keras  # noqa: E402
import numpy as np  # noqa: E402
import tensorflow as tf  # noqa: E402

KIND = sys.argv[1]
if KIND == "CPU":
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)


class Placed(keras.layers.Dense):
    def __init__(self, device, inputs, units):
        super().__init__(units, "gelu")
        self.place = f"{KIND}:{device}"
        with tf.device(self.place):
            self.build((None, inputs))

    def call(self, x):
        with tf.device(self.place):
            return super().call(x)


def train(places, **plan):
    keras.utils.set_random_seed(0)
    widths = [1, *[256] * (len(places) - 1), 1]
    model = keras.Sequential([keras.Input((1,)), *map(Placed, places, widths, widths[1:])])
    model.compile("adam", "mse", jit_compile=False)
    check, x = memplan.VerifyMemory(verbose=False, steps=1), np.linspace(-1, 1, 3 * 4096, dtype="f")[:, None]
    history = (
        memplan.checkpointed(model, **plan)
        .fit(x, x, 4096, shuffle=False, callbacks=[check], verbose=0)
        .history
    )
    measurements = [each.model_dump() for each in check.measurements]
    return {"loss": history["loss"], "plan": model.memplan.plan.model_dump(), "measurements": measurements}


found = {"split": train([0] * 4 + [1] * 5, budget="min")}
found["one"] = train([0] * 9, budget="min")
print(json.dumps(found))
