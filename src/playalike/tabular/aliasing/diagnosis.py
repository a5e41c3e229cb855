"""The result of testing whether the declared state is Markov, and its JSON format."""

import json
from dataclasses import dataclass
from typing import Any

from playalike.core.intervals import Estimate, format_p_value
from playalike.tabular.aliasing.aliased_states import AliasedState, History
from playalike.tabular.aliasing.count_model_checks import Checks
from playalike.tabular.aliasing.memory_checks import HorizonGap, Probe, Uncertainty
from playalike.tabular.aliasing.omitted_variables import OmittedVariable
from playalike.tabular.aliasing.transition_sample import Channel

_FORMAT_VERSION = 1
SIGNIFICANCE_LEVEL = 0.05


@dataclass(frozen=True)
class Finding:
    """The test of whether the history predicts one channel.

    `p_value` accounts for the selection of the feature and for the number of channels. `effect` is
    the fraction of the residual variance, given the state, that the history explains on held-out
    steps. `cue` describes the most predictive feature, or is None if the test is not significant.
    `by_lag` holds the highest screening score at lags 1, 2, ...
    """

    channel: Channel
    p_value: float
    effect: float
    cue: str | None
    by_lag: list[float]


_STORED_KEYS: dict[type, tuple[str, ...]] = {
    Finding: ("channel", "p_value", "effect", "cue", "by_lag"),
    AliasedState: ("state", "kind", "steps", "nats", "cue", "action", "measure", "histories"),
    History: ("label", "steps", "mean", "best_action"),
    OmittedVariable: ("column", "channel", "removes"),
    Checks: ("horizon", "uncertainty", "probe", "ablation"),
    HorizonGap: ("one_step", "rollout", "gap"),
    Uncertainty: ("entropy", "log_loss", "gain"),
    Probe: ("accuracy", "chance", "threshold", "horizon"),
    Estimate: ("estimate", "low", "high", "basis"),
}


@dataclass(frozen=True, repr=False)
class Diagnosis:
    """The channels and states that are aliased, and the columns or memory that would fix them."""

    player: str | None
    steps: int
    findings: list[Finding]
    states: list[AliasedState]
    columns: list[OmittedVariable]
    memory: list[str]  # a description of each learned register
    checks: Checks

    @property
    def p_value(self) -> float:
        """The smallest corrected p-value of the findings, for the hypothesis of a Markov state."""
        return min((finding.p_value for finding in self.findings), default=1.0)

    @property
    def aliased(self) -> bool:
        """Whether the test is significant at level 0.05."""
        return self.p_value <= SIGNIFICANCE_LEVEL

    @property
    def effect(self) -> float:
        """The largest effect among the significant findings, or 0."""
        return max((finding.effect for finding in self.findings if finding.cue), default=0.0)

    def sentence(self) -> str:
        """Return the verdict as one sentence."""
        if not self.findings:
            return "There is nothing to test: episodes are one step long, or nothing varies."
        if not self.aliased:
            return f"No sign that history matters beyond the state, in {self.steps:,} steps."
        *first_names, last_name = (
            f"the {finding.channel}" for finding in self.findings if finding.cue
        )
        channel_list = f"{', '.join(first_names)} and {last_name}" if first_names else last_name
        return f"The state is not enough: history predicts {channel_list}."

    def to_json(self) -> str:
        """Serialize the diagnosis, with the summary keys first."""
        keys = (
            "aliased",
            "p_value",
            "effect",
            "player",
            "steps",
            "findings",
            "states",
            "columns",
            "memory",
            "checks",
        )
        document = {"format": _FORMAT_VERSION} | {key: getattr(self, key) for key in keys}
        return json.dumps(document, indent=2, default=_encode_json)

    def __repr__(self) -> str:
        verdict = "aliased" if self.aliased else "not aliased"
        return f"Diagnosis({verdict}, p {format_p_value(self.p_value)}, effect {self.effect:.2g})"


def _encode_json(value: Any) -> Any:
    keys = _STORED_KEYS.get(type(value))
    return {key: getattr(value, key) for key in keys} if keys else value.tolist()
