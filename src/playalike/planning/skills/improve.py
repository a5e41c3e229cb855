"""Policy iteration over skills in a continuous game, within a drift budget.

Each round samples the states that the current policy visits, and then rebuilds its skill mixtures
by backward induction, with column generation on each turn. The gain and the drift are estimated
only from independent rollouts of the final policy.

A turn has R regions, with A skills in each. A skill is H controls of dimension d.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from playalike.core import validation
from playalike.core.arrays import Floats
from playalike.core.intervals import Estimate, estimate_clustered_mean
from playalike.core.limits import MAX_SKILL_STEPS, MAX_TURNS
from playalike.core.parallel import limit_blas_threads
from playalike.core.progress import Progress, Stage, ignore_progress
from playalike.evaluation.sample_drift import estimate_sample_drift
from playalike.planning.skills.agent import SkillAgent, SkillMixture, SkillPolicy
from playalike.planning.skills.column_generation import Columns, SourceKernel, TurnProblem
from playalike.planning.skills.game import (
    TERMINAL_SITUATION,
    ContinuousGame,
    Rng,
    Rollouts,
    Simulator,
    Source,
)
from playalike.planning.skills.regions import Regions

# The rest of the budget covers the regions' approximation error and the confidence interval.
_TARGET_BUDGET_FRACTION = 0.4
_INITIAL_SKILL_COUNT = 14
_SOURCE_RUN_FRACTION = 0.05


class _RoundConfig(NamedTuple):
    runs_per_region: int
    rollouts_per_skill: int
    pricing_iterations: int
    skills_per_region: int  # retained after the round. Skills in use are always retained.
    should_recluster: bool = False


_EXPLORATION_ROUND = _RoundConfig(200, 96, 2, 14, should_recluster=True)
_REFINEMENT_ROUND = _RoundConfig(600, 128, 2, 14)
# The linear programs favor overestimated skills. To reduce that selection bias, the final rounds
# choose among fewer skills, with more rollouts for each.
_FINAL_ROUNDS = [_RoundConfig(1000, 768, 0, 9), _RoundConfig(4000, 4096, 0, 0)]


@dataclass(frozen=True, repr=False, eq=False)
class SkillImprovement:
    """An agent, with its gain and drift on independent rollouts, and the source's mean score."""

    agent: SkillAgent
    gain: Estimate
    drift: Estimate
    source_value: float

    @property
    def verdict(self) -> str:
        """Either "improved", or "unchanged" if the agent always follows the source."""
        return "improved" if self.agent.strength else "unchanged"

    def __repr__(self) -> str:
        return f"SkillImprovement({self.verdict}: gain {self.gain}, drift {self.drift})"


@limit_blas_threads()
def improve_skills(
    game: ContinuousGame,
    source: Source,
    drift: float = 0.05,
    horizon: int = 5,
    seed: int = 0,
    *,
    regions: int = 24,
    rounds: int = 6,
    runs: int = 1_000_000,
    progress: Progress = ignore_progress,
) -> SkillImprovement:
    """Increase the score of `source` over `horizon` turns, and keep its paths within `drift`.

    Args:
        game: the simulator and the semantic maps.
        source: maps (n, k) states and a NumPy generator to (n, H, d) skills.
        drift: the budget for the total variation between path distributions. At 1, the planner is
            unconstrained.
        horizon: the number of turns in a run.
        seed: the same seed gives the same agent.
        regions: the approximate number of clusters of each turn's states.
        rounds: the number of rounds of column generation.
        runs: the number of rollouts, of the source and of the agent each, that certify the result.
        progress: called with a stage's name and its completed fraction.
    """
    budget, horizon = (
        validation.validate_unit_interval("drift", drift),
        validation.validate_integer("horizon", horizon, 1, MAX_TURNS),
    )
    regions, rounds = (
        validation.validate_integer("regions", regions, 1, 10_000),
        validation.validate_integer("rounds", rounds, 1),
    )
    runs = validation.validate_integer("runs", runs, 100, MAX_SKILL_STEPS // horizon)
    simulator, rng = (
        Simulator(game, source),
        np.random.default_rng(validation.validate_integer("seed", seed, 0)),
    )
    stage = Stage(progress, "Finding skills")
    kernels = _estimate_kernels(
        simulator.run_rollouts(simulator.sample_source_skills, runs // 4, horizon, rng)
    )
    zeta = 1.0 if budget == 1 else _TARGET_BUDGET_FRACTION * budget / horizon
    policy = SkillPolicy(simulator, [])
    schedule = (
        [_EXPLORATION_ROUND] * -(-rounds // 2) + [_REFINEMENT_ROUND] * (rounds // 2) + _FINAL_ROUNDS
    )
    for round_number, config in enumerate(schedule, 1):
        policy = _update_policy(policy, kernels, zeta, regions, config, rng)
        stage.report_progress(0, round_number / len(schedule))

    stage = Stage(progress, "Certifying")
    source_rollouts, agent_rollouts = (
        simulator.run_rollouts(turn_policy, runs, horizon, rng)
        for turn_policy in (simulator.sample_source_skills, policy)
    )
    gain = estimate_clustered_mean(
        agent_rollouts.scores - source_rollouts.scores, np.arange(runs), "sampled"
    )
    sample_drift = estimate_sample_drift(source_rollouts.paths, agent_rollouts.paths, "sampled")
    strength = min(
        1, (1 - 1e-12) * budget / sample_drift.high if sample_drift.high > budget else 1
    ) * (gain.low > 0)
    stage.report_progress(0, 1)
    agent, source_value = SkillAgent(policy, float(strength)), float(source_rollouts.scores.mean())
    return SkillImprovement(
        agent, gain.scale_by(strength), sample_drift.scale_by(strength), source_value
    )


def _estimate_kernels(rollouts: Rollouts) -> list[SourceKernel]:
    """Return the source's empirical kernel on each turn that one of its `rollouts` reaches."""
    turn_samples = [
        (rollouts.get_situations(turn), symbols)
        for turn, symbols in enumerate(rollouts.paths.T[1:])
    ]
    return [
        SourceKernel(
            situations[situations != TERMINAL_SITUATION], symbols[situations != TERMINAL_SITUATION]
        )
        for situations, symbols in turn_samples
        if (situations != TERMINAL_SITUATION).any()
    ]


def _update_policy(
    policy: SkillPolicy,
    kernels: list[SourceKernel],
    zeta: float,
    region_count: int,
    config: _RoundConfig,
    rng: Rng,
) -> SkillPolicy:
    """Rebuild every mixture, from the last turn to the first, on the states that `policy` visits.

    `zeta` is the total variation allowed from the turn's kernel in each region.
    """
    simulator, mixtures, continuation = policy.engine, [], None
    # A few rollouts of the source maintain value estimates for states that `policy` now avoids.
    run_count, turn_count = config.runs_per_region * region_count, len(kernels)
    batches = [
        simulator.run_rollouts(policy, run_count, turn_count, rng, keep=True),
        simulator.run_rollouts(
            simulator.sample_source_skills,
            int(_SOURCE_RUN_FRACTION * run_count),
            turn_count,
            rng,
            keep=True,
        ),
    ]
    for turn in reversed(range(len(kernels))):
        situations = np.concatenate([batch.get_situations(turn) for batch in batches])
        states = np.concatenate([batch.states[turn] for batch in batches])[
            situations != TERMINAL_SITUATION
        ]
        if not len(situations := situations[situations != TERMINAL_SITUATION].astype(np.int64)):
            continue
        if config.should_recluster or turn >= len(policy.mixtures):
            regions = Regions.from_states(states, situations, region_count, rng)
        else:
            regions = policy.mixtures[turn].regions
            regions = regions.select_regions(np.unique(regions.assign_regions(states, situations)))
        region_indices = regions.assign_regions(states, situations)
        region_states = [states[region_indices == region] for region in range(len(regions))]
        problem = TurnProblem(
            simulator, kernels[turn], regions, region_states, continuation, zeta, rng
        )
        mixture, values = _optimize_mixture(
            problem, _initialize_skills(policy, turn, regions, rng), config
        )
        mixtures.append(mixture)
        continuation = regions, values
    return SkillPolicy(simulator, mixtures[::-1])


def _initialize_skills(policy: SkillPolicy, turn: int, regions: Regions, rng: Rng) -> Floats:
    """Return initial skills, shape (R, A, H, d): those of the nearest region of `policy`.

    If `policy` has no mixture for `turn`, they are sampled from the source at each center.
    """
    if turn < len(policy.mixtures):
        mixture = policy.mixtures[turn]
        return mixture.skills[mixture.regions.assign_regions(regions.centers, regions.situations)]
    source_skills = policy.engine.sample_source_skills(
        turn, np.repeat(regions.centers, _INITIAL_SKILL_COUNT, axis=0), rng
    )
    return source_skills.reshape(len(regions), _INITIAL_SKILL_COUNT, *source_skills.shape[1:])


def _optimize_mixture(
    problem: TurnProblem, skills: Floats, config: _RoundConfig
) -> tuple[SkillMixture, Floats]:
    """Run column generation from `skills`. Return the mixture, and region values of shape (R,).

    Every column is estimated on new rollouts. Column 0 is the source.
    """
    rollout_count = config.rollouts_per_skill
    columns = _concatenate_columns(
        problem.estimate_columns(None, 2 * rollout_count),
        problem.estimate_columns(skills, rollout_count),
    )
    solution = problem.solve_master(columns)
    for _ in range(config.pricing_iterations):
        new_skills = problem.propose_skills(skills, solution)
        skills = np.concatenate([skills, new_skills], axis=1)
        columns = _concatenate_columns(columns, problem.estimate_columns(new_skills, rollout_count))
        solution = problem.solve_master(columns)
    # Retain the skills with positive probability, and then those with the highest reduced cost.
    reduced_costs = columns.values - np.einsum("ras,rs->ra", columns.signatures, solution.duals)
    retained_count = max(
        1,
        config.skills_per_region,
        int(np.count_nonzero(solution.probabilities[:, 1:], axis=1).max()),
    )
    retained_indices = np.lexsort((-reduced_costs[:, 1:], -solution.probabilities[:, 1:]))[
        :, :retained_count
    ]
    rows = np.arange(len(retained_indices))[:, None]
    probabilities = np.column_stack(
        [solution.probabilities[:, 0], solution.probabilities[rows, 1 + retained_indices]]
    )
    return SkillMixture(
        problem.regions, skills[rows, retained_indices], probabilities
    ), solution.values


def _concatenate_columns(first: Columns, second: Columns) -> Columns:
    return Columns(*(np.concatenate(pair, axis=1) for pair in zip(first, second, strict=True)))
