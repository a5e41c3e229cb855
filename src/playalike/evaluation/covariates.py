"""Logged variables that the state omits, and that the player may have acted on."""

import numpy as np

from playalike.core.labels import normalize_name
from playalike.data.dataset import Dataset
from playalike.evaluation.clone_check import Covariate
from playalike.evaluation.dependence import DependenceTests
from playalike.evaluation.unused_columns import (
    MAX_LABELS,
    coarsen_column,
    is_post_action,
    list_unused_columns,
    rank_within_bins,
)

_MAX_STRATA = 2_000_000
_MEASUREMENT_LEVELS = 8


def find_covariates(dataset: Dataset, tests: DependenceTests) -> list[Covariate]:
    """Return the unused columns and unbinned measurements that precede and predict the action."""
    roles, exempt_names = dataset.style.columns, dataset.style.checks.not_confounders
    max_labels = min(MAX_LABELS, max(2, _MAX_STRATA // int(dataset.space.is_logged.sum())))
    visible_state_names = set(map(normalize_name, roles.state)) - set(
        map(normalize_name, [*roles.hidden, *exempt_names])
    )
    covariates = []
    for name, values in dataset.table.measurements.items():
        if normalize_name(name) in visible_state_names:
            codes = rank_within_bins(
                values, dataset.table.get_column(name).codes, min(max_labels, _MEASUREMENT_LEVELS)
            )
            if (dependence := tests.test_actions(codes)).is_significant:
                covariates.append(Covariate(name, codes, True, True, dependence))
    for column in list_unused_columns(dataset, exempt_names):
        codes = coarsen_column(column, max_labels).codes.astype(np.int16)
        dependence = tests.test_actions(codes)
        if dependence.is_significant and not is_post_action(
            dataset, column, dataset.subsample_legal_rows()
        ):
            is_coarse = bool(codes.max() + 1 < len(column.labels))
            covariates.append(Covariate(column.name, codes, False, is_coarse, dependence))
    return covariates
