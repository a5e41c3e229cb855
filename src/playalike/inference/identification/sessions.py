"""Sessions, the units that calibration holds out, and the trial queries sampled from them."""

from dataclasses import dataclass

import numpy as np

from playalike.core.arrays import Ints, factorize_columns, find_first_indices
from playalike.core.errors import InputError
from playalike.data.action_log import ActionLog

_TARGET_SESSION_STEPS = 200
_PARTS_PER_PLAYER = 4  # the minimum number of sessions per player, if the groups allow it
_MIN_SESSIONS = 8
_TRIAL_LENGTHS = (10, 40, 150, 600, 2400)  # in steps
_MAX_TRIALS_PER_SESSION = 4  # for each trial length


@dataclass(frozen=True)
class Sessions:
    """A session is one player's steps in one group, or in several consecutive short groups.

    If too few players have two groups, each player's steps are split into contiguous blocks
    instead, and `is_blocked` is true.
    """

    session: Ints  # (step_count,): the session of each step; sorted by player, then session
    player: Ints  # (session_count,): the player of each session
    is_blocked: bool

    @classmethod
    def from_groups(cls, player: Ints, group: Ints) -> Sessions:
        """Assign steps to sessions. The (step_count,) inputs are sorted by player, then group."""
        offset = np.arange(len(player)) - find_first_indices(player)[player]
        player_step_count, player_group = (
            np.bincount(player)[player],
            factorize_columns(player, group),
        )
        session_size = (player_step_count // _PARTS_PER_PLAYER).clip(1, _TARGET_SESSION_STEPS)
        merged_part = offset[find_first_indices(player_group)][player_group] // session_size
        # A player with two groups must keep at least two sessions after merging.
        has_single_part = (np.bincount(player, merged_part) == 0)[player]
        sessions = cls._build_from_parts(
            player, np.where(has_single_part, player_group, merged_part), is_blocked=False
        )
        if len(sessions.list_testable_sessions()) >= _MIN_SESSIONS:
            return sessions
        return cls._build_from_parts(
            player, offset * _PARTS_PER_PLAYER // player_step_count, is_blocked=True
        )

    @classmethod
    def _build_from_parts(cls, player: Ints, part: Ints, is_blocked: bool) -> Sessions:
        session = factorize_columns(player, part)
        return cls(session, player[find_first_indices(session)], is_blocked)

    def list_testable_sessions(self) -> Ints:
        """Return the sessions that can be held out, because their player has another session."""
        return np.flatnonzero(np.bincount(self.player)[self.player] > 1)


@dataclass(frozen=True)
class Trials:
    """Contiguous ranges of catalog steps, each identified with its session held out."""

    session: Ints
    first_step: Ints  # the index of the first step
    length: Ints  # in steps

    def __len__(self) -> int:
        return len(self.session)

    def __getitem__(self, indices: Ints) -> Trials:
        return Trials(self.session[indices], self.first_step[indices], self.length[indices])

    def list_steps(self) -> tuple[Ints, Ints]:
        """Return the concatenated step indices of all trials, and each trial's end offset."""
        ends = np.cumsum(self.length)
        return np.arange(ends[-1]) + np.repeat(
            self.first_step - ends + self.length, self.length
        ), ends


def sample_trials(action_log: ActionLog, sessions: Sessions, max_trials: int) -> Trials:
    """Return at most `max_trials` trials of several lengths, evenly spaced within sessions."""
    testable_sessions = sessions.list_testable_sessions()
    if len(testable_sessions) < _MIN_SESSIONS:
        raise InputError(
            f"{action_log.table.name} has too few steps for calibration: {len(testable_sessions)} "
            f"sessions can be held out; expected at least {_MIN_SESSIONS}. Add more steps."
        )
    session_starts, session_sizes = (
        find_first_indices(sessions.session)[testable_sessions],
        np.bincount(sessions.session)[testable_sessions],
    )
    max_length = np.sort(session_sizes)[-max(_MIN_SESSIONS, len(session_sizes) // 4)]
    candidates = [
        (session, first, length)
        for length in [
            trial_length for trial_length in _TRIAL_LENGTHS if trial_length <= max_length
        ]
        or [max_length]
        for session, session_start, size in zip(
            testable_sessions, session_starts, session_sizes, strict=True
        )
        for first in np.linspace(
            session_start,
            session_start + size - length,
            min(_MAX_TRIALS_PER_SESSION, size // length),
            dtype=int,
        )
    ]
    selected_indices = np.sort(np.random.default_rng(0).permutation(len(candidates))[:max_trials])
    return Trials(*np.array(candidates)[selected_indices].T)
