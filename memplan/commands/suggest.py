"""Implements `memplan suggest`."""

import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from memplan.analyze.devices.device import find_device
from memplan.analyze.explain.summary import build_result
from memplan.analyze.plans.plan_file import save_plan
from memplan.analyze.plans.search_options import SearchOptions, parse_search_options
from memplan.analyze.search.time_limit import TimeLimit
from memplan.commands import scripts
from memplan.commands.graphs import GraphSource
from memplan.commands.levers import Levers
from memplan.commands.live import graph_source, request_of
from memplan.commands.max_batch import largest_batches
from memplan.commands.min_devices import fewest_devices
from memplan.errors import InputError
from memplan.files import check_writable, expanded
from memplan.progress import Progress
from memplan.report.verdicts import nothing_fits
from memplan.result import AdvicePart, Lever, Result
from memplan.sizes import Budget, size_argument
from memplan.topology import Topology
from memplan.workload import ModelRequest

_SHARE_BEFORE_LEVERS = 2 / 3  # of the time limit


def suggest_plan(
    model: ModelRequest | str | Any,
    *,
    inputs: Any = None,
    batch_size: int | None = None,
    per_device_batch_size: int | None = None,
    num_clones: int = 1,
    num_workers: int = 1,
    num_ps_tasks: int = 0,
    min_devices: bool = False,
    device: str | None = None,
    allocator: str | None = None,
    workspace_limit: str | int | None = None,
    budget: str | int | None = None,
    max_batch: bool = False,
    max_overhead: str | float | None = None,
    time_limit_seconds: float | None = None,
    exact: bool = False,
    output: Path | str | None = None,
    with_levers: bool = True,
    use_cache: bool = True,
    progress: Progress | None = None,
) -> Result:
    """Finds the cheapest plan in the budget. Where none fits, `fits` is false and nothing is saved.

    A live model or step comes with `inputs`.
    """
    keywords = dict(locals())
    request = request_of(model, inputs)
    progress = progress or Progress()
    topology = Topology(num_clones, num_workers, num_ps_tasks)
    options = parse_search_options(budget, max_overhead, time_limit_seconds, request.split, request.offload)
    found_device = find_device(device, allocator, workspace_limit, num_clones)
    request = options.for_offload(request, found_device)
    if output is not None:
        output = expanded(output)
        _check_output(output, request)
    if scripts.is_script(request):
        return scripts.answer_at_first_step(suggest_plan, keywords, request, topology, found_device, progress)
    source = graph_source(request, topology, found_device, use_cache, progress)
    global_batch_size, batch_size = batch_size, source.global_batch_size(batch_size, per_device_batch_size)
    device_bytes = source.target.capacity_bytes

    if not source.has_model and device is None and options.budget is None and max_overhead is not None:
        options = replace(options, budget=Budget())  # this machine's memory is nothing to a cost graph
    largest = fewest = None
    if min_devices and max_batch:
        raise InputError("--min-devices takes the batch size that --max-batch finds. Give one of them.")
    if min_devices or max_batch:
        options = replace(options, budget=options.budget or Budget(device_bytes))
    if min_devices:
        fewest, source = fewest_devices(source, global_batch_size, options)
    if max_batch:
        _check_max_batch(source, batch_size, options)
        largest = largest_batches(source, options)
        batch_size = largest.with_plan or topology.num_replicas * source.request.accumulate

    warnings: list[str] = []
    started = time.monotonic()
    plans = source.plans(batch_size, warnings)
    predictor = plans.predictor
    progress.stage("Simulating the step")
    goal = options.goal(plans.baseline.prediction.peak.predicted_bytes, device_bytes)
    trace_seconds, limit = time.monotonic() - started, TimeLimit(time_limit_seconds)
    may_need_levers = (
        with_levers
        and source.has_model
        and goal.budget_bytes
        and plans.baseline.prediction.required_bytes > goal.budget_bytes
    )
    found = plans.suggest(goal, limit.share(_SHARE_BEFORE_LEVERS if may_need_levers else 1), progress, exact)
    if exact and found.full.optimality_gap is None:
        warnings.append("The exact solver gave no bound for this plan, so there is no optimality gap.")

    budget_bytes = options.reported_budget_bytes(goal, found.full.prediction.required_bytes, device_bytes)
    shown = [plans.baseline, *found.rules, found.node_list, found.full]
    result = build_result("suggest", source.request.source, predictor, shown, budget_bytes, warnings)
    if options.budget == Budget():
        result.plans[-2].fits = None  # the smallest list has no budget to meet
    levers: list[Lever] = []
    # No lever can be said to fit a step that lacks some weights.
    if result.fits is False and with_levers and not plans.graph.caveats.lacks_weights:
        # A lever that fits a budget above the card would be no help.
        aim = replace(goal, budget_bytes=min(budget_bytes, result.card_bytes or budget_bytes))
        finder = Levers(source, found.full, plans.graph, aim, options, limit, trace_seconds)
        if finder.may_help:
            progress.answered(
                " ".join([*nothing_fits(result)[:2], "Trying other levers (--no-levers skips them)."])
            )
            progress.stage("Trying other levers")
            levers = finder.find(may_add_cards=per_device_batch_size is None and not min_devices)
        if finder.is_cut_short:
            result = result.with_parts(
                warnings=[
                    "The time limit ended the search for other levers. Raise --time-limit, or leave it out."
                ]
            )
        for lever in levers:  # so that the flag changes neither the batch nor the budget
            if lever.flags[0] == "--num-clones" and global_batch_size is None:
                lever.flags += ["--batch-size", str(result.batch_size)]
            if options.budget is not None and options.budget.share_of_baseline:
                lever.flags += ["--budget", size_argument(budget_bytes)]
    if output is not None and result.fits is not False:
        save_plan(output, source.request.source, predictor, found.full, goal)
    advice = AdvicePart(
        max_overhead=options.max_overhead,
        levers=levers,
        curve=found.curve,
        max_batch=largest,
        min_devices=fewest,
        search_seconds=found.seconds,
    )
    return result.with_parts(advice)


def _check_output(output: Path, request: ModelRequest) -> None:
    check_writable(output)
    for used in (request.source, request.source.rpartition(":")[0], request.weights):
        if used and Path(used).expanduser().resolve() == output.resolve():
            raise InputError(f"Saving the plan to {output} would overwrite the model. Give -o another name.")


def _check_max_batch(source: GraphSource, batch_size: int | None, options: SearchOptions) -> None:
    if batch_size is not None:
        raise InputError("--max-batch finds the batch size. Leave out either it or the batch size.")
    if not source.has_model:
        raise InputError("A cost graph has no batch size to raise. Leave out --max-batch.")
    if options.budget is not None and options.budget.size_bytes is None:
        raise InputError("--max-batch needs a fixed budget. Give --budget a size, such as 11GB.")
