"""The wait-for graph. A rank goes on if any of its threads does, a thread if what it needs does, and a collective
if all its absent ranks do. What is never released is stuck for good, and the ends of those waits are the cause.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import NamedTuple

import networkx

from shoal.diagnose._matching import Need
from shoal.diagnose._waits import Thread
from shoal.trace import FAILED


class Gone(NamedTuple):
    """A rank that will never come."""

    rank: int


Node = int | Gone | Thread | Need


class WaitGraph:
    def __init__(self, threads: Iterable[Thread], ended: Collection[int], only_certain: bool) -> None:
        """Unless `only_certain`, whatever has looked like a wait for long is taken for one."""
        self._targets: dict[Node, list[Node]] = {}
        by_rank: dict[int, dict[int, Thread]] = defaultdict(dict)
        for thread in threads:
            if thread.rank not in ended:
                by_rank[thread.rank][thread.number] = thread
        waiting = [
            thread for own in by_rank.values() for thread in own.values() if thread.need and thread.event
        ]
        awaited = {thread.event.call.group for thread in waiting if thread.event}
        # Such a rank has destroyed its groups only in tidying up.
        gave_up = {thread.rank for thread in waiting if thread.event and thread.event.state & FAILED}
        for thread in waiting:
            if (need := thread.need) and (thread.is_certain or not only_certain):
                self._targets[thread] = [need]
                if need not in self._targets:
                    self._targets[need] = [
                        Gone(rank) if rank in ended or (rank in need.left and rank not in gave_up) else rank
                        for rank in need.ranks
                    ]
        for rank, own in by_rank.items():
            in_calls: list[Node] = [thread for thread in own.values() if thread in self._targets]
            for thread in own.values():
                if thread.joins in own and thread.joins is not None:
                    self._targets.setdefault(thread, [own[thread.joins]])
                elif thread.is_parked and in_calls and not only_certain:
                    self._targets.setdefault(thread, in_calls)
            # In the end, a helper thread is only counted on for groups that it has used.
            self._targets[rank] = [
                thread
                for thread in own.values()
                if only_certain or not thread.number or thread in self._targets or thread.groups & awaited
            ]
        self.stuck = self._reduce()

    def _reduce(self) -> set[Node]:
        waiters: dict[Node, list[Node]] = defaultdict(list)
        left = {}
        for node, targets in self._targets.items():
            left[node] = len(targets) if isinstance(node, Need) and not node.any_will_do else 1
            for target in targets:
                waiters[target].append(node)
        released: list[Node] = [
            node for node in waiters if node not in self._targets and not isinstance(node, Gone)
        ]
        for node in released:
            for waiter in waiters.get(node, ()):
                left[waiter] -= 1
                if left[waiter] == 0:
                    released.append(waiter)
        return {node for node, count in left.items() if count > 0}

    def gone_but_needed(self) -> set[int]:
        return {
            target.rank for node in self.stuck for target in self._targets[node] if isinstance(target, Gone)
        }

    def cycle(self) -> list[Thread]:
        """The waiting threads of a cycle that nothing else is behind, in order. Empty if there is none."""
        graph = networkx.DiGraph()
        graph.add_edges_from(
            (node, target)
            for node, targets in self._targets.items()
            if node in self.stuck
            for target in targets
            if target in self.stuck
        )
        knots = [knot for knot in networkx.attracting_components(graph) if len(knot) > 1]
        knots = knots or [knot for knot in networkx.strongly_connected_components(graph) if len(knot) > 1]
        threads = [node for knot in knots for node in knot if isinstance(node, Thread) and node.need]
        if not threads:
            return []
        first = min(threads, key=lambda thread: (thread.rank, thread.number))
        knot = next(knot for knot in knots if first in knot)
        return [
            node
            for node in networkx.dfs_preorder_nodes(graph, first)
            if node in knot and isinstance(node, Thread) and node.need
        ]

    def _main_thread_waits(self, rank: int) -> bool:
        chain = [node for node in self._targets.get(rank, ()) if isinstance(node, Thread) and not node.number]
        for thread in chain:
            for target in self._targets.get(thread, ()):
                if isinstance(target, Need):
                    return True
                if isinstance(target, Thread) and target not in chain:
                    chain.append(target)
        return False

    def ends_of_waits(self, threads: Iterable[Thread]) -> set[int]:
        """The ranks that `threads` wait for, however indirectly, and that themselves wait for nobody."""
        reached: list[Node] = list(threads)
        seen = set(reached)
        for node in reached:
            new = [target for target in self._targets.get(node, ()) if target not in seen]
            seen.update(new)
            reached += new
        # A rank whose main thread waits is a victim, though another thread of it could still act.
        ends = {node for node in reached if isinstance(node, int) and not self._main_thread_waits(node)}
        return ends or {
            node.rank for node in reached if isinstance(node, Thread) and node not in self._targets
        }
