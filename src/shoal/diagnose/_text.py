"""Describes calls, and how ranks ended, in the words of a finding."""

import signal

from shoal.trace import Call, RankTrace, Trace
from shoal.units import format_ranks


def group_name(trace: Trace, key: str) -> str:
    group = trace.groups[key]
    if group.label == "default_pg":
        return "the default group"
    return f'group "{group.title}" ({format_ranks(group.members)})'


def _tensors(call: Call) -> str:
    shapes = call.inputs or call.outputs
    if not (shapes and call.dtype):
        return ""
    return f" of {call.dtype}{list(shapes[0])}" + (f" and {len(shapes) - 1} more" if shapes[1:] else "")


def describe(trace: Trace, call: Call) -> str:
    thread = f' in thread "{call.thread_name}"' if call.thread else ""
    if call.operation in ("store_get", "store_set"):
        access = "read" if call.operation == "store_get" else "write"
        return f"a {access} of the store's key {', '.join(map(repr, call.keys))}{thread}"
    where = group_name(trace, call.group)
    if call.operation in ("new_group", "skip_group", "destroy"):
        return f"the {'destruction' if call.operation == 'destroy' else 'creation'} of {where}{thread}"
    if call.operation in ("send", "recv"):
        peer = "any rank" if call.is_any_source else f"rank {call.peer}"
        tag = f" with tag {call.tag}" if call.tag else ""
        direction = "to" if call.operation == "send" else "from"
        return f"{call.operation}{_tensors(call)} {direction} {peer}{tag} on {where}{thread}"
    if call.operation == "all_to_all" and call.keys:
        return f"a {call.keys[0]} of tokens on {where}{thread}"
    reduction = f" ({call.reduction})" if call.reduction not in ("", "sum") else ""
    root = "" if call.peer is None else f" with root {call.peer}"
    return f"{call.operation}{reduction}{_tensors(call)}{root} on {where}{thread}"


def describe_exit_code(code: int) -> str:
    if -signal.SIGSYS <= code < 0:  # The signals above SIGSYS have no names.
        hint = ", as when memory runs out" if code == -signal.SIGKILL else ""
        return f"was killed by {signal.Signals(-code).name}{hint}"
    return f"exited with code {code}"


def describe_ending(rank: RankTrace) -> str:
    if not rank.has_ended or (rank.left_its_group and rank.was_stopped_from_outside):
        return "destroyed its group"
    if rank.exception:
        return f"raised {rank.exception}"
    if rank.exit_code:
        return describe_exit_code(rank.exit_code)
    return "finished" if rank.has_finished else "ended for an unknown reason, such as a signal"
