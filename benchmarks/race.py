"""Several versions of one training step, run in turn in one process."""

import random
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from benchmarks.common import Case, mib
from benchmarks.recompute_grad import block_outputs, recomputing_step, split_into_blocks
from memplan.analyze.devices.device import find_device
from memplan.analyze.devices.target import Target
from memplan.analyze.explain.breakdown import describe_plan
from memplan.analyze.plans.plan import Plan
from memplan.analyze.search.goal import Goal
from memplan.pipeline.loaded_model import LoadedModel
from memplan.pipeline.stages import Pipeline
from memplan.progress import Progress
from memplan.train.data.batches import open_data
from memplan.train.measure.heap import Heaps, place_batch

ROUNDS = 9
_PEAK_STEPS = 3


@dataclass
class Entry:
    step: Callable[..., Any]
    predicted_overhead: float | None = None
    without_overlap: "Entry | None" = None
    seconds: list[float] = field(default_factory=list)
    peak_bytes: float | None = None  # above what is in use when the step starts


class Race:
    def __init__(self, case: Case, devices: Sequence[str], heap_bytes: int) -> None:
        self._case, self._devices = case, devices
        self._heaps = Heaps(devices, heap_bytes)
        loaded = LoadedModel(case.request, devices)
        self._model = loaded.workload.model
        # Each step gets a new batch: on a repeated one the gradients become denormal, and slow.
        self._batches = open_data(loaded.workload, None, case.batch_size, seed=0).batches
        self._captured = loaded.trace(case.batch_size)
        self._heaps.pack(self._captured)
        self._pipeline = Pipeline(self._captured, Target(find_device("cpu"), heap_bytes))
        self._plans = self._pipeline.plans
        self._resident_bytes = self._plans.predictor.resident_bytes
        self._entries = {"plain": Entry(self._captured.function)}

    def add_budget(self, name: str, budget_bytes: int | None, also_without_overlap: bool = True) -> None:
        plan = self._plans.cheapest(Goal(budget_bytes), None, Progress())
        if budget_bytes is not None and plan.prediction.required_bytes > budget_bytes:
            name += " (out of reach)"
        entry = self._add_plan(name, plan)
        if also_without_overlap:
            entry.without_overlap = Entry(self._pipeline.running(plan).lower(plan, may_overlap=False))

    def add_recompute_grad(self) -> str:
        name = "`tf.recompute_grad` on each block"
        self._entries[name] = Entry(recomputing_step(self._model, self._case.block_pattern))
        return name

    def add_rule(self, rule: str) -> None:
        """With the plan for the same budget. The collection is the outputs of the blocks."""
        names = [rule]
        if rule == "collection":
            blocks = split_into_blocks(self._model, self._case.block_pattern)
            names = [layer.name for layers, _ in blocks for layer in block_outputs(self._model, layers)]
        plan = self._plans.from_nodes(names, rule)
        self._add_plan(f"`{rule}`", plan)
        budget_bytes = plan.prediction.peak.predicted_bytes
        self.add_budget(f"plan for the peak of `{rule}`", budget_bytes, also_without_overlap=False)

    def _add_plan(self, name: str, plan: Plan) -> Entry:
        report = describe_plan(self._plans.predictor, plan, None)
        self._entries[name] = Entry(self._pipeline.running(plan).lower(plan), report.extra_step_time)
        return self._entries[name]

    def scaled_peak_bytes(self, name: str, share: float) -> int:
        """The resident bytes, and this share of what the step was measured to add to them."""
        return self._resident_bytes + int(share * self._peak_bytes(self._entries[name]))

    def _peak_bytes(self, entry: Entry) -> float:
        """On a heap laid out afresh, after a step that makes the function's constants."""
        if entry.peak_bytes is None:
            self._step(entry)
            self._heaps.pack(self._captured)
            entry.peak_bytes = statistics.median(self._step(entry)[1] for _ in range(_PEAK_STEPS))
        return entry.peak_bytes

    def _step(self, entry: Entry) -> tuple[float, int]:
        device = self._devices[0]
        parts = place_batch(next(self._batches), self._devices)
        tf.config.experimental.reset_memory_stats(device)
        before_bytes = tf.config.experimental.get_memory_info(device)["current"]
        started = time.perf_counter()
        float(entry.step(*parts)[0]["loss"])
        return time.perf_counter() - started, tf.config.experimental.get_memory_info(device)[
            "peak"
        ] - before_bytes

    def run(self) -> tuple[list[list[str]], float]:
        """A row for each version, and the plain step's seconds."""
        entries = list(self._entries.values())
        entries += [entry.without_overlap for entry in entries if entry.without_overlap]
        for entry in entries:
            self._peak_bytes(entry)
        plain = entries[0]
        shuffler = random.Random(0)
        for _ in range(ROUNDS):
            # All ratios rest on the plain step, so it runs more often.
            for entry in shuffler.sample([*entries, plain, plain], len(entries) + 2):
                entry.seconds.append(self._step(entry)[0])
        plain_seconds = statistics.median(plain.seconds)

        def relative_time(entry: Entry | None) -> str:
            return "" if entry is None else f"{statistics.median(entry.seconds) / plain_seconds:.2f}x"

        return [
            [
                name,
                mib(self._peak_bytes(entry)),
                f"{1 - self._peak_bytes(entry) / self._peak_bytes(plain):z.0%}",
                relative_time(entry),
                "" if entry.predicted_overhead is None else f"{1 + entry.predicted_overhead:.2f}x",
                relative_time(entry.without_overlap),
            ]
            for name, entry in self._entries.items()
        ], plain_seconds
