"""Compare the value and the six-step drift of six policies in the arena.

Matching the source's intent probabilities, or its long-run frequencies, does not constrain the path
distribution. Only the fiber preserves it, and the fiber optimum still gains value. All metrics are
exact, and are means over 16 seeds. S and A are the numbers of states and actions.
"""

import numpy as np
from scipy import optimize

import playalike

SEED_COUNT, HORIZON, NULLSPACE_STEPS = 16, 6, 5


def build_flow_matrix(world):
    """Return the (S, S·A) Bellman flow matrix: outflow - discounted inflow = start probability."""
    outflow = np.kron(np.eye(world.n_states), np.ones(world.n_actions))
    return outflow - world.discount * world.transitions.toarray().T


def compute_occupancy(world, policy):
    """Return the discounted state-action occupancy of `policy`, shape (S·A,)."""
    chain = world.chain(policy).toarray()
    state_occupancy = np.linalg.solve(
        np.eye(world.n_states) - world.discount * chain.T, world.start
    )
    return (state_occupancy[:, None] * policy).ravel()


def solve_feature_matching(world, source, features):
    """Return the optimal policy whose occupancy matches that of `source` on (F, S·A) `features`."""
    targets = np.append(world.start, features @ compute_occupancy(world, source))
    constraints = np.vstack([build_flow_matrix(world), features])
    occupancy = optimize.linprog(-world.rewards.ravel(), A_eq=constraints, b_eq=targets).x.clip(
        min=0
    )
    occupancy = occupancy.reshape(source.shape)
    return occupancy / occupancy.sum(axis=1, keepdims=True)


def build_policies(game):
    world, semantics, source = game.world, game.semantics, game.source
    nullspace_policy = source
    for _ in range(NULLSPACE_STEPS):
        nullspace_policy = playalike.nullspace_step(world, semantics, nullspace_policy).policy
    state_features, situation_features = np.eye(world.n_states), np.eye(3)[semantics.situation].T
    intent_features = np.eye(2)[semantics.intent].T
    centered_intent = intent_features[0] - (source @ intent_features[0])[:, None]
    intent_constraints = np.kron(state_features, np.ones(world.n_actions)) * centered_intent.ravel()
    return {
        "the source": source,
        f"{NULLSPACE_STEPS} nullspace steps": nullspace_policy,
        "the fiber optimum": playalike.solve_fiber(world, semantics, game.kernel).policy,
        "matching intents only": solve_feature_matching(world, source, intent_constraints),
        "matching long-run frequencies only": solve_feature_matching(
            world, source, np.kron(situation_features, intent_features)
        ),
        "no constraint": playalike.solve_unconstrained(world).policy,
    }


if __name__ == "__main__":
    metrics = {}
    for seed in range(SEED_COUNT):
        game = playalike.arena(seed)
        for name, policy in build_policies(game).items():
            value = compute_occupancy(game.world, policy) @ game.world.rewards.ravel()
            drift = playalike.measure_drift(
                game.world, game.semantics, game.source, policy, HORIZON
            )
            metrics.setdefault(name, []).append((value, drift.estimate))
    print(f"{'':<36}{'value':>6}{'drift':>10}")
    for name, seed_metrics in metrics.items():
        value, drift = np.mean(seed_metrics, axis=0)
        print(f"{name:<36}{value:>6.3f}{drift:>10.2g}")
