"""Total variation bounds on the histories and the posteriors of an approximate quotient."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from playalike.core import validation
from playalike.core.arrays import sum_by_index
from playalike.core.errors import InputError
from playalike.core.partition_refinement import select_state_rows, sum_block_columns
from playalike.inference.pomdp.bisimulation import encode_state_labels
from playalike.inference.pomdp.instrument import Instrument


@dataclass(frozen=True)
class HistoryBound:
    """Total variation distances between two instruments, and the bounds that follow from them.

    The bounds hold for any policy that observes only actions and reports, run in both models.

    Attributes:
        start_error: δ0, between the initial distributions.
        step_errors: ε_t, between the joint distributions of step t's report and next label.
    """

    start_error: float
    step_errors: tuple[float, ...]

    def __post_init__(self) -> None:
        step_errors = (
            validation.validate_unit_interval(f"step_errors[{step}]", error)
            for step, error in enumerate(self.step_errors)
        )
        start_error = validation.validate_unit_interval("start_error", self.start_error)
        vars(self).update(start_error=start_error, step_errors=tuple(step_errors))

    @classmethod
    def between(
        cls, fine: Instrument, labels: ArrayLike, coarse: Instrument, horizon: int
    ) -> HistoryBound:
        """Compute the errors of `coarse` as an approximation of `fine` over `horizon` steps.

        `labels`, shape (S,), labels the states of `fine`. The states of `coarse` are the distinct
        labels in sorted order. Each ε_t is the maximum over states and actions.
        """
        label_names, label_codes = encode_state_labels(labels, len(fine.states))
        action_count, report_count = len(fine.actions), len(fine.reports)
        if (len(coarse.states), len(coarse.actions), len(coarse.reports)) != (
            len(label_names),
            action_count,
            report_count,
        ):
            raise InputError(
                f"coarse is {coarse}; expected {len(label_names)} states, {action_count} actions "
                f"and {report_count} reports. Pass one state for each distinct label, and the "
                "actions and reports of fine."
            )
        differences = abs(
            sum_block_columns(fine.operators, label_codes)
            - select_state_rows(coarse.operators, label_codes, len(label_names))
        )
        step_error = differences.sum(axis=1).reshape(-1, report_count).sum(axis=1).max() / 2
        start_error = np.abs(sum_by_index(label_codes, fine.start) - coarse.start).sum() / 2
        return cls(
            min(1, start_error),
            (min(1, step_error),) * validation.validate_integer("horizon", horizon, 0),
        )

    @property
    def whole(self) -> float:
        """The bound min(1, δ0 + Σ ε_t) on the total variation between history distributions."""
        return min(1.0, self.start_error + sum(self.step_errors))

    def after(self, chance: float, other_chance: float = 0.0) -> float:
        """Bound the total variation between the final beliefs, conditional on an event.

        `chance` and `other_chance` are the event's probabilities in the two models, and one is
        enough. If it exceeds `whole`, the event has positive probability in the other model too.
        """
        max_probability = max(
            validation.validate_unit_interval("chance", chance),
            validation.validate_unit_interval("other_chance", other_chance),
        )
        if max_probability == 0:
            raise InputError(
                "chance and other_chance are both 0, so the event is impossible and the posterior "
                "is undefined. Pass a probability above 0."
            )
        return min(1.0, self.whole / max_probability)
