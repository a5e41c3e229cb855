"""Calibration of per-view log-likelihood ratios into posterior probabilities.

The views overlap, so their log-likelihood ratios are not independent and cannot be summed. They are
combined with the weights of a softmax regression that predicts the players of held-out sessions.
For each query length, temperature scaling then calibrates the distribution over players, and Platt
scaling on held-out players calibrates the odds of *nobody*: a person outside the catalog.
"""

from collections.abc import Callable

import numpy as np
from pydantic import BaseModel, ConfigDict
from scipy import optimize, special

from playalike.core.arrays import Floats, Ints, factorize_columns
from playalike.core.parallel import map_in_threads
from playalike.inference.identification.dirichlet_multinomial import Concentrations
from playalike.inference.identification.sessions import Trials

_FOLD_COUNT = 5
_PRIOR_PRECISION = 2.0  # of the Gaussian prior on a log slope and on an offset


class Scale(BaseModel):
    """The calibration parameters and held-out metrics for queries of length `steps`."""

    model_config = ConfigDict(frozen=True)

    steps: int
    sharpness: float  # the inverse temperature of the softmax over players
    slope: float  # with `offset`, the Platt scaling of the log odds of the catalog to nobody
    offset: float
    sessions: int
    # With the trial's session held out, and conditional on the player being in the catalog:
    accuracy: float
    confidence: float
    log_loss: float
    # The probability that a held-out player has higher odds of nobody than a catalog player.
    stranger_auc: float


class Calibration(BaseModel):
    """The parameters fitted to a catalog, and the held-out metrics by query length.

    If `blocked` is true, blocks of one group were held out instead of sessions, so the
    probabilities are calibrated only for further steps from the same groups.
    """

    model_config = ConfigDict(frozen=True)

    digest: str  # of the catalog
    blocked: bool
    strengths: Concentrations
    weights: tuple[float, ...]  # one per view
    scales: tuple[Scale, ...]

    def compute_posterior(self, evidence: Floats, step_counts: Ints, nobody_prior: float) -> Floats:
        """Map (n, player_count) weighted `evidence` to (n, player_count + 1) probabilities.

        Nobody is the last column. `step_counts`, shape (n,), is each row's query length, by whose
        logarithm the `scales` are interpolated.
        """
        log_lengths = np.log([scale.steps for scale in self.scales])
        sharpness, slope, offset = (
            np.interp(
                np.log(step_counts), log_lengths, [getattr(scale, name) for scale in self.scales]
            )
            for name in ("sharpness", "slope", "offset")
        )
        logits = sharpness[:, None] * evidence
        log_odds = (
            slope * _compute_catalog_log_ratio(logits) + offset - special.logit(nobody_prior)
        )[:, None]
        return np.hstack(
            [special.expit(log_odds) * special.softmax(logits, 1), special.expit(-log_odds)]
        )


def fit_weights_and_scales(
    trials: Trials, player: Ints, known_evidence: Floats, stranger_evidence: Floats
) -> tuple[Floats, list[Scale]]:
    """Return the (view_count,) view weights, and one `Scale` per trial length.

    `player` is the true player of each trial. Both evidence arrays have shape (trial_count,
    player_count, view_count): `known_evidence` holds out the trial's session, and
    `stranger_evidence` its player. The scales use cross-fitted view weights.
    """
    session_length_index = factorize_columns(trials.session, trials.length)
    trial_weights, fold = (
        1 / np.bincount(session_length_index)[session_length_index],
        factorize_columns(trials.session) % _FOLD_COUNT,
    )
    # All lengths reuse the same sessions, so a session's total weight is at most 1.
    regression_weights = trial_weights / len(np.unique(trials.length))
    *fold_view_weights, view_weights = map_in_threads(
        lambda held_out_fold: _fit_view_weights(
            known_evidence, player, regression_weights * (fold != held_out_fold)
        ),
        range(_FOLD_COUNT + 1),
    )
    known_scores, stranger_scores = (
        np.einsum("tpv,tv->tp", array, np.array(fold_view_weights)[fold])
        for array in (known_evidence, stranger_evidence)
    )
    stranger_scores[np.arange(len(player)), player] = -np.inf
    scales = [
        _fit_scale(
            int(steps),
            *(
                array[trials.length == steps]
                for array in (player, trial_weights, known_scores, stranger_scores)
            ),
        )
        for steps in np.unique(trials.length)
    ]
    return view_weights, scales


def _fit_view_weights(evidence: Floats, player: Ints, trial_weights: Floats) -> Floats:
    """Fit a non-negative softmax regression, with a Gaussian prior of mean 1 / view_count."""
    rows, view_count = np.arange(len(player)), evidence.shape[2]
    flat_evidence, prior_mean = (
        evidence.reshape(-1, view_count),
        np.full(view_count, 1 / view_count),
    )

    def compute_loss_and_gradient(weights: Floats) -> tuple[float, Floats]:
        log_probabilities = special.log_softmax(
            (flat_evidence @ weights).reshape(len(rows), -1), axis=1
        )
        residuals, prior_gradient = np.exp(log_probabilities), view_count * (weights - prior_mean)
        residuals[rows, player] -= 1
        loss_value = (
            prior_gradient @ (weights - prior_mean) / 2
            - trial_weights @ log_probabilities[rows, player]
        )
        return loss_value, (
            residuals * trial_weights[:, None]
        ).ravel() @ flat_evidence + prior_gradient

    bounds, options = [(0, None)] * view_count, {"ftol": 1e-6}
    return optimize.minimize(
        compute_loss_and_gradient, prior_mean, jac=True, bounds=bounds, options=options
    ).x


def _fit_scale(
    step_count: int,
    player: Ints,
    trial_weights: Floats,
    known_scores: Floats,
    stranger_scores: Floats,
) -> Scale:
    """Calibrate one query length from scores of shape (trial_count, player_count)."""

    def compute_log_losses(sharpness: float) -> Floats:
        return -special.log_softmax(sharpness * known_scores, axis=1)[
            np.arange(len(player)), player
        ]

    sharpness, _ = _fit_slope_and_offset(
        lambda slope, _: float(trial_weights @ compute_log_losses(slope))
    )
    known_log_ratio, stranger_log_ratio = (
        _compute_catalog_log_ratio(sharpness * known_scores),
        _compute_catalog_log_ratio(sharpness * stranger_scores),
    )

    def compute_platt_loss(slope: float, offset: float) -> float:
        log_probabilities = special.log_expit(
            [slope * known_log_ratio + offset, -slope * stranger_log_ratio - offset]
        )
        return float(-log_probabilities.mean(axis=0) @ trial_weights)

    slope, offset = _fit_slope_and_offset(compute_platt_loss)
    normalized_weights = trial_weights / trial_weights.sum()
    return Scale(
        steps=step_count,
        sharpness=sharpness,
        slope=slope,
        offset=offset,
        sessions=round(trial_weights.sum()),
        accuracy=normalized_weights @ (known_scores.argmax(axis=1) == player),
        confidence=normalized_weights
        @ special.softmax(sharpness * known_scores, axis=1).max(axis=1),
        log_loss=float(normalized_weights @ compute_log_losses(sharpness)),
        stranger_auc=normalized_weights
        @ (np.sign(known_log_ratio[:, None] - stranger_log_ratio) + 1)
        @ normalized_weights
        / 2,
    )


def _fit_slope_and_offset(compute_loss: Callable[[float, float], float]) -> tuple[float, float]:
    """Return the MAP (slope, offset) for `compute_loss`. The prior shrinks them toward (1, 0)."""
    optimum = optimize.minimize(
        lambda parameters: (
            compute_loss(np.exp(parameters[0]), parameters[1])
            + _PRIOR_PRECISION * (parameters @ parameters) / 2
        ),
        np.zeros(2),
        bounds=[(-20, 5), (None, None)],
    ).x
    return float(np.exp(optimum[0])), float(optimum[1])


def _compute_catalog_log_ratio(logits: Floats) -> Floats:
    """Return the log-likelihood ratio of a uniformly random catalog player to nobody."""
    return special.logsumexp(logits, axis=1) - np.log(np.isfinite(logits).sum(axis=1))
