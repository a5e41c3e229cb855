"""Unused columns that would remove the aliasing, if they were part of the state.

A column that records a step's outcome would remove it too, but no agent could observe it in time.
Logs do not record when a column's value is determined, so a column is reported only if the history
explains it better than its own step's action and outcome do.
"""

from dataclasses import dataclass

import numpy as np

from playalike.core.arrays import Ints, Mask, divide_or_zero, factorize_columns, sum_by_index
from playalike.core.parallel import map_in_threads
from playalike.data.dataset import TRUNCATED, Dataset
from playalike.data.table import Column
from playalike.evaluation.target_leakage import OUTCOME_NAME_PATTERN
from playalike.evaluation.unused_columns import (
    MAX_LABELS,
    coarsen_column,
    is_post_action,
    list_unused_columns,
)
from playalike.tabular.aliasing.channel_tests import ChannelTest
from playalike.tabular.aliasing.transition_sample import TransitionSample

_MIN_REMOVED_FRACTION = 0.25
# Stratifying by a column must keep this fraction of `PairStatistic.mass`. With fewer comparable
# pairs of steps, it would only hide the aliasing.
_MIN_RETAINED_MASS = 0.5
_NEGLIGIBLE_FRACTION = 0.02  # of a column's Gini impurity


@dataclass(frozen=True)
class OmittedVariable:
    """A column, and the fraction of one channel's aliasing that it removes, on held-out steps."""

    column: str
    channel: str
    removes: float


def find_omitted_variables(
    dataset: Dataset, sample: TransitionSample, tests: list[ChannelTest], is_aliased: Mask
) -> list[OmittedVariable]:
    """Return the columns that remove much of the effect of one of `tests`, largest fraction first.

    `is_aliased` is the (N,) mask of the steps of `sample` that are in aliased states.
    """

    def evaluate_column(column: Column) -> OmittedVariable | None:
        label = coarsen_column(column[sample.row], MAX_LABELS).codes
        if not label.any() or OUTCOME_NAME_PATTERN.search(column.name):
            return None
        removed_fraction, best_test = max(
            ((_estimate_removed_fraction(test, label), test) for test in tests),
            key=lambda result: result[0],
        )
        if not removed_fraction or _is_outcome_column(
            dataset, sample, column, label, best_test.feature(sample), is_aliased
        ):
            return None
        return OmittedVariable(column.name, best_test.channel, removed_fraction)

    variables = filter(None, map_in_threads(evaluate_column, list_unused_columns(dataset)))
    return sorted(variables, key=lambda variable: -variable.removes)


def _estimate_removed_fraction(test: ChannelTest, label: Ints) -> float:
    """Return the fraction of the statistic of `test` that stratifying by (N,) `label` removes.

    The result is 0 unless it exceeds `_MIN_REMOVED_FRACTION` by one standard error.
    """
    before, after = (
        np.sum(
            [
                (statistic.total, statistic.standard_error, statistic.squared_norm_sum)
                for statistic in statistics
            ],
            axis=0,
        )
        for statistics in zip(
            *(
                (unstratified, half_test.compute_statistic(label))
                for half_test, unstratified in test.half_tests
            ),
            strict=True,
        )
    )
    remaining_fraction, standard_error = divide_or_zero(after[:2] * before[2], after[2] * before[0])
    if (
        after[2] < _MIN_RETAINED_MASS * before[2]
        or remaining_fraction + standard_error > 1 - _MIN_REMOVED_FRACTION
    ):
        return 0.0
    return float(np.clip(1 - remaining_fraction, 0, 1))


def _is_outcome_column(
    dataset: Dataset,
    sample: TransitionSample,
    column: Column,
    label: Ints,
    feature_values: Ints,
    is_aliased: Mask,
) -> bool:
    """Return whether `column`, with (N,) codes `label`, seems to be determined after the action."""
    all_steps = np.ones(len(sample), bool)
    reward, next_state = sample.encode_outcomes("reward", all_steps), sample.next_state - TRUNCATED
    total_impurity = _compute_impurity(label, np.zeros_like(label))
    if _compute_impurity(label, reward, next_state) < _NEGLIGIBLE_FRACTION * total_impurity:
        return True
    state, aliased_label = sample.state, label[is_aliased]
    if _compute_impurity(
        aliased_label, state[is_aliased], feature_values[is_aliased]
    ) < _NEGLIGIBLE_FRACTION * _compute_impurity(aliased_label, state[is_aliased]):
        return False
    history = factorize_columns(
        state, feature_values, (np.roll(label, 1) + 1) * ~sample.is_episode_start
    )
    state_impurity, history_impurity = (
        _compute_impurity(label, state),
        _compute_impurity(label, history),
    )
    step_impurity = min(
        _compute_impurity(label, history, codes) for codes in (sample.action, reward, next_state)
    )
    is_explained_by_step = history_impurity - step_impurity > max(
        _NEGLIGIBLE_FRACTION * state_impurity,
        min(state_impurity - history_impurity, history_impurity / 2),
    )
    return is_explained_by_step or is_post_action(dataset, column, dataset.subsample_legal_rows())


def _compute_impurity(label: Ints, *conditions: Ints) -> float:
    """Return the Gini impurity: how often two steps with equal `conditions` differ in `label`."""
    key = factorize_columns(*conditions)
    key_label = factorize_columns(key, label)
    other_counts, match_counts = (
        sum_by_index(key, None)[key] - 1,
        sum_by_index(key_label, None)[key_label] - 1,
    )
    return float(
        1
        - divide_or_zero(
            divide_or_zero(match_counts, other_counts).sum(), np.count_nonzero(other_counts)
        )
    )
