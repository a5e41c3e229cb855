"""Conditional independence tests of the history, or of a covariate, given the state.

N is the number of held-out steps, and n the number of those that are sampled for the tests.
"""

from dataclasses import dataclass

import numpy as np
from scipy import special

from playalike.core.arrays import (
    Floats,
    Ints,
    Mask,
    compute_run_offsets,
    divide_or_zero,
    factorize_columns,
)
from playalike.core.parallel import map_in_threads
from playalike.evaluation.inputs import HeldOutSteps
from playalike.evaluation.prequential import center_on_earlier_units, score_feature

# The level is low because one certificate runs many tests, and a false positive can change its
# verdict.
_SIGNIFICANCE_LEVEL = 0.001
_MAX_SAMPLE_SIZE = 200_000
_MAX_UNIT_LENGTH = 50
_MAX_CLASSES = 16
_MAX_LAG, _MAX_CATEGORICAL_LAG = 20, 3
_SUM_WINDOWS = (1, 2, 4, 8, 16, 32)
_QUANTILES = (0.02, 0.2, 0.4, 0.6, 0.8, 0.98)
# A smaller effect is rounding error, or an artifact of smoothing in a deterministic game.
_MIN_EFFECT = 1e-4

# Maps (feature name, number of past steps that it depends on) to the feature's (n,) codes.
type Features = dict[tuple[str, int], Ints]


@dataclass(frozen=True)
class Dependence:
    """The result of testing a set of features for dependence with one outcome.

    Attributes:
        feature: the name of the strongest feature.
        p_value: Bonferroni-corrected over all features and contexts.
        effect: a fraction of variance for a numeric outcome, or nats per step for a label.
        max_lag: the largest number of past steps that a significant feature depends on.
    """

    feature: str
    p_value: float
    effect: float
    max_lag: int = 0

    @property
    def is_significant(self) -> bool:
        """Whether the p-value is below the significance level and the effect is not negligible."""
        return self.p_value < _SIGNIFICANCE_LEVEL and self.effect > _MIN_EFFECT


class DependenceTests:
    """Prequential tests on a random sample of units: episodes, or blocks of long episodes."""

    def __init__(self, steps: HeldOutSteps, clone_errors: Floats, advantages: Floats) -> None:
        """Sample the steps, and build features of their histories.

        `clone_errors` and `advantages`, shape (N,), are the TD errors and advantages under one
        critic of the clone.
        """
        unit = np.cumsum(steps.history_length % _MAX_UNIT_LENGTH == 0) - 1
        unit_rank = np.random.default_rng(0).permutation(unit[-1] + 1)[unit]
        # Up to half of the sample size is reserved for the target player.
        quotas = _MAX_SAMPLE_SIZE / np.array(
            [1 + (~steps.is_target).sum(), 1 + steps.is_target.sum()]
        )
        sampling_fraction = np.maximum(quotas / 2, _MAX_SAMPLE_SIZE / len(steps))[
            steps.is_target * 1
        ]
        rows = np.flatnonzero(unit_rank < sampling_fraction * (unit[-1] + 1))
        self._rows = rows = rows[np.argsort(unit_rank[rows], kind="stable")]
        self._steps, self._unit = steps, unit_rank[rows]
        self._state, self._action = (
            factorize_columns(steps.state[rows]),
            factorize_columns(steps.action[rows]),
        )
        self._state_action = factorize_columns(self._state, self._action)
        self._value_scale = float(np.mean((clone_errors + advantages)[rows] ** 2))
        self._recent_features = self._build_lag_features(range(1, _MAX_CATEGORICAL_LAG + 1))
        self._recent_features |= self._build_summary_features(clone_errors, advantages)
        self._history_features = self._recent_features | self._build_lag_features(
            range(_MAX_CATEGORICAL_LAG + 1, _MAX_LAG + 1)
        )

    def test_td_errors(self, td_error: Floats, covariate: Ints | None = None) -> Dependence:
        """Test whether `covariate`, or by default the history, predicts the (N,) `td_error`."""
        values = td_error[self._rows, None]
        values = values * divide_or_zero(
            1, np.sqrt(max(self._value_scale, float(np.mean(values**2))))
        )
        contexts = [self._action, self._state_action]
        if covariate is None:
            return self._test_features(values, self._state_action, contexts, self._history_features)
        return self._test_features(
            values, self._state_action, contexts, *self._sample_covariate(covariate)
        )

    def test_actions(self, covariate: Ints | None = None) -> Dependence:
        """Test whether `covariate`, or by default the history, predicts the actions.

        The history is tested within each player, and a covariate across all players.
        """
        steps, rows, values = self._steps, self._rows, _encode_classes(self._action)
        if covariate is not None:
            return self._test_features(
                values, self._state, [self._state], *self._sample_covariate(covariate)
            )
        stratum = factorize_columns(steps.player[rows], self._state)
        is_logged = (steps.is_on_policy | ~steps.is_target)[rows]
        return self._test_features(values, stratum, [self._state], self._recent_features, is_logged)

    def test_situations(self) -> Dependence:
        """Test whether the history predicts the next situation, given the state and the action."""
        next_situation = self._steps.next_situation[self._rows]
        situation = self._steps.situation[self._rows]
        values = _encode_classes(next_situation + 1)
        contexts = [factorize_columns(situation, self._action), self._state_action]
        return self._test_features(
            values, self._state_action, contexts, self._recent_features, next_situation >= 0
        )

    def _test_features(
        self,
        values: Floats,
        stratum: Ints,
        contexts: list[Ints],
        features: Features,
        is_used: Mask | None = None,
    ) -> Dependence:
        """Test each feature alone, and in interaction with each of the `contexts`.

        Args:
            values: (n, K) outcomes.
            stratum: (n,) codes of the conditioning variable, within which `values` are centered.
            contexts: (n,) codes each.
            is_used: (n,) the rows to test, by default all.
        """
        rows = np.arange(len(values)) if is_used is None else np.flatnonzero(is_used)
        if not len(rows) or not features:
            return Dependence("", 1.0, 0.0)
        rows = rows[np.argsort(stratum[rows], kind="stable")]
        sorted_values, residual = (
            values[rows].astype(np.float32),
            np.zeros(values.shape, np.float32),
        )
        center_on_earlier_units(stratum[rows], self._unit[rows], sorted_values)
        residual[rows] = sorted_values
        varying_rows = np.flatnonzero(residual.any(axis=1))

        def score_context(context: Ints) -> list[tuple[float, float, float]]:
            order = varying_rows[np.argsort(context[varying_rows], kind="stable")]
            arguments = order, context[order], self._unit[order], residual[order]
            return [score_feature(feature, *arguments) for feature in features.values()]

        results = np.array(map_in_threads(score_context, [np.zeros_like(stratum), *contexts]))
        p_values = np.minimum(1, special.ndtr(-results[..., 0]) * results[..., 0].size)
        effects = (results[..., 1] / len(rows)).clip(min=0)
        is_significant = p_values < _SIGNIFICANCE_LEVEL
        best_index = np.argmax(
            effects * is_significant if is_significant.any() else results[..., 0]
        )
        names, lags = zip(*features, strict=True)
        max_lag = int((is_significant * lags).max())
        return Dependence(
            names[best_index % len(names)],
            float(p_values.min()),
            float(effects.flat[best_index]),
            max_lag,
        )

    def _sample_covariate(self, codes: Ints) -> tuple[Features, Mask]:
        """Return `codes` as a feature of the sample, and a mask of the rows that have a code.

        Steps of fresh rollouts follow the logged steps, and have no covariates.
        """
        sampled_codes = codes[self._rows.clip(max=len(codes) - 1)].astype(np.int64)
        return {("", 0): sampled_codes}, self._rows < len(codes)

    def _build_lag_features(self, lags: range) -> Features:
        history_length = self._steps.history_length[self._rows]
        return {
            (f"the {name} {_format_steps(lag)} back", lag): factorize_columns(
                (codes[(self._rows - lag).clip(min=0)] + 1) * (history_length >= lag)
            )
            for lag in lags
            for name, codes in (("action", self._steps.action), ("state", self._steps.state))
            if lag <= history_length.max()
        }

    def _build_summary_features(self, clone_errors: Floats, advantages: Floats) -> Features:
        steps, rows = self._steps, self._rows
        history_length = steps.history_length[rows]
        if not (max_history_length := int(history_length.max())):
            return {}
        first_row, log_length = rows - history_length, np.log2(history_length + 1).astype(int)
        run_length = compute_run_offsets(
            ~steps.follows_previous | (np.diff(steps.state, prepend=-1) != 0)
        )
        features = {
            ("the step number", max_history_length): np.minimum(history_length, 32 + log_length),
            ("the first state", max_history_length): (steps.state[first_row] + 1)
            * (history_length > 0),
            ("the first action", max_history_length): (steps.action[first_row] + 1)
            * (history_length > 0),
            ("the time in the state", max_history_length): run_length[rows].clip(max=32),
        }
        for name, values in (("TD error", clone_errors), ("advantage", advantages)):
            cumulative = np.append(0, np.cumsum(values))
            for window in [
                *(window for window in _SUM_WINDOWS if window < max_history_length),
                max_history_length,
            ]:
                window_text = (
                    "the episode so far"
                    if window == max_history_length
                    else f"the last {_format_steps(window)}"
                )
                sums = cumulative[rows] - cumulative[rows - np.minimum(history_length, window)]
                features[f"the {name} over {window_text}", window] = _bin_values(sums)
        return {key: factorize_columns(codes) for key, codes in features.items()}


def _format_steps(count: int) -> str:
    return f"{count} step{'s' * (count > 1)}"


def _bin_values(values: Floats) -> Ints:
    # Rounding keeps the floating-point error of a cumulative sum from splitting equal values.
    rounded = np.round(divide_or_zero(values, np.abs(values).max()), 6)
    return np.searchsorted(np.unique(np.quantile(rounded, _QUANTILES)), rounded)


def _encode_classes(labels: Ints) -> Floats:
    """Return (n, K) indicators of the most frequent labels, scaled so that χ² / 2 is in nats."""
    rank = np.argsort(np.argsort(-np.bincount(labels), kind="stable"))
    classes = factorize_columns(rank.clip(max=_MAX_CLASSES - 1)[labels])
    frequency = np.bincount(classes) / len(classes)
    return np.diag(1 / np.sqrt(2 * frequency)).astype(np.float32)[classes]
