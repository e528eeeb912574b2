"""Describes the launches of shoal/device/experts/, whose docstring explains the words."""

import struct
from dataclasses import dataclass, fields
from typing import NamedTuple

import torch
from torch import Tensor

from shoal import device as gpu
from shoal.ep._checks import MAX_ROWS, contiguous, name_of
from shoal.ep._direct import CALLS, DTYPES, SIGNATURE, DirectPath, Launch
from shoal.errors import ShoalError, UsageError

MAX_TOP_K = 512
_SELF_CHECK_SECONDS = 10.0
_WORDS = struct.Struct("<3q")


def round_up(nbytes: int) -> int:
    return -(-nbytes // 16) * 16


def slots_for(top_k: int) -> int:
    """A kernel is compiled for each power of two."""
    return max(8, 1 << (top_k - 1).bit_length())


def is_aligned(hidden: int, *tensors: Tensor) -> bool:
    return hidden % 16 == 0 and all(each.data_ptr() % 16 == 0 for each in tensors)


def readable_experts(experts: Tensor, device: torch.device) -> Tensor:
    """The kernels check the values."""
    if not 0 < experts.shape[1] <= MAX_TOP_K:
        raise UsageError(f"on the direct path, top-k must be from 1 to {MAX_TOP_K}, not {experts.shape[1]}")
    return contiguous(experts.to(device, torch.int64 if experts.dtype is torch.int64 else torch.int32))


class Payload(NamedTuple):
    """The form of a row on its way."""

    dtype: torch.dtype
    hidden: int
    scales: torch.dtype | None = None
    words: int = 0  # of scales

    @classmethod
    def of(cls, x: Tensor, scales: Tensor | None = None) -> "Payload":
        if scales is None:
            return cls(x.dtype, x.shape[-1])
        return cls(x.dtype, x.shape[-1], scales.dtype, scales.shape[1])

    @property
    def width(self) -> int:
        return self.hidden * self.dtype.itemsize

    @property
    def pitch(self) -> int:
        return round_up(self.width) + round_up(4 * self.words)


@dataclass
class Tables:
    """A routing as the kernels keep it. The tensors are int32, except for the prefixes."""

    tokens: int
    max_tokens: int
    top_k: int
    local: int
    stream: int  # on which the tensors were allocated
    own: Tensor  # [tokens, top-k]
    sent: Tensor  # [ranks, tokens + 1]
    got: Tensor  # [ranks, max_tokens + 1]
    counts: Tensor  # [ranks, local]
    source_ends: Tensor  # [ranks]
    totals: Tensor  # [local]
    ends: Tensor  # [local]
    name: Tensor  # [1]

    @classmethod
    def empty(cls, path: DirectPath, experts: Tensor, num_experts: int, max_tokens: int) -> "Tables":
        (tokens, top_k), ranks, local = experts.shape, path.size, num_experts // path.size
        shapes = (tokens, top_k), (ranks, local), (ranks,), (local,), (local,), (1,)
        own, *sums = (experts.new_empty(shape, dtype=torch.int32) for shape in shapes)
        sent, got = (
            experts.new_empty((ranks, count + 1), dtype=torch.int64) for count in (tokens, max_tokens)
        )
        return cls(tokens, max_tokens, top_k, local, gpu.current_stream(path.device), own, sent, got, *sums)

    def use(self, path: DirectPath, *more: Tensor | None) -> None:
        if gpu.current_stream(path.device) != self.stream:
            path.keep([*(getattr(self, field.name) for field in fields(self)), *more])

    def table_bytes(self, tokens: int, has_weights: bool) -> int:
        return round_up(tokens * self.top_k * 4 * (1 + has_weights))

    def windows(self, path: DirectPath, pitch: int) -> list[tuple[int, int]]:
        step = max(path.window_bytes // pitch, 1)
        return [(start, min(start + step, self.max_tokens)) for start in range(0, self.max_tokens, step)]

    def signature(
        self, call: str, payload: Payload, has_weights: bool = False, is_grouped: bool = False
    ) -> bytes:
        kinds = CALLS.index(call), DTYPES.index(name_of(payload.dtype))
        scales, uses = (None, torch.float32, torch.int32).index(payload.scales), has_weights + 2 * is_grouped
        sizes = (
            self.top_k,
            payload.words & 0xFFFF,
            payload.hidden,
            self.local * len(self.got),
            self.max_tokens,
        )
        return SIGNATURE.pack(*kinds, scales, uses, *sizes, 0)

    # ---- Signals. Only a routing that is complete has a name.

    def post(
        self,
        signature: bytes,
        *,
        is_named: bool = False,
        rows_at: int = 0,
        window: tuple[int, int] = (0, 0),
        pitch: int = 0,
        is_returning: bool = False,
        is_separate: bool = False,
    ) -> Launch:
        prefixes, length = (self.got, self.max_tokens) if is_returning else (self.sent, self.tokens)
        rows = prefixes, length, min(window[0], length), min(window[1], length), 32 * is_separate, pitch
        name = self.name if is_named else None
        return Launch(
            ("post_all",), len(self.got), (*_WORDS.unpack(signature), name, self.tokens, rows_at, *rows)
        )

    def wait(self, path: DirectPath, signature: bytes, *, is_named: bool = False) -> Launch:
        arguments = path.status, path.limit, *_WORDS.unpack(signature), self.name if is_named else None
        return Launch(("wait_for_all",), path.size, arguments)

    def reserve(self, path: DirectPath, nbytes: int, signature: bytes) -> None:
        if not path.has_room(nbytes):  # An empty exchange meets any rank that makes another call.
            path.grow(nbytes, [self.post(signature), self.wait(path, signature)])

    # ---- Routing

    def send_routing(
        self, path: DirectPath, experts: Tensor, weights: Tensor | None, is_distinct: bool
    ) -> Launch:
        kernel = "send_routing", name_of(experts.dtype), slots_for(self.top_k), is_distinct
        arguments = path.status, experts, weights, self.own, self.sent, self.tokens, self.top_k, self.local
        return Launch(kernel, path.size, arguments)

    def count(
        self, path: DirectPath, align: int = 1, capacity: int = MAX_ROWS, spans: Tensor | None = None
    ) -> list[Launch]:
        counting = self.got, self.counts, self.max_tokens, self.top_k, self.local
        sums = self.got, self.counts, self.source_ends, self.totals, self.ends, spans, self.name
        return [
            Launch(("count_tokens", slots_for(self.top_k)), path.size, counting),
            Launch(
                ("sum_counts",),
                1,
                (path.status, *sums, path.size, self.max_tokens, self.local, align, capacity),
            ),
        ]

    def place(
        self,
        positions: Tensor,
        row_indices: Tensor | None,
        *,
        experts: Tensor | None = None,
        weights: Tensor | None = None,
        row_positions: Tensor | None = None,
        batch: int = 0,
    ) -> Launch:
        inputs, outputs = (self.got, self.counts, self.source_ends, self.ends), (positions, experts, weights)
        sizes = len(positions), self.max_tokens, self.top_k, self.local, batch
        return Launch(
            ("place_tokens",), len(self.got), (*inputs, *outputs, row_indices, row_positions, *sizes)
        )

    # ---- Rows

    def send_rows(
        self,
        programs: int,
        x: Tensor,
        scales: Tensor | None,
        payload: Payload,
        window: tuple[int, int],
        *,
        rows_at: int = 0,
        quantization: str | None = None,
    ) -> Launch:
        how = (
            (name_of(x.dtype), quantization, is_aligned(x.shape[1], x))
            if quantization
            else ("", "given", False)
        )
        routing = self.tokens, self.top_k, self.local, window[0], min(window[1], self.tokens)
        sizes = rows_at, payload.width, payload.words, payload.pitch
        return Launch(
            ("send_rows", slots_for(self.top_k), *how),
            programs,
            (self.own, self.sent, x, scales, *routing, *sizes),
        )

    def receive_rows(
        self,
        programs: int,
        row_indices: Tensor | None,
        x: Tensor,
        scales: Tensor | None,
        payload: Payload,
        window: tuple[int, int],
        batch: int = 1,
    ) -> Launch:
        routing = len(self.got), self.max_tokens, self.top_k, *window
        outputs, sizes = (
            (x, scales, x.numel() // payload.hidden),
            (payload.width, payload.words, payload.pitch, batch),
        )
        return Launch(
            ("receive_rows",), programs, (self.got, self.source_ends, row_indices, *outputs, *routing, *sizes)
        )

    def return_rows(
        self,
        programs: int,
        rows: tuple[Tensor | None, Tensor | None, Tensor, Tensor | None],
        wire: Payload,
        window: tuple[int, int],
    ) -> Launch:
        """`rows` has the positions if rows return separately, the row indices, the rows and their weights."""
        x, is_separate = rows[2], rows[0] is not None
        kinds = name_of(x.dtype), name_of(wire.dtype), is_separate, is_aligned(wire.hidden, x)
        sizes = len(self.got), self.max_tokens, self.top_k, *window, wire.hidden, wire.pitch
        return Launch(
            ("return_rows", slots_for(self.top_k), *kinds),
            programs,
            (self.got, self.source_ends, *rows, *sizes),
        )

    def sum_rows(
        self,
        path: DirectPath,
        programs: int,
        x: Tensor,
        wire: Payload,
        window: tuple[int, int],
        *,
        biases: list[Tensor],
        weighted: tuple[Tensor, Tensor] | None = None,
    ) -> Launch:
        """Rows return separately if they are `weighted` by experts and weights."""
        experts, weights = weighted or (self.own, None)
        constants = name_of(experts.dtype), slots_for(max(self.top_k, experts.shape[1]))
        kinds = name_of(x.dtype), name_of(wire.dtype), bool(weighted), is_aligned(wire.hidden, x, *biases)
        terms = x, *[*biases, None, None][:2], experts, weights, experts.shape[1]
        sizes = (
            self.tokens,
            self.top_k,
            self.local,
            *(min(each, self.tokens) for each in window),
            wire.hidden,
            wire.pitch,
        )
        return Launch(
            ("sum_rows", *constants, *kinds), programs, (path.status, self.own, self.sent, *terms, *sizes)
        )


def check_itself(path: DirectPath) -> None:
    """Exchanges four routings. Each box is then used twice, since a stale cache would go unnoticed at first."""
    limit, rounds = path.limit, []

    def prepare() -> None:
        path.limit = int(_SELF_CHECK_SECONDS * 1000)
        for tokens in range(1, 5):
            experts = (
                torch.arange(path.size, device=path.device).repeat_interleave(tokens)[:, None].contiguous()
            )
            tables = Tables.empty(path, experts, path.size, len(experts))
            signature = tables.signature("dispatch", Payload(torch.float32, tokens))
            post = tables.post(signature, rows_at=tables.table_bytes(len(experts), False))
            launches = [tables.send_routing(path, experts, None, False), post, tables.wait(path, signature)]
            rounds.append((tokens, tables, launches + tables.count(path)))
        for launch in rounds[0][2]:  # No rank may still be compiling when the others wait.
            path.load(launch.kernel)

    def run() -> None:
        for tokens, tables, launches in rounds:
            path.run(launches)
            if path.read(tables.totals) != [tokens * path.size]:
                raise ShoalError("a dispatch on the GPU gave a wrong result")

    try:
        path.on_all_ranks(prepare)
        path.on_all_ranks(run)
    finally:
        path.limit = limit
