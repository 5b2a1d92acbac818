"""Finds the devices of a step that the user's own code has placed."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from memplan.load.private.strategies import is_mirrored_handle


def step_devices(trace: Any) -> list[str]:
    """Returns the devices of the step's variables and ops, and leaves out the CPU if any is a GPU."""
    devices = {tensor.device for tensor in trace.captured_inputs if tensor.dtype == tf.resource}
    devices = {device for device in devices if "GPU" in device} or devices or {tf.zeros(()).device}
    if not _is_mirrored(trace):
        first = tf.DeviceSpec.from_string(min(devices))
        count = len(tf.config.list_logical_devices(first.device_type))
        named = {first.replace(device_index=at).to_string() for at in named_indices(trace, first.device_type)}
        devices |= {device for device in named if _index(device) < count}
    return sorted(devices, key=_index)


def named_indices(trace: Any, kind: str, scope: str = "") -> set[int]:
    """Returns the numbers of the CPUs or GPUs that the step's ops in this scope ask for."""
    ops = (op for op in trace.graph.get_operations() if op.name.startswith(scope))
    specs = map(tf.DeviceSpec.from_string, {op.device for op in ops})
    return {spec.device_index or 0 for spec in specs if spec.device_type == kind}


def is_split(trace: Any, devices: Sequence[str]) -> bool:
    """Tells whether the devices each hold a part of the model, and not each a replica."""
    return len(devices) > 1 and not _is_mirrored(trace)


def _is_mirrored(trace: Any) -> bool:
    return any(map(is_mirrored_handle, trace.captured_inputs))


def _index(device: str) -> int:
    return int(tf.DeviceSpec.from_string(device).device_index)
