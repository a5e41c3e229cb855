"""Time one planning step on Pendulum, against pytorch-mppi and a JIT-compiled MPPI in JAX.

Every method evaluates 30 steps of the same dynamics in float32, in its own array library, and
updates its plan once per step. The baselines' noise and temperature are tuned on separate seeds.
playalike uses its defaults, with one model in NumPy and one compiled by Numba. Cost is measured in
the Gymnasium environment.
"""

import itertools
import time

import gymnasium
import jax
import jax.numpy as jnp
import numba
import numpy as np
import torch
from pytorch_mppi import MPPI

from playalike import TensorPlanner

HORIZON, MAX_TORQUE, BLOCK_SIZE = 30, 2.0, 128
TUNING_GRID = list(itertools.product((0.5, 1.0, 2.0, 3.0), (0.1, 1.0, 10.0)))  # noise, temperature
TUNING_SEEDS, TEST_SEEDS = range(100, 106), range(20)


def step_dynamics(xp, angle, speed, torque):
    """Return the next angle and angular speed. `xp` is the array module: NumPy, JAX or PyTorch."""
    speed = (speed + 0.75 * xp.sin(angle) + 0.15 * torque).clip(-8, 8)
    return angle + 0.05 * speed, speed


def compute_cost(xp, angle, speed, torque):
    wrapped_angle = angle - 2 * np.pi * xp.round(angle * (0.5 / np.pi))
    return wrapped_angle**2 + 0.1 * speed**2 + 0.001 * torque**2


def compute_numpy_returns(state, controls):
    """Return the (samples,) returns of `controls`, shape (samples, HORIZON, 1), from `state`."""
    current_state, total = state.astype(np.float32), 0
    # Chunks of 6 steps need fewer NumPy calls, and their arrays still fit in the CPU cache.
    for chunk in controls[..., 0].T.reshape(5, -1, len(controls)):
        torques = chunk.astype(np.float32)
        angles, speeds = np.empty((2, *torques.shape), np.float32)
        for step, torque in enumerate(torques):
            angles[step], speeds[step] = current_state = step_dynamics(np, *current_state, torque)
        total -= compute_cost(np, angles, speeds, torques).sum(axis=0)
    return total


@numba.njit(fastmath=True, parallel=True)
def compute_numba_returns(state, controls):
    f32, total = np.float32, np.zeros(len(controls), np.float32)
    for block in numba.prange(len(controls) // BLOCK_SIZE):
        angle, speed = np.full(BLOCK_SIZE, f32(state[0])), np.full(BLOCK_SIZE, f32(state[1]))
        speed_change, offset = np.empty(BLOCK_SIZE, f32), block * BLOCK_SIZE
        block_returns = total[offset : offset + BLOCK_SIZE]
        for step in range(HORIZON):
            torques = controls[offset : offset + BLOCK_SIZE, step, 0]
            for i in range(BLOCK_SIZE):
                speed_change[i] = f32(0.75) * np.sin(angle[i]) + f32(0.15) * f32(torques[i])
                block_returns[i] -= f32(0.001) * f32(torques[i]) ** 2
            for i in range(BLOCK_SIZE):
                speed[i] = min(max(speed[i] + speed_change[i], f32(-8)), f32(8))
                angle[i] += f32(0.05) * speed[i]
                wrapped_angle = angle[i] - f32(2 * np.pi) * np.rint(angle[i] * f32(0.5 / np.pi))
                block_returns[i] -= wrapped_angle**2 + f32(0.1) * speed[i] ** 2
    return total


@jax.jit
def compute_jax_returns(state, controls):
    def scan_step(current_state, torque):
        current_state = step_dynamics(jnp, *current_state, torque)
        return current_state, compute_cost(jnp, *current_state, torque)

    start = tuple(jnp.full(len(controls), value) for value in state)
    return -jax.lax.scan(scan_step, start, controls[..., 0].T)[1].sum(axis=0)


def with_playalike(sample_count, seed, compute_returns=compute_numpy_returns):
    return TensorPlanner(
        compute_returns, [-MAX_TORQUE], [MAX_TORQUE], HORIZON, sample_count, seed=seed
    ).plan


def with_playalike_jitted(sample_count, seed):
    return with_playalike(sample_count, seed, compute_numba_returns)


def with_pytorch_mppi(sample_count, seed, noise_std, temperature):
    torch.manual_seed(seed)
    planner = MPPI(
        lambda state, torque: torch.stack(step_dynamics(torch, *state.T, torque[:, 0]), dim=1),
        lambda state, torque: compute_cost(torch, *state.T, torque[:, 0]),
        nx=2,
        noise_sigma=torch.tensor(noise_std**2),
        num_samples=sample_count,
        horizon=HORIZON,
        lambda_=temperature,
        u_min=torch.tensor(-MAX_TORQUE),
        u_max=torch.tensor(MAX_TORQUE),
    )
    return lambda state: planner.command(torch.tensor(state, dtype=torch.float32)).numpy()


@jax.jit(static_argnums=0)
def update_jax_mppi(sample_count, key, mean, state, noise_std, temperature):
    key, subkey = jax.random.split(key)
    torque = (mean[:, None] + noise_std * jax.random.normal(subkey, (HORIZON, sample_count))).clip(
        -2, 2
    )
    mean = torque @ jax.nn.softmax(compute_jax_returns(state, torque.T[..., None]) / temperature)
    return key, jnp.append(mean[1:], 0), mean[:1]


def with_jax(sample_count, seed, noise_std, temperature):
    carry = [jax.random.key(seed), jnp.zeros(HORIZON)]

    def plan_step(state):
        *carry[:], torque = update_jax_mppi(sample_count, *carry, state, noise_std, temperature)
        return np.asarray(torque)

    return plan_step


def run_episode(method, sample_count, seed, *settings):
    """Return the total cost of 200 steps, and the median planning time in seconds."""
    env, plan_step, total_cost, times = (
        gymnasium.make("Pendulum-v1"),
        method(sample_count, seed, *settings),
        0,
        [],
    )
    env.reset(seed=seed)
    for _ in range(200):
        start_time = time.perf_counter()
        torque = plan_step(env.unwrapped.state)
        times.append(time.perf_counter() - start_time)
        total_cost -= env.step(torque)[1]
    return total_cost, np.median(times)


def tune_method(method):
    """Return the (noise_std, temperature) in `TUNING_GRID` with the minimum cost."""
    return min(
        TUNING_GRID,
        key=lambda settings: sum(
            run_episode(method, 512, seed, *settings)[0] for seed in TUNING_SEEDS
        ),
    )


if __name__ == "__main__":
    methods = {with_playalike: (), with_playalike_jitted: ()}
    methods |= {peer: tune_method(peer) for peer in (with_pytorch_mppi, with_jax)}
    for sample_count in (512, 4096):
        # Interleaving the methods exposes them to the same variation in machine load.
        runs = np.array(
            [
                [run_episode(m, sample_count, seed, *methods[m]) for m in methods]
                for seed in TEST_SEEDS
            ]
        )
        costs, seconds = runs[..., 0].mean(axis=0), np.median(runs[..., 1], axis=0)
        for method, mean, step_seconds in zip(methods, costs, seconds, strict=True):
            print(
                f"{sample_count:5} samples, {method.__name__:22} {methods[method]!s:12} "
                f"cost {mean:6.1f}  {step_seconds * 1e3:5.2f} ms, "
                f"{step_seconds / seconds[0]:.2f} times playalike's"
            )
