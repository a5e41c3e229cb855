import gymnasium
import numpy as np
import pytest
from games import Ledge, make_ledge_env
from gymnasium.spaces import Box

from playalike import TDMTP
from playalike.planning.td.replay import ReplayBuffer


@pytest.mark.slow
def test_train_improves_returns_and_decays_tensor_share():
    agent = TDMTP(make_ledge_env(), 1000)
    shares = [agent.tensor_share]
    for until in (250, 500, 1000):
        agent.train(until)
        shares.append(agent.tensor_share)
    assert shares == pytest.approx([0.25, 0.125, 0, 0], abs=0.01)
    assert np.mean(agent.returns[-10:]) > 3300 > 2500 > np.mean(agent.returns[:20])
    assert agent.act([7.0]) > 1.5 > 0.5 > agent.act([12.0])


def test_resumed_training_matches_uninterrupted_training(tmp_path):
    uninterrupted, interrupted = (
        TDMTP(make_ledge_env(), 100, seed=3),
        TDMTP(make_ledge_env(), 100, seed=3),
    )
    uninterrupted.train()
    interrupted.train(40, checkpoint=tmp_path / "td.npz")
    resumed = TDMTP.load(tmp_path / "td.npz", make_ledge_env())
    assert 40 <= resumed.played < 50
    resumed.train()
    assert resumed.returns == uninterrupted.returns
    with pytest.raises(ValueError, match="other observations or actions"):
        TDMTP.load(tmp_path / "td.npz", gymnasium.make("Pendulum-v1"))


def test_sample_batch_masks_steps_past_episode_end():
    replay = ReplayBuffer(10, 1, 1)
    for step, episode in enumerate([0, 0, 1, 1, 1]):
        replay.add_step([step], [0], [step + 1], 0, 1, episode)
    batch = replay.sample_batch(200, np.random.default_rng(0))
    lengths = dict(zip(batch.observations[0, :, 0], batch.weights.sum(axis=0), strict=True))
    assert lengths == {0: 2, 1: 1, 2: 3, 3: 2, 4: 1}


def test_tdmtp_rejects_discrete_or_unbounded_actions():
    with pytest.raises(ValueError, match=r"actions Discrete\(2\)"):
        TDMTP(gymnasium.make("CartPole-v1"))
    env = Ledge()
    env.action_space = Box(-np.inf, 1, (1,))
    with pytest.raises(ValueError, match=r"low\[0\] is -inf"):
        TDMTP(env)
