"""NIXL's descriptor lists, as arrays with rows of address, length and device."""

import struct
import zlib
from enum import IntEnum
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from shoal._names import quoted
from shoal.compat.nixl._errors import (
    nixlInvalidParamError,
    nixlMismatchError,
    nixlNotFoundError,
    nixlNotSupportedError,
)
from shoal.errors import UsageError
from shoal.p2p import memory_of, whole_numbers

Rows = NDArray[np.int64]
_MAGIC = b"shoaldsc"
# The header has the magic, whether the list is for registering, whether it is VRAM, and the rows' CRC-32.
_HEADER = struct.Struct("<8s??I")


class nixl_mem_t(IntEnum):
    DRAM_SEG = 0
    VRAM_SEG = 1


DRAM_SEG, VRAM_SEG = nixl_mem_t.DRAM_SEG, nixl_mem_t.VRAM_SEG
MEMORY_TYPES = {"DRAM": DRAM_SEG, "VRAM": VRAM_SEG, "cpu": DRAM_SEG, "cuda": VRAM_SEG}


def memory_type(name: str | None) -> nixl_mem_t:
    if name in ("FILE", "BLOCK", "OBJ"):
        raise nixlNotSupportedError(f"mem_type {name} is storage, and Shoal moves only DRAM and VRAM")
    if name is None or name not in MEMORY_TYPES:
        raise nixlInvalidParamError(
            f'descriptors that are not tensors need mem_type "DRAM" or "VRAM", not {quoted(name)}'
        )
    return MEMORY_TYPES[name]


def _as_rows(descs: Any, width: int) -> Rows:
    """An array always has 3 columns. A tuple for registering has a fourth item, which is ignored."""
    if isinstance(descs, np.ndarray):
        if descs.size and (descs.ndim != 2 or descs.shape[1] != 3):
            raise nixlInvalidParamError(
                f"an array of descriptors must have the shape (N, 3), not {descs.shape}"
            )
        return whole_numbers(descs, "descriptors").reshape(-1, 3).copy()
    try:
        if wrong := set(map(len, descs)) - {width}:
            raise ValueError(f"one has {wrong.pop()}")
        return np.array(descs if width == 3 else [desc[:3] for desc in descs], np.int64).reshape(-1, 3)
    except (TypeError, ValueError, OverflowError) as error:
        raise nixlInvalidParamError(
            f"each descriptor must have {width} items, the first 3 of them whole numbers: {error}"
        ) from None


class _List:
    _WIDTH = 3  # the number of items in a descriptor's tuple

    def __init__(self, type: int, descs: Any = 0) -> None:
        self._type = nixl_mem_t(type)
        self._rows = (
            np.zeros((descs, 3), np.int64) if isinstance(descs, int) else _as_rows(descs, self._WIDTH)
        )
        self._added: list[Rows] = []  # addDesc collects rows here, so that it need not copy `_rows` each time
        self._tensors: dict[tuple[int, int], object] = {}  # by address and length

    def _all(self) -> Rows:
        if self._added:
            self._rows, self._added = np.concatenate([self._rows, *self._added]), []
        return self._rows

    def getType(self) -> nixl_mem_t:
        return self._type

    def descCount(self) -> int:
        return len(self._all())

    def isEmpty(self) -> bool:
        return self.descCount() == 0

    def addDesc(self, desc: tuple[Any, ...]) -> None:
        self._added.append(_as_rows([desc], self._WIDTH))

    append = addDesc

    def index(self, desc: tuple[Any, ...]) -> int:
        for found in np.flatnonzero((self._all() == _as_rows([desc], self._WIDTH)).all(1)):
            return int(found)
        raise nixlNotFoundError(f"the list has no descriptor {desc}")

    def remDesc(self, index: int) -> None:
        self._rows = np.delete(self._all(), index, 0)

    def clear(self) -> None:
        self._rows, self._tensors = self._all()[:0], {}

    def print(self) -> None:
        print(self._type.name, *(self[index] for index in range(self.descCount())), sep="\n")

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        return (*self._all()[index].tolist(), b"")[: self._WIDTH]

    def __setitem__(self, index: int, desc: tuple[Any, ...]) -> None:
        self._all()[index] = _as_rows([desc], self._WIDTH)

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, type(self))
            and self._type == other._type
            and np.array_equal(self._all(), other._all())
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return deserialize, (serialize(self),)


class nixlXferDList(_List):
    """Tuples of address, length and device."""


class nixlRegDList(_List):
    """Tuples of address, length, device and a text, which only NIXL's storage backends use."""

    _WIDTH = 4

    def trim(self) -> nixlXferDList:
        return nixlXferDList(self._type, self._all())


AnyList = TypeVar("AnyList", nixlXferDList, nixlRegDList)


def _of_tensors(kind: type[AnyList], tensors: Any) -> AnyList:
    try:
        memories = [memory_of(tensor) for tensor in tensors]
    except UsageError as error:
        raise nixlInvalidParamError(str(error)) from None
    if len({memory.device for memory in memories}) > 1:
        raise nixlInvalidParamError("the tensors of one list must be on one device")
    device = memories[0].device
    number = (device.index or 0) if device else 0
    ranges: list[tuple[int, int]] = [(memory.address, memory.nbytes) for memory in memories]
    descs = kind(
        VRAM_SEG if device else DRAM_SEG, np.array([(start, size, number) for start, size in ranges])
    )
    if kind is nixlRegDList:
        descs._tensors = dict(zip(ranges, tensors, strict=True))
    return descs


def as_list(kind: type[AnyList], descs: Any, mem_type: str | None) -> AnyList:
    if isinstance(descs, kind):
        return descs
    if isinstance(descs, _List):
        raise nixlInvalidParamError(
            f"a {kind.__name__} is needed here, not a {type(descs).__name__}; trim() turns a "
            "nixlRegDList into the other"
        )
    if hasattr(descs, "data_ptr"):
        return _of_tensors(kind, [descs])
    if not isinstance(descs, list | tuple | np.ndarray):
        raise nixlInvalidParamError(
            f"descriptors must be tensors, tuples or an array, not a {type(descs).__name__}"
        )
    if len(descs) and hasattr(descs[0], "data_ptr"):
        return _of_tensors(kind, descs)
    return kind(memory_type(mem_type), descs)


def strided_runs(rows: Rows) -> Rows:
    """Checks rows of (address, length, device, stride, count), and returns them without the device."""
    runs = whole_numbers(rows, "descriptors").reshape(-1, 5)[:, [0, 1, 3, 4]]
    strides, counts = runs[:, 2], runs[:, 3].astype(float)
    if (runs[:, 2:] < 0).any() or (strides * counts > 2.0**62).any() or counts.sum() > 2.0**62:
        raise nixlInvalidParamError("a stride or a count is negative, or too large")
    return runs


def serialize(descs: object) -> bytes:
    if not isinstance(descs, _List):
        raise nixlInvalidParamError(f"only a descriptor list can be serialized, not a {type(descs).__name__}")
    body = descs._all().tobytes()
    return _HEADER.pack(_MAGIC, isinstance(descs, nixlRegDList), descs.getType(), zlib.crc32(body)) + body


def deserialize(data: bytes) -> nixlXferDList | nixlRegDList:
    if not isinstance(data, bytes | bytearray) or len(data) < _HEADER.size or not data.startswith(_MAGIC):
        raise nixlMismatchError("these are not the bytes that Shoal's get_serialized_descs gave")
    _, is_for_registering, is_vram, checksum = _HEADER.unpack_from(data)
    if zlib.crc32(body := data[_HEADER.size :]) != checksum or len(body) % 24:
        raise nixlMismatchError("the serialized descriptors are damaged or cut short")
    rows = np.frombuffer(body, np.int64).reshape(-1, 3)
    return nixlRegDList(is_vram, rows) if is_for_registering else nixlXferDList(is_vram, rows)
