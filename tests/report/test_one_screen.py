"""The short report, and advice that stays within the card."""

import pytest
from test_report import analysis, failure, plan, rendered, result, suggestion, training

from memplan.cli.next_command import following
from memplan.report.assumptions import split_warnings
from memplan.result import Lever
from memplan.sizes import MIB

ASSUMPTIONS = {
    "No optimizer was given; assumed adam. Pass --optimizer to choose another.": "adam",
    "Assumed the input shape 224,224,3. Pass --input-shape to choose another.": "the input shape 224,224,3",
    "Assumed that the dataset is batched; --input-shape settles it.": "that the dataset is batched",
    "The output 'a.b' has no activation; assumed that mse gets logits.": "that mse gets logits",
}
ARGUMENTS = ["model.keras", "--batch-size", "16"]
CARD = {"device": "t4", "card_bytes": 505 * MIB, "card_note": "t4 offers 505.0 MiB of more."}


@pytest.mark.parametrize("make", [analysis, suggestion, failure, training])
def test_a_report_is_one_screen_with_its_assumptions_on_one_line(make):
    shown = make(warnings=[*ASSUMPTIONS, "A loop is not counted."])
    text = rendered(shown, details=False)
    assert len(rendered(shown, terminal=True, details=False).splitlines()) <= 24
    assert f"Assumed: {'; '.join(ASSUMPTIONS.values())}.\n" in text
    assert "warning: A loop is not counted." in text
    assert all(warning in rendered(shown) and warning not in text for warning in ASSUMPTIONS)


def test_the_short_report_says_what_holds_the_peak_and_what_the_plan_does():
    found = plan("full plan", 500, 0.12, rerun_ops=7, checkpoint_nodes=["a", "b"])
    text = rendered(result("suggest", found), details=False)
    assert (
        "At the peak: activations 400.0 MiB, optimizer state 100.0 MiB.\nBy layer: conv1_bn 50.0 MiB." in text
    )
    assert "The plan: it keeps 2 tensors for the backward pass, and reruns 7 ops." in text


def test_other_warnings_are_no_assumptions():
    warnings = ["Micro-batches assume that the loss is a mean.", "Took x as the output."]
    assert split_warnings(warnings) == ([], warnings)


def test_a_plan_on_a_cpu_costs_time_though_it_reruns_nothing():
    text = rendered(result("suggest", plan("full plan", 500, pinning_overhead=0.09)), details=False)
    assert "for about 9.0% more step time" in text
    assert "Nothing is rerun" in text


def test_no_budget_above_the_card_is_advised():
    refusal = failure(budget_bytes=505 * MIB, **CARD)
    text = rendered(refusal, details=False)
    assert "--budget" not in text
    assert CARD["card_note"] in text
    assert (
        " ".join(following(refusal, ARGUMENTS, [])) == "memplan suggest model.keras --max-batch -o plan.json"
    )
    assert "Try --budget 610MiB" in rendered(failure(**CARD | {"card_bytes": 610 * MIB}), details=False)


def test_a_plan_within_a_budget_above_the_card_does_not_fit_and_is_not_trained():
    shown = suggestion(**CARD)
    assert rendered(shown, details=False).startswith(
        "Too large for the card: this plan needs 510.0 MiB, and t4 offers"
    )
    assert following(shown, ARGUMENTS, [("--budget", "520MiB")]) == [
        "memplan",
        "suggest",
        *ARGUMENTS,
        "-o",
        "plan.json",
    ]


def test_the_cheapest_set_is_offered_and_followed():
    figures = {"predicted_peak_bytes": MIB, "required_bytes": MIB, "compute_overhead": 0, "fits": True}
    flags = ["--accumulate", "2", "--precision", "mixed_float16"]
    levers = [
        Lever(name="lighter optimizer", flags=["--optimizer", "sgd"], **figures),
        Lever(name="accumulation, mixed precision", flags=flags, is_cheapest=True, **figures),
    ]
    refusal = failure(levers=levers)
    assert f"The cheapest way to fit this batch size: add {' '.join(flags)}." in rendered(
        refusal, details=False
    )
    assert following(refusal, ARGUMENTS, [])[-6:-2] == flags


def test_a_batch_that_alone_exceeds_the_budget_is_not_taken_for_weights():
    lowest = plan("full plan", 700, peak_bytes_by_category={"inputs": 600 * MIB, "weights": 100 * MIB})
    text = rendered(result("suggest", lowest, fits=False, resident_bytes=700 * MIB), details=False)
    assert "100.0 MiB stays between steps" in text
    assert "a smaller --batch-size" in text
