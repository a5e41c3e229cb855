"""Cross-correlation of two sign (±1) sequences: exact moments, and delay estimation.

The model is A_t = θ Z_t F_t and B_t = Z_t G_t. The type θ is ±1. The context Z is a Markov chain of
signs whose multiplicative increments have mean ρ, and the noises F and G are independent signs with
κ = E[F] E[G]. The product A_t B_{t+ℓ} at lag ℓ has mean θ κ ρ^ℓ. Products less than ℓ apart are
correlated, because they share increments of Z. The *score* is the mean of n such products.
"""

import math
from dataclasses import dataclass
from numbers import Real

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from playalike.core import validation
from playalike.core.arrays import Floats
from playalike.core.errors import InputError
from playalike.core.intervals import ALPHA

_BATCH_COUNT = 20


@dataclass(frozen=True)
class SignModel:
    """The score's moments and error bound for κ = `kappa`, ρ = `rho` and ℓ = `lag`.

    All values are analytic: none is sampled. `events` is the number of products, n.
    """

    kappa: float
    rho: float
    lag: int = 0

    def __post_init__(self) -> None:
        for name, value in {"kappa": self.kappa, "rho": self.rho}.items():
            if not isinstance(value, Real) or not -1 <= value <= 1:
                raise InputError(f"{name} is {value!r}; expected a number from -1 to 1.")
        validation.validate_integer("lag", self.lag, 0)

    @property
    def mean(self) -> float:
        """The score's mean at θ = 1. The sign of score × mean estimates θ."""
        return self.kappa * self.rho**self.lag

    def variance(self, events: int) -> float:
        """Return the score's variance. Products h < ℓ apart have covariance κ² (ρ^2h - ρ^2ℓ)."""
        events = validation.validate_integer("events", events, 1)
        distances = np.arange(1, min(self.lag, events))
        covariance = self.kappa**2 * float(self.rho) ** (2 * distances) - self.mean**2
        return float(1 - self.mean**2 + 2 * (1 - distances / events) @ covariance) / events

    def error_bound(self, events: int) -> float:
        """Bound the probability of misestimating θ: exp(-n κ² ρ^2ℓ / 2L), L = min(n, max(1, ℓ))."""
        events = validation.validate_integer("events", events, 1)
        return math.exp(-events * self.mean**2 / (2 * min(events, max(1, self.lag))))

    def events_needed(self, error: float) -> int:
        """Return the minimum number of products whose `error_bound` is at most `error`."""
        if self.error_bound(1) <= validation.validate_unit_interval("error", error):
            return 1
        if error == 0 or self.mean**2 < 1e-300:
            raise InputError(
                f"No number of events achieves error={error:g} with a mean of {self.mean:g}. "
                "Pass a positive error, and choose a lag at which the streams are correlated."
            )
        return math.ceil(-2 * max(1, self.lag) * math.log(error) / self.mean**2)


@dataclass(frozen=True)
class Delay:
    """The lag in ticks from a stimulus to its response, with a 95% confidence interval.

    `total` is the reaction delay plus the `offset` between the two clocks. The two are not
    separately identifiable from the streams, so `reaction` and `offset` are None without an anchor.
    """

    total: int
    low: int
    high: int
    offset: float | None

    @property
    def reaction(self) -> float | None:
        """The player's reaction delay in ticks: `total` minus the clock `offset`."""
        return None if self.offset is None else self.total - self.offset

    def __str__(self) -> str:
        summary = f"{self.total} ticks (95%: {self.low} to {self.high}, sampled)"
        if self.offset is None:
            return f"{summary}: reaction delay and clock offset together"
        return f"{summary}: reaction delay {self.reaction:g}, and clock offset {self.offset:g}"


def lagged_score(first: ArrayLike, second: ArrayLike, lag: int = 0) -> float:
    """Return the mean of first[t] × second[t + lag], over all t at which both signs exist."""
    first, second = _validate_signs("first", first), _validate_signs("second", second)
    lag = validation.validate_integer("lag", lag, 0, len(second) - 1)
    event_count = min(len(first), len(second) - lag)
    return float(first[:event_count] @ second[lag : lag + event_count]) / event_count


def estimate_delay(
    stimulus: ArrayLike,
    response: ArrayLike,
    max_lag: int,
    anchor: tuple[float, float] | None = None,
) -> Delay:
    """Estimate the lag in ±`max_lag` that maximizes the absolute cross-correlation of two streams.

    Both streams hold signs. `anchor` is the time of one event on the stimulus clock and on the
    response clock, such as a flash in both recordings. The interval spans the lags that a paired
    t test on 20 batch means, with a Bonferroni correction, does not reject against the best lag.
    It assumes that the context decorrelates within one batch, a twentieth of the streams.
    """
    stimulus, response = (
        _validate_signs("stimulus", stimulus),
        _validate_signs("response", response),
    )
    max_lag = validation.validate_integer("max_lag", max_lag, 1)
    batch_size = (min(len(stimulus), len(response)) - 2 * max_lag) // _BATCH_COUNT
    if batch_size < 1:
        raise InputError(
            f"max_lag is {max_lag}, which requires streams of at least "
            f"{2 * max_lag + _BATCH_COUNT} signs. Pass longer streams, or a smaller max_lag."
        )
    lags = np.arange(-max_lag, max_lag + 1)
    batch_starts = max_lag + batch_size * np.arange(_BATCH_COUNT)
    scores = np.array(
        [
            np.correlate(
                response[start - max_lag : start + batch_size + max_lag],
                stimulus[start : start + batch_size],
            )
            for start in batch_starts
        ]
    )
    best_index = np.argmax(np.abs(scores.sum(axis=0)))
    scores *= np.where(scores.sum(axis=0) < 0, -1, 1)
    differences = scores[:, [best_index]] - scores
    critical_value = -special.stdtrit(_BATCH_COUNT - 1, ALPHA / (2 * len(lags)))
    standard_error = differences.std(axis=0, ddof=1) / np.sqrt(len(differences))
    accepted_lags = lags[differences.mean(axis=0) <= critical_value * standard_error]
    offset = (
        None
        if anchor is None
        else np.diff(validation.validate_finite_array("anchor", anchor, (2,))).item()
    )
    return Delay(int(lags[best_index]), int(accepted_lags[0]), int(accepted_lags[-1]), offset)


def _validate_signs(name: str, value: ArrayLike) -> Floats:
    signs = validation.validate_finite_array(name, value)
    if signs.ndim != 1 or not signs.size:
        raise InputError(
            f"{name} has shape {signs.shape}; expected a non-empty 1-D array of signs."
        )
    if (is_invalid := np.abs(signs) != 1).any():
        raise InputError(
            f"{name}[{np.argmax(is_invalid)}] is {signs[is_invalid][0]:g}; expected -1 or 1."
        )
    return signs
