"""Settings that must be in place before any test imports TensorFlow."""

import gc
import os
import subprocess
import tempfile
from pathlib import Path

import fork_server
import pytest

import memplan

if "CUDA_VISIBLE_DEVICES" in os.environ:
    os.environ["MEMPLAN_TEST_GPUS"] = os.environ["CUDA_VISIBLE_DEVICES"]
os.environ["CUDA_VISIBLE_DEVICES"] = "-1"  # the expected figures are those of the CPU's allocator
memplan.configure()
# Each new process touches hundreds of MiB, which huge pages make cheaper. Only glibc reads this.
os.environ.setdefault("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1")

# `make test-fast` leaves these files out. The longest come first: a worker takes a whole file, so a long
# one that started last would leave the other cores idle. The first three only run forks, so they wait for
# the server to compile Numba's code and do not compile it as well.
_SLOW_FILES = (
    *("end_to_end", "reference_runs", "training_on_a_card", "checkpointed", "search", "rehearsal"),
    *(
        "sharding",
        "distributed",
        "xla",
        "saved_steps",
        "reference_models",
        "examples",
        "cluster_failures",
        "trainer",
    ),
    *("fit", "readme", "gpu_graph", "cluster_planning", "levers", "saved_models", "checkpointed_on_a_card"),
    *("hard_steps", "graph_cache", "random_models", "calibrate", "precision", "tight_fits"),
    *("released_interface", "released_files", "interruptions", "package", "exact", "architecture"),
    *("plan_file", "kernels", "unmanaged"),
)
_FILES_WITH_WHOLE_SEARCHES = (
    "search",
    "exact",
    "end_to_end",
    "readme",
    "architecture",
    "examples",
    "checkpointed_on_a_card",
)


def _is_marked_slow(item):
    """Goes by the whole file, so that its tests stay together and in order."""
    return any(item.getparent(pytest.Module).iter_markers("slow"))


def pytest_addoption(parser):
    parser.addoption("--real-gpus", action="store_true", help="run tests/gpu on this machine's cards")


def pytest_configure(config):
    if hasattr(config, "workerinput"):
        return
    folder = tempfile.TemporaryDirectory(prefix="memplan-", ignore_cleanup_errors=True)
    config.add_cleanup(folder.cleanup)  # which also ends the fork servers
    os.environ[fork_server.FOLDER_VARIABLE] = folder.name
    os.environ[fork_server.OWNER_VARIABLE] = str(os.getpid())
    os.environ["MEMPLAN_CACHE_DIR"] = str(Path(folder.name, "cache"))
    if config.getoption("numprocesses", None) and not config.getoption("markexpr"):
        fork_server.server_for(os.environ)  # it compiles Numba's code while the workers collect


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    ranks = {f"test_{name}": rank for rank, name in enumerate(_SLOW_FILES)}
    for item in items:
        if item.path.stem in ranks:
            item.add_marker("slow")
    items.sort(key=lambda item: (ranks.get(item.path.stem, len(ranks)), not _is_marked_slow(item)))
    gc.freeze()  # or each collection would walk all that TensorFlow has imported


@pytest.fixture(autouse=True)
def _short_searches_by_default(request):
    if request.path.stem.removeprefix("test_") not in _FILES_WITH_WHOLE_SEARCHES:
        request.getfixturevalue("short_searches")


@pytest.fixture
def short_searches(monkeypatch):
    """For tests of what a plan does, and not of how good it is. It reaches forked commands too."""
    import short_searches

    monkeypatch.setattr(short_searches.Effort, "rounds", short_searches.rounds)
    monkeypatch.setenv(short_searches.VARIABLE, "1")


@pytest.fixture(autouse=True, scope="module")
def _earlier_files_frozen():
    """Training collects garbage several times, and would walk all that earlier files have left each time."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True, scope="session")
def _private_profiles_and_forked_children(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MEMPLAN_PROFILE_DIR", str(tmp_path_factory.mktemp("profiles")))
        patch.setattr(subprocess, "Popen", fork_server.PopenThatForks)
        yield
