"""Elimination of candidate worlds by a likelihood ratio test, to drop their constraints."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from playalike.core import validation
from playalike.core.errors import InputError
from playalike.core.intervals import ALPHA
from playalike.tabular.mdp.world import World


def plausible_worlds(worlds: Sequence[World], steps: ArrayLike, risk: float = ALPHA) -> list[World]:
    """Return the `worlds` that `steps` does not eliminate, in descending order of likelihood.

    `steps` has shape (n, 3), with rows of (state, action, next state). A world is eliminated if the
    mean likelihood of all candidates is at least 1 / `risk` times its likelihood. By Ville's
    inequality, the true world is eliminated with probability at most `risk`, for any behavior
    policy and any stopping rule.
    """
    risk = validation.validate_unit_interval("risk", risk)
    if len({world.rewards.shape for world in worlds}) != 1:
        raise InputError(
            f"worlds has the (states, actions) shapes {[world.rewards.shape for world in worlds]}. "
            "Pass at least one world, all with the same shape."
        )
    state_count, action_count = worlds[0].rewards.shape
    table = validation.validate_finite_array("steps", steps)
    if table.size == 0:
        return list(worlds)
    if table.ndim != 2 or table.shape[1] != 3:
        raise InputError(
            f"steps has shape {table.shape}; expected (n, 3). "
            "Pass rows of (state, action, next state)."
        )
    if (
        is_invalid := (table < 0)
        | (table >= (state_count, action_count, state_count))
        | (table % 1 > 0)
    ).any():
        row = int(np.argmax(is_invalid.any(axis=1)))
        raise InputError(
            f"steps[{row}] is {table[row].tolist()}. Pass integer indices from 0, for "
            f"{state_count} states and {action_count} actions."
        )
    state, action, next_state = table.astype(np.int64).T
    with np.errstate(divide="ignore"):
        log_likelihoods = np.array(
            [
                np.log(world.transitions[state * action_count + action, next_state]).sum()
                for world in worlds
            ]
        )
        if log_likelihoods.max() == -np.inf:
            raise InputError(
                "steps has probability 0 in every world. Add the true world to worlds."
            )
        threshold = special.logsumexp(log_likelihoods) + np.log(risk / len(worlds))
    return [
        worlds[index]
        for index in np.argsort(-log_likelihoods, kind="stable")
        if log_likelihoods[index] > threshold
    ]
