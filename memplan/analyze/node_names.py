"""Turns the node names that people type or paste into op indices."""

import heapq
import re
from collections.abc import Iterable, Sequence
from functools import cached_property

from memplan.analyze.graph.records import Graph, Phase
from memplan.analyze.kernels.table import INTENDED_OP, MISTYPED_OP, Role, role_of
from memplan.errors import InputError, did_you_mean, some

_CLONE_PREFIX = re.compile(r"^(?:(?:clone|tower|replica)_\d+/)+")
_PORT = re.compile(r":\d+$")
_LAYOUT = re.compile(r":N[CDHW]+$")
_SHORTLIST_LENGTH = 40
_MATCHES_SHOWN = 4


def resolve_nodes(graph: Graph, names: Sequence[str], notices: list[str] | None = None) -> list[int]:
    """Returns clone 0's forward ops that the names stand for, in order. One error lists every bad name."""
    index = _NameIndex(graph)
    ops: set[int] = set()
    faults = []
    for name in dict.fromkeys(names):
        try:
            ops.update(index.resolve(name))
        except InputError as error:
            if (op := index.mistyped_op(name)) is None:
                faults.append(str(error))
                continue
            ops.add(op)
            if notices is not None:
                notices.append(f"There is no node '{name}'; took {graph.ops[op].name} for it.")
    if len(faults) > 1:
        raise InputError("\n  ".join([f"{len(faults)} checkpoint nodes cannot be used:", *faults]))
    if faults:
        raise InputError(faults[0])
    return sorted(ops)


class _NameIndex:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._op_by_path: dict[str, int] = {}
        self._ops_by_layer: dict[str, list[int]] = {}
        self._op_by_id: dict[str, int] = {}
        self._trigrams_by_depth: dict[int, dict[str, set[str]]] = {}
        for index, op in enumerate(graph.ops):
            if op.clone == 0:
                self._op_by_path.setdefault(_without_clone(op.name), index)
                if op.layer:
                    self._ops_by_layer.setdefault(op.layer, []).append(index)
                if graph.backend.is_cost_graph:
                    self._op_by_id.setdefault(str(op.attrs["id"]), index)
        self._removed_paths = self._add_removed_ops()
        self._op_by_alias = {_without_clone(name): op for op, name in reversed(graph.aliases.items())}

    def _add_removed_ops(self) -> set[str]:
        renamed, removed_paths = self._graph.names.renamed, set()
        for old_name, name in renamed.items():
            seen = {old_name}
            while name in renamed and name not in self._graph.op_by_name and name not in seen:
                seen.add(name)
                name = renamed[name]
            path, survivor = _without_clone(old_name), self._op_by_path.get(_without_clone(name))
            if survivor is not None and path not in self._op_by_path:
                self._op_by_path[path] = survivor
                removed_paths.add(path)
        return removed_paths

    @cached_property
    def _paths_by_component(self) -> dict[str, list[str]]:
        paths: dict[str, list[str]] = {}
        for path in self._op_by_path:
            for component in dict.fromkeys(path.split("/")):
                paths.setdefault(component, []).append(path)
        return paths

    def resolve(self, name: str) -> list[int]:
        """Tries the most exact reading first: an op, a node id, a layer, a path's end, a scope."""
        path = _without_clone(_PORT.sub("", name)).strip("/")
        if _LAYOUT.search(path):  # a graph without that transpose keeps the tensor as it is
            op = self._op_by_alias.get(path)
            return self.resolve(_LAYOUT.sub("", path)) if op is None else [op]
        exact = self._exact_op(name, path)
        if exact is not None:
            if not self._is_forward(exact):
                raise self._not_forward(name, exact)
            return [exact]

        if path.endswith("-LayoutOptimizer"):  # a transpose that only a GPU's graph has
            return []

        layer_ops = self._ops_by_layer.get(path, [])
        matches = [
            known
            for known in self._paths_by_component.get(path.rpartition("/")[2], [])
            if f"/{path}/" in f"/{known}/"
        ]
        # Gradient ops repeat their forward op's scope, and must not make it ambiguous.
        forward = [known for known in matches if self._is_forward(self._op_by_path[known])]
        in_scope = [known for known in forward if f"/{path}/" in f"/{known}"]
        # Keras 2 puts a layer's regularizer under the layer's name, outside the model's scope.
        in_scope = [known for known in in_scope if "/Regularizer/" not in known] or in_scope
        # Of two equal ops Grappler may keep the gradient's, which then counts as a forward one.
        in_scope = [known for known in in_scope if "gradient_tape/" not in known] or in_scope
        if forward_layer_ops := [op for op in layer_ops if self._is_forward(op)]:
            return self._layer_outputs(forward_layer_ops, in_scope)

        if endings := {self._op_by_path[known]: known for known in forward if known.endswith(f"/{path}")}:
            _check_unambiguous(name, endings.values())
            return list(endings)
        if in_scope:
            scopes = {(f"/{known}".partition(f"/{path}/")[0] + f"/{path}")[1:] for known in in_scope}
            _check_unambiguous(name, scopes)
            member_ops = [self._op_by_path[known] for known in in_scope if known not in self._removed_paths]
            return self._layer_outputs(member_ops, in_scope)
        if layer_ops or matches:
            raise self._not_forward(name, layer_ops[0] if layer_ops else self._op_by_path[matches[0]])
        advice = self._suggestion(path) or " `memplan analyze` lists good candidates."
        raise InputError(f"The graph has no node or layer '{name}'.{advice}")

    def mistyped_op(self, name: str) -> int | None:
        """Finds the one op that a name can mean if it ends in a type that is often mistyped."""
        scope, _, last = _without_clone(_PORT.sub("", name)).strip("/").rpartition("/")
        found = [
            path
            for op_type in (MISTYPED_OP, INTENDED_OP)
            for path in self._paths_by_component.get(op_type, ())
            if f"/{path}".endswith(f"/{scope}/{op_type}")
        ]
        return self._op_by_path[found[0]] if scope and last == MISTYPED_OP and len(found) == 1 else None

    def _exact_op(self, name: str, path: str) -> int | None:
        op = self._graph.op_by_name.get(name)
        if op is not None and self._graph.ops[op].clone == 0:
            return op
        return self._op_by_path.get(path, self._op_by_id.get(name, self._op_by_id.get(path)))

    def _is_forward(self, op: int) -> bool:
        return self._graph.ops[op].phase is Phase.FORWARD

    def _not_forward(self, name: str, op: int) -> InputError:
        return InputError(
            f"'{name}' belongs to the {self._graph.ops[op].phase} pass, and only forward tensors can be "
            "checkpoints. Name a layer or a forward op."
        )

    def _is_computed(self, op: int) -> bool:
        is_stored = role_of(self._graph.ops[op]) in (Role.CONSTANT, Role.VARIABLE_READ)
        return not (is_stored or self._graph.is_source(op))

    def _layer_outputs(self, member_ops: list[int], paths_in_scope: list[str]) -> list[int]:
        """Returns the layer's ops that the rest of the forward pass reads, or else its last op."""
        graph = self._graph
        successors = {self._op_by_path[path] for path in paths_in_scope if path in self._removed_paths}
        members = set(filter(self._is_computed, member_ops))
        # A later successor took the layer's end into a fused op. An earlier one is only its input.
        last_member = max(members, default=-1)
        members |= {op for op in successors if op > last_member and self._is_computed(op)}
        members = members or {*member_ops, *successors}
        outputs = [
            op
            for op in members
            if any(
                reader not in members and self._is_forward(reader)
                for tensor in graph.ops[op].outputs
                for reader in graph.consumers[tensor]
            )
        ]
        return outputs or [max(members)]

    def _suggestion(self, path: str) -> str:
        """Suggests a name. Edit distance is slow, so it ranks only those that share most letter triples."""
        depth = path.count("/") + 1
        if depth not in self._trigrams_by_depth:
            self._trigrams_by_depth[depth] = {name: _trigrams(name) for name in self._names_of_depth(depth)}
        known, wanted = self._trigrams_by_depth[depth], _trigrams(path)
        shortlist = heapq.nlargest(
            _SHORTLIST_LENGTH,
            known,
            key=lambda name: len(wanted & known[name]) / (len(known[name]) + len(wanted)),
        )
        return did_you_mean(path, shortlist)

    def _names_of_depth(self, depth: int) -> list[str]:
        """Lists the forward layers, and the parts of forward paths with as many components as were typed."""
        names = {layer for layer, ops in self._ops_by_layer.items() if any(map(self._is_forward, ops))}
        for path, op in self._op_by_path.items():
            if self._is_forward(op):
                components = path.split("/")
                names.update(components if depth == 1 else ["/".join(components[-depth:])])
        return sorted(names)


def _without_clone(name: str) -> str:
    return _CLONE_PREFIX.sub("", name)


def _trigrams(name: str) -> set[str]:
    padded = f"  {name.lower()} "
    return {padded[start : start + 3] for start in range(len(padded) - 2)}


def _check_unambiguous(name: str, matches: Iterable[str]) -> None:
    paths = sorted(matches)
    if len(paths) > 1:
        raise InputError(
            f"'{name}' is ambiguous: it matches {some(paths, _MATCHES_SHOWN)}. Give more of its path."
        )
