"""The differences between an agent's policy and its clone's, in the labels of the logs.

By the performance difference lemma, the gain is the sum over states of the agent's occupancy times
its expected advantage over the clone. That attributes the modeled gain to individual states.
"""

from dataclasses import dataclass

import numpy as np

from playalike.core.arrays import Floats, Ints, divide_or_zero, normalize_rows, sum_by_index
from playalike.data.dataset import Dataset
from playalike.tabular.estimation.model import Model
from playalike.tabular.mdp.values import compute_advantages, compute_occupancy, compute_state_values

_MAX_LISTED_ITEMS = 10
_MIN_PROBABILITY_INCREASE = 0.005


@dataclass(frozen=True)
class ActionChange:
    """One action's probability in one state, under the clone (`source`) and under the agent."""

    action: dict[str, str]
    source: float
    agent: float
    target_step_count: int  # the target player's logged steps with this state and action
    step_count: int  # the same count for all players
    agreeing_fold_count: int  # the number of folds whose change has the same sign


@dataclass(frozen=True)
class StateChange:
    """An increased and a decreased action of one state, and its fraction of the modeled gain."""

    state: dict[str, str]
    gain_fraction: float
    increase: ActionChange
    decrease: ActionChange


@dataclass(frozen=True)
class StatisticChange:
    """A frequency or an episode length, under the clone (`source`) and under the agent."""

    label: str
    source: float
    agent: float


@dataclass(frozen=True)
class Changes:
    """The differences between an agent and its clone."""

    top_states: list[StateChange]  # the states with the largest gain
    untried_states: list[
        StateChange
    ]  # likewise, for actions that the player never took in that state
    untried_gain_fraction: float  # the fraction of the modeled gain from such actions
    situations: list[StatisticChange]  # fractions of the steps that the observer sees
    intents: list[StatisticChange]
    mean_action_distance: float  # total variation between the action distributions, per agent step
    episode_length: StatisticChange | None  # steps per episode, or None if no episode terminates


def describe_changes(
    model: Model, dataset: Dataset, policy: Floats, fold_changes: list[Floats]
) -> Changes:
    """Compare an (S + 1, A) `policy` with the clone of `model`.

    `fold_changes` holds each fold's policy minus that fold's clone.
    """
    index, world, source, space = model.index, model.world, model.clone.policy, dataset.space
    change, occupancies = (
        policy - source,
        [compute_occupancy(world, table) for table in (source, policy)],
    )
    gains = (
        occupancies[1][:, None]
        * change
        * compute_advantages(world, source, compute_state_values(world, source))
    )
    gain_fractions = divide_or_zero(gains.sum(axis=1), gains.sum())
    step_counts = index.scatter_to_table(
        np.bincount(dataset.state_action[dataset.is_legal], minlength=index.pair_count)
    )

    def describe_action(state: int, action: int) -> ActionChange:
        pair = (state, action)
        agreeing_count = sum(fold_change[pair] * change[pair] > 0 for fold_change in fold_changes)
        target_count = int(model.clone.player_counts[pair])
        return ActionChange(
            space.actions.get_row_dict(action),
            source[pair],
            policy[pair],
            target_count,
            step_counts[pair],
            agreeing_count,
        )

    def get_state_labels(state: int) -> dict[str, str]:
        if (
            space.memory is None
            or np.count_nonzero(space.base_state == space.base_state[state]) == 1
        ):
            return space.states.get_row_dict(state)
        return space.states.get_row_dict(state) | {
            "memory": space.memory.meanings[space.memory.held[state]]
        }

    def describe_top_states(fractions: Floats, action_scores: Floats) -> list[StateChange]:
        increase_scores = np.where(change > _MIN_PROBABILITY_INCREASE, action_scores, 0)
        fractions = fractions * (increase_scores.max(axis=1) > 0)
        top_states = [
            int(state)
            for state in np.argsort(-fractions, kind="stable")[:_MAX_LISTED_ITEMS]
            if fractions[state] > 0
        ]
        return [
            StateChange(
                get_state_labels(state),
                fractions[state],
                describe_action(state, int(increase_scores[state].argmax())),
                describe_action(state, int(change[state].argmin())),
            )
            for state in top_states
        ]

    # A state's gain is attributed to its actions in proportion to their increases in probability.
    untried_weights = normalize_rows(change.clip(min=0)) * (model.clone.player_counts == 0)
    untried_fractions = gain_fractions * untried_weights.sum(axis=1)
    flows = [
        index.gather_from_table(occupancy[:, None] * table)
        for occupancy, table in zip(occupancies, (source, policy), strict=True)
    ]
    visible_flows = flows
    if index.semantics.clock == "event":
        situation, rows = index.semantics.situation, model.transitions.rows
        pair = np.repeat(np.arange(index.pair_count), np.diff(rows.indptr))
        event_probability = rows.data * (situation[index.state[pair]] != situation[rows.indices])
        visible_flows = [flow * np.bincount(pair, event_probability) for flow in flows]
    contract = dataset.style.style
    return Changes(
        describe_top_states(gain_fractions, change),
        describe_top_states(untried_fractions, untried_weights),
        float(np.clip(untried_fractions.sum(), 0, 1)),
        _compare_frequencies(
            dataset, contract.situation, space.situation[index.state], visible_flows
        ),
        _compare_frequencies(
            dataset, contract.intent, index.gather_from_table(index.semantics.intent), visible_flows
        ),
        float(normalize_rows(occupancies[1]) @ np.abs(change).sum(axis=1) / 2),
        StatisticChange("steps an episode", *np.sum(occupancies, axis=1))
        if index.is_episodic
        else None,
    )


def _compare_frequencies(
    dataset: Dataset, columns: tuple[str, ...], pair_codes: Ints, flows: list[Floats]
) -> list[StatisticChange]:
    """Return the frequencies of the clone's most frequent situations or intents.

    `pair_codes` is the situation or intent of each state-action pair, and `columns` are its label
    columns. `flows` holds the expected visible steps of each pair, for the clone and for the agent.
    """
    legal_rows = np.flatnonzero(dataset.is_legal)
    codes = pair_codes[dataset.state_action[legal_rows]]
    before, after = (normalize_rows(sum_by_index(pair_codes, flow)) for flow in flows)
    changes = []
    for code in np.argsort(-before, kind="stable")[:_MAX_LISTED_ITEMS]:
        if columns and before[code] >= 0.0005:
            row = legal_rows[np.argmax(codes == code)]
            label = ", ".join(dataset.table.get_column(name).get_label(row) for name in columns)
            changes.append(StatisticChange(label, before[code], after[code]))
    return changes
