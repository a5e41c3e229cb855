import itertools

import numpy as np
import pytest

from playalike.evaluation.sample_drift import estimate_sample_drift


def sample_chain(switch_probability, path_count, length, rng):
    return (rng.random((path_count, length)) < switch_probability).cumsum(axis=1) % 2


def compute_true_drift(first_probability, second_probability, length):
    switch_counts = np.array(list(itertools.product((0, 1), repeat=length))).sum(axis=1)
    return (
        np.abs(
            np.subtract(
                *(
                    p**switch_counts * (1 - p) ** (length - switch_counts)
                    for p in (first_probability, second_probability)
                )
            )
        ).sum()
        / 2
    )


@pytest.mark.parametrize(
    ("other_probability", "path_count"), [(0.3, 30), (0.3, 2000), (0.35, 2000), (0.6, 300)]
)
def test_interval_covers_true_drift(other_probability, path_count):
    rng, true_drift = np.random.default_rng(0), compute_true_drift(0.3, other_probability, 5)
    estimates = [
        estimate_sample_drift(
            sample_chain(0.3, path_count, 5, rng),
            sample_chain(other_probability, path_count, 5, rng),
            "sampled",
        )
        for _ in range(100)
    ]
    assert sum(estimate.low <= true_drift <= estimate.high for estimate in estimates) >= 95


def test_interval_is_narrow_when_paths_repeat():
    rng = np.random.default_rng(1)
    drift = estimate_sample_drift(
        sample_chain(0.3, 200_000, 5, rng), sample_chain(0.33, 200_000, 5, rng), "sampled"
    )
    assert drift.high - drift.low < 0.02
    assert drift.estimate == pytest.approx(compute_true_drift(0.3, 0.33, 5), abs=0.005)


def test_classifier_detects_switch_rate_change_when_paths_never_repeat():
    rng = np.random.default_rng(2)
    drift = estimate_sample_drift(
        sample_chain(0.4, 500, 60, rng), sample_chain(0.6, 500, 60, rng), "sampled"
    )
    assert 0.7 < drift.low < drift.high == 1
