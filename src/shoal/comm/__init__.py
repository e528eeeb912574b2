"""Collectives on NumPy and DLPack buffers, and the rendezvous that forms a group."""

from shoal._core import Request
from shoal.comm._communicator import Communicator

__all__ = ["Communicator", "Request"]
