"""Finds out which ranks share a host.

Host names and boot ids are copied along with containers and virtual machines. So the ranks race to bind one
abstract Unix socket, named at random for the group, and the winner tells the others its rank. Ranks that
reach the same socket can also pass each other shared memory.
"""

import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from shoal.comm._store import attempts
from shoal.errors import WaitTimeoutError


def _tell_rank(listener: socket.socket, rank: int) -> None:
    with suppress(OSError):  # until the listener is shut down
        while True:
            caller, _ = listener.accept()
            with caller, suppress(OSError):
                caller.sendall(rank.to_bytes(4, "little"), socket.MSG_NOSIGNAL)


def _ask_rank(name: str, deadline: float) -> int | None:
    with socket.socket(socket.AF_UNIX) as caller, suppress(OSError):
        caller.settimeout(min(max(deadline - time.monotonic(), 0.001), 60))
        caller.connect(name)
        if len(answer := caller.recv(4)) == 4:
            return int.from_bytes(answer, "little")
    return None


@contextmanager
def elect_host(epoch: str, rank: int, deadline: float) -> Iterator[int]:
    """Yields the rank of this host's winner. Each rank must stay in the `with` block until all have entered it."""
    name = f"\0shoal-host-{epoch}"
    for _ in attempts(deadline):
        with socket.socket(socket.AF_UNIX) as listener:
            try:
                listener.bind(name)
            except OSError:
                winner = _ask_rank(name, deadline)
            else:
                listener.listen(socket.SOMAXCONN)
                server = threading.Thread(target=_tell_rank, args=(listener, rank), daemon=True)
                server.start()
                try:
                    yield rank
                finally:
                    listener.shutdown(socket.SHUT_RDWR)
                    server.join()
                return
        if winner is not None:
            yield winner
            return
    raise WaitTimeoutError(f"rank {rank} hit its timeout in set-up: a rank on its own host does not answer")
