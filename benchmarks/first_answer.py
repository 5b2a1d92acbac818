"""How long `suggest` takes with an empty cache, against Keras's first step and against a compiled search."""

import os
import shlex
import statistics
import subprocess
import sys
import tempfile
import time

from benchmarks.common import print_table

_REPEATS = 3
_VERDICTS = b"A plan fits", b"Fits"
_SUGGEST = shlex.split("-m memplan suggest keras:ResNet50 --batch-size 256 --device t4 --no-xla --no-cache")
_KERAS = """
import keras, numpy as np
model = keras.applications.ResNet50(weights=None)
model.compile("adam", "sparse_categorical_crossentropy")
model.train_on_batch(np.zeros((2, 224, 224, 3), "float32"), np.zeros(2))
print("Fits", flush=True)
"""


def run() -> None:
    rounds = []
    for _ in range(_REPEATS):
        with tempfile.TemporaryDirectory() as compiled:
            first, later = (_seconds(_SUGGEST, NUMBA_CACHE_DIR=compiled) for _ in range(2))
        rounds.append([_seconds(["-c", _KERAS]), later, first])
    names = "Keras's first step", "`suggest`", "`suggest`, first after installing"
    rows = (
        [name, *(f"{statistics.median(column):.1f}" for column in zip(*runs, strict=True))]
        for name, runs in zip(names, zip(*rounds, strict=True), strict=True)
    )
    print_table("From the start of the command", ["Work", "To the verdict s", "To the end s"], rows)


def _seconds(arguments: list[str], **variables: str) -> tuple[float, float]:
    start = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, *arguments],
        env=os.environ | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    ) as process:
        answered = [
            time.perf_counter() - start for line in process.stdout or () if line.startswith(_VERDICTS)
        ]
    assert process.returncode == 0
    return answered[0], time.perf_counter() - start
