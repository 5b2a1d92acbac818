"""A step that offloads computes what the plain step does. One CPU stands for the card and for the host."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import memplan
from memplan.analyze.devices.device import find_device
from memplan.analyze.devices.target import Target
from memplan.analyze.graph.copies import host_range_bytes, stall_seconds, with_copies
from memplan.analyze.graph.records import Graph, Op, Tensor
from memplan.analyze.plans.offloaded import plan_with_offload
from memplan.analyze.search.effort import Effort
from memplan.analyze.search.goal import Goal
from memplan.errors import InputError
from memplan.load.capture.function import capture_step
from memplan.pipeline.stages import Pipeline
from memplan.progress import Progress
from memplan.transforms.offloaded_state import OffloadedState
from memplan.workload import StateOffload

CPU = "/job:localhost/replica:0/task:0/device:CPU:0"
OPS = {
    "product": lambda x, _, w: tf.tanh(x @ w),
    "skip": lambda x, earlier, _: x * earlier,
    "view": lambda x, earlier, _: x + tf.reshape(tf.sin(tf.reshape(earlier, [-1])), x.shape),
    "noise": lambda x, *_: x * tf.sign(1 + tf.random.uniform(x.shape)),
    "softmax": lambda x, *_: 16 * tf.nn.softmax(x),
}


@pytest.mark.slow
@settings(max_examples=6, derandomize=True, deadline=None, phases=[Phase.generate])
@given(layers=st.lists(st.tuples(st.sampled_from(sorted(OPS)), st.integers(0, 9)), min_size=3, max_size=7))
def test_random_steps_give_the_same_loss_and_gradients(layers):
    def step(x, weights):
        with tf.GradientTape() as tape:
            tape.watch([x, weights])
            made = [x @ weights]
            for name, back in (*[("noise", 0)] * 4, *layers):
                made.append(OPS[name](made[-1], made[back % len(made)], weights))
            loss = tf.reduce_mean(tf.sin(made[-1]))
        return loss, tape.gradient(loss, [x, weights])

    arguments = [tf.random.stateless_normal(shape, [1, 2], 0, 0.3) for shape in ((16384, 16), (16, 16))]
    trace = tf.function(step).get_concrete_function(*arguments)
    pipeline = Pipeline(capture_step(trace, [CPU]), Target.whole(find_device("cpu")))
    plans, goal = pipeline.plans, Goal(offload_bytes=6 << 20)
    plan = plan_with_offload(plans, plans.from_nodes(["memory"], "start"), goal, Effort(None, Progress()))
    running = pipeline.running(plan)
    assert 0 < host_range_bytes(running.graph, plan.prediction.order.tolist())[1] <= 6 << 20
    for found, expected in zip(
        *map(tf.nest.flatten, (running.lower(plan)(*arguments), step(*arguments))), strict=True
    ):
        np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-4 * np.abs(expected).max())


@pytest.mark.parametrize(
    ("order", "seconds"),
    [([0, 4, 1, 2, 5, 3], 6), ([0, 1, 4, 5, 2, 3], 2), ([0, 1, 2, 4, 5, 3], 3)],
)
def test_a_step_waits_only_for_what_other_ops_do_not_hide(order, seconds):
    """Each op takes two seconds, and each copy three."""
    ops = [Op(f"op{at}", "Node", (0,) * (at == 3), (at,)) for at in range(4)]
    graph = with_copies(Graph(tuple(ops), tuple(Tensor(at, "uint8", 1, (3,)) for at in range(4))), [0])
    assert stall_seconds(graph, order, [2, 2, 2, 2, 0, 0], 1) == seconds


def test_state_that_has_moved_trains_and_saves_as_before(tmp_path):
    def build():
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input((256,)), keras.layers.Dense(256), keras.layers.Dense(256)])
        model.compile("adam", "mse")
        model.optimizer.build(model.trainable_weights)
        return model

    reference, model, data = build(), build(), np.random.default_rng(0).normal(size=(2, 8, 256))
    state = OffloadedState(CPU, StateOffload(host_bytes=3 << 18, least_bytes=0), moves=True)
    state._host = "/device:CPU:0"  # another name, so that they move
    handles = [each.value.handle for each in model.optimizer.variables]
    state.settle(model)
    assert (
        sum(old is not new.value.handle for old, new in zip(handles, model.optimizer.variables, strict=True))
        == 3
    )
    for each in (reference, model):
        each.fit(*data, epochs=2, verbose=0)
    model.save(tmp_path / "model.keras")
    restored = keras.saving.load_model(tmp_path / "model.keras").optimizer
    for found, expected in zip(restored.variables, reference.optimizer.variables, strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("flags", "device", "message"),
    [
        ({"offload": "1GiB"}, "cpu", "cpu is no card"),
        ({"offload": "1GiB", "xla": True}, "t4", "either --offload or --xla"),
        ({"offload": "much"}, "t4", "size to offload"),
    ],
)
def test_offload_is_refused_in_words(flags, device, message):
    with pytest.raises(InputError, match=message):
        memplan.suggest_plan(memplan.ModelRequest("unet", **flags), device=device)


def test_a_live_model_is_planned_with_its_state_on_the_host_and_left_as_it_is():
    model = keras.Sequential([keras.Input((1024,)), keras.layers.Dense(1024)])
    model.compile("adam", "mse")
    request, inputs = memplan.ModelRequest(model, offload="1GiB"), (np.ones((2, 1024), "f"),) * 2
    plan = memplan.analyze_model(request, inputs=inputs, device="t4", budget="20MiB").plans[-1]
    assert plan.transforms[0].host_bytes == 8 << 20
    assert plan.peak_bytes_by_category["optimizer_state"] < 1 << 20
    assert {each.value.device for each in model.optimizer.variables} == {CPU}
