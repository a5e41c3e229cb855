"""Shared episodes, duplicate episodes and time limits."""

import finite_games
import numpy as np
import polars as pl
import pytest

import playalike
from playalike.data.dataset import TRUNCATED, read_dataset
from playalike.data.style import read_style
from playalike.data.time_limit import mark_time_limit
from playalike.tabular.cross_fit import TabularCrossFit
from playalike.tabular.estimation.critic import fit_critic

COLUMNS = {name: name for name in ("player", "episode", "step", "state", "action", "reward")}
COLUMNS |= {"terminated": "done"}


def build_style(**columns):
    declared_columns = {role: name for role, name in (COLUMNS | columns).items() if name}
    return {"columns": declared_columns, "style": {"situation": [], "intent": []}}


def read_outcomes(rows, where=None, **columns):
    """Return each player's list of (reward, is_terminated), in step order."""
    names = ["player", "team", "episode", "step", "reward", "done"]
    logs = pl.DataFrame(rows, names, orient="row").with_columns(state=0, action=0)
    dataset = read_dataset(logs, read_style(build_style(**columns) | {"where": where or {}}))
    outcomes = list(zip(dataset.reward.tolist(), (dataset.next_state == 1).tolist(), strict=True))
    return {
        name: [outcomes[row] for row in np.flatnonzero(dataset.player == index)]
        for index, name in enumerate(dataset.players)
    }


SHARED_EPISODE_ROWS = [
    ("ann", "home", 1, 1, 0, False),
    ("bob", "home", 1, 2, 2, False),
    ("cat", "away", 1, 3, 7, False),
    ("ann", "home", 1, 4, 1, False),
    ("bob", "home", 1, 5, 4, True),
]


@pytest.mark.parametrize("step", ["step", None])
def test_step_reward_sums_team_rewards_until_next_player_step(step):
    assert read_outcomes(SHARED_EPISODE_ROWS, team="team", step=step) == {
        "ann": [(2, False), (5, True)],
        "bob": [(3, False), (4, True)],
        "cat": [(7, True)],
    }


def test_team_rewards_include_rows_excluded_by_where():
    assert read_outcomes(SHARED_EPISODE_ROWS, {"player": "ann"}, team="team") == {
        "ann": [(2, False), (5, True)]
    }


@pytest.mark.parametrize(("second_reward", "expected"), [(20, 20), (0, 20), (5, 25)])
def test_team_reward_repeated_in_simultaneous_rows_counts_once(second_reward, expected):
    rows = [("ann", "home", 1, 1, 20, True), ("bob", "home", 1, 1, second_reward, True)]
    assert read_outcomes(rows, team="team") == {
        "ann": [(expected, True)],
        "bob": [(expected, True)],
    }


def test_read_dataset_rejects_shared_episodes_without_team_column():
    with pytest.raises(
        playalike.InputError,
        match=r'row 2: episode "1" continues.*team = "COLUMN".*team = "player"',
    ):
        read_outcomes(SHARED_EPISODE_ROWS)
    assert read_outcomes(SHARED_EPISODE_ROWS, team="player")["ann"] == [(0, False), (1, True)]


@pytest.mark.parametrize("is_loser_flagged", [False, True])
def test_opponent_rewards_stay_separate_without_team_column(is_loser_flagged):
    rows = [
        ("ann", "", 1, 1, 0, False),
        ("bob", "", 1, 2, -1, is_loser_flagged),
        ("ann", "", 1, 3, 1, True),
    ]
    assert read_outcomes(rows) == {"ann": [(0, False), (1, True)], "bob": [(-1, True)]}


def test_episode_labels_may_repeat_between_players():
    rows = [("ann", "", 1, 1, 1, False), ("bob", "", 1, 1, 0, False), ("bob", "", 1, 2, 3, True)]
    assert read_outcomes(rows) == {"ann": [(1, False)], "bob": [(0, False), (3, True)]}


def test_team_rewards_match_reference_loop():
    rng, row_count = np.random.default_rng(0), 300
    player, episode = rng.integers(4, size=row_count), np.sort(rng.integers(30, size=row_count))
    reward = rng.normal(size=row_count)
    rows = [
        (str(player[i]), str(player[i] % 2), int(episode[i]), i, reward[i], False)
        for i in range(row_count)
    ]
    outcomes = read_outcomes(
        [rows[index] for index in rng.permutation(row_count)], team="team", group=None
    )
    for name, player_outcomes in outcomes.items():
        expected = []
        for row in np.flatnonzero(player == int(name)):
            later_team_rows = [
                i
                for i in range(row + 1, row_count)
                if episode[i] == episode[row] and player[i] % 2 == player[row] % 2
            ]
            next_player_row = next(
                (i for i in later_team_rows if player[i] == player[row]), row_count
            )
            expected.append(
                reward[row] + sum(reward[i] for i in later_team_rows if i < next_player_row)
            )
        assert sorted(value for value, _ in player_outcomes) == pytest.approx(sorted(expected))


def simulate_null_logs(lengths, rng, state_count=12):
    """Simulate episodes of the given `lengths`, with independent states, actions and rewards."""
    row_count, step = lengths.sum(), np.concatenate([np.arange(length) for length in lengths])
    columns = {
        "player": "ann",
        "episode": np.repeat(np.arange(len(lengths)), lengths),
        "step": step,
    }
    columns |= {
        "state": rng.integers(state_count, size=row_count),
        "action": rng.integers(4, size=row_count),
    }
    return pl.DataFrame(
        columns
        | {
            "reward": rng.integers(2, size=row_count),
            "done": step == np.repeat(lengths, lengths) - 1,
        }
    )


def repeat_episodes(logs, source_episodes):
    order = pl.DataFrame({"episode": source_episodes, "copy": np.arange(len(source_episodes))})
    return (
        order.join(logs, on="episode")
        .with_columns(episode="copy")
        .drop("copy")
        .sort("episode", "step")
    )


@pytest.mark.parametrize("termination_probability", [0.05, 0.25, 1.0])
@pytest.mark.parametrize("order", ["again", "adjacent", "shuffled"])
def test_read_dataset_removes_duplicate_episodes(termination_probability, order):
    rng = np.random.default_rng(0)
    logs, source_episodes = (
        simulate_null_logs(rng.geometric(termination_probability, 300), rng),
        np.tile(np.arange(300), 5),
    )
    source_episodes = {
        "again": source_episodes,
        "adjacent": np.sort(source_episodes),
        "shuffled": rng.permutation(source_episodes),
    }[order]
    dataset = read_dataset(repeat_episodes(logs, source_episodes), read_style(build_style()))
    assert (dataset.duplicate_episode_count, len(dataset.state)) == (1200, len(logs))


def test_read_dataset_detects_duplicate_run_of_short_episodes():
    logs = simulate_null_logs(np.ones(2000, int), np.random.default_rng(0))
    dataset = read_dataset(repeat_episodes(logs, np.r_[:1000, :2000]), read_style(build_style()))
    assert dataset.duplicate_episode_count == pytest.approx(1000, abs=10)


def test_duplicate_under_another_player_joins_original_group():
    logs = simulate_null_logs(np.full(50, 20), np.random.default_rng(0))
    copies = logs.with_columns(pl.col("episode") + 50, player=pl.lit("bob"))
    dataset = read_dataset(pl.concat([logs, copies]), read_style(build_style()))
    assert np.bincount(dataset.group, dataset.player).tolist() == [20] * 50


@pytest.mark.parametrize("seed", range(12))
def test_read_dataset_keeps_randomly_repeated_episodes(seed):
    rng = np.random.default_rng(seed)
    logs = simulate_null_logs(
        rng.geometric(rng.choice([0.3, 1]), 5000), rng, rng.choice([1, 3, 40])
    )
    if seed % 3 == 0:  # a nearly deterministic player, in a deterministic game
        logs = simulate_null_logs(np.full(500, 100), rng).with_columns(
            state=pl.col("step") + 100 * (pl.col("episode") % 7), reward=0
        )
        logs = logs.with_columns(action=rng.random(len(logs)) < 0.002)
    if seed % 3 == 1:  # scheduled states and actions, with sparse rewards
        logs = logs.with_columns(
            state=pl.col("episode") % 5,
            action=pl.col("episode") % 2,
            reward=rng.random(len(logs)) < 0.02,
        )
    logs = logs.with_columns(pl.col("reward").cast(int))
    assert read_dataset(logs, read_style(build_style())).duplicate_episode_count == 0


def test_mark_time_limit_detects_only_terminations_unexplained_by_state():
    rng = np.random.default_rng(0)
    fixed_length_logs, random_length_logs = (
        simulate_null_logs(lengths, rng) for lengths in (np.full(200, 10), rng.geometric(0.3, 2000))
    )
    hidden_step_dataset, observed_step_dataset, unlimited_dataset = (
        mark_time_limit(read_dataset(logs, read_style(build_style(state=state))))
        for logs, state in (
            (fixed_length_logs, "state"),
            (fixed_length_logs, ["state", "step"]),
            (random_length_logs, "state"),
        )
    )
    assert (
        hidden_step_dataset.time_limit,
        observed_step_dataset.time_limit,
        unlimited_dataset.time_limit,
    ) == (10, None, None)
    assert np.count_nonzero(hidden_step_dataset.next_state == TRUNCATED) == 200


def test_critic_matches_matrix_powers_under_a_time_limit():
    rng = np.random.default_rng(3)
    logs = finite_games.draw_fixed_length(rng).simulate_logs(3000, rng)
    model = TabularCrossFit.from_dataset(
        read_dataset(logs, read_style(finite_games.build_style(0))), 0, 0
    ).model
    policy, world = model.clone.policy, model.world
    rewards, chain = (policy * world.rewards).sum(axis=1), world.chain(policy).toarray()
    for length in (3, 400):
        critic = fit_critic(model, policy, np.ones(length))
        values = sum(np.linalg.matrix_power(chain, step) for step in range(length)) @ rewards
        assert critic.value == pytest.approx(world.start @ values, rel=1e-6)
        np.testing.assert_allclose(
            np.diff(critic.state_values[-1][:-1]), np.diff(values[:-1]), atol=1e-4
        )
