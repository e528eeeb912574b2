"""Measures the dispatch and combine of shoal.ep. The experts return their rows unchanged."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from shoal import ep
from shoal.bench.kinds.experts._plan import ExpertsTask
from shoal.bench.ranks._measurer import Measurer
from shoal.bench.ranks._timer import time_each
from shoal.bench.ranks._torch_driver import barrier_of
from shoal.results import Measurement

_PATTERNS = 251  # Each token is one of this many random rows.
_ROWS_PER_CHUNK = 256


class _Tokens:
    """Makes a rank's tokens and verifies its results. Tokens hold powers of two, so sums of copies are exact."""

    def __init__(self, task: ExpertsTask, rank: int, ranks: int, device: torch.device) -> None:
        generator = torch.Generator().manual_seed(0)
        values = torch.tensor([sign * 2.0**power for sign in (1, -1) for power in range(-3, 4)])
        picks = torch.randint(len(values), (_PATTERNS, task.hidden), generator=generator)
        self._patterns, self._dtype = values[picks].to(device), getattr(torch, task.call.dtype)
        # Skewed routing follows Zipf's law: expert e is chosen in proportion to 1 / (e + 1), so rank 0 is busiest.
        shares = torch.arange(1.0, task.experts + 1) ** -(task.routing == "skewed")
        table = torch.multinomial(shares.expand(task.tokens, -1), task.top_k, generator=generator)
        job_table = torch.cat([table.roll(other, 0) for other in range(ranks)])
        self.experts, experts_per_rank = table.roll(rank, 0).to(device), task.experts // ranks
        # Tokens are numbered across the job. A combine adds up `_copies` of each of the rank's own tokens.
        self._own = torch.arange(rank * task.tokens, (rank + 1) * task.tokens)
        numbers, slots = (job_table // experts_per_rank == rank).nonzero().T
        if task.mode == "throughput":
            self._received = numbers.unique()
            destinations = (self.experts // experts_per_rank).sort().values
            self._copies = destinations.diff().count_nonzero(1)[:, None] + 1
        else:
            self._received = numbers[job_table[numbers, slots].argsort(stable=True)]
            self._copies = self.experts.new_full((task.tokens, 1), task.top_k)
        self._round = 0

    def _rows(self, numbers: Tensor) -> Tensor:
        patterns = (numbers + numbers // _PATTERNS + self._round) % _PATTERNS
        return self._patterns[patterns.to(self._patterns.device)]

    def next_inputs(self) -> tuple[Tensor, Tensor | None]:
        """The tokens of a new round, and their scales if they are FP8."""
        self._round += 1
        rows = self._rows(self._own)
        return rows.to(self._dtype), rows[:, ::128].contiguous() if self._dtype.itemsize == 1 else None

    def error_in(self, result: Any) -> str:
        is_sum = isinstance(result, ep.Combined)
        rows, scales = result.x, None if is_sum else result.scales
        if isinstance(result, ep.Batched):
            is_used = torch.arange(rows.shape[1], device=rows.device) < result.counts[:, None]
            rows = rows.view(torch.uint8)[is_used].view(rows.dtype)
            scales = None if scales is None else scales[is_used]
        numbers = self._own if is_sum else self._received
        if len(rows) != len(numbers):
            return f"it has {len(rows)} rows, not {len(numbers)}"
        for start in range(0, len(rows), _ROWS_PER_CHUNK):
            part = slice(start, start + _ROWS_PER_CHUNK)
            expected = self._rows(numbers[part]) * (self._copies[part] if is_sum else 1)
            is_wrong = (rows[part].float() != expected).any(1)
            if scales is not None:
                is_wrong |= (scales[part] != expected[:, ::128]).any(1)
            if is_wrong.any():
                return f"row {start + int(is_wrong.nonzero()[0])} is wrong"
        return ""


class ExpertsMeasurer(Measurer):
    task: ExpertsTask
    shared: _Tokens

    def allocate(self) -> _Tokens:
        return _Tokens(self.task, self.context.rank, len(self.members), self.device)

    def prepare(self) -> None:
        self._dispatcher = self.on_all_ranks(lambda: ep.Dispatcher(self.task.experts, self.group()))

    def _dispatch(self, x: Tensor, scales: Tensor | None, weights: Tensor) -> Any:
        dispatcher, experts, mode = self._dispatcher, self.shared.experts, self.task.mode
        if mode == "low_latency":
            return dispatcher.low_latency_dispatch(x, experts, max_tokens=len(x), scales=scales).wait()
        return dispatcher.dispatch(x, experts, weights, scales=scales, grouped=mode == "grouped")

    def _combine(self, dispatched: Any, weights: Tensor) -> Any:
        if self.task.mode == "low_latency":
            return self._dispatcher.low_latency_combine(dispatched.x, dispatched.routing, weights).wait()
        row_weights = dispatched.weights if self.task.mode == "grouped" else None
        return self._dispatcher.combine(dispatched.x, dispatched.routing, row_weights)

    def _time(self, iterations: int, results: list[Any]) -> list[float]:
        weights = torch.ones_like(self.shared.experts, dtype=torch.float32)
        call = partial(self._dispatch, *self.shared.next_inputs(), weights)
        if self.task.call.operation == "combine":
            call = partial(self._combine, call(), weights)
        barrier = barrier_of(self.group(), self.device)
        barrier()  # This barrier wakes the ranks up, so that they leave the next one closer together.
        return time_each([lambda: results.append(call())] * iterations, self.device, barrier)

    def _verify(self, results: list[Any]) -> None:
        for result in results if self.task.verify else ():
            self.samples.note_error(self.shared.error_in(result))
        results.clear()

    def run_round(self, iterations: int, timed: bool) -> None:
        results: list[Any] = []
        times = self.on_all_ranks(partial(self._time, iterations, results))
        if timed:
            self.samples.rounds.append(times)
        self.on_all_ranks(partial(self._verify, results))

    def finish(self) -> Measurement:
        measurement: Measurement = self.collect()[0]
        measurement.nodes = self.context.topology.count_nodes(self.members)
        return measurement
