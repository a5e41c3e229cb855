"""Probabilistic bisimulation: the coarsest lumpable refinement of state labels, and its quotient.

A partition is lumpable for transitions if the distribution of the next block depends only on the
action and the current block, and each report has the same likelihood throughout a block. For an
instrument K, the joint distribution of the next block and the report must depend only on those:
C K[a, o] = K̄[a, o] C, where C aggregates states into blocks and K̄ is the quotient.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from playalike.core import validation
from playalike.core.arrays import (
    Floats,
    Ints,
    Sparse,
    factorize_columns,
    find_first_indices,
    freeze_array,
    sum_by_index,
)
from playalike.core.errors import InputError
from playalike.core.partition_refinement import (
    find_largest_block_gap,
    refine_partition,
    select_state_rows,
    sum_block_columns,
)
from playalike.core.sparse_rows import convert_transition_table, validate_transition_rows
from playalike.inference.pomdp.instrument import Instrument


@dataclass(frozen=True, repr=False, eq=False)
class Refinement:
    """A lumpable partition of the states.

    Attributes:
        blocks: (S,) block index of each state, in order of first appearance.
        defect: the maximum difference, in the probability of entering a block or of a report,
            between a state and the first state of its block. It is the tolerated rounding error.
    """

    blocks: Ints
    defect: float

    @property
    def n_blocks(self) -> int:
        """The number of blocks."""
        return int(self.blocks.max()) + 1

    def __repr__(self) -> str:
        sizes = f"{len(self.blocks)} states in {self.n_blocks} blocks"
        return f"Refinement({sizes}, defect {self.defect:.2g})"


@dataclass(frozen=True)
class Witness:
    """Two `states` with the same label, and their different probabilities `chances` of an outcome.

    The outcome is entering the label `target` under `action`, jointly with `report` for an
    instrument. For a likelihood it is `report` alone, and `action` and `target` are None.
    """

    states: tuple[int, int]
    chances: tuple[float, float]
    action: Hashable
    report: Hashable
    target: Hashable

    def __str__(self) -> str:
        parts = {"under action": self.action, "of report": self.report, "of entering": self.target}
        outcome = " ".join(
            f"{prefix} {value!r}" for prefix, value in parts.items() if value is not None
        )
        return (
            f"States {self.states[0]} and {self.states[1]} share a label, but their chances "
            f"{outcome} are {self.chances[0]:.6g} and {self.chances[1]:.6g}."
        )


def refine(
    transitions: ArrayLike | Sparse | Instrument,
    labels: ArrayLike,
    tolerance: float = 1e-9,
    *,
    likelihoods: ArrayLike | None = None,
) -> Refinement:
    """Return the coarsest refinement of `labels` that preserves every prediction and posterior.

    Args:
        transitions: as for `World`, except that a row may be all zeros. Or an `Instrument`.
        labels: (S,) initial partition. States with different labels are never merged.
        tolerance: probabilities count as equal if, in sorted order, no larger gap separates them.
        likelihoods: (S, O), of reports that can be observed in any state without changing it.
    """
    model = _LabeledModel(transitions, labels, tolerance, likelihoods)
    blocks = model.label_codes
    for likelihood in model.likelihoods.T:
        order = np.lexsort((likelihood, blocks))
        cluster_codes = np.cumsum(np.diff(likelihood[order], prepend=0) > model.tolerance)
        blocks = factorize_columns(blocks, cluster_codes[np.argsort(order)])
    blocks, transition_gap = refine_partition(model.rows, blocks, model.tolerance)
    defect = model.compute_likelihood_gaps(blocks).max(initial=transition_gap)
    return Refinement(freeze_array(blocks), float(defect))


def witness(
    transitions: ArrayLike | Sparse | Instrument,
    labels: ArrayLike,
    tolerance: float = 1e-9,
    *,
    likelihoods: ArrayLike | None = None,
) -> Witness | None:
    """Return a counterexample to the lumpability of `labels`, or None. Arguments as in `refine`."""
    return _LabeledModel(transitions, labels, tolerance, likelihoods).find_witness()


@overload
def quotient(transitions: Instrument, labels: ArrayLike, tolerance: float = ...) -> Instrument: ...
@overload
def quotient(transitions: ArrayLike, labels: ArrayLike, tolerance: float = ...) -> Sparse: ...
def quotient(transitions: Any, labels: ArrayLike, tolerance: float = 1e-9) -> Any:
    """Return the quotient model by lumpable `labels`: an `Instrument`, or sparse transitions.

    Its states are the distinct labels in sorted order. An instrument's rewards are averaged over
    the states of each label.
    """
    model = _LabeledModel(transitions, labels, tolerance, None)
    if counterexample := model.find_witness():
        raise InputError(f"{counterexample} Split the labels with refine first.")
    label_codes, label_count = model.label_codes, len(model.label_names)
    rows = sum_block_columns(
        select_state_rows(model.rows, find_first_indices(label_codes), len(label_codes)),
        label_codes,
    )
    if (instrument := model.instrument) is None:
        return rows
    return Instrument(
        rows.reshape((label_count * len(instrument.actions), -1)),
        sum_by_index(label_codes, instrument.start),
        states=model.label_names.tolist(),
        actions=instrument.actions,
        reports=instrument.reports,
        rewards=np.transpose(
            [
                sum_by_index(label_codes, action_rewards) / sum_by_index(label_codes, None)
                for action_rewards in instrument.rewards.T
            ]
        ),
        discount=instrument.discount,
    )


def encode_state_labels(labels: ArrayLike, state_count: int) -> tuple[NDArray[Any], Ints]:
    """Validate `labels`. Return the sorted distinct labels, and each state's index among them."""
    label_names, label_codes = validation.encode_labels("labels", labels, {1: "(S,)"})
    if len(label_codes) != state_count:
        raise InputError(
            f"labels has {len(label_codes)} entries; expected {state_count}. Pass one label for "
            "each state."
        )
    return label_names, label_codes


class _LabeledModel:
    """The validated arguments of `refine`, `witness` and `quotient`.

    `rows` has shape (S*E, S) for E events: actions, or an instrument's (action, report) pairs.
    """

    def __init__(
        self, transitions: Any, labels: ArrayLike, tolerance: float, likelihoods: ArrayLike | None
    ) -> None:
        self.instrument = transitions if isinstance(transitions, Instrument) else None
        if self.instrument:
            self.rows = self.instrument.operators
        else:
            table = convert_transition_table(transitions)
            self.rows = validate_transition_rows(table, np.diff(table.indptr) > 0)
        state_count = self.rows.shape[1]
        self.label_names, self.label_codes = encode_state_labels(labels, state_count)
        self.tolerance = validation.validate_unit_interval("tolerance", tolerance)
        table = validation.validate_finite_array(
            "likelihoods", np.empty((state_count, 0)) if likelihoods is None else likelihoods
        )
        if table.ndim != 2 or len(table) != state_count or (table < 0).any():
            raise InputError(
                f"likelihoods has shape {table.shape} and {np.count_nonzero(table < 0)} negative "
                f"entries; expected shape ({state_count}, O) and none. Pass one non-negative row "
                "for each state."
            )
        self.likelihoods = table

    def compute_likelihood_gaps(self, blocks: Ints) -> Floats:
        """Return the absolute differences, shape (S, O), from the first state of each block."""
        return np.abs(self.likelihoods - self.likelihoods[find_first_indices(blocks)[blocks]])

    def find_witness(self) -> Witness | None:
        """Return the largest difference within a label, or None if it is at most `tolerance`.

        Likelihoods are compared before transitions.
        """
        label_codes, representatives = (
            self.label_codes,
            find_first_indices(self.label_codes)[self.label_codes],
        )
        if (gaps := self.compute_likelihood_gaps(label_codes)).max(initial=0) > self.tolerance:
            state, column = divmod(int(gaps.argmax()), gaps.shape[1])
            states = int(representatives[state]), state
            first_probability, second_probability = self.likelihoods[list(states), column].tolist()
            return Witness(states, (first_probability, second_probability), None, column, None)
        gap, row, target = find_largest_block_gap(self.rows, label_codes)
        if gap <= self.tolerance:
            return None
        event_count = self.rows.shape[0] // len(label_codes)
        state, event = divmod(row, event_count)
        states = int(representatives[state]), state
        first_probability, second_probability = (
            self.rows[[index * event_count + event for index in states]] @ (label_codes == target)
        ).tolist()
        action: Hashable = event
        report: Hashable = None
        if self.instrument:
            event_indices = divmod(event, len(self.instrument.reports))
            action, report = (
                self.instrument.actions[event_indices[0]],
                self.instrument.reports[event_indices[1]],
            )
        return Witness(
            states,
            (first_probability, second_probability),
            action,
            report,
            self.label_names.tolist()[target],
        )
