"""The likelihood of one view under a hierarchical Dirichlet-multinomial model.

In each context, a player's distribution of the target is a Dirichlet draw around the population's,
and a session's is a Dirichlet draw around the player's. A query is therefore scored as a Pólya urn:
each step raises the predictive probability of its own value, so the steps of one atypical match do
not count as independent evidence. Nobody, a person outside the catalog, is scored as a player with
no steps. A *pair* is one context with one value of the target.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy import sparse

from playalike.core.arrays import Floats, Ints, Mask, Sparse, jit_compile, sum_by_index
from playalike.inference.identification.sessions import Sessions, Trials

_POPULATION_PSEUDOCOUNT = 0.5  # added to the population's count of every pair
_FACTORS_PER_LOG = 12  # probabilities multiplied before each logarithm, which is slow

type _CscCounts = tuple[Ints, Ints, Floats]  # column offsets, player indices and weighted counts


class Concentrations(NamedTuple):
    """Dirichlet concentrations, in steps.

    `population` is that of a player around the population, and `player` that of a session around
    its player.
    """

    population: float
    player: float


class _ScoredSteps(NamedTuple):
    pair: Ints
    context: Ints
    population_probability: Floats  # of the pair, given its context
    held_out_player: Ints  # the player from whose counts the next two fields are subtracted
    held_out_pair_count: Floats
    held_out_context_count: Floats


class DirichletMultinomial:
    """The catalog's counts in one view.

    `pair` has the pair index of each catalog step, followed by those of the query's steps.
    `pair_context` has the context index of each pair.
    """

    def __init__(self, sessions: Sessions, pair: Ints, pair_context: Ints) -> None:
        self._sessions, self._pair, self._pair_context = sessions, pair, pair_context
        step_count, session_count = len(sessions.session), len(sessions.player)
        self._session_pair_counts = _build_csr_matrix(
            np.ones(step_count),
            sessions.session,
            pair[:step_count],
            (session_count, len(pair_context)),
        )
        self._context_indicator = _build_indicator(pair_context)
        self._player_indicator = _build_indicator(sessions.player).T.tocsr()
        self._session_context_counts = self._session_pair_counts @ self._context_indicator
        self._session_context_counts.sort_indices()
        self._pair_totals = sum_by_index(pair[:step_count], None, len(pair_context))
        self._context_totals = (
            sum_by_index(
                pair_context, self._pair_totals + _POPULATION_PSEUDOCOUNT * (self._pair_totals > 0)
            )
            + _POPULATION_PSEUDOCOUNT
        )
        self._player_count_cache: dict[float, tuple[_CscCounts, _CscCounts]] = {}

    def score_trials(self, trials: Trials, strengths: Concentrations, is_stranger: bool) -> Floats:
        """Return the log-likelihoods, shape (trial_count, player_count + 1), with nobody last.

        Each trial's session is held out. If `is_stranger`, all of its player's steps are removed
        from the population, and that player's column is meaningless.
        """
        steps, ends = trials.list_steps()
        session, pair = self._sessions.session[steps], self._pair[steps]
        held_out_player, context = self._sessions.player[session], self._pair_context[pair]
        pair_counts, context_counts = (
            self._session_pair_counts[session, pair],
            self._session_context_counts[session, context],
        )
        step_weights = _compute_step_weights(context_counts, strengths)
        held_out_counts = pair_counts, context_counts
        if is_stranger:
            player_pair_counts = (
                self._player_indicator @ self._session_pair_counts
            ).sorted_indices()
            held_out_counts = (
                player_pair_counts[held_out_player, pair],
                (player_pair_counts @ self._context_indicator).sorted_indices()[
                    held_out_player, context
                ],
            )
        population_probability = self._compute_population_probability(pair, *held_out_counts)
        scored_steps = _ScoredSteps(
            pair,
            context,
            population_probability,
            held_out_player,
            pair_counts * step_weights,
            context_counts * step_weights,
        )
        return self._score_steps(scored_steps, ends, np.ones(len(ends), bool), strengths)

    def score_query(self, checkpoints: Ints, query_ends: Ints, strengths: Concentrations) -> Floats:
        """Return the log-likelihoods, shape (checkpoint_count, player_count + 1), nobody last.

        `checkpoints` are increasing end offsets into the query's steps. `query_ends` is the subset
        at which one person's steps end. A row covers the steps since the previous query end.
        """
        pair = self._pair[len(self._sessions.session) :]
        zeros = np.zeros(len(pair))
        scored_steps = _ScoredSteps(
            pair,
            self._pair_context[pair],
            self._compute_population_probability(pair, 0, 0),
            0 * pair,
            zeros,
            zeros,
        )
        return self._score_steps(
            scored_steps, checkpoints, np.isin(checkpoints, query_ends), strengths
        )

    def _compute_population_probability(
        self, pair: Ints, held_out_pair_count: Floats | int, held_out_context_count: Floats | int
    ) -> Floats:
        context_total = self._context_totals[self._pair_context[pair]] - held_out_context_count
        return (
            self._pair_totals[pair] - held_out_pair_count + _POPULATION_PSEUDOCOUNT
        ) / context_total

    def _score_steps(
        self, steps: _ScoredSteps, checkpoints: Ints, is_query_end: Mask, strengths: Concentrations
    ) -> Floats:
        if strengths.player not in self._player_count_cache:
            self._player_count_cache = {strengths.player: self._compute_player_counts(strengths)}
        scores = np.empty((len(checkpoints), self._player_indicator.shape[0] + 1))
        _accumulate_log_likelihoods(
            steps,
            checkpoints,
            is_query_end,
            *self._player_count_cache[strengths.player],
            *strengths,
            scores,
        )
        return scores

    def _compute_player_counts(self, strengths: Concentrations) -> tuple[_CscCounts, _CscCounts]:
        """Return each player's weighted counts, by pair and by context."""
        entries, weighted_counts = (
            self._session_pair_counts.tocoo(),
            self._session_pair_counts.copy(),
        )
        weighted_counts.data *= _compute_step_weights(
            self._session_context_counts[entries.row, self._pair_context[entries.col]], strengths
        )
        pair_counts = self._player_indicator @ weighted_counts
        return _convert_to_csc(pair_counts), _convert_to_csc(pair_counts @ self._context_indicator)


def _compute_step_weights(context_counts: Floats, strengths: Concentrations) -> Floats:
    """Return a step's weight in (0, 1], given its session's step count in the same context.

    This is the inverse design effect of the Dirichlet-multinomial distribution.
    """
    return (strengths.player + 1) / (strengths.player + context_counts)


def _build_csr_matrix(values: Floats, rows: Ints, columns: Ints, shape: tuple[int, int]) -> Sparse:
    return sparse.csr_array((values, (rows, columns)), shape)


def _build_indicator(codes: Ints) -> Sparse:
    shape = (len(codes), int(codes.max()) + 1)
    return _build_csr_matrix(np.ones(len(codes)), np.arange(len(codes)), codes, shape)


def _convert_to_csc(matrix: Sparse) -> _CscCounts:
    columns = matrix.tocsc()
    return columns.indptr.astype(np.int64), columns.indices.astype(np.uint32), columns.data


@jit_compile
def _accumulate_log_likelihoods(
    steps: _ScoredSteps,
    checkpoints: Ints,
    is_query_end: Mask,
    counts_by_pair: _CscCounts,
    counts_by_context: _CscCounts,
    population_strength: float,
    player_strength: float,
    scores: Floats,
) -> None:
    """Write each candidate's Pólya urn log-likelihood at each checkpoint to `scores`."""
    (pair_bounds, pair_players, pair_counts), (context_bounds, context_players, context_counts) = (
        counts_by_pair,
        counts_by_context,
    )
    candidate_count = scores.shape[1]
    query_pair_counts, query_context_counts = (
        np.zeros(len(pair_bounds)),
        np.zeros(len(context_bounds)),
    )
    pair_mass, context_mass = np.empty(candidate_count), np.empty(candidate_count)
    product, score = np.ones(candidate_count), np.zeros(candidate_count)
    checkpoint = query_start = 0
    for step in range(checkpoints[-1]):
        pair, context = steps.pair[step], steps.context[step]
        for candidate in range(candidate_count):
            pair_mass[candidate], context_mass[candidate] = (
                population_strength * steps.population_probability[step],
                population_strength,
            )
        for entry in range(pair_bounds[pair], pair_bounds[pair + 1]):
            pair_mass[pair_players[entry]] += pair_counts[entry]
        for entry in range(context_bounds[context], context_bounds[context + 1]):
            context_mass[context_players[entry]] += context_counts[entry]
        pair_mass[steps.held_out_player[step]] -= steps.held_out_pair_count[step]
        context_mass[steps.held_out_player[step]] -= steps.held_out_context_count[step]
        # The Dirichlet prior has mean pair_mass / context_mass, and concentration
        # 1 / (1 / player_strength + 1 / context_mass).
        pair_repeats, context_repeats = query_pair_counts[pair], query_context_counts[context]
        for candidate in range(candidate_count):
            overdispersion = 1 + context_mass[candidate] / player_strength
            product[candidate] *= (pair_mass[candidate] + pair_repeats * overdispersion) / (
                context_mass[candidate] + context_repeats * overdispersion
            )
        query_pair_counts[pair], query_context_counts[context] = (
            pair_repeats + 1,
            context_repeats + 1,
        )

        if step + 1 == checkpoints[checkpoint] or step % _FACTORS_PER_LOG == 0:
            for candidate in range(candidate_count):
                score[candidate], product[candidate] = (
                    score[candidate] + math.log(product[candidate]),
                    1.0,
                )
        if step + 1 == checkpoints[checkpoint]:
            for candidate in range(candidate_count):
                scores[checkpoint, candidate] = score[candidate]
            if is_query_end[checkpoint]:
                for past_step in range(query_start, step + 1):
                    query_pair_counts[steps.pair[past_step]] = query_context_counts[
                        steps.context[past_step]
                    ] = 0
                score[:], query_start = 0, step + 1
            checkpoint += 1
