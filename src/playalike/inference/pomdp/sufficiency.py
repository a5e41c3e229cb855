"""Test whether a report is a sufficient statistic: whether it preserves every Bayesian posterior.

Each of M models m gives one of O outcomes o with probability L_m(o). A channel B(o, z) maps the
outcome to one of Z reports z. With Q_m = L_m B, the report is sufficient if and only if
L_m(o) B(o, z) = Q_m(z) ρ(o|z) for a kernel ρ that does not depend on m. It is enough to compare the
posteriors given o and given z under one prior with full support.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from playalike.core import validation
from playalike.core.arrays import Floats, freeze_array, normalize_rows
from playalike.core.errors import InputError
from playalike.core.sparse_rows import validate_distributions


@dataclass(frozen=True, eq=False)
class LostCorrection:
    """A counterexample to sufficiency: a jointly possible outcome and report.

    Under `prior`, their posteriors `after_outcome` and `after_report` differ. All have shape (M,).
    """

    prior: Floats
    outcome: int
    report: int
    after_outcome: Floats
    after_report: Floats


@dataclass(frozen=True, eq=False)
class Sufficiency:
    """Truthy with the `kernel` ρ(o|z), shape (Z, O), or falsy with a `counterexample`."""

    kernel: Floats | None
    counterexample: LostCorrection | None

    def __bool__(self) -> bool:
        return self.kernel is not None


def report_sufficiency(
    likelihoods: ArrayLike, channel: ArrayLike, tolerance: float = 1e-9
) -> Sufficiency:
    """Test whether the output of `channel`, shape (O, Z), is sufficient for `likelihoods`, (M, O).

    `tolerance` is the maximum absolute difference between posteriors under the uniform prior.
    """
    likelihood_table, channel = (
        validate_distributions("likelihoods", likelihoods),
        validate_distributions("channel", channel),
    )
    if likelihood_table.ndim != 2 or channel.ndim != 2 or likelihood_table.shape[1] != len(channel):
        raise InputError(
            f"likelihoods has shape {likelihood_table.shape} and channel has shape "
            f"{channel.shape}; expected (M, O) and (O, Z). Pass one row of channel for each "
            "column of likelihoods."
        )
    tolerance, joint = (
        validation.validate_unit_interval("tolerance", tolerance),
        likelihood_table.mean(axis=0) * channel.T,
    )
    outcome_posteriors, report_posteriors = (
        normalize_rows(likelihood_table.T),
        normalize_rows((likelihood_table @ channel).T),
    )
    max_gap, worst_pair = tolerance, None
    for report, row in enumerate(joint):
        support = np.flatnonzero(row)
        gaps = np.abs(outcome_posteriors[support] - report_posteriors[report]).max(axis=1)
        if gaps.max(initial=0) > max_gap:
            max_gap, worst_pair = gaps.max(), (int(support[gaps.argmax()]), report)
    if worst_pair is None:
        # The kernel's row for a report of probability 0 is arbitrary, and is set to uniform.
        return Sufficiency(
            freeze_array(normalize_rows(joint + ~joint.any(axis=1, keepdims=True))), None
        )
    prior = np.full(len(likelihood_table), 1 / len(likelihood_table))
    return Sufficiency(
        None,
        LostCorrection(
            prior, *worst_pair, outcome_posteriors[worst_pair[0]], report_posteriors[worst_pair[1]]
        ),
    )
