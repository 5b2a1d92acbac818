"""`analyze_model` and `suggest_plan` on the objects of a running program."""

import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf

import memplan

pytestmark = pytest.mark.slow

X = np.random.default_rng(0).random((1024, 8))


def small_model():
    dense = [keras.layers.Dense(128, activation="relu") for _ in range(4)]
    model = keras.Sequential([keras.Input((8,)), *dense, keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    return model


def small_step(rows=-1):
    weight = tf.Variable(tf.ones((8, 512)))

    def step(x, rate):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.tanh(tf.reshape(x, (rows, 8)) @ weight) ** 2)
        weight.assign_sub(rate * tape.gradient(loss, weight))

    return step


@pytest.mark.every_version
def test_a_models_plan_changes_no_weight_and_is_the_one_that_checkpointed_runs(tmp_path):
    model, path = small_model(), tmp_path / "plan.json"
    before = model.get_weights()
    result = memplan.suggest_plan(
        model, inputs=(X, X[:, :1]), budget="min", time_limit_seconds=1, output=path
    )
    assert (result.model, result.batch_size) == (model.name, 1024)
    assert result.trainable_parameters == model.count_params()
    assert model.layers[1].name in {layer.name for layer in result.layers}
    assert all(map(np.array_equal, before, model.get_weights()))
    with warnings.catch_warnings(action="error", category=UserWarning):
        memplan.checkpointed(model, plan=path).fit(X, X[:, :1], batch_size=1024, verbose=0)
    assert model.memplan.plan.rerun_ops == result.plans[-1].rerun_ops > 0


def test_micro_batches_are_offered_in_a_notebook_and_checkpointed_runs_their_plan(tmp_path):
    model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(1024, "relu"), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    asked = {"inputs": (X, X[:, :1]), "budget": "6MiB", "time_limit_seconds": 1}
    refusal = memplan.suggest_plan(model, **asked)
    assert (refusal.fits, [lever.flags for lever in refusal.levers]) == (False, [["--accumulate", "2"]])
    shown = " ".join(refusal._repr_mimebundle_()["text/plain"].split())
    assert "add --accumulate 2" in shown
    assert "memplan.ModelRequest(model, accumulate=" in shown

    path = tmp_path / "plan.json"
    result = memplan.suggest_plan(memplan.ModelRequest(model, accumulate=2), **asked, output=path)
    assert (result.fits, result.batch_size, result.accumulate) == (True, 1024, 2)
    with warnings.catch_warnings(action="error", category=UserWarning):  # as that it was planned again
        memplan.checkpointed(model, plan=path, accumulate=2).train_on_batch(
            X.astype("f"), X[:, :1].astype("f")
        )


def test_a_step_is_resized_as_if_it_had_been_given_that_batch():
    step, x = small_step(), X.astype("float32")
    resized = memplan.analyze_model(step, inputs=(x[:4], 0.1), batch_size=1024, device="t4")
    given = memplan.analyze_model(tf.function(step), inputs=(tf.TensorSpec((1024, 8)), 0.1), device="t4")
    assert (resized.batch_size, given.batch_size, given.xla) == (1024, 1024, False)
    assert resized.plans[0].tensor_peak_bytes == given.plans[0].tensor_peak_bytes
    assert len(given.by_batch) > 1


def test_the_largest_batch_of_a_step_fits_and_a_fixed_one_is_explained():
    asked = {"inputs": (tf.zeros((4, 8)), 0.1), "budget": "8MiB", "max_batch": True, "time_limit_seconds": 1}
    result = memplan.suggest_plan(small_step(), **asked)
    assert result.fits
    assert 4 < result.batch_size == result.max_batch.with_plan < 4096  # at which one activation is 8 MiB
    with pytest.raises(memplan.InputError, match="only at its own, 4"):
        memplan.suggest_plan(small_step(rows=4), **asked)


def test_keras_default_is_that_of_the_target():
    from memplan.live.model import LiveModel
    from memplan.workload import LiveStep

    def graph(is_for_gpu, xla=None):
        return (
            LiveModel(LiveStep(model, dataset), xla, is_for_gpu)
            .trace(None, 7.5 if is_for_gpu else None)
            .graph
        )

    model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    dataset = tf.data.Dataset.from_tensor_slices((X, X[:, :1])).batch(16)
    on_card = graph(is_for_gpu=True)
    assert (on_card.backend.xla, on_card.batch.size) == (True, 16)
    assert "xla=False" in on_card.caveats.warnings[0]
    assert not graph(is_for_gpu=True, xla=False).backend.xla
    assert not graph(is_for_gpu=False).backend.xla


@pytest.mark.parametrize(
    ("model", "keywords", "message"),
    [
        (small_step, {}, "inputs="),
        (lambda: "gpt", {"inputs": X}, "for a live model"),
        (lambda: 3, {"inputs": X}, "no model"),
        (keras.Sequential, {"inputs": X}, r"compile\(\)"),
        (lambda: keras.layers.Dense(1), {"inputs": X}, "no training step"),
        (small_step, {"inputs": (tf.TensorSpec((None, 8)), 0.1)}, "every size"),
        (small_step, {"inputs": (tf.zeros((4, 8)), 0.1), "num_clones": 2}, "1 device, not 2"),
        (
            lambda: memplan.ModelRequest(small_step(), accumulate=2),
            {"inputs": (X.astype("f"), 0.1)},
            "optimizer",
        ),
        (lambda: memplan.ModelRequest(small_step(), optimizer="sgd"), {"inputs": X}, "--optimizer"),
    ],
)
def test_bad_input_is_explained(model, keywords, message):
    with pytest.raises(memplan.InputError, match=message):
        memplan.analyze_model(model(), **keywords)
