"""Check `EvidenceTree` against replay, and identify the player before and after calibration.

Each of 3,000 short sequences is drawn from one of four hypotheses. A hypothesis pairs a player, who
is biased toward one sign, with a world, whose sensor may flip signs. The bias is weaker in one of
two hidden modes. A sequence identifies only the product of player and world, so accuracy is 50%
until a probe calibrates the sensor. Calibration changes only the prior, so the tree is not rebuilt.
"""

import itertools

import numpy as np

import playalike

SEQUENCE_COUNT, LENGTHS = 1_000, (8, 16, 32)
PLAYER, WORLD = np.array(list(itertools.product([-1, 1], repeat=2))).T
BIAS = np.array([0.7, 0.35])  # the mean of the player's sign in each hidden mode
PLUS_PROBABILITY = (1 + (PLAYER * WORLD)[:, None] * BIAS) / 2
CATALOG = playalike.Catalog(
    start=np.full((4, 2), 0.5),
    transition=np.tile([[0.9, 0.1], [0.2, 0.8]], (4, 1, 1)),
    emission=np.stack([1 - PLUS_PROBABILITY, PLUS_PROBABILITY], axis=-1),
)


def sample_sequence(true_hypothesis, length, rng):
    mode_probabilities, symbols = CATALOG.start[true_hypothesis], []
    for draws in rng.random((length, 2)):
        mode = int(draws[0] < mode_probabilities[1])
        symbols.append(int(draws[1] < PLUS_PROBABILITY[true_hypothesis, mode]))
        mode_probabilities = CATALOG.transition[true_hypothesis, mode]
    return np.array(symbols)


def run_trial(length, rng):
    """Return the tree's log-likelihood error, and whether each prior identifies the player."""
    true_hypothesis = rng.integers(4)
    symbols = sample_sequence(true_hypothesis, length, rng)
    # Insert one event with the wrong symbol, and then revise it.
    corrupted_index = rng.integers(length)
    corrupted_symbols = symbols ^ (np.arange(length) == corrupted_index)
    tree = playalike.EvidenceTree(*CATALOG, corrupted_symbols, block=2)
    tree.revise(corrupted_index, symbols[corrupted_index])
    error = np.abs(tree.log_likelihood() - playalike.log_likelihood(*CATALOG, symbols)).max()
    priors = np.full(4, 1 / 4), np.equal(WORLD, WORLD[true_hypothesis]) / 2
    # Ties are broken at random.
    posterior_means = [tree.posterior(prior) @ PLAYER + rng.normal(scale=1e-9) for prior in priors]
    return error, *(np.sign(posterior_means) == PLAYER[true_hypothesis])


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    print("events  tree against replay  right before calibration  right after")
    for length in LENGTHS:
        errors, is_correct_before, is_correct_after = np.array(
            [run_trial(length, rng) for _ in range(SEQUENCE_COUNT)]
        ).T
        print(
            f"{length:6}  {errors.max():19.0e}  "
            f"{is_correct_before.mean():24.1%}  {is_correct_after.mean():11.1%}"
        )
