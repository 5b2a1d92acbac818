"""Inlines the conditional with which a loss scale skips the update if a gradient is not finite.

Kept whole, it would hold every gradient twice, in an order of TensorFlow's choice and on one device. So both
branches always run as ordinary ops, and each write of the branch that is not taken changes nothing.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import tensorflow as tf

from memplan.load.graphdef.nodes import add_constant, add_node, control_inputs, data_inputs, producer_name
from memplan.load.interpret.body import ARGUMENT, RETURN, Library, Node, Ref
from memplan.load.private import graphs as private_graphs
from memplan.ordering import dependencies_first

_FINITE_TESTS = frozenset({"IsFinite", "IsNan", "IsInf"})
_LOGIC = frozenset({"All", "Any", "Pack", "LogicalAnd", "LogicalOr", "LogicalNot", "Identity", "Squeeze"})
# By type, the position of the value that is added, for which zero changes nothing.
_ADDITIONS = {
    "AssignAddVariableOp": 1,
    "AssignSubVariableOp": 1,
    "ResourceScatterAdd": 2,
    "ResourceScatterSub": 2,
}
_HARMLESS_STATEFUL = frozenset(
    {"ReadVariableOp", "ResourceGather", "VariableShape", "AssignVariableOp", *_ADDITIONS}
    | {"CollectiveReduceV2", "CollectiveGatherV2", "NcclAllReduce"}
)
# These may fail, or never end, on numbers that are not finite.
_FRAGILE_PREFIXES = (
    *("Check", "Cholesky", "Eig", "Histogram", "Lu", "Matrix", "Qr", "SelfAdjointEig", "Svd"),
    "StatelessWhile",
)


def open_guarded_updates(graph_def: Any) -> None:
    nodes = {node.name: node for node in graph_def.node}
    tests = [node for node in graph_def.node if node.op == "If" and _tests_finiteness(node, nodes)]
    guards = [node for node in tests if not _takes_computed_integers(node, nodes)]
    library = Library(graph_def)
    for guard in guards:
        controls = tuple(map(producer_name, control_inputs(guard)))
        inputs = tuple(map(Ref.parse, data_inputs(guard)))
        if _can_open(node := Node(guard.name, guard.op, inputs, controls, guard.attr, guard.device), library):
            guard.CopyFrom(_Opener(graph_def, library).open(node, None))


def _tests_finiteness(guard: Any, nodes: dict[str, Any]) -> bool:
    behind = _walk_back(guard.input[:1], nodes, through=lambda node: node.op in _LOGIC)
    return any(node.op in _FINITE_TESTS for node in behind)


def _walk_back(tensors: Sequence[str], nodes: dict[str, Any], through: Callable[[Any], bool]) -> list[Any]:
    """Returns the nodes that produce the tensors, and follows the inputs of those that `through` accepts."""

    def sources(name: str) -> list[str]:
        return [producer_name(each) for each in data_inputs(nodes[name])] if through(nodes[name]) else []

    return [nodes[name] for name in dependencies_first(map(producer_name, tensors), sources)]


def _makes_integers(node: Any) -> bool:
    """Tells whether the node casts floats to integers, which makes a bad index, count or divisor of NaN."""
    if node.op != "Cast":
        return False
    source, target = (tf.as_dtype(node.attr[key].type) for key in ("SrcT", "DstT"))
    return bool(source.is_floating and target.is_integer)


def _takes_computed_integers(guard: Any, nodes: dict[str, Any]) -> bool:
    """Tells whether integers cast from floats go in, other than indices that a lookup has already used."""
    dtypes = map(tf.as_dtype, guard.attr["Tin"].list.type)
    given = [name for name, dtype in zip(data_inputs(guard)[1:], dtypes, strict=True) if dtype.is_integer]
    looked_up = [node.input[1] for node in nodes.values() if node.op in ("ResourceGather", "GatherV2")]
    return bool(_casts_behind(given, nodes) - _casts_behind(looked_up, nodes))


def _casts_behind(tensors: Sequence[str], nodes: dict[str, Any]) -> set[str]:
    behind = _walk_back(tensors, nodes, lambda x: not (x.op in ("Shape", "Size") or _makes_integers(x)))
    return {node.name for node in behind if _makes_integers(node)}


def _can_open(conditional: Node, library: Library) -> bool:
    def is_harmless(node: Node) -> bool:
        if node.op == "If":
            return _can_open(node, library)
        if node.op in (ARGUMENT, RETURN) or node.op in _HARMLESS_STATEFUL:
            return True
        is_fragile = node.op.startswith(_FRAGILE_PREFIXES) or _makes_integers(node)
        return not (private_graphs.is_stateful(node.op) or is_fragile)

    attr = conditional.attr
    branches = (library.function(attr[branch].func.name) for branch in ("then_branch", "else_branch"))
    return (
        all(tf.TensorShape(shape).is_fully_defined() for shape in attr["output_shapes"].list.shape)
        and not any(dtype in (tf.variant, tf.resource) for dtype in attr["Tout"].list.type)
        and all(is_harmless(node) for branch in branches for node in branch.body.values())
    )


class _Opener:
    def __init__(self, graph_def: Any, library: Library) -> None:
        self._graph_def, self._library = graph_def, library
        self._add = partial(add_node, graph_def)

    def open(self, conditional: Node, outer: str | None) -> Any:
        """Adds the branches' nodes, and returns the one that takes the conditional's place."""
        name, predicate, device = conditional.name, conditional.inputs[0], conditional.device
        taken = [str(predicate), self._add(f"{name}/not", "LogicalNot", [predicate], device)]
        if outer is not None:
            taken = [self._add(f"{name}/and_{i}", "LogicalAnd", [outer, x], "") for i, x in enumerate(taken)]
        waits, results = (*conditional.controls, predicate.node), []
        for branch, is_taken in zip(("then", "else"), taken, strict=True):
            returned, effects = self._branch(conditional, branch, is_taken, waits)
            waits = (self._add(f"{name}/{branch}_done", "NoOp", _as_controls([*waits, *effects]), device),)
            results.append(returned)
        dtypes = conditional.attr["Tout"].list.type
        chosen = [
            self._add(f"{name}/result_{port}", "SelectV2", [predicate, *pair], "", T=dtype)
            for port, (dtype, *pair) in enumerate(zip(dtypes, *results, strict=True))
        ]
        end = tf.compat.v1.NodeDef(name=name, op="IdentityN" if chosen else "NoOp", device=device)
        end.input.extend([*chosen, f"^{waits[0]}"])
        if chosen:
            end.attr["T"].list.type.extend(dtypes)
        return end

    def _branch(
        self, conditional: Node, branch: str, is_taken: str, waits: Sequence[str]
    ) -> tuple[list[Ref], list[str]]:
        """Adds the nodes of the `then` or `else` branch, and returns its results and its side effects."""
        scope = f"{conditional.name}/{branch}"
        function = self._library.function(conditional.attr[f"{branch}_branch"].func.name)
        given = dict(zip(function.arguments, conditional.inputs[1:], strict=True))

        def moved(ref: Ref) -> Ref:
            while (node := function.body[ref.node]).op == RETURN:
                ref = node.inputs[ref.port]
            return given.get(ref.node) or Ref(f"{scope}/{ref.node}", ref.port)

        for inner in (node for node in function.body.values() if node.op != ARGUMENT):
            controls = [given[each].node if each in given else f"{scope}/{each}" for each in inner.controls]
            is_first = bool(inner.inputs) and given.keys() >= set(inner.sources)
            if is_first or inner.op in ("If", *_HARMLESS_STATEFUL):
                controls += waits
            inputs = () if inner.op == RETURN else tuple(map(moved, inner.inputs))
            op_type, attr = ("NoOp", {}) if inner.op == RETURN else (inner.op, inner.attr)
            device = inner.device or conditional.device
            node = Node(f"{scope}/{inner.name}", op_type, inputs, tuple(controls), attr, device)
            if node.op == "If":
                self._graph_def.node.append(self.open(node, is_taken))
            else:
                self._copy(node, is_taken)
        return list(map(moved, function.results)), [f"{scope}/{effect}" for effect in function.effects]

    def _copy(self, node: Node, is_taken: str) -> None:
        inputs, controls, device = list(map(str, node.inputs)), _as_controls(node.controls), node.device
        if node.op == "AssignVariableOp" or node.op in _ADDITIONS:
            dtype, position, idle = node.attr["dtype"].type, _ADDITIONS.get(node.op, 1), f"{node.name}/idle"
            if node.op == "AssignVariableOp":
                self._add(idle, "ReadVariableOp", [inputs[0], *controls], device, dtype=dtype)
            else:
                add_constant(self._graph_def, idle, 0, dtype, device)
            choices = [is_taken, inputs[position], idle]
            inputs[position] = self._add(f"{node.name}/guarded", "SelectV2", choices, device, T=dtype)
        self._add(node.name, node.op, [*inputs, *controls], device)
        for key, value in node.attr.items():
            self._graph_def.node[-1].attr[key].CopyFrom(value)


def _as_controls(names: Sequence[str]) -> list[str]:
    return [f"^{name}" for name in dict.fromkeys(names)]
