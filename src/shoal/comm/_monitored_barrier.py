"""A barrier in which every rank reports directly to rank 0, so that rank 0 can name the late ranks.

The errors start with gloo's wording, because programs search for that text.
"""

import time
from collections.abc import Sequence

from shoal import _core
from shoal.errors import ShoalError, WaitTimeoutError

# This tag cannot collide with torch's, which have 32 bits.
_TAG = -(1 << 62)


def monitored_barrier(
    group: _core.Group, global_ranks: Sequence[int], empty: object, timeout: float, name_all: bool
) -> None:
    """`empty` is an empty buffer that `group` accepts. Unless `name_all`, only the first late rank is named."""
    try:
        if group.rank == 0:
            _monitor(group, global_ranks, empty, timeout, name_all)
        else:
            release = group.recv(empty, 0, _TAG, async_op=True)
            group.send(empty, 0, _TAG, async_op=True)
            # Rank 0 enforces the timeout. This wait has one too, because rank 0 may itself be late or absent.
            try:
                release.wait(max(timeout, group.timeout))
            except WaitTimeoutError as error:
                group._time_out(str(error))
                raise
    except ShoalError as error:
        message = str(error).replace(f"(tag {_TAG})", "for a monitored barrier")
        if group.rank != 0:
            message = (
                f"Rank {global_ranks[group.rank]} successfully reached monitoredBarrier, but received errors while "
                f"waiting for send/recv from rank {global_ranks[0]}: {message}"
            )
        raise type(error)(message) from None
    except BaseException:
        group.abort()
        raise


def _monitor(
    group: _core.Group, global_ranks: Sequence[int], empty: object, timeout: float, name_all: bool
) -> None:
    deadline = time.monotonic() + timeout
    others = range(1, group.size)
    arrivals = {rank: group.recv(empty, rank, _TAG, async_op=True) for rank in others}
    late = []
    for rank, arrival in arrivals.items():
        try:
            arrival.wait(max(deadline - time.monotonic(), 0))
        except WaitTimeoutError:
            if arrival.done():  # It has failed, or has ended just now.
                arrival.wait()
            else:
                late.append(str(global_ranks[rank]))
    if timeout <= 0:
        message = f"Rank {global_ranks[0]} timed out in monitoredBarrier after 0 ms"
    elif late:
        who = f"Ranks {', '.join(late)}" if name_all else f"Rank {late[0]}"
        message = f"{who} failed to pass monitoredBarrier in {timeout * 1000:.0f} ms"
    else:
        for release in [group.send(empty, rank, _TAG, async_op=True) for rank in others]:
            release.wait()
        return
    group._time_out(message)
    raise WaitTimeoutError(message)
