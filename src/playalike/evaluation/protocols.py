"""What the evaluation needs from a model family.

A family takes part in one of two ways:

- It implements `ModelFamily`, whose models predict action probabilities and values row by row.
  `FamilyCrossFit` then does the cross-fitting, with estimators that need no model of the game.
- It implements `CrossFit` and `Candidate` itself, to add its own model of occupancy and drift. The
  tabular family does so.

Either way, only `certification` reaches a verdict. N is the row count, and A the action count.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol, Self

import numpy as np

from playalike.core.arrays import Floats
from playalike.core.intervals import Estimate
from playalike.core.progress import Progress
from playalike.data.dataset import Dataset
from playalike.evaluation.certificate import CloneFit, Metrics
from playalike.evaluation.clone_check import Covariate
from playalike.evaluation.folds import Folds
from playalike.evaluation.inputs import Comparison

if TYPE_CHECKING:
    from playalike.evaluation.assessment import Assessment, Assessor


class Policy(Protocol):
    """A stochastic policy. It receives episodes in order, so it may have a memory."""

    def predict_probabilities(self, dataset: Dataset) -> Floats:
        """Return the (N, A) distribution over actions in each row, 0 for an illegal one."""


class Critic(Protocol):
    """An estimate of one policy's action values. A poor one costs precision, but adds no bias."""

    def predict_action_values(self, dataset: Dataset) -> Floats:
        """Return the (N, A) expected return of each action, from each row to its episode's end."""


class FittedModel(Protocol):
    """What a family learned from the training rows of one fold."""

    @property
    def behavior_policy(self) -> Policy:
        """The clone: an estimate of the target player's policy."""

    def improve_policy(self, drift_budget: float, rng: np.random.Generator) -> Policy:
        """Return a policy of higher value. The evaluation mixes it with the clone if it must."""

    def fit_critic(self, policy: Policy) -> Critic:
        """Return a critic of `policy`."""


class ModelFamily(Protocol):
    """A way to model players, with its hyperparameters."""

    def fit_model(
        self, training_set: Dataset, player: int, rng: np.random.Generator
    ) -> FittedModel:
        """Fit the model of `player`. `training_set` never has a held-out row."""


class Candidate(Protocol):
    """One proposed policy for each fold, and the final agent that they average to."""

    @property
    def modeled_drift(self) -> Estimate | None:
        """The largest drift in a Markov model, or None if the family has no such model."""

    @property
    def has_headroom(self) -> bool:
        """Whether the model has any action that is better than the clone's choice."""

    @property
    def smoothing_loss(self) -> float:
        """The value that the clone loses against the player, by being smoothed."""

    def compare_with_clone(self, step_size: float) -> Comparison:
        """Return the held-out predictions for the mixture with weight `step_size` on the agent."""

    def compute_td_errors(self) -> Floats:
        """Return the (N,) TD errors under the agent's critic."""

    def estimate_confounded_gains(
        self, step_size: float, covariates: list[Covariate]
    ) -> dict[Covariate, float]:
        """Return the gain that each covariate explains, for those that it can adjust for."""

    def apply_assessment(self, assessment: Assessment) -> Self:
        """Return the candidate at the assessed step size, with the assessed gain and drift."""

    def compute_metrics(self) -> Metrics:
        """Return the gain and the drifts, after `apply_assessment`."""


@dataclass(frozen=True)
class CloneSummary:
    """A family's part of a certificate.

    Attributes:
        value: the clone's expected return, in the dataset's unit.
        assumptions: those that are particular to the family.
        is_in_roster: the memory and the folds are those of all players.
        played_step_count: steps of fresh play that the models also rest on.
    """

    value: float
    fit: CloneFit
    assumptions: tuple[str, ...] = ()
    is_in_roster: bool = False
    played_step_count: int = 0


class CrossFit[C: Candidate](Protocol):
    """One player's models, each fitted without one fold of a dataset."""

    @property
    def dataset(self) -> Dataset:
        """The logs, of all players."""

    @property
    def player(self) -> int:
        """The index of the target player in `dataset.players`."""

    @property
    def folds(self) -> Folds:
        """The fold of each row."""

    @property
    def seed(self) -> int:
        """The seed of the folds and of the optimizer."""

    @property
    def assessor(self) -> Assessor:
        """The check of the clone, on held-out rows."""

    def propose_candidate(self, budget: float, progress: Progress) -> C:
        """Optimize a policy in each fold, without that fold's rows."""

    def summarize_clone(self) -> CloneSummary:
        """Return the clone's value and fit."""
