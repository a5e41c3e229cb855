"""A POMDP as the joint kernel K(o, s'|s, a) of report o and next state s', and its Bayes filter.

A report is an observation. S, A and O are the numbers of hidden states, actions and reports. The
marginals of K do not determine the filter: two kernels can share both and differ in posteriors.
"""

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from playalike.core import validation
from playalike.core.arrays import Floats, Sparse, freeze_array
from playalike.core.errors import InputError
from playalike.core.sparse_rows import validate_distributions, validate_sparse_rows
from playalike.inference.pomdp.alphabet import Alphabet, encode_history


@dataclass(frozen=True, init=False, repr=False, eq=False)
class Instrument:
    """A POMDP with a joint kernel of the report and the next state, validated on construction.

    Args:
        joint: (S, A, O, S), or SciPy sparse (S*A, O*S) with row s*A + a and column o*S + s'.
        start: (S,) initial state distribution.
        states, actions, reports: their names. By default, the indices from 0.
        rewards: (S, A) expected reward of each step, by default 0.
        discount: the discount factor, from 0 to 1.

    Methods accept an action or a report by name or by index.
    """

    joint: Sparse
    start: Floats
    states: Alphabet
    actions: Alphabet
    reports: Alphabet
    rewards: Floats
    discount: float

    def __init__(
        self,
        joint: ArrayLike | Sparse,
        start: ArrayLike,
        *,
        states: Iterable[Hashable] | None = None,
        actions: Iterable[Hashable] | None = None,
        reports: Iterable[Hashable] | None = None,
        rewards: ArrayLike | None = None,
        discount: float = 1.0,
    ) -> None:
        start = validate_distributions("start", start, (np.size(start),))
        state_count, table = len(start), _convert_joint_table(joint, len(start))
        state_action_shape = (state_count, table.shape[0] // state_count)
        states, actions = (
            Alphabet.from_names("state", states, state_count),
            Alphabet.from_names("action", actions, state_action_shape[1]),
        )

        def describe_row(row: int) -> str:
            state, action = divmod(row, state_action_shape[1])
            return f"joint: the row of state {states[state]}, action {actions[action]}"

        rewards = validation.validate_finite_array(
            "rewards",
            np.zeros(state_action_shape) if rewards is None else rewards,
            state_action_shape,
        )
        vars(self).update(
            joint=validate_sparse_rows(table, np.ones(table.shape[0], bool), describe_row),
            start=freeze_array(start),
            states=states,
            actions=actions,
            reports=Alphabet.from_names("report", reports, table.shape[1] // state_count),
            rewards=freeze_array(rewards),
            discount=validation.validate_unit_interval("discount", discount),
        )

    @classmethod
    def from_tables(
        cls, transitions: ArrayLike, observations: ArrayLike, start: ArrayLike
    ) -> Instrument:
        """Build the joint kernel from `transitions`, shape (S, A, S), and `observations`.

        `observations` has shape (S, O) or (S, A, O), and its first axis is the next state.
        """
        transition_table, observation_table = (
            validate_distributions("transitions", transitions),
            validate_distributions("observations", observations),
        )
        if transition_table.ndim != 3 or observation_table.shape[:-1] not in (
            transition_table.shape[2:],
            transition_table.shape[:0:-1],
        ):
            raise InputError(
                f"transitions has shape {transition_table.shape} and observations has shape "
                f"{observation_table.shape}. Pass transitions of shape (S, A, S), and observations "
                "of shape (S, O) or (S, A, O)."
            )
        subscripts = "sat,to->saot" if observation_table.ndim == 2 else "sat,tao->saot"
        return cls(np.einsum(subscripts, transition_table, observation_table), start)

    @property
    def operators(self) -> Sparse:
        """The joint kernel reshaped to (S*A*O, S), with row (s*A + a)*O + o."""
        return sparse.csr_array(self.joint.reshape((-1, len(self.states))))

    def predict(self, belief: ArrayLike, action: Hashable) -> Floats:
        """Return the distribution of the next report, shape (O,), given `belief` and `action`."""
        return self._predict_joint(
            self._validate_belief(belief), self.actions.find_index(action)
        ).sum(axis=1)

    def update(self, belief: ArrayLike, action: Hashable, report: Hashable) -> Floats:
        """Return the posterior belief, shape (S,), after `action` and its `report`."""
        return self.filter([action], [report], belief)[1]

    def filter(
        self,
        actions: Iterable[Hashable],
        reports: Iterable[Hashable],
        start: ArrayLike | None = None,
    ) -> Floats:
        """Return the initial belief and the posterior after each of n steps, shape (n + 1, S)."""
        beliefs = [self._validate_belief(start)]
        for step, (probability, belief) in enumerate(
            self._iterate_filter_steps(actions, reports, beliefs[0])
        ):
            if probability == 0:
                raise InputError(
                    f"reports[{step}] is impossible given the preceding steps, so the posterior is "
                    "undefined. Correct the report or the instrument."
                )
            beliefs.append(belief)
        return np.array(beliefs)

    def log_likelihood(
        self,
        actions: Iterable[Hashable],
        reports: Iterable[Hashable],
        start: ArrayLike | None = None,
    ) -> float:
        """Return log P(`reports` | `actions`), which is exactly -inf for an impossible history."""
        probabilities = [
            probability
            for probability, _ in self._iterate_filter_steps(
                actions, reports, self._validate_belief(start)
            )
        ]
        return float(np.log(probabilities).sum()) if all(probabilities) else -np.inf

    def _iterate_filter_steps(
        self, actions: Iterable[Hashable], reports: Iterable[Hashable], belief: Floats
    ) -> Iterator[tuple[float, Floats]]:
        """Yield each report's conditional probability and the posterior (zeros if undefined)."""
        for action, report in encode_history(self.actions, actions, self.reports, reports):
            unnormalized_belief = self._predict_joint(belief, action)[report]
            probability = float(unnormalized_belief.sum())
            belief = unnormalized_belief / (probability or 1)
            yield probability, belief

    def _predict_joint(self, belief: Floats, action: int) -> Floats:
        """Return the joint distribution of the report and the next state, shape (O, S)."""
        state_action_weights = np.zeros(self.rewards.shape)
        state_action_weights[:, action] = belief
        return (state_action_weights.ravel() @ self.joint).reshape(-1, len(belief))

    def _validate_belief(self, belief: ArrayLike | None) -> Floats:
        """Return `belief` as a validated distribution, or `start` if it is None."""
        return (
            self.start
            if belief is None
            else validate_distributions("belief", belief, self.start.shape)
        )

    def __repr__(self) -> str:
        sizes = len(self.states), len(self.actions), len(self.reports)
        return "Instrument({} states, {} actions, {} reports)".format(*sizes)


def _convert_joint_table(joint: ArrayLike | Sparse, state_count: int) -> Sparse:
    """Return `joint` as a CSR matrix of shape (S*A, O*S). Its row sums are not validated."""
    table: Sparse = (
        joint if sparse.issparse(joint) else validation.validate_finite_array("joint", joint)
    )
    shape = table.shape
    if table.ndim == 4 and shape[0] == shape[3] == state_count:
        table = table.reshape((state_count * shape[1], shape[2] * state_count))
    if (
        table.ndim != 2
        or 0 in shape
        or table.shape[0] % state_count
        or table.shape[1] % state_count
    ):
        raise InputError(
            f"joint has shape {shape}, and start has S = {state_count} states. Pass an array of "
            "shape (S, A, O, S), or a sparse matrix of shape (S*A, O*S)."
        )
    return sparse.csr_array(table, dtype=np.float64)
