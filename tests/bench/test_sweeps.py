import re
import time
from importlib.util import find_spec

import pytest
import torch
import torch.distributed as dist

from shoal.bench._options import Options
from shoal.bench._placement import OnNodes, Topology
from shoal.bench.kinds.pairs import _measure as pairs
from shoal.bench.kinds.sweep._plan import plan
from shoal.bench.ranks import _buffers
from shoal.bench.ranks._call_measurer import time_copy_from_host
from shoal.bench.ranks._context import device_choice
from shoal.ops import OPERATIONS
from support.bench import bench, refusal, shoal, task, write_config


def test_by_itself_it_compares_shoal_with_real_gloo():
    result = shoal("bench", "-b", "1M", "-e", "1M", "-g", 1, SHOAL_REPLACE="gloo", SHOAL_DEBUG="1")
    assert result.code == 0, result
    assert re.search(r"1 MiB +shoal .* correct\n +gloo .*\dx +correct", result.out)
    assert len(re.findall(r'shoal: rank 0, group "(?!bench-control)', result.err)) == 2, (
        "the world, and one for shoal"
    )


def test_every_operation_runs_on_both_backends_with_an_odd_root():
    rows = bench("-n", 3, "--collective", "all", "-r", 1, "-b", 1000, "-e", 1000, "--iters", 2, "-w", 0)[
        "measurements"
    ]
    assert [(row["operation"], row["status"]) for row in rows] == [
        (name, "correct") for name in OPERATIONS for _ in "ab"
    ]
    factors = {
        row["operation"]: row["bus_bytes_per_second"] * row["time_seconds"] / row["size_bytes"]
        for row in rows[:-2]
    }
    ones = dict.fromkeys(["reduce", "broadcast", "send_recv"], 1)
    assert factors == pytest.approx(dict.fromkeys(factors, 2 / 3) | ones | {"all_reduce": 4 / 3})


@pytest.mark.parametrize(
    ("limits", "flags", "sizes"),
    [
        (["8", "64"], {}, [8, 16, 32, 64]),
        (["1K", "1m"], {"factor": 32}, [1024, 32768, 1 << 20]),
        (["1 KiB", "3kb"], {"step": "1K"}, [1024, 2048, 3072]),
        (["1", "32"], {"collectives": "AllGather"}, [12, 24]),
        (["64M"], {}, [64 << 20, 128 << 20]),
        (["8", "8"], {"reductions": "all_reduce,max,min", "dtypes": "half,double"}, [8] * 4),
    ],
)
def test_sizes_follow_nccl_tests_flags(limits, flags, sizes):
    assert [task.call.size_bytes for task in plan(Options(ranks=3), *limits, **flags).tasks] == sizes


def test_the_slowest_rank_counts_and_is_named_and_nothing_else_is_timed():
    def before():
        def slowed(function, seconds, rank):
            def call(*arguments):
                result = function(*arguments)
                time.sleep(seconds * (dist.get_rank() == rank))
                return result

            return call

        dist.broadcast = slowed(dist.broadcast, 0.05, 2)
        # Were any of these in the timed region, ranks 0 and 1 would be the slower ones.
        _buffers.Buffers.fill = slowed(_buffers.Buffers.fill, 0.2, 0)
        _buffers.Buffers.first_error = slowed(_buffers.Buffers.first_error, 0.2, 1)

    (row,) = bench(
        "-n",
        3,
        "--backend",
        "shoal",
        "--collective",
        "broadcast",
        "-e",
        8,
        "--iters",
        3,
        "--barrier",
        "-w",
        0,
        before=before,
    )["measurements"]
    timing = row["timing"]
    assert (
        0.05 <= timing["min_seconds"] <= row["time_seconds"] <= timing["p99_seconds"] <= timing["max_seconds"]
    )
    assert row["time_seconds"] == sorted(timing["samples_seconds"])[1]
    assert timing["straggler_rank"] == 2
    assert max(timing["by_rank_seconds"]) == timing["by_rank_seconds"][2]


def test_results_hold_the_environment_but_no_secret():
    variables = {
        "NCCL_IB_HCA": "mlx5",
        "NCCL_NET_TOKEN": "hunter2",
        "HF_TOKEN": "hunter2",
        "UCX_URL": "tcp://me:hunter2@x",
    }
    results = bench("--backend", "shoal", "-e", 8, "--iters", 1, **variables)
    environment = results["environment"]
    assert (results["format"], results["version"]) == ("shoal-results", 1)
    assert environment["variables"]["NCCL_IB_HCA"] == "mlx5"
    assert environment["versions"]["torch"] == torch.__version__
    assert len(environment["hosts"]) == len(environment["devices"]) == 1
    assert set(environment["setup_seconds"]) == {"import", "meeting"}
    assert "hunter2" not in str(results)


def with_delays(is_slow):
    """Every link is slowed too, so that the machine's noise does not decide."""

    def before():
        real = dist.send

        def send(tensor, partner, group):
            time.sleep(0.015 if is_slow({dist.get_rank(), partner}) else 0.004)
            real(tensor, partner, group)

        dist.send = send

    return before


@pytest.mark.parametrize(
    ("is_slow", "ranks", "links"),
    [
        (lambda pair: 2 in pair, [2], []),
        (lambda pair: pair == {1, 3}, [], [[1, 3]]),
        (lambda pair: False, [], []),
    ],
)
def test_the_scan_tells_a_slow_rank_from_a_slow_link(is_slow, ranks, links):
    arguments = "--pairs", "-n", 4, "--backend", "shoal", "-b", "4K", "--iters", 1
    (scan,) = bench(*arguments, before=with_delays(is_slow), code=3 if ranks or links else 0)["scans"]
    assert (scan["status"], scan["pairs"], len(scan["links"])) == ("correct", 6, 6)
    assert [suspect["rank"] for suspect in scan["slow_ranks"]] == ranks
    assert [link["ranks"] for link in scan["slow_links"]] == links


@pytest.mark.parametrize(
    ("ranks", "per_node"), [(5, 2), (17, 17), (24, 12), (62, 8), (65, 65), (96, 48), (1000, 8)]
)
def test_partners_agree_cover_every_rank_and_load_a_node_alike(ranks, per_node):
    topology = Topology(
        [list(range(first, min(first + per_node, ranks))) for first in range(0, ranks, per_node)], []
    )
    rounds = list(zip(*(pairs.partners(rank, topology) for rank in range(ranks)), strict=True))
    assert all(
        partners[other] == rank
        for partners in rounds
        for rank, other in enumerate(partners)
        if other is not None
    )
    met = [{partners[rank] for partners in rounds} - {None} for rank in range(ranks)]
    assert min(map(len, met)) >= (ranks - 1 if ranks <= 64 else 12)
    assert len(rounds) <= 120
    if ranks > 16 and ranks % per_node == 0:
        assert {sum((other or 0) >= per_node for other in partners[:per_node]) for partners in rounds} <= {
            0,
            per_node,
        }


def test_simulated_nodes_do_not_share_a_gpu():
    placement, topology = OnNodes("flatview", 2, (1, 3)), Topology([[0, 1], [2, 3]], [])
    assert device_choice(placement, 3, topology, None) == (3, 1)
    assert device_choice(placement, 3, topology, 3) == (None, 3)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--backend", "shoal,glue"], '--backend: "glue" is not valid'),
        (["--backend", "mpi"], "mpiexec"),
        (["-n", 1], "2 ranks or more"),
        (["-n", 1_000_000], "of memory"),
        (["-b", "64T", "-e", "64T"], "all_reduce of 64 TiB needs 128 TiB"),
        (["-b", "2M", "-e", "1M"], "no sizes lead"),
        (["-b", "1X"], '-b: "1X" is not a size'),
        (["-f", 1], "more than 1"),
        (["-i", 1, "-e", "1G"], "limit of 10000 points"),
        (["-d", "flaot16"], 'did you mean "float16"?'),
        (["-o", "avg", "-d", "int32"], "avg needs a float"),
        (["-r", 2], "a root below"),
        (["--pairs", "-b", 8, "-e", 16], "one size"),
        (["-g", 8], "-g must be 1"),
        (["--framework", "jax", "--collective", "gather"], "jax has no gather"),
        (["--model", "tiny", "-b", 8], "do not go together"),
        (["tp=2"], "needs a config, --model or --dispatch"),
        (["nothing.yaml"], "nothing.yaml: cannot be read"),
        (["--json", "no/such/folder.json"], "there is no folder"),
        (["--json", "same", "--csv", "same"], "named twice"),
    ],
)
def test_bad_usage_is_refused_before_any_rank_starts(arguments, cause):
    assert cause in refusal("bench", *arguments)


@pytest.mark.skipif(not find_spec("jax"), reason="needs JAX")
def test_jax_runs_its_collectives_in_groups_and_a_fault_is_caught(tmp_path):
    names = ("allreduce", "allgather", "reducescatter", "alltoallsingle")
    tasks = {
        name: task(name, mode, dtype=dtype)
        for name, mode, dtype in zip(
            names,
            ("flatview", "within_node", "across_node", "flatview"),
            ("bfloat16", "float64", "int64", "float32"),
            strict=True,
        )
    }
    tasks |= {"mean": task(collective_op="mean", ids=[0]), "faulty": task(collective_op="max")}

    def before():
        import jax

        jax.lax.pmax = jax.lax.pmin

    path = write_config(tmp_path, tasks, framework="jax", ccl_backend="gloo", barrier=False)
    rows = bench(path, "-n", 4, "--ranks-per-node", 2, before=before, code=1)["measurements"]
    assert [(row["framework"], row["status"]) for row in rows] == [("jax", "correct")] * 5 + [
        ("jax", "wrong")
    ]


def test_a_copy_from_the_host_leaves_the_input_as_it_was():
    sent = torch.arange(200, dtype=torch.uint8)
    assert time_copy_from_host(sent) > 0
    assert sent.tolist() == list(range(200))


@pytest.mark.skipif(not torch.accelerator.device_count(), reason="needs a GPU")
def test_on_gpus_calls_are_timed_by_events_and_host_copies_apart(tmp_path):
    from support.commands import SHOAL, run

    ids = range(min(torch.accelerator.device_count(), 2))
    tasks = {
        name: task(name, nodes=1, ids=ids, size="4MB", add_mxm_compute=True)
        for name in ("allreduce", "allgather", "barrier")
    }
    backend = "nccl" if dist.is_nccl_available() else "xccl"
    path = write_config(tmp_path, tasks, ccl_backend=backend, device_type="gpu", extended_logging=True)
    result = run([*SHOAL, "bench", path])
    assert result.returncode == 0, result
    assert result.stdout.count("correct") == 3
    assert "copy" in result.stdout
    result = run(
        [
            *SHOAL,
            "bench",
            "--model",
            "tiny",
            "sharding=fsdp",
            "--compute",
            "--device",
            "gpu",
            "--backend",
            "shoal",
        ]
    )
    assert result.returncode == 0, result
