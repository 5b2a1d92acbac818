"""Rewrites a step's graph into a plan's order, and pins that order with control edges."""

import contextlib
from collections import defaultdict
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from itertools import groupby
from typing import Any

import tensorflow as tf

from memplan.analyze.devices.heap_layout import SMALL_REQUEST_BYTES
from memplan.analyze.graph.records import Graph
from memplan.analyze.graph.validator import validate_order
from memplan.analyze.simulate.overlap import LANES, NO_OVERLAP, Overlap
from memplan.load.graphdef import collectives
from memplan.load.graphdef.nodes import END, data_inputs, import_nodes, producer_name
from memplan.load.graphdef.placement import host_of, place
from memplan.load.graphdef.traced import from_function
from memplan.load.private import graphs as private_graphs
from memplan.load.private import xla as private_xla
from memplan.lower.dry_cards.rewrite import for_dry_cards
from memplan.lower.host_copies import HostCopies
from memplan.lower.in_place import write_in_place
from memplan.lower.inner_order import pin_inner_ops
from memplan.step import Step


class ImportedStep:
    """Runs a rewritten GraphDef. It takes and returns what the traced function does."""

    def __init__(self, step: Step, graph_def: Any, is_optimized: bool = True) -> None:
        self._traced, self._is_optimized = step.function, is_optimized
        step.edit(graph_def)
        self.assumptions = for_dry_cards(graph_def, step.graph)
        # Where auto-clustering is on, XLA would compile parts of the step and choose their order itself.
        for node in graph_def.node:
            if is_optimized and not private_xla.must_compile(node):
                node.attr["_XlaCompile"].b = False
        self._function = tf.compat.v1.wrap_function(
            lambda *inputs: import_step(graph_def, step, inputs, {}), input_specs(step.function.inputs)
        )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        inputs = private_graphs.flat_arguments(self._traced, args, kwargs)
        # Grappler would merge the reruns with their originals.
        with private_graphs.grappler_off() if self._is_optimized else contextlib.nullcontext():
            outputs = self._function(*inputs)
        return private_graphs.structured_outputs(self._traced, outputs[:-1])


class PinnedStep(ImportedStep):
    def __init__(self, step: Step, order: Sequence[int], overlap: Overlap = NO_OVERLAP) -> None:
        validate_order(step.graph, order)
        step = replace(step, final_edits=(*step.final_edits, write_in_place))
        super().__init__(step, pin(step, order, overlap))


def pin(step: Step, order: Sequence[int], overlap: Overlap = NO_OVERLAP) -> Any:
    """Returns a GraphDef in which each entry of `order` is a node that waits for the last on its allocator.

    A stretch of `overlap` waits only for the stretches well before it. Its all-reduces hold up only their
    readers and the next collective.
    """
    graph, nodes = step.graph, step.graph_def.node
    pinned = tf.compat.v1.GraphDef(library=step.graph_def.library, versions=step.graph_def.versions)
    latest: dict[str, str] = {}
    previous: dict[str, list[str]] = {}
    ends: list[list[str]] = []  # of the pinned part, and then of each stretch
    under_way: list[str] = []  # the members of an overlapping all-reduce
    reads = _VariableReads(graph)
    handles = {node.device: node.name for node in nodes if node.op == "VarHandleOp"}

    host_copies = HostCopies(step, pinned)

    def copy(index: int) -> Any:
        original = nodes[index]
        node = pinned.node.add()
        node.CopyFrom(original)
        is_rerun = original.name in latest
        if is_rerun:
            node.name = f"{original.name}/rerun_{len(pinned.node)}"
        sources = data_inputs(original)
        node.input[:] = [latest[producer_name(name)] + "".join(name.partition(":")[1:]) for name in sources]
        host_copies.redirect(graph.ops[index], node)
        if sources and all(nodes[graph.tensors[t].producer].op == "Const" for t in graph.ops[index].inputs):
            dtypes = [tf.as_dtype(graph.tensors[tensor].dtype) for tensor in graph.ops[index].inputs]
            if node.device in handles:
                _keep_from_folding(pinned, node, dtypes, handles[node.device])
        if not is_rerun:
            earlier = (nodes[op] for op in graph.ops[index].after)
            node.input.extend(
                f"^{other.name}"
                for other in earlier
                if ends or other.device != node.device or other.op.startswith("Collective")
            )
        readers = reads.note(index, node.name)
        node.input.extend(f"^{name}" for name in readers if ends)
        latest[original.name] = node.name
        return node

    # The members of a collective wait for each other, so they start together.
    for _, runs in groupby(enumerate(order), lambda run: _launch_key(graph.ops[run[1]].collective, run[0])):
        started: dict[str, list[str]] = {}
        collective = None
        for position, index in runs:
            if position in overlap.stretches:
                ((chain, last),) = previous.items()
                ends.append(last)
                behind = ends[max(len(ends) - 2 * LANES + 1, 0) : max(len(ends) - LANES + 1, 1)]
                previous[chain] = list(dict.fromkeys(name for names in behind for name in names))
            if index >= len(nodes):
                chain = _chain(graph, host_copies.device_of(graph.ops[index]))
                started[chain] = [f"^{host_copies.add(graph.ops[index], previous[chain])}"]
                continue
            node, collective = copy(index), graph.ops[index].collective
            node.input.extend(() if collective is None else under_way)
            if not graph.is_source(index):
                chain = _chain(graph, host_copies.device_in_order(graph.ops[index], node))
                _hold_uploads_back(pinned, node, step, index, previous.get(chain, ()))
                node.input.extend(previous.get(chain, ()))
                started.setdefault(chain, []).append(f"^{host_copies.end_of(graph.ops[index], node)}")
        if collective in overlap.all_reduces:
            under_way = [name for names in started.values() for name in names]
        else:
            previous |= started

    pin_inner_ops(pinned)
    return finish(pinned, sorted({name for last in (*previous.values(), *ends, under_way) for name in last}))


def unpinned(step: Step) -> Any:
    """Returns a GraphDef that is used like that of `pin`, but whose order is left to TensorFlow."""
    waits = [f"^{op.name}" for i, op in enumerate(step.graph.ops) if not step.graph.is_source(i)]
    graph_def = deepcopy(step.graph_def)
    collectives.chain(graph_def)
    return finish(graph_def, waits)


def as_traced(step: Step) -> Any:
    """Returns a GraphDef that is used like that of `pin`, but that Grappler has not optimized."""
    graph_def = from_function(step.function).graph_def
    place(graph_def, sorted({node.device for node in step.graph_def.node if "GPU" in node.device}))
    return finish(graph_def, sorted(f"^{op.name}" for op in step.function.graph.control_outputs))


def finish(graph_def: Any, waits: Sequence[str]) -> Any:
    """Turns the variable handles into placeholders, and adds the `END` node, which runs after `waits`."""
    for node in graph_def.node:
        if node.op == "VarHandleOp":
            node.op = "Placeholder"
            node.attr.clear()
            node.attr["dtype"].type = tf.resource.as_datatype_enum
    end = graph_def.node.add(name=END, op="Const", input=waits)
    end.attr["dtype"].type = tf.bool.as_datatype_enum
    end.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(True))
    return graph_def


def import_step(graph_def: Any, step: Step, inputs: Sequence[Any], extra_inputs: dict[str, Any]) -> list[Any]:
    """Imports a rewritten step into the graph being traced, and returns its outputs followed by `END`."""
    input_map = {old.name: new for old, new in zip(step.function.inputs, inputs, strict=True)}
    outputs = [*(tensor.name for tensor in step.function.graph.outputs), f"{END}:0"]
    return import_nodes(graph_def, extra_inputs | input_map, outputs)


def input_specs(tensors: Sequence[Any]) -> list[Any]:
    return [tf.TensorSpec(t.shape, t.dtype, f"memplan_input_{at}") for at, t in enumerate(tensors)]


class _VariableReads:
    """Tracks each variable's readers, since an update that overtook one would copy the variable."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._handle_of: dict[int, int] = {}  # for each tensor that may share a variable's buffer
        self._readers: dict[int, list[str]] = defaultdict(list)

    def note(self, index: int, name: str) -> list[str]:
        """Records a run, and returns the earlier runs that it must not overtake."""
        op, sizes_bytes = self._graph.ops[index], self._graph.sizes_bytes
        if op.type == "ReadVariableOp":
            self._handle_of[op.outputs[0]] = op.inputs[0]
            return []
        for tensor in filter(self._handle_of.__contains__, op.inputs):
            handle = self._handle_of[tensor]
            self._readers[handle].append(name)
            self._handle_of |= {out: handle for out in op.outputs if sizes_bytes[out] == sizes_bytes[tensor]}
        return [reader for tensor in op.inputs for reader in self._readers.pop(tensor, ()) if reader != name]


def _launch_key(collective: int | None, position: int) -> tuple[str, int]:
    return ("run", position) if collective is None else ("collective", collective)


def _chain(graph: Graph, device: str) -> str:
    """Names the devices whose ops run in turn: logical CPUs, which share an allocator, or a split model's."""
    return device.rpartition(":")[0] if "CPU" in device or graph.split_devices else device


def _hold_uploads_back(pinned: Any, node: Any, step: Step, index: int, waits: Sequence[str]) -> None:
    """Delays large copies to the GPU, which would otherwise start as soon as their source is ready."""
    op = step.graph.ops[index]
    for position in op.uploads:
        tensor = step.graph.tensors[op.inputs[position]]
        if tensor.data_bytes > SMALL_REQUEST_BYTES:
            name, inputs = f"{node.name}/held_{position}", [node.input[position], *waits]
            source = host_of(node.device) if tensor.on_host else step.graph_def.node[tensor.producer].device
            relay = pinned.node.add(name=name, op="Identity", input=inputs, device=source)
            relay.attr["T"].type = tf.as_dtype(tensor.dtype).as_datatype_enum
            node.input[position] = name


def _keep_from_folding(pinned: Any, node: Any, dtypes: Sequence[Any], handle: str) -> None:
    """Keeps the runtime from folding a node into a constant, which would stay in the middle of the heap.

    It folds even with Grappler off. So one input, not an int32 that a GPU would copy, is tied to an argument.
    """
    # A new list's element shape has to stay a constant, since -1 stands for any shape.
    fallback = 1 if node.op in ("TensorListReserve", "EmptyTensorList") else 0
    position = next((position for position, dtype in enumerate(dtypes) if dtype != tf.int32), fallback)
    relay = pinned.node.add(
        name=f"{node.name}/unfolded", op="IdentityN", input=[node.input[position], handle], device=node.device
    )
    relay.attr["T"].list.type.extend(dtype.as_datatype_enum for dtype in (dtypes[position], tf.resource))
    node.input[position] = relay.name
