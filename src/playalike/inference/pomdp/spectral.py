"""Spectral learning of a PSR, from the singular value decomposition of an empirical Hankel matrix.

An event is an (action, report) pair. H[h, t] counts how often the history h of the last few events
was followed by the test t. Each occurrence has an importance weight: the inverse probability of t's
actions under the behavior policy. H[a, o] is the same with the event (a, o) between h and t.
With H ≈ U S Vᵀ, the operators are M[a, o] = S⁻¹ Uᵀ H[a, o] V (Boots, Siddiqi and Gordon, 2011).
"""

from collections.abc import Iterator

import numpy as np
from scipy import sparse

from playalike.core.arrays import (
    Floats,
    Ints,
    Mask,
    Sparse,
    compute_run_offsets,
    divide_or_zero,
    factorize_columns,
    freeze_array,
    scale_rows,
)
from playalike.core.errors import InputError
from playalike.data.dataset import TRUNCATED, Dataset
from playalike.inference.pomdp.alphabet import Alphabet
from playalike.inference.pomdp.psr import PSR, check_table_size

END_REPORT = "(end)"
_MAX_FEATURE_COUNT = 1_000
# A retained singular value exceeds this multiple of the noise level, which is the spectral norm of
# the difference between the Hankel matrices of two random halves of the data.
_MIN_SIGNAL_TO_NOISE = 1.25
_SPLIT_BLOCK_LENGTH = 50  # consecutive events that are assigned to the same half


def fit_spectral_psr(dataset: Dataset, rank: int | None, window: int) -> PSR:
    """Fit a PSR whose reports are the logged states. An episode starts with the action None.

    `window` is the maximum length of a history and of a test. If `rank` is None, it is estimated.
    """
    space = dataset.space
    action_count, report_count = len(space.actions) + 1, len(space.states) + 1
    event_codes, importance_weights, is_episode_start, is_terminal = _encode_events(dataset)
    episode_indices = np.cumsum(is_episode_start) - 1
    offsets = compute_run_offsets(is_episode_start)
    remaining_counts = np.bincount(episode_indices)[episode_indices] - offsets
    # An anchor is an event that starts a test. Near a truncation, the next tests are censored.
    anchors = np.flatnonzero(
        (remaining_counts > window)
        | is_terminal[np.cumsum(np.bincount(episode_indices)) - 1][episode_indices]
    )
    if not len(anchors):
        raise InputError(
            f"window is {window}, but no episode is terminated or has more than {window} steps; "
            "expected at least one such episode. Decrease window."
        )

    history_features = _build_feature_matrix(
        _iterate_windows(event_codes, np.ones(len(event_codes)), offsets, -1, window)
    )[anchors]
    test_features = _build_feature_matrix(
        _iterate_windows(event_codes, importance_weights, remaining_counts, 1, window)
    )
    shifted_test_features = scale_rows(
        test_features[np.minimum(anchors + 1, len(event_codes) - 1)], 1.0 * ~is_terminal[anchors]
    )
    empty_test_column = sparse.csr_array(np.ones((len(anchors), 1)))
    history_features = sparse.hstack(
        [sparse.csr_array(is_episode_start[anchors, None] * 1.0), history_features], format="csr"
    )
    current_tests, next_tests = (
        sparse.hstack([empty_test_column, features], format="csr")
        for features in (test_features[anchors], shifted_test_features)
    )
    # Columns of unit norm give every entry of the Hankel matrix about the same variance.
    history_features, test_scaling = (
        history_features @ _build_column_scaling(history_features),
        _build_column_scaling(current_tests),
    )
    current_tests, next_tests = current_tests @ test_scaling, next_tests @ test_scaling

    left_vectors, singular_values, right_vectors = np.linalg.svd(
        (history_features.T @ current_tests).toarray(), full_matrices=False
    )
    rank = _select_rank(rank, singular_values, history_features, current_tests)
    check_table_size(
        action_count * report_count * rank**2, "Decrease rank, or use fewer distinct states."
    )
    history_projection, test_projection = (
        left_vectors[:, :rank] / singular_values[:rank],
        right_vectors[:rank].T,
    )
    operators, weights = (
        np.zeros((action_count * report_count, rank, rank)),
        np.zeros((action_count * report_count, rank)),
    )
    order = np.argsort(event_codes[anchors], kind="stable")
    for rows in np.split(order, np.flatnonzero(np.diff(event_codes[anchors][order])) + 1):
        histories, event_code = (
            importance_weights[anchors[rows], None] * (history_features[rows] @ history_projection),
            event_codes[anchors[rows[0]]],
        )
        operators[event_code], weights[event_code] = (
            histories.T @ (next_tests[rows] @ test_projection),
            histories.sum(axis=0),
        )
    return PSR(
        freeze_array(current_tests[is_episode_start[anchors]].mean(axis=0) @ test_projection),
        freeze_array(operators.reshape(action_count, report_count, rank, rank)),
        freeze_array(weights.reshape(action_count, report_count, rank)),
        Alphabet.from_names("action", [*space.actions.list_values(), None], action_count),
        Alphabet.from_names("report", [*space.states.list_values(), END_REPORT], report_count),
    )


def _encode_events(dataset: Dataset) -> tuple[Ints, Floats, Mask, Mask]:
    """Return each event's code and importance weight, and masks of initial and terminal events.

    The code is action * report_count + report. Truncated steps are dropped, and an initial event
    is inserted at the start of each episode and after each truncated step.
    """
    start_action, end_report = dataset.space.is_logged.shape[::-1]
    context_codes = factorize_columns(dataset.player, dataset.state)
    choice_codes = factorize_columns(context_codes, dataset.action)
    weights = np.bincount(context_codes)[context_codes] / np.bincount(choice_codes)[choice_codes]
    is_truncated = dataset.next_state == TRUNCATED
    start_rows = np.flatnonzero(dataset.is_episode_start | np.roll(is_truncated, 1))
    is_retained = np.insert(~is_truncated, start_rows, True)
    actions = np.insert(dataset.action.astype(np.int64), start_rows, start_action)[is_retained]
    reports = np.insert(dataset.next_state, start_rows, dataset.state[start_rows])[is_retained]
    weights = np.insert(weights, start_rows, 1)[is_retained]
    return (
        actions * (end_report + 1) + reports,
        weights,
        actions == start_action,
        reports == end_report,
    )


def _iterate_windows(
    event_codes: Ints, event_weights: Floats, available_counts: Ints, direction: int, window: int
) -> Iterator[tuple[Ints, Floats]]:
    """Yield the code and the weight of each event's window, for the lengths 1 to `window`.

    The window ends just before the event if `direction` is negative, and otherwise starts at it.
    Its weight is the product of its `event_weights`, or 0 if it is longer than `available_counts`.
    """
    window_codes, window_weights = np.zeros_like(event_codes), np.ones(len(event_codes))
    for length in range(1, window + 1):
        shift = length if direction < 0 else 1 - length
        is_complete = available_counts >= length
        window_codes = factorize_columns(
            window_codes * is_complete, (np.roll(event_codes, shift) + 1) * is_complete
        )
        window_weights = window_weights * np.roll(event_weights, shift) * is_complete
        yield window_codes, window_weights


def _build_feature_matrix(windows: Iterator[tuple[Ints, Floats]]) -> Sparse:
    """Return weighted indicators: a row for each event, and columns for the most common windows."""
    blocks = [
        sparse.csr_array((weights, codes, np.arange(len(codes) + 1))) for codes, weights in windows
    ]
    features = sparse.hstack(blocks, format="csr")
    features.eliminate_zeros()
    counts = np.bincount(features.indices, minlength=features.shape[1])
    return features[:, np.sort(np.argsort(-counts, kind="stable")[:_MAX_FEATURE_COUNT])]


def _build_column_scaling(matrix: Sparse) -> Sparse:
    """Return the diagonal matrix that scales each nonzero column of `matrix` to unit norm."""
    return sparse.diags_array(divide_or_zero(1, np.sqrt(matrix.power(2).sum(axis=0))))


def _select_rank(
    requested_rank: int | None,
    singular_values: Floats,
    history_features: Sparse,
    test_features: Sparse,
) -> int:
    """Validate `requested_rank` or, if it is None, count the singular values above the noise."""
    max_rank = int(np.count_nonzero(singular_values > 1e-10 * singular_values[0]))
    if requested_rank is not None:
        if requested_rank > max_rank:
            raise InputError(
                f"rank is {requested_rank}; expected at most {max_rank}, the numerical rank of "
                "the Hankel matrix of these logs. Decrease rank, or increase window."
            )
        return requested_rank
    block_signs = np.random.default_rng(0).choice(
        [-1.0, 1.0], history_features.shape[0] // _SPLIT_BLOCK_LENGTH + 1
    )
    noise_matrix = (
        scale_rows(
            history_features, block_signs.repeat(_SPLIT_BLOCK_LENGTH)[: history_features.shape[0]]
        ).T
        @ test_features
    )
    return max(
        1,
        int(
            np.count_nonzero(
                singular_values[:max_rank]
                > _MIN_SIGNAL_TO_NOISE * np.linalg.norm(noise_matrix.toarray(), 2)
            )
        ),
    )
