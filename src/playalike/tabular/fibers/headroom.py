"""The gain that is achievable at zero drift, by state, and the constraints that limit it."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations

import numpy as np
import polars as pl
from numpy.typing import ArrayLike
from scipy import sparse

from playalike.core.arrays import Floats, Ints, Mask, factorize_columns
from playalike.core.errors import InputError
from playalike.core.intervals import format_number
from playalike.core.parallel import limit_blas_threads
from playalike.tabular.fibers.geometry import project_to_nullspace
from playalike.tabular.fibers.predictive import build_source_fibers
from playalike.tabular.fibers.signatures import split_by_clock
from playalike.tabular.fibers.solve import solve_unconstrained
from playalike.tabular.mdp.semantics import Semantics
from playalike.tabular.mdp.values import (
    compute_advantages,
    compute_start_value,
    compute_state_values,
)
from playalike.tabular.mdp.world import World

_RELATIVE_TOLERANCE = 1e-9
_MAX_PAIRED_LABELS = 6


@dataclass(frozen=True, repr=False, eq=False)
class Headroom:
    """The gain that is achievable while the source's path distribution is exactly preserved.

    All figures are exact in the world. `costs` maps each component of the style to the additional
    gain if that component were unobserved, in descending order. `distinctions` does the same for
    merging two situation labels or two intent labels, if there are at most six of that kind.
    """

    rank: Ints  # (S,): the number of independent constraints
    free: Ints  # (S,): the dimension of their null space
    slope: Floats  # (S,): the norm of the action values projected onto that null space
    gain: float
    unconstrained_gain: float
    path_determines_reward: bool
    costs: dict[str, float]
    distinctions: dict[str, float]

    @property
    def reward_varies(self) -> Mask:
        """The (S,) mask of states in which some null-space direction changes the value."""
        return self.slope > 0

    def table(self) -> pl.DataFrame:
        """Return a table with one row per state."""
        names = ("rank", "free", "reward_varies", "slope")
        return pl.DataFrame({name: getattr(self, name) for name in names}).with_row_index("state")

    def __repr__(self) -> str:
        lines = [
            f"At zero drift the gain is {format_number(self.gain)}; with no constraint it is "
            f"{format_number(self.unconstrained_gain)}.",
            f"Of {np.count_nonzero(self.rank):,} states, {np.count_nonzero(self.free):,} have free "
            f"directions, and in {self.reward_varies.sum():,} the value varies along them.",
        ]
        if self.path_determines_reward:
            lines.append("The path determines the reward, so no gain is possible without drift.")
        for kind, costs in (("part of the style", self.costs), ("distinction", self.distinctions)):
            name, cost = next(iter(costs.items()), ("", 0.0))
            if cost > 0:
                lines.append(f"The costliest {kind} is {name}: it costs {format_number(cost)}.")
        return "\n".join(lines)


@limit_blas_threads()
def headroom(world: World, semantics: Semantics, source: ArrayLike) -> Headroom:
    """Analyze the gain that `improve(drift=0)` can achieve over the (S, A) policy `source`."""
    source = world.validate_policy("source", source)
    values, fibers = (
        compute_state_values(world, source, "source"),
        build_source_fibers(world, semantics, source),
    )
    source_value = float(world.start @ values)
    tolerance = _RELATIVE_TOLERANCE * max(np.abs(values).max(), np.abs(world.rewards).max())

    def zero_below_tolerance(amount: Floats | float) -> Floats:
        return np.where(amount > tolerance, amount, 0.0)

    def compute_costs(ablations: Iterator[tuple[str, Semantics]]) -> dict[str, float]:
        gains = {}
        for name, ablated_semantics in ablations:
            ablated_value = compute_start_value(
                world, build_source_fibers(world, ablated_semantics, source).find_best_policy()
            )
            gains[name] = float(zero_below_tolerance(ablated_value - optimal_value))
        return dict(sorted(gains.items(), key=lambda item: -item[1]))

    optimal_value, rank = (
        compute_start_value(world, fibers.find_best_policy()),
        np.diff(fibers.equalities.bounds),
    )
    direction = project_to_nullspace(
        fibers.equalities, world.allowed, compute_advantages(world, source, values)
    )
    return Headroom(
        rank=rank,
        free=world.allowed.sum(axis=1) - rank,
        slope=zero_below_tolerance(np.linalg.norm(direction, axis=1)),
        gain=float(zero_below_tolerance(optimal_value - source_value)),
        unconstrained_gain=float(
            zero_below_tolerance(_compute_optimal_value(world) - source_value)
        ),
        path_determines_reward=is_reward_path_determined(world, semantics),
        costs=compute_costs(_iterate_component_ablations(semantics)),
        distinctions=compute_costs(_iterate_label_merges(semantics)),
    )


def is_reward_path_determined(world: World, semantics: Semantics) -> bool:
    """Return whether every action's reward is the expectation of one function of (q, c, q').

    On the event clock this determines the value only at discount 1, because the number of steps
    between events is unconstrained.
    """
    if semantics.clock == "event" and world.discount < 1:
        return not world.rewards.any()
    visible, observation = (
        sparse.coo_array(split_by_clock(world, semantics)[0]),
        semantics.encode_observations(world),
    )
    symbol = factorize_columns(
        semantics.get_intent_table(world).ravel()[visible.row], observation[visible.col]
    )
    shape = (world.rewards.size, symbol.max(initial=0) + 1)
    signatures = sparse.csr_array((visible.data, (visible.row, symbol)), shape=shape)
    situation, rewards = np.repeat(observation, world.n_actions), world.rewards.ravel()
    order = np.argsort(situation, kind="stable")
    for pair_indices in np.split(order, np.flatnonzero(np.diff(situation[order])) + 1):
        situation_signatures = signatures[pair_indices]
        design_matrix = situation_signatures[:, np.unique(situation_signatures.indices)].toarray()
        residuals = (
            rewards[pair_indices]
            - design_matrix @ np.linalg.lstsq(design_matrix, rewards[pair_indices])[0]
        )
        if np.abs(residuals).max() > _RELATIVE_TOLERANCE * np.abs(rewards).max():
            return False
    return True


def _compute_optimal_value(world: World) -> float:
    try:
        return solve_unconstrained(world).value
    except InputError:  # At discount 1, some cycle has an unbounded return.
        return np.inf


def _iterate_component_ablations(semantics: Semantics) -> Iterator[tuple[str, Semantics]]:
    """Yield a description and the `Semantics`, for each component of the style removed."""
    situation, intent, clock = semantics.situation, semantics.intent, semantics.clock
    if intent.any():
        yield "the intents", Semantics(situation, 0 * intent, clock)
    if situation.any():
        yield "the situations", Semantics(0 * situation, intent, clock)
    if clock == "step":
        yield "the pace (the step clock)", Semantics(situation, intent, "event")


def _iterate_label_merges(semantics: Semantics) -> Iterator[tuple[str, Semantics]]:
    """Yield a description and the `Semantics`, for each pair of labels merged."""
    codes = {"situation": semantics.situation, "intent": semantics.intent}
    for kind, labels in zip(
        codes, (semantics.situation_labels, semantics.intent_labels), strict=True
    ):
        for first_code, second_code in combinations(
            range(len(labels) * (len(labels) <= _MAX_PAIRED_LABELS)), 2
        ):
            merged_codes = codes | {
                kind: np.where(codes[kind] == second_code, first_code, codes[kind])
            }
            name = f'telling the {kind} "{labels[first_code]}" from "{labels[second_code]}"'
            yield (
                name,
                Semantics(merged_codes["situation"], merged_codes["intent"], semantics.clock),
            )
