"""A process group as expert parallelism uses it.

Every call starts with a *notice* to each rank: a few numbers, and either the *terms* that all must agree on, or why
this rank cannot go on. So a rank's bad argument raises on all of them, and the group stays usable.
"""

import secrets
import struct
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import count
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from shoal.ep._hop import Array, Hop
from shoal.ep._hosts import Hosts, guess_host_label
from shoal.ep._memory import Pool
from shoal.ep._mover import Mover
from shoal.ep._native import NativeMover
from shoal.ep._portable import PortableMover
from shoal.errors import MismatchError, UsageError
from shoal.torch import backend_of

Terms = Mapping[str, object]
Numbers = Sequence[tuple[int, int, int]]  # for or from each rank

_ROOM = 352
_NOTICE = struct.Struct(f"4q{_ROOM}s")  # the state, the numbers and the text
_WAITING, _SENDING, _FAILED = range(3)
_CPU = torch.device("cpu")


def _device_for_notices(group: dist.ProcessGroup) -> torch.device:
    if any(device.type == "cpu" for device in group._device_types) and group.name() not in ("nccl", "xccl"):
        return _CPU
    accelerator = torch.accelerator.current_accelerator()
    return torch.device(accelerator.type, torch.accelerator.current_device_index()) if accelerator else _CPU


def _text_of(notice: tuple[Any, ...]) -> str:
    return str(notice[-1].rstrip(b"\0").decode(errors="ignore"))


class _Checking:
    """If the checks inside fail, that is this rank's notice."""

    def __init__(self, wire: "Wire", operation: str) -> None:
        self._wire, self._operation = wire, operation

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Exception):
            with suppress(MismatchError):
                self._wire._post(self._operation, _FAILED, str(error), None)()


class Wire:
    def __init__(self, group: dist.ProcessGroup | None) -> None:
        if group is None and not dist.is_initialized():
            raise UsageError("there is no process group; call torch.distributed.init_process_group first")
        chosen = dist.group.WORLD if group is None else group
        if not isinstance(chosen, dist.ProcessGroup):
            raise UsageError(
                f"the group must be a process group that this rank is in, not {type(group).__name__}"
            )
        self.group, self.rank, self.size = chosen, chosen.rank(), chosen.size()
        self.pool = Pool()
        # Takes part, with nothing to send, in a call that others have begun without waiting for the notices.
        self.stand_in: Callable[[str], object] = lambda operation: None
        self._movers: dict[torch.device, Mover] = {}
        self._serials = count()
        self.device = _device_for_notices(chosen)
        label = None
        if backend := backend_of(chosen, None):
            label = backend._paths.host
        if self.device == _CPU and (backend := backend_of(chosen)):
            self._movers[_CPU] = NativeMover(backend)
        own = guess_host_label() if label is None else label, secrets.randbits(32), 0
        labels, nonces, _ = zip(*self.agree("dispatch", {"call": "set-up"}, [own] * self.size), strict=True)
        self.hosts, self._name = Hosts(labels, self.rank), f"{nonces[0]:x}"

    def new_name(self) -> str:
        return f"{self._name}#{next(self._serials)}"

    def mover(self, device: torch.device) -> Mover:
        if device not in self._movers:
            self._movers[device] = PortableMover(self.group, self.pool, device)
        return self._movers[device]

    def swap(self, sent: Array) -> Array:
        """Row i goes to rank i. The ranks must have agreed on its length."""
        sent = np.ascontiguousarray(sent, np.int64)
        received = np.empty_like(sent)
        self.mover(self.device).swap("dispatch", sent, received, False)()
        return received

    def carry(self, hops: Sequence[Hop], table: Array) -> Array:
        """From a row for each token to one for each that this rank receives."""
        for hop in hops:
            table = self.mover(self.device).carry(hop, np.ascontiguousarray(table))
        return table

    def _name_of(self, rank: int) -> str:
        with suppress(ValueError, KeyError, RuntimeError):
            rank = dist.get_global_rank(self.group, rank)
        return f"rank {rank}"

    def _complaint(self, operation: str, notices: list[tuple[Any, ...]]) -> str:
        texts = list(map(_text_of, notices))
        for rank, notice in enumerate(notices):
            if notice[0] == _FAILED:
                return f"{self._name_of(rank)} could not {operation}: {texts[rank]}"
        other = next(rank for rank, text in enumerate(texts) if text != texts[0])
        first, second = (
            dict(term.partition("=")[::2] for term in texts[rank].split(";")) for rank in (0, other)
        )
        topic = next(topic for topic in first | second if first.get(topic) != second.get(topic))
        return (
            f"ranks disagree on the {topic} in {operation}: {self._name_of(0)} has {first.get(topic, 'none')}, "
            f"but {self._name_of(other)} has {second.get(topic, 'none')}"
        )

    def _post(self, operation: str, state: int, text: str, numbers: Numbers | None) -> Callable[[], Numbers]:
        words = text.encode(errors="replace").ljust(_ROOM, b"\0")
        memory = bytearray().join(
            [_NOTICE.pack(state, *each, words) for each in numbers or [(0, 0, 0)] * self.size]
        )
        sent = np.ndarray((self.size, _NOTICE.size // 8), np.int64, memory)
        received = sent.copy()
        arrive = self.mover(self.device).swap(operation, sent, received, state == _SENDING)

        def read() -> Numbers:
            arrive()
            notices = list(_NOTICE.iter_unpack(received.data))
            agreed = [notice[1:4] for notice in notices if notice[0] != _FAILED and notice[4] == words]
            if len(agreed) == self.size:
                return agreed
            if state != _SENDING and (begun := [notice for notice in notices if notice[0] == _SENDING]):
                self.stand_in(_text_of(begun[0]))
            raise MismatchError(self._complaint(operation, notices))

        return read

    def announce(
        self, operation: str, terms: Terms, numbers: Numbers | None = None, *, is_sending: bool
    ) -> Callable[[], Numbers]:
        """The result waits for the notices of all ranks, and gives their numbers or raises."""
        text = ";".join([f"{topic}={value}" for topic, value in terms.items()])
        return self._post(operation, _SENDING if is_sending else _WAITING, text, numbers)

    def agree(self, operation: str, terms: Terms, numbers: Numbers | None = None) -> Numbers:
        return self.announce(operation, terms, numbers, is_sending=False)()

    def checking(self, operation: str) -> _Checking:
        return _Checking(self, operation)
