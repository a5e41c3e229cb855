"""Tests for promoting a candidate over an incumbent, with family-wise error control.

Candidate j is tested at level α_j = risk / (j (j + 1)), so the levels of all candidates sum to at
most `risk` (alpha spending). Outcomes are fresh, independent paired differences in [-1, 1].
"""

from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from playalike.core import validation
from playalike.core.arrays import Floats
from playalike.core.errors import InputError
from playalike.core.intervals import ALPHA, compute_log_growth, compute_log_wealth

Test = Literal["betting", "fixed"]


@dataclass(frozen=True)
class Decision:
    """A verdict, and the number of pairs that it used. "open" means that more pairs are needed."""

    verdict: Literal["promoted", "rejected", "open"]
    pairs: int


def allocate_alpha(candidate: int, risk: float) -> float:
    """Return the significance level of the `candidate`-th test, counting from 1."""
    if not 0 < validation.validate_unit_interval("risk", risk) < 1:
        raise InputError(
            f"risk is {risk}; expected a number strictly between 0 and 1, such as 0.05."
        )
    return risk / (validation.validate_integer("candidate", candidate, 1) * (candidate + 1))


def promotion_margin(candidate: int, pairs: int, risk: float = ALPHA) -> float:
    """Return the Hoeffding margin by which the fixed test's mean must exceed the minimum gain."""
    return float(
        np.sqrt(
            -2
            * np.log(allocate_alpha(candidate, risk))
            / validation.validate_integer("pairs", pairs, 1)
        )
    )


def promotion_test(
    outcomes: ArrayLike,
    candidate: int = 1,
    risk: float = ALPHA,
    minimum_gain: float = 0.0,
    test: Test = "betting",
) -> Decision:
    """Test whether the mean of `outcomes` exceeds `minimum_gain`.

    The fixed test requires a sample size that was chosen in advance. The betting test is valid at
    any stopping time. It bets against a mean of `minimum_gain`, and promotes when its wealth
    reaches 1 / α, where α is the candidate's significance level. It rejects when the wealth of the
    opposite bet reaches 20.
    """
    outcomes, null_mean = validate_outcomes(outcomes), validate_test_parameters(minimum_gain, test)
    alpha = allocate_alpha(candidate, risk)
    if not len(outcomes):
        return Decision("open", 0)
    if test == "fixed":
        exceeds_margin = outcomes.mean() > null_mean + promotion_margin(
            candidate, len(outcomes), risk
        )
        return Decision("promoted" if exceeds_margin else "rejected", len(outcomes))
    is_better, is_worse = (
        compute_log_wealth(
            compute_log_growth(1 + sign * outcomes, 1 + sign * null_mean).cumsum(axis=1)
        )
        >= -np.log(level)
        for sign, level in ((1, alpha), (-1, ALPHA))
    )
    if not (is_decided := is_better | is_worse).any():
        return Decision("open", len(outcomes))
    stopping_index = int(is_decided.argmax())
    return Decision("promoted" if is_better[stopping_index] else "rejected", stopping_index + 1)


def pairs_needed(
    gain: float,
    spread: float,
    candidate: int = 1,
    risk: float = ALPHA,
    minimum_gain: float = 0.0,
    test: Test = "betting",
    power: float = 0.8,
) -> int:
    """Return the approximate pair count that promotes a true `gain` with probability `power`.

    `spread` is the standard deviation of one outcome. This is a normal approximation. For the
    betting test it considers only the best single stake, so it slightly overestimates.
    """
    null_mean, spread = (
        validate_test_parameters(minimum_gain, test),
        validation.validate_unit_interval("spread", spread),
    )
    if (
        validation.validate_unit_interval("gain", gain) <= null_mean
        or not 0 < validation.validate_unit_interval("power", power) < 1
    ):
        raise InputError(
            f"gain is {gain}, minimum_gain is {minimum_gain} and power is {power}; expected "
            "gain > minimum_gain and 0 < power < 1."
        )
    if test == "fixed":
        unit_margin = promotion_margin(candidate, 1, risk) + special.ndtri(power) * spread
        return int(np.ceil((unit_margin / (gain - null_mean)) ** 2))
    log_growths = compute_log_growth(
        1 + np.clip([gain - spread, gain + spread], -1, 1), 1 + null_mean
    )
    growth_mean, growth_std = (
        log_growths.mean(axis=1)[:, None],
        log_growths.std(axis=1)[:, None] + 1e-9,
    )
    # Log wealth is approximately a Brownian motion with drift. The reflection principle gives the
    # probability that it has crossed the threshold, for each stake and sample size.
    log_threshold, sample_sizes = (
        np.log(len(log_growths) / allocate_alpha(candidate, risk)),
        1.005 ** np.arange(6000),
    )
    log_wealth_std = growth_std * np.sqrt(sample_sizes)
    log_reflection_term = 2 * growth_mean * log_threshold / growth_std**2 + special.log_ndtr(
        -(log_threshold + growth_mean * sample_sizes) / log_wealth_std
    )
    crossing_probability = special.ndtr(
        (growth_mean * sample_sizes - log_threshold) / log_wealth_std
    ) + np.exp(log_reflection_term.clip(max=0)) * (spread > 1e-6)
    return int(
        np.ceil(
            sample_sizes[np.append(crossing_probability.max(axis=0)[:-1] >= power, True).argmax()]
        )
    )


def validate_test_parameters(minimum_gain: float, test: str) -> float:
    """Validate the name `test`, and return `minimum_gain` as a float in [0, 1)."""
    validation.validate_choice("test", test, get_args(Test))
    if validation.validate_unit_interval("minimum_gain", minimum_gain) == 1:
        raise InputError(
            "minimum_gain is 1, the maximum of an outcome; expected a number in [0, 1)."
        )
    return float(minimum_gain)


def validate_outcomes(outcomes: ArrayLike) -> Floats:
    """Return `outcomes` as a one-dimensional array of floats in [-1, 1]."""
    values = validation.validate_finite_array("outcomes", outcomes)
    if values.ndim != 1:
        raise InputError(
            f"outcomes has shape {values.shape}; expected one dimension, with one number per pair."
        )
    if (is_out_of_range := np.abs(values) > 1).any():
        raise InputError(
            f"outcomes[{is_out_of_range.argmax()}] is {values[is_out_of_range.argmax()]:g}; "
            "expected a number in [-1, 1]. Divide all differences by the maximum possible one."
        )
    return values
