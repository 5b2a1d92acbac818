"""Describes one training step as plain records. Ops and tensors refer to each other by index."""

import hashlib
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import cached_property
from typing import Any

from memplan.analyze.graph.variant import Variant
from memplan.result import TransformReport
from memplan.topology import Topology

_GRAPPLER_NAME = re.compile(r"gradient_tape/|ArithmeticOptimizer/|-LayoutOptimizer$")
_NEW_LAYOUT = re.compile(r"To(N[CDHW]+)-LayoutOptimizer$")
STAND_IN_INPUT = "Input"  # starts the type of an op that stands for what a queue or an iterator yields


class Phase(StrEnum):
    FORWARD = "forward"
    BACKWARD = "backward"
    UPDATE = "update"


class Category(StrEnum):
    """What a buffer is for."""

    WEIGHTS = "weights"
    OPTIMIZER_STATE = "optimizer_state"
    CONSTANTS = "constants"
    INPUTS = "inputs"
    ACTIVATIONS = "activations"
    GRADIENTS = "gradients"
    TEMPORARIES = "temporaries"


@dataclass(frozen=True, slots=True)
class Tensor:
    """An op's output. A variable's handle has the shape and element size of the variable."""

    producer: int
    dtype: str
    element_bytes: int
    shape: tuple[int, ...] | None  # None where the graph does not determine it
    resident: Category | None = None  # set where the step neither allocates nor frees it
    is_handle: bool = False
    on_host: bool = False  # in the host's memory, though the step runs on a GPU
    copies: int = 1  # that a loop's iterations leave
    is_shape_assumed: bool = False  # it has this shape only if a conditional takes the branch that is counted

    @property
    def size_bytes(self) -> int:
        """The bytes that the tensor takes in the device's memory."""
        return 0 if self.on_host else self.data_bytes * self.copies

    @property
    def data_bytes(self) -> int:
        """The bytes of its elements, or zero for an unknown shape, which `Graph.unsized` then lists."""
        return 0 if self.shape is None else math.prod(self.shape) * self.element_bytes


@dataclass(frozen=True, slots=True)
class Op:
    name: str
    type: str
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    after: tuple[int, ...] = ()  # ops that must have run first
    phase: Phase = Phase.FORWARD
    stateful: bool = False
    clone: int = 0
    layer: str = ""
    collective: int | None = None  # ops with the same number run together, one on each clone
    attrs: dict[str, Any] = field(default_factory=dict)
    uploads: tuple[int, ...] = ()  # positions of the inputs that are copied to its GPU from elsewhere
    repeats: int = 1  # the iterations of a loop that it stands for
    inside: "Graph | None" = None  # the ops that a loop or a conditional runs, where they are known


@dataclass(frozen=True)
class Batch:
    """How the examples of one update are shared out."""

    size: int | None = None  # over all replicas and micro-batches
    topology: Topology = field(default_factory=Topology)
    accumulate: int = 1  # the step runs once for each of this many micro-batches


@dataclass(frozen=True)
class NodeNames:
    """Connects the names that users know to the ops of the optimized graph."""

    renamed: dict[str, str] = field(default_factory=dict)  # op that Grappler removed -> its successor
    in_file: dict[str, str] = field(default_factory=dict)  # op that a file lacks -> its node there, or ""
    collection: tuple[str, ...] = ()  # the graph's "checkpoints" collection
    reference_nodes: tuple[str, ...] = ()  # the checkpoint nodes that the model's users picked by hand


@dataclass(frozen=True)
class ModelFacts:
    """What reports and levers need to know about the model behind a step."""

    trainable_parameters: int = 0
    has_batch_norm: bool = False  # that takes its statistics from the examples of one run
    can_train: bool = True  # whether `memplan train` can run it


@dataclass(frozen=True)
class Backend:
    """What the ops were made by and for. The same model has other ops on another backend."""

    versions: str = ""  # of TensorFlow and Keras
    gpu: str = ""  # the kind of GPU that Grappler optimized for, if any
    precision: str = "float32"
    xla: bool = False  # whether XLA compiles the step
    program_digest: str = ""  # under XLA, of the ops with all their attributes and constants
    is_fused: bool = False  # the ops stand for XLA's kernels, as a search estimates them
    is_cost_graph: bool = False  # sizes and costs are given, and there is no allocator


class UncountedMemory(str):
    """A warning that some memory is not counted, which makes each peak a lower bound."""


class UncountedWeights(UncountedMemory):
    """A warning that the step lacks some of the model's trainable weights, or their gradients and update."""


@dataclass(frozen=True)
class Caveats:
    """What the user has to be told about a step's figures."""

    warnings: tuple[str, ...] = ()
    is_lower_bound: bool = False
    lacks_weights: bool = False  # so no figure shows that the model fits


@dataclass(frozen=True)
class SmallerGraph:
    """The ops of a step with open sizes, where the batch or the length is smaller than the largest."""

    graph: "Graph"
    size: int
    largest_size: int


@dataclass(frozen=True)
class Graph:
    """The ops and tensors of a step, which is all that the simulator and the search see of it."""

    ops: tuple[Op, ...]  # each after all that it depends on, and otherwise in program order
    tensors: tuple[Tensor, ...]
    fetches: tuple[int, ...] = ()  # tensors that the step returns
    num_clones: int = 1  # how many it holds; one may stand for all
    split_devices: tuple[
        str, ...
    ] = ()  # by clone, if those are no replicas but each hold a part of the model
    batch: Batch = Batch()
    names: NodeNames = NodeNames()
    model: ModelFacts = ModelFacts()
    backend: Backend = Backend()
    caveats: Caveats = Caveats()
    transforms: tuple[TransformReport, ...] = ()
    tail_start: int | None = None  # the ops from this index on must run after all others
    copy_count: int = 0  # so many ops at the end only copy tensors to the host and back
    server_update: "Graph | None" = None  # what parameter servers do with the gradients that it returns
    smaller: tuple[SmallerGraph, ...] = ()  # if the step also runs smaller inputs

    def with_warnings(self, *warnings: str, first: bool = False) -> "Graph":
        old = self.caveats.warnings
        is_lower_bound = self.caveats.is_lower_bound or any(isinstance(w, UncountedMemory) for w in warnings)
        lacks_weights = self.caveats.lacks_weights or any(isinstance(w, UncountedWeights) for w in warnings)
        joined = (*warnings, *old) if first else (*old, *warnings)
        return replace(self, caveats=Caveats(joined, is_lower_bound, lacks_weights))

    @cached_property
    def predecessors(self) -> list[tuple[int, ...]]:
        return [
            tuple(dict.fromkeys([*(self.tensors[tensor].producer for tensor in op.inputs), *op.after]))
            for op in self.ops
        ]

    @cached_property
    def consumers(self) -> list[list[int]]:
        """For each tensor, the ops that read it."""
        consumers: list[list[int]] = [[] for _ in self.tensors]
        for index, op in enumerate(self.ops):
            for tensor in dict.fromkeys(op.inputs):
                consumers[tensor].append(index)
        return consumers

    @cached_property
    def collectives(self) -> dict[int, list[int]]:
        members: dict[int, list[int]] = {}
        for index, op in enumerate(self.ops):
            if op.collective is not None:
                members.setdefault(op.collective, []).append(index)
        return members

    @cached_property
    def op_by_name(self) -> dict[str, int]:
        return {op.name: index for index, op in enumerate(self.ops)}

    @cached_property
    def sizes_bytes(self) -> list[int]:
        return [tensor.size_bytes for tensor in self.tensors]

    @cached_property
    def resident_bytes_by_clone(self) -> list[int]:
        sizes_bytes = [0] * self.num_clones
        for tensor in (tensor for tensor in self.tensors if tensor.resident is not None):
            sizes_bytes[self.ops[tensor.producer].clone] += tensor.size_bytes
        return sizes_bytes

    @cached_property
    def unsized(self) -> list[int]:
        """The tensors in use whose size the graph does not determine."""
        return [
            index
            for index, tensor in enumerate(self.tensors)
            if tensor.shape is None and (self.consumers[index] or index in self.fetches)
        ]

    def shape(self, tensor: int) -> tuple[int, ...]:
        """Returns the shape of a tensor that is known to have one."""
        shape = self.tensors[tensor].shape
        assert shape is not None
        return shape

    def tensor_name(self, tensor: int) -> str:
        op = self.ops[self.tensors[tensor].producer]
        port = op.outputs.index(tensor)
        return f"{op.name}:{port}" if port else op.name

    def listed_name(self, op: int) -> str:
        """Returns the op's name in a list of nodes, or nothing if the user's graph has no such op."""
        name = self.ops[op].name
        return self.names.in_file.get(name, self.aliases.get(op, name))

    @cached_property
    def aliases(self) -> dict[int, str]:
        """Names Grappler's own forward ops after the model's, as in `conv1/Relu:NCHW` for a transpose."""
        merged = {new: old for old, new in self.names.renamed.items() if not _GRAPPLER_NAME.search(old)}
        aliases: dict[int, str] = {}
        taken: set[str] = set()
        for index, op in enumerate(self.ops):
            if op.phase is not Phase.FORWARD or not _GRAPPLER_NAME.search(op.name):
                continue
            alias = merged.get(op.name)
            if op.inputs and (layout := _NEW_LAYOUT.search(op.name)):
                source = self.tensors[op.inputs[0]].producer
                alias = f"{aliases.get(source, self.ops[source].name)}:{layout[1]}"
            if alias and alias not in taken:
                aliases[index] = alias
                taken.add(alias)
        return aliases

    def op_bytes(self, op: Op) -> int:
        """Adds up the op's results and its known inner memory, without inputs that a loop passes on."""
        sources = op.attrs.get("passed_on") or [-1] * len(op.outputs)
        made = (tensor for tensor, source in zip(op.outputs, sources, strict=True) if source < 0)
        return sum(self.sizes_bytes[tensor] for tensor in made) + int(op.attrs.get("inner_bytes", 0))

    def with_tail_last(self, order: Sequence[int]) -> list[int]:
        """Returns the same order, but with the ops from `tail_start` on after all others."""
        is_sorted = self.tail_start is None or self.copy_count  # copies get their places afterwards
        return list(order) if is_sorted else sorted(order, key=self.is_in_tail)

    def is_in_tail(self, op: int) -> bool:
        return self.tail_start is not None and self.tail_start <= op < self.own_op_count

    @property
    def own_op_count(self) -> int:
        """Counts the ops that come before the copies to the host and back."""
        return len(self.ops) - self.copy_count

    @property
    def is_compiled_in_parts(self) -> bool:
        """Tells whether XLA compiles each replica's passes and its update, and not the step as a whole."""
        return self.backend.xla and self.batch.topology.num_replicas > 1

    @cached_property
    def variant(self) -> Variant:
        return Variant.of(self.transforms)

    def is_source(self, op: int) -> bool:
        """Tells whether the op only names a resident tensor, and so does no work."""
        outputs = self.ops[op].outputs
        return bool(outputs) and self.tensors[outputs[0]].resident is not None

    @cached_property
    def fingerprint(self) -> str:
        """A hash that two graphs share exactly when an order of op indices means the same in both."""
        shapes = [None if tensor.is_shape_assumed else tensor.shape for tensor in self.tensors]
        return digest(
            [
                (op.type, op.clone, op.inputs, sorted(op.after), [shapes[tensor] for tensor in op.outputs])
                for op in self.ops
            ]
        )

    @cached_property
    def weights_fingerprint(self) -> str:
        """Identifies the model across devices and library versions, which change its ops."""
        if self.backend.is_cost_graph:
            return self.fingerprint
        return digest(self._resident_shapes(Category.WEIGHTS))

    @cached_property
    def source_fingerprint(self) -> str:
        """A hash of the model together with its optimizer and its batch."""
        others = self._resident_shapes(Category.OPTIMIZER_STATE), self._resident_shapes(Category.INPUTS)
        return digest((self.weights_fingerprint, others))

    def _resident_shapes(self, category: Category) -> list[tuple[tuple[int, ...], str]]:
        """Lists a category's shapes, without the counters and seeds that libraries add and drop."""
        return sorted(
            (t.shape, t.dtype)
            for t in self.tensors
            if t.resident is category and t.shape and self.ops[t.producer].clone == 0
            if "float" in t.dtype or not t.is_handle
        )


def digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]
