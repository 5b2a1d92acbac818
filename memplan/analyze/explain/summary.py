"""Builds the `Result` that every command starts from."""

from collections.abc import Sequence
from importlib.metadata import version
from typing import Literal

from memplan.analyze.devices.device import why_less_than_the_card
from memplan.analyze.explain.breakdown import describe_plan
from memplan.analyze.explain.charts import memory_timeline, peaks_by_batch
from memplan.analyze.explain.layers import describe_layers
from memplan.analyze.plans.plan import Plan
from memplan.analyze.simulate.predictor import Predictor
from memplan.analyze.simulate.servers import describe_servers
from memplan.result import Result
from memplan.sizes import MIB, format_size


def build_result(
    command: Literal["analyze", "suggest", "train"],
    model: str,
    predictor: Predictor,
    plans: Sequence[Plan],
    budget_bytes: int | None,
    warnings: Sequence[str],
) -> Result:
    """Builds a result from the plans. Its `fits` is that of the last plan."""
    graph, graphs = predictor.graph, [plan.predictor_or(predictor).graph for plan in plans]
    reports = [
        describe_plan(predictor, plan, budget_bytes, with_schedule=command == "suggest" and plan is plans[-1])
        for plan in plans
    ]
    for report in reports:
        if report.fits and graph.caveats.lacks_weights:
            report.fits = None
    for position in {0, len(plans) - 1}:
        reports[position].timeline = memory_timeline(graphs[position], plans[position].prediction)
    last = plans[-1].prediction
    is_scalable = plans[-1].is_pinned and graphs[-1] is graph  # another batch would get other slices
    is_card = predictor.device.is_gpu and not graph.backend.is_cost_graph
    notices = dict.fromkeys(notice for plan in plans for notice in plan.notices)
    return Result(
        command=command,
        model=model,
        device=predictor.device.name,
        batch_size=graph.batch.size,
        num_clones=graph.batch.topology.num_clones,
        num_workers=graph.batch.topology.num_workers,
        num_ps_tasks=graph.batch.topology.num_ps_tasks,
        precision=graph.backend.precision,
        xla=graph.backend.xla,
        accumulate=graph.batch.accumulate,
        servers=describe_servers(graph),
        trainable_parameters=graph.model.trainable_parameters,
        warnings=[*graph.caveats.warnings, *_device_warnings(predictor, budget_bytes), *notices, *warnings],
        can_train=graph.model.can_train and not graph.backend.is_cost_graph,
        lower_bound=graph.caveats.is_lower_bound,
        resident_bytes=predictor.resident_bytes,
        card_bytes=predictor.device.memory_bytes if is_card else None,
        card_note=why_less_than_the_card(predictor.device) if is_card else "",
        budget_bytes=budget_bytes,
        fits=reports[-1].fits,
        plans=reports,
        layers=describe_layers(graphs[-1], last),
        by_batch=peaks_by_batch(graph, plans[0].prediction, last if is_scalable else None),
        versions=", ".join(filter(None, [f"memplan {version('memplan')}", graph.backend.versions])),
    )


def _device_warnings(predictor: Predictor, budget_bytes: int | None) -> list[str]:
    if predictor.graph.backend.is_cost_graph:
        return []
    device = predictor.device
    warnings = list(device.warnings)
    half = predictor.graph.backend.precision.removeprefix("mixed_")
    if device.is_gpu and half in ("float16", "bfloat16") and not device.has_tensor_cores(half):
        other = "Try mixed_float16." if device.has_tensor_cores("float16") else "It saves memory, not time."
        copies = ", and its kernels compute on float32 copies" if half == "bfloat16" else ""
        warnings.append(f"{device.name} has no tensor cores for {half}{copies}. {other}")
    if device.is_gpu and (budget_bytes or 0) > device.memory_bytes:
        warnings.append(
            f"The budget is above the {format_size(device.memory_bytes)} that {device.name} offers, "
            "so what fits the budget may not fit the card."
        )
    if (
        predictor.workspace_limit_bytes is not None
        and predictor.is_scratch_estimated
        and not predictor.graph.backend.xla
    ):
        warnings.append(
            "cuDNN's scratch is estimated, so each peak is a range, up to a workspace limit of "
            f"{format_size(predictor.workspace_limit_bytes)}. "
            "`memplan train` sets that limit. A program of your own needs "
            f"TF_CUDNN_WORKSPACE_LIMIT_IN_MB={predictor.workspace_limit_bytes // MIB}, TF_DISABLE_RZ_CHECK=1 "
            "and XLA off."
        )
    return warnings
