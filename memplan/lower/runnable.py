"""Chooses the function that runs a plan, with XLA or without."""

import os
import re
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from memplan.analyze.plans.plan import Plan
from memplan.analyze.simulate.overlap import Overlap
from memplan.lower.pin import ImportedStep, PinnedStep, as_traced, unpinned
from memplan.lower.xla_replicas import ReplicatedStep
from memplan.lower.xla_step import CompiledStep
from memplan.rehearse.cards import is_rehearsal
from memplan.step import Step


def runnable(step: Step, plan: Plan, overlap: Overlap) -> Callable[..., Any]:
    order = plan.prediction.order.tolist()
    if step.graph.is_compiled_in_parts:
        return ReplicatedStep(step, order)
    if step.graph.backend.xla:
        return CompiledStep(step, order)
    if plan.is_pinned:
        return PinnedStep(step, order, overlap)
    if step.graph.transforms:
        return ImportedStep(step, unpinned(step))
    if is_rehearsal() and step.graph.backend.gpu:
        return ImportedStep(step, as_traced(step), is_optimized=False)
    traced: Callable[..., Any] = step.function
    return traced


def clustering_warnings(step: Step, plan: Plan) -> list[str]:
    """Warns if XLA's auto-clustering will change a step. A plan turns it off, but the baseline does not."""
    asks = re.search(r"--tf_xla_auto_jit=(?!0|-1)", os.environ.get("TF_XLA_FLAGS", ""))
    if plan.is_pinned or step.graph.backend.xla or not (asks or tf.config.optimizer.get_jit()):
        return []
    return [
        "XLA's auto-clustering is on, and the prediction is for the step without it. "
        "Pass --xla, or turn it off."
    ]
