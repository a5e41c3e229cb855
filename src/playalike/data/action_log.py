"""Logs of players, states and actions, for player identification, which needs no rewards."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from playalike.core.arrays import Ints, Mask, factorize_columns
from playalike.core.labels import normalize_name
from playalike.core.limits import MAX_ACTIONS, MAX_STATES
from playalike.data.rows import (
    encode_columns,
    filter_names,
    get_label_column,
    prepare_table,
    read_styled_table,
    sort_rows,
)
from playalike.data.style import Style
from playalike.data.table import Column, Logs, Table, read_table

UNNAMED = "unknown"


@dataclass(frozen=True)
class ActionLog:
    """N steps, with each episode's rows consecutive and in step order."""

    table: Table
    player: Column
    group: Ints  # (N,)
    is_episode_start: Mask  # (N,) the previous step does not exist, or is missing from the rows

    def __len__(self) -> int:
        return len(self.is_episode_start)

    def select_rows(self, rows: Ints) -> ActionLog:
        """Return the steps at the indices `rows`, in that order."""
        return ActionLog(
            self.table.select_rows(rows),
            self.player[rows],
            self.group[rows],
            self.is_episode_start[rows],
        )

    def compute_digest(self, names: Sequence[str]) -> str:
        """Return a SHA-256 digest of the episode starts, groups, players and columns `names`."""
        digest = hashlib.sha256(
            self.is_episode_start.tobytes() + self.group.astype("<i8").tobytes()
        )
        for column in (self.player, *map(self.table.get_column, names)):
            digest.update(repr((column.name, column.labels.to_list())).encode())
            digest.update(column.codes.astype("<i4").tobytes())
        return digest.hexdigest()


def read_action_log(logs: Logs, style: Style) -> ActionLog:
    """Read the logs of known players, sorted by group, player and episode."""
    return _build_action_log(read_styled_table(logs, style), style)


def read_query(logs: Logs, style: Style) -> ActionLog:
    """Read the logs of unidentified players, with episodes in file order.

    The player and group columns may be absent or empty. A [where] filter on them, or on an absent
    or empty column, applies only to the catalog, and is ignored.
    """
    table, roles = (
        prepare_table(
            read_table(logs, style.get_declared_columns(), encoding=style.file.encoding), style
        ),
        style.columns,
    )
    nonempty_columns = {
        normalize_name(key) for key, column in table.columns.items() if (column.labels != "").any()
    }
    optional_roles = {"player": roles.player, "group": roles.group}
    absent_roles = {
        role: None
        for role, name in optional_roles.items()
        if normalize_name(name or "") not in nonempty_columns
    }
    nonempty_columns -= set(map(normalize_name, filter_names(*optional_roles.values())))
    where = {
        name: labels
        for name, labels in style.where.items()
        if normalize_name(name) in nonempty_columns
    }
    action_log = _build_action_log(
        table,
        style.model_copy(update={"columns": roles.model_copy(update=absent_roles), "where": where}),
    )
    first_lines = action_log.table.lines[action_log.is_episode_start][
        np.cumsum(action_log.is_episode_start) - 1
    ]
    return action_log.select_rows(np.argsort(first_lines, kind="stable"))


def _build_action_log(table: Table, style: Style) -> ActionLog:
    roles = style.columns
    for name, key in style.get_declared_columns().items():
        if name in (*roles.state, *roles.action, roles.player, roles.group, roles.episode):
            table.get_column(name, key)
    table, episode, is_interrupted = sort_rows(table, style)
    encode_columns(table, style, "state", roles.state, MAX_STATES)
    encode_columns(table, style, "action", roles.action, MAX_ACTIONS)
    unnamed_player = Column("player", pl.Series([UNNAMED]), np.zeros(len(table), np.int16))
    return ActionLog(
        table,
        get_label_column(table, style, roles.player) if roles.player else unnamed_player,
        factorize_columns(table.get_column(roles.group or roles.episode).codes),
        (np.diff(episode, prepend=-1) != 0) | np.roll(is_interrupted, 1),
    )
