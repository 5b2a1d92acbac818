"""Describes a plan for a `Result`: its figures, and what is in memory at its peak."""

from collections import Counter

import numpy as np

from memplan.analyze.explain.buffers import MADE_IN_THE_STEP, StepBuffers
from memplan.analyze.explain.floor import why_not_split
from memplan.analyze.explain.kept_whole import kept_whole
from memplan.analyze.graph.copies import host_range_bytes
from memplan.analyze.graph.records import Category, Graph
from memplan.analyze.plans.plan import Plan
from memplan.analyze.simulate.overlap import pinning_overhead
from memplan.analyze.simulate.predictor import Predictor
from memplan.result import PlanReport

_LISTED_TENSORS = 20


def describe_plan(
    predictor: Predictor, plan: Plan, budget_bytes: int | None, with_schedule: bool = False
) -> PlanReport:
    predictor = plan.predictor_or(predictor)
    graph, prediction = predictor.graph, plan.prediction
    step = StepBuffers(graph, prediction)
    timeline, peak_op = step.timeline, step.op_at(step.peak_event)
    buffers = timeline.live_after(step.peak_event)
    live = list(map(step.describe, buffers))
    _, firsts = np.unique(timeline.tensors[buffers], return_index=True)
    for position in set(range(len(live))).difference(firsts.tolist()):
        if live[position].category not in MADE_IN_THE_STEP:  # a variable's next value, beside its old one
            live[position] = live[position].model_copy(update={"category": Category.TEMPORARIES.value})

    by_category = {category.value: 0 for category in Category}
    by_layer: Counter[str] = Counter()
    for tensor in live:
        by_category[tensor.category] += tensor.size_bytes
        if tensor.category in MADE_IN_THE_STEP:
            by_layer[tensor.layer] += tensor.size_bytes
    if predictor.external_bytes:
        by_category["outside_the_step"] = predictor.external_bytes

    order, own_ops = prediction.order.tolist(), graph.own_op_count
    is_over = budget_bytes is not None and prediction.required_bytes > budget_bytes
    is_floor = is_over and plan.name == "full plan" and not graph.backend.is_cost_graph
    return PlanReport(
        name=plan.name,
        checkpoint_nodes=plan.checkpoint_nodes,
        compute_overhead=prediction.compute_overhead,
        pinning_overhead=pinning_overhead(predictor) * plan.is_pinned,
        tensor_peak_bytes=prediction.tensor_peak_bytes,
        predicted_peak_bytes=prediction.peak.predicted_bytes,
        predicted_range_bytes=prediction.peak.range_bytes,
        required_bytes=prediction.required_bytes,
        workspace_limit_bytes=predictor.workspace_limit_bytes,
        fits=None if budget_bytes is None else prediction.required_bytes <= budget_bytes,
        host_range_bytes=host_range_bytes(graph, order),
        peak_bytes_by_device={
            device: peak.predicted_bytes - prediction.external_bytes
            for device, peak in zip(graph.split_devices, prediction.peaks, strict=False)
        },
        rerun_ops=sum(op < own_ops for op in order) - own_ops,
        transforms=list(graph.transforms),
        peak_op=graph.ops[peak_op].name,
        peak_bytes_by_category=by_category,
        peak_bytes_by_layer=dict(by_layer.most_common()),
        largest_at_peak=sorted(live, key=lambda tensor: -tensor.size_bytes)[:_LISTED_TENSORS],
        kept_whole=kept_whole(graph),
        why_not_split=why_not_split(step) if is_floor else {},
        cost=sum(predictor.costs[op] for op in order) if graph.backend.is_cost_graph else None,
        optimality_gap=plan.optimality_gap,
        schedule=_schedule(graph, order) if with_schedule else None,
    )


def _schedule(graph: Graph, order: list[int]) -> list[int | str]:
    return [graph.ops[op].attrs["id"] if graph.backend.is_cost_graph else graph.ops[op].name for op in order]
