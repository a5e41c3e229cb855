import hidden
import numpy as np
import polars as pl
import pytest

from playalike import PSR, InputError, Instrument, learn_psr, read_pomdp

# (without observed rewards, with observed rewards)
EXPECTED_RANKS = {
    "4x4": (16, 16),
    "network": (7, 7),
    "hallway.original": (57, 57),
    "loadunload": (5, 10),
    "heavenhell": (17, 18),
}


def compute_max_prediction_error(model, psr, step_count, rng):
    belief, state, max_error = model.start, psr.start, 0
    for _ in range(step_count):
        action = rng.integers(len(model.actions))
        probabilities = model.predict(belief, action)
        max_error = max(max_error, np.abs(probabilities - psr.predict(state, action)).max())
        report = model.reports[rng.choice(len(probabilities), p=probabilities)]
        belief, state = model.update(belief, action, report), psr.update(state, action, report)
    return max_error


@pytest.mark.parametrize("rewards", [False, True])
@pytest.mark.parametrize("name", EXPECTED_RANKS)
def test_psr_of_classic_model_has_expected_rank_and_matches_filter(pomdps, name, rewards):
    model = read_pomdp(pomdps / f"{name}.pomdp", rewards_observed=rewards)
    psr = PSR.from_instrument(model)
    assert psr.rank == EXPECTED_RANKS[name][rewards]
    assert compute_max_prediction_error(model, psr, 500, np.random.default_rng(0)) < 1e-9


@pytest.mark.parametrize("seed", range(5))
def test_psr_state_equals_core_test_probabilities(seed):
    rng = np.random.default_rng(seed)
    latent_joint = hidden.densify_instrument(hidden.draw_instrument(rng, 4))
    # Six states that are mixtures of four latent states give rank 4.
    to_latent, from_latent = rng.dirichlet(np.ones(4), 6), rng.dirichlet(np.ones(6), 4)
    model = Instrument(
        np.einsum("si,iaoj,jt->saot", to_latent, latent_joint, from_latent), np.eye(6)[0]
    )
    psr = PSR.from_instrument(model)
    assert psr.rank == 4
    belief, state = (predictor.filter([0, 1], [1, 1])[-1] for predictor in (model, psr))
    expected = [
        np.exp(model.log_likelihood([a for a, _ in test], [o for _, o in test], belief))
        for test in psr.tests
    ]
    np.testing.assert_allclose(state, expected, rtol=1e-8)


def test_psr_filter_rejects_impossible_report():
    psr = PSR.from_instrument(Instrument.from_tables(np.eye(2)[:, None], np.eye(2), [0.5, 0.5]))
    with pytest.raises(InputError, match=r"reports\[1\] is impossible"):
        psr.filter([0, 0], [0, 1])


def make_noisy_bit_instrument():
    """Action 0 usually preserves a hidden bit, and action 1 usually flips it. Reports are noisy."""
    noisy_identity = np.array([[0.95, 0.05], [0.05, 0.95]])
    return Instrument.from_tables(
        np.stack([noisy_identity, 1 - noisy_identity], axis=1), [[0.8, 0.2], [0.2, 0.8]], [0.9, 0.1]
    )


def compute_mean_prediction_error(psr, model, rng):
    errors = []
    for episode in hidden.simulate_logs(model, 30, 12, rng).partition_by("run"):
        actions, reports = episode["did"][:-1].to_list(), episode["seen"][1:].to_list()
        belief = model.filter(actions, reports)[-1]
        state = psr.filter([None, *map(str, actions)], map(str, [0, *reports]))[-1]
        errors += [abs(psr.predict(state, str(a))[0] - model.predict(belief, a)[0]) for a in (0, 1)]
    return np.mean(errors)


def test_learn_psr_converges_to_filter_predictions():
    rng, model = np.random.default_rng(0), make_noisy_bit_instrument()
    small_sample_psr, large_sample_psr = (
        learn_psr(hidden.simulate_logs(model, episode_count, 20, rng), hidden.STYLE)
        for episode_count in (300, 10_000)
    )
    assert large_sample_psr.rank == 3  # two hidden states, and the state before the first report
    assert (
        compute_mean_prediction_error(large_sample_psr, model, rng)
        < 0.015
        < compute_mean_prediction_error(small_sample_psr, model, rng)
        < 0.15
    )


def test_learn_psr_predicts_termination_and_rejects_excessive_rank():
    rng = np.random.default_rng(0)
    logs = pl.DataFrame(
        {"seen": rng.integers(2, size=40_000), "did": 0, "paid": 0, "luck": rng.random(40_000)}
    )
    logs = logs.with_columns(over=pl.col("luck") < 0.1 + 0.4 * pl.col("seen"))
    logs = logs.with_columns(run=pl.col("over").shift(fill_value=False).cum_sum())
    style = hidden.STYLE | {"columns": hidden.STYLE["columns"] | {"terminated": "over"}}
    psr = learn_psr(logs, style)
    states = psr.filter([None, "0"], ["0", "1"])
    assert psr.reports[-1] == "(end)"
    assert [psr.predict(state, "0")[-1] for state in states[1:]] == pytest.approx(
        [0.1, 0.5], abs=0.02
    )
    with pytest.raises(InputError, match="rank is 500; expected at most"):
        learn_psr(logs, style, rank=500)
