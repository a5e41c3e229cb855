"""Fitting a calibration on a catalog of players, and scoring a query against those players."""

import itertools
from functools import cache

import numpy as np

from playalike.core.arrays import Floats, Ints
from playalike.core.errors import InputError
from playalike.core.limits import MAX_CATALOG_PLAYERS
from playalike.core.parallel import count_cores, map_in_threads
from playalike.core.progress import Progress, Stage
from playalike.data.action_log import ActionLog
from playalike.data.style import Columns
from playalike.inference.identification.calibration import Calibration, fit_weights_and_scales
from playalike.inference.identification.dirichlet_multinomial import (
    Concentrations,
    DirichletMultinomial,
)
from playalike.inference.identification.sessions import Sessions, Trials, sample_trials
from playalike.inference.identification.views import (
    EncodedColumns,
    View,
    list_chain_views,
    list_views,
)

# Part of the digest. Increment it when the method changes, to invalidate stored calibrations.
_METHOD_VERSION = 1
_SCORE_BUDGET = 8_000_000  # trials × players × views
_MIN_TRIALS, _MAX_TRIALS = 150, 3_000
_STRENGTH_TRIAL_COUNT = 200
_STRENGTH_GRID = 3.0 ** np.arange(-1, 10)


class CandidateScorer:
    """Scores `query`, whose steps are sorted by person, against each player in `catalog`."""

    def __init__(self, columns: Columns, catalog: ActionLog, query: ActionLog) -> None:
        self.players: list[str] = catalog.player.labels.to_list()
        if not 2 <= len(self.players) <= MAX_CATALOG_PLAYERS:
            raise InputError(
                f"{catalog.table.name} has {len(self.players):,} player(s); expected "
                f"from 2 to {MAX_CATALOG_PLAYERS:,}. Check columns.player, or filter with [where]."
            )
        self._catalog = catalog = catalog.select_rows(
            np.argsort(catalog.player.codes, kind="stable")
        )
        self._columns, self._views = columns, list_views(columns)
        self._sessions = Sessions.from_groups(catalog.player.codes.astype(np.int64), catalog.group)
        self._encoded_columns = EncodedColumns.from_logs(columns, catalog, query)
        self.is_unseen = self._encoded_columns.is_unseen
        self.digest = (
            f"{_METHOD_VERSION}:{len(columns.state)}:"
            f"{catalog.compute_digest(columns.state + columns.action)}"
        )

    def fit_calibration(self, progress: Progress) -> Calibration:
        """Fit the prior strengths, view weights and scales on held-out trials from the catalog."""
        budgeted_trials = _SCORE_BUDGET // (len(self.players) * len(self._views))
        max_trials = int(np.clip(budgeted_trials, _MIN_TRIALS, _MAX_TRIALS))
        trials = sample_trials(self._catalog, self._sessions, max_trials)
        strengths = self._fit_strengths(trials[np.argsort(trials.length)[-_STRENGTH_TRIAL_COUNT:]])
        evidence = np.empty((2, len(trials), len(self.players), len(self._views)))
        stage = Stage(progress, "Calibrating", len(self._views))

        def score_view(view_index: int, view: View) -> None:
            model = self._build_view_model(view)
            for is_stranger in (False, True):
                scores = model.score_trials(trials, strengths, is_stranger)
                evidence[int(is_stranger), ..., view_index] = _compute_log_ratios(scores)
            stage.report_progress(view_index, 1)

        map_in_threads(score_view, range(len(self._views)), self._views)
        player = self._sessions.player[trials.session]
        weights, scales = fit_weights_and_scales(trials, player, *evidence)
        return Calibration(
            digest=self.digest,
            blocked=self._sessions.is_blocked,
            strengths=strengths,
            weights=tuple(weights),
            scales=tuple(scales),
        )

    def compute_scores(
        self, calibration: Calibration, checkpoints: Ints, query_ends: Ints
    ) -> Floats:
        """Return the weighted log-likelihood ratios, shape (checkpoint_count, player_count).

        `checkpoints` and `query_ends` are as in `DirichletMultinomial.score_query`.
        """

        def compute_weighted_evidence(view: View, weight: float) -> Floats:
            scores = self._build_view_model(view).score_query(
                checkpoints, query_ends, calibration.strengths
            )
            return weight * _compute_log_ratios(scores)

        weighted_views = [
            pair for pair in zip(self._views, calibration.weights, strict=True) if pair[1]
        ]
        total = np.zeros((len(checkpoints), len(self.players)))
        for first in range(0, len(weighted_views), count_cores()):
            for view_evidence in map_in_threads(
                compute_weighted_evidence,
                *zip(*weighted_views[first : first + count_cores()], strict=True),
            ):
                total += view_evidence
        return total

    def _build_view_model(self, view: View) -> DirichletMultinomial:
        return DirichletMultinomial(self._sessions, *self._encoded_columns.encode_pairs(view))

    def _fit_strengths(self, trials: Trials) -> Concentrations:
        """Hill-climb on `_STRENGTH_GRID` to maximize the held-out likelihood of the actions."""
        models, player = (
            map_in_threads(self._build_view_model, list_chain_views(self._columns)),
            self._sessions.player,
        )
        true_player_indices = np.arange(len(trials)), player[trials.session]

        @cache
        def compute_log_likelihood(grid_point: tuple[int, ...]) -> float:
            if not all(0 <= index < len(_STRENGTH_GRID) for index in grid_point):
                return -np.inf
            strengths = Concentrations(*_STRENGTH_GRID[list(grid_point)].tolist())
            return sum(
                map_in_threads(
                    lambda model: model.score_trials(trials, strengths, False)[
                        true_player_indices
                    ].sum(),
                    models,
                )
            )

        grid_point = None
        best_point: tuple[int, ...] = (4, 4)
        while best_point != grid_point:
            grid_point = best_point
            best_point = max(
                itertools.product(*((i, i - 1, i + 1) for i in grid_point)),
                key=compute_log_likelihood,
            )
        return Concentrations(*_STRENGTH_GRID[list(best_point)].tolist())


def _compute_log_ratios(scores: Floats) -> Floats:
    """Subtract nobody's log-likelihood, the last column, from each player's."""
    return scores[:, :-1] - scores[:, -1:]
