"""The world in which a fold's held-out drift is measured.

Drift is nonlinear in the transitions, so in a world estimated from one fold alone, sampling noise
would dominate it. Instead, each transition row is interpolated from the fitted row toward the
held-out frequencies, until its expected distance from the fitted row equals that of the true row.
"""

from dataclasses import replace

import numpy as np

from playalike.core.arrays import divide_or_zero, scale_rows
from playalike.tabular.estimation.counts import Counts
from playalike.tabular.estimation.model import Model
from playalike.tabular.estimation.transitions import sum_transition_counts
from playalike.tabular.mdp.world import World


def build_held_out_world(model: Model, held_out: Counts) -> World:
    """Interpolate `model.world` toward `held_out`, the counts that its training data exclude."""
    index, td_error = model.index, model.td_model.compute_td_errors(model.index, held_out)
    step_weight = model.transitions.compute_step_weights(
        held_out
    ) * model.advantages.compute_skill_weights(held_out, td_error, model.player)
    transition_counts = sum_transition_counts(index, held_out, step_weight)
    step_counts = transition_counts.sum(axis=1)
    effective_counts = divide_or_zero(
        step_counts**2, sum_transition_counts(index, held_out, step_weight**2).sum(axis=1)
    )
    held_out_weight = np.sqrt(effective_counts / (effective_counts + model.transitions.support + 1))
    rows = scale_rows(model.transitions.rows, 1 - held_out_weight) + scale_rows(
        transition_counts, divide_or_zero(held_out_weight, step_counts)
    )
    return model.build_world(replace(model.transitions, rows=rows).tie_rows(index).rows)
