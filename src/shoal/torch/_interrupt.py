"""Tells when the main thread is stuck in C++ after Ctrl-C. See native/bindings/interrupt.h."""

import signal
import threading
import time

from shoal import _core

_ECHO = (
    signal.SIGRTMAX - 3
)  # The core raises it on Ctrl-C. If its handler runs, the main thread is not stuck.
_GRACE_SECONDS = 0.2


def _on_echo(*_: object) -> None:
    _core.forget_interrupt()


def watch_interrupts() -> None:
    """Does nothing in a program that has its own handler for SIGINT or _ECHO."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(_ECHO) != signal.SIG_DFL:
        return
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(_ECHO, _on_echo)
        _core.watch_interrupts(_ECHO)


def interrupt_is_stuck() -> bool:
    if not _core.interrupt_is_pending():
        return False
    time.sleep(_GRACE_SECONDS)
    is_stuck = _core.interrupt_is_pending()
    _core.forget_interrupt()
    return is_stuck
