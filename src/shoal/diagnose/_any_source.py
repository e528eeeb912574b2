"""Infers which calls depend on the sender of a receive from any source, as a server's replies do.

A trace cannot tell `send(x, 1)` from `send(x, sender)`. Here a *request* is a receive from any source. A line of
code counts as a *reply* if its peer has always been the latest request's sender, and chance is unlikely to be why.
"""

from collections import defaultdict
from itertools import pairwise

from shoal.diagnose._actions import Invocation


def _site(invocation: Invocation) -> object:
    return invocation.call.site, invocation.call.operation, invocation.call.is_any_source


def _pin_senders(posts: list[Invocation], requests: list[int]) -> None:
    """If the calls after a request vary, another sender would lead to unknown calls. So this fixes the senders."""
    responses = [list(map(_site, posts[start:end])) for start, end in pairwise(requests)]
    if responses and posts[requests[0]].call.uses_sender:
        responses.append(list(map(_site, posts[requests[-1] : requests[-1] + len(responses[0])])))
        if any(response != responses[0] for response in responses):
            for index in requests:
                posts[index].peer = posts[index].source


def link_replies(posts: list[Invocation]) -> None:
    """Sets `reply_to` among the calls that one thread posted, which are given in order."""
    requests: dict[object, list[int]] = defaultdict(list)
    messages: dict[object, list[tuple[Invocation, Invocation | None]]] = defaultdict(list)
    latest_request = None
    for index, invocation in enumerate(posts):
        if invocation.call.is_any_source:
            requests[_site(latest_request := invocation)].append(index)
        elif not invocation.call.is_collective:
            messages[_site(invocation)].append((invocation, latest_request))
    senders = {site: {posts[index].source for index in indices} for site, indices in requests.items()}
    for pairs in messages.values():
        first = pairs[0][1]
        if not first or not all(request and request.source == reply.peer for reply, request in pairs):
            continue
        peer_varies = len({reply.peer for reply, _ in pairs}) > 1
        if peer_varies or (first.call.uses_sender and len(senders[_site(first)]) == 1):
            for reply, request in pairs:
                reply.reply_to = request
    for indices in requests.values():
        _pin_senders(posts, indices)
