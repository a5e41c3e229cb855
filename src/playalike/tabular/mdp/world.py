"""A finite Markov decision process with S states and A actions."""

import copy
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from playalike.core import validation
from playalike.core.arrays import Floats, Mask, Sparse, freeze_array
from playalike.core.errors import InputError
from playalike.core.reachability import mark_reaching_states
from playalike.core.sparse_rows import (
    convert_transition_table,
    validate_dense_rows,
    validate_transition_rows,
)
from playalike.tabular.mdp.toy_text import read_toy_text


@dataclass(frozen=True, init=False, repr=False, eq=False)
class World:
    """An immutable MDP, validated on construction.

    Args:
        transitions: (S, A, S), or SciPy sparse (S*A, S) with row s*A + a. Stored as sparse.
        rewards: (S, A) expected reward of each step.
        start: (S,) distribution of the first state.
        discount: in [0, 1]. At 1, every reachable state must be able to reach a terminal one.
        terminal: (S,) mask. A terminal state has no reward and ends the path.
        allowed: (S, A) mask of the actions that a policy may take.

    Rows of terminal states and of disallowed actions are ignored, and stored as zeros.
    """

    transitions: Sparse
    rewards: Floats
    start: Floats
    discount: float
    terminal: Mask
    allowed: Mask

    def __init__(
        self,
        transitions: ArrayLike | Sparse,
        rewards: ArrayLike,
        start: ArrayLike,
        discount: float = 0.99,
        terminal: ArrayLike | None = None,
        allowed: ArrayLike | None = None,
    ) -> None:
        table = convert_transition_table(transitions)
        state_count, action_count = table.shape[1], table.shape[0] // table.shape[1]
        terminal = validation.validate_mask("terminal", terminal, (state_count,), default=False)
        allowed = validation.validate_mask(
            "allowed", allowed, (state_count, action_count), default=True
        )
        allowed[terminal] = False
        if not allowed.all() and (has_no_action := ~terminal & ~allowed.any(axis=1)).any():
            raise InputError(
                f"allowed has no action for non-terminal state {np.argmax(has_no_action)}. "
                "Allow at least one action, or mark the state as terminal."
            )
        rows = validate_transition_rows(table, allowed.ravel())
        start_row = validation.validate_finite_array("start", start, (state_count,))[None]
        start_row = validate_dense_rows(start_row, np.array([True]), lambda _: "start")
        rewards = validation.validate_finite_array("rewards", rewards, (state_count, action_count))
        rewards[~allowed] = 0
        vars(self).update(
            transitions=rows,
            rewards=freeze_array(rewards),
            start=freeze_array(start_row[0]),
            discount=validation.validate_unit_interval("discount", discount),
            terminal=freeze_array(terminal),
            allowed=freeze_array(allowed),
        )
        if self.discount == 1 and self.endless_states.any():
            is_reachable = mark_reaching_states(self.chain(allowed.astype(float)).T, self.start > 0)
            for state in np.flatnonzero(self.endless_states & is_reachable)[:1]:
                raise InputError(
                    f"discount is 1, but an episode in state {state} never ends. "
                    "Mark terminal states, or pass a discount below 1."
                )

    @cached_property
    def endless_states(self) -> Mask:
        """The (S,) mask of states from which no allowed actions lead to a terminal state."""
        return freeze_array(
            ~mark_reaching_states(self.chain(self.allowed.astype(float)), self.terminal)
        )

    @classmethod
    def from_gymnasium(cls, env: Any, discount: float = 0.99) -> World:
        """Read a toy-text environment, such as Taxi, FrozenLake or CliffWalking.

        States and actions keep their order, indexed from zero. If some state can be entered both
        with and without termination, one terminal state is added.
        """
        transitions, rewards, start, terminal = read_toy_text(env)
        return cls(transitions, rewards, start, discount, terminal)

    @property
    def n_states(self) -> int:
        """The number of states, S."""
        return self.rewards.shape[0]

    @property
    def n_actions(self) -> int:
        """The number of actions, A."""
        return self.rewards.shape[1]

    def cap_discount(self, discount: float) -> World:
        """Return a copy of this world whose discount is at most `discount`."""
        world = copy.copy(self)
        vars(world).update(
            discount=min(self.discount, validation.validate_unit_interval("discount", discount))
        )
        return world

    def validate_policy(self, name: str, policy: ArrayLike) -> Floats:
        """Return `policy` as an (S, A) array with exact row sums, and zeros at terminal states.

        Error messages refer to it as `name`.
        """
        table = validation.validate_finite_array(name, policy, self.rewards.shape)
        table = validate_dense_rows(
            table, ~self.terminal, lambda row: f"{name}: the row of state {row}"
        )
        if (is_disallowed := (table > 0) & ~self.allowed).any():
            state, action = np.argwhere(is_disallowed)[0]
            raise InputError(
                f"{name} takes action {action} in state {state}, where it is not allowed. "
                "Set that probability to 0, or allow the action."
            )
        return table

    def chain(self, policy: Floats) -> Sparse:
        """Return the sparse (S, S) transition matrix of the (S, A) `policy`."""
        pair_indices = np.flatnonzero(policy)
        index_dtype = self.transitions.indices.dtype
        row_bounds = np.searchsorted(pair_indices, np.arange(self.n_states + 1) * self.n_actions)
        csr_parts = (
            policy.ravel()[pair_indices],
            pair_indices.astype(index_dtype),
            row_bounds.astype(index_dtype),
        )
        return sparse.csr_array(csr_parts, shape=(self.n_states, policy.size)) @ self.transitions

    def compute_action_values(self, values: Floats) -> Floats:
        """Return the (S, A) action values r + γ P `values`, for (S,) state `values`."""
        next_values = (self.transitions @ values).reshape(self.rewards.shape)
        return self.rewards + self.discount * next_values

    def __repr__(self) -> str:
        return (
            f"World({self.n_states} states, {self.n_actions} actions, "
            f"{self.terminal.sum()} terminal, discount {self.discount:g})"
        )
