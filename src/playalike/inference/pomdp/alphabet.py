"""Finite alphabets, which map the names of a model's states, actions or reports to indices."""

from collections.abc import Hashable, Iterable
from functools import cached_property
from numbers import Integral

from playalike.core.errors import InputError, suggest_choices


class Alphabet(tuple[Hashable, ...]):
    """A tuple of distinct names. `kind` is their noun in error messages, such as "state"."""

    kind: str

    @classmethod
    def from_names(cls, kind: str, names: Iterable[Hashable] | None, size: int) -> Alphabet:
        """Validate that there are `size` distinct `names`. If `names` is None, use the indices."""
        alphabet = cls(range(size) if names is None else names)
        if not len(alphabet) == len(set(alphabet)) == size:
            raise InputError(
                f"{kind}s has {len(set(alphabet))} distinct names in {len(alphabet)} entries; "
                f"expected {size} of both. Pass one unique name for each {kind}."
            )
        alphabet.kind = kind
        return alphabet

    def find_index(self, item: Hashable) -> int:
        """Return the index of `item`, which is looked up as a name first, and then as an index."""
        if item in self._index_by_name:
            return self._index_by_name[item]
        if isinstance(item, Integral) and 0 <= int(item) < len(self):
            return int(item)
        raise InputError(
            f"There is no {self.kind} {item!r}. {suggest_choices(str(item), map(str, self))}"
        )

    @cached_property
    def _index_by_name(self) -> dict[Hashable, int]:
        return {name: index for index, name in enumerate(self)}


def encode_history(
    action_alphabet: Alphabet,
    actions: Iterable[Hashable],
    report_alphabet: Alphabet,
    reports: Iterable[Hashable],
) -> list[tuple[int, int]]:
    """Return the (action index, report index) pair of each step of a history."""
    action_indices, report_indices = (
        list(map(action_alphabet.find_index, actions)),
        list(map(report_alphabet.find_index, reports)),
    )
    if len(action_indices) != len(report_indices):
        raise InputError(
            f"The history has {len(action_indices)} actions and {len(report_indices)} reports; "
            "expected equal counts. Pass one report for each action."
        )
    return list(zip(action_indices, report_indices, strict=True))
