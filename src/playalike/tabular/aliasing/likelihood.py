"""The held-out log likelihood that a history feature adds to the predictions of one channel.

Each unit is predicted from all the others. The baseline, without the feature, is the player's
counts shrunk toward all players'. So a feature that only identifies the player adds nothing.
"""

import numpy as np

from playalike.core.arrays import Floats, Ints, Mask, factorize_columns, jit_compile, sum_by_index
from playalike.tabular.aliasing.transition_sample import CLASS_COUNT, Channel, TransitionSample

# Grids of prior sample sizes, in steps: of the baseline against the counts with one feature value,
# and of all players' frequencies against one player's counts.
_BASELINE_PRIOR_COUNTS = (1.0, 8.0, 64.0)
_POPULATION_PRIOR_COUNTS = (2.0, 20.0, 200.0, 1e9)
_MAX_PRODUCT_LENGTH = 16  # likelihood ratios that can be multiplied without overflow


class Likelihood:
    """Scores history features on one channel of the steps in the (N,) mask `is_selected`.

    `memory_state` has shape (N,), and encodes the memory on which the baseline already conditions.
    """

    def __init__(
        self, sample: TransitionSample, channel: Channel, is_selected: Mask, memory_state: Ints
    ) -> None:
        context, outcome = (
            factorize_columns(sample.encode_conditions(channel), memory_state),
            sample.encode_outcomes(channel, is_selected),
        )
        is_selected = is_selected & sample.mark_observed(channel)
        context_outcome = factorize_columns(context, outcome)
        is_varying = (
            sum_by_index(context_outcome, is_selected)[context_outcome]
            < sum_by_index(context, is_selected)[context]
        )
        rows = np.flatnonzero(is_selected & is_varying)
        self._rows = rows = rows[np.argsort(context[rows], kind="stable")]
        context, outcome, unit = context[rows], outcome[rows], sample.unit[rows]
        baseline = _compute_base_probabilities(context, outcome, sample.player[rows], unit)
        self._arrays = context, unit, outcome, 1 / baseline, sample.state[rows].astype(np.int64)
        self._state_count, self._null_gains = len(sample.space.states), np.zeros(1)
        # The second use of the counts can improve on the baseline even with a constant feature.
        self._null_gains = self.compute_gains(np.zeros(len(sample), np.int64)).clip(min=0)

    def compute_gains(self, feature_values: Ints) -> Floats:
        """Return the (S,) log likelihood, in nats, that (N,) `feature_values` add in each state."""
        gains = np.zeros((self._state_count, len(_BASELINE_PRIOR_COUNTS)))
        _add_gains(self._rows, feature_values, *self._arrays, gains)
        return gains.max(axis=1) - self._null_gains


def _compute_base_probabilities(context: Ints, outcome: Ints, player: Ints, unit: Ints) -> Floats:
    """Return the leave-one-unit-out probability of each `outcome`, given `context` and `player`."""

    def count_in_other_units(*keys: Ints) -> Floats:
        key = factorize_columns(*keys)
        unit_key = factorize_columns(key, unit)
        return sum_by_index(key, None)[key] - sum_by_index(unit_key, None)[unit_key]

    population = (count_in_other_units(context, outcome) + 0.25) / (
        count_in_other_units(context) + 0.25 * (outcome.max(initial=0) + 1)
    )
    hits, step_counts = (
        count_in_other_units(context, player, outcome),
        count_in_other_units(context, player),
    )
    candidates = [
        (hits + prior_count * population) / (step_counts + prior_count)
        for prior_count in _POPULATION_PRIOR_COUNTS
    ]
    return max(candidates, key=lambda probabilities: float(np.log(probabilities).sum()))


@jit_compile
def _add_gains(
    rows: Ints,
    feature_values: Ints,
    context: Ints,
    unit: Ints,
    outcome: Ints,
    inverse_baseline: Floats,
    state: Ints,
    gains: Floats,
) -> None:
    """Add the log likelihood ratios to `gains`, shape (S, 3), with one column per prior count.

    `rows` indexes `feature_values`, and is sorted by context and then by unit. The other arrays
    have one entry for each of `rows`.
    """
    row_count, value, max_value = len(rows), np.empty_like(rows), 0
    for step in range(row_count):
        value[step] = feature_values[rows[step]]
        max_value = max(max_value, value[step])
    counts = np.zeros((max_value + 1, CLASS_COUNT + 1), np.int32)  # The last column is the total.
    (weak_prior, medium_prior, strong_prior), context_start = _BASELINE_PRIOR_COUNTS, 0
    while context_start < row_count:
        context_end = context_start
        while context_end < row_count and context[context_end] == context[context_start]:
            counts[value[context_end], outcome[context_end]] += 1
            counts[value[context_end], CLASS_COUNT] += 1
            context_end += 1
        unit_start, weak_ratio, medium_ratio, strong_ratio = context_start, 1.0, 1.0, 1.0
        while unit_start < context_end:
            unit_end = unit_start
            while unit_end < context_end and unit[unit_end] == unit[unit_start]:
                counts[value[unit_end], outcome[unit_end]] -= 1
                counts[value[unit_end], CLASS_COUNT] -= 1
                unit_end += 1
            for step in range(unit_start, unit_end):
                scaled_hits = counts[value[step], outcome[step]] * inverse_baseline[step]
                step_count = counts[value[step], CLASS_COUNT]
                weak_ratio *= (scaled_hits + weak_prior) / (step_count + weak_prior)
                medium_ratio *= (scaled_hits + medium_prior) / (step_count + medium_prior)
                strong_ratio *= (scaled_hits + strong_prior) / (step_count + strong_prior)
                if step % _MAX_PRODUCT_LENGTH == 0 or step == context_end - 1:
                    gains[state[context_start], 0] += np.log(weak_ratio)
                    gains[state[context_start], 1] += np.log(medium_ratio)
                    gains[state[context_start], 2] += np.log(strong_ratio)
                    weak_ratio = medium_ratio = strong_ratio = 1.0
            for step in range(unit_start, unit_end):
                counts[value[step], outcome[step]] += 1
                counts[value[step], CLASS_COUNT] += 1
            unit_start = unit_end
        for step in range(context_start, context_end):
            counts[value[step], outcome[step]] = counts[value[step], CLASS_COUNT] = 0
        context_start = context_end
