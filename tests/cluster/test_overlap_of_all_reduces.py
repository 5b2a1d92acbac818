"""An all-reduce runs beside the backward pass where the budget has room for what that holds."""

from itertools import pairwise

import pytest

from memplan.analyze.devices.device import find_device
from memplan.analyze.devices.target import Target
from memplan.analyze.graph.records import Phase
from memplan.analyze.plans.choice import PlanChoice
from memplan.analyze.simulate.overlap import NO_OVERLAP, find_overlap
from memplan.load.graphdef.nodes import producer_name
from memplan.lower.pin import pin, unpinned
from memplan.ordering import dependencies_first
from memplan.pipeline.loaded_model import LoadedModel
from memplan.pipeline.stages import Pipeline
from memplan.topology import Topology
from memplan.workload import ModelRequest

CPU = "/job:localhost/replica:0/task:0/device:CPU:0"
CODE = """
import keras

def build():
    model = keras.Sequential([keras.Input((512,)), *(keras.layers.Dense(512, "relu") for _ in range(6))])
    model.compile("sgd", "mse")
    return model
"""


@pytest.fixture(scope="module")
def pipeline(tmp_path_factory):
    (path := tmp_path_factory.mktemp("model") / "model.py").write_text(CODE)
    model = LoadedModel(ModelRequest(f"{path}:build"), [CPU], topology=Topology(1, 4), stands_for_gpus=True)
    return Pipeline(model.trace(32, 7.5), Target.whole(find_device("t4")))


def waits_of(graph_def, name):
    inputs = {node.name: list(map(producer_name, node.input)) for node in graph_def.node}
    return set(dependencies_first([name], inputs.__getitem__))


def collectives_in(graph, order):
    return [graph.ops[op].name for op in order if graph.ops[op].collective is not None]


def test_the_backward_pass_does_not_wait_and_the_plan_counts_the_gradients_that_do(pipeline):
    graph, plans = pipeline.graph, pipeline.plans
    plan = pipeline.search(PlanChoice(budget="1GiB")).plan
    order, overlap = plan.prediction.order.tolist(), find_overlap(plans.predictor, plan.prediction, 1 << 30)
    names = collectives_in(graph, order)
    assert len(names) == 7  # six kernels, and one bucket for the biases
    assert {graph.ops[graph.op_by_name[name]].attrs["communication_hint"] for name in names} == {"nccl"}
    after = order[order.index(graph.op_by_name[names[0]]) :]
    product = next(
        op for op in after if graph.ops[op].phase is Phase.BACKWARD and graph.ops[op].type == "MatMul"
    )
    assert names[0] in waits_of(pin(pipeline.step, order, NO_OVERLAP), graph.ops[product].name)
    pinned = pin(pipeline.step, order, overlap)
    assert names[0] not in waits_of(pinned, graph.ops[product].name)
    assert all(earlier in waits_of(pinned, later) for earlier, later in pairwise(names))
    at_once = plans.predictor.predict(plans.planner.order(plans.planner.keeping_all()))
    assert plan.prediction.tensor_peak_bytes >= at_once.tensor_peak_bytes + (1 << 20) * 0.9

    tight = pipeline.search(PlanChoice(budget=at_once.required_bytes)).plan
    assert tight.prediction.required_bytes <= at_once.required_bytes


def test_a_step_without_a_plan_has_its_collectives_in_one_order_too(pipeline):
    names, graph_def = collectives_in(pipeline.graph, range(len(pipeline.graph.ops))), unpinned(pipeline.step)
    assert all(earlier in waits_of(graph_def, later) for earlier, later in pairwise(names))
