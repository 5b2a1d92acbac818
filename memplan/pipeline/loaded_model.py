"""Loads a model once, and then captures and transforms its training step at any batch size."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from memplan import runtime
from memplan.analyze.graph.records import Batch, Graph, ModelFacts
from memplan.analyze.kernels.rescale import rescaled
from memplan.analyze.plans.replica_parts import why_not_split
from memplan.errors import InputError, some
from memplan.load.capture.compiled_calls import why_xla_refuses
from memplan.load.capture.devices import named_indices
from memplan.load.capture.evaluation import check_evaluable, evaluate
from memplan.load.capture.function import capture_step
from memplan.load.capture.program import Program, concrete_function
from memplan.load.capture.server_update import capture_update
from memplan.load.model import model_facts
from memplan.load.model.complete import CompleteWorkload, with_fresh_optimizer
from memplan.load.model.conventions import conventions
from memplan.load.model.own_step.optimizers import other_optimizers
from memplan.load.model.precision import default_policy
from memplan.load.model.setup_code import run_setup_code
from memplan.load.model.size_limit import counting_weights
from memplan.load.model.update import NoGradientError
from memplan.load.model.weightless import ValuesNeeded, Weightless
from memplan.load.private.devices import move_constants
from memplan.load.private.strategies import Workers, mirrored_strategy
from memplan.load.replicas.sharding import sharding_optimizers
from memplan.load.saved_graphs.file_names import with_file_names
from memplan.sources.workloads import load_workload
from memplan.step import Step
from memplan.topology import Topology
from memplan.transforms.offloaded_state import STAYS_ON_THE_CARD, OffloadedState, can_offload_state
from memplan.transforms.table import requested_transforms, transformed
from memplan.workload import ModelRequest

_NAMES_OTHER_GPUS = (
    "The model puts ops on other GPUs with tf.device, but a MODEL runs whole on each device. To plan and "
    "train it split, give its training script as the MODEL, or use memplan.checkpointed."
)


class LoadedModel:
    """Holds a workload whose model has a clone on each device."""

    def __init__(
        self,
        request: ModelRequest,
        devices: Sequence[str],
        seed: int = 0,
        topology: Topology | None = None,
        workers: Workers | None = None,
        stands_for_gpus: bool = False,
        needs_values: bool = True,
    ) -> None:
        """Builds the model. If `topology` has remote replicas but no `workers`, the step cannot run.

        Without `needs_values`, the large variables of a large model take no memory.
        """
        is_gpu = stands_for_gpus or "GPU" in devices[0]
        self._devices = devices
        self._values: Callable[[], Any] = contextlib.nullcontext if needs_values else Weightless()
        self._transforms = requested_transforms(request)
        self._topology = topology or Topology(len(devices))
        self._strategy = workers or _make_strategy(devices, self._topology, is_gpu)
        self._sharding: Callable[[], Any] = (
            sharding_optimizers if request.shard_optimizer else contextlib.nullcontext
        )

        offload = request.state_offload if self._topology == Topology() else None
        state = None if offload is None else OffloadedState(devices[0], offload, "GPU" in devices[0])

        def build(surroundings: contextlib.AbstractContextManager[None]) -> CompleteWorkload:
            # Keras numbers unnamed layers as it goes, and node names must not depend on earlier models.
            with default_policy():  # which it would reset
                keras.utils.clear_session(free_memory=False)
            keras.utils.set_random_seed(seed)
            moving = contextlib.nullcontext() if state is None else state.as_it_is_made()
            with (
                self._strategy.scope(),
                surroundings,
                self._values(),
                self._sharding(),
                moving,
                counting_weights(),
            ):
                return load_workload(request, on_one_gpu=is_gpu and self._topology == Topology())

        warnings: list[str] = []
        try:
            self.workload = run_setup_code(build, devices, warnings)
        except ValuesNeeded:
            self._values = contextlib.nullcontext
            self.workload = run_setup_code(build, devices, warnings)
        if state is not None:
            state.settle(self.workload.model)
            self._transforms += [state] * bool(state)
        if request.state_offload and not (offload and can_offload_state(self.workload.model)):
            warnings.append(STAYS_ON_THE_CARD)
        self.workload = dataclasses.replace(self.workload, warnings=(*self.workload.warnings, *warnings))
        if self.workload.xla and not self._topology.allows_xla:  # --xla itself is refused before this
            self._drop_xla("The model asks for XLA, but with parameter servers the step is not compiled.")
        self._is_xla_required = request.xla is True
        self._may_drop_xla = is_gpu and request.xla is None

    def trace(self, batch_size: int, capability: float | None = None) -> Step:
        """Captures the training step and transforms it.

        With `capability`, CPU devices stand for GPUs of that kind, and the step cannot run on them.
        """
        try:
            step = self._capture(batch_size, capability)
        except NoGradientError as error:
            self._leave_out(error.weights)
            step = self._capture(batch_size, capability)
        step = transformed(step, self._transforms)
        if step.graph.is_compiled_in_parts and (reason := why_not_split(step.graph)):
            if self._is_xla_required:
                raise InputError(f"{reason} Leave out --xla.")
            self._drop_xla(f"{reason} So the step is not compiled.")
            return self.trace(batch_size, capability)
        return step

    @runtime.without_collection()
    def _capture(self, batch_size: int, capability: float | None) -> Step:
        devices, topology, model = self._devices, self._topology, self.workload.model
        program = Program(
            self.workload, self._strategy, devices, topology, batch_size // topology.num_replicas
        )
        for transform in self._transforms:
            program = transform.before_tracing(program)
        function = program.trace()
        if self.workload.xla and self._may_drop_xla and (reason := why_xla_refuses(function, devices[0])):
            self._drop_xla(
                f"XLA cannot compile this step, so it is planned without. {reason} "
                "In a program of your own, give compile() jit_compile=False."
            )
            return self._capture(batch_size, capability)
        if "GPU" in devices[0]:
            move_constants(function, devices[0])
        slot_handles = [
            component.handle
            for optimizer in filter(None, [model.optimizer, *other_optimizers(model)])
            for variable in optimizer.variables
            for component in self._strategy.experimental_local_results(variable.value)
        ]
        step = capture_step(
            function, devices, conventions(model).layer_names(), slot_handles, capability, shares_plan=True
        )
        update = capture_update(model, step, devices[0]) if topology.is_asynchronous else None
        graph = dataclasses.replace(
            step.graph,
            batch=Batch(batch_size, topology),
            model=_model_facts(program, step.graph),
            names=dataclasses.replace(step.graph.names, reference_nodes=conventions(model).reference_nodes),
            server_update=None if update is None else update.graph,
        ).with_warnings(*self.workload.warnings, first=True)
        if any(named_indices(function, "GPU", "" if len(self._devices) == 1 else model.name)):
            graph = graph.with_warnings(_NAMES_OTHER_GPUS)
        graph = rescaled(graph, program.traced_size, program.run_size)
        if (names := model_facts.node_names(model)) is not None:
            graph = with_file_names(graph, names)
        return dataclasses.replace(step, graph=graph, update=update)

    def trace_evaluation(self, workload: CompleteWorkload, batch_size: int, names: Sequence[str]) -> Step:
        """Captures a forward pass on the first device. `workload` may be for images of another size."""
        check_evaluable(workload)
        unknown: list[str] = []
        function = concrete_function(
            lambda batch: evaluate(workload, batch, names, unknown), [workload.batch_spec(batch_size)]
        )
        if unknown:
            raise InputError(unknown[0])
        return capture_step(function, self._devices[:1])

    def _drop_xla(self, warning: str) -> None:
        warnings = (*self.workload.warnings, warning)
        self.workload = dataclasses.replace(self.workload, xla=False, warnings=warnings)

    def _leave_out(self, weights: Sequence[Any]) -> None:
        """Freezes weights that have no gradient, so that they get no optimizer state and no weight decay."""
        if len(weights) == len(self.workload.model.trainable_weights):
            raise InputError(
                "The loss has no gradient for any weight. Check the model and its loss (--loss)."
            )
        for weight in weights:
            weight.trainable = False
        names = some([weight.path for weight in weights])
        with self._strategy.scope(), self._values(), self._sharding():
            self.workload = with_fresh_optimizer(
                self.workload, f"The loss has no gradient for {names}, so training leaves them out."
            )


def _make_strategy(devices: Sequence[str], topology: Topology, is_gpu: bool) -> Any:
    if topology.num_replicas > len(devices):
        no_cluster = tf.distribute.cluster_resolver.SimpleClusterResolver(tf.train.ClusterSpec({}))
        workers = Workers(no_cluster, lambda: devices, topology.num_replicas // len(devices))
        if is_gpu:
            workers.use_nccl()
        return workers
    return mirrored_strategy(devices) if len(devices) > 1 else tf.distribute.get_strategy()


def _model_facts(program: Program, graph: Graph) -> ModelFacts:
    model = program.workload.model
    fused = (op for op in graph.ops if op.type.startswith("FusedBatchNorm"))
    return ModelFacts(
        trainable_parameters=sum(math.prod(weight.shape) for weight in model.trainable_weights),
        has_batch_norm=conventions(model).has_unfused_batch_norm()
        or any(op.attrs.get("is_training", True) for op in fused),
        can_train=program.traced_size == program.run_size and not model_facts.why_not_runnable(model),
    )
