"""Builds an asynchronous worker's function, which reads the weights, runs the plan and sends gradients.

The worker holds a copy of every variable for the whole step, so its heap is the one that was simulated.
Large tensors cross the network one at a time, so that a server holds only one for each worker.
"""

import dataclasses
from collections.abc import Callable, Sequence
from copy import deepcopy
from typing import Any

import tensorflow as tf

from memplan.analyze.devices.heap_layout import SMALL_REQUEST_BYTES
from memplan.analyze.plans.plan import Plan
from memplan.analyze.simulate.servers import ServerLayout
from memplan.cluster.tasks import PS, Task
from memplan.load.capture.server_update import written_variables
from memplan.load.graphdef.nodes import END, control_inputs
from memplan.load.graphdef.provenance import SOURCE_TYPES
from memplan.load.private import strategies as private_strategies
from memplan.lower.dry_cards.assumptions import Assumptions
from memplan.lower.dry_cards.rewrite import for_dry_cards
from memplan.lower.in_place import write_in_place
from memplan.lower.pin import input_specs, pin, unpinned
from memplan.step import Step
from memplan.train.distributed.server import ask

WORKER_HOST = "/device:CPU:0"  # without a task, so that it is that of whichever worker gets the step
_START = "memplan_start"


def server_device(number: int) -> str:
    return f"{Task(PS, number).device_prefix}/device:CPU:0"


def remote_step(
    step: Step,
    plan: Plan,
    layout: ServerLayout,
    on_servers: Callable[[Any], Any],
    preparation: dict[str, Any],
) -> tuple[Any, Assumptions]:
    """Builds a function that takes a flat batch, and returns the scalars and each task's `peak`.

    `on_servers` gives the variable that stands for a handle of the chief's model.
    """
    update, traced = step.update, step.function.graph
    assert update is not None
    device = "/device:GPU:0" if step.graph.backend.gpu else WORKER_HOST
    moved = _placed(step, [device if "GPU" in node.device else WORKER_HOST for node in step.graph_def.node])
    worker_graph = pin(moved, plan.prediction.order.tolist()) if plan.is_pinned else unpinned(moved)
    step.edit(worker_graph)
    if plan.is_pinned:
        write_in_place(worker_graph, step.graph)
    assumptions = for_dry_cards(worker_graph, step.graph)
    server_devices = [server_device(op.clone) for op in layout.graph.ops]
    servers_graph = pin(_placed(update, server_devices), layout.order)
    arguments = traced.inputs[: len(traced.inputs) - len(traced.internal_captures)]
    handles = step.variable_handles

    def run(*batch: Any) -> tuple[dict[str, Any], list[Any]]:
        prepared = ask(WORKER_HOST, "prepare", **preparation)
        held = _copies({name: on_servers(handle) for name, handle in handles.items()}, device, prepared)
        given = {inner.op.name: outer for outer, inner in traced.captures if inner.op.name not in handles}
        given |= {inner.op.name: tensor for inner, tensor in zip(arguments, batch, strict=True)}
        with tf.device(device):
            held |= {name: tf.identity(tensor) for name, tensor in given.items()}
        end, *outputs = _import(worker_graph, held, list(held.values()), traced.outputs, "")

        scalars, _ = step.function.structured_outputs
        with tf.device(device), tf.control_dependencies([end]):
            released = {name: tf.identity(tensor) for name, tensor in held.items()}
            sent = [tf.identity(gradient) for gradient in outputs[len(scalars) :]]
            for name in written_variables(step.graph):
                dtype = on_servers(handles[name]).dtype
                sent.append(tf.raw_ops.ReadVariableOp(resource=held[name], dtype=dtype))
        updated = _update(update, servers_graph, sent, on_servers, list(released.values()), device)
        with tf.control_dependencies([updated]):
            tasks = [WORKER_HOST, *map(server_device, range(layout.graph.num_clones))]
            return tf.nest.pack_sequence_as(scalars, outputs[: len(scalars)]), [ask(t, "peak") for t in tasks]

    return tf.compat.v1.wrap_function(run, input_specs(arguments)), assumptions


def _placed(step: Step, devices: Sequence[str]) -> Step:
    graph_def = deepcopy(step.graph_def)
    for node, device in zip(graph_def.node, devices, strict=True):
        node.device = device
    return dataclasses.replace(step, graph_def=graph_def)


def _is_large(shape: Any, dtype: Any) -> bool:
    elements = tf.TensorShape(shape).num_elements()
    return elements is None or elements * tf.as_dtype(dtype).size > SMALL_REQUEST_BYTES


def _copies(variables: dict[str, Any], device: str, after: Any) -> dict[str, Any]:
    """Copies the variables to the worker, and returns handles that keep the copies alive while in use."""
    copies = {}
    latest: dict[str, Any] = {}  # by server
    for name, variable in variables.items():
        is_large = _is_large(variable.shape, variable.dtype)
        waits_for = latest.get(variable.device, after) if is_large else after
        with tf.device(variable.device), tf.control_dependencies([waits_for]):
            value = tf.raw_ops.ReadVariableOp(resource=variable.handle, dtype=variable.dtype)
        with tf.device(device):
            handle = private_strategies.anonymous_variable(variable.shape, variable.dtype)
            with tf.control_dependencies([tf.raw_ops.AssignVariableOp(resource=handle, value=value)]):
                copies[name] = tf.identity(handle)
        if is_large:
            latest[variable.device] = copies[name]
    return copies


def _update(
    update: Step,
    graph_def: Any,
    sent: Sequence[Any],
    on_servers: Callable[[Any], Any],
    after: Sequence[Any],
    worker: str,
) -> Any:
    traced, handles = update.function.graph, update.variable_handles
    arriving = {inner.op.name: tensor for inner, tensor in zip(traced.inputs, sent, strict=False)}
    inputs = {inner.op.name: outer for outer, inner in traced.captures}
    inputs |= {name: on_servers(handle).handle for name, handle in handles.items()}
    latest: dict[str, str] = {}
    for node in list(graph_def.node):
        if node.name in arriving:  # it leaves the worker once its server has done with the one before
            tensor, source = arriving[node.name], graph_def.node.add()
            source.CopyFrom(node)
            source.name = f"{node.name}/sent"
            inputs[source.name] = tensor
            waits = _is_large(tensor.shape, tensor.dtype) and node.device in latest
            node.input[:] = [source.name, *([f"^{latest[node.device]}"] if waits else [])]
            node.op, node.device = "Identity", worker
            node.attr.clear()
            node.attr["T"].type = tensor.dtype.as_datatype_enum
        elif node.op not in SOURCE_TYPES:
            latest[node.device] = node.name
    return _import(graph_def, inputs, after, [], "update")[0]


def _import(
    graph_def: Any, inputs: dict[str, Any], after: Sequence[Any], outputs: Sequence[Any], scope: str
) -> list[Any]:
    """Imports a graph so that nothing in it runs before `after`, and returns its `END` and its outputs."""
    with tf.device(WORKER_HOST), tf.control_dependencies(after):
        start = tf.constant(True, name=f"{_START}_of_{scope}")
    for node in graph_def.node:
        if node.op not in SOURCE_TYPES and not control_inputs(node):
            node.input.append(f"^{_START}")
    graph_def.node.add(name=_START, op="NoOp")
    input_map = {f"{name}:0": tf.convert_to_tensor(tensor) for name, tensor in inputs.items()}
    names = [f"{END}:0", *(tensor.name for tensor in outputs)]
    return list(tf.graph_util.import_graph_def(graph_def, input_map | {f"^{_START}": start}, names, scope))
