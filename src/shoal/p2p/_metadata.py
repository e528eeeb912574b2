"""What an agent tells its peers: a header with a checksum, and JSON."""

import struct
import zlib
from typing import Annotated, NamedTuple

from pydantic import BaseModel, Field, ValidationError

from shoal import _core
from shoal._names import quoted
from shoal.errors import UsageError

MAX_BYTES = 256 << 20
_MAGIC = b"shoalp2p"
_HEADER = struct.Struct("<8sII")  # magic, protocol, the CRC-32 of the rest

Word = Annotated[int, Field(ge=0, lt=1 << 64)]
Size = Annotated[int, Field(ge=0, lt=1 << 63)]
Address = Annotated[str, Field(pattern=r"^([0-9a-f]{2})+$")]


class RegionRow(NamedTuple):
    name: str
    key: Word
    address: Size
    nbytes: Size
    device: str
    writable: bool


class AgentInfo(BaseModel):
    name: str
    id: Word
    where: str  # the host name and process id, for error messages
    host_id: str
    mark: tuple[Annotated[int, Field(gt=0, lt=1 << 31)], Word, Word]  # for same-host copies: cross_memory.h
    transport: str
    ip: str
    subnet: str
    interfaces: int
    links: dict[str, Annotated[list[Address], Field(min_length=1)]]  # one address for each worker
    regions: list[RegionRow] = []
    is_partial: bool = False  # whether `regions` adds to the regions that a peer knows, or replaces them

    @property
    def label(self) -> str:
        return f"agent {quoted(self.name)} ({self.where})"


def encode(info: AgentInfo) -> bytes:
    body = info.model_dump_json().encode()
    return _HEADER.pack(_MAGIC, _core.PROTOCOL_VERSION, zlib.crc32(body)) + body


def decode(metadata: object) -> AgentInfo:
    if not isinstance(metadata, bytes | bytearray | memoryview):
        raise UsageError(
            f"metadata must be the bytes that an agent's metadata() gave, not a {type(metadata).__name__}"
        )
    if len(metadata) > MAX_BYTES:
        raise UsageError(f"metadata is limited to {MAX_BYTES >> 20} MiB")
    metadata = bytes(metadata)
    if len(metadata) < _HEADER.size or not metadata.startswith(_MAGIC):
        raise UsageError("this is not the metadata of a Shoal agent, or its start is damaged")
    _, protocol, checksum = _HEADER.unpack_from(metadata)
    if zlib.crc32(body := metadata[_HEADER.size :]) != checksum:
        raise UsageError("the metadata is damaged or cut short: its checksum is wrong")
    if protocol != _core.PROTOCOL_VERSION:
        raise UsageError(
            f"the metadata is of protocol {protocol} and this process speaks {_core.PROTOCOL_VERSION}; "
            "install the same version of Shoal everywhere"
        )
    try:
        return AgentInfo.model_validate_json(body)
    except ValidationError as error:
        first = error.errors()[0]
        raise UsageError(
            f"the metadata is damaged at {quoted('.'.join(map(str, first['loc'])))}: {first['msg']}"
        ) from None
