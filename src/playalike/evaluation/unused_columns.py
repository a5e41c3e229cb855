"""Columns that a style does not use: their discretization, and a test for post-action variables."""

from collections.abc import Iterable

import numpy as np
import polars as pl

from playalike.core.arrays import Floats, Ints, factorize_columns, select_varying_rows
from playalike.core.labels import normalize_name
from playalike.data import fields
from playalike.data.dataset import Dataset
from playalike.data.table import Column
from playalike.evaluation.target_leakage import compute_explained_variance, has_decisive_label

MAX_LABELS = 50
_BIN_COUNT = 8
_MAX_EXPLAINED_VARIANCE = 0.8
# A column is a function of the action if predicting it from the action reduces the error rate
# below this fraction of the unconditional one.
_MAX_RELATIVE_ERROR = 0.05


def list_unused_columns(dataset: Dataset, excluded_names: Iterable[str] = ()) -> list[Column]:
    """Return the columns that are neither declared in the style nor in `excluded_names`."""
    used_names = set(map(normalize_name, [*dataset.style.get_declared_columns(), *excluded_names]))
    return [
        column
        for name, column in dataset.table.columns.items()
        if normalize_name(name) not in used_names
    ]


def coarsen_column(column: Column, max_labels: int) -> Column:
    """Reduce `column` to at most `max_labels` codes, by quantile bins or by merging rare labels."""
    values = column.broadcast_to_rows(fields.parse_numbers(column.labels))
    if len(column.labels) > min(max_labels, 2 * _BIN_COUNT) and np.isfinite(values).mean() > 0.9:
        edges = np.nanquantile(values, np.linspace(0, 1, min(max_labels, _BIN_COUNT) + 1)[1:-1])
        codes = np.searchsorted(edges, values)
    else:
        rank = np.argsort(np.argsort(-np.bincount(column.codes), kind="stable"))
        codes = rank.clip(max=max_labels - 1)[column.codes]
    return Column(column.name, pl.Series(), factorize_columns(codes))


def rank_within_bins(values: Floats, bin_index: Ints, level_count: int) -> Ints:
    """Return the quantile of each measurement within its bin, as one of `level_count` codes."""
    levels, quantiles = np.zeros(len(values), np.int16), np.linspace(0, 1, level_count + 1)[1:-1]
    order = np.argsort(bin_index, kind="stable")
    for rows in np.split(order, np.flatnonzero(np.diff(bin_index[order])) + 1):
        levels[rows] = np.searchsorted(np.quantile(values[rows], quantiles), values[rows])
    return levels


def is_post_action(dataset: Dataset, column: Column, rows: Ints) -> bool:
    """Return whether `column` encodes the action or leaks its outcome, on the steps `rows`."""
    coarse_column, space = coarsen_column(column[rows], 1000), dataset.space
    state, label = dataset.state[rows], factorize_columns(column.codes[rows])
    if len(column.labels) > 1000:
        label = coarse_column.codes
    state_label, state_action = factorize_columns(state, label), dataset.state_action[rows]
    action_columns = space.action_codes[select_varying_rows(space.action_codes)]
    if any(
        _compute_error_rate(label_codes[dataset.action[rows]], label) < 0.01
        for label_codes in action_columns
    ):
        return True
    if _compute_error_rate(label, dataset.action[rows]) < _MAX_RELATIVE_ERROR * _compute_error_rate(
        label, np.zeros_like(label)
    ):
        return True
    episode_return = np.bincount(dataset.episode, dataset.reward)[dataset.episode[rows]]
    if (
        max(
            compute_explained_variance(outcome, state_label, state)
            for outcome in (dataset.reward[rows], episode_return)
        )
        > _MAX_EXPLAINED_VARIANCE
    ):
        return True
    next_state = dataset.next_state[rows]
    is_nonterminal = (next_state >= 0) & (next_state < len(space.states))
    for label_codes in space.state_codes[select_varying_rows(space.state_codes)]:
        next_labels = label_codes[next_state[is_nonterminal]]
        if _compute_error_rate(next_labels, label[is_nonterminal]) < 0.1 * _compute_error_rate(
            next_labels, state_action[is_nonterminal]
        ):
            return True
    return has_decisive_label(dataset, coarse_column, rows)


def _compute_error_rate(target: Ints, predictor: Ints) -> float:
    """Return the in-sample error rate of predicting `target` by its mode given `predictor`."""
    pair, mode_counts = (
        factorize_columns(predictor, target),
        np.zeros(predictor.max(initial=0) + 1, np.int64),
    )
    np.maximum.at(mode_counts, predictor, np.bincount(pair)[pair])
    return 1 - mode_counts.sum() / max(1, len(target))
