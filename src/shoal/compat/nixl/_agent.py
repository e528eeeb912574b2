"""NIXL's agent, which translates each call to a `shoal.p2p.Agent`."""

import threading
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from shoal._names import quoted
from shoal.compat.nixl import _listener
from shoal.compat.nixl._backends import Backends
from shoal.compat.nixl._config import DEFAULT_COMM_PORT, nixl_agent_config
from shoal.compat.nixl._descriptors import (
    MEMORY_TYPES,
    VRAM_SEG,
    as_list,
    deserialize,
    memory_type,
    nixlRegDList,
    nixlXferDList,
    serialize,
    strided_runs,
)
from shoal.compat.nixl._errors import (
    nixlInvalidParamError,
    nixlMismatchError,
    nixlNotFoundError,
    nixlNotSupportedError,
    nixlRemoteDisconnectError,
)
from shoal.compat.nixl._handles import nixl_prepped_dlist_handle, nixl_xfer_handle, nixlXferTelemetry
from shoal.errors import PeerError, UsageError
from shoal.p2p import MAX_THREADS, Agent, Blocks, Peer, Region, decode, is_read_only, memory_at, memory_of

Name = str | bytes
Notifs = dict[str, list[bytes]]
Key = tuple[int, int, bool]  # address, length, and whether it is on a device


def _text(name: Name) -> str:
    return name.decode(errors="replace") if isinstance(name, bytes) else name


def _keys(descs: nixlRegDList) -> list[Key]:
    return [(address, length, descs.getType() == VRAM_SEG) for address, length, _ in descs._all().tolist()]


class nixl_agent(Backends):
    """Each `backends` argument is accepted and ignored. `agent` is the `shoal.p2p.Agent` underneath."""

    def __init__(
        self, agent_name: str, nixl_conf: nixl_agent_config | None = None, instantiate_all: bool = False
    ) -> None:
        config = nixl_conf or nixl_agent_config()
        super().__init__(config.backends)
        self.name, self.nixl_mems = agent_name, dict(MEMORY_TYPES)
        self.agent = Agent(_text(agent_name), threads=min(config.num_threads, MAX_THREADS) or None)
        self.notifs: Notifs = {}
        self._regions: dict[Key, Region] = {}
        # A range has one entry for each time that it was registered: its tensor, or None.
        self._owners: defaultdict[Key, list[object]] = defaultdict(list)
        self._self_as_peer: Peer | None = None
        self._clients: dict[tuple[str, int], _listener.Client] = {}
        self._lock = threading.RLock()
        if config.enable_listen and config.port:
            _listener.serve(config.port, self, self._on_call)

    # ---- Memory and descriptors

    def get_reg_descs(self, descs: Any, mem_type: str | None = None) -> nixlRegDList:
        return as_list(nixlRegDList, descs, mem_type)

    def get_xfer_descs(self, descs: Any, mem_type: str | None = None) -> nixlXferDList:
        return as_list(nixlXferDList, descs, mem_type)

    def get_serialized_descs(self, descs: nixlXferDList | nixlRegDList) -> bytes:
        return serialize(descs)

    def deserialize_descs(self, serialized_descs: bytes) -> nixlXferDList | nixlRegDList:
        return deserialize(serialized_descs)

    def _register(self, address: int, length: int, on_device: bool, tensor: object) -> Region:
        try:
            memory = memory_at(address, length, on_device) if tensor is None else memory_of(tensor)
        except UsageError as error:
            raise nixlInvalidParamError(str(error)) from None
        is_constant = is_read_only(memory)
        return self.agent._registry.add(memory._replace(is_constant=is_constant), None, not is_constant)

    def register_memory(
        self, reg_list: Any, mem_type: str | None = None, backends: Sequence[str] = ()
    ) -> nixlRegDList:
        """A range that is registered again keeps its region, which peers and prepared lists may know."""
        descs = self.get_reg_descs(reg_list, mem_type)
        keys, new = _keys(descs), {}
        with self._lock:
            try:
                for key in keys:
                    if key not in self._regions and key not in new:
                        new[key] = self._register(*key, descs._tensors.get(key[:2]))
            except BaseException:
                self.agent.deregister(*new.values())
                raise
            self._regions |= new
            for key in keys:
                self._owners[key].append(descs._tensors.get(key[:2]))
            self._self_as_peer, descs._tensors = None, {}
        return descs

    def _registered_keys(self, descs: Any) -> list[Key]:
        keys = _keys(self.get_reg_descs(descs))
        for address, length, on_device in keys:
            if (address, length, on_device) not in self._regions:
                raise nixlNotFoundError(f"the {length} bytes at {address:#x} are not registered as such")
        return keys

    def deregister_memory(self, dereg_list: nixlRegDList, backends: Sequence[str] = ()) -> None:
        regions, owners = [], []  # The tensors must outlive the copies under way.
        with self._lock:
            for key, count in Counter(self._registered_keys(dereg_list)).items():
                if count < len(self._owners[key]):
                    del self._owners[key][-count:]
                else:
                    regions.append(self._regions.pop(key))
                    owners.append(self._owners.pop(key))
            self._self_as_peer = None
        self.agent.deregister(*regions)

    # ---- Metadata

    def get_agent_metadata(self) -> bytes:
        return self.agent.metadata()

    def get_partial_agent_metadata(
        self, descs: nixlRegDList, inc_conn_info: bool = False, backends: Sequence[str] = ()
    ) -> bytes:
        """The result always includes the connection information, whatever `inc_conn_info` says."""
        with self._lock:
            return self.agent.metadata(
                [self._regions[key] for key in self._registered_keys(descs)] if descs else []
            )

    def add_remote_agent(self, metadata: bytes) -> bytes:
        """Returns the agent's name as bytes, as NIXL does. Every method accepts a name as bytes or as text."""
        try:
            if (info := decode(metadata)).name != self.agent.name:
                return self.agent.add_peer(metadata).name.encode()
        except UsageError as error:
            raise nixlMismatchError(str(error)) from None
        except PeerError as error:
            raise nixlRemoteDisconnectError(str(error)) from None
        raise nixlInvalidParamError(f"{info.label} has this agent's own name")

    def remove_remote_agent(self, agent: Name) -> None:
        if _text(agent) != self.agent.name:
            with suppress(UsageError):  # An unknown name is no error in NIXL.
                self.agent.remove_peer(_text(agent))

    def make_connection(self, remote_agent: Name, backends: Sequence[str] = ()) -> None:
        """This only checks the name, because adding a remote agent already starts to connect."""
        self._peer(remote_agent)

    def check_remote_metadata(self, agent: Name, descs: nixlXferDList | None = None) -> bool:
        try:
            peer = self._peer(agent)
            return descs is None or self._blocks(peer, descs) is not None
        except nixlNotFoundError:
            return False

    def _peer(self, name: Name) -> Peer:
        if _text(name) == self.agent.name:
            with self._lock:
                self._self_as_peer = self._self_as_peer or self.agent.add_peer(self.agent.metadata())
                return self._self_as_peer
        try:
            return self.agent._peer(_text(name))
        except UsageError as error:
            raise nixlNotFoundError(str(error)) from None

    # ---- Metadata over the listener

    def _on_call(self, verb: bytes, body: bytes) -> bytes:
        if verb == _listener.FETCH:
            return self.get_agent_metadata()
        (self.remove_remote_agent if verb == _listener.FORGET else self.add_remote_agent)(body)
        return b""

    def _call(
        self, ip: str, port: int, verb: bytes, body: bytes, on_answer: _listener.OnAnswer | None = None
    ) -> None:
        if not ip:
            raise nixlNotSupportedError(
                "without ip_addr NIXL asks etcd, which Shoal does not; give the peer's ip_addr and port"
            )
        client = _listener.Client(ip, port, introduction=self.agent.metadata([]))
        self._clients.setdefault((ip, port), client).call(verb, body, on_answer)

    def _take_fetched(self, name: str, metadata: bytes) -> None:
        if (found := _text(self.add_remote_agent(metadata))) != name:
            raise UsageError(f"the agent there is named {quoted(found)}, not {quoted(name)}")

    def send_local_metadata(self, ip_addr: str = "", port: int = DEFAULT_COMM_PORT) -> None:
        self._call(ip_addr, port, _listener.LOAD, self.get_agent_metadata())

    def send_partial_agent_metadata(
        self,
        descs: nixlRegDList,
        inc_conn_info: bool = False,
        backends: Sequence[str] = (),
        ip_addr: str = "",
        port: int = DEFAULT_COMM_PORT,
        label: str = "",
    ) -> None:
        self._call(ip_addr, port, _listener.LOAD, self.get_partial_agent_metadata(descs))

    def fetch_remote_metadata(
        self, remote_agent: Name, ip_addr: str = "", port: int = DEFAULT_COMM_PORT, label: str = ""
    ) -> None:
        self._call(ip_addr, port, _listener.FETCH, b"", partial(self._take_fetched, _text(remote_agent)))

    def invalidate_local_metadata(self, ip_addr: str = "", port: int = DEFAULT_COMM_PORT) -> None:
        self._call(ip_addr, port, _listener.FORGET, self.agent.name.encode())

    # ---- Transfers

    def _blocks(self, owner: Agent | Peer, descs: Any, mem_type: str | None = None) -> Blocks:
        rows = (listed := self.get_xfer_descs(descs, mem_type))._all()
        try:
            return owner.locate(rows[:, 0], rows[:, 1], on_device=listed.getType() == VRAM_SEG)
        except UsageError as error:
            raise nixlNotFoundError(str(error)) from None

    def prep_xfer_dlist(
        self, agent_name: Name, xfer_list: Any, mem_type: str | None = None, backends: Sequence[str] = ()
    ) -> nixl_prepped_dlist_handle:
        owner = self.agent if _text(agent_name) in ("", "NIXL_INIT_AGENT") else self._peer(agent_name)
        if not (isinstance(xfer_list, np.ndarray) and xfer_list.shape[1:] == (5,)):
            return nixl_prepped_dlist_handle(owner, self._blocks(owner, xfer_list, mem_type))
        runs, on_device = strided_runs(xfer_list), memory_type(mem_type) == VRAM_SEG
        addresses = owner._address_map if isinstance(owner, Peer) else owner._registry.address_map()
        try:
            return nixl_prepped_dlist_handle(owner, addresses.locate_strided(runs, on_device))
        except UsageError as error:
            raise nixlNotFoundError(str(error)) from None

    def make_prepped_xfer(
        self,
        operation: str,
        local_xfer_side: nixl_prepped_dlist_handle,
        local_indices: Any,
        remote_xfer_side: nixl_prepped_dlist_handle,
        remote_indices: Any,
        notif_msg: Name = b"",
        backends: Sequence[str] = (),
        skip_desc_merge: bool = False,
    ) -> nixl_xfer_handle:
        try:
            local, remote = local_xfer_side._take(local_indices), remote_xfer_side._take(remote_indices)
            return nixl_xfer_handle(self.agent, remote_xfer_side._owner, operation, local, remote, notif_msg)
        except UsageError as error:
            raise nixlInvalidParamError(str(error)) from None

    def initialize_xfer(
        self,
        operation: str,
        local_descs: nixlXferDList,
        remote_descs: nixlXferDList,
        remote_agent: Name,
        notif_msg: Name = b"",
        backends: Sequence[str] = (),
    ) -> nixl_xfer_handle:
        local = self._blocks(self.agent, local_descs)
        remote = self._blocks(peer := self._peer(remote_agent), remote_descs)
        try:
            return nixl_xfer_handle(self.agent, peer, operation, local, remote, notif_msg)
        except UsageError as error:
            raise nixlInvalidParamError(str(error)) from None

    def transfer(self, handle: nixl_xfer_handle, notif_msg: Name = b"") -> str:
        return handle._post(notif_msg)

    def check_xfer_state(self, handle: nixl_xfer_handle) -> str:
        return handle._state()

    def get_xfer_telemetry(self, handle: nixl_xfer_handle) -> nixlXferTelemetry:
        return handle._telemetry()

    def release_xfer_handle(self, handle: nixl_xfer_handle) -> None:
        handle.release()

    def release_dlist_handle(self, handle: nixl_prepped_dlist_handle) -> None:
        handle.release()

    # ---- Notifications

    def send_notif(self, remote_agent_name: Name, notif_msg: Name, backend: str | None = None) -> None:
        self.agent.notify(self._peer(remote_agent_name), notif_msg)

    def _collect(self, notifs: Notifs) -> Notifs:
        for sender, message in self.agent.notifications():
            notifs.setdefault(sender, []).append(message)
        return notifs

    def get_new_notifs(self, backends: Sequence[str] = ()) -> Notifs:
        return self._collect({})

    def update_notifs(self, backends: Sequence[str] = ()) -> Notifs:
        with self._lock:
            return self._collect(self.notifs)

    def check_remote_xfer_done(
        self,
        remote_agent_name: Name,
        lookup_tag: Name,
        backends: Sequence[str] = (),
        tag_is_prefix: bool = True,
    ) -> bool:
        tag = lookup_tag.encode() if isinstance(lookup_tag, str) else lookup_tag
        with self._lock:
            messages = self.update_notifs().get(_text(remote_agent_name), [])
            for index, message in enumerate(messages):
                if message.startswith(tag) if tag_is_prefix else tag in message:
                    del messages[index]
                    return True
        return False
