"""Describes each buffer of a predicted step in the terms that reports use."""

from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from memplan.analyze.graph.records import Category, Graph, Phase
from memplan.analyze.simulate.predictor import Prediction
from memplan.analyze.simulate.simulator import Integers
from memplan.detail import Fate, LiveTensor

_CATEGORY_OF_PHASE = {
    Phase.FORWARD: Category.ACTIVATIONS,
    Phase.BACKWARD: Category.GRADIENTS,
    Phase.UPDATE: Category.TEMPORARIES,
}
MADE_IN_THE_STEP = frozenset(_CATEGORY_OF_PHASE.values())
_MOST_OPS_TO_A_WEIGHT = 16


class StepBuffers:
    """The buffers of the fullest device. An event is a position in its timeline."""

    def __init__(self, graph: Graph, prediction: Prediction) -> None:
        self.graph, self.order = graph, prediction.order
        self.timeline = timeline = prediction.contents or prediction.timeline
        count, events = len(timeline.sizes_bytes), np.arange(len(timeline.events))
        self.made_at = np.full(count, -1)
        self.freed_at = np.full(count, len(events))  # past the end, for one that outlives the step
        is_made = timeline.events >= 0
        self.made_at[timeline.buffers[is_made]] = events[is_made]
        self.freed_at[timeline.buffers[~is_made]] = events[~is_made]
        self.in_use_bytes: Integers = np.cumsum(timeline.tensor_changes_bytes)
        self.peak_event = int(self.in_use_bytes.argmax())

    def op_at(self, event: int) -> int:
        return int(self.order[max(self.timeline.event_runs[event], 0)])

    @cached_property
    def backward_event(self) -> int | None:
        """Finds where the backward pass starts, ignoring its ops on constants, which may run sooner."""
        graph, timeline = self.graph, self.timeline
        is_backward = np.array([op.phase is Phase.BACKWARD for op in graph.ops])
        leads_back = is_backward.copy()  # an op on the optimizer's state alone may count as forward
        for op in np.arange(len(graph.ops))[::-1]:
            leads_back[list(graph.predecessors[op])] |= leads_back[op]
        is_forward = leads_back & np.array([op.phase is Phase.FORWARD for op in graph.ops])
        ops, in_step = self.order[np.maximum(timeline.event_runs, 0)], timeline.event_runs >= 0
        tensors = timeline.tensors[timeline.buffers]
        is_first = np.zeros(len(tensors), np.bool_)  # of its tensor, and so no rerun
        is_first[np.unique(tensors, return_index=True)[1]] = True
        counts = in_step & is_first & (tensors >= 0) & is_forward[ops] & ~self._is_rerun
        forward_bytes = np.cumsum(timeline.tensor_changes_bytes * counts)
        late = np.flatnonzero(is_backward[ops] & in_step & (forward_bytes >= 0.99 * forward_bytes[-1]))
        return int(late[0]) if len(late) else None

    @cached_property
    def _is_rerun(self) -> NDArray[np.bool_]:
        return self._repeats[np.maximum(self.timeline.event_runs, 0)]

    @cached_property
    def _repeats(self) -> NDArray[np.bool_]:
        """Tells for each run whether its op has run before."""
        repeats = np.ones(len(self.order), np.bool_)
        repeats[np.unique(self.order, return_index=True)[1]] = False
        return repeats

    @cached_property
    def last_tensors(self) -> Integers:
        """Names each buffer after the last tensor written into it. If a ReLU works in place in a
        convolution's buffer, what stays there for the backward pass is the ReLU's result.
        """
        graph, timeline = self.graph, self.timeline
        last_tensors = timeline.tensors.copy()
        for buffer, tensor, run in timeline.takeovers.tolist():
            first, event = int(timeline.tensors[buffer]), self.made_at[buffer]
            if event < 0 or first < 0 or graph.tensors[first].resident is not None:
                continue
            phases = {graph.ops[graph.tensors[each].producer].phase for each in (first, tensor)}
            if len(phases) == 1 and self._repeats[run] == self._repeats[timeline.event_runs[event]]:
                last_tensors[buffer] = tensor
        return last_tensors

    def is_rerun(self, tensor: int) -> bool:
        return bool(self._runs_by_op[self.graph.tensors[tensor].producer] > 1)

    @cached_property
    def _runs_by_op(self) -> Integers:
        return np.bincount(self.order, minlength=len(self.graph.ops))

    def category(self, buffer: int) -> Category:
        index = int(self.last_tensors[buffer])
        if index < 0:
            return Category.TEMPORARIES
        tensor = self.graph.tensors[index]
        if tensor.resident is None:
            return _CATEGORY_OF_PHASE[self.graph.ops[tensor.producer].phase]
        return tensor.resident

    def fate(self, buffer: int) -> Fate:
        category = self.category(buffer)
        if category not in MADE_IN_THE_STEP:
            return "resident"
        index = int(self.last_tensors[buffer])
        turn = self.backward_event
        if category is Category.ACTIVATIONS and turn and self.made_at[buffer] < turn <= self.freed_at[buffer]:
            return "recomputed" if self._is_rerun[self.made_at[buffer]] else "kept"
        return "recomputed" if index >= 0 and self.is_rerun(index) else "transient"

    def describe(self, buffer: int) -> LiveTensor:
        index, size_bytes = int(self.last_tensors[buffer]), int(self.timeline.sizes_bytes[buffer])
        if index >= 0:
            return describe_tensor(self.graph, index).model_copy(update={"size_bytes": size_bytes})
        op = self.graph.ops[self.op_at(self.made_at[buffer])]
        category = Category.TEMPORARIES.value
        return LiveTensor(
            name=op.name, layer=op.layer, category=category, dtype="", shape=None, size_bytes=size_bytes
        )


def describe_tensor(graph: Graph, index: int) -> LiveTensor:
    tensor = graph.tensors[index]
    # A variable or an input is an argument of the step, and takes its place from its first reader.
    readers = graph.consumers[index] if tensor.resident else []
    op = graph.ops[readers[0] if readers else tensor.producer]
    name = op.name if tensor.is_handle else graph.tensor_name(index)
    if tensor.resident is Category.OPTIMIZER_STATE and (weight := _updated_weight(graph, index)) is not None:
        op = graph.ops[graph.consumers[weight][0]]
        name = f"{op.layer or op.name}/optimizer_state"
    return LiveTensor(
        name=name,
        layer=op.layer,
        category=(tensor.resident or _CATEGORY_OF_PHASE[op.phase]).value,
        dtype=tensor.dtype,
        shape=list(tensor.shape or ()),
        size_bytes=tensor.size_bytes,
    )


def _updated_weight(graph: Graph, state: int) -> int | None:
    """Follows a slot of the optimizer to the nearest weight that it changes. A counter serves them all."""
    frontier = set(graph.consumers[state]) if graph.tensors[state].shape else set()
    for _ in range(_MOST_OPS_TO_A_WEIGHT):
        for op in map(graph.ops.__getitem__, sorted(frontier)):
            if op.inputs and graph.tensors[op.inputs[0]].resident is Category.WEIGHTS:
                return op.inputs[0]
        frontier = {
            reader for op in frontier for made in graph.ops[op].outputs for reader in graph.consumers[made]
        }
    return None
