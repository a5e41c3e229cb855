"""Zero-error source coding with side information: the minimum memory that answers every query.

An encoder sees one of R records. A decoder sees the memory state and one of F futures. Two records
conflict if some future is possible after both and requires different answers. The minimum number
of memory states is the chromatic number of the characteristic graph of these conflicts.
"""

from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass
from functools import cached_property
from itertools import product

import numpy as np
from scipy import special

from playalike.core import validation
from playalike.core.arrays import Ints, Mask, freeze_array, jit_compile
from playalike.core.errors import InputError
from playalike.core.limits import MAX_CONTRACT_ANSWERS, MAX_CONTRACT_RECORDS
from playalike.inference.pomdp.alphabet import Alphabet
from playalike.inference.pomdp.graph_coloring import find_minimum_coloring

_NO_ANSWER = -1  # the answer code of an impossible (record, future) pair


class MemoryContract:
    """The queries that a memory must answer without error.

    Args:
        records: all possible inputs of the encoder.
        futures: all possible side information of the decoder, such as a query with new evidence.
        answer: maps a record and a future to the required answer, or to None if the future is
            impossible after that record.
    """

    def __init__(
        self,
        records: Collection[Hashable],
        futures: Collection[Hashable],
        answer: Callable[[Hashable, Hashable], Hashable],
    ) -> None:
        _check_contract_size(_count_items("records", records), _count_items("futures", futures))
        self.records = Alphabet.from_names("record", records, len(records))
        self.futures = Alphabet.from_names("future", futures, len(futures))
        code_by_answer: dict[Hashable, int] = {None: _NO_ANSWER}
        pairs = product(self.records, self.futures)
        codes = [
            code_by_answer.setdefault(answer(*pair), len(code_by_answer) - 1) for pair in pairs
        ]
        self._answer_codes = np.array(codes, np.int32).reshape(len(records), len(futures))
        self._answers = list(code_by_answer)[1:]

    @classmethod
    def masked_identity(cls, n: int) -> MemoryContract:
        """Return a contract in which recovering one identity bit requires `n` bits of memory.

        A record is `n` signs, each the identity times an independent uniform mask in {-1, 1}.
        A future (j, mask) reveals mask j, and its answer is the identity.
        """
        _check_contract_size(2 ** validation.validate_integer("n", n, 1, 1_000), 2 * n)
        records, futures = list(product((-1, 1), repeat=n)), list(product(range(n), (-1, 1)))
        return cls(records, futures, lambda signs, future: signs[future[0]] * future[1])  # type: ignore[index]

    @cached_property
    def graph(self) -> Mask:
        """The characteristic graph, as an adjacency mask of conflicting records, shape (R, R)."""
        return freeze_array(_build_conflict_graph(self._answer_codes))

    def solve(self, seconds: float = 60.0) -> MemoryCode:
        """Find a code with the minimum number of states, with a timeout of `seconds`.

        After a timeout, the code is still correct and its `lower_bound` is still proved.
        """
        encoding_table, lower_bound = find_minimum_coloring(
            self.graph, validation.validate_non_negative("seconds", seconds)
        )
        decoding_table = np.full((encoding_table.max() + 1, len(self.futures)), _NO_ANSWER)
        np.maximum.at(decoding_table, encoding_table, self._answer_codes)
        return MemoryCode(
            len(decoding_table),
            lower_bound,
            self,
            freeze_array(encoding_table),
            freeze_array(decoding_table),
        )

    def __repr__(self) -> str:
        return f"MemoryContract({len(self.records)} records, {len(self.futures)} futures)"


@dataclass(frozen=True, repr=False, eq=False)
class MemoryCode:
    """An encoder and a decoder with `states` memory states. Any code needs `lower_bound` states."""

    states: int
    lower_bound: int
    contract: MemoryContract
    _encoding_table: Ints  # (R,): the memory state of each record
    _decoding_table: Ints  # (states, F): answer codes

    @property
    def exact(self) -> bool:
        """Whether `states` is proved to be minimal."""
        return self.states == self.lower_bound

    @property
    def bits(self) -> int:
        """The length of a memory state in a fixed-length binary code."""
        return (self.states - 1).bit_length()

    def encode(self, record: Hashable) -> int:
        """Return the memory state of `record`."""
        return int(self._encoding_table[self.contract.records.find_index(record)])

    def decode(self, memory: int, future: Hashable) -> Hashable:
        """Return the answer, or None if `future` is impossible after every record of `memory`."""
        row = self._decoding_table[
            validation.validate_integer("memory", memory, 0, self.states - 1)
        ]
        answer_code = row[self.contract.futures.find_index(future)]
        return None if answer_code == _NO_ANSWER else self.contract._answers[answer_code]

    def __repr__(self) -> str:
        optimality = "the least" if self.exact else f"and at least {self.lower_bound} are needed"
        return f"MemoryCode({self.states} states, {optimality})"


def lossy_bits(n: int, error: float) -> float:
    """Return the rate-distortion bound n (1 - h₂(`error`)), in bits.

    It is a lower bound on the memory that recovers a random one of `n` independent uniform bits
    with error probability `error`. h₂ is the binary entropy.
    """
    error = min(0.5, validation.validate_unit_interval("error", error))
    entropy = (special.entr(error) + special.entr(1 - error)) / np.log(2)
    return float(validation.validate_integer("n", n, 0) * (1 - entropy))


def _count_items(name: str, items: Collection[Hashable]) -> int:
    """Return the length of `items`, which must be nonempty. `name` is the parameter's name."""
    if isinstance(items, range):  # `len` overflows if the length exceeds a machine word.
        item_count = (items[-1] - items[0]) // items.step + 1 if items else 0
    else:
        item_count = len(items) if isinstance(items, Collection) else 0
    if not item_count:
        raise InputError(
            f"{name} is empty or has no length; expected a nonempty collection. Pass a list or a "
            "range."
        )
    return item_count


def _check_contract_size(record_count: int, future_count: int) -> None:
    if record_count > MAX_CONTRACT_RECORDS or record_count * future_count > MAX_CONTRACT_ANSWERS:
        raise InputError(
            f"This contract has {record_count:,} records and {future_count:,} futures; expected at "
            f"most {MAX_CONTRACT_RECORDS:,} records and {MAX_CONTRACT_ANSWERS:,} (record, future) "
            "pairs. Pass fewer futures, or split the record into parts."
        )


@jit_compile
def _build_conflict_graph(answer_codes: Ints) -> Mask:
    """Return the adjacency mask, shape (R, R), for `answer_codes` of shape (R, F)."""
    record_count, future_count = answer_codes.shape
    graph = np.zeros((record_count, record_count), np.bool_)
    for record in range(record_count):
        for other_record in range(record):
            for future in range(future_count):
                code, other_code = answer_codes[record, future], answer_codes[other_record, future]
                if code != other_code and min(code, other_code) != _NO_ANSWER:
                    graph[record, other_record] = graph[other_record, record] = True
                    break
    return graph
