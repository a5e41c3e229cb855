"""Four checks of any model's memory, computed from its arrays. None of them is conclusive alone."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import special

from playalike.core import validation
from playalike.core.arrays import Floats, Ints, factorize_columns, find_first_indices, freeze_array
from playalike.core.errors import InputError
from playalike.core.extras import import_extra
from playalike.core.intervals import Estimate, estimate_clustered_mean
from playalike.core.sparse_rows import validate_distributions
from playalike.core.validation import validate_symbols

# Maps (training states, training cues, test states) to the predicted cues of the test states.
type Classifier = Callable[[NDArray[Any], Ints, NDArray[Any]], ArrayLike]

_MIN_PROBABILITY = 1e-12
_FOLD_COUNT = 5


@dataclass(frozen=True, eq=False)
class HorizonGap:
    """The (H,) mean errors 1, 2, ... steps ahead. `gap` is `rollout` minus `one_step` at step H."""

    one_step: Floats
    rollout: Floats
    gap: Estimate


@dataclass(frozen=True)
class Uncertainty:
    """Mean entropy and log loss in nats, as (reactive, with history). `gain` is the loss saved."""

    entropy: tuple[float, float]
    log_loss: tuple[float, float]
    gain: Estimate


@dataclass(frozen=True, eq=False)
class Probe:
    """The held-out accuracy of a probe 0, 1, ... steps after a cue."""

    accuracy: list[Estimate]
    chance: float  # the accuracy of always predicting the most frequent cue
    threshold: float
    horizon: int | None  # the first step at which the accuracy is at most `threshold`


def horizon_gap(one_step: ArrayLike, rollout: ArrayLike, actual: ArrayLike) -> HorizonGap:
    """Compare a model's one-step (teacher-forced) predictions with its open-loop rollouts.

    All three arrays have shape (runs, H, ...), for independent held-out runs. The loss is squared
    error for floats, and 0-1 loss for labels. A gap does not prove missing memory: stochastic
    dynamics and compounding error cause one too.
    """
    targets, is_numeric = np.asarray(actual), np.asarray(actual).dtype.kind == "f"
    if targets.ndim < 2 or not targets.size:
        raise InputError(
            f"actual has shape {targets.shape}; expected a nonempty array of shape (runs, H, ...)."
        )

    def compute_errors(name: str, predictions: ArrayLike) -> Floats:
        if np.shape(predictions) != targets.shape:
            raise InputError(
                f"{name} has shape {np.shape(predictions)}; expected {targets.shape}, the shape "
                "of actual."
            )
        if is_numeric or np.asarray(predictions).dtype.kind == "f":
            errors = (
                validation.validate_finite_array(name, predictions)
                - validation.validate_finite_array("actual", targets)
            ) ** 2
        else:
            errors = 1.0 * (np.asarray(predictions) != targets)
        return errors.reshape(*targets.shape[:2], -1).mean(axis=2)

    one_step_errors, rollout_errors = (
        compute_errors("one_step", one_step),
        compute_errors("rollout", rollout),
    )
    gap = estimate_clustered_mean(
        rollout_errors[:, -1] - one_step_errors[:, -1], np.arange(len(rollout_errors)), "held-out"
    )
    return HorizonGap(
        freeze_array(one_step_errors.mean(axis=0)), freeze_array(rollout_errors.mean(axis=0)), gap
    )


def conditional_uncertainty(
    reactive: ArrayLike,
    with_history: ArrayLike,
    outcomes: ArrayLike,
    episodes: ArrayLike | None = None,
) -> Uncertainty:
    """Compare two (n, K) probability forecasts of (n,) held-out `outcomes` in [0, K).

    Useful memory lowers the log loss. Lower entropy alone may be overconfidence. `episodes` holds
    the (n,) label of each row's episode, and is needed unless the rows are independent.
    """
    baseline = validate_distributions("reactive", reactive)
    forecasts = np.array(
        [baseline, validate_distributions("with_history", with_history, baseline.shape)]
    )
    targets = validate_symbols("outcomes", outcomes, baseline.shape[-1])
    cluster = (
        np.arange(len(targets))
        if episodes is None
        else validation.encode_labels("episodes", episodes, {1: "(n,)"})[1]
    )
    if baseline.ndim != 2 or not 0 < len(baseline) == len(targets) == len(cluster):
        raise InputError(
            f"reactive and with_history have shape {baseline.shape}, for {len(targets)} outcomes "
            f"and {len(cluster)} episode labels; expected shapes (n, K), (n,) and (n,), with n > 0."
        )
    losses = -np.log(forecasts[:, np.arange(len(targets)), targets].clip(min=_MIN_PROBABILITY))
    entropy = special.entr(forecasts).sum(axis=2).mean(axis=1)
    gain = estimate_clustered_mean(losses[0] - losses[1], cluster, "held-out")
    return Uncertainty(tuple(entropy.tolist()), tuple(losses.mean(axis=1).tolist()), gain)


def probe_memory(
    states: ArrayLike,
    cues: ArrayLike,
    threshold: float = 0.6,
    *,
    lengths: ArrayLike | None = None,
    probe: Classifier | None = None,
    seed: int = 0,
) -> Probe:
    """Decode each episode's cue from its later states, with five-fold cross-validation.

    Args:
        states: (episodes, T, ...), starting at the step of the cue.
        cues: (episodes,) labels.
        threshold: the accuracy at or below which the cue counts as forgotten.
        lengths: (episodes,) the number of valid steps, by default T. Padding must be finite.
        probe: a function of training states, their integer-encoded cues and test states, which
            returns the predicted cues of the test states. The default is logistic regression for
            floats, and a majority vote for labels.
        seed: of the assignment of episodes to folds.
    """
    cue_codes, state_array = (
        validation.encode_labels("cues", cues, {1: "(episodes,)"})[1],
        np.asarray(states),
    )
    if (
        state_array.ndim < 2
        or len(state_array) != len(cue_codes)
        or len(cue_codes) < 2 * _FOLD_COUNT
        or not state_array.size
    ):
        raise InputError(
            f"states has shape {state_array.shape}, for {len(cue_codes)} cues; expected shape "
            f"(episodes, T, ...), with one cue per episode and at least {2 * _FOLD_COUNT} episodes."
        )
    if is_numeric := state_array.dtype.kind == "f":
        state_array = validation.validate_finite_array("states", state_array)
    step_counts = (
        np.inf
        if lengths is None
        else validation.validate_finite_array("lengths", lengths, cue_codes.shape)
    )
    probe = probe or (_predict_by_logistic_regression if is_numeric else _predict_by_majority_vote)
    order, accuracy = (
        np.random.default_rng(validation.validate_integer("seed", seed, 0)).permutation(
            len(cue_codes)
        ),
        [],
    )
    for step in range(state_array.shape[1]):
        rows = order[np.broadcast_to(step_counts > step, cue_codes.shape)[order]]
        if len(rows) < 2 * _FOLD_COUNT:
            break
        inputs, targets = state_array[rows, step].reshape(len(rows), -1), cue_codes[rows]
        fold, is_correct = np.arange(len(rows)) % _FOLD_COUNT, np.zeros(len(rows))
        for is_test in (fold == index for index in range(_FOLD_COUNT)):
            is_correct[is_test] = (
                probe(inputs[~is_test], targets[~is_test], inputs[is_test]) == targets[is_test]
            )
        accuracy.append(estimate_clustered_mean(is_correct, np.arange(len(rows)), "held-out"))
    horizon = memory_horizon([step_accuracy.estimate for step_accuracy in accuracy], threshold)
    return Probe(accuracy, float(np.bincount(cue_codes).max() / len(cue_codes)), threshold, horizon)


def memory_horizon(accuracy: ArrayLike, threshold: float = 0.6) -> int | None:
    """Return the first index at which `accuracy` is at or below `threshold`, or None."""
    indices = np.flatnonzero(
        validation.validate_finite_array("accuracy", accuracy)
        <= validation.validate_unit_interval("threshold", threshold)
    )
    return int(indices[0]) if len(indices) else None


def memory_ablation(with_memory: ArrayLike, reactive: ArrayLike) -> Estimate:
    """Return the mean difference in return between a policy with memory and a reactive one.

    Both arrays hold returns on the same fresh episodes, with shape (episodes,) or, for several
    training runs, (runs, episodes). The difference applies only to the two matched training setups:
    a better reactive policy may exist.
    """
    memory_returns = validation.validate_finite_array("with_memory", with_memory)
    differences = memory_returns - validation.validate_finite_array(
        "reactive", reactive, memory_returns.shape
    )
    if differences.ndim not in (1, 2) or not differences.size:
        raise InputError(
            f"with_memory and reactive have shape {differences.shape}; expected nonempty arrays of "
            "shape (episodes,) or (runs, episodes)."
        )
    return estimate_clustered_mean(
        differences.ravel(), np.indices(differences.shape)[0].ravel(), "held-out"
    )


def _predict_by_majority_vote(states: NDArray[Any], cues: Ints, test_states: NDArray[Any]) -> Ints:
    """Predict the most frequent cue of the same state or, for an unseen state, of all states."""
    key = np.unique(np.concatenate([states, test_states]), axis=0, return_inverse=True)[1]
    pair = factorize_columns(key[: len(states)], cues)
    prediction, vote_order = (
        np.full(key.max() + 1, np.bincount(cues).argmax()),
        np.argsort(np.bincount(pair), kind="stable"),
    )
    for row in find_first_indices(pair)[vote_order]:
        prediction[key[row]] = cues[row]
    return prediction[key[len(states) :]]


def _predict_by_logistic_regression(states: Floats, cues: Ints, test_states: Floats) -> Ints:
    if (cues == cues[0]).all():
        return np.full(len(test_states), cues[0])
    scale = import_extra("sklearn.preprocessing", "probes").StandardScaler().fit(states).transform
    model = import_extra("sklearn.linear_model", "probes").LogisticRegression(max_iter=1_000)
    return model.fit(scale(states), cues).predict(scale(test_states))
