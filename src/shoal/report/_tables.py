"""Results as tables of plain text, for the terminal and the page alike."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from shoal.ops import REDUCING
from shoal.results import GOOD, Comparison, Measurement, Results, Scan, Step, Timing, describe
from shoal.units import format_ranks, format_seconds, format_size

_MAX_PATHS = 12
_MAX_PROBLEMS = 20


@dataclass
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]
    text_columns: int = 0  # the first ones, which align left
    footer: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        """Columns with nothing in them are dropped."""
        kept = [index for index in range(len(self.header)) if any(row[index] for row in self.rows)]
        self.text_columns = sum(index < self.text_columns for index in kept)
        self.header = [self.header[index] for index in kept]
        self.rows = [[row[index] for index in kept] for row in self.rows]


def seconds(value: float | None) -> str:
    return "" if value is None else format_seconds(value)


def _rate(value: float | None) -> str:
    return "" if value is None else f"{value / 1e9:.{3 if value < 1e10 else 2}f}"


def _status(row: Measurement | Step | Scan) -> str:
    return row.status if row.status in GOOD else row.status.upper()


def _straggler(timing: Timing | None) -> str:
    """Only a rank that was the slowest in most rounds is named."""
    if not timing:
        return ""
    return (
        f"{timing.straggler_rank} ({timing.straggler_rounds}/{timing.rounds})"
        if 2 * timing.straggler_rounds > timing.rounds
        else "varies"
    )


def _spread(timing: Timing | None) -> list[str]:
    return [seconds(timing.p99_seconds), f"{timing.spread:.0%}"] if timing else ["", ""]


def group_label(row: Measurement) -> str:
    ranks = (
        f"{row.groups} x {row.ranks} ranks" if row.groups > 1 else f"{row.ranks} rank{'s' * (row.ranks > 1)}"
    )
    layout = row.layout if row.layout != row.task else ""
    return f"{ranks} {layout}".strip() + (f" on {row.nodes} nodes" if (row.nodes or 0) > 1 else "")


def operation_label(row: Measurement) -> str:
    return (
        f"{row.operation} ({row.reduction})"
        if row.operation in REDUCING and row.reduction not in ("", "sum")
        else row.operation
    )


_LABELS: dict[str, Callable[[Measurement], str]] = {
    "task": lambda row: row.task,
    "operation": operation_label,
    "dtype": lambda row: "" if row.operation == "barrier" else row.dtype,
    "group": group_label,
}


def _turns(rows: Sequence[Measurement]) -> list[list[Measurement]]:
    """The backends of one task follow each other."""
    turns: list[list[Measurement]] = []
    for row in rows:
        same = turns and (turns[-1][0].task, turns[-1][0].size_bytes, _series(turns[-1][0])) == (
            row.task,
            row.size_bytes,
            _series(row),
        )
        if same and all(row.backend != other.backend for other in turns[-1]):
            turns[-1].append(row)
        else:
            turns.append([row])
    return turns


def _series(row: Measurement) -> tuple[object, ...]:
    return row.operation, row.reduction, row.dtype, row.ranks, row.groups, row.layout


def _measurement_table(rows: Sequence[Measurement], detailed: bool) -> Table:
    turns = _turns(rows)
    labels = {name: [label(turn[0]) for turn in turns] for name, label in _LABELS.items()}
    constant = {name: texts[0] for name, texts in labels.items() if len(set(texts)) == 1}
    varying = [name for name in labels if name not in constant]
    shows_algorithms = detailed or any(row.variant for row in rows)
    cells = []
    for index, turn in enumerate(turns):
        first = turn[0]
        for row in turn:
            lead = [labels[name][index] for name in varying]
            lead.append(format_size(row.size_bytes) if row.operation != "barrier" else "")
            comparable = row is not first and {row.status, first.status} <= set(GOOD)
            ratio = (
                f"{row.time_seconds / first.time_seconds:.3g}x"
                if comparable and row.time_seconds and first.time_seconds
                else ""
            )
            cells.append(
                [
                    *(lead if row is first else [""] * len(lead)),
                    row.backend,
                    row.algorithm if shows_algorithms else "",
                    seconds(row.timing.min_seconds if row.timing else None),
                    seconds(row.time_seconds),
                    *_spread(row.timing),
                    seconds(row.in_place_seconds),
                    seconds(row.host_copy_seconds),
                    _rate(row.algorithm_bytes_per_second),
                    _rate(row.bus_bytes_per_second),
                    _straggler(row.timing),
                    ratio,
                    _status(row),
                ]
            )
    middle = "median" if any(row.timing for row in rows) else "time"
    header = [
        *varying,
        "size",
        "backend",
        "algorithm",
        "min",
        middle,
        "p99",
        "spread",
        "in place",
        "host\ncopy",
    ]
    header += ["alg\nGB/s", "bus\nGB/s", "slowest\nrank", f"{rows[0].backend}'s\nspeed-up", "result"]
    return Table(", ".join(filter(None, constant.values())), header, cells, len(varying))


def measurement_tables(results: Results, detailed: bool = False) -> Iterator[Table]:
    """A table for each series of sizes, and one for all the rest."""
    by_series = defaultdict(list)
    for row in results.measurements:
        by_series[None if row.task else _series(row)].append(row)
    loose = by_series.pop(None, [])
    for rows in by_series.values():
        if len({row.size_bytes for row in rows}) > 1:
            yield _measurement_table(rows, detailed)
        else:
            loose += rows
    if loose:
        yield _measurement_table(loose, detailed)


def step_table(step: Step) -> Table:
    rows = [
        [
            *(cost.group, str(cost.ranks), str(cost.calls), format_size(cost.size_bytes)),
            *(seconds(cost.alone_seconds), seconds(cost.serial_seconds), seconds(cost.exposed_seconds)),
            "" if cost.hidden_share is None else f"{cost.hidden_share:.0%}",
        ]
        for cost in step.groups
    ]
    footer = []
    if timing := step.timing:
        footer.append(
            f"{'time' if step.is_replay else 'step'}: median {seconds(step.time_seconds)}, min "
            f"{seconds(timing.min_seconds)}, "
            f"p99 {seconds(timing.p99_seconds)}, spread {timing.spread:.0%}, slowest rank {_straggler(timing)}"
        )
    if step.compute_alone_seconds is not None:
        footer.append(
            f"compute: {seconds(step.compute_alone_seconds)} alone, "
            f"{seconds(step.compute_in_step_seconds)} in the step"
        )
    elif step.compute_in_step_seconds is not None:
        footer.append(f"the job's gaps: {seconds(step.compute_in_step_seconds)}")
    header = ["group", "ranks", "calls", "size", "alone", "in series", "exposed", "hidden by\ncompute"]
    return Table(f"{describe(step)[0].upper()}{describe(step)[1:]}: {_status(step)}", header, rows, 1, footer)


def scan_table(scan: Scan) -> Table:
    rows = [
        [f"rank {suspect.rank} ({suspect.host})", "", f"{suspect.slowdown:.3g}x"]
        for suspect in scan.slow_ranks
    ]
    rows += [
        [f"the link between {format_ranks(link.ranks)}", seconds(link.time_seconds), f"{link.slowdown:.3g}x"]
        for link in scan.slow_links
    ]
    usual = {"within a node": scan.within_node_seconds, "across nodes": scan.across_nodes_seconds}
    footer = [
        f"a usual link {kind}: {seconds(time)} one way, {_rate(scan.size_bytes / time)} GB/s"
        for kind, time in usual.items()
        if time
    ]
    if scan.pairs and not rows:
        footer.append("no slow rank or link")
    title = f"{scan.pairs} pairs of {scan.ranks} ranks, {format_size(scan.size_bytes)}, on {scan.backend}"
    return Table(f"{title}: {_status(scan)}", ["slow", "one way", "slower by"], rows, 1, footer)


def all_tables(results: Results, detailed: bool = False) -> Iterator[Table]:
    yield from measurement_tables(results, detailed)
    yield from map(step_table, results.steps)
    yield from map(scan_table, results.scans)
    yield from path_tables(results, detailed)


def path_tables(results: Results, detailed: bool) -> Iterator[Table]:
    if not (paths := results.environment.paths):
        return
    rows = [
        [
            *(
                f"rank {path.rank}",
                path.source,
                path.destination,
                "" if path.alive or path.source == "tcp" else "dead",
            ),
            *(format_size(path.sent_bytes), seconds(path.delay_seconds), str(path.resent_packets)),
        ]
        for path in paths[: None if detailed else _MAX_PATHS]
    ]
    sent, resent = sum(path.sent_bytes for path in paths), sum(path.resent_packets for path in paths)
    footer = [
        f"{len(paths)} paths, the most troubled first: {format_size(sent)} sent, {resent} packets resent"
    ]
    yield Table("Paths of the spray link", ["", "from", "to", "", "sent", "delay", "resent"], rows, 4, footer)


def comparison_table(comparison: Comparison) -> Table:
    rows = [
        [
            *(found.what, seconds(found.baseline_seconds), seconds(found.seconds) or "no good result"),
            f"{found.seconds / found.baseline_seconds - 1:.0%}" if found.seconds else "",
            f"{found.allowed:.0%}",
        ]
        for found in comparison.regressions
    ]
    unmatched = {
        "are not in the baseline": comparison.only_here,
        "of the baseline's were not measured": comparison.only_in_baseline,
    }
    footer = [f"{count} {what}" for what, count in unmatched.items() if count]
    footer += [f"compared although {difference}" for difference in comparison.differences]
    title = (
        f"Against the baseline: {len(rows) or 'none'} of {comparison.compared} slower than its noise allows"
    )
    return Table(title, ["regression", "baseline", "now", "slower by", "allowed"], rows, 1, footer)


def _at_most(lines: list[str]) -> list[str]:
    more = len(lines) - _MAX_PROBLEMS
    return lines[:_MAX_PROBLEMS] + [f"and {more} more"] * (more > 0)


def problems(results: Results) -> list[str]:
    """Those with one cause are told once."""
    by_cause = defaultdict(list)
    for row in results.outcomes():
        if row.status not in GOOD:
            by_cause[row.status, row.detail].append(
                f"the scan on {row.backend}" if isinstance(row, Scan) else describe(row)
            )
    return _at_most(
        [
            f"{status.upper()}: {whats[0]}{f' (and {len(whats) - 1} more)' if whats[1:] else ''}: {detail}"
            for (status, detail), whats in by_cause.items()
        ]
    )


def setup_line(results: Results) -> str:
    totals = defaultdict(float, results.environment.setup_seconds)
    for row in results.measurements:
        for name, value in row.setup_seconds.items():
            totals[name] += value
    parts: Iterable[str] = (f"{name} {seconds(value)}" for name, value in totals.items())
    return f"set-up, not in the times above: {', '.join(parts)}" if totals else ""


def environment_facts(results: Results) -> dict[str, str]:
    environment = results.environment
    hosts = ", ".join(environment.hosts[:8]) + (
        f" and {len(environment.hosts) - 8} more" if environment.hosts[8:] else ""
    )
    facts = {
        "started": environment.started,
        "command": " ".join(environment.command),
        "hosts": hosts,
        "devices": ", ".join(environment.devices),
        "versions": ", ".join(f"{name} {number}" for name, number in environment.versions.items()),
        "variables": " ".join(f"{name}={value}" for name, value in environment.variables.items()),
    }
    return {name: text for name, text in facts.items() if text}
