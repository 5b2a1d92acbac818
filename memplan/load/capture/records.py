"""Turns an optimized GraphDef into the records that the simulator and the planners read."""

import dataclasses
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

import tensorflow as tf

from memplan import versions
from memplan.analyze.graph.records import (
    STAND_IN_INPUT,
    Backend,
    Batch,
    Category,
    Graph,
    NodeNames,
    Op,
    Phase,
    Tensor,
    UncountedMemory,
)
from memplan.analyze.kernels import cudnn_rnn
from memplan.errors import InputError, some
from memplan.load.capture.compiled_calls import with_compiled_calls
from memplan.load.capture.inner_memory import with_inner_memory
from memplan.load.graphdef.attributes import kept_attrs
from memplan.load.graphdef.calls import CALL_TYPES
from memplan.load.graphdef.collectives import group_size, replica_count
from memplan.load.graphdef.iterations import Iterations, with_iterations
from memplan.load.graphdef.nodes import (
    called_functions,
    control_inputs,
    data_inputs,
    functions_by_name,
    port_of,
    producer_name,
)
from memplan.load.graphdef.placement import FLOW_TYPES
from memplan.load.graphdef.provenance import (
    REARRANGING_TYPES,
    SOURCE_TYPES,
    VARIABLE_TYPES,
    WRITE_PREFIXES,
    Provenance,
    layer_of,
)
from memplan.load.graphdef.stand_ins import NOT_RUN
from memplan.load.graphdef.traced import TracedStep
from memplan.load.private import graphs as private_graphs
from memplan.topology import Topology

# Ops that run an inner graph, whose memory the step's graph does not show.
_OPAQUE_TYPES = CALL_TYPES | FLOW_TYPES | {"EagerPyFunc", "PyFunc"}


def build_graph(
    step: TracedStep,
    graph_def: Any,
    provenance: Provenance,
    shapes: dict[str, list[Any]],
    devices: Sequence[str],
    layer_names: Collection[str],
) -> Graph:
    """Makes one op for each node, in the same order."""
    traced, nodes = step.graph, graph_def.node
    functions = functions_by_name(graph_def)
    index_of = {node.name: index for index, node in enumerate(nodes)}
    by_name = {node.name: node for node in nodes}
    phases = provenance.phases(nodes)
    collectives_seen: Counter[str] = Counter()
    ops: list[Op] = []
    tensors: list[Tensor] = []

    def tensor_of(name: str) -> int:
        return ops[index_of[producer_name(name)]].outputs[port_of(name)]

    for index, node in enumerate(nodes):
        first_output = len(tensors)
        for port, spec in enumerate(shapes.get(node.name, ())):
            tensors.append(_tensor(index, node, _with_traced_shape(spec, traced, node, port), step.captured))
        if node.op == "CollectiveGatherV2":
            source, members = tensors[tensor_of(node.input[0])], group_size(node, by_name)
            if source.shape and members:  # inference leaves the first axis open
                shape = (members * source.shape[0], *source.shape[1:])
                tensors[-1] = dataclasses.replace(tensors[-1], shape=shape)
        collective = None
        if _is_collective(node, functions):
            collective = collectives_seen[node.device]
            collectives_seen[node.device] += 1
        ops.append(
            Op(
                name=node.name,
                type=node.op,
                inputs=tuple(map(tensor_of, data_inputs(node))),
                outputs=tuple(range(first_output, len(tensors))),
                after=tuple(sorted({index_of[name[1:]] for name in control_inputs(node)})),
                phase=phases[node.name],
                stateful=node.op not in SOURCE_TYPES and _must_run_once(node.op),
                clone=devices.index(node.device) if node.device in devices else 0,
                layer=layer_of(node.name, layer_names),
                collective=collective,
                attrs=kept_attrs(node, [by_name[producer_name(name)] for name in data_inputs(node)]),
            )
        )

    collection = tuple(entry.name for entry in traced.get_collection("checkpoints"))
    workers = max(replica_count(graph_def) // len(devices), 1)
    graph = Graph(
        ops=tuple(ops),
        tensors=tuple(tensors),
        fetches=tuple(map(tensor_of, step.fetches)),
        num_clones=len(devices),
        split_devices=tuple(device.rpartition("device:")[2] for device in devices if step.is_split),
        batch=Batch(topology=Topology() if step.is_split else Topology(len(devices), workers)),
        names=NodeNames(provenance.renamed(index_of), collection=collection),
    )
    graph = with_iterations(graph, Iterations(traced))
    graph = with_compiled_calls(with_inner_memory(graph, graph_def), graph_def)
    graph = cudnn_rnn.with_recurrent_memory(graph)
    backend = Backend(versions.loaded(), precision=_precision(graph))
    graph = dataclasses.replace(graph, tensors=with_optimizer_state(graph), backend=backend)
    return graph.with_warnings(*versions.untested_warnings(), *_warnings(graph))


def _must_run_once(op_type: str) -> bool:
    is_write = op_type.startswith(WRITE_PREFIXES)  # TensorFlow 1's do not count as stateful
    return is_write or op_type in _OPAQUE_TYPES or private_graphs.is_stateful(op_type)


def _is_collective(node: Any, functions: dict[str, Any]) -> bool:
    """Tells whether the node, or a function that it calls, waits for its peers on the other clones."""
    if not functions:
        return bool(node.op.startswith("Collective"))
    bodies = (functions[each.name].node_def for each in called_functions(node) if each.name in functions)
    inner = (_is_collective(other, functions) for body in bodies for other in body)
    return bool(node.op.startswith("Collective")) or any(inner)


def _with_traced_shape(spec: Any, traced: Any, node: Any, port: int) -> Any:
    """Fills in a shape that tracing knows and Grappler's inference does not, as after `set_shape`."""
    if spec.shape.is_fully_defined():
        return spec
    try:
        traced_shape = traced.get_tensor_by_name(f"{node.name}:{port}").shape
    except KeyError:
        return spec
    return tf.TensorSpec(traced_shape, spec.dtype) if traced_shape.is_compatible_with(spec.shape) else spec


def _tensor(producer: int, node: Any, spec: Any, captured: Collection[str]) -> Tensor:
    resident = None
    if node.op in VARIABLE_TYPES:
        spec = tf.TensorSpec(tf.TensorShape(node.attr["shape"].shape), node.attr["dtype"].type)
        resident = Category.WEIGHTS
    elif node.op == "Placeholder" and node.name not in captured:
        resident = Category.INPUTS
    elif node.op in SOURCE_TYPES:
        resident = Category.CONSTANTS
    shape = tuple(spec.shape.as_list()) if spec.shape.is_fully_defined() else None
    if "FusedBatchNorm" in node.op and shape is None and spec.shape.rank is None:
        shape = (0,)  # cuDNN's reserve space, which only its persistent mode takes (off by default)
    if spec.dtype == tf.variant:
        shape = None  # a list of tensors, whatever its shape says
    dtype = spec.dtype.base_dtype
    element_bytes = 0 if dtype in (tf.resource, tf.variant, tf.string) else dtype.size
    return Tensor(producer, dtype.name, element_bytes, shape, resident, node.op in VARIABLE_TYPES)


def with_optimizer_state(graph: Graph) -> tuple[Tensor, ...]:
    """Returns the tensors, with each variable that only the update touches marked as optimizer state."""

    def only_updated(index: int) -> bool:
        return {graph.ops[user].phase for user in graph.consumers[index]} == {Phase.UPDATE}

    return tuple(
        dataclasses.replace(tensor, resident=Category.OPTIMIZER_STATE)
        if tensor.is_handle and only_updated(index)
        else tensor
        for index, tensor in enumerate(graph.tensors)
    )


def _precision(graph: Graph) -> str:
    """Names the precision as a Keras policy. Data that only arrives in half precision does not count."""
    computing = (op for op in graph.ops if op.inputs and op.type not in REARRANGING_TYPES)
    computed = {graph.tensors[tensor].dtype for op in computing for tensor in op.outputs}
    stored_bytes: Counter[str] = Counter()
    for tensor in graph.tensors:
        if tensor.is_handle and "float" in tensor.dtype:
            stored_bytes[tensor.dtype] += tensor.data_bytes
    stored = max(stored_bytes, key=stored_bytes.__getitem__, default="float32")
    half = next((dtype for dtype in ("float16", "bfloat16") if dtype in computed), None)
    return f"mixed_{half}" if half and stored == "float32" else stored


def _warnings(graph: Graph) -> tuple[str, ...]:
    if unsized_inputs := [t for t in graph.unsized if graph.tensors[t].resident is Category.INPUTS]:
        raise InputError(
            f"The shape of the input {graph.tensor_name(unsized_inputs[0])} is not fully known, as in a "
            "ragged or a sparse tensor. Pad it to a dense one."
        )
    warnings: list[str] = []
    if names := [graph.tensor_name(tensor) for tensor in graph.unsized]:
        warnings.append(
            UncountedMemory(
                f"The graph does not determine the size of {some(names)}. "
                "They are not counted, so each peak is a lower bound."
            )
        )
    unrun = {op.type.removesuffix(NOT_RUN) for op in graph.ops if op.type.endswith(NOT_RUN)}
    if unrun := unrun - {STAND_IN_INPUT}:
        warnings.append(
            f"Only the outputs of {some(sorted(unrun), 6)} are counted, by the shapes that the file records."
        )
    whole = (op for op in graph.ops if op.type in _OPAQUE_TYPES)
    opaque = [op.name for op in whole if "inner_bytes" not in op.attrs or "has_uncounted_branch" in op.attrs]
    if opaque:
        warnings.append(
            UncountedMemory(
                f"Python functions, and loops and calls of unknown size, are kept whole: {some(opaque)}. "
                "Memory used inside them is not counted, so each peak is a lower bound."
            )
        )
    if recurrent := [op.name for op in graph.ops if op.type in cudnn_rnn.FORWARD_TYPES]:
        warnings.append(
            f"cuDNN decides the reserve space and the workspace of {some(recurrent)}. They are estimated, on "
            "a dry card too. A layer with use_cudnn=False needs no estimate."
        )
    return tuple(warnings)
