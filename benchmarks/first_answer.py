"""How long `suggest` takes with an empty cache, against Keras's first step and against a compiled search."""

import os
import statistics
import subprocess
import sys
import tempfile
import time

from benchmarks.common import print_table

_REPEATS = 3
_SUGGEST = "-m memplan suggest keras:ResNet50 --batch-size 256 --device t4 --no-xla --no-cache".split()
_KERAS = """
import keras, numpy as np
model = keras.applications.ResNet50(weights=None)
model.compile("adam", "sparse_categorical_crossentropy")
model.train_on_batch(np.zeros((2, 224, 224, 3), "float32"), np.zeros(2))
"""


def run() -> None:
    times: dict[str, list[float]] = {
        "Keras's first step": [],
        "`suggest`": [],
        "`suggest`, first after installing": [],
    }
    for _ in range(_REPEATS):
        with tempfile.TemporaryDirectory() as compiled:
            first, later = (_seconds(_SUGGEST, NUMBA_CACHE_DIR=compiled) for _ in range(2))
        for each, seconds in zip(times.values(), (_seconds(["-c", _KERAS]), later, first), strict=True):
            each.append(seconds)
    rows = ([name, f"{statistics.median(each):.1f}"] for name, each in times.items())
    print_table("From the command to its end", ["Work", "Seconds"], rows)


def _seconds(arguments: list[str], **variables: str) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, *arguments], env=os.environ | variables, capture_output=True, check=True)
    return time.perf_counter() - start
