"""Small POMDPs, and their history distributions computed by enumeration.

S, A and O are the numbers of hidden states, actions and reports (observations).
"""

import itertools

import numpy as np
import polars as pl

from playalike import Instrument

# The sensor's 8 hidden states: a target bit, a sign that flips the display, and a nuisance bit.
BIT, SIGN, NUISANCE = np.array(list(itertools.product((0, 1), repeat=3))).T
DISPLAY = BIT ^ SIGN
STYLE = {
    "columns": {"episode": "run", "state": "seen", "action": "did", "reward": "paid"},
    "style": {"situation": [], "intent": []},
}


def draw_instrument(rng, state_count=3, action_count=2, report_count=2, concentration=0.5):
    """Return a random `Instrument` whose rows are Dirichlet draws with `concentration`."""
    joint = rng.dirichlet(
        np.full(report_count * state_count, concentration), (state_count, action_count)
    )
    return Instrument(
        joint.reshape(state_count, action_count, report_count, state_count),
        rng.dirichlet(np.ones(state_count)),
    )


def densify_instrument(instrument):
    """Return P(report, next state | state, action) as a dense (S, A, O, S) array."""
    state_count = len(instrument.states)
    return instrument.joint.toarray().reshape(state_count, len(instrument.actions), -1, state_count)


def enumerate_histories(instrument, labels, horizon, policy):
    """Return {(label sequence, history): probability} over `horizon` steps.

    A history is a tuple of (action, report) pairs, and `policy` maps it to (A,) probabilities.
    `labels`, shape (S,), gives the label of each hidden state.
    """
    joint, distribution = densify_instrument(instrument), {}
    paths = [((state,), (), probability) for state, probability in enumerate(instrument.start)]
    for _ in range(horizon):
        paths = [
            (
                (*states, t),
                (*history, (a, o)),
                probability * policy(history)[a] * joint[states[-1], a, o, t],
            )
            for states, history, probability in paths
            for a, o, t in np.ndindex(joint.shape[1:])
        ]
    for states, history, probability in paths:
        key = tuple(labels[state] for state in states), history
        distribution[key] = distribution.get(key, 0) + probability
    return distribution


def follow_last_report(history):
    """Return a policy row that gives probability 0.8 to the action equal to the last report."""
    return np.roll([0.8, 0.2], history[-1][1] if history else 0)


def compute_total_variation(first, second):
    return sum(abs(first.get(key, 0) - second.get(key, 0)) for key in first | second) / 2


def simulate_logs(instrument, episode_count, episode_length, rng):
    """Return logs of a behavior policy that repeats the last report with probability 0.7."""
    joint, frames = densify_instrument(instrument), []
    state = rng.choice(len(joint), episode_count, p=instrument.start)
    report = np.zeros(episode_count, int)
    for _ in range(episode_length):
        action = (report + (rng.random(episode_count) < 0.3)) % 2
        frames.append(
            pl.DataFrame({"run": np.arange(episode_count), "seen": report, "did": action})
        )
        cdf = joint[state, action].reshape(episode_count, -1).cumsum(axis=1)
        report, state = np.divmod((cdf < rng.random((episode_count, 1))).sum(axis=1), len(joint))
    return pl.concat(frames).with_columns(paid=0)
