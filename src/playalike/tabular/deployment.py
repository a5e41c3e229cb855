"""From a policy table over a dataset's states to the running agent."""

import numpy as np

from playalike.core.arrays import Floats, find_first_indices
from playalike.core.labels import Labels, normalize_name
from playalike.runtime.agent import Agent
from playalike.runtime.policy_table import PolicyTable
from playalike.tabular.cross_fit import TabularCrossFit


def build_agent(cross_fit: TabularCrossFit, policy: Floats) -> Agent:
    """Return the agent of an (S + 1, A) `policy`. Its states have no hidden columns."""
    space, style, clone = cross_fit.dataset.space, cross_fit.dataset.style, cross_fit.model.clone
    rows = (
        np.arange(len(space.states))
        if space.observation_index is None
        else find_first_indices(space.observation_index)
    )
    visible = space.states.drop_columns(style.columns.hidden)
    states = Labels(visible.columns, tuple(visible.rows[row] for row in rows))
    table = PolicyTable.from_arrays(
        states, space.actions, space.memory, space.is_logged[rows], clone.policy[rows], policy[rows]
    )
    situation_names = set(map(normalize_name, style.style.situation))
    situation = tuple(name for name in states.columns if normalize_name(name) in situation_names)
    # The fallback averages over states by the player's own visits, so that it keeps their style.
    visit_counts = np.round(clone.player_counts.sum(axis=1)[rows] + 0.01, 2).tolist()
    return Agent(
        table, situation, visit_counts, space.memory, style.bins, style.columns.legal is not None
    )
