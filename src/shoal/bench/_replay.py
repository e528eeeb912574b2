"""Turns a job's trace into a task: each rank's calls, in their order and with their overlap."""

from pathlib import Path

import numpy as np

from shoal.bench._libraries import check_target
from shoal.bench._options import Options
from shoal.bench._placement import AllRanks
from shoal.bench._shrink import MAX_BYTES, shrink_target
from shoal.bench._tasks import ReplayTask, Run
from shoal.errors import UsageError
from shoal.ops import ELEMENT_BYTES, IN_BLOCKS, REDUCING, ROOTED
from shoal.trace import AWAITED, BLOCKS, POINT_TO_POINT, Call, Exchanges, Parts, Trace, match_up, open_trace
from shoal.units import format_ranks, format_size
from shoal.workloads import Action, Compute, Start, Transfer, Wait

MAX_EXCHANGES = 20_000
# Every backend has these, and the checks know them.
_DTYPES = ("float16", "bfloat16", "float32", "float64", "int8", "uint8", "int32", "int64")
_REDUCTIONS = ("sum", "product", "min", "max")
_MIN_GAP_NS = 2000
_MAX_CALLBACK_NS = 10**6


def _names_of(trace: Trace, exchanges: Exchanges) -> dict[str, str]:
    """For the groups that are used."""
    used = {
        own.rank.calls[call].group
        for own in exchanges.parts.values()
        for call in np.unique(own.calls).tolist()
    }
    names: dict[str, str] = {}
    for key, group in trace.groups.items():
        if key in used:
            names[key] = group.title + f" #{len(names) + 1}" * (group.title in names.values())
    return names


class _Script:
    """One rank's actions."""

    def __init__(self, trace: Trace, own: Parts, names: dict[str, str], has_gaps: bool) -> None:
        self._trace, self._own, self._names, self._has_gaps = trace, own, names, has_gaps
        self.actions: list[Action] = []
        self.transfers: dict[int, Transfer] = {}  # by exchange
        self._open: dict[int, Start] = {}  # by event
        # Calls whose wait cannot be seen. As in DDP, it is taken to follow the last of a run of like ones.
        self._burst: list[int] = []
        self._burst_end = self._now = 0
        self.has_endless_calls = False

    def _transfer(self, call: Call, peer: int, size: int) -> Transfer:
        members = sorted(self._trace.groups[call.group].members)
        dtype, group = call.dtype if call.dtype in _DTYPES else "uint8", self._names[call.group]
        grain = ELEMENT_BYTES[dtype] * (len(members) if call.operation in IN_BLOCKS else 1)
        size = 0 if call.operation == "barrier" else max(-(-size // grain), 1) * grain
        if call.operation in POINT_TO_POINT:
            distance = (members.index(peer) - members.index(self._own.rank.rank),)
            ways = (distance, ()) if call.operation == "send" else ((), distance)
            return Transfer(group, "send_recv", size, dtype, "", ways[0], ways[1], tag=call.tag)
        reduction = (
            ""
            if call.operation not in REDUCING
            else call.reduction
            if call.reduction in _REDUCTIONS
            else "sum"
        )
        root = members.index(peer) if call.operation in ROOTED and peer in members else 0
        return Transfer(group, call.operation, size, dtype, reduction, root=root)

    def _pass_time(self, start: int, end: int) -> None:
        if self._has_gaps and self._now and start - self._now >= _MIN_GAP_NS:
            self.actions.append(Compute(0, (start - self._now) / 1e9))
        self._now = max(self._now, start, end)

    def _wait(self, *events: int) -> None:
        self.actions += [Wait(self._open.pop(event)) for event in events if event in self._open]

    def _end_burst_before(self, call: Call, start: int, blocks: bool) -> None:
        if not self._burst or self._burst_end > start:
            return
        first = self._own.rank.calls[self._own.rank.events["call"][self._burst[0]]]
        if blocks or first == call or (first.site, first.operation) != (call.site, call.operation):
            self._wait(*self._burst)
            self._now, self._burst = max(self._now, self._burst_end), []

    def _is_callback(self, awaited: int, nanoseconds: int) -> bool:
        """A future's callback waits once the call is over. That does not tell since when the program has."""
        event = self._own.rank.events[awaited]
        call = self._own.rank.calls[event["call"]]
        has_future = call.is_collective and bool(event["state"] & AWAITED)
        return has_future and (bool(call.role) or nanoseconds < _MAX_CALLBACK_NS)

    def write(self, sizes: dict[int, int]) -> None:
        """`sizes` has the exchanges to replay."""
        rank, own = self._own.rank, self._own
        exchange_of = {
            event: each
            for event, each in zip(own.events.tolist(), own.exchanges.tolist(), strict=True)
            if each in sizes
        }
        for event, (start, end, _, ref, state, number) in enumerate(rank.events.tolist()):
            call = rank.calls[number]
            if call.role == "wait" and (awaited := ref - rank.first_serial) in self._open:
                if not call.thread and not self._is_callback(awaited, end - start):
                    self._pass_time(start, end)
                    self._wait(awaited)
                continue
            if event not in exchange_of:
                continue
            blocks = bool(state & BLOCKS) and not call.thread
            is_unseen = call.is_collective and bool(
                call.role or call.thread or state & AWAITED or self._trace.from_dumps
            )
            self._end_burst_before(call, start, blocks)
            self._pass_time(start, end * blocks)
            transfer = self._transfer(
                call, ref if call.is_any_source else call.peer or 0, sizes[exchange_of[event]]
            )
            self.transfers[exchange_of[event]] = transfer
            if not blocks:
                self._open[event] = Start(transfer)
                if is_unseen:
                    self._burst.append(event)
                    self._burst_end = max(self._burst_end, end)
                    self.has_endless_calls |= not end
            self.actions.append(self._open.get(event, transfer))
        self._wait(*self._open)


def _check_agreement(scripts: list[_Script], folder: Path) -> None:
    seen: dict[int, object] = {}
    for script in scripts:
        for exchange, each in script.transfers.items():
            if (
                seen.setdefault(exchange, terms := (each.operation, each.dtype, each.reduction, each.root))
                != terms
            ):
                raise UsageError(
                    f"the ranks of this trace disagree on a call; `shoal diagnose {folder}` says which"
                )


def plan_replay(folder: Path, options: Options, has_gaps: bool) -> Run:
    trace = open_trace([folder])
    if absent := set(range(trace.size)).difference(trace.ranks):
        raise UsageError(f"{folder} has no trace of {format_ranks(absent)}; gather all hosts' files there")
    if options.ranks not in (None, trace.size):
        raise UsageError(
            f"the trace is of {trace.size} ranks, not {options.ranks}; `shoal predict` prices other numbers"
        )
    exchanges, notes = match_up(trace), list(trace.notes)
    framework, backends, device = options.target()
    if framework != "pytorch":
        raise UsageError("a trace is replayed on pytorch only")
    chosen = np.argsort(exchanges.last_start, kind="stable")[:MAX_EXCHANGES]
    sizes = exchanges.size_bytes[chosen]
    if options.shrink:
        framework, backends, device = shrink_target(framework, backends, device, notes)
        notes += [f"shrunk: sizes end at {format_size(MAX_BYTES)}"] * bool(sizes.max() > MAX_BYTES)
        sizes = sizes.clip(max=MAX_BYTES)
    check_target(framework, backends, device)
    if len(chosen) < len(exchanges.last_start):
        notes.append(
            f"the first {len(chosen)} of {len(exchanges.last_start)} collectives and messages are replayed"
        )
    notes += exchanges.notes
    names, by_exchange = _names_of(trace, exchanges), dict(zip(chosen.tolist(), sizes.tolist(), strict=True))
    scripts = {rank: _Script(trace, own, names, has_gaps) for rank, own in exchanges.parts.items()}
    for script in scripts.values():
        script.write(by_exchange)
    _check_agreement(list(scripts.values()), folder)
    if has_gaps and any(script.has_endless_calls for script in scripts.values()):
        notes.append("the trace does not tell when some calls ended, so the gaps include the wait for them")
    task = ReplayTask(
        name=f"the replay of {folder.resolve().name}",
        backends=backends,
        device=device,
        placement=AllRanks.together(trace.size),
        # With its gaps, a replay takes as long as the job did.
        iterations=options.iterations or (1 if has_gaps else None),
        warmup=0 if options.warmup is None else options.warmup,
        verify=options.verify is not False,
        programs=[scripts[rank].actions if rank in scripts else [] for rank in range(trace.size)],
        groups={name: sorted(trace.groups[key].members) for key, name in names.items()},
        compute=has_gaps,
    )
    return Run([task], trace.size, options.ranks_per_node, notes=notes)
