"""Check the certificates of `improve_from_logs` against the ground truth, in families of games.

A rejected candidate is scored too, because the clone's gain of 0 is always covered. If the clone
fails its check, there is no candidate, and the run makes no claim.
"""

import argparse
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context

import engine_games
import finite_games
import numpy as np
import polars as pl
from scipy import stats
from simulated import STYLE, Rally

import playalike
from playalike.core.parallel import disable_thread_pool
from playalike.tabular.deployment import build_agent
from playalike.tabular.mdp.values import compute_start_value

BUDGET = 0.05
STEP_COUNTS = (2_000, 10_000, 50_000, 200_000)
# The maximum rate of each error within a family.
ERROR_LIMITS = {"false improved": 0.05, "gain missed": 0.08, "over budget": 0.05}


def score_outcome(outcome, gain, drift, gain_error=0.0, drift_error=0.0):
    """Compare `outcome` with its candidate's true `gain` and `drift`.

    `gain_error` and `drift_error` are the margins of error of those values, and are 0 if exact.
    """
    certificate = outcome.certificate
    metrics, is_improved = certificate.candidate or certificate, outcome.verdict == "improved"
    tolerance = gain_error + 1e-9
    return {
        "improved": is_improved,
        "false improved": is_improved and gain <= 1e-9,
        "gain missed": not metrics.gain.low - tolerance <= gain <= metrics.gain.high + tolerance,
        "over budget": drift - drift_error > BUDGET,
        "estimator": certificate.evaluation.estimator or "none",
        "step size": certificate.evaluation.step_size,
        "remembers": bool(certificate.memory),
        "true gain": gain,
        "gain low": metrics.gain.low,
        "stated gain": metrics.gain.estimate,
        "gain high": metrics.gain.high,
        "true drift": drift,
        "stated drift": metrics.drift.estimate,
    }


def run_rally(seed, step_count, echo=0.0, **game_options):
    rng = np.random.default_rng(seed)
    game = Rally.draw_game(rng, **game_options)
    game = game.add_echo(echo, rng) if echo else game
    outcome = playalike.improve_from_logs(
        game.simulate_logs(step_count, rng), STYLE, "0", BUDGET, seed
    )
    world, semantics, clone, agent = game.build_ground_truth(outcome)
    drift = playalike.measure_drift(world, semantics, clone, agent, STYLE["style"]["horizon"])
    return score_outcome(
        outcome,
        compute_start_value(world, agent) - compute_start_value(world, clone),
        drift.estimate,
    )


def run_sharp_actions(seed, step_count):
    """Run one of the five rally families, with a strong unlogged effect of the previous stroke."""
    return run_rally(
        seed,
        step_count,
        echo=1.5,
        **list(RALLIES.values())[seed // len(STEP_COUNTS) % len(RALLIES)],
    )


def run_finite_game(draw_game, seed, step_count, transform_logs=None):
    rng = np.random.default_rng(seed)
    game = draw_game(rng)
    logs, has_teams = game.simulate_logs(step_count, rng), game.is_teammate is not None
    logs = transform_logs(logs, rng) if transform_logs else logs
    # With memory "0", only the estimators can correct for the variables that the state omits.
    style = finite_games.build_style(
        rng.choice(["auto", "0"]), **{"player": "player", "team": "team"} if has_teams else {}
    )
    outcome = playalike.improve_from_logs(logs, style, "star" if has_teams else None, BUDGET, seed)
    return score_outcome(outcome, *game.measure_agent(build_candidate(outcome)))


def add_copies(logs, rng):
    """Return 5 copies of a fifth of the episodes, or all of them with half duplicated.

    The episodes are renumbered, and are shuffled with probability 0.5.
    """
    episode_count = logs["episode"].max() + 1
    source_episodes = (
        np.tile(np.arange(episode_count // 5), 5)
        if rng.random() < 0.7
        else np.r_[: episode_count // 2, :episode_count]
    )
    source_episodes = rng.permutation(source_episodes) if rng.random() < 0.5 else source_episodes
    copies = pl.DataFrame(
        {"episode": source_episodes, "copy": np.arange(len(source_episodes))}
    ).join(logs, on="episode")
    return copies.with_columns(episode="copy").drop("copy").sort("episode", "step")


def run_engine(name, seed, step_count):
    game = engine_games.GAMES[name]
    outcome = playalike.improve_from_logs(game.record_logs(seed), game.style, None, BUDGET, seed)
    if not outcome.certificate.evaluation.estimator:
        return score_outcome(outcome, 0.0, 0.0)
    return score_outcome(outcome, *game.measure_agent(build_candidate(outcome), seed))


def build_candidate(outcome):
    return build_agent(outcome.cross_fit, outcome.evidence.full_data.policy)


RALLIES = {
    "alike": {},
    "skills differ": {"skills": 0.3},
    "groups differ": {"groups": 0.4},
    "optimal source": {"optimal": True},
    "optimal, all differ": {"optimal": True, "skills": 0.3, "groups": 0.4},
}
SIMULATED = {name: partial(run_rally, **game_options) for name, game_options in RALLIES.items()} | {
    "sharp actions": run_sharp_actions,
    "hidden state": partial(run_finite_game, finite_games.draw_hidden_state),
    "hidden confounder": partial(run_finite_game, finite_games.draw_hidden_confounder),
    "delayed rewards": partial(run_finite_game, finite_games.draw_delayed_rewards),
    "fixed lengths": partial(run_finite_game, finite_games.draw_fixed_length),
    "copies": partial(run_finite_game, finite_games.draw_markov_game, transform_logs=add_copies),
    "shared episodes": partial(run_finite_game, finite_games.draw_shared_episodes),
}
FAMILIES = SIMULATED | {name: partial(run_engine, name) for name in engine_games.GAMES}


def run_case(family, seed):
    """Return the result row of `family` at `seed`, which also selects the simulated step count."""
    step_count = STEP_COUNTS[seed % len(STEP_COUNTS)]
    with disable_thread_pool():
        return {"family": family, "seed": seed, "steps": step_count} | FAMILIES[family](
            seed, step_count
        )


def list_violations(results):
    """Return a message for each error rate above its limit, by a binomial test at the 5% level.

    In an engine family, a single "false improved" run is a violation.
    """
    violations = []
    for (family,), runs in results.group_by("family", maintain_order=True):
        for error, limit in ERROR_LIMITS.items():
            error_count = runs[error].sum()
            is_forbidden = error_count > 0 and error == "false improved" and family not in SIMULATED
            if is_forbidden or stats.binom.sf(error_count - 1, len(runs), limit) < 0.05:
                violations.append(f"{family}: {error} in {error_count} of {len(runs)} runs")
    return violations


def summarize_results(results):
    estimator, is_improved = pl.col("estimator"), pl.col("improved")
    return results.group_by("family", maintain_order=True).agg(
        pl.len().alias("runs"),
        pl.col("improved", *ERROR_LIMITS).sum(),
        *(
            (estimator == name).sum().alias(name.split()[0])
            for name in ("one-step TD", "multi-step TD", "per-decision doubly robust", "none")
        ),
        (pl.col("true drift").filter(is_improved).median() / BUDGET).round(2).alias("budget used"),
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "families",
        nargs="*",
        choices=FAMILIES,
        metavar="FAMILY",
        help="the families to run (default: all)",
    )
    parser.add_argument("--runs", type=int, default=100, help="runs per simulated family")
    parser.add_argument("--engine-runs", type=int, default=10)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--out", help="the path of a CSV file with one row per run")
    options = parser.parse_args()
    cases = [
        (family, options.first_seed + index)
        for family in options.families or FAMILIES
        for index in range(options.runs if family in SIMULATED else options.engine_runs)
    ]
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        rows = []
        for row in pool.map(run_case, *zip(*cases, strict=True)):
            rows.append(row)
            if options.out:
                pl.DataFrame(rows).write_csv(options.out)
    results = pl.DataFrame(rows)
    with pl.Config(tbl_rows=-1, tbl_cols=-1, tbl_width_chars=200, tbl_hide_column_data_types=True):
        print(summarize_results(results))
    sys.exit("\n".join(list_violations(results)) or None)
