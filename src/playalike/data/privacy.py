"""Redaction of other people's names from the files that a user may share."""

import hashlib
import re

from playalike.core.labels import canonicalize_label, compute_lenient_key, normalize_name
from playalike.data.table import Column

DIGEST_PREFIX = "sha256:"
_PERSON_COLUMN_PATTERN = re.compile(
    r"(^|_)(opp(onent)?|rival|enemy|partner|teammate|against|vs|versus|winner|loser)(_?(id|name))?$"
)


def contains_person_names(column: Column, player: Column | None) -> bool:
    """Return whether `column` may name people, by its header or labels shared with `player`."""
    if _PERSON_COLUMN_PATTERN.search(normalize_name(column.name).replace(" ", "_")):
        return True
    if player is None:
        return False
    # Exclude short numeric labels, which unrelated columns also contain.
    names = player.labels.filter(player.labels.str.contains(r"\p{L}|\d{4}"))
    return bool(
        column.labels.is_in(names.implode()).sum() * 2
        >= min(len(column.labels), len(player.labels))
    )


def compute_label_digest(label: str) -> str:
    """Return the digest that replaces `label` in a stored [where], and selects the same rows."""
    if label.startswith(DIGEST_PREFIX):
        return label
    return (
        DIGEST_PREFIX
        + hashlib.sha256(compute_lenient_key(canonicalize_label(label)).encode()).hexdigest()[:32]
    )
