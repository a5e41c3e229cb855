"""Detection of episodes that were logged more than once.

A duplicate in one fold would leak its original's outcomes into another, and would count as an
independent sample. Short episodes also repeat at random, so a repeat is a duplicate only if its
surprisal (negative log probability, in nats) excludes that:

- the episode is too improbable to occur twice; or
- it is part of a run of consecutive episodes that is too improbable to occur twice; or
- the improbable episodes all occur m times, so only one in m of the other repeats is original.

N is the number of rows. Sequences are compared by a polynomial hash modulo 2**64.
"""

import numpy as np

from playalike.core.arrays import (
    Floats,
    Ints,
    Mask,
    factorize_columns,
    find_first_indices,
    sum_by_index,
)

# Among n episodes, a random repeat with surprisal above 2 log(n) + this has probability below 1e-3.
_SURPRISAL_MARGIN = 7.0
_CONCENTRATIONS = 4.0 ** np.arange(-5, 4)
_MIN_DISTINCT_EPISODES, _MIN_DISTINCT_COUNTS = 20, 4
# In episodes. Shuffled duplicates must not count as runs, because their multiplicity determines the
# fraction of short episodes to keep.
_MIN_RUN_LENGTH = 4
_HASH_BASE = 0x9E3779B97F4A7C15


def find_original_episodes(
    is_episode_start: Mask, state: Ints, state_action: Ints, outcome: Ints, player: Ints, line: Ints
) -> Ints:
    """Return, for each episode, the index of the episode that it duplicates, or else its index.

    Args:
        is_episode_start: (N,) true at the first row of each episode, whose rows are consecutive.
        state, state_action, player: (N,) integer codes.
        outcome: (N,) a code for each combination of reward and next state.
        line: (N,) the row's position in the file. The earliest of equal episodes is the original.
    """
    starts = np.flatnonzero(is_episode_start)
    episode, transition = np.cumsum(is_episode_start) - 1, factorize_columns(state_action, outcome)
    row_hash = _hash_codes(transition) * _compute_powers(np.arange(len(state)) - starts[episode])
    content = np.unique(np.add.reduceat(row_hash, starts), return_inverse=True)[1]
    if content.max() + 1 == len(starts):
        return np.arange(len(starts))

    is_distinct = (find_first_indices(content)[content] == np.arange(len(starts)))[episode]
    row_surprisal = _compute_surprisal(state[is_distinct], state_action[is_distinct])
    row_surprisal += _compute_surprisal(state_action[is_distinct], transition[is_distinct])
    threshold = 2 * np.log(len(starts)) + _SURPRISAL_MARGIN
    is_improbable = sum_by_index(content[episode[is_distinct]], row_surprisal) > threshold
    # Actions may follow a schedule, so only the outcomes make a run improbable.
    outcome_frequency = (
        np.bincount(transition)[transition] / np.bincount(state_action)[state_action]
    )
    outcome_surprisal = sum_by_index(episode, -np.log(outcome_frequency))

    order = np.argsort(line[starts], kind="stable")
    content, player_content = content[order], factorize_columns(content, player[starts])[order]
    is_duplicate = _mark_repeated_runs(player_content, outcome_surprisal[order], threshold)
    is_duplicate &= find_first_indices(player_content)[player_content] < np.arange(len(starts))
    is_duplicate[~is_duplicate] = _mark_excess_repeats(content[~is_duplicate], is_improbable)
    # An earlier recording by the same player takes precedence over one under another name.
    first_by_player = find_first_indices(player_content)[player_content]
    first_occurrence = np.where(
        first_by_player < np.arange(len(starts)),
        first_by_player,
        find_first_indices(content)[content],
    )
    original = np.empty_like(order)
    original[order] = np.where(is_duplicate, order[first_occurrence], order)
    return original


def _compute_surprisal(context: Ints, event: Ints) -> Floats:
    """Return -log P(event | context) for each row, in nats, under a symmetric Dirichlet prior.

    The concentration is the one of `_CONCENTRATIONS` that maximizes the leave-one-out likelihood.
    """
    event = factorize_columns(event)
    context_count, event_count = np.bincount(context)[context], np.bincount(event)[event]
    prior = 1 / max(2, int(np.bincount(context[find_first_indices(event)]).max()))
    sample = slice(None, None, len(event) // 100_000 + 1)
    log_likelihoods = [
        np.log(
            (event_count[sample] - 1 + candidate * prior) / (context_count[sample] - 1 + candidate)
        ).sum()
        for candidate in _CONCENTRATIONS
    ]
    concentration = _CONCENTRATIONS[np.argmax(log_likelihoods)]
    return -np.log((event_count + concentration * prior) / (context_count + concentration))


def _mark_repeated_runs(content: Ints, surprisal: Floats, threshold: float) -> Mask:
    """Return a mask of the episodes in a run that occurred earlier and has `threshold` surprisal.

    `content`, a code that equal episodes share, and `surprisal` have one entry per episode, in file
    order.
    """
    episode_count = len(content)
    # Sorting the logs makes equal episodes adjacent, so adjacent repeats add no surprisal.
    cumulative = np.append(0, np.cumsum(surprisal * (np.diff(content, prepend=-1) != 0)))
    end = np.searchsorted(cumulative, cumulative[:-1] + threshold)
    end = np.maximum(end, np.arange(episode_count) + _MIN_RUN_LENGTH)
    start = np.flatnonzero(end <= episode_count)
    terms = _hash_codes(content) * _compute_powers(np.arange(episode_count))
    prefix = np.append(np.uint64(0), np.cumsum(terms))
    run_hash = (prefix[end[start]] - prefix[start]) * _compute_powers(episode_count - start)
    run = np.unique(run_hash, return_inverse=True)[1]
    repeated_starts = start[find_first_indices(run)[run] < np.arange(len(run))]
    coverage_change = sum_by_index(repeated_starts, None, episode_count + 1) - sum_by_index(
        end[repeated_starts], None, episode_count + 1
    )
    return np.cumsum(coverage_change)[:-1] > 0


def _mark_excess_repeats(content: Ints, is_improbable: Mask) -> Mask:
    """Return a mask of the repeats of improbable episodes, and an equal fraction of the others.

    `content` has one code per episode, and `is_improbable` has one entry per code.
    """
    counts, multiplicity = np.bincount(content), 1.0
    if is_improbable.sum() >= _MIN_DISTINCT_EPISODES:
        improbable_counts = counts[is_improbable]
        multiplicity = float(improbable_counts.clip(max=np.quantile(improbable_counts, 0.9)).mean())
    elif len(counts) >= _MIN_DISTINCT_EPISODES and len(np.unique(counts)) >= _MIN_DISTINCT_COUNTS:
        multiplicity = float(np.gcd.reduce(counts))
    original_count = np.where(is_improbable, 1, np.round(counts / multiplicity).clip(min=1))
    order = np.argsort(content, kind="stable")
    rank = np.empty_like(order)
    rank[order] = np.arange(len(order)) - (np.cumsum(counts) - counts)[content[order]]
    return rank >= original_count[content]


def _hash_codes(codes: Ints) -> Ints:
    """Map each code to a pseudorandom 64-bit integer, with a fixed seed."""
    return np.random.default_rng(0).integers(2**64, size=int(codes.max()) + 1, dtype=np.uint64)[
        codes
    ]


def _compute_powers(exponents: Ints) -> Ints:
    """Return `_HASH_BASE ** (exponents + 1)`, modulo 2**64."""
    return np.cumprod(np.full(exponents.max(initial=0) + 1, _HASH_BASE, np.uint64))[exponents]
