"""Storage of the episodes of an agent's audits, one file per audit.

The files are stored under the agent's digest, so a different agent that is later written to the
same directory starts with no audits.
"""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from playalike.core.storage.npz import read_arrays, write_arrays
from playalike.runtime.agent import Agent
from playalike.workflows.auditing.paired_rollouts import RolloutBatch

FORMAT = 2  # Format 1 is read by `legacy`.
_EPISODE_KEYS = ("returns", "steps", "fallbacks", "symbol_counts", "is_truncated", "symbols")


@dataclass(frozen=True)
class AuditRun:
    """The episodes that one audit added.

    Attributes:
        series: an index shared by audits with the same game and incumbent, which are pooled.
        incumbent_digest: empty if the incumbent is the clone.
        look_count: the number of sample sizes (interim looks) at which the audit could stop.
    """

    rollouts: RolloutBatch
    series: int
    game: str
    incumbent: str
    incumbent_digest: str
    seed: int
    look_count: int


def compute_agent_digest(agent: Agent) -> str:
    """Return a digest of the policy and the clone of `agent`, independent of their row order."""
    return hashlib.sha256(repr(sorted(agent.table.list_labeled_rows())).encode()).hexdigest()[:16]


class AuditHistory:
    """The stored audits of `agent` in `agent_directory`, in chronological order."""

    def __init__(self, agent_directory: Path, agent: Agent) -> None:
        self._subdirectory = Path("evidence", "audits", compute_agent_digest(agent))
        self.runs: list[AuditRun] = []
        for _ in (agent_directory / self._subdirectory).glob("[0-9]*.npz"):
            arrays = read_arrays(agent_directory / self._get_next_path(), FORMAT)
            self.runs.append(
                AuditRun(
                    RolloutBatch(*(arrays[name] for name in _EPISODE_KEYS)),
                    int(arrays["series"]),
                    str(arrays["game"]),
                    str(arrays["incumbent"]),
                    str(arrays["incumbent_digest"]),
                    int(arrays["seed"]),
                    int(arrays["look_count"]),
                )
            )

    def append_run(self, run: AuditRun, staging_directory: Path) -> None:
        """Write `run` under `staging_directory`, and append it to `runs`."""
        symbols = run.rollouts.symbols
        arrays = dict(zip(_EPISODE_KEYS, run.rollouts, strict=True)) | {
            "symbols": symbols.astype(np.min_scalar_type(symbols.max())),
            "format": FORMAT,
            "series": run.series,
            "game": run.game,
            "incumbent": run.incumbent,
            "incumbent_digest": run.incumbent_digest,
            "seed": run.seed,
            "look_count": run.look_count,
        }
        write_arrays(staging_directory / self._get_next_path(), arrays)
        self.runs.append(run)

    def _get_next_path(self) -> Path:
        return self._subdirectory / f"{len(self.runs) + 1}.npz"
