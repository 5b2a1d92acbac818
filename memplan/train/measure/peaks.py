"""Reads each device's peak from TensorFlow's allocator, and compares it with the prediction."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from memplan.analyze.explain.comparison import Allocation, owners
from memplan.analyze.graph.copies import offloaded_state
from memplan.analyze.graph.records import Graph
from memplan.analyze.simulate.allocator import is_small
from memplan.analyze.simulate.predictor import Peak
from memplan.load.trace_file import allocations, fullest_allocator
from memplan.result import Measurement
from memplan.step import Step
from memplan.train.measure import profiler as trace

HOST, _PINNED_ALLOCATOR = "host", "gpu_host_bfc"


def short_name(device: str) -> str:
    """Shortens a device's name to `GPU:0`, or in a cluster to `worker:1/GPU:0`."""
    spec = tf.DeviceSpec.from_string(device)
    task = "" if spec.job in (None, "localhost") else f"{spec.job}:{spec.task}/"
    return f"{task}{spec.device_type}:{spec.device_index}"


class PeakMeter:
    def __init__(self, devices: Sequence[str], graph: Graph) -> None:
        self.devices = devices
        self.profile: Any = None  # of the latest step that was recorded
        self._graph = graph
        self._shares_allocator = len(devices) > 1 and "CPU" in devices[0]
        self._traced_peaks_bytes: list[int] = []

    def forget(self) -> None:
        for device in self.devices:
            tf.config.experimental.reset_memory_stats(device)

    def run(
        self, step: Callable[[], None], splits_clones: bool, records: bool, with_gpu_kernels: bool
    ) -> list[int]:
        """Runs a step and returns each device's peak. CPU clones repeat the last split that was measured."""
        self.forget()
        splits_peak = splits_clones and self._shares_allocator
        before_bytes = in_use_bytes(self.devices[0])
        if records or splits_peak:
            self.profile = trace.profile(step, with_gpu_kernels)
        else:
            step()
        if splits_peak:
            self._traced_peaks_bytes = self._peaks_by_clone(before_bytes, self.recorded_allocations())
        return self._traced_peaks_bytes or list(map(_peak_bytes, self.devices))

    def first_device_peak_bytes(self) -> int | None:
        """Returns the first device's peak since `forget`, or None if it shares its allocator."""
        return None if self._shares_allocator else _peak_bytes(self.devices[0])

    def recorded_allocations(self) -> list[Allocation]:
        return [] if self.profile is None else fullest_allocator(allocations(self.profile))

    def host_peak_bytes(self, step: Step) -> int | None:
        """Adds the most pinned memory that the recorded step asked for to the state that lies on the host."""
        if self.profile is None:
            return None
        records = [each for each in allocations(self.profile) if each.allocator == _PINNED_ALLOCATOR]
        sizes_bytes: dict[int, int] = {}  # by address
        peak_bytes = 0
        for record in records:
            sizes_bytes[record.address] = record.requested_bytes * (record.chunk_bytes > 0)
            peak_bytes = max(peak_bytes, sum(size for size in sizes_bytes.values() if not is_small(size)))
        graph, handles = step.graph, step.variable_handles
        state = (at for at in offloaded_state(graph) if "CPU" in handles[graph.tensor_name(at)].device)
        return peak_bytes + sum(graph.tensors[at].data_bytes for at in state)

    def _peaks_by_clone(self, before_bytes: int, records: Sequence[Allocation]) -> list[int]:
        """Splits the peak of the shared CPU allocator, counting each chunk for the clone whose op took it.

        The clones share equally what belongs to no op.
        """
        count = len(self.devices)
        in_use = np.array(shares_bytes(self._graph, before_bytes), float)
        peaks = in_use.copy()
        for record, owner in zip(records, owners(self._graph, records), strict=True):
            if owner is None:
                in_use += record.chunk_bytes / count
            else:
                in_use[owner] += record.chunk_bytes
            np.maximum(peaks, in_use, out=peaks)
        return [round(peak) for peak in peaks]


def shares_bytes(graph: Graph, total_bytes: int) -> list[int]:
    """Shares out among logical CPU devices what their one allocator holds between steps."""
    own_bytes = graph.resident_bytes_by_clone if graph.split_devices else [0] * graph.num_clones
    return [size + (total_bytes - sum(own_bytes)) // graph.num_clones for size in own_bytes]


def in_use_bytes(device: str) -> int:
    return int(tf.config.experimental.get_memory_info(device)["current"])


def _peak_bytes(device: str) -> int:
    return int(tf.config.experimental.get_memory_info(device)["peak"])


def compare(device: str, predicted: Peak, measured_bytes: int, tolerance: float) -> Measurement:
    nearest_bytes = min(max(measured_bytes, predicted.low_bytes), predicted.high_bytes)
    error = measured_bytes / nearest_bytes - 1
    return Measurement(
        device=device,
        predicted_peak_bytes=predicted.predicted_bytes,
        predicted_range_bytes=predicted.range_bytes,
        measured_peak_bytes=measured_bytes,
        error=error,
        within_tolerance=abs(error) <= tolerance,
    )
