"""The tensor planner: sampling-based model predictive control with global proposals.

Each iteration scores n candidates, each a sequence of H controls of dimension d, and refits a
Gaussian to the best. Paths of a tensor graph span the control box independently of the current
plan, so they escape local optima that Gaussian noise around the plan does not.
"""

from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import Any, get_args

import numpy as np
from numpy.typing import ArrayLike

from playalike.core import validation
from playalike.core.arrays import Floats, divide_or_zero
from playalike.core.errors import InputError
from playalike.core.limits import MAX_PLANNED_CONTROLS
from playalike.planning.mpc.box import Box
from playalike.planning.mpc.curves import Curve, Interpolation, Spacing
from playalike.planning.mpc.gaussian import fill_antithetic_samples
from playalike.planning.mpc.graph import build_even_grid, interpolate_paths
from playalike.planning.mpc.sample_weights import (
    Fit,
    add_movement_penalty,
    compute_mean_square_distances,
    compute_sample_weights,
)

_MIN_STD_FRACTION = 0.1  # of the initial standard deviation
_STALE_PLAN_FRACTION = 0.15  # A warm start is stale if this fraction of candidates outscores it.


class TensorPlanner:
    """A receding-horizon planner that selects one control at a time, by scoring control sequences.

    Args:
        returns: maps a state and (n, H, d) controls to (n,) scores, where higher is better. A
            candidate whose score is not finite is never selected.
        low, high: the (d,) bounds of a control.
        horizon: H, the number of controls in a sequence.
        samples: n, the number of candidates in one iteration.
        iterations: the number of refits in each call of `plan`.
        tensor_share: the fraction of candidates that are graph paths.
        smooth_share: the fraction with time-correlated noise. By default it is twice
            `tensor_share`, so that `tensor_share=0` leaves only white Gaussian noise.
        fade: the number of plans over which both fractions decay linearly to zero.
        layers, points, interpolation, spacing: the graph, as for `TensorGraph.on_grid`.
        fit: "elite" gives softmax weights to the elites near the best one. "cem" gives equal
            weights to all elites. "mppi" gives softmax weights to all candidates, and keeps the
            standard deviation fixed. The result is the fitted mean or, if any score is not finite,
            the best candidate.
        elites: the number of elites. By default, `samples` / 32, rounded up.
        temperature: of the softmax, in units of the score. By default it adapts to their scale.
        noise: the Gaussian's initial standard deviation, as a fraction of the box's half-width.
        smoothing: the weight of the previous mean and standard deviation in a refit.
        commitment: with the elite fit, the penalty for moving the first third of a warm start by
            the box's half-width. Its unit is the median elite score minus the lowest.
        policy: maps a state, a count k and a NumPy generator to (k, H, d) proposals.
        policy_share: the fraction of candidates that `policy` proposes.
        terminal_value: if given, `returns` must return a pair: the scores and the final states.
            This maps the final states to (n,) values, which are added to the scores.
    """

    def __init__(
        self,
        returns: Callable[[Any, Floats], Any],
        low: ArrayLike,
        high: ArrayLike,
        horizon: int = 30,
        samples: int = 512,
        iterations: int = 1,
        seed: int = 0,
        *,
        tensor_share: float = 0.25,
        smooth_share: float | None = None,
        fade: int | None = None,
        layers: int = 3,
        points: int = 16,
        interpolation: Interpolation = "linear",
        spacing: Spacing = "even",
        fit: Fit = "elite",
        elites: int | None = None,
        temperature: float | None = None,
        noise: float = 0.5,
        smoothing: float = 0.0,
        commitment: float = 15.0,
        policy: Callable[[Any, int, np.random.Generator], ArrayLike] | None = None,
        policy_share: float = 0.05,
        terminal_value: Callable[[Any], ArrayLike] | None = None,
    ) -> None:
        self._returns, self._policy, self._terminal_value = returns, policy, terminal_value
        self._box, self._curve = (
            Box.from_bounds(low, high),
            Curve(layers, horizon, interpolation, spacing),
        )
        max_samples = MAX_PLANNED_CONTROLS // (horizon * len(self._box.low))
        self._sample_count = validation.validate_integer("samples", samples, 2, max_samples)
        self._iteration_count = validation.validate_integer("iterations", iterations, 1)
        self._grid = build_even_grid(self._box, layers, points)
        self._decay_plan_count = (
            np.inf if fade is None else validation.validate_integer("fade", fade, 1)
        )
        self._shares = _validate_shares(tensor_share, smooth_share, policy_share if policy else 0)
        self._fit = validation.validate_choice("fit", fit, get_args(Fit))
        elites = -(-samples // 32) if elites is None else elites
        self._elite_count = validation.validate_integer("elites", elites, 1, samples)
        self._temperature = temperature and validation.validate_non_negative(
            "temperature", temperature
        )
        self._initial_std = np.tile(
            validation.validate_non_negative("noise", noise) * self._box.radius, (horizon, 1)
        )
        self._smoothing = validation.validate_unit_interval("smoothing", smoothing)
        self._commitment = validation.validate_non_negative("commitment", commitment) * (
            fit == "elite"
        )
        self._inverse_radius = divide_or_zero(1, self._box.radius)
        # Reused between plans, because page faults on new memory cost as much as the scoring.
        self._batch, self._callback_buffer = np.empty((2, horizon, len(self._box.low), samples))
        self.plans = 0
        self.reset(seed)

    @property
    def tensor_share(self) -> float:
        """The fraction of graph paths in the next plan. With `fade`, it decays as `plans` grows."""
        return self._shares[0] * self._decay_factor

    def reset(self, seed: int | None = None) -> None:
        """Discard the warm start, at the start of an episode. A `seed` makes plans reproducible."""
        self._mean = self._best_candidate = np.tile(self._box.center, (self._curve.horizon, 1))
        self._has_warm_start = False
        if seed is not None:
            self._rng = np.random.Generator(
                np.random.SFC64(validation.validate_integer("seed", seed, 0))
            )

    def plan(self, state: Any) -> Floats:
        """Return the next control, shape (d,). The rest of its sequence is the next warm start."""
        control = self.search(state)[0]
        self._mean, self._best_candidate = (
            np.concatenate([sequence[1:], sequence[-1:]])
            for sequence in (self._mean, self._best_candidate)
        )
        self.plans, self._has_warm_start = self.plans + 1, True
        return control

    def search(self, state: Any) -> Floats:
        """Optimize the plan for `state` and return it, shape (H, d), without advancing a step."""
        std, smoothing = self._initial_std, self._smoothing
        for iteration in range(1, self._iteration_count + 1):
            batch = self._sample_candidates(state, std)
            scores = self._score_candidates(state, batch)
            # The movement penalty does not apply to a stale warm start.
            self._has_warm_start = self._has_warm_start and bool(
                np.mean(scores > scores[:2].max()) < _STALE_PLAN_FRACTION
            )
            if self._has_warm_start and self._commitment:
                plan_prefix = self._mean[: -(-len(batch) // 3)]
                square_distances = compute_mean_square_distances(
                    batch, plan_prefix, self._inverse_radius
                )
                scores = add_movement_penalty(
                    scores, square_distances, self._elite_count, self._commitment
                )
            self._best_candidate = batch[..., np.argmax(scores)].copy()
            if scores.min() == scores.max():  # Equal scores are uninformative, so skip the refit.
                continue
            selected, weights = compute_sample_weights(
                batch, scores, self._fit, self._elite_count, self._temperature
            )
            fitted_mean = selected @ weights
            if self._fit != "mppi" and iteration < self._iteration_count:
                fitted_std = np.sqrt((selected - fitted_mean[..., None]) ** 2 @ weights)
                std = np.maximum(
                    smoothing * std + (1 - smoothing) * fitted_std,
                    _MIN_STD_FRACTION * self._initial_std,
                )
            self._mean = (smoothing * self._mean + (1 - smoothing) * fitted_mean).clip(
                self._box.low, self._box.high
            )
        # The fitted mean was not scored, so it may be infeasible if any candidate was.
        return (self._mean if scores.min() > -np.inf else self._best_candidate).copy()

    @property
    def _decay_factor(self) -> float:
        return max(0.0, 1 - self.plans / self._decay_plan_count)

    def _sample_candidates(self, state: Any, std: Floats) -> Floats:
        """Return controls of shape (H, d, n), a layout in which each rollout step is contiguous.

        Candidates 0 and 1 are the current mean and the previous best candidate. `std`, shape
        (H, d), is the standard deviation of the Gaussian proposals.
        """
        rng, box, batch = self._rng, self._box, self._batch
        batch[..., 0], batch[..., 1] = self._mean, self._best_candidate
        tensor_share, smooth_share, policy_share = self._shares
        cumulative_shares = accumulate(
            (0, tensor_share * self._decay_factor, smooth_share * self._decay_factor, policy_share)
        )
        offsets = [2 + round(share * (self._sample_count - 2)) for share in cumulative_shares]
        path_slice, smooth_slice, policy_slice, white_slice = (
            slice(*bounds) for bounds in pairwise([*offsets, self._sample_count])
        )
        low, high = box.low[:, None], box.high[:, None]
        if count := path_slice.stop - path_slice.start:
            points = rng.permuted(self._grid, axis=1)
            point_indices = rng.integers(points.shape[1], size=(len(points), count))
            interpolate_paths(self._curve, points, point_indices).clip(
                low, high, out=batch[..., path_slice]
            )
        if self._policy and (count := policy_slice.stop - policy_slice.start):
            proposals = self._policy(state, count, rng)
            proposals = validation.validate_finite_array(
                "policy's result", proposals, (count, *self._mean.shape)
            )
            proposals.transpose(1, 2, 0).clip(low, high, out=batch[..., policy_slice])
        fill_antithetic_samples(self._mean, std, box, batch, smooth_slice, rng, smooth=True)
        fill_antithetic_samples(self._mean, std, box, batch, white_slice, rng, smooth=False)
        return batch

    def _score_candidates(self, state: Any, batch: Floats) -> Floats:
        """Return the scores, shape (n,), with every non-finite score replaced by -inf."""
        self._callback_buffer[:] = batch  # a copy, because `returns` may modify its argument
        result, shape = (
            self._returns(state, self._callback_buffer.transpose(2, 0, 1)),
            (self._sample_count,),
        )
        terminal_values: Floats | float = 0.0
        if self._terminal_value:
            if not isinstance(result, tuple) or len(result) != 2:
                raise InputError(
                    f"returns gave a {type(result).__name__}, but with terminal_value it must "
                    "return a pair. Return the tuple (scores, final states)."
                )
            terminal_values = validation.validate_float_array(
                "terminal_value's result", self._terminal_value(result[1]), shape
            )
            result = result[0]
        with np.errstate(invalid="ignore", over="ignore"):
            scores = (
                validation.validate_float_array("returns' result", result, shape) + terminal_values
            )
        if not (is_finite := np.isfinite(scores)).any():
            raise InputError(
                f"returns gave no finite score to any of {self._sample_count:,} candidates; "
                "expected at least one. Use a large finite penalty for a constraint that cannot "
                "always be satisfied."
            )
        return np.where(is_finite, scores, -np.inf)

    def __repr__(self) -> str:
        return (
            f"TensorPlanner({self._sample_count} samples of {self._curve.horizon} steps, "
            f"tensor share {self.tensor_share:.3g})"
        )


def _validate_shares(
    tensor_share: float, smooth_share: float | None, policy_share: float
) -> tuple[float, ...]:
    """Return the three proposal fractions, with the default `smooth_share` if it is None."""
    tensor_share, policy_share = (
        validation.validate_unit_interval("tensor_share", tensor_share),
        validation.validate_unit_interval("policy_share", policy_share),
    )
    smooth_share = (
        min(2 * tensor_share, max(0, 1 - tensor_share - policy_share))
        if smooth_share is None
        else smooth_share
    )
    if (
        tensor_share
        + validation.validate_unit_interval("smooth_share", smooth_share)
        + policy_share
        > 1 + 1e-9
    ):
        raise InputError(
            "tensor_share, smooth_share and policy_share sum to "
            f"{tensor_share + smooth_share + policy_share:g}; expected at most 1. Decrease one of "
            "them."
        )
    return tensor_share, smooth_share, policy_share
