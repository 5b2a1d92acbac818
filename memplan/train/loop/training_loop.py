"""Runs the training steps, and between them saves, validates and logs when that is due."""

import contextlib
import itertools
import math
import signal
import time
from collections.abc import Callable, Iterator
from typing import Any

from memplan.errors import InputError, StoppedError, TrainingError, WorkersLostError
from memplan.load.model.conventions import conventions
from memplan.sizes import format_size
from memplan.train.data.batches import Data
from memplan.train.loop.monitor import Monitor
from memplan.train.loop.stepper import StepAbandonedError, Stepper
from memplan.train.measure.profiler import write_chrome_trace
from memplan.train.state.checkpoints import Checkpoints, is_finite
from memplan.train.state.learning_rate import rate_setter
from memplan.train.state.start import Start

_MEMORY_LOG_STEPS = 10


class _Interval:
    def __init__(self, seconds: float | None, default_seconds: float) -> None:
        self._seconds = (default_seconds if seconds is None else seconds) or math.inf
        self.restart()

    def restart(self) -> None:
        self._started = time.monotonic()

    @property
    def is_over(self) -> bool:
        return time.monotonic() - self._started >= self._seconds


class Loop:
    def __init__(self, model: Any, start: Start, stepper: Stepper, monitor: Monitor) -> None:
        self._model, self._steps, self._stepper, self._monitor = model, start.steps, stepper, monitor
        self._settings = settings = stepper.settings
        self._progress = stepper.progress
        self._state, self._start_step = start.state.model_copy(), start.state.step
        self._data_at_start = start.data
        options, recipe = settings.options, settings.recipe
        self._trains = model.optimizer is not None
        self.checkpoints = None
        if settings.logdir is not None and self._trains:
            most, hours = options.max_checkpoints_to_keep, recipe.keep_checkpoint_every_n_hours
            self.checkpoints = Checkpoints(settings.logdir, most, hours)
        self._saves = _Interval(options.save_interval_secs, recipe.save_interval_secs)
        self._summaries = _Interval(options.save_summaries_secs, recipe.save_summaries_secs)
        self.learning_rates: list[float] = []
        self.skipped_records: list[int] = []  # in this run, by each worker

    def run(self, data: Data) -> None:
        set_rate = rate_setter(self._settings, self._model.optimizer, self._state, data.source)
        with self._stepper.signals:
            try:
                with contextlib.suppress(StepAbandonedError):
                    for done, batch in enumerate(self._batches(data), start=1):
                        self._step(done, batch, set_rate, data.source.skipped)
                        if self._stepper.stop_signal is not None:
                            break
                self._save()
                self._validate()
            except (InputError, WorkersLostError):  # neither must lose the training so far
                self._save()
                raise
        if (number := self._stop_signal) is not None:
            where = f"Stopped by {signal.Signals(number).name} after step {self._state.step}."
            raise StoppedError(f"{where} {self._what_is_saved()}", number)

    @property
    def _stop_signal(self) -> int | None:
        return self._stepper.stop_signal or self._stepper.signals.received

    def _batches(self, data: Data) -> Iterator[Any]:
        try:
            yield from self._stepper.feed(itertools.islice(data.batches, self._steps))
        except TrainingError:  # the reader or another worker died between two steps
            self._save()
            raise

    def _step(self, done: int, batch: Any, set_rate: Callable[[], float], skipped: int | None) -> None:
        state, options = self._state, self._settings.options
        if skipped is not None:
            self.skipped_records = self._stepper.of_each_worker(skipped)
        if self._trains:
            self.learning_rates.append(set_rate())
            conventions(self._model).before_step(state.step, self._stepper.fetch_variables)
        number, is_last = self._start_step * self._trains + done, done == self._steps
        scalars = self._stepper.step(batch, is_last, is_traced=number == options.trace_step)
        if not math.isfinite(scalars["loss"]):
            raise self._diverged(f"The loss is {scalars['loss']} at step {number}.")
        if self._trains:
            state.step, state.examples = number, state.examples + self._settings.batch_size
            state.data = self._data_at_start.after(done * self._settings.batch_size, self.skipped_records)
        if number == options.trace_step and self._settings.logdir is not None:
            write_chrome_trace(self._stepper.meter.profile, self._settings.logdir / f"trace-{number}.json")
        scalars["examples_per_second"] = self._settings.batch_size / self._stepper.step_seconds[-1]
        self._show(number, done, scalars)
        if not self._trains:
            return
        if self._saves.is_over:
            self._save()
        if done == 1 or is_last or self._summaries.is_over:
            scalars["learning_rate"] = self.learning_rates[-1]
            if options.histograms or options.image_summaries:
                self._stepper.fetch_variables()
            self._monitor.write_summaries(number, scalars, self._stepper.latest_peaks_bytes, batch)
            self._summaries.restart()
        if options.validate_every and number % options.validate_every == 0 and not is_last:
            self._validate()

    def _show(self, number: int, done: int, scalars: dict[str, float]) -> None:
        options, peaks_bytes = self._settings.options, self._stepper.latest_peaks_bytes
        every = options.log_every_n_steps or (_MEMORY_LOG_STEPS if options.log_memory else None)
        notes = [f"gradient norm {scalars['gradient_norm']:.4g}"] if "gradient_norm" in scalars else []
        if options.log_memory:
            notes += [f"{device} {format_size(size)}" for device, size in peaks_bytes.items()]
        self._progress.step(
            number,
            0 if self._steps is None else number - done + self._steps,
            scalars["loss"],
            scalars["examples_per_second"],
            max(peaks_bytes.values()),
            note="  ".join(notes),
            is_logged=None if every is None else number % every == 0 or done in (1, self._steps),
        )

    def _validate(self) -> None:
        self._stepper.fetch_variables()
        try:
            self._monitor.validate(
                self._state.step, self._stepper.meter, lambda: self._stop_signal is not None, self._progress
            )
        except Exception:  # it changed no weight
            self._save()
            raise

    def _save(self) -> None:
        if not self._trains or self._state.step == self._start_step or not self._stepper.can_save:
            return
        if self.checkpoints is not None or self._settings.options.export:
            self._stepper.fetch_variables()
            if not is_finite(self._model):
                raise self._diverged(f"The weights are not finite after step {self._state.step}.")
        if self.checkpoints is not None:
            self.checkpoints.save(self._model, self._state)
        self._saves.restart()

    def _diverged(self, cause: str) -> TrainingError:
        return TrainingError(
            f"{cause} {self._what_is_saved()} Check the data, lower --learning-rate, or add --clip-norm."
        )

    def _what_is_saved(self) -> str:
        if self.checkpoints is not None and self.checkpoints.newest is not None:
            return f"The same command goes on from {self.checkpoints.newest}."
        return "No checkpoint was saved." if self._settings.logdir else "Without --logdir nothing is saved."
