"""Tests of instruments, their quotients, and the error bounds of approximate quotients."""

import hidden
import numpy as np
import oracles
import pytest
from hidden import BIT, DISPLAY, NUISANCE, SIGN

from playalike import HistoryBound, InputError, Instrument, quotient, refine, witness


@pytest.mark.parametrize("seed", range(3))
def test_filter_matches_enumeration(seed):
    model = hidden.draw_instrument(np.random.default_rng(seed))
    actions, reports = [0, 1, 1], [1, 0, 1]
    distribution = hidden.enumerate_histories(
        model, range(3), 3, lambda history: np.eye(2)[actions[len(history)]]
    )
    weights = np.zeros(3)
    for (states, history), probability in distribution.items():
        weights[states[-1]] += probability * (history == tuple(zip(actions, reports, strict=True)))
    beliefs = model.filter(actions, reports)
    np.testing.assert_allclose(beliefs[-1], weights / weights.sum())
    assert model.log_likelihood(actions, reports) == pytest.approx(np.log(weights.sum()))
    np.testing.assert_allclose(model.update(beliefs[1], 1, 0), beliefs[2])
    assert model.predict(model.start, 0)[1] == pytest.approx(np.exp(model.log_likelihood([0], [1])))


def test_filter_rejects_impossible_report():
    model = Instrument.from_tables(np.eye(2)[:, None], np.eye(2), [0.5, 0.5])
    assert model.log_likelihood([0, 0, 0], [0, 1, 1]) == -np.inf
    with pytest.raises(InputError, match=r"reports\[1\] is impossible"):
        model.filter([0, 0], [0, 1])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda model: Instrument(2 * hidden.densify_instrument(model), model.start),
            "state 0, action 0 sums to 2",
        ),
        (
            lambda model: Instrument(hidden.densify_instrument(model), [0.5, 0.5]),
            r"shape \(3, 2, 2, 3\)",
        ),
        (
            lambda model: Instrument(model.joint, model.start, actions=["a", "a"]),
            "1 distinct names",
        ),
        (
            lambda model: Instrument.from_tables(np.eye(2)[:, None], np.eye(3), [1, 0]),
            "observations",
        ),
        (lambda model: model.predict(model.start, -1), "no action -1"),
        (lambda model: model.filter([0, 1], [0]), "2 actions and 1 reports"),
        (lambda model: model.update([1, 1, 0], 0, 0), "belief sums to 2"),
    ],
)
def test_instrument_rejects_invalid_arguments(call, message):
    with pytest.raises(InputError, match=message):
        call(hidden.draw_instrument(np.random.default_rng(0)))


def test_refine_splits_sensor_by_calibration_and_ignores_nuisance():
    flip_transitions = np.eye(8)[4 * (1 - BIT) + 2 * SIGN + NUISANCE][:, None]
    calibration = np.where(SIGN[:, None] == [0, 1], 0.75, 0.25)
    assert refine(flip_transitions, DISPLAY).n_blocks == 2
    blocks = refine(flip_transitions, DISPLAY, likelihoods=calibration).blocks
    assert blocks.tolist() == (2 * BIT + SIGN).tolist()
    assert witness(flip_transitions, blocks, likelihoods=calibration) is None
    counterexample = witness(flip_transitions, DISPLAY, likelihoods=calibration)
    assert (sorted(counterexample.chances), counterexample.action) == ([0.25, 0.75], None)
    assert quotient(flip_transitions, blocks).toarray().tolist() == np.eye(4)[[2, 3, 0, 1]].tolist()


def test_refine_tolerates_rounding_error_in_likelihoods():
    refinement = refine(np.eye(3)[:, None], [0, 0, 0], likelihoods=[[0.1 + 0.2], [0.3], [0.4]])
    assert refinement.blocks.tolist() == [0, 0, 1]
    assert 0 < refinement.defect < 1e-15


def test_lumpable_marginals_do_not_imply_lumpable_instrument():
    joint = np.zeros((3, 1, 2, 3))
    joint[0, 0, [0, 1], [0, 2]] = joint[1, 0, [1, 0], [0, 2]] = joint[2, 0, :, 2] = 0.5
    model, labels = Instrument(joint, [0.5, 0.5, 0]), ["zero", "zero", "one"]
    assert witness(joint.sum(axis=2), labels, likelihoods=joint.sum(axis=(1, 3))) is None
    assert [model.update(belief, 0, 1)[2] for belief in np.eye(3)[:2]] == [1, 0]
    counterexample = witness(model, labels)
    assert (counterexample.states, sorted(counterexample.chances)) == ((0, 1), [0, 0.5])
    assert refine(model, labels).n_blocks == 3
    with pytest.raises(InputError, match="States 0 and 1 share a label"):
        quotient(model, labels)


def test_equal_posteriors_do_not_imply_equal_report_distributions():
    coins = [
        Instrument.from_tables(np.eye(2)[:, None], [[1 - p, p]] * 2, [0.3, 0.7])
        for p in (0.25, 0.75)
    ]
    np.testing.assert_allclose(*(coin.update(coin.start, 0, 1) for coin in coins))
    assert HistoryBound.between(coins[0], [0, 1], coins[1], 1).whole == pytest.approx(0.5)


def duplicate_states(coarse, rng):
    """Split each state in two, with a random split of each entry of the joint kernel."""
    joint = hidden.densify_instrument(coarse).repeat(2, axis=0)
    split_probabilities = rng.dirichlet([1, 1], joint.shape)
    start = coarse.start.repeat(2) / 2
    return Instrument((joint[..., None] * split_probabilities).reshape(*joint.shape[:3], -1), start)


@pytest.mark.parametrize("seed", range(4))
def test_quotient_preserves_history_distribution_under_feedback(seed):
    rng = np.random.default_rng(seed)
    planted = hidden.draw_instrument(rng)
    fine = duplicate_states(planted, rng)
    blocks = refine(fine, np.zeros(6)).blocks
    assert blocks.tolist() == [0, 0, 1, 1, 2, 2]
    coarse = quotient(fine, blocks)
    np.testing.assert_allclose(
        hidden.densify_instrument(coarse), hidden.densify_instrument(planted), atol=1e-14
    )
    distributions = (
        hidden.enumerate_histories(*labeled_model, 2, hidden.follow_last_report)
        for labeled_model in ((fine, blocks), (coarse, range(3)))
    )
    assert hidden.compute_total_variation(*distributions) < 1e-13


@pytest.mark.parametrize("seed", range(20))
def test_refine_matches_integer_oracle_and_witness_is_valid(seed):
    rng = np.random.default_rng(seed)
    counts = rng.multinomial(2, np.repeat([0.4, 0.1], 5) / 2.5, (5, 1)).reshape(5, 1, 2, 5)
    model, labels = Instrument(counts / 2, np.full(5, 0.2)), rng.integers(2, size=5)
    blocks = refine(model, labels).blocks
    assert blocks.tolist() == oracles.refine_labels(counts[:, 0].tolist(), labels.tolist())
    assert witness(model, blocks) is None
    if counterexample := witness(model, labels):
        probabilities = (
            counts[list(counterexample.states), counterexample.action, counterexample.report]
            @ (labels == counterexample.target)
            / 2
        )
        assert probabilities.tolist() == list(counterexample.chances)
        assert labels[counterexample.states[0]] == labels[counterexample.states[1]]
    assert (counterexample is None) == (len(set(blocks)) == len(set(labels)))


@pytest.mark.parametrize("seed", range(4))
def test_history_bound_holds_for_histories_and_posteriors(seed):
    rng, labels = np.random.default_rng(seed), [0, 0, 1, 1]
    coarse, noise = hidden.draw_instrument(rng, 2), hidden.draw_instrument(rng, 4)
    lumpable = duplicate_states(coarse, rng)
    fine = Instrument(
        0.95 * lumpable.joint + 0.05 * noise.joint, 0.95 * lumpable.start + 0.05 * noise.start
    )
    bound = HistoryBound.between(fine, labels, coarse, 2)
    distributions = [
        hidden.enumerate_histories(*labeled_model, 2, hidden.follow_last_report)
        for labeled_model in ((fine, labels), (coarse, [0, 1]))
    ]
    assert 0 < hidden.compute_total_variation(*distributions) <= bound.whole <= 0.15
    for event in {history for _, history in distributions[0]}:
        final_weights = np.array(
            [
                [
                    sum(
                        p
                        for (path, history), p in distribution.items()
                        if (path[-1], history) == (label, event)
                    )
                    for label in (0, 1)
                ]
                for distribution in distributions
            ]
        )
        probabilities = final_weights.sum(axis=1)
        assert np.ptp(final_weights[:, 0] / probabilities) <= bound.after(*probabilities)


def test_posterior_bound_is_tight_after_rare_report():
    def make_model(state_after_rare_report):
        joint = np.zeros((2, 1, 2, 2))
        joint[:, 0, 0, 0], joint[:, 0, 1, state_after_rare_report] = 0.999, 0.001
        return Instrument(joint, [1, 0])

    bound = HistoryBound.between(make_model(0), [0, 1], make_model(1), 1)
    assert bound.whole == pytest.approx(0.001)
    assert bound.after(0.001) == pytest.approx(1) == make_model(1).update([1, 0], 0, 1)[1]
    assert HistoryBound(0.5, [0.4, 0.4]).whole == 1
    with pytest.raises(InputError, match="impossible"):
        bound.after(0)
