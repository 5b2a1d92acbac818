"""Defines a Keras callback that compares the allocator's peak during `fit` with the plan's prediction."""

import warnings
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from memplan import runtime
from memplan.analyze.plans.shared_heap import rises_above_held, uncut_bytes
from memplan.analyze.simulate.predictor import Peak
from memplan.errors import InputError
from memplan.load.private.keras_2 import CallbackHooks
from memplan.rehearse.cards import is_rehearsal
from memplan.result import Measurement, Verdict, worst_measurement
from memplan.sizes import format_size, parse_fraction
from memplan.train.checkpointed.fit import PlannedFit
from memplan.train.checkpointed.heap import steady_bytes
from memplan.train.checkpointed.memory import inputs_bytes
from memplan.train.checkpointed.planned_step import PlannedStep
from memplan.train.measure.peaks import PeakMeter, compare, shares_bytes, short_name

_QUIET_SECONDS = 0.05


class VerifyMemory(keras.callbacks.Callback, CallbackHooks):  # type: ignore[misc]
    """Measures the first few steps of a `fit` after the warm-up. A miss warns, and never stops training.

    Each prediction is what the device holds just before the step, plus what the plan says that the step adds.
    """

    def __init__(self, tolerance: str | float = "5%", steps: int = 3, verbose: bool = True) -> None:
        super().__init__()
        if isinstance(steps, bool) or not isinstance(steps, int) or steps < 1:
            raise InputError(f"VerifyMemory needs at least one step to measure, not steps={steps!r}.")
        self.tolerance = parse_fraction(tolerance, "tolerance")
        self._steps, self._verbose = steps, verbose
        self._fit: PlannedFit | None = None  # while it is being watched
        self._start()

    @property
    def measurements(self) -> list[Measurement]:
        """For each device, the measurement furthest from its prediction, or else the highest."""
        return list(self._worst.values())

    @property
    def verified(self) -> bool | None:
        """Whether no measurement missed, or None if nothing was measured. `verdict` says more."""
        return all(each.within_tolerance for each in self._worst.values()) if self._worst else None

    @property
    def verdict(self) -> Verdict | None:
        """The worst of the devices' verdicts, or None if nothing was measured."""
        worst = worst_measurement(self._worst.values(), self.tolerance)
        return None if worst is None else worst.verdict(self.tolerance)

    @property
    def is_measuring(self) -> bool:
        return self._steps_left > 0

    def watch(self, planned: PlannedStep, run: Callable[[], Any], batch: Any) -> Any:
        """Runs a step for a caller that is no `fit`, and measures it if more measurements are wanted."""
        return self._watch(planned, run, batch) if self.is_measuring else run()

    def on_train_begin(self, logs: Any = None) -> None:
        fit = PlannedFit.of(self.model)
        if fit is None:
            raise InputError(
                "VerifyMemory checks a plan, and this model has none. Call memplan.checkpointed(model) first."
            )
        self._start()
        self._fit, fit.watcher = fit, self._watch

    def on_train_end(self, logs: Any = None) -> None:
        if self._fit is not None:
            self._finish()
            if not self._worst:
                warnings.warn(
                    "VerifyMemory measured nothing, since the first step with each shape only warms up. "
                    "Train for more steps.",
                    stacklevel=2,
                )

    def _start(self) -> None:
        self._worst: dict[str, Measurement] = {}
        self._warm: set[int] = set()
        self._steps_left = self._steps

    def _watch(self, planned: PlannedStep, run: Callable[[], Any], batch: Any) -> Any:
        if "CPU" in planned.devices[0] and not runtime.is_configured():
            self._finish()
            warnings.warn(
                "VerifyMemory cannot measure, since TensorFlow's default allocator for the CPU does not "
                "count every tensor. Call memplan.configure() before importing tensorflow or keras.",
                stacklevel=2,
            )
            return run()
        if id(planned) not in self._warm:  # the first run makes constants, compiles and tunes
            self._warm.add(id(planned))
            return run()

        rises = rises_above_held(planned.pipeline.predictor, planned.chosen.plan)
        slack_bytes = _uncut_bytes(planned)
        planned.layout.prepare()
        held_bytes = [
            held + _upload_bytes(planned, batch, at) for at, held in enumerate(_held_bytes(planned))
        ]
        logs: list[Any] = []
        meter = PeakMeter(planned.devices, planned.pipeline.graph)
        peaks_bytes = meter.run(
            lambda: logs.append(run()), splits_clones=True, records=False, with_gpu_kernels=False
        )
        for device, held, rise, peak_bytes in zip(
            planned.devices, held_bytes, rises, peaks_bytes, strict=True
        ):
            peak = Peak(
                held + rise.predicted_bytes, held + rise.low_bytes, held + rise.high_bytes + slack_bytes
            )
            new = compare(short_name(device), peak, peak_bytes, self.tolerance)
            both = (new, self._worst.get(new.device, new))
            self._worst[new.device] = worst_measurement(both, self.tolerance) or new
        self._steps_left -= 1
        if not self._steps_left:
            self._finish()
        return logs[0]

    def _finish(self) -> None:
        if self._fit is not None:
            self._fit.watcher, self._fit = None, None
        tolerance = f"{self.tolerance * 100:g}%"
        for each in self._worst.values():
            if not each.within_tolerance:
                warnings.warn(
                    f"{_describe(each)}, outside the tolerance of {tolerance}. The plan may "
                    "have warned of memory that it cannot count, or something else allocated meanwhile.",
                    stacklevel=2,
                )
            elif self._verbose and each.verdict(self.tolerance) == "in_range":
                print(
                    f"\n{_describe(each)}. In range only: that is more than {tolerance} from the prediction."
                )
            elif self._verbose:
                print(f"\n{_describe(each)}")


def _held_bytes(planned: PlannedStep) -> list[int]:
    """Reads the bytes in use once the input pipeline has refilled, so that it is idle during the step."""
    if "CPU" in planned.devices[0]:
        return shares_bytes(planned.pipeline.graph, steady_bytes(planned.devices[0], _QUIET_SECONDS))
    return [steady_bytes(device, _QUIET_SECONDS) for device in planned.devices]


def _upload_bytes(planned: PlannedStep, batch: Any, clone: int) -> int:
    """Counts the bytes of the batch that the step itself copies to the GPU. int32 stays on the host."""
    if not planned.memory.device.is_gpu:
        return 0
    tensors = (part for part in tf.nest.flatten(batch) if isinstance(part, tf.Tensor))
    copied = (t for t in tensors if "CPU" in t.backing_device and t.dtype not in (tf.int32, tf.string))
    size_bytes: int = sum(tensor.shape.num_elements() * tensor.dtype.size for tensor in copied)
    graph = planned.pipeline.graph
    most_bytes = inputs_bytes(graph, clone if graph.split_devices else None)
    return min(size_bytes, most_bytes)  # only one micro-batch is there at a time


def _uncut_bytes(planned: PlannedStep) -> int:
    """Allows for the rest of a heap that is nearly full, since what else it holds moves the step's chunks."""
    slack_bytes = uncut_bytes(planned.pipeline.predictor, planned.chosen.plan.prediction)
    reaches_limit = planned.report.required_bytes + slack_bytes > planned.pipeline.target.capacity_bytes
    return slack_bytes if reaches_limit else 0


def _describe(each: Measurement) -> str:
    span = each.predicted_range_bytes
    within = "" if span is None else f" ({format_size(span[0])} to {format_size(span[1])})"
    verb = "on a dry card rehearsed" if is_rehearsal() and "GPU" in each.device else "measured"
    return (
        f"memplan: {each.device} was predicted to peak at {format_size(each.predicted_peak_bytes)}{within}, "
        f"and {verb} {format_size(each.measured_peak_bytes)} ({each.point_error:+z.1%})"
    )
