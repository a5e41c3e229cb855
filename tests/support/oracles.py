"""Slow, direct reference implementations that share no code with the package.

For MDPs, S, A, Q and C are the numbers of states, actions, situations and intents. For hidden
Markov models, H, K and n are the numbers of hypotheses, hidden states and events.
"""

import itertools
from collections import defaultdict

import numpy as np
from scipy import linalg, optimize, special

from playalike import Semantics, World


def draw_problem(seed, states=5, action_count=3, clock="step", episodic=False, discount=0.9):
    """Return a small sparse `World`, its `Semantics`, and two (S, A) policies with some zeros."""
    rng = np.random.default_rng(seed)

    def draw_distributions(*shape):
        weights = rng.random(shape) * (rng.random(shape) < 0.6)
        np.put_along_axis(weights, rng.integers(shape[-1], size=(*shape[:-1], 1)), 0.5, axis=-1)
        return weights / weights.sum(axis=-1, keepdims=True)

    transitions = draw_distributions(states, action_count, states)
    is_terminal = np.zeros(states, bool)
    if episodic:
        is_terminal[-1] = True
        transitions = 0.9 * transitions + 0.1 * is_terminal
    rewards = rng.normal(size=(states, action_count))
    world = World(transitions, rewards, draw_distributions(states), discount, is_terminal)
    semantics = Semantics(rng.integers(2, size=states), rng.integers(2, size=rewards.shape), clock)
    return (
        world,
        semantics,
        draw_distributions(states, action_count),
        draw_distributions(states, action_count),
    )


def densify_transitions(world):
    """Return the transition probabilities as a dense (S, A, S) array."""
    return world.transitions.toarray().reshape(world.n_states, world.n_actions, world.n_states)


def compute_value(world, policy):
    chain = np.einsum("sa,sat->st", policy, densify_transitions(world))
    rewards = (policy * world.rewards).sum(axis=1)
    return world.start @ np.linalg.solve(np.eye(world.n_states) - world.discount * chain, rewards)


def enumerate_paths(world, semantics, policy, horizon, start=None):
    """Return {path: probability} for up to `horizon` events, by enumeration over dense matrices.

    A path alternates observations, which are (situation, is_terminal) pairs, and intents. On the
    event clock, a step that keeps the observation is silent, and a path that has no further event
    ends with "never". `start`, shape (S,), replaces `world.start`.
    """
    state_count, transitions = world.n_states, densify_transitions(world)
    observations = [
        (int(q), bool(is_terminal))
        for q, is_terminal in zip(semantics.situation, world.terminal, strict=True)
    ]
    intent = np.broadcast_to(semantics.intent, policy.shape)
    operators = defaultdict(lambda: np.zeros((state_count, state_count)))
    silent_operator = np.zeros((state_count, state_count))
    for s, a, t in np.argwhere(transitions):
        is_silent = semantics.clock == "event" and observations[s] == observations[t]
        (silent_operator if is_silent else operators[intent[s, a], observations[t]])[s, t] += (
            policy[s, a] * transitions[s, a, t]
        )
    silent_closure = np.eye(state_count)
    for _ in range(22):  # I + N + ... + N^(2^22 - 1), by doubling
        silent_closure, silent_operator = (
            silent_closure + silent_closure @ silent_operator,
            silent_operator @ silent_operator,
        )

    distribution = {}

    def extend_path(path, vector, event_count):
        if vector.sum() == 0:
            return
        if event_count == horizon or path[-1][1]:
            distribution[path] = vector.sum()
            return
        distribution[*path, "never"] = (vector @ silent_operator).sum()
        for (c, q), operator in operators.items():
            extend_path((*path, c, q), vector @ silent_closure @ operator, event_count + 1)

    start = world.start if start is None else start
    for q in set(observations):
        extend_path((q,), start * [observation == q for observation in observations], 0)
    return distribution


def compute_drift(world, semantics, source, policy, horizon, start=None):
    """Return the total variation between the path distributions of `source` and `policy`."""
    source_paths, policy_paths = (
        enumerate_paths(world, semantics, p, horizon, start) for p in (source, policy)
    )
    return (
        sum(
            abs(source_paths.get(path, 0) - policy_paths.get(path, 0))
            for path in {*source_paths, *policy_paths}
        )
        / 2
    )


def compute_signatures(world, semantics):
    """Return the signatures D_s = P(intent, next situation | s, action), shape (S, C·Q, A)."""
    intent_count, situation_count = len(semantics.intent_labels), len(semantics.situation_labels)
    intent_one_hot = np.eye(intent_count)[np.broadcast_to(semantics.intent, world.rewards.shape)]
    next_situation = densify_transitions(world) @ np.eye(situation_count)[semantics.situation]
    return np.einsum("sac,saq->scqa", intent_one_hot, next_situation).reshape(
        world.n_states, -1, world.n_actions
    )


def maximize_with_highs(objective, **constraints):
    """Return the maximum of `objective @ x` at HiGHS's tightest tolerances, or None on failure."""
    tolerances = {"primal_feasibility_tolerance": 1e-10, "dual_feasibility_tolerance": 1e-10}
    scale = np.abs(objective).max() or 1
    result = optimize.linprog(-np.asarray(objective) / scale, **constraints, options=tolerances)
    return -result.fun * scale if result.status == 0 else None


def solve_fiber_program(world, semantics, kernel, zeta=0.0, alternative_worlds=()):
    """Return the optimal value within the fibers, by one linear program over occupancies.

    In `world` and in each of `alternative_worlds`, every state's signature must be within total
    variation `zeta` of its situation's row of `kernel`, shape (Q, C, Q).
    """
    is_nonterminal, (state_count, action_count) = ~world.terminal, world.rewards.shape
    state_sums = np.kron(np.eye(state_count), np.ones(action_count))
    flow = (state_sums - world.discount * world.transitions.toarray().T)[is_nonterminal]
    target_signatures = np.reshape(kernel, (len(kernel), -1))[semantics.situation]
    residuals = [
        compute_signatures(model, semantics) - target_signatures[..., None]
        for model in (world, *alternative_worlds)
    ]
    residual_matrix = np.vstack([linalg.block_diag(*residual) for residual in residuals])
    bounds = [(0, None if is_allowed else 0) for is_allowed in world.allowed.ravel()]
    if zeta == 0:
        right_hand_side = np.append(world.start[is_nonterminal], np.zeros(len(residual_matrix)))
        return maximize_with_highs(
            world.rewards.ravel(),
            A_eq=np.vstack([flow, residual_matrix]),
            b_eq=right_hand_side,
            bounds=bounds,
        )
    slack_count = len(residual_matrix)
    slack_sums = np.kron(np.eye(state_count * len(residuals)), np.ones(target_signatures.shape[1]))
    inequalities = np.block(
        [
            [residual_matrix, -np.eye(slack_count)],
            [-zeta * np.vstack([state_sums] * len(residuals)), slack_sums],
        ]
    )
    return maximize_with_highs(
        np.append(world.rewards, np.zeros(slack_count)),
        A_eq=np.hstack([flow, np.zeros((len(flow), slack_count))]),
        b_eq=world.start[is_nonterminal],
        A_ub=inequalities,
        b_ub=np.zeros(len(inequalities)),
        bounds=bounds + [(0, None)] * slack_count,
    )


def compute_min_zeta(columns, target):
    """Return the minimum total variation between `target` and a convex combination of `columns`."""
    row_count, action_count = columns.shape
    return -maximize_with_highs(
        np.append(np.zeros(action_count), -np.ones(row_count)),
        A_ub=np.hstack([columns, -np.eye(row_count)]),
        b_ub=target,
        A_eq=[np.append(np.ones(action_count), np.zeros(row_count))],
        b_eq=[1],
    )


def draw_kernel_problem(seed, kind="plain", episodic=False, discount=0.9):
    """Return a `World`, its `Semantics`, a feasible (Q, C, Q) kernel, and a policy that induces it.

    Each intent has several actions (variants), whose next-situation distributions are zero-mean
    perturbations of the kernel's. `kind` is "plain", "degenerate", "badly scaled", "rank deficient"
    or "nearly singular".
    """
    rng = np.random.default_rng(seed)
    situation_count, intent_count, variant_count = (
        rng.integers(1, 4),
        rng.integers(1, 4),
        rng.integers(2, 7),
    )
    situation = np.repeat(np.arange(situation_count), rng.integers(1, 4, situation_count))
    if episodic:
        situation, situation_count = np.append(situation, situation_count), situation_count + 1
    shape = (len(situation), intent_count, variant_count)

    def draw_distributions(*size, is_quantized=kind == "degenerate"):
        weights = rng.integers(3, size=size) * 1.0 if is_quantized else rng.random(size)
        if kind == "badly scaled":
            weights *= 10.0 ** -rng.integers(6 if len(size) == 4 else 2, size=size)
        weights[..., -1] += (weights.sum(axis=-1) == 0) + 0.2 * episodic * (
            size[-1] == situation_count
        )
        return weights / weights.sum(axis=-1, keepdims=True)

    intent_probabilities, next_situation, variant_probabilities = (
        draw_distributions(situation_count, intent_count),
        draw_distributions(situation_count, intent_count, situation_count),
        draw_distributions(*shape),
    )
    perturbation = draw_distributions(*shape, situation_count)
    if kind in ("rank deficient", "nearly singular"):
        perturbation = draw_distributions(*shape, 2) @ perturbation[:, :, :2]
        perturbation[:, :, -1] = perturbation[:, :, 0]
    if kind == "nearly singular":
        perturbation += 10.0 ** -rng.integers(5, 15) * (
            draw_distributions(*shape, situation_count) - perturbation
        )
    mean_outcomes = next_situation[situation][:, :, None]
    perturbation = normalize_rows(perturbation * (mean_outcomes > 0) + 1e-300 * mean_outcomes)
    perturbation -= np.einsum("scw,scwq->scq", variant_probabilities, perturbation)[:, :, None]
    shrink_factor = (-perturbation / np.maximum(mean_outcomes, 1e-300)).max(
        axis=(2, 3), keepdims=True
    )
    outcomes = (mean_outcomes + perturbation / shrink_factor.clip(min=1)).clip(min=0)
    state_given_situation = rng.random((*shape, len(situation)))
    state_given_situation /= (state_given_situation @ np.eye(situation_count)[situation])[
        ..., situation
    ]
    rewards = rng.integers(2, size=shape) if kind == "degenerate" else rng.normal(size=shape)
    if kind == "badly scaled":
        rewards = rewards * 10.0 ** (rng.integers(-9, 9) - rng.integers(4, size=shape))
    state_count = len(situation)
    world = World(
        (outcomes[..., situation] * state_given_situation).reshape(state_count, -1, state_count),
        rewards.reshape(state_count, -1),
        np.full(state_count, 1 / state_count),
        discount,
        episodic & (situation == situation_count - 1),
    )
    semantics = Semantics(situation, np.repeat(np.arange(intent_count), variant_count))
    source = (intent_probabilities[situation][..., None] * variant_probabilities).reshape(
        state_count, -1
    )
    return world, semantics, intent_probabilities[..., None] * next_situation, source


def normalize_rows(weights):
    return weights / weights.sum(axis=-1, keepdims=True)


def compute_waits(world, semantics, policy):
    """Return the (S,) expected number of steps until the next event."""
    observations = semantics.situation * 2 + world.terminal
    silent_chain = np.einsum("sa,sat->st", policy, densify_transitions(world)) * (
        observations[:, None] == observations
    )
    return np.linalg.solve(np.eye(len(observations)) - silent_chain, ~world.terminal * 1.0)


def refine_labels(transitions, labels):
    """Return the coarsest bisimulation that refines `labels`, by naive partition refinement.

    Each round splits states by their exact probabilities of entering each block. `transitions` has
    shape (S, A, S).
    """
    while True:
        keys = [
            (
                label,
                *(
                    sum(p for p, next_label in zip(row, labels, strict=True) if next_label == block)
                    for row in rows
                    for block in sorted(set(labels))
                ),
            )
            for label, rows in zip(labels, transitions, strict=True)
        ]
        block_indices = {key: index for index, key in enumerate(dict.fromkeys(keys))}
        if len(block_indices) == len(set(labels)):
            return [block_indices[key] for key in keys]
        labels = [block_indices[key] for key in keys]


def draw_catalog(rng, hypotheses=2, states=3, symbols=4, sharpness=1.0, zeros=0.0):
    """Return random start (H, K), transition (H, K, K) and emission (H, K, symbols) arrays.

    Logits are uniform in [-sharpness, 0], so a `sharpness` in the hundreds spans the float64 range.
    `zeros` is the probability that an entry is exactly 0.
    """

    def draw_distributions(*shape):
        logits = np.where(rng.random(shape) < zeros, -np.inf, -sharpness * rng.random(shape))
        np.put_along_axis(logits, rng.integers(shape[-1], size=(*shape[:-1], 1)), 0, axis=-1)
        return special.softmax(logits, axis=-1)

    shape = (hypotheses, states)
    return (
        draw_distributions(*shape),
        draw_distributions(*shape, states),
        draw_distributions(*shape, symbols),
    )


def compute_log(probabilities):
    with np.errstate(divide="ignore"):
        return np.log(probabilities)


def compute_log_emissions(emission, symbols):
    """Return the (n, H, K) log-probabilities of `symbols`, shape (n,)."""
    return np.moveaxis(compute_log(emission), 2, 0)[symbols]


def compute_log_likelihood(start, transition, log_emissions, boundary=1.0):
    """Return the (H,) log-likelihoods of (n, H, K) `log_emissions`, by a log-space forward pass.

    `boundary` weights the hidden state after the last event.
    """
    log_forward = compute_log(start)
    for row in log_emissions:
        log_forward = np.logaddexp.reduce(
            (log_forward + row)[:, :, None] + compute_log(transition), axis=1
        )
    return np.logaddexp.reduce(log_forward + compute_log(boundary), axis=1)


def enumerate_hidden_paths(start, transition, log_emissions):
    """Return one hypothesis's (K^n, n) hidden paths, their posterior, and the log-likelihood."""
    paths = np.array(list(itertools.product(range(len(start)), repeat=len(log_emissions))))
    log_joint = compute_log(start)[paths[:, 0]] + compute_log(transition)[
        paths[:, :-1], paths[:, 1:]
    ].sum(axis=1)
    log_joint += log_emissions[np.arange(len(log_emissions)), paths].sum(axis=1)
    log_evidence = np.logaddexp.reduce(log_joint)
    return (
        paths,
        np.exp(log_joint - log_evidence) if log_evidence > -np.inf else np.zeros(len(paths)),
        log_evidence,
    )
