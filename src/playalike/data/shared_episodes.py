"""Reward attribution and termination for episodes in which several players act.

A player's view of a shared episode is a semi-Markov process. It consists of that player's steps,
and each step receives the team's rewards up to that player's next step. Teammates are then part of
the environment.
"""

from dataclasses import dataclass

import numpy as np

from playalike.core.arrays import (
    Floats,
    Ints,
    Mask,
    factorize_columns,
    find_first_indices,
    sum_by_index,
)
from playalike.core.errors import InputError
from playalike.data import fields
from playalike.data.rows import filter_names, get_label_column, mark_selected_rows
from playalike.data.step_order import read_step_column
from playalike.data.style import Style
from playalike.data.table import Table

# The logs count as shared when this fraction of the players' episodes continue with another player.
_MIN_HANDOVER_FRACTION = 0.02
_MIN_ZERO_SUM_FRACTION = 0.9


@dataclass(frozen=True)
class SharedOutcomes:
    """Each row's line and reward, and whether its episode terminates, in file order."""

    lines: Ints
    reward: Floats
    is_episode_terminated: Mask


@dataclass(frozen=True)
class _Timeline:
    """The rows of all players, sorted by episode and step. `row` is each one's table index."""

    row: Ints
    episode: Ints
    player: Ints
    step: Floats
    reward: Floats
    is_terminated: Mask
    is_truncated: Mask

    def mark_last_rows(self, key: Ints) -> Mask:
        """Return a mask of the last row of each value of `key`."""
        return np.bincount(len(key) - 1 - find_first_indices(key[::-1]), minlength=len(key)) > 0

    def mark_handovers(self) -> Mask:
        """Return a mask of the rows after which only other players act, with no end flag.

        Separate episodes of different players may have the same label. They are excluded, because
        they repeat step numbers too, or are far apart both in steps and in the file.
        """
        has_next_row = np.append(np.diff(self.episode) == 0, False)
        step_gap = np.append(np.diff(self.step), np.inf)
        has_repeated_step = sum_by_index(self.episode, has_next_row & (step_gap == 0)) > 0
        is_adjacent = (step_gap <= 1) | (np.append(np.diff(self.row), 0) == 1)
        return (
            self.mark_last_rows(factorize_columns(self.episode, self.player))
            & has_next_row
            & is_adjacent
            & ~(self.is_terminated | self.is_truncated | has_repeated_step[self.episode])
        )

    def mark_terminated(self, key: Ints) -> Mask:
        """Return a mask of the rows whose value of `key` is terminated at its last step."""
        last_step = np.full(key.max() + 1, -np.inf)
        np.maximum.at(last_step, key, self.step)
        return sum_by_index(key, self.is_terminated & (self.step == last_step[key]))[key] > 0


def compute_shared_outcomes(table: Table, style: Style) -> SharedOutcomes:
    """Credit each step with its team's rewards, and terminate an episode for all of its players.

    Without `columns.team`, rewards are not shared between players.

    Raises:
        InputError: `columns.team` is absent, and the players may be teammates.
    """
    timeline = _build_timeline(table, style)
    is_handover = timeline.mark_handovers()
    if style.columns.team:
        team = factorize_columns(
            timeline.episode, table.get_column(style.columns.team).codes[timeline.row]
        )
        reward = _sum_team_rewards(timeline, team)
    else:
        team, reward = factorize_columns(timeline.episode, timeline.player), timeline.reward
        if is_handover.sum() < _MIN_HANDOVER_FRACTION * (team.max() + 1):
            is_handover[:] = False
        else:
            _check_zero_sum(table, style, timeline, is_handover)
    is_joint = sum_by_index(timeline.episode, is_handover)[timeline.episode] > 0
    is_terminated = timeline.mark_terminated(team)
    is_terminated |= is_joint & timeline.mark_terminated(timeline.episode)
    file_order = np.argsort(timeline.row)
    return SharedOutcomes(
        table.lines[timeline.row[file_order]], reward[file_order], is_terminated[file_order]
    )


def _build_timeline(table: Table, style: Style) -> _Timeline:
    """Sort the rows that [where] selects and, with `columns.team`, the rest of their episodes."""
    roles, is_selected = style.columns, mark_selected_rows(table, style)
    episode = factorize_columns(
        *(table.get_column(name).codes for name in filter_names(roles.group, roles.episode))
    )
    if roles.team:
        is_selected = sum_by_index(episode, is_selected)[episode] > 0
    rows = np.flatnonzero(is_selected)
    table = table.select_rows(rows)
    if roles.team:
        get_label_column(table, style, roles.team)
    step = read_step_column(table, roles.step) if roles.step else rows.astype(float)
    order = np.lexsort((step, episode[rows]))
    is_terminated, is_truncated = (
        fields.read_flags(table, table.get_column(name))[order]
        if name
        else np.zeros(len(rows), bool)
        for name in (roles.terminated, roles.truncated)
    )
    return _Timeline(
        rows[order],
        factorize_columns(episode[rows[order]]),
        table.get_column(roles.player or roles.episode).codes[order],
        step[order],
        fields.read_numbers(table, table.get_column(roles.reward))[order],
        is_terminated,
        is_truncated,
    )


def _sum_team_rewards(timeline: _Timeline, team: Ints) -> Floats:
    """Return, for each row, the sum of its team's rewards from its step to its player's next step.

    `team` has one code per row, which identifies the episode and the team.
    """
    tick = factorize_columns(team, np.unique(timeline.step, return_inverse=True)[1])
    first_row = find_first_indices(tick)
    tick_reward = sum_by_index(tick, timeline.reward)
    # If simultaneous rows always have equal rewards, each is the team reward, which counts once.
    if np.array_equal(timeline.reward, timeline.reward[first_row][tick]):
        tick_reward = timeline.reward[first_row]
    player_episode = factorize_columns(team, timeline.player)
    order = np.lexsort((tick, player_episode))
    team_end = np.cumsum(np.bincount(team[first_row]))[team[order]]
    has_next_row = np.append(np.diff(player_episode[order]) == 0, False)
    next_tick = np.where(has_next_row, np.roll(tick[order], -1), team_end)
    # Summing each range, and not subtracting cumulative sums, keeps equal rewards exactly equal.
    bounds = np.column_stack([tick[order], next_tick]).ravel()
    reward = np.empty(len(order))
    reward[order] = np.add.reduceat(np.append(tick_reward, 0), bounds)[::2]
    return reward


def _check_zero_sum(table: Table, style: Style, timeline: _Timeline, is_handover: Mask) -> None:
    """Raise `InputError` unless the episodes with a handover are zero-sum, as for opponents."""
    magnitude = sum_by_index(timeline.episode, np.abs(timeline.reward))
    has_shared_reward = (sum_by_index(timeline.episode, is_handover) > 0) & (magnitude > 0)
    is_zero_sum = np.abs(sum_by_index(timeline.episode, timeline.reward)) <= 1e-9 * magnitude
    if (is_zero_sum & has_shared_reward).sum() >= _MIN_ZERO_SUM_FRACTION * has_shared_reward.sum():
        return
    roles, index = style.columns, int(np.argmax(is_handover))
    row, next_row = timeline.row[index : index + 2].tolist()
    raise InputError(
        f'{table.format_location(row)}: episode "{table.get_column(roles.episode).get_label(row)}" '
        f"continues in {table.format_relative_location(next_row, row)} with another player, so "
        "episodes are shared, and columns.team is not set. If teammates share rewards, add team = "
        '"COLUMN" under [columns], naming a column with one label a team. If each player\'s '
        f'rewards are their own, add team = "{roles.player}".'
    )
