"""Rewrites a step so that it runs on a dry card, whose kernels leave their results undefined.

Memory depends on a value only where the host reads it: as a shape, an index, or the condition of a branch or
a loop. The host computes each of those itself. Where it follows from the data, the step gets the choice that
takes the most memory.
"""

import re
import time
from collections.abc import Collection, Sequence
from copy import deepcopy
from functools import partial
from typing import Any

import tensorflow as tf

from memplan.analyze.graph.records import Graph, digest
from memplan.analyze.simulate.allocator import is_small
from memplan.errors import InputError
from memplan.load.graphdef.calls import CALL_TYPES
from memplan.load.graphdef.nodes import called_functions, control_inputs, data_inputs, producer_name
from memplan.load.graphdef.placement import (
    BRANCHING_TYPES,
    FLOW_TYPES,
    LOOP_TYPES,
    inner_nodes,
    operands,
    runs_on_gpu,
)
from memplan.load.private import graphs as private_graphs
from memplan.load.private import strategies as private_strategies
from memplan.load.private import xla as private_xla
from memplan.lower.dry_cards.assumptions import Assumptions
from memplan.lower.dry_cards.functions import call_of, return_from_card
from memplan.lower.dry_cards.host_values import HOST, HostValues, Knowledge
from memplan.lower.host_copies import DONE
from memplan.rehearse.build import imitates_nccl
from memplan.rehearse.cards import is_rehearsal
from memplan.runtime import LOCAL_TASK

_PAUSE, _PAUSE_SECONDS = "memplan_pause", 0.02
# Their GPU kernels read values back, to size a result or to check an index.
_READING_BACK = (
    *("Where", "Unique", "DynamicPartition", "Segment", "SparseSegment", "NonMaxSuppression", "Bincount"),
    *("DenseBincount", "SparseFillEmptyRows", "SparseReshape", "SparseToDense", "SparseSlice", "SparseSplit"),
)
# The host may read later what these hold.
_STORING_TYPES = ("AssignVariableOp", "OptionalFromValue", "TensorListPushBack", "TensorListSetItem")
_EXCHANGING_TYPES = ("CollectiveReduceV2", "CollectiveGatherV2")
_KEEPING_TYPES = frozenset({*FLOW_TYPES, *CALL_TYPES, *_STORING_TYPES})


def for_dry_cards(graph_def: Any, graph: Graph) -> Assumptions:
    """Changes a GraphDef whose nodes have their devices, if it is to run on dry cards."""
    assumptions = Assumptions()
    if is_rehearsal() and graph.backend.gpu:
        rewriter = _Rewriter(graph_def, graph, assumptions)
        rewriter.rewrite(HostValues(graph_def.node, rewriter.functions))
        assumptions.sizes += _ops_of_unknown_size(graph)
        _add_pauses(graph_def)
        private_xla.register_functions(graph_def.library)
    return assumptions


def _ops_of_unknown_size(graph: Graph) -> list[str]:
    """Lists the ops whose output size depends on a value, since their inputs' sizes are all known."""
    ops = (graph.ops[graph.tensors[tensor].producer] for tensor in graph.unsized)
    return [
        op.name
        for op in ops
        if op.type not in FLOW_TYPES | CALL_TYPES and "TensorList" not in op.type
        if all(graph.tensors[tensor].shape is not None for tensor in op.inputs)
    ]


def _add_pauses(graph_def: Any) -> None:
    """Pauses after each loop, conditional or copy to the host, whose tensors another thread frees.

    Kernels and copies that take no time would run far ahead of that thread, and so raise the peak.
    """
    private_strategies.register_py_func(_PAUSE, partial(time.sleep, _PAUSE_SECONDS))
    pauses = {f"^{node.name}": f"{node.name}/{_PAUSE}" for node in graph_def.node if node.op in FLOW_TYPES}
    copied = (control_inputs(node)[0] for node in graph_def.node if node.name.endswith(DONE))
    pauses |= {control: f"{control[1:]}/{_PAUSE}" for control in copied}
    for node in graph_def.node:
        node.input[:] = [f"^{pauses[name]}" if name in pauses else name for name in node.input]
    for control, name in pauses.items():
        pause = graph_def.node.add(name=name, op="PyFunc", input=[control], device=HOST)
        pause.attr["token"].s = _PAUSE.encode()
        for types in ("Tin", "Tout"):
            pause.attr[types].list.SetInParent()


class _Rewriter:
    def __init__(self, graph_def: Any, graph: Graph, assumptions: Assumptions) -> None:
        self._library, self._assumptions = graph_def.library, assumptions
        self.functions = {function.signature.name: function for function in graph_def.library.function}
        topology = graph.batch.topology
        self._graph = graph
        is_local = all(LOCAL_TASK in node.device for node in graph_def.node if "GPU" in node.device)
        self._stands_for_all = is_local and topology.num_replicas > graph.num_clones
        # A dry card copies only small tensors faithfully.
        self._large = {
            op.name
            for op in graph.ops
            if op.outputs and not is_small(min(graph.sizes_bytes[t] for t in op.outputs))
        }
        self._sized = {
            op.name: (graph.op_bytes(op), op.attrs["branch"]) for op in graph.ops if "branch" in op.attrs
        }

    def rewrite(self, values: HostValues) -> None:
        nodes = list(values.by_name.values())
        self._choose_branches(values, nodes)
        for node in nodes:
            if node.op == "Assert":
                _disarm(node)
                values.is_changed = True
            elif _calls_nccl(node) and (self._stands_for_all or not imitates_nccl()):
                _skip_exchange(values, node, self._graph)
                values.is_changed = True
            elif node.op.startswith(_READING_BACK) and runs_on_gpu(node):
                self._move_to_host(values, node)
        for node in nodes:
            # Grappler drops a function that is called by its name from the library.
            is_unlisted = private_graphs.op_definition(node.op) is None and node.op not in self.functions
            if is_unlisted and (function := private_graphs.function_definition(node.op)):
                self.functions[node.op] = function
        for node in nodes:
            self._mend_inputs(values, node)
            is_call = node.op in FLOW_TYPES | CALL_TYPES or node.op in self.functions
            if is_call and not private_xla.must_compile(node):
                values.is_changed |= self._rewrite_called(node)

    def _choose_branches(self, values: HostValues, nodes: Sequence[Any]) -> None:
        """Replaces each condition for all its readers, so that a gradient takes its conditional's branch."""
        by_condition: dict[str, list[Any]] = {}
        for node in (node for node in nodes if node.op in BRANCHING_TYPES or node.op == "Switch"):
            condition = values.origin(node.input[1 if node.op == "Switch" else 0])
            if values.is_computed_on_card(condition) or values.changes_between_steps(condition):
                by_condition.setdefault(condition, []).append(node)
        replacements = {}
        for condition, readers in by_condition.items():
            output = values.output(condition)
            assert output is not None
            if values.knowledge(condition) is Knowledge.EXACT and not values.changes_between_steps(condition):
                value = values.recomputed(condition)
            else:
                value = values.unfoldable(self._larger_branch(readers), output.dtype)
            replacements[condition] = replacements[f"{condition}:0"] = values.after(condition, value)
        for node in nodes:
            node.input[:] = [replacements.get(name, name) for name in node.input]

    def _larger_branch(self, readers: Sequence[Any]) -> int:
        """Picks the branch with the most memory if that is known, or else the most ops. 1 means true."""
        first = readers[0]
        if first.op == "Switch":  # between micro-batches, where false leads to the update
            return 0
        if not any(inner.op == "Assert" for inner in inner_nodes(first, self.functions)):
            self._assumptions.branches.append(first.name)
        branches = called_functions(first)  # "else_branch" sorts before "then_branch"
        if sized := [self._sized[node.name] for node in readers if node.name in self._sized]:
            return int(min(max(sized)[1], len(branches) - 1))
        counts = [len(self.functions[branch.name].node_def) for branch in branches]
        return counts.index(max(counts))

    def _move_to_host(self, values: HostValues, node: Any) -> None:
        """Runs the op on the host, with an all-true mask or distinct values to get the largest result."""
        source, dtype = node.input[0], operands(node)[0][0].dtype
        node.device, values.is_changed = HOST, True
        if values.knowledge(source) is Knowledge.EXACT and values.is_computed_on_card(source):
            return
        self._assumptions.sizes.append(node.name)
        if node.op == "Where":
            node.input[0] = values.add("OnesLike", source, T=dtype)
        elif node.op.startswith("Unique"):
            start, step = (values.constant(each, tf.int32) for each in (0, 1))
            size = values.add("Size", source, T=dtype, out_type=tf.int32)
            counted = values.add("Range", start, size, step, Tidx=tf.int32)
            numbers = values.add("Cast", counted, SrcT=tf.int32, DstT=dtype)
            shape = values.add("Shape", source, T=dtype, out_type=tf.int32)
            node.input[0] = values.add("Reshape", numbers, shape, T=dtype, Tshape=tf.int32)

    def _mend_inputs(self, values: HostValues, node: Any) -> None:
        inputs = operands(node)[0]
        # A GPU hands a scatter of integers to the CPU, which checks the indices.
        scatters_on_host = "Scatter" in node.op and any(
            x.argument == "updates" and x.dtype.is_integer for x in inputs
        )
        for position, (name, operand) in enumerate(zip(data_inputs(node), inputs, strict=False)):
            is_kept = node.op in _KEEPING_TYPES and operand.dtype.is_integer
            is_kept &= re.split("/rerun_|/from_host", producer_name(name))[0] not in self._large
            is_read = operand.on_host and (operand.dtype.is_integer or operand.dtype.is_bool)
            is_read |= scatters_on_host and operand.argument in ("indices", "updates")
            if (is_read or is_kept) and values.is_computed_on_card(name):
                if values.knowledge(name) is not Knowledge.NONE:
                    node.input[position] = values.after(name, values.recomputed(name))
                elif is_read:
                    node.input[position] = values.add("OnesLike", name, T=operand.dtype)
                    self._assumptions.sizes += [node.name] * runs_on_gpu(node)

    def _rewrite_called(self, node: Any) -> bool:
        if node.op in self.functions:
            called = tf.compat.v1.NameAttrList(name=node.op)
            self._rewrite_function(called, node)
            is_changed, node.op = called.name != node.op, called.name
            return bool(is_changed)
        before = [called.name for called in called_functions(node)]
        if node.op in LOOP_TYPES:
            made_up = self._rewrite_function(node.attr["body"].func, node)
            self._rewrite_function(node.attr["cond"].func, node, made_up)
        else:
            for called in called_functions(node):
                self._rewrite_function(called, node)
        return before != [called.name for called in called_functions(node)]

    def _rewrite_function(self, called: Any, caller: Any, unknown: Collection[int] | None = None) -> set[int]:
        """Points `called` to a copy if it has to change. Returns the results that stay undefined.

        A loop's condition has `unknown`, which are those of its body.
        """
        function = deepcopy(self.functions[called.name])
        arguments = {each.name: tf.as_dtype(each.type) for each in function.signature.input_arg}
        values = HostValues(
            function.node_def, self.functions, arguments, [list(arguments)[at] for at in unknown or ()]
        )
        self.rewrite(values)
        undefined = set()
        for position, result in enumerate(function.signature.output_arg):
            tensor, dtype = function.ret[result.name], tf.as_dtype(result.type)
            is_read = dtype.is_integer or (dtype.is_bool and caller.op not in BRANCHING_TYPES)
            if is_read and values.knowledge(tensor) is Knowledge.NONE:
                undefined.add(position)
                if unknown is not None:
                    self._assumptions.loops.append(caller.name)
                    function.ret[result.name] = values.after(tensor, _is_first_iteration(values, arguments))
            elif is_read and values.is_computed_on_card(tensor):
                function.ret[result.name] = values.after(tensor, values.recomputed(tensor))
        if values.is_changed:
            return_from_card(function, values, caller.device)
            called.name = self._register(function)
            if caller.op not in CALL_TYPES:
                called.name = self._register(call_of(function))
        return undefined

    def _register(self, function: Any) -> str:
        """Adds a function under a name made from its content, since the original's name is taken."""
        function.signature.name += f"_dry_{digest(function.SerializeToString(deterministic=True))}"
        if function.signature.name not in self.functions:
            self._library.function.append(function)
            self.functions[function.signature.name] = function
        return str(function.signature.name)


def _disarm(assertion: Any) -> None:
    waits = [f"^{producer_name(name)}" for name in data_inputs(assertion)]
    assertion.input[:] = dict.fromkeys([*waits, *control_inputs(assertion)])
    assertion.op = "NoOp"
    assertion.attr.clear()


def _calls_nccl(node: Any) -> bool:
    is_hinted = node.op in _EXCHANGING_TYPES and node.attr["communication_hint"].s == b"nccl"
    return (is_hinted or node.op == "NcclAllReduce") and runs_on_gpu(node)


def _skip_exchange(values: HostValues, node: Any, graph: Graph) -> None:
    """Makes a collective an op that allocates as it does. An all-reduce works in place if it can."""
    value, *others = data_inputs(node)
    waits = dict.fromkeys([*(f"^{producer_name(name)}" for name in others), *control_inputs(node)])
    for key in set(node.attr) - {"T"}:
        del node.attr[key]
    if node.op == "CollectiveGatherV2":
        op = graph.op_by_name.get(node.name)
        shape = None if op is None else graph.tensors[graph.ops[op].inputs[0]].shape
        if not shape:
            raise InputError(
                f"A dry card cannot stand in for {node.name}, whose shape is not known. "
                "Use TensorFlow 2.21 or later, and fewer cards."
            )
        multiples = [graph.batch.topology.num_replicas, *[1] * (len(shape) - 1)]
        node.op, node.input[:] = "Tile", [value, values.constant(multiples, tf.int32), *waits]
        node.attr["Tmultiples"].type = tf.int32.as_datatype_enum
    else:
        node.op, node.input[:] = "Snapshot", [value, *waits]


def _is_first_iteration(values: HostValues, arguments: dict[str, Any]) -> str:
    counter, dtype = next(iter(arguments.items()))  # `tf.while_loop` puts its own counter first
    if not dtype.is_integer:
        return values.constant(False, tf.bool)
    return values.add("Less", counter, values.constant(1, dtype), T=dtype)
