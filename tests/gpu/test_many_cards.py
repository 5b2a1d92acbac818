"""Sharded optimizers, NCCL between workers, and split models."""

import json
from pathlib import Path

import pytest
from processes import forked_python, memplan

pytestmark = pytest.mark.slow

SPLIT_MODEL = Path(__file__).parents[1] / "support" / "split_model.py"
GPT = "gpt", "--model-arg", "layers=1", "--model-arg", "width=512", "--optimizer", "adam", "--device", "t4"


def check_split(done, kind):
    assert done.returncode == 0, done.stderr[-3000:]
    found = json.loads(done.stdout.splitlines()[-1])
    split, devices = found["split"], [f"{kind}:0", f"{kind}:1"]
    assert list(split["plan"]["peak_bytes_by_device"]) == devices
    assert (
        max(split["plan"]["peak_bytes_by_device"].values())
        < 1.02 * found["one"]["plan"]["predicted_peak_bytes"]
    )
    assert [each["device"] for each in split["measurements"]] == devices
    assert [abs(each["point_error"]) < 0.02 for each in split["measurements"]] == [True, True]
    return found


def test_each_card_of_a_split_model_is_planned_and_verified(card, tmp_path):
    check_split(card.python(SPLIT_MODEL, "GPU", cwd=tmp_path, cards=2), "GPU")


SPLIT_SCRIPT = """
import keras, numpy as np, tensorflow as tf

class Placed(keras.layers.Dense):
    def call(self, x):
        with tf.device(f"GPU:{int(self.name[-1]) // 2}"):
            return super().call(x)

model = keras.Sequential([keras.Input((256,)), *(Placed(256, "gelu", name=f"part{at}") for at in range(4))])
model.compile("adam", "mse", jit_compile=False)
model.fit(*[np.zeros((2048, 256), "f")] * 2, batch_size=2048)
"""


def test_a_split_script_is_planned_for_absent_cards_or_says_how(tmp_path):
    (tmp_path / "split.py").write_text(SPLIT_SCRIPT)
    one, two = (
        json.loads(
            memplan(
                "analyze", "split.py", "--device", "t4", "--no-xla", "--json", *flags, cwd=tmp_path
            ).stdout
        )
        for flags in ((), ("--num-clones", 2))
    )
    assert any("pass --num-clones 2" in warning for warning in one["warnings"])
    peaks_bytes = two["plans"][0]["peak_bytes_by_device"].values()
    assert len(peaks_bytes) == 2
    assert max(peaks_bytes) < one["plans"][0]["predicted_peak_bytes"]


def test_a_model_that_is_split_over_cpus_trains_as_on_one(tmp_path):
    found = check_split(forked_python(SPLIT_MODEL, "CPU", cwd=tmp_path), "CPU")
    assert found["split"]["loss"] == pytest.approx(found["one"]["loss"], rel=1e-6)


@pytest.mark.every_version
def test_sharded_workers_use_nccl_and_peak_as_predicted(dry_card, tmp_path):
    """A ring's chunks, which NCCL does not take, would raise the peak."""
    flags = "--num-workers", 2, "--batch-size", 2, "--shard-optimizer", "--budget", "min", "--rehearse"
    result = dry_card.result("train", *GPT, *flags, "--steps", 3, cwd=tmp_path)
    assert [abs(each["point_error"]) < 0.01 for each in result["measurements"]] == [True, True]
    by_category = result["plans"][-1]["peak_bytes_by_category"]
    assert by_category["optimizer_state"] == pytest.approx(by_category["weights"], rel=0.01)
