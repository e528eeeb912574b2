"""Prices a traced job's communication, also with more or fewer data-parallel ranks."""

import re
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from shoal._names import advice, quoted
from shoal.errors import UsageError
from shoal.ops import DTYPES
from shoal.predict._guess import BASES
from shoal.predict._model import LatencyModel
from shoal.predict._step import ranks_on_a_node
from shoal.trace import POINT_TO_POINT, Cost, Frame, Group, Kind, Profile
from shoal.units import format_ranks
from shoal.workloads import Strided

# As device meshes and Megatron describe them.
_DATA_PARALLEL = re.compile(r"(?i)(^|[^a-z])(dp|ddp|fsdp|hsdp|data)($|[^a-z])")


@dataclass(frozen=True)
class SitePrice:
    """For one of the ranks that make the call."""

    site: Frame | None
    operation: str
    ranks: int
    calls: float
    size_bytes: int
    recorded_seconds: float | None  # moving data
    seconds: float
    low_seconds: float
    high_seconds: float
    basis: str


@dataclass(frozen=True)
class JobPrice:
    """For the average rank."""

    recorded_ranks: int
    ranks: int
    seconds: float
    low_seconds: float
    high_seconds: float
    sites: list[SitePrice]
    notes: list[str]


def _data_parallel(profile: Profile, title: str | None) -> list[Group]:
    groups = [profile.trace.groups[key] for key in dict.fromkeys(kind.group for kind in profile.costs)]
    titles = dict.fromkeys(group.title for group in groups)
    if title is not None:
        if title not in titles:
            raise UsageError(f"group: the trace has no {quoted(title)}; {advice(title, titles)}")
        chosen = next(group for group in groups if group.title == title)
        # Its like among the other ranks may have other names.
        return [group for group in groups if _pattern(group) == _pattern(chosen)]
    found = [group for group in groups if _DATA_PARALLEL.search(group.label)]
    if not found and all(len(group.members) == profile.trace.size for group in groups):
        found = groups
    if len({len(group.members) for group in found}) != 1:
        # One of each shape is enough, since its like are found with it.
        shapes = {_pattern(group): group for group in sorted(groups, key=lambda each: each.members)[::-1]}
        choices = sorted(f"{group.title} ({format_ranks(group.members)})" for group in shapes.values())
        raise UsageError(
            f"say with group=NAME which of the trace's groups is data-parallel: {'; '.join(choices[:8])}"
        )
    return found


def _pattern(group: Group) -> Strided:
    first, second, *_ = sorted(group.members)
    return Strided(second - first, len(group.members))


class _Scaling:
    """The data-parallel groups grow, and with them those of the whole job."""

    def __init__(self, profile: Profile, dp: int | None, ranks: int | None, title: str | None) -> None:
        self._trace, self.ranks = profile.trace, profile.trace.size
        self._growing: set[str] = set()
        self._sharded = {kind.group for kind in profile.costs if kind.operation == "reduce_scatter"}
        if dp is None and title is None and ranks in (None, self.ranks):
            return
        groups = _data_parallel(profile, title)
        self._stride, replica = _pattern(groups[0]).stride, self.ranks // len(groups[0].members)
        self.ranks = dp * replica if dp else ranks or self.ranks
        if self.ranks % replica or ranks not in (None, self.ranks):
            raise UsageError(
                f"a replica has {replica} rank{'s' * (replica > 1)}, so -n must be dp times that, not {ranks}"
            )
        self._growing = {group.key for group in groups}
        self._growing |= {
            key for key, group in self._trace.groups.items() if len(group.members) == self._trace.size
        }

    def pattern(self, key: str) -> Strided:
        old = _pattern(self._trace.groups[key])
        if key in self._growing:
            return Strided(old.stride, old.size * self.ranks // self._trace.size)
        is_outside = self._growing and old.stride > self._stride
        return Strided(max(old.stride * self.ranks // self._trace.size, 1), old.size) if is_outside else old

    def size(self, kind: Kind) -> int:
        """Shards of weights get smaller, so the whole stays. What is gathered from every rank grows."""
        is_by_rank = kind.operation in ("gather", "scatter") or (
            kind.operation == "all_gather" and kind.group not in self._sharded
        )
        return (
            kind.size_bytes * self.ranks // self._trace.size
            if is_by_rank and kind.group in self._growing
            else kind.size_bytes
        )


def price_job(
    model: LatencyModel, profile: Profile, dp: int | None, ranks: int | None, title: str | None
) -> JobPrice:
    scaling, batches = _Scaling(profile, dp, ranks, title), defaultdict(list)
    for kind in profile.costs:
        batches[kind.site, kind.operation, scaling.pattern(kind.group), DTYPES.find(kind.dtype)].append(kind)
    sums: dict[tuple[Frame | None, str, int], tuple[Cost, list[float], set[str]]] = {}
    for (site, operation, pattern, dtype), kinds in batches.items():
        per_node, node = ranks_on_a_node(pattern, scaling.ranks, model._largest_node), model._largest_node
        sizes, calls = (
            list(map(scaling.size, kinds)),
            np.array([profile.costs[kind].calls for kind in kinds], float),
        )
        name = "send_recv" if operation in POINT_TO_POINT else operation
        found = model._estimate(
            name, sizes, pattern.size, node if per_node == pattern.size else per_node, dtype, node
        )
        cost, totals, bases = sums.setdefault((site, operation, pattern.size), (Cost(), [0.0] * 4, set()))
        for kind in kinds:
            cost.add(profile.costs[kind])
        for index, values in enumerate((sizes, found.seconds, found.low, found.high)):
            totals[index] += float(calls @ np.array(values, float))
        bases.update(found.basis.tolist())
    sites = []
    for (site, operation, count), (cost, totals, bases) in sums.items():
        size, time, low, high = (total / len(cost.ranks) for total in totals)
        recorded, calls_each = (
            None
            if cost.untimed or 2 * cost.overlapped >= cost.calls
            else cost.moving_seconds / len(cost.ranks),
            cost.calls / len(cost.ranks),
        )
        basis = max(bases, key=BASES.index)
        sites.append(
            SitePrice(site, operation, count, calls_each, round(size), recorded, time, low, high, basis)
        )
    time, low, high = (
        sum(totals[index] for _, totals, _ in sums.values()) / profile.trace.size for index in (1, 2, 3)
    )
    sites.sort(key=lambda each: -each.seconds)
    return JobPrice(profile.trace.size, scaling.ranks, time, low, high, sites, profile.notes)
