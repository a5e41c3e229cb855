"""The job of `playalike evolve`: play, refit, propose, audit and promote, round after round."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from playalike.core import validation
from playalike.core.errors import InputError
from playalike.core.parallel import limit_blas_threads
from playalike.core.progress import Progress, ignore_progress
from playalike.core.workers import WorkerPool
from playalike.data.table import Logs
from playalike.evaluation.certificate import Certificate
from playalike.runtime.directory import contains_agent
from playalike.runtime.engines.game import Game, GameLike
from playalike.tabular.cross_fit import TabularCrossFit
from playalike.tabular.evidence import TabularEvidence
from playalike.tabular.optimization.line_search import PolicyPath, interpolate_policies
from playalike.tabular.proposals import FoldTask
from playalike.workflows.fresh_play import TransitionCollector, read_transitions, write_transitions
from playalike.workflows.improve import run_improvement
from playalike.workflows.league import League
from playalike.workflows.play import MAX_RECORDING_SEED
from playalike.workflows.promote import Promotion, promote

# Takes the arguments of `improve`, and returns an (S, A) policy or an object with one as `.policy`.
type Proposer = Callable[..., Any]

_MAX_EPISODES, _MAX_ROUNDS = 100_000, 1_000


@limit_blas_threads()
def evolve(
    folder: str | PathLike[str],
    logs: Logs,
    game: GameLike,
    league: str | PathLike[str],
    returns: tuple[float, float],
    rounds: int = 3,
    *,
    episodes: int = 1000,
    proposers: Sequence[Proposer] = (),
    risk: float | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    progress: Progress = ignore_progress,
    **terms: Any,
) -> dict[int, Promotion]:
    """Improve an agent further on its own play. Return the result of each round that was run.

    Round 0 tests the agent itself. A second call resumes after the league's last finished step.

    Args:
        folder: the directory that `improve` wrote. Its clone stays the source of every round.
        logs: those that the agent was built from.
        game, league, returns, risk, workers, scheduler, progress: as for `promote`.
        rounds: the number of the last round.
        episodes: the number that the incumbent plays in each round.
        proposers: functions with the arguments of `improve`, which replace the optimizer in turn.
            Each gets every fold's fitted world, and its policy is mixed to meet the budget.
        terms: `pairs`, `minimum_gain` and `test`, as for `promote`.
    """
    game, rounds = (
        Game.from_game_like(game),
        validation.validate_integer("rounds", rounds, 0, _MAX_ROUNDS),
    )
    episodes = validation.validate_integer("episodes", episodes, 1, _MAX_EPISODES)
    open_league = League(league, Path(folder), risk)
    open_league.admit_candidate(Path(folder))
    certificate = Certificate.read(open_league.source / "certificate.json")
    refit_source = cache(lambda: _refit_source(certificate, logs, open_league.source, progress))
    play_paths = [
        open_league.directory / f"round-{number}/play.npz" for number in range(rounds + 2)
    ]
    results = {}
    for number in range(rounds + 1):
        if play_paths[number + 1].exists():
            continue
        candidate = play_paths[number].with_name("agent") if number else Path(folder)
        if number and not play_paths[number].exists():
            collector = TransitionCollector(
                game.make_portable(),
                open_league.load_incumbent(),
                refit_source().dataset.space,
                certificate.style.bins,
            )
            first_seed = MAX_RECORDING_SEED + number * _MAX_EPISODES
            with WorkerPool(collector, workers, scheduler) as pool:
                batches = pool.map_seed_ranges(
                    TransitionCollector.collect_transitions,
                    range(first_seed, first_seed + episodes),
                )
            write_transitions(play_paths[number], batches)
        if not contains_agent(candidate):
            cross_fit = refit_source().refit_with_transitions(
                read_transitions(play_paths[1 : number + 1]), progress
            )
            if proposers:
                cross_fit = replace(
                    cross_fit,
                    optimizer=partial(_run_proposer, proposers[(number - 1) % len(proposers)]),
                )
            run_improvement(cross_fit, certificate.budget, progress).save(
                candidate, progress=progress
            )
        if not open_league.is_decided(open_league.admit_candidate(candidate)):
            results[number] = promote(
                candidate,
                game,
                league,
                returns,
                workers=workers,
                scheduler=scheduler,
                progress=progress,
                **terms,
            )
    open_league.publish_incumbent()
    return results


def _refit_source(
    certificate: Certificate, logs: Logs, source_directory: Path, progress: Progress
) -> TabularCrossFit:
    """Refit the league's source from `logs`, and check that its clone is the stored one."""
    cross_fit = TabularCrossFit.from_certificate(certificate, logs, progress)
    stored = TabularEvidence.read_files(source_directory / "evidence").full_data.problem.source
    refitted = cross_fit.model.clone.policy
    if stored.shape != refitted.shape or not np.allclose(stored, refitted, rtol=0, atol=1e-9):
        raise InputError(
            f"These logs give another clone than {source_directory} has. Give its own logs or, for "
            "an agent of release 0.3.0 or earlier, run `playalike improve` again and start a "
            "league."
        )
    return cross_fit


def _run_proposer(proposer: Proposer, task: FoldTask) -> PolicyPath:
    problem, seed = task.problem, int(task.rng.integers(2**31))
    result: Any = proposer(
        problem.world,
        problem.semantics,
        problem.source.copy(),
        task.target_drift,
        problem.horizon,
        seed,
    )
    policy = problem.world.validate_policy(
        "the proposer's policy", result.policy if hasattr(result, "policy") else result
    )
    # Actions without evidence keep the clone's probability, whatever is proposed.
    return interpolate_policies(
        problem, problem.build_policy_from_weights(policy + 1e-12 * problem.source)
    )
