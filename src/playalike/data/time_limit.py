"""Detection of a time limit, which ends episodes independently of the state and the action.

A model that treated such a termination as a transition would predict that an agent can delay it.
"""

from dataclasses import replace

import numpy as np

from playalike.core.arrays import compute_run_offsets, divide_or_zero, sum_by_index
from playalike.data.dataset import TRUNCATED, Dataset

# The minimum total surprisal, in nats, of the terminations at the maximum episode length, given
# only their state-action pairs.
_MIN_SURPRISAL = 15.0
_MIN_TERMINATED_FRACTION = 0.98


def mark_time_limit(dataset: Dataset) -> Dataset:
    """Set `time_limit`, if there is one, and treat the terminations that it causes as truncations.

    The limit is the maximum episode length, if an episode of that length is truncated, or if nearly
    all of them terminate, and their last state-action pairs do not explain that. An existing
    `dataset.time_limit` is kept.
    """
    step_index, terminal_state = (
        compute_run_offsets(dataset.is_episode_start),
        len(dataset.space.states),
    )
    max_length = dataset.time_limit or int(step_index.max()) + 1
    is_last, is_terminated = step_index == max_length - 1, dataset.next_state == terminal_state
    termination_rate = divide_or_zero(
        sum_by_index(dataset.state_action, is_terminated), sum_by_index(dataset.state_action, None)
    )[dataset.state_action]
    is_forced = is_last & is_terminated & (termination_rate < 1)
    always_terminates = is_terminated[is_last].mean() >= _MIN_TERMINATED_FRACTION
    is_unexplained = -np.log(termination_rate[is_forced]).sum() >= _MIN_SURPRISAL
    if dataset.time_limit or (always_terminates and is_unexplained):
        # A state-action pair that always terminates remains terminal at the limit.
        next_state = np.where(is_forced, TRUNCATED, dataset.next_state).astype(
            dataset.next_state.dtype
        )
        return replace(dataset, next_state=next_state, time_limit=max_length)
    is_truncated = is_last & (dataset.next_state == TRUNCATED)
    return replace(dataset, time_limit=max_length) if is_truncated.any() else dataset
