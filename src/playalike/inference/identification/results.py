"""The results of `identify`. *Nobody* is a person outside the catalog."""

import json
from dataclasses import dataclass

import numpy as np

from playalike.core.arrays import Floats, Ints
from playalike.inference.identification.calibration import Calibration

FORMAT = 1
NOBODY = "nobody in the catalog"


@dataclass(frozen=True, repr=False, eq=False)
class Suspect:
    """The posterior over players for one unknown person, at n checkpoints in their steps."""

    name: str
    players: tuple[str | None, ...]  # the catalog's players, then None for nobody
    steps: Ints  # (n,): the number of steps observed at each checkpoint
    beliefs: Floats  # (n, len(players)): the posterior at each checkpoint
    unseen_steps: int  # the number of steps with a label that is absent from the catalog

    @property
    def ranking(self) -> dict[str | None, float]:
        """Each player's final posterior probability, in descending order. None is nobody."""
        order = np.argsort(-self.beliefs[-1], kind="stable")
        return {self.players[index]: float(self.beliefs[-1, index]) for index in order}

    def leaders(self, count: int) -> dict[str | None, float]:
        """Return the first `count` entries of `ranking`, and the entry for nobody at any rank."""
        ranked = enumerate(self.ranking.items())
        return {
            player: probability
            for rank, (player, probability) in ranked
            if rank < count or player is None
        }

    def __repr__(self) -> str:
        player, probability = next(iter(self.ranking.items()))
        return f"Suspect({self.name!r}: {player or NOBODY}, {format_probability(probability)})"


@dataclass(frozen=True, repr=False, eq=False)
class Identification:
    """The posterior of each person in a query, by name, and the calibration that was used."""

    suspects: dict[str, Suspect]
    nobody: float  # the prior probability of a person outside the catalog
    calibration: Calibration

    def caveats(self) -> list[str]:
        """Return the reasons why the held-out metrics may not apply to this query."""
        messages = [
            f"{suspect.unseen_steps:,} of the {suspect.steps[-1]:,} steps of {suspect.name} have "
            "a label that the catalog lacks."
            for suspect in self.suspects.values()
            if suspect.unseen_steps
        ]
        if self.calibration.blocked:
            messages.append(
                "Too few players have two groups, so blocks of one group were held out. For play "
                "from another day or opponent, the probabilities may be too confident."
            )
        return messages

    def to_json(self) -> str:
        """Return the rankings and the held-out metrics as JSON."""
        queries = [
            {
                "query": suspect.name,
                "steps": int(suspect.steps[-1]),
                "unseen_steps": suspect.unseen_steps,
                "ranking": [
                    {"player": player, "probability": probability}
                    for player, probability in suspect.ranking.items()
                ],
            }
            for suspect in self.suspects.values()
        ]
        parameter_fields = {"sharpness", "slope", "offset"}
        document = {
            "format": FORMAT,
            "queries": queries,
            "nobody_prior": self.nobody,
            "catalog_digest": self.calibration.digest,
            "blocked": self.calibration.blocked,
            "held_out": [
                scale.model_dump(exclude=parameter_fields) for scale in self.calibration.scales
            ],
        }
        return json.dumps(document, indent=2)

    def __repr__(self) -> str:
        return f"Identification({list(self.suspects.values())})"


def format_probability(probability: float) -> str:
    """Format `probability` as a percentage, without rounding it to 0% or 100%."""
    if 0.001 <= probability <= 0.999:
        return f"{probability:.1%}"
    return "under 0.1%" if probability < 0.5 else "over 99.9%"
