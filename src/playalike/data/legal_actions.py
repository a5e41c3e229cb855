"""Parsing and formatting of the column that lists each step's legal actions, in three forms.

- Actions, in full or by a prefix of their labels: "fold|call", or "smash/cross|drop".
- Labels by column, with alternatives: "kind=0 & aim=1|2; kind=1". Other columns are unconstrained.
- For actions that are integers from 0, a binary mask: "[1, 1, 0, 1]".

N is the number of rows, S the number of states, and A the number of actions.
"""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from playalike.core.arrays import Ints, Mask, factorize_columns, find_first_indices
from playalike.core.errors import InputError
from playalike.core.labels import Labels, canonicalize_label, normalize_name

if TYPE_CHECKING:
    from playalike.data.table import Column, Table

# Legal labels by action column. An action must satisfy the constraint of every listed column.
type Conjunction = dict[str, list[str]]

_NO_ACTION = "(none)"


def format_legal_actions(alternatives: list[Conjunction], action_columns: Sequence[str]) -> str:
    """Format the disjunction of `alternatives` as a value of the legal-actions column."""
    if not alternatives or not all(alternatives):
        return "" if alternatives else _NO_ACTION
    if len(action_columns) == 1:
        return "|".join(
            label
            for conjunction in alternatives
            for labels in conjunction.values()
            for label in labels
        )
    return "; ".join(
        " & ".join(f"{name}={'|'.join(labels)}" for name, labels in conjunction.items())
        for conjunction in alternatives
    )


def mark_legal_actions(alternatives: list[Conjunction], actions: Labels) -> Mask:
    """Return an (A,) mask of the `actions` that satisfy any of the `alternatives`."""
    columns, is_legal = list(map(normalize_name, actions.columns)), np.zeros(len(actions), bool)
    for conjunction in alternatives:
        indices = set(range(len(actions)))
        for name, labels in conjunction.items():
            if normalize_name(name) in columns:
                indices &= actions.select_rows(columns.index(normalize_name(name)), labels)
        is_legal[list(indices)] = True
    return is_legal


def read_legal_actions(
    table: Table, column: Column, state: Ints, action: Ints, states: Labels, actions: Labels
) -> tuple[Mask, Mask, Mask]:
    """Apply the legal-actions `column` to the (N,) codes `state` and `action`.

    Returns:
        The (labels, A) legal actions of each label, an (N,) mask of the rows whose action is legal,
        and an (S, A) mask of the state-action pairs that are illegal in at least one row.
    """
    is_allowed = parse_legal_column(table, column, actions)
    is_legal = is_allowed[column.codes, action]
    if is_legal.mean() < 0.5:
        row = int(np.argmin(is_legal))
        raise InputError(
            f'{table.format_location(row)}: {column.name} is "{column.get_label(row)}", which does '
            f'not list the action "{"/".join(actions.rows[action[row]])}", and most rows are like '
            'it. List the legal actions by label, as in "fold|call", or "smash/cross|drop/cross" '
            "for actions of two columns."
        )
    is_ever_illegal = np.zeros((len(states), len(actions)), bool)
    distinct_rows = find_first_indices(factorize_columns(state, column.codes))
    np.logical_or.at(
        is_ever_illegal, state[distinct_rows], ~is_allowed[column.codes[distinct_rows]]
    )
    return is_allowed, is_legal, is_ever_illegal


def parse_legal_column(table: Table, column: Column, actions: Labels) -> Mask:
    """Return a (labels, A) mask of the actions that each label allows. An empty one allows all."""
    texts, columns = column.labels.to_list(), set(map(normalize_name, actions.columns))
    item_lists = [_split_items(text, actions) for text in texts]
    if _is_mask([list(map(canonicalize_label, items)) for items in item_lists if items]):
        indices = {str(index) for index in range(max(map(len, item_lists)))}
        if len(columns) > 1 or not {canonicalize_label(row[0]) for row in actions.rows} <= indices:
            raise InputError(
                f'{table.name}: {column.name} holds masks such as "{texts[-1]}", but the actions '
                "are not numbers that index them. List the legal actions by label, as in "
                '"fold|call".'
            )
        item_lists = [
            [str(index) for index, flag in enumerate(items) if canonicalize_label(flag) == "1"]
            for items in item_lists
        ]
    is_legal = np.zeros((len(texts), len(actions)), bool)
    for mask, text, items in zip(is_legal, texts, item_lists, strict=True):
        if any(normalize_name(name) in columns for name in re.findall(r"([^&;=]+)=", text)):
            alternatives = [
                [term.partition("=") for term in alternative.split("&")]
                for alternative in text.split(";")
            ]
            mask[:] = mark_legal_actions(
                [{name: labels.split("|") for name, _, labels in terms} for terms in alternatives],
                actions,
            )
        else:
            mask[
                [index for name in items for index in actions.find_by_prefix(name)]
                if text
                else slice(None)
            ] = True
    return is_legal


def _split_items(text: str, actions: Labels) -> list[str]:
    """Split a delimited list of actions, which may be in brackets, into its items."""
    items = (
        item.strip(" '\"")
        for item in re.split(r"[|;]" if re.search(r"[|;]", text) else ",", text.strip("[](){}"))
    )
    return [
        name.strip("'\"")
        for item in items
        for name in ([item] if actions.find_by_prefix(item) else item.split())
    ]


def _is_mask(item_lists: list[list[str]]) -> bool:
    """Return whether `item_lists` are binary masks, not lists of the actions 0 and 1.

    A list of actions has no repeats, so binary lists of equal length with a repeat are masks.
    """
    is_binary = len(set(map(len, item_lists))) == 1 and all(
        set(flags) <= {"0", "1"} for flags in item_lists
    )
    return is_binary and any(len(set(flags)) < len(flags) for flags in item_lists)
