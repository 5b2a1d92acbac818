"""Runs one step at a time, and checks its peaks against the prediction."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from memplan.analyze.simulate.predictor import Peak
from memplan.lower.dry_cards.assumptions import Assumptions
from memplan.lower.pin import ImportedStep
from memplan.progress import Progress
from memplan.result import Measurement
from memplan.train.loop.stop_signals import StopSignals
from memplan.train.measure.heap import place_batch, split_batch
from memplan.train.measure.moved_variables import MovedVariables
from memplan.train.measure.peaks import PeakMeter, compare, short_name
from memplan.train.settings import Settings


class StepAbandonedError(Exception):
    """Raised when a signal asks for a stop and the step under way will never end."""


@dataclass
class Outcome:
    scalars: list[dict[str, float]]  # by replica
    peaks_bytes: dict[str, int]  # by device
    seconds: float
    stop_signal: int | None  # that any task has received

    def include(self, earlier: "Outcome") -> None:
        """Adds an earlier micro-batch's loss, peaks and time. Only the last has the update's scalars."""
        for total, part in zip(self.scalars, earlier.scalars, strict=True):
            total |= {name: total[name] + share for name, share in part.items() if name.startswith("loss")}
        self.peaks_bytes = {d: max(size, earlier.peaks_bytes[d]) for d, size in self.peaks_bytes.items()}
        self.seconds += earlier.seconds


class Stepper:
    """Runs and measures steps on this machine. Subclasses for clusters change how a step is fed and run."""

    def __init__(
        self,
        run: Callable[..., Any],
        meter: PeakMeter,
        predicted: dict[str, Peak],
        settings: Settings,
        progress: Progress,
    ) -> None:
        self._run, self.meter, self._predicted = run, meter, predicted
        self.settings, self.progress = settings, progress
        self.assumptions = run.assumptions if isinstance(run, ImportedStep) else Assumptions()
        self._reported: set[str] = set()
        self._steps_on: Counter[str] = Counter()
        self._measured: dict[str, Measurement] = {}
        self.moved_variables: MovedVariables | None = None  # where the heap is laid out for a plan
        self.offloads = False  # only a profile shows the host's side
        self.signals = StopSignals()
        self.stop_signal: int | None = None
        self.losses: list[float] = []
        self.gradient_norms: list[float] = []
        self.step_seconds: list[float] = []
        self.latest_peaks_bytes: dict[str, int] = {}

    @property
    def measurements(self) -> list[Measurement]:
        return [self._measured[device] for device in self._predicted if device in self._measured]

    @property
    def can_save(self) -> bool:
        """Whether all variables are within reach, which the shards of a lost worker are not."""
        return True

    def feed(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Returns the batches to call `step` with."""
        return batches

    def of_each_worker(self, count: int) -> list[int]:
        """Returns the count of every worker that reads data itself. They all have to ask."""
        return [count]

    def remarks(self) -> list[str]:
        """Returns warnings about how the steps were run."""
        return []

    def fetch_variables(self) -> None:
        """Brings this process's model up to date, where it is trained elsewhere."""

    def step(self, batch: Any, is_last: bool, is_traced: bool) -> dict[str, float]:
        """Runs a step and returns its scalars. The peak of a device's second step replaces its first."""
        outcome = self._outcome(batch, is_last, is_traced)
        scalars = {  # each replica has the whole norm, and a share of the loss
            name: sum(each[name] for each in outcome.scalars) if name.startswith("loss") else first
            for name, first in outcome.scalars[0].items()
        }
        self.stop_signal = outcome.stop_signal
        self.losses.append(scalars["loss"])
        self.gradient_norms += [scalars["gradient_norm"]] if "gradient_norm" in scalars else []
        self.step_seconds.append(outcome.seconds)
        self.latest_peaks_bytes |= outcome.peaks_bytes
        for device, peak_bytes in outcome.peaks_bytes.items():
            self._steps_on[device] += 1
            earlier_bytes = self._measured[device].measured_peak_bytes if self._steps_on[device] > 2 else 0
            self._measured[device] = measurement = compare(
                device, self._predicted[device], max(peak_bytes, earlier_bytes), self.settings.tolerance
            )
            is_news = not (measurement.within_tolerance or device in self._reported)
            if is_news and self._steps_on[device] > 1 and not (is_last or self.settings.is_rehearsal):
                self._reported.add(device)
                self.progress.missed(measurement)
        return scalars

    def _outcome(self, batch: Any, is_last: bool, is_traced: bool) -> Outcome:
        is_early = len(self.losses) < 2
        # The profiler slows a step, so it runs only for the last, and only if there may be a miss.
        may_miss = is_early or not all(each.within_tolerance for each in self.measurements)
        records = is_traced or (
            is_last and (may_miss or self.offloads or self.settings.explain or self.settings.record)
        )
        *earlier, last = split_batch(batch, self.settings.request.accumulate)
        shares = [self._run_once(part, is_early, records=False, is_traced=False) for part in earlier]
        outcome = self._run_once(last, is_early, records, is_traced)
        for share in shares:
            outcome.include(share)
        return outcome

    def _run_once(self, batch: Any, is_early: bool, records: bool, is_traced: bool) -> Outcome:
        if self.moved_variables is not None:
            self.moved_variables.put_back(checks_all=is_early)
        parts = place_batch(batch, self.meter.devices)
        outcome = Outcome([], {}, 0.0, None)

        def run() -> None:
            started = time.perf_counter()
            outcome.scalars = [{name: float(x) for name, x in each.items()} for each in self._run(*parts)]
            outcome.seconds = time.perf_counter() - started

        peaks_bytes = self.meter.run(run, splits_clones=is_early, records=records, with_gpu_kernels=is_traced)
        outcome.peaks_bytes = dict(zip(map(short_name, self.meter.devices), peaks_bytes, strict=True))
        outcome.stop_signal = self.signals.received
        return outcome
