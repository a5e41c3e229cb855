"""Tests of `CorrectionMemory`, `OccupancyMemory` and `report_sufficiency`."""

import itertools

import numpy as np
import pytest
from hidden import BIT, DISPLAY, NUISANCE, SIGN

from playalike import CorrectionMemory, InputError, OccupancyMemory, report_sufficiency

PARTITION_CELL = 2 * BIT + SIGN


def enumerate_subsets(size):
    return np.array(list(itertools.product((False, True), repeat=size)))


def test_sensor_memory_needs_four_bits_for_eight_worlds():
    unions = enumerate_subsets(4)[:, PARTITION_CELL]
    signature_memory, occupancy_memory = (
        CorrectionMemory(BIT, unions),
        OccupancyMemory(BIT, PARTITION_CELL),
    )
    pairs = {
        (signature_memory.remember(candidates), occupancy_memory.remember(candidates))
        for candidates in enumerate_subsets(8)
    }
    assert (occupancy_memory.bits, signature_memory.count(), len(pairs)) == (4, 16, 16)
    assert len({signature_memory.targets(signature) for signature, _ in pairs}) == 4


@pytest.mark.parametrize(
    "memory", [CorrectionMemory(BIT, [SIGN == 0]), OccupancyMemory(BIT, PARTITION_CELL)]
)
def test_update_separates_equal_target_sets_after_calibration(memory):
    memory_states = [memory.remember(display == DISPLAY) for display in (0, 1)]
    assert [memory.targets(state) for state in memory_states] == [{0, 1}, {0, 1}]
    assert [memory.targets(memory.update(state, SIGN == 0)) for state in memory_states] == [
        {0},
        {1},
    ]


def test_update_rejects_event_until_it_is_admissible():
    first_world, second_world = np.eye(2, dtype=bool)
    for coarse_memory in (CorrectionMemory([0, 0], []), OccupancyMemory([0, 0], [0, 0])):
        assert coarse_memory.remember(first_world) == coarse_memory.remember(second_world)
        with pytest.raises(InputError, match="cannot be corrected"):
            coarse_memory.update(coarse_memory.remember(first_world), first_world)
    fine_memory = CorrectionMemory([0, 0], [first_world])
    assert [
        fine_memory.targets(fine_memory.update(fine_memory.remember(candidates), first_world))
        for candidates in (first_world, second_world)
    ] == [{0}, set()]


@pytest.mark.parametrize("seed", range(10))
def test_update_matches_intersection_of_candidate_sets(seed):
    rng = np.random.default_rng(seed)
    target, cell, events = (
        rng.integers(3, size=7),
        rng.integers(3, size=7),
        rng.random((3, 7)) < 0.7,
    )
    signature_memory = CorrectionMemory(target, events)
    assert signature_memory.count() == len(
        set(map(signature_memory.remember, enumerate_subsets(7)))
    )
    unions = (rng.random((3, 3)) < 0.7)[:, cell]
    for memory, admissible_events in (
        (signature_memory, events),
        (OccupancyMemory(target, cell), unions),
    ):
        is_candidate = rng.random(7) < 0.8
        state = memory.remember(is_candidate)
        for event in rng.choice(admissible_events, 4):
            is_candidate, state = is_candidate & event, memory.update(state, event)
            assert (state, memory.targets(state)) == (
                memory.remember(is_candidate),
                set(target[is_candidate]),
            )


def test_correction_memory_rejects_too_many_events_or_signatures():
    with pytest.raises(InputError, match="40 events have over 100,000 intersections"):
        CorrectionMemory(np.zeros(40), ~np.eye(40, dtype=bool))
    with pytest.raises(InputError, match=r"up to 2\^40 signatures"):
        CorrectionMemory(np.zeros(40), np.eye(40, dtype=bool)).count()


def test_report_without_independent_nuisance_is_sufficient():
    likelihoods = np.kron([[0.75, 0.25], [0.25, 0.75]], [0.3, 0.7])
    channel = np.eye(3)[[0, 0, 1, 1]]  # The last report has probability 0.
    sufficiency = report_sufficiency(likelihoods, channel)
    assert sufficiency
    np.testing.assert_allclose(sufficiency.kernel.sum(axis=1), 1)
    np.testing.assert_allclose(
        likelihoods[..., None] * channel, (likelihoods @ channel)[:, None] * sufficiency.kernel.T
    )


def test_marginals_are_insufficient_for_noisy_calibration():
    priors = np.array([BIT == SIGN, BIT != SIGN]) * (NUISANCE == 0) / 2
    likelihood_of_one = np.where(SIGN == 1, 0.75, 0.25)
    assert (
        (priors @ likelihood_of_one).tolist()
        == (priors @ BIT).tolist()
        == (priors @ SIGN).tolist()
        == [0.5, 0.5]
    )
    assert (priors * likelihood_of_one @ BIT / 0.5).tolist() == [0.75, 0.25]
    # The pair (BIT, SIGN) identifies which prior holds, and neither component alone does.
    for report_by_outcome in ([0, 0, 1, 1], [0, 1, 0, 1]):
        counterexample = report_sufficiency(
            priors[:, ::2], np.eye(2)[report_by_outcome]
        ).counterexample
        assert (sorted(counterexample.after_outcome), counterexample.after_report.tolist()) == (
            [0, 1],
            [0.5, 0.5],
        )


@pytest.mark.parametrize("seed", range(10))
def test_sufficiency_counterexample_is_valid_for_rare_outcomes(seed):
    rng = np.random.default_rng(seed)
    rare_likelihoods = 1e-14 * rng.random((3, 2))
    likelihoods, channel = (
        np.hstack([rare_likelihoods, 1 - rare_likelihoods.sum(axis=1, keepdims=True)]),
        np.eye(2)[[0, 0, 1]],
    )
    sufficiency = report_sufficiency(likelihoods, channel)
    counterexample = sufficiency.counterexample
    assert not sufficiency
    assert channel[counterexample.outcome, counterexample.report] == 1
    for likelihood, posterior in (
        (likelihoods[:, counterexample.outcome], counterexample.after_outcome),
        (likelihoods @ channel[:, counterexample.report], counterexample.after_report),
    ):
        np.testing.assert_allclose(
            posterior, counterexample.prior * likelihood / (counterexample.prior @ likelihood)
        )
    assert not np.allclose(counterexample.after_outcome, counterexample.after_report)
