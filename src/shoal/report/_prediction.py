"""What the latency model says, as tables."""

from collections.abc import Sequence

from shoal.ops import bus_bandwidth
from shoal.predict import Answer, HoldOut, Normality, Ranking, StepPrice, Suspect
from shoal.report._tables import Table, seconds
from shoal.results import describe
from shoal.units import format_size

_MAX_ROWS = 200


def interval(low: float, high: float) -> str:
    return f"{seconds(low)} to {seconds(high)}"


def _and_more(rows: Sequence[object]) -> list[str]:
    return [f"and {len(rows) - _MAX_ROWS} more"] * (len(rows) > _MAX_ROWS)


def answers_table(system: str, answers: Sequence[Answer]) -> Table:
    rows = [
        [
            each.operation,
            each.basis,
            str(each.ranks),
            format_size(each.size_bytes),
            seconds(each.seconds),
            interval(each.low_seconds, each.high_seconds),
            f"{bus_bandwidth(each.operation, each.size_bytes, each.ranks, each.seconds) / 1e9:.3g}"
            if each.seconds and each.size_bytes
            else "",
        ]
        for each in answers
    ]
    return Table(
        f"Estimates for {system}",
        ["operation", "basis", "ranks", "size", "time", "80% interval", "bus\nGB/s"],
        rows,
        2,
    )


def step_price_table(system: str, step: StepPrice) -> Table:
    rows = [
        [
            *(
                each.group,
                each.basis,
                str(each.ranks),
                str(each.nodes),
                str(each.calls),
                format_size(each.size_bytes),
            ),
            *(seconds(each.alone_seconds), seconds(each.exposed_seconds)),
        ]
        for each in step.groups
    ]
    footer = [f"compute: {seconds(step.compute_seconds)}"] * bool(step.compute_seconds)
    if step.bubble_seconds > 0:
        footer.append(
            f"pipeline bubble: {seconds(step.bubble_seconds)}, {step.bubble_seconds / step.seconds:.0%} of the step"
        )
    what = "step" if step.compute_seconds else "step, without compute (add --tflops)"
    footer.append(
        f"{what}: {seconds(step.seconds)}, 80% interval {interval(step.low_seconds, step.high_seconds)}"
    )
    header = ["group", "basis", "ranks", "nodes", "calls", "size", "alone", "exposed"]
    return Table(f"A step of {step.workload} on {step.ranks} ranks, with {system}", header, rows, 2, footer)


def ranking_table(system: str, ranking: Ranking) -> Table:
    rows = [
        [
            each.settings,
            seconds(each.step.seconds),
            interval(each.step.low_seconds, each.step.high_seconds),
            f"{each.tokens_per_second:,.0f}",
            f"{each.step.compute_seconds / each.step.seconds:.0%}",
            f"{each.step.bubble_seconds / each.step.seconds:.0%}",
            format_size(each.memory_bytes),
        ]
        for each in ranking.best
    ]
    title = f"{ranking.model} on {ranking.devices} devices, {ranking.global_batch} sequences a step, with {system}"
    footer = [
        f"the best {len(rows)} of the {ranking.fitting} layouts that fit; "
        f"{ranking.valid - ranking.fitting} more do not"
    ]
    return Table(
        title, ["layout", "step", "80% interval", "tokens/s", "compute", "bubble", "memory"], rows, 1, footer
    )


def suspects_table(system: str, points: int, suspects: Sequence[Suspect]) -> Table:
    rows = [
        [
            *(
                point.place,
                point.operation,
                point.dtype,
                why,
                str(point.ranks),
                format_size(point.size_bytes),
            ),
            *(seconds(point.seconds), seconds(expected)),
        ]
        for point, expected, why in (
            (each.point, each.expected_seconds, each.why) for each in suspects[:_MAX_ROWS]
        )
    ]
    title = (
        f"{system}: {len(suspects) or 'none'} of {points} rows {'is' if len(suspects) < 2 else 'are'} suspect"
    )
    return Table(
        title,
        ["row", "operation", "dtype", "why", "ranks", "size", "time", "beside"],
        rows,
        4,
        _and_more(suspects),
    )


def hold_out_table(trials: Sequence[HoldOut]) -> Table:
    rows = [
        [
            each.held_out,
            str(each.rows),
            f"{each.median_error:.1%}",
            f"{each.p90_error:.1%}",
            f"{each.in_interval:.0%}",
        ]
        for each in trials
    ]
    header = ["held out", "rows", "median\nerror", "p90\nerror", "in the 80%\ninterval"]
    return Table(
        "The model on rows that it has not seen",
        header,
        rows,
        1,
        ["there are too few rows to hold any out"] * (not rows),
    )


def normality_table(normality: Normality) -> Table:
    worst_first = sorted(normality.unusual, key=lambda each: -each.ratio)
    rows = [
        [
            describe(each.row),
            "SLOW" if each.ratio > 1 else "fast",
            each.estimate.basis,
            seconds(each.row.time_seconds),
            interval(each.estimate.low, each.estimate.high),
            f"{each.ratio:.3g}x",
        ]
        for each in worst_first[:_MAX_ROWS]
    ]
    footer = _and_more(worst_first) + ["about one in five lies outside by chance"] * bool(rows)
    footer += [f"{count} not judged: {why}" for why, count in list(normality.unjudged.items())[:5]]
    outside = f"{len(worst_first) or 'None'} of {normality.judged} outside the 80% interval"
    title = f"Is it normal for {normality.system}? {outside}"
    return Table(
        title, ["measurement", "", "basis", "time", "80% interval", "of the\nestimate"], rows, 3, footer
    )
