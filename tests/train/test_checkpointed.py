"""`memplan.checkpointed` against the same step under a plain `tf.function`."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from fit_models import step_bytes
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from keras import layers

import memplan
from memplan.analyze.devices.device import find_device
from memplan.analyze.graph.records import Category
from memplan.analyze.plans.plan import Plans
from memplan.analyze.simulate.predictor import Predictor
from memplan.load.capture.function import capture_step
from memplan.sizes import KIB

WIDTH, ROWS = 160, 1024  # a kernel takes 100 KiB, and an activation 640 KiB
OPTIMIZERS = {
    "sgd": lambda: keras.optimizers.SGD(0.05),
    "momentum": lambda: keras.optimizers.SGD(0.05, momentum=0.9),
    "adam": lambda: keras.optimizers.Adam(0.001, epsilon=1e-3),  # a tiny epsilon would magnify rounding
    "clipped": lambda: keras.optimizers.SGD(0.05, momentum=0.9, global_clipnorm=0.05),
}


def blocks(x, count=3):
    for block in range(count):
        x = layers.Dense(WIDTH, use_bias=False, name=f"dense{block}")(x)
        x = layers.BatchNormalization(name=f"norm{block}")(x)
        x = layers.Activation("tanh", name=f"tanh{block}")(x)
        x = layers.Dropout(0.3, name=f"drop{block}")(x)
    return x


def one_block(x):
    return blocks(x, 1)


class Trainer:
    """Two of these start from the same weights and the same dropout seeds."""

    def __init__(self, body=blocks, optimizer="sgd"):
        keras.utils.clear_session(free_memory=False)
        keras.utils.set_random_seed(7)
        inputs = keras.Input((WIDTH,))
        self.model = keras.Model(inputs, layers.Dense(1, name="head")(body(inputs)))
        self.optimizer = OPTIMIZERS[optimizer]()

    def step(self, x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(self.model(x, training=True) - y))
        weights = self.model.trainable_weights
        self.optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
        return loss

    def state(self):
        return [(v.path, v.numpy()) for v in (*self.model.variables, *self.optimizer.variables)]


def batch(seed=0, rows=ROWS):
    random = np.random.default_rng(seed)
    return random.standard_normal((rows, WIDTH), np.float32), random.standard_normal((rows, 1), np.float32)


def train(step, sizes=(ROWS,) * 4):
    return [float(step(*map(tf.constant, batch(seed, rows)))) for seed, rows in enumerate(sizes)]


def assert_same_state(trainer, reference):
    for (path, value), (_, expected) in zip(trainer.state(), reference.state(), strict=True):
        np.testing.assert_allclose(value, expected, rtol=1e-4, atol=1e-6, err_msg=path)


def assert_trains_unchanged(body=blocks, optimizer="sgd", sizes=(ROWS,) * 4, **choice):
    reference = Trainer(body, optimizer)
    expected = train(tf.function(reference.step), sizes)
    trainer = Trainer(body, optimizer)
    step = memplan.checkpointed(trainer.step, **choice)
    assert train(step, sizes) == pytest.approx(expected, rel=1e-5)
    assert_same_state(trainer, reference)
    return step


def peak_bytes(step):
    """Of the second call, above what was held before it."""
    arguments = [tf.constant(array) for array in batch()]
    step(*arguments)
    tf.config.experimental.reset_memory_stats("CPU:0")
    before_bytes = tf.config.experimental.get_memory_info("CPU:0")["current"]
    step(*arguments)
    return tf.config.experimental.get_memory_info("CPU:0")["peak"] - before_bytes


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.every_version
def test_training_is_unchanged_by_the_tightest_plan(optimizer):
    assert assert_trains_unchanged(optimizer=optimizer, budget="min").plan.rerun_ops > 0


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_training_is_unchanged_by_a_plan_that_reruns_nothing(optimizer):
    plan = assert_trains_unchanged(optimizer=optimizer, budget="1GiB").plan
    assert (plan.rerun_ops, plan.compute_overhead, plan.fits) == (0, 0, True)


@pytest.mark.every_version
def test_reruns_survive_into_the_running_step_and_lower_its_peak():
    """Copies that TensorFlow merged again would train the same, and save nothing."""
    roomy, tight = (memplan.checkpointed(Trainer().step, budget=budget) for budget in ("1GiB", "min"))
    assert peak_bytes(tight) < 0.7 * peak_bytes(roomy)


_UNARY = {
    "dense": lambda: layers.Dense(WIDTH),
    "norm": layers.BatchNormalization,
    "layer norm": layers.LayerNormalization,
    "dropout": lambda: layers.Dropout(0.4),
    "noise": lambda: layers.GaussianNoise(0.1),
    "tanh": lambda: layers.Activation("tanh"),
    "swish": lambda: layers.Activation("swish"),
    "view": lambda: lambda x: layers.Flatten()(layers.Reshape((10, 16))(x)),
}
_BINARY = {
    "add": layers.Add,
    "gate": lambda: lambda pair: pair[0] * keras.ops.sigmoid(pair[1]),
    "concatenate": lambda: lambda pair: layers.Dense(WIDTH)(layers.Concatenate()(pair)),
    "split": lambda: lambda pair: layers.Concatenate()([keras.ops.split(x, 2, 1)[1] for x in pair]),
}


def random_dag(recipe):
    """Each layer reads earlier values. One layer is shared, and the loose ends are averaged."""

    def body(x):
        shared = layers.Dense(WIDTH, activation="tanh")
        values, used = [shared(x)], set()
        for kind, *steps_back in recipe:
            first, second = (max(len(values) - 1 - back, 0) for back in steps_back)
            if kind in _UNARY:
                used.add(first)
                values.append(_UNARY[kind]()(values[first]))
            else:
                used |= {first, second}
                values.append(_BINARY[kind]()([values[first], values[second]]))
        ends = [value for index, value in enumerate(values) if index not in used]
        return shared(layers.Dropout(0.2)(sum(ends[1:], ends[0]) / len(ends)))

    return body


@settings(derandomize=True, deadline=None, max_examples=6, phases=[Phase.generate])
@given(
    recipe=st.lists(
        st.tuples(st.sampled_from([*_UNARY, *_BINARY]), st.integers(0, 1), st.integers(0, 6)),
        min_size=6,
        max_size=10,
    ),
    optimizer=st.sampled_from(list(OPTIMIZERS)),
)
def test_training_is_unchanged_on_random_graphs(recipe, optimizer):
    step = assert_trains_unchanged(random_dag(recipe), optimizer, sizes=(ROWS,) * 3, budget="min")
    assert step.plan.rerun_ops > 0 or step.plan.transforms


def captured_graph(optimizer="sgd", body=blocks):
    function = tf.function(Trainer(body, optimizer).step).get_concrete_function(*batch())
    return capture_step(function, ["/job:localhost/replica:0/task:0/device:CPU:0"]).graph


@pytest.mark.parametrize(
    ("optimizer", "is_early"), [("sgd", True), ("momentum", True), ("adam", True), ("clipped", False)]
)
def test_weights_are_updated_during_the_backward_pass_unless_a_global_norm_forbids_it(optimizer, is_early):
    graph = captured_graph(optimizer)
    planner = Plans(Predictor(graph, find_device("cpu"))).planner
    ops = [graph.ops[index] for index in planner.order(planner.keeping_all())]
    kernel_updates = [
        position
        for position, op in enumerate(ops)
        if op.type.startswith(("Assign", "ResourceApply"))
        if graph.tensors[op.inputs[0]].resident is Category.WEIGHTS
        if graph.sizes_bytes[op.inputs[0]] == 100 * KIB
    ]
    last_product = max(position for position, op in enumerate(ops) if "MatMul" in op.type)
    assert len(kernel_updates) == 3
    assert sum(position < last_product for position in kernel_updates) == (2 if is_early else 0)


@pytest.mark.parametrize(("optimizer", "slots"), [("sgd", 0), ("momentum", 1), ("adam", 2)])
def test_slots_count_as_optimizer_state(optimizer, slots):
    trainer = Trainer(optimizer=optimizer)
    step = memplan.checkpointed(trainer.step)
    step(*batch())
    by_category = step.plan.peak_bytes_by_category
    trainable_bytes = sum(weight.numpy().nbytes for weight in trainer.model.trainable_weights)
    assert by_category["optimizer_state"] == pytest.approx(slots * trainable_bytes, abs=64)  # and counters


def test_batch_norm_statistics_count_as_weights_after_they_are_assigned():
    trainer = Trainer()
    step = memplan.checkpointed(trainer.step)
    step(*batch())
    all_bytes = sum(variable.numpy().nbytes for variable in trainer.model.variables)
    assert step.plan.peak_bytes_by_category["weights"] == pytest.approx(all_bytes, abs=64)


def test_arguments_and_results_keep_their_structure():
    def structured(trainer):
        def step(example, scale=1.0, *, labels, name):
            loss = trainer.step(example["x"] * scale + example["shifts"][0], labels)
            return {name: loss, "parts": (2 * loss, None), "x": example["x"]}

        return step

    reference, trainer = Trainer(one_block), Trainer(one_block)
    plain, step = tf.function(structured(reference)), memplan.checkpointed(structured(trainer), budget="min")
    assert step.plan is None
    for seed, scale in enumerate((0.5, 0.5, 2.0)):
        x, y = batch(seed)
        example = {"shifts": [np.float32(seed)], "x": x}
        actual = step(example, name="loss", labels=y, scale=scale)
        expected = plain(example, scale, labels=y, name="loss")
        tf.nest.assert_same_structure(actual, expected)
        assert actual["parts"][1] is None
        assert float(actual["loss"]) == pytest.approx(float(expected["loss"]), rel=1e-5)
        assert float(actual["parts"][0]) == 2 * float(actual["loss"])
        np.testing.assert_array_equal(actual["x"], x)
    assert_same_state(trainer, reference)


def test_a_step_that_returns_nothing_still_trains():
    reference, trainer = Trainer(one_block), Trainer(one_block)
    tf.function(reference.step)(*batch())

    def step(x, y):
        trainer.step(x, y)

    assert memplan.checkpointed(step)(*batch()) is None
    assert_same_state(trainer, reference)


@pytest.mark.parametrize("signature", [None, [tf.TensorSpec([None, WIDTH]), tf.TensorSpec([None, 1])]])
def test_a_step_may_already_be_a_tf_function(signature):
    reference, trainer = Trainer(), Trainer()
    step = memplan.checkpointed(
        tf.function(trainer.step, input_signature=signature), checkpoint_nodes="tanh1"
    )
    assert train(step) == pytest.approx(train(tf.function(reference.step)), rel=1e-5)
    assert step.plan.rerun_ops > 0
    assert_same_state(trainer, reference)


def test_a_model_that_is_called_through_its_own_tf_function_is_planned_too():
    reference, trainer = Trainer(), Trainer()
    trainer.model.call = tf.function(trainer.model.call)
    step = memplan.checkpointed(trainer.step, budget="min")
    assert train(step) == pytest.approx(train(tf.function(reference.step)), rel=1e-5)
    assert_same_state(trainer, reference)
    plain = memplan.checkpointed(Trainer().step, budget="min")
    train(plain, [ROWS])
    assert step_bytes(step.plan) == pytest.approx(step_bytes(plain.plan), rel=0.15)


def test_a_short_last_batch_gets_its_own_plan_within_the_full_batchs_budget():
    step = assert_trains_unchanged(sizes=(ROWS, 100, ROWS), budget="80%")
    full = step.plan
    step(*batch(rows=100))
    assert full.rerun_ops > 0
    assert step.plan.rerun_ops == 0
    step(*batch())
    assert step.plan is full


def test_checkpoint_nodes_may_be_layer_names():
    plan = assert_trains_unchanged(checkpoint_nodes=["tanh0", "dense2"]).plan
    assert plan.rerun_ops > 0
    assert len(plan.checkpoint_nodes) == 2
    assert "tanh0" in plan.checkpoint_nodes[0]
    assert "dense2" in plan.checkpoint_nodes[1]
    with pytest.raises(memplan.InputError, match="tanh1"):
        memplan.checkpointed(Trainer().step, checkpoint_nodes=["tahn1"])(*batch())


@pytest.mark.filterwarnings("error:The plan")
def test_a_saved_plan_runs_on_a_new_copy_of_the_model_and_on_no_other(tmp_path):
    path = tmp_path / "plan.json"
    first = memplan.checkpointed(Trainer().step, budget="80%")
    with pytest.raises(memplan.InputError, match="Call the step first"):
        first.save_plan(path)
    first(*batch())
    first.save_plan(path)

    again = assert_trains_unchanged(plan=path)
    assert again.plan.rerun_ops == first.plan.rerun_ops > 0
    assert step_bytes(again.plan) == step_bytes(first.plan)
    with pytest.warns(UserWarning, match="planned again"):
        again(*batch(rows=100))
    with pytest.raises(memplan.InputError, match="another graph"):
        memplan.checkpointed(Trainer(one_block).step, plan=path)(*batch())


def test_where_nothing_fits_no_weight_moves_and_the_advised_budget_works():
    trainer = Trainer(one_block)
    before = trainer.model.get_weights()
    with pytest.raises(memplan.NoPlanFitsError, match=r"No plan fits 1\.0 MiB") as refusal:
        memplan.checkpointed(trainer.step, budget="1MiB")(*batch())
    for weight, expected in zip(trainer.model.get_weights(), before, strict=True):
        np.testing.assert_array_equal(weight, expected)

    step = memplan.checkpointed(trainer.step, budget=str(refusal.value).split("'")[1])
    step(*batch())
    assert step.plan.fits


def test_a_call_inside_tf_function_is_refused():
    step = memplan.checkpointed(Trainer(one_block).step)
    with pytest.raises(memplan.InputError, match=r"cannot run inside tf\.function"):
        tf.function(lambda x, y: step(x, y), autograph=False)(*batch())


def test_two_ways_to_choose_the_plan_are_refused():
    with pytest.raises(memplan.InputError, match="each choose the plan"):
        memplan.checkpointed(lambda: None, budget="1GiB", checkpoint_nodes=["dense0"])


def test_sizes_that_depend_on_the_data_are_reported():
    def masked(trainer):
        return lambda x, y: trainer.step(*(tf.boolean_mask(part, y[:, 0] > 0) for part in (x, y)))

    reference, trainer = Trainer(one_block), Trainer(one_block)
    with pytest.warns(UserWarning, match="does not determine the size.*lower bound"):
        losses = train(memplan.checkpointed(masked(trainer), budget="min"))
    assert losses == pytest.approx(train(tf.function(masked(reference))), rel=1e-5)
    assert_same_state(trainer, reference)


def test_an_op_that_grappler_adds_has_a_size():
    def body(x):
        branches = (layers.Reshape((10, 16))(layers.Dense(WIDTH)(x)) for _ in range(3))
        return layers.Add()([layers.Flatten()(branch) for branch in branches])

    graph = captured_graph(body=body)
    assert any("AddOpsRewrite" in op.name for op in graph.ops)
    assert graph.caveats.warnings == ()


def test_a_loop_is_kept_whole_and_counted():
    def body(x):
        return layers.SimpleRNN(WIDTH)(layers.Reshape((4, 40))(one_block(x)))

    assert_trains_unchanged(body, budget="min")
    graph = captured_graph(body=body)
    loop = next(op for op in graph.ops if op.type.endswith("While"))
    lists = [graph.tensors[tensor] for tensor in loop.outputs if graph.tensors[tensor].dtype == "variant"]
    assert (loop.stateful, graph.caveats.warnings) == (True, ())
    # Each of the four iterations saves its state and its input.
    state_bytes = WIDTH * 4 * next(t.shape[0] for t in graph.tensors if t.resident == "inputs")
    assert 4 * state_bytes <= sum(each.size_bytes for each in lists) <= 12 * state_bytes


def test_seeded_noise_does_not_start_again_with_each_new_shape():
    keras.utils.set_random_seed(1)
    step = memplan.checkpointed(lambda x: tf.reduce_sum(x) + tf.random.normal(()), checkpoint_nodes="none")
    with pytest.warns(UserWarning, match="planned again"):
        noises = [float(step(tf.zeros(size))) for size in range(1, 7)]
    assert len(set(noises[1:])) == 5  # Keras's own second trace repeats the first


def test_a_guard_against_nan_still_guards_an_index():
    counts = tf.Variable(tf.zeros(10))

    def step(x):
        loss = tf.reduce_mean(x)
        early = tf.cast(loss * 9, tf.int32)
        if tf.math.is_finite(loss):
            counts.scatter_add(tf.IndexedSlices([1.0], [early]))
        if tf.math.is_finite(2 * loss):
            counts.scatter_add(tf.IndexedSlices([1.0], [tf.cast(loss * 4, tf.int32)]))

    planned = memplan.checkpointed(step)
    for value in (np.nan, 1.0):
        planned(tf.fill([4], value))
    assert np.flatnonzero(counts.numpy()).tolist() == [4, 9]


def test_a_refusal_names_the_compiled_call_that_no_plan_can_enter():
    inner = tf.function(lambda x: tf.reduce_sum(tf.sort(x @ tf.transpose(x))), jit_compile=True)
    with pytest.raises(memplan.NoPlanFitsError, match=r"compiled call.*xla=True"):
        memplan.checkpointed(lambda x: inner(x), budget="2MiB")(batch()[0])
