"""Runs Python or memplan in a new process, as from a shell that has set nothing up for TensorFlow."""

import os
import subprocess
import sys


def clean_environment():
    return {
        name: value for name, value in os.environ.items() if not name.startswith(("TF_", "KERAS_", "SLURM"))
    }


def python(*arguments, cwd, **variables):
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env=clean_environment() | variables,
        capture_output=True,
        text=True,
        timeout=600,
        check=False,
    )


def memplan(*arguments, cwd, status=0):
    done = python("-m", "memplan", *arguments, cwd=cwd)
    assert done.returncode == status, f"{done.stdout[-2000:]}\n{done.stderr[-2000:]}"
    assert "Traceback" not in done.stderr
    return done
