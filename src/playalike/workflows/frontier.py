"""Gain against drift, for the agent and the baselines, all tuned and evaluated alike."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike

from playalike.core import validation
from playalike.core.arrays import Floats
from playalike.core.errors import InputError, suggest_choices
from playalike.core.intervals import Estimate, select_largest
from playalike.core.parallel import limit_blas_threads, map_in_threads
from playalike.core.progress import Progress, Stage, ignore_progress
from playalike.data.dataset import read_dataset
from playalike.data.style import StyleLike, read_style
from playalike.data.table import Logs
from playalike.evaluation.certificate import Certificate
from playalike.evaluation.frontier_points import AGENT_METHOD, Frontier, Point
from playalike.tabular.candidate import TabularCandidate
from playalike.tabular.cross_fit import TabularCrossFit
from playalike.tabular.evidence import TabularEvidence, aggregate_fold_drifts
from playalike.tabular.mdp.semantics import Semantics
from playalike.tabular.mdp.world import World
from playalike.tabular.optimization import baselines
from playalike.tabular.optimization.known_world import (
    certify_policy_path,
    optimize_policy,
    validate_problem,
)
from playalike.tabular.proposals import BASELINES, build_default_optimizer, propose_policies

DEFAULT_BUDGETS = (0.01, 0.02, 0.05, 0.1)
_KNOWN_WORLD_BASELINES = {"piKL": baselines.build_pikl_path, "mixing": baselines.build_mixture_path}


@limit_blas_threads()
def frontier(
    world: World,
    semantics: Semantics,
    source: ArrayLike,
    drifts: Iterable[float] = DEFAULT_BUDGETS,
    horizon: int = 20,
    seed: int = 0,
    *,
    methods: Iterable[str] = (AGENT_METHOD, *_KNOWN_WORLD_BASELINES),
    progress: Progress = ignore_progress,
) -> Frontier:
    """Run `improve`, piKL and mixing with the optimal policy at each budget, in a known world.

    Each point holds its (S, A) policy, so `methods=["piKL"]` is the way to get a baseline's.
    """
    problem, budgets = (
        validate_problem(world, semantics, source, horizon),
        _validate_budgets(drifts),
    )
    seed, zero = validation.validate_integer("seed", seed, 0), Estimate.exact(0)
    names = _validate_methods(methods, [AGENT_METHOD, *_KNOWN_WORLD_BASELINES])
    paths = {
        name: build(problem) for name, build in _KNOWN_WORLD_BASELINES.items() if name in names
    }
    points, stage = [Point("cloning", 0, zero, zero)], Stage(progress, "Comparing", len(budgets))
    for index, budget in enumerate(budgets):
        results = {}
        if AGENT_METHOD in names:
            results[AGENT_METHOD] = optimize_policy(problem, budget, np.random.default_rng(seed))
        for name, path in paths.items():
            results[name] = certify_policy_path(problem, path, budget, np.random.default_rng(seed))
        points += [
            Point(name, budget, result.gain, result.drift, result.policy)
            for name, result in results.items()
        ]
        stage.report_progress(index, 1)
    return Frontier(tuple(points), "reward")


@limit_blas_threads()
def frontier_from_logs(
    logs: Logs,
    style: StyleLike,
    player: str | None = None,
    drifts: Iterable[float] = DEFAULT_BUDGETS,
    seed: int = 0,
    *,
    progress: Progress = ignore_progress,
) -> Frontier:
    """Compare the agent with piKL, SPIBB and mixing on held-out groups, at each budget."""
    budgets, seed = _validate_budgets(drifts), validation.validate_integer("seed", seed, 0)
    dataset = read_dataset(logs, read_style(style))
    cross_fit = TabularCrossFit.from_dataset(
        dataset, dataset.find_player_index(player), seed, progress
    )
    if reason := cross_fit.assessor.clone_check.rejection_reason:
        raise InputError(f"No gain can be estimated from these logs. {reason}")
    points = []
    for budget in budgets:
        default_optimizer = build_default_optimizer(
            cross_fit, progress, f"Improving within {budget:g}"
        )
        for name, optimizer in {AGENT_METHOD: default_optimizer, **BASELINES}.items():
            points.append(
                _measure_point(
                    cross_fit, name, budget, propose_policies(cross_fit, optimizer, budget)
                )
            )
    return _build_frontier(cross_fit, points)


def compare_with_baselines(
    cross_fit: TabularCrossFit,
    evidence: TabularEvidence,
    certificate: Certificate,
    progress: Progress,
) -> Frontier | None:
    """Return the candidate, its even mixture with the clone, and each baseline at its budget.

    Return None if the clone failed its check, so that no gain can be estimated.
    """
    if cross_fit.assessor.clone_check.rejection_reason:
        return None
    metrics, budget = certificate.candidate or certificate, certificate.budget
    stage = Stage(progress, "Running the baselines", len(BASELINES))
    halfway = [fold.policy for fold in evidence.mix_with_source(0.5).folds]
    points = [Point(AGENT_METHOD, budget, metrics.gain, metrics.drift)]
    points.append(_measure_point(cross_fit, AGENT_METHOD, budget / 2, halfway))
    for index, (name, optimizer) in enumerate(BASELINES.items()):
        points.append(
            _measure_point(cross_fit, name, budget, propose_policies(cross_fit, optimizer, budget))
        )
        stage.report_progress(index, 1)
    return _build_frontier(cross_fit, points)


def _measure_point(
    cross_fit: TabularCrossFit, method: str, budget: float, policies: list[Floats]
) -> Point:
    """Evaluate one policy a fold on that fold's rows, at the step size that those support."""
    candidate = TabularCandidate.from_policies(cross_fit, policies)
    fold_drifts = map_in_threads(
        lambda fold, rng: fold.sample_drifts(rng, cross_fit.config.frontier_operations)[0, 0],
        candidate.evidence.folds,
        np.random.default_rng([cross_fit.seed, 3]).spawn(len(policies)),
    )
    drift = aggregate_fold_drifts(np.array(fold_drifts))
    assessment = cross_fit.assessor.assess_candidate(
        TabularCandidate(cross_fit, candidate.evidence, (drift,)), budget
    )
    drift = select_largest(
        drift.scale_by(assessment.evaluation.step_size),
        assessment.corrected_drift or Estimate.exact(0),
    )
    return Point(method, budget, assessment.bounded_gain, drift)


def _build_frontier(cross_fit: TabularCrossFit, points: list[Point]) -> Frontier:
    zero = Estimate(0.0, 0.0, 0.0, "held-out")
    return Frontier((Point("cloning", 0, zero, zero), *points), cross_fit.dataset.reward_unit)


def _validate_methods(methods: Iterable[str], choices: list[str]) -> list[str]:
    names = [methods] if isinstance(methods, str) else list(methods)
    for name in set(names) - set(choices):
        raise InputError(f'methods holds "{name}". {suggest_choices(name, choices)}')
    return names


def _validate_budgets(drifts: Iterable[float]) -> list[float]:
    values = drifts if isinstance(drifts, Iterable) else [drifts]
    return sorted({validation.validate_unit_interval("drift", value) for value in values})
