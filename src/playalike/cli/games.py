"""The commands that record, run, export, audit and promote agents in real games."""

from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from playalike.cli.options import AgentDirectory, Scheduler, Workers
from playalike.cli.terminal import EXIT_FAILURE, print_table, print_text, run_job
from playalike.cli.user_functions import import_function

if TYPE_CHECKING:
    from playalike.evaluation.certificate import Audit, Certificate
    from playalike.runtime.engines.game import Game
    from playalike.workflows.play import Scores
    from playalike.workflows.promote import Promotion


class PromotionTest(StrEnum):
    """The values of --test: a sequential betting test, or a fixed-sample test."""

    betting = "betting"
    fixed = "fixed"


_FUNCTION_METAVAR = "FILE.py:NAME"
Env = Annotated[
    str,
    Option(
        metavar="ID",
        help=f"Gymnasium environment ID, or a factory function as {_FUNCTION_METAVAR}.",
    ),
]
Observe = Annotated[
    str | None,
    Option(metavar=_FUNCTION_METAVAR, help="Function that maps an observation to state columns."),
]
Actions = Annotated[
    str | None,
    Option(metavar="A,B,...", help="Labels in the logs for the game's actions, in index order."),
]
Episodes = Annotated[int, Option(help="Number of episodes to play.")]
FirstSeed = Annotated[
    int, Option(help="Base seed. Episode k of the run, or of the --out file, uses this seed + k.")
]
League = Annotated[
    Path, Option(metavar="DIR", help="League directory, which stores the ledger and the incumbent.")
]
Returns = Annotated[
    tuple[float, float],
    Option(metavar="LOW HIGH", help="Minimum and maximum possible return of an episode."),
]
MaxPairs = Annotated[
    int, Option(help="Maximum number of episode pairs. The fixed test plays all of them.")
]
MinimumGain = Annotated[
    float, Option(help="Gain in mean episode return that a candidate must exceed.")
]
TestOption = Annotated[
    PromotionTest, Option(help="Promotion test. The betting test can stop early.")
]
Risk = Annotated[
    float | None,
    Option(
        help="Maximum probability of any false promotion in the league's lifetime. "
        "Set once per league. [default: 0.05]"
    ),
]


def record(
    env: Env,
    policy: Annotated[
        str,
        Option(metavar=_FUNCTION_METAVAR, help="Function that maps an observation to an action."),
    ],
    out: Annotated[Path, Option(metavar="FILE", help="CSV file to append the episodes to.")],
    observe: Observe = None,
    player: Annotated[str, Option(metavar="NAME", help="Value of the player column.")] = "player",
    episodes: Episodes = 1000,
    seed: FirstSeed = 0,
) -> None:
    """Run a policy in a game, and record its episodes as logs."""
    with run_job() as progress:
        from playalike.workflows.play import record_policy

        game = _build_game(env, observe)
        scores = record_policy(import_function(policy), game, out, player, episodes, seed, progress)
    _print_scores(scores)
    print_text(f"Logs: {out}")


def play(
    folder: AgentDirectory,
    env: Env,
    observe: Observe = None,
    actions: Actions = None,
    episodes: Episodes = 100,
    seed: FirstSeed = 0,
    clone: Annotated[
        bool, Option("--clone", help="Run the player's clone instead of the agent.")
    ] = False,
    render: Annotated[bool, Option("--render", help="Show the game in a window.")] = False,
    out: Annotated[
        Path | None, Option(metavar="FILE", help="Also record the episodes to this CSV file.")
    ] = None,
) -> None:
    """Run an agent in a Gymnasium environment."""
    with run_job() as progress:
        from playalike.workflows.play import play

        game = _build_game(env, observe, actions)
        scores = play(
            folder, game, episodes, seed, clone=clone, logs=out, render=render, progress=progress
        )
    _print_scores(scores)
    if scores.fallbacks:
        print_text(f"{scores.fallbacks:,} steps were outside the logs, where it plays its average.")


def export(
    folder: AgentDirectory,
    out: Annotated[Path, Option(metavar="FILE", help="JSON file to write.")],
    force: Annotated[
        bool, Option("--force", help="Export the agent even if an audit refuted it.")
    ] = False,
) -> None:
    """Export an agent as one JSON file.

    A game engine can run the exported agent without Python.
    """
    with run_job():
        from playalike.runtime.agent import load

        load(folder).export(out, force=force)
    print_text(f"Wrote {out}")


def audit(
    folder: AgentDirectory,
    env: Env,
    observe: Observe = None,
    actions: Actions = None,
    incumbent: Annotated[
        Path | None,
        Option(metavar="DIR", help="Agent to compare against. [default: the player's clone]"),
    ] = None,
    pairs: Annotated[
        int | None,
        Option(help="Number of episode pairs. [default: doubled until conclusive, up to a limit]"),
    ] = None,
    seed: Annotated[int, Option(help="Random seed. Each seed plays different episodes.")] = 0,
    workers: Workers = None,
    scheduler: Scheduler = None,
) -> None:
    """Measure an agent's gain and drift in new episodes.

    Exits with status 1 if the audit fails or is inconclusive.
    """
    with run_job() as progress:
        from playalike.evaluation.certificate import Certificate
        from playalike.workflows.audit import audit

        result = audit(
            folder,
            _build_game(env, observe, actions),
            pairs,
            seed,
            incumbent=incumbent,
            workers=workers,
            scheduler=scheduler,
            progress=progress,
        )
        certificate = Certificate.read(folder / "certificate.json")
    _print_audit(result, certificate)
    if not result.passed:
        raise typer.Exit(EXIT_FAILURE)


def promote(
    folder: AgentDirectory,
    env: Env,
    league: League,
    returns: Returns,
    observe: Observe = None,
    actions: Actions = None,
    pairs: MaxPairs = 10_000,
    minimum_gain: MinimumGain = 0.0,
    test: TestOption = PromotionTest.betting,
    risk: Risk = None,
    workers: Workers = None,
    scheduler: Scheduler = None,
) -> None:
    """Make an agent the incumbent if it is better in new episodes.

    Exits with status 1 if the agent is not promoted.
    """
    with run_job() as progress:
        from playalike.workflows.promote import promote

        promotion = promote(
            folder,
            _build_game(env, observe, actions),
            league,
            returns,
            pairs=pairs,
            minimum_gain=minimum_gain,
            test=test.value,
            risk=risk,
            workers=workers,
            scheduler=scheduler,
            progress=progress,
        )
    print_text(_format_promotion(promotion))
    if not promotion.promoted:
        raise typer.Exit(EXIT_FAILURE)
    print_text(f"Incumbent: {league / 'incumbent'}")


def evolve(
    folder: AgentDirectory,
    logs: Annotated[list[Path], Option(metavar="PATH", help="Logs that the agent was built from.")],
    env: Env,
    league: League,
    returns: Returns,
    observe: Observe = None,
    actions: Actions = None,
    rounds: Annotated[int, Option(help="Last round to run. Completed rounds are skipped.")] = 3,
    episodes: Annotated[
        int, Option(help="Number of episodes that the incumbent plays per round.")
    ] = 1000,
    proposer: Annotated[
        list[str] | None,
        Option(
            metavar=_FUNCTION_METAVAR, help="Function that proposes candidate policies. Repeatable."
        ),
    ] = None,
    pairs: MaxPairs = 10_000,
    minimum_gain: MinimumGain = 0.0,
    test: TestOption = PromotionTest.betting,
    risk: Risk = None,
    workers: Workers = None,
    scheduler: Scheduler = None,
) -> None:
    """Improve an agent over several rounds of its own play.

    Each round plays episodes, refits the model, and proposes, audits and tests a candidate.
    """
    with run_job() as progress:
        from playalike.workflows.evolve import evolve

        results = evolve(
            folder,
            logs,
            _build_game(env, observe, actions),
            league,
            returns,
            rounds,
            episodes=episodes,
            proposers=[import_function(name) for name in proposer or []],
            pairs=pairs,
            minimum_gain=minimum_gain,
            test=test.value,
            risk=risk,
            workers=workers,
            scheduler=scheduler,
            progress=progress,
        )
    for round_number, promotion in results.items():
        print_text(f"Round {round_number}: {_format_promotion(promotion)}")
    incumbent = league / "incumbent"
    print_text(f"Incumbent: {incumbent if incumbent.exists() else 'still the clone'}")


def _build_game(env: str, observe: str | None, actions: str | None = None) -> Game:
    from playalike.runtime.engines.game import Game

    action_labels = [name.strip() for name in actions.split(",")] if actions else None
    return Game(
        import_function(env) if ".py:" in env else env,
        import_function(observe) if observe else None,
        action_labels,
    )


def _print_audit(result: Audit, certificate: Certificate) -> None:
    from playalike.core.intervals import format_number

    outcome = str(result.outcome).capitalize()
    print_text(f"{outcome}, over {result.pairs:,} pairs against {result.incumbent}.")
    if certificate.verdict == "refuted":
        print_text(f'The verdict is "refuted". {certificate.reason}')
    elif result.outcome == "inconclusive":
        claim = "a gain" if result.gain.low <= 0 else "that the drift is within the budget"
        print_text(f"These pairs do not show {claim}. Give more --pairs, or leave that option out.")
    if sentence := certificate.compare_with_player():
        print_text(sentence)
    agent_value = certificate.source_value + certificate.gain.estimate
    print_table(
        [
            (certificate.unit, "in play", "from the logs"),
            ("player", "", f"{format_number(certificate.clone.logged_return)} (logged)"),
            (
                "clone",
                str(result.clone_value),
                f"{format_number(certificate.source_value)} (modelled)",
            ),
            ("agent", str(result.agent_value), f"{format_number(agent_value)} (modelled)"),
            ("gain", str(result.gain), f"{certificate.gain} over the clone"),
            (
                f"drift, of a budget of {certificate.budget:g}",
                str(result.drift),
                str(certificate.drift),
            ),
            ("steps outside the logs", f"{result.fallback_share:.2%}", ""),
        ]
    )


def _print_scores(scores: Scores) -> None:
    print_text(
        f"{scores.episodes:,} episodes, {scores.steps:,} steps. Mean return: {scores.mean_return}"
    )


def _format_promotion(promotion: Promotion) -> str:
    return f"{'Promoted' if promotion.promoted else 'Not promoted'}. {promotion.reason}"
