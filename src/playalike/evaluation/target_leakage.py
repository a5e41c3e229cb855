"""Detection of target leakage: state or action columns that record the outcome of their step.

Holding out groups cannot detect these. A label is decisive if it nearly always ends the episode
with a reward of one sign, in contexts where episodes usually continue. A game may have one or two
decisive actions, such as a fold or a resignation. A column has many decisive labels if it records
an outcome, such as where the shuttle landed or who won the point.
"""

import re
from typing import Any, NoReturn

import numpy as np

from playalike.core.arrays import Ints, Mask, divide_or_zero, factorize_columns
from playalike.core.errors import InputError
from playalike.core.labels import normalize_name
from playalike.data.dataset import Dataset
from playalike.data.table import Column

_MIN_STEP_COUNT = 20
_MIN_DECISIVE_FRACTION = 0.9
_MAX_DECISIVE_LABELS = 2
OUTCOME_NAME_PATTERN = re.compile(r"outcome|result", re.IGNORECASE)


def check_target_leakage(dataset: Dataset) -> None:
    """Raise `InputError` if a state or action column leaks the outcome of its step."""
    roles, space = dataset.style.columns, dataset.space
    exempt_names = set(map(normalize_name, dataset.style.checks.not_leaks))
    column_codes = [*space.state_codes, *space.action_codes]
    rows = dataset.subsample_legal_rows()
    codes = [
        label_codes[(dataset.state if index < len(roles.state) else dataset.action)[rows]]
        for index, label_codes in enumerate(column_codes)
    ]
    is_terminal, reward = dataset.next_state[rows] == len(space.states), dataset.reward[rows]
    for index, name in enumerate((*roles.state, *roles.action)):
        if normalize_name(name) in exempt_names:
            continue
        role, label = ("state" if index < len(roles.state) else "action"), codes[index]
        other_columns = factorize_columns(np.zeros_like(label), *codes[:index], *codes[index + 1 :])
        # A state label must be decisive across actions, and an action label across states.
        context = (dataset.action if role == "state" else dataset.state)[rows]
        is_winning, is_losing = (
            _find_decisive_labels(
                label, is_terminal & (sign * reward > 0), is_terminal, other_columns, context
            )
            for sign in (1, -1)
        )
        # A state label that fixes the other columns identifies one state, which may legitimately
        # end the episode.
        is_eligible = _find_dispersed_labels(label, other_columns) | (role == "action")
        is_winning, is_losing = is_winning & is_eligible, is_losing & is_eligible
        if (
            role == "state"
            and _compute_selected_fraction(label[is_terminal], is_winning | is_losing) < 0.1
        ):
            continue
        has_too_many = (is_winning | is_losing).sum() > _MAX_DECISIVE_LABELS
        if has_too_many or (
            is_winning.any()
            and is_losing.any()
            and _find_dispersed_labels(label, other_columns)[is_winning | is_losing].all()
        ):
            labels = dataset.table.get_column(name).labels.filter(is_winning | is_losing)
            examples = ", ".join(f'"{text}"' for text in labels[:4])
            _raise_leakage_error(
                name, role, f"{examples} nearly always end the episode with a known result"
            )
        if (
            OUTCOME_NAME_PATTERN.search(name)
            and compute_explained_variance(
                reward, factorize_columns(other_columns, label), other_columns
            )
            > 0.5
        ):
            _raise_leakage_error(name, role, "it explains most of the reward variance")


def compute_explained_variance(values: Any, fine_groups: Ints, coarse_groups: Ints) -> float:
    """Return the fraction of the variance within `coarse_groups` that `fine_groups` explains.

    All three arrays have shape (n,). Both variances are adjusted for their degrees of freedom.
    """
    within_variances: list[float] = []
    for group in (fine_groups, coarse_groups):
        group_sizes = np.bincount(group)
        residual = values - divide_or_zero(np.bincount(group, values), group_sizes)[group]
        within_variances.append(
            float(residual @ residual) / max(1, len(values) - int((group_sizes > 0).sum()))
        )
    return (
        1 - within_variances[0] / within_variances[1]
        if within_variances[1] > 1e-12 * np.mean(values**2)
        else 0.0
    )


def has_decisive_label(dataset: Dataset, column: Column, rows: Ints) -> bool:
    """Return whether any label of an unused `column`, given at the steps `rows`, is decisive."""
    is_terminal, reward = (
        dataset.next_state[rows] == len(dataset.space.states),
        dataset.reward[rows],
    )
    state_action, action = (
        factorize_columns(dataset.state[rows], dataset.action[rows]),
        dataset.action[rows],
    )
    decisive_masks = [
        _find_decisive_labels(
            column.codes, is_terminal & (sign * reward > 0), is_terminal, state_action, action
        )
        for sign in (1, -1)
    ]
    return bool(np.any(decisive_masks))


def _find_decisive_labels(
    label: Ints, has_outcome: Mask, is_terminal: Mask, other_columns: Ints, context: Ints
) -> Mask:
    """Return a mask of the decisive labels. All arguments have one entry per step.

    Args:
        has_outcome: whether the step ends the episode with a reward of the tested sign.
        other_columns: the strata within which the baseline termination rate is computed.
        context: codes over which a decisive label must be dispersed.
    """
    label_counts = np.bincount(label)
    expected_terminal_counts = np.bincount(
        label, (np.bincount(other_columns, is_terminal) / np.bincount(other_columns))[other_columns]
    )
    is_deterministic = np.bincount(label, has_outcome) >= _MIN_DECISIVE_FRACTION * label_counts
    return (
        (label_counts >= _MIN_STEP_COUNT)
        & is_deterministic
        & (expected_terminal_counts < 0.6 * label_counts)
        & _find_dispersed_labels(label, context)
    )


def _find_dispersed_labels(label: Ints, context: Ints) -> Mask:
    """Return a mask of the labels with under 80% of their steps at any one value of `context`."""
    pair, label_counts = factorize_columns(label, context), np.bincount(label)
    mode_counts = np.zeros(len(label_counts), np.int64)
    np.maximum.at(mode_counts, label, np.bincount(pair)[pair])
    return mode_counts < 0.8 * label_counts


def _compute_selected_fraction(label: Ints, is_selected: Mask) -> float:
    return float(is_selected[label].sum() / max(1, len(label)))


def _raise_leakage_error(name: str, role: str, reason: str) -> NoReturn:
    raise InputError(
        f'The {role} column "{name}" gives away the outcome of its step (target leakage): '
        f"{reason}. An agent cannot {'observe' if role == 'state' else 'choose'} the outcome, so "
        f"the estimated gain would be invalid. Remove the column from columns.{role} or, if it "
        f'does not leak, add not_leaks = ["{name}"] under [checks] in the style file.'
    )
