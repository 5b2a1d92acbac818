"""Holds a step's graph as the program wrote it, before any rewriting."""

from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from memplan.load.private import graphs as private_graphs

_ELSEWHERE = "memplan_imagined_devices"


@dataclass(frozen=True)
class TracedStep:
    graph: Any  # a tf.Graph, which knows the shapes
    graph_def: Any  # the same, but each variable is a `VarHandleOp`, which tells inference what it holds
    keep: list[str]  # the nodes that are fed, fetched or run for their effect
    fetches: list[str]
    captured: frozenset[str] = frozenset()  # placeholders that stand for constants
    is_split: bool = False  # its devices each hold a part of the model
    is_planned_apart: bool = False  # each worker has its own plan, so the collectives must keep their order


def imagine_on(device: str, handle: Any) -> None:
    """Has the step that is being traced planned as if this variable were on that device."""
    tf.compat.v1.add_to_collection(_ELSEWHERE, (handle, device))


def from_function(function: Any) -> TracedStep:
    graph = function.graph
    graph_def = graph.as_graph_def()
    nodes = {node.name: node for node in graph_def.node}
    elsewhere = {id(handle): device for handle, device in graph.get_collection(_ELSEWHERE)}
    for captured, placeholder in graph.captures:
        node = nodes[placeholder.op.name]
        node.device = elsewhere.get(id(captured), captured.device)
        spec = private_graphs.variable_spec(placeholder) if placeholder.dtype == tf.resource else None
        if spec is not None:
            node.op = "VarHandleOp"
            node.attr.clear()
            node.attr["dtype"].type = spec.dtype.as_datatype_enum
            node.attr["shape"].shape.CopyFrom(spec.shape.as_proto())
            node.attr["shared_name"].s = node.name.encode()
    keep = [tensor.op.name for tensor in (*graph.inputs, *graph.outputs)]
    keep += sorted(op.name for op in graph.control_outputs)
    keep += [getattr(entry, "op", entry).name for entry in graph.get_collection("checkpoints")]
    fetches = [tensor.name for tensor in graph.outputs]
    return TracedStep(graph, graph_def, keep, fetches, frozenset(t.op.name for t in graph.internal_captures))
