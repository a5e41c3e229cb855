"""A six-state example MDP of a duel, small enough to check by hand.

The situation (pressing, level or cornered) is observable. The fighter's balance
(steady or off balance) is hidden. Each step has one of two intents, attack or defend, with five
action variants each. The variants differ in reward, next situation and next balance.
"""

from dataclasses import dataclass

import numpy as np

from playalike.core import validation
from playalike.core.arrays import Floats
from playalike.tabular.mdp.semantics import Semantics
from playalike.tabular.mdp.world import World

_SITUATIONS, _INTENTS, _VARIANT_COUNT = ("cornered", "level", "pressing"), ("attack", "defend"), 5
_DISCOUNT = 0.9


@dataclass(frozen=True, eq=False)
class Arena:
    """A world and its semantics, with a full-support `source` whose kernel is exactly `kernel`."""

    world: World
    semantics: Semantics
    source: Floats
    kernel: Floats


def arena(seed: int = 0) -> Arena:
    """Generate a random `Arena` from `seed`. Its state values are in [0, 1]."""
    rng = np.random.default_rng(validation.validate_integer("seed", seed, 0))
    situation, is_steady = np.repeat(np.arange(3), 2), np.tile([1.0, 0.0], 3)
    intent_probabilities, kernel_transitions = (
        rng.dirichlet([6, 6], size=3),
        rng.dirichlet([6, 6, 6], size=(3, 2)),
    )
    variant_probabilities = rng.dirichlet(np.full(_VARIANT_COUNT, 4), size=(6, 2))

    # The variants differ in their next situations, but their mean under the source is the kernel.
    deviations = rng.dirichlet(np.ones(3), size=variant_probabilities.shape)
    deviations -= np.einsum("scw,scwq->scq", variant_probabilities, deviations)[:, :, None]
    mean_transitions = kernel_transitions[situation][:, :, None]
    situation_transitions = mean_transitions + 0.9 * deviations / (
        -deviations / mean_transitions
    ).max(axis=(2, 3), keepdims=True)
    steady_probability = rng.uniform(0.05, 0.95, (*variant_probabilities.shape, 1))
    balance_transitions = np.where(is_steady == 1, steady_probability, 1 - steady_probability)
    transitions = (situation_transitions[..., situation] * balance_transitions).reshape(6, -1, 6)

    state_rewards = 0.1 * situation + 0.2 * is_steady
    rewards = state_rewards[:, None] + 0.6 * rng.random((6, 2 * _VARIANT_COUNT))
    return Arena(
        World(transitions, (1 - _DISCOUNT) * rewards, np.full(6, 1 / 6), _DISCOUNT),
        Semantics(np.array(_SITUATIONS)[situation], np.repeat(_INTENTS, _VARIANT_COUNT)),
        (intent_probabilities[situation][..., None] * variant_probabilities).reshape(6, -1),
        intent_probabilities[..., None] * kernel_transitions,
    )
