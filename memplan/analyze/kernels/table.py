"""Says what each of TensorFlow's kernels does with memory and time. A new kernel rule is a row here.

An op that no row names allocates only its outputs, and takes as long as moving its operands.
"""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cache
from typing import Any

from memplan.analyze.devices.device import Device
from memplan.analyze.graph.records import Graph, Op
from memplan.analyze.kernels import collectives, cpu, cudnn, cudnn_rnn, gpu, products, views
from memplan.analyze.kernels.convolution import CONVOLUTION_TYPES
from memplan.analyze.kernels.steps import Mark, Steps


class Role(Enum):
    """The kinds of op that the search and the reports treat specially."""

    CONSTANT = auto()
    VARIABLE_READ = auto()
    IDENTITY = auto()
    PRODUCT = auto()  # a convolution or a matrix product
    RANDOM = auto()
    LOOP = auto()
    CONDITIONAL = auto()
    CALL = auto()
    PYTHON_FUNCTION = auto()
    CUDNN_RNN = auto()


class Fusing(Enum):
    """How XLA joins an op with others in one kernel."""

    ELEMENTWISE = auto()  # it can be computed inside the kernels that read it
    LAST = auto()  # it takes such ops in, and its own result goes to memory


@dataclass(frozen=True)
class Rule:
    """What is known about one op type on one kind of device. Its functions get only ops of known shapes."""

    role: Role | None = None
    is_view: bool = False  # its outputs always share an input's buffer
    is_view_if: Callable[[Graph, Op], bool] | None = None
    viewed_input: int | None = 0  # None where each output shares the input at the same position
    # For each output, the inputs whose buffer it takes if nothing else refers to it. None stands for all.
    overwrites: dict[int, tuple[int, ...] | None] = field(default_factory=dict)
    temporaries: Callable[[Graph, Op, Device], Steps] | None = None
    temporary_overwrites: int | None = None  # the input whose buffer its first temporary may take
    tuning_bytes: Callable[[Graph, Op], int] | None = None  # one more temporary, in its first run only
    largest_output_first: bool = False
    updates: bool = False  # it writes its variables in place
    assigns: bool = False  # the variable at input 0 takes over the buffer of input 1
    is_sparse_access: bool = False  # it puts its variable in copy-on-read mode for good
    cost_class: str = ""  # a key of a device profile's `slowdown`
    flops: Callable[[Graph, Op], int] | None = None
    reads_only_its_result: bool = False
    fusing: Fusing | None = None


UNARY_TYPES = frozenset(
    {"Relu", "Relu6", "LeakyRelu", "Elu", "Selu", "Softplus", "Softsign", "Sigmoid", "Tanh", "Erf", "Erfc"}
    | {"Neg", "Abs", "Sign", "Square", "Sqrt", "Rsqrt", "Reciprocal", "Inv", "Exp", "Expm1", "Log", "Log1p"}
    | {"Sin", "Cos", "Floor", "Ceil", "Round", "LogicalNot", "ZerosLike", "OnesLike", "Snapshot"}
    | {"_UnaryOpsComposition"}
)
BINARY_TYPES = frozenset(
    {"Add", "AddV2", "Sub", "Mul", "Div", "RealDiv", "DivNoNan", "MulNoNan", "Pow", "SquaredDifference"}
    | {"Maximum", "Minimum", "FloorMod", "FloorDiv", "Xlogy", "Xdivy", "LogicalAnd", "LogicalOr"}
    | {"ReluGrad", "Relu6Grad", "LeakyReluGrad", "EluGrad", "SeluGrad", "SoftplusGrad", "SoftsignGrad"}
    | {"SigmoidGrad", "TanhGrad", "SqrtGrad", "RsqrtGrad", "ReciprocalGrad"}
)
REDUCTION_TYPES = frozenset({"Sum", "Mean", "Prod", "Max", "Min", "Any", "All"})
MISTYPED_OP, INTENDED_OP = "Relu", "Relu6"  # published lists of checkpoint nodes make this slip
_CROSS_ENTROPY = "(Sparse)?SoftmaxCrossEntropyWithLogits"
_BATCH_MATMUL = "BatchMatMul(V2|V3)?"
_DEPTHWISE = "DepthwiseConv2dNative"

_ROWS: list[tuple[re.Pattern[str], str | None, dict[str, Any]]] = []


def _row(types: str | Iterable[str], on: str | None = None, **fields: Any) -> None:
    """Sets fields of `Rule` for the op types that match, on "cpu", "gpu" or both. A later row wins."""
    _ROWS.append((re.compile(types if isinstance(types, str) else "|".join(types)), on, fields))


@cache
def rule_for(op_type: str, device_kind: str | None = None) -> Rule:
    """Returns an op's rule. Without a kind of device, it has only what holds on all of them."""
    rule = Rule()
    for types, on, fields in _ROWS:
        if on in (None, device_kind) and types.fullmatch(op_type):
            rule = replace(rule, **fields)
    return rule


def role_of(op: Op) -> Role | None:
    return rule_for(op.type).role


# Outputs that share an input's buffer.
_row("Identity|RefIdentity|Reshape|ExpandDims|Squeeze|Bitcast|EnsureShape|CheckNumerics", is_view=True)
_row("StopGradient|PreventGradient|DebugGradientIdentity", is_view=True)
_row("IdentityN", viewed_input=None)
_row([*REDUCTION_TYPES, "Tile|BroadcastTo|Pad|PadV2|Pack"], is_view_if=views.keeps_size)
_row("Split|SplitV|Unpack|Slice", is_view_if=views.cuts_aligned_rows)
_row("Split", viewed_input=1)
_row("StridedSlice", is_view_if=views.slices_aligned_rows)
_row("Transpose", is_view_if=views.moves_only_unit_axes)
_row("Cast", is_view_if=views.keeps_dtype)
_row("AddN", is_view_if=lambda graph, op: len(op.inputs) == 1)

# Outputs that are written in place.
_row(UNARY_TYPES, overwrites={0: (0,)})
_row(BINARY_TYPES, overwrites={0: (0, 1)})
_row("BiasAdd|Softmax|LogSoftmax|ClipByValue|CollectiveReduceV2", overwrites={0: (0,)})
_row(_CROSS_ENTROPY, overwrites={1: (0,)})
_row("Select|SelectV2", overwrites={0: (1, 2)})
_row("AddN", overwrites={0: None})
_row("MaxPoolGrad", on="cpu", overwrites={0: (0,)}, temporary_overwrites=1)
_row("LeftShift|RightShift", on="gpu", overwrites={0: (0, 1)})
_row("SelectV2", on="gpu", overwrites={0: (0, 1, 2)})
_row(".*PartitionedCall", largest_output_first=True)  # as XLA allocates them

# Variables. TensorFlow 1's updates take a reference to the variable's buffer, and return it.
_row("AssignVariableOp", assigns=True)
_row("(Assign(Add|Sub)VariableOp|ResourceApply|ResourceStridedSliceAssign).*", updates=True)
_row("Assign(Add|Sub)?|(Sparse)?Apply.*", updates=True, is_view=True)
_row("Scatter(Nd)?(Add|Sub|Update|Mul|Div|Min|Max)", updates=True, is_view=True)
_row("Resource(Gather|Scatter|SparseApply|StridedSliceAssign).*", is_sparse_access=True)

# Temporaries.
_row("Einsum", temporaries=lambda graph, op, _: (*products.einsum_temporaries(graph, op), Mark.OUTPUTS))
_row(REDUCTION_TYPES, temporaries=gpu.transposed_for_reduction)
_row(_CROSS_ENTROPY, temporaries=lambda graph, op, _: (graph.sizes_bytes[op.outputs[0]], Mark.OUTPUTS))
_row("CollectiveReduceV2", temporaries=collectives.ring_chunks)

_row("Conv2DBackpropFilter", on="cpu", temporaries=cpu.filter_gradient)
_row("Conv2DBackpropInput", on="cpu", temporaries=cpu.input_gradient)
_row("Conv3DBackprop(Filter|Input)V2", on="cpu", temporaries=cpu.volume_gradient)
_row(f"{_DEPTHWISE}(BackpropInput|BackpropFilter)?", on="cpu", temporaries=cpu.depthwise)
_row("MaxPoolGrad", on="cpu", temporaries=cpu.max_pool_gradient)
_row(["MatMul", _BATCH_MATMUL], on="cpu", temporaries=cpu.float32_copies(0, 1, -1))
_row("FusedBatchNormGradV[23]|ResizeBilinearGrad", on="cpu", temporaries=cpu.float32_copies(-1))

_row(CONVOLUTION_TYPES, on="gpu", temporaries=cudnn.convolution)
_row("_?FusedBatchNorm.*", on="gpu", temporaries=cudnn.batch_norm)
_row(cudnn.POOLING_COPIES, on="gpu", temporaries=cudnn.pooling)
_row(cudnn_rnn.FORWARD_TYPES, temporaries=cudnn_rnn.forward_steps)
_row(REDUCTION_TYPES, on="gpu", temporaries=gpu.reduction)
_row("Softmax|LogSoftmax", on="gpu", temporaries=gpu.softmax)
_row("SoftmaxCrossEntropyWithLogits", on="gpu", temporaries=gpu.cross_entropy)
_row("ResizeBilinearGrad", on="gpu", temporaries=gpu.resize_gradient)
_row("TopKV2", on="gpu", temporaries=gpu.top_k)
_row("Round", on="gpu", temporaries=gpu.rounding)
_row("BiasAddGrad", on="gpu", tuning_bytes=gpu.bias_gradient_tuning_bytes)
# It folds the borders of a copy of its input.
_row("MirrorPadGrad", on="gpu", temporaries=lambda g, op, _: (g.sizes_bytes[op.inputs[0]], Mark.OUTPUTS))
# It keeps each pixel's range.
_row("RGBToHSV", on="gpu", temporaries=lambda graph, op, _: (graph.sizes_bytes[op.outputs[0]] // 3,))
# cuFFT overwrites the input of a transform to real numbers, so it gets a copy.
_row("IRFFT", on="gpu", temporaries=lambda graph, op, _: (graph.sizes_bytes[op.inputs[0]],))

# Time.
_row("Conv2DBackprop(Input|Filter)|Conv3DBackprop(Input|Filter)V2", cost_class="convolution_gradient")
_row(f"{_DEPTHWISE}(BackpropInput|BackpropFilter)?", cost_class="depthwise")
_row("MatMul|_FusedMatMul", cost_class="matrix_product", flops=products.matmul_flops)
_row(_BATCH_MATMUL, cost_class="batched_matrix_product", flops=products.matmul_flops)
_row("Einsum", cost_class="batched_matrix_product", flops=products.einsum_flops)
_row([*REDUCTION_TYPES, "BiasAddGrad|L2Loss|FusedBatchNorm(Grad)?V3"], cost_class="reduction")
_row("Tile|BroadcastTo|ConcatV2|Pack|Slice|StridedSlice|Split|SplitV|Pad", cost_class="copy")
_row("Select|SelectV2|GatherV2|SpaceToBatchND|BatchToSpaceND|Cast", cost_class="copy")
_row("Sigmoid|Tanh|Exp|Log|Erf|Erfc|Pow|Elu|Selu|Softplus|_UnaryOpsComposition", cost_class="transcendental")
_row(["Softmax|LogSoftmax", _CROSS_ENTROPY], cost_class="softmax")
_row("Transpose", cost_class="transpose")
_row("(Max|Avg)Pool(3D)?|ResizeBilinear|ResizeNearestNeighbor", cost_class="pooling")
_row("MaxPoolGrad|AvgPoolGrad|MaxPool3DGrad|ResizeBilinearGrad", cost_class="pooling_gradient")
_row("Random(Uniform|StandardNormal)|TruncatedNormal|StatelessRandom(Uniform|Normal)V2", cost_class="random")
_row("Slice|StridedSlice|GatherV2|ResourceGather", reads_only_its_result=True)

# Fusion under XLA.
_row([*UNARY_TYPES, *BINARY_TYPES, "BiasAdd|AddN|Cast|Select(V2)?|ClipByValue"], fusing=Fusing.ELEMENTWISE)
_row("(Less|Greater)(Equal)?|(Not)?Equal|IsFinite|BroadcastTo|Tile|Fill|OneHot", fusing=Fusing.ELEMENTWISE)
_row([*REDUCTION_TYPES, "BiasAddGrad|L2Loss|Softmax|LogSoftmax", _CROSS_ENTROPY], fusing=Fusing.LAST)
_row("Transpose|Pad|ConcatV2|(Max|Avg)Pool|Assign(Add|Sub)VariableOp", fusing=Fusing.LAST)

# Roles. The products include the fused, depthwise, transposed, batched and oneDNN variants.
_row("Const", role=Role.CONSTANT)
_row("ReadVariableOp", role=Role.VARIABLE_READ)
_row("Identity", role=Role.IDENTITY)
_row(".*Conv|.*(Conv[23][Dd]|MatMul|Einsum).*", role=Role.PRODUCT)
_row("(Random|TruncatedNormal|Multinomial).*", role=Role.RANDOM)
_row("(Stateless)?While", role=Role.LOOP)
_row("(Stateless)?(If|Case)", role=Role.CONDITIONAL)
_row("(Stateful)?PartitionedCall", role=Role.CALL)
_row("(Eager)?PyFunc", role=Role.PYTHON_FUNCTION)
_row("CudnnRNN.*", role=Role.CUDNN_RNN)
