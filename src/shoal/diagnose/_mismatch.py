"""Writes the finding for a mismatch: what the ranks disagree on, and which of them differ from the rest."""

from collections import defaultdict
from collections.abc import Collection, Iterator

import numpy as np

from shoal.diagnose._finding import Fact, Finding, make_finding
from shoal.diagnose._mismatch_search import first_mismatch, split_sizes
from shoal.diagnose._text import describe, group_name
from shoal.trace import Call, Trace
from shoal.units import format_ranks

_MAX_PAIRS_LISTED = 8
# The fields of a collective's `Call.signature`. A send or receive has only the dtype and the size.
_FIELDS = ("operation", "dtype", "size", "reduction", "root")
_FIXES = {
    "operation": "Every rank of a group must make the same calls in the same order. Look for a branch, a loop "
    "or a thread that depends on the rank or its data, at or before these lines.",
    "dtype": "Convert the tensor to one dtype on all ranks.",
    "size": "Pad the tensors to one size, or exchange their sizes first.",
    "reduction": "Pass the same op on all ranks.",
    "root": "Compute the root from data that all ranks share, or broadcast the choice first.",
    "splits": "Each rank must expect as many elements as its peer sends. Exchange the counts first.",
    "members": "Every rank must call new_group for every group, in the same order, even if it is not a member.",
}


def _finding(what: str, details: str, culprits: set[int], facts: list[Fact]) -> Finding:
    return make_finding("mismatch", f"ranks disagree on the {what} {details}", culprits, facts, _FIXES[what])


def _blame_minority(what: str, where: str, variants: Collection[list[int]], facts: list[Fact]) -> Finding:
    """Each of `variants` lists ranks that made the same call. If no variant is the most common, all are blamed."""
    largest, *others = sorted(variants, key=len, reverse=True)
    if len(others[0]) == len(largest):
        culprits, who = {rank for ranks in variants for rank in ranks}, "the trace cannot tell who is right"
    else:
        culprits = {rank for ranks in others for rank in ranks}
        who = f"{format_ranks(culprits)} {'differ' if len(culprits) > 1 else 'differs'} from the rest"
    facts.sort(key=lambda fact: fact.ranks[0] not in culprits)
    return _finding(what, f"{where}; {who}", culprits, facts)


def _splits_mismatch(members: tuple[int, ...], calls: dict[int, Call], where: str) -> Finding:
    sizes = {rank: list(split_sizes(call, len(members))) for rank, call in calls.items()}
    pairs, facts = [], []
    for index, sender in enumerate(members):
        sent, expected = sizes[sender][0], np.array([sizes[receiver][1][index] for receiver in members])
        for at in np.flatnonzero(sent != expected):
            pairs.append({sender, receiver := members[at]})
            if len(pairs) <= _MAX_PAIRS_LISTED:
                for rank, text in (
                    (sender, f"sends {sent[at]} elements to rank {receiver}"),
                    (receiver, f"expects {expected[at]} elements from rank {sender}"),
                ):
                    facts.append(Fact(ranks=[rank], text=text, site=calls[rank].site))
        if len(pairs) > _MAX_PAIRS_LISTED:
            break
    # A rank that is in every differing pair is to blame. If there is none, all ranks of those pairs are.
    culprits = set(members).intersection(*pairs) or set().union(*pairs)
    return _finding("splits", where, culprits, facts)


def _call_mismatch(trace: Trace, calls: dict[int, Call], position: int) -> Finding:
    variants = defaultdict(list)
    for rank, call in calls.items():
        variants[call.signature].append(rank)
    sample = next(iter(calls.values()))
    noun, fields = ("call", _FIELDS) if sample.is_collective else ("message", _FIELDS[1:3])
    where = f"of {noun} #{position} on {group_name(trace, sample.group)}"
    if len(variants) == 1:
        return _splits_mismatch(trace.groups[sample.group].members, calls, where)
    what = next(field for field, *values in zip(fields, *variants, strict=True) if len(set(values)) > 1)
    distinct = {id(call): call for call in calls.values()}  # Thousands of ranks share a few calls.
    texts = {key: f"calls {describe(trace, call)}" for key, call in distinct.items()}
    facts = [Fact(ranks=[rank], text=texts[id(call)], site=call.site) for rank, call in calls.items()]
    return _blame_minority(what, where, variants.values(), facts)


def _member_mismatches(trace: Trace) -> Iterator[tuple[int, Finding]]:
    """torch names a group by counting calls of new_group, so two groups with one name show a skipped call."""
    if len({group.name for group in trace.groups.values()}) == len(trace.groups):
        return
    by_name: dict[str, dict[int, tuple[Call, int]]] = defaultdict(dict)
    for rank in (rank for rank in trace.ranks.values() if not rank.first_serial):
        worlds = 0  # This counts the calls of init_process_group, each of which restarts torch's count.
        creations = rank.events[rank.map(lambda call: call.operation in ("new_group", "skip_group"))]
        for start, index in creations[["start", "call"]].tolist():
            group = trace.groups[rank.calls[index].group]
            worlds += group.label == "default_pg"
            by_name[f"{worlds}/{group.name}"][rank.rank] = rank.calls[index], start
    for made in by_name.values():
        variants = defaultdict(list)
        for rank_id, (call, _) in made.items():
            variants[call.group].append(rank_id)
        # The difference only does harm if one of a group's members created another group under that name.
        if any(
            made[rank][0].group != key
            for key in variants
            for rank in trace.groups[key].members
            if rank in made
        ):
            facts = [
                Fact(ranks=[rank_id], text=f"creates {group_name(trace, call.group)}", site=call.site)
                for rank_id, (call, _) in made.items()
            ]
            start = min(start for _, start in made.values())
            yield start, _blame_minority("members", "of a new group", variants.values(), facts)


def find_mismatch(trace: Trace) -> Finding | None:
    """Returns the earliest mismatch, since later ones usually follow from it."""
    findings = list(_member_mismatches(trace))
    if first := first_mismatch(trace):
        findings.append((first.time_ns, _call_mismatch(trace, first.calls, first.position)))
    return min(findings, key=lambda entry: entry[0])[1] if findings else None
