"""The layout of an agent's directory. Files that are not listed here belong to the user."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

from playalike.core.errors import InputError
from playalike.core.storage.directories import REPORT_SIGNATURE, DirectoryKind, read_directory
from playalike.core.storage.files import build_json_signature

AGENT_DIRECTORY = DirectoryKind(
    {
        "agent.json": build_json_signature("state"),
        "certificate.json": build_json_signature("verdict"),
        "policy.csv": rb".*?,source,agent\r?\n",
        "report.html": REPORT_SIGNATURE,
    },
    ("evidence",),
)
_EVIDENCE_PATTERNS = ("labels.json", "whole.npz", "fold-*.npz", "audit.npz", "audits/*/*.npz")


def contains_agent(directory: Path) -> bool:
    """Return whether `directory` holds an agent, once any interrupted save is completed."""
    return read_directory(directory, AGENT_DIRECTORY, (directory / AGENT_DIRECTORY.marker).exists)


def read_agent_files(directory: Path) -> dict[str, bytes]:
    """Return the content of the agent's files, by POSIX path relative to `directory`."""

    def read_files() -> dict[str, bytes]:
        patterns = [
            *AGENT_DIRECTORY.signatures,
            *(f"evidence/{name}" for name in _EVIDENCE_PATTERNS),
        ]
        paths = sorted(path for pattern in patterns for path in directory.glob(pattern))
        try:
            return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}
        except OSError as error:
            raise InputError(f"{error.filename} cannot be read: {error.strerror}.") from None

    return read_directory(directory, AGENT_DIRECTORY, read_files)


def write_agent_files(staging_directory: Path, files: Mapping[str, bytes]) -> None:
    """Write `files`, as returned by `read_agent_files`, under `staging_directory`."""
    for relative_path, content in files.items():
        (staging_directory / relative_path).parent.mkdir(parents=True, exist_ok=True)
        (staging_directory / relative_path).write_bytes(content)


def compute_policy_digest(directory: Path) -> str | None:
    """Return a SHA-256 prefix of agent.json and policy.csv, or None if either is unreadable."""
    try:
        content = b"".join((directory / name).read_bytes() for name in ("agent.json", "policy.csv"))
    except OSError:
        return None
    return hashlib.sha256(content).hexdigest()[:12]
