"""A pinned loop or conditional computes the same values, and makes the very requests that were simulated."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from memplan.analyze.devices.device import find_device
from memplan.analyze.devices.heap_layout import PIN_BYTES
from memplan.analyze.kernels.memory import kernel_memory
from memplan.analyze.plans.plan import Plans
from memplan.analyze.plans.plan_file import load_plan, save_plan
from memplan.analyze.search.goal import Goal
from memplan.analyze.simulate.expansion import Expander
from memplan.analyze.simulate.predictor import Predictor
from memplan.analyze.simulate.simulator import compile_program, highest, simulate
from memplan.load.capture.function import capture_step
from memplan.load.trace_file import allocations, fullest_allocator
from memplan.lower.pin import PinnedStep
from memplan.progress import Progress
from memplan.sizes import MIB
from memplan.train.measure.profiler import profile

pytestmark = pytest.mark.slow
CPU = "/job:localhost/replica:0/task:0/device:CPU:0"


def recurrent(x, kernel):
    def advance(state, item):
        return tf.tanh(tf.matmul(state * item, kernel[0, 0]))

    return tf.scan(advance, x[:, 0], tf.ones_like(x[0, 0]))


def two_convolutions(x, kernel):
    """Their gradients are independent, and each unfolds 30 MiB of patches."""
    return tf.map_fn(
        lambda a: sum(tf.nn.conv2d(tf.expand_dims(b, 0), kernel, 1, "SAME") for b in (a, tf.sin(a))), x
    )


def nested(x, kernel):
    def inner(item):
        return tf.while_loop(lambda i, _: i < 5, lambda i, a: (i + 1, tf.sin(a) * 0.5), (0, item))[1]

    return tf.map_fn(inner, tf.stop_gradient(x)) * kernel[0, 0, 0]


def conditional(x, kernel):
    return tf.cond(tf.reduce_max(x) > 0, lambda: tf.nn.conv2d(tf.exp(x), kernel, 1, "SAME"), lambda: x)


def traced(forward):
    kernel = tf.Variable(tf.random.stateless_normal((3, 3, 16, 16), (1, 2)))

    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(forward(x, kernel))
        return loss, tape.gradient(loss, kernel)

    x = tf.random.stateless_normal((7, 24, 24, 16), (3, 4))
    return tf.function(step, autograph=False).get_concrete_function(x), x, kernel


@pytest.mark.parametrize("forward", [recurrent, two_convolutions, nested, conditional])
def test_the_requests_are_those_of_the_simulation(forward):
    function, x, _kernel = traced(forward)
    step, device = capture_step(function, [CPU]), find_device("cpu")
    graph, order = step.graph, np.arange(len(step.graph.ops))
    pinned = PinnedStep(step, order.tolist())
    for value, expected in zip(pinned(x), function(x), strict=True):
        np.testing.assert_allclose(value, expected, rtol=1e-4, atol=1e-3)

    kernels = kernel_memory(graph, device)
    timeline = simulate(compile_program(graph, kernels), order)
    timeline = Expander(graph, kernels, device).expand(timeline, order, 0 * timeline.events).timeline
    predicted = timeline.changes_bytes[timeline.event_runs >= 0]
    records = fullest_allocator(allocations(profile(lambda: pinned(x))))
    measured = np.array([np.sign(each.chunk_bytes) * each.requested_bytes for each in records])
    predicted, measured = (changes[abs(changes) > PIN_BYTES] for changes in (predicted, measured))
    assert measured[measured > 0].tolist() == predicted[predicted > 0].tolist()
    assert highest(measured) == highest(predicted)


def test_convolutions_inside_a_loop_take_cudnns_scratch():
    function, _, _kernel = traced(two_convolutions)
    graph = capture_step(function, [CPU], imagined_capability=7.5).graph
    order = np.arange(len(graph.ops))
    small, large = (
        Predictor(graph, find_device("t4", workspace_limit=limit)).predict(order)
        for limit in ("16MiB", "64MiB")
    )
    assert small.required_bytes >= small.tensor_peak_bytes + 16 * MIB
    assert large.required_bytes >= small.required_bytes + 48 * MIB


@pytest.mark.parametrize("name", ["RMSprop", "Adadelta"])
def test_the_conditional_with_which_an_optimizer_divides_a_sparse_gradient_is_counted(name):
    table, optimizer = keras.Variable(np.ones((500, 64), np.float32)), getattr(keras.optimizers, name)()
    optimizer.build([table])

    def step(rows):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.square(tf.gather(table.value, rows)))
        optimizer.apply(tape.gradient(loss, [table]), [table])
        return loss

    graph = capture_step(tf.function(step).get_concrete_function(tf.range(300)), [CPU]).graph
    (division,) = (op for op in graph.ops if op.type == "StatelessIf")
    assert graph.shape(division.outputs[0]) == (300, 64)
    assert not graph.unsized and not graph.caveats.is_lower_bound
    # A stored plan knows the step by its fingerprint, in which these sizes are open.
    assert graph.tensors[division.outputs[1]].is_shape_assumed


@pytest.mark.parametrize("test", [lambda x: x > 0, tf.math.is_nan], ids=["sign", "missing label"])
def test_any_other_branch_of_unknown_size_makes_the_peak_a_lower_bound(test):
    def step(x):
        return tf.reduce_sum(2 * tf.cond(test(x[0]), lambda: tf.boolean_mask(x, x > 0), lambda: tf.sin(x)))

    graph = capture_step(tf.function(step).get_concrete_function(tf.ones(1000)), [CPU]).graph
    assert graph.caveats.is_lower_bound
    assert [graph.op_bytes(op) for op in graph.ops if op.type == "StatelessIf"] == [4000]


def test_the_constants_of_a_branch_that_is_not_counted_still_take_room():
    def step(x):
        def with_table():
            return tf.gather(tf.constant(np.arange(MIB, dtype=np.float32)), tf.cast(x[0], tf.int32))

        return tf.cond(x[0] > 0, with_table, lambda: tf.reduce_sum(tf.sin(x)))

    graph = capture_step(tf.function(step).get_concrete_function(tf.ones(MIB // 4)), [CPU]).graph
    prediction = Predictor(graph, find_device("cpu")).predict(np.arange(len(graph.ops)))
    assert prediction.peak.predicted_bytes == pytest.approx(2 * MIB + 4 * MIB, rel=0.01)


def test_where_a_pinned_loop_needs_more_than_the_baseline_the_plan_is_the_baseline(tmp_path):
    weight = tf.Variable(tf.ones(8))

    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.scan(lambda state, item: tf.tanh(state * item + weight), x))
        return tape.gradient(loss, weight)

    graph = capture_step(tf.function(step).get_concrete_function(tf.ones((3000, 8))), [CPU]).graph
    plans, path = Plans(Predictor(graph, find_device("cpu"))), tmp_path / "plan.json"
    pinned = plans.from_order("pinned", range(len(graph.ops)), [])
    assert pinned.prediction.required_bytes > plans.baseline.prediction.required_bytes
    smallest = plans.cheapest(Goal(), None, Progress())
    save_plan(path, "scan", plans.predictor, smallest, Goal())
    for plan in (smallest, load_plan(path).restore(path, plans)):
        assert (plan.is_pinned, plan.prediction.required_bytes) == (
            False,
            plans.baseline.prediction.required_bytes,
        )


def test_a_view_that_a_conditional_saves_shares_its_input_whatever_made_that():
    weight = tf.Variable(tf.ones((512, 512)))

    def step(x):
        largest, _ = tf.math.top_k(x, MIB // 4)  # an op with integers among its results, as cuDNN's LSTM is
        with tf.GradientTape() as tape:
            y = tf.cond(x[0] > 0, lambda: tf.sin(tf.reshape(largest, (512, 512)) @ weight), lambda: -weight)
            loss = tf.reduce_sum(y)
        return loss, tape.gradient(loss, weight)

    graph = capture_step(tf.function(step).get_concrete_function(tf.ones(MIB // 2)), [CPU]).graph
    index, forward = next((index, op) for index, op in enumerate(graph.ops) if op.type.endswith("If"))
    shared = kernel_memory(graph, find_device("cpu"))[index].shares.values()
    assert "TopKV2" in [graph.ops[graph.tensors[forward.inputs[at]].producer].type for at in shared]
