"""Which ranks share a host, and which rank relays a sender's tokens on each host.

A sender's *relay* on a host is the rank with the same local rank there. On its own host it is its own relay.
"""

import hashlib
import socket
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from shoal.settings import Settings


def guess_host_id() -> int:
    """Identifies this host in a group whose backend is not Shoal. A wrong guess only costs speed."""
    boot = ""
    with suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    identity = repr((socket.gethostname(), boot, Settings.from_environment().host_id))
    return int.from_bytes(hashlib.sha256(identity.encode()).digest()[:7], "little")


class Hosts:
    def __init__(self, host_ids: Sequence[int], rank: int) -> None:
        members: dict[int, list[int]] = {}
        local_ranks = []
        for other, host_id in enumerate(host_ids):
            local_ranks.append(len(members.setdefault(host_id, [])))
            members[host_id].append(other)
        self.members = list(members.values())
        self.has_several = len(members) > 1
        self.needs_relays = 1 < len(members) < len(host_ids)
        self.is_local = np.array(host_ids) == host_ids[rank]
        self._own_relays = [ranks[local_ranks[rank] % len(ranks)] for ranks in self.members]
        local = members[host_ids[rank]]
        # For each sender, this is its relay on this rank's host.
        self.local_relays = np.array([local[local_rank % len(local)] for local_rank in local_ranks])

    def token_in_host(self, token_in_rank: Tensor) -> Tensor:
        """Reduces a mask of [ranks, tokens] to one of [hosts, tokens]."""
        return torch.stack([token_in_rank[ranks].any(0) for ranks in self.members])

    def token_in_relay(self, token_in_rank: Tensor) -> Tensor:
        """Turns a mask of final destinations, [ranks, tokens], into the mask of their relays."""
        by_relay = torch.zeros_like(token_in_rank)
        by_relay[self._own_relays] = self.token_in_host(token_in_rank)
        return by_relay
