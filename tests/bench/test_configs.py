import codecs
import ctypes
import os
import re
import textwrap
from pathlib import Path

import pytest
import torch
import yaml

from shoal.bench._backends import algorithm_in_log
from shoal.bench._options import Options
from shoal.bench._placement import OnNodes, Topology
from shoal.bench.kinds.config._compose import compose
from shoal.bench.kinds.config._plan import plan as plan_config
from shoal.bench.ranks import _torch_driver
from shoal.errors import UsageError
from support.bench import COLLECTIVES, SHARED, bench, needs_shared, refusal, shoal, task, write_config
from support.commands import python, run

TWO_BY_TWO = ("-n", 4, "--ranks-per-node", 2)
EXAMPLE = Path(__file__).parents[2] / "examples/bench/two_nodes.yaml"


def planned(path, *overrides, **options):
    return plan_config(Options(**options), [str(path), *overrides])


def error_of(path, *overrides, **options):
    with pytest.raises(UsageError) as caught:
        planned(path, *overrides, **options)
    return str(caught.value)


def test_every_collective_runs_in_every_group_mode(tmp_path):
    modes = {"flatview": (1, 4, 2), "within_node": (2, 2, 1), "across_node": (2, 2, 2)}
    tasks = {
        f"{name}-{mode}": task(name, mode, warmup_iterations=1) for mode in modes for name in COLLECTIVES
    }
    results = bench(write_config(tmp_path, tasks), *TWO_BY_TWO, "--backend", "shoal,gloo")
    rows = results["measurements"]
    assert [(row["task"], row["backend"]) for row in rows] == [
        (name, backend) for name in tasks for backend in ("shoal", "gloo")
    ]
    for row in rows:
        assert row["status"] == "correct", row
        assert (row["groups"], row["ranks"], row["nodes"]) == modes[row["layout"]]
        assert row["timing"]["iterations"] == row["timing"]["rounds"] == 3
        assert (row["bus_bytes_per_second"] is None) == (row["operation"] == "barrier")
    assert (results["complete"], results["environment"]["nodes"]) == (True, 2)


def test_ranks_beyond_a_task_sit_it_out_and_one_that_needs_more_is_skipped(tmp_path):
    tasks = {
        "some": task("allgather", "across_node", ids=[1], add_mxm_compute=True, dtype="int32"),
        "too_many": task(nodes=3),
        "alone": task(nodes=1, ids=[0], dtype="float8"),
    }
    some, too_many, alone = bench(write_config(tmp_path, tasks, barrier=False), *TWO_BY_TWO, code=1)[
        "measurements"
    ]
    assert (some["status"], too_many["status"], alone["status"]) == ("correct", "skipped", "correct")
    assert [time is not None for time in some["timing"]["by_rank_seconds"]] == [True, False, True, False]
    assert some["timing"]["rounds"] == 1
    assert some["setup_seconds"]["matmul"] > 0
    assert "needs 3 x 2 (nodes x ranks), and the job has 2 x 2" in too_many["detail"]
    assert alone["bus_bytes_per_second"] is alone["algorithm_bytes_per_second"] is None


def test_a_config_for_more_nodes_says_how_to_run_it_here():
    result = shoal("bench", EXAMPLE)
    assert result.code == 1
    assert "--ranks-per-node" in result.err
    assert [shoal("bench", EXAMPLE, "--dry-run", *more).code for more in ([], ["-n", 2], TWO_BY_TWO)] == [
        0,
        1,
        0,
    ]


def test_sizes_mean_what_they_do_in_dlcomm(tmp_path):
    tasks = {f"a {name}": task(name, nodes=3, ids=[0], size="20B") for name in COLLECTIVES}
    sizes = {task.name[2:]: task.call.size_bytes for task in planned(write_config(tmp_path, tasks)).tasks}
    whole, per_rank = ["allreduce", "reduce", "broadcast"], ["allgather", "gather", "scatter", "alltoall"]
    assert sizes == dict.fromkeys(whole, 20) | dict.fromkeys(per_rank, 60) | {
        "reducescatter": 12,
        "alltoallsingle": 24,
        "barrier": 0,
    }


def test_groups_follow_the_hosts_and_not_the_rank_numbers():
    round_robin = Topology([[0, 3, 6], [1, 4, 7], [2, 5, 8]], list("abc"))
    expected = {"flatview": [0, 1, 3, 4], "within_node": [1, 4], "across_node": [3, 4]}
    for mode, members in expected.items():
        placement = OnNodes(mode, 2, (5, 9))
        assert placement.members(4, round_robin) == members
        assert placement.members(7, round_robin) == placement.members(2, round_robin) == []
        assert placement.device_id(4, round_robin) == 9


def test_each_algorithm_gets_fresh_processes_and_is_really_taken(tmp_path):
    algorithms = [("ring", "ring"), ("ring", "ring"), ("direct", "recursive_doubling"), ("topo", "default")]
    tasks = {
        f"t{index}": task(scale_up_algorithm=up, scale_out_algorithm=out)
        for index, (up, out) in enumerate(algorithms)
    }

    def before():
        _torch_driver.TorchDriver.device_name = lambda *_: str(os.getpid())

    rows = bench(write_config(tmp_path, tasks), *TWO_BY_TWO, before=before)["measurements"]
    taken = [row["algorithm"] for row in rows]
    assert taken == ["up ring, out ring"] * 2 + [
        "up direct, out recursive_doubling",
        "up scatter, out recursive_doubling",
    ]
    pids = [row["device"] for row in rows]
    assert pids[0] == pids[1]
    assert len(set(pids)) == 3


@pytest.mark.parametrize(
    ("backend", "collective", "up", "out", "variables"),
    [
        ("nccl", "allreduce", "Tree", "ring", {"NCCL_ALGO": "allreduce:tree,ring"}),
        ("nccl", "allreduce", "topo", "topo", {}),
        ("nccl", "alltoall", "ring", None, {}),
        (
            "rccl",
            "reducescatter",
            None,
            "ring",
            {"NCCL_ALGO": "reducescatter:ring", "RCCL_ALGO": "reducescatter:ring"},
        ),
        (
            "ccl",
            "reducescatter",
            "TOPO",
            "ring",
            {"CCL_REDUCE_SCATTER": "topo", "CCL_REDUCE_SCATTER_SCALEOUT": "ring"},
        ),
        ("xccl", "alltoallsingle", None, "naive", {"CCL_ALLTOALL_SCALEOUT": "naive"}),
        ("gloo", "allreduce", "ring", "ring", {}),
        ("mpi", "allreduce", "ring", "ring", {}),
        (
            "shoal",
            "broadcast",
            "flat",
            "ring",
            {"SHOAL_SCALE_UP": "broadcast=direct", "SHOAL_SCALE_OUT": "broadcast=ring"},
        ),
    ],
)
def test_algorithms_become_each_librarys_variables(tmp_path, backend, collective, up, out, variables):
    tasks = {"t": task(collective, scale_up_algorithm=up, scale_out_algorithm=out)}
    plan = planned(write_config(tmp_path, tasks, ccl_backend=backend, device_type="GPU"))
    assert plan.tasks[0].variables == variables
    assert any("chooses for itself" in note for note in plan.notes) == (not variables)


def test_the_librarys_choice_is_read_from_its_log():
    new = "a:1:1 [0] NCCL INFO AllReduce: 4 Bytes -> Algo TREE proto LL channel{Lo..Hi}={0..0}\n"
    new += "a:1:1 [0] NCCL INFO AllGather: 4096 Bytes -> Algo RING proto LL128 channel{Lo..Hi}={0..3}\n"
    assert algorithm_in_log(new, "nccl", "all_gather") == "ring (ll128)"
    old = "[0] NCCL INFO 4 Bytes -> Algo 0 proto 0 time 7.1\n[0] NCCL INFO 65536 Bytes -> Algo 1 proto 2 time 34.6"
    assert algorithm_in_log(old, "rccl", "all_reduce") == "ring (simple)"
    ccl = "get: selected algo: coll allgatherv, count 256, algo topo\n"
    ccl += "get: selected algo: coll allreduce, count 1, algo ring\n"
    ccl += "get: selected scale-out algo: coll allgatherv, count 256, algo flat"
    assert algorithm_in_log(ccl, "ccl", "all_gather") == "topo, scale-out flat"
    assert algorithm_in_log("nothing", "nccl", "all_reduce") == ""


def test_extended_logging_follows_a_library_that_logs(tmp_path):
    def before():
        from shoal.bench import _launch

        _launch.torch_name = _torch_driver.torch_name = lambda backend: "gloo"
        real = torch.distributed.broadcast

        def broadcast(*arguments):
            if os.environ.get("CCL_LOG_LEVEL") == "debug":
                line = f"selected algo: coll bcast, count 9, algo {os.environ['CCL_BROADCAST']}\n"
                libc = ctypes.CDLL(None)
                libc.fdopen.restype = ctypes.c_void_p
                libc.fputs(line.encode(), ctypes.c_void_p(libc.fdopen(1, b"w")))  # It stays in C's buffer.
            real(*arguments)

        torch.distributed.broadcast = broadcast

    tasks = {name: task("broadcast", nodes=1, scale_up_algorithm=name) for name in ("naive", "ring")}
    write_config(tmp_path, tasks, "mine.yml", ccl_backend="ccl")
    logs = tmp_path / "new/logs"
    result = shoal(
        "bench",
        f"--config-path={tmp_path}",
        "--config-name=mine",
        "extended_logging=on",
        before=before,
        RUN_LOG_DIR=str(logs),
    )
    assert result.code == 0, result
    assert re.findall(r"^  (\w+) +4 KiB +ccl +(\w+)", result.out, re.MULTILINE) == [
        ("naive", "naive"),
        ("ring", "ring"),
    ]
    assert "iterations of ring" in result.out
    assert result.out in (logs / "dlcomm.log").read_text()
    assert (logs / "terminal_output.rank0.log").read_text().count("selected algo") == 6
    assert len(list(logs.glob("shoal-*.json"))) == 1


def test_device_ids_pin_cpu_ranks_only_under_cpu_binding(tmp_path):
    core = max(os.sched_getaffinity(0))

    def before():
        _torch_driver.TorchDriver.device_name = lambda *_: str(sorted(os.sched_getaffinity(0)))

    path = write_config(tmp_path, {"here": task(nodes=1, ids=[core]), "absent": task(nodes=1, ids=[60000])})
    here, absent = bench(path, before=before, CPU_BINDING="list:1:2", code=1)["measurements"]
    assert here["device"] == str([core])
    assert "core 60000" in absent["detail"]
    assert {row["status"] for row in bench(path)["measurements"]} == {"correct"}


def test_shrink_runs_a_cluster_config_here_and_says_what_changed(tmp_path):
    tasks = {
        "big": task(
            "allgather", "across_node", 8192, range(12), "bfloat16", "1GB", scale_out_algorithm="multi_bcast"
        )
    }
    results = bench(write_config(tmp_path, tasks, ccl_backend="xccl", device_type="gpu"), "--shrink")
    (row,) = results["measurements"]
    assert (row["status"], row["groups"], row["ranks"], row["size_bytes"]) == ("correct", 2, 2, 4 << 20)
    for change in (
        "xccl -> shoal",
        "gpu -> cpu",
        "8192 x 12 -> 2 x 2",
        "1 GiB -> 2 MiB",
        "multi_bcast -> default",
    ):
        assert change in "\n".join(results["notes"])


def test_a_dry_run_needs_neither_ranks_nor_torch(tmp_path):
    path = write_config(
        tmp_path,
        {"a": task("allgather", "across_node", 8192, range(12), size="100KB")},
        ccl_backend="nccl",
        device_type="gpu",
    )
    code = f"""
        import atexit, sys
        atexit.register(lambda: print("torch" in sys.modules))
        from shoal.cli import main
        sys.argv = ["shoal", "bench", "{path}", "--dry-run"]
        main()
    """
    result = run(python(code))
    assert result.returncode == 0, result.stderr
    assert "98304 ranks (8192 nodes x 12)" in result.stdout
    assert re.search(r"12 x 8192 ranks across_node +800 MiB +3 +800.1 MiB", result.stdout)
    assert result.stdout.endswith("False\n")


@needs_shared
def test_dlcomms_own_configs_pass_a_dry_run_and_can_be_shrunk():
    paths = sorted((SHARED / "dlcomm").rglob("*.yaml"))
    assert len(paths) == 38
    for path in paths:
        result = shoal("bench", path, "--dry-run")
        assert result.code == 0, result
        assert planned(path, shrink=True).ranks == 4


@pytest.mark.parametrize(
    ("framework", "backend", "device"),
    [
        ("pytorch", "nccl", "gpu"),
        ("pytorch", "xccl", "gpu"),
        ("pytorch", "ccl", "cpu"),
        ("jax", "rccl", "gpu"),
    ],
)
def test_a_cluster_config_in_dlcomms_style_passes_a_dry_run_and_can_be_shrunk(
    tmp_path, framework, backend, device
):
    """The style has aligned colons, empty values, scattered device ids, and tasks that order_of_run leaves out."""
    names = COLLECTIVES if framework == "pytorch" else ["allreduce", "allgather", "alltoall"]
    text = f"""
        framework        : {framework}
        ccl_backend      : {backend}   # a comment
        extended_logging : off
        barrier          : on
        device_type      : {device}
        memory_source    : host
        order_of_run: [{", ".join(f"{name}-wide" for name in names)}]
    """
    for name in [*names, "unfinished"]:
        text += f"""
        {name}-wide:
          comm_group: across_node
          num_compute_nodes: 512
          num_devices_per_node: 6
          device_ids_per_node: [3,8,13,40,45,50]
          verify_correctness: off
          collective:
            collective_name: {name}
            collective_op: {"sum" if "reduce" in name else ""}
            scale_up_algorithm: topo
            scale_out_algorithm:
            iterations: 100
            warmup_iterations: 5
            add_mxm_compute: on
            payload:
              dtype: bfloat16
              count:
              buffer_size: 12MB
        """
    (path := tmp_path / "cluster.yaml").write_text(textwrap.dedent(text))
    result = shoal("bench", "config", path, "--dry-run")
    assert (
        f"{len(names)} tasks for 3072 ranks (512 nodes x 6): {framework}, {backend}, {device}" in result.out
    )
    shrunk = planned(path, shrink=True)
    assert (result.code, shrunk.ranks, {task.device for task in shrunk.tasks}) == (0, 4, {"cpu"})


def test_overrides_interpolation_and_defaults_lists(tmp_path):
    write_config(tmp_path, {"a": task(size="${size}"), "b": task("reduce")}, "base.yaml", size="1KB")
    (path := tmp_path / "config.yaml").write_text(
        "defaults: [base, _self_]\nsize: 2KB\nhydra: {run: {dir: '${now:%H}'}}"
    )
    assert planned(path).tasks[0].call.size_bytes == 2048
    overrides = [
        "barrier=off",
        "order_of_run=[b,a]",
        "size=8KB",
        "b.collective.warmup_iterations=7",
        "b.device_ids_per_node.1=5",
    ]
    b, a = planned(
        path, *overrides, "~b.collective.payload.buffer_size", "b.collective.payload.count=9"
    ).tasks
    assert (a.barrier, a.call.size_bytes) == (False, 8192)
    assert (b.warmup, b.call.size_bytes, b.placement.device_ids) == (7, 36, (0, 5))
    assert [task.name for task in planned(path, "order_of_run=b").tasks] == ["b"]


@pytest.mark.parametrize(
    "save",
    [
        lambda text: codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-16"),
        lambda text: ("# caf\xe9\n" + text).encode("cp1252"),
        lambda text: text.upper().replace("GRADIENTS", "gradients").replace("WEIGHTS", "weights").encode(),
        lambda text: text.replace("1MB", "1 MiB").replace("100KB", "100 kb").encode(),
        lambda text: (
            text.replace("1MB", "1048576").replace(": on", ": true").replace(": off", ': "off"').encode()
        ),
        lambda text: (
            text.replace("    ", "\t")
            .replace(": ", " :\u00a0")
            .replace("allgather", "\u201cAll_Gather\u201d")
            .encode()
        ),
        lambda text: f"---\n{text}\n...\n".encode(),
    ],
)
def test_a_config_reads_alike_however_it_was_saved(tmp_path, save):
    (path := tmp_path / "saved.yaml").write_bytes(save(EXAMPLE.read_text()))
    assert planned(path) == planned(EXAMPLE)


@pytest.mark.parametrize(
    ("override", "words"),
    [
        (
            "a.collective.collective_name=alreduce",
            'a.collective.collective_name: "alreduce" is not valid; did you mean "allreduce"? Choose from',
        ),
        ("ccl_backend=glo", 'ccl_backend: "glo" is not valid; did you mean "gloo"?'),
        ("framework=tensorflow", 'framework: "tensorflow" is not valid; choose from pytorch, jax'),
        ("barrier=maybe", 'barrier: "maybe" is not valid; choose from on, off'),
        ("order_of_run=[a,aa]", 'order_of_run: "aa" is not valid; did you mean "a"?'),
        ("order_of_run=[a,a]", '"a" is listed twice'),
        ("order_of_run=[]", "it lists no task"),
        (
            "+a.collective.iteration=5",
            'a.collective: the key: "iteration" is not valid; did you mean "iterations"?',
        ),
        ("~a.comm_group", "a.comm_group is missing; choose from flatview, within_node, across_node"),
        ("a.collective.collective_op=", "a.collective.collective_op is empty; choose from sum,"),
        ("a.collective.iterations=0", 'iterations: "0" is not a whole number from 1 to'),
        ("a.collective.iterations=1.000", '"1.000" is not a whole number'),
        ("+warmup_iterations=5", "has it lost its indent?"),
        ("a.num_compute_nodes=2.5", '"2.5" is not a whole number'),
        ("a.num_devices_per_node=3", "is not 3 different ids"),
        ("a.collective.payload.count=5", "set one of count and buffer_size"),
        ("a.collective.payload.buffer_size=6B", "whole elements of float32"),
        ("a.collective.payload.buffer_size=1,5MB", "no commas"),
        ("a.collective.payload=3", 'payload: "3" is not valid; it takes the keys dtype'),
        ("a.collective.scale_out_algorithm=rign", 'did you mean "ring"?'),
        ("ccl_backend=nccl", "nccl runs on GPUs only"),
        ("barrier=${nowhere}", "nowhere"),
    ],
)
def test_a_mistake_is_named_with_its_file_key_value_and_choices(tmp_path, override, words):
    path = write_config(tmp_path, {"a": task()})
    message = error_of(path, override)
    assert message.startswith(f"{path}: ")
    assert words in message


def test_a_list_and_a_mapping_replace_each_other_in_a_merge(tmp_path):
    (tmp_path / "base.yaml").write_text("a: {x: 1}\nb: {c: [1], d: 2}\n")
    (tmp_path / "config.yaml").write_text("defaults: [base]\na: [3]\nb: {c: {y: 4}}\n")
    assert compose(tmp_path / "config.yaml", [], ()) == {"a": ["3"], "b": {"c": {"y": "4"}, "d": "2"}}


def test_a_misspelt_top_key_or_override_is_not_ignored(tmp_path):
    path = write_config(tmp_path, {"a": task()})
    assert 'did you mean "barrier"?' in error_of(path, "barier=off")
    path.write_text(path.read_text().replace("device_type", "devise_type"))
    assert 'did you mean "device_type"?' in refusal("bench", path)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "empty"),
        ("- a list", "not a config"),
        ("a: [1\nb: 2", "line 2: not valid YAML"),
        ("a: 1\nb: 2\na: 3", 'line 3: the key "a" appears twice'),
        ("a: 1\n---\nb: 2", "2 YAML documents"),
        ("\x7fELF\2\1\0", "not a text file"),
        ("a: &a [*a]", "names no finished anchor"),
        ("defaults: [bad]", "name each other"),
        pytest.param("#" * (2 << 20), "limit of 1 MiB", id="long"),
        pytest.param("a: " + "[" * 100_000, "limit of 20 levels", id="deep"),
        pytest.param(
            "k0: &k0 [x]\n" + "".join(f"k{n + 1}: &k{n + 1} [*k{n}]\n" for n in range(2000)),
            "limit of 20 levels",
            id="deep aliases",
        ),
        pytest.param(
            "k0: &k0 x\n" + "".join(f"k{n + 1}: &k{n + 1} [{f'*k{n},' * 9}]\n" for n in range(12)),
            "limit of 200000 values",
            id="aliases",
        ),
    ],
)
def test_a_broken_or_oversized_file_is_refused(tmp_path, content, words):
    (path := tmp_path / "bad.yaml").write_text(content)
    assert words in error_of(path)


@pytest.mark.parametrize(
    ("links", "words"),
    [
        ({f"k{n}": f"${{k{n + 1}}}" * 9 for n in range(12)} | {"k12": "x"}, "limit of 10000 characters"),
        ({f"k{n}": [f"${{k{n + 1}}}"] * 9 for n in range(12)} | {"k12": "x"}, "limit of 200000 values"),
        ({"k0": "${k1}", "k1": "${k0}"}, "in a circle"),
        ({"k0": "${now:%H}"}, "only oc.env"),
        ({"k0": "${oc.coerce:os.system,x}"}, "only oc.env"),
        ({"k0": "${${k1}:'1KB'}", "k1": "oc.decode"}, "only oc.env"),
        ({"k0": "${oc.decode:'$'}"}, "does not start a valid reference"),
        ({"k0": {"inside": "${k0}"}}, "in a circle"),
        ({"k0": "1${k1}", "k1": ["KB"]}, 'k0: "${k1}" is not text'),
        ({"k0": "${sise}", "sises": "2KB"}, 'k0: "sise" names no key; did you mean "sises"?'),
        ({"k0": "${k1}", "k1": "???"}, "k1: Missing mandatory value"),
        ({"k0": "${oc.env:NOT_SET_ANYWHERE}"}, "is not set"),
    ],
)
def test_references_that_lead_nowhere_or_explode_are_refused(tmp_path, links, words):
    assert words in error_of(write_config(tmp_path, {"a": task(size="${k0}")}, **links))


def test_references_can_be_relative_nested_or_to_the_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("UNIT", "KB")
    tasks = {
        "a": task(size="${sizes[${pick}]}${oc.env:UNIT,B}", warmup_iterations="${.iterations}"),
        "b": "${a}",
    }
    path = write_config(
        tmp_path, tasks | {"unlisted": {"x": "${nowhere}"}}, sizes=[1, 2], pick=1, order_of_run=["b"]
    )
    (b,) = planned(path).tasks
    assert (b.call.size_bytes, b.warmup) == (2048, 3)


def test_references_pass_through_other_references_and_keys_with_spaces(tmp_path):
    tasks = {"my task": task(size="2KB"), "b": task(size="${alias.collective.payload.buffer_size}")}
    path = write_config(tmp_path, tasks, alias="${my task}", note="not used: ${#shell[@]")
    assert [task.call.size_bytes for task in planned(path).tasks] == [2048, 2048]


def test_a_default_of_oc_env_stays_text_and_a_variable_is_not_resolved_again(tmp_path, monkeypatch):
    path = write_config(tmp_path, {"a": task() | {"device_ids_per_node": "${oc.env:SOME_IDS, 4,6}"}})
    assert planned(path).tasks[0].placement.device_ids == (4, 6)
    monkeypatch.setenv("SOME_IDS", "${oc.decode:1}")
    assert '"${oc.decode:1}" is not a whole number' in error_of(path)


def test_merging_and_overriding_resolve_nothing(tmp_path):
    write_config(tmp_path, {"a": task(), "b": "${a}"}, "base.yaml", order_of_run=["a"])
    (path := tmp_path / "config.yaml").write_text("defaults: [base]\nb: {only: this}\nc: ${a}")
    assert 'b: the key: "only" is not valid' in error_of(path, "order_of_run=b")
    assert "c has no keys" in error_of(path, "c.collective.iterations=9")
    assert planned(path, "+new.key=7", "a.collective.iterations=${new.key}").tasks[0].iterations == 7


@pytest.fixture
def with_groups(tmp_path):
    """The task `grads` comes from a group, and its payload from a group inside that one."""
    files = {
        "grads/reduce": task("reduce"),
        "grads/gather": task("gather") | {"defaults": ["_self_", {"collective/payload": "small"}]},
        "grads/collective/payload/small": {"buffer_size": "16B"},
        "grads/collective/payload/large": {"buffer_size": "1MB"},
        "extra/ring": task("broadcast"),
    }
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / f"{name}.yaml").write_text(yaml.safe_dump(content))
    (tmp_path / "barrier").mkdir()
    defaults = [{"grads": "reduce"}, {"override hydra/job_logging": "none"}, "_self_"]
    return write_config(tmp_path, {}, defaults=defaults, order_of_run=["grads"])


@pytest.mark.parametrize(
    ("overrides", "call"),
    [
        ("", ("reduce", 4096, 3)),
        ("barrier=off hydra/launcher=basic", ("reduce", 4096, 3)),
        ("grads={collective:\t{iterations:\t5}}", ("reduce", 4096, 5)),
        ("grads=gather", ("gather", 64, 3)),
        ("grads.collective.iterations=8 grads=gather", ("gather", 64, 8)),
        ("grads=gather grads/collective/payload=large", ("gather", 4 << 20, 3)),
        ("grads=gather ~grads/collective/payload", ("gather", 16384, 3)),
        ("+grads/collective/payload=small", ("reduce", 16, 3)),
        ("+extra=ring order_of_run=extra ~grads=reduce", ("broadcast", 4096, 3)),
    ],
)
def test_an_override_chooses_adds_or_removes_the_option_of_a_group(with_groups, overrides, call):
    (only,) = planned(with_groups, *filter(None, overrides.split(" "))).tasks
    assert (only.call.operation, only.call.size_bytes, only.iterations) == call


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("grads=gathr", 'grads: it has no config "gathr"; did you mean "gather"?'),
        ("+extra=tree", 'extra: it has no config "tree"; choose from ring'),
        ("extra=ring", "add it with +"),
        ("+grads=gather", "drop the +"),
        ("~grads=gather", 'has the option "reduce"'),
        ("~grads", "defines no task"),
        ("grads={collective: [1]}", "grads.collective: "),
        ("grads.collective.iterations=???", "grads.collective.iterations: Missing mandatory value"),
    ],
)
def test_a_wrong_override_of_a_group_is_explained(with_groups, override, words):
    assert words in error_of(with_groups, override)
