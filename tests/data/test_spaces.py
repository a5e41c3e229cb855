"""Round trips of Gymnasium values and action masks through `record`, Minari, `init` and `Seat`."""

import random
import tomllib
import warnings
from types import SimpleNamespace

import gymnasium
import numpy as np
import polars as pl
import pytest
from bandits import BANDIT_STYLE, simulate_bandit
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env, data_equivalence
from hypothesis import given, settings
from hypothesis import strategies as st

import playalike
from playalike import InputError
from playalike.core.labels import Labels
from playalike.data.legal_actions import mark_legal_actions
from playalike.data.spaces import decode_action, encode_action, encode_state, list_legal_actions
from playalike.data.style_template import draft_style

sizes, keys = st.integers(1, 3), st.sampled_from(["move", "fire", "aim", "aim_0", "Z", "a b"])
discrete_leaves = st.one_of(
    st.builds(spaces.Discrete, sizes, start=st.integers(-2, 2)),
    st.builds(spaces.MultiDiscrete, st.lists(sizes, min_size=1, max_size=3)),
    st.builds(spaces.MultiBinary, sizes),
)
other_leaves = st.one_of(
    st.builds(
        spaces.Box,
        st.just(-5),
        st.just(5),
        st.sampled_from([(), (1,), (2, 2)]),
        st.sampled_from([np.float32, np.float64, np.int16]),
    ),
    st.builds(spaces.MultiDiscrete, st.just([[2, 3], [4, 2]])),
    st.builds(spaces.Text, st.just(4)),
)


def nest_spaces(leaves):
    def build_containers(children):
        lists = st.lists(children, min_size=1, max_size=3)
        return st.one_of(
            lists.map(spaces.Tuple),
            lists.map(spaces.OneOf),
            st.dictionaries(keys, children, min_size=1, max_size=3).map(spaces.Dict),
        )

    return st.recursive(leaves, build_containers, max_leaves=5)


def encode_labels(action, space):
    return {name: str(value) for name, value in encode_action(action, space).items()}


def sample_mask(space, rng):
    if isinstance(space, spaces.Dict):
        return {key: sample_mask(child, rng) for key, child in space.items()}
    if isinstance(space, spaces.Tuple | spaces.OneOf):
        return tuple(sample_mask(child, rng) for child in space.spaces)
    if isinstance(space, spaces.MultiDiscrete):
        return tuple(sample_mask(spaces.Discrete(size), rng) for size in space.nvec)
    if isinstance(space, spaces.MultiBinary):
        return rng.integers(3, size=space.n, dtype=np.int8)
    return np.int8((rng.random(space.n) < 0.3) | (np.arange(space.n) == rng.integers(space.n)))


def is_allowed(action, mask, space):
    """Return whether `mask` allows `action`: an independent reference implementation."""
    if isinstance(space, spaces.OneOf):
        return is_allowed(action[1], mask[action[0]], space.spaces[action[0]])
    if isinstance(space, spaces.Dict | spaces.Tuple):
        indices = space.keys() if isinstance(space, spaces.Dict) else range(len(space))
        return all(is_allowed(action[key], mask[key], space[key]) for key in indices)
    if isinstance(space, spaces.MultiDiscrete):
        return all(flags[value] for flags, value in zip(mask, action, strict=True))
    if isinstance(space, spaces.MultiBinary):
        return bool(((mask == 2) | (mask == action)).all())
    return bool(mask[action - space.start])


@settings(derandomize=True, deadline=None, max_examples=200, database=None)
@given(nest_spaces(discrete_leaves | other_leaves), st.integers(0, 99))
def test_decode_action_inverts_encode_action_in_any_column_order(space, seed):
    space.seed(seed)
    action = space.sample()
    columns = list(encode_labels(action, space).items())
    random.Random(seed).shuffle(columns)
    decoded = decode_action(dict(columns), space)
    assert space.contains(decoded)
    assert data_equivalence(
        *(spaces.flatten(space, value) for value in (decoded, action)), exact=True
    )


@settings(derandomize=True, deadline=None, max_examples=100, database=None)
@given(nest_spaces(discrete_leaves), st.integers(0, 99))
def test_list_legal_actions_matches_reference_mask(space, seed):
    space.seed(seed)
    mask = sample_mask(space, np.random.default_rng(seed))
    actions = [space.sample(mask if index % 2 else None) for index in range(12)]
    rows = [encode_labels(action, space) for action in actions]
    labels = Labels(tuple(rows[0]), tuple(tuple(row.values()) for row in rows))
    is_legal = mark_legal_actions(list_legal_actions(mask, space), labels)
    assert is_legal.tolist() == [is_allowed(action, mask, space) for action in actions]


class MaskedGame(gymnasium.Env):
    """A one-step game with a random action mask, which counts illegal actions.

    The reward is the last entry of the flattened action.
    """

    observation_space = spaces.Discrete(2)

    def __init__(self, action_space):
        self.action_space, self.illegal_count = action_space, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.mask = sample_mask(self.action_space, self.np_random)
        return int(self.np_random.integers(2)), {"action_mask": self.mask}

    def step(self, action):
        self.illegal_count += not is_allowed(action, self.mask, self.action_space)
        reward = np.array([spaces.flatten(self.action_space, action)[-1]], float)
        return 0, reward, True, False, {"action_mask": self.mask}


def run_masked_episodes(env, episode_count):
    env.action_space.seed(0)
    for seed in range(episode_count):
        env.step(env.action_space.sample(env.reset(seed=seed)[1]["action_mask"]))


@pytest.mark.parametrize(
    "space",
    [
        spaces.Discrete(3, start=5),
        spaces.MultiDiscrete([2, 3]),
        spaces.MultiBinary(2),
        spaces.Dict({"move": spaces.Discrete(3), "fire": spaces.Discrete(2)}),
        spaces.OneOf([spaces.Discrete(2), spaces.Tuple([spaces.Discrete(2), spaces.Discrete(2)])]),
    ],
    ids=lambda space: type(space).__name__,
)
def test_masks_are_preserved_through_record_init_improve_and_play(space, tmp_path, fast_config):
    game = MaskedGame(space)
    run_masked_episodes(playalike.record(game, path := tmp_path / "logs.csv"), 400)
    playalike.improve_from_logs(path, tomllib.loads(draft_style(path).text), out=tmp_path / "agent")
    assert playalike.play(tmp_path / "agent", lambda: game, 200, seed=1000).episodes == 200
    assert game.illegal_count == 0


def test_read_minari_preserves_masks(tmp_path, monkeypatch):
    minari = pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    collector = minari.DataCollector(MaskedGame(spaces.Discrete(4)), record_infos=True)
    run_masked_episodes(playalike.record(collector, tmp_path / "logs.csv"), 20)
    with warnings.catch_warnings(action="ignore"):
        dataset = collector.create_dataset("masked-v0")
    recorded = pl.read_csv(tmp_path / "logs.csv", schema_overrides={"legal": pl.String})
    assert playalike.read_minari(dataset)["legal"].to_list() == recorded["legal"].to_list()
    assert recorded["legal"].n_unique() > 3


def test_decode_action_matches_dict_keys_by_name_only():
    space = spaces.Dict({"move": spaces.Discrete(3), "fire": spaces.Discrete(3)})
    assert decode_action({"move": "2", "action_fire": "0"}, space) == {"move": 2, "fire": 0}
    with pytest.raises(ValueError, match="the space's are action_fire, action_move"):
        decode_action({"walk": "2", "shoot": "0"}, space)


def test_encode_state_disambiguates_key_and_index_columns():
    state = encode_state({"pos": np.array([1, 2]), "pos_0": 3}, None)
    assert state == {"pos[0]": 1, "pos_1": 2, "pos_0": 3}


def test_legal_column_accepts_binary_masks():
    logs = simulate_bandit(600).with_columns(action=pl.col("episode") % 3, mask=[1, 1, 1, 0])
    style = BANDIT_STYLE | {"columns": BANDIT_STYLE["columns"] | {"legal": "mask"}}
    outcome = playalike.improve_from_logs(logs, style)
    assert outcome.certificate.sample.illegal_steps == 0
    seat = playalike.Seat(
        outcome.agent,
        SimpleNamespace(action_space=spaces.Discrete(3), observation_space=None),
        observe=lambda state: {"state": state},
    )
    assert {seat.act(0, {"action_mask": np.int8([0, 0, 1])}) for _ in range(30)} == {2}


def test_agent_random_stream_is_independent_of_game_stream():
    agent = playalike.improve_from_logs(simulate_bandit(), BANDIT_STYLE).agent.clone()
    match_count = 0
    for seed in range(1000):
        agent.reset(seed)
        match_count += agent.act(0) == str(int(random.Random(seed).random() >= 0.5))
    assert 430 < match_count < 570


def test_record_logs_every_episode_under_autoreset(tmp_path):
    env = playalike.record(
        gymnasium.wrappers.Autoreset(gymnasium.make("FrozenLake-v1")), tmp_path / "logs.csv"
    )
    env.reset(seed=0)
    episode_count = sum(env.step(step % 4)[2] for step in range(300))
    env.close()
    assert pl.read_csv(tmp_path / "logs.csv")["terminated"].sum() == episode_count > 5


def test_record_passes_check_env_and_appends_after_unterminated_line(tmp_path):
    header = "player,episode,step,observation,action,reward,terminated,truncated"
    (path := tmp_path / "logs.csv").write_text(f"{header}\nplayer,7,0,0,1,0.0,False,True")
    with warnings.catch_warnings(action="ignore"):
        check_env(playalike.record(gymnasium.make("FrozenLake-v1"), path), skip_render_check=True)
    assert pl.read_csv(path)["episode"].head(2).to_list() == [7, 8]


def test_read_minari_rejects_episode_without_first_observation():
    episode = type("Episode", (SimpleNamespace,), {"__len__": lambda _: 2})(
        id=4, observations=np.array([1, 2]), infos={}
    )
    dataset = SimpleNamespace(
        observation_space=spaces.Discrete(3),
        action_space=spaces.Discrete(2),
        iterate_episodes=lambda: [episode],
    )
    with pytest.raises(InputError, match=r"Episode 4 .* not the 3 observations"):
        playalike.read_minari(dataset)


@pytest.mark.parametrize("name", ["legal", "Legal"])
def test_an_undeclared_mask_that_varies_within_a_state_is_rejected(name):
    is_free = (pl.col("action") == 1) | (pl.col("episode") % 2 == 0)
    logs = simulate_bandit(200).with_columns(
        pl.when(is_free).then(pl.lit("0|1")).otherwise(pl.lit("0")).alias(name)
    )
    with pytest.raises(InputError, match='Add legal = "legal"'):
        playalike.improve_from_logs(logs, BANDIT_STYLE)
