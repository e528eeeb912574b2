"""One-sided reads and writes between processes that share no process group."""

from shoal.p2p._agent import Agent, Notification
from shoal.p2p._blocks import Blocks, Region
from shoal.p2p._peer import Peer
from shoal.p2p._transfer import Transfer

__all__ = ["Agent", "Blocks", "Notification", "Peer", "Region", "Transfer"]
