"""Runs a plan inside the user's own training loop."""

import dataclasses
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from memplan import runtime
from memplan.analyze.breakdown import describe_plan
from memplan.analyze.choice import Chosen, PlanChoice
from memplan.analyze.devices import Device, find_device, local_gpu, note_gpus_taken
from memplan.analyze.graph import Category
from memplan.analyze.plan import Plans
from memplan.analyze.plan_file import save_plan
from memplan.analyze.predictor import Predictor
from memplan.errors import InputError, NoPlanFitsError
from memplan.load.capture import CapturedStep, capture_step
from memplan.progress import Progress
from memplan.result import PlanReport
from memplan.sizes import format_size, size_argument
from memplan.train.rewrite import runnable


@dataclass(frozen=True)
class _Planned:
    run: Callable[..., Any]
    predictor: Predictor
    chosen: Chosen
    report: PlanReport


class CheckpointedStep:
    """Called like the step that it wraps. It plans on the first call with each input signature."""

    def __init__(self, train_step: Callable[..., Any], choice: PlanChoice) -> None:
        self._name = getattr(train_step, "__qualname__", type(train_step).__name__)
        is_traced = isinstance(train_step, tf.types.experimental.PolymorphicFunction)
        # Its own signature may leave sizes open, and a plan needs them all.
        self._function = tf.function(getattr(train_step, "python_function") if is_traced else train_step)  # noqa: B009
        self._choice = choice
        self._by_trace: dict[Any, _Planned] = {}
        self._latest: _Planned | None = None
        self._warned: set[str] = set()

    @property
    def plan(self) -> PlanReport | None:
        """That of the latest call, or None before the first."""
        return None if self._latest is None else self._latest.report

    def save_plan(self, path: Path | str) -> None:
        """Writes the latest call's plan, so that `plan=path` can skip the search."""
        if self._latest is None or not self._latest.chosen.plan.is_pinned:
            raise InputError("There is no plan to save. Call the step first, with a budget or some nodes.")
        chosen = self._latest.chosen
        save_plan(Path(path), self._name, self._latest.predictor, chosen.plan, chosen.goal)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if tf.inside_function() or (
            tf.distribute.has_strategy() and not tf.distribute.in_cross_replica_context()
        ):
            raise InputError(
                "A checkpointed step cannot run inside tf.function or strategy.run, where its order would be "
                "lost. Pass the outermost step to memplan.checkpointed, and call the result directly."
            )
        trace = self._function.get_concrete_function(*args, **kwargs)
        if trace not in self._by_trace:
            self._by_trace[trace] = self._make_plan(trace)
        self._latest = self._by_trace[trace]
        return self._latest.run(*args, **kwargs)

    def _make_plan(self, trace: Any) -> _Planned:
        devices = _clone_devices(trace)
        device = _device("GPU" in devices[0], len(devices))
        captured = _with_batch_size(capture_step(trace, devices))
        predictor = Predictor(captured.graph, device)
        device_bytes = device.memory_bytes if device.is_gpu else runtime.cpu_limit_bytes() // len(devices)
        chosen = self._choice.choose(Plans(predictor), device_bytes, Progress())
        report = describe_plan(predictor, chosen.plan, chosen.budget_bytes)
        if not chosen.fits:
            raise NoPlanFitsError(
                f"No plan fits {format_size(chosen.budget_bytes or 0)}. The smallest found needs "
                f"{format_size(report.required_bytes)}, of which {format_size(predictor.resident_bytes)} "
                f"stays between steps. Try budget='{size_argument(report.required_bytes)}', "
                "or a smaller batch."
            )
        notices = [*captured.graph.warnings, chosen.notice]
        if predictor.workspace_limit_bytes is not None and not runtime.is_configured():
            notices.append(
                "cuDNN may exceed the budget. Call memplan.configure() before importing TensorFlow."
            )
        for notice in notices:
            if notice is not None and notice not in self._warned:
                self._warned.add(notice)
                warnings.warn(notice, stacklevel=3)
        return _Planned(runnable(captured, predictor, chosen.plan, device_bytes), predictor, chosen, report)


def checkpointed(
    train_step: Callable[..., Any],
    *,
    budget: str | int | None = None,
    checkpoint_nodes: str | Sequence[str] | None = None,
    plan: Path | str | None = None,
    max_overhead: str | float | None = None,
    time_limit_seconds: float | None = None,
) -> CheckpointedStep:
    """Wraps a function that `tf.function` can trace, with its tape and optimizer inside.

    Give one of `budget`, `checkpoint_nodes` and `plan`. With none, it plans for the device's memory.
    """
    if isinstance(train_step, keras.Layer) or not callable(train_step):
        raise InputError(
            f"memplan.checkpointed takes a training step, not a {type(train_step).__name__}. "
            "Pass a function that computes the loss under a tape and applies the gradients."
        )
    return CheckpointedStep(
        train_step, PlanChoice(plan, checkpoint_nodes, budget, max_overhead, time_limit_seconds)
    )


def _device(is_gpu: bool, count: int) -> Device:
    """With the workspace limit that the process has, since this changes no global setting."""
    if is_gpu:
        note_gpus_taken()
    if is_gpu and local_gpu() is None:
        raise InputError(
            "The step runs on a GPU that nvidia-smi does not report. Put nvidia-smi on the PATH."
        )
    return find_device(
        None if is_gpu else "cpu", workspace_limit=runtime.workspace_limit_bytes(), count=count
    )


def _clone_devices(trace: Any) -> list[str]:
    """Where the step's variables are. The host does not count beside a GPU."""
    devices = {tensor.device for tensor in trace.captured_inputs if tensor.dtype == tf.resource}
    devices = {device for device in devices if "GPU" in device} or devices or {tf.zeros(()).device}
    return sorted(devices, key=lambda device: tf.DeviceSpec.from_string(device).device_index)


def _with_batch_size(step: CapturedStep) -> CapturedStep:
    graph = step.graph
    lengths = (
        tensor.shape[0] for tensor in graph.tensors if tensor.resident is Category.INPUTS and tensor.shape
    )
    batch_size = next(lengths, 0) * graph.num_clones or None
    return dataclasses.replace(step, graph=dataclasses.replace(graph, batch_size=batch_size))
