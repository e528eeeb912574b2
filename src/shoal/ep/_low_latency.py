"""The low-latency mode: rows leave without waiting for anyone, and land in a fixed range for each expert.

A rank does that only in the call that all ranks *expect* from their common history: a dispatch like the last one,
or the combine of the oldest of the last two dispatches. So those that have begun always fit together, and a rank
that cannot make the call can stand in. Any other call first waits for the notices.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shoal.ep._checks import (
    FLOATS,
    MAX_ROWS,
    check_count,
    check_num_experts,
    check_routing,
    check_rows,
    check_tensor,
    check_tokens,
    on_host,
    read_experts,
)
from shoal.ep._hop import Array, Hop, returning_hop, sends_to
from shoal.ep._mover import Finish, Sum
from shoal.ep._results import Batched, Combined, Pending
from shoal.ep._routing import Routing
from shoal.ep._throughput import plain, terms_of
from shoal.ep._wire import Terms, Wire
from shoal.errors import MismatchError, UsageError

_DISPATCH, _COMBINE = "low-latency dispatch", "low-latency combine"


def _wishes_for(experts: Array, shape: tuple[int, ...]) -> Array:
    """Where the slots that are not -1 lie in the flattened wishes."""
    _, most, local = shape
    is_used = experts >= 0
    ranks, own = np.divmod(experts[is_used].astype(np.int64), local)
    wishes: Array = (ranks * most + is_used.nonzero()[0]) * local + own
    return wishes


@dataclass(eq=False, repr=False)
class LowLatencyRouting(Routing):
    experts: Array
    wishes: Array  # of those experts
    # bool [ranks, max_tokens, local experts]: whether a token wants an expert
    sent_wishes: Array
    received_wishes: Array
    arrive: Finish | None = None
    hop: Hop | None = None
    counts: Array | None = None

    def settle(self) -> Hop:
        if self.hop is None:
            assert self.arrive
            self.arrive()
            self.hop, self.counts = returning_hop(self.sent_wishes, self.received_wishes, self._tokens)
            self.arrive = None
        return self.hop

    @property
    def shape(self) -> tuple[int, int]:
        ranks, most, local = self.sent_wishes.shape
        return local, ranks * most


def _after(read_notices: Callable[[], object], finish: Finish) -> None:
    try:
        read_notices()
    except MismatchError:
        finish()
        raise
    finish()


class LowLatency:
    def __init__(self, wire: Wire) -> None:
        self._wire = wire
        self._last_dispatch: tuple[Terms, list[Tensor], int, int] | None = None  # its tensors have no tokens
        self._last_combine: tuple[Terms, Tensor] | None = None
        self._uncombined: deque[LowLatencyRouting] = deque(maxlen=2)

    def _announce(self, operation: str, terms: Terms, is_expected: bool) -> Callable[[], object]:
        read = self._wire.announce(operation, terms, is_sending=is_expected)
        if is_expected:
            return read
        read()
        return lambda: None

    def stand_in(self, notice: str) -> None:
        if _DISPATCH in notice and self._last_dispatch:
            _, tensors, num_experts, max_tokens = self._last_dispatch
            self._send(tensors, np.empty((0, 1), np.int32), num_experts, max_tokens)[0].settle()
        elif self._last_combine:
            routing, like = self._uncombined[0], self._last_combine[1]
            hop = routing.settle()._replace(places=None)
            rows, tokens = (like.new_zeros((count, like.shape[1])) for count in (hop.arrivals, hop.tokens))
            self._return(routing, hop, Sum(rows, tokens))()

    def _send(
        self, tensors: list[Tensor], experts: Array, num_experts: int, max_tokens: int
    ) -> tuple[LowLatencyRouting, list[Tensor]]:
        wire = self._wire
        sent, received = np.zeros((2, wire.size, max_tokens, num_experts // wire.size), bool)
        tokens, wishes = len(experts), _wishes_for(experts, sent.shape)
        routing = LowLatencyRouting(wire.group, wire.new_name(), tokens, experts, wishes, sent, received)
        sent.put(wishes, True)
        hop = Hop(tokens, *sends_to(experts, sent.shape[2], wire.size), np.zeros(wire.size, np.int64), 0)
        batches = [wire.pool.empty((*routing.shape, each.shape[1]), each, is_sparse=True) for each in tensors]
        columns = [(each, rows.flatten(0, 1)) for each, rows in zip(tensors, batches, strict=True)]
        routing.arrive = wire.mover(tensors[0].device).spread_by_wishes(hop, columns, sent, received)
        self._uncombined.append(routing)
        return routing, batches

    def dispatch(
        self, x: Any, scales: Any, experts: Any, num_experts: Any, max_tokens: Any
    ) -> Pending[Batched]:
        wire = self._wire
        with wire.checking("dispatch"):
            check_tokens(x, scales)
            num_experts = check_num_experts(num_experts, wire.size)
            max_tokens = check_count("the most tokens per rank", max_tokens, most=MAX_ROWS // num_experts)
            if len(x) > max_tokens:
                raise UsageError(
                    f"too many tokens: x has {len(x)}, but the buffers are for {max_tokens} from each rank"
                )
            experts = read_experts(experts, len(x), num_experts)
        sizes = {"number of experts": num_experts, "most tokens per rank": max_tokens}
        terms = terms_of(_DISPATCH, x, scales) | sizes
        tensors = [plain(each) for each in (x, scales) if each is not None]
        is_expected = self._last_dispatch is not None and self._last_dispatch[0] == terms
        read_notices = self._announce("dispatch", terms, is_expected)
        if not is_expected:
            empty = [each.new_empty((0, each.shape[1])) for each in tensors]
            self._last_dispatch = terms, empty, num_experts, max_tokens
        routing, batches = self._send(tensors, experts, num_experts, max_tokens)
        counts = x.new_empty(routing.shape[0], dtype=torch.int32)

        def finish() -> None:
            _after(read_notices, routing.settle)
            counts.copy_(torch.from_numpy(routing.counts))

        return Pending(Batched(batches[0], None if scales is None else batches[1], counts, routing), finish)

    def _return(self, routing: LowLatencyRouting, hop: Hop, job: Sum) -> Finish:
        while routing in self._uncombined:
            self._uncombined.popleft()
        return self._wire.mover(job.rows.device).fold(hop, job, True)

    def combine(
        self, x: Any, routing: Any, weights: Any, experts: Any = None, copies: bool = False
    ) -> Pending[Combined]:
        """`experts` may leave out some of the dispatch's. If it `copies` x, that may change at once."""
        wire = self._wire
        with wire.checking("combine"):
            routing = check_routing(routing, LowLatencyRouting, wire.group)
            check_rows(x, routing.shape)
            num_experts = routing.shape[0] * wire.size
            experts = (
                routing.experts if experts is None else read_experts(experts, routing._tokens, num_experts)
            )
            check_tensor("weights", weights, experts.shape, FLOATS, x)
            wishes = routing.wishes
            if experts is not routing.experts:
                wishes = _wishes_for(experts, routing.sent_wishes.shape)
                if not routing.sent_wishes.take(wishes).all():
                    raise UsageError("the experts are not those that were dispatched")
            hop = routing.settle()
        terms = terms_of(_COMBINE, x)
        is_oldest = bool(self._uncombined) and self._uncombined[0] is routing
        is_expected = is_oldest and self._last_combine is not None and self._last_combine[0] == terms
        read_notices = self._announce("combine", terms | {"routing": routing._name}, is_expected)
        self._last_combine = terms, x.new_empty((0, x.shape[2]))

        # A token that names an expert twice has one row there, with both weights.
        order = np.searchsorted(routing.sent_wishes.ravel().nonzero()[0], wishes)
        sums = np.bincount(order, on_host(weights.float())[experts >= 0], len(hop.sent))
        rows = x.detach().flatten(0, 1)
        if copies or not rows.is_contiguous():
            places, hop = torch.from_numpy(hop.pairs()[1]).to(x.device), hop._replace(places=None)
            rows = torch.index_select(rows, 0, places, out=wire.pool.empty((len(places), x.shape[2]), x))
        tokens = wire.pool.empty((hop.tokens, x.shape[2]), x)
        finish = self._return(routing, hop, Sum(plain(rows), tokens, None, sums.astype(np.float32)))
        return Pending(Combined(tokens), lambda: _after(read_notices, finish))
