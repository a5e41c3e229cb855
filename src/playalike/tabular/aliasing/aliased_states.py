"""Descriptions of the most aliased states: two contrasting histories, and their best actions."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

import numpy as np
from scipy import special

from playalike.core.arrays import (
    Floats,
    Ints,
    broadcast_group_means,
    divide_or_zero,
    factorize_columns,
    sum_by_index,
)
from playalike.core.intervals import ALPHA
from playalike.core.parallel import map_in_threads
from playalike.tabular.aliasing.channel_tests import ChannelTest
from playalike.tabular.aliasing.likelihood import Likelihood
from playalike.tabular.aliasing.transition_sample import Channel, TransitionSample
from playalike.tabular.estimation.advantages import compute_discounted_sums

type AliasingKind = Literal["different best actions", "different futures", "different habits"]

_KINDS: tuple[AliasingKind, ...] = get_args(AliasingKind.__value__)
MAX_LISTED_STATES = 10
_MAX_HISTORIES = 64
_MAX_EXAMINED_STATES = 30
_MIN_GAIN_NATS = 3.0
_DISCOUNT = 0.95
# The prior sample size, in steps, that shrinks a variance toward that of the state.
_VARIANCE_PRIOR_COUNT = 4.0


@dataclass(frozen=True)
class History:
    """One value of a history feature, with the step count and the mean outcome that it has."""

    label: str
    steps: int
    mean: float
    best_action: dict[str, str] | None


@dataclass(frozen=True)
class AliasedState:
    """A state in which two values of the history feature `cue` have different outcomes.

    Each history's `mean` is that of `measure`, over the steps that took `action`, or over all of
    them if `action` is None. `nats` is the held-out log likelihood that `cue` adds in this state.
    """

    state: dict[str, str]
    kind: AliasingKind
    steps: int
    nats: float
    cue: str
    action: dict[str, str] | None
    measure: str
    histories: tuple[History, History]

    def __str__(self) -> str:
        action_text = f" after {_format_labels(self.action)}" if self.action else ""
        lines = [f"{_format_labels(self.state)} has {self.kind}, by {self.cue}:"]
        for history in self.histories:
            best_text = (
                f"best is {_format_labels(history.best_action)}; " if history.best_action else ""
            )
            mean_text = (
                f"{self.measure}{action_text} is {history.mean:.2g}, in {history.steps:,} steps"
            )
            lines.append(f"  {history.label}: {best_text}{mean_text}")
        return "\n".join(lines)


def _format_labels(labels: dict[str, str]) -> str:
    text = ", ".join(labels.values())
    return f"({text})" if len(labels) > 1 else f'"{text}"'


def find_aliased_states(
    sample: TransitionSample, tests: list[ChannelTest]
) -> list[tuple[int, ChannelTest, AliasedState]]:
    """Describe the states in which the features of the significant `tests` add most likelihood.

    Return (state index, test, description) tuples. States with different best actions come first,
    and the order is otherwise by decreasing gain.
    """
    all_steps, no_memory = np.ones(len(sample), bool), np.zeros(len(sample), np.int64)

    def evaluate_feature(test: ChannelTest) -> tuple[Floats, Ints, Floats]:
        values = test.feature(sample)
        gains = Likelihood(sample, test.channel, all_steps, no_memory).compute_gains(values)
        return gains, values, compute_action_returns(sample, values)

    gains, values, returns = zip(*map_in_threads(evaluate_feature, tests), strict=True)
    max_gains, results = np.max(gains, axis=0), []
    examined_count = int(
        np.clip(np.count_nonzero(max_gains > _MIN_GAIN_NATS), 1, _MAX_EXAMINED_STATES)
    )
    for state in np.argsort(-max_gains, kind="stable")[:examined_count].tolist():
        rows, candidates = np.flatnonzero((sample.state == state) & sample.is_legal), []
        for index, test in enumerate(tests):
            if gains[index][state] >= np.clip(max_gains[state], 1e-9, _MIN_GAIN_NATS):
                arguments = (
                    values[index][rows],
                    returns[index][rows],
                    gains[index][state],
                    examined_count,
                )
                if description := _describe_state(sample[rows], test, *arguments):
                    candidates.append((state, test, description))
        results += sorted(
            candidates, key=lambda result: (_KINDS.index(result[2].kind), -result[2].nats)
        )[:1]
    return sorted(results, key=lambda result: result[2].kind != _KINDS[0])


def compute_action_returns(sample: TransitionSample, feature_values: Ints) -> Floats:
    """Return each step's reward plus the discounted mean return of the next (state, feature value).

    Each player's mean in a state-action pair is replaced by that of all players, so that skill is
    not attributed to the history. `feature_values` and the result have shape (N,).
    """
    reward = sample.reward - (0 if sample.is_terminal.any() else sample.reward.mean())
    node = factorize_columns(sample.state, feature_values)
    node_value = broadcast_group_means(
        node, compute_discounted_sums(reward, sample.is_episode_start, _DISCOUNT)
    )
    next_value = np.where(
        np.roll(sample.is_episode_start, -1),
        node_value * ~sample.is_terminal,
        np.roll(node_value, -1),
    )
    returns, pair = reward + _DISCOUNT * next_value, sample.encode_conditions("reward")
    return (
        returns
        - broadcast_group_means(factorize_columns(pair, sample.player), returns)
        + broadcast_group_means(pair, returns)
    )


def _describe_state(
    sample: TransitionSample,
    test: ChannelTest,
    feature_values: Ints,
    returns: Floats,
    nats: float,
    examined_count: int,
) -> AliasedState | None:
    """Describe the one state of `sample`, or return None if its frequent histories agree."""
    value_counts, actions = np.bincount(feature_values), sample.space.actions
    rows = np.flatnonzero(
        np.isin(feature_values, np.argsort(-value_counts, kind="stable")[:_MAX_HISTORIES])
    )
    unique_values, history = np.unique(feature_values[rows], return_inverse=True)
    subsample = sample[rows]
    reversal = _find_action_reversal(subsample, history, returns[rows], examined_count)
    contrasts = _iterate_contrasts(
        subsample, test.channel, history, reversal[0] if reversal else None
    )
    if (contrast := max(contrasts, default=None)) is None or not (contrast.z_score or reversal):
        return None
    labels = map(test.feature.format_value, unique_values[contrast.history_pair].tolist())
    best_actions = map(actions.get_row_dict, reversal[1]) if reversal else (None, None)
    first, second = map(
        History, labels, contrast.step_counts, contrast.means, best_actions, strict=True
    )
    return AliasedState(
        sample.space.states.get_row_dict(sample.state[0]),
        _KINDS[0 if reversal else 1 + (test.channel == "action")],
        len(sample),
        float(nats),
        str(test.feature),
        None if test.channel == "action" else actions.get_row_dict(contrast.action),
        contrast.measure,
        (first, second),
    )


def _compute_moments(history: Ints, column: Ints, values: Floats) -> tuple[Floats, Floats, Floats]:
    """Return (history, column) tables of the step count, the mean, and the variance of the mean."""
    shape = (int(history.max()) + 1, int(column.max()) + 1)
    step_counts, sums, square_sums = (
        sum_by_index(history * shape[1] + column, weights, shape[0] * shape[1]).reshape(shape)
        for weights in (None, values, values**2)
    )
    mean = divide_or_zero(sums, step_counts)
    variance = (square_sums - step_counts * mean**2 + _VARIANCE_PRIOR_COUNT * values.var()) / (
        step_counts + _VARIANCE_PRIOR_COUNT - 1
    )
    return (
        step_counts,
        mean,
        np.where(step_counts > 0, divide_or_zero(variance, step_counts) + 1e-300, np.inf),
    )


def _find_action_reversal(
    sample: TransitionSample, history: Ints, returns: Floats, examined_count: int
) -> tuple[list[int], list[int]] | None:
    """Find two histories, in each of which its best action significantly beats the other's.

    Return the two histories and their best actions, or None. The level has a Bonferroni correction
    for the `examined_count` states and for the observed (history, action) combinations.
    """
    step_counts, mean, variance = _compute_moments(history, sample.action, returns)
    best_action, row = (mean - np.sqrt(variance)).argmax(axis=1), np.arange(len(mean))[:, None]
    z_scores = (mean[row, best_action[:, None]] - mean[:, best_action]) / np.sqrt(
        variance[row, best_action[:, None]] + variance[:, best_action]
    )
    min_z_scores = np.minimum(z_scores, z_scores.T)
    if min_z_scores.max() <= -special.ndtri(
        ALPHA / examined_count / max(2, int(np.count_nonzero(step_counts)))
    ):
        return None
    history_pair = list(divmod(int(min_z_scores.argmax()), len(min_z_scores)))
    return history_pair, best_action[history_pair].tolist()


class _Contrast(NamedTuple):
    z_score: float  # the absolute difference of `means`, in standard errors
    measure: str
    action: int
    history_pair: list[int]
    step_counts: list[int]
    means: list[float]


def _iterate_contrasts(
    sample: TransitionSample, channel: Channel, history: Ints, fixed_pair: list[int] | None
) -> Iterator[_Contrast]:
    """Yield each measure's largest contrast over actions and, without `fixed_pair`, histories."""
    # Column 0 collects the steps whose outcome is unobserved, and is dropped.
    column = (sample.action * (channel != "action") + 1) * sample.mark_observed(channel)
    for measure, values in _compute_measures(sample, channel).items() if column.any() else ():
        step_counts, mean, variance = (
            table[:, 1:] for table in _compute_moments(history, column, values)
        )
        z_scores = (mean[:, None] - mean) / np.sqrt(variance[:, None] + variance)
        pair = fixed_pair or list(divmod(int(z_scores.max(axis=2).argmax()), len(z_scores)))
        action = int(np.abs(z_scores[*pair]).argmax())
        statistics = step_counts[pair, action].astype(int).tolist(), mean[pair, action].tolist()
        yield _Contrast(abs(z_scores[*pair, action]), measure, action, pair, *statistics)


def _compute_measures(sample: TransitionSample, channel: Channel) -> dict[str, Floats]:
    """Return (N,) outcomes of `channel` to average, keyed by a description of their mean."""
    if channel == "reward":
        return {"the mean reward": sample.reward}
    if channel == "ending":
        return {"the chance of an ending": 1.0 * sample.is_terminal}
    labels, outcome, verb = (
        (sample.space.actions, sample.action, "choosing")
        if channel == "action"
        else (sample.space.states, sample.next_state, "reaching")
    )
    outcome_counts = np.bincount(outcome[sample.mark_observed(channel)])
    frequent_codes = np.argsort(-outcome_counts, kind="stable")[
        : min(MAX_LISTED_STATES, np.count_nonzero(outcome_counts))
    ]
    return {
        f"the chance of {verb} {_format_labels(labels.get_row_dict(code))}": 1.0 * (outcome == code)
        for code in frequent_codes
    }
