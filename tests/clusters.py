"""Tasks of a cluster as processes on this machine's loopback interface."""

import contextlib
import json
import subprocess
import sys
import time
from pathlib import Path

import pytest
from processes import clean_environment

from memplan.cluster.tasks import free_ports

NET = """
import atexit
import os

import keras
import numpy as np
from keras import layers


def build(blocks=5):
    image, words = keras.Input((24, 24, 3), name="image"), keras.Input((6,), dtype="int32", name="words")
    x = image
    for block in range(blocks):
        x = layers.DepthwiseConv2D(3, padding="same", depth_multiplier=1 if block else 8, use_bias=False)(x)
        x = layers.Activation("tanh", name=f"out{block}")(layers.BatchNormalization(momentum=0.5)(x))
    meaning = layers.Flatten()(layers.Embedding(20, 4)(words))
    x = layers.Dense(2048, activation="tanh")(layers.Concatenate()([layers.GlobalAvgPool2D()(x), meaning]))
    model = keras.Model([image, words], layers.Dense(10, activation="softmax")(x))
    model.compile(keras.optimizers.Adam(0.01, epsilon=1e-3), "sparse_categorical_crossentropy")
    if "REPLICAS_FILE" in os.environ:
        atexit.register(save_replicas, model)
    return model


def save_replicas(model):
    replicas = zip(*(getattr(each.value, "values", [each.value]) for each in model.weights))
    rows = [np.concatenate([each.numpy().ravel() for each in own]) for own in replicas]
    np.save(os.environ["REPLICAS_FILE"], rows)
"""
MODEL = ("net.py:build", "--batch-size", 64)
NODES = ("--checkpoint-nodes", "out1,out3")
needs_proc = pytest.mark.skipif(not Path("/proc/net/tcp").exists(), reason="needs Linux's /proc")


def addresses(count):
    return [f"127.0.0.1:{port}" for port in free_ports(count)]


def tf_config(jobs, job, index):
    return json.dumps({"cluster": jobs, "task": {"type": job, "index": index}})


def wait_until(is_so, seconds=120):
    deadline = time.monotonic() + seconds
    while not is_so():
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.05)


class Started:
    def __init__(self, folder, name, arguments, variables):
        self._out, self._err = folder / f"{name}.out", folder / f"{name}.err"
        with self._out.open("w") as out, self._err.open("w") as err:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "memplan", "train", *map(str, arguments)],
                cwd=folder,
                env=clean_environment() | variables,
                stdout=out,
                stderr=err,
            )

    @property
    def stdout(self):
        return self._out.read_text()

    @property
    def stderr(self):
        return self._err.read_text()

    def wait_for(self, text):
        wait_until(lambda: text in self.stderr or self.process.poll() is not None)
        assert text in self.stderr

    def ends_with(self, status, seconds=180):
        assert self.process.wait(seconds) == status, self.stderr[-3000:]
        assert "Traceback" not in self.stderr
        return self

    def result(self):
        return json.loads(self.ends_with(0).stdout)

    def children(self):
        """By task."""
        pids = Path(f"/proc/{self.process.pid}/task/{self.process.pid}/children").read_text().split()
        return {Path(f"/proc/{pid}/cmdline").read_text().split("\0")[-2]: int(pid) for pid in pids}


def is_running(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


@contextlib.contextmanager
def starting_in(folder):
    (folder / "net.py").write_text(NET)
    started = []

    def start(*arguments, **variables):
        started.append(Started(folder, f"task{time.monotonic_ns()}", arguments, variables))
        return started[-1]

    try:
        yield start
    finally:
        for each in started:
            each.process.kill()
            each.process.wait()
