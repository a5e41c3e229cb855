"""An agent that, on each turn, samples a skill from the mixture of the current state's region.

A turn has R regions, with A skills in each. A skill is H controls of dimension d, and a state has
dimension k.
"""

from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from playalike.core import validation
from playalike.core.arrays import Floats
from playalike.core.errors import InputError
from playalike.core.storage.npz import read_arrays, write_arrays
from playalike.planning.skills.game import ContinuousGame, Rng, Simulator, Source
from playalike.planning.skills.regions import Regions

FORMAT = 1


@dataclass(frozen=True, eq=False)
class SkillMixture:
    """One turn's skills, and each region's distribution over them. Component 0 is the source."""

    regions: Regions
    skills: Floats  # (R, A, H, d)
    probabilities: Floats  # (R, 1 + A)

    def sample_skills(self, simulator: Simulator, states: Floats, rng: Rng) -> Floats:
        """Return skills, shape (n, H, d). A situation without regions falls back to the source."""
        situations = simulator.compute_situations(states)
        region_indices = self.regions.assign_regions(states, situations)
        cdf = self.probabilities.cumsum(axis=1)[region_indices]
        components = (cdf < rng.random((len(states), 1)) * cdf[:, -1:]).sum(axis=1)
        skills = self.skills[region_indices, components - 1]
        if (
            is_source := (components == 0) | (self.regions.situations[region_indices] != situations)
        ).any():
            skills[is_source] = simulator.sample_source_skills(0, states[is_source], rng)
        return skills


@dataclass(frozen=True, eq=False)
class SkillPolicy:
    """A mixture for each of the first turns. All later turns use the source."""

    engine: Simulator
    mixtures: list[SkillMixture]

    def __call__(self, turn: int, states: Floats, rng: Rng) -> Floats:
        """Return skills, shape (n, H, d), for `states`, shape (n, k)."""
        if turn < len(self.mixtures):
            return self.mixtures[turn].sample_skills(self.engine, states, rng)
        return self.engine.sample_source_skills(turn, states, rng)


class SkillAgent:
    """Plays a continuous game, one control at a time.

    In each episode it follows its skill policy with probability `strength`, and otherwise the
    source. That multiplies both the gain and the drift by exactly `strength`.
    """

    def __init__(self, repertoire: SkillPolicy, strength: float) -> None:
        self._policy, self._simulator, self.strength = repertoire, repertoire.engine, strength
        self._rng = np.random.default_rng()
        self.reset()

    def reset(self, seed: int | None = None) -> None:
        """Start an episode. A `seed` makes the controls reproducible."""
        if seed is not None:
            # A separate random stream, in case the game is given the same seed.
            self._rng = np.random.default_rng([validation.validate_integer("seed", seed, 0), 1])
        is_skill_episode = self._rng.random() < self.strength
        self._episode_policy = (
            self._policy if is_skill_episode else self._simulator.sample_source_skills
        )
        self._turn = 0
        self._pending_controls: list[Floats] = []  # in reverse order

    def act(self, state: ArrayLike) -> Floats:
        """Return the control, shape (d,), for `state`, shape (k,). Call it once per step."""
        if not self._pending_controls:
            states = validation.validate_finite_array(
                "state", state, (self._simulator.state_size,)
            )[None]
            self._pending_controls = list(
                self._episode_policy(self._turn, states, self._rng)[0, ::-1]
            )
            self._turn += 1
        return self._pending_controls.pop()

    def source(self) -> SkillAgent:
        """Return the source policy, as an agent with the same interface."""
        return SkillAgent(self._policy, 0.0)

    def save(self, path: str | PathLike[str]) -> None:
        """Write the skills as plain arrays, in NumPy's .npz format."""
        mixtures = self._policy.mixtures
        arrays: dict[str, Any] = {
            "format": FORMAT,
            "strength": self.strength,
            "turns": len(mixtures),
        }
        for turn, mixture in enumerate(mixtures):
            turn_arrays = {
                "centres": mixture.regions.centers,
                "situations": mixture.regions.situations,
                "scale": mixture.regions.scale,
                "skills": mixture.skills,
                "chances": mixture.probabilities,
            }
            arrays |= {f"{name}-{turn}": array for name, array in turn_arrays.items()}
        write_arrays(Path(path), arrays)

    @classmethod
    def load(cls, path: str | PathLike[str], game: ContinuousGame, source: Source) -> SkillAgent:
        """Read a file from `save`. `game` and `source` are code, so they are not stored in it."""
        simulator, arrays, mixtures = Simulator(game, source), read_arrays(Path(path), FORMAT), []
        for turn in range(int(arrays["turns"])):
            names = ("centres", "situations", "scale", "skills", "chances")
            *region_arrays, skills, probabilities = (arrays[f"{name}-{turn}"] for name in names)
            if (len(region_arrays[2]), skills.shape[2:]) != (
                simulator.state_size,
                simulator.skill_shape,
            ):
                raise InputError(
                    f"{path} is for another game: it has state size {len(region_arrays[2])} and "
                    f"skill shape {skills.shape[2:]}; expected {simulator.state_size} and "
                    f"{simulator.skill_shape}. Pass the game and the source that it was built with."
                )
            mixtures.append(SkillMixture(Regions(*region_arrays), skills, probabilities))
        return cls(SkillPolicy(simulator, mixtures), float(arrays["strength"]))

    def __repr__(self) -> str:
        skill_count = sum(
            np.count_nonzero(mixture.probabilities[:, 1:]) for mixture in self._policy.mixtures
        )
        return f"SkillAgent({skill_count:,} skills, used in {self.strength:.0%} of episodes)"
