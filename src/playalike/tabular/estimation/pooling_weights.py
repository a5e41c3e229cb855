"""Partial pooling: the weight of other players' steps in the target player's estimates.

The prior sample size is the step count at which a state-action pair's sampling variance equals its
between-player variance. Any number of other players' steps counts as at most that many of the
target player's. An infinite one gives complete pooling.
"""

from collections.abc import Callable

import numpy as np

from playalike.core.arrays import Floats

_PRIOR_SAMPLE_SIZE_GRID = (*3.0 ** np.arange(8), np.inf)


def compute_pooling_weights(other_step_counts: Floats, prior_sample_size: float) -> Floats:
    """Return the weight in (0, 1] of another player's step, for each state-action pair.

    The weighted total of `other_step_counts` never exceeds `prior_sample_size`.
    """
    return 1 / (1 + other_step_counts / prior_sample_size)


def select_prior_sample_size(
    compute_log_likelihood: Callable[[float], float], threshold: float
) -> float:
    """Return the prior sample size that maximizes the target player's held-out log likelihood.

    The result is infinite unless a finite one is better by at least `threshold` nats.
    """
    log_likelihoods = np.array([compute_log_likelihood(size) for size in _PRIOR_SAMPLE_SIZE_GRID])
    log_likelihoods[-1] += threshold
    return float(_PRIOR_SAMPLE_SIZE_GRID[np.argmax(log_likelihoods)])
