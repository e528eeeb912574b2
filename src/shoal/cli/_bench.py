"""`shoal bench`, which has a subcommand for each kind of benchmark in the table `KINDS`.

A subcommand's options are the parameters of the kind's `plan` function, the fields of `Options`, and the keyword
parameters of `_plan_and_run`. A subcommand is built only when it is needed, so that other commands start quickly.
"""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperGroup

from shoal._launch import Launch
from shoal.bench import KINDS, planner
from shoal.cli._bench_short_form import expand_short_form
from shoal.cli._outputs import RESULTS_PANEL, Baseline, Csv, Html, NcclPerf, Outputs, Tolerance, option
from shoal.errors import UsageError

if TYPE_CHECKING:
    from shoal.bench import Options, Run

_SECONDS_FOR_RANK_0 = 20  # how long the other ranks wait for rank 0 to print a usage error
_HELP = """Measure backends through PyTorch or JAX, as a job uses them, and verify every result.

Plain `shoal bench` is short for `shoal bench sweep`, and takes the same options.
Under torchrun, srun or mpiexec, a benchmark runs on the launched ranks.
"""


@contextmanager
def _errors_from_rank_0_first() -> Iterator[None]:
    """All ranks find the same mistake, and a launcher ends the job at the first exit. So rank 0 goes first."""
    try:
        yield
    except UsageError:
        if (launch := Launch.from_environment()) and launch.rank:
            time.sleep(_SECONDS_FOR_RANK_0)
        raise


def _plan_and_run(
    plan: Callable[["Options"], "Run"],
    options: "Options",
    *,
    gpus: Annotated[int, typer.Option("-g", "--ngpus", hidden=True)] = 1,
    dry_run: Annotated[bool, option("--dry-run", None, "Only check and print the plan.")] = False,
    json: Annotated[
        Path | None, option("--json", "FILE", "Save the results after every task.", RESULTS_PANEL)
    ] = None,
    html: Html = None,
    csv: Csv = None,
    nccl_perf: NcclPerf = None,
    baseline: Baseline = None,
    tolerance: Tolerance = 10.0,
) -> None:
    from shoal.cli._bench_run import run_and_report, show_plan

    launch = Launch.from_environment()
    # A batch script or an interactive allocation looks like a job of one rank.
    is_alone = launch is not None and launch.size == 1 and options.backend != "mpi"
    launch = None if is_alone else launch
    if launch and options.ranks not in (None, launch.size):
        raise UsageError(
            f"-n {options.ranks} contradicts the launcher, which started {launch.size} ranks; "
            "iterations are --iters"
        )
    if gpus != 1:
        raise UsageError("-g must be 1, as each GPU has a rank of its own; use -n, or a launcher")
    if math.isnan(options.timeout):
        raise UsageError("--timeout must be a number")
    run = plan(replace(options, ranks=launch.size) if launch else options)
    run.timeout = options.timeout
    if is_alone:
        run.notes.append("the launcher started only one rank, so local ranks are used")
    outputs = Outputs(html, csv, nccl_perf, baseline or [], tolerance, json)
    if dry_run:
        show_plan(run, launch, outputs, is_local=options.ranks is not None and not launch)
    else:
        run_and_report(run, launch, outputs)


def _subcommand(kind: str, label: str) -> Any:
    from shoal.bench import Options

    def parameters_of(function: Callable[..., Any], skipped: int) -> dict[str, Parameter]:
        listed = list(signature(function).parameters.values())[skipped:]
        return {each.name: each.replace(kind=Parameter.KEYWORD_ONLY) for each in listed}

    plan = planner(kind)
    own, shared = parameters_of(plan, skipped=1), parameters_of(Options, skipped=1)
    parameters = own | shared | parameters_of(_plan_and_run, skipped=2)

    def callback(**values: Any) -> None:
        bound_plan = partial(plan, **{name: values.pop(name) for name in own})
        options = Options(label, **{name: values.pop(name) for name in shared})
        with _errors_from_rank_0_first():
            _plan_and_run(bound_plan, options, **values)

    # Typer reads a command's options from the signature of its function.
    callback.__signature__ = Signature(list(parameters.values()))  # type: ignore[attr-defined]
    app = typer.Typer(add_completion=False)
    app.command(kind, help=plan.__doc__)(callback)
    command: Any = typer.main.get_command(app)
    for parameter in command.params:
        parameter.hidden |= parameter.name in KINDS[kind]
    return command


class _BenchGroup(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        with _errors_from_rank_0_first():
            args, kind_flag = expand_short_form(args)
        for kind in args[:1] if args[0] in KINDS else KINDS:
            self.add_command(_subcommand(kind, kind_flag or f"bench {kind}"))
        return super().parse_args(ctx, args)


bench = typer.Typer(name="bench", cls=_BenchGroup, help=_HELP, subcommand_metavar="[KIND] [ARGS]...")
