"""The interface from a model family to the evaluation: held-out steps and predictions for them.

N is the number of steps. Every prediction for a step comes from a model that was fitted, and a
policy that was optimized, without that step's cluster.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from playalike.core.arrays import Floats, Ints, Mask, compute_run_offsets
from playalike.data.dataset import Dataset
from playalike.evaluation.folds import Folds


@dataclass(frozen=True, eq=False)
class HeldOutSteps:
    """Complete episodes, each in time order. Every array has shape (N,).

    Attributes:
        is_episode_start: whether the step is the first of its episode.
        follows_previous: whether the previous row is the immediately preceding step.
        cluster: the cluster index. Steps of different clusters are independent.
        block: a refinement of `cluster`, for a target player who is in too few clusters.
        player: the index of the acting player.
        is_target: whether the step is a sample of the target player's outcomes.
        is_on_policy: whether the target player, and not an earlier agent, chose the action.
        state, action: equal codes for steps that the model treats alike. They stratify the tests.
        situation, intent: the observable labels of the state and of the action.
        next_situation: the next step's situation, or -1 if it is not logged.
        is_visible: whether the observer sees the step. On the event clock, most are not visible.
        horizon: the number of visible steps in a path.
        on_policy_weight: the factor from a sum over the on-policy steps to the unit of value.
    """

    is_episode_start: Mask
    follows_previous: Mask
    cluster: Ints
    block: Ints
    player: Ints
    is_target: Mask
    is_on_policy: Mask
    state: Ints
    action: Ints
    situation: Ints
    intent: Ints
    next_situation: Ints
    is_visible: Mask
    horizon: int
    on_policy_weight: float

    @classmethod
    def from_dataset(
        cls, dataset: Dataset, folds: Folds, player: int, logged_count: int
    ) -> HeldOutSteps:
        """Describe the rows for one target `player`. Those after `logged_count` are fresh play."""
        space, contract, is_start = dataset.space, dataset.style.style, dataset.is_episode_start
        is_target = dataset.player == player
        is_on_policy = is_target & (np.arange(len(dataset)) < logged_count)
        # The terminal state has a situation of its own, and a truncation has -1.
        situation = np.append(space.situation, [space.situation.max() + 1, -1]).astype(np.int32)
        next_situation = situation[dataset.next_state]
        is_event = (next_situation != situation[dataset.state]) & (next_situation >= 0)
        mean_length = logged_count / is_start[:logged_count].sum()
        return cls(
            is_episode_start=is_start,
            follows_previous=~is_start & (np.roll(dataset.next_state, 1) == dataset.state),
            cluster=folds.unit,
            block=folds.block,
            player=dataset.player,
            is_target=is_target,
            is_on_policy=is_on_policy,
            state=dataset.state,
            action=dataset.action,
            situation=situation[dataset.state],
            intent=space.intent[dataset.state, dataset.action].astype(np.int32),
            next_situation=next_situation,
            is_visible=is_event | (contract.clock == "step"),
            horizon=min(contract.horizon, dataset.time_limit or contract.horizon),
            on_policy_weight=1 / (is_on_policy & is_start).sum()
            if dataset.is_episodic
            else mean_length / is_on_policy.sum(),
        )

    def __len__(self) -> int:
        return len(self.state)

    @cached_property
    def history_length(self) -> Ints:
        """The number of consecutive steps that precede each step."""
        return compute_run_offsets(~self.follows_previous).astype(np.int32)

    @cached_property
    def mean_episode_length(self) -> float:
        """The mean number of steps in the target player's episodes."""
        return float(self.is_on_policy.sum() / (self.is_episode_start & self.is_on_policy).sum())


@dataclass(frozen=True, eq=False)
class Predictions:
    """A model's predictions for one policy π. Arrays have shape (N,).

    Attributes:
        value: the policy's expected return in the model, averaged over the folds.
        probability: π(a | s) of the logged action.
        state_weight: the policy's occupancy of s, divided by the number of logged steps with (s,
            a). So `state_weight * probability` is the marginal importance weight.
        td_error: r + V(s') - Q(s, a), under the policy's critic. Its mean is 0 in a correct model.
        advantage: Q(s, a) - V(s).
        start_error: V(s) - `value` at the target player's episode starts, divided by their count.
    """

    value: float
    probability: Floats
    state_weight: Floats
    td_error: Floats
    advantage: Floats
    start_error: Floats


@dataclass(frozen=True, eq=False)
class Comparison:
    """The predictions for an agent and for its clone, on the same steps.

    Attributes:
        unsupported_gain: the part of the modeled gain that no held-out step can correct.
        noise_fraction: the fraction of the fold agents' policy change that is training noise.
    """

    clone: Predictions
    agent: Predictions
    unsupported_gain: float
    noise_fraction: float

    @property
    def direct_gain(self) -> float:
        """The direct-method estimate of the gain, which the doubly robust scores correct."""
        return self.agent.value - self.clone.value - self.unsupported_gain

    @cached_property
    def change_weight(self) -> Floats:
        """The (N,) importance weight of the policy change π - π0. Its mean is 0 in each state."""
        return self.agent.state_weight * (self.agent.probability - self.clone.probability)


def sum_previous(values: Floats, history_length: Ints, window: Ints | int) -> Floats:
    """Return the sum of `values` over up to `window` steps before each step of an episode."""
    cumulative = np.append(0, np.cumsum(values))
    window_start = np.arange(len(values)) - np.minimum(history_length, window)
    return cumulative[:-1] - cumulative[window_start]
