"""A league: a directory with a ledger, the original source, every candidate and the incumbent.

The ledger determines the incumbent. Every other file is written before the ledger refers to it, so
the league stays consistent if the process is killed at any point.
"""

import hashlib
import json
import math
from os import PathLike
from pathlib import Path

from playalike.core.errors import InputError
from playalike.core.storage.files import (
    build_json_signature,
    check_replaceable,
    check_writable,
    hold_lock,
    replace_file,
    report_write_errors,
)
from playalike.evaluation.certificate import Certificate
from playalike.evaluation.promotion_tests import Test
from playalike.runtime.agent import Agent, load
from playalike.runtime.directory import (
    compute_policy_digest,
    contains_agent,
    read_agent_files,
    write_agent_files,
)
from playalike.workflows.auditing.ledger import Entry, Ledger
from playalike.workflows.auditing.stored_audits import replace_agent
from playalike.workflows.verify import check_agent

_LEDGER_FILE = "ledger.sqlite"
_MANIFEST_FILE, _MANIFEST_FORMAT = "league.json", 1
_RESTORE_HINT = "Restore it, or start a league in another directory."
# Digests of the agents that this process has verified, since `evolve` reopens its league per round.
_verified_digests: set[bytes] = set()


class League:
    """Opens a league, or creates one whose source is the clone of the agent in `initial_agent`.

    The manifest records the source's digest and the number of tests, so that replacing the source
    or the ledger is detected.
    """

    def __init__(
        self, directory: str | PathLike[str], initial_agent: Path, risk: float | None = None
    ) -> None:
        self.directory, self.source = Path(directory), Path(directory, "source")
        _check_verified(initial_agent)
        check_writable(self.directory)
        if self.directory.resolve().is_relative_to(initial_agent.resolve()):
            raise InputError(
                f"The league directory {directory} is inside the agent directory {initial_agent}. "
                "Pass a directory outside it."
            )
        with report_write_errors(self.directory):
            self.directory.mkdir(parents=True, exist_ok=True)
            with hold_lock(self.directory / ".playalike-lock"):
                self._check_ledger_exists()
                self.ledger = Ledger(self.directory / _LEDGER_FILE, risk)
                self._open_source(initial_agent)
                self._update_manifest()

    def admit_candidate(self, candidate: Path) -> Path:
        """Copy `candidate` into the league, and return the directory of the copy.

        It must pass verification, have the source's clone and style, and not exceed its budget.
        """
        _check_verified(candidate)
        source_certificate, candidate_certificate = (
            Certificate.read(path / "certificate.json") for path in (self.source, candidate)
        )
        has_same_style = (source_certificate.style.style, source_certificate.style.bins) == (
            candidate_certificate.style.style,
            candidate_certificate.style.bins,
        )
        if not (
            has_same_style
            and candidate_certificate.budget <= source_certificate.budget
            and has_same_source(self.source, candidate)
        ):
            raise InputError(
                f"{candidate} has a different clone or style from {self.source}, or a larger "
                "budget, so drift could accumulate over promotions. Build it from the same logs, "
                "style and budget, or start a new league."
            )
        stored_directory = self.directory / "candidates" / str(compute_policy_digest(candidate))
        if not contains_agent(stored_directory):
            _copy_agent(candidate, stored_directory)
        _check_verified(stored_directory)
        return stored_directory

    def begin_test(
        self, candidate: Path, conditions: str, pair_count: int, minimum_gain: float, test: Test
    ) -> Entry:
        """Return the open test with these parameters, or else spend alpha on a new one."""
        parameters = f"{candidate.name} {conditions}", pair_count, minimum_gain, test
        with hold_lock(self.directory / ".playalike-lock"):
            for entry in self.ledger.history():
                if (
                    entry.verdict == "open"
                    and (entry.name, entry.most_pairs, entry.minimum_gain, entry.test) == parameters
                ):
                    return entry
            entry = self.ledger.begin(*parameters)
            self._update_manifest()
        return entry

    def is_decided(self, candidate: Path) -> bool:
        """Return whether a test has promoted or rejected an admitted candidate."""
        return any(
            _get_candidate_name(entry) == candidate.name
            and entry.verdict in ("promoted", "rejected")
            for entry in self.ledger.history()
        )

    def find_incumbent_directory(self) -> Path | None:
        """Return the directory of the last promoted candidate, or None if there is none."""
        names = [
            _get_candidate_name(entry)
            for entry in self.ledger.history()
            if entry.verdict == "promoted"
        ]
        if not names:
            return None
        incumbent_directory = self.directory / "candidates" / names[-1]
        if (
            not contains_agent(incumbent_directory)
            or compute_policy_digest(incumbent_directory) != incumbent_directory.name
        ):
            raise InputError(
                f"{incumbent_directory}, the incumbent, is missing or was changed. {_RESTORE_HINT}"
            )
        return incumbent_directory

    def load_incumbent(self) -> Agent:
        """Return the last promoted candidate or, if there is none, the source's clone."""
        incumbent_directory = self.find_incumbent_directory()
        return load(incumbent_directory) if incumbent_directory else load(self.source).clone()

    def publish_incumbent(self) -> None:
        """Copy the incumbent to the fixed subdirectory `incumbent`, from which games load it."""
        incumbent_directory, published_directory = (
            self.find_incumbent_directory(),
            self.directory / "incumbent",
        )
        if incumbent_directory and not (
            contains_agent(published_directory)
            and compute_policy_digest(published_directory) == incumbent_directory.name
        ):
            _copy_agent(incumbent_directory, published_directory)

    def _check_ledger_exists(self) -> None:
        """Raise if the league has files but no ledger. A new league creates its ledger first."""
        ledger_path = self.directory / _LEDGER_FILE
        if not (ledger_path.exists() and ledger_path.stat().st_size):
            for name in ("source", "candidates", "incumbent", _MANIFEST_FILE):
                if (self.directory / name).exists():
                    raise InputError(
                        f"{self.directory} holds {name}, but {_LEDGER_FILE} is missing or empty, "
                        f"so the risk that was spent is unknown. {_RESTORE_HINT}"
                    )

    def _open_source(self, initial_agent: Path) -> None:
        if not contains_agent(self.source):
            if self.ledger.history() or any(
                (self.directory / name).exists() for name in ("candidates", _MANIFEST_FILE)
            ):
                raise InputError(
                    f"{self.source} is missing, and it defines the league's clone and budget. "
                    f"{_RESTORE_HINT}"
                )
            _copy_agent(initial_agent, self.source)
        _check_verified(self.source)

    def _update_manifest(self) -> None:
        path, signature = self.directory / _MANIFEST_FILE, build_json_signature("source")
        manifest = {
            "format": _MANIFEST_FORMAT,
            "source": compute_policy_digest(self.source),
            "budget": Certificate.read(self.source / "certificate.json").budget,
            "risk": self.ledger.risk,
            "tests": len(self.ledger.history()),
        }
        if path.exists():
            check_replaceable(path, signature)
            try:
                stored = json.loads(path.read_bytes())
                is_same_source = all(
                    stored[key] == manifest[key] for key in ("format", "source", "budget")
                )
                has_all_tests = (
                    stored["risk"] == manifest["risk"] and stored["tests"] <= manifest["tests"]
                )
            except (ValueError, LookupError, TypeError) as error:
                raise InputError(f"{path} is corrupt ({error}). {_RESTORE_HINT}") from None
            if not is_same_source:
                raise InputError(
                    f"{self.source} is not the agent that started this league. {_RESTORE_HINT}"
                )
            if not has_all_tests:
                raise InputError(
                    f"{self.ledger.path} lists {manifest['tests']} tests at a risk of "
                    f"{manifest['risk']}, but this league has begun {stored['tests']} at "
                    f"{stored['risk']}. {_RESTORE_HINT}"
                )
            if stored == manifest:
                return
        with replace_file(path, signature) as temporary_path:
            temporary_path.write_text(json.dumps(manifest) + "\n", encoding="utf-8")


def has_same_source(first_directory: Path, second_directory: Path) -> bool:
    """Return whether the agents in two directories have the same clone, up to rounding."""
    first_agent, second_agent = load(first_directory), load(second_directory)
    rows = [dict(agent.table.list_labeled_rows()) for agent in (first_agent, second_agent)]
    return (first_agent.controller, rows[0].keys()) == (
        second_agent.controller,
        rows[1].keys(),
    ) and all(
        math.isclose(source, rows[1][key][0], abs_tol=1e-9) for key, (source, _) in rows[0].items()
    )


def _get_candidate_name(entry: Entry) -> str:
    """Return the directory name with which `begin_test` starts the name of a ledger entry."""
    return entry.name.partition(" ")[0]


def _check_verified(directory: Path) -> None:
    digest = hashlib.sha256()
    for name, content in read_agent_files(directory).items():
        digest.update(name.encode() + hashlib.sha256(content).digest())
    if digest.digest() not in _verified_digests:
        if failures := check_agent(directory).failures:
            raise InputError(
                f"{directory} fails `playalike verify`, so a league cannot use it. {failures[0]}"
            )
        _verified_digests.add(digest.digest())


def _copy_agent(source_directory: Path, target_directory: Path) -> None:
    files = read_agent_files(source_directory)
    with replace_agent(target_directory) as staging_directory:
        write_agent_files(staging_directory, files)
