"""The schema of the style file: the role of each column, and the observable style."""

import tomllib
from collections.abc import Mapping
from itertools import pairwise
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    FiniteFloat,
    ValidationError,
    model_validator,
)

from playalike.core.errors import InputError, suggest_choices
from playalike.core.labels import normalize_name
from playalike.core.limits import MAX_BINS, MAX_HORIZON, MAX_PAST_STEPS

type StyleLike = Style | Mapping[str, Any] | str | PathLike[str]


def _wrap_in_list(value: object) -> list[object] | tuple[object, ...]:
    return value if isinstance(value, list | tuple) else [value]


def _convert_to_labels(value: object) -> object:
    return [str(label) for label in _wrap_in_list(value)]


def _validate_memory(value: object) -> object:
    text = str(value).strip().lower()
    if text != "auto" and text not in map(str, range(MAX_PAST_STEPS + 1)):
        raise ValueError(
            f'is {value!r}. Give "auto", or a number of steps from 0 to {MAX_PAST_STEPS}.'
        )
    return text


def validate_encoding(name: str) -> str:
    """Return `name` if Python has a text codec of that name. Otherwise raise `InputError`."""
    try:
        "".encode(name), b"    ".decode(name, "ignore")
    except LookupError, ValueError:
        raise InputError(
            f'is "{name}". Give a text encoding, such as "utf-16" or "windows-1252".'
        ) from None
    return name


def _validate_bin_edges(edges: tuple[float, ...]) -> tuple[float, ...]:
    if not 0 < len(edges) < MAX_BINS or any(low >= high for low, high in pairwise(edges)):
        raise ValueError(f"is {list(edges[:12])}. Give from 1 to {MAX_BINS - 1} edges, increasing.")
    return edges


Edges = Annotated[
    tuple[FiniteFloat, ...], BeforeValidator(_wrap_in_list), AfterValidator(_validate_bin_edges)
]
Names = Annotated[tuple[str, ...], BeforeValidator(_wrap_in_list)]
_TO_LOWERCASE = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)


class _Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _validate_keys(cls, table: Any) -> Any:
        """Lowercase the keys of `table`, and reject any that is not a field."""
        if not isinstance(table, Mapping):
            return table
        lowercase_table = {str(key).lower(): value for key, value in table.items()}
        for key in lowercase_table.keys() - cls.model_fields.keys():
            raise ValueError(
                f'has the unknown key "{key}". {suggest_choices(key, cls.model_fields)}'
            )
        return lowercase_table


class Columns(_Section):
    """The `[columns]` table: the role of each column of the logs."""

    player: str | None = None
    team: str | None = None
    episode: str
    step: str | None = None
    group: str | None = None
    state: Annotated[Names, Field(min_length=1)]
    action: Annotated[Names, Field(min_length=1)]
    reward: str
    terminated: str | None = None
    truncated: str | None = None
    legal: str | None = None
    hidden: Names = ()

    @model_validator(mode="after")
    def _validate_roles(self) -> Self:
        keys = [normalize_name(name) for name in (*self.state, *self.action)]
        for key in keys:
            if keys.count(key) > 1:
                raise ValueError(f'names "{key}" twice among state and action. Keep one.')
            if key in ("memory", "source", "agent"):
                raise ValueError(
                    f'uses "{key}" as state or action, and policy.csv has a column of that name. '
                    "Rename the column in the logs."
                )
        if self.team and not self.player:
            raise ValueError(
                f'has team = "{self.team}", but no player. Name the player column too.'
            )
        state = {normalize_name(name) for name in self.state}
        if self.hidden and not {normalize_name(name) for name in self.hidden} < state:
            raise ValueError(
                f"has the hidden columns {list(self.hidden)}; expected a proper subset of state, "
                f"which is {list(self.state)}. List each hidden column in state, and leave at "
                "least one state column out of hidden."
            )
        return self


class Contract(_Section):
    """The `[style]` table: the observable situation and intent, and the observation horizon."""

    situation: Names
    intent: Names
    horizon: Annotated[int, Field(ge=1, le=MAX_HORIZON)] = 20
    clock: Annotated[Literal["step", "event"], _TO_LOWERCASE] = "step"
    discount: Annotated[float, Field(gt=0, le=1)] = 1.0
    memory: Annotated[Literal["auto"] | int, BeforeValidator(_validate_memory)] = "auto"


class Checks(_Section):
    """The `[checks]` table: overrides of the input checks."""

    case_sensitive: Names = ()
    not_leaks: Names = ()
    not_confounders: Names = ()
    not_missing: Names = ()
    step_gaps: Annotated[Literal["cut", "join"] | None, _TO_LOWERCASE] = None


class File(_Section):
    """The `[file]` table: the encoding of text files."""

    encoding: Annotated[str, AfterValidator(validate_encoding)] = "utf-8"


class Style(_Section):
    """A validated style file."""

    columns: Columns
    style: Contract
    where: dict[str, Annotated[tuple[str, ...], BeforeValidator(_convert_to_labels)]] = {}
    bins: dict[str, Edges] = {}
    checks: Checks = Checks()
    file: File = File()

    @model_validator(mode="after")
    def _validate_sections(self) -> Self:
        binnable_columns = [
            *self.columns.state,
            *self.columns.action,
            *self.style.situation,
            *self.style.intent,
        ]
        for name in self.bins:
            if normalize_name(name) not in map(normalize_name, binnable_columns):
                raise ValueError(
                    f'has bins for "{name}", which is no state. '
                    f"{suggest_choices(name, binnable_columns)}"
                )
        if self.columns.hidden and self.style.memory not in ("auto", 0):
            raise ValueError(
                f"has style.memory = {self.style.memory} and hidden columns, which a memory would "
                "show. Set memory = 0."
            )
        return self

    def get_declared_columns(self) -> dict[str, str]:
        """Map each column that the style declares to its key, such as "columns.reward"."""
        keys = dict.fromkeys(self.where, "where")
        keys |= dict.fromkeys(self.style.situation, "style.situation")
        keys |= dict.fromkeys(self.style.intent, "style.intent")
        for role, names in self.columns:
            column_names = (names,) if isinstance(names, str) else names or ()
            keys |= dict.fromkeys(column_names, f"columns.{'state' if role == 'hidden' else role}")
        return keys


def read_style(style: StyleLike) -> Style:
    """Read a style from a TOML file, or validate a mapping of the same structure."""
    if isinstance(style, Style):
        return style
    name = "style" if isinstance(style, Mapping) else str(style)
    try:
        if not isinstance(style, Mapping):
            style = tomllib.loads(Path(style).read_text(encoding="utf-8-sig").replace("\xa0", " "))
        return Style.model_validate(style)
    except OSError as error:
        raise InputError(f"{name}: {error.strerror}. `playalike init` writes a style.") from None
    except UnicodeDecodeError:
        raise InputError(f"{name} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(
            f'{name} is not valid TOML: {error}. Put names in straight quotes, as in state = ["x"].'
        ) from None
    except ValidationError as error:
        raise InputError(
            "\n".join(f"{name}: {_format_validation_error(detail)}" for detail in error.errors())
        ) from None


def _format_validation_error(error: Any) -> str:
    """Format one entry of `ValidationError.errors()` as a message that starts with its key."""
    key = ".".join(str(part) for part in error["loc"]) or "the file"
    if error["type"] == "missing":
        return f"{key} is missing. Add it."
    if error["type"] == "value_error":
        return f"{key} {error['ctx']['error']}"
    if error["type"] == "too_short":
        return f"{key} is empty. Name at least one column."
    return f"{key} is {error['input']!r}. {error['msg']}."
