from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from shoal._launch import Launch
from shoal._names import as_dict, is_on, quoted
from shoal.cli._outputs import PANEL, Baseline, Csv, Html, NcclPerf, Outputs, Tolerance, option
from shoal.errors import UsageError

if TYPE_CHECKING:
    from shoal.bench import Options, Run, Sweep

_RANKS, _SWEEP, _OTHER, _TIMING = (
    "Ranks and backends",
    "Sweeps, with nccl-tests' flags",
    "Configs and workloads",
    "Timing",
)


def _is_setting(argument: str) -> bool:
    return ("=" in argument and "/" not in argument.partition("=")[0]) or (
        argument.startswith("~") and "/" not in argument
    )


def _config_file(files: list[str], folder: Path | None, name: str | None) -> Path | None:
    from shoal.bench import find_config

    if len(files) + bool(folder or name) > 1:
        raise UsageError(
            f"name one config, as a file or by --config-path and --config-name; {quoted(files[-1])} is one too many"
        )
    if folder or name:
        return find_config(folder or Path(), name or "config")
    return Path(files[0]) if files else None


def _plan(
    config: Path | None,
    model: str | None,
    settings: list[str],
    sweep: "Sweep",
    pairs: bool,
    compute: bool,
    transfer: str | None,
    block: str | None,
    dispatch: str | None,
    options: "Options",
) -> "Run":
    from shoal.bench import (
        Sweep,
        plan_config,
        plan_experts,
        plan_replay,
        plan_sweep,
        plan_transfers,
        plan_workload,
    )

    kinds = {
        "a config or trace": config,
        "--model": model is not None,
        "a sweep's flags": sweep != Sweep() or pairs,
    }
    if transfer is not None:
        kinds |= {"a sweep's flags": False, "--pairs": pairs, "--transfer": True}
    elif block is not None:
        raise UsageError("--block needs --transfer")
    if dispatch is not None:
        kinds |= {"a sweep's flags": False, "--pairs": pairs, "--dispatch": True}
    if len(given := [kind for kind, value in kinds.items() if value]) > 1:
        raise UsageError(f"{' and '.join(given)} do not go together")
    if config and config.is_dir():
        if settings:
            raise UsageError(f"a trace takes no settings, such as {quoted(settings[0])}")
        return plan_replay(config, options, compute)
    if compute and model is None:
        raise UsageError("--compute needs --model or a trace; a config has add_mxm_compute")
    if config:
        return plan_config(config, settings, options)
    if model is not None:
        return plan_workload(model, as_dict(settings), options, compute)
    if dispatch is not None:
        return plan_experts(dispatch, as_dict(settings), sweep, options)
    if settings:
        raise UsageError(f"{quoted(settings[0])} needs a config, --model or --dispatch")
    if transfer is not None:
        return plan_transfers(transfer, block, sweep, options)
    return plan_sweep(sweep, options, pairs)


def bench(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[CONFIG.yaml | TRACE_DIR] [KEY=VALUE]...",
            help="A DLComm config and its overrides, a job's trace to replay, or a model's plan: tp=2 dp=4.",
        ),
    ] = None,
    ranks: Annotated[
        int | None, option(_RANKS, "Local ranks to start.", "-n", "--ranks", min=1, max=1 << 24)
    ] = None,
    ranks_per_node: Annotated[int | None, option(_RANKS, "Simulate nodes of this many ranks.", min=1)] = None,
    backend: Annotated[
        str | None, option(_RANKS, "Backends to compare. Default: shoal,gloo.", metavar="A,B")
    ] = None,
    framework: Annotated[str | None, option(_RANKS, "pytorch or jax.", metavar="NAME")] = None,
    device: Annotated[
        str | None, option(_RANKS, "cpu or gpu. Default: what the backend needs.", metavar="NAME")
    ] = None,
    dry_run: Annotated[
        bool, option(_RANKS, "Check and print the plan, without ranks or GPUs.", "--dry-run")
    ] = False,
    shrink: Annotated[bool, option(_RANKS, "Fit the run to this machine's CPU.", "--shrink")] = False,
    least: Annotated[
        str | None, option(_SWEEP, "The smallest size.", "-b", "--minbytes", metavar="SIZE")
    ] = None,
    most: Annotated[
        str | None, option(_SWEEP, "The largest size.", "-e", "--maxbytes", metavar="SIZE")
    ] = None,
    factor: Annotated[
        float | None, option(_SWEEP, "From one size to the next. Default: 2.", "-f", "--stepfactor")
    ] = None,
    step: Annotated[
        str | None, option(_SWEEP, "Add this in place of a factor.", "-i", "--stepbytes", metavar="SIZE")
    ] = None,
    collective: Annotated[
        str | None,
        option(
            _SWEEP,
            "all_reduce (default), all_gather, all_to_all_v, send_recv and others, or all.",
            "--collective",
            metavar="A,B",
        ),
    ] = None,
    op: Annotated[
        str | None, option(_SWEEP, "sum (default), prod, min, max, avg or all.", "-o", "--op", metavar="A,B")
    ] = None,
    dtype: Annotated[
        str | None,
        option(_SWEEP, "float32 (default), others or all.", "-d", "--datatype", "--dtype", metavar="A,B"),
    ] = None,
    root: Annotated[
        int, option(_SWEEP, "Of broadcast, reduce, gather and scatter.", "-r", "--root", min=0)
    ] = 0,
    gpus: Annotated[int, typer.Option("-g", "--ngpus", hidden=True)] = 1,
    pairs: Annotated[bool, option(_SWEEP, "Scan pairs of ranks for a slow link or rank.", "--pairs")] = False,
    transfer: Annotated[
        str | None, option(_SWEEP, "Sweep one-sided transfers: read, write or all.", metavar="A,B")
    ] = None,
    block: Annotated[
        str | None, option(_SWEEP, "Scatter a transfer in blocks of this size.", metavar="SIZE")
    ] = None,
    dispatch: Annotated[
        str | None,
        option(_OTHER, "Expert dispatch and combine, with routing uniform, skewed or all.", metavar="A,B"),
    ] = None,
    config_path: Annotated[
        Path | None, option(_OTHER, "The folder of a DLComm config.", metavar="DIR")
    ] = None,
    config_name: Annotated[str | None, option(_OTHER, "Its name. Default: config.", metavar="NAME")] = None,
    model: Annotated[
        str | None,
        option(
            _OTHER, "A preset such as llama3-8b, or a Hugging Face config.json.", "--model", metavar="MODEL"
        ),
    ] = None,
    compute: Annotated[
        bool, option(_OTHER, "Run the model's matmuls, or keep a trace's gaps.", "--compute")
    ] = False,
    iters: Annotated[
        int | None, option(_TIMING, "Timed calls. Default: as many as fit a second.", min=1, max=1_000_000)
    ] = None,
    warmup: Annotated[
        int | None,
        option(_TIMING, "Calls before those.", "-w", "--warmup", "--warmup_iters", min=0, max=1_000_000),
    ] = None,
    check: Annotated[
        str | None, option(_TIMING, "0 turns verification off.", "-c", "--check", metavar="0|1")
    ] = None,
    barrier: Annotated[
        bool | None, option(_TIMING, "Line the ranks up before every call.", "--barrier/--no-barrier")
    ] = None,
    timeout: Annotated[
        float,
        option(_TIMING, "Give a call up after this long. Default: 300.", min=0.1, max=1e6, metavar="SECONDS"),
    ] = 300.0,
    json: Annotated[Path | None, option(PANEL, "Save the results, after every task.", metavar="FILE")] = None,
    html: Html = None,
    csv: Csv = None,
    nccl_perf: NcclPerf = None,
    baseline: Baseline = None,
    tolerance: Tolerance = 10.0,
) -> None:
    """Measure backends as a job meets them, and check every result.

    By itself it sweeps all_reduce on shoal and gloo. Under torchrun, srun or mpiexec it uses the launched ranks.
    """
    from shoal.bench import Options, Sweep
    from shoal.cli._bench_run import errors_from_rank_0_first, run_and_report, show_plan

    launch = Launch.from_environment()
    # As in a batch script or an interactive allocation.
    is_alone = launch is not None and launch.size == 1 and backend != "mpi"
    launch = None if is_alone else launch
    with errors_from_rank_0_first(launch):
        if launch and ranks not in (None, launch.size):
            raise UsageError(
                f"-n {ranks} contradicts the launcher, which started {launch.size} ranks; iterations are --iters"
            )
        if gpus != 1:
            raise UsageError("-g must be 1, as each GPU has a rank of its own; use -n, or a launcher")
        if not timeout > 0:
            raise UsageError("--timeout must be a number")
        verify = (
            None if check is None else int(check[:9]) > 0 if check.isdecimal() else is_on(check, "--check")
        )
        options = Options(
            launch.size if launch else ranks,
            ranks_per_node,
            backend,
            framework,
            device,
            iters,
            warmup,
            verify,
            barrier,
            shrink,
        )
        settings = list(filter(_is_setting, arguments or []))
        config = _config_file(
            [name for name in arguments or [] if name not in settings], config_path, config_name
        )
        run = _plan(
            config,
            model,
            settings,
            Sweep(least, most, factor, step, collective, op, dtype, root),
            pairs,
            compute,
            transfer,
            block,
            dispatch,
            options,
        )
        run.timeout = timeout
        run.notes += ["the launcher started only one rank, so local ranks are used"] * is_alone
        outputs = Outputs(html, csv, nccl_perf, baseline or [], tolerance)
        inputs = [config] if config else [Path(model), Path(model, "config.json")] if model else []
        if dry_run:
            show_plan(run, launch, json, outputs, inputs, is_local=ranks is not None and not launch)
        else:
            run_and_report(run, launch, json, outputs, inputs)
