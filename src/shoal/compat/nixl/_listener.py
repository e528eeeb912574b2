"""Exchanges metadata over a known port. As with NIXL, whoever reaches the port may fetch the metadata."""

import errno
import logging
import math
import os
import queue
import socket
import struct
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress

from shoal.comm import choose_interface
from shoal.errors import ShoalError, UsageError
from shoal.p2p import MAX_BYTES, decode
from shoal.settings import Settings

# A message is its verb, its length and its body. Every answer is a LOAD, whose body is empty except after FETCH.
LOAD, FETCH, FORGET = b"LOAD", b"SEND", b"INVL"
# A caller may send a long message only after a valid introduction, which is its metadata without the regions.
_INTRODUCE, _MAX_FIRST_BYTES = b"HELO", 16 * 1024
_HEADER = struct.Struct("<5s4sI")
_MAGIC = b"shoal"
_TIMEOUT_SECONDS, _RETRY_SECONDS = 10.0, 60.0
_MAX_CONNECTIONS = 64

Handler = Callable[[bytes, bytes], bytes]
OnAnswer = Callable[[bytes], object]
log = logging.getLogger("shoal.compat.nixl")


def _receive_exactly(connection: socket.socket, size: int, deadline: float) -> bytes:
    data = bytearray()
    while len(data) < size:
        connection.settimeout(min(max(deadline - time.monotonic(), 0.001), _TIMEOUT_SECONDS))
        if not (part := connection.recv(min(size - len(data), 1 << 20))):
            raise ConnectionError("it closed the connection")
        data += part
    connection.settimeout(_TIMEOUT_SECONDS)
    return bytes(data)


def _receive(
    connection: socket.socket, max_bytes: int = MAX_BYTES, deadline: float = math.inf
) -> tuple[bytes, bytes]:
    magic, verb, size = _HEADER.unpack(_receive_exactly(connection, _HEADER.size, deadline))
    if magic != _MAGIC or verb not in (LOAD, FETCH, FORGET, _INTRODUCE) or size > max_bytes:
        raise UsageError("it is not a Shoal agent; both sides must use the same version of Shoal, not NIXL")
    return verb, _receive_exactly(connection, size, deadline)


def _send(connection: socket.socket, verb: bytes, body: bytes) -> None:
    connection.sendall(_HEADER.pack(_MAGIC, verb, len(body)) + body)


def _listen(port: int) -> list[socket.socket]:
    settings = Settings.from_environment()
    ips = {choose_interface(settings, None, ()).ip, "127.0.0.1"} if settings.interfaces else {"0.0.0.0"}
    listeners: list[socket.socket] = []
    try:
        for ip in ips:
            family = socket.AF_INET6 if ":" in ip else socket.AF_INET
            listeners.append(socket.create_server((ip, port), family=family))
    except (OSError, OverflowError) as error:
        for listener in listeners:
            listener.close()
        raise ShoalError(f"could not listen on port {port}: {error}; choose another listen_port") from None
    return listeners


def _shut(listeners: list[socket.socket], pid: int) -> None:
    # A forked child would shut its parent's sockets.
    for listener in listeners if pid == os.getpid() else ():
        with suppress(OSError):
            listener.shutdown(socket.SHUT_RDWR)


def _answer(
    connection: socket.socket, handler: "weakref.WeakMethod[Handler]", slots: threading.Semaphore
) -> None:
    try:
        with connection:
            verb, body = _receive(connection, _MAX_FIRST_BYTES, time.monotonic() + _TIMEOUT_SECONDS)
            if verb == _INTRODUCE:
                decode(body)
                verb, body = _receive(connection)
            if handle := handler():
                _send(connection, LOAD, handle(verb, body))
    except (OSError, ShoalError) as error:
        log.warning("a call to the metadata listener was dropped: %s", error)
    finally:
        slots.release()


def _accept(listener: socket.socket, handler: "weakref.WeakMethod[Handler]") -> None:
    slots = threading.Semaphore(_MAX_CONNECTIONS)
    with listener:
        while slots.acquire():
            try:
                connection, _ = listener.accept()
            except OSError as error:
                if error.errno in (errno.EINVAL, errno.EBADF):  # The listener has been shut down.
                    return
                # The process may be out of descriptors, or socket.setdefaulttimeout() may have run out.
                slots.release()
                time.sleep(0.05)
            else:
                threading.Thread(target=_answer, args=(connection, handler, slots), daemon=True).start()


def serve(port: int, owner: object, handler: Handler) -> None:
    """Serves `port` for as long as `owner` lives. `handler` must be a method of `owner`."""
    listeners = _listen(port)
    for listener in listeners:
        threading.Thread(
            target=_accept, args=(listener, weakref.WeakMethod(handler)), name="shoal-listener", daemon=True
        ).start()
    weakref.finalize(owner, _shut, listeners, os.getpid()).atexit = False


class Client:
    """Sends calls to one listener, in order and in the background. A refused connection is retried."""

    def __init__(self, ip: str, port: int, introduction: bytes) -> None:
        self._address, self._introduction = (ip, port), introduction
        self._calls: queue.SimpleQueue[tuple[bytes, bytes, OnAnswer | None]] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._is_running = False

    def call(self, verb: bytes, body: bytes, on_answer: OnAnswer | None = None) -> None:
        with self._lock:
            self._calls.put((verb, body, on_answer))
            if not self._is_running:
                # The thread is no daemon, so that a last call is made before the process exits.
                threading.Thread(target=self._run, name="shoal-caller", daemon=False).start()
                self._is_running = True

    def _connect(self, should_retry: bool) -> socket.socket:
        deadline = time.monotonic() + _RETRY_SECONDS * should_retry
        while True:
            try:
                return socket.create_connection(self._address, _TIMEOUT_SECONDS)
            except ConnectionRefusedError:
                if time.monotonic() > deadline or not threading.main_thread().is_alive():
                    raise
                time.sleep(0.05)

    def _run(self) -> None:
        while True:
            with self._lock:
                self._is_running = not self._calls.empty()
                if not self._is_running:
                    return
            verb, body, on_answer = self._calls.get()
            try:
                with self._connect(should_retry=verb != FORGET) as connection:
                    if len(body) > _MAX_FIRST_BYTES:
                        _send(connection, _INTRODUCE, self._introduction)
                    _send(connection, verb, body)
                    _, answer = _receive(connection)
                if on_answer:
                    on_answer(answer)
            except (OSError, OverflowError, UnicodeError, ShoalError) as error:
                level = logging.DEBUG if verb == FORGET else logging.ERROR
                log.log(level, "metadata could not be exchanged with %s:%s: %s", *self._address, error)
