"""Time `refine` against Storm's strong bisimulation on planted partitions, and on a line graph.

Each state-action pair has four successors. Probabilities are multiples of 1/8, so that Storm's sums
are exact. Storm's time excludes model construction; `refine` is timed from the input arrays.
"""

import argparse

import numpy as np
import stormpy
from fibers import time_call
from scipy import sparse
from stormpy import datastructures, models, transformations

import playalike

SUCCESSOR_COUNT = 4


def draw_planted_model(state_count, block_count, action_count, rng):
    """Return transitions and binary labels with a planted bisimulation of `block_count` blocks.

    States in one block have equal probabilities of entering each block, but random successors.
    """
    block = rng.permutation(state_count) % block_count
    members = np.argsort(block, kind="stable").reshape(block_count, -1)
    shape = (action_count, SUCCESSOR_COUNT)
    target_blocks = rng.integers(block_count, size=(block_count, *shape))[block]
    eighths = 1 + rng.multinomial(
        8 - SUCCESSOR_COUNT,
        np.full(SUCCESSOR_COUNT, 1 / SUCCESSOR_COUNT),
        (block_count, action_count),
    )
    targets = members[target_blocks, rng.integers(members.shape[1], size=target_blocks.shape)]
    rows = np.arange(state_count * action_count).repeat(SUCCESSOR_COUNT)
    transitions = sparse.csr_array(
        (eighths[block].ravel() / 8, (rows, targets.ravel())),
        (state_count * action_count, state_count),
    )
    return transitions, block % 2 == 0


def build_line_model(state_count):
    """Return a chain whose last state is labeled: naive refinement splits one state per round."""
    next_state = np.minimum(np.arange(state_count) + 1, state_count - 1)
    return sparse.csr_array(
        (np.ones(state_count), next_state, np.arange(state_count + 1))
    ), np.arange(state_count) == state_count - 1


def make_storm_job(transitions, is_marked):
    """Return a callable that runs Storm's bisimulation and returns its block count."""
    state_count, action_count = len(is_marked), transitions.shape[0] // len(is_marked)
    builder = datastructures.SparseMatrixBuilder[float](
        has_custom_row_grouping=action_count > 1, force_dimensions=False
    )
    row_groups = list(range(0, transitions.shape[0], action_count)) if action_count > 1 else []
    entries = transitions.tocoo()
    builder.add_next_values(
        entries.row.tolist(), entries.col.tolist(), entries.data.tolist(), row_groups
    )
    labels = models.StateLabeling(state_count)
    for name, state_indices in {"init": [0], "marked": np.flatnonzero(is_marked).tolist()}.items():
        labels.add_label(name)
        labels.set_states(name, datastructures.BitVector(state_count, state_indices))
    components = models.SparseModelComponents(builder.build(), labels)
    model = (models.SparseMdp if action_count > 1 else models.SparseDtmc)(components)
    formula = stormpy.parse_properties(f'P{"max" * (action_count > 1)}=? [X "marked"]')
    return lambda: transformations.perform_bisimulation(model, formula).nr_states


def compare_with_storm(name, model, run_count):
    playalike_seconds, block_count = time_call(lambda: playalike.refine(*model).n_blocks, (), 3)
    storm_seconds, storm_block_count = time_call(make_storm_job(*model), (), run_count)
    print(
        f"{name:<28} ours {playalike_seconds:6.3f} s, {block_count:,} blocks; "
        f"Storm {storm_seconds:7.3f} s, {storm_block_count:,} blocks; "
        f"ratio {storm_seconds / playalike_seconds:.1f}",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--states", type=int, default=1_000_000)
    state_count, rng = parser.parse_args().states, np.random.default_rng(0)
    compare_with_storm("chain, 1,000 blocks", draw_planted_model(state_count, 1_000, 1, rng), 3)
    compare_with_storm("chain, 100,000 blocks", draw_planted_model(state_count, 100_000, 1, rng), 1)
    compare_with_storm(
        "four actions, 1,000 blocks", draw_planted_model(state_count, 1_000, 4, rng), 1
    )
    seconds, block_count = time_call(
        lambda: playalike.refine(*build_line_model(state_count)).n_blocks, (), 2
    )
    print(f"A line of {state_count:,} states: {seconds:.2f} s, {block_count:,} blocks")
