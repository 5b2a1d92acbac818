"""Runs Grappler once, ahead of planning, so that the graph that is planned is the graph that runs."""

import math
from collections.abc import Sequence
from copy import deepcopy
from typing import Any

from memplan import runtime
from memplan.load.capture.guarded_update import open_guarded_updates
from memplan.load.capture.large_fills import LargeFills
from memplan.load.capture.positions import compare_positions_directly
from memplan.load.graphdef import collectives
from memplan.load.graphdef.calls import CALL_TYPES, mend_inlined
from memplan.load.graphdef.nodes import add_constant, control_inputs, functions_by_name
from memplan.load.graphdef.placement import LOOP_TYPES, place
from memplan.load.graphdef.traced import TracedStep
from memplan.load.private import graphs as private_graphs
from memplan.ordering import dependencies_first


def run_grappler_once(traced: TracedStep, devices: Sequence[str], capability: float | None, xla: bool) -> Any:
    """Returns the optimized GraphDef with a device on every node, for GPUs of this compute capability."""
    graph, graph_def = traced.graph, traced.graph_def
    _fold_static_shapes(graph, graph_def)
    compare_positions_directly(graph, graph_def)
    if xla:
        _bypass_all_reduce_wrappers(graph_def)
    open_guarded_updates(graph_def)
    if not traced.is_planned_apart:
        collectives.unchain(graph_def)
    place(graph_def, devices)
    for node in graph_def.node:
        # Lowered control flow has no single order to pin, and every node has its device by now.
        for attribute in ("_lower_using_switch_merge", "_class"):
            node.attr.pop(attribute, None)

    fills = LargeFills(graph, graph_def)
    config = private_graphs.runtime_config()
    rewrites = config.graph_options.rewrite_options
    rewrites.memory_optimization = rewrites.NO_MEM_OPT  # it would swap and recompute on its own
    rewrites.min_graph_nodes, rewrites.disable_meta_optimizer = -1, False
    rewrites.function_optimization = rewrites.ON
    if xla:  # it has no kernels for Grappler's fused ops, and chooses its own layouts
        rewrites.remapping = rewrites.layout_optimizer = rewrites.OFF
    all_devices = sorted({*devices, *(node.device for node in graph_def.node)})
    with runtime.quiet():  # it warns of each text that a GPU's assertion holds
        optimized = private_graphs.run_grappler(
            _with_whole_loops(graph_def), traced.keep, config, all_devices, capability
        )
    fills.restore(optimized, as_constants=not xla)
    mend_inlined(optimized, graph_def, traced.keep)
    place(optimized, devices)
    return optimized


def _with_whole_loops(graph_def: Any) -> Any:
    """Keeps Grappler from lowering the loops in calls that it inlines. A persistent tape puts each in one."""
    functions = functions_by_name(graph_def)

    def called(nodes: Any) -> list[str]:
        names = (node.attr["f"].func.name for node in nodes if node.op in CALL_TYPES)
        return [name for name in names if name in functions]

    names = dependencies_first(called(graph_def.node), lambda name: called(functions[name].node_def))
    if not any(node.op in LOOP_TYPES for name in names for node in functions[name].node_def):
        return graph_def
    copy = deepcopy(graph_def)
    for function in (each for each in copy.library.function if each.signature.name in names):
        for node in (node for node in function.node_def if node.op in LOOP_TYPES):
            node.attr.pop("_lower_using_switch_merge", None)
    return copy


def _fold_static_shapes(graph: Any, graph_def: Any) -> None:
    """Replaces known shapes with constants, since a `Shape` op would keep a whole activation alive."""
    replacements = {}
    for op in graph.get_operations():
        if op.type not in ("Shape", "ShapeN", "Size"):
            continue
        for port, (source, output) in enumerate(zip(op.inputs, op.outputs, strict=True)):
            if not source.shape.is_fully_defined():
                continue
            shape = source.shape.as_list()
            value = math.prod(shape) if op.type == "Size" else shape
            constant = add_constant(graph_def, f"{op.name}/static_{port}", value, output.dtype, op.device)
            replacements[output.name] = replacements[output.name.removesuffix(":0")] = constant
    for node in graph_def.node:
        node.input[:] = [replacements.get(name, name) for name in node.input]


def _bypass_all_reduce_wrappers(graph_def: Any) -> None:
    """Reads past the `IdentityN` of a custom gradient, through which an all-reduce passes all its sums.

    It makes an embedding's indices seem to follow from every gradient, so a loss scale's conditional would
    be kept whole. That spans the clones, and XLA could compile none of the update.
    """
    if not any(node.op.startswith("Collective") for node in graph_def.node):
        return
    sources: dict[str, str] = {}
    for node in graph_def.node:
        node.input[:] = [sources.get(name, name) for name in node.input]
        if node.op == "IdentityN" and "_gradient_op_type" in node.attr and not control_inputs(node):
            sources |= {f"{node.name}:{port}".removesuffix(":0"): x for port, x in enumerate(node.input)}
