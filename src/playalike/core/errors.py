"""Public exception types, and utilities for error messages."""

import difflib
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

_MAX_LISTED_CHOICES = 12


class InputError(ValueError):
    """Invalid input. The message states the location, the value and the remedy."""


class NotConvergedError(RuntimeError):
    """A solver reached its iteration limit."""


@contextmanager
def wrap_user_errors(subject: str) -> Iterator[None]:
    """Re-raise an exception from a user's game, function or dataset as an `InputError`.

    The message starts with `subject`, and includes the file and line that raised the exception.
    """
    try:
        yield
    except InputError, MemoryError:
        raise
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        location = (
            "" if isinstance(error, SyntaxError) else f" ({frame.filename}, line {frame.lineno})"
        )
        raise InputError(f"{subject} raised {type(error).__name__}: {error}{location}.") from error


def suggest_choices(value: str, choices: Iterable[str]) -> str:
    """Return a sentence that suggests the `choices` similar to `value`, or else lists them."""
    by_key = {choice.casefold(): choice for choice in choices}
    key = value.casefold()
    matches = [choice for choice in by_key if key and key in choice][:3]
    if matches := matches or difflib.get_close_matches(key, by_key):
        return "Did you mean " + " or ".join(f'"{by_key[choice]}"' for choice in matches) + "?"
    choice_list = ", ".join(f'"{choice}"' for choice in list(by_key.values())[:_MAX_LISTED_CHOICES])
    return f"Choose from {choice_list}{', ...' if len(by_key) > _MAX_LISTED_CHOICES else '.'}"
