"""Computes the temporaries of TensorFlow's CPU kernels, for the rows of `table`."""

import math
from collections.abc import Callable

from memplan.analyze.devices.device import Device
from memplan.analyze.devices.host_cache import l3_cache_bytes
from memplan.analyze.graph.records import Graph, Op
from memplan.analyze.kernels.convolution import Convolution, sized_convolution
from memplan.analyze.kernels.steps import HALF_TYPES, Mark, Steps
from memplan.sizes import MIB

_PATCH_WORKING_SET_BYTES = 30 * MIB  # the CPU's conv gradients unfold as many examples as fit this
_PARALLEL_WORK_PER_THREAD = 64 * 1024
_MOST_UNFOLDING = 25  # times the operands


def _unfolded_patches(
    conv: Convolution, one_example: bool, working_set_bytes: int = _PATCH_WORKING_SET_BYTES
) -> Steps:
    patches = conv.result_pixels * conv.patch
    examples = math.ceil(working_set_bytes // conv.element_bytes / _work_per_example(conv))
    return ((1 if one_example else examples) * patches * conv.element_bytes,)


def volume_gradient(graph: Graph, op: Op, _: Device) -> Steps:
    """Lists a 3-D gradient's buffers. It unfolds a cache's worth, or nothing if that is too much."""
    conv = sized_convolution(graph, op)
    one_example = conv.computes == "image" and conv.batch_size == 1
    (size_bytes,) = _unfolded_patches(conv, one_example, l3_cache_bytes())
    operands_bytes = sum(map(conv.size_bytes, (conv.image, conv.filter, conv.result)))
    return (size_bytes,) if size_bytes // operands_bytes <= _MOST_UNFOLDING else ()


def _work_per_example(conv: Convolution) -> int:
    """Counts the elements in the three matrices of one example's multiplication."""
    pixels, patch, channels = conv.result_pixels, conv.patch, conv.result[-1]
    return max(pixels * patch + pixels * channels + patch * channels, 1)


def filter_gradient(graph: Graph, op: Op, _: Device) -> Steps:
    return _unfolded_patches(sized_convolution(graph, op), one_example=False)


def input_gradient(graph: Graph, op: Op, device: Device) -> Steps:
    conv = sized_convolution(graph, op)
    is_parallel = _work_per_example(conv) // device.threads >= _PARALLEL_WORK_PER_THREAD
    return _unfolded_patches(conv, one_example=is_parallel or conv.batch_size == 1)


def depthwise(graph: Graph, op: Op, device: Device) -> Steps:
    """Lists a depthwise op's buffers: a window for each thread, and a filter gradient for each example."""
    conv = sized_convolution(graph, op)
    windows = (conv.size_bytes(conv.filter),) * device.threads
    return (conv.batch_size * windows[0], *windows) if conv.computes == "filter" else windows


def max_pool_gradient(graph: Graph, op: Op, _: Device) -> Steps:
    """Lists the buffers in which the gradient pools again, to find each maximum's 64-bit index."""
    pooled = op.inputs[1]
    return graph.sizes_bytes[pooled], math.prod(graph.shape(pooled)) * 8, Mark.OUTPUTS


def float32_copies(*positions: int) -> Callable[[Graph, Op, Device], Steps]:
    """Makes a rule for a half-precision kernel that copies these inputs to float32. -1 is its result."""

    def rule(graph: Graph, op: Op, _: Device) -> Steps:
        if graph.tensors[op.outputs[0]].dtype not in HALF_TYPES:
            return ()
        operands = (*op.inputs, op.outputs[0])
        return tuple(2 * graph.sizes_bytes[operands[position]] for position in positions)

    return rule
