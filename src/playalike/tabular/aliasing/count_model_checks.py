"""The four checks of `memory_checks`, applied to logs.

Each model is a table of counts, fitted to a training half and tested on the other half. The probe
uses its own cross-validation instead.
"""

from dataclasses import dataclass

import numpy as np

from playalike.core.arrays import (
    Floats,
    Ints,
    Mask,
    broadcast_group_means,
    factorize_columns,
    find_first_indices,
    normalize_rows,
    sum_by_index,
)
from playalike.core.intervals import Estimate
from playalike.tabular.aliasing.aliased_states import compute_action_returns
from playalike.tabular.aliasing.channel_tests import ChannelTest
from playalike.tabular.aliasing.memory_checks import (
    HorizonGap,
    Probe,
    Uncertainty,
    conditional_uncertainty,
    horizon_gap,
    memory_ablation,
    probe_memory,
)
from playalike.tabular.aliasing.transition_sample import TransitionSample

_MAX_UNITS = 2_000
_MIN_UNITS = 20
_MAX_ROLLOUT_STEPS = 10
_MAX_PROBE_STEPS = 40
_PRIOR_COUNT = 8.0


@dataclass(frozen=True)
class Checks:
    """The results. A check is None if it has too few units, or no aliased state to examine."""

    horizon: HorizonGap | None = None
    uncertainty: Uncertainty | None = None
    probe: Probe | None = None
    ablation: Estimate | None = None


def run_checks(
    sample: TransitionSample,
    is_training: Mask,
    test: ChannelTest | None,
    aliased_states: list[int],
    rng: np.random.Generator,
) -> Checks:
    """Run the checks. All but the horizon gap examine the feature of `test` in `aliased_states`.

    The probe uses only the first of `aliased_states`, which should be the most aliased.
    """
    horizon = _measure_horizon_gap(sample, is_training, rng)
    is_aliased = np.isin(sample.state, aliased_states) & sample.is_legal
    if (
        test is None
        or len(
            np.unique(sample.unit[is_aliased & ~is_training & sample.mark_observed(test.channel)])
        )
        < _MIN_UNITS
    ):
        return Checks(horizon)
    feature_values = test.feature(sample)
    return Checks(
        horizon,
        _measure_uncertainty(sample, is_training, test, feature_values, is_aliased),
        _run_probe(sample, test, feature_values, aliased_states[0], rng),
        _run_ablation(sample, is_training, feature_values, is_aliased),
    )


def _sample_row_per_unit(
    sample: TransitionSample, is_eligible: Mask, rng: np.random.Generator
) -> Ints:
    """Draw one eligible row from each of at most `_MAX_UNITS` units, so rows are independent."""
    rows = rng.permutation(np.flatnonzero(is_eligible))
    return rng.permutation(rows[find_first_indices(factorize_columns(sample.unit[rows]))])[
        :_MAX_UNITS
    ]


def _measure_horizon_gap(
    sample: TransitionSample, is_training: Mask, rng: np.random.Generator
) -> HorizonGap | None:
    """Replay the held-out actions, and draw each next state from the training steps of its pair."""
    has_next_state, step = sample.mark_observed("next state"), np.arange(len(sample))
    remaining_steps = (
        np.minimum.accumulate(np.where(has_next_state, len(sample) - 1, step)[::-1])[::-1] - step
    )
    longest_remaining = np.sort(remaining_steps[~is_training])[::-1][
        : len(remaining_steps) // 10 + 1
    ]
    horizon = min(_MAX_ROLLOUT_STEPS, int(longest_remaining.min(initial=len(sample))))
    start_rows, training_rows = (
        _sample_row_per_unit(sample, ~is_training & (remaining_steps >= horizon), rng),
        np.flatnonzero(is_training & has_next_state),
    )
    if horizon < 2 or len(start_rows) < _MIN_UNITS or not len(training_rows):
        return None
    action_count = len(sample.space.actions)
    pairs = sample.state[training_rows] * action_count + sample.action[training_rows]
    training_rows, pairs = training_rows[np.argsort(pairs, kind="stable")], np.sort(pairs)

    def draw_next_states(state: Ints, action: Ints) -> Ints:
        low, high = np.searchsorted(pairs, [pair := state * action_count + action, pair + 1])
        indices = low + (rng.random(low.shape) * (high - low)).astype(np.int64)
        return np.where(
            high > low,
            sample.next_state[training_rows[indices.clip(max=len(training_rows) - 1)]],
            state,
        )

    rows, rollout = start_rows[:, None] + np.arange(horizon), [sample.state[start_rows]]
    for action in sample.action[rows].T:
        rollout.append(draw_next_states(rollout[-1], action))
    one_step = draw_next_states(sample.state[rows], sample.action[rows])
    return horizon_gap(one_step, np.transpose(rollout[1:]), sample.next_state[rows])


def _measure_uncertainty(
    sample: TransitionSample,
    is_training: Mask,
    test: ChannelTest,
    feature_values: Ints,
    is_aliased: Mask,
) -> Uncertainty:
    """Compare smoothed count forecasts of `test.channel`, without and with `feature_values`."""
    rows = np.flatnonzero(is_aliased & sample.mark_observed(test.channel))
    outcome, is_training_row = (
        sample.encode_outcomes(test.channel, is_training)[rows],
        is_training[rows],
    )
    condition, class_count = (
        factorize_columns(sample.encode_conditions(test.channel)[rows]),
        int(outcome.max()) + 1,
    )

    def count_outcomes(key: Ints) -> Floats:
        table = sum_by_index(
            key * class_count + outcome, is_training_row, (int(key.max()) + 1) * class_count
        )
        return table.reshape(-1, class_count)[key[~is_training_row]]

    reactive = normalize_rows(count_outcomes(condition) + 1 / class_count)
    with_history = normalize_rows(
        count_outcomes(factorize_columns(condition, feature_values[rows])) + _PRIOR_COUNT * reactive
    )
    return conditional_uncertainty(
        reactive, with_history, outcome[~is_training_row], sample.unit[rows[~is_training_row]]
    )


def _run_probe(
    sample: TransitionSample,
    test: ChannelTest,
    feature_values: Ints,
    state: int,
    rng: np.random.Generator,
) -> Probe | None:
    """Measure how long the feature can be decoded from the states that precede `state`."""
    age = test.feature.compute_ages(sample)
    end_rows = _sample_row_per_unit(
        sample, (sample.state == state) & (age <= sample.step_index), rng
    )
    if len(end_rows) < _MIN_UNITS:
        return None
    offsets = np.arange(min(_MAX_PROBE_STEPS, int(age[end_rows].max())) + 1)
    rows = np.minimum((end_rows - age[end_rows])[:, None] + offsets, end_rows[:, None])
    # 20% of the distance from the majority-class accuracy to 1: 0.6 for two balanced classes.
    threshold = 0.2 + 0.8 * float(np.bincount(feature_values[end_rows]).max() / len(end_rows))
    return probe_memory(
        sample.state[rows], feature_values[end_rows], min(1, threshold), lengths=age[end_rows] + 1
    )


def _run_ablation(
    sample: TransitionSample, is_training: Mask, feature_values: Ints, is_aliased: Mask
) -> Estimate:
    """Compare the greedy policies with and without the feature, by inverse propensity weighting."""
    rows = np.flatnonzero(is_aliased)
    returns, is_training_row, action = (
        compute_action_returns(sample, feature_values)[rows],
        is_training[rows],
        sample.action[rows],
    )
    state, node = (
        factorize_columns(sample.state[rows]),
        factorize_columns(sample.state[rows], feature_values[rows]),
    )
    node_action = factorize_columns(node, action)
    propensity = sum_by_index(node_action, None)[node_action] / sum_by_index(node, None)[node]
    advantage = returns - broadcast_group_means(node, returns, is_training_row)

    def estimate_advantages(key: Ints, prior_mean: Floats | float) -> Floats:
        pair = factorize_columns(key, action)
        return (
            sum_by_index(pair, advantage * is_training_row)[pair] + _PRIOR_COUNT * prior_mean
        ) / (sum_by_index(pair, is_training_row)[pair] + _PRIOR_COUNT)

    def evaluate_greedy_policy(key: Ints, estimates: Floats) -> Floats:
        order = np.lexsort((action, -estimates, key))
        is_greedy = action == action[order[find_first_indices(key[order])]][key]
        return sum_by_index(
            factorize_columns(sample.unit[rows[~is_training_row]]),
            (is_greedy * advantage / propensity)[~is_training_row],
        )

    reactive_estimates = estimate_advantages(state, 0)
    scale = len(np.unique(sample.unit[rows[~is_training_row]])) / np.count_nonzero(~is_training_row)
    return memory_ablation(
        scale * evaluate_greedy_policy(node, estimate_advantages(node, reactive_estimates)),
        scale * evaluate_greedy_policy(state, reactive_estimates),
    )
