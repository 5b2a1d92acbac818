"""Saved graphs whose loops the data ends, whose batch size is built in, or whose files are incomplete."""

import keras
import pytest
import tensorflow as tf
from old_graphs import analyze, minimise, old_graph, peak_bytes, save_meta, tf1, weight

from memplan import InputError, ModelRequest, analyze_model, suggest_plan
from memplan.report import verdicts

pytestmark = pytest.mark.slow
WIDTH = 64


def decoder(length, is_open_ended=True):
    """Reads a frame under a conditional, and collects its states in an array that grows."""
    tokens = tf1.placeholder(tf.int32, (None, length), "tokens")
    lengths = tf1.placeholder(tf.int32, (None,), "lengths")
    x = tf.gather(weight("table", 16, WIDTH), tf.transpose(tokens))
    frames, zero = tf.TensorArray(tf.float32, length).unstack(x), tf.zeros_like(x[0])
    kernel = weight("kernel", WIDTH, WIDTH)

    def body(t, h, states):
        frame = tf.cond(tf.reduce_all(t >= lengths), lambda: zero, lambda: frames.read(t))
        h = tf.tanh(h @ kernel + frame)
        return t + 1, h, states.write(t, h)

    def goes_on(t, *_):
        return tf.reduce_any(t < lengths) if is_open_ended else t < length

    first = 0, zero, tf.TensorArray(tf.float32, 0, dynamic_size=True)
    minimise(tf.reduce_mean((tf.while_loop(goes_on, body, first)[2].stack() - x) ** 2))


@pytest.mark.parametrize("functional_flow", [False, True])
def test_a_loop_that_the_data_ends_counts_as_long_as_its_sequence(tmp_path, functional_flow):
    results = []
    for is_open_ended in (True, False):
        with old_graph(functional_flow):
            decoder(20, is_open_ended)
            results.append(analyze(save_meta(tmp_path / f"{is_open_ended}.meta")))
    result, counted = results
    weights_bytes = 4 * (16 + WIDTH) * WIDTH
    by_category = result.plans[0].peak_bytes_by_category
    assert by_category["weights"] == by_category["optimizer_state"] == weights_bytes
    assert peak_bytes(result) == pytest.approx(peak_bytes(counted), rel=0.01)
    assert peak_bytes(result) > 3 * 20 * 64 * WIDTH * 4  # the frames, the states and their gradient
    assert any("(20)" in warning for warning in result.warnings)


def test_a_loop_with_no_bound_only_may_fit(tmp_path):
    with old_graph():
        x, kernel = tf1.placeholder(tf.float32, (None, WIDTH)), weight("kernel", WIDTH, WIDTH)
        (h,) = tf.while_loop(lambda h: tf.reduce_max(h) > 0.5, lambda h: [tf.tanh(h @ kernel)], [x])
        minimise(tf.reduce_mean(h))
        result = analyze_model(str(save_meta(tmp_path / "model.meta")), device="cpu", budget="1GiB")
    assert result.plans[0].peak_bytes_by_category["optimizer_state"] == 4 * WIDTH**2
    assert verdicts.verdict(result)[0].startswith("May fit")


@pytest.mark.parametrize("has_step", [True, False])
def test_a_step_that_lacks_trainable_weights_never_fits(tmp_path, has_step):
    with old_graph():
        x = tf1.placeholder(tf.float32, (None, WIDTH), "x")
        near, far = weight("near", WIDTH, WIDTH), weight("far", WIDTH, WIDTH)
        choice = tf.reduce_max(x) > 0

        def branch(kernel, depth):
            y = x
            for _ in range(depth):
                y = tf.tanh(y @ kernel)
            return tf1.train.GradientDescentOptimizer(0.1).minimize(tf.reduce_mean(y)) if has_step else y

        tf.cond(choice, lambda: branch(near, 2), lambda: branch(far, 1))
        path = str(save_meta(tmp_path / "model.meta"))
    flags = {"device": "cpu", "budget": "1GiB"}
    for result in (analyze_model(path, **flags), suggest_plan(path, **flags)):
        assert (result.fits, result.lower_bound) == (None, True)
        assert not any(plan.fits for plan in result.plans)
        assert verdicts.verdict(result)[0].startswith("Incomplete")
        assert any("far (4,096 parameters) is not counted" in warning for warning in result.warnings)
    assert analyze_model(path, device="cpu", budget="1KiB").fits is False


FLATTEN = {
    "open": lambda x: tf.reshape(x, [-1, 512]),
    "reshape": lambda x: tf.reshape(x, [1, 512]),
    "squeeze": lambda x: tf.reshape(tf.squeeze(x, 0), [1, 512]),
}


@pytest.mark.parametrize("has_step", [True, False])
def test_a_batch_of_1_in_the_constants_scales_like_an_open_one(tmp_path, has_step):
    peaks = []
    for name, flatten in FLATTEN.items():
        with old_graph():
            x = tf1.placeholder(tf.float32, (None, None, None, 3), "x")
            x = tf.nn.relu(tf.nn.conv2d(x, weight("kernel", 3, 3, 3, 8), 1, "SAME"))
            logits = flatten(x) @ weight("dense", 512, 10)
            if has_step:
                minimise(tf.reduce_mean(logits**2))
            path = save_meta(tmp_path / f"{name}.meta")
        peaks.append(peak_bytes(analyze(path, input_shapes=("8,8,3",))))
    assert peaks == pytest.approx([peaks[0]] * len(FLATTEN), rel=0.01)


def test_one_image_without_a_batch_axis_scales_like_a_batch(tmp_path):
    peaks = []
    for shape in ((None, 8, 8, 3), (8, 8, 3)):
        with old_graph():
            x = tf1.placeholder(tf.float32, shape, "x")
            x = x if len(shape) == 4 else tf.expand_dims(x, 0)
            minimise(tf.reduce_mean(tf.nn.conv2d(x, weight("kernel", 3, 3, 3, 8), 1, "SAME") ** 2))
            peaks.append(peak_bytes(analyze(save_meta(tmp_path / f"{len(shape)}.meta"))))
    assert peaks[1] == pytest.approx(peaks[0], rel=0.01)


def test_all_missing_shapes_are_asked_for_at_once(tmp_path):
    with old_graph():
        parts = [tf.reduce_mean(tf1.placeholder(tf.float32, (None, None, 4), name), 1) for name in "ab"]
        minimise(tf.reduce_mean(tf.add_n(parts) @ weight("dense", 4, 2)))
        save_meta(tmp_path / "model.meta")
    inputs = [keras.Input((None, 4), name=name) for name in "ab"]
    keras.Model(inputs, keras.layers.Dense(2)(keras.layers.Add()(inputs))).save(tmp_path / "model.keras")
    for name in ("model.meta", "model.keras"):
        with pytest.raises(InputError, match=r"--input-shape a=\?,4 --input-shape b=\?,4"):
            analyze(tmp_path / name)


@pytest.mark.parametrize("data", [None, b"version https://git-lfs.github.com/spec/v1\n"])
def test_a_saved_model_with_an_index_and_no_data_starts_at_random(tmp_path, data):
    module = tf.Module()
    module.kernel = tf.Variable(tf.ones((4, 3)))
    serve = tf.function(
        lambda x: x @ module.kernel, input_signature=[tf.TensorSpec((None, 4))], autograph=False
    )
    tf.saved_model.save(module, str(tmp_path), serve)
    request = ModelRequest(str(tmp_path))
    whole = analyze_model(request, batch_size=8, device="cpu")
    (shard,) = (tmp_path / "variables").glob("*.data-*")
    shard.unlink() if data is None else shard.write_bytes(data)
    result = analyze_model(request, batch_size=8, device="cpu")
    assert (result.trainable_parameters, peak_bytes(result)) == (12, peak_bytes(whole))
    assert [any("start at random" in text for text in each.warnings) for each in (whole, result)] == [
        False,
        True,
    ]


def test_a_signature_that_uses_part_of_a_saved_model_fits_only_if_it_was_named(tmp_path):
    module = tf.Module()
    module.encoder, module.decoder = (
        tf.Variable(tf.ones((4, 3))),
        tf.Variable(tf.ones((3, 5)), name="decoder"),
    )
    serve = tf.function(
        lambda x: x @ module.encoder, input_signature=[tf.TensorSpec((None, 4))], autograph=False
    )
    tf.saved_model.save(module, str(tmp_path), serve)
    flags = {"batch_size": 8, "device": "cpu", "budget": "1GiB"}
    result = analyze_model(str(tmp_path), **flags)
    assert result.fits is None
    assert any("decoder (15 parameters)" in warning for warning in result.warnings)
    assert analyze_model(ModelRequest(str(tmp_path), signature="serving_default"), **flags).fits
