"""Cross-fitting of the tabular family: a model without each fold, and one of all the data."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from playalike.core.arrays import Ints
from playalike.core.errors import InputError
from playalike.core.parallel import map_in_threads
from playalike.core.progress import Progress, Stage, ignore_progress
from playalike.data.dataset import Dataset, Transitions, read_dataset
from playalike.data.table import Logs
from playalike.data.time_limit import mark_time_limit
from playalike.evaluation.assessment import Assessor
from playalike.evaluation.certificate import Certificate
from playalike.evaluation.folds import FOLD_COUNT, Folds, assign_folds, split_player_blocks
from playalike.evaluation.protocols import CloneSummary
from playalike.evaluation.target_leakage import check_target_leakage
from playalike.tabular import config as configuration
from playalike.tabular.aliasing.state_augmentation import augment_states
from playalike.tabular.candidate import TabularCandidate
from playalike.tabular.config import TabularConfig
from playalike.tabular.estimation.clone import Clone, fit_clone
from playalike.tabular.estimation.clone_fit import evaluate_clone
from playalike.tabular.estimation.counts import Counts, count_transitions
from playalike.tabular.estimation.held_out_world import build_held_out_world
from playalike.tabular.estimation.model import Model, fit_model
from playalike.tabular.estimation.predictions import Predictor
from playalike.tabular.estimation.state_action_index import StateActionIndex
from playalike.tabular.estimation.transitions import PseudoCounts, compute_pseudo_counts
from playalike.tabular.mdp.world import World
from playalike.tabular.optimization.problem import Problem
from playalike.tabular.proposals import PolicyOptimizer, build_default_optimizer, propose_policies

_FITTING_STAGE = "Fitting"
# The index of a fit that holds no fold out.
_FULL_DATA = FOLD_COUNT


@dataclass(frozen=True, eq=False)
class PopulationFit:
    """What all players of a roster share: the memory, the folds and the transition prior.

    Attributes:
        pseudo_counts: without each fold, and at `_FULL_DATA` with all of them.
    """

    dataset: Dataset
    folds: Folds
    pseudo_counts: list[PseudoCounts]
    seed: int
    config: TabularConfig = field(default_factory=lambda: configuration.DEFAULT_CONFIG)

    @classmethod
    def from_dataset(cls, dataset: Dataset, seed: int) -> PopulationFit:
        """Learn the memory, assign the folds, and pool the transitions."""
        check_target_leakage(dataset)
        dataset = mark_time_limit(augment_states(dataset, None, seed))
        index = StateActionIndex.from_dataset(dataset, 0)
        folds = assign_folds(dataset, None, np.random.default_rng(seed))
        counts = count_transitions(dataset, folds, 0)
        pseudo_counts = map_in_threads(
            lambda fold: compute_pseudo_counts(index, counts[folds.fold[counts.unit] != fold]),
            range(_FULL_DATA + 1),
        )
        return cls(dataset, folds, pseudo_counts, seed)

    def fit_player(self, player: int, progress: Progress = ignore_progress) -> TabularCrossFit:
        """Fit the rest of one player's models."""
        folds = split_player_blocks(self.folds, self.dataset, player)
        cross_fit = TabularCrossFit.from_folds(
            self.dataset, player, folds, self.seed, progress, self.pseudo_counts
        )
        return replace(cross_fit, config=self.config)


@dataclass(frozen=True, eq=False)
class TabularCrossFit:
    """The `CrossFit` of the tabular family.

    Attributes:
        fold_models: each is fitted without its fold.
        model: is fitted to all the data.
        held_out_worlds: each fold's MDP, moved toward that fold's own counts.
        fresh_play: the logs and fresh episodes, with their folds, if the MDPs rest on both.
        optimizer: replaces the default one.
    """

    dataset: Dataset
    player: int
    folds: Folds
    counts: Counts
    fold_models: list[Model]
    model: Model
    held_out_worlds: list[World]
    seed: int
    is_in_roster: bool
    fresh_play: tuple[Dataset, Folds] | None = None
    optimizer: PolicyOptimizer | None = None
    config: TabularConfig = field(default_factory=lambda: configuration.DEFAULT_CONFIG)

    @classmethod
    def from_dataset(
        cls, dataset: Dataset, player: int, seed: int, progress: Progress = ignore_progress
    ) -> TabularCrossFit:
        """Learn the memory, assign the groups to folds, and fit every model."""
        check_target_leakage(dataset)
        progress(_FITTING_STAGE, 0)
        dataset = mark_time_limit(augment_states(dataset, player, seed))
        folds = assign_folds(dataset, player, np.random.default_rng(seed))
        return cls.from_folds(dataset, player, folds, seed, progress)

    @classmethod
    def from_certificate(
        cls, certificate: Certificate, logs: Logs, progress: Progress = ignore_progress
    ) -> TabularCrossFit:
        """Refit the models behind a certificate."""
        dataset, seed = read_dataset(logs, certificate.style), certificate.seed
        player = dataset.find_player_index(certificate.player)
        if certificate.sample.in_roster:
            return PopulationFit.from_dataset(dataset, seed).fit_player(player, progress)
        return cls.from_dataset(dataset, player, seed, progress)

    @classmethod
    def from_folds(
        cls,
        dataset: Dataset,
        player: int,
        folds: Folds,
        seed: int,
        progress: Progress,
        pseudo_counts: list[PseudoCounts] | None = None,
    ) -> TabularCrossFit:
        """Fit a clone, a model and a held-out MDP for each fold."""
        index, counts = (
            StateActionIndex.from_dataset(dataset, player),
            count_transitions(dataset, folds, player),
        )
        if len(np.unique(counts.unit)) < FOLD_COUNT or not counts.is_target_player.any():
            raise InputError(
                f"{dataset.table.name} has too few usable steps to hold any out. Give more play."
            )
        # A player in few groups would have no clone without them. Their outcomes stay held out.
        is_always_used = counts.is_target_player & (not folds.is_player_held_out)
        clones = map_in_threads(
            lambda fold: fit_clone(
                index, counts[(folds.fold[counts.unit] != fold) | is_always_used]
            ),
            range(_FULL_DATA + 1),
        )
        fits = _fit_models(
            index, len(dataset.players), player, counts, folds.fold, clones, pseudo_counts, progress
        )
        return cls(dataset, player, folds, counts, *fits, seed, pseudo_counts is not None)

    def refit_with_transitions(
        self, transitions: Transitions, progress: Progress = ignore_progress
    ) -> TabularCrossFit:
        """Refit the MDPs with fresh play too. The clones stay, so drift cannot accumulate."""
        folds, unit_count = self.folds, self.config.fresh_play_unit_count
        new_unit = transitions.episode % unit_count
        dataset = mark_time_limit(self.dataset.append_transitions(transitions, self.player))
        folds = replace(
            folds,
            unit=np.append(folds.unit, len(folds.fold) + new_unit),
            block=np.append(folds.block, folds.block.max() + 1 + new_unit),
            fold=np.append(folds.fold, np.arange(unit_count) % FOLD_COUNT),
        )
        counts = count_transitions(dataset, folds, self.player)
        clones = [model.clone for model in (*self.fold_models, self.model)]
        fold_models, model, worlds = _fit_models(
            self.model.index,
            len(dataset.players),
            self.player,
            counts,
            folds.fold,
            clones,
            None,
            progress,
        )
        return replace(
            self,
            fold_models=fold_models,
            model=model,
            held_out_worlds=worlds,
            fresh_play=(dataset, folds),
        )

    @property
    def all_play(self) -> tuple[Dataset, Folds]:
        """The logs and any fresh play, with their folds."""
        return self.fresh_play or (self.dataset, self.folds)

    @cached_property
    def predictor(self) -> Predictor:
        """The held-out predictions of the folds' models."""
        return Predictor(*self.all_play, self.fold_models, self.model, len(self.dataset))

    @cached_property
    def assessor(self) -> Assessor:
        """The check of the clone, and the estimators of gain."""
        predictor = self.predictor
        errors = predictor.compute_td_errors(self.model.clone.policy)
        return Assessor(
            self.dataset, predictor.held_out_steps, *errors, predictor.mark_unseen_states()
        )

    @cached_property
    def problems(self) -> list[Problem]:
        """The optimization problem of each fold."""
        return [
            model.build_problem(self.dataset.style.style.discount) for model in self.fold_models
        ]

    @cached_property
    def held_out_problems(self) -> list[Problem]:
        """The problems in which the drift of each fold's agent is measured."""
        pairs = zip(self.problems, self.held_out_worlds, strict=True)
        return [replace(problem, world=world, uncertainty=None) for problem, world in pairs]

    @cached_property
    def full_problem(self) -> Problem:
        """The problem in which the drift of the final agent is measured."""
        return self.model.build_problem()

    @cached_property
    def clone_value(self) -> float:
        """The clone's value in the model of all the data, under the game's time limit."""
        return self.predictor.compute_value(self.full_problem.source)

    def propose_candidate(self, budget: float, progress: Progress) -> TabularCandidate:
        """Optimize a policy in each fold, and mix all with their clones until they fit `budget`."""
        optimizer = self.optimizer or build_default_optimizer(self, progress, "Improving")
        return TabularCandidate.from_policies(
            self, propose_policies(self, optimizer, budget)
        ).shrink_to_budget(budget)

    def summarize_clone(self) -> CloneSummary:
        """Return the clone's value, and its fit to held-out play."""
        fit = evaluate_clone(
            self.dataset, self.counts, self.model, self.assessor.clone_check.unseen_fraction
        )
        assumption = (
            "An action that is legal on only some visits to a state keeps the clone's probability."
        )
        return CloneSummary(
            self.clone_value,
            fit,
            (assumption,) if self.dataset.space.is_ever_illegal.any() else (),
            self.is_in_roster,
            len(self.all_play[0]) - len(self.dataset),
        )


def _fit_models(
    index: StateActionIndex,
    player_count: int,
    player: int,
    counts: Counts,
    fold_of_unit: Ints,
    clones: list[Clone],
    pseudo_counts: list[PseudoCounts] | None,
    progress: Progress,
) -> tuple[list[Model], Model, list[World]]:
    """Return the folds' models, the model of all the data, and the folds' held-out MDPs."""
    stage = Stage(progress, _FITTING_STAGE, _FULL_DATA + 1)

    def fit_fold(fold: int) -> tuple[Model, World | None]:
        is_held_out = fold_of_unit[counts.unit] == fold
        training = counts if fold == _FULL_DATA else counts[~is_held_out]
        prior = pseudo_counts[fold] if pseudo_counts else compute_pseudo_counts(index, training)
        model = fit_model(index, training, prior, clones[fold], player, player_count)
        world = None if fold == _FULL_DATA else build_held_out_world(model, counts[is_held_out])
        stage.report_progress(fold, 1)
        return model, world

    models, worlds = zip(*map_in_threads(fit_fold, range(_FULL_DATA + 1)), strict=True)
    return list(models[:_FULL_DATA]), models[_FULL_DATA], list(worlds[:_FULL_DATA])
