"""Candidate features of the history: lagged columns, and registers that an agent can execute."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations
from typing import Literal

import numpy as np

from playalike.core.arrays import Ints, Mask, find_first_indices, jit_compile, select_varying_rows
from playalike.tabular.aliasing.transition_sample import TransitionSample

MAX_FEATURE_VALUES = 64
_MAX_LAG = 20
# Parity, counter and two-label registers are enumerated for sources with at most this many labels.
_MAX_ENUMERATED_LABELS = 8
_MAX_FLAGS = 40
_COUNTER_LIMITS = (3, 31)
_FREQUENCY_CUTOFF_COUNT = 4
_MAX_LISTED_LABELS = 4


@dataclass(frozen=True, eq=False)
class FeatureSource:
    """The input of a feature: one column, the full state or action, or the binned reward."""

    name: str
    labels: list[str]
    read_codes: Callable[[TransitionSample], Ints]  # returns (N,) indices into `labels`


@dataclass(frozen=True, eq=False)
class Lag:
    """1 plus the code of `source`, `steps` steps earlier, or 0 if that precedes the episode."""

    source: FeatureSource
    steps: int

    def __call__(self, sample: TransitionSample) -> Ints:
        """Return the (N,) value at each step."""
        return (np.roll(self.source.read_codes(sample), self.steps) + 1) * (
            sample.step_index >= self.steps
        )

    def compute_ages(self, sample: TransitionSample) -> Ints:
        """Return the (N,) number of steps since each value was observed."""
        return np.full(len(sample), self.steps)

    def format_value(self, value: int) -> str:
        """Return the label of `value`."""
        return self.source.labels[value - 1] if value else "none yet"

    def __str__(self) -> str:
        return f"{self.source.name} {self.steps} step{'s' * (self.steps > 1)} back"


@dataclass(frozen=True, eq=False)
class Register:
    """A deterministic finite automaton that starts at 0, and reads `source` after each step.

    `symbols` maps each label of `source` to an input symbol from 1 up, or to 0 if it is ignored.
    According to `rule`, the register holds the last `depth` symbols, the first symbol, their count
    up to `depth`, or the parity of their count.
    """

    source: FeatureSource
    symbols: Ints
    rule: Literal["last", "first", "count", "odd"] = "last"
    depth: int = 1

    def __call__(self, sample: TransitionSample) -> Ints:
        """Return the (N,) value before each step."""
        return self.run_automaton(sample, np.ones(len(sample), bool))[0]

    def run_automaton(self, sample: TransitionSample, is_retained: Mask) -> tuple[Ints, Ints]:
        """Return the (N,) values before and after each step.

        The value resets to 0 before a step that starts an episode, or where `is_retained` is false.
        """
        return _run_automaton(
            self._transition_table,
            self.symbols[self.source.read_codes(sample)],
            is_retained & ~sample.is_episode_start,
        )

    def compute_ages(self, sample: TransitionSample) -> Ints:
        """Return the (N,) number of steps since each value was set."""
        step, values = np.arange(len(sample)), self(sample)
        is_new = sample.is_episode_start | (np.diff(values, prepend=0) != 0)
        return step - np.maximum.accumulate(step * is_new) + 1

    def format_value(self, value: int) -> str:
        """Return the label of `value`."""
        if self.rule == "count":
            return f"{value}{' or more' * (value == self.depth)}"
        if self._is_flag:
            return "yes" if value else "no"
        digits = [value // self._base**power % self._base for power in reversed(range(self.depth))]
        return (
            ", then ".join(self._format_labels(self.symbols == digit) for digit in digits if digit)
            or "none yet"
        )

    def describe_value(self, value: int) -> str:
        """Return a clause that states both the register and its nonzero `value`."""
        return (
            str(self).removeprefix("whether ")
            if self._is_flag
            else f"{self}: {self.format_value(value)}"
        )

    def iterate_simplifications(self) -> Iterator[Register]:
        """Yield the registers that have a smaller depth, ignore one more symbol, or merge two."""
        for depth in sorted({self.depth // 2, self.depth - 1} - {0}):
            yield replace(self, depth=depth)
        if self._base > 2:
            for symbol in range(1, self._base):
                yield self._replace_symbols(self.symbols * (self.symbols != symbol))
        if self._base <= 2 * _MAX_ENUMERATED_LABELS:
            for first, second in combinations(range(1, self._base), 2):
                yield self._replace_symbols(np.where(self.symbols == second, first, self.symbols))

    def __str__(self) -> str:
        name, labels = self.source.name, self._format_labels(self.symbols > 0, quote='"')
        if self.rule == "count":
            return f"how often {name} has been {labels}, up to {self.depth}"
        if self.rule == "odd":
            return f"whether {name} has been {labels} an odd number of times"
        if self._is_flag:
            return f"whether {name} has been {labels}"
        prefix = f"the last {self.depth} values of" if self.depth > 1 else f"the {self.rule}"
        return f"{prefix} {name}" + ("" if self.symbols.all() else f" that was {labels}")

    @property
    def _is_flag(self) -> bool:
        return self.rule in ("first", "odd") and self._base == 2

    @property
    def _base(self) -> int:
        """The number of symbols, with 0. A "last" register's value has `depth` digits in it."""
        return int(self.symbols.max()) + 1

    @cached_property
    def _transition_table(self) -> Ints:
        """The next value, indexed by (value, symbol)."""
        if self.rule == "count":
            return np.indices((self.depth + 1, 2)).sum(axis=0).clip(max=self.depth)
        value, symbol = np.indices((self._base**self.depth, self._base))
        if self.rule == "last":
            return np.where(symbol, (value * self._base + symbol) % len(value), value)
        return value ^ symbol if self.rule == "odd" else np.where(value, value, symbol)

    def _replace_symbols(self, symbols: Ints) -> Register:
        """Return a copy with `symbols`, renumbered consecutively. 0 stays 0."""
        return replace(self, symbols=np.unique(np.append(0, symbols), return_inverse=True)[1][1:])

    def _format_labels(self, is_selected: Mask, quote: str = "") -> str:
        labels = [quote + self.source.labels[code] + quote for code in np.flatnonzero(is_selected)]
        suffix = [f"{len(labels) - _MAX_LISTED_LABELS + 1} others"] * (
            len(labels) > _MAX_LISTED_LABELS
        )
        return " or ".join(labels[: _MAX_LISTED_LABELS - len(suffix)] + suffix)


type HistoryFeature = Lag | Register


def _list_sources(sample: TransitionSample) -> list[FeatureSource]:
    """Return each column that varies, and the full state or action if several of its columns do."""
    space, sources = sample.space, []
    for role, labels, codes in (
        ("state", space.states, space.state_codes),
        ("action", space.actions, space.action_codes),
    ):
        columns = select_varying_rows(codes)
        for index in columns:
            names = [labels.rows[row][index] for row in find_first_indices(codes[index])]
            sources.append(
                FeatureSource(labels.columns[index], names, _make_reader(role, codes[index]))
            )
        if len(columns) > 1:
            names = [f"({', '.join(row)})" for row in labels.rows]
            sources.append(FeatureSource(role, names, _make_reader(role, np.arange(len(names)))))
    return sources


def iterate_registers(sample: TransitionSample) -> Iterator[Register]:
    """Yield the candidate registers of each state and action source."""
    for source in _list_sources(sample):
        codes, label_count = source.read_codes(sample), len(source.labels)
        counts = np.bincount(codes, minlength=label_count)
        rarest = np.argsort(counts, kind="stable")[np.count_nonzero(counts == 0) :]

        def assign_symbols(labels: Ints | list[int], label_count: int = label_count) -> Ints:
            return np.cumsum(is_selected := np.isin(np.arange(label_count), labels)) * is_selected

        for depth in range(1, 7):
            if label_count**depth <= MAX_FEATURE_VALUES:
                yield Register(source, np.arange(label_count) + 1, "last", depth)
        if 1 < len(start_labels := np.unique(codes[sample.is_episode_start])) <= MAX_FEATURE_VALUES:
            yield Register(source, assign_symbols(start_labels), "first")
        # Informative labels are usually rarer than the rest, so cut at the largest frequency gaps.
        log_gaps = np.diff(np.log(counts[rarest[: MAX_FEATURE_VALUES + 1]]))
        for cutoff in sorted(
            {*np.argsort(-log_gaps)[:_FREQUENCY_CUTOFF_COUNT] + 1, len(log_gaps)} - {0, 1}
        ):
            yield Register(source, assign_symbols(rarest[:cutoff]), "last")
            yield Register(source, assign_symbols(rarest[:cutoff]), "first")
        for label in rarest[:_MAX_FLAGS]:
            yield Register(source, assign_symbols([label]), "first")
        if 1 < label_count <= _MAX_ENUMERATED_LABELS:
            for label in rarest:
                yield Register(source, assign_symbols([label]), "odd")
                yield from (
                    Register(source, assign_symbols([label]), "count", limit)
                    for limit in _COUNTER_LIMITS
                )
        if 2 < label_count <= _MAX_ENUMERATED_LABELS:
            yield from (
                Register(source, assign_symbols(list(pair))) for pair in combinations(rarest, 2)
            )


def list_history_features(sample: TransitionSample) -> list[HistoryFeature]:
    """Return the features that a diagnosis tests: lags, which are easier to read, then registers.

    Registers that equal a lag of 1 are omitted. The list is empty if all episodes have one step.
    """
    median = float(np.median(sample.reward))
    reward_source = FeatureSource(
        "reward",
        [f"below {median:g}", f"{median:g}", f"above {median:g}"],
        lambda sample: np.sign(sample.reward - median).astype(np.int64) + 1,
    )
    lags = range(1, min(_MAX_LAG, int(sample.step_index.max())) + 1)
    sources = [*_list_sources(sample), reward_source]
    registers = [
        register
        for register in iterate_registers(sample)
        if register.depth > 1 or register.rule != "last" or not register.symbols.all()
    ]
    return [*(Lag(source, lag) for lag in lags for source in sources), *registers] if lags else []


def _make_reader(role: str, codes: Ints) -> Callable[[TransitionSample], Ints]:
    """Return a function that maps each step's `role`, "state" or "action", through `codes`."""
    int64_codes = codes.astype(np.int64)
    return lambda sample: int64_codes[getattr(sample, role)]


@jit_compile
def _run_automaton(transition_table: Ints, symbols: Ints, is_retained: Mask) -> tuple[Ints, Ints]:
    before, after, value = np.empty_like(symbols), np.empty_like(symbols), 0
    for step in range(len(symbols)):
        before[step] = value = value * is_retained[step]
        after[step] = value = transition_table[value, symbols[step]]
    return before, after
