"""Column generation for one turn, in which skills are the columns of each region's linear program.

Monte Carlo rollouts estimate a skill's value Q and its signature D, the distribution of its symbol
(the intent and the next situation). The master problem maximizes Q p over mixtures p whose D p is
within total variation ζ of the source's kernel. With its duals y, a new skill has the reduced cost
Q - y·D - offset, where the offset is the dual of Σp = 1. In the pricing problem, the tensor planner
searches for skills whose reduced cost is positive.

There are R regions, with A skills in each. A skill is H controls of dimension d.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from playalike.core.arrays import Floats, Ints, normalize_rows, sum_by_index
from playalike.core.linear_programs import relax_programs
from playalike.core.simplex import Programs, find_feasible_tableaux, maximize_programs
from playalike.planning.mpc.planner import TensorPlanner
from playalike.planning.skills.game import TERMINAL_SITUATION, Rng, Simulator
from playalike.planning.skills.regions import Regions

_MAX_SYMBOL_ROWS = 24  # for each situation. All rarer symbols share one more row.
_SYMBOL_COUNT = TERMINAL_SITUATION * (TERMINAL_SITUATION + 1)
_ROLLOUTS_PER_BATCH = 16_384
_PRICING_ROLLOUTS, _PRICING_SAMPLES, _PRICING_ITERATIONS = 12, 96, 3
_NEW_SKILLS_PER_REGION = 6
# The penalty per unit of total variation above ζ, as a multiple of the range of the values. It
# keeps the program feasible where no mixture is within ζ.
_VIOLATION_PENALTY = 20.0


class SourceKernel:
    """The source's empirical distribution of one turn's symbol, given the situation.

    Each frequent symbol of a situation has one constraint row, in order of decreasing frequency.
    `targets`, shape (END, `row_count`), holds the probability of each row in each situation.
    """

    def __init__(self, situations: Ints, symbols: Ints) -> None:
        keys, counts = np.unique(
            situations.astype(np.int64) * _SYMBOL_COUNT + symbols, return_counts=True
        )
        key_situations = keys // _SYMBOL_COUNT
        ranks = np.empty(len(keys), int)
        ranks[np.lexsort((-counts, key_situations))] = np.arange(len(keys)) - np.searchsorted(
            key_situations, key_situations
        )
        self._keys, self._rows = keys, ranks.clip(max=_MAX_SYMBOL_ROWS)
        self.row_count = min(_MAX_SYMBOL_ROWS, int(ranks.max()) + 1) + 1
        self.targets = normalize_rows(
            sum_by_index(
                key_situations * self.row_count + self._rows,
                counts,
                TERMINAL_SITUATION * self.row_count,
            ).reshape(TERMINAL_SITUATION, -1)
        )
        # The last row is for all other symbols. It has probability 1 in an unvisited situation.
        self.targets[~self.targets.any(axis=1), -1] = 1

    def find_rows(self, situations: Ints, symbols: Ints) -> Ints:
        """Return the constraint row of each (situation, symbol) pair."""
        query_keys = situations * _SYMBOL_COUNT + symbols
        indices = np.searchsorted(self._keys, query_keys).clip(max=len(self._keys) - 1)
        return np.where(self._keys[indices] == query_keys, self._rows[indices], self.row_count - 1)


class Columns(NamedTuple):
    """Estimates for A skills in each of R regions."""

    values: Floats  # (R, A)
    signatures: Floats  # (R, A, row_count)


class MasterSolution(NamedTuple):
    """The solution of each region's master problem."""

    probabilities: Floats  # (R, A)
    values: Floats  # (R,): the objective, including the violation penalty
    duals: Floats  # (R, row_count): y, plus the dual of Σp = 1


@dataclass(frozen=True, eq=False)
class TurnProblem:
    """The master and pricing problems of one turn's regions.

    Attributes:
        region_states: the visited states in each region, from which rollouts start.
        continuation: the next turn's regions and their values, or None on the last turn.
        zeta: ζ, the total variation allowed from `kernel` in each region.
    """

    simulator: Simulator
    kernel: SourceKernel
    regions: Regions
    region_states: list[Floats]
    continuation: tuple[Regions, Floats] | None
    zeta: float
    rng: Rng

    def estimate_columns(self, skills: Floats | None, rollout_count: int) -> Columns:
        """Estimate `skills`, shape (R, A, H, d), on new rollouts. None estimates the source."""
        skill_count = 1 if skills is None else skills.shape[1]
        regions_per_batch = max(1, _ROLLOUTS_PER_BATCH // (skill_count * rollout_count))
        batches = np.split(
            np.arange(len(self.regions)),
            range(regions_per_batch, len(self.regions), regions_per_batch),
        )
        batch_columns = [
            self._simulate_columns(batch, None if skills is None else skills[batch], rollout_count)
            for batch in batches
        ]
        return Columns(*map(np.concatenate, zip(*batch_columns, strict=True)))

    def solve_master(self, columns: Columns) -> MasterSolution:
        """Solve each region's master problem, restricted to `columns`."""
        region_count, skill_count, row_count = columns.signatures.shape
        exact_programs = Programs(
            np.arange(region_count + 1) * row_count,
            columns.signatures.transpose(0, 2, 1).reshape(-1, skill_count),
            self.kernel.targets[self.regions.situations].ravel(),
            np.zeros(region_count * row_count, bool),
        )
        programs, (kernel_rows, budget_rows, normalization_rows) = relax_programs(
            [exact_programs], np.ones((region_count, skill_count), bool), None
        )
        programs.target[budget_rows] = self.zeta
        objective = np.zeros((region_count, programs.matrix.shape[1]))
        # The last variable is the total variation in excess of ζ.
        objective[:, :skill_count], objective[:, -1] = (
            columns.values,
            -_VIOLATION_PENALTY * (np.ptp(columns.values) or 1),
        )
        optimum = maximize_programs(
            programs, find_feasible_tableaux(programs)[0], objective, skill_count
        )
        duals = (
            optimum.duals[kernel_rows].reshape(region_count, row_count)
            + optimum.duals[normalization_rows, None]
        )
        return MasterSolution(
            optimum.point[:, :skill_count].clip(min=0),
            (optimum.point * objective).sum(axis=1),
            duals,
        )

    def propose_skills(self, skills: Floats, solution: MasterSolution) -> Floats:
        """Return new skills, shape (R, `_NEW_SKILLS_PER_REGION`, H, d), priced by `solution`."""
        region_arguments = zip(skills, solution.probabilities[:, 1:], solution.duals, strict=True)
        return np.array(
            [
                self._solve_pricing(region, *arguments)
                for region, arguments in enumerate(region_arguments)
            ]
        )

    def _solve_pricing(
        self, region: int, skills: Floats, probabilities: Floats, duals: Floats
    ) -> Floats:
        """Search for skills with a high reduced cost in `region`, starting from its `skills`.

        The best candidate for each modal symbol is ranked first, because a mixture needs skills
        with different symbols to match the kernel.
        """
        box, evaluations = self.simulator.box, []

        def compute_reduced_costs(_: None, candidates: Floats) -> Floats:
            columns = self._simulate_columns(
                np.array([region]), candidates[None], _PRICING_ROLLOUTS
            )
            reduced_costs = columns.values[0] - columns.signatures[0] @ duals
            evaluations.append(
                (candidates.copy(), reduced_costs, columns.signatures[0].argmax(axis=1))
            )
            return reduced_costs

        def perturb_skills(_: None, count: int, rng: Rng) -> Floats:
            base_skills = skills[
                rng.choice(len(skills), count, p=normalize_rows(probabilities + 0.02))
            ]
            # Shrinking a skill toward its mean over time often preserves its symbol.
            base_skills += rng.random((count, 1, 1)) ** 2 * (
                base_skills.mean(axis=1, keepdims=True) - base_skills
            )
            start_noise, end_noise = rng.normal(size=(2, count, len(box.low)))
            noise = np.linspace(start_noise, end_noise, base_skills.shape[1], axis=1)
            return (
                base_skills + noise * box.radius * 0.3 * rng.random((count, 1, len(box.low))) ** 2
            )

        planner_arguments = (
            skills.shape[1],
            _PRICING_SAMPLES,
            _PRICING_ITERATIONS,
            int(self.rng.integers(2**63)),
        )
        TensorPlanner(
            compute_reduced_costs,
            box.low,
            box.high,
            *planner_arguments,
            policy=perturb_skills,
            policy_share=0.5,
        ).search(None)
        candidates, reduced_costs, modal_rows = map(np.concatenate, zip(*evaluations, strict=True))
        order = np.argsort(-reduced_costs)
        is_best_of_row = np.zeros(len(order), bool)
        is_best_of_row[np.unique(modal_rows[order], return_index=True)[1]] = True
        return candidates[
            order[np.argsort(~is_best_of_row, kind="stable")[:_NEW_SKILLS_PER_REGION]]
        ]

    def _simulate_columns(
        self, region_indices: Ints, skills: Floats | None, rollout_count: int
    ) -> Columns:
        """Estimate the columns of some regions. A region's skills share their initial states."""
        rng, shape = (
            self.rng,
            (len(region_indices), 1 if skills is None else skills.shape[1], rollout_count),
        )
        initial_states = [
            (visited := self.region_states[region])[rng.integers(len(visited), size=rollout_count)]
            for region in region_indices
        ]
        states = np.repeat(initial_states, shape[1], axis=0).reshape(-1, self.simulator.state_size)
        if skills is None:
            rollout_skills = self.simulator.sample_source_skills(0, states, rng)
        else:
            rollout_skills = np.repeat(skills.reshape(-1, *skills.shape[2:]), rollout_count, axis=0)
        outcomes = self.simulator.run_skills(states, rollout_skills, rng)
        values = outcomes.rewards
        if self.continuation:
            next_regions, next_values = self.continuation
            values += next_values[
                next_regions.assign_regions(outcomes.states, outcomes.situations)
            ] * (outcomes.situations != TERMINAL_SITUATION)
        situations = np.repeat(self.regions.situations[region_indices], shape[1] * rollout_count)
        column_indices, row_count = np.arange(len(states)) // rollout_count, self.kernel.row_count
        flat_indices = column_indices * row_count + self.kernel.find_rows(
            situations, outcomes.symbols
        )
        counts = sum_by_index(flat_indices, None, shape[0] * shape[1] * row_count).reshape(
            *shape[:2], row_count
        )
        return Columns(values.reshape(shape).mean(axis=2), counts / rollout_count)
