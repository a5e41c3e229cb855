"""Import of the user-defined functions that command-line options name."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from importlib.util import decode_source
from pathlib import Path
from types import ModuleType
from typing import Any

from playalike.core.errors import InputError, suggest_choices, wrap_user_errors


@dataclass(frozen=True)
class _FileFunction:
    """A function in a user's file. Its pickle includes the source, as workers may lack the file."""

    path: Path
    source: str
    __name__: str

    def __call__(self, *arguments: Any) -> Any:
        return getattr(_import_source(self.path, self.source), self.__name__)(*arguments)


def import_function(name: str) -> Callable[..., Any]:
    """Import the function `name`, of the form "file.py:function" or "module:function"."""
    location, _, attribute = name.rpartition(":")
    if not location:
        raise InputError(
            f'"{name}" is not a function reference; expected file.py:function or module:function.'
        )
    path, file_function = Path(location).absolute(), None
    if location.endswith(".py") and not path.is_file():
        raise InputError(f"{location} is not a file. Check the path.")
    with wrap_user_errors(f"{location} cannot be imported: it"):
        if location.endswith(".py"):
            file_function = _FileFunction(
                path.resolve(), decode_source(path.read_bytes()), attribute
            )
        module = (
            _import_source(file_function.path, file_function.source)
            if file_function
            else import_module(location)
        )
    if not callable(function := getattr(module, attribute, None)):
        choices = [key for key, value in vars(module).items() if callable(value)]
        raise InputError(
            f'{location} has no function "{attribute}". {suggest_choices(attribute, choices)}'
        )
    return file_function or function


@cache
def _import_source(path: Path, source: str) -> ModuleType:
    """Import `source` as the module at `path`, once per process."""
    if existing_module := sys.modules.get(path.stem):
        if Path(getattr(existing_module, "__file__", None) or "").resolve() != path:
            raise InputError(f"{path} has the same name as an imported module. Rename the file.")
        return existing_module
    sys.path.insert(0, str(path.parent))
    module = sys.modules[path.stem] = ModuleType(path.stem)
    module.__file__ = str(path)
    try:
        exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    except BaseException:
        del sys.modules[path.stem]
        raise
    return module
