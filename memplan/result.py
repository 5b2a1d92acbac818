"""Defines what every command returns, prints as JSON, and `memplan report` reads back."""

import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Annotated, Literal, Self, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, computed_field

from memplan.detail import BatchPoint, Explanation, Layer, MemoryTimeline, Origin
from memplan.detail import LiveTensor as LiveTensor
from memplan.topology import Topology

# JSON has no NaN or infinity, so they are saved as null.
_Figure = Annotated[float, BeforeValidator(lambda value: math.nan if value is None else value)]

# "in_range" is within the tolerance of the predicted range, but not of the predicted peak itself.
Verdict = Literal["verified", "in_range", "missed"]


class KeptWhole(BaseModel):
    """A part of the step that no plan reruns."""

    name: str
    kind: str  # such as a loop or a conditional
    size_bytes: int | None  # its results and what it holds while it runs; None where that is not counted


class TransformReport(BaseModel):
    """One thing that a plan does besides reruns. Each kind adds its own settings as further keys."""

    model_config = ConfigDict(extra="allow", frozen=True)

    kind: str
    description: str

    if TYPE_CHECKING:

        def __init__(self, *, kind: str, description: str, **settings: object) -> None: ...


class PlanReport(BaseModel):
    """One way to run the step. All bytes are those of the fullest device."""

    name: str
    checkpoint_nodes: list[str]
    compute_overhead: float  # 0.2 means 20% more step time
    pinning_overhead: float = 0.0  # on top of that, where a fixed order leaves a CPU's cores idle
    tensor_peak_bytes: int
    predicted_peak_bytes: int
    predicted_range_bytes: tuple[int, int] | None = None  # where the graph leaves part of the peak open
    required_bytes: int
    workspace_limit_bytes: int | None = None  # the cap on cuDNN's scratch that these figures assume
    fits: bool | None = None
    host_range_bytes: tuple[int, int] | None = None  # of pinned memory for all clones, if it offloads
    peak_bytes_by_device: dict[str, int] = {}  # of the step alone, if the model is split over devices
    rerun_ops: int = 0
    transforms: list[TransformReport] = []
    peak_op: str = ""
    peak_bytes_by_category: dict[str, int] = {}  # sums to tensor_peak_bytes
    peak_bytes_by_layer: dict[str, int] = {}  # largest first, without the resident bytes
    largest_at_peak: list[LiveTensor] = []
    kept_whole: list[KeptWhole] = []  # what is not counted first, then the largest
    why_not_split: dict[str, str] = {}  # for the largest tensors at the peak, if a search's plan does not fit
    cost: float | None = None  # of a cost graph's schedule, in the graph's own unit
    optimality_gap: float | None = None  # from the exact solver: how far the cost may be above its bound
    schedule: list[int | str] | None = None
    timeline: MemoryTimeline | None = None  # of a command's first and last plan

    @property
    def extra_step_time(self) -> float:
        return (1 + self.compute_overhead) * (1 + self.pinning_overhead) - 1


class Candidate(BaseModel):
    """A forward tensor that is worth keeping."""

    name: str
    layer: str
    size_bytes: int
    saved_step_share: float  # of the step's time, which rerunning it would add


class CurvePoint(BaseModel):
    required_bytes: int
    predicted_peak_bytes: int
    compute_overhead: float
    checkpoint_nodes: list[str] = []  # the tensors that this plan keeps
    flags: list[str] | None = None  # with which `train` runs this very plan; None where no flags repeat it


class MaxBatch(BaseModel):
    """The largest global batch sizes in the budget. 0 means that none fits."""

    without_plan: int  # whatever order TensorFlow takes
    without_plan_at_best: int  # where the predicted peak itself reaches the budget
    with_reference: int | None = None  # with the model's hand-picked list, if it has one
    with_plan: int


class MinDevices(BaseModel):
    """The fewest devices that share the global batch equally and within the budget. 0 means that none do."""

    without_plan: int
    with_reference: int | None = None
    with_plan: int
    with_sharded_optimizer: int | None = None  # and a plan; None where it is on already, or cannot help


class Lever(BaseModel):
    """Another way to lower the peak, each together with recomputation."""

    name: str
    flags: list[str]  # to add to the command
    predicted_peak_bytes: int
    required_bytes: int
    compute_overhead: float
    fits: bool
    note: str = ""  # what it changes about training
    is_cheapest: bool = False  # of those that fit, it changes training the least


class ServerReport(BaseModel):
    """A parameter server, in its machine's main memory."""

    device: str
    resident_bytes: int  # its share of the weights and the optimizer state
    predicted_peak_bytes: int
    predicted_range_bytes: tuple[int, int] | None = None


class Measurement(BaseModel):
    device: str
    predicted_peak_bytes: int
    predicted_range_bytes: tuple[int, int] | None = None
    measured_peak_bytes: int
    error: float  # against the nearest value in the predicted range: 0.02 means 2% above
    within_tolerance: bool  # of that value

    @computed_field  # type: ignore[prop-decorator]
    @property
    def point_error(self) -> float:
        """The error against `predicted_peak_bytes`, which a wide range cannot hide."""
        return self.measured_peak_bytes / max(self.predicted_peak_bytes, 1) - 1

    def verdict(self, tolerance: float | None) -> Verdict:
        if not self.within_tolerance:
            return "missed"
        needs_range = self.predicted_range_bytes is not None and abs(self.point_error) > (tolerance or 0)
        return "in_range" if needs_range else "verified"


def worst_measurement(measurements: Iterable[Measurement], tolerance: float | None) -> Measurement | None:
    """Returns the one with the worst verdict, and among those the furthest from its predicted peak."""

    def badness(each: Measurement) -> tuple[int, float, int]:
        return (
            get_args(Verdict).index(each.verdict(tolerance)),
            abs(each.point_error),
            each.measured_peak_bytes,
        )

    return max(measurements, key=badness, default=None)


class StepMemory(BaseModel):
    """Bytes above what was in use when the step began."""

    peak_bytes: int
    tensor_peak_bytes: int
    peak_op: str
    timeline_bytes: list[int]  # the most in use during each equal share of the tensors that it allocates


class Difference(BaseModel):
    kind: str  # tensors, scratch or slack
    op: str  # that allocated them; empty for slack
    measured_bytes: int
    predicted_bytes: int


class TraceComparison(BaseModel):
    plan: str
    start_bytes: int = 0  # in use when the step began: measured in training, and else as predicted
    measured: StepMemory
    predicted: StepMemory
    matched_share: float  # of the bytes that the trace allocates, those of ops that the graph has
    op: str  # at the higher of the two peaks
    differences: list[Difference]  # in what is held while that op runs, largest first


class Validation(BaseModel):
    step: int
    examples: int
    loss: _Figure
    accuracy: float | None  # None where the labels are no classes
    mean_iou: float | None  # over the classes that occur; None where the labels are no map of classes
    batch_size: int
    measured_peak_bytes: int | None  # None where clones share an allocator


class FineTuning(BaseModel):
    checkpoint: str
    restored: list[str]
    missing: list[str]  # wanted, but absent or of another shape; these start from their initial values
    left_out: list[str] = []  # not asked for, by the type of fine-tuning


class StepPart(BaseModel):
    """Which step a result is about."""

    schema_version: Literal[1] = Field(default=1, alias="schema")
    command: Literal["analyze", "suggest", "train"]
    model: str
    device: str
    batch_size: int | None  # None for a cost graph
    num_clones: int = 1  # on each worker
    num_workers: int = 1
    num_ps_tasks: int = 0
    precision: str = "float32"
    xla: bool = False
    accumulate: int = 1  # micro-batches that share `batch_size`
    trainable_parameters: int
    warnings: list[str]
    can_train: bool = True  # false for a step that can only be analysed
    versions: str = ""  # of memplan and the libraries that traced the step
    script_arguments: list[str] | None = None  # None unless `model` is a script


class PredictionPart(BaseModel):
    """What the memory model says of the step."""

    lower_bound: bool = False  # some memory is not counted, and a warning says which
    resident_bytes: int
    card_bytes: int | None = None  # what TensorFlow's allocator gets of the card; None for a CPU
    card_note: str = ""  # why that is less than the card has
    budget_bytes: int | None = None
    fits: bool | None = None
    plans: list[PlanReport]  # the baseline first; the plan recommended or run last
    servers: list[ServerReport] = []
    layers: list[Layer] = []
    by_batch: list[BatchPoint] = []  # by rising batch size


class AdvicePart(BaseModel):
    """What `analyze` and `suggest` answer besides the plans."""

    max_overhead: float | None = None
    checkpoint_candidates: list[Candidate] = []
    levers: list[Lever] = []  # where nothing fits
    curve: list[CurvePoint] = []  # by rising memory
    max_batch: MaxBatch | None = None
    min_devices: MinDevices | None = None
    search_seconds: float | None = None
    why: list[Explanation] = []


class MeasurementPart(BaseModel):
    """What real or rehearsed steps took, beside the prediction."""

    data: str | None = None
    tolerance: float | None = None
    measurements: list[Measurement] = []
    trace: TraceComparison | None = None
    verified: bool | None = None  # whether no measurement missed; `verdict` tells the two kinds of hit apart
    rehearsed: bool = False  # on dry cards, so `measurements` are theirs, and there are no losses or times
    data_dependent_ops: list[str] = []  # where a rehearsal had to assume a branch, a length or a size

    @computed_field  # type: ignore[prop-decorator]
    @property
    def verdict(self) -> Verdict | None:
        """The worst of the devices' verdicts, or None if nothing was measured."""
        worst = worst_measurement(self.measurements, self.tolerance)
        return None if worst is None else worst.verdict(self.tolerance)


class TrainingPart(BaseModel):
    """How training went, and what it saved."""

    losses: list[_Figure] = []
    step_seconds: list[float] = []
    learning_rates: list[float] = []
    gradient_norms: list[_Figure] = []  # before clipping, where the step computes them
    start_step: int | None = None  # how many steps earlier runs had done
    script_steps: int | None = None  # how many a script ran; its losses and times are its own to log
    sparsity: float | None = None
    skipped_records: int | None = None
    validations: list[Validation] = []
    fine_tuning: FineTuning | None = None
    checkpoint: str | None = None  # the newest
    exported: str | None = None


class CommandPart(BaseModel):
    """The command line that made a result, and those that follow from it."""

    origin: Origin | None = None
    next_command: list[str] | None = None
    rehearse_command: list[str] | None = None  # where the next one needs a card that is not here


class Result(CommandPart, TrainingPart, MeasurementPart, AdvicePart, PredictionPart, StepPart):
    """A command's answer. Each stage makes one part, and all their fields lie side by side in the JSON."""

    model_config = ConfigDict(serialize_by_alias=True, validate_by_name=True, ser_json_inf_nan="null")

    is_chief: bool = Field(default=True, exclude=True)  # every task of a cluster returns the chief's result

    def with_parts(self, *parts: BaseModel, warnings: Sequence[str] = ()) -> Self:
        """Returns a copy with every field that was given to one of the parts, and further warnings."""
        given = {name: getattr(part, name) for part in parts for name in part.model_fields_set}
        return self.model_copy(update=given | {"warnings": [*self.warnings, *warnings]})

    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        """Jupyter calls this to display a result."""
        from memplan.report.notebook import mime_bundle

        return mime_bundle(self)

    @property
    def state_bytes(self) -> int:
        """What stays between steps whatever the batch size, which is `resident_bytes` without the batch."""
        return max(self.resident_bytes - self.plans[-1].peak_bytes_by_category.get("inputs", 0), 0)

    def card_holds(self, required_bytes: int) -> bool:
        return self.card_bytes is None or required_bytes <= self.card_bytes

    @staticmethod
    def from_chief(text: str) -> "Result":
        return Result.model_validate_json(text).model_copy(update={"is_chief": False})

    @property
    def topology(self) -> Topology:
        return Topology(self.num_clones, self.num_workers, self.num_ps_tasks)

    spread = topology  # the name that programs written for the first release use
