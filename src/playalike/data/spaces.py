"""Conversion between values of Gymnasium spaces and log columns, in both directions.

A leaf of a nested value is named by its path of keys and indices, as in "ball_0". If two leaves
would have the same name, the last key of a nested one is in brackets, as in "ball[0]". A `OneOf`
has its branch index as component 0, and then each branch, with zeros in those that are not
selected.

Gymnasium is not imported: a space is recognized by its class name and attributes.
"""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from playalike.core.errors import InputError
from playalike.core.labels import canonicalize_label, compute_lenient_key, normalize_name
from playalike.core.limits import MAX_OBSERVED_COLUMNS
from playalike.data.legal_actions import Conjunction, format_legal_actions

# Maps an environment's observation to labels or numbers, by state column.
type Observe = Callable[[Any], Mapping[str, Any]]
type _Path = tuple[Any, ...]

ACTION_MASK_KEY, LEGAL_COLUMN = "action_mask", "legal"
_MAX_CACHED_MASKS = 10_000
_ACTION_PATH: _Path = ("action",)


def encode_state(observation: Any, observe: Observe | None, space: Any = None) -> dict[str, Any]:
    """Return the columns that `observe` returns or, by default, one per leaf of `observation`."""
    if observe is not None:
        if not isinstance(columns := observe(observation), Mapping):
            raise InputError(f"observe gave {columns!r}. Give a dictionary from column to label.")
        return _encode_value((), columns, None)
    if isinstance(observation, Mapping):
        return _encode_value(
            (), {key: part for key, part in observation.items() if key != ACTION_MASK_KEY}, space
        )
    return _encode_value(("observation",), observation, space)


def encode_action(action: Any, space: Any) -> dict[str, Any]:
    """Return the value of each leaf of `action`, by column name."""
    return _encode_value(_ACTION_PATH, action, space)


def decode_action(labels: Mapping[str, str], space: Any) -> Any:
    """Return the action with the given `labels` by column: the inverse of `encode_action`.

    Columns are matched by name, with or without the prefix "action_". Otherwise they are matched by
    position, unless `space` has dictionary keys, whose order is arbitrary.

    Raises:
        ValueError: `labels` does not describe an action of `space`.
    """
    paths = tuple(_list_paths(_ACTION_PATH, space))
    names = [normalize_name(name).removeprefix("action_") for name in _format_column_names(paths)]
    labels_by_name = {
        normalize_name(name).removeprefix("action_"): label for name, label in labels.items()
    }
    if labels_by_name.keys() == set(names) and len(labels_by_name) == len(paths):
        return _build_value(space, (labels_by_name[name] for name in names))
    if len(labels) != len(paths) or (
        len(paths) > 1 and any(isinstance(key, str) for path in paths for key in path[1:])
    ):
        raise ValueError(
            f"its columns are {', '.join(labels)}, and the space's are "
            f"{', '.join(_format_column_names(paths))}"
        )
    return _build_value(space, iter(labels.values()))


def find_action_mask(observation: Any, info: Any) -> Any:
    """Return the action mask in `observation`, or else in `info`, or None."""
    return next(
        (
            part[ACTION_MASK_KEY]
            for part in (observation, info)
            if isinstance(part, Mapping) and ACTION_MASK_KEY in part
        ),
        None,
    )


def list_legal_actions(mask: Any, space: Any) -> list[Conjunction]:
    """Convert `mask`, in the form that `space.sample` takes, to a disjunction of conjunctions."""
    paths = tuple(_list_paths(_ACTION_PATH, space))
    names = dict(zip(paths, _format_column_names(paths), strict=True))
    try:
        alternatives = _expand_mask(_ACTION_PATH, mask, space)
    except (ValueError, LookupError, TypeError) as error:
        raise InputError(
            f"The action mask {mask!r} does not fit the action space {space} ({error}). Give it "
            "the form that the space's sample method takes."
        ) from None
    return [
        {names[path]: labels for path, labels in conjunction.items()}
        for conjunction in alternatives
        if all(conjunction.values())
    ]


def encode_step(
    state: dict[str, Any],
    mask: Any,
    action: Any,
    space: Any,
    *outcome: Any,
    legal_cache: dict[bytes, str] | None = None,
) -> dict[str, Any]:
    """Return a step's columns. `outcome` is (reward, terminated, truncated).

    `legal_cache` keeps the text of array masks between calls with one `space`.
    """
    reward, terminated, truncated = outcome
    columns = encode_action(action, space)
    action_names = list(columns)
    columns |= {
        "reward": read_reward(reward),
        "terminated": bool(terminated),
        "truncated": bool(truncated),
    }
    if conflicting_names := state.keys() & {*columns, "player", "episode", "step"}:
        raise InputError(
            f'The state has a column "{conflicting_names.pop()}", as logs do. Rename it in observe.'
        )
    if mask is not None and LEGAL_COLUMN not in state:
        key = (
            mask.astype(np.int8).tobytes()
            if isinstance(mask, np.ndarray) and mask.dtype.kind in "biu"
            else b""
        )
        cache = (
            legal_cache
            if key and legal_cache is not None and len(legal_cache) < _MAX_CACHED_MASKS
            else {}
        )
        if key not in cache:
            cache[key] = format_legal_actions(list_legal_actions(mask, space), action_names)
        columns[LEGAL_COLUMN] = cache[key]
    return state | columns


def read_reward(reward: Any) -> float:
    """Convert `reward`, a scalar or an array of size 1, to a float."""
    try:
        return float(reward) if type(reward) in (int, float) else float(np.asarray(reward).item())
    except ValueError, TypeError:
        raise InputError(f"The game gave the reward {reward!r}. Give one number a step.") from None


def select_from_batch(batch: Any, index: int, space: Any = None) -> Any:
    """Return item `index` of `batch`, whose arrays may be nested in the same way as `space`."""
    kind = _get_kind(space)
    if isinstance(batch, Mapping):
        return {
            key: select_from_batch(part, index, space.get(key) if kind == "Dict" else None)
            for key, part in batch.items()
        }
    if isinstance(batch, tuple) and kind != "OneOf" and not isinstance(batch[0], str):
        return tuple(
            select_from_batch(part, index, space[part_index] if kind == "Tuple" else None)
            for part_index, part in enumerate(batch)
        )
    return batch[index]


def _get_kind(space: Any) -> str:
    return _find_kind(space.__class__)


@lru_cache(maxsize=64)
def _find_kind(space_type: type) -> str:
    """Return the name of the supported Gymnasium class that `space_type` inherits from, or ""."""
    names = ("Discrete", "MultiDiscrete", "MultiBinary", "Box", "Text", "Dict", "Tuple", "OneOf")
    return next((base.__name__ for base in space_type.__mro__ if base.__name__ in names), "")


def _encode_value(root: _Path, value: Any, space: Any) -> dict[str, Any]:
    leaves: dict[_Path, Any] = {}
    _collect_leaves(root, value, space, leaves)
    return dict(zip(_format_column_names(tuple(leaves)), leaves.values(), strict=True))


def _collect_leaves(path: _Path, value: Any, space: Any, leaves: dict[_Path, Any]) -> None:
    """Add the leaves of `value` to `leaves`, by path.

    The structure of `value` takes precedence, because an environment's `space` may be inexact.
    """
    is_scalar = type(value) in (int, str, float, bool)
    if is_scalar and not getattr(space, "shape", None):
        leaves[path] = value
        return
    kind = _get_kind(space)
    is_numeric = kind in ("Discrete", "Box", "MultiDiscrete", "MultiBinary")
    if is_numeric and np.size(value) == 1 == math.prod(space.shape):
        value, is_scalar = np.reshape(value, space.shape), False
    if is_scalar:
        leaves[path] = value
    elif kind == "OneOf":
        leaves |= dict.fromkeys(_list_paths(path, space), 0) | {(*path, 0): int(value[0])}
        _collect_leaves((*path, value[0] + 1), value[1], space.spaces[value[0]], leaves)
    elif isinstance(value, Mapping):
        for key, part in value.items():
            _collect_leaves((*path, key), part, space.get(key) if kind == "Dict" else None, leaves)
    elif isinstance(value, list | tuple) and kind not in ("Box", "MultiDiscrete", "MultiBinary"):
        for index, part in enumerate(value):
            _collect_leaves((*path, index), part, space[index] if kind == "Tuple" else None, leaves)
    elif (array := np.asarray(value)).size > MAX_OBSERVED_COLUMNS:
        raise InputError(
            f"{_format_column_names((path,))[0]} has {array.size:,} numbers, and the limit is "
            f"{MAX_OBSERVED_COLUMNS:,}. Give an observe function that picks out a few."
        )
    elif array.ndim:
        leaves.update(((*path, index), item) for index, item in enumerate(array.flat))
    else:
        leaves[path] = array[()]


@lru_cache(maxsize=256)
def _format_column_names(paths: tuple[_Path, ...]) -> tuple[str, ...]:
    names = ["_".join(map(str, path)) for path in paths]
    counts = Counter(names)
    names = [
        f"{'_'.join(map(str, path[:-1]))}[{path[-1]}]"
        if counts[name] > 1 and len(path) > 1
        else name
        for path, name in zip(paths, names, strict=True)
    ]
    if len(set(names)) < len(names):
        raise InputError(
            f'Two parts of a value are both named "{Counter(names).most_common(1)[0][0]}". Rename '
            "a key."
        )
    return tuple(names)


def _list_children(space: Any) -> list[tuple[Any, Any]]:
    kind = _get_kind(space)
    return list(space.items() if kind == "Dict" else enumerate(space.spaces, kind == "OneOf"))


def _list_paths(path: _Path, space: Any) -> Iterator[_Path]:
    kind = _get_kind(space)
    if kind in ("Dict", "Tuple", "OneOf"):
        yield from [(*path, 0)] * (kind == "OneOf")
        for key, child in _list_children(space):
            yield from _list_paths((*path, key), child)
    elif getattr(space, "shape", None):
        yield from ((*path, index) for index in range(int(np.prod(space.shape))))
    else:
        yield path


def _build_value(space: Any, labels: Iterator[str]) -> Any:
    """Build a value of `space`, consuming one of `labels` per leaf."""
    kind = _get_kind(space)
    if kind == "Text":
        return next(labels)
    if kind == "OneOf":
        index, branches = int(canonicalize_label(next(labels))), []
        for child in space.spaces:
            branches.append([next(labels) for _ in _list_paths((), child)])
        if not 0 <= index < len(branches):
            raise ValueError(f"there is no branch {index}")
        return np.int64(index), _build_value(space.spaces[index], iter(branches[index]))
    if kind in ("Dict", "Tuple"):
        parts = {key: _build_value(child, labels) for key, child in _list_children(space)}
        return parts if kind == "Dict" else tuple(parts.values())
    if not kind:
        raise ValueError("such a space has no fixed columns")
    parse = float if space.dtype.kind == "f" else int
    numbers = [
        parse(compute_lenient_key(canonicalize_label(next(labels)))) for _ in _list_paths((), space)
    ]
    return numbers[0] if kind == "Discrete" else np.array(numbers, space.dtype).reshape(space.shape)


def _expand_mask(path: _Path, mask: Any, space: Any) -> list[dict[_Path, list[str]]]:
    """Return the conjunctions that `mask` allows, each as legal labels by leaf path."""
    kind = _get_kind(space)
    if mask is None:
        return [{}]
    if kind in ("Dict", "Tuple"):
        children = [
            _expand_mask((*path, key), mask[key], child) for key, child in _list_children(space)
        ]
        return [
            dict(itertools.chain(*map(dict.items, combination)))
            for combination in itertools.product(*children)
        ]
    if kind == "OneOf":
        return [
            conjunction | {(*path, 0): [str(key - 1)]}
            for key, child in _list_children(space)
            for conjunction in _expand_mask((*path, key), mask[key - 1], child)
        ]
    paths, flags = list(_list_paths(path, space)), _flatten_mask(mask)
    if kind == "MultiBinary":  # 0 and 1 fix a value, and 2 leaves it unconstrained.
        return [
            {leaf: [str(int(flag))] for leaf, flag in zip(paths, flags, strict=True) if flag != 2}
        ]
    if kind not in ("Discrete", "MultiDiscrete"):
        raise ValueError("only discrete parts can be masked")
    sizes = np.ravel(space.n if kind == "Discrete" else space.nvec)
    if len(flags) != sizes.sum():
        raise ValueError(f"it has {len(flags)} flags, not {sizes.sum()}")
    groups = zip(paths, np.split(flags, np.cumsum(sizes)[:-1]), np.ravel(space.start), strict=True)
    return [{leaf: list(map(str, np.flatnonzero(group) + start)) for leaf, group, start in groups}]


def _flatten_mask(mask: Any) -> Any:
    if isinstance(mask, tuple | list) and any(
        np.ndim(part) if not isinstance(part, tuple) else 1 for part in mask
    ):
        return np.concatenate([_flatten_mask(part) for part in mask])
    return np.ravel(mask)
