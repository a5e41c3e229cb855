"""Goodness of fit of a clone: trained on half of the player's blocks, tested on the other half."""

import numpy as np
from scipy import sparse

from playalike.core.arrays import Floats, factorize_columns, normalize_rows, sum_by_index
from playalike.data.dataset import Dataset
from playalike.evaluation.certificate import CloneFit
from playalike.tabular.estimation.clone import fit_clone
from playalike.tabular.estimation.counts import Counts
from playalike.tabular.estimation.model import Model
from playalike.tabular.estimation.transitions import sum_transition_counts
from playalike.tabular.mdp.values import compute_occupancy


def evaluate_clone(
    dataset: Dataset, counts: Counts, model: Model, unseen_fraction: float
) -> CloneFit:
    """Compare the player's test half with a clone and, as a baseline, with their training half.

    The comparisons are None if the player has only one block. `unseen_fraction`, the fraction of
    held-out steps in states without training data, is copied to the result.
    """
    index, is_target = model.index, dataset.player == model.player
    episode_count = (
        dataset.is_episode_start[is_target].sum()
        if index.is_episodic
        else is_target.sum() / index.mean_length
    )
    logged_return = float(index.scale * dataset.reward[is_target].sum() / episode_count)
    is_test = (
        np.isin(counts.block, np.unique(counts.block[counts.is_target_player])[1::2])
        & counts.is_target_player
    )
    if not is_test.any():
        null_fields = dict.fromkeys(CloneFit.model_fields)
        return CloneFit.model_validate(
            null_fields | {"logged_return": logged_return, "unseen_state_share": unseen_fraction}
        )

    clone = fit_clone(index, counts[~is_test])
    # The set of logged actions depends on the test half, so the log loss must not use that support.
    is_legal = np.vstack(
        [
            index.space.is_logged | ~index.space.is_ever_illegal,
            np.zeros_like(index.space.is_logged[0]),
        ]
    )
    full_support_clone = fit_clone(index, counts[~is_test], is_legal)
    test_frequencies = normalize_rows(counts.sum_by_state_action(is_test, index.pair_count))
    occupancy = index.gather_from_table(
        compute_occupancy(model.world, clone.policy)[:, None] * clone.policy
    )
    clone_flow = sparse.diags_array(occupancy) @ model.transitions.rows
    training_flow, test_flow = (
        sum_transition_counts(index, counts, mask)
        for mask in (counts.is_target_player & ~is_test, is_test)
    )
    clone_distribution, training_distribution, test_distribution = _compute_symbol_distributions(
        model, [clone_flow, training_flow, test_flow]
    )
    return CloneFit(
        logged_return=logged_return,
        unseen_state_share=unseen_fraction,
        log_loss=-float(
            test_frequencies @ np.log(index.gather_from_table(full_support_clone.policy))
        ),
        population_log_loss=-float(
            test_frequencies @ np.log(index.gather_from_table(full_support_clone.population_policy))
        ),
        clone_to_player=np.abs(clone_distribution - test_distribution).sum() / 2,
        player_to_self=np.abs(training_distribution - test_distribution).sum() / 2,
    )


def _compute_symbol_distributions(model: Model, flows: list[sparse.csr_array]) -> Floats:
    """Return, for each (P, S + 1) matrix of transition counts, a distribution over symbols.

    A symbol is a (situation, intent, next situation) that the observer sees. The result has shape
    (len(flows), symbol_count).
    """
    index, situation = model.index, model.index.semantics.situation
    entries = sparse.coo_array(sparse.vstack(flows))
    flow_index, pair = np.divmod(entries.row, index.pair_count)
    current_situation, next_situation = situation[index.state[pair]], situation[entries.col]
    symbol = factorize_columns(
        current_situation, index.gather_from_table(index.semantics.intent)[pair], next_situation
    )
    visible_flow = entries.data * (
        (current_situation != next_situation) | (index.semantics.clock == "step")
    )
    symbol_count = symbol.max() + 1
    return normalize_rows(
        np.array(
            [
                sum_by_index(symbol, visible_flow * (flow_index == k), symbol_count)
                for k in range(len(flows))
            ]
        )
    )
