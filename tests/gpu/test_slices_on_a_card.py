"""A plan with slices runs on a card under a hard limit that the whole logits exceed."""

import pytest
import wide_head

from memplan import ModelRequest, train_model

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("dry_card")]


@pytest.mark.parametrize("xla", [pytest.param(False, marks=pytest.mark.every_version), True])
def test_slices_are_rehearsed_under_a_hard_limit(xla):
    request = ModelRequest(f"{wide_head.__file__}:build", xla=xla)
    flags = {"device": "t4", "rehearse": True, "memory_limit": "30MiB", "steps": 2}
    result = train_model(request, batch_size=wide_head.ROWS, **flags)
    (peak,) = result.measurements
    assert peak.measured_peak_bytes == pytest.approx(peak.predicted_peak_bytes, rel=0.02)
    assert [each.kind for each in result.plans[-1].transforms] == ["slices"]
