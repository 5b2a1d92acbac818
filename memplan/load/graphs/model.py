"""An inference graph as a Keras model, from which a training step is derived like any other's."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import keras
import tensorflow as tf

from memplan.errors import InputError, some
from memplan.load import stand_ins
from memplan.load.graphs.batch_norm import FUSED, MOMENTS, with_batch_statistics
from memplan.load.graphs.body import Ref, ancestors
from memplan.load.graphs.emit import exact_name
from memplan.load.graphs.ends import Trial, last_nodes
from memplan.load.graphs.feeds import Feed, fixed_batch_size
from memplan.load.graphs.forward_pass import ForwardGraph, data_flow_only
from memplan.load.graphs.interpreter import Findings, ShapeConflictError
from memplan.load.graphs.opened import OpenedGraph
from memplan.load.graphs.variables import StoredValues, frozen_specs, is_trainable, variable_specs
from memplan.ordering import dependencies_first

_TRIAL_BATCH_SIZE = 3
_MOST_WEIGHTS = 1 << 33


class GraphLayer(keras.layers.Layer):  # type: ignore[misc]
    def __init__(self, pass_: "_Pass", outputs: Sequence[Any]) -> None:
        super().__init__(name="graph", autocast=False)
        self._pass, self._output_specs = pass_, tuple(tf.TensorSpec(x.shape, x.dtype) for x in outputs)
        self.node_names = pass_.opened.node_names
        self.fixed_batch_size: int | None = None
        self.why_not_runnable: str | None = None
        self.by_node: dict[str, Any] = {}
        self.built = True

    def compute_output_spec(self, inputs: Any, training: Any = None) -> Any:
        return [keras.KerasTensor((None, *spec.shape[1:]), spec.dtype.name) for spec in self._output_specs]

    def call(self, inputs: Any, training: bool = False) -> Any:
        def outputs(tensors: list[Any]) -> list[Any]:
            return self._pass.outputs(tensors, dict(self.by_node), bool(training))

        return (tf.function(outputs, autograph=False) if tf.executing_eagerly() else outputs)(list(inputs))


class _Pass:
    """Creating it settles the inputs, the outputs and the variables."""

    def __init__(self, opened: OpenedGraph, warnings: list[str]) -> None:
        self.opened, body = opened, data_flow_only(opened.body)
        wanted = opened.named_outputs or opened.signature_outputs or last_nodes(body)
        needed = {name: body[name] for name in ancestors(body, (ref.node for ref in wanted))}
        needed = {name: node for name, node in body.items() if name in needed}
        self.specs = {name: spec for name, spec in variable_specs(body).items() if name in needed}
        self.is_frozen = not any(spec.shape.rank for spec in self.specs.values())
        self.specs |= frozen_specs(needed) if self.is_frozen else {}
        body, statistics = with_batch_statistics(needed, set(self.specs))
        listed = () if self.is_frozen else opened.trainable
        self.trainable = {n for n, spec in self.specs.items() if is_trainable(n, spec, listed, statistics)}
        if not self.trainable:
            raise InputError(
                f"No weights lie between the inputs and the outputs of {opened.saved.path}, so there is "
                "nothing to train. Name other ends with --inputs and --outputs."
            )
        feeds = opened.feeds(body, (ref.node for ref in wanted), warnings)
        self.graph = ForwardGraph(body, opened.library, feeds, wanted, fixed_batch_size(feeds))
        if any(feed.dtype == tf.string for feed in feeds):
            self._skip_decoding(warnings)
        self._find_outputs(warnings)

    @property
    def trial_size(self) -> int:
        return self.graph.saved_batch_size or _TRIAL_BATCH_SIZE

    def _skip_decoding(self, warnings: list[str]) -> None:
        if decoded := dict(self.trial(self.trial_size)[0].decoded_inputs()):
            self._narrow(self.graph.outputs, decoded)
            taken = [str(feed.ref) for feed in self.graph.feeds if feed.ref in decoded]
            warnings.append(f"Took {some(taken)} as the input, and left out its decoding.")
        if texts := [feed.name for feed in self.graph.feeds if feed.dtype == tf.string]:
            raise InputError(
                f"The input {texts[0]} of {self.opened.saved.path} takes text, whose size is unknown. "
                "Name the first tensors of numbers with --inputs, and give their sizes with --input-shape."
            )

    def _find_outputs(self, warnings: list[str]) -> None:
        opened, outputs = self.opened, self.trial(self.trial_size)[0].outputs(self.graph.outputs)
        if not outputs:
            raise InputError(
                f"No output of {opened.saved.path} has a known size and a gradient. "
                "Name the model's logits with --outputs, or its first numbers with --inputs."
            )
        is_stated = opened.named_outputs or opened.signature_outputs
        if not is_stated or outputs != self.graph.outputs:
            names = some(list(map(str, outputs)))
            warnings.append(f"Took {names} as the output. Pass --outputs to choose another.")
        self._narrow(outputs, {})
        if not self.graph.inputs:
            raise InputError(f"{opened.saved.path} has no input with a batch axis. Name one with --inputs.")

    def _narrow(self, outputs: Sequence[Ref], new_inputs: dict[Ref, Any]) -> None:
        known = {feed.ref: feed for feed in self.graph.feeds}
        known |= {ref: Feed(ref, tensor.dtype, tensor.shape) for ref, tensor in new_inputs.items()}
        body, fed = self.graph.body, {ref.node for ref in known}
        needed = set(
            dependencies_first(
                (r.node for r in outputs), lambda name: [] if name in fed else body[name].sources
            )
        )
        feeds = [feed for feed in known.values() if feed.ref.node in needed]
        self.specs = {name: spec for name, spec in self.specs.items() if name in needed}
        self.trainable &= needed
        body = {name: node for name, node in body.items() if name in needed}
        self.graph = ForwardGraph(body, self.graph.library, feeds, outputs, fixed_batch_size(feeds))

    def trial(self, batch_size: int) -> tuple[Trial, list[Any], Findings, list[str]]:
        """In a graph of its own. With the outputs, and the types of the ops that have stand-ins."""
        with tf.Graph().as_default() as graph:
            inputs = [
                tf.compat.v1.placeholder(feed.dtype, [batch_size, *feed.shape[1:]], "memplan_input")
                for feed in self.graph.inputs
            ]
            texts = {
                feed.ref: feed for feed in self.graph.feeds if feed.dtype == tf.string and not feed.shape.rank
            }
            variables = {name: _Unset(name, spec) for name, spec in self.specs.items()}
            values: dict[str, Any] = {**variables}
            values |= {ref.node: tf.compat.v1.placeholder(tf.string, (), "memplan_text") for ref in texts}
            others = replace(self.graph, feeds=[feed for feed in self.graph.feeds if feed.ref not in texts])
            scope, findings = others.run(inputs, values, is_training=False)
        weights = (variables[name].value for name in self.trainable)
        tokens = (op.get_attr("token") for op in graph.get_operations() if op.type.startswith("PyFunc"))
        unrun = sorted(set(filter(None, map(stand_ins.replaced_type, tokens))))
        outputs = [scope.value(ref) for ref in self.graph.outputs]
        return Trial(scope, graph, weights, batch_size), outputs, findings, unrun

    def takes_any_batch_size(self) -> bool:
        size = (self.graph.saved_batch_size or 0) * _TRIAL_BATCH_SIZE
        try:
            saved, other = (self.trial(each)[1] for each in (size // _TRIAL_BATCH_SIZE, size))
        except ShapeConflictError:
            return False
        pairs = zip(saved, other, strict=True)
        return all(
            b.shape.is_compatible_with([a.shape[0] * _TRIAL_BATCH_SIZE, *a.shape[1:]]) for a, b in pairs
        )

    def outputs(self, inputs: list[Any], variables: dict[str, Any], is_training: bool) -> list[Any]:
        replica = re.match(r"replica_\d+/", tf.get_current_name_scope())
        scope, _ = self.graph.run(inputs, variables, is_training, replica[0] if replica else "")
        if is_training and replica is None:
            self.opened.mark_checkpoints(scope)
        return [_by_example(scope.value(ref), inputs[0].shape[0]) for ref in self.graph.outputs]


class _Unset:
    """A variable in a trial."""

    def __init__(self, name: str, spec: Any) -> None:
        self.shape, self.dtype = spec.shape, spec.dtype
        self.value = tf.compat.v1.placeholder(spec.dtype, spec.shape, exact_name(name))

    def __tf_tensor__(self, dtype: Any = None, name: Any = None) -> Any:
        return self.value

    def assign(self, value: Any) -> None:
        """A trial changes nothing."""


def _by_example(tensor: Any, batch_size: int | None) -> Any:
    while tensor.op.type == "Identity":  # Keras's losses look for the logits behind a softmax
        tensor = tensor.op.inputs[0]
    if batch_size is None or tensor.shape[0] == batch_size:
        return tensor
    return tf.reshape(tensor, [batch_size, -1, *tensor.shape[1:]])


def graph_model(opened: OpenedGraph, warnings: list[str]) -> Any:
    """Creates variables."""
    warnings += opened.saved.notices
    with opened.explaining_conflicts():
        forward = _Pass(opened, warnings)
        graph = forward.graph
        size = forward.trial_size
        _, outputs, findings, unrun = forward.trial(size)
        with outputs[0].graph.as_default():
            layer_outputs = [_by_example(tensor, size) for tensor in outputs]
        layer = GraphLayer(forward, layer_outputs)
        if graph.saved_batch_size is not None and not forward.takes_any_batch_size():
            layer.fixed_batch_size = size
        layer.why_not_runnable = _why_not_runnable(graph, findings, unrun)
        warnings += [_derivation(forward), *findings.warnings()]
        _add_weights(layer, forward, warnings)
    inputs = [
        keras.Input(tuple(feed.shape[1:]), dtype=feed.dtype.name, name=_plain(feed.name))
        for feed in graph.inputs
    ]
    named = [
        keras.layers.Identity(name=_plain(f"{opened.output_aliases.get(ref, ref)}_output"))(output)
        for ref, output in zip(graph.outputs, layer(inputs), strict=True)
    ]
    return keras.Model(
        inputs if len(inputs) > 1 else inputs[0], named if len(named) > 1 else named[0], name="saved"
    )


def _plain(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.]", ".", name).lstrip("_.")


def _derivation(forward: _Pass) -> str:
    has_norm = any(node.op in (MOMENTS, FUSED) for node in forward.graph.body.values())
    return (
        "The file holds a forward pass, so the backward pass and the optimizer's state were derived"
        f"{', with its frozen weights as trainable' if forward.is_frozen else ''}. "
        f"{'Its batch norm takes each batch for its statistics again. ' if has_norm else ''}"
        "Any dropout that it was saved without is not counted."
    )


def _why_not_runnable(graph: ForwardGraph, findings: Findings, unrun: Sequence[str]) -> str | None:
    reasons = {
        "it has ops that this TensorFlow lacks, or that reach outside the graph": unrun,
        "it has a TensorFlow 1 loop": findings.loops,
        "its data decides a branch": findings.guessed_branches,
        "it has an input with no batch axis": [
            str(f.ref) for f in graph.feeds if f.shape.rank and f not in graph.inputs
        ],
    }
    return next((f"{reason} ({some(names)})" for reason, names in reasons.items() if names), None)


def _add_weights(layer: GraphLayer, forward: _Pass, warnings: list[str]) -> None:
    opened, specs = forward.opened, forward.specs
    if sum(spec.shape.num_elements() for spec in specs.values()) > _MOST_WEIGHTS:
        raise InputError(
            f"{opened.saved.path} declares over {_MOST_WEIGHTS:,} weights. Narrow it with --outputs."
        )
    stored, missing = StoredValues(opened.body, opened.saved.checkpoint_prefix), []
    for name, spec in specs.items():
        value = stored.value(name, spec)
        missing += [name] if value is None else []
        is_scale = spec.shape.rank == 1 and re.search("gamma|scale|var", name.rpartition("/")[2])
        initializer = "glorot_uniform" if spec.shape.rank > 1 and spec.dtype.is_floating else "zeros"
        layer.by_node[name] = variable = layer.add_weight(
            shape=tuple(spec.shape),
            dtype=spec.dtype.name,
            initializer="zeros" if value is not None else "ones" if is_scale else initializer,
            trainable=name in forward.trainable,
            name=name.replace("/", "."),
        )
        if value is not None:
            variable.assign(value)
    if missing:
        which = "its variables" if len(missing) == len(specs) else some(missing)
        warnings.append(f"No values of {which} lie beside {opened.saved.path.name}, so they start at random.")
