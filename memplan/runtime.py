"""Starts TensorFlow with the process-wide settings that predictions assume."""

import atexit
import contextlib
import gc
import logging
import os
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from memplan import versions
from memplan.analyze.devices.cards import visible_cards
from memplan.analyze.devices.device import (
    Allocator,
    host_memory_bytes,
    note_gpus_taken,
    parse_workspace_limit,
)
from memplan.errors import InputError
from memplan.sizes import MIB, format_size, parse_size

LOCAL_TASK = "/job:localhost/replica:0/task:0"
CPU_LIMIT_VARIABLE = "TF_CPU_BFC_MEM_LIMIT_IN_MB"
_WORKSPACE_VARIABLE = "TF_CUDNN_WORKSPACE_LIMIT_IN_MB"
_DEFAULT_WORKSPACE_MIB = 256  # TensorFlow's own is 8 GiB
_DEFAULT_CPU_LIMIT_MIB = 65536  # TensorFlow's own
_EXIT_HANDLERS_SECONDS = 10
_SETTINGS = {
    # With oneDNN off, every CPU tensor goes through the allocator class that GPUs use.
    "TF_ENABLE_ONEDNN_OPTS": "0",
    "TF_CPU_ALLOCATOR_USE_BFC": "true",
    # Autotuning then holds no guarded copy of the result, and stays within the workspace limit.
    "TF_DISABLE_RZ_CHECK": "1",
    versions.BACKEND_VARIABLE: "tensorflow",
}

_verbose = False
_has_joined_cluster = False


def set_verbose(verbose: bool) -> None:
    """Sets whether the commands let TensorFlow's own messages through."""
    global _verbose
    _verbose = verbose


def is_verbose() -> bool:
    return _verbose


def note_cluster_joined() -> None:
    global _has_joined_cluster
    _has_joined_cluster = True


def exit_if_in_cluster(status: int) -> None:
    """Exits at once in a cluster, where TensorFlow can wait for ever for tasks that have ended."""
    if _has_joined_cluster:
        handlers = threading.Thread(target=atexit._run_exitfuncs, daemon=True)
        handlers.start()
        handlers.join(_EXIT_HANDLERS_SECONDS)
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError):
                stream.flush()
        os._exit(status)


def is_configured() -> bool:
    return all(os.environ.get(name) == value for name, value in _SETTINGS.items())


def configure(*, cpu_memory_limit: str | int | None = None, workspace_limit: str | int | None = None) -> None:
    """Applies the settings that `memplan train` uses. Call it before importing TensorFlow.

    `cpu_memory_limit` makes the CPU's allocator run out of memory there, as a GPU's would.
    `workspace_limit` caps cuDNN's scratch in each convolution.
    """
    versions.check_backend_asked_for()
    versions.check_imported()
    settings = dict(_SETTINGS)
    settings[_WORKSPACE_VARIABLE] = os.environ.get(_WORKSPACE_VARIABLE, str(_DEFAULT_WORKSPACE_MIB))
    if workspace_limit is not None:
        settings[_WORKSPACE_VARIABLE] = str(parse_workspace_limit(workspace_limit) // MIB)
    if cpu_memory_limit is not None:
        settings[CPU_LIMIT_VARIABLE] = str(limit_in_mib(parse_size(cpu_memory_limit, "memory limit")))
    changed = {name for name, value in settings.items() if os.environ.get(name) != value}
    if changed and "tensorflow" in sys.modules and (changed & _SETTINGS.keys() or has_devices()):
        raise InputError(
            "TensorFlow has already started, and it reads its allocator's settings only once. "
            "Call memplan.configure(), with any memory limit, before importing tensorflow or keras."
        )
    os.environ.update(settings)
    # The allocator that this turns on has a limit of its own, which a large cache of data would meet.
    if host_memory_bytes() > _DEFAULT_CPU_LIMIT_MIB * MIB and not has_devices():
        os.environ.setdefault(CPU_LIMIT_VARIABLE, str(host_memory_bytes() // MIB))


def has_devices() -> bool:
    """Tells whether TensorFlow has created its devices, after which it reads no limit again."""
    if "tensorflow" not in sys.modules:
        return False
    from memplan.load.private.strategies import has_started

    return has_started()


def workspace_limit_bytes() -> int | None:
    """Returns cuDNN's workspace limit, or None where nothing has set one."""
    limit_mib = os.environ.get(_WORKSPACE_VARIABLE, "").strip()
    return int(limit_mib) * MIB if limit_mib.isdecimal() else None


def set_workspace_limit(limit_bytes: int | None) -> None:
    """Sets or unsets cuDNN's workspace limit. Each kind of convolution reads it once, when it first runs."""
    os.environ.pop(_WORKSPACE_VARIABLE, None)
    if limit_bytes is not None:
        os.environ[_WORKSPACE_VARIABLE] = str(limit_bytes // MIB)


def limit_in_mib(limit_bytes: int) -> int:
    if limit_bytes < MIB:
        raise InputError(
            f"TensorFlow's memory limit is in whole MiB, and {limit_bytes} bytes is less than one."
        )
    return limit_bytes // MIB


def cpu_limit_bytes() -> int:
    """Returns what the CPU's allocator may take from this machine."""
    return min(int(os.environ.get(CPU_LIMIT_VARIABLE, _DEFAULT_CPU_LIMIT_MIB)) * MIB, host_memory_bytes())


def gpu_limit_in_force_bytes() -> int | None:
    """Returns the lowest limit that this process has set on a visible GPU, if any."""
    import tensorflow as tf

    configurations = map(tf.config.get_logical_device_configuration, tf.config.get_visible_devices("GPU"))
    limits_mib = [each.memory_limit for logical in configurations for each in logical or ()]
    return int(min(limits_mib)) * MIB if limits_mib else None


def start_tensorflow(
    num_clones: int, use_gpus: bool, may_use_cpus: bool = False, logical_cpus: int = 1
) -> list[str]:
    """Returns the full name of a device for each clone. Of a GPU it takes only the memory that it uses."""
    import_tensorflow(num_clones, use_gpus, logical_cpus=logical_cpus)
    if use_gpus and not has_devices() and gpu_limit_in_force_bytes() is None:
        import tensorflow as tf

        for gpu in tf.config.get_visible_devices("GPU"):
            tf.config.experimental.set_memory_growth(gpu, True)
    return local_devices(num_clones, use_gpus, may_use_cpus)


def import_tensorflow(
    num_clones: int,
    use_gpus: bool,
    gpu_limit_bytes: int | None = None,
    allocator: Allocator | None = None,
    logical_cpus: int = 1,
) -> None:
    """Imports TensorFlow quietly. It configures the devices but creates none, so a cluster can be joined."""
    is_first = "tensorflow" not in sys.modules
    if is_first:
        configure()
    versions.check_backend_asked_for()
    os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")  # as nvidia-smi numbers the cards
    if use_gpus and has_devices():
        _check_in_force(gpu_limit_bytes, allocator)
    elif use_gpus:
        set_gpu_allocator(allocator)
    if not _verbose:
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
        os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    with quiet():
        with _never_collected() if is_first else contextlib.nullcontext():
            import tensorflow as tf

        versions.check_imported()
        if not _verbose:
            tf.get_logger().setLevel(logging.ERROR)
            logging.getLogger("absl").setLevel(logging.ERROR)
        gpus = _planned_for(tf.config.list_physical_devices("GPU"), num_clones) if use_gpus else []
        # Once devices exist they cannot change. `local_devices` checks that there are enough.
        with contextlib.suppress(RuntimeError):
            tf.config.set_visible_devices(gpus, "GPU")
            if gpu_limit_bytes is not None:
                tune_xla_in_less_memory()
                limited = [tf.config.LogicalDeviceConfiguration(limit_in_mib(gpu_limit_bytes))]
                for gpu in gpus:
                    tf.config.set_logical_device_configuration(gpu, limited)
            if not gpus:
                logical = [tf.config.LogicalDeviceConfiguration()] * max(num_clones, logical_cpus)
                tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], logical)


def tune_xla_in_less_memory() -> None:
    """XLA tunes its kernels within a hard limit, and would pad each of their buffers with 16 MiB."""
    flags = {"--xla_gpu_redzone_padding_bytes": 0}
    if versions.release("tensorflow") < (2, 21):  # it would also copy the buffers, to compare results
        flags["--xla_gpu_autotune_level"] = 3
    given = os.environ.get("XLA_FLAGS", "")
    added = [f"{flag}={value}" for flag, value in flags.items() if flag not in given]
    os.environ["XLA_FLAGS"] = " ".join([*added, given]).strip()


def set_gpu_allocator(allocator: Allocator | None) -> None:
    """Sets the environment variables for this allocator, which are read when the devices start."""
    if allocator is not None:
        os.environ["TF_FORCE_GPU_ALLOW_GROWTH"] = str(allocator is Allocator.GROWTH).lower()
        os.environ.pop("TF_GPU_ALLOCATOR", None)
        if allocator is Allocator.ASYNC:
            os.environ["TF_GPU_ALLOCATOR"] = allocator.value


def _check_in_force(gpu_limit_bytes: int | None, allocator: Allocator | None) -> None:
    is_async = os.environ.get("TF_GPU_ALLOCATOR") == Allocator.ASYNC
    if gpu_limit_bytes is not None and gpu_limit_in_force_bytes() != limit_in_mib(gpu_limit_bytes) * MIB:
        wanted = f"a memory limit of {format_size(gpu_limit_bytes)}"
    elif allocator is not None and (allocator is Allocator.ASYNC) != is_async:
        wanted = f"the allocator {allocator}"
    else:
        return
    raise InputError(
        f"TensorFlow has already started on the GPU without {wanted}, and it reads its allocator's settings "
        "only once. Use a new process."
    )


def _planned_for(gpus: Sequence[Any], count: int) -> list[Any]:
    """Returns the first of `visible_cards` among TensorFlow's GPUs, which come in another order."""
    import tensorflow as tf

    left = {gpu: tf.config.experimental.get_device_details(gpu).get("device_name") for gpu in gpus}
    first = []
    for card in visible_cards() if len(set(left.values())) > 1 else ():
        if (gpu := next((gpu for gpu, name in left.items() if name == card.name), None)) is not None:
            first.append(gpu)
            del left[gpu]
    return sorted([*first, *left][:count], key=gpus.index)


def local_devices(
    num_clones: int, use_gpus: bool, may_use_cpus: bool = False, task: str = LOCAL_TASK
) -> list[str]:
    import tensorflow as tf

    with quiet():
        gpus = tf.config.list_logical_devices("GPU") if use_gpus else []
        kind = "GPU" if gpus or (use_gpus and not may_use_cpus) else "CPU"
        devices = tf.config.list_logical_devices(kind)
    if gpus:
        note_gpus_taken()
    if not devices and tf.config.list_physical_devices("GPU"):
        raise InputError("TensorFlow has already started in this process, without its GPUs. Use a new one.")
    if not devices:
        raise InputError(
            "This machine has a GPU that TensorFlow cannot use. Install memplan[cuda], or pass --device cpu."
        )
    if len(devices) < num_clones:
        raise InputError(
            f"{num_clones} clones need {num_clones} {kind} devices, and TensorFlow has {len(devices)}. "
            "Lower --num-clones, or use --device cpu in a new process."
        )
    return [f"{task}/device:{kind}:{index}" for index in range(num_clones)]


@contextlib.contextmanager
def _never_collected() -> Iterator[None]:
    """Spares an import the garbage collector, which would walk its objects then and in every later trace."""
    with without_collection():
        yield
        gc.freeze()


@contextlib.contextmanager
def without_collection() -> Iterator[None]:
    """Pauses the garbage collector, for work that makes many objects and keeps them all."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Hides what native code writes to standard error, which no logging setting reaches."""
    if _verbose:
        yield
        return
    sys.stderr.flush()
    saved = os.dup(2)
    with tempfile.TemporaryFile() as sink:
        os.dup2(sink.fileno(), 2)
        try:
            yield
        finally:
            sys.stderr.flush()
            os.dup2(saved, 2)
            os.close(saved)
