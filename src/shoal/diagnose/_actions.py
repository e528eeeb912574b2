"""The types of the execution graph, which lists the actions of each thread and the order between threads."""

from dataclasses import dataclass, field
from typing import Literal

from shoal.diagnose._finding import Fact
from shoal.diagnose._rules import Rules
from shoal.diagnose._text import describe
from shoal.trace import ANY_SOURCE, Call, Trace


@dataclass(eq=False)
class Invocation:
    """One occasion on which a rank made a call. All iterations of a loop share one `Call`."""

    rank: int
    call: Call
    rules: Rules
    serial: int  # the index of its event in the rank's trace
    peer: int = ANY_SOURCE  # the other end of a send or receive
    batch: int = -1  # the same for all messages of one batch_isend_irecv, and -1 outside a batch
    source: int = ANY_SOURCE  # the sender that a receive from any source had in the recorded run
    reply_to: "Invocation | None" = None  # the receive from any source whose sender is this call's peer
    can_race: bool = False  # Another thread of the rank could have made its call first.

    @property
    def is_any_source(self) -> bool:
        """Whether this is a receive from any source whose sender has not been fixed."""
        return self.call.is_any_source and self.peer == ANY_SOURCE

    def as_fact(self, trace: Trace, verb: str, peer: int | None = None) -> Fact:
        call = self.call
        if call.operation in ("send", "recv"):
            call = call.with_peer(self.peer if peer is None else peer)
        return Fact(ranks=[self.rank], text=f"{verb} {describe(trace, call)}", site=call.site)


@dataclass(eq=False)
class Action:
    """A "post" starts a call, and a "wait" waits for its end. A "sync" only waits for another thread."""

    kind: Literal["post", "wait", "store_set", "store_get", "sync"]
    invocation: Invocation
    # The action cannot run until the thread with this index has run this many actions.
    after_thread: int = 0
    after_count: int = 0


@dataclass
class ThreadActions:
    rank: int
    actions: list[Action] = field(default_factory=list)


ExecutionGraph = list[ThreadActions]
