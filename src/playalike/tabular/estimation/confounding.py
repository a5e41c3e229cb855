"""Confounding bias in the gain, from logged covariates that the state omits.

A covariate is an unused column, or the position of a measurement within its bin. If players take an
action mostly when a covariate is favorable, the action's value is overestimated, since an agent
cannot condition on the covariate. So each action's value is estimated again by standardization
(back-door adjustment), with the covariate's labels at their frequencies in the state.

In shapes, N is the number of steps, P of state-action pairs, and L of a covariate's labels.
"""

import numpy as np

from playalike.core.arrays import Floats, Ints, Mask, divide_or_zero, normalize_rows, sum_by_index
from playalike.core.parallel import map_in_threads
from playalike.data.dataset import Dataset
from playalike.evaluation.clone_check import Covariate
from playalike.tabular.estimation.advantages import compute_discounted_sums, compute_posterior_means
from playalike.tabular.estimation.model import Model
from playalike.tabular.mdp.values import compute_occupancy

# A (pair, label) with no steps violates positivity if its expected count is at least this.
_STRUCTURAL_ZERO_THRESHOLD = 10
_TRACE_DECAY = 0.95


def estimate_confounded_gains(
    dataset: Dataset, model: Model, policy: Floats, covariates: list[Covariate]
) -> dict[Covariate, float]:
    """Return each covariate's bias in the gain of an (S + 1, A) `policy`."""
    if not covariates:
        return {}
    index, rows = model.index, dataset.subsample_legal_rows()
    td_error = _compute_adjusted_td_errors(dataset, model)
    # A label can persist after the step that it confounds, so later TD errors count too.
    returns = compute_discounted_sums(
        td_error, dataset.is_episode_start, _TRACE_DECAY * index.discount
    )
    pair = dataset.state_action[rows]
    change_table = compute_occupancy(model.world, policy)[:, None] * (policy - model.clone.policy)
    change = index.scale * index.gather_from_table(change_table)

    def estimate_bias(covariate: Covariate) -> float:
        label = covariate.codes
        counts = _cross_tabulate(pair, label, rows, index.pair_count)
        label_frequencies = normalize_rows(
            _cross_tabulate(dataset.state[rows], label, rows, index.terminal_state)
        )[index.state]
        next_effect = (
            index.discount * _estimate_next_label_effects(dataset, label, returns, rows)[rows]
        )
        outcome = td_error[rows] + next_effect
        sums = _cross_tabulate(pair, label, rows, index.pair_count, outcome)
        bias = _estimate_pair_biases(
            model, counts, sums, label_frequencies, float(outcome.var()) + 1e-300, change > 0
        )
        # The model conditions only on the next state, so it omits the next label's effect.
        mean_next_effect = divide_or_zero(
            sum_by_index(pair, next_effect, index.pair_count), counts.sum(axis=1)
        )
        return float(change @ (bias - mean_next_effect))

    return dict(zip(covariates, map_in_threads(estimate_bias, covariates), strict=True))


def _cross_tabulate(
    group: Ints, label: Ints, rows: Ints, group_count: int, values: Floats | None = None
) -> Floats:
    """Return the (group_count, L) table of counts of `rows`, or of sums of their `values`.

    `label` has shape (N,). `group` and `values` have one entry for each of `rows`.
    """
    label_count = int(label.max()) + 1
    return sum_by_index(
        group * label_count + label[rows], values, group_count * label_count
    ).reshape(group_count, label_count)


def _compute_adjusted_td_errors(dataset: Dataset, model: Model) -> Floats:
    """Return (N,) TD errors with the effect of each player's skill removed."""
    advantages = model.advantages
    skill_effect = advantages.skill[dataset.player] * advantages.variance[dataset.state_action]
    return model.td_model.compute_td_errors(model.index, dataset) - skill_effect


def _estimate_next_label_effects(
    dataset: Dataset, label: Ints, returns: Floats, rows: Ints
) -> Floats:
    """Return the (N,) effect of the next step's label on the next state's value, fitted to `rows`.

    It is 0 at terminal and truncated steps.
    """
    state_count, state = len(dataset.space.states), dataset.state[rows]
    counts = _cross_tabulate(state, label, rows, state_count)
    sums = _cross_tabulate(state, label, rows, state_count, returns[rows])
    variance = float(returns[rows].var()) + 1e-300
    effect = _fit_label_effects(counts, sums, [np.zeros(state_count, np.int64)], variance)
    effect -= (normalize_rows(counts) * effect).sum(axis=1, keepdims=True)
    has_next_state = (dataset.next_state >= 0) & (dataset.next_state < state_count)
    return np.roll(effect[dataset.state, label], -1) * has_next_state


def _fit_label_effects(
    counts: Floats, sums: Floats, row_groupings: list[Ints], variance: float
) -> Floats:
    """Return (row_count, L) random effects of the labels, fitted with one fixed intercept per row.

    `counts` and `sums` have that shape too. Rows in one group of `row_groupings` share an effect
    for each label. `variance` is that of one step's outcome.
    """
    row, label = np.divmod(np.arange(counts.size), counts.shape[1])
    groupings = [group[row] * counts.shape[1] + label for group in row_groupings]
    row_counts, mean = counts.sum(axis=1, keepdims=True), divide_or_zero(sums, counts)
    # Backfitting from zero converges slowly and underestimates the effects, so it starts from the
    # least-squares effects that all rows share.
    frequencies = normalize_rows(counts) * (row_counts > 0)
    normal_matrix = np.diag(counts.sum(axis=0)) - frequencies.T @ counts
    common_effect = np.linalg.lstsq(
        normal_matrix, sums.sum(axis=0) - sums.sum(axis=1) @ frequencies, 1e-9
    )[0]
    effect: Floats = np.broadcast_to(common_effect, counts.shape)
    for _ in range(8):
        intercept = divide_or_zero((sums - counts * effect).sum(axis=1, keepdims=True), row_counts)
        effect = compute_posterior_means(
            groupings, (mean - intercept).ravel(), counts.ravel() / variance
        )
        effect = effect.reshape(counts.shape)
    return effect


def _estimate_pair_biases(
    model: Model,
    counts: Floats,
    sums: Floats,
    label_frequencies: Floats,
    variance: float,
    is_increased: Mask,
) -> Floats:
    """Return each pair's mean outcome under its logged labels, minus that under its state's.

    `counts`, `sums` and the state's `label_frequencies` have shape (P, L). `is_increased` is the
    (P,) mask of the pairs to which the agent gives more probability than the clone.
    """
    index, step_counts = model.index, counts.sum(axis=1, keepdims=True)
    groupings: list[Ints] = [np.zeros(index.pair_count, np.int64), index.state, index.action]
    effect = _fit_label_effects(counts, sums, groupings, variance)
    # Where positivity fails, the effect is unidentified: assume at most -1 standard deviation.
    is_unsupported = (
        (counts == 0)
        & (step_counts * label_frequencies >= _STRUCTURAL_ZERO_THRESHOLD)
        & is_increased[:, None]
    )
    effect = np.where(is_unsupported, np.minimum(effect, -np.sqrt(variance)), effect)
    return ((normalize_rows(counts) - label_frequencies) * effect).sum(axis=1) * (
        step_counts[:, 0] > 0
    )
