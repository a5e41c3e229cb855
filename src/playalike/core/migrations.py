"""In-memory migration of older storage formats. No file on disk is modified.

Each function takes a parsed file of any released format, and returns it with the keys of the
current one. Importing this module needs only the standard library.
"""

from contextlib import suppress
from typing import Any


def migrate_agent_header(header: dict[str, Any], certificate: dict[str, Any]) -> dict[str, Any]:
    """Upgrade agent.json. Format 1 has no memory, and format 2 no bins.

    Up to release 0.3.0, only the style in `certificate` records whether action masks apply.
    """
    has_legal_column = False
    with suppress(LookupError, TypeError):
        has_legal_column = bool(certificate["style"]["columns"]["legal"])
    return {"memory": None, "bins": {}, "obeys_masks": has_legal_column} | header


def migrate_certificate(fields: Any) -> Any:
    """Upgrade certificate.json. Format 1 has no memory; 2 and 3 lack only keys with defaults."""
    if not isinstance(fields, dict) or fields.get("format") not in (1, 2, 3):
        return fields
    if fields["format"] == 1:
        fields["memory"] = []
        with suppress(LookupError, TypeError):  # Validation reports the missing key later.
            fields["style"]["style"]["memory"] = 0
    return fields | {"format": 4}


def migrate_evidence_arrays(arrays: dict[str, Any]) -> dict[str, Any]:
    """Upgrade evidence/whole.npz, leaving its "format" entry unchanged.

    Format 1 has no tied transition rows. In formats 1 and 2 the folds' MDPs hold the held-out
    rewards, so the only correction is a Student t interval, widened for overlapping folds.
    """
    if arrays["format"] > 2:
        return arrays
    import numpy as np
    from scipy import special

    half_width = special.stdtrit(arrays["freedom"], 0.975) * np.sqrt(2) * arrays["standard_error"]
    return {
        "twin": np.arange(arrays["steps"].size).reshape(arrays["steps"].shape),
        "issued": np.frombuffer(b"null", np.uint8),
        "gain_correction": 0.0,
        "gain_low_correction": -half_width - arrays["confounded"],
        "gain_high_correction": half_width,
        "source_value_correction": 0.0,
        "drift_correction": 0.0,
        "drift_low_correction": 0.0,
        "drift_high_correction": 0.0,
    } | arrays
