"""Wraps the private interfaces of TensorFlow's graphs, functions and files."""

import contextlib
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import tensorflow as tf
from tensorflow.core.framework import full_type_pb2, types_pb2, variable_pb2
from tensorflow.core.protobuf import (
    device_properties_pb2,
    meta_graph_pb2,
    saved_model_pb2,
    trackable_object_graph_pb2,
)
from tensorflow.python.eager import context, record
from tensorflow.python.eager.polymorphic_function import function_type_utils
from tensorflow.python.framework import kernels, op_def_registry, ops
from tensorflow.python.grappler import cluster, item, tf_optimizer
from tensorflow.python.ops import handle_data_util
from tensorflow.tsl.profiler.protobuf import xplane_pb2

from memplan.load.private.members import member


def run_grappler(
    graph_def: Any, keep: Sequence[str], config: Any, devices: Sequence[str], capability: float | None = None
) -> Any:
    """Returns the graph as Grappler rewrites it for these devices, present or not. Nodes in `keep` stay."""
    meta_graph = meta_graph_pb2.MetaGraphDef(graph_def=graph_def)
    meta_graph.collection_def["train_op"].node_list.value.extend(keep)
    # Grappler would allocate a feed for each input, with 1 for an open size. It trusts no feed's shape.
    inputs = {node.name: node for node in graph_def.node if node.op == "Placeholder" and "shape" in node.attr}
    for node in (node for node in meta_graph.graph_def.node if node.name in inputs):
        for axis in node.attr["shape"].shape.dim:
            axis.size = -1
    named_devices = [device_properties_pb2.NamedDevice(name=device) for device in devices]
    for named in named_devices:
        named.properties.type = tf.DeviceSpec.from_string(named.name).device_type
        if named.properties.type == "GPU":
            named.properties.environment["architecture"] = str(capability)
    virtual_cluster = cluster.Cluster(devices=named_devices)
    try:
        optimized = tf_optimizer.OptimizeGraph(config, meta_graph, verbose=False, cluster=virtual_cluster)
    finally:
        virtual_cluster.Shutdown()
    for node in (node for node in optimized.node if node.name in inputs):
        node.attr["shape"].CopyFrom(inputs[node.name].attr["shape"])
    return optimized


@cache
def gpu_kernels(op_type: str) -> list[Any]:
    """Returns the op's GPU kernels, best first. A CUDA build lists them on any machine."""
    registered = kernels.get_registered_kernels_for_op(op_type).kernel
    usable = (each for each in registered if each.device_type in ("GPU", "DEFAULT") and not each.label)
    return sorted(usable, key=lambda kernel: (kernel.device_type != "GPU", -kernel.priority))


def op_definition(op_type: str) -> Any | None:
    return op_def_registry.get(op_type)


def function_definition(name: str) -> Any | None:
    """Returns the FunctionDef of a function that this process knows, or None."""
    return context.context().get_function_def(name) if context.context().has_function(name) else None


def infer_shapes(graph_def: Any) -> dict[str, list[Any]]:
    """Returns a TensorSpec for each output of each node, from Grappler's static inference."""
    meta_graph = meta_graph_pb2.MetaGraphDef(graph_def=graph_def)
    for node in meta_graph.graph_def.node:
        if node.op == "Placeholder":  # inference trusts no feed's shape, and this op has the same attributes
            node.op = "InfeedDequeue"
    meta_graph.collection_def["train_op"].node_list.value.extend(node.name for node in graph_def.node)
    return {
        name: [tf.TensorSpec(_known_dimensions(output.shape), output.dtype) for output in outputs]
        for name, outputs in item.Item(meta_graph).GetOpProperties().items()
    }


def _known_dimensions(shape: Any) -> list[int | None] | None:
    # Inference numbers its symbolic dimensions -2, -3 and so on.
    return None if shape.unknown_rank else [dim.size if dim.size >= 0 else None for dim in shape.dim]


def runtime_config() -> Any:
    """Returns a copy of the ConfigProto under which this process runs functions."""
    return context.context().config


@contextlib.contextmanager
def grappler_off() -> Iterator[None]:
    """Turns Grappler off for the functions that this thread calls within the block."""
    runtime = context.context()
    previous = member(runtime, "function_call_options")
    config = tf.compat.v1.ConfigProto.FromString(previous.config_proto_serialized)
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    runtime.function_call_options = context.FunctionCallOptions(previous.executor_type, config)
    try:
        yield
    finally:
        runtime.function_call_options = previous


def is_stateful(op_type: str) -> bool:
    definition = op_definition(op_type)
    return definition is None or bool(definition.is_stateful)


def gradient_function(op: Any) -> Any | None:
    """Returns the op's gradient function, or None if it has none by design. Otherwise raises LookupError."""
    return ops.get_gradient_function(op)


def record_on_tape(op_type: str, outputs: Sequence[Any], inputs: Sequence[Any], backward: Any) -> None:
    record.record_operation(op_type, list(outputs), list(inputs), backward)


def variable_spec(handle: Any) -> Any | None:
    """Returns the shape and dtype behind a resource handle, or None if it is not a variable's."""
    data = handle_data_util.get_resource_handle_data(handle)
    if not data.is_set or len(data.shape_and_type) != 1:
        return None
    return tf.TensorSpec(tf.TensorShape(data.shape_and_type[0].shape), data.shape_and_type[0].dtype)


def flat_arguments(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """Returns the tensors that a concrete function's graph takes for this call, captured ones last."""
    bound = function_type_utils.canonicalize_function_inputs(args, kwargs, function.function_type)
    return [*function.function_type.unpack_inputs(bound), *function.captured_inputs]


def structured_outputs(function: Any, tensors: Sequence[Any]) -> Any:
    return function.function_type.pack_output(list(tensors))


def parse_variable(data: bytes) -> Any:
    return variable_pb2.VariableDef.FromString(data)


def new_saved_model() -> Any:
    return saved_model_pb2.SavedModel()


def root_object_metadata(saved_model: bytes) -> str:
    meta_graph = saved_model_pb2.SavedModel.FromString(saved_model).meta_graphs[0]
    return str(meta_graph.object_graph_def.nodes[0].user_object.metadata)


def checkpoint_objects(reader: Any) -> Any:
    serialised = reader.get_tensor("_CHECKPOINTABLE_OBJECT_GRAPH")
    return trackable_object_graph_pb2.TrackableObjectGraph.FromString(serialised).nodes


def type_names() -> set[str]:
    """Returns the names of all types, as a text GraphDef spells them."""
    return {*types_pb2.DataType.keys(), *full_type_pb2.FullTypeId.keys()}


def parse_profile(data: bytes) -> Any:
    return xplane_pb2.XSpace.FromString(data)
