"""Turns a traced function into the `Step` that is planned and run."""

import contextlib
import dataclasses
import hashlib
import re
from collections.abc import Collection, Sequence
from copy import deepcopy
from typing import Any

import tensorflow as tf

from memplan.analyze.devices.heap_layout import SMALL_REQUEST_BYTES
from memplan.analyze.graph.records import Graph, SmallerGraph
from memplan.errors import InputError
from memplan.load.capture import open_sizes
from memplan.load.capture.devices import is_split
from memplan.load.capture.grappler import run_grappler_once
from memplan.load.capture.partial_sums import with_partial_sums
from memplan.load.capture.records import build_graph
from memplan.load.graphdef import collectives, gpu, stand_ins
from memplan.load.graphdef.nodes import add_node, data_inputs, producer_name
from memplan.load.graphdef.placement import lower_where_clones_meet, lower_where_the_host_is_needed
from memplan.load.graphdef.provenance import Provenance
from memplan.load.graphdef.traced import TracedStep, from_function
from memplan.load.model.size_limit import check_ops
from memplan.load.private import graphs as private_graphs
from memplan.load.private import xla as private_xla
from memplan.step import Shapes, Step

LAYER_NAMES = "memplan_layer_names"  # the collection in which a trace may list sets of them


def capture_step(
    function: Any,
    devices: Sequence[str],
    layer_names: Collection[str] = (),
    slot_handles: Sequence[Any] = (),
    imagined_capability: float | None = None,
    replaces_gpus: bool = False,
    input_shapes: Shapes = (),
    seen_shapes: Shapes = (),
    shares_plan: bool = False,
) -> Step:
    """Captures a concrete function, given the full device name of each clone.

    The optimizer variables in `slot_handles` are updated in place. With `replaces_gpus`, the imagined GPUs
    stand in for real ones too. If inputs were traced with open sizes, the step's `Graph` is for their
    `input_shapes`, and its GraphDef runs any. `seen_shapes` are smaller ones that the step is known to take,
    and make its plan cover all below the largest. With `shares_plan`, all workers will run one order.
    """
    check_ops(function.graph)
    layer_names = layer_names or set().union(*function.graph.get_collection(LAYER_NAMES))
    slot_ids = {id(handle) for handle in slot_handles}
    slots = {inner.op.name for outer, inner in function.graph.captures if id(outer) in slot_ids}
    traced, xla = from_function(function), private_xla.is_compiled(function)
    is_apart = not shares_plan and collectives.replica_count(traced.graph_def) > len(devices)
    traced = dataclasses.replace(traced, is_split=is_split(function, devices), is_planned_apart=is_apart)
    graph_def, graph = optimized_step(
        traced, devices, imagined_capability, layer_names, slots, xla, replaces_gpus, input_shapes
    )
    step = Step(graph, function, graph_def, input_shapes=input_shapes)
    if not seen_shapes or xla:  # XLA takes its memory in one piece, which leaves no gaps
        return step
    smaller = (_smaller_graph(step, devices, seen_shapes, is_batch) for is_batch in (False, True))
    return dataclasses.replace(step, graph=dataclasses.replace(graph, smaller=tuple(filter(None, smaller))))


def _smaller_graph(step: Step, devices: Sequence[str], seen: Shapes, is_batch: bool) -> SmallerGraph | None:
    """Halves the open batch axes or all other open axes, or else gives them the sizes that were seen."""
    traced, largest = open_sizes.open_inputs(step.function.graph), step.input_shapes
    for other in (tuple(tuple(-(-size // 2) for size in shape) for shape in largest), seen):
        shapes = [list(shape) for shape in largest]
        changed = [
            (part, axis)
            for part, tensor in enumerate(traced)
            for axis, size in enumerate(tensor.shape)
            if size is None and (axis == 0) == is_batch and 0 < other[part][axis] < largest[part][axis]
        ]
        for part, axis in changed:
            shapes[part][axis] = other[part][axis]
        for part, axis in changed[:1]:
            with contextlib.suppress(InputError):  # as when labels must be one shorter than the inputs
                graph = resized(step, devices, tuple(map(tuple, shapes)))
                return SmallerGraph(graph, shapes[part][axis], largest[part][axis])
    return None


def resized(step: Step, devices: Sequence[str], input_shapes: Shapes) -> Graph:
    """Returns the same ops as an open step's `Graph` has, with the tensors for other input shapes."""
    traced, graph_def = from_function(step.function), deepcopy(step.graph_def)
    traced = dataclasses.replace(traced, is_split=bool(step.graph.split_devices))
    shapes, values = open_sizes.infer_for_inputs(graph_def, traced.graph, input_shapes)
    graph = build_graph(traced, graph_def, Provenance(traced.graph), shapes, devices, ())
    graph = open_sizes.with_computed_constants(graph, values)
    if step.graph.backend.gpu and not step.graph.backend.xla:
        graph = gpu.with_host_tensors(graph, graph_def.node)
    return dataclasses.replace(graph, backend=step.graph.backend)


def optimized_step(
    traced: TracedStep,
    devices: Sequence[str],
    imagined_capability: float | None,
    layer_names: Collection[str] = (),
    slots: Collection[str] = (),
    xla: bool = False,
    replaces_gpus: bool = False,
    input_shapes: Shapes = (),
) -> tuple[Any, Graph]:
    """Runs Grappler on a traced step, and returns the resulting GraphDef and its `Graph`.

    With `imagined_capability`, CPUs stand for GPUs of that compute capability, and the result cannot run.
    """
    is_real = "GPU" in devices[0] and not replaces_gpus
    capability = imagined_capability = None if is_real else imagined_capability
    if imagined_capability is not None:
        devices = gpu.move_to_gpus(traced.graph_def, devices)
    elif "GPU" in devices[0]:
        capability = gpu.local_capability(devices[0])
    graph_def = run_grappler_once(traced, devices, capability, xla)
    _assign_in_place(graph_def, () if xla else slots)

    provenance = Provenance(traced.graph)
    ordered = tf.compat.v1.GraphDef(library=graph_def.library, versions=graph_def.versions)
    ordered.node.extend(provenance.in_program_order(graph_def.node))
    if input_shapes:
        ordered = open_sizes.reading_shapes_early(ordered)
        shapes, values = open_sizes.infer_for_inputs(ordered, traced.graph, input_shapes)
    else:
        shapes, values = private_graphs.infer_shapes(ordered), {}
    if not xla:  # it splits and fuses sums itself
        ordered = with_partial_sums(ordered, shapes)
    lower_where_clones_meet(ordered, devices)
    # XLA has every tensor on the card, and copies its arguments there.
    has_host_tensors = capability is not None and not xla
    if has_host_tensors and gpu.lists_kernels():
        lower_where_the_host_is_needed(ordered)
        gpu.leave_text_uncounted(ordered, shapes)
        ordered = gpu.with_uploads(ordered, shapes, traced.is_split)
    stand_ins.reveal(ordered)
    graph = build_graph(traced, ordered, provenance, shapes, devices, layer_names)
    if input_shapes:
        graph = open_sizes.with_computed_constants(graph, values)
    if imagined_capability is not None:
        graph = graph.with_warnings(*gpu.absence_warnings(ordered))
    if has_host_tensors:
        graph = gpu.with_host_tensors(graph, ordered.node)
    backend = dataclasses.replace(graph.backend, xla=xla, program_digest=_digest(ordered) if xla else "")
    if capability is not None:
        kind = "a GPU" if imagined_capability is None else "an absent GPU"
        backend = dataclasses.replace(backend, gpu=f"{kind} of compute capability {capability}")
    return ordered, dataclasses.replace(graph, backend=backend)


def _digest(graph_def: Any) -> str:
    """Leaves out the number that ends a function's name, which differs from process to process."""
    functions = graph_def.library.function
    names = re.compile(b"|".join(re.escape(each.signature.name.encode()) for each in functions) or b"^")
    texts = (each.SerializeToString(deterministic=True) for each in (*graph_def.node, *functions))
    unnumbered = (names.sub(lambda name: name[0].rstrip(b"0123456789"), text) for text in texts)
    return hashlib.sha256(b"".join(sorted(unnumbered))).hexdigest()


def _assign_in_place(graph_def: Any, slots: Collection[str]) -> None:
    """Turns `slot = value` into `slot += -slot; slot += value`, which is exact.

    An assignment hands the variable a buffer from the middle of the heap, so momentum would
    fragment the heap differently on every step.
    """
    nodes = {node.name: node for node in graph_def.node}
    for assign in [node for node in graph_def.node if node.op == "AssignVariableOp"]:
        handle, value = data_inputs(assign)
        if handle not in slots:
            continue
        dtype = tf.as_dtype(assign.attr["dtype"].type)
        elements = tf.TensorShape(nodes[handle].attr["shape"].shape).num_elements()
        if not dtype.is_floating or elements * dtype.size <= SMALL_REQUEST_BYTES:
            continue
        controls = [*assign.input[2:], f"^{producer_name(value)}"]
        name, device = assign.name, assign.device
        old = add_node(graph_def, f"{name}/old", "ReadVariableOp", [handle, *controls], device, dtype=dtype)
        inputs = [handle, add_node(graph_def, f"{name}/negated", "Neg", [old], device, T=dtype)]
        cleared = add_node(graph_def, f"{name}/cleared", "AssignAddVariableOp", inputs, device, dtype=dtype)
        assign.op = "AssignAddVariableOp"
        assign.attr.pop("validate_shape", None)
        assign.input.append(f"^{cleared}")
