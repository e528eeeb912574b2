"""A process group as expert parallelism uses it: its transports, its hosts and the exchange of headers.

Every call starts by sending each rank a *header* of fixed size. It holds three numbers, such as token counts, and a
text: either the call's *signature*, which must be equal on all ranks, or the error that stops this rank. So a bad
argument on one rank raises on all of them, and the group stays usable. On the direct path most calls have no
header, so there an error fails the path instead.
"""

import functools
import secrets
import struct
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import count
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from shoal.ep._checks import contiguous
from shoal.ep._direct import DirectPath
from shoal.ep._hosts import Hosts, guess_host_id
from shoal.ep._layout import Array
from shoal.ep._memory import Pool
from shoal.ep._native_transport import NativeTransport
from shoal.ep._torch_transport import TorchTransport
from shoal.ep._transport import Transport, Wait
from shoal.errors import MismatchError, UsageError
from shoal.settings import Settings
from shoal.torch import backend_of

Signature = Mapping[str, object]
Numbers = Sequence[tuple[int, int, int]]  # the numbers in the header to or from each rank

_TEXT_BYTES = 352
_HEADER = struct.Struct(f"4q{_TEXT_BYTES}s")  # the state, the numbers and the text
# A rank in the state _SENDING sends its data without waiting for the headers of the others.
_WAITING, _SENDING, _FAILED = range(3)
_CPU = torch.device("cpu")


def _device_for_headers(group: dist.ProcessGroup) -> torch.device:
    if any(device.type == "cpu" for device in group._device_types) and group.name() not in ("nccl", "xccl"):
        return _CPU
    accelerator = torch.accelerator.current_accelerator()
    return torch.device(accelerator.type, torch.accelerator.current_device_index()) if accelerator else _CPU


def _as_text(signature: Signature) -> str:
    return _template_for(*signature) % (*signature.values(),)


@functools.cache
def _template_for(*keys: str) -> str:
    return ";".join(f"{key}=%s" for key in keys)


def _text_of(header: tuple[Any, ...]) -> str:
    return str(header[-1].rstrip(b"\0").decode(errors="ignore"))


class _SharingErrors:
    """A context manager that sends an exception from its block to all ranks, as this rank's header."""

    def __init__(self, group: "ExpertGroup", operation: str) -> None:
        self._group, self._operation = group, operation

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        group = self._group
        if isinstance(error, Exception) and group.direct:
            group.direct.fail(f"{group._name_of(group.rank)} could not {self._operation}: {error}")
        elif isinstance(error, Exception):
            with suppress(MismatchError):  # This rank raises its own error instead.
                group._send_headers(self._operation, _FAILED, str(error), None)()


class ExpertGroup:
    def __init__(self, group: dist.ProcessGroup | None, rounds_once: bool) -> None:
        if group is None and not dist.is_initialized():
            raise UsageError("there is no process group; call torch.distributed.init_process_group first")
        chosen = dist.group.WORLD if group is None else group
        if not isinstance(chosen, dist.ProcessGroup):
            raise UsageError(
                f"the group must be a process group that this rank is in, not {type(group).__name__}"
            )
        self.process_group, self.rank, self.size = chosen, chosen.rank(), chosen.size()
        self.pool = Pool()
        self.direct: DirectPath | None = None  # Runtime sets it up.
        # Runtime replaces this with LowLatency.join_without_data.
        self.join_without_data: Callable[[str], object] = lambda signature: None
        self._transports: dict[torch.device, Transport] = {}
        self._serials, self._no_numbers = count(), [(0, 0, 0)] * self.size
        self.device = _device_for_headers(chosen)
        host_id = backend._paths.host if (backend := backend_of(chosen, None)) else guess_host_id()
        if self.device == _CPU and (backend := backend_of(chosen)):
            self._transports[_CPU] = NativeTransport(backend)
        nonce = secrets.randbits(32)
        path = Settings.from_environment().device_path
        signature = {"call": "set-up", "SHOAL_DEVICE_PATH": path, "allow_multiple_reduction": not rounds_once}
        numbers = self.exchange_headers("dispatch", signature, [(host_id, nonce, 0)] * self.size)
        self.hosts, self._name = Hosts([each[0] for each in numbers], self.rank), f"{numbers[0][1]:x}"
        self.wants_direct_path = path == "direct"
        self.rounds_partial_sums = self.hosts.has_several and not rounds_once

    def new_name(self) -> str:
        """A name for a routing, which is the same on all ranks and differs between dispatchers."""
        return f"{self._name}#{next(self._serials)}"

    def transport(self, device: torch.device) -> Transport:
        if device not in self._transports:
            self._transports[device] = TorchTransport(self.process_group, self.pool, device)
        return self._transports[device]

    def all_to_all(self, sent: Array) -> Array:
        """Sends row i to rank i. The ranks must have agreed on the length of a row."""
        memory = bytearray(sent.astype(np.int64).tobytes())
        received = bytearray(len(memory))
        self._all_to_all("dispatch", memory, received, is_async=False)()
        return np.frombuffer(received, np.int64).reshape(sent.shape)

    def _all_to_all(self, operation: str, sent: bytearray, received: bytearray, is_async: bool) -> Wait:
        if self.direct is None:
            return self.transport(self.device).all_to_all(operation, sent, received, is_async)
        self.direct.exchange_headers(operation, sent, received)
        return lambda: None

    def check_device(self, x: Tensor, of_routing: Tensor) -> None:
        if self.direct and x.device != self.direct.device:
            raise UsageError(f"x is on {x.device}, but the direct path was set up for {self.direct.device}")
        if x.device != of_routing.device:
            raise UsageError(f"x is on {x.device}, but its routing is from a dispatch on {of_routing.device}")

    def read_experts(
        self, experts: Tensor, device: torch.device, num_experts: int, name: str = "experts"
    ) -> Tensor:
        """Checks the values of the top-k experts, and returns an int32 copy of them on `device`."""
        experts = contiguous(experts if experts.device == device else experts.to(device))
        if (narrow := self.transport(device).indexer.narrow(experts, num_experts)) is not None:
            return narrow
        token, slot = ((experts.long() < -1) | (experts.long() >= num_experts)).nonzero()[0].tolist()
        raise UsageError(
            f"{name}[{token}, {slot}] is {int(experts[token, slot])}, but the experts are 0 to {num_experts - 1}, "
            "and -1 for none"
        )

    def _name_of(self, rank: int) -> str:
        with suppress(ValueError, KeyError, RuntimeError):
            rank = dist.get_global_rank(self.process_group, rank)
        return f"rank {rank}"

    def _describe_mismatch(self, operation: str, headers: list[tuple[Any, ...]]) -> str:
        texts = list(map(_text_of, headers))
        for rank, header in enumerate(headers):
            if header[0] == _FAILED:
                return f"{self._name_of(rank)} could not {operation}: {texts[rank]}"
        other = next(rank for rank, text in enumerate(texts) if text != texts[0])
        first, second = (
            dict(term.partition("=")[::2] for term in texts[rank].split(";")) for rank in (0, other)
        )
        key = next(key for key in first | second if first.get(key) != second.get(key))
        return (
            f"ranks disagree on the {key} in {operation}: {self._name_of(0)} has {first.get(key, 'none')}, "
            f"but {self._name_of(other)} has {second.get(key, 'none')}"
        )

    def _send_headers(
        self, operation: str, state: int, text: str, numbers: Numbers | None
    ) -> Callable[[], Numbers]:
        encoded = text.encode(errors="replace").ljust(_TEXT_BYTES, b"\0")
        sent = bytearray().join([_HEADER.pack(state, *each, encoded) for each in numbers or self._no_numbers])
        received = bytearray(len(sent))
        wait_for_data = self._all_to_all(operation, sent, received, state == _SENDING)

        def read() -> Numbers:
            wait_for_data()
            headers = list(_HEADER.iter_unpack(received))
            agreed = [header[1:4] for header in headers if header[0] != _FAILED and header[4] == encoded]
            if len(agreed) == self.size:
                return agreed
            if state != _SENDING and (senders := [header for header in headers if header[0] == _SENDING]):
                self.join_without_data(_text_of(senders[0]))
            raise MismatchError(self._describe_mismatch(operation, headers))

        return read

    def post_headers(
        self, operation: str, signature: Signature, numbers: Numbers | None = None, *, is_sending: bool
    ) -> Callable[[], Numbers]:
        """Starts the exchange. The returned function waits for it, and gives each rank's numbers or raises."""
        return self._send_headers(
            operation, _SENDING if is_sending else _WAITING, _as_text(signature), numbers
        )

    def exchange_headers(
        self, operation: str, signature: Signature, numbers: Numbers | None = None
    ) -> Numbers:
        return self._send_headers(operation, _WAITING, _as_text(signature), numbers)()

    def sharing_errors(self, operation: str) -> _SharingErrors:
        return _SharingErrors(self, operation)
