"""Regions, and lists of byte ranges within them."""

import operator
import sys
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from shoal import _core
from shoal._names import quoted
from shoal.errors import UsageError

if TYPE_CHECKING:
    import torch

_NO_DEVICES: frozenset["torch.device"] = frozenset()


def whole_number(value: Any, what: str, minimum: int = 0) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise UsageError(f"{what} must be a whole number, not {quoted(repr(value))}") from None
    if not minimum <= number < 1 << 63:
        raise UsageError(
            f"{what} must be {f'{minimum} or more' if number < minimum else 'below 2**63'}, not {number}"
        )
    return number


def whole_numbers(values: Any, what: str) -> NDArray[np.int64]:
    """Checks `values`, and returns them as a flat array in C order."""
    if (torch := sys.modules.get("torch")) and isinstance(values, torch.Tensor):
        values = values.detach().cpu()
    if isinstance(values, range):
        check_count(len(values))
        return np.arange(values.start, values.stop, values.step, dtype=np.int64)
    try:
        array = np.asarray(values)
    except (ValueError, TypeError) as error:
        raise UsageError(f"{what} must be an array of whole numbers: {error}") from None
    if array.size and array.dtype.kind not in "iu":
        raise UsageError(f"{what} must be whole numbers below 2**63, not of dtype {array.dtype}")
    check_count(array.size)
    return np.ascontiguousarray(array, np.int64).reshape(-1)


def check_count(count: int) -> None:
    if count > _core.MAX_BLOCKS:
        raise UsageError(f"a list is limited to {_core.MAX_BLOCKS} blocks, not {count}")


class Blocks:
    """A checked list of byte ranges in one agent's regions. Get one from a Region's methods, `locate` or `join`.

    `blocks[indices]` selects blocks by an index, a slice, or a list, array or tensor of indices.
    """

    __slots__ = ("_devices", "_native")

    def __init__(self, native: _core.Blocks, devices: frozenset["torch.device"] = _NO_DEVICES) -> None:
        self._native = native
        self._devices = devices  # the devices of this process on which the blocks may lie

    @staticmethod
    def join(parts: Iterable["Blocks"]) -> "Blocks":
        """One list of all the parts' blocks, in order. A region counts as one block."""
        listed = list(parts)
        if wrong := [part for part in listed if not isinstance(part, Blocks)]:
            raise UsageError(f"join takes regions and Blocks, not a {type(wrong[0]).__name__}")
        devices = _NO_DEVICES.union(*(part._devices for part in listed))
        return Blocks(_core.Blocks.join([part._native for part in listed]), devices)

    @property
    def nbytes(self) -> int:
        return self._native.nbytes

    def __len__(self) -> int:
        return len(self._native)

    def __getitem__(self, indices: ArrayLike | slice) -> "Blocks":
        chosen = range(len(self))[indices] if isinstance(indices, slice) else indices
        return Blocks(self._native.take(whole_numbers(chosen, "indices")), self._devices)

    def __iter__(self) -> Any:
        return (self[index] for index in range(len(self)))

    def __repr__(self) -> str:
        return f"<Blocks: {len(self)}, of {self.nbytes} bytes in all>"


class Region(Blocks):
    """Registered memory, local or a peer's. As `Blocks`, it is a single block. Offsets and lengths are in bytes."""

    __slots__ = ("_handle", "address", "device", "name", "writable")

    def __init__(
        self,
        handle: _core.Region,
        name: str,
        address: int,
        device: str,
        writable: bool,
        devices: frozenset["torch.device"] = _NO_DEVICES,
    ) -> None:
        super().__init__(_core.Blocks(handle), devices)
        self._handle = handle
        self.name, self.address, self.device, self.writable = name, address, device, writable

    def blocks(self, offsets: ArrayLike, lengths: ArrayLike) -> Blocks:
        """`lengths` is one length for all blocks, or one for each offset."""
        native = _core.Blocks(
            self._handle, whole_numbers(offsets, "offsets"), whole_numbers(lengths, "lengths")
        )
        return Blocks(native, self._devices)

    def strided(self, offset: int, length: int, stride: int, count: int) -> Blocks:
        """`count` blocks of `length` bytes, each `stride` bytes after the one before."""
        offset, stride = whole_number(offset, "offset"), whole_number(stride, "stride")
        check_count(count := whole_number(count, "count"))
        if count and (last := offset + stride * (count - 1)) > self.nbytes:
            raise UsageError(
                f"the last block, at offset {last}, is out of bounds: region {quoted(self.name)} "
                f"has {self.nbytes} bytes"
            )
        return self.blocks(offset + stride * np.arange(count, dtype=np.int64), whole_number(length, "length"))

    def split(self, length: int) -> Blocks:
        """The whole region as pages of `length` bytes."""
        count, rest = divmod(self.nbytes, whole_number(length, "length", 1))
        if rest:
            raise UsageError(
                f"region {quoted(self.name)} has {self.nbytes} bytes, which is no multiple of {length}"
            )
        return self.strided(0, length, length, count)

    def __repr__(self) -> str:
        access = "writable" if self.writable else "read-only"
        return f"<Region {self.name!r}: {self.nbytes} bytes on {self.device}, {access}>"


class StridedBlocks:
    """Runs of evenly spaced blocks, which take no memory until `blocks[indices]` selects some."""

    def __init__(self, native: _core.StridedBlocks, devices: frozenset["torch.device"]) -> None:
        self._native, self._devices = native, devices

    def __getitem__(self, indices: ArrayLike) -> Blocks:
        return Blocks(self._native.take(whole_numbers(indices, "indices")), self._devices)


class AddressMap:
    """Finds raw addresses in a set of regions. Host and device addresses are kept apart."""

    def __init__(self, regions: Mapping[str, Region], owner: str) -> None:
        self._regions, self._owner = list(regions.values()), owner
        self._by_kind: dict[bool, tuple[_core.AddressMap, frozenset[torch.device]]] = {}

    def _of_kind(self, on_device: bool) -> tuple[_core.AddressMap, frozenset["torch.device"]]:
        if on_device not in self._by_kind:
            regions = [region for region in self._regions if (region.device != "cpu") == on_device]
            where = f"{self._owner} {'on a device' if on_device else 'in host memory'}"
            self._by_kind[on_device] = (
                _core.AddressMap([region._handle for region in regions], where),
                _NO_DEVICES.union(*(region._devices for region in regions)),
            )
        return self._by_kind[on_device]

    def locate_strided(self, runs: NDArray[np.int64], on_device: bool) -> StridedBlocks:
        """A row of `runs` has the first block's address, the length, the stride and the count."""
        address_map, devices = self._of_kind(on_device)
        return StridedBlocks(address_map.locate_strided(whole_numbers(runs, "runs")), devices)

    def locate(self, addresses: ArrayLike, lengths: ArrayLike, on_device: bool) -> Blocks:
        address_map, devices = self._of_kind(on_device)
        return Blocks(
            address_map.locate(whole_numbers(addresses, "addresses"), whole_numbers(lengths, "lengths")),
            devices,
        )
