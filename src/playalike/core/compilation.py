"""Notification of Numba kernel compilation, which happens once after installation."""

from collections.abc import Callable
from functools import cache
from typing import Any

# Each callback is called once, when the next compilation starts, and then removed.
compile_callbacks: list[Callable[[], None]] = []


@cache
def register_compile_listener() -> None:
    """Subscribe to Numba's compile event, which is not emitted for cached kernels."""
    from numba.core import event

    class CompileListener(event.Listener):  # type: ignore[misc]
        def on_start(self, _: Any) -> None:
            while compile_callbacks:
                compile_callbacks.pop()()

        def on_end(self, _: Any) -> None:
            pass

    event.register("numba:compile", CompileListener())
