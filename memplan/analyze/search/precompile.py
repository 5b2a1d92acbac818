"""Compiles the annealers in another process after an install, while this one starts TensorFlow and traces."""

import subprocess
import sys
from pathlib import Path

from memplan.analyze.search import anneal
from memplan.analyze.search.node_lists import ListAnnealer, keeping
from memplan.analyze.search.problem import Node, Problem
from memplan.analyze.search.slots import tabulate

_started: list["subprocess.Popen[bytes]"] = []


def start() -> None:
    """Does nothing if Numba's cache has them, or if there is no cache through which to pass them."""
    folder, source = anneal.cache_folder(), Path(anneal.__file__)
    indices = [] if folder is None else folder.glob(f"{source.stem}._anneal-*.nbi")
    if folder is not None and not any(each.stat().st_mtime >= source.stat().st_mtime for each in indices):
        nothing = subprocess.DEVNULL
        command = [sys.executable, "-P", "-m", __name__]
        _started.append(subprocess.Popen(command, stdin=nothing, stdout=nothing, stderr=nothing))


def finish() -> None:
    """Waits for that process, and loads the annealers, or compiles them if it has not."""
    while _started:
        _started.pop().wait()
    problem = Problem((Node(op=0, size_bytes=1, cost=1.0),))
    tables = tabulate(problem)
    for chain in (anneal.Annealer, ListAnnealer):
        chain(problem, tables, keeping(tables, [0]), seed=0).run(1, temperature=1.0, moves=1)


if __name__ == "__main__":
    finish()
