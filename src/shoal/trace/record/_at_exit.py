"""Runs functions after the program's own exit handlers, which may still communicate."""

import atexit
import os
from collections.abc import Callable

_functions: dict[int, list[Callable[[], None]]] = {}  # by process


def _run() -> None:
    for function in _functions.get(os.getpid(), ()):
        function()


def reserve_last_exit_handler() -> None:
    """Call this early, since `atexit` runs its handlers in reverse order of registration."""
    if os.getpid() not in _functions:
        _functions[os.getpid()] = []
        atexit.register(_run)


def run_last_at_exit(function: Callable[[], None]) -> None:
    reserve_last_exit_handler()
    _functions[os.getpid()].append(function)
