"""The schema of certificate.json: an agent's verdict, its estimates and their assumptions.

The clone is the behavior-cloned policy of the logged player. Gain is the agent's expected return
minus the clone's. Drift is the total variation between their distributions of observable paths.
"""

import json
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from playalike.core.errors import InputError
from playalike.core.intervals import Estimate, format_number
from playalike.core.migrations import migrate_certificate
from playalike.data.style import Style
from playalike.evaluation.records import Evaluation


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Metrics(_Record):
    """An agent's gain over the clone, and its drift from it."""

    gain: Estimate
    drift: Estimate  # from the start of an episode, up to the horizon
    window_drift: Estimate  # up to the horizon, from a state drawn from the clone's occupancy
    episode_drift: Estimate  # over a full episode; not constrained by the budget
    agent_drift: Estimate  # the averaged agent's larger of the first two, over posterior draws

    @classmethod
    def build_zero(cls) -> Metrics:
        """Return the metrics of an agent that equals the clone: 0 with a zero-width interval."""
        zero = Estimate(0.0, 0.0, 0.0, "held-out")
        return cls(**dict.fromkeys(cls.model_fields, zero))

    @property
    def max_drift(self) -> float:
        """The largest upper confidence limit among the drifts that the budget constrains."""
        return max(self.drift.high, self.window_drift.high, self.agent_drift.high)


class Sample(_Record):
    """The size of the data behind the estimates, and how it was split into folds."""

    steps: int
    player_steps: int
    player_episodes: int
    illegal_steps: int
    players: int
    states: int
    actions: int
    held_out_by: Literal["groups", "contiguous blocks"]
    units: int
    folds: int
    in_roster: bool = False  # the memory and the folds are shared by all players
    played_steps: int = 0  # steps of fresh rollouts, in addition to the logs
    time_limit: int | None = None  # the step count at which the longest episodes were truncated
    copied_episodes: int = 0  # duplicate episodes that were dropped


class CloneFit(_Record):
    """The goodness of fit of a clone, trained on half of the player's data, to the other half."""

    logged_return: float
    unseen_state_share: float | None = None  # fraction of held-out steps in unseen states
    log_loss: float | None  # nats per step
    population_log_loss: float | None
    # Total variation between frequencies of (situation, intent, next situation).
    clone_to_player: float | None
    player_to_self: float | None


class Audit(_Record):
    """The result of fresh paired rollouts in a real game, pooled with earlier audits in that game.

    The last five fields are None in audits from release 0.3.0.
    """

    passed: bool  # the gain's interval is above 0, and the drift's is within the budget
    game: str
    incumbent: str
    pairs: int
    seed: int
    incumbent_value: float
    gain: Estimate  # over the incumbent
    drift: Estimate  # from the clone: a trained observer's advantage, at the start or in any window
    fallback_share: float  # fraction of the agent's steps that used the fallback policy
    outcome: Literal["passed", "failed", "inconclusive"] | None = None
    contradiction: str | None = None  # why the audit refutes the certificate, if it does
    clone_value: Estimate | None = None
    agent_value: Estimate | None = None
    risk: float | None = None  # this audit's alpha, out of 0.05 for all audits of the agent


class Certificate(Metrics):
    """The verdict and its metrics. If it is "unchanged", `candidate` has any rejected metrics."""

    format: Literal[4] = 4
    verdict: Literal["improved", "unchanged", "refuted"]
    reason: str | None
    player: str | None
    source_value: float
    unit: str
    budget: float
    seed: int
    evaluation: Evaluation | None = None  # None up to release 0.3.0, whose method had known faults
    candidate: Metrics | None
    adjusted_gain: dict[str, float]  # keyed by the covariate column that is adjusted for
    memory: list[str]  # the history features in the memory of the agent and the clone
    clone: CloneFit
    sample: Sample
    assumptions: list[str]
    style: Style
    audit: Audit | None = None  # the latest
    earlier_audits: list[Audit] = []

    @model_validator(mode="before")
    @classmethod
    def _migrate_fields(cls, fields: Any) -> Any:
        return migrate_certificate(fields)

    def list_audits(self) -> list[Audit]:
        """Return all audits in chronological order."""
        return [*self.earlier_audits, self.audit] if self.audit else []

    def compare_with_player(self) -> str | None:
        """Return a warning if the latest audit bounds the agent's value below the logged return."""
        agent_value, logged_return = self.audit and self.audit.agent_value, self.clone.logged_return
        if not agent_value or agent_value.high >= logged_return:
            return None
        return (
            f"The agent earns {format_number(agent_value.estimate)}, less than the "
            f"{format_number(logged_return)} of the player's logs."
        )

    def to_json(self) -> str:
        """Serialize to JSON, with the format, verdict, reason, player and unit as leading keys."""
        fields = self.model_dump(mode="json")
        leading_fields = {
            key: fields[key] for key in ("format", "verdict", "reason", "player", "unit")
        }
        return json.dumps(leading_fields | fields, indent=2, ensure_ascii=False) + "\n"

    @classmethod
    def read(cls, path: Path) -> Certificate:
        """Read and validate a file in the format of `to_json`, migrating earlier formats."""
        try:
            return cls.model_validate_json(path.read_bytes())
        except OSError as error:
            raise InputError(
                f"{path}: {error.strerror}. Pass an output directory of `improve`."
            ) from None
        except ValidationError as error:
            first_error = error.errors()[0]
            key = ".".join(map(str, first_error["loc"])) or "JSON"
            raise InputError(f"{path}, {key}: {first_error['msg']}. Restore the file.") from None

    def sentence(self) -> str:
        """Return the verdict as one sentence for a non-technical reader."""
        name = self.player or "the player"
        if self.verdict == "unchanged":
            return f"No improvement on {name} can be shown, so the agent is their clone."
        if self.verdict == "refuted":
            return f"Fresh play contradicted the certificate of this agent of {name}."
        gain_text, unit_text = format_number(self.gain.estimate), self.unit.removeprefix("reward ")
        style, accuracy = self.style.style, (1 + self.drift.estimate) / 2
        return (
            f"The agent earns {gain_text} more {unit_text} than the clone of {name}, and an "
            f"observer of up to {style.horizon} {style.clock}s tells them apart {accuracy:.1%} of "
            "the time, where guessing gives 50%."
        )
