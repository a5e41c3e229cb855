"""Posterior sampling over identities: an agent that keeps one hypothesis until it is reset.

At each reset the agent samples one joint hypothesis of identity and world, called a branch. Suppose
that its posterior has total variation ε from the exact one, and that step t has total variation ζ_t
from the source's. Coupling the branch and then each step shows that the paths differ with
probability at most 1 - (1 - ε) Π (1 - ζ_t).
"""

import random
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from playalike.core import validation
from playalike.core.errors import InputError
from playalike.core.sparse_rows import validate_distributions
from playalike.runtime.agent import Agent, derive_agent_seed
from playalike.tabular.fibers.solution import FiberSolution


@dataclass(frozen=True)
class BranchCertificate:
    """A model-exact bound on the drift from the exact posterior's mixture of sources."""

    drift_bound: float
    posterior_error: float  # ε
    executor_error: float  # 1 - Π (1 - ζ_t)
    horizon: int


class BranchingAgent:
    """Follows one sampled branch from each `reset` to the next. `branch` is its key.

    Args:
        branches: maps each joint hypothesis, such as ("red", "wet court"), to its policy: an
            `Agent`, or a `FiberSolution`, whose states and actions are integer indices.
        posterior: the probabilities of the branches, in the same order or by key.
    """

    def __init__(
        self,
        branches: Mapping[Hashable, Agent | FiberSolution],
        posterior: ArrayLike | Mapping[Hashable, float],
    ) -> None:
        if not isinstance(branches, Mapping) or not branches:
            raise InputError(
                "branches is empty or not a mapping. Pass a dictionary from hypotheses to agents."
            )
        for name, player in branches.items():
            if not isinstance(player, Agent | FiberSolution):
                raise InputError(
                    f"branches[{name!r}] has type {type(player).__name__}. "
                    "Pass an Agent or a FiberSolution."
                )
        if isinstance(posterior, Mapping):
            if unknown_keys := [
                name for name in posterior if posterior[name] and name not in branches
            ]:
                raise InputError(
                    f"posterior has the key {unknown_keys[0]!r}, which is not in branches. "
                    "Add that branch, or set its probability to 0."
                )
            posterior = [posterior.get(name, 0) for name in branches]
        self._branches = dict(branches)
        self._posterior = validate_distributions("posterior", posterior, (len(branches),)).tolist()
        self._random = random.Random()
        self.reset()

    def reset(self, seed: int | None = None) -> None:
        """Sample a new branch. `seed` makes this and all later samples reproducible."""
        if seed is not None:
            self._random.seed(derive_agent_seed(seed))
        [self.branch] = self._random.choices(list(self._branches), self._posterior)
        self._player = self._branches[self.branch]
        if isinstance(self._player, Agent):
            self._player.reset(self._random.getrandbits(64))

    def act(self, state: Any, legal: Iterable[Any] | None = None) -> Any:
        """Sample an action from the current branch, restricted to `legal` if that is given."""
        if isinstance(self._player, Agent):
            return self._player.act(state, legal)
        policy = self._player.policy
        probabilities = policy[validation.validate_integer("state", state, 0, len(policy) - 1)]
        if legal is not None:
            probabilities = probabilities * np.isin(np.arange(len(probabilities)), list(legal))
        if not probabilities.any():
            raise InputError(
                f"Branch {self.branch!r} has probability 0 for every legal action in state "
                f"{state}. Check state and legal."
            )
        return self._random.choices(range(len(probabilities)), probabilities.tolist())[0]

    def certificate(
        self, horizon: int, posterior_error: float, zeta: ArrayLike | None = None
    ) -> BranchCertificate:
        """Bound the drift over `horizon` steps, in the world of the sampled branch.

        Args:
            horizon: in steps.
            posterior_error: ε, as from `playalike.posterior_error`; 0 for an exact posterior.
            zeta: the total variation of one step, as a scalar or with shape (horizon,). The
                default is the largest ζ of the branches, which must then be fiber solutions.
        """
        horizon = validation.validate_integer("horizon", horizon, 0)
        posterior_distance = validation.validate_unit_interval("posterior_error", posterior_error)
        step_errors = validation.validate_finite_array(
            "zeta", self._get_max_zeta() if zeta is None else zeta
        )
        if (
            step_errors.shape not in ((), (horizon,))
            or ((step_errors < 0) | (step_errors > 1)).any()
        ):
            raise InputError(
                f"zeta is {zeta!r}. Pass one number in [0, 1], or a sequence of {horizon}."
            )
        coupling_probability = float(
            np.prod(1 - step_errors) if step_errors.ndim else (1 - step_errors) ** horizon
        )
        return BranchCertificate(
            1 - (1 - posterior_distance) * coupling_probability,
            posterior_distance,
            1 - coupling_probability,
            horizon,
        )

    def _get_max_zeta(self) -> float:
        solutions = [
            branch for branch in self._branches.values() if isinstance(branch, FiberSolution)
        ]
        if len(solutions) < len(self._branches):
            raise InputError(
                "zeta is required, because a branch is an Agent, which has no per-step bound. "
                "Pass zeta."
            )
        return max(branch.zeta for branch in solutions)

    def __repr__(self) -> str:
        return f"BranchingAgent({len(self._branches)} branches, playing {self.branch!r})"
