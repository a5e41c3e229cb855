"""Imports of optional dependencies."""

from importlib import import_module
from typing import Any


class MissingExtraError(ModuleNotFoundError):
    """An optional dependency is missing. The message includes the install command."""


def import_extra(module: str, extra: str) -> Any:
    """Import `module`, or raise `MissingExtraError` with the command that installs `extra`."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"The module {error.name} is not installed. In playalike's source directory, run: "
            f'pip install ".[{extra}]"'
        ) from None
