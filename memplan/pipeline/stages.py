"""Runs the stages that follow capture and transform: predict, search and lower."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import TYPE_CHECKING, Any

from memplan.analyze.devices.target import Target
from memplan.analyze.graph.copies import with_copies
from memplan.analyze.graph.variant import Variant
from memplan.analyze.plans.choice import Chosen, PlanChoice
from memplan.analyze.plans.compiled import CompiledPlans
from memplan.analyze.plans.compiled_replicas import CompiledReplicaPlans
from memplan.analyze.plans.plan import Plan, Plans
from memplan.analyze.plans.replica_parts import SplitStep
from memplan.analyze.plans.variants import PlansWithVariants
from memplan.analyze.simulate.overlap import NO_OVERLAP, find_overlap
from memplan.analyze.simulate.predictor import Predictor
from memplan.analyze.slices.cuts import Cutter
from memplan.analyze.slices.regions import find_regions
from memplan.errors import summarize
from memplan.pipeline.compiler import StepCompiler
from memplan.progress import Progress
from memplan.step import Step

if TYPE_CHECKING:
    from memplan.transforms.base import Transform


class Pipeline:
    """Takes one step on one target to a plan, and that to a function. Only lowering imports TensorFlow."""

    def __init__(
        self,
        step: Step,
        target: Target,
        progress: Progress | None = None,
        compiler: StepCompiler | None = None,
        traced: Callable[[], Step] | None = None,
    ) -> None:
        """By default a step that can run is compiled, if at all, on the device that it was traced on.

        `traced` gives all of a step that has only its `graph`, in case the search tries a variant of it.
        """
        self.step, self.graph, self.target = step, step.graph, target
        self.predictor = Predictor(step.graph, target.device, target.external_bytes, target.gaps_bytes)
        self._progress, self._compiler = progress or Progress(), compiler
        self._traced = traced or (None if step.graph_def is None else lambda: step)
        self._variant = cache(self._make_variant)
        if compiler is None and step.graph.backend.xla and step.function is not None:
            self._compiler = StepCompiler(step.graph, lambda: step, target.device, is_absent=False)

    @cached_property
    def plans(self) -> Plans:
        """Makes plans, for which the search may choose a variant of an unsplit step of fixed sizes."""
        if self.step.input_shapes or self.graph.variant or self.graph.split_devices:
            return self._own_plans()

        def plans_of(variant: Variant) -> Plans | None:
            pipeline = self._variant(variant)
            return None if pipeline is None else pipeline.plans

        return PlansWithVariants(self._own_plans(), plans_of)

    def running(self, plan: Plan) -> "Pipeline":
        """Returns the pipeline of the step that the plan's order is for."""
        variant = plan.predictor_or(self.predictor).graph.variant
        return self if variant == self.graph.variant else self._variant(variant) or self

    def _make_variant(self, variant: Variant) -> "Pipeline | None":
        """Applies the variant's last transform to the step that has the others."""
        if not variant:
            return self
        if variant.offloaded:
            base = self._variant(replace(variant, offloaded=()))
            made = base and base._offloading(variant.offloaded)
        elif variant.slice_elements:
            base = self._variant(replace(variant, slice_elements=None))
            made = base and base._sliced(variant.slice_elements)
        else:
            made = self._with_loops_rerun(variant.in_segments)
        if made is None or made.graph.variant != variant:
            return None
        made.predictor.time_factor *= max(made.predictor.base_cost / self.predictor.base_cost, 1.0)
        return made

    def _with_loops_rerun(self, in_segments: bool) -> "Pipeline | None":
        if (whole := self._editable()) is None:
            return None
        from memplan.transforms.segments.pairs import find_pairs
        from memplan.transforms.segments.transform import LoopSegments

        pairs = list(find_pairs(whole))
        return self._after(whole, LoopSegments(pairs, in_segments)) if pairs else None

    def _sliced(self, most_elements: int) -> "Pipeline | None":
        regions = find_regions(self.graph, Cutter(self.graph), most_elements)
        if not regions or (whole := self._editable()) is None:
            return None
        from memplan.transforms.slices.transform import Slices

        return self._after(whole, Slices(whole.graph, regions, most_elements))

    def _offloading(self, names: Sequence[str]) -> "Pipeline | None":
        graph = self.graph
        tensor_of = {graph.tensor_name(tensor): tensor for tensor in range(len(graph.tensors))}
        if graph.backend.xla or not tensor_of.keys() >= set(names):
            return None
        graph = with_copies(graph, [tensor_of[name] for name in names])
        return Pipeline(replace(self.step, graph=graph), self.target, self._progress)

    def _editable(self) -> Step | None:
        whole = self._traced and self._traced()
        is_same = whole is not None and whole.graph.fingerprint == self.graph.fingerprint
        return whole if whole is not None and is_same and whole.graph_def is not None else None

    def _after(self, whole: Step, transform: "Transform") -> "Pipeline | None":
        from memplan.transforms.table import transformed

        kind = transform.report().kind
        self._progress.stage(f"Trying {kind}")
        try:
            step = transformed(whole, [transform])
        except (TypeError, ValueError) as error:  # the plan without it is still of use
            self._progress.log(f"warning: TensorFlow refuses this step's {kind}. {summarize(error)}")
            return None
        return Pipeline(step, self.target, self._progress, self._compiler and self._compiler.of(step))

    def _own_plans(self) -> Plans:
        """XLA's compiler predicts the peaks if the step is compiled, else the simulator."""
        compiler, limit_bytes = self._compiler, self.target.heap_bytes
        if compiler is None:
            return Plans(self.predictor, limit_bytes)
        if not self.graph.is_compiled_in_parts:
            return CompiledPlans(
                self.predictor, compiler.whole, self._progress, limit_bytes, compiler.is_absent
            )
        split = SplitStep(self.graph)
        return CompiledReplicaPlans(
            self.predictor,
            split,
            partial(compiler.part, split),
            self._progress,
            limit_bytes,
            compiler.is_absent,
        )

    def search(self, choice: PlanChoice) -> Chosen:
        return choice.choose(self.plans, self.target.capacity_bytes, self._progress)

    def lower(self, plan: Plan, may_overlap: bool = True) -> Callable[..., Any]:
        """Returns a function that is called like the traced one, and runs the plan's order."""
        from memplan.lower.runnable import runnable

        overlap = NO_OVERLAP
        if may_overlap and plan.is_pinned and not self.graph.backend.xla:
            limit_bytes = self.target.heap_bytes or self.target.capacity_bytes
            overlap = find_overlap(self.predictor, plan.prediction, limit_bytes)
        return runnable(self.step, plan, overlap)
