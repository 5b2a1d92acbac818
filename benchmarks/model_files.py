"""Analyses public model files from the command line, each in a process of its own and with an empty cache."""

import json
import os
import subprocess
import sys
import tempfile
import time
from typing import Any

from benchmarks.common import mib, print_table, shared_folder
from memplan.sizes import KIB

FOLDER = shared_folder("MODEL_FILES", "model-files")
FLAGS = {
    "meshnet3d_channels_first.h5": "--batch-size 1",
    "word_lm_lstm_train.meta": "--input-shape 80",
    "ssd_mobilenet_v1_export.meta": "--input-shape 300,300,3",
    "deeplabv3_mnv2_quant_frozen.pb": "--input-shape 513,513,3",
    "inception_v3_keras2.json": "--input-shape 299,299,3",
}


def run() -> None:
    if not (FOLDER / "facts.json").is_file():
        print(f"\nSkipped the model files: {FOLDER} has no facts.json. MODEL_FILES names the folder.")
        return
    facts = json.loads((FOLDER / "facts.json").read_text())
    header = ["File", "Flags", "Outcome", "Parameters", "Stated", "Seconds", "Process MiB"]
    print_table("Model files", header, (_row(name, each["trainable_params"]) for name, each in facts.items()))


def _row(name: str, stated: int | None) -> list[str]:
    flags = FLAGS.get(name, "").split()
    command = [sys.executable, "-m", "memplan", "analyze", str(FOLDER / name), "--no-cache", "--json", *flags]
    started = time.perf_counter()
    with tempfile.TemporaryFile() as output:
        process = subprocess.Popen(command, stdout=output, stderr=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        output.seek(0)
        result: Any = None if process.returncode else json.load(output)
    outcome, parameters = f"status {process.returncode}", ""
    if result is not None:
        outcome = "lower bound" if result["lower_bound"] else "complete"
        parameters = f"{result['trainable_parameters']:,}"
    figures = f"{time.perf_counter() - started:.0f}", mib(usage.ru_maxrss * KIB)
    return [name, FLAGS.get(name, ""), outcome, parameters, f"{stated:,}" if stated else "", *figures]
