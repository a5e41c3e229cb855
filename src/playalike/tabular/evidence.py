"""The MDPs and policies behind a tabular certificate, and the metrics that follow from them.

`improve` and `verify` both get their metrics from here.
"""

import json
import zipfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from playalike.core.arrays import Floats
from playalike.core.controller import FiniteStateController
from playalike.core.errors import InputError
from playalike.core.intervals import Basis, Estimate, compute_half_width, select_largest
from playalike.core.labels import Labels
from playalike.core.migrations import migrate_evidence_arrays
from playalike.core.parallel import map_in_threads
from playalike.data.dataset import CodedLabels
from playalike.evaluation.certificate import Metrics
from playalike.tabular.drift.measure import compute_max_horizon
from playalike.tabular.mdp.semantics import Semantics
from playalike.tabular.mdp.world import World
from playalike.tabular.optimization.problem import ModelUncertainty, Problem

FORMAT = 3
# Each fold's agent is trained on the others' groups, which at worst doubles the mean's variance.
_FOLD_OVERLAP_FACTOR = np.sqrt(2)
_DRIFT_OPERATIONS = 4e8
_POSTERIOR_DRAWS = 20


@dataclass(frozen=True)
class PolicyEvaluation:
    """A policy, and the world and the source against which it is measured."""

    problem: Problem
    policy: Floats

    def mix_with_source(self, step_size: float) -> PolicyEvaluation:
        """Return the mixture with weight `step_size` on the policy, and the rest on its source."""
        source = self.problem.source
        return PolicyEvaluation(self.problem, source + step_size * (self.policy - source))

    def sample_drifts(
        self, rng: np.random.Generator, operation_count: float = _DRIFT_OPERATIONS
    ) -> Floats:
        """Return (draws, 2) start and window drifts: one row, or one a posterior draw."""
        draw_count = _POSTERIOR_DRAWS if self.problem.uncertainty else 1
        path_count = self.problem.choose_path_count(operation_count, 1_000, 20_000) * (
            4 if draw_count > 1 else 1
        )
        drifts = self.problem.sample_drift(self.policy, rng, path_count, draw_count)
        windows = drifts[:, 1:] if drifts.shape[1] > 1 else drifts
        return np.column_stack([drifts[:, 0], windows[:, windows.mean(axis=0).argmax()]])


@dataclass(frozen=True)
class Corrections:
    """What the held-out rows, which are not stored, add to the metrics of the stored MDPs.

    Attributes:
        gain, gain_low, gain_high: the held-out gain and its limits, less the folds' modeled gain.
        source_value: the clone's value under the real time limit, less its discounted one.
        drift, drift_low, drift_high: a model-free drift, which is a floor for the stated one.
    """

    gain: float = 0.0
    gain_low: float = 0.0
    gain_high: float = 0.0
    source_value: float = 0.0
    drift: float = 0.0
    drift_low: float = 0.0
    drift_high: float = 0.0


@dataclass(frozen=True)
class TabularEvidence:
    """Each fold's agent in its held-out world, and the final agent in the world of all the data.

    Attributes:
        issued: the content of certificate.json and agent.json as they were saved, by file name.
    """

    folds: list[PolicyEvaluation]
    full_data: PolicyEvaluation
    labels: tuple[Labels, Labels]  # of states and of actions
    memory: FiniteStateController | None
    episode_horizon: int
    corrections: Corrections = Corrections()
    format: int = FORMAT
    issued: dict[str, Any] | None = None

    @property
    def source_value(self) -> float:
        """The clone's modeled value."""
        return self.full_data.problem.source_value + self.corrections.source_value

    @property
    def modeled_gain(self) -> float:
        """The mean gain of the folds' agents, each in its own world."""
        return float(
            np.mean(
                [evaluation.problem.compute_gain(evaluation.policy) for evaluation in self.folds]
            )
        )

    def get_deployed_policy(self, verdict: str) -> Floats:
        """Return the final agent's policy or, if `verdict` is "unchanged", the clone's."""
        return self.full_data.problem.source if verdict == "unchanged" else self.full_data.policy

    def list_observed_codes(self) -> tuple[CodedLabels, CodedLabels]:
        """Return the situation of each state, and the intent of each logged state-action pair."""
        (states, actions), problem = self.labels, self.full_data.problem
        pairs = np.nonzero(problem.world.allowed)
        rows = tuple(
            states.rows[state] + actions.rows[action] for state, action in zip(*pairs, strict=True)
        )
        return (
            (states, problem.semantics.situation[:-1]),
            (Labels(states.columns + actions.columns, rows), problem.semantics.intent[pairs]),
        )

    def mix_with_source(self, step_size: float) -> TabularEvidence:
        """Mix every agent with its source."""
        folds = [evaluation.mix_with_source(step_size) for evaluation in self.folds]
        return replace(self, folds=folds, full_data=self.full_data.mix_with_source(step_size))

    def estimate_drifts(self, seed: int) -> tuple[Estimate, Estimate, Estimate]:
        """Return held-out drift, held-out window drift, and the larger of the final agent's two."""
        generators = np.random.default_rng(seed).spawn(len(self.folds) + 1)
        posterior, *held_out = map_in_threads(
            PolicyEvaluation.sample_drifts, [self.full_data, *self.folds], generators
        )
        start, window = (aggregate_fold_drifts(item) for item in np.concatenate(held_out).T)
        half_width = compute_half_width(posterior.std(axis=0, ddof=1), len(posterior) - 1)
        larger_index = np.argmax(posterior.mean(axis=0) + half_width)
        return (
            start,
            window,
            _build_drift_estimate(
                float(posterior[:, larger_index].mean()), half_width[larger_index], "sampled"
            ),
        )

    def estimate_gain(self) -> Estimate:
        """Return the held-out gain.

        The final agent is not quite the folds' agents. So the interval is widened by the
        difference between its gain and theirs, in the world of all the data.
        """
        full_data, corrections, modeled_gain = (
            self.full_data.problem,
            self.corrections,
            self.modeled_gain,
        )
        fold_gains = [
            full_data.compute_gain(evaluation.policy)
            - full_data.compute_gain(evaluation.problem.source)
            for evaluation in self.folds
        ]
        difference = full_data.compute_gain(self.full_data.policy) - float(np.mean(fold_gains))
        return Estimate(
            modeled_gain + corrections.gain,
            modeled_gain + corrections.gain_low + min(0, difference),
            modeled_gain + corrections.gain_high + max(0, difference),
            "held-out",
        )

    def compute_metrics(self, seed: int, drifts: tuple[Estimate, ...] | None = None) -> Metrics:
        """Return all metrics. `drifts` is the result of `estimate_drifts(seed)`, if known."""
        drift, window_drift, agent_drift = drifts or self.estimate_drifts(seed)
        exceeds_horizon = self.episode_horizon > self.full_data.problem.horizon
        corrections = self.corrections
        floor = Estimate(
            corrections.drift, corrections.drift_low, corrections.drift_high, "held-out"
        )
        return Metrics(
            gain=self.estimate_gain(),
            drift=select_largest(drift, floor),
            window_drift=select_largest(window_drift, floor),
            episode_drift=select_largest(
                self._estimate_episode_drift(seed) if exceeds_horizon else drift, floor
            ),
            agent_drift=agent_drift,
        )

    def _estimate_episode_drift(self, seed: int) -> Estimate:
        def sample_drift(evaluation: PolicyEvaluation, rng: np.random.Generator) -> float:
            problem = evaluation.problem
            horizon = min(self.episode_horizon, compute_max_horizon(problem.operators))
            path_count = problem.choose_path_count(
                _DRIFT_OPERATIONS * problem.horizon / horizon, 50, 20_000
            )
            distributions = replace(
                problem.build_path_distributions(evaluation.policy), horizon=horizon
            )
            return float(
                np.dot(*distributions.sample_drift_terms(problem.world.start, rng, path_count))
                / path_count
            )

        generators = np.random.default_rng([seed, 1]).spawn(len(self.folds))
        return aggregate_fold_drifts(np.array(map_in_threads(sample_drift, self.folds, generators)))

    def write_files(self, directory: Path) -> None:
        """Write plain arrays, one file for each MDP."""
        directory.mkdir()
        problem, corrections = self.full_data.problem, self.corrections
        assert problem.uncertainty is not None
        shared: dict[str, Any] = {
            "format": FORMAT,
            "folds": len(self.folds),
            "situation": problem.semantics.situation,
            "intent": problem.semantics.intent,
            "clock": problem.semantics.clock,
            "horizon": problem.horizon,
            "episode_horizon": self.episode_horizon,
            "issued": np.frombuffer(json.dumps(self.issued).encode(), np.uint8),
            "gain_correction": corrections.gain,
            "gain_low_correction": corrections.gain_low,
            "gain_high_correction": corrections.gain_high,
            "source_value_correction": corrections.source_value,
            "drift_correction": corrections.drift,
            "drift_low_correction": corrections.drift_low,
            "drift_high_correction": corrections.drift_high,
            "steps": problem.uncertainty.step_counts,
            "support": problem.uncertainty.support,
            "variance": problem.uncertainty.variance,
            "pinned": problem.uncertainty.is_pinned,
            "twin": problem.uncertainty.tied_row,
        }
        np.savez(directory / "whole.npz", **_build_arrays(self.full_data), **shared)
        memory = [self.memory.to_json()] if self.memory else []
        labels = json.dumps([*([item.columns, item.rows] for item in self.labels), *memory])
        (directory / "labels.json").write_text(labels + "\n", encoding="utf-8")
        for number, evaluation in enumerate(self.folds, 1):
            np.savez(directory / f"fold-{number}.npz", **_build_arrays(evaluation))

    @classmethod
    def read_files(cls, directory: Path) -> TabularEvidence:
        """Read what `write_files` wrote."""
        try:
            return cls._parse_files(directory)
        except (OSError, ValueError, LookupError, TypeError, EOFError, zipfile.BadZipFile) as error:
            raise InputError(f"{directory} cannot be read: {error}.") from None

    @classmethod
    def _parse_files(cls, directory: Path) -> TabularEvidence:
        with np.load(directory / "whole.npz") as file:
            arrays = migrate_evidence_arrays(dict(file))
        if arrays["format"] > FORMAT:
            raise ValueError(f"its format is {arrays['format']}, not {FORMAT}")
        semantics = Semantics(arrays["situation"], arrays["intent"], arrays["clock"].item())
        uncertainty = ModelUncertainty(
            *(arrays[key] for key in ("steps", "support", "variance", "pinned", "twin"))
        )
        horizon, folds = int(arrays["horizon"]), []
        for number in range(1, int(arrays["folds"]) + 1):
            with np.load(directory / f"fold-{number}.npz") as file:
                folds.append(_read_evaluation(file, semantics, horizon, None))
        stored_labels = json.loads((directory / "labels.json").read_bytes())
        states, actions = (
            Labels(tuple(names), tuple(map(tuple, rows))) for names, rows in stored_labels[:2]
        )
        return cls(
            folds,
            _read_evaluation(arrays, semantics, horizon, uncertainty),
            (states, actions),
            FiniteStateController.from_json(stored_labels[2]) if stored_labels[2:] else None,
            int(arrays["episode_horizon"]),
            _read_corrections(arrays),
            int(arrays["format"]),
            json.loads(arrays["issued"].tobytes()),
        )


def _read_corrections(arrays: dict[str, Any]) -> Corrections:
    keys = ("gain", "gain_low", "gain_high", "source_value", "drift", "drift_low", "drift_high")
    return Corrections(*(float(arrays[f"{key}_correction"]) for key in keys))


def aggregate_fold_drifts(drifts: Floats) -> Estimate:
    """Return the mean of the (fold_count,) `drifts`, with a Student t interval in [0, 1]."""
    standard_error = _FOLD_OVERLAP_FACTOR * drifts.std(ddof=1) / np.sqrt(len(drifts))
    half_width = compute_half_width(standard_error, len(drifts) - 1)
    return _build_drift_estimate(float(drifts.mean()), half_width, "held-out")


def _build_drift_estimate(mean: float, half_width: float, basis: Basis) -> Estimate:
    return Estimate(
        float(mean), float(max(0, mean - half_width)), float(min(1, mean + half_width)), basis
    )


def _build_arrays(evaluation: PolicyEvaluation) -> dict[str, Any]:
    world = evaluation.problem.world
    return {
        "row_bounds": world.transitions.indptr,
        "next_state": world.transitions.indices,
        "probability": world.transitions.data,
        "rewards": world.rewards,
        "start": world.start,
        "discount": world.discount,
        "terminal": world.terminal,
        "allowed": world.allowed,
        "source": evaluation.problem.source,
        "policy": evaluation.policy,
    }


def _read_evaluation(
    arrays: Any, semantics: Semantics, horizon: int, uncertainty: ModelUncertainty | None
) -> PolicyEvaluation:
    rewards = arrays["rewards"]
    rows = sparse.csr_array(
        (arrays["probability"], arrays["next_state"], arrays["row_bounds"]),
        shape=(rewards.size, len(rewards)),
    )
    rows.check_format()
    discount = float(arrays["discount"])
    world = World(rows, rewards, arrays["start"], discount, arrays["terminal"], arrays["allowed"])
    source, policy = (world.validate_policy(name, arrays[name]) for name in ("source", "policy"))
    return PolicyEvaluation(Problem(world, semantics, source, horizon, uncertainty), policy)
