"""The wait-for graph, whose nodes are ranks, threads and dependencies.

An edge leads from a node to each node that it waits for. A rank can progress if any of its threads can, a thread if
its dependency can, and a collective's dependency if all its ranks can. All other nodes are stuck.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import NamedTuple

import networkx

from shoal.diagnose._matching import Dependency
from shoal.diagnose._threads import Thread
from shoal.trace import FAILED


class Exited(NamedTuple):
    """A rank that has ended or has destroyed the group, and so will never make the call."""

    rank: int


Node = int | Exited | Thread | Dependency


class WaitGraph:
    def __init__(self, threads: Iterable[Thread], ended: Collection[int], only_certain: bool) -> None:
        """With `only_certain`, a thread counts as waiting only if it provably cannot continue."""
        self._edges: dict[Node, list[Node]] = {}
        by_rank: dict[int, dict[int, Thread]] = defaultdict(dict)
        for thread in threads:
            if thread.rank not in ended:
                by_rank[thread.rank][thread.number] = thread
        waiting = [
            thread for by_number in by_rank.values() for thread in by_number.values() if thread.dependency
        ]
        awaited = {thread.wait.call.group for thread in waiting}
        # A rank whose call failed has destroyed its groups only to clean up.
        gave_up = {thread.rank for thread in waiting if thread.wait.state & FAILED}
        for thread in waiting:
            if (dependency := thread.dependency) and (thread.is_certain or not only_certain):
                self._edges[thread] = [dependency]
                if dependency not in self._edges:
                    left = dependency.destroyed_group - gave_up
                    self._edges[dependency] = [
                        Exited(rank) if rank in ended or rank in left else rank for rank in dependency.ranks
                    ]
        for rank, by_number in by_rank.items():
            in_calls: list[Node] = [thread for thread in by_number.values() if thread in self._edges]
            for thread in by_number.values():
                if thread.joins in by_number:
                    self._edges.setdefault(thread, [by_number[thread.joins]])
                elif thread.is_parked and in_calls and not only_certain:
                    self._edges.setdefault(thread, in_calls)
            # After a stall, a side thread is expected to call only on groups that it has used before.
            self._edges[rank] = [
                thread
                for thread in by_number.values()
                if only_certain or thread.is_main or thread in self._edges or thread.groups & awaited
            ]
        self.stuck = self._stuck_nodes()

    def _stuck_nodes(self) -> set[Node]:
        waiters: dict[Node, list[Node]] = defaultdict(list)
        remaining = {}
        for node, targets in self._edges.items():
            remaining[node] = len(targets) if isinstance(node, Dependency) and not node.any_suffices else 1
            for target in targets:
                waiters[target].append(node)
        unblocked = (node for node in waiters if node not in self._edges)
        released: list[Node] = [node for node in unblocked if not isinstance(node, Exited)]
        for node in released:
            for waiter in waiters.get(node, ()):
                remaining[waiter] -= 1
                if remaining[waiter] == 0:
                    released.append(waiter)
        return {node for node, count in remaining.items() if count > 0}

    def exited_but_needed(self) -> set[int]:
        targets = (target for node in self.stuck for target in self._edges[node])
        return {target.rank for target in targets if isinstance(target, Exited)}

    def cycle(self) -> list[Thread]:
        """The waiting threads of a cycle in order, or an empty list."""
        edges = ((node, target) for node, targets in self._edges.items() for target in targets)
        graph = networkx.DiGraph()
        graph.add_edges_from(filter(self.stuck.issuperset, edges))
        # An attracting component is a cycle that waits for nothing outside itself, and so is the better cause.
        for find in (networkx.attracting_components, networkx.strongly_connected_components):
            if cycles := [nodes for nodes in find(graph) if len(nodes) > 1]:
                break
        threads = {node for nodes in cycles for node in nodes if isinstance(node, Thread) and node.dependency}
        if not threads:
            return []
        first = min(threads, key=lambda thread: (thread.rank, thread.number))
        members = threads & next(nodes for nodes in cycles if first in nodes)
        return [node for node in networkx.dfs_preorder_nodes(graph, first) if node in members]

    def _main_thread_waits(self, rank: int) -> bool:
        chain = [node for node in self._edges.get(rank, ()) if isinstance(node, Thread) and node.is_main]
        for thread in chain:
            for target in self._edges.get(thread, ()):
                if isinstance(target, Dependency):
                    return True
                if isinstance(target, Thread) and target not in chain:
                    chain.append(target)
        return False

    def root_causes(self, threads: Iterable[Thread]) -> set[int]:
        """The ranks that `threads` wait for, directly or indirectly, and that wait for nobody themselves."""
        reached: list[Node] = list(threads)
        seen = set(reached)
        for node in reached:
            new = [target for target in self._edges.get(node, ()) if target not in seen]
            seen.update(new)
            reached += new
        # A rank whose main thread waits is a victim, though another thread of it could still act.
        ends = {node for node in reached if isinstance(node, int) and not self._main_thread_waits(node)}
        unblocked = (node for node in reached if isinstance(node, Thread) and node not in self._edges)
        return ends or {thread.rank for thread in unblocked}
