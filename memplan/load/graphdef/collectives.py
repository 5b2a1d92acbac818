"""Reads and orders the ops with which replicas exchange tensors."""

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from memplan.load.graphdef.nodes import producer_name


def group_size(collective: Any, nodes: Mapping[str, Any]) -> int | None:
    """Returns how many replicas take part in an all-reduce or an all-gather, if a constant says so."""
    if collective.op not in ("CollectiveReduceV2", "CollectiveGatherV2"):
        return None
    source = nodes[producer_name(collective.input[1])]
    while source.op == "Identity":
        source = nodes[producer_name(source.input[0])]
    return int(tf.make_ndarray(source.attr["value"].tensor)) if source.op == "Const" else None


def replica_count(graph_def: Any) -> int:
    """Returns how many replicas the step's collectives span, over all workers."""
    found = _collectives(graph_def)
    nodes = {node.name: node for node in graph_def.node} if found else {}
    return max((group_size(node, nodes) or 1 for node in found), default=1)


def unchain(graph_def: Any) -> None:
    """Removes the control edges with which tracing chains collective ops in program order.

    They make every gradient wait for the last synchronised batch norm, and a plan gives all replicas one
    order anyway.
    """
    collectives = _collectives(graph_def)
    links = {f"^{node.name}" for node in collectives}
    for node in collectives:
        node.input[:] = [name for name in node.input if name not in links]


def chain(graph_def: Any) -> None:
    """Makes each device's collectives wait for each other as they are listed. In two orders, NCCL hangs."""
    latest: dict[str, str] = {}
    for node in _collectives(graph_def):
        if node.device in latest and latest[node.device] not in node.input:
            node.input.append(latest[node.device])
        latest[node.device] = f"^{node.name}"


def _collectives(graph_def: Any) -> list[Any]:
    return [node for node in graph_def.node if node.op.startswith("Collective")]
