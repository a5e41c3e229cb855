"""The contract of a model family: any that implements the protocols gets a true certificate."""

from dataclasses import dataclass

import numpy as np
import polars as pl
import pytest
from scipy import stats

from playalike.data.dataset import read_dataset
from playalike.data.style import read_style
from playalike.evaluation.certificate import Certificate
from playalike.evaluation.certification import certify_cross_fit
from playalike.evaluation.family_cross_fit import FamilyCrossFit
from playalike.tabular.cross_fit import TabularCrossFit
from playalike.tabular.deployment import build_agent


def build_features(dataset):
    return np.column_stack([np.ones(len(dataset)), dataset.read_numeric_column("wind")])


@dataclass
class LinearSoftmax:
    """A policy, and a critic, that are linear in an unbinned measurement."""

    weights: np.ndarray

    def predict_action_values(self, dataset):
        return build_features(dataset) @ self.weights

    def predict_probabilities(self, dataset):
        weights = np.exp(self.predict_action_values(dataset)) * dataset.mark_legal_actions()
        return weights / weights.sum(axis=1, keepdims=True)


@dataclass
class LinearFamily:
    """A toy family, which is also its own fitted model. Its critic ignores later rewards."""

    behavior_policy: LinearSoftmax = None
    reward_weights: np.ndarray = None

    def fit_model(self, training_set, player, rng):
        features, masks = (
            build_features(training_set),
            np.eye(2, dtype=bool)[:, training_set.action],
        )
        weights = [np.linalg.lstsq(features[mask], training_set.reward[mask])[0] for mask in masks]
        clone = LinearSoftmax(np.array([np.log(masks.mean(axis=1)), [0, 0]]))
        return LinearFamily(clone, np.transpose(weights))

    def improve_policy(self, drift_budget, rng):
        return LinearSoftmax(self.behavior_policy.weights + 3 * self.reward_weights)

    def fit_critic(self, policy):
        return LinearSoftmax(self.reward_weights)


STEP_COUNT = 3
COLUMNS = {
    "episode": "episode",
    "state": "wind",
    "action": "aim",
    "reward": "reward",
    "terminated": "done",
}
STYLE = read_style(
    {"columns": COLUMNS, "style": {"situation": [], "intent": "aim"}, "bins": {"wind": [0]}}
)
CROSS_FITS = {
    "linear": lambda dataset, seed: FamilyCrossFit.from_dataset(LinearFamily(), dataset, 0, seed),
    "tabular": lambda dataset, seed: TabularCrossFit.from_dataset(dataset, 0, seed),
}


def simulate_dataset(seed, slope, confounding=0.0, episode_count=1500):
    """Aim 1 earns `slope` times the wind more. Good form raises both its use and the reward."""
    rng, row = np.random.default_rng(seed), np.arange(STEP_COUNT * episode_count)
    wind, form = rng.normal(size=len(row)), rng.integers(2, size=len(row))
    aim = (rng.random(len(row)) < 0.4 + confounding * form) * 1
    reward = slope * wind * aim + 4 * confounding * form + rng.normal(size=len(row))
    columns = {"wind": wind, "form": form, "aim": aim, "reward": reward}
    is_last = row % STEP_COUNT == STEP_COUNT - 1
    return read_dataset(
        pl.DataFrame(columns | {"episode": row // STEP_COUNT, "done": is_last}), STYLE
    )


def compute_true_metrics(cross_fit, candidate, slope):
    """Return the gain, and the drift of three independent aims, on fresh winds."""
    fresh = simulate_dataset(999, slope, episode_count=10_000)
    wind = fresh.read_numeric_column("wind")
    if isinstance(cross_fit, TabularCrossFit):
        agent = build_agent(cross_fit, candidate.evidence.full_data.policy)
        probability = np.where(wind < 0, agent.probabilities(-1)["1"], agent.probabilities(1)["1"])
    else:
        probability = candidate.predict_probabilities(fresh)[:, 1]
    clone, counts = cross_fit.dataset.action.mean(), np.arange(STEP_COUNT + 1)
    distributions = [stats.binom.pmf(counts, STEP_COUNT, p) for p in (clone, probability.mean())]
    gain = STEP_COUNT * slope * np.mean((probability - probability.mean()) * wind)
    return gain, np.abs(np.subtract(*distributions)).sum() / 2


@pytest.mark.parametrize("family", CROSS_FITS)
def test_a_family_gets_a_true_certificate(family):
    cross_fit = CROSS_FITS[family](simulate_dataset(0, slope=1), 0)
    certification = certify_cross_fit(cross_fit, 0.1)
    certificate = certification.certificate
    gain, drift = compute_true_metrics(cross_fit, certification.candidate, slope=1)
    assert certificate.verdict == "improved"
    assert 0.2 < certificate.gain.low <= gain <= certificate.gain.high
    assert drift <= certificate.max_drift <= 0.1
    assert Certificate.model_validate_json(certificate.to_json()) == certificate


@pytest.mark.parametrize("family", CROSS_FITS)
def test_a_family_is_not_credited_with_a_confounded_gain(family):
    cross_fit = CROSS_FITS[family](simulate_dataset(0, slope=0, confounding=0.4), 0)
    certificate = certify_cross_fit(cross_fit, 0.5).certificate
    assert certificate.verdict == "unchanged"
    assert 'the column "form"' in certificate.reason


@pytest.mark.parametrize("slope", [0, 0.5])
def test_the_model_free_certificate_has_its_stated_error_rates(slope):
    miss_count = false_count = excess_count = 0
    for seed in range(30):
        cross_fit = CROSS_FITS["linear"](simulate_dataset(seed, slope, episode_count=500), seed)
        certification = certify_cross_fit(cross_fit, 0.1)
        metrics = certification.certificate.candidate or certification.certificate
        gain, drift = compute_true_metrics(cross_fit, certification.candidate, slope)
        miss_count += not metrics.gain.low <= gain <= metrics.gain.high
        false_count += certification.certificate.verdict == "improved" and gain <= 0
        excess_count += drift > 0.1
    assert max(miss_count, false_count, excess_count) <= 3


def test_a_family_never_receives_a_held_out_row():
    training_winds = []

    class RecordingFamily(LinearFamily):
        def fit_model(self, training_set, player, rng):
            training_winds.append(training_set.read_numeric_column("wind"))
            return super().fit_model(training_set, player, rng)

    cross_fit = FamilyCrossFit.from_dataset(RecordingFamily(), simulate_dataset(0, 1), 0, 0)
    wind, fold = (
        cross_fit.dataset.read_numeric_column("wind"),
        cross_fit.folds.fold[cross_fit.folds.unit],
    )
    for index, training_wind in enumerate(training_winds):
        assert training_wind.tolist() == wind[fold != index].tolist()
    assert len(training_winds) == 5
