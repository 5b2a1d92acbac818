"""Gradient accumulation: the step runs once for each micro-batch, and its update only on the last.

The update is traced in line, behind a counter, so that a plan orders its ops like any others. A `Switch` then
marks them dead on the other runs, as TensorFlow does with a branch that is not taken. So the step stays one
function with one set of constants. On one device XLA compiles it all, and gets a conditional.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import tensorflow as tf

from memplan.analyze.graph.records import Graph, Phase
from memplan.load.capture.gradient_sums import COUNTER_WRITE, Accumulator, SumVariables
from memplan.load.capture.program import Program
from memplan.load.capture.records import with_optimizer_state
from memplan.load.graphdef.nodes import END, add_constant, add_node, producer_name
from memplan.load.private.layers import nested_layers
from memplan.load.replicas.sharding import Sharding
from memplan.result import TransformReport
from memplan.step import Step
from memplan.transforms.base import Transform
from memplan.workload import ModelRequest

_SOURCE_TYPES = ("Const", "HostConst", "Placeholder")


class Accumulation(Transform):
    def __init__(self, micro_batches: int) -> None:
        self._count = micro_batches
        self._variables = SumVariables(micro_batches)  # a traced function does not keep its variables alive

    @classmethod
    def requested(cls, request: ModelRequest) -> Self | None:
        return cls(request.accumulate) if request.accumulate > 1 else None

    def report(self) -> TransformReport:
        description = f"Each update adds up the gradients of {self._count} micro-batches."
        return TransformReport(kind="accumulation", description=description, micro_batches=self._count)

    def before_tracing(self, program: Program) -> Program:
        self._program = replace(program, run_size=program.run_size // self._count, body=self._body)
        return self._program

    def _body(self, program: Program, clone_batches: Sequence[Any]) -> Any:
        def clone_step(*batch: Any) -> Any:
            losses, gradients = program.gradients(batch, self._count)
            if program.unreached:
                return losses
            model = program.workload.model
            sharding = Sharding.of(model.optimizer)  # whose sums are shards too
            return losses, sharding.scattered(gradients, model.trainable_weights) if sharding else gradients

        outputs = program.on_every_clone(clone_step, clone_batches)
        if program.unreached:
            return outputs
        losses, gradients = zip(*outputs, strict=True)
        workload, strategy = program.workload, program.strategy
        is_one_program = workload.xla and program.topology.num_replicas == 1
        sums = Accumulator(self._variables, program.devices, workload.model.optimizer, is_one_program)
        sums.add(losses, gradients, workload.model.trainable_weights, program.shared)

        def apply_totals() -> Any:
            if program.topology.num_replicas == 1:
                return (program.apply(sums.totals()),)
            return strategy.experimental_local_results(strategy.run(lambda: program.apply(sums.totals())))

        logged = sums.update(apply_totals, workload.update.logged_names)
        return tuple(scalars | more for scalars, more in zip(losses, logged, strict=True))

    def apply(self, step: Step) -> Step:
        graph = _with_update_last(step.graph).with_warnings(*self._warnings(step.graph))
        graph = replace(graph, batch=replace(graph.batch, accumulate=self._count))
        return replace(step, graph=graph, final_edits=(*step.final_edits, _skip_update))

    def _warnings(self, graph: Graph) -> list[str]:
        """Says where the update differs from that of the whole batch."""
        program = self._program
        return differences(program.workload.model, graph.model.has_batch_norm, program.run_size)


def differences(model: Any, has_batch_norm: bool, micro_batch_size: int | None) -> list[str]:
    warnings = []
    if has_batch_norm:
        warnings.append(
            f"Batch norm sees micro-batches of {micro_batch_size} on a device, not the whole batch, so "
            "its statistics are noisier, and its moving averages move once a micro-batch."
        )
    if any(
        getattr(loss, "reduction", None) == "sum" for loss in tf.nest.flatten(getattr(model, "loss", None))
    ):
        warnings.append(
            "The micro-batches' losses are averaged, so a loss with reduction='sum' is smaller than "
            "that of the whole batch by the factor of --accumulate."
        )
    if model is not None and _masks_its_outputs(model):
        warnings.append(
            "A masked loss is averaged within each micro-batch, so the steps of a sequence count for more in "
            "one that has much padding than they would in the whole batch."
        )
    return warnings


def _masks_its_outputs(model: Any) -> bool:
    """Looks for a layer that makes a mask, and for an output that still has the steps of a sequence."""
    layers = nested_layers(model)
    makes_mask = any(getattr(each, "mask_zero", False) or hasattr(each, "mask_value") for each in layers)
    outputs = getattr(model, "outputs", None)  # which a subclassed model does not list
    return makes_mask and (not outputs or any(len(output.shape) > 2 for output in outputs))


def _counter_writes(graph: Graph) -> list[int]:
    """Returns the op that ends each clone's micro-batch. The ops after the last of them are the update."""
    writes = (index for index, op in enumerate(graph.ops) if op.type == "AssignVariableOp")
    return [index for index in writes if graph.ops[index].name.startswith(COUNTER_WRITE)]


def _with_update_last(graph: Graph) -> Graph:
    """Orders the update last, so that a run that skips it allocates until then exactly as a full run does."""
    ops, writes = list(graph.ops), _counter_writes(graph)
    end = writes[-1] + 1
    is_followed = {each for op in range(end) if not graph.is_source(op) for each in graph.predecessors[op]}
    for write in writes:
        of_clone = [i for i, op in enumerate(ops) if op.clone == ops[write].clone and not graph.is_source(i)]
        sinks = (index for index in of_clone if index < write and index not in is_followed)
        ops[write] = replace(ops[write], after=tuple(sorted({*ops[write].after, *sinks})))
        update = {index for index in of_clone if index >= end}
        for index in update:
            ops[index] = replace(ops[index], phase=Phase.UPDATE)  # it reads sums, and no gradient
            if update.isdisjoint(graph.predecessors[index]):
                ops[index] = replace(ops[index], after=tuple(sorted({*ops[index].after, write})))
    graph = replace(graph, ops=tuple(ops))
    has_tail = len(writes) > 1 or graph.is_compiled_in_parts
    return replace(graph, tensors=with_optimizer_state(graph), tail_start=end if has_tail else None)


def _skip_update(graph_def: Any, graph: Graph) -> None:
    """Makes a GraphDef, pinned or not, that ends in `END` update only on the last run, and else log NaN."""
    write = _counter_writes(graph)[-1]
    nodes = {node.name: node for node in graph_def.node}
    dead = {END, *(graph.ops[op].name for op in range(write + 1, len(graph.ops)) if not graph.is_source(op))}
    for node in graph_def.node:
        if not dead.isdisjoint(map(producer_name, node.input)):
            dead.add(node.name)
    work = [node for node in graph_def.node if node.name not in dead and node.op not in _SOURCE_TYPES]
    followed = {producer_name(name) for node in work for name in node.input}
    sinks = [f"^{node.name}" for node in work if node.name not in followed]
    is_last, is_earlier = _add_switch(graph_def, nodes[graph.ops[write].name], sinks)
    for node in (node for node in graph_def.node if node.name in dead):
        if dead.isdisjoint(map(producer_name, node.input)):
            node.input.append(is_last)

    results = {graph.ops[graph.tensors[t].producer].name: graph.tensors[t].dtype for t in graph.fetches}
    for name, dtype in (results | {END: "bool"}).items():
        source = name
        while producer_name(source) in dead and nodes[producer_name(source)].op == "Identity":
            source = nodes[producer_name(source)].input[0]
        if name in dead:
            known = None if producer_name(source) in dead else source
            _add_merge(graph_def, nodes[name], tf.as_dtype(dtype), known, is_earlier)


def _add_switch(graph_def: Any, write: Any, waits: Sequence[str]) -> tuple[str, str]:
    """Returns two control inputs: one is alive on the last micro-batch, and the other on the earlier ones."""

    def add(name: str, op_type: str, inputs: Sequence[str], **types: Any) -> str:
        return add_node(graph_def, f"{write.name}/{name}", op_type, inputs, write.device, **types)

    position = add("read", "ReadVariableOp", [write.input[0], *waits], dtype=tf.int64)
    has_more = add("has_more", "Cast", [position], SrcT=tf.int64, DstT=tf.bool)
    switch = add("switch", "Switch", [has_more, has_more], T=tf.bool)
    last, earlier = (add(f"port_{port}", "Identity", [f"{switch}:{port}"], T=tf.bool) for port in (0, 1))
    return f"^{last}", f"^{earlier}"


def _add_merge(graph_def: Any, result: Any, dtype: Any, known: str | None, is_earlier: str) -> None:
    """Gives a result a value for the runs that skip the update, as a function cannot return a dead tensor."""
    name, other, device = result.name, f"{result.name}/earlier", result.device
    result.name = f"{name}/last"
    if known is None:
        add_constant(graph_def, other, dtype == tf.bool or math.nan, dtype, device, is_earlier)
    else:
        add_node(graph_def, other, "Identity", [known, is_earlier], device, T=dtype)
    for node in graph_def.node:  # what waits for it must still be dead when it is
        if f"^{name}" in node.input:
            node.input[:] = [f"^{result.name}" if each == f"^{name}" else each for each in node.input]
    add_node(graph_def, name, "Merge", [result.name, other], device, T=dtype)
    graph_def.node[-1].attr["N"].i = 2
