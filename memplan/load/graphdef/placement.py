"""Decides where each node runs, and which tensors of a node on a GPU lie in the host's memory."""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import tensorflow as tf

from memplan.load.graphdef.calls import CALL_TYPES
from memplan.load.graphdef.nodes import (
    called_functions,
    data_inputs,
    functions_by_name,
    producer_name,
    tensor_count,
)
from memplan.load.private import graphs as private_graphs

BRANCHING_TYPES = frozenset({"If", "StatelessIf", "Case", "StatelessCase"})
LOOP_TYPES = frozenset({"While", "StatelessWhile"})
FLOW_TYPES = BRANCHING_TYPES | LOOP_TYPES
# These have no kernel of their own to say so, but they keep int32 on the host.
_INT32_ON_HOST = FLOW_TYPES | CALL_TYPES | {"Placeholder", "IteratorGetNext", "IdentityN"}


class Operand(NamedTuple):
    """One of a node's inputs or outputs."""

    argument: str  # its name in the op's definition
    dtype: Any
    on_host: bool


_OPERANDS: dict[tuple[Any, ...], tuple[list[Operand], list[Operand]]] = {}  # a step has few kinds of node


def host_of(device: str) -> str:
    """Returns the name of the CPU in the same task as the device."""
    return str(tf.DeviceSpec.from_string(device).replace(device_type="CPU", device_index=0).to_string())


def place(graph_def: Any, clones: Sequence[str]) -> None:
    """Gives a node that names no device its first input's clone, else its reader's, else the first clone.

    As in TensorFlow, a node is on the host only if it says so or uses a variable or a table that is there.
    """
    parse = tf.DeviceSpec.from_string
    default = parse(clones[0])
    given = {node.device for node in graph_def.node if node.device}
    full_names = {name: default.make_merged_spec(parse(name)).to_string() for name in given}
    nodes = {node.name: node for node in graph_def.node}
    for node in graph_def.node:
        node.device = full_names.get(node.device, "")
    for node in graph_def.node:
        sources = [nodes[producer_name(name)].device for name in data_inputs(node)]
        if any(device and device not in clones for device in sources):
            node.device = _resource_device(node, sources, clones) or node.device
        node.device = node.device or next((device for device in sources if device in clones), "")
    read_on_host: dict[str, str] = {}  # a constant that only the host reads stays there
    for node in reversed(graph_def.node):
        node.device = node.device or read_on_host.get(node.name, clones[0])
        for source in (nodes[producer_name(name)] for name in data_inputs(node)):
            if node.device in clones:
                source.device = source.device or node.device
            elif source.op == "Const":
                read_on_host[source.name] = node.device


def _resource_device(node: Any, sources: Sequence[str], clones: Sequence[str]) -> str | None:
    """Returns the host's device if the node uses a handle there. A function's nodes are placed one by one."""
    if node.op in FLOW_TYPES | CALL_TYPES:
        return None
    handles = (d for d, x in zip(sources, operands(node)[0], strict=False) if x.dtype == tf.resource)
    return next((device for device in handles if device and device not in clones), None)


def lower_where_the_host_is_needed(graph_def: Any) -> None:
    """Lowers each loop or conditional that needs the host to Switch and Merge. Whole, it has one device."""
    functions = functions_by_name(graph_def)
    on_host = {node.name for node in graph_def.node if "CPU" in node.device}
    for node in graph_def.node:
        if node.op not in FLOW_TYPES or "GPU" not in node.device:
            continue
        inputs = zip(data_inputs(node), operands(node)[0], strict=True)
        handles = (producer_name(name) for name, operand in inputs if operand.dtype == tf.resource)
        if not on_host.isdisjoint(handles) or not all(map(runs_on_gpu, inner_nodes(node, functions))):
            node.attr["_lower_using_switch_merge"].b = True
            if node.op in LOOP_TYPES:
                node.attr["parallel_iterations"].i = 1  # as it was predicted


def lower_where_clones_meet(graph_def: Any, clones: Sequence[str]) -> None:
    """Lowers each conditional that uses several clones' variables, as for an optimizer's moving average."""
    device_of = {node.name: node.device for node in graph_def.node}
    for node in (node for node in graph_def.node if node.op in BRANCHING_TYPES):
        inputs = zip(data_inputs(node), operands(node)[0], strict=True)
        devices = {device_of[producer_name(name)] for name, each in inputs if each.dtype == tf.resource}
        if len(devices.intersection(clones)) > 1:
            node.attr["_lower_using_switch_merge"].b = True


def inner_nodes(node: Any, functions: dict[str, Any]) -> Iterator[Any]:
    """Yields the nodes of the functions that the node calls, at any depth."""
    for name in (node.op, *(called.name for called in called_functions(node))):
        for inner in functions[name].node_def if name in functions else ():
            yield inner
            yield from inner_nodes(inner, functions)


def runs_on_gpu(node: Any) -> bool:
    """Tells whether the node runs on a GPU if there is one. An unregistered op is assumed to."""
    has_kernel = node.op in _INT32_ON_HOST or private_graphs.op_definition(node.op) is None
    return "CPU" not in node.device and (has_kernel or _gpu_kernel(node) is not None)


def operands(node: Any) -> tuple[list[Operand], list[Operand]]:
    """Describes the node's inputs and outputs on a machine with a GPU. An unregistered op has none."""
    values = [node.attr.get(name) for name in _typing_attributes(node.op)]
    key = node.op, "CPU" in node.device, *(each and each.SerializeToString() for each in values)
    if key not in _OPERANDS:
        _OPERANDS[key] = _operands(node)
    return _OPERANDS[key]


@cache
def _typing_attributes(op_type: str) -> list[str]:
    """Names the attributes that choose an op's kernel, and the number and types of its operands."""
    if (definition := private_graphs.op_definition(op_type)) is None:
        return []
    counts = {each.number_attr for each in (*definition.input_arg, *definition.output_arg)}
    return [each.name for each in definition.attr if "type" in each.type or each.name in counts]


def _operands(node: Any) -> tuple[list[Operand], list[Operand]]:
    definition = private_graphs.op_definition(node.op)
    if definition is None:
        return [], []
    kernel, is_on_host = _gpu_kernel(node), not runs_on_gpu(node)

    def operand(argument: Any, dtype: Any) -> Operand:
        is_listed = kernel is not None and argument.name in kernel.host_memory_arg
        is_int32 = node.op in _INT32_ON_HOST and dtype == tf.int32
        return Operand(argument.name, dtype, is_on_host or is_listed or is_int32)

    inputs, outputs = (
        [operand(each, dtype) for each in arguments for dtype in _dtypes(each, node, definition)]
        for arguments in (definition.input_arg, definition.output_arg)
    )
    return inputs, outputs


def _attribute(node: Any, name: str, definition: Any) -> Any:
    if name in node.attr:
        return node.attr[name]
    return next(attr.default_value for attr in definition.attr if attr.name == name)


def _dtypes(argument: Any, node: Any, definition: Any) -> list[Any]:
    if argument.type_list_attr:
        return list(map(tf.as_dtype, _attribute(node, argument.type_list_attr, definition).list.type))
    dtype = _attribute(node, argument.type_attr, definition).type if argument.type_attr else argument.type
    return [tf.as_dtype(dtype)] * tensor_count(argument, node.attr)


def _gpu_kernel(node: Any) -> Any | None:
    definition = private_graphs.op_definition(node.op)

    def accepts(constraint: Any) -> bool:
        value = _attribute(node, constraint.name, definition)
        types = [value.type] if value.WhichOneof("value") == "type" else value.list.type
        return set(types) <= set(constraint.allowed_values.list.type)

    kernels = private_graphs.gpu_kernels(node.op) if definition is not None else ()
    return next((kernel for kernel in kernels if all(map(accepts, kernel.constraint))), None)
