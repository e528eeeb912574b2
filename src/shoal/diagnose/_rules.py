"""The table of how each backend blocks and matches calls. A new backend is one more row."""

from collections.abc import Iterable
from dataclasses import dataclass

from shoal._backends import queues_on_a_stream
from shoal._names import Names
from shoal.trace import Group


@dataclass(frozen=True)
class Rules:
    has_tags: bool = True
    has_any_source: bool = True
    # A call returns once it is queued on a device's stream, and delays the calls queued after it.
    queues_on_a_stream: bool = False
    # A rank's collectives run one at a time, in the order of issue, even on different groups.
    one_issue_order: bool = False
    # Messages between two ranks wait for each other, unless they are in one batch.
    one_message_per_peer: bool = False
    send_may_end_early: bool = False
    making_a_group_blocks: bool = True
    destroying_a_group_blocks: bool = False
    # In these operations, a rank other than the root may return once the root has joined.
    root_suffices: tuple[str, ...] = ()


_LIKE_NCCL = Rules(
    has_tags=False,
    has_any_source=False,
    queues_on_a_stream=True,
    one_issue_order=True,
    one_message_per_peer=True,
    send_may_end_early=True,
    making_a_group_blocks=False,
    destroying_a_group_blocks=True,
    root_suffices=("broadcast", "scatter", "gather", "reduce"),
)
RULES = {
    "gloo": Rules(root_suffices=("broadcast", "scatter", "gather")),
    "shoal": Rules(),
    "mpi": Rules(send_may_end_early=True, root_suffices=("broadcast", "scatter", "gather", "reduce")),
    "nccl": _LIKE_NCCL,
    "xccl": _LIKE_NCCL,
}
BACKENDS = Names(RULES, rccl="nccl")


def rules_of(backend: str) -> Rules:
    """An unknown backend gets the rules of NCCL if it queues calls on a stream, and otherwise those of gloo."""
    return RULES.get(backend) or RULES["nccl" if queues_on_a_stream(backend) else "gloo"]


def has_streams(groups: Iterable[Group]) -> bool:
    return any(rules_of(group.backend).queues_on_a_stream for group in groups)
