"""Gradient accumulation, and what `suggest` offers where no plan fits."""

import io
import json
from functools import partial

import numpy as np
import pytest
from logdirs import stored
from processes import memplan

from memplan.cli.next_command import following
from memplan.cli.output import print_node_list
from memplan.cli.report_flags import ReportFlags
from memplan.commands import analyze_model, suggest_plan, train_model
from memplan.errors import InputError, NoPlanFitsError
from memplan.progress import Progress
from memplan.report.page import plain_console
from memplan.report.terminal import render
from memplan.sizes import MIB
from memplan.workload import ModelRequest

MODELS = """
import keras
import numpy as np
from keras import layers

import memplan

random = np.random.default_rng(0)


class Positions(layers.Layer):
    '''The batch looks up one table once, and each example looks up the other.'''

    def build(self, shape):
        self.once, self.each = layers.Embedding(6, shape[-1]), layers.Embedding(6, shape[-1])

    def call(self, x):
        positions = keras.ops.arange(6)
        return x + self.once(positions) + self.each(keras.ops.broadcast_to(positions, keras.ops.shape(x)[:2]))


def text(width=16):
    hidden = layers.Dense(width, "tanh", kernel_regularizer=keras.regularizers.L2(0.01), name="hidden")
    body = [layers.Embedding(20, width, name="embed"), Positions(), hidden, layers.Flatten()]
    model = keras.Sequential([keras.Input((6,), dtype="int32"), *body, layers.Dense(3, "softmax")])
    data = random.integers(0, 20, (8, 6), "int32"), np.arange(8) % 3
    return memplan.Workload(model, "sparse_categorical_crossentropy", dataset=data)


def line():
    '''One example's gradient overflows float16 until the loss scale has been halved twice.'''
    first = layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    model = keras.Sequential([keras.Input((1,)), first, layers.Dense(1, kernel_initializer="ones")])
    y = np.float32([[0.1], [0.2], [0.1], [12.0]])
    return memplan.Workload(model, "mse", dataset=(np.ones((4, 1), "float32"), y))


def heavy():
    return keras.Sequential([keras.Input((512, 1024)), layers.Dense(1024, "relu"), layers.Dense(1024)])


def wide():
    body = [layers.Dense(256), layers.BatchNormalization(), layers.ReLU(), layers.Dense(1024, "relu")]
    return keras.Sequential([keras.Input((64, 16)), *body, layers.GlobalAveragePooling1D(), layers.Dense(3)])
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("levers")
    (folder / "models.py").write_text(MODELS)
    return folder


def assert_same_variables(result, expected, tolerance):
    actual, wanted = stored(result.checkpoint), stored(expected.checkpoint)
    assert actual.keys() == wanted.keys()
    for name, value in wanted.items():
        np.testing.assert_allclose(actual[name], value, atol=tolerance, rtol=tolerance, err_msg=name)


def test_micro_batches_give_the_whole_batchs_update_also_across_a_resume(folder, tmp_path):
    """Every batch is the whole dataset. Its indices repeat, and the first gradients are clipped."""

    def train(accumulate, steps, logdir, xla=None, **options):
        flags = {"learning_rate": 0.05, "learning_rate_schedule": "polynomial:steps=4", "clip_norm": 0.3}
        request = ModelRequest(
            f"{folder}/models.py:text", optimizer="adamw", accumulate=accumulate, xla=xla, **flags
        )
        return train_model(request, batch_size=8, steps=steps, logdir=tmp_path / logdir, **options)

    whole = train(1, 4, "whole")
    planned, unplanned = train(4, 2, "split"), train(2, 4, "split", checkpoint_nodes="none")
    assert (planned.accumulate, planned.batch_size, unplanned.start_step) == (4, 8, 2)
    assert whole.plans[-1].transforms == []
    assert [(each.kind, each.micro_batches) for each in planned.plans[-1].transforms] == [("accumulation", 4)]
    assert json.loads((tmp_path / "split/plan.json").read_text())["transforms"][0]["kind"] == "accumulation"
    assert max(whole.gradient_norms) > 0.3
    for figures in ("losses", "gradient_norms", "learning_rates"):
        joined = getattr(planned, figures) + getattr(unplanned, figures)
        assert joined == pytest.approx(getattr(whole, figures), rel=1e-4)
    assert_same_variables(unplanned, whole, 1e-5)
    assert not any("Batch norm" in warning for warning in planned.warnings)
    compiled = train(2, 4, "compiled", xla=True)
    assert compiled.xla is True
    assert compiled.gradient_norms == pytest.approx(whole.gradient_norms, rel=1e-4)
    assert_same_variables(compiled, whole, 1e-5)


def test_an_overflow_in_one_micro_batch_skips_that_update_alone(folder, tmp_path):
    def train(count):
        flags = {"optimizer": "sgd", "precision": "mixed_float16", "accumulate": count}
        request = ModelRequest(f"{folder}/models.py:line", **flags)
        return train_model(request, batch_size=4, steps=5, logdir=tmp_path / str(count))

    whole, split = train(1), train(2)
    assert split.losses[0] == pytest.approx(split.losses[1])
    assert split.losses[-1] < 0.99 * split.losses[0]
    assert split.losses == pytest.approx(whole.losses, rel=1e-3)
    assert_same_variables(split, whole, 1e-3)


def test_clones_accumulate_under_a_saved_plan_and_its_limit(folder):
    """The weights and their sums are most of the peak."""
    flags = {"optimizer": "adam", "model_args": ("width=768",)}
    request = ModelRequest(f"{folder}/models.py:text", accumulate=2, **flags)
    whole = train_model(ModelRequest(request.source, **flags), batch_size=8, steps=3)
    model = "models.py:text", "--optimizer", "adam", "--model-arg", "width=768", "--batch-size", 8
    options = "--num-clones", 2, "--accumulate", 2, "--steps", 3, "--logdir", "clones", "--json"
    result = json.loads(memplan("train", *model, *options, "--memory-limit", "24MiB", cwd=folder).stdout)
    assert result["verified"] is True
    assert result["losses"] == pytest.approx(whole.losses, rel=1e-4)
    state_bytes = result["plans"][-1]["peak_bytes_by_category"]["optimizer_state"]
    assert state_bytes - whole.plans[-1].peak_bytes_by_category["optimizer_state"] >= 4 * 768 * 768

    plan = folder / "clones" / "plan.json"
    with pytest.raises(InputError, match="made for --accumulate 2, not 1"):
        train_model(ModelRequest(request.source, **flags), num_clones=2, plan=plan)


def test_workers_that_accumulate_hold_a_micro_batch_each(folder):
    request = ModelRequest(f"{folder}/models.py:text", optimizer="sgd", accumulate=2)
    result = analyze_model(request, batch_size=4000, num_workers=2)
    assert result.plans[0].peak_bytes_by_category["inputs"] == pytest.approx(1000 * (6 + 1) * 4, rel=0.01)


@pytest.mark.parametrize(
    ("flags", "options", "message"),
    [
        ({"accumulate": 5}, {"batch_size": 12}, "Use --batch-size 10 or 15, or --accumulate 4 or 6."),
        ({"accumulate": 9}, {"batch_size": 4}, "Use --batch-size 9, or --accumulate 4."),
        ({"accumulate": 4}, {"batch_size": 12, "num_clones": 2}, "8 or 16, or --accumulate 3 or 6."),
        ({"accumulate": 2}, {"per_device_batch_size": 3}, "Use --per-device-batch-size 2 or 4"),
        ({"accumulate": 3}, {}, "A batch size of 32 does not split"),
        ({"accumulate": 0}, {}, "--accumulate must be at least 1"),
        ({"accumulate": 2, "optimizer": "none"}, {}, "no gradients to add up"),
        ({"accumulate": 2}, {"num_ps_tasks": 1}, "Parameter servers apply"),
    ],
)
def test_what_cannot_be_split_is_refused_with_a_fix(folder, flags, options, message):
    with pytest.raises(InputError, match=message):
        suggest_plan(ModelRequest(f"{folder}/models.py:text", **flags), **options)


def test_where_nothing_fits_each_lever_has_its_own_peak_and_fits_as_shown(folder):
    request = partial(
        ModelRequest, f"{folder}/models.py:wide", loss="mse", optimizer="adam", xla=False, split=False
    )
    target = {"batch_size": 64, "budget": "20MiB", "device": "t4"}
    result = suggest_plan(request(), **target)
    levers = {lever.flags[0]: lever for lever in result.levers}
    assert result.fits is False
    assert [lever.flags[0] for lever in result.levers if lever.is_cheapest] == ["--accumulate"]
    assert list(levers) == ["--accumulate", "--precision", "--optimizer", "--num-clones"]
    assert all(lever.fits == (lever.required_bytes <= 20 * MIB) for lever in result.levers)
    for flag in ("--accumulate", "--precision", "--num-clones"):  # the optimizer's state is small here
        assert levers[flag].predicted_peak_bytes < result.plans[-1].predicted_peak_bytes
    assert (levers["--optimizer"].fits, levers["--num-clones"].fits) == (False, True)

    count = int(levers["--accumulate"].flags[1])
    followed = suggest_plan(request(accumulate=count), **target)
    assert (levers["--accumulate"].fits, followed.fits, followed.levers) == (True, True, [])
    assert any(f"Batch norm sees micro-batches of {64 // count}" in text for text in followed.warnings)
    fewer = analyze_model(request(accumulate=count // 2), checkpoint_nodes=["memory"], **target)
    assert fewer.plans[-1].tensor_peak_bytes > 20 * MIB

    text = io.StringIO()
    render(result, plain_console(text))
    assert f"add --accumulate {count}, though batch norm then sees smaller batches" in text.getvalue()
    assert "--precision mixed_float16" in text.getvalue()
    with pytest.raises(NoPlanFitsError, match=rf"With accumulation \(--accumulate {count}\) the peak is"):
        print_node_list(result, ReportFlags())


def test_levers_that_do_not_apply_are_left_out(folder):
    request = ModelRequest(
        f"{folder}/models.py:wide", loss="mse", optimizer="sgd", precision="mixed_float16", xla=False
    )
    result = suggest_plan(request, batch_size=1, budget="1.5MiB", device="t4")
    assert (result.fits, result.levers) == (False, [])


def test_levers_that_fit_only_together_are_named_as_a_set(folder):
    """Its weights take 8 MiB, Adam 16, and each example's tensors about 10."""
    request = partial(ModelRequest, f"{folder}/models.py:heavy", loss="mse", xla=False, split=False)
    target = {"batch_size": 8, "budget": "40MiB", "device": "cpu"}
    result = suggest_plan(request(optimizer="adam"), **target)
    assert not any(
        lever.fits for lever in result.levers if len(lever.flags) == 2 and "--num-clones" not in lever.flags
    )
    (cheapest,) = (lever for lever in result.levers if lever.is_cheapest)
    flags = dict(zip(cheapest.flags[::2], cheapest.flags[1::2], strict=True))
    assert flags.keys() == {"--accumulate", "--optimizer"}
    followed = request(optimizer=flags["--optimizer"], accumulate=int(flags["--accumulate"]))
    assert suggest_plan(followed, **target).fits
    assert following(result, [], [])[-len(cheapest.flags) - 2 : -2] == cheapest.flags


def test_the_verdict_comes_before_the_levers_and_a_spent_time_limit_skips_them(folder):
    class Recorder(Progress):
        def stage(self, description):
            events.append(description)

        answered = stage

    events = []
    request = ModelRequest(f"{folder}/models.py:wide", loss="mse", optimizer="adam", xla=False, split=False)
    options = {"batch_size": 64, "budget": "20MiB", "device": "t4", "time_limit_seconds": 1e-6}
    result = suggest_plan(request, progress=Recorder(), **options)
    assert events[-2].startswith("No plan fits 20.0 MiB. The lowest peak found is")
    assert result.levers == []
    assert any("time limit ended the search for other levers" in warning for warning in result.warnings)
