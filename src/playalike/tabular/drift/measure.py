"""Drift: the total variation distance between two path distributions.

At drift d, the optimal classifier of one path distinguishes the agent from the source with accuracy
(1 + d) / 2.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from playalike.core import validation
from playalike.core.arrays import Floats
from playalike.core.errors import InputError
from playalike.core.intervals import ALPHA, Estimate, estimate_bounded_mean
from playalike.core.limits import MAX_HORIZON
from playalike.core.parallel import map_in_threads
from playalike.tabular.drift.forward_recursion import PathOperator, traverse_paths
from playalike.tabular.drift.operators import Operators
from playalike.tabular.mdp.semantics import Semantics
from playalike.tabular.mdp.world import World

DEFAULT_PATH_COUNT = 20_000
# The limit on horizon × states of the largest situation.
_MAX_STACK_ENTRIES = 100_000_000
# A fixed batch size makes the samples independent of the number of cores.
_BATCH_SIZE = 1_000
_MAX_ENUMERATED_PATHS = 500_000
_ENUMERATION_OPERATION_BUDGET = 2e8


def measure_drift(
    world: World,
    semantics: Semantics,
    source: ArrayLike,
    policy: ArrayLike,
    horizon: int = 20,
    seed: int = 0,
    *,
    paths: int = DEFAULT_PATH_COUNT,
) -> Estimate:
    """Return the drift between two (S, A) policies over `horizon` ticks of `semantics.clock`.

    If there are few enough paths, they are enumerated and the result is exact. Otherwise `paths` of
    them are sampled, and the confidence interval is valid at any sample size.
    """
    source = world.validate_policy("source", source)
    policy = world.validate_policy("policy", policy)
    rng = np.random.default_rng(validation.validate_integer("seed", seed, 0))
    paths = validation.validate_integer("paths", paths, 1, 100_000_000)
    operators = Operators(world, semantics, (source > 0) | (policy > 0))
    distributions = PathDistributions(
        operators, operators.build_operator(source), operators.build_operator(policy), horizon
    )
    return distributions.estimate_drift(world.start, rng, paths)


@dataclass(frozen=True)
class PathDistributions:
    """The path distributions of the source and the agent, over `horizon` ticks."""

    operators: Operators
    source: PathOperator
    agent: PathOperator
    horizon: int

    def __post_init__(self) -> None:
        validation.validate_integer("horizon", self.horizon, 1, MAX_HORIZON)
        if self.horizon > (max_horizon := compute_max_horizon(self.operators)):
            raise InputError(
                f"horizon is {self.horizon}; expected at most {max_horizon}, the memory limit for "
                "the largest situation. Reduce horizon, or declare finer situations."
            )

    def estimate_drift(
        self,
        start: Floats,
        rng: np.random.Generator,
        path_count: int = DEFAULT_PATH_COUNT,
        alpha: float = ALPHA,
    ) -> Estimate:
        """Return the drift from the (S,) distribution `start`.

        It is exact if enumeration is cheap. Otherwise it is estimated on `path_count` sampled
        paths, with a confidence interval at level 1 - `alpha`.
        """
        exact_drift = self.compute_exact_drift(start)
        if exact_drift is not None:
            return Estimate.exact(exact_drift)
        return estimate_bounded_mean(*self.sample_drift_terms(start, rng, path_count), alpha)

    def compute_exact_drift(self, start: Floats) -> float | None:
        """Return the drift by enumeration, or None if there are too many paths."""
        if np.array_equal(self.source.weight, self.agent.weight):
            return 0.0
        max_step_count = _ENUMERATION_OPERATION_BUDGET / estimate_step_cost(
            self.operators, self.agent
        )
        max_leaf_count = (
            int(min(_MAX_ENUMERATED_PATHS, max_step_count, 10 * max_step_count / self.horizon))
            + 100
        )
        leaves = self._compute_leaves(start, 0, np.random.default_rng(0), max_leaf_count)
        return None if leaves.size == 0 else min(1.0, float(leaves[0] @ leaves[1]))

    def sample_drift_terms(
        self, start: Floats, rng: np.random.Generator, path_count: int
    ) -> tuple[Floats, Floats]:
        """Sample terms in [0, 1] whose expectation is the drift. Return them and their counts."""
        batch_sizes = [
            min(_BATCH_SIZE, path_count - offset) for offset in range(0, path_count, _BATCH_SIZE)
        ]
        batch_rngs = rng.spawn(len(batch_sizes))
        batch_leaves = map_in_threads(
            lambda count, batch_rng: self._compute_leaves(start, count, batch_rng, count),
            batch_sizes,
            batch_rngs,
        )
        differences, counts = np.concatenate(batch_leaves, axis=1)
        return differences, counts

    def estimate_gradient(
        self, start: Floats, rng: np.random.Generator, path_count: int, smoothing: float
    ) -> tuple[float, Floats]:
        """Estimate the drift, and its smoothed gradient with respect to the agent's (S, A) policy.

        `smoothing` is the ε of `traverse_paths`.
        """
        gradient = np.zeros(len(self.agent.weight))
        differences, counts = self._compute_leaves(
            start, path_count, rng, path_count, smoothing, gradient
        )
        return float(differences @ counts) / path_count, self.operators.compute_policy_gradient(
            gradient
        ) / path_count

    def _compute_leaves(
        self,
        start: Floats,
        sample_count: int,
        rng: np.random.Generator,
        max_leaf_count: int,
        smoothing: float = 0.0,
        gradient: Floats | None = None,
    ) -> Floats:
        """Return |q - p| and the weight of each leaf, shape (2, leaf count).

        The result is empty if there are more than `max_leaf_count` leaves. A `sample_count` of 0
        enumerates the paths.
        """
        leaves = np.empty((2, max_leaf_count))
        leaf_count = traverse_paths(
            self.operators.layout,
            self.source,
            self.agent,
            self.operators.reorder_states(start),
            int(self.horizon),
            sample_count,
            rng,
            smoothing,
            np.zeros(0) if gradient is None else gradient,
            leaves[0],
            leaves[1],
        )
        return leaves[:, : max(0, leaf_count)]


def compute_max_horizon(operators: Operators) -> int:
    """Return the longest horizon whose forward vectors fit in memory."""
    return min(MAX_HORIZON, _MAX_STACK_ENTRIES // int(np.diff(operators.layout.states).max()))


def estimate_step_cost(operators: Operators, operator: PathOperator) -> float:
    """Return the approximate number of entries accessed in one step of one path."""
    layout = operators.layout
    symbol_count = max(1, len(layout.arrival))
    situation_count = max(1, int(np.count_nonzero(np.diff(layout.symbols))))
    entry_count = len(operator.weight) + 5 * len(operator.mass)
    return (
        20
        + entry_count / symbol_count
        + (8 * len(operator.exit) + len(operator.factor_value)) / situation_count
    )
