"""Measures shoal.ep's dispatch and combine, with experts that return their rows as they came."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shoal import ep
from shoal.bench._memory import calls_in_a_round
from shoal.bench._tasks import ExpertTask, Outcome
from shoal.bench.ranks._rounds import race
from shoal.bench.ranks._session import Session
from shoal.bench.ranks._stopwatch import time_each
from shoal.bench.ranks._tally import Tally, merge, timing_of, verdict
from shoal.bench.ranks._torch_driver import barrier_of

_PATTERNS, _ROWS_AT_ONCE = 251, 256


class _Tokens:
    """All ranks' inputs. A token is one of some patterns of powers of two, so sums of its copies are exact."""

    def __init__(self, task: ExpertTask, rank: int, ranks: int, device: torch.device) -> None:
        generator = torch.Generator().manual_seed(0)
        values = torch.tensor([sign * 2.0**power for sign in (1, -1) for power in range(-3, 4)])
        self._patterns = values[torch.randint(len(values), (_PATTERNS, task.hidden), generator=generator)].to(
            device
        )
        self._dtype = getattr(torch, task.traffic.dtype)
        # Skewed is Zipf's law: expert e is chosen in proportion to 1 / (e + 1), so the first rank is hot.
        shares = torch.arange(1.0, task.experts + 1) ** -(task.routing == "skewed")
        table = torch.multinomial(shares.expand(task.tokens, -1), task.top_k, generator=generator)
        everyones = torch.cat([table.roll(other, 0) for other in range(ranks)])
        self.experts, self._local = table.roll(rank, 0).to(device), task.experts // ranks
        self._own = torch.arange(rank * task.tokens, (rank + 1) * task.tokens)
        numbers, slots = (everyones // self._local == rank).nonzero().T
        if task.mode == "throughput":
            self._expected = numbers.unique()
            self._copies = (self.experts // self._local).sort().values.diff().count_nonzero(1)[:, None] + 1
        else:
            self._expected = numbers[everyones[numbers, slots].argsort(stable=True)]
            self._copies = self.experts.new_full((task.tokens, 1), task.top_k)
        self.turn = 0

    def _rows(self, numbers: Tensor) -> Tensor:
        return self._patterns[
            ((numbers + numbers // _PATTERNS + self.turn) % _PATTERNS).to(self._patterns.device)
        ]

    def inputs(self) -> tuple[Tensor, Tensor | None]:
        rows = self._rows(self._own)
        return rows.to(self._dtype), rows[:, ::128].contiguous() if self._dtype.itemsize == 1 else None

    def error_in(self, result: Any) -> str:
        is_sum = isinstance(result, ep.Combined)
        rows, scales = result.x, None if is_sum else result.scales
        if isinstance(result, ep.Batched):
            is_used = torch.arange(rows.shape[1], device=rows.device) < result.counts[:, None]
            rows, scales = (
                rows.view(torch.uint8)[is_used].view(rows.dtype),
                None if scales is None else scales[is_used],
            )
        numbers = self._own if is_sum else self._expected
        if len(rows) != len(numbers):
            return f"it has {len(rows)} rows, not {len(numbers)}"
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            part = slice(start, start + _ROWS_AT_ONCE)
            expected = self._rows(numbers[part]) * (self._copies[part] if is_sum else 1)
            is_wrong = (rows[part].float() != expected).any(1)
            if scales is not None:
                is_wrong |= (scales[part] != expected[:, ::128]).any(1)
            if is_wrong.any():
                return f"row {start + int(is_wrong.nonzero()[0])} is wrong"
        return ""


class _Experts:
    def __init__(self, session: Session, task: ExpertTask, name: str, tokens: _Tokens) -> None:
        self._session, self._task, self._name, self._tokens = session, task, name, tokens
        self._members, self._device = (
            task.placement.members(session.rank, session.topology),
            tokens.experts.device,
        )
        self._tally, self._results = Tally(), list[Any]()

    def _open(self) -> None:
        group: Any = self._session.driver.open(self._name, self._task.placement, self._members, self._device)
        self._group, self._dispatcher = group, ep.Dispatcher(self._task.experts, group)

    def prepare(self) -> None:
        self._session.together(self._open)

    def _dispatch(self, x: Tensor, scales: Tensor | None, weights: Tensor) -> Any:
        dispatcher, experts, mode = self._dispatcher, self._tokens.experts, self._task.mode
        if mode == "low_latency":
            return dispatcher.low_latency_dispatch(x, experts, max_tokens=len(x), scales=scales).wait()
        return dispatcher.dispatch(x, experts, weights, scales=scales, grouped=mode == "grouped")

    def _combine(self, got: Any, weights: Tensor) -> Any:
        if self._task.mode == "low_latency":
            return self._dispatcher.low_latency_combine(got.x, got.routing, weights).wait()
        return self._dispatcher.combine(
            got.x, got.routing, got.weights if self._task.mode == "grouped" else None
        )

    def _time(self, iterations: int) -> list[float]:
        self._tokens.turn += 1
        weights = torch.ones_like(self._tokens.experts, dtype=torch.float32)
        call = partial(self._dispatch, *self._tokens.inputs(), weights)
        if self._task.traffic.operation == "combine":
            call = partial(self._combine, call(), weights)
        barrier = barrier_of(self._group, self._device)
        barrier()  # This one absorbs the waking up, and the next lines the ranks up.
        return time_each([lambda: self._results.append(call())] * iterations, self._device, barrier)

    def _check(self) -> None:
        for result in self._results if self._task.verify else ():
            self._tally.note_error(self._tokens.error_in(result))
        self._results.clear()

    def run_round(self, iterations: int, timed: bool) -> None:
        times = self._session.together(partial(self._time, iterations))
        if timed:
            self._tally.rounds.append(times)
        self._session.together(self._check)

    def finish(self) -> Outcome:
        session = self._session
        summary = session.control.gather(self._tally.summary(session.rank, session.control.size), merge)
        measurement = self._task.outcome(self._name, *verdict(summary, self._task.verify))
        if session.rank == 0:
            measurement.time_seconds, measurement.timing = timing_of(
                summary, session.control.size, session.host_of
            )
            measurement.nodes = len({session.topology.node_of[rank] for rank in self._members})
            measurement.device = session.driver.device_name(self._device)
        return measurement


def measure_experts(session: Session, task: ExpertTask) -> list[Outcome]:
    def enter(names: Sequence[str]) -> list[_Experts]:
        device = partial(session.device, task, task.placement)
        tokens = session.together(lambda: _Tokens(task, session.rank, task.placement.size, device()))
        return [_Experts(session, task, name, tokens) for name in names]

    return race(session, task, calls_in_a_round(task), enter)
