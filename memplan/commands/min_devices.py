"""Finds the fewest devices that hold a global batch. The answer and the count below it are each traced."""

from contextlib import suppress
from functools import cache

from memplan.analyze.plans.search_options import SearchOptions
from memplan.commands.batch import divisors
from memplan.commands.graphs import GraphSource
from memplan.commands.max_batch import SizeSearch
from memplan.errors import InputError
from memplan.result import MinDevices
from memplan.topology import Topology


def fewest_devices(
    source: GraphSource, batch_size: int | None, options: SearchOptions
) -> tuple[MinDevices, GraphSource]:
    """Returns the counts, and the source on as many devices as a plan needs. Each gets an equal share."""
    if batch_size is None:
        raise InputError("--min-devices needs the global batch. Pass --batch-size.")
    if source.topology != Topology():
        raise InputError(f"--min-devices finds the number of devices. Leave out {source.topology.flags}.")
    if not source.has_model:
        raise InputError("A cost graph has no batch to share. Leave out --min-devices.")
    if options.budget is not None and options.budget.size_bytes is None:
        raise InputError("--min-devices needs a fixed budget. Give --budget a size, such as 11GB.")
    at_once = batch_size // source.request.accumulate  # over all devices
    over = cache(lambda size: source.over(Topology(at_once // size)))
    sizes = divisors(at_once)
    # By default one card is compiled and several are not, so one may hold a batch that two cannot.
    is_mixed = source.device.is_gpu and source.request.xla is None
    found: list[tuple[int, int | None, int]] = []
    for group in filter(None, (sizes[-1:], sizes[:-1]) if is_mixed else (sizes,)):
        search = SizeSearch(source, options, lambda size: over(size).plans(batch_size, []), group)
        unplanned = search.without_plan()
        planned = search.with_plan(unplanned + 1 if unplanned else search.first_size, unplanned)
        found.append((unplanned, search.with_reference(), planned))
        if unplanned == at_once and found[-1][1] != 0:
            break
    without_plan, with_plan = max(each[0] for each in found), max(each[2] for each in found)
    with_reference = None if found[0][1] is None else max(each[1] or 0 for each in found)
    fewest = MinDevices(
        without_plan=without_plan and at_once // without_plan,
        with_reference=with_reference and at_once // with_reference,
        with_plan=with_plan and at_once // with_plan,
    )
    if fewest.with_plan not in (1, 2) and not source.request.shard_optimizer:
        with suppress(InputError):  # as for an optimizer that has no shards
            fewest.with_sharded_optimizer = _fewest_sharded(source, batch_size, options, with_plan)
    return fewest, over(with_plan or 1)


def _fewest_sharded(
    source: GraphSource, batch_size: int, options: SearchOptions, known_to_fit: int
) -> int | None:
    at_once, sharded = batch_size // source.request.accumulate, source.changed(shard_optimizer=True)
    if not (sizes := divisors(at_once)[:-1]):
        return None
    search = SizeSearch(
        sharded, options, lambda size: sharded.over(Topology(at_once // size)).plans(batch_size, []), sizes
    )
    size = search.with_plan(known_to_fit + 1, known_to_fit)
    return size and at_once // size
