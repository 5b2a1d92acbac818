"""Defines `memplan.checkpointed`, which runs a plan inside the user's training code."""

from collections.abc import Callable, Sequence
from numbers import Integral
from pathlib import Path
from typing import Any

import keras

from memplan import versions
from memplan.errors import InputError
from memplan.load.private import keras_2
from memplan.train.checkpointed.choice import InProcessChoice
from memplan.train.checkpointed.fit import PlannedFit
from memplan.train.checkpointed.function import checkpointed_function
from memplan.train.checkpointed.shapes import LargestShape


def checkpointed(
    train_step: Callable[..., Any],
    *,
    budget: str | int | None = None,
    checkpoint_nodes: str | Sequence[str] | None = None,
    plan: Path | str | None = None,
    max_overhead: str | float | None = None,
    time_limit_seconds: float | None = None,
    largest_shape: Any = None,
    buckets: Sequence[int] | None = None,
    xla: bool | None = None,
    accumulate: int = 1,
    split: bool = True,
    offload: str | int | None = None,
    shard_optimizer: bool = False,
) -> Any:
    """Runs a plan in a Keras model, or in a traceable function with its tape and optimizer inside.

    A model is returned as it is, and its `fit` now runs the plan; `model.memplan` is its `PlannedFit`.
    A function is returned as a `CheckpointedStep`.

    Give one of `budget`, `checkpoint_nodes` and `plan`. With none, it plans for what the device has left.
    With `largest_shape`, one plan serves all inputs up to that, and `buckets` pads them with zeros to a few
    lengths. `xla` overrides `jit_compile`. `accumulate` runs each batch as that many micro-batches, with one
    update. With `split` the search may run regions of the step in slices, and rerun loops. `offload` is the
    host's memory that a plan may use for each card, and turns XLA off. With `shard_optimizer` each replica
    holds and updates a share of the optimizer's state.
    """
    versions.check_imported()
    is_model = isinstance(train_step, keras.Model) or keras_2.is_model(train_step)
    is_layer = hasattr(train_step, "trainable_weights")  # of whichever Keras
    if not is_model and (is_layer or not callable(train_step)):
        raise InputError(
            f"memplan.checkpointed takes a model or a training step, not a {type(train_step).__name__}. "
            "Pass a Keras model, or a function that computes the loss under a tape and applies the gradients."
        )
    if not (xla is None or isinstance(xla, bool)):
        raise InputError(f"xla must be True or False, not {xla!r}. Leave it out to follow jit_compile.")
    if not isinstance(split, bool):
        raise InputError(f"split must be True or False, not {split!r}. The search chooses the slices.")
    if not isinstance(shard_optimizer, bool):
        raise InputError(f"shard_optimizer must be True or False, not {shard_optimizer!r}.")
    if isinstance(accumulate, bool) or not isinstance(accumulate, Integral) or accumulate < 1:
        raise InputError(f"accumulate must be a number of micro-batches from 1 up, not {accumulate!r}.")
    choice = InProcessChoice(plan, checkpoint_nodes, budget, max_overhead, time_limit_seconds, split, offload)
    xla = choice.without_xla(xla)
    largest = None if largest_shape is None and buckets is None else LargestShape(largest_shape, buckets)
    if is_model:
        PlannedFit(train_step, choice, largest, xla, int(accumulate), shard_optimizer).install()
        return train_step
    return checkpointed_function(train_step, choice, largest, xla, int(accumulate), shard_optimizer)
