"""The tabular models' cross-fitted predictions, in the form that `evaluation` takes.

In shapes, N is the number of steps. Policies have shape (S + 1, A).
"""

from functools import cached_property

import numpy as np

from playalike.core.arrays import (
    Floats,
    Ints,
    Mask,
    broadcast_group_sums,
    compute_run_offsets,
    divide_or_zero,
    sum_by_index,
)
from playalike.core.parallel import map_in_threads
from playalike.data.dataset import TRUNCATED, Dataset
from playalike.evaluation.folds import FOLD_COUNT, Folds
from playalike.evaluation.inputs import Comparison, HeldOutSteps, Predictions
from playalike.tabular.estimation.critic import Critic, fit_critic
from playalike.tabular.estimation.model import Model
from playalike.tabular.estimation.pooling_weights import compute_pooling_weights


class Predictor:
    """Predicts each step with the model of the fold that holds it out.

    Args:
        dataset: the logged steps, followed by any newly collected ones.
        folds: the fold assignment of `dataset`.
        fold_models, full_model: fitted without each fold, and to all the data.
        logged_count: the number of logged steps at the start of `dataset`.
    """

    def __init__(
        self,
        dataset: Dataset,
        folds: Folds,
        fold_models: list[Model],
        full_model: Model,
        logged_count: int,
    ) -> None:
        self._dataset, self._index = dataset, full_model.index
        self._fold_models, self._full_model = fold_models, full_model
        index, is_target = self._index, dataset.player == full_model.player
        fold = folds.fold[folds.unit]
        self._fold_rows = [np.flatnonzero(fold == fold_index) for fold_index in range(FOLD_COUNT)]
        self._target_counts, self._other_counts = (
            sum_by_index(dataset.state_action, dataset.is_legal & mask, index.pair_count)
            for mask in (is_target, ~is_target)
        )
        step_index, episode_lengths = (
            compute_run_offsets(dataset.is_episode_start),
            np.bincount(dataset.episode),
        )
        self._survival: Floats | None = None
        self._steps_to_go: Ints = np.ones(len(fold), np.int32)
        if not index.is_episodic:
            # The value is averaged over the logged lengths, each taken as its episode's time limit.
            logged_lengths = np.bincount(dataset.episode[:logged_count])
            self._survival = 1 - np.cumsum(np.bincount(logged_lengths))[:-1] / len(logged_lengths)
            self._steps_to_go = episode_lengths[dataset.episode] - step_index
        elif index.time_limit:
            self._survival = np.ones(index.time_limit)
            self._steps_to_go = (index.time_limit - step_index).clip(min=1)

        self.held_out_steps = HeldOutSteps.from_dataset(
            dataset, folds, full_model.player, logged_count
        )

    @cached_property
    def clone_predictions(self) -> Predictions:
        """The predictions for each fold's clone."""
        return self._predict_steps(
            [model.clone.policy for model in self._fold_models], self._clone_critics
        )

    def compute_value(self, policy: Floats) -> float:
        """Return the value of `policy` in the full-data model."""
        return fit_critic(self._full_model, policy, self._survival).value

    def compute_td_errors(self, policy: Floats) -> tuple[Floats, Floats]:
        """Return (N,) TD errors and advantages under the full-data model's critic of `policy`."""
        model = self._full_model
        critic = fit_critic(model, policy, self._survival)
        return self._compute_errors_and_advantages(
            model, critic, np.arange(len(self._dataset.state))
        )

    def mark_unseen_states(self) -> Mask:
        """Return an (N,) mask of the steps whose observation occurs in no other fold."""
        state, state_count = self._dataset.state, self._index.terminal_state + 1
        is_unseen, visit_counts = np.zeros(len(state), bool), sum_by_index(state, None, state_count)
        for rows in self._fold_rows:
            training_counts = broadcast_group_sums(
                self._index.observation_index,
                visit_counts - sum_by_index(state[rows], None, state_count),
            )
            is_unseen[rows] = training_counts[state[rows]] == 0
        return is_unseen

    def compare_policies(self, policies: list[Floats]) -> Comparison:
        """Compare `policies`, one per fold, each with the clone of its fold."""
        index, dataset, critics = self._index, self._dataset, self._fit_critics(policies)
        unsupported_gain, changes = 0.0, []
        for fold, (policy, critic) in enumerate(zip(policies, critics, strict=True)):
            model, rows, clone_critic = (
                self._fold_models[fold],
                self._fold_rows[fold],
                self._clone_critics[fold],
            )
            change = critic.occupancy[index.state] * index.gather_from_table(
                policy - model.clone.policy
            )
            advantage = clone_critic.action_values[-1] - clone_critic.state_values[-1][index.state]
            coverage = sum_by_index(
                dataset.state_action[rows], self._row_weights[rows], index.pair_count
            )
            unsupported_gain += float((change * advantage) @ (1 / FOLD_COUNT - coverage))
            changes.append(change)
        # The jackknife over folds, in the norm that gives the variance of the one-step estimate.
        variance = divide_or_zero(
            self._full_model.advantages.variance, self._full_model.advantages.effective_count
        )
        noise_fraction = divide_or_zero(
            FOLD_COUNT * np.var(changes, axis=0) @ variance,
            np.mean(np.square(changes), axis=0) @ variance,
        )
        return Comparison(
            self.clone_predictions,
            self._predict_steps(policies, critics),
            unsupported_gain,
            min(1.0, float(noise_fraction)),
        )

    @cached_property
    def _clone_critics(self) -> list[Critic]:
        return self._fit_critics([model.clone.policy for model in self._fold_models])

    @cached_property
    def _row_weights(self) -> Floats:
        """The (N,) weight of each step in the mean of its state-action pair.

        Dividing by the step count of all folds, and not of one, keeps the mean over folds linear.
        """
        dataset = self._dataset
        row_weights = np.zeros(len(dataset.state))
        for model, rows in zip(self._fold_models, self._fold_rows, strict=True):
            pooling_weights, pair = (
                compute_pooling_weights(self._other_counts, model.advantages.prior_sample_size),
                dataset.state_action[rows],
            )
            weight = np.where(dataset.player[rows] == model.player, 1, pooling_weights[pair])
            row_weights[rows] = divide_or_zero(
                weight, (self._target_counts + pooling_weights * self._other_counts)[pair]
            )
        return row_weights * dataset.is_legal

    def _fit_critics(self, policies: list[Floats]) -> list[Critic]:
        return map_in_threads(
            lambda model, policy: fit_critic(model, policy, self._survival),
            self._fold_models,
            policies,
        )

    def _predict_steps(self, policies: list[Floats], critics: list[Critic]) -> Predictions:
        dataset, held_out, row_weights = self._dataset, self.held_out_steps, self._row_weights
        probability, state_weight, td_error, advantage, start_error = np.zeros((5, len(held_out)))

        def predict_fold(model: Model, rows: Ints, policy: Floats, critic: Critic) -> None:
            state = dataset.state[rows]
            probability[rows] = policy[state, dataset.action[rows]] * dataset.is_legal[rows]
            state_weight[rows] = critic.occupancy[state] * row_weights[rows]
            td_error[rows], advantage[rows] = self._compute_errors_and_advantages(
                model, critic, rows
            )
            start_rows = rows[dataset.is_episode_start[rows] & held_out.is_on_policy[rows]]
            steps_to_go = self._steps_to_go[start_rows].clip(max=len(critic.state_values) - 1)
            deviation = (
                critic.state_values[steps_to_go, dataset.state[start_rows]]
                - (critic.state_values @ self._index.start)[steps_to_go]
            )
            start_error[start_rows] = held_out.on_policy_weight * deviation

        map_in_threads(predict_fold, self._fold_models, self._fold_rows, policies, critics)
        value = float(np.mean([critic.value for critic in critics]))
        return Predictions(value, probability, state_weight, td_error, advantage, start_error)

    def _compute_errors_and_advantages(
        self, model: Model, critic: Critic, rows: Ints
    ) -> tuple[Floats, Floats]:
        """Return the TD errors and the advantages of `rows`, at the target player's skill."""
        dataset, index, advantages = self._dataset, self._index, model.advantages
        pair, next_state = dataset.state_action[rows], dataset.next_state[rows]
        steps_to_go = self._steps_to_go[rows].clip(max=len(critic.state_values) - 1)
        action_value = critic.action_values[steps_to_go, pair]
        skill_effect = (advantages.skill - advantages.skill[model.player])[
            dataset.player[rows]
        ] * advantages.variance[pair]
        # After a truncation, the critic's expectation replaces the next state's value.
        next_value = np.where(
            next_state == TRUNCATED,
            action_value - index.gather_from_table(model.world.rewards)[pair],
            critic.state_values[(steps_to_go - 1).clip(min=0), next_state],
        )
        td_error = index.scale * (dataset.reward[rows] - skill_effect) + next_value - action_value
        advantage = action_value - critic.state_values[steps_to_go, dataset.state[rows]]
        return td_error * dataset.is_legal[rows], advantage * dataset.is_legal[rows]
