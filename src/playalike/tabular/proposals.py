"""Running a policy optimizer in each fold. No held-out row takes part."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from playalike.core.arrays import Floats
from playalike.core.parallel import map_in_threads
from playalike.core.progress import Progress, Stage
from playalike.evaluation.folds import FOLD_COUNT
from playalike.tabular.estimation.return_tilt import tilt_toward_returns
from playalike.tabular.optimization import baselines
from playalike.tabular.optimization.line_search import (
    MAX_EXTRAPOLATION,
    PolicyPath,
    interpolate_policies,
    search_step_size,
)
from playalike.tabular.optimization.natural_gradient import AscentBudget, run_natural_gradient
from playalike.tabular.optimization.problem import Problem

if TYPE_CHECKING:
    from playalike.tabular.cross_fit import TabularCrossFit


@dataclass(frozen=True, eq=False)
class FoldTask:
    """One fold's optimization. A drift estimate may sample `path_count` paths."""

    fold: int
    problem: Problem
    target_drift: float
    rng: np.random.Generator
    path_count: int


# Returns a path of policies from the clone, along which a line search then meets the target drift.
type PolicyOptimizer = Callable[[FoldTask], PolicyPath]

BASELINES: Mapping[str, PolicyOptimizer] = {
    "piKL": lambda task: baselines.build_pikl_path(task.problem),
    "SPIBB": lambda task: baselines.build_spibb_path(
        task.problem, task.target_drift, task.rng, task.path_count
    ),
    "mixing": lambda task: baselines.build_mixture_path(task.problem),
}


def propose_policies(
    cross_fit: TabularCrossFit, optimizer: PolicyOptimizer, budget: float
) -> list[Floats]:
    """Return an (S + 1, A) policy for each fold, whose drift in that fold's MDP is on target."""
    config = cross_fit.config
    target_drift = config.target_budget_fraction * budget

    def propose_policy(fold: int, problem: Problem, rng: np.random.Generator) -> Floats:
        path_count = problem.choose_path_count(config.line_search_operations, 400, 8_000)
        path = optimizer(FoldTask(fold, problem, target_drift, rng, path_count))
        return path(search_step_size(problem, path, target_drift, rng, path_count, tolerance=0.02))

    generators = np.random.default_rng([cross_fit.seed, 2]).spawn(FOLD_COUNT)
    return map_in_threads(propose_policy, range(FOLD_COUNT), cross_fit.problems, generators)


def build_default_optimizer(
    cross_fit: TabularCrossFit, progress: Progress, stage_name: str
) -> PolicyOptimizer:
    """Return natural gradient ascent or, where the state is far from Markov, a tilt by returns."""
    config = cross_fit.config

    def tilt_policy(task: FoldTask) -> PolicyPath:
        dataset, folds = cross_fit.all_play
        rows = np.flatnonzero(folds.fold[folds.unit] != task.fold)
        model = cross_fit.fold_models[task.fold]
        return tilt_toward_returns(task.problem, model, dataset, rows, folds.unit[rows])

    if cross_fit.assessor.clone_check.is_strongly_aliased:
        return tilt_policy
    stage = Stage(progress, stage_name, FOLD_COUNT)

    def ascend_gradient(task: FoldTask) -> PolicyPath:
        policy = run_natural_gradient(
            task.problem,
            task.target_drift,
            task.rng,
            AscentBudget(
                config.ascent_operations, config.max_ascent_steps, config.max_ascent_paths
            ),
            lambda fraction: stage.report_progress(task.fold, fraction),
        )
        stage.report_progress(task.fold, 1)
        return interpolate_policies(task.problem, policy, MAX_EXTRAPOLATION)

    return ascend_gradient
