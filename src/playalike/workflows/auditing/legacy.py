"""Verification of audits in format 1, which stores only the first path of each episode."""

from pathlib import Path

import numpy as np

from playalike.core.intervals import estimate_clustered_mean
from playalike.core.storage.npz import read_arrays
from playalike.evaluation.certificate import Audit, Certificate
from playalike.evaluation.sample_drift import estimate_sample_drift
from playalike.workflows.auditing.statistics import CANDIDATE, INCUMBENT, SOURCE, compute_scores

_AFTER_TRUNCATION = 2


def recompute_legacy_audit(agent_directory: Path, certificate: Certificate, stated: Audit) -> Audit:
    """Return `stated` with its estimates recomputed from its episodes, by the test of format 1."""
    arrays = read_arrays(agent_directory / "evidence/audit.npz", 1)
    scores = compute_scores(arrays["returns"], arrays["steps"], certificate)
    gain = estimate_clustered_mean(
        scores[:, CANDIDATE] - scores[:, INCUMBENT], np.arange(len(scores)), "audited"
    )
    paths = arrays["paths"][:, [SOURCE, CANDIDATE]]
    paths = np.where(
        (paths == _AFTER_TRUNCATION).any(axis=1, keepdims=True), _AFTER_TRUNCATION, paths
    )
    drift = estimate_sample_drift(paths[:, 0], paths[:, 1], "audited")
    return stated.model_copy(
        update={
            "passed": gain.low > 0 and drift.low <= certificate.budget,
            "pairs": len(scores),
            "incumbent_value": float(scores[:, INCUMBENT].mean()),
            "gain": gain,
            "drift": drift,
        }
    )
