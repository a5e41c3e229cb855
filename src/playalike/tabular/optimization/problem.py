"""The constrained policy optimization problem: a world, semantics, a source policy and a horizon.

S is the number of states and A the number of actions. A policy is an (S, A) array.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import sparse

from playalike.core.arrays import (
    Floats,
    Ints,
    Mask,
    broadcast_group_sums,
    divide_or_zero,
    normalize_rows,
    sum_by_index,
)
from playalike.tabular.drift.forward_recursion import PathOperator
from playalike.tabular.drift.measure import PathDistributions, estimate_step_cost
from playalike.tabular.drift.operators import Operators
from playalike.tabular.mdp.semantics import Semantics
from playalike.tabular.mdp.values import (
    LOOSE_TOLERANCE,
    Resolvent,
    compute_advantages,
    compute_occupancy,
    compute_start_value,
    compute_state_values,
)
from playalike.tabular.mdp.world import World

# Later windows get their own drift constraint if an episode continues past the horizon with more
# than this probability.
_SURVIVAL_THRESHOLD = 1e-4
# The mean length, in steps, at which undiscounted sums over time are truncated.
_TRUNCATION_STEPS = 1e6
# Occupancies within this total variation share one drift constraint.
_OCCUPANCY_TOLERANCE = 0.02
# The target number of transition entries, summed over the posterior samples of a drift estimator.
_POSTERIOR_ENTRY_BUDGET = 1e6


@dataclass(frozen=True)
class ModelUncertainty:
    """The posterior uncertainty of a fitted world, for each state-action pair."""

    step_counts: Floats  # (S, A): the effective number of logged steps
    support: Floats  # (S, A): the Dirichlet concentration of each transition row, in steps
    variance: Floats  # (S, A): the sampling variance of each action value
    is_pinned: Mask  # (S, A): true where the agent must keep the source's probability
    tied_row: Ints  # (S, A): the transition row whose posterior sample is shared, entry by entry


@dataclass(frozen=True, eq=False)
class Problem:
    """Maximize value, subject to a bound on the drift from `source` over `horizon` ticks.

    The bound applies to paths from the start distribution. If episodes continue past the horizon,
    it also applies to windows whose first state is drawn from the source's occupancy. `uncertainty`
    is None for a known world.
    """

    world: World
    semantics: Semantics
    source: Floats
    horizon: int
    uncertainty: ModelUncertainty | None = None
    # (S,): the agent cannot distinguish states that have the same index.
    observation_index: Ints | None = None

    @cached_property
    def operators(self) -> Operators:
        """The sparsity pattern of the path operators."""
        return Operators(self.world, self.semantics, self.world.allowed)

    @cached_property
    def source_value(self) -> float:
        """The source's expected discounted return from the start distribution."""
        return compute_start_value(self.world, self.source, "source")

    @cached_property
    def discounted_world(self) -> World:
        """The world in which to optimize.

        A discount of 1 is reduced slightly, so that a cycle of positive reward has a finite value.
        """
        if self.world.discount < 1:
            return self.world
        episode_length = float(compute_occupancy(self.world, self.source).sum())
        return self.world.cap_discount(1 - 1e-3 / max(1, episode_length))

    @cached_property
    def source_advantages(self) -> Floats:
        """The source's (S, A) advantages."""
        world = self.discounted_world
        return self.average_over_hidden(
            compute_advantages(world, self.source, compute_state_values(world, self.source))
        )

    @cached_property
    def mean_best_advantage(self) -> float:
        """The occupancy-weighted mean of the largest free advantage, or 0 if below rounding."""
        occupancy = normalize_rows(compute_occupancy(self.discounted_world, self.source))
        advantage = float(occupancy @ (self.source_advantages * self.is_free).max(axis=1))
        return advantage if advantage > 1e-10 * np.abs(self.world.rewards).max() else 0.0

    @cached_property
    def is_free(self) -> Mask:
        """The (S, A) mask of the probabilities that the agent may change."""
        return (
            self.world.allowed & ~self.uncertainty.is_pinned
            if self.uncertainty
            else self.world.allowed
        )

    @cached_property
    def start_distributions(self) -> list[Floats]:
        """The (S,) distributions of the first state from which drift is constrained.

        The first is `world.start`. If episodes continue past the horizon, one or two normalized
        occupancies of the source follow.
        """
        world = self.world
        chain, state_distribution = world.chain(self.source), world.start
        for _ in range(self.horizon):
            state_distribution = state_distribution @ chain
        if state_distribution[~world.terminal].sum() <= _SURVIVAL_THRESHOLD:
            return [world.start]
        # Episodes run until termination, so this occupancy ignores the world's discount.
        discount = 1 - 1 / _TRUNCATION_STEPS
        occupancy = (
            Resolvent(discount * chain).solve_left(world.start).clip(min=0) * ~world.terminal
        )
        long_run_occupancy = normalize_rows(occupancy)
        if (1 - discount) * occupancy.sum() <= 0.01:
            return [world.start, long_run_occupancy]
        # The long-run occupancy of a non-terminating chain omits its transient states.
        discounted_occupancy = normalize_rows(
            compute_occupancy(world, self.source) + (world.start if world.discount == 0 else 0)
        )
        is_distinct = (
            np.abs(discounted_occupancy - long_run_occupancy).sum() / 2 > _OCCUPANCY_TOLERANCE
        )
        return (
            [world.start, discounted_occupancy, long_run_occupancy]
            if is_distinct
            else [world.start, discounted_occupancy]
        )

    @cached_property
    def path_cost(self) -> float:
        """The approximate number of operator entries accessed for one sampled path."""
        path_length = self.compute_horizon_occupancy(self.source, self.world.start).sum()
        return estimate_step_cost(self.operators, self._source_operator) * float(
            np.clip(path_length, 1, self.horizon)
        )

    def choose_path_count(self, operation_budget: float, minimum: int, maximum: int) -> int:
        """Return the path count that fits `operation_budget`, clipped to [minimum, maximum].

        The budget counts operator entries, not seconds, so that runs are reproducible.
        """
        return int(np.clip(operation_budget / self.path_cost, minimum, maximum))

    def compute_gain(self, policy: Floats) -> float:
        """Return the value of `policy` minus that of `source`, in `world`."""
        return compute_start_value(self.world, policy) - self.source_value

    def build_policy_from_logits(self, logits: Floats) -> Floats:
        """Distribute the source's probability of free actions by the softmax of `logits`."""
        logits = np.where(self.is_free, logits, -1e300)
        return self.build_policy_from_weights(np.exp(logits - logits.max(axis=1, keepdims=True)))

    def build_policy_from_weights(self, weights: Floats) -> Floats:
        """Distribute the source's probability of free actions in proportion to `weights`."""
        weights = normalize_rows(weights * self.is_free)
        if self.uncertainty is not None:
            weights = weights * self._free_probability + self.source * ~self.is_free
        return self.average_over_hidden(weights)

    def average_over_hidden(self, table: Floats) -> Floats:
        """Average an (S, A) `table` within each observation, weighted by source occupancy."""
        return (
            table
            if self.observation_index is None
            else broadcast_group_sums(self.observation_index, self._observation_weights * table)
        )

    @cached_property
    def _observation_weights(self) -> Floats:
        """The (S, 1) probability of each state given its observation, under the source."""
        occupancy = compute_occupancy(self.discounted_world, self.source)[:, None] + 1e-9
        return occupancy / broadcast_group_sums(self.observation_index, occupancy)

    def build_path_distributions(
        self, policy: Floats, rng: np.random.Generator | None = None
    ) -> PathDistributions:
        """Return the path distributions of the source and of `policy`.

        If `rng` is given and the world is fitted, the transitions are one sample from their
        posterior.
        """
        if self.uncertainty is None or rng is None:
            operators, source = self.operators, self._source_operator
        else:
            operators = self.operators.replace_probabilities(self._sample_transitions(rng))
            source = operators.build_operator(self.source)
        agent = source if policy is self.source else operators.build_operator(policy)
        return PathDistributions(operators, source, agent, self.horizon)

    def sample_drift(
        self, policy: Floats, rng: np.random.Generator, path_count: int, world_count: int = 1
    ) -> Floats:
        """Estimate the drift of `policy` from each of the K start distributions.

        The result has shape (world_count, K), with one row per posterior sample, and `path_count`
        is divided among the rows. For a known world the shape is (1, K).
        """
        world_count = world_count if self.uncertainty else 1
        paths_per_world = -(-path_count // world_count)
        return np.array(
            [
                self._estimate_start_drifts(
                    self.build_path_distributions(policy, world_rng), world_rng, paths_per_world
                )
                for world_rng in rng.spawn(world_count)
            ]
        )

    def make_drift_estimator(self, rng: np.random.Generator) -> Callable[[Floats, int], float]:
        """Return a function of (policy, path count) that estimates the maximum drift over starts.

        It uses common random numbers across calls, so the estimate is nearly smooth in the policy.
        """
        # Posterior noise averages out within one large world, so it needs fewer samples.
        world_count = int(np.clip(_POSTERIOR_ENTRY_BUDGET / self.world.transitions.nnz, 2, 8))
        sampled_worlds = [
            self.build_path_distributions(self.source, world_rng)
            for world_rng in rng.spawn(world_count if self.uncertainty else 1)
        ]
        seed = rng.integers(2**63)

        def estimate_max_drift(policy: Floats, path_count: int) -> float:
            world_rngs, paths_per_world = (
                np.random.default_rng(seed).spawn(len(sampled_worlds)),
                -(-path_count // len(sampled_worlds)),
            )
            drifts = [
                self._estimate_start_drifts(
                    replace(distributions, agent=distributions.operators.build_operator(policy)),
                    world_rng,
                    paths_per_world,
                )
                for distributions, world_rng in zip(sampled_worlds, world_rngs, strict=True)
            ]
            return float(np.mean(drifts, axis=0).max())

        return estimate_max_drift

    def estimate_drift_between(
        self, first_policy: Floats, second_policy: Floats, rng: np.random.Generator, path_count: int
    ) -> float:
        """Estimate the drift between two policies, from the last start distribution."""
        build_operator = self.operators.build_operator
        distributions = PathDistributions(
            self.operators,
            build_operator(first_policy),
            build_operator(second_policy),
            self.horizon,
        )
        return (
            float(
                np.dot(
                    *distributions.sample_drift_terms(self.start_distributions[-1], rng, path_count)
                )
            )
            / path_count
        )

    def _estimate_start_drifts(
        self, distributions: PathDistributions, rng: np.random.Generator, path_count: int
    ) -> list[float]:
        return [
            float(np.dot(*distributions.sample_drift_terms(start, rng, path_count))) / path_count
            for start in self.start_distributions
        ]

    def compute_horizon_occupancy(self, policy: Floats, start: Floats) -> Floats:
        """Return the approximate (S,) expected number of steps in each state within the horizon.

        The horizon is approximated by a geometric stopping time. On the event clock, silent steps
        do not count toward it.
        """
        chain = self.world.chain(policy)
        discount = np.full(chain.nnz, self.horizon / (self.horizon + 1))
        if self.semantics.clock == "event":
            observation = self.semantics.encode_observations(self.world)
            is_silent = np.repeat(observation, np.diff(chain.indptr)) == observation[chain.indices]
            discount[is_silent] = 1 - 1 / _TRUNCATION_STEPS
        discounted_chain = sparse.csr_array(
            (chain.data * discount, chain.indices, chain.indptr), chain.shape
        )
        return (
            Resolvent(discounted_chain).solve_left(start, LOOSE_TOLERANCE).clip(min=0)
            * ~self.world.terminal
        )

    def compute_slowdown(self, policy: Floats) -> float:
        """Return the largest ratio of an expected duration under `policy` to the source's."""
        return float(
            divide_or_zero(self._compute_durations(policy), self._source_durations).max(initial=0)
        )

    def _compute_durations(self, policy: Floats) -> Floats:
        """Return the expected steps per episode (at discount 1) and per window (event clock)."""
        window_lengths = [
            self.compute_horizon_occupancy(policy, start).sum()
            for start in self.start_distributions
        ]
        episode_lengths = (
            [compute_occupancy(self.world, policy).sum()] if self.world.discount == 1 else []
        )
        return np.array(
            episode_lengths + (window_lengths if self.semantics.clock == "event" else [])
        )

    @cached_property
    def _source_durations(self) -> Floats:
        return self._compute_durations(self.source)

    @cached_property
    def _source_operator(self) -> PathOperator:
        return self.operators.build_operator(self.source)

    @cached_property
    def _free_probability(self) -> Floats:
        return (self.source * self.is_free).sum(axis=1, keepdims=True)

    @cached_property
    def _dirichlet_posterior(self) -> tuple[Ints, Floats, Ints | slice]:
        """The row, the Dirichlet parameter and the tied entry of each stored transition."""
        assert self.uncertainty is not None
        transitions = self.world.transitions
        row = np.repeat(np.arange(transitions.shape[0]), np.diff(transitions.indptr))
        offset = (
            transitions.indptr[self.uncertainty.tied_row.ravel()[row]] - transitions.indptr[row]
        )
        tied_entry = np.arange(len(row)) + offset if offset.any() else slice(None)
        return row, transitions.data * self.uncertainty.support.ravel()[row], tied_entry

    def _sample_transitions(self, rng: np.random.Generator) -> Floats:
        """Sample a replacement for `world.transitions.data` from the Dirichlet posterior."""
        row, concentration, tied_entry = self._dirichlet_posterior
        # A row with near-zero `support` would otherwise underflow to all zeros.
        gamma_samples = rng.standard_gamma(concentration)[tied_entry] + 1e-9 * concentration
        return gamma_samples / sum_by_index(row, gamma_samples, self.source.size)[row]
