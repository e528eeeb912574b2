"""How each backend behaves, as far as hangs go."""

from collections.abc import Iterable
from dataclasses import dataclass

from shoal._backends import queues_on_a_stream
from shoal._names import Names
from shoal.trace import Group


@dataclass(frozen=True)
class Rules:
    has_tags: bool = True
    has_any_source: bool = True
    # A call returns once it is queued on a device's stream, and holds up what is queued after it.
    queues_on_a_stream: bool = False
    # A rank's collectives run one at a time, in the order of issue, even on different groups.
    one_issue_order: bool = False
    # Messages between two ranks wait for each other, unless they are in one batch.
    one_message_per_peer: bool = False
    send_may_end_early: bool = False
    making_a_group_blocks: bool = True
    destroying_a_group_blocks: bool = False
    # In these, a rank other than the root may need nobody but the root.
    root_suffices: tuple[str, ...] = ()


_DEVICE = Rules(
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
    "nccl": _DEVICE,
    "xccl": _DEVICE,
}
BACKENDS = Names(RULES, rccl="nccl")


def rules_of(backend: str) -> Rules:
    """An unknown backend is taken to block as gloo does."""
    return RULES.get(backend) or RULES["nccl" if queues_on_a_stream(backend) else "gloo"]


def has_streams(groups: Iterable[Group]) -> bool:
    return any(rules_of(group.backend).queues_on_a_stream for group in groups)
