"""Guesses which calls depend on who sent a message that was taken from any source.

The trace shows `send(x, 1)` and `send(x, sender)` alike. A line of code is taken for a reply if its peer has always
been the latest sender, and that cannot be put down to chance.
"""

from collections import defaultdict
from itertools import pairwise
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from shoal.diagnose._program import Operation


def _place(operation: "Operation") -> object:
    return operation.call.site, operation.call.operation, operation.call.is_any_source


def _hold_to_the_recorded_senders(posts: list["Operation"], requests: dict[object, list[int]]) -> None:
    """A server whose next calls differ from request to request would act otherwise in another order."""
    for indices in requests.values():
        answers = [list(map(_place, posts[start:end])) for start, end in pairwise(indices)]
        if answers and posts[indices[0]].call.uses_sender:
            answers.append(list(map(_place, posts[indices[-1] : indices[-1] + len(answers[0])])))
            for index in indices if any(answer != answers[0] for answer in answers) else ():
                posts[index].peer = posts[index].source


def link_replies(posts: list["Operation"]) -> None:
    """`posts` are one thread's, in order."""
    requests: dict[object, list[int]] = defaultdict(list)
    uses: dict[object, list[tuple[Operation, Operation | None]]] = defaultdict(list)
    latest = None
    for index, operation in enumerate(posts):
        if operation.call.is_any_source:
            requests[_place(latest := operation)].append(index)
        elif not operation.call.is_collective:
            uses[_place(operation)].append((operation, latest))
    senders = {place: {posts[index].source for index in indices} for place, indices in requests.items()}
    for pairs in uses.values():
        first = pairs[0][1]
        if not first or not all(request and request.source == reply.peer for reply, request in pairs):
            continue
        if len({reply.peer for reply, _ in pairs}) > 1 or (
            first.call.uses_sender and len(senders[_place(first)]) == 1
        ):
            for reply, request in pairs:
                reply.follows = request
    _hold_to_the_recorded_senders(posts, requests)
