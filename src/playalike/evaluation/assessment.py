"""A candidate's held-out gain, with margins for what its models may have wrong."""

from dataclasses import dataclass

import numpy as np

from playalike.core.arrays import Floats, Mask
from playalike.core.intervals import Estimate
from playalike.data.dataset import Dataset
from playalike.evaluation.clone_check import Covariate, check_clone
from playalike.evaluation.covariates import find_covariates
from playalike.evaluation.dependence import DependenceTests
from playalike.evaluation.inputs import HeldOutSteps
from playalike.evaluation.protocols import Candidate
from playalike.evaluation.records import Evaluation
from playalike.evaluation.selection import assess_gain

# Adjusting for a binned covariate removes only a part of the bias that it stands for.
_RESIDUAL_CONFOUNDING_FACTOR = 1.5


@dataclass(frozen=True)
class Assessment:
    """What the held-out steps show of a candidate, once it is mixed to `evaluation.step_size`.

    Attributes:
        gain: before the margins for confounding.
        confounded_gains: for each covariate, how much of the gain it explains.
        unadjusted_confounders: covariates that predict both actions and outcomes, and that the
            candidate cannot adjust for.
        unlogged_bias: how much of the gain an unlogged confounder may explain.
        corrected_drift: the drift, where the model's cannot be relied on.
    """

    gain: Estimate
    evaluation: Evaluation
    confounded_gains: dict[Covariate, float]
    unadjusted_confounders: list[Covariate]
    unlogged_bias: float
    corrected_drift: Estimate | None

    @property
    def bounded_gain(self) -> Estimate:
        """The gain less its largest bias, with the interval widened for all of them."""
        biases = np.array([0.0, *self.confounded_gains.values()])
        factors = [
            _RESIDUAL_CONFOUNDING_FACTOR if item.is_coarse else 1 for item in self.confounded_gains
        ]
        bounds = np.append(biases * [1, *factors], [biases.sum(), self.unlogged_bias])
        gain, largest_bias = self.gain, biases[np.argmax(np.abs(biases))]
        return Estimate(
            float(gain.estimate - largest_bias),
            float(gain.low - bounds.max()),
            float(gain.high - bounds.min()),
            gain.basis,
        )


class Assessor:
    """Checks a clone once, and then assesses any number of candidates.

    Args:
        dataset: the logs, whose unused columns are tested as confounders.
        steps: the same N rows, and then any fresh play.
        td_errors, advantages: (N,) under the clone's critic.
        is_unseen: (N,) the row's state has no training data in its fold.
    """

    def __init__(
        self,
        dataset: Dataset,
        steps: HeldOutSteps,
        td_errors: Floats,
        advantages: Floats,
        is_unseen: Mask,
    ) -> None:
        self._steps, self._tests = steps, DependenceTests(steps, td_errors, advantages)
        self._covariates = find_covariates(dataset, self._tests)
        self.clone_check = check_clone(
            steps, self._tests, td_errors, advantages, is_unseen, self._covariates
        )

    def assess_candidate(self, candidate: Candidate, budget: float) -> Assessment:
        """Select an estimator and a step size, and estimate the gain with them."""
        result = assess_gain(
            self._steps,
            candidate.compare_with_clone,
            self.clone_check,
            self._tests.test_td_errors(candidate.compute_td_errors()),
            candidate.modeled_drift,
            budget,
        )
        confounded_gains = candidate.estimate_confounded_gains(
            result.evaluation.step_size, self._covariates
        )
        return Assessment(
            result.gain,
            result.evaluation,
            confounded_gains,
            [item for item in self.clone_check.confounders if item not in confounded_gains],
            result.confounding_bias,
            result.corrected_drift,
        )
