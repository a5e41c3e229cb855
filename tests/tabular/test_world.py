import gymnasium
import numpy as np
import pytest
from gymnasium.envs.toy_text import FrozenLakeEnv
from oracles import compute_value, densify_transitions
from scipy import sparse

import playalike
from playalike import InputError, Semantics, World

SELF_LOOPS = np.eye(2)[:, None, :]
VALID_ARGUMENTS = {"transitions": SELF_LOOPS, "rewards": [[0], [1]], "start": [1, 0]}


@pytest.mark.parametrize("row", [[0.06, 0.94, 0], [0.333333] * 3, [0.666667, 0.166667, 0.166667]])
def test_world_normalizes_rounded_rows_and_preserves_zeros(row):
    world = World(np.tile(row, (3, 1, 1)), np.zeros((3, 1)), row)
    np.testing.assert_allclose(densify_transitions(world).sum(axis=2), 1, rtol=1e-15)
    assert world.transitions.nnz == 3 * np.count_nonzero(row)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"transitions": [[[1, 0]], [[1, 1]]]}, r"state 1.*action 0.* 2"),
        ({"transitions": [[[1.5, -0.5]], [[0, 1]]]}, r"state 0.*-0\.5"),
        ({"transitions": sparse.csr_array([[1.0, 0], [0, 0.5]])}, r"state 1.*0\.5"),
        ({"transitions": np.ones((2, 1, 3)) / 3}, r"shape"),
        ({"rewards": [[0], [np.nan]]}, r"rewards\[1, 0\] is nan"),
        ({"rewards": [0, 1]}, r"Give it shape \(2, 1\)"),
        ({"start": [1, 1]}, r"start.* 2"),
        ({"discount": 1.5}, r"discount is 1\.5"),
        ({"discount": 1, "terminal": [True, False], "start": [0.5, 0.5]}, r"state 1 never ends"),
        ({"terminal": [1]}, r"not a list of indices"),
        ({"allowed": [[True], [False]]}, r"no action for non-terminal state 1"),
    ],
)
def test_world_rejects_invalid_arguments(overrides, message):
    with pytest.raises(ValueError, match=message):
        World(**VALID_ARGUMENTS | overrides)


def test_world_copies_input_arrays_without_modifying_them():
    rows, rewards = sparse.csr_array(np.eye(2) * (1 - 1e-7)), np.ones((2, 1))
    world = World(rows, rewards, [1, 0], terminal=[False, True])
    assert (rows.data.tolist(), rewards.sum()) == ([1 - 1e-7] * 2, 2)
    rows.data[:], rewards[:] = 0, 7
    assert (world.transitions.sum(), world.rewards.sum()) == (1, 1)


def test_semantics_encodes_nonconsecutive_intent_labels():
    assert Semantics([5, 5], [0, 2, 3]).intent.tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("name", "options"),
    [("FrozenLake-v1", {}), ("CliffWalking-v1", {"is_slippery": True}), ("Taxi-v4", {})],
)
def test_from_gymnasium_value_matches_rollout_returns(name, options):
    env, rng = gymnasium.make(name, **options).unwrapped, np.random.default_rng(0)
    world = World.from_gymnasium(env, discount=0.95)
    policy = 0.9 * playalike.solve_unconstrained(world).policy + 0.1 / world.n_actions
    cdf, returns = policy.cumsum(axis=1), np.zeros(1500)
    for episode in range(len(returns)):
        state, _ = env.reset(seed=episode)
        for step in range(300):
            state, reward, is_terminated, *_ = env.step(int(cdf[state].searchsorted(rng.random())))
            returns[episode] += 0.95**step * reward
            if is_terminated:
                break
    standard_error = returns.std() / np.sqrt(len(returns))
    assert compute_value(world, policy) == pytest.approx(returns.mean(), abs=4 * standard_error)


def test_from_gymnasium_handles_terminating_transitions_and_space_offsets():
    class TableOnlyEnv:
        observation_space = gymnasium.spaces.Discrete(2, start=5)
        action_space = gymnasium.spaces.Discrete(1, start=-1)
        initial_state_distrib = (1, 0)
        P = {  # noqa: RUF012
            5: {-1: [(0.25, 6, 1, False), (0.25, 6, 1, False), (0.5, 6, 3, True)]},
            6: {-1: [(1.0, 6, 10, True)]},
        }

    world = World.from_gymnasium(TableOnlyEnv(), discount=1)
    assert world.terminal.tolist() == [False, False, True]
    assert compute_value(world, np.ones((3, 1))) == pytest.approx(0.5 * 11 + 0.5 * 3)


def test_from_gymnasium_rejects_environment_without_table():
    with pytest.raises(InputError, match="no table P"):
        World.from_gymnasium(gymnasium.make("CartPole-v1"))


def test_world_keeps_large_transition_matrix_sparse():
    state_count = 100_000  # A dense matrix would take 80 GB.
    next_states = np.minimum(np.arange(state_count) + 1, state_count - 1)
    chain = sparse.csr_array((np.ones(state_count), (np.arange(state_count), next_states)))
    world = World(
        chain,
        np.ones((state_count, 1)),
        np.eye(1, state_count)[0],
        1,
        np.arange(state_count) == state_count - 1,
    )
    assert world.transitions.nnz == state_count - 1


class ReversedActionLake(FrozenLakeEnv):
    def step(self, action):
        return super().step(3 - action)


@pytest.mark.parametrize(
    ("make_env", "message"),
    [
        (lambda: gymnasium.make("Taxi-v4", fickle_passenger=True), "fickle_passenger"),
        (lambda: gymnasium.wrappers.ClipReward(gymnasium.make("Taxi-v4"), -1, 1), "ClipReward"),
        (lambda: ReversedActionLake(is_slippery=False), "which has probability 0 in P"),
    ],
)
def test_from_gymnasium_rejects_environment_inconsistent_with_table(make_env, message):
    with pytest.raises(ValueError, match=message):
        World.from_gymnasium(make_env())


def test_discount_1_allows_unreachable_nonterminating_state():
    transitions = np.eye(3)[[[1, 1], [1, 1], [2, 2]]]
    world = World(transitions, [[0, 1], [0, 0], [-1, -1]], [1, 0, 0], 1, [False, True, False])
    result = playalike.improve(world, Semantics([0, 1, 0], [0, 0]), np.full((3, 2), 0.5))
    assert result.policy[0, 1] > 0.95
