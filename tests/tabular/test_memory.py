"""Learning a finite-state memory from logs, and running agents that have one."""

import json
import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from cues import MAZE_STYLE, STYLE, Maze, simulate_markov_logs
from paths import STORED

import playalike
from playalike import InputError
from playalike.data.dataset import read_dataset
from playalike.data.style import read_style
from playalike.runtime.policy_table import PolicyTable
from playalike.tabular.aliasing.likelihood import Likelihood, _compute_base_probabilities
from playalike.tabular.aliasing.state_augmentation import augment_states
from playalike.tabular.aliasing.transition_sample import TransitionSample


def make_memory_style(memory, style=MAZE_STYLE):
    return style | {"style": style["style"] | {"memory": memory}}


def read_augmented_dataset(logs, style=STYLE):
    return augment_states(read_dataset(logs, read_style(style)), 0, 0)


def test_memory_agent_outperforms_reactive_agent_in_maze(maze_logs, saved_memory_outcome):
    outcome, agent = saved_memory_outcome[0], playalike.load(saved_memory_outcome[1])
    reactive = playalike.improve_from_logs(maze_logs, make_memory_style(0))
    returns = [
        Maze().measure_returns(candidate, 2_000, np.random.default_rng(1))
        for candidate in (agent, reactive.agent)
    ]
    assert (outcome.verdict, reactive.verdict, agent.fallbacks) == ("improved", "unchanged", 0)
    assert returns[0].mean() > 0.95
    assert returns[1].mean() == pytest.approx(0.5, abs=0.04)
    ablation = playalike.memory_ablation(*returns)
    assert ablation.low < outcome.gain.estimate < ablation.high
    assert "sign" in " ".join(outcome.certificate.memory)
    assert "carry a <i>memory</i>" in (saved_memory_outcome[1] / "report.html").read_text()


def test_memory_splits_states_and_preserves_situations(saved_memory_outcome):
    space = saved_memory_outcome[0].cross_fit.dataset.space
    locations = [location for location, _ in space.states.rows]
    assert len({*zip(locations, space.situation, strict=True)}) == len(set(space.situation)) == 3
    assert (locations.count("start"), locations.count("junction")) == (2, 2)


def test_reset_clears_memory_and_only_act_updates_it(saved_memory_outcome):
    agent, turn_probabilities = playalike.load(saved_memory_outcome[1]), {}
    for sign in ("right", "left"):
        agent.reset(0)
        for state in [("start", sign), *[("corridor", "none")] * 4, ("cellar", "none")]:
            agent.probabilities(("start", "right"))
            agent.act(state)
        turn_probabilities[sign] = agent.probabilities(("junction", "none"))[sign]
    assert min(turn_probabilities.values()) > 0.95
    assert agent.fallbacks == 2  # The state "cellar" is not in the logs.


@pytest.mark.parametrize("memory", ["auto", 1, 3])
def test_running_agent_tracks_augmented_states(maze_logs, memory):
    dataset = read_augmented_dataset(maze_logs.head(6_000), make_memory_style(memory))
    space, source = dataset.space, np.where(dataset.space.is_logged, 1.0, 0)
    table = PolicyTable.from_arrays(
        space.states, space.actions, space.memory, space.is_logged, source, source
    )
    agent = playalike.Agent(table, (), [1] * len(space.states), space.memory)
    for state, action, is_episode_start in zip(
        dataset.state, dataset.action, dataset.is_episode_start, strict=True
    ):
        if is_episode_start:
            agent.reset()
        labels = space.states.rows[state]
        assert space.find_nodes(space.base_state[[state]], np.array([agent.memory])) == state
        agent.act(labels, legal=space.actions.rows[action])
    assert agent.fallbacks == 0


def test_fitted_transitions_match_controller_memory_updates():
    logs = simulate_markov_logs(np.random.default_rng(0), 3_000, 4, (1, "reward", 0.5))
    outcome = playalike.improve_from_logs(logs, make_memory_style(1, STYLE), str(logs["player"][0]))
    model, space = outcome.cross_fit.model, outcome.cross_fit.dataset.space
    pair, next_state = model.transitions.rows.nonzero()
    assert (
        space.find_nodes(space.base_state[next_state], np.array(space.memory.after)[pair])
        == next_state
    ).all()
    assert outcome.certificate.memory == ["the last step"]


def test_fixed_depth_memory_has_one_state_per_distinct_history():
    logs = simulate_markov_logs(np.random.default_rng(1), 2_000, 3, (1, "reward", 0))
    dataset = read_augmented_dataset(logs, make_memory_style(2, STYLE))
    lagged_columns = [
        pl.col(name).shift(lag).over("episode").alias(f"{name}{lag}")
        for name in ("seen", "move")
        for lag in (1, 2)
    ]
    assert len(dataset.space.states) == logs.select("seen", *lagged_columns).n_unique()


@pytest.mark.parametrize(
    ("memory", "message"), [(-1, "is -1"), ("lots", 'Give "auto"'), (1.5, "from 0 to 20")]
)
def test_read_style_rejects_invalid_memory(memory, message):
    with pytest.raises(InputError, match=rf"style\.memory .*{message}"):
        read_style(make_memory_style(memory))


def test_augment_states_rejects_too_many_states():
    rng, row_count = np.random.default_rng(0), 250_000
    logs = pl.DataFrame(
        {"seen": rng.integers(50, size=row_count), "move": rng.integers(5, size=row_count)}
    )
    logs = logs.with_columns(player=0, episode=0, reward=0, over=False)
    with pytest.raises(
        InputError, match=r"the last 3 steps makes 2\d\d,\d+ states.*Lower style\.memory"
    ):
        read_augmented_dataset(logs, make_memory_style(3, STYLE))


def test_markov_logs_with_heterogeneous_players_get_no_memory():
    for seed in range(25):
        assert (
            read_augmented_dataset(simulate_markov_logs(np.random.default_rng(seed))).space.memory
            is None
        )


def simulate_rule_logs(rule, seed):
    """Simulate logs whose reward is 1 in state 5 if the action equals `rule` of the history."""
    rng, rows = np.random.default_rng(seed), []
    for episode in range(300):
        states, actions = (
            rng.choice(6, 20, p=[0.1, 0.1, 0.2, 0.2, 0.2, 0.2]),
            rng.integers(2, size=20),
        )
        for t in range(20):
            is_rewarded = states[t] == 5 and actions[t] == rule(list(states[:t]), list(actions[:t]))
            rows.append((0, episode, states[t], actions[t], int(is_rewarded), False))
    return pl.DataFrame(rows, ["player", "episode", "seen", "move", "reward", "over"], orient="row")


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        (lambda states, actions: 0 in states, 'whether seen has been "0"'),
        (
            lambda states, actions: states.count(1) % 2,
            'whether seen has been "1" an odd number of times',
        ),
        (
            lambda states, actions: [0, *(s for s in states if s < 2)][-1],
            'the last seen that was "0" or "1"',
        ),
        (lambda states, actions: [0, *actions][-1], "the last move"),
        (lambda states, actions: [0, 0, *actions][-2], "the last 2 values of move"),
    ],
)
def test_memory_search_finds_register_of_rule(rule, expected):
    assert read_augmented_dataset(simulate_rule_logs(rule, 0)).space.memory.remembers == [expected]


def test_memory_splits_only_states_that_depend_on_it():
    space = read_augmented_dataset(
        simulate_rule_logs(lambda states, actions: [0, *actions][-1], 0)
    ).space
    assert np.bincount(space.base_state).tolist() == [1, 1, 1, 1, 1, 3]


def test_likelihood_gains_match_brute_force_leave_one_unit_out():
    logs = simulate_markov_logs(np.random.default_rng(2), 600, 3, (1, "action", 0.7))
    sample = TransitionSample.from_dataset(read_dataset(logs, read_style(STYLE)))
    all_steps, feature = (
        np.ones(len(sample), bool),
        np.roll(sample.state, 1) * ~sample.is_episode_start,
    )
    classes = sample.encode_outcomes("action", all_steps)
    baseline = _compute_base_probabilities(sample.state, classes, sample.player, sample.unit)

    def compute_expected_gains(feature):
        is_match = (
            (sample.state[:, None] == sample.state)
            & (feature[:, None] == feature)
            & (sample.unit[:, None] != sample.unit)
        )
        hits, step_counts = (
            (is_match & (classes[:, None] == classes)).sum(axis=1),
            is_match.sum(axis=1),
        )
        ratios = [(hits + k * baseline) / (step_counts + k) / baseline for k in (1, 8, 64)]
        return np.max([np.bincount(sample.state, np.log(ratio)) for ratio in ratios], axis=0)

    gains = Likelihood(sample, "action", all_steps, 0 * feature).compute_gains(feature)
    np.testing.assert_allclose(
        gains, compute_expected_gains(feature) - compute_expected_gains(0 * feature).clip(min=0)
    )


def test_verify_accepts_saved_memory_and_rejects_modified_memory(
    maze_logs, saved_memory_outcome, tmp_path
):
    assert playalike.verify(saved_memory_outcome[1], maze_logs).failures == ()
    agent_directory = Path(shutil.copytree(saved_memory_outcome[1], tmp_path / "agent"))
    header = json.loads((agent_directory / "agent.json").read_text())
    header["memory"]["after"].reverse()
    (agent_directory / "agent.json").write_text(json.dumps(header))
    assert "memory in agent.json differs" in playalike.verify(agent_directory).failures[0]
    for key in ("after", "usual", "held"):
        corrupted = header | {"memory": header["memory"] | {key: header["memory"][key][1:]}}
        (agent_directory / "agent.json").write_text(json.dumps(corrupted))
        with pytest.raises(InputError, match="does not describe"):
            playalike.load(agent_directory)


def test_format_2_directory_verifies_and_runs():
    """Every later release must load this directory unmodified."""
    agent_directory = STORED / "folder-2"
    assert playalike.verify(agent_directory).failures == ()
    assert (
        Maze((2, 3))
        .measure_returns(playalike.load(agent_directory), 200, np.random.default_rng(0))
        .mean()
        > 0.9
    )


def test_format_1_certificate_defaults_to_no_memory():
    certificate = playalike.verify(STORED / "folder-1").certificate
    assert (certificate.style.style.memory, certificate.memory) == (0, [])
