"""The step as XLA fuses it, which guides the search for a compiled plan."""

import numpy as np
import pytest
from step_graphs import Builder

from memplan.analyze.devices.device import find_device
from memplan.analyze.graph.records import Phase
from memplan.analyze.graph.validator import validate_order
from memplan.analyze.kernels.cost import Work
from memplan.analyze.kernels.fusion import Fusion
from memplan.analyze.plans.compiled import BufferAssignment, CompiledPlans
from memplan.analyze.search.goal import Goal
from memplan.analyze.simulate.predictor import Predictor
from memplan.progress import Progress

WIDTH = 1024
ACTIVATION = (4096, WIDTH)
DEVICE = find_device("t4")


def layers(depth):
    """Each is a product with a bias, a scaling and a ReLU. The backward pass reads the scaled tensor."""
    step, backward = Builder(), {"size": ACTIVATION, "phase": Phase.BACKWARD}
    step.input("relu0", ACTIVATION), step.input("weight", (WIDTH, WIDTH)), step.input("vector", WIDTH)
    for n in range(1, depth + 1):
        step.op(f"product{n}", f"relu{n - 1}", "weight", size=ACTIVATION, type="MatMul")
        step.op(f"bias{n}", f"product{n}", "vector", size=ACTIVATION, type="BiasAdd")
        step.op(f"scaled{n}", f"bias{n}", "vector", size=ACTIVATION, type="Mul")
        step.op(f"relu{n}", f"scaled{n}", size=ACTIVATION, type="Relu")
    step.op(f"gradient{depth}", f"relu{depth}", "weight", type="MatMul", **backward)
    for n in range(depth, 0, -1):
        step.op(f"masked{n}", f"gradient{n}", f"scaled{n}", type="ReluGrad", **backward)
        step.op(f"gradient{n - 1}", f"masked{n}", "weight", type="MatMul", **backward)
    return step.graph("gradient0")


def test_a_kernel_reads_the_inputs_of_the_ops_that_it_takes_in():
    graph = Fusion(layers(1)).graph
    ops = {op.name: op for op in graph.ops}
    assert [name for name, op in ops.items() if not graph.sizes_bytes[op.outputs[0]]] == ["scaled1"]
    assert "bias1" in map(graph.tensor_name, ops["masked1"].inputs)
    costs = dict(zip(ops, Predictor(graph, DEVICE).costs, strict=True))
    assert costs["scaled1"] == costs["bias1"] == 0 < costs["relu1"]


def test_a_fused_op_runs_again_in_each_stage_that_reads_it_and_a_bias_follows_its_product():
    graph = layers(1)
    names = [op.name for op in graph.ops]
    rerun = [*names[:-2], "product1", "gradient1", "bias1", *names[-2:]]
    order = Fusion(graph).unfused_order([graph.op_by_name[name] for name in rerun])
    validate_order(graph, order)
    assert [names[op] for op in order[len(names) - 2 :]] == [
        *("product1", "bias1", "gradient1", "scaled1", "masked1", "gradient0")
    ]


def compiled_plans(slowdown, progress=None):
    """The compiler agrees with the fused estimate on memory, and finds each rerun this much slower."""
    graph = layers(8)
    fused = Predictor(Fusion(graph).graph, DEVICE)

    def compiler(order):
        prediction = fused.predict(np.array(order))
        work = Work(moved_bytes=int(1e9 * (1 + slowdown * prediction.compute_overhead)))
        return BufferAssignment([prediction.tensor_peak_bytes - fused.resident_bytes], [], [], work)

    return CompiledPlans(Predictor(graph, DEVICE), compiler, progress or Progress()), fused


def test_the_overhead_is_that_of_the_compiled_programs():
    plans, fused = compiled_plans(slowdown=2)
    prediction = plans.cheapest(Goal(), None, Progress()).prediction
    assert prediction.compute_overhead == pytest.approx(2 * fused.compute_overhead(prediction.order))
    assert prediction.compute_overhead > 0


def test_a_limit_on_the_overhead_holds_for_the_compiled_plan():
    plans, _ = compiled_plans(slowdown=1.5)
    prediction = plans.cheapest(Goal(max_overhead=0.3), None, Progress()).prediction
    assert 0 < prediction.compute_overhead <= 0.3
    assert prediction.required_bytes < plans.baseline.prediction.required_bytes


@pytest.mark.parametrize(("share", "compiles_baseline"), [(0.6, False), (0.9, True), (0.01, True)])
def test_the_baseline_is_compiled_only_if_it_may_fit_or_no_plan_does(share, compiles_baseline):
    stages, progress = [], Progress()
    progress.stage = stages.append
    plans, fused = compiled_plans(1, progress)
    own_bytes = fused.baseline.tensor_peak_bytes - fused.resident_bytes
    budget_bytes = fused.resident_bytes + int(share * own_bytes)
    plan = plans.cheapest(Goal(budget_bytes), None, Progress())
    assert ("Compiling with XLA (baseline)" in stages) == compiles_baseline
    assert (plan.prediction.required_bytes <= budget_bytes) == (share > 0.5)
