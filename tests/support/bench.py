"""Runs the `shoal` command in a fork of this process, which spares it the import of torch."""

import json
import os
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest
import yaml

import shoal.bench._launch
import shoal.cli._bench_run
from shoal.bench import KINDS, planner
from shoal.cli import main
from support.ranks import FORK

SHARED = Path(__file__).parents[3] / "shared/data"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="needs other projects' sample files")
COLLECTIVES = ["allreduce", "reduce", "broadcast", "allgather", "gather", "scatter", "reducescatter"]
COLLECTIVES += ["alltoall", "alltoallsingle", "barrier"]
for kind in KINDS:
    planner(kind)  # The forks then need not import it.


@dataclass
class Result:
    code: int
    out: str
    err: str


def _main(arguments, before, environment, files):
    for number, file in enumerate(files, 1):
        os.dup2(file.fileno(), number)
    sys.stdout, sys.stderr = (os.fdopen(number, "w", buffering=1, encoding="utf-8") for number in (1, 2))
    os.environ.update(environment)
    sys.argv = ["shoal", *map(str, arguments)]
    if before:
        before()
    main()


def shoal_together(arguments, environments, before=None, timeout=120):
    """`before` runs first in each process, and what it patches reaches the ranks."""
    files = [(tempfile.TemporaryFile("w+"), tempfile.TemporaryFile("w+")) for _ in environments]  # noqa: SIM115
    processes = [
        FORK.Process(target=_main, args=(arguments, before, *own))
        for own in zip(environments, files, strict=True)
    ]
    try:
        for process in processes:
            process.start()
        for process in processes:
            process.join(timeout)
            assert process.exitcode is not None, "it hangs"
    finally:
        for process in processes:
            process.kill()
            process.join()
    results = []
    for process, (out, err) in zip(processes, files, strict=True):
        with out, err:
            out.seek(0)
            err.seek(0)
            results.append(Result(process.exitcode, out.read(), err.read()))
        assert "Traceback" not in results[-1].err, results[-1].err
    return results


def shoal(*arguments, before=None, timeout=120, **environment):
    return shoal_together(arguments, [environment], before, timeout)[0]


def bench(*arguments, code=0, **options):
    """Runs `shoal bench`, and returns the results that it has saved."""
    with tempfile.TemporaryDirectory() as folder:
        result = shoal("bench", *arguments, "--json", path := Path(folder, "results.json"), **options)
        assert result.code == code, result
        return json.loads(path.read_text())


def refusal(*arguments, **options):
    result = shoal(*arguments, **options)
    assert result.code == 2, result
    return result.err


def task(collective="allreduce", group="flatview", nodes=2, ids=(0, 1), dtype="float32", size="4KB", **more):
    return {
        "comm_group": group,
        "num_compute_nodes": nodes,
        "num_devices_per_node": len(ids),
        "device_ids_per_node": list(ids),
        "verify_correctness": True,
        "collective": {
            "collective_name": collective,
            "collective_op": "sum",
            "scale_up_algorithm": "default",
            "scale_out_algorithm": None,
            "iterations": 3,
            "payload": {"dtype": dtype, "count": None, "buffer_size": size},
        }
        | more,
    }


def write_config(folder, tasks, name="config.yaml", **top):
    settings = {
        "framework": "pytorch",
        "ccl_backend": "shoal",
        "extended_logging": False,
        "barrier": True,
        "device_type": "cpu",
        "memory_source": "host",
        "order_of_run": list(tasks),
    }
    (path := folder / name).write_text(yaml.safe_dump(settings | top | tasks, sort_keys=False))
    return path
