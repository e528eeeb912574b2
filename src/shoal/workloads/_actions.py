"""What a rank does during a step, in order."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Transfer:
    """By itself, it blocks until it has ended."""

    group: str
    operation: str
    size_bytes: int
    dtype: str
    reduction: str = ""
    # For send_recv: the peers, as distances round the group. All the messages go together.
    send_to: tuple[int, ...] = ()
    receive_from: tuple[int, ...] = ()
    tag: int = 0
    root: int = 0


@dataclass(frozen=True, eq=False)
class Start:
    transfer: Transfer


@dataclass(frozen=True)
class Wait:
    start: Start


@dataclass(frozen=True)
class Compute:
    flops: int
    seconds: float = 0  # in place of those, for a gap in a trace


Action = Transfer | Start | Wait | Compute


def transfers_in(actions: list[Action]) -> list[Transfer]:
    issued = (action.transfer if isinstance(action, Start) else action for action in actions)
    return [action for action in issued if isinstance(action, Transfer)]
