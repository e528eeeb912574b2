"""Runs a function after the program's exit handlers, which may still communicate. Those run last to first."""

import atexit
import os
from collections.abc import Callable

_functions: dict[int, list[Callable[[], None]]] = {}  # by process


def _run() -> None:
    for function in _functions.get(os.getpid(), ()):
        function()


def reserve_the_last_word() -> None:
    """Early, before the program has registered any."""
    if os.getpid() not in _functions:
        _functions[os.getpid()] = []
        atexit.register(_run)


def at_the_very_end(function: Callable[[], None]) -> None:
    reserve_the_last_word()
    _functions[os.getpid()].append(function)
