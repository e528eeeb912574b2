from collections.abc import Sequence
from typing import TYPE_CHECKING

from rich import box
from rich.table import Table

from shoal.ops import bus_bandwidth
from shoal.units import format_seconds, format_size

if TYPE_CHECKING:
    from shoal.bench._sweep import Measurement


def sweep_table(measurements: Sequence["Measurement"], ranks: int) -> Table:
    """Each speed-up is of the first backend over another."""
    first, *others = backends = list(measurements[0].seconds)
    table = Table(
        title=f"all_reduce, float32, {ranks} ranks (median per call)",
        box=box.SIMPLE_HEAD,
        title_justify="left",
    )
    headers = [f"{name}\n{column}" for name in backends for column in ("latency", "bus GB/s")]
    for header in ("size", *headers, *(f"{first}\nvs {name}" for name in others), "result"):
        table.add_column(header, justify="right", no_wrap=True)
    for row in measurements:
        cells = [format_size(row.nbytes)]
        for seconds in row.seconds.values():
            bandwidth = bus_bandwidth("all_reduce", row.nbytes, ranks, seconds)
            cells += [format_seconds(seconds), f"{bandwidth / 1e9:.3f}"]
        cells += [f"{row.seconds[name] / row.seconds[first]:.3g}x" for name in others]
        table.add_row(*cells, f"[red]WRONG: {', '.join(row.wrong)}" if row.wrong else "correct")
    return table
