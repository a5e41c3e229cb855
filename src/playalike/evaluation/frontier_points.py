"""The gain-drift frontier of several policy improvement methods."""

from dataclasses import dataclass, field

import polars as pl

from playalike.core.arrays import Floats
from playalike.core.intervals import Estimate

AGENT_METHOD = "playalike"


@dataclass(frozen=True, eq=False)
class Point:
    """The gain and drift of one method at one drift budget. `policy` is set in a known world."""

    method: str
    budget: float
    gain: Estimate
    drift: Estimate
    policy: Floats | None = field(default=None, repr=False)


@dataclass(frozen=True, repr=False)
class Frontier:
    """The frontier points of several methods, with gains in `unit`."""

    points: tuple[Point, ...]
    unit: str

    def of(self, method: str) -> list[Point]:
        """Return the points of `method`, sorted by increasing budget."""
        return sorted(
            (point for point in self.points if point.method == method),
            key=lambda point: point.budget,
        )

    def table(self) -> pl.DataFrame:
        """Return a data frame with one row per point."""
        return pl.DataFrame(
            {"method": point.method, "budget": float(point.budget)}
            | _build_estimate_columns("gain", point.gain)
            | _build_estimate_columns("drift", point.drift)
            for point in self.points
        )

    def __repr__(self) -> str:
        return "\n".join(
            f"{point.method:>9} within {point.budget:<5g} gain {point.gain}, drift {point.drift}"
            for point in self.points
        )


def _build_estimate_columns(name: str, estimate: Estimate) -> dict[str, float | str]:
    return {
        name: estimate.estimate,
        f"{name}_low": estimate.low,
        f"{name}_high": estimate.high,
        f"{name}_basis": estimate.basis,
    }
