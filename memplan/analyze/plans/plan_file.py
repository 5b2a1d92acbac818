"""Reads and writes the plan file: an order of ops, with all that identifies its graph or plans again."""

from dataclasses import replace
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field, NonNegativeInt, TypeAdapter, ValidationError, field_validator

from memplan.analyze.graph.records import Graph
from memplan.analyze.graph.sums import WholeSums
from memplan.analyze.graph.validator import InvalidPlanError, validate_order
from memplan.analyze.graph.variant import OFFLOADED_STATE, SEARCHED_KINDS, Variant
from memplan.analyze.plans.plan import Plan, Plans
from memplan.analyze.plans.search_options import SearchOptions
from memplan.analyze.search.goal import Goal
from memplan.analyze.search.planner import Planner
from memplan.analyze.search.replica_order import ReplicaOrder
from memplan.analyze.simulate.predictor import Predictor
from memplan.errors import InputError
from memplan.files import read_json, write_atomically
from memplan.result import TransformReport
from memplan.sizes import Budget, format_size
from memplan.topology import Topology

VERSION = 1
_GPU_GRAPH_REVISION = 2  # raise it when the same step gets other ops on a GPU
_REPLICA_GRAPH_REVISION = 2  # and this one when its replicas exchange gradients through other ops
_MAKE_ONE = "Make one with `memplan suggest MODEL -o plan.json`."


class PlanFile(BaseModel):
    format: Literal["memplan-plan"]
    version: Literal[1]
    model: str
    batch_size: int | None = Field(gt=0)
    num_clones: int = Field(gt=0)
    num_workers: int = Field(default=1, gt=0)
    num_ps_tasks: int = Field(default=0, ge=0)
    accumulate: int = Field(default=1, gt=0)
    traced_clones: int | None = None  # where one replica stood for all
    device: str
    device_kind: str
    versions: str
    optimised_for: str = ""
    gpu_graph_revision: int = 1
    replica_graph_revision: int = 1
    precision: str | None = None  # None in a file that does not say
    xla: bool = False
    workspace_limit_bytes: int | None = Field(default=None, ge=0, lt=1 << 62)
    weights_fingerprint: str
    source_fingerprint: str
    graph_fingerprint: str
    budget_bytes: int = Field(gt=0, lt=1 << 62)
    wants_smallest: bool  # the budget is only what the smallest plan found needed
    max_overhead: float | None = Field(ge=0)
    checkpoint_nodes: list[str]
    transforms: list[TransformReport] = []
    order: list[int]  # of the graph's ops, by index
    is_pinned: bool = True  # if not, the step needs least in the order that TensorFlow gives it
    replica_order: ReplicaOrder | None = None  # serves a graph that holds another number of the replicas

    @field_validator("transforms")
    @classmethod
    def _check_settings(cls, transforms: list[TransformReport]) -> list[TransformReport]:
        try:
            Variant.of(transforms)
            TypeAdapter(list[NonNegativeInt]).validate_python(
                [getattr(x, "host_bytes", 0) for x in transforms], strict=True
            )
        except ValidationError:
            raise ValueError("a setting such as most_elements must be a whole number above 0") from None
        return transforms

    @property
    def topology(self) -> Topology:
        return Topology(self.num_clones, self.num_workers, self.num_ps_tasks)

    @property
    def search_options(self) -> SearchOptions:
        budget = Budget(None if self.wants_smallest else self.budget_bytes)
        host_bytes = sum(getattr(each, "host_bytes", 0) for each in self.transforms)
        return SearchOptions(budget, self.max_overhead, offload_bytes=host_bytes)

    @property
    def state_host_bytes(self) -> int:
        return sum(getattr(x, "host_bytes", 0) for x in self.transforms if x.kind == OFFLOADED_STATE)

    @property
    def variant(self) -> Variant:
        return Variant.of(self.transforms)

    def check_batch(self, path: Path, batch_size: int, topology: Topology, accumulate: int = 1) -> None:
        """Refuses another batch than the plan's. The replicas may lie over the machines in any way."""
        own = self.topology
        if (own.num_replicas, own.is_asynchronous) != (topology.num_replicas, topology.is_asynchronous):
            planned, given = own.flags, topology.flags
        elif self.batch_size not in (None, batch_size):
            planned, given = f"--batch-size {self.batch_size}", str(batch_size)
        elif self.accumulate != accumulate:
            planned, given = f"--accumulate {self.accumulate}", str(accumulate)
        else:
            return
        raise InputError(
            f"The plan {path} was made for {planned}, not {given}. "
            f"Pass {planned}, or make a new plan with `memplan suggest`."
        )

    def check_graph(self, path: Path, predictor: Predictor) -> None:
        """Refuses another graph. On another device kind or TensorFlow, only the source has to match."""
        graph = predictor.graph
        self.check_model(path, graph)
        if graph.source_fingerprint != self.source_fingerprint:
            raise self._other_graph(path, "its input shape or its optimizer differs")
        is_elsewhere = self._moved(predictor) is not None or self._is_rearranged(graph)
        if not (is_elsewhere or self.variant or self._is_made_for(graph)):
            raise self._other_graph(path, "its layers, its loss or its optimizer differ")

    def check_model(self, path: Path, graph: Graph) -> None:
        if graph.weights_fingerprint != self.weights_fingerprint:
            raise self._other_graph(path, "its weights have other shapes")
        if self.xla != graph.backend.xla:
            raise InputError(
                f"The plan {path} was made {'with' if self.xla else 'without'} XLA. "
                f"Pass --{'' if self.xla else 'no-'}xla (xla={self.xla} in Python), or make a new plan."
            )
        planned, given = (
            [x.kind for x in of.transforms if x.kind not in SEARCHED_KINDS] for of in (self, graph)
        )
        if "transforms" in self.model_fields_set and planned != given:
            raise self._other_graph(path, f"it was made with {' and '.join(planned) or 'no transform'}")
        if self.precision not in (None, graph.backend.precision):
            raise InputError(
                f"The plan {path} was made for the precision {self.precision}, "
                f"not {graph.backend.precision}. "
                f"Pass --precision {self.precision}, or make a new plan with `memplan suggest`."
            )

    def restore(self, path: Path, plans: Plans) -> Plan | str:
        """Returns the stored plan, or a notice that says why it has to be made again."""
        plans = plans.of(self.variant) or plans
        reason = self._moved(plans.predictor)
        try:
            order = None if reason else self._order_for(plans)
            plan = None if order is None else plans.from_order("full plan", order, self.checkpoint_nodes)
        except InvalidPlanError as error:
            raise InputError(f"Cannot use {path}. {error}") from error
        if plan is not None and not self.is_pinned:
            plan = replace(plans.baseline, name=plan.name)
        if plan is None:
            reason = reason or "was made for another training step or batch size"
        elif self._holds_terms_needlessly(plan, plans):
            reason = "was made by an earlier memplan, which held all terms of a sum at once"
        elif plan.prediction.required_bytes <= self.budget_bytes:
            return plan
        else:
            reason = f"needs {format_size(plan.prediction.required_bytes)} here"
        budget = (
            "the lowest peak" if self.wants_smallest else f"its budget of {format_size(self.budget_bytes)}"
        )
        return f"The plan {path} {reason}, so it was planned again for {budget}."

    def _holds_terms_needlessly(self, plan: Plan, plans: Plans) -> bool:
        """Tells whether an order for whole sums needs more than today's step does with no reruns."""
        if plans.graph.fingerprint == self.graph_fingerprint or not self._is_made_for(plans.graph):
            return False
        return (
            plan.prediction.required_bytes > plans.planner.judge(plans.planner.keeping_all()).required_bytes
        )

    def _is_made_for(self, graph: Graph) -> bool:
        """Tells whether the order is of this graph, or of the same graph with each sum as one op."""
        if graph.copy_count:
            return graph.fingerprint == self.graph_fingerprint
        whole = WholeSums(graph).graph
        # The first release left all lists unsized in a step with a loop inside a loop.
        tensors = tuple(replace(t, shape=None) if t.dtype == "variant" else t for t in whole.tensors)
        return any(
            self.graph_fingerprint == each.fingerprint for each in (graph, whole, Graph(whole.ops, tensors))
        )

    def _is_rearranged(self, graph: Graph) -> bool:
        """Tells whether the graph holds the same replicas in another arrangement, or joined by other ops."""
        traced = self.traced_clones or self.num_clones
        is_moved = (traced, self.topology) != (graph.num_clones, graph.batch.topology)
        is_older = self.replica_graph_revision < _REPLICA_GRAPH_REVISION
        return self.replica_order is not None and (is_moved or is_older)

    def _order_for(self, plans: Plans) -> list[int] | None:
        if plans.graph.fingerprint == self.graph_fingerprint:
            return plans.graph.with_tail_last(self.order)  # the first release did this only as it ran
        if self._is_made_for(plans.graph):
            whole = WholeSums(plans.graph)
            validate_order(whole.graph, self.order)
            return plans.graph.with_tail_last(whole.as_they_arise(self.order))
        if self.replica_order is not None and self._is_rearranged(plans.graph):
            if self.xla and self.order == list(range(len(self.order))):  # XLA alone, with no barriers
                return list(range(len(plans.graph.ops)))
            return self.replica_order.on(plans.planner)
        return None

    def _moved(self, predictor: Predictor) -> str | None:
        if predictor.device.profile.kind != self.device_kind:
            return f"was made for the device {self.device}, not {predictor.device.name}"
        if predictor.graph.backend.versions != self.versions:
            return f"was made with {self.versions}, not {predictor.graph.backend.versions}"
        graph = predictor.graph
        if self._is_made_for(graph):
            return None
        same_capability = graph.backend.gpu.split()[-1:] == self.optimised_for.split()[-1:]
        if same_capability and self._is_rearranged(graph):  # one replica's order shows whether it suits
            return None
        if graph.backend.gpu != self.optimised_for:
            return f"was made for {self.optimised_for}, not {graph.backend.gpu}"
        if graph.backend.gpu and self.gpu_graph_revision < _GPU_GRAPH_REVISION:
            return "was made by an earlier memplan, which gave a GPU other ops"
        return None

    def _other_graph(self, path: Path, difference: str) -> InputError:
        return InputError(
            f"The plan {path} was made for another graph ({self.model}): {difference}. "
            "Use the model and flags that it was made with, or make a new plan with `memplan suggest`."
        )


def save_plan(path: Path, model: str, predictor: Predictor, plan: Plan, goal: Goal) -> None:
    write_atomically(path, plan_text(model, predictor, plan, goal).encode())


def plan_text(model: str, predictor: Predictor, plan: Plan, goal: Goal) -> str:
    predictor = plan.predictor_or(predictor)
    graph = predictor.graph
    is_replicated = graph.batch.topology.num_replicas > 1 and not graph.copy_count
    stored = PlanFile(
        format="memplan-plan",
        version=1,
        model=model,
        batch_size=graph.batch.size,
        num_clones=graph.batch.topology.num_clones,
        num_workers=graph.batch.topology.num_workers,
        num_ps_tasks=graph.batch.topology.num_ps_tasks,
        accumulate=graph.batch.accumulate,
        traced_clones=graph.num_clones,
        device=predictor.device.name,
        device_kind=predictor.device.profile.kind,
        versions=graph.backend.versions,
        optimised_for=graph.backend.gpu,
        gpu_graph_revision=_GPU_GRAPH_REVISION,
        replica_graph_revision=_REPLICA_GRAPH_REVISION,
        precision=graph.backend.precision,
        xla=graph.backend.xla,
        workspace_limit_bytes=predictor.workspace_limit_bytes,
        weights_fingerprint=graph.weights_fingerprint,
        source_fingerprint=graph.source_fingerprint,
        graph_fingerprint=graph.fingerprint,
        budget_bytes=goal.budget_bytes or max(plan.prediction.required_bytes, 1),
        wants_smallest=goal.budget_bytes is None,
        max_overhead=None if goal.max_overhead == float("inf") else goal.max_overhead,
        checkpoint_nodes=plan.checkpoint_nodes,
        transforms=list(graph.transforms),
        order=plan.prediction.order.tolist(),
        is_pinned=plan.is_pinned or graph.backend.xla,
        replica_order=ReplicaOrder.of(Planner(predictor), plan.prediction.order) if is_replicated else None,
    )
    return f"{stored.model_dump_json(indent=1)}\n"


def load_plan(path: Path) -> PlanFile:
    document = read_json(path, "plan")
    if not isinstance(document, dict) or document.get("format") != "memplan-plan":
        is_result = isinstance(document, dict) and "plans" in document
        raise InputError(
            f"{path} is {'a result of --json, ' if is_result else ''}not a plan file. {_MAKE_ONE}"
        )
    version = document.get("version")
    if isinstance(version, int) and version > VERSION:
        raise InputError(
            f"The plan {path} has format version {version}, and this memplan reads up to {VERSION}. "
            "Upgrade memplan, or make the plan again."
        )
    try:
        return PlanFile.model_validate(document)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        raise InputError(f"The plan {path} is damaged ({place}: {first['msg']}). {_MAKE_ONE}") from error
