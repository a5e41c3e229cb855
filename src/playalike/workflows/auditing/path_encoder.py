"""Encoding of an episode as its observable path. It uses only labels, and no fitted model."""

from collections.abc import Sequence
from typing import Any

from playalike.core.arrays import Ints
from playalike.core.bins import Binner
from playalike.core.labels import Labels, normalize_name
from playalike.data.dataset import CodedLabels
from playalike.data.style import Style
from playalike.evaluation.certificate import Certificate
from playalike.evaluation.observer import PADDING
from playalike.runtime.engines.game import Episode

# The symbols of a label that is not in the logs, of the episode's end, and of the first label.
_UNKNOWN, _END, _FIRST_LABEL = range(PADDING + 1, PADDING + 4)


class PathEncoder:
    """Encodes situations and intents as integers, consistently with the codes of the logs."""

    def __init__(
        self, certificate: Certificate, situations: CodedLabels, intents: CodedLabels
    ) -> None:
        """Take the code of each logged state, and of each logged state and action."""
        style = certificate.style
        self._is_step_clock = style.style.clock == "step"
        self._time_limit = certificate.sample.time_limit
        self._actions = intents[0].drop_columns(situations[0].columns)
        self._encode_situation = _SymbolLookup(style, style.style.situation, *situations)
        self._encode_intent = _SymbolLookup(style, style.style.intent, *intents)

    def encode_episode(self, episode: Episode) -> tuple[list[int], bool]:
        """Return the symbols (situation, intent, situation, ...) and whether they are truncated.

        A termination at the time limit counts as a truncation, and not as an event.
        """
        is_truncated = not episode.is_terminated or len(episode.actions) == self._time_limit
        symbols = [self._encode_situation(episode.states[0])]
        for step, action in enumerate(episode.actions, 1):
            is_last = step == len(episode.states)
            next_symbol = _END if is_last else self._encode_situation(episode.states[step])
            if self._is_step_clock or (
                next_symbol != symbols[-1] and not (is_last and is_truncated)
            ):
                action_items = zip(
                    self._actions.columns, self._actions.extract_values(action), strict=True
                )
                symbols += [
                    self._encode_intent(episode.states[step - 1] | dict(action_items)),
                    next_symbol,
                ]
        return symbols, is_truncated


class _SymbolLookup:
    """Maps column values to a symbol, keyed by `observed_columns` or, if any is derived, by all.

    `codes` has the situation or intent of each row of `labels`.
    """

    def __init__(
        self,
        style: Style,
        observed_columns: Sequence[str],
        labels: Labels,
        codes: Ints,
    ) -> None:
        columns, rows = labels.columns, labels.rows
        observed_names = set(map(normalize_name, observed_columns))
        derived_names = observed_names - set(map(normalize_name, columns))
        column_indices = [
            i
            for i, name in enumerate(columns)
            if derived_names or normalize_name(name) in observed_names
        ]
        pairs = zip(rows, codes.tolist(), strict=True)
        table = {tuple(row[i] for i in column_indices): _FIRST_LABEL + code for row, code in pairs}
        self._labels = Labels(tuple(columns[i] for i in column_indices), tuple(table))
        self._symbols, self._binner = list(table.values()), Binner(self._labels.columns, style.bins)

    def __call__(self, values: dict[str, Any]) -> int:
        index = self._labels.find_index(self._binner(self._labels.extract_values(values)))
        return _UNKNOWN if index is None else self._symbols[index]
