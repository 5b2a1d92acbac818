"""Works out the command that follows from a result."""

from collections.abc import Iterable, Sequence

from memplan.report.advice import cheapest_lever, smaller_batch_may_fit
from memplan.result import Result
from memplan.sizes import size_argument
from memplan.workload import ModelRequest

Flags = Iterable[tuple[str, object]]


def _words(flags: Flags) -> list[str]:
    return [word for flag, value in flags if value is not None for word in (flag, str(value))]


def step_arguments(request: ModelRequest, result: Result, device_flags: Flags) -> list[str]:
    """Returns the arguments that name this model, its batch and its devices in any command."""

    def as_flags(*names: str) -> Flags:
        return [(f"--{name.replace('_', '-')}", getattr(request, name)) for name in names]

    flags: Flags = [
        *(("--input-shape", shape) for shape in request.input_shapes),
        *as_flags("inputs", "outputs", "signature", "num_classes", "loss", "weights", "optimizer"),
        *as_flags("learning_rate", "learning_rate_schedule", "clip_norm", "loss_scale", "precision"),
        ("--accumulate", request.accumulate if request.accumulate > 1 else None),
        *as_flags("fine_tune_checkpoint", "fine_tune_type", "largest_shape", "buckets", "offload"),
        *(("--model-arg", pair) for pair in request.model_args),
        ("--batch-size", result.batch_size if result.script_arguments is None else None),
        *result.topology.arguments,
        ("--num-clones", len(result.plans[-1].peak_bytes_by_device) or None),  # the devices of a split model
        *device_flags,
    ]
    # A name that starts with a dash would be read as a flag.
    words = [f"./{request.source}" if request.source.startswith("-") else request.source, *_words(flags)]
    for flag, is_on in as_flags("regularization", "freeze_backbone", "xla"):
        if is_on is not None:
            words.append(flag if is_on else flag.replace("--", "--no-"))
    words += [flag for flag, is_on in as_flags("sync_bn", "shard_optimizer", "trust") if is_on]
    return words + ["--no-split"] * (not request.split)


def following(result: Result, arguments: Sequence[str], plan_flags: Flags) -> list[str] | None:
    """Returns the next command, or None if there is none. `plan_flags` choose the last plan again."""
    is_script = result.script_arguments is not None
    if is_script and result.max_batch is not None:  # only its own arguments can give it that batch
        return None
    required_bytes = result.plans[-1].required_bytes
    if result.fits is not False and result.card_holds(required_bytes):
        can_train = (
            result.command != "train" and result.can_train and (is_script or result.batch_size is not None)
        )
        return ["memplan", "train", *arguments, *_words(plan_flags)] if can_train else None
    if result.fits is not False and result.command == "train":
        return None
    budget_bytes = result.budget_bytes
    extra = lever.flags if (lever := cheapest_lever(result)) else []
    if result.command == "suggest" and result.fits is False and not extra:
        if result.card_holds(required_bytes):
            budget_bytes = required_bytes
        elif smaller_batch_may_fit(result) and not is_script:
            return [
                "memplan",
                "suggest",
                *_without(arguments, ["--batch-size"]),
                "--max-batch",
                "-o",
                "plan.json",
            ]
        else:
            return None
    budget = size_argument(budget_bytes) if budget_bytes and result.card_holds(budget_bytes) else None
    flags = {flag: value for flag, value in plan_flags if flag in ("--workspace-limit", "--max-overhead")}
    switches = [word for word in extra if word == "--shard-optimizer"]
    pairs = [word for word in extra if word not in switches]
    flags |= {"--budget": budget, **dict(zip(pairs[::2], pairs[1::2], strict=True))}
    words = [*_without(arguments, flags), *_words(flags.items()), *switches]
    return ["memplan", "suggest", *words, "-o", "plan.json"]


def _without(arguments: Sequence[str], flags: Iterable[str]) -> list[str]:
    """Removes these flags from the arguments, each with its one value."""
    dropped = {at + offset for at, word in enumerate(arguments) if word in flags for offset in (0, 1)}
    return [word for at, word in enumerate(arguments) if at not in dropped]
