"""Benchmark jobs for the public entry points, which `everything.py` runs.

Each value in `JOBS` takes a scale factor, 1 or 10, and returns the callable to time.
"""

from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
from scipy import sparse

import playalike as pa
from playalike import slalom

rng = np.random.default_rng(0)


def draw_distributions(*shape):
    return rng.dirichlet(np.ones(shape[-1]), shape[:-1])


def draw_problem(scale, state_count=500):
    """Return a `World` with 8 actions and 8 successors, its `Semantics`, and a source policy."""
    state_count *= scale
    coordinates = (
        np.repeat(np.arange(8 * state_count), 8),
        rng.integers(state_count, size=64 * state_count),
    )
    transitions = sparse.csr_array(
        (draw_distributions(8 * state_count, 8).ravel(), coordinates),
        (8 * state_count, state_count),
    )
    world = pa.World(
        transitions, rng.random((state_count, 8)), draw_distributions(state_count), 0.9
    )
    return (
        world,
        pa.Semantics(np.arange(state_count) % 2, np.arange(8) % 2),
        draw_distributions(state_count, 8),
    )


def draw_kernel_problem(scale):
    world, semantics, source = draw_problem(scale)
    return world, semantics, pa.kernel_of(world, semantics, source)


def draw_hmm_problem(scale):
    """Return the start, transition and emission arrays of 4 HMMs, and a symbol sequence."""
    return (
        draw_distributions(4, 8),
        draw_distributions(4, 8, 8),
        draw_distributions(4, 8, 6),
        rng.integers(6, size=50_000 * scale),
    )


def write_pomdp(scale):
    """Write a POMDP whose states form a ring and have distinct emissions, and return its path."""
    state_count, path = 30 * scale, Path("ring.pomdp")
    lines = [
        "discount: 0.9",
        "values: reward",
        f"states: {state_count}",
        "actions: 2",
        "observations: 4",
    ]
    for state, emission in enumerate(draw_distributions(state_count, 4)):
        lines += [f"T: {a} : {state} : {(state + 1 + a) % state_count} 1" for a in range(2)]
        lines += [f"O: * : {state} : {o} {probability}" for o, probability in enumerate(emission)]
    path.write_text("\n".join(lines))
    return path


def draw_solved_problem(scale):
    arguments = draw_kernel_problem(scale)
    return *arguments, pa.solve_fiber(*arguments, zeta=0.9)


def repeat_call(count, call):
    return lambda: [call() for _ in range(count)]


def make_revision_job(scale):
    tree = pa.EvidenceTree(*draw_hmm_problem(scale))
    return repeat_call(100, lambda: (tree.revise(rng.integers(1000), 0), tree.log_likelihood()))


def make_action_job(scale):
    agent = pa.load(Path(__file__).parents[1] / "tests/stored/folder-3")
    return repeat_call(100_000 * scale, partial(agent.act, {"speed": 0.5, "seat": "a"}))


def make_planning_job(scale):
    planner = pa.TensorPlanner(lambda _, u: -(u**2).sum((1, 2)), [-1, -1], [1, 1], 30, 512 * scale)
    return repeat_call(100, partial(planner.plan, None))


def make_ledger_job(scale):
    ledger = pa.Ledger(f"ledger-{scale}.sqlite")

    def record_test():
        entry = ledger.begin("candidate", 1000 * scale)
        ledger.record(entry.number, entry.seeds, np.zeros(1000 * scale))

    return record_test


def draw_probe_data(scale):
    """Return noisy 10-dimensional memory vectors, and the binary cues that they encode."""
    cues = rng.choice([-1, 1], 500 * scale)
    return cues[:, None] + rng.normal(size=(len(cues), 10)), cues


def sample_transitions(world, step_count):
    """Return (step_count, 3) rows of a random state, a random action and their first successor."""
    state_actions, transitions = (
        rng.integers(world.rewards.size, size=step_count),
        world.transitions,
    )
    return np.column_stack(
        [*np.divmod(state_actions, 8), transitions.indices[transitions.indptr[state_actions]]]
    )


JOBS = {
    "World": lambda scale: partial(
        pa.World, (world := draw_problem(scale)[0]).transitions, world.rewards, world.start
    ),
    "measure_drift": lambda scale: partial(
        pa.measure_drift, *draw_problem(scale), draw_distributions(500 * scale, 8), paths=2000
    ),
    "improve": lambda scale: partial(pa.improve, *draw_problem(scale, 50)),
    "frontier": lambda scale: partial(
        pa.frontier, *draw_problem(scale, 50), [0.05], methods=["piKL", "mixing"]
    ),
    "solve_fiber": lambda scale: partial(pa.solve_fiber, *draw_kernel_problem(scale), zeta=0.9),
    "solve_unconstrained": lambda scale: partial(pa.solve_unconstrained, draw_problem(scale)[0]),
    "check_fiber": lambda scale: partial(pa.check_fiber, *draw_solved_problem(scale)),
    "kernel_of": lambda scale: partial(pa.kernel_of, *draw_problem(scale)),
    "nullspace_step": lambda scale: partial(pa.nullspace_step, *draw_problem(scale)),
    "optimality": lambda scale: partial(pa.optimality, *draw_problem(scale)),
    "headroom": lambda scale: partial(pa.headroom, *draw_problem(scale, 50)),
    "plausible_worlds": lambda scale: partial(
        pa.plausible_worlds,
        [world := draw_problem(1)[0], world],
        sample_transitions(world, 10_000 * scale),
    ),
    "log_likelihood": lambda scale: partial(pa.log_likelihood, *draw_hmm_problem(scale)),
    "filtered": lambda scale: partial(pa.filtered, *draw_hmm_problem(scale)),
    "smoothed": lambda scale: partial(pa.smoothed, *draw_hmm_problem(scale)),
    "baum_welch": lambda scale: partial(
        pa.baum_welch, draw_hmm_problem(scale)[3][::10].reshape(-1, 100), 3
    ),
    "EvidenceTree": lambda scale: partial(pa.EvidenceTree, *draw_hmm_problem(scale)),
    "EvidenceTree.revise, 100 times": make_revision_job,
    "estimate_delay": lambda scale: partial(
        pa.estimate_delay, *rng.choice([-1, 1], (2, 10**4 * scale)), 30
    ),
    "read_pomdp": lambda scale: partial(pa.read_pomdp, write_pomdp(scale)),
    "refine": lambda scale: partial(
        pa.refine, draw_problem(scale)[0].transitions, np.arange(500 * scale) % 2
    ),
    "quotient": lambda scale: partial(
        pa.quotient, pa.read_pomdp(write_pomdp(scale)), np.arange(30 * scale)
    ),
    "PSR.from_instrument": lambda scale: partial(
        pa.PSR.from_instrument, pa.read_pomdp(write_pomdp(scale))
    ),
    "CorrectionMemory": lambda scale: partial(
        pa.CorrectionMemory, rng.integers(2, size=1000 * scale), rng.random((6, 1000 * scale)) < 0.5
    ),
    "report_sufficiency": lambda scale: partial(
        pa.report_sufficiency,
        draw_distributions(4, 100 * scale),
        draw_distributions(100 * scale, 9),
    ),
    "MemoryContract.solve": lambda scale: pa.MemoryContract.masked_identity(5 + scale // 3).solve,
    "probe_memory": lambda scale: partial(pa.probe_memory, *draw_probe_data(scale)),
    "TensorGraph.coverage": lambda scale: partial(
        pa.TensorGraph.on_grid(0, 1, 30 * scale).coverage, 0, 0.5
    ),
    "TensorPlanner.plan, 100 times": make_planning_job,
    "improve_skills": lambda scale: partial(
        pa.improve_skills,
        slalom.GAME,
        slalom.WEAVER,
        regions=2 * scale,
        runs=20_000 * scale,
        horizon=2,
    ),
    "TDMTP.train": lambda scale: (
        lambda: pa.TDMTP(gymnasium.make("Pendulum-v1"), 50 * scale).train()
    ),
    "Agent.act, 100,000 times": make_action_job,
    "promotion_test": lambda scale: partial(pa.promotion_test, np.zeros(10_000 * scale)),
    "Ledger": make_ledger_job,
}
