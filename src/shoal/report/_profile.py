"""A traced job's communication, as tables and a chart."""

import os
from collections.abc import Iterator, Mapping
from html import escape

from shoal.predict import JobPrice
from shoal.report._charts import COLOURS, Figure, axis_of, figure_of
from shoal.report._prediction import interval
from shoal.report._tables import Table, seconds
from shoal.trace import ONE_OFFS, Cost, Frame, Group, Kind, Profile
from shoal.units import format_ranks, format_size

_MAX_ROWS, _MAX_RANKS = 15, 8


def _site(site: Frame | None) -> str:
    return f"{os.path.basename(site[0])}:{site[1]}" if site else "(no line of yours)"


def _group(group: Group) -> str:
    members = (
        format_ranks(group.members)
        if len(group.members) <= 8
        else f"{len(group.members)} ranks from {group.members[0]}"
    )
    return f"{group.title} ({members})"


def _size_range(kind: Kind) -> tuple[str]:
    """Each is 16 times as wide as the one before."""
    return (f"up to {format_size(1 << 10 + 4 * max(((kind.size_bytes - 1).bit_length() - 7) // 4, 0))}",)


def _more(count: int, most: int) -> list[str]:
    return [f"and {count - most} more"] * (count > most)


def _cost_table(title: str, header: list[str], costs: Mapping[tuple[str, ...], Cost]) -> Table:
    total, rows = sum(cost.seconds for cost in costs.values()), []
    for names, cost in sorted(costs.items(), key=lambda item: (-item[1].seconds, -item[1].size_bytes))[
        :_MAX_ROWS
    ]:
        ranks, times = len(cost.ranks), (cost.seconds, cost.waiting_seconds, cost.moving_seconds)
        timed = (
            [*(seconds(time / ranks) for time in times), f"{cost.seconds / total:.0%}"]
            if cost.seconds
            else [""] * 4
        )
        rows.append([*names, f"{cost.calls / ranks:.6g}", format_size(cost.size_bytes // ranks), *timed])
    columns = [*header, "calls", "size", "time", "waiting\nfor a rank", "moving\ndata", "share"]
    return Table(title, columns, rows, len(header), _more(len(costs), _MAX_ROWS))


def summary_lines(profile: Profile) -> Iterator[str]:
    (total,), ranks = profile.by(lambda _: None).values(), profile.trace.size
    backends = ", ".join(sorted({profile.trace.groups[kind.group].server for kind in profile.costs}))
    yield f"{ranks} ranks on {backends}, {seconds(profile.seconds)} from the first call to the last."
    if total.seconds:
        yield (
            f"A rank's timed calls took {seconds(total.seconds / len(total.ranks))}: "
            f"{total.waiting_seconds / total.seconds:.0%} "
            f"waiting for a late rank, {total.moving_seconds / total.seconds:.0%} moving data."
        )
    late = profile.habitually_late
    for each in late[:_MAX_RANKS]:
        yield (
            f"Rank {each.rank} ({each.host}) is habitually late: in {each.times_late} of {each.calls} calls, "
            f"by {seconds(each.delay_seconds)} in all."
        )
    if rest := [each.rank for each in late[_MAX_RANKS:]]:
        yield f"Also late: {format_ranks(rest)}."
    if not late:
        yield "No rank is habitually late."
    yield from (f"Note: {note}" for note in profile.notes)


def profile_tables(profile: Profile) -> Iterator[Table]:
    groups = profile.trace.groups
    by_site = profile.by(lambda kind: (_site(kind.site), kind.operation))
    yield _cost_table("By call site, for one rank", ["site", "operation"], dict(by_site.items()))
    by_group = profile.by(lambda kind: kind.group)
    names = [_group(groups[key]) for key in by_group]
    # A job may make a group anew, under the same name.
    unique = [
        (name + f" #{names[:index].count(name) + 1}" * (name in names[:index]),)
        for index, name in enumerate(names)
    ]
    yield _cost_table("By group", ["group"], dict(zip(unique, by_group.values(), strict=True)))
    yield _cost_table("By size", ["size"], dict(profile.by(_size_range).items()))
    rows = [
        [
            f"rank {each.rank}",
            each.host,
            f"{each.times_late} of {each.calls}",
            seconds(each.delay_seconds),
            seconds(each.usual_delay_seconds),
        ]
        for each in profile.lateness[:_MAX_RANKS]
    ]
    header = ["", "host", "late in", "its own delay,\nin all", f"without the\n{ONE_OFFS} longest"]
    yield Table("Who keeps the others waiting", header, rows, 2, _more(len(profile.lateness), _MAX_RANKS))


def site_bars(profile: Profile) -> Figure | None:
    by_site = profile.by(lambda kind: f"{_site(kind.site)} {kind.operation}")
    timed = sorted((item for item in by_site.items() if item[1].seconds), key=lambda item: -item[1].seconds)[
        :_MAX_ROWS
    ]
    traces = [
        {
            "type": "bar",
            "orientation": "h",
            "name": name,
            "y": [escape(site, quote=False) for site, _ in timed],
            "x": [getattr(cost, part) / len(cost.ranks) for _, cost in timed],
            "marker": {"color": colour},
        }
        for name, part, colour in (
            ("moving data", "moving_seconds", COLOURS[0]),
            ("waiting for a rank", "waiting_seconds", COLOURS[1]),
        )
    ]
    axes = {"xaxis": axis_of("seconds"), "yaxis": axis_of("", autorange="reversed", type="category")}
    return (
        figure_of("A rank's time by call site", traces, 160 + 28 * len(timed), barmode="stack", **axes)
        if timed
        else None
    )


def job_price_table(system: str, price: JobPrice) -> Table:
    rows = [
        [
            *(
                _site(each.site),
                each.operation,
                each.basis,
                str(each.ranks),
                f"{each.calls:.6g}",
                format_size(each.size_bytes),
            ),
            *(
                seconds(each.recorded_seconds),
                seconds(each.seconds),
                interval(each.low_seconds, each.high_seconds),
            ),
        ]
        for each in price.sites[:_MAX_ROWS]
    ]
    footer = _more(len(price.sites), _MAX_ROWS) + [f"Note: {note}" for note in price.notes]
    footer.append(
        f"moving data, for one rank: {seconds(price.seconds)}, 80% interval "
        f"{interval(price.low_seconds, price.high_seconds)}"
    )
    header = [
        "site",
        "operation",
        "basis",
        "ranks",
        "calls",
        "size",
        f"recorded,\non {price.recorded_ranks} ranks",
        "predicted",
        "80% interval",
    ]
    return Table(
        f"The job on {price.ranks} rank{'s' * (price.ranks > 1)}, with {system}", header, rows, 3, footer
    )
