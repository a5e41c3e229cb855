from fractions import Fraction
from unittest import mock

import numpy as np
import oracles
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

from playalike import refine


@settings(max_examples=300, deadline=None, derandomize=True)
@given(st.integers(0, 2**32), st.integers(1, 6), st.integers(1, 4), st.integers(1, 3))
def test_refine_matches_exact_oracle_and_is_permutation_invariant(
    seed, class_count, copy_count, action_count
):
    rng, state_count = np.random.default_rng(seed), class_count * copy_count
    state_class, counts = (
        np.arange(state_count) % class_count,
        np.zeros((state_count, action_count, state_count), int),
    )
    target_classes = rng.integers(class_count, size=(class_count, action_count, 2)).repeat(
        [3, 7], axis=2
    )
    for state, action in np.ndindex(state_count, action_count):
        targets = target_classes[state_class[state], action] + class_count * rng.integers(
            copy_count, size=10
        )
        np.add.at(counts[state, action], targets, 1)
    if seed % 2:
        counts[0, 0] = np.roll(counts[0, 0], 1)
    labels = rng.integers(2, size=class_count)[state_class]
    exact_transitions = [[[Fraction(int(n), 10) for n in row] for row in rows] for rows in counts]
    refinement = refine(counts * 0.1, labels)
    with mock.patch("playalike.core.partition_refinement._MAX_PROJECTION_ROUNDS", 0):
        assert refine(counts * 0.1, labels).blocks.tolist() == refinement.blocks.tolist()
    assert refinement.blocks.tolist() == oracles.refine_labels(exact_transitions, labels.tolist())
    assert refinement.defect < 1e-14

    permutation = rng.permutation(state_count)
    permuted_blocks = refine(
        0.1 * counts[permutation][..., permutation], labels[permutation]
    ).blocks
    assert (
        len(set(zip(permuted_blocks, refinement.blocks[permutation], strict=True)))
        == refinement.n_blocks
    )
    assert permuted_blocks.max() + 1 == refinement.n_blocks


def test_refine_propagates_splits_to_predecessors():
    assert refine(np.eye(4)[[0, 2, 3, 3]][:, None], [0, 0, 0, 1]).blocks.tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(("noise", "blocks"), [(1e-12, 3), (1e-6, 4)])
def test_refine_tolerates_rounding_error_and_reports_defect(noise, blocks):
    rows = [[0, 0, 0.1 + 0.2 + noise, 0.7 - noise], [0, 0, 0.3, 0.7], [0, 0, 1, 0], [0, 0, 0, 0]]
    refinement = refine(np.array(rows)[:, None], ["a", "a", "b", "c"])
    assert refinement.n_blocks == blocks
    assert refinement.defect == pytest.approx(noise if blocks == 3 else 0, rel=1e-3, abs=1e-15)


@pytest.mark.parametrize("tolerance", [0, 1e-9, 1e-4, 0.1])
def test_refine_recovers_planted_blocks_with_noise_below_tolerance(tolerance):
    rng, state_count = np.random.default_rng(0), 6_000
    block, next_blocks = np.arange(state_count) % 300, rng.integers(300, size=(300, 2))
    targets = next_blocks[block] + 300 * rng.integers(20, size=(state_count, 2))
    probabilities = [0.25, 0.75] + tolerance / 2 * rng.random((state_count, 1)) * [1, -1]
    rows = sparse.csr_array(
        (probabilities.ravel(), targets.ravel(), 2 * np.arange(state_count + 1)),
        (state_count, state_count),
    )
    refinement = refine(rows, block % 2, tolerance)
    block_counts = np.eye(300)[next_blocks[:, 0]] + 3 * np.eye(300)[next_blocks[:, 1]]
    assert (
        refinement.blocks.tolist()
        == 20 * refine(block_counts[:, None] / 4, block[:300] % 2).blocks.tolist()
    )
    assert refinement.defect <= tolerance


def test_refine_separates_all_states_of_long_chain():
    state_count = 200_000
    chain = sparse.csr_array(
        (
            np.ones(state_count),
            np.minimum(np.arange(state_count) + 1, state_count - 1),
            np.arange(state_count + 1),
        )
    )
    assert refine(chain, np.arange(state_count) == state_count - 1).n_blocks == state_count


def test_refine_rejects_invalid_arguments():
    with pytest.raises(ValueError, match="labels has 1 entries"):
        refine(np.eye(2)[:, None], [0])
    with pytest.raises(ValueError, match="state 0, action 0 sums to 2"):
        refine(2 * np.eye(2)[:, None], [0, 0])
