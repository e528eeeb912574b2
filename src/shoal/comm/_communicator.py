"""The Communicator: collectives, sends and receives on host buffers, without torch.distributed."""

import operator
from collections import Counter
from collections.abc import Sequence
from numbers import Real

from shoal import _core
from shoal._launch import Launch
from shoal.comm._monitored_barrier import monitored_barrier
from shoal.comm._rendezvous import join
from shoal.comm._store import Store, launcher_store
from shoal.errors import UsageError


class Communicator(_core.Group):
    """A group of ranks that exchange NumPy arrays, or other host buffers with DLPack or the buffer protocol.

    With no arguments it joins the job that a launcher such as torchrun started. Otherwise the `size` ranks meet
    in `store`, which is a torch.distributed Store or anything with `set(key, bytes)` and `get(key)`.
    A call fails when it has made no progress for `timeout` seconds. `name` appears in errors, and tells apart
    groups that meet in one store at the same time.
    """

    def __init__(
        self,
        store: Store | None = None,
        rank: int | None = None,
        size: int | None = None,
        *,
        timeout: float = 1800.0,
        name: str = "world",
    ) -> None:
        if not (isinstance(timeout, Real) and float(timeout) > 0):
            raise UsageError(f"a timeout must be a number of seconds, more than 0, not {timeout!r}")
        if rank is None or size is None:
            launch = Launch.from_environment()
            if launch is None or (rank, size) != (None, None):
                raise UsageError(
                    "pass a store, a rank and a size, or start the ranks with a launcher like torchrun"
                )
            rank, size = launch.rank, launch.size
        if not 0 <= rank < size:
            raise UsageError(f"rank {rank} is not in a group of size {size}")
        if store is None:
            store = launcher_store(Launch(rank, size), timeout)
        self._join(store, name, rank, range(size), timeout)

    def _join(self, store: Store, name: str, rank: int, global_ranks: Sequence[int], timeout: float) -> None:
        self._paths = join(self, store, name, rank, global_ranks, timeout, raw=False)
        self._store = store
        self._name = name
        self._global_ranks = global_ranks
        self._subgroups: Counter[tuple[int, ...]] = Counter()

    def subgroup(self, ranks: Sequence[int]) -> "Communicator | None":
        """A new group of `ranks`, numbered in that order. Other ranks need not call this, and get None."""
        members = tuple(map(operator.index, ranks))
        if not members or len({rank for rank in members if 0 <= rank < self.size}) < len(members):
            raise UsageError(
                f"a subgroup needs distinct ranks from 0 to {self.size - 1}, not {list(members)}"
            )
        if self.rank not in members:
            return None
        self._subgroups[members] += 1
        # The hash of a tuple of integers is the same in every process.
        name = f"{self._name}/{hash((members, self._subgroups[members])) % (1 << 48):012x}"
        global_ranks = [self._global_ranks[rank] for rank in members]
        group = Communicator.__new__(Communicator)
        group._join(self._store, name, members.index(self.rank), global_ranks, self.timeout)
        return group

    def monitored_barrier(self, timeout: float | None = None) -> None:
        """A barrier that fails if ranks are more than `timeout` seconds behind rank 0, and names those ranks."""
        seconds = self.timeout if timeout is None else timeout
        monitored_barrier(self, self._global_ranks, bytearray(), seconds, name_all=True)

    def __enter__(self) -> "Communicator":
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        # After an error, pending calls may never be matched, and close() would wait for them.
        if error_type is not None:
            self.abort()
        self.close()
