"""Says how ranks disagree, and which of them differ from the rest."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from shoal.diagnose._disagreement import blocks_of, first_disagreement
from shoal.diagnose._finding import Fact, Finding, finding
from shoal.diagnose._wording import describe, group_name
from shoal.trace import Call, Trace
from shoal.units import format_ranks

_PARTS = ("the operation", "the dtype", "the size", "the reduction", "the root")
_FIXES = {
    "the operation": "Every rank of a group must make the same calls in the same order. Look for a branch, a loop "
    "or a thread that depends on the rank or its data, at or before these lines.",
    "the dtype": "Convert the tensor to one dtype on all ranks.",
    "the size": "Pad the tensors to one size, or exchange their sizes first.",
    "the reduction": "Pass the same op on all ranks.",
    "the root": "Work the root out from data that all ranks share, or broadcast the choice first.",
    "the splits": "What one rank sends to another must be what that one expects. Exchange the counts first.",
}

Met = dict[int, Call]  # by rank


def _minority(kinds: list[list[int]]) -> list[int]:
    """Nobody, if no way of calling is the most common."""
    largest, *others = sorted(kinds, key=len, reverse=True)
    return [] if len(others[0]) == len(largest) else [rank for ranks in others for rank in ranks]


def _verdict(what: str, where: str, kinds: list[list[int]], facts: list[Fact], fix: str) -> Finding:
    culprits = _minority(kinds)
    who = (
        f"{format_ranks(culprits)} differ{'s' * (len(culprits) == 1)} from the rest"
        if culprits
        else "the trace cannot tell who is right"
    )
    blamed = set(culprits)
    facts.sort(key=lambda fact: fact.ranks[0] not in blamed)
    return finding(
        "mismatch",
        f"ranks disagree on {what} {where}; {who}",
        culprits or [rank for ranks in kinds for rank in ranks],
        facts,
        fix,
    )


def _of_splits(trace: Trace, met: Met, where: str) -> Finding:
    members = trace.groups[next(iter(met.values())).group].members
    blocks = {rank: list(blocks_of(call, len(members))) for rank, call in met.items()}
    pairs = []
    for index, sender in enumerate(members):
        expected = np.array([blocks[receiver][1][index] for receiver in members])
        pairs += [
            (sender, members[at], blocks[sender][0][at], expected[at])
            for at in np.flatnonzero(blocks[sender][0] != expected)
        ]
        if len(pairs) > 8:
            break
    facts = []
    for sender, receiver, sent, wanted in pairs[:8]:
        facts.append(
            Fact(ranks=[sender], text=f"sends {sent} elements to rank {receiver}", site=met[sender].site)
        )
        facts.append(
            Fact(
                ranks=[receiver],
                text=f"expects {wanted} elements from rank {sender}",
                site=met[receiver].site,
            )
        )
    in_all = set(members).intersection(*({sender, receiver} for sender, receiver, _, _ in pairs))
    culprits = in_all or {rank for pair in pairs for rank in pair[:2]}
    return finding(
        "mismatch", f"ranks disagree on the splits {where}", list(culprits), facts, _FIXES["the splits"]
    )


def _of_calls(trace: Trace, met: Met, position: int) -> Finding:
    kinds = defaultdict(list)
    for rank, call in met.items():
        kinds[call.signature].append(rank)
    sample = next(iter(met.values()))
    where = (
        f"of {'call' if sample.is_collective else 'message'} #{position} on {group_name(trace, sample.group)}"
    )
    if len(kinds) == 1:
        return _of_splits(trace, met, where)
    parts = _PARTS if sample.is_collective else _PARTS[1:3]
    what = next(
        part for part, values in zip(parts, zip(*kinds, strict=True), strict=True) if len(set(values)) > 1
    )
    texts = {id(call): describe(trace, call) for call in {id(call): call for call in met.values()}.values()}
    facts = [
        Fact(ranks=[rank], text=f"calls {texts[id(call)]}", site=call.site) for rank, call in met.items()
    ]
    return _verdict(what, where, list(kinds.values()), facts, _FIXES[what])


def _of_groups(trace: Trace) -> Iterator[tuple[int, Finding]]:
    """torch names a group by counting calls of new_group. One name for different members shows a call skipped."""
    by_name: dict[str, dict[int, tuple[Call, int]]] = defaultdict(dict)
    names = [group.name for group in trace.groups.values()]
    for rank in trace.ranks.values() if len(set(names)) < len(names) else ():
        worlds = 0
        makers = [
            index for index, call in enumerate(rank.calls) if call.operation in ("new_group", "skip_group")
        ]
        for start, index in (
            rank.events[np.isin(rank.events["call"], makers)][["start", "call"]].tolist()
            if not rank.first_serial
            else ()
        ):
            group = trace.groups[rank.calls[index].group]
            worlds += group.label == "default_pg"
            by_name[f"{worlds}/{group.name}"][rank.rank] = rank.calls[index], start
    for made in by_name.values():
        kinds = defaultdict(list)
        for number, (call, _) in made.items():
            kinds[call.group].append(number)
        # Only a member that means another group does harm.
        if any(
            member in made and made[member][0].group != key
            for key in kinds
            for member in trace.groups[key].members
        ):
            facts = [
                Fact(ranks=[number], text=f"makes {group_name(trace, call.group)}", site=call.site)
                for number, (call, _) in made.items()
            ]
            fix = "Every rank must call new_group for every group, in the same order, also where it is no member."
            yield (
                min(start for _, start in made.values()),
                _verdict("the members", "of a new group", list(kinds.values()), facts, fix),
            )


def find_mismatch(trace: Trace) -> Finding | None:
    findings = list(_of_groups(trace))
    if first := first_disagreement(trace):
        findings.append((first.time_ns, _of_calls(trace, first.calls, first.position)))
    return min(findings, key=lambda entry: entry[0])[1] if findings else None
