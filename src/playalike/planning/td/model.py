"""The latent world model: its networks, its loss, and the rollouts that the planner uses.

An encoder maps an observation of dimension k to a latent state z. From (z, a), one network predicts
the next z, one the reward and the logit of nontermination, and two the action value. A policy
network proposes actions. Actions have dimension d and lie in [-1, 1]. H is `HORIZON`.
"""

from itertools import pairwise
from typing import Any, NamedTuple

from playalike.core.extras import import_extra

jax, jnp, optax = (import_extra(module, "td") for module in ("jax", "jax.numpy", "optax"))

type Array = Any
type Networks = dict[str, list[tuple[Array, Array]]]

HORIZON = 3
_LATENT_SIZE, _HIDDEN_SIZE = 16, 64
_LOSS_DECAY = 0.5  # per step of a rollout
_CONSISTENCY_WEIGHT = 10.0
_TARGET_UPDATE_RATE = 0.02
_POLICY_NOISE_STD = 0.2
# Multiplies the outputs of the value networks, so that those outputs stay of order 1.
_VALUE_SCALE = 10.0
_OPTIMIZER = optax.chain(optax.clip_by_global_norm(20.0), optax.adam(1e-3))


class Learner(NamedTuple):
    """The training state."""

    networks: Networks
    target_networks: Networks  # a Polyak average of `networks`, which stabilizes the TD target
    optimizer_state: Any


class Batch(NamedTuple):
    """B trajectory segments, time-major. Steps past the end of an episode have weight 0."""

    observations: Array  # (H, B, k)
    actions: Array  # (H, B, d)
    rewards: Array  # (H, B)
    next_observations: Array  # (H, B, k)
    is_nonterminal: Array  # (H, B): 0 at termination, but 1 at truncation by a time limit
    weights: Array  # (H, B)


def initialize_learner(observation_size: int, action_size: int, rng: Any) -> Learner:
    """Sample the initial weights from `rng`, a NumPy generator."""

    def initialize_mlp(
        input_size: int, output_size: int, output_gain: float = 1.0
    ) -> list[tuple[Array, Array]]:
        layer_specs = zip(
            pairwise((input_size, _HIDDEN_SIZE, _HIDDEN_SIZE, output_size)),
            (1, 1, output_gain),
            strict=True,
        )
        return [
            (jnp.array(rng.normal(0, gain / fan_in**0.5, (fan_in, fan_out))), jnp.zeros(fan_out))
            for (fan_in, fan_out), gain in layer_specs
        ]

    latent_action_size = _LATENT_SIZE + action_size
    networks = {
        "encoder": initialize_mlp(observation_size, _LATENT_SIZE),
        "dynamics": initialize_mlp(latent_action_size, _LATENT_SIZE, 0.1),
        "outcome": initialize_mlp(latent_action_size, 2, 0.0),
        "value 1": initialize_mlp(latent_action_size, 1, 0.0),
        "value 2": initialize_mlp(latent_action_size, 1, 0.0),
        "policy": initialize_mlp(_LATENT_SIZE, action_size, 0.1),
    }
    return Learner(networks, networks, _OPTIMIZER.init(networks))


def _apply_mlp(layers: list[tuple[Array, Array]], *inputs: Array) -> Array:
    activations = jnp.concatenate(inputs, axis=-1)
    for weight, bias in layers[:-1]:
        activations = jax.nn.relu(activations @ weight + bias)
    return activations @ layers[-1][0] + layers[-1][1]


def _encode_observations(networks: Networks, observations: Array) -> Array:
    # Standardization fixes the norm, so the consistency loss cannot shrink the latents to zero.
    return jax.nn.standardize(_apply_mlp(networks["encoder"], observations))


def _predict_next_latent(networks: Networks, latent: Array, actions: Array) -> Array:
    return jax.nn.standardize(latent + _apply_mlp(networks["dynamics"], latent, actions))


def _apply_policy(networks: Networks, latent: Array, noise: Array = 0.0) -> Array:
    return (jnp.tanh(_apply_mlp(networks["policy"], latent)) + _POLICY_NOISE_STD * noise).clip(
        -1, 1
    )


def _predict_values(networks: Networks, latent: Array, actions: Array) -> Array:
    """Return the two action value estimates, stacked on a new first axis."""
    outputs = [
        _apply_mlp(networks[name], latent, actions)[..., 0] for name in ("value 1", "value 2")
    ]
    return _VALUE_SCALE * jnp.stack(outputs)


@jax.jit
def run_rollout(networks: Networks, observation: Array, actions: Array, discount: float) -> Array:
    """Return the discounted returns, shape (n,), of `actions`, shape (n, H, d), in the model.

    Also return the final latent states and their weights, which are the cumulative discount times
    the predicted probability of nontermination.
    """
    latent = jnp.broadcast_to(
        _encode_observations(networks, observation), (len(actions), _LATENT_SIZE)
    )
    returns, weight = 0.0, 1.0
    for action in actions.swapaxes(0, 1):
        reward, nonterminal_logit = _apply_mlp(networks["outcome"], latent, action).T
        returns, weight = (
            returns + weight * reward,
            weight * discount * jax.nn.sigmoid(nonterminal_logit),
        )
        latent = _predict_next_latent(networks, latent, action)
    return returns, (latent, weight)


@jax.jit
def compute_terminal_value(networks: Networks, latent: Array, weight: Array) -> Array:
    """Return `weight` times the policy's value at each latent state, shape (n,)."""
    return weight * _predict_values(networks, latent, _apply_policy(networks, latent)).mean(axis=0)


@jax.jit
def propose_actions(networks: Networks, observation: Array, noise: Array) -> Array:
    """Return the actions, shape (n, H, d), of policy rollouts with `noise` of the same shape."""
    latent, actions = (
        jnp.broadcast_to(_encode_observations(networks, observation), (len(noise), _LATENT_SIZE)),
        [],
    )
    for step_noise in noise.swapaxes(0, 1):
        actions.append(_apply_policy(networks, latent, step_noise))
        latent = _predict_next_latent(networks, latent, actions[-1])
    return jnp.stack(actions, axis=1)


def _compute_loss(
    networks: Networks, target_networks: Networks, batch: Batch, discount: float
) -> Array:
    """Return the sum of the consistency, reward, termination, TD and policy losses."""
    frozen_networks = jax.lax.stop_gradient(networks)
    target_latents = _encode_observations(target_networks, batch.next_observations)
    next_values = _predict_values(
        target_networks, target_latents, _apply_policy(frozen_networks, target_latents)
    ).min(axis=0)
    td_targets = batch.rewards + discount * batch.is_nonterminal * next_values

    trajectory = [_encode_observations(networks, batch.observations[0])]
    for action in batch.actions:
        trajectory.append(_predict_next_latent(networks, trajectory[-1], action))
    latents, next_latents = jnp.stack(trajectory[:-1]), jnp.stack(trajectory[1:])
    outcomes = _apply_mlp(networks["outcome"], latents, batch.actions)
    step_losses = (
        _CONSISTENCY_WEIGHT * ((next_latents - target_latents) ** 2).mean(axis=-1)
        + (outcomes[..., 0] - batch.rewards) ** 2
        + optax.sigmoid_binary_cross_entropy(outcomes[..., 1], batch.is_nonterminal)
        + optax.huber_loss(_predict_values(networks, latents, batch.actions), td_targets).mean(
            axis=0
        )
    )
    model_loss = (step_losses * batch.weights * _LOSS_DECAY ** jnp.arange(HORIZON)[:, None]).mean()
    # The policy maximizes the value. That term has no gradient for any other network.
    initial_latents = jax.lax.stop_gradient(latents[0])
    return (
        model_loss
        - _predict_values(
            frozen_networks, initial_latents, _apply_policy(networks, initial_latents)
        ).mean()
        / _VALUE_SCALE
    )


@jax.jit
def update_learner(learner: Learner, batch: Batch, discount: float) -> Learner:
    """Take one gradient step on `batch`, and update the target networks."""
    gradients = jax.grad(_compute_loss)(learner.networks, learner.target_networks, batch, discount)
    updates, optimizer_state = _OPTIMIZER.update(gradients, learner.optimizer_state)
    networks = optax.apply_updates(learner.networks, updates)
    return Learner(
        networks,
        optax.incremental_update(networks, learner.target_networks, _TARGET_UPDATE_RATE),
        optimizer_state,
    )
