"""Cross-fitted tests of whether the history predicts each channel.

Each half of the sample selects a history feature, and the other half tests it.
"""

from dataclasses import dataclass

import numpy as np

from playalike.core.arrays import Mask, factorize_columns, find_first_indices
from playalike.core.parallel import map_in_threads
from playalike.tabular.aliasing.history_features import HistoryFeature, Lag, list_history_features
from playalike.tabular.aliasing.screening import screen_features
from playalike.tabular.aliasing.split_sample_test import (
    PairStatistic,
    SplitSampleTest,
    compute_combined_p_value,
)
from playalike.tabular.aliasing.transition_sample import CHANNELS, Channel, TransitionSample


@dataclass(frozen=True, eq=False)
class ChannelTest:
    """The test of one channel. `p_value` has a Bonferroni correction for the number of channels."""

    channel: Channel
    p_value: float
    effect: float  # the mean of the two halves' `PairStatistic.effect`
    feature: HistoryFeature  # that of the half with the larger effect
    half_tests: list[tuple[SplitSampleTest, PairStatistic]]  # one per half
    scores_by_lag: list[float]  # the highest screening score at lags 1, 2, ...


def split_halves(sample: TransitionSample, rng: np.random.Generator) -> Mask:
    """Return the (N,) mask of the first half of a random split of units, stratified by player."""
    player = sample.player[find_first_indices(sample.unit)]
    return (np.argsort(np.lexsort((rng.random(len(player)), player))) % 2 == 0)[sample.unit]


def run_channel_tests(
    sample: TransitionSample, is_first_half: Mask, rng: np.random.Generator
) -> list[ChannelTest]:
    """Test each channel whose outcome varies. The result is empty if all episodes have one step."""
    if not (features := list_history_features(sample)):
        return []
    hypotheses_by_half = screen_features(sample, is_first_half, features, rng)
    lags = np.array([feature.steps if isinstance(feature, Lag) else 0 for feature in features])

    channels = [channel for channel in CHANNELS if _has_varying_outcome(sample, channel)]

    def run_channel_test(channel: Channel) -> ChannelTest:
        hypotheses = [by_channel[channel] for by_channel in hypotheses_by_half]
        tests = [
            SplitSampleTest(sample, *arguments)
            for arguments in zip((is_first_half, ~is_first_half), hypotheses, strict=True)
        ]
        first, second = statistics = [test.compute_statistic() for test in tests]
        scores = (hypotheses[0].scores + hypotheses[1].scores) / 2
        return ChannelTest(
            channel,
            min(1.0, len(channels) * compute_combined_p_value(first, second)),
            (first.effect + second.effect) / 2,
            hypotheses[int(second.effect > first.effect)].feature,
            list(zip(tests, statistics, strict=True)),
            [float(scores[lags == lag].max()) for lag in range(1, lags.max() + 1)],
        )

    return map_in_threads(run_channel_test, channels)


def _has_varying_outcome(sample: TransitionSample, channel: Channel) -> bool:
    """Return whether the outcome of `channel` varies within any of its conditions."""
    is_observed = sample.mark_observed(channel)
    conditions, outcomes = (
        sample.encode_conditions(channel)[is_observed],
        sample.encode_outcomes(channel, is_observed)[is_observed],
    )
    return bool(
        factorize_columns(conditions, outcomes).max(initial=0)
        > factorize_columns(conditions).max(initial=0)
    )
