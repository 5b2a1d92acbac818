"""Defines what to train, as users describe it."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from memplan.errors import InputError, did_you_mean

PRECISIONS = ("float32", "mixed_float16", "mixed_bfloat16")


@dataclass(frozen=True)
class Workload:
    """What a `file.py:function` may return where a bare Keras model is not enough.

    `loss` and `optimizer` take what `model.compile` takes. Each dataset is a `tf.data.Dataset`, or arrays,
    of inputs, `(inputs, labels)` or `(inputs, labels, sample_weights)`.
    """

    model: Any
    loss: Any = None
    optimizer: Any = None
    dataset: Any = None
    validation_dataset: Any = None


@dataclass(frozen=True, eq=False)
class LiveStep:
    """A model or a step function of a running program, and what it is called with."""

    step: Any
    inputs: Any  # a model's batch, or a function's arguments
    keywords: Mapping[str, Any] = field(default_factory=dict)
    is_as_called: bool = False  # otherwise a model's batch has yet to be cast and split, as `fit` does
    leaves_xla_to_keras: bool | None = None  # whether `compile` had "auto", of which Keras keeps no record


class StateOffload(NamedTuple):
    """Up to `host_bytes` of the optimizer's state are moved, if it and the weights exceed the least."""

    host_bytes: int
    least_bytes: int


@dataclass(frozen=True)
class ModelRequest:
    """A `MODEL` argument and the flags that complete it, as typed."""

    source: str
    input_shapes: tuple[str, ...] = ()
    num_classes: int | None = None
    loss: str | None = None
    weights: str | None = None
    optimizer: str | None = None
    learning_rate: float | None = None
    model_args: tuple[str, ...] = ()
    learning_rate_schedule: str | None = None
    clip_norm: float | None = None
    loss_scale: float | None = None
    regularization: bool | None = None
    freeze_backbone: bool | None = None
    fine_tune_checkpoint: str | None = None  # "none" drops a config's
    fine_tune_type: str | None = None
    sync_bn: bool = False
    inputs: str | None = None  # of a saved graph, separated by commas
    outputs: str | None = None
    signature: str | None = None
    trust: bool = False  # whether code that a model file holds may run
    precision: str | None = None  # a Keras dtype policy; None keeps the model's own
    xla: bool | None = None  # None does what Keras would with the model on the target
    accumulate: int = 1  # the micro-batches of one update, which share the batch size
    script_arguments: tuple[str, ...] = ()
    largest_shape: str | None = None  # of a script's batches, as `checkpointed` takes it
    buckets: str | None = None
    live: LiveStep | None = None  # then `source` is only its name
    split: bool = True  # whether the search may run regions of the step in slices, and rerun loops
    offload: str | int | None = None  # the host's memory that a plan may use for each card
    state_offload: StateOffload | None = None  # the commands work it out from `offload` and the budget
    shard_optimizer: bool = False  # whether each replica holds and updates only a share of its state

    def __post_init__(self) -> None:
        if self.precision not in (None, *PRECISIONS):
            raise InputError(
                f"Unknown --precision {self.precision!r}.{did_you_mean(str(self.precision), PRECISIONS)} "
                f"Known: {', '.join(PRECISIONS)}."
            )

    @property
    def evaluates_only(self) -> bool:
        return (self.optimizer or "").lower() == "none"

    @property
    def fine_tunes(self) -> bool:
        return (self.fine_tune_checkpoint or "none").lower() != "none"

    @staticmethod
    def of(model: Any, inputs: Any = None) -> "ModelRequest":
        """Takes a `MODEL` argument or a request for one. With `inputs`, either holds a live model or step."""
        request = model if isinstance(model, ModelRequest) else ModelRequest(model)
        source: Any = request.source
        if isinstance(source, str | os.PathLike):
            if inputs is not None:
                raise InputError(f"inputs= is for a live model or step, not {source}. Leave it out.")
            return replace(request, source=os.fspath(source))
        if not callable(source):
            raise InputError(f"A {type(source).__name__} is no model. Pass a name, a Keras model or a step.")
        if inputs is None:
            raise InputError(
                "analyze_model and suggest_plan take a live model or step with one batch, as in "
                "inputs=(x[:32], y[:32]). To train it, use memplan.checkpointed."
            )
        name = getattr(source, "name", None) or getattr(source, "__name__", type(source).__name__)
        return replace(request, source=name, live=LiveStep(source, inputs))
