"""The global batch size, from the flags that can state it."""

from memplan.errors import InputError
from memplan.recipes.find import find_recipe
from memplan.spread import Spread
from memplan.workload import ModelRequest

DEFAULT_PER_DEVICE = 32  # as in Keras


def stated_batch_size(
    batch_size: int | None, per_device_batch_size: int | None, spread: Spread
) -> int | None:
    count = spread.num_replicas
    for flag, value in (
        ("--batch-size", batch_size),
        ("--per-device-batch-size", per_device_batch_size),
    ):
        if value is not None and value < 1:
            raise InputError(f"{flag} must be at least 1, not {value}.")
    if per_device_batch_size is not None:
        if batch_size not in (None, per_device_batch_size * count):
            raise InputError(
                f"--batch-size {batch_size} and --per-device-batch-size {per_device_batch_size} disagree "
                f"for {spread.flags}. Give one of them."
            )
        return per_device_batch_size * count
    if batch_size is not None and batch_size % count:
        below = batch_size // count * count
        nearest = " or ".join(str(size) for size in (below, below + count) if size)
        raise InputError(
            f"{count} clones cannot share a batch size of {batch_size} equally. Use --batch-size {nearest}."
        )
    return batch_size


def or_default(batch_size: int | None, request: ModelRequest, spread: Spread, warnings: list[str]) -> int:
    if batch_size is None:
        recipe = find_recipe(request)
        batch_size = (
            stated_batch_size(recipe.batch_size, None, spread) or DEFAULT_PER_DEVICE * spread.num_replicas
        )
        if not recipe.is_users_own:
            warnings.append(f"Assumed a batch size of {batch_size}. Pass --batch-size to choose another.")
    return batch_size
