"""The alpha-spending ledger: a SQLite file that records every promotion test and its outcomes."""

import math
import sqlite3
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from playalike.core import validation
from playalike.core.errors import InputError
from playalike.core.intervals import ALPHA
from playalike.core.limits import MAX_PAIRS
from playalike.core.storage.database import Schema, format_current_time
from playalike.evaluation.promotion_tests import (
    Decision,
    Test,
    allocate_alpha,
    promotion_test,
    validate_outcomes,
    validate_test_parameters,
)

FORMAT = 1
# The seeds of audits and recordings are less than this.
FIRST_SEED = 2**31
_SCHEMA = Schema(
    "a ledger",
    "`playalike promote` starts one.",
    b"plld",
    FORMAT,
    (
        "CREATE TABLE terms (slot INTEGER PRIMARY KEY CHECK (slot = 1), risk REAL NOT NULL)",
        """CREATE TABLE candidates (
            number INTEGER PRIMARY KEY AUTOINCREMENT,
            time TEXT NOT NULL,
            name TEXT NOT NULL,
            risk REAL NOT NULL,
            test TEXT NOT NULL,
            minimum_gain REAL NOT NULL,
            first_seed INTEGER NOT NULL,
            most_pairs INTEGER NOT NULL,
            verdict TEXT NOT NULL CHECK (verdict IN ('open', 'promoted', 'rejected', 'abandoned'))
        )""",
        """CREATE TABLE outcomes (
            seed INTEGER PRIMARY KEY,
            number INTEGER NOT NULL REFERENCES candidates,
            outcome REAL NOT NULL CHECK (outcome BETWEEN -1 AND 1)
        )""",
        "CREATE INDEX outcomes_of_candidate ON outcomes (number)",
    ),
)
_ENTRIES_QUERY = """
    SELECT candidates.*, count(outcome), avg(outcome)
    FROM candidates LEFT JOIN outcomes USING (number)
    WHERE ?1 IS NULL OR number = ?1 GROUP BY number ORDER BY number
"""


@dataclass(frozen=True)
class Entry:
    """One candidate's test. `risk` is its significance level, which is spent on any verdict."""

    number: int
    time: str
    name: str
    risk: float
    test: Test
    minimum_gain: float
    first_seed: int
    most_pairs: int
    verdict: Literal["open", "promoted", "rejected", "abandoned"]
    pairs: int
    mean: float | None

    @property
    def seeds(self) -> range:
        """The reserved seeds that have no outcome yet, in order."""
        return range(self.first_seed + self.pairs, self.first_seed + self.most_pairs)


class Ledger:
    """Bounds the probability of any false promotion, over all candidates, by a lifetime risk.

    A ledger is created if `path` does not exist. Its `risk`, by default 0.05, is immutable. Each
    method commits to disk before it returns.
    """

    def __init__(self, path: str | PathLike[str], risk: float | None = None) -> None:
        self.path, requested_risk = Path(path), ALPHA if risk is None else risk
        allocate_alpha(1, requested_risk)
        with _SCHEMA.open_transaction(self.path, "create") as database:
            database.execute("INSERT OR IGNORE INTO terms VALUES (1, ?)", [float(requested_risk)])
            self.risk: float = database.execute("SELECT risk FROM terms").fetchone()[0]
            if corruption := self._find_corruption(database):
                raise InputError(
                    f"{path} is corrupt: {corruption}. Restore the file, or create a new ledger."
                )
        if risk not in (None, self.risk):
            raise InputError(
                f"risk is {risk}, but {path} has the lifetime risk {self.risk:g}, which cannot be "
                "changed. Omit risk."
            )

    def begin(
        self,
        name: str,
        pairs: int = 10_000,
        minimum_gain: float = 0.0,
        test: Test = "betting",
        first_seed: int | None = None,
    ) -> Entry:
        """Start the next candidate's test: spend its alpha, and reserve `pairs` seeds.

        A test that is still open is abandoned.
        """
        pairs, null_mean = (
            validation.validate_integer("pairs", pairs, 1, MAX_PAIRS),
            validate_test_parameters(minimum_gain, test),
        )
        with _SCHEMA.open_transaction(self.path, "write") as database:
            entries = _read_entries(database)
            if first_seed is None:
                first_seed = max([FIRST_SEED, *(entry.seeds.stop for entry in entries)])
            start_seed = validation.validate_integer("first_seed", first_seed, 0, 2**62)
            for entry in entries:
                if entry.first_seed < start_seed + pairs and start_seed < entry.seeds.stop:
                    raise InputError(
                        f"first_seed is {start_seed}, but seeds {entry.first_seed} to "
                        f"{entry.seeds.stop - 1} are reserved for candidate {entry.number} and "
                        "cannot be reused. Omit first_seed."
                    )
            database.execute("UPDATE candidates SET verdict = 'abandoned' WHERE verdict = 'open'")
            statement = "INSERT INTO candidates VALUES (NULL, ?, ?, 0, ?, ?, ?, ?, 'open')"
            number = database.execute(
                statement, (format_current_time(), str(name), test, null_mean, start_seed, pairs)
            ).lastrowid
            alpha = allocate_alpha(number or 0, self.risk)
            database.execute("UPDATE candidates SET risk = ? WHERE number = ?", (alpha, number))
            return _read_entries(database, number)[0]

    def record(self, number: int, seeds: ArrayLike, outcomes: ArrayLike) -> Entry:
        """Record `outcomes` for the next `seeds` of candidate `number`, and update its verdict."""
        outcome_array, seed_list = validate_outcomes(outcomes), np.ravel(seeds).tolist()
        with _SCHEMA.open_transaction(self.path, "write") as database:
            entry = self._read_open_entry(database, number)
            if seed_list != list(entry.seeds[: len(outcome_array)]) or len(seed_list) != len(
                outcome_array
            ):
                raise InputError(
                    f"Candidate {number} takes one outcome for each seed from {entry.seeds.start} "
                    f"to {entry.seeds.stop - 1}, in order. None may be reused or skipped."
                )
            rows = zip(
                seed_list, [entry.number] * len(seed_list), outcome_array.tolist(), strict=True
            )
            database.executemany("INSERT INTO outcomes VALUES (?, ?, ?)", rows)
            is_complete = len(seed_list) == len(entry.seeds)
            if is_complete or entry.test == "betting":
                decision = self._decide_entry(database, entry)
                # Outcomes after the stopping time are deleted, so that the result does not depend
                # on the batch size.
                first_unused_key = (entry.number, entry.first_seed + decision.pairs)
                database.execute(
                    "DELETE FROM outcomes WHERE number = ? AND seed >= ?", first_unused_key
                )
                is_exhausted = is_complete and decision.verdict == "open"
                _set_verdict(database, entry, "rejected" if is_exhausted else decision.verdict)
            return _read_entries(database, entry.number)[0]

    def abandon(self, number: int) -> None:
        """Abandon the open test `number`. Its alpha and its seeds are not released."""
        with _SCHEMA.open_transaction(self.path, "write") as database:
            _set_verdict(database, self._read_open_entry(database, number), "abandoned")

    def history(self) -> list[Entry]:
        """Return the entries of all candidates, in chronological order."""
        with _SCHEMA.open_transaction(self.path, "read") as database:
            return _read_entries(database)

    def _decide_entry(self, database: sqlite3.Connection, entry: Entry) -> Decision:
        query = "SELECT outcome FROM outcomes WHERE number = ? ORDER BY seed"
        outcomes = [outcome for (outcome,) in database.execute(query, [entry.number])]
        return promotion_test(outcomes, entry.number, self.risk, entry.minimum_gain, entry.test)

    def _find_corruption(self, database: sqlite3.Connection) -> str | None:
        """Describe the first integrity error or inconsistency in the ledger, or return None."""
        if (integrity_result := database.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
            return " ".join(integrity_result.split())
        entries = _read_entries(database)
        begun_count = database.execute("SELECT total(seq) FROM sqlite_sequence").fetchone()[0]
        if [entry.number for entry in entries] != list(range(1, int(begun_count) + 1)):
            return f"it has begun {begun_count:.0f} tests, and lists {len(entries)}"
        for entry in entries:
            if not math.isclose(entry.risk, allocate_alpha(entry.number, self.risk)):
                return (
                    f"the risk of candidate {entry.number} does not follow from the lifetime risk"
                )
            if entry.verdict == "promoted" and not (
                entry.pairs and self._decide_entry(database, entry).verdict == "promoted"
            ):
                return f"the outcomes of candidate {entry.number} do not promote it"
        return None

    def _read_open_entry(self, database: sqlite3.Connection, number: int) -> Entry:
        entries = _read_entries(database, validation.validate_integer("number", number, 1))
        if not entries or entries[0].verdict != "open":
            status = f"is {entries[0].verdict}" if entries else "has not begun"
            raise InputError(f"{self.path}: candidate {number} {status}. Begin a new test.")
        return entries[0]

    def __repr__(self) -> str:
        return f"Ledger({str(self.path)!r}, risk={self.risk:g})"


def _read_entries(database: sqlite3.Connection, number: int | None = None) -> list[Entry]:
    return [Entry(*row) for row in database.execute(_ENTRIES_QUERY, [number])]


def _set_verdict(database: sqlite3.Connection, entry: Entry, verdict: str) -> None:
    database.execute("UPDATE candidates SET verdict = ? WHERE number = ?", (verdict, entry.number))
