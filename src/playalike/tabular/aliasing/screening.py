"""Prequential screening for the history feature that best predicts each channel, in each half.

A step's residual is its one-hot outcome class, minus the mean over the same player's earlier units
with the same conditions. Each feature predicts a unit's residuals from those of the earlier units.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from playalike.core.arrays import (
    Floats,
    Ints,
    Mask,
    divide_or_zero,
    factorize_columns,
    select_varying_rows,
)
from playalike.core.parallel import map_in_threads
from playalike.evaluation.prequential import center_on_earlier_units, score_feature
from playalike.tabular.aliasing.history_features import HistoryFeature
from playalike.tabular.aliasing.transition_sample import (
    CHANNELS,
    Channel,
    TransitionSample,
    rank_by_frequency,
)

_OPERATION_BUDGET = 3e8  # steps × features × specifications
_MIN_STEPS = 40_000
# Features above this standard score are clearly significant, and are ranked by explained variance.
_SCORE_THRESHOLD = 5.0


@dataclass(frozen=True)
class Specification:
    """A model of a feature's effect: the outcome, and the steps that share one effect.

    `column_index` selects one column of the next state or of the action, or is None for the full
    outcome. `context_fields` names the fields of `TransitionSample` with which the effect may vary.
    If an effect is the same in all states, pooling them detects it in far fewer steps.
    """

    channel: Channel
    column_index: int | None
    context_fields: tuple[str, ...]

    def encode_outcomes(self, sample: TransitionSample, is_training: Mask) -> Ints:
        """Return each step's outcome class. Only the steps in `is_training` define the classes."""
        if self.column_index is None:
            return sample.encode_outcomes(self.channel, is_training)
        if self.channel == "action":
            label = sample.space.action_codes[self.column_index][sample.action]
        else:
            label = np.append(sample.space.state_codes[self.column_index] + 1, 0)[sample.next_state]
        return rank_by_frequency(
            np.zeros_like(label), label, is_training & sample.mark_observed(self.channel)
        )

    def encode_contexts(self, sample: TransitionSample) -> Ints:
        """Return (N,) codes, which are equal for the steps that share an effect."""
        return factorize_columns(
            np.zeros(len(sample), int), *(getattr(sample, name) for name in self.context_fields)
        )


@dataclass(frozen=True)
class Hypothesis:
    """The feature and the specification that ranked highest for one channel."""

    feature: HistoryFeature
    specification: Specification
    scores: Floats  # (feature_count,) each feature's highest standard score over specifications


def _list_specifications(sample: TransitionSample) -> list[Specification]:
    state_columns, action_columns = (
        select_varying_rows(sample.space.state_codes),
        select_varying_rows(sample.space.action_codes),
    )
    pooled_contexts = ((), ("action",))
    return [
        *(
            Specification("next state", column_index, context_fields)
            for column_index in state_columns
            for context_fields in pooled_contexts
        ),
        Specification("next state", None, ("state", "action")),
        *(
            Specification(channel, None, context_fields)
            for channel in ("ending", "reward")
            for context_fields in (*pooled_contexts, ("state", "action"))
        ),
        *(Specification("action", column_index, ()) for column_index in action_columns),
        Specification("action", None, ("state",)),
        Specification("action", None, ("state", "player")),
    ]


def compute_residuals(
    sample: TransitionSample, channel: Channel, classes: Ints, is_selected: Mask
) -> tuple[Ints, Floats]:
    """Return the n selected rows with a nonzero residual, and their (n, class_count) residuals.

    These are Helmert residuals of the (N,) outcome `classes`. Under the Markov null hypothesis,
    those of different units are uncorrelated.
    """
    rows = np.flatnonzero(is_selected & sample.mark_observed(channel))
    stratum = factorize_columns(sample.player[rows], sample.encode_conditions(channel)[rows])
    order = np.argsort(stratum, kind="stable")
    rows = rows[order]
    residuals = np.eye(int(classes.max()) + 1, dtype=np.float32)[classes[rows]]
    center_on_earlier_units(stratum[order], sample.unit[rows], residuals)
    nonzero = np.flatnonzero(residuals.any(axis=1))
    nonzero = nonzero[np.argsort(rows[nonzero])]
    return rows[nonzero], residuals[nonzero]


def screen_features(
    sample: TransitionSample,
    is_first_half: Mask,
    features: list[HistoryFeature],
    rng: np.random.Generator,
) -> list[dict[Channel, Hypothesis]]:
    """Return, for each of the two halves of `sample`, the best hypothesis for each channel."""
    specifications = _list_specifications(sample)
    rows = sample.sample_episodes(
        max(_MIN_STEPS, int(_OPERATION_BUDGET / len(features) / len(specifications))), rng
    )
    sample, half_masks = sample[rows], (is_first_half[rows], ~is_first_half[rows])
    inputs = map_in_threads(
        lambda specification: [_prepare_inputs(sample, specification, mask) for mask in half_masks],
        specifications,
    )

    def evaluate_feature(feature: HistoryFeature) -> Floats:
        values = feature(sample)
        return np.array(
            [[_score_values(values, *arrays) for arrays in by_half] for by_half in inputs]
        )

    # Each has shape (2 halves, feature_count, specification_count).
    scores, explained = np.transpose(map_in_threads(evaluate_feature, features), (3, 2, 0, 1))
    priorities = np.where(
        (scores > _SCORE_THRESHOLD) & (explained > 0),
        1e3 + explained.round(6),
        scores.clip(max=1e2),
    )
    hypotheses: list[dict[Channel, Hypothesis]] = [{}, {}]
    for channel in CHANNELS:
        indices = [
            index
            for index, specification in enumerate(specifications)
            if specification.channel == channel
        ]
        for by_channel, half_priorities, half_scores in zip(
            hypotheses, priorities[..., indices], scores[..., indices], strict=True
        ):
            feature_index, position = divmod(int(half_priorities.argmax()), len(indices))
            by_channel[channel] = Hypothesis(
                features[feature_index], specifications[indices[position]], half_scores.max(axis=1)
            )
    return hypotheses


def _prepare_inputs(
    sample: TransitionSample, specification: Specification, is_selected: Mask
) -> tuple[Ints, Ints, Ints, Floats]:
    """Return the rows, contexts, units and unit-norm residuals that `score_feature` takes."""
    rows, residuals = compute_residuals(
        sample,
        specification.channel,
        specification.encode_outcomes(sample, is_selected),
        is_selected,
    )
    context = specification.encode_contexts(sample)[rows]
    order = np.argsort(context, kind="stable")
    scale = divide_or_zero(1, np.linalg.norm(residuals)).astype(np.float32)
    return rows[order], context[order], sample.unit[rows[order]], scale * residuals[order]


def _score_values(feature_values: Ints, *inputs: Any) -> tuple[float, float]:
    """Return the predictions' standard score, and the fraction of squared error they explain."""
    score, inner_product, squared_norm = score_feature(feature_values, *inputs)
    return score, 2 * inner_product - squared_norm
