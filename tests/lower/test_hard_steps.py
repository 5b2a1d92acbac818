"""Steps with conditionals, loops, custom gradients, sparse gradients, shared layers and two optimizers."""

import io

import hard_steps
import keras
import numpy as np
import pytest
import tensorflow as tf
from requested_bytes import requested_peak_bytes, rise_bytes
from rich.console import Console

import memplan
from memplan.analyze.devices.device import find_device
from memplan.analyze.explain.kept_whole import kept_whole
from memplan.analyze.explain.summary import build_result
from memplan.analyze.plans.plan import Plans
from memplan.analyze.simulate.predictor import Predictor
from memplan.load.capture.function import capture_step
from memplan.report.terminal import render

CPU = "/job:localhost/replica:0/task:0/device:CPU:0"


def made(maker):
    keras.utils.set_random_seed(0)
    return maker()


@pytest.mark.filterwarnings("error:.*lower bound")
@pytest.mark.parametrize(
    ("maker", "kinds"),
    [
        (hard_steps.conditional, {"conditional", "gradient of a conditional"}),
        (hard_steps.recurrent, {"loop", "gradient of a loop"}),
        (hard_steps.grouped_convolution, {"compiled call", "gradient of a compiled call"}),
        (hard_steps.custom_gradients, set()),
        (hard_steps.shared_layer, set()),
        (hard_steps.sparse_with_loss_scale, set()),
        (hard_steps.gan_with_penalty, set()),
    ],
)
def test_a_hard_step_trains_unchanged_is_rerun_and_is_predicted(maker, kinds):
    (plain, expected), (step, weights) = made(maker), made(maker)
    plain, step = tf.function(plain), memplan.checkpointed(step, budget="min")
    x = tf.constant(np.random.default_rng(0).normal(size=(64, 32, hard_steps.WIDTH)), tf.float32)
    initial = weights[0].numpy()
    for _ in range(3):
        np.testing.assert_allclose(step(x), plain(x), rtol=1e-5)
    for weight, other in zip(weights, expected, strict=True):
        np.testing.assert_allclose(weight.numpy(), other.numpy(), rtol=1e-4, atol=1e-7)
    assert np.any(weights[0].numpy() != initial)

    plan = step.plan
    assert plan.rerun_ops > 0
    assert {part.kind for part in plan.kept_whole} == kinds
    assert all(part.size_bytes >= x.numpy().nbytes for part in plan.kept_whole)
    predicted_bytes = rise_bytes(plan)
    assert requested_peak_bytes(lambda: step(x)) == pytest.approx(predicted_bytes, rel=0.05)


def graph_of(step, shape, capability=None):
    function = tf.function(step).get_concrete_function(tf.TensorSpec(shape))
    return capture_step(function, [CPU], imagined_capability=capability).graph


def test_a_loop_that_tensorflow_opens_peaks_within_the_range_of_the_baseline():
    model = keras.Sequential([keras.Input((48, 64)), keras.layers.Dense(64), keras.layers.LSTM(32)])

    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(model(x))
        return tape.gradient(loss, model.trainable_weights)

    x = tf.ones((256, 48, 64))
    function = tf.function(step).get_concrete_function(x)
    predictor = Predictor(capture_step(function, [CPU]).graph, find_device("cpu"))
    function(x)
    peak, measured_bytes = predictor.baseline.peak, requested_peak_bytes(lambda: function(x))
    assert 0.95 * peak.low_bytes <= measured_bytes + predictor.resident_bytes <= peak.high_bytes


def test_kernels_inside_a_loop_keep_their_temporaries():
    model = keras.Sequential([keras.Input((8, 16, 16, 16)), keras.layers.ConvLSTM2D(16, 3, padding="same")])

    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(model(x))
        return tape.gradient(loss, model.trainable_weights)

    x = tf.ones((4, 8, 16, 16, 16))
    device, pinned = find_device("cpu"), memplan.checkpointed(step, checkpoint_nodes=["x"])
    pinned(x)
    plan, measured_bytes = pinned.plan, requested_peak_bytes(lambda: pinned(x))
    predicted_bytes = rise_bytes(plan)
    # Each thread may unfold patches for a filter's gradient, and how many do at once varies.
    assert predicted_bytes / device.threads <= measured_bytes <= 1.02 * predicted_bytes
    baseline = Predictor(graph_of(step, x.shape), device).baseline
    assert baseline.peak.predicted_bytes > 0.95 * measured_bytes


def test_a_name_alone_does_not_make_an_op_an_iteration_of_a_loop():
    graph = graph_of(lambda x: tf.sin(x, name="layer/iteration_1x50"), [4])
    assert {op.repeats for op in graph.ops} == {1}


def test_the_report_names_what_is_kept_whole_and_what_is_not_counted():
    def step(x):
        noisy = x + tf.random.normal(x.shape, name="noise")
        return tf.ensure_shape(tf.numpy_function(np.sin, [noisy], tf.float32, name="sine"), x.shape)

    plans = Plans(Predictor(graph_of(step, [256, 256]), find_device("cpu")))
    result = build_result("analyze", "step", plans.predictor, [plans.baseline], None, [])
    assert [(part.kind, part.size_bytes) for part in result.plans[0].kept_whole] == [
        ("Python function", None),
        ("random numbers", 256 * 256 * 4),
    ]
    console = Console(file=io.StringIO(), width=120)
    render(result, console, details=True)
    table = console.file.getvalue().partition("Kept whole")[2]
    assert all(words in table for words in ("not counted", "sine", "noise/"))


@pytest.mark.skipif(not tf.test.is_built_with_cuda(), reason="this build of TensorFlow has no GPU kernels")
def test_what_cudnn_reserves_for_a_recurrent_layer_is_reported_as_an_estimate():
    def fused(x):
        state, parameters = tf.zeros((1, 4, 8)), tf.zeros(4 * 8 * (8 + 8 + 2))
        return tf.raw_ops.CudnnRNN(input=x, input_h=state, input_c=state, params=parameters).output

    graph = graph_of(fused, [5, 4, 8], capability=7.5)
    assert any("reserve space" in warning and "estimated" in warning for warning in graph.caveats.warnings)
    states_bytes, state_bytes = 5 * 4 * 8 * 4, 4 * 8 * 4
    results_bytes, reserve_bytes, workspace_bytes = (
        states_bytes + 2 * state_bytes,
        6 * states_bytes,
        4 * states_bytes,
    )
    (op,) = (op for op in graph.ops if op.type == "CudnnRNN")
    assert graph.op_bytes(op) == results_bytes + reserve_bytes + workspace_bytes
    assert not (op.stateful or kept_whole(graph))

    layer = keras.layers.LSTM(8)
    layer.build((4, 5, 8))
    assert any("use_cudnn=False" in warning for warning in graph_of(layer, [4, 5, 8], 7.5).caveats.warnings)


def test_a_conditional_that_saves_its_input_holds_it_whatever_the_plan_reruns():
    step, _ = made(hard_steps.conditional)
    x = tf.constant(np.random.default_rng(0).normal(size=(64, 32, hard_steps.WIDTH)), tf.float32)
    step = memplan.checkpointed(step, checkpoint_nodes=["x"])  # which keeps nothing but the batch
    step(x)
    assert 0.95 < requested_peak_bytes(lambda: step(x)) / rise_bytes(step.plan) < 1.01
