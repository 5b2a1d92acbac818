"""Plans under XLA, against the same step under a plain `tf.function(jit_compile=True)`."""

import json

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from processes import memplan as run_memplan

import memplan
from memplan import versions
from memplan.analyze.devices.device import find_device
from memplan.analyze.plans.compiled import BufferAssignment, CompiledPlans
from memplan.analyze.plans.plan import Plans
from memplan.analyze.search.goal import Goal
from memplan.analyze.simulate.predictor import Predictor
from memplan.load.capture.function import capture_step
from memplan.load.private import xla as private_xla
from memplan.load.private.name_scopes import one_scope_for_each_call
from memplan.lower.barriers import with_barriers
from memplan.lower.xla_step import compilable
from memplan.progress import Progress

pytestmark = pytest.mark.every_version

CPU = "/job:localhost/replica:0/task:0/device:CPU:0"
WIDTH, ROWS = 64, 8192  # an activation takes 2 MiB


def blocks(x):
    for block in range(5):
        x = layers.BatchNormalization()(layers.Dense(WIDTH, use_bias=False)(x))
        x = layers.Activation("tanh", name=f"tanh{block}")(x)
        x = layers.Dropout(0.3)(x) if block == 1 else x
    return x


class Trainer:
    def __init__(self, body=blocks):
        keras.utils.clear_session(free_memory=False)
        keras.utils.set_random_seed(7)
        inputs = keras.Input((WIDTH,))
        self.model = keras.Model(inputs, layers.Dense(1)(body(inputs)))
        self.optimizer = keras.optimizers.SGD(0.05, momentum=0.9)
        self.optimizer.build(self.model.trainable_weights)
        self.step = tf.function(self._step, jit_compile=True)

    def _step(self, x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(self.model(x, training=True) - y))
        weights = self.model.trainable_weights
        self.optimizer.apply(tape.gradient(loss, weights), weights)
        return loss

    def state(self):
        return [variable.numpy() for variable in (*self.model.variables, *self.optimizer.variables)]


def batch(seed=0):
    random = np.random.default_rng(seed)
    return [tf.constant(random.standard_normal((ROWS, width), np.float32)) for width in (WIDTH, 1)]


def train(step):
    return [float(step(*batch(seed))) for seed in range(3)]


def assert_trained_alike(losses, trainer, expected_losses, reference):
    assert losses == pytest.approx(expected_losses, rel=1e-5)
    for value, expected in zip(trainer.state(), reference.state(), strict=True):
        np.testing.assert_allclose(value, expected, rtol=1e-4, atol=1e-5)


@pytest.fixture(scope="module")
def unaided():
    reference = Trainer()
    return train(reference.step), reference


@pytest.fixture(scope="module")
def captured():
    trainer = Trainer()
    with one_scope_for_each_call():
        step = capture_step(trainer.step.get_concrete_function(*batch()), [CPU])
    return trainer, step, Predictor(step.graph, find_device("cpu"))


def test_a_compiled_function_stays_compiled_and_trains_unchanged(unaided):
    trainer = Trainer()
    step = memplan.checkpointed(trainer.step, checkpoint_nodes=["tanh0", "tanh2"])
    assert_trained_alike(train(step), trainer, *unaided)  # uncompiled, dropout draws other masks
    assert step.plan.rerun_ops > 0
    assert sum(step.plan.peak_bytes_by_category.values()) == step.plan.tensor_peak_bytes
    assert max(step.plan.peak_bytes_by_category.items(), key=lambda item: item[1])[0] == "activations"


def test_it_says_so_where_xla_alone_fits(unaided):
    trainer = Trainer()
    step = memplan.checkpointed(trainer.step, budget="1GiB")
    with pytest.warns(UserWarning, match="XLA alone fits"):
        losses = train(step)
    assert (losses, step.plan.rerun_ops) == (unaided[0], 0)


def test_the_graph_for_a_gpu_holds_its_reruns_with_optimization_barriers(unaided, captured):
    trainer, step, predictor = captured
    order = Plans(predictor).from_nodes(["tanh0", "tanh2"], "set").prediction.order.tolist()
    function = compilable(step, with_barriers(step, order, for_gpu=True))
    assert b"opt-barrier" in private_xla.compiler_ir(function, CPU, "hlo")
    assert_trained_alike(train(lambda x, y: function(tf.constant(False), x, y)[0]), trainer, *unaided)


def test_a_plan_that_compiles_to_too_much_is_tightened(captured):
    _, _, predictor = captured
    compiled_orders = []

    def wasteful_compiler(order):
        compiled_orders.append(order)
        own_bytes = predictor.predict(np.array(order)).tensor_peak_bytes - predictor.resident_bytes
        return BufferAssignment([own_bytes * 3 // 2], [], [])

    plans = CompiledPlans(predictor, wasteful_compiler, Progress())
    budget_bytes = predictor.baseline.tensor_peak_bytes * 9 // 10
    plan = plans.cheapest(Goal(budget_bytes), 0.5, Progress())
    assert plan.prediction.required_bytes <= budget_bytes
    assert len(compiled_orders) > 2  # the step, a plan that missed, and one that did not


def test_a_loop_and_a_conditional_train_unchanged():
    class Sometimes(layers.Layer):
        def call(self, x):
            return tf.cond(x[0, 0] > 0, lambda: tf.tanh(x), lambda: 2 * x)

    def body(x):
        x = layers.Dense(WIDTH, "tanh")(Sometimes()(layers.Dense(WIDTH, "tanh", name="first")(x)))
        return layers.GRU(8)(layers.Reshape((4, 16))(x))

    reference, trainer = Trainer(body), Trainer(body)
    step = memplan.checkpointed(trainer.step, checkpoint_nodes=["first"])
    assert_trained_alike(train(step), trainer, train(reference.step), reference)
    assert step.plan.rerun_ops > 0


def test_a_step_that_xla_cannot_compile_is_refused_and_not_run_uncompiled():
    calls = tf.Variable(0.0)

    def step(x):
        calls.assign_add(1.0)
        return tf.ensure_shape(tf.numpy_function(np.sin, [x], tf.float32), x.shape)

    with pytest.raises(memplan.InputError, match=r"XLA cannot compile this step.*xla=False"):
        memplan.checkpointed(step, xla=True)(tf.ones(4))
    assert calls.numpy() == 0


MODEL = """
import keras

def build():
    x = inputs = keras.Input((64,))
    for _ in range(6):
        x = keras.layers.Activation("tanh")(keras.layers.BatchNormalization()(keras.layers.Dense(64)(x)))
    model = keras.Model(inputs, keras.layers.Dense(1)(x))
    model.compile("sgd", "mse", jit_compile=True)
    return model
"""


def test_a_model_that_asks_for_xla_is_planned_and_verified_under_a_hard_limit(tmp_path):
    (tmp_path / "model.py").write_text(MODEL)
    model = ("model.py:build", "--batch-size", 32768)
    share = 0.6 if versions.release("tensorflow") >= (2, 20) else 0.7  # an older XLA packs less tightly
    asked = ("--budget", f"{share:.0%}", "-o", "plan.json", "--json")
    suggested = json.loads(run_memplan("suggest", *model, *asked, cwd=tmp_path).stdout)
    baseline, plan = suggested["plans"][0], suggested["plans"][-1]
    assert suggested["xla"]
    if versions.release("tensorflow") >= (2, 22):  # a known limit of the reports on older versions
        assert 0.1 < plan["timeline"]["backward_start"] < 0.6
        for key in ("kept_bytes", "recomputed_bytes"):
            assert sum(layer[key] for layer in suggested["layers"]) > 2**23
    assert plan["required_bytes"] <= share * baseline["predicted_peak_bytes"]

    limited = ("--plan", "plan.json", "--memory-limit", plan["required_bytes"], "--steps", 3)
    checked = ("--tolerance", "3%", "--json")
    trained = json.loads(run_memplan("train", *model, "--xla", *limited, *checked, cwd=tmp_path).stdout)
    assert (trained["xla"], trained["verified"]) == (True, True)
    assert trained["plans"][-1]["rerun_ops"] == plan["rerun_ops"] > 0

    refused = run_memplan("train", *model, "--no-xla", *limited, cwd=tmp_path, status=2)
    assert "was made with XLA" in refused.stderr
