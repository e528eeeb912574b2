"""Random message-passing programs, and what they do in every interleaving. It shares no code with the diagnosis."""

from typing import NamedTuple


class Op(NamedTuple):
    number: int
    rank: int
    kind: str  # all_reduce, barrier, send, recv, set, get
    group: str = ""
    peer: int | None = None  # None: any source
    tag: int = 0  # or the key


class Program(NamedTuple):
    groups: dict
    threads: list  # of (rank, steps). A step is ("call", op), ("start", op) or ("wait", op).


def random_program(random):
    """Makes a correct program, and then drops, reorders or moves to another thread a few of its calls."""
    size = random.randint(2, 4)
    groups = {"world": list(range(size))} | {name: sorted(random.sample(range(size), 2)) for name in "ab"}
    ops = []

    def add(*fields):
        ops.append(Op(len(ops), *fields))

    for _ in range(random.randint(2, 6)):
        kind, (one, other) = random.choice("ccmmmk"), random.sample(range(size), 2)
        if kind == "c":
            name, group = random.choice(["all_reduce", "barrier"]), random.choice(list(groups))
            for member in groups[group]:
                add(member, name, group)
        elif kind == "m":
            one, other = (one or other, 0) if random.random() < 0.5 else (one, other)
            add(one, "send", "world", other, tag := random.choice([0, 0, 0, 1]))
            add(other, "recv", "world", None if random.random() < 0.4 else one, tag)
        else:
            add(one, "set", "", None, key := len(ops))
            add(other, "get", "", None, key)
    threads = []
    for rank in range(size):
        own = [op for op in ops if op.rank == rank and random.random() > 0.02]
        if len(own) > 1 and random.random() < 0.25:
            own.insert(random.randrange(len(own)), own.pop(random.randrange(len(own))))
        aside = [op for op in own if random.random() < 0.5] if random.random() < 0.25 else []
        for part in ([op for op in own if op not in aside], aside):
            steps = [("call", op) for op in part]
            for op in (op for op in part if op.group and random.random() < 0.3):
                steps[at := steps.index(("call", op))] = "start", op
                steps.insert(random.randint(at + 1, len(steps)), ("wait", op))
            threads.append((rank, steps))
    return Program(groups, threads)


class State(NamedTuple):
    at: tuple  # by thread: twice the steps it has taken, and one more while it is inside the next
    open: tuple = ()  # by rank, in the order of issue
    keys: frozenset = frozenset()

    @classmethod
    def first(cls, program):
        return cls((0,) * len(program.threads), ((),) * len(program.groups["world"]))


def _without(state, *ops):
    return state._replace(open=tuple(tuple(op for op in own if op not in ops) for own in state.open))


def _collectives(state, rank, group):
    return [op for op in state.open[rank] if op.group == group and op.kind in ("all_reduce", "barrier")]


def has_mismatch(program, state):
    for group, members in program.groups.items():
        queues = [_collectives(state, member, group) for member in members]
        for depth in range(max(map(len, queues))):
            if len({queue[depth].kind for queue in queues if depth < len(queue)}) > 1:
                return True
    return False


def _takes(receive, send):
    fits = (receive.kind, send.kind, send.peer, send.tag) == ("recv", "send", receive.rank, receive.tag)
    return fits and receive.peer in (None, send.rank)


def moves(program, state):
    """Yields each thing that can happen next, with the state after it."""
    if has_mismatch(program, state):
        return
    for group, members in program.groups.items():
        if all(queues := [_collectives(state, member, group) for member in members]):
            yield ("meet",), _without(state, *(queue[0] for queue in queues))
    for send in (op for own in state.open for op in own if op.kind == "send"):
        receive = next((op for op in state.open[send.peer] if _takes(op, send)), None)
        if receive and send == next(op for op in state.open[send.rank] if _takes(receive, op)):
            yield ("deliver", send, receive), _without(state, send, receive)
    for thread, ((rank, steps), at) in enumerate(zip(program.threads, state.at, strict=True)):
        if at == 2 * len(steps):
            continue
        (how, op), after = (
            steps[at // 2],
            state._replace(at=(*state.at[:thread], at + 1, *state.at[thread + 1 :])),
        )
        if at % 2 == 0:
            if op.kind == "set":
                after = after._replace(keys=state.keys | {op.tag})
            elif op.group and how != "wait":
                after = after._replace(
                    open=tuple((*own, op) if r == rank else own for r, own in enumerate(state.open))
                )
            yield ("enter", thread, how, op), after
        elif how == "start" or (op not in state.open[rank] and (op.kind != "get" or op.tag in state.keys)):
            yield ("leave", thread, how, op), after


def has_finished(program, state):
    return all(at == 2 * len(steps) for (_, steps), at in zip(program.threads, state.at, strict=True))


def endings(program, start):
    """The set of outcomes from this state: True if an interleaving finishes, and False if one hangs."""
    found, seen, stack = set(), {start}, [start]
    while stack and len(found) < 2:
        state = stack.pop()
        following = [after for _, after in moves(program, state)]
        if not following:
            found.add(has_finished(program, state))
        stack += [after for after in following if after not in seen]
        seen.update(following)
    return found
