"""Computes the temporaries of the ops with which replicas exchange tensors."""

import math

from memplan.analyze.devices.device import Device
from memplan.analyze.devices.heap_layout import PIN_BYTES
from memplan.analyze.graph.records import Graph, Op
from memplan.analyze.kernels.steps import Steps
from memplan.sizes import round_up

_CHUNK_ALIGNMENT_BYTES = 64
_MOST_CHUNKS_APART = 7


def is_all_reduce(op: Op) -> bool:
    return op.type == "CollectiveReduceV2"


def ring_chunks(graph: Graph, op: Op, device: Device) -> Steps:
    """Lists an all-reduce's buffers: each replica receives all but one of the equal chunks separately."""
    if device.is_gpu and op.attrs.get("communication_hint") == "nccl":  # it has buffers of its own
        return ()
    size_bytes, count = graph.sizes_bytes[op.inputs[0]], graph.batch.topology.num_replicas
    chunk_bytes = round_up(math.ceil(size_bytes / count), _CHUNK_ALIGNMENT_BYTES)
    chunks = min(count - 1, math.ceil(size_bytes / max(chunk_bytes, 1)))
    if chunks > _MOST_CHUNKS_APART:  # they come and go together, and listing each would slow the search
        return (chunks * round_up(chunk_bytes, PIN_BYTES),)
    return (chunk_bytes,) * chunks
