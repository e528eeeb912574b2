from pathlib import Path
from typing import Annotated

import typer

from shoal.cli._outputs import option

_DATA, _NODES, _STEPS, _FILES = "Measurements", "Topology", "Steps and plans", "Results"


def predict(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[OPERATION SIZE... | plan | check | TRACE_DIR] [KEY=VALUE]...",
            help="Such as `all_reduce 64MiB`, or a model's plan: tp=2 dp=4.",
        ),
    ] = None,
    ranks: Annotated[
        str | None,
        typer.Option("-n", "--ranks", metavar="A,B", help="Default: those measured.", show_default=False),
    ] = None,
    dtype: Annotated[
        str | None,
        typer.Option("-d", "--dtype", metavar="NAME", help="Default: 16 bits.", show_default=False),
    ] = None,
    table: Annotated[
        list[Path] | None,
        option(
            _DATA,
            "Shoal's JSON, an nccl-tests log or a table. May be repeated. Default: an example.",
            metavar="FILE",
        ),
    ] = None,
    system: Annotated[
        str | None,
        option(
            _DATA,
            "Of several backends, devices or versions, the one to use.",
            "--system",
            "--backend",
            metavar="WORDS",
        ),
    ] = None,
    mix: Annotated[bool, option(_DATA, "Pool them all instead.", "--mix")] = False,
    ranks_per_node: Annotated[int | None, option(_NODES, "Default: as measured, or up to 8.", min=1)] = None,
    nics_per_node: Annotated[
        int | None, option(_NODES, "Needed to go beyond one measured node.", min=1)
    ] = None,
    nic_gbps: Annotated[float | None, option(_NODES, "A NIC's speed in Gbit/s, such as 400.")] = None,
    model: Annotated[
        str | None,
        option(
            _STEPS, "A preset such as llama3-8b, or a Hugging Face config.json.", "--model", metavar="MODEL"
        ),
    ] = None,
    tflops: Annotated[float | None, option(_STEPS, "The TFLOP/s that a device really reaches.")] = None,
    memory: Annotated[str | None, option(_STEPS, "A device's memory, for plan.", metavar="SIZE")] = None,
    global_batch: Annotated[
        int | None,
        option(_STEPS, "Sequences in a step, for plan. Default: one a device.", min=1, max=1 << 40),
    ] = None,
    top: Annotated[int, option(_STEPS, "How many layouts plan shows. Default: 10.", min=1)] = 10,
    json: Annotated[Path | None, option(_FILES, "Save the answer.", metavar="FILE")] = None,
    html: Annotated[
        Path | None, option(_FILES, "Write a page with the answer and the model's curves.", metavar="FILE")
    ] = None,
) -> None:
    """Estimate a collective's time at any size and scale, a model's step, or a traced job.

    `plan` ranks a model's parallel layouts, and `check` lists a table's suspect rows and its hold-out error.
    """
    from shoal.cli._predict_run import Request, run

    run(
        Request(
            arguments or [],
            ranks,
            dtype,
            table or [],
            system,
            mix,
            ranks_per_node,
            nics_per_node,
            nic_gbps,
            model,
            tflops,
            memory,
            global_batch,
            top,
            json,
            html,
        )
    )
