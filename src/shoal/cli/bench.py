from typing import Annotated

import typer
from rich.console import Console

from shoal.errors import ShoalError, UsageError
from shoal.settings import Launch


def bench(
    ranks: Annotated[
        int | None, typer.Option("-n", "--ranks", min=2, help="Local ranks to start.", show_default="2")
    ] = None,
    backend: Annotated[str, typer.Option(help="Backends to compare, separated by commas.")] = "shoal,gloo",
) -> None:
    """Time all_reduce from 8 B to 128 MiB on each backend, and check every result.

    Under a launcher such as torchrun it measures the launched ranks.
    """
    from shoal.bench._launch import check_backends, run_as_launched, run_locally
    from shoal.comm._rendezvous import usable_settings
    from shoal.report._terminal import sweep_table

    backends = list(dict.fromkeys(name.strip().lower() for name in backend.split(",")))
    check_backends(backends)
    usable_settings()
    launch = Launch.from_environment()
    if launch and launch.size > 1:
        if ranks not in (None, launch.size):
            raise UsageError(f"-n {ranks} contradicts the launcher, which started {launch.size} ranks")
        ranks = launch.size
        try:
            measurements = run_as_launched(launch, backends)
        except ShoalError:
            raise
        except RuntimeError as error:  # another backend's
            raise ShoalError(f"rank {launch.rank}: {error}") from None
    else:
        ranks = ranks or 2
        with Console(stderr=True).status(f"Measuring {' and '.join(backends)} on {ranks} local ranks"):
            measurements = run_locally(ranks, backends)
    if not launch or launch.rank == 0:
        table = sweep_table(measurements, ranks)
        console = Console()
        console.width = max(console.width, 30 + 36 * len(backends))  # never cut a figure short
        console.print(table)
    if wrong := sorted({name for row in measurements for name in row.wrong}):
        raise ShoalError(f"wrong results from {' and '.join(wrong)}")
