"""Views: conditional distributions of one column, such as the direction given the shot.

A view with a small context is informative after few steps, and one with a large context is more
specific but needs many. No single view is both, so each is scored separately, and calibration
weights them.
"""

import itertools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from playalike.core.arrays import Ints, Mask, factorize_columns, find_first_indices
from playalike.core.errors import InputError
from playalike.core.labels import Labels
from playalike.data.action_log import ActionLog
from playalike.data.style import Columns

_MAX_VIEWS = 96


class View(NamedTuple):
    """A target column and its context columns, by index.

    The columns are ordered as the state's, the action's, and then the previous action's.
    """

    target: int
    context: tuple[int, ...]


@dataclass(frozen=True)
class EncodedColumns:
    """The catalog's steps followed by the query's, with labels in a shared integer encoding."""

    distinct_steps: Ints  # (column_count, distinct_step_count): label codes
    step_codes: Ints  # (step_count,): the index of each step in `distinct_steps`
    is_unseen: Mask  # (query_step_count,): whether a label is absent from the catalog

    @classmethod
    def from_logs(cls, columns: Columns, catalog: ActionLog, query: ActionLog) -> EncodedColumns:
        """Encode both logs. The previous action has the code 0 at the start of an episode."""
        encodings = [
            _encode_column(name, catalog, query) for name in (*columns.state, *columns.action)
        ]
        column_codes, is_episode_start = (
            [codes for codes, _ in encodings],
            np.append(catalog.is_episode_start, query.is_episode_start),
        )
        column_codes += [
            np.where(is_episode_start, 0, np.roll(codes, 1) + 1)
            for codes in column_codes[len(columns.state) :]
        ]
        step_codes = factorize_columns(*column_codes)
        first_indices = find_first_indices(step_codes)
        is_unseen = np.logical_or.reduce([is_unseen for _, is_unseen in encodings])
        return cls(
            np.array([codes[first_indices] for codes in column_codes]), step_codes, is_unseen
        )

    def encode_pairs(self, view: View) -> tuple[Ints, Ints]:
        """Return each step's (context, target) pair index, and each pair's context index."""
        context = factorize_columns(
            np.zeros_like(self.distinct_steps[0]), *self.distinct_steps[list(view.context)]
        )
        pair = factorize_columns(context, self.distinct_steps[view.target])
        return pair[self.step_codes], context[find_first_indices(pair)]


def list_chain_views(columns: Columns) -> list[View]:
    """Return the policy's chain-rule factors: each action column given all earlier columns."""
    state_column_count = len(columns.state)
    return [
        View(state_column_count + index, tuple(range(state_column_count + index)))
        for index in range(len(columns.action))
    ]


def list_views(columns: Columns) -> list[View]:
    """Return the chain views, then others by increasing context size, up to `_MAX_VIEWS`."""
    targets = range(len(columns.state) + len(columns.action))
    previous_action_columns = range(len(targets), len(targets) + len(columns.action))
    views = dict.fromkeys(list_chain_views(columns))
    for context_size in targets:
        for target in reversed(targets):
            context_columns = [
                *range(target),
                *(previous_action_columns if context_size == 1 else ()),
            ]
            for context in itertools.islice(
                itertools.combinations(context_columns, context_size), _MAX_VIEWS
            ):
                if len(views) < _MAX_VIEWS:
                    views[View(target, context)] = None
    return list(views)


def _encode_column(name: str, catalog: ActionLog, query: ActionLog) -> tuple[Ints, Mask]:
    """Return a column's codes in the catalog and then the query, and the query's unseen mask."""
    catalog_column, query_column = catalog.table.get_column(name), query.table.get_column(name)
    labels = Labels((name,), tuple((label,) for label in catalog_column.labels))
    catalog_indices = [labels.find_index((label,)) for label in query_column.labels]
    if all(catalog_index is None for catalog_index in catalog_indices):
        raise InputError(
            f"{query.table.name}: no label of {name} is in {catalog.table.name}. The query has "
            f'"{query_column.labels[0]}", and the catalog has "{catalog_column.labels[0]}". '
            "Use the same labels in both."
        )
    label_codes = [
        len(labels) + query_index if catalog_index is None else catalog_index
        for query_index, catalog_index in enumerate(catalog_indices)
    ]
    codes = np.array(label_codes, np.int32)[query_column.codes]
    return np.append(catalog_column.codes, codes), codes >= len(labels)
