"""A process group as expert parallelism uses it.

Every call starts with a *notice* to each rank: a few numbers, and either the *terms* that all must agree on, or why
this rank cannot go on. So a rank's bad argument raises on all of them, and the group stays usable.
"""

import secrets
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import count
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from shoal.ep._hop import Array
from shoal.ep._hosts import Hosts, guess_host_label
from shoal.ep._memory import Pool
from shoal.ep._mover import Mover
from shoal.ep._native import NativeMover
from shoal.ep._portable import PortableMover
from shoal.errors import MismatchError, UsageError
from shoal.torch._group import ShoalProcessGroup

Terms = Mapping[str, object]

_STATE, _NUMBERS, _TEXT, _WORDS = 0, slice(1, 4), 4, 48
_WAITING, _SENDING, _FAILED = range(3)
_CPU = torch.device("cpu")


def _device_for_notices(group: dist.ProcessGroup) -> torch.device:
    if any(device.type == "cpu" for device in group._device_types) and group.name() not in ("nccl", "xccl"):
        return _CPU
    accelerator = torch.accelerator.current_accelerator()
    return torch.device(accelerator.type, torch.accelerator.current_device_index()) if accelerator else _CPU


def _text_of(notice: Array) -> str:
    return notice[_TEXT:].tobytes().rstrip(b"\0").decode(errors="ignore")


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
        if isinstance(chosen, ShoalProcessGroup):
            label = chosen._paths.host
            if self.device == _CPU and "cpu" not in chosen._carried_devices:
                self._movers[_CPU] = NativeMover(chosen)
        own = guess_host_label() if label is None else label, secrets.randbits(32), 0
        numbers = self.agree("dispatch", {"call": "set-up"}, own)
        self.hosts = Hosts(numbers[:, 0].tolist(), self.rank)
        self._name = f"{numbers[0, 1]:x}"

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

    def _name_of(self, rank: int) -> str:
        with suppress(ValueError, KeyError, RuntimeError):
            rank = dist.get_global_rank(self.group, rank)
        return f"rank {rank}"

    def _complaint(self, operation: str, notices: Array) -> str:
        for rank in (notices[:, _STATE] == _FAILED).nonzero()[0].tolist():
            return f"{self._name_of(rank)} could not {operation}: {_text_of(notices[rank])}"
        other = int((notices[:, _TEXT:] != notices[0, _TEXT:]).any(1).argmax())
        first, second = (
            dict(term.partition("=")[::2] for term in _text_of(notices[rank]).split(";"))
            for rank in (0, other)
        )
        topic = next(topic for topic in first | second if first.get(topic) != second.get(topic))
        return (
            f"ranks disagree on the {topic} in {operation}: {self._name_of(0)} has {first.get(topic, 'none')}, "
            f"but {self._name_of(other)} has {second.get(topic, 'none')}"
        )

    def _post(self, operation: str, state: int, text: str, numbers: Any) -> Callable[[], Array]:
        room = 8 * (_WORDS - _TEXT)
        words = text.encode(errors="replace")[:room].ljust(room, b"\0")
        sent, notices = np.empty((2, self.size, _WORDS), np.int64)
        sent[:, _STATE], sent[:, _NUMBERS], sent[:, _TEXT:] = state, numbers, np.frombuffer(words, np.int64)
        arrive = self.mover(self.device).swap(operation, sent, notices, state == _SENDING)

        def read() -> Array:
            arrive()
            states = notices[:, _STATE].tolist()
            if _FAILED not in states and notices[:, _TEXT:].tobytes() == words * self.size:
                return notices[:, _NUMBERS]
            if state != _SENDING and _SENDING in states:
                self.stand_in(_text_of(notices[states.index(_SENDING)]))
            raise MismatchError(self._complaint(operation, notices))

        return read

    def announce(
        self, operation: str, terms: Terms, numbers: Any = 0, *, is_sending: bool
    ) -> Callable[[], Array]:
        """`numbers` are three for each rank. The result waits for those of all ranks, or raises."""
        text = ";".join([f"{topic}={value}" for topic, value in terms.items()])
        return self._post(operation, _SENDING if is_sending else _WAITING, text, numbers)

    def agree(self, operation: str, terms: Terms, numbers: Any = 0) -> Array:
        return self.announce(operation, terms, numbers, is_sending=False)()

    @contextmanager
    def checking(self, operation: str) -> Iterator[None]:
        """If the checks inside fail, that is this rank's notice."""
        try:
            yield
        except Exception as error:
            with suppress(MismatchError):
                self._post(operation, _FAILED, str(error), 0)()
            raise
