"""What is said of tensors that the user saved, and of where their bad elements are."""

import numpy as np
import pytest

from tests.support.court import alarms
from tests.support.live import checked


def run(root, steps):
    for number, tensors in enumerate(steps):
        (root / f"step_{number}").mkdir()
        for name, values in tensors.items():
            np.save(root / f"step_{number}" / f"{name}.npy", np.asarray(values, np.float32))
    return checked(root).incidents


def spoilt(shape, value, *places):
    values = np.random.default_rng(0).random(shape)
    for place in places:
        values[place] = value
    return values


@pytest.mark.parametrize(
    "tensors",
    [
        {"scores": np.where(np.tri(4), 0.5, -np.inf)},
        {"scores": spoilt((2, 3, 5), -np.inf, np.s_[1, :, 3:])},
        {"mask": [[0, 0, -np.inf], [0, -np.inf, 0]]},
        {"logits": spoilt((3, 5), -np.inf, (1, 2)), "loss": 0.5},
    ],
)
def test_a_saved_mask_is_no_fault(tmp_path, tensors):
    assert [each.severity for each in run(tmp_path, [tensors] * 3)] == ["info"]


@pytest.mark.parametrize(
    "values", [spoilt((3, 5), -np.inf, (1, 2)), np.full((4, 4), -np.inf), np.where(np.tri(4), np.nan, -np.inf)]
)
def test_what_is_no_mask_is_a_warning_of_unknown_cause(tmp_path, values):
    (incident,) = run(tmp_path, [{"input": [1, 2], "scores": values}] * 2)
    assert (incident.severity, incident.cause) == ("warning", "unknown")


def test_a_mask_hides_no_later_nan(tmp_path):
    masked = np.where(np.tri(4), 0.5, -np.inf)
    found = run(tmp_path, [{"scores": masked}, {"scores": masked * np.where(np.eye(4), np.nan, 1)}])
    assert [each.iteration for each in alarms(found)] == [1]


@pytest.mark.parametrize(("bad", "severity"), [([2, 3], "warning"), ([2, 4, 6], "warning"), ([2, 3, 4], "critical")])
def test_a_loss_is_critical_after_three_bad_steps_in_a_row(tmp_path, bad, severity):
    (incident,) = run(tmp_path, [{"loss": np.nan if step in bad else 1} for step in range(8)])
    assert (incident.severity, incident.last_good_iteration, incident.recovered_iteration) == (severity, 1, bad[-1] + 1)


@pytest.mark.parametrize(
    ("values", "location"),
    [
        (spoilt((8, 5), np.nan, (6, 2)), "In row 6 of 8; in column 2 of 5 (counting from 0)."),
        (spoilt((8, 5), np.inf, 1, 3).T, "In columns 1, 3 of 8 (counting from 0)."),
        (spoilt(20, np.nan, np.s_[::2]), "In elements 0, 2, 4, 6, 8, 10 and 4 more of 20 (counting from 0)."),
        (np.array([[np.nan, -np.inf], [1, -np.inf]]), "In row 0 of 2; in column 0 of 2 (counting from 0)."),
        (np.full((2, 3), np.inf), "All over the tensor."),
        (np.nan, None),
    ],
)
def test_an_incident_says_where_the_bad_elements_are(tmp_path, values, location):
    assert [each.location for each in run(tmp_path, [{"hidden": values}])] == [location]
