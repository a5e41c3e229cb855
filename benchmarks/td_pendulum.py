"""Compare TD-MTP on Pendulum with and without graph paths, on paired seeds."""

import argparse
import itertools
import time

import gymnasium
import numpy as np

import playalike
from playalike.core.intervals import estimate_clustered_mean

TENSOR_SHARES = (0.25, 0.0)
TEST_SEEDS = range(10_000, 10_020)


def run_episode(agent, env, seed):
    agent.reset(seed)
    observation, total_reward = env.reset(seed=seed)[0], 0.0
    while True:
        observation, reward, is_terminated, is_truncated, _ = env.step(agent.act(observation))
        total_reward += reward
        if is_terminated or is_truncated:
            return total_reward


def train_and_evaluate(seed, tensor_share):
    """Return the mean test return, the mean training return, and the training time in seconds."""
    env, start_time = gymnasium.make("Pendulum-v1"), time.perf_counter()
    agent = playalike.TDMTP(env, seed=seed, tensor_share=tensor_share)
    agent.train()
    seconds = time.perf_counter() - start_time
    metrics = (
        np.mean([run_episode(agent, env, test_seed) for test_seed in TEST_SEEDS]),
        np.mean(agent.returns),
        seconds,
    )
    print(f"seed {seed}, share {tensor_share}: {np.round(metrics, 1)}", flush=True)
    return metrics


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=4)
    seeds = np.arange(parser.parse_args().seeds)
    runs = [
        train_and_evaluate(*arguments)
        for arguments in itertools.product(seeds.tolist(), TENSOR_SHARES)
    ]
    tensor_metrics, control_metrics = np.reshape(runs, (len(seeds), 2, 3)).transpose(1, 2, 0)
    for name, tensor_returns, control_returns in zip(
        ("test", "training"), tensor_metrics, control_metrics, strict=False
    ):
        print(
            f"{name}: {tensor_returns.mean():.0f} (worst {tensor_returns.min():.0f}), "
            f"control {control_returns.mean():.0f}"
        )
        print(
            "  graph paths add "
            f"{estimate_clustered_mean(tensor_returns - control_returns, seeds, 'sampled')}"
        )
    print(f"training takes {np.median(tensor_metrics[2]):.0f} s")
