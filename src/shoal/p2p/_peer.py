"""Another agent, as one agent knows it."""

from collections.abc import Iterator, Mapping
from types import MappingProxyType

from numpy.typing import ArrayLike

from shoal import _core
from shoal._names import quoted, suggest_choices
from shoal.errors import UsageError
from shoal.p2p._blocks import Atlas, Blocks, Region
from shoal.p2p._links import Route
from shoal.p2p._metadata import Card


class Peer:
    """From `Agent.add_peer`. It is reached by `link`, for the reason `why`. `peer[name]` is one of its regions."""

    def __init__(self, card: Card, route: Route) -> None:
        self.name, self.link, self.why = card.name, route.link, route.why
        self._id, self._label = card.id, card.label
        lanes = [bytes.fromhex(address) for address in card.links[route.link]]
        self._native = _core.Remote(
            card.label, route.link, lanes, card.mark if route.copies_directly else None
        )
        self._regions: dict[str, Region] = {}
        self._atlas = Atlas({}, card.label)

    def _learn(self, agent: _core.Agent, card: Card) -> None:
        regions = dict(self._regions) if card.is_partial else {}
        for name, key, address, nbytes, device, writable in card.regions:
            handle = _core.Region(agent, self._native, name, key, address, nbytes, device, writable)
            regions[name] = Region(handle, name, address, device, writable)
        self._regions, self._atlas = regions, Atlas(regions, self._label)

    @property
    def regions(self) -> Mapping[str, Region]:
        """By name, as of its last metadata."""
        return MappingProxyType(self._regions)

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and name in self._regions

    def __iter__(self) -> Iterator[str]:
        return iter(self._regions)

    def __getitem__(self, name: str) -> Region:
        if name in self:
            return self._regions[name]
        hint = (
            suggest_choices(str(name), self._regions)
            if self._regions
            else "it had none when it made its metadata"
        )
        raise UsageError(f"{self._label} has no region {quoted(name)}; {hint}")

    def locate(self, addresses: ArrayLike, lengths: ArrayLike, *, on_device: bool = False) -> Blocks:
        """Blocks at raw addresses of the peer's process. Each must lie within one region."""
        return self._atlas.locate(addresses, lengths, on_device)

    def __repr__(self) -> str:
        return f"<Peer {self.name!r}: {self.link} ({self.why})>"
