"""The job of `playalike promote`: let a candidate replace the incumbent, if fresh play says so."""

from dataclasses import dataclass
from os import PathLike
from pathlib import Path

import numpy as np

from playalike.core import validation
from playalike.core.errors import InputError
from playalike.core.intervals import Estimate
from playalike.core.progress import Progress, Stage, ignore_progress
from playalike.core.workers import WorkerPool
from playalike.evaluation.certificate import Audit, Certificate
from playalike.evaluation.promotion_tests import Test
from playalike.runtime.agent import load
from playalike.runtime.engines.game import Game, GameLike
from playalike.workflows.audit import open_audit_session
from playalike.workflows.auditing.ledger import Entry
from playalike.workflows.auditing.paired_rollouts import PairedRollouts, collect_rollouts
from playalike.workflows.league import League

_MIN_BATCH_PAIRS = 100


@dataclass(frozen=True)
class Promotion:
    """The result of a candidate's test. There is no `entry` if no risk was spent on it."""

    promoted: bool
    reason: str
    entry: Entry | None = None
    drift: Estimate | None = None


def promote(
    folder: str | PathLike[str],
    game: GameLike,
    league: str | PathLike[str],
    returns: tuple[float, float],
    *,
    pairs: int = 10_000,
    minimum_gain: float = 0.0,
    test: Test = "betting",
    risk: float | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    progress: Progress = ignore_progress,
) -> Promotion:
    """Test an agent's style, and then its gain over a league's incumbent. A killed test resumes.

    Args:
        folder: the candidate, as `improve` wrote it.
        game: a Gymnasium id, a function that makes an environment, or a `Game`.
        league: a directory. The first candidate starts it, with its clone as the source.
        returns: the minimum and the maximum return of an episode.
        pairs: the maximum number of pairs of episodes or, for the fixed test, their number.
        minimum_gain: in reward per episode.
        test: "betting", which may stop early, or "fixed".
        risk: the probability of any false promotion in this league. Set once; 0.05 by default.
        workers, scheduler, progress: as for `audit`.
    """
    game, (low, high) = (
        Game.from_game_like(game),
        validation.validate_finite_array("returns", returns, (2,)),
    )
    if validation.validate_non_negative("minimum_gain", minimum_gain) >= high - low:
        raise InputError(
            f"returns is {returns}. Give a minimum, and a maximum above it by over minimum_gain."
        )
    open_league = League(league, Path(folder), risk)
    candidate, ledger = open_league.admit_candidate(Path(folder)), open_league.ledger
    open_league.publish_incumbent()
    certificate = Certificate.read(candidate / "certificate.json")
    for stored in (Certificate.read(Path(folder, "certificate.json")), certificate):
        if stored.verdict == "refuted":
            return Promotion(False, f"Its certificate is refuted. {stored.reason}")
    if certificate.verdict == "unchanged":
        return Promotion(False, "Its certificate shows no gain, so it is the clone.")
    if candidate == open_league.find_incumbent_directory():
        return Promotion(True, "It is the incumbent already.")

    def audit_style(agent_directory: Path) -> Audit:
        """Audit until the drift is decided. The gain is tested against the incumbent below."""
        with open_audit_session(agent_directory, game, None, progress) as session:
            return session.run_audit(
                None,
                0,
                workers,
                scheduler,
                lambda result: bool(result.contradiction) or result.drift.high <= budget,
            )

    budget = certificate.budget
    audit = audit_style(candidate)
    if audit.contradiction:
        audit_style(Path(folder))  # The user's own copy must show the verdict too.
        return Promotion(
            False, f"Its certificate is refuted. {audit.contradiction}", None, audit.drift
        )
    if audit.drift.high > budget:
        reason = (
            f"After {audit.pairs:,} pairs its drift in play is {audit.drift}, which may be past "
            "the budget. Promote it again to play more pairs, or build it with a smaller --drift."
        )
        return Promotion(False, reason, None, audit.drift)

    conditions = f"in {game.name}, from {low:g} to {high:g}"
    entry = open_league.begin_test(candidate, conditions, pairs, minimum_gain / (high - low), test)
    rollouts = PairedRollouts(game.make_portable(), [load(candidate), open_league.load_incumbent()])
    stage = Stage(progress, "Testing")
    with WorkerPool(rollouts, workers, scheduler) as pool:
        while entry.verdict == "open":
            seeds = entry.seeds[: max(_MIN_BATCH_PAIRS, entry.pairs // 4)]
            episode_returns = collect_rollouts(pool, seeds).returns
            if (is_outside := (episode_returns < low) | (episode_returns > high)).any():
                ledger.abandon(entry.number)
                raise InputError(
                    f"An episode earned {episode_returns[is_outside][0]:g}, outside {low:g} to "
                    f"{high:g}. The test is abandoned, with its risk. Give returns that no episode "
                    "can pass."
                )
            entry = ledger.record(
                entry.number, seeds, -np.diff(episode_returns)[:, 0] / (high - low)
            )
            stage.report_progress(0, entry.pairs / pairs)
    open_league.publish_incumbent()
    is_promoted, gain = entry.verdict == "promoted", (entry.mean or 0) * (high - low)
    reason = (
        f"Over {entry.pairs:,} pairs it earned {gain:+.3g} an episode against the incumbent, which "
        f"is {'' if is_promoted else 'not '}enough at a risk of {entry.risk:.3g}."
    )
    return Promotion(is_promoted, reason, entry, audit.drift)
