"""Gain per unit of drift on real logs, evaluated on groups that are held out of the entire run.

`improve_from_logs` and piKL receive half of the groups. The other half gives the held-out model: an
empirical MDP in which each row is shrunk, with a prior weight of 10 steps, toward the pooled row of
the same action in the same situation.
"""

import argparse
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context

import numpy as np
import polars as pl

import playalike
from playalike.data.dataset import read_dataset
from playalike.data.style import read_style
from playalike.tabular.estimation.state_action_index import StateActionIndex
from playalike.tabular.optimization.baselines import build_pikl_path
from playalike.tabular.optimization.line_search import search_step_size

BUDGET = 0.05
PRIOR_WEIGHT = 10


def estimate_world(pair_index, dataset):
    """Return the `World` estimated from `dataset`, over the states and actions of `pair_index`."""
    space, state_count = pair_index.space, pair_index.terminal_state + 1
    action_count = len(space.actions)

    def map_label_indices(source_labels, target_labels):
        return np.array(
            [
                -1 if (index := target_labels.find_index(row)) is None else index
                for row in source_labels.rows
            ]
        )

    state_indices = np.append(
        map_label_indices(dataset.space.states, space.states), [pair_index.terminal_state, -1]
    )
    state, next_state = state_indices[dataset.state], state_indices[dataset.next_state]
    action = map_label_indices(dataset.space.actions, space.actions)[dataset.action]
    is_indexed = (state >= 0) & (action >= 0) & (next_state >= 0)
    counts = np.zeros((state_count, action_count, state_count + 1))  # The last column sums rewards.
    np.add.at(counts, (state[is_indexed], action[is_indexed], next_state[is_indexed]), 1)
    np.add.at(
        counts, (state[is_indexed], action[is_indexed], state_count), dataset.reward[is_indexed]
    )

    situation = pair_index.semantics.situation
    pooled_counts = np.zeros((situation.max() + 1, action_count, state_count + 1))
    np.add.at(pooled_counts, situation, counts)
    pooled_counts += 1e-9 * pooled_counts.sum(axis=1, keepdims=True) + 1e-18 * pooled_counts.sum(
        axis=(0, 1)
    )
    rows = (
        counts
        + PRIOR_WEIGHT
        * (pooled_counts / pooled_counts[..., :state_count].sum(axis=2, keepdims=True))[situation]
    )
    rows /= rows[..., :state_count].sum(axis=2, keepdims=True)
    is_allowed, is_terminal = (
        pair_index.scatter_to_table(np.ones(pair_index.pair_count, bool)),
        np.arange(state_count) == pair_index.terminal_state,
    )
    rewards = pair_index.scale * rows[..., state_count]
    return playalike.World(
        rows[..., :state_count],
        rewards,
        pair_index.start,
        pair_index.discount,
        is_terminal,
        is_allowed,
    )


def augment_world(pair_index, world):
    """Return the product of `world` and the agent's memory, over the states of `pair_index`."""
    state_actions = pair_index.space.base_state[pair_index.state], pair_index.action
    rows = world.transitions[np.ravel_multi_index(state_actions, world.rewards.shape)]
    return pair_index.build_world(
        pair_index.restore_memory(rows, np.arange(pair_index.pair_count)),
        world.rewards[state_actions],
    )


def run_split(logs, style, player, seed):
    """Return each method's held-out gain per unit of drift, on one random split of the groups."""
    style, table = read_style(style), pl.read_csv(logs, infer_schema=False)
    group, rng = table[style.columns.group], np.random.default_rng(seed)
    player_groups = group.filter(table[style.columns.player] == player).unique().sort().to_list()
    other_groups = sorted(set(group) - set(player_groups))
    is_training = group.is_in(
        [*rng.permutation(player_groups), *rng.permutation(other_groups)][::2]
    )
    outcome = playalike.improve_from_logs(table.filter(is_training), style, player, BUDGET, seed)

    pair_index, fitted_problem = outcome.cross_fit.model.index, outcome.evidence.full_data.problem
    datasets = [read_dataset(table.filter(mask), style) for mask in (is_training, ~is_training)]
    base_index = StateActionIndex.from_dataset(datasets[0], outcome.cross_fit.player)
    worlds = (
        augment_world(pair_index, estimate_world(base_index, dataset)) for dataset in datasets
    )
    training_problem, held_out_problem = (
        replace(fitted_problem, world=world, uncertainty=None) for world in worlds
    )
    policies = {"candidate": outcome.evidence.full_data.policy}
    for name, problem in {"piKL": training_problem, "piKL on our model": fitted_problem}.items():
        policy_path = build_pikl_path(problem)
        policies[name] = policy_path(
            search_step_size(problem, policy_path, 0.9 * BUDGET, rng, 2_000, 0.02)
        )
    scores = {"player": player, "seed": seed, "improved": outcome.verdict == "improved"}
    scores["remembers"] = bool(outcome.certificate.memory)
    for name, policy in policies.items():
        scores[name] = (
            held_out_problem.compute_gain(policy)
            / held_out_problem.sample_drift(policy, rng, 4_000)[0, 0]
        )
    return scores | {"agent": scores["candidate"] * scores["improved"]}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("logs")
    parser.add_argument("style")
    parser.add_argument(
        "--players",
        type=int,
        default=8,
        help="number of players, in descending order of step count",
    )
    parser.add_argument("--splits", type=int, default=3)
    options = parser.parse_args()
    names = pl.read_csv(options.logs, infer_schema=False)[read_style(options.style).columns.player]
    players = names.sort().value_counts().sort("count", names.name, descending=[True, False])
    jobs = [
        (options.logs, options.style, player, seed + options.splits * rank)
        for rank, player in enumerate(players[names.name][: options.players])
        for seed in range(options.splits)
    ]
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        results = pl.DataFrame(list(pool.map(run_split, *zip(*jobs, strict=True)))).drop("seed")
    with pl.Config(tbl_rows=-1, float_precision=2, tbl_hide_column_data_types=True):
        print(results.group_by("player", maintain_order=True).mean())
        print("mean", results.drop("player").mean())
        print("median", results.drop("player").median())
