"""Writes the sentences that reports, errors and the progress display share."""

import statistics

from memplan.detail import LiveTensor
from memplan.result import (
    FineTuning,
    MaxBatch,
    Measurement,
    PlanReport,
    Result,
    ServerReport,
    Validation,
    Verdict,
)
from memplan.sizes import format_size

LOWER_BOUND = "This is a lower bound: the warnings say what is not counted."
DEPENDS_ON_DATA = "The rehearsed peak depends on the data: the warnings name the ops."
REHEARSE_HERE = "Or rehearse it here, with no GPU"
IN_TOLERANCE: dict[Verdict, str] = {"verified": "yes", "in_range": "range only", "missed": "no"}
_MOST_NAMES = 6


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def percent(share: float) -> str:
    """Formats a percentage, with a decimal where rounding would hide a small share."""
    return f"{share:.1%}" if 0.0005 <= abs(share) < 0.0995 else f"{share:z.0%}"


def shape_of(tensor: LiveTensor) -> str:
    return "" if tensor.shape is None else f"{tensor.dtype} {'x'.join(map(str, tensor.shape)) or 'scalar'}"


def predicted_peak(prediction: PlanReport | Measurement | ServerReport) -> str:
    low, high = map(format_size, prediction.predicted_range_bytes or (prediction.predicted_peak_bytes,) * 2)
    return low if low == high else f"{low} to {high}"


def extra_time(plan: PlanReport) -> str:
    if plan.extra_step_time <= 0:
        return "no extra step time"
    return f"{'about ' * bool(plan.pinning_overhead)}{percent(plan.extra_step_time)} more step time"


def _over(result: Result) -> str:
    workers = counted(result.num_workers, "worker")
    if result.num_ps_tasks:
        return f" a step, on {workers} with {counted(result.num_ps_tasks, 'parameter server')}"
    if result.num_workers > 1:
        return f" over {workers}{f' of {result.num_clones} clones' if result.num_clones > 1 else ''}"
    return f" over {result.num_clones} clones" if result.num_clones > 1 else ""


def devices_needed(result: Result) -> str:
    fewest = result.min_devices
    assert fewest is not None
    counts = {"with a plan": fewest.with_plan, "with the reference list": fewest.with_reference}
    counts["without a plan"] = fewest.without_plan
    counts["with a plan and --shard-optimizer"] = fewest.with_sharded_optimizer
    listed = (f"{count or 'no number'} {how}" for how, count in counts.items() if count is not None)
    return f"Devices needed for a global batch of {result.batch_size}: {', '.join(listed)}."


def observed(result: Result) -> str:
    """Returns the word for a figure that the allocator gave."""
    return "Rehearsed" if result.rehearsed else "Measured"


def device_name(name: str, is_dry: bool) -> str:
    return f"a dry {name.removeprefix('dry ')}" if is_dry else name


def device(result: Result) -> str:
    return device_name(result.device, result.rehearsed)


def transforms(result: Result) -> list[str]:
    plan = result.plans[-1]
    sentences = [transform.description for transform in plan.transforms]
    if peaks := [f"{format_size(size)} on {name}" for name, size in plan.peak_bytes_by_device.items()]:
        sentences.append(
            f"The model is split over its devices, and the step alone peaks at {', '.join(peaks)}."
        )
    return sentences


def subject(result: Result) -> str:
    parts = [f"{result.model} on {device(result)}"]
    if result.batch_size is not None:
        parts.append(f"batch size {result.batch_size}{_over(result)}")
    if result.accumulate > 1:
        parts.append(f"{result.accumulate} micro-batches")
    if result.precision != "float32":
        parts.append(result.precision)
    if result.xla or (result.device != "cpu" and result.batch_size is not None):
        parts.append("XLA" if result.xla else "no XLA")
    if result.trainable_parameters:
        parts.append(counted(result.trainable_parameters, "trainable parameter"))
    return ", ".join(parts)


def need(plan: PlanReport, budget_bytes: int | None, is_lower_bound: bool = False) -> str:
    """Says what a plan needs, against the budget where there is one."""
    needs = f"needs {'at least ' * is_lower_bound}{format_size(plan.required_bytes)}"
    if budget_bytes is None:
        return needs
    spare_bytes = budget_bytes - plan.required_bytes
    if is_lower_bound and spare_bytes >= 0:
        return f"{needs} of the {format_size(budget_bytes)} budget"
    margin = f"{format_size(abs(spare_bytes))} {'to spare' if spare_bytes >= 0 else 'over'}"
    return f"{needs} of the {format_size(budget_bytes)} budget ({margin})"


def predicted_range(measurement: Measurement) -> str:
    """Returns the range in words, or nothing where the prediction is one figure."""
    text = predicted_peak(measurement)
    return text if " to " in text else ""


def offset(measurement: Measurement) -> str:
    error = measurement.point_error
    return "in line with" if abs(error) < 0.0005 else f"{abs(error):.1%} {'above' if error > 0 else 'below'}"


def measured(measurement: Measurement, how: str = "Measured") -> str:
    peak = f"{how} {format_size(measurement.measured_peak_bytes)} on {measurement.device}"
    predicted = f"the predicted {format_size(measurement.predicted_peak_bytes)}"
    span = predicted_range(measurement)
    return f"{peak}, {offset(measurement)} {predicted}{f' (range: {span})' if span else ''}."


def validated(validation: Validation) -> str:
    parts = [f"loss {validation.loss:.4g}"]
    if validation.accuracy is not None:
        parts.append(f"accuracy {validation.accuracy:.1%}")
    if validation.mean_iou is not None:
        parts.append(f"mean IoU {validation.mean_iou:.3f}")
    peak = f", peak {format_size(validation.measured_peak_bytes)}" if validation.measured_peak_bytes else ""
    return f"{', '.join(parts)} on {counted(validation.examples, 'example')}{peak}"


def fine_tuned(fine_tuning: FineTuning) -> str:
    restored = f"Restored {counted(len(fine_tuning.restored), 'variable')} from {fine_tuning.checkpoint}"
    if fine_tuning.left_out:
        restored += (
            f", and left out the {len(fine_tuning.left_out):,} that this type of fine-tuning starts anew"
        )
    missing = fine_tuning.missing
    if not missing:
        return f"{restored}; none was missing."
    more = f" and {len(missing) - _MOST_NAMES} more (--json lists them)" if len(missing) > _MOST_NAMES else ""
    return f"{restored}. Missing there, or of another shape: {', '.join(missing[:_MOST_NAMES])}{more}."


def next_step(result: Result) -> str:
    """Says what the next command does, and where it has to run."""
    words = result.next_command or []
    if words[1:2] != ["train"]:
        return "Next, find a plan"
    places = [f"on a machine with the device {result.device}"] * (
        "--device" in words and result.device != "cpu"
    )
    if result.num_workers > 1 or result.num_ps_tasks:
        places.append("as each task of the cluster, or here with --local-workers")
    return ", ".join(["Next, train and verify", *places])


def largest_batch(sizes: MaxBatch) -> str:
    at_best, listed = sizes.without_plan_at_best, sizes.with_reference
    luck = f" (with luck, up to {at_best})" if at_best > sizes.without_plan else ""
    reference = "" if listed is None else f" {listed or 'none'} with the reference list,"
    return (
        f"Largest batch size: {sizes.with_plan or 'none'} with a plan,{reference} "
        f"{sizes.without_plan or 'none'} without{luck}."
    )


def _limits_of_a_rehearsal(result: Result) -> list[str]:
    lines = ["TensorFlow's GPU runtime ran with kernels that do nothing, so there is no loss or step time."]
    if result.plans[-1].workspace_limit_bytes is not None:
        lines.append("Convolutions took the estimated workspace. A real card's cuDNN may choose another.")
    return lines


def training(result: Result) -> list[str]:
    """Returns a heading, then a line for each fact about the run."""
    plan = result.plans[-1]
    planned = [f"Plan: {plan.name}, predicted to take {extra_time(plan)}"]
    if result.budget_bytes is not None:
        planned.append(f"Budget: {format_size(result.budget_bytes)}")
    if result.rehearsed:
        return [f"Rehearsed on {device(result)}", *planned, *_limits_of_a_rehearsal(result)]
    if result.script_steps is not None:
        return [f"{result.model} trained for {counted(result.script_steps, 'step')}", *planned]
    only_evaluated = result.start_step is not None and result.losses and not result.learning_rates
    earlier = (
        f", after {result.start_step:,} earlier ones" if result.start_step and not only_evaluated else ""
    )
    steps = counted(len(result.losses), "step")
    lines = [f"{'Evaluated' if only_evaluated else 'Trained'} for {steps}{earlier}"]
    if result.fine_tuning:
        lines.append(fine_tuned(result.fine_tuning))
    if result.data:
        is_synthetic = result.data.lower().startswith("synthetic")
        lines.append(
            f"Data: {result.data}{', so the loss says nothing about the model' if is_synthetic else ''}"
        )
    lines += planned
    if result.losses:
        lines.append(f"Loss: {result.losses[0]:.5g} at the first step, {result.losses[-1]:.5g} at the last")
    if result.step_seconds:
        lines.append(f"Median step time: {statistics.median(result.step_seconds):.3g} s")
    if result.sparsity is not None:
        lines.append(f"Sparsity: {result.sparsity:.1%}")
    if result.validations:
        lines.append(f"Validation: {validated(result.validations[-1])}")
    paths = {"Checkpoint": result.checkpoint, "Exported to": result.exported}
    return lines + [f"{what}: {path}" for what, path in paths.items() if path]
