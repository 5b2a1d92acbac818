"""Finds how much memory a step has in the user's program, which started TensorFlow and shares its heap."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

import tensorflow as tf

from memplan import runtime
from memplan.analyze.devices.cards import card_at
from memplan.analyze.devices.device import (
    Allocator,
    Device,
    allocator_bytes,
    card_profile,
    find_device,
    note_gpus_taken,
)
from memplan.analyze.devices.heap_layout import bookkeeping_bytes
from memplan.analyze.devices.target import Target
from memplan.analyze.graph.records import Category, Graph
from memplan.analyze.simulate.simulator import resident_tensors
from memplan.errors import InputError
from memplan.load.private.gpus import logical_gpu
from memplan.sizes import MIB, format_size
from memplan.train.checkpointed.configure import is_cpu_one_region
from memplan.train.checkpointed.heap import is_growing
from memplan.train.measure.peaks import in_use_bytes, short_name

_MOST_REGION_BYTES_PER_BYTE = 4  # that a growing allocator takes for what it has held


@dataclass(frozen=True)
class ProcessMemory:
    """Describes the memory of the device that has the least room for the step."""

    name: str
    device: Device  # whose memory is the allocator's limit
    external_bytes: int  # that the process holds outside the step
    stranded_bytes: int  # in gaps and in a growing allocator's earlier regions, apart from the step's stretch
    gaps_bytes: tuple[int, ...] = ()  # those, once they have been found

    @property
    def target(self) -> Target:
        return Target.beside(self.device, self.external_bytes, self.stranded_bytes, self.gaps_bytes)

    @property
    def description(self) -> str:
        text = f"TensorFlow has {format_size(self.device.memory_bytes)} on {self.name}"
        if self.external_bytes >= MIB:
            text += f", and this process holds {format_size(self.external_bytes)} of them outside the step"
        if self.stranded_bytes >= MIB:
            text += f". {format_size(self.stranded_bytes)} lie in gaps between its tensors"
        return f"{text}."

    def with_gaps(self, gaps_bytes: Sequence[int], clones: int) -> "ProcessMemory":
        sharing = 1 if self.device.is_gpu else clones
        return replace(self, stranded_bytes=sum(gaps_bytes) // sharing, gaps_bytes=tuple(gaps_bytes))


def process_memory(graph: Graph, devices: Sequence[str]) -> ProcessMemory:
    """Reads the state of the memory before the step's first run. `devices` has one for each clone."""
    step_bytes = [0] * len(devices)
    for index in resident_tensors(graph):
        tensor = graph.tensors[index]
        op = graph.ops[tensor.producer]
        # The first run makes the constants, and a loop holds one batch while it loads the next.
        if op.type != "Const" and tensor.resident is not Category.INPUTS:
            step_bytes[op.clone] += tensor.size_bytes
    if "GPU" in devices[0]:
        memory = min(map(_on_gpu, devices, step_bytes), key=_room_bytes)
    else:
        memory = _on_cpu(devices, sum(step_bytes))
    # The small pool has room for TensorFlow's own small tensors, and a plan should not turn on their number.
    is_negligible = memory.external_bytes <= bookkeeping_bytes(len(graph.ops)) // len(devices) // 2
    # With the workspace limit that the process has, since this changes no global setting.
    device = replace(memory.device, workspace_limit_bytes=runtime.workspace_limit_bytes())
    return replace(memory, device=device, external_bytes=0 if is_negligible else memory.external_bytes)


def inputs_bytes(graph: Graph, clone: int | None = None) -> int:
    """Counts the batch of one clone, or of all."""
    inputs = (tensor for tensor in graph.tensors if tensor.resident is Category.INPUTS)
    return sum(tensor.data_bytes for tensor in inputs if clone in (None, graph.ops[tensor.producer].clone))


def is_counted(name: str) -> bool:
    """Says whether the device's allocator counts every tensor. The CPU's does only after `configure`."""
    return "GPU" in name or runtime.is_configured()


def device_at(name: str) -> Device:
    """Describes a device with all of its allocator's memory."""
    if "GPU" in name:
        return _gpu(name)
    allocator = Allocator.BFC if is_cpu_one_region() else None
    return replace(find_device("cpu"), memory_bytes=runtime.cpu_limit_bytes(), allocator=allocator)


def _room_bytes(memory: ProcessMemory) -> int:
    return memory.target.capacity_bytes - memory.external_bytes


def _on_cpu(devices: Sequence[str], step_bytes: int) -> ProcessMemory:
    """Splits one allocator among the logical CPU devices."""
    external_bytes = max(in_use_bytes(devices[0]) - step_bytes, 0) if is_counted(devices[0]) else 0
    device = device_at(devices[0])
    device = replace(device, memory_bytes=device.memory_bytes // len(devices))
    return ProcessMemory(short_name(devices[0]), device, external_bytes // len(devices), 0)


def _on_gpu(name: str, step_bytes: int) -> ProcessMemory:
    device, held_bytes = _gpu(name), in_use_bytes(name)
    external_bytes, stranded_bytes = max(held_bytes - step_bytes, 0), 0
    if device.allocator is Allocator.GROWTH:
        regions_bytes = sum(1 << size.bit_length() for size in (step_bytes, external_bytes))
        regions_bytes = min(regions_bytes, device.memory_bytes)
        # The step takes the larger piece: what those regions leave unused, or the rest of the limit.
        stranded_bytes = min(regions_bytes - held_bytes, device.memory_bytes - regions_bytes)
    return ProcessMemory(short_name(name), device, external_bytes, max(stranded_bytes, 0))


@cache
def _gpu(name: str) -> Device:
    """Describes a GPU once, since later nvidia-smi cannot tell this process's memory from that of others."""
    gpu = logical_gpu(name)
    if gpu is None:
        raise InputError(
            f"The step's variables are on {name}, which is no CUDA card of this process. "
            "Build the model on one, or under tf.device('CPU')."
        )
    note_gpus_taken()
    allocator = Allocator.GROWTH if is_growing() else Allocator.BFC
    if os.environ.get("TF_GPU_ALLOCATOR") == Allocator.ASYNC:
        allocator = Allocator.ASYNC
    card, limit_bytes = card_at(gpu.bus_id, gpu.card_name), gpu.limit_bytes
    total_mib = card and card.total_mib
    profile = card_profile(gpu.card_name, total_mib or limit_bytes // MIB, gpu.capability)
    if total_mib and limit_bytes > (total_mib - profile.driver_mib) * MIB:  # TensorFlow believes any limit
        limit_bytes = allocator_bytes(profile, total_mib - profile.driver_mib)
    if card is not None and card.free_mib is not None and allocator is Allocator.GROWTH:
        # It takes its memory late, and other processes may have come since it set its limit.
        taken_bytes = _MOST_REGION_BYTES_PER_BYTE * tf.config.experimental.get_memory_info(name)["peak"]
        free_bytes = allocator_bytes(profile, card.free_mib + profile.context_mib)
        limit_bytes = min(limit_bytes, taken_bytes + free_bytes)
    return Device(profile, limit_bytes, allocator=allocator)
