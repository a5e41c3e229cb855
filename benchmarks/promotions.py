"""False promotion rates of the promotion tests, and the pair counts that give 80% power."""

import numpy as np

from playalike import pairs_needed, promotion_margin, promotion_test

GAIN, STANDARD_DEVIATION = 0.05, 0.3
NULL_SAMPLERS = {  # Samplers of paired outcomes with mean 0, the null hypothesis.
    "normal": lambda rng, size: rng.normal(0, STANDARD_DEVIATION, size).clip(-1, 1),
    "coin": lambda rng, size: rng.choice([-1.0, 1.0], size),
    "rare disaster": lambda rng, size: np.where(rng.random(size) < 0.02, -0.98, 0.02),
    "rare windfall": lambda rng, size: np.where(rng.random(size) < 0.1, 0.9, -0.1),
}


def measure_false_promotion_rate(
    sample_outcomes, test, lifetime_count, candidate_count, pair_count
):
    """Return the family-wise error rate: the fraction of lifetimes with any promotion.

    A lifetime tests `candidate_count` candidates, each on `sample_outcomes(rng, pair_count)`.
    """
    rng, candidate_numbers = np.random.default_rng(0), range(1, candidate_count + 1)
    return np.mean(
        [
            any(
                promotion_test(sample_outcomes(rng, pair_count), number, test=test).verdict
                == "promoted"
                for number in candidate_numbers
            )
            for _ in range(lifetime_count)
        ]
    )


def find_pairs_for_power(run_count):
    """Return the pair counts at which the betting and fixed tests have 80% power on candidate 1."""
    outcomes = (
        np.random.default_rng(1).normal(GAIN, STANDARD_DEVIATION, (run_count, 6000)).clip(-1, 1)
    )
    decisions = [promotion_test(run[:2000]) for run in outcomes]
    stopping_times = [
        decision.pairs if decision.verdict == "promoted" else 10**9 for decision in decisions
    ]
    pair_counts = np.arange(1, 6001)
    is_above_margin = outcomes.cumsum(axis=1) / pair_counts > promotion_margin(1, 1) / np.sqrt(
        pair_counts
    )
    return int(np.quantile(stopping_times, 0.8)), int(
        pair_counts[np.argmax(is_above_margin.mean(axis=0) >= 0.8)]
    )


if __name__ == "__main__":
    for name, sample_outcomes in NULL_SAMPLERS.items():
        rates = [
            measure_false_promotion_rate(sample_outcomes, test, 2000, 10, 1000)
            for test in ("betting", "fixed")
        ]
        print(f"{name}: {rates[0]:.2%} of lifetimes err by betting, {rates[1]:.2%} if fixed")
    betting, fixed = find_pairs_for_power(4000)
    print(f"For 80% power: {betting} by betting, {fixed} fixed, a ratio of {fixed / betting:.1f}")
    print(
        "pairs_needed says",
        [pairs_needed(GAIN, STANDARD_DEVIATION, test=t) for t in ("betting", "fixed")],
    )
