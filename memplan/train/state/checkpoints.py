"""Saves and restores checkpoints. Each is a folder that gets its name only once it is complete on disk."""

import os
import shutil
import time
from pathlib import Path
from typing import Any, Literal

import numpy as np
import tensorflow as tf
from pydantic import BaseModel, ValidationError

from memplan.errors import InputError
from memplan.files import read_json
from memplan.load.model.conventions import by_unique_name, conventions
from memplan.load.model.optimizers import unwrapped
from memplan.load.model.own_step.optimizers import other_optimizers
from memplan.load.out_of_memory import is_out_of_memory
from memplan.load.replicas.slots import ShardedSlot
from memplan.recipes.schedule import Schedule
from memplan.train.data.stored import DataState
from memplan.train.state.logdir import VARIABLES_PREFIX, checkpoint_folder, checkpoint_folders
from memplan.train.writing import writing

VERSION = 1
_STATE_FILE = "state.json"
_PARTIAL = ".partial-checkpoint"
_OPTIMIZER_SCOPE, _LOSS_SCALE_SCOPE = "optimizer/", "optimizer/loss_scale/"


class State(BaseModel):
    format: Literal["memplan-checkpoint"] = "memplan-checkpoint"
    version: Literal[1] = 1
    step: int = 0
    examples: int = 0
    schedule: Schedule | None = None
    optimizer: str | None = None  # its class
    quantize_from_step: int | None = None
    data: DataState | None = None  # None in checkpoints that are older than this key
    saved_at: float = 0  # Unix time
    is_permanent: bool = False


def restore_newest(logdir: Path, model: Any, with_optimizer: bool, warnings: list[str]) -> State | None:
    folders = checkpoint_folders(logdir)
    for position, folder in enumerate(folders):
        state = _read_state(folder)
        if state is None or not _restore_variables(folder, model, with_optimizer):
            continue
        for damaged in folders[:position]:
            warnings.append(f"{damaged} is damaged, so {folder.name} was read in its place.")
            if model.optimizer is not None:  # it would pass for the newest, and push out sound ones
                with writing(damaged):
                    damaged.rename(damaged.with_name(f"{damaged.name}.damaged-{time.time_ns()}"))
        return state
    if folders:
        raise InputError(f"Every checkpoint in {logdir} is damaged. Restore one, or choose another --logdir.")
    return None


def _read_state(folder: Path) -> State | None:
    """Returns None if the state file is damaged."""
    try:
        fields = read_json(folder / _STATE_FILE, "checkpoint")
    except InputError:
        return None
    version = fields.get("version") if isinstance(fields, dict) else None
    if isinstance(version, int) and version > VERSION:
        raise InputError(
            f"{folder} has format version {version}, and this memplan reads up to {VERSION}. Upgrade memplan."
        )
    try:
        return State.model_validate(fields)
    except ValidationError:
        return None


def _restore_variables(folder: Path, model: Any, with_optimizer: bool) -> bool:
    """Returns False if the checkpoint is damaged."""
    weights, slots = conventions(model).variables(), _optimizer_variables(model) if with_optimizer else {}
    try:
        reader = tf.train.load_checkpoint(str(folder / VARIABLES_PREFIX))
        shapes = reader.get_variable_to_shape_map()
        for variables, other, fix in (
            (weights, "another model", "Choose another --logdir; --fine-tune-checkpoint takes what fits"),
            (slots, "another optimizer, or other frozen weights", "Pass --reset-optimizer"),
        ):
            for name, variable in variables.items():
                # A run in another precision has no loss scale, which then starts afresh.
                if shapes.get(name) != list(variable.shape) and not name.startswith(_LOSS_SCALE_SCOPE):
                    raise InputError(
                        f"{folder} is of {other}: it has no {name} of shape {variable.shape}. {fix}."
                    )
        for name, variable in (*weights.items(), *slots.items()):
            if name in shapes:
                variable.assign(conventions(model).stored_value(reader, name))
    except (tf.errors.OpError, ValueError, RuntimeError, IndexError) as error:
        if isinstance(error, InputError) or is_out_of_memory(error):
            raise
        return False
    return True


def _optimizer_variables(model: Any) -> dict[str, Any]:
    """Names the variables alike with and without a loss scale, so that a run can change its precision."""
    if model.optimizer is None:
        return {}
    inner = unwrapped(model.optimizer).variables
    inner_ids = set(map(id, inner))
    scale = {f"{_LOSS_SCALE_SCOPE}{x.name}": x for x in model.optimizer.variables if id(x) not in inner_ids}
    variables = scale | by_unique_name(inner, _OPTIMIZER_SCOPE, f"{model.optimizer.name}/" * bool(scale))
    for number, other in enumerate(other_optimizers(model), start=2):
        variables |= by_unique_name(other.variables, f"optimizer_{number}/")
    return variables


def is_finite(model: Any) -> bool:
    """Checks all variables, since a step with a finite loss can still leave NaN or infinity in them."""
    variables = (*conventions(model).variables().values(), *_optimizer_variables(model).values())
    return all(np.isfinite(variable.numpy()).all() for variable in variables)


class Checkpoints:
    def __init__(self, logdir: Path, most_kept: int, keep_every_hours: float | None) -> None:
        self._logdir, self._most_kept = logdir, most_kept
        self._permanent_seconds = keep_every_hours and keep_every_hours * 3600
        states = {folder: _read_state(folder) for folder in checkpoint_folders(logdir)}
        self._temporary = [folder for folder, state in states.items() if state and not state.is_permanent]
        all_times = [state.saved_at for state in states.values() if state]
        times = [state.saved_at for state in states.values() if state and state.is_permanent]
        self._last_permanent_at = max(times, default=min(all_times, default=time.time()))
        self.newest = next(iter(states), None)

    def save(self, model: Any, state: State) -> None:
        folder, partial = checkpoint_folder(self._logdir, state.step), self._logdir / _PARTIAL
        now = time.time()
        if folder == self.newest:
            return
        is_permanent = now - self._last_permanent_at >= (self._permanent_seconds or np.inf)
        state = state.model_copy(update={"saved_at": now, "is_permanent": bool(is_permanent)})
        variables = conventions(model).variables() | _optimizer_variables(model)
        shutil.rmtree(partial, ignore_errors=True)
        try:
            with writing(folder):
                partial.mkdir()
                tensors = [
                    x.numpy() if isinstance(x, ShardedSlot) else tf.convert_to_tensor(x.value)
                    for x in variables.values()
                ]
                with tf.device("CPU:0"):
                    tf.raw_ops.SaveV2(
                        prefix=str(partial / VARIABLES_PREFIX),
                        tensor_names=list(variables),
                        shape_and_slices=[""] * len(variables),
                        tensors=tensors,
                    )
                (partial / _STATE_FILE).write_text(state.model_dump_json(indent=2), encoding="utf-8")
                for path in (*partial.iterdir(), partial):
                    _sync(path)
                partial.rename(folder)
                _sync(self._logdir)
                self.newest = folder
                self._forget_old(folder, state)
        finally:
            shutil.rmtree(partial, ignore_errors=True)

    def _forget_old(self, folder: Path, state: State) -> None:
        if state.is_permanent:
            self._last_permanent_at = state.saved_at
        else:
            self._temporary.insert(0, folder)
        while len(self._temporary) > self._most_kept > 0:
            # Renamed first, so that a kill leaves no half of one under a checkpoint's name.
            if (old := self._temporary.pop()).exists():
                shutil.rmtree(old.rename(self._logdir / _PARTIAL))


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
