"""Places a step on GPUs, and marks the tensors that stay in the host's memory."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import tensorflow as tf

from memplan.analyze.devices.heap_layout import SMALL_REQUEST_BYTES
from memplan.analyze.graph.records import Graph
from memplan.load.graphdef.nodes import add_node, data_inputs, port_of, producer_name
from memplan.load.graphdef.placement import operands
from memplan.load.private import graphs as private_graphs

_NO_KERNELS = (
    "This build of TensorFlow lists no GPU kernels, so tensors that would stay on the host are counted, and "
    "some fusions may be missed. The Linux build of `tensorflow` has them, with or without a GPU."
)
_RECURRENT_CELL = re.compile(r"(^|/)(lstm|gru)_cell(_\d+)?/")
_LOOP_FOR_CUDNN = (
    "LSTM and GRU layers are counted as loops, which is how they run with use_cudnn=False. Otherwise Keras "
    "may hand them to cuDNN on the card, which has no segments. `memplan train --rehearse` shows that."
)


def local_capability(device: str) -> float:
    """Returns the compute capability of a logical GPU, which may be one of several on a card."""
    cards = tf.config.get_visible_devices("GPU")
    by_index = [card for card in cards for _ in tf.config.get_logical_device_configuration(card) or [None]]
    card = by_index[tf.DeviceSpec.from_string(device).device_index]
    details = tf.config.experimental.get_device_details(card)
    return float("{}.{}".format(*details.get("compute_capability", (0, 0))))


def lists_kernels() -> bool:
    return bool(private_graphs.gpu_kernels("Conv2D"))


def move_to_gpus(graph_def: Any, cpus: Sequence[str]) -> list[str]:
    """Puts what was traced on each logical CPU device on the GPU of the same number.

    What the model itself puts on the CPU stays there, as do tables and int32 variables.
    """
    for node in graph_def.node:
        dtype = node.attr["dtype"].type if "dtype" in node.attr else None
        stays = (node.op, dtype) in (("VarHandleOp", tf.int32), ("Placeholder", tf.resource))
        if node.device in cpus and not stays:
            node.device = node.device.replace("CPU:", "GPU:")
        if node.op.startswith("Collective") and node.attr["communication_hint"].s == b"ring":
            node.attr["communication_hint"].s = b"nccl"  # as `MirroredStrategy` chooses on cards
    return [cpu.replace("CPU:", "GPU:") for cpu in cpus]


def absence_warnings(graph_def: Any) -> tuple[str, ...]:
    """Warns of the layers that Keras would have traced differently if it had seen a GPU."""
    names = (node.name for function in graph_def.library.function for node in function.node_def)
    return (_LOOP_FOR_CUDNN,) if any(map(_RECURRENT_CELL.search, names)) else ()


def leave_text_uncounted(graph_def: Any, shapes: dict[str, list[Any]]) -> None:
    """Calls the words and ragged tokens that the host makes of text empty, since a GPU never holds them."""
    emptied: set[tuple[str, int]] = set()
    for node in graph_def.node:
        inputs, outputs = operands(node)
        sources = ((producer_name(name), port_of(name)) for name in data_inputs(node))
        if emptied.isdisjoint(sources) and not any(each.dtype == tf.string for each in inputs):
            continue
        for port, (output, spec) in enumerate(zip(outputs, shapes.get(node.name, ()), strict=False)):
            if output.on_host and not (spec.shape.is_fully_defined() or spec.dtype == tf.variant):
                emptied.add((node.name, port))
    uploaded = {
        (producer_name(name), port_of(name))
        for node in graph_def.node
        for name, operand in zip(data_inputs(node), operands(node)[0] if emptied else (), strict=False)
        if not operand.on_host
    }
    for name, port in emptied - uploaded:
        shapes[name][port] = tf.TensorSpec((0,), shapes[name][port].dtype)


def with_uploads(graph_def: Any, shapes: dict[str, list[Any]], is_split: bool = False) -> Any:
    """Adds an op for each copy of a large host tensor to a GPU, and adds that op's shape to `shapes`.

    TensorFlow makes one copy for all readers, which lives until the last of them. A plan can make it again.
    In a model that `is_split`, the same holds for a tensor of another GPU.
    """
    result = tf.compat.v1.GraphDef(library=graph_def.library, versions=graph_def.versions)
    on_host: set[tuple[str, int]] = set()
    card_of: dict[tuple[str, int], str] = {}
    uploads: dict[tuple[str, int, str], str] = {}
    for original in graph_def.node:
        (inputs, outputs), names = operands(original), list(original.input)
        for position, (name, operand) in enumerate(zip(data_inputs(original), inputs, strict=False)):
            source, port = producer_name(name), port_of(name)
            is_far = (source, port) in on_host or card_of.get(
                (source, port), original.device
            ) != original.device
            if operand.on_host or not is_far:
                continue
            if (key := (source, port, original.device)) not in uploads:
                uploads[key] = f"{source}/upload_{len(uploads)}"
                shapes[uploads[key]] = [shapes[source][port]]
                dtype = operand.dtype  # a cast, since a GPU's `Identity` would leave int32 on the host
                add_node(result, uploads[key], "Cast", [name], original.device, SrcT=dtype, DstT=dtype)
            names[position] = uploads[key]
        node = result.node.add()
        node.CopyFrom(original)
        node.input[:] = names
        specs = list(enumerate(zip(outputs, shapes.get(node.name, ()), strict=False)))
        if is_split:
            card_of |= {(node.name, port): node.device for port, (_, spec) in specs if _is_large(spec)}
        on_host |= {(node.name, port) for port, (x, spec) in specs if x.on_host and _is_large(spec)}
    return result


def _is_large(spec: Any) -> bool:
    is_numbers = spec.dtype.is_numeric or spec.dtype.is_bool
    return bool(is_numbers and (spec.shape.num_elements() or 0) * spec.dtype.size > SMALL_REQUEST_BYTES)


def with_host_tensors(graph: Graph, nodes: Sequence[Any]) -> Graph:
    if not lists_kernels():
        return graph.with_warnings(_NO_KERNELS)
    tensors, ops = list(graph.tensors), []
    for op, node in zip(graph.ops, nodes, strict=True):
        inputs, outputs = operands(node)
        for tensor, output in zip(op.outputs, outputs, strict=False):
            on_host = "CPU" in node.device if tensors[tensor].is_handle else output.on_host
            if on_host != tensors[tensor].on_host:
                tensors[tensor] = replace(tensors[tensor], on_host=on_host)
        reads = enumerate(zip((tensors[tensor] for tensor in op.inputs), inputs, strict=False))
        uploads = (
            position
            for position, (tensor, operand) in reads
            if tensor.on_host or (graph.split_devices and graph.ops[tensor.producer].clone != op.clone)
            if tensor.data_bytes and not (operand.on_host or tensor.is_handle)
        )
        ops.append(op if (found := tuple(uploads)) == op.uploads else replace(op, uploads=found))
    return replace(graph, ops=tuple(ops), tensors=tuple(tensors))
