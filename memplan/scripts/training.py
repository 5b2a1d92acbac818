"""Runs each of a script's training steps under a plan, as `checkpointed` would, and verifies its peak."""

import contextlib
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn

from memplan import runtime
from memplan.analyze.plans.choice import PlanChoice
from memplan.errors import MemplanError, NoPlanFitsError
from memplan.result import Result
from memplan.scripts.catcher import MAY_VARY, Catcher, leaves_lengths_open
from memplan.scripts.devices import ScriptDevices
from memplan.scripts.flags import divert_warnings, with_flags
from memplan.scripts.process import Command
from memplan.workload import ModelRequest

if TYPE_CHECKING:
    from memplan.scripts.record import StepRecord
    from memplan.train.checkpointed.shapes import LargestShape


@dataclass(frozen=True)
class ScriptRun:
    """What `memplan train` asks of a script's process."""

    request: ModelRequest
    choice: PlanChoice
    devices: ScriptDevices
    tolerance: float
    rehearsed_steps: int | None  # on dry cards, after which the script is stopped
    warnings: list[str]

    def __call__(self, command: Command) -> Callable[[], None]:
        return _Training(self, command).install()


class _Training(Catcher):
    def __init__(self, run: ScriptRun, command: Command) -> None:
        super().__init__(run.request, run.devices, command)
        self._run, self.runs_callbacks = run, run.rehearsed_steps is None
        self._records: list[StepRecord] = []
        self._steps: weakref.WeakKeyDictionary[Any, tuple[Any, StepRecord]] = weakref.WeakKeyDictionary()
        self._warnings = list(run.warnings)
        divert_warnings(self._warn)

    def train_model(self, model: Any, fit_arguments: Mapping[str, Any] | None) -> Any:
        from memplan.train.checkpointed.fit import PlannedFit

        if model not in self._steps or model.train_function is None:  # it is new, or compiled anew
            record = self._new_record(model.name)
            flags = self.request.xla, self.request.accumulate, self.request.shard_optimizer
            PlannedFit(model, record.choice, self.largest_shape, *flags).install()
            self._steps[model] = None, record
        fit, record = model.memplan, self._steps[model][1]
        fit.watcher = lambda *step: self._watch(record, fit.step, fit.batch_specs, *step)
        return contextlib.nullcontext() if fit_arguments is None else model.fit.fitting(fit_arguments)

    def call_step(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if function not in self._steps:
            record = self._new_record(function.name)
            self._steps[function] = self._checkpointed(function, record.choice), record
        step, record = self._steps[function]
        planned, run = step.prepare(args, kwargs)
        return self._watch(record, step, function.input_signature or (), planned, run, (args, kwargs))

    def finish(self) -> None:
        if self.has_trained:
            self.command.answer(self._result())
        else:
            super().finish()

    def fail(self, error: MemplanError) -> NoReturn:
        is_refusal = isinstance(error, NoPlanFitsError) and not self.has_trained
        if is_refusal and (refusal := self._records[-1].refusal()) is not None:
            self.command.stop(self._with_warnings(refusal))
        super().fail(error)

    def _checkpointed(self, function: Any, choice: PlanChoice) -> Any:
        from memplan.live.model import ASSUMED_MEAN
        from memplan.train.checkpointed.function import checkpointed_function

        request = self.request
        if request.accumulate > 1:
            self._warn(ASSUMED_MEAN)
        return checkpointed_function(
            function, choice, self.largest_shape, request.xla, request.accumulate, request.shard_optimizer
        )

    def _warn(self, warning: str) -> None:
        """Shows a warning at once, and keeps it for the report."""
        if warning not in self._warnings:
            self._warnings.append(warning)
            self.command.progress.log(f"warning: {warning}")

    def _new_record(self, name: str) -> "StepRecord":
        from memplan.scripts.record import StepRecord

        if not self.has_trained and self.devices.device.workspace_limit_bytes is None:
            runtime.set_workspace_limit(None)  # so that the plan chooses it, as in `suggest`
        self.command.progress.log(f"memplan: planning {name}")  # which can take minutes under XLA
        self._records.append(StepRecord(name, self._run, is_first=not self.has_trained))
        return self._records[-1]

    def _watch(
        self, record: "StepRecord", step: Any, specs: Any, planned: Any, run: Callable[[], Any], call: Any
    ) -> Any:
        measured = record.measurements
        if line := record.follow(step.largest):
            self.command.progress.log(line)
        if self._run.rehearsed_steps is not None:
            if self.request.largest_shape is None and leaves_lengths_open(specs):
                self._warnings.append(MAY_VARY)
            elif self.largest_shape is not None:
                call = _padded(call, self.largest_shape)
                planned, run = step.prepare(*call)
            # All that the script would do next rests on values that a dry card does not compute.
            for _ in range(self._run.rehearsed_steps):
                record.watch(planned, run, call)
            self.command.stop(self._result())
        logs = record.watch(planned, run, call)
        self.has_trained = True
        # The script may end without Python's knowing, as by `os._exit`.
        if line or record.measurements != measured:
            self.command.answer(self._result())
        return logs

    def _result(self) -> Result:
        first, *later = (record for record in self._records if record.steps)
        return self._with_warnings(first.result(later))

    def _with_warnings(self, result: Result) -> Result:
        warnings = dict.fromkeys([*map(with_flags, result.warnings), *self._warnings])
        return result.model_copy(update={"warnings": list(warnings)})


def _padded(arguments: tuple[Any, Any], largest: "LargestShape") -> Any:
    """Pads a call's inputs with zeros to the largest shape, since only that one tests the plan."""
    from memplan.train.checkpointed.buckets import padded
    from memplan.train.checkpointed.shapes import Call

    call = Call(*arguments)
    return call.packed(padded(call.leaves, call.parts, largest.shapes(call)))
