"""Linear predictive state representations (PSRs): the state is the probabilities of r core tests.

A test is a sequence of (action, report) pairs. Its probability is that of observing those reports
after taking those actions. With q the row vector of the core tests' probabilities, action a gives
report o with probability q m[a, o], and q is then updated to q M[a, o] / (q m[a, o]).
S, A and O are the numbers of hidden states, actions and reports.
"""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from itertools import product

import numpy as np
from numpy.typing import ArrayLike
from scipy import linalg

from playalike.core import validation
from playalike.core.arrays import Floats, Sparse, divide_or_zero, freeze_array, normalize_rows
from playalike.core.errors import InputError
from playalike.core.limits import MAX_PSR_ENTRIES
from playalike.core.parallel import limit_blas_threads
from playalike.inference.pomdp.alphabet import Alphabet, encode_history
from playalike.inference.pomdp.instrument import Instrument

type Test = tuple[tuple[Hashable, Hashable], ...]

# A test is linearly independent of the core tests if its normalized outcome vector is farther than
# this from their span.
_INDEPENDENCE_TOLERANCE = 1e-9
_MIN_PIVOT_RATIO = 0.1  # relative to the largest residual norm
_QR_BATCH_SIZE = 256
_MIN_PROBABILITY = 1e-12


@dataclass(frozen=True, repr=False, eq=False)
class PSR:
    """A linear predictive state representation of rank r.

    Attributes:
        start: (r,) state before the first action.
        operators: (A, O, r, r), the update matrices M.
        weights: (A, O, r), the prediction vectors m.
        tests: the core tests, as sequences of (action, report) pairs. Empty for a learned PSR,
            whose state is a linear transform of the probabilities of many tests.
    """

    start: Floats
    operators: Floats
    weights: Floats
    actions: Alphabet
    reports: Alphabet
    tests: tuple[Test, ...] = ()

    @classmethod
    @limit_blas_threads()
    def from_instrument(cls, instrument: Instrument) -> PSR:
        """Build an exact PSR, whose core tests determine all test probabilities at any belief."""
        state_operators, actions, reports = (
            instrument.operators,
            instrument.actions,
            instrument.reports,
        )
        state_count, event_count = len(instrument.states), len(actions) * len(reports)
        tests, outcomes = _find_core_tests(state_operators, event_count)
        rank, column_norms = len(tests), np.linalg.norm(outcomes, axis=0)
        # Long tests have small probabilities, so columns are normalized before the inversion.
        pseudoinverse = np.linalg.pinv(outcomes / column_norms, rtol=0) / column_norms[:, None]
        coefficients = pseudoinverse @ (state_operators @ outcomes).reshape(state_count, -1)
        operators = np.moveaxis(coefficients.reshape(rank, len(actions), len(reports), rank), 0, 2)
        events = [(action, report) for action in actions for report in reports]
        return cls(
            freeze_array(instrument.start @ outcomes),
            freeze_array(np.ascontiguousarray(operators)),
            freeze_array(operators[..., 0].copy()),  # Core test 0 is the empty test.
            actions,
            reports,
            tuple(tuple(events[event_code] for event_code in test) for test in tests),
        )

    @property
    def rank(self) -> int:
        """The dimension r of a state."""
        return len(self.start)

    def predict(self, state: ArrayLike, action: Hashable) -> Floats:
        """Return the distribution of the next report, shape (O,), with negative estimates as 0."""
        probabilities = self.weights[self.actions.find_index(action)] @ self._validate_state(state)
        return normalize_rows(probabilities.clip(min=0))

    def update(self, state: ArrayLike, action: Hashable, report: Hashable) -> Floats:
        """Return the state, shape (r,), after `action` and its `report`."""
        return self.filter([action], [report], state)[1]

    def filter(
        self,
        actions: Iterable[Hashable],
        reports: Iterable[Hashable],
        start: ArrayLike | None = None,
    ) -> Floats:
        """Return the initial state and the state after each of n steps, shape (n + 1, r)."""
        states = [self.start if start is None else self._validate_state(start)]
        for step, event in enumerate(encode_history(self.actions, actions, self.reports, reports)):
            if abs(probability := states[-1] @ self.weights[event]) < _MIN_PROBABILITY:
                raise InputError(
                    f"reports[{step}] is impossible given the preceding steps, so the next state "
                    "is undefined. Correct the report or the model."
                )
            states.append(states[-1] @ self.operators[event] / probability)
        return np.array(states)

    def _validate_state(self, state: ArrayLike) -> Floats:
        return validation.validate_finite_array("state", state, self.start.shape)

    def __repr__(self) -> str:
        return f"PSR(rank {self.rank}, {len(self.actions)} actions, {len(self.reports)} reports)"


def check_table_size(entry_count: int, remedy: str) -> None:
    """Raise `InputError`, ending with `remedy`, if `entry_count` exceeds `MAX_PSR_ENTRIES`."""
    if entry_count > MAX_PSR_ENTRIES:
        raise InputError(
            f"This PSR needs a table of {entry_count:,} entries; expected at most "
            f"{MAX_PSR_ENTRIES:,}. {remedy}"
        )


def _find_core_tests(operators: Sparse, event_count: int) -> tuple[list[tuple[int, ...]], Floats]:
    """Return the core tests, empty test first, and their probabilities by state, shape (S, r).

    `operators` has shape (S * `event_count`, S), and an event is an (action, report) pair. Only
    one-event extensions of core tests need to be checked. Those farthest from the current span are
    added first, by pivoted QR, which keeps the PSR's operators well conditioned.
    """
    state_count = operators.shape[1]
    tests: list[tuple[int, ...]] = [()]
    candidates: list[tuple[int, int]] = []  # (first event, index of the core test after it)
    outcomes, basis, residuals = (
        np.ones((state_count, 1)),
        np.full((state_count, 1), state_count**-0.5),
        np.zeros((state_count, 0)),
    )
    new_test_count = 1
    while True:
        check_table_size(
            state_count * event_count * len(tests), "Reduce the instrument with quotient first."
        )
        extensions = (operators @ outcomes[:, -new_test_count:]).reshape(state_count, -1)
        candidates += product(range(event_count), range(len(tests) - new_test_count, len(tests)))
        residuals = np.hstack(
            [residuals, divide_or_zero(extensions, np.linalg.norm(extensions, axis=0))]
        )
        residuals -= basis @ (basis.T @ residuals)
        residual_norms = np.linalg.norm(residuals, axis=0)
        order = np.argsort(-residual_norms, kind="stable")[
            : np.count_nonzero(residual_norms > _INDEPENDENCE_TOLERANCE)
        ]
        if not len(order) or len(tests) == state_count:
            return tests, outcomes
        residuals, candidates = residuals[:, order], [candidates[index] for index in order]
        _, r_factor, pivots = linalg.qr(
            residuals[:, :_QR_BATCH_SIZE], mode="economic", pivoting=True
        )
        min_pivot = max(_INDEPENDENCE_TOLERANCE, _MIN_PIVOT_RATIO * residual_norms.max())
        new_test_count = max(1, int(np.count_nonzero(np.abs(r_factor.diagonal()) > min_pivot)))
        selected = [candidates[index] for index in pivots[:new_test_count]]
        tests += [(event, *tests[test_index]) for event, test_index in selected]
        new_outcomes = np.transpose(
            [
                operators[event::event_count] @ outcomes[:, test_index]
                for event, test_index in selected
            ]
        )
        outcomes = np.hstack([outcomes, new_outcomes])
        basis = np.linalg.qr(outcomes)[0]
