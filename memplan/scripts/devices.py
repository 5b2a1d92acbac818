"""Applies the command's device flags in a script's process, after the script's own settings."""

import contextlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from memplan import runtime
from memplan.analyze.devices.device import Device, local_gpu


@dataclass
class ScriptDevices:
    device: Device  # the target
    num_clones: int
    has_gpus: bool  # otherwise CPUs stand for them
    limit_bytes: int | None = None
    is_dry: bool = False
    is_verbose: bool = False
    needs_weights: bool = True  # or else the large ones are left out
    _absent_gpus: contextlib.ExitStack | None = None
    # Surrounds a `tf.function` or a `fit`. On dry cards all else is computed on the host.
    _leave_host: Callable[[], Any] = contextlib.nullcontext

    def configure(self) -> None:
        """Runs before the script, which has not imported TensorFlow yet."""
        device, limit_bytes = self.device, None if self.has_gpus else self.limit_bytes
        runtime.set_verbose(self.is_verbose)
        runtime.configure(
            cpu_memory_limit=limit_bytes and limit_bytes * self.num_clones,
            workspace_limit=device.workspace_limit_bytes,
        )
        if not self.is_verbose:
            os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
        if not self.has_gpus:
            os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
            return
        local_gpu()  # which notes what other processes hold, before TensorFlow takes the rest
        runtime.set_gpu_allocator(device.allocator)

    def hook_tensorflow(self) -> None:
        from memplan.load.private.devices import before_devices_exist, staying_on_host
        from memplan.scripts.absent_gpus import place_on_cpus, showing_gpus

        before_devices_exist(self._set_up)
        if self.is_dry:
            self._leave_host = staying_on_host()
        elif self.device.is_gpu and not self.has_gpus:
            self._absent_gpus = showing_gpus(self.device, self.num_clones)
            if self.num_clones > 1:
                place_on_cpus(self.num_clones)

    def hide_absent_gpus(self) -> None:
        if self._absent_gpus is not None:
            self._absent_gpus.close()

    def for_functions(self) -> Any:
        return self._leave_host()

    def _set_up(self) -> None:
        import tensorflow as tf

        config = tf.config
        if not self.has_gpus:
            config.set_visible_devices([], "GPU")  # the script may have set CUDA_VISIBLE_DEVICES
            cpu = config.list_physical_devices("CPU")[0]
            if self.num_clones > 1 and not config.get_logical_device_configuration(cpu):
                logical = [config.LogicalDeviceConfiguration()] * self.num_clones
                config.set_logical_device_configuration(cpu, logical)
        elif self.limit_bytes is not None:
            runtime.tune_xla_in_less_memory()
            limited = config.LogicalDeviceConfiguration(runtime.limit_in_mib(self.limit_bytes))
            for gpu in config.get_visible_devices("GPU"):
                count = len(config.get_logical_device_configuration(gpu) or [gpu])
                config.set_logical_device_configuration(gpu, [limited] * count)
