"""The commands run a model's own step, and read the data that `fit` would."""

import keras
import numpy as np
import own_step_models as models
import pytest
import tensorflow as tf
from PIL import Image

from memplan.commands import analyze_model, train_model
from memplan.errors import InputError
from memplan.load.model.complete import complete_workload
from memplan.recipes.recipe import Recipe
from memplan.train.data.batches import open_data
from memplan.workload import ModelRequest, Workload

pytestmark = pytest.mark.slow


def request(name, *model_args, **flags):
    return ModelRequest(f"{models.__file__}:{name}", model_args=model_args, **flags)


def train(request, steps=3, **options):
    return train_model(request, **{"batch_size": 8, "time_limit_seconds": 1} | options, steps=steps)


def trained_by_keras(name, steps=3):
    """Returns the model and the logs of each step."""
    keras.utils.clear_session()
    keras.utils.set_random_seed(0)
    workload = getattr(models, name)()
    data = tf.nest.map_structure(
        lambda x: x.to_tensor() if isinstance(x, tf.RaggedTensor) else x, workload.dataset
    )
    recorded = []  # the history has the loss of Keras's own tracker, which a step need not update
    record = keras.callbacks.LambdaCallback(on_train_batch_end=lambda _, logs: recorded.append(logs))
    batches = tf.data.Dataset.from_tensors(data)
    workload.model.fit(batches, epochs=steps, shuffle=False, callbacks=[record], verbose=0)
    workload.model.built = True
    return workload.model, {key: [float(each[key]) for each in recorded] for key in recorded[0]}


@pytest.mark.parametrize(
    ("name", "logged"),
    [
        *[(name, ["loss"]) for name in ("two_views", "extended", "own_weights", "own_loss")],
        *[(name, ["loss"]) for name in ("weighted", "ragged", "text")],
        ("autoencoder", ["total_loss"]),
        ("gan", ["d_loss", "g_loss"]),
    ],
)
def test_losses_and_weights_are_those_of_fit(tmp_path, name, logged):
    result = train(request(name), checkpoint_nodes="sqrt", export=tmp_path / "trained.weights.h5")
    model, logs = trained_by_keras(name)
    np.testing.assert_allclose(result.losses, np.sum([logs[key] for key in logged], axis=0), rtol=1e-5)
    expected = model.get_weights()
    model.load_weights(tmp_path / "trained.weights.h5")
    for found, wanted in zip(model.get_weights(), expected, strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-5)


def test_a_resumed_run_has_the_state_of_every_optimizer(tmp_path):
    train(request("gan"), steps=2, logdir=tmp_path)
    resumed = train(request("gan"), steps=4, logdir=tmp_path)
    _, logs = trained_by_keras("gan", steps=4)
    np.testing.assert_allclose(resumed.losses, np.add(logs["d_loss"], logs["g_loss"])[2:], rtol=1e-5)
    assert resumed.learning_rates == [0.02, 0.02]


def test_a_step_of_inputs_alone_reads_files_and_validates_with_its_test_step(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (8, 4, 4, 3), "uint8")
    np.savez(tmp_path / "images.npz", x=pixels)
    for number, image in enumerate(pixels):
        Image.fromarray(image).save(tmp_path / f"{number}.png")
    asked = request("autoencoder", "width=3", "tested=True", "with_data=False", input_shapes=("4,4,3",))
    from_folder = train(asked, steps=2, data=tmp_path, validation_data=tmp_path / "images.npz")
    from_arrays = train(asked, steps=3, data=tmp_path / "images.npz")
    losses = [*from_folder.losses, from_folder.validations[0].loss]
    np.testing.assert_allclose(losses, from_arrays.losses, rtol=1e-5)


def test_a_step_without_a_dataset_gets_the_parts_that_it_unpacks():
    result = train(request("own_weights", "with_data=False"), steps=1)
    assert any("takes labels as for sparse_categorical_crossentropy" in each for each in result.warnings)
    assert result.losses[0] == pytest.approx(np.log(3), rel=0.3)


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        (request("two_views", accumulate=2), "--accumulate cannot reach"),
        (request("two_views", clip_norm=1.0), "global_clipnorm"),
        (request("two_views", loss_scale=8.0), "--loss-scale needs a scaled loss"),
        (request("two_views", precision="mixed_float16"), "optimizer.scale_loss"),
        (request("gan", learning_rate=0.1), "--learning-rate sets model.optimizer.*applies adam and rm"),
        (request("autoencoder", loss="mse"), "has no call"),
        (request("autoencoder", optimizer="none"), "no test_step"),
        (request("autoencoder", "with_data=False"), "Pass --input-shape"),
        (
            request("autoencoder", "width=5"),
            r"of autoencoder fails on inputs of shape 4.*own_step_models.py, line \d+: ValueError: (?!in)",
        ),
        (request("own_loss", loss="mse"), "yields inputs alone"),
        (request("ragged", input_shapes=("4,4",)), "contradicts"),
    ],
)
def test_what_cannot_work_is_refused_in_words(asked, message):
    with pytest.raises(InputError, match=message):
        analyze_model(asked, batch_size=8)


def test_a_step_that_logs_no_loss_is_told_so():
    class Silent(keras.Sequential):
        def train_step(self, batch):
            return {"error": super().train_step(batch)["loss"]}

    workload = Workload(Silent([keras.Input((2,)), keras.layers.Dense(1)]), loss="mse")
    with pytest.raises(InputError, match=r"^The model's own step logs nothing called loss[^\n]*$"):
        complete_workload(workload, ModelRequest("test"), Recipe(), [], [])


def test_a_batch_of_texts_suits_an_input_of_shape_1():
    words = keras.layers.TextVectorization(vocabulary=list("abcdefghij"), output_sequence_length=5)
    model = models.reader(words, shape=(1,), dtype="string")
    dataset = tf.data.Dataset.from_tensor_slices((models.TEXTS, models.Y)).batch(4)
    workload = complete_workload(Workload(model, dataset=dataset), ModelRequest("test"), Recipe(), [], [])
    texts, labels = next(open_data(workload, None, 8, seed=0).batches)
    assert texts.tolist() == [[text.encode()] for text in models.TEXTS]
    assert labels.tolist() == models.Y.tolist()


def test_a_model_of_keras_2_is_told_the_ways_that_take_it(tmp_path):
    pytest.importorskip("tf_keras")
    (tmp_path / "old.py").write_text("import tf_keras\ndef build(): return tf_keras.Sequential()\n")
    with pytest.raises(InputError, match=r"Keras 2 \(tf_keras\).*script.*checkpointed"):
        analyze_model(f"{tmp_path / 'old.py'}:build")


def test_parameter_servers_are_refused():
    with pytest.raises(InputError, match="Leave out --num-ps-tasks"):
        analyze_model(request("two_views"), batch_size=8, num_workers=2, num_ps_tasks=1)
