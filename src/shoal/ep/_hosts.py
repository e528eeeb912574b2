"""Which ranks share a host, and who takes in a rank's tokens on each."""

import hashlib
import socket
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from shoal.ep._hop import Array
from shoal.settings import Settings


def guess_host_label() -> int:
    """For groups of other backends. A wrong guess costs speed only."""
    boot = ""
    with suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    identity = repr((socket.gethostname(), boot, Settings.from_environment().host_id))
    return int.from_bytes(hashlib.sha256(identity.encode()).digest()[:7], "little")


class Hosts:
    """A rank's `relay` on a host is the one with the same place there, so on its own host itself."""

    def __init__(self, labels: Sequence[int], rank: int) -> None:
        members: dict[int, list[int]] = {}
        places = []
        for other, label in enumerate(labels):
            places.append(len(members.setdefault(label, [])))
            members[label].append(other)
        self.members = list(members.values())
        self.are_several = len(members) > 1
        self.need_relays = 1 < len(members) < len(labels)
        self.is_local = np.array(labels) == labels[rank]
        self._own_relays = [ranks[places[rank] % len(ranks)] for ranks in self.members]
        local = members[labels[rank]]
        self.relays_here = np.array([local[place % len(local)] for place in places])

    def any_on_each(self, wanted: Array) -> Array:
        """From [ranks, tokens] to [hosts, tokens]."""
        return np.stack([wanted[ranks].any(0) for ranks in self.members])

    def wanted_of_relays(self, wanted: Array) -> Array:
        by_relay = np.zeros_like(wanted)
        by_relay[self._own_relays] = self.any_on_each(wanted)
        return by_relay
