"""How Shoal behaves as a program starts and ends."""

import pytest

from support.commands import launched, python, run
from support.ranks import needs_backends

START = """
import os, sys, threading, time, torch, torch.distributed as dist
dist.init_process_group("shoal")
rank = dist.get_rank()
"""
ENDINGS = {
    "plain": "dist.all_reduce(torch.ones(100_000), async_op=True).get_future().wait()",
    "with a receive pending": "dist.irecv(torch.ones(2).expand(2, 2).clone().T, 1 - rank).get_future()",
    "with a daemon thread waiting": """
def listen():
    try:
        dist.recv(torch.ones(1), 1 - rank)
    except RuntimeError:
        pass
threading.Thread(target=listen, daemon=True).start()
time.sleep(0.2)
""",
    "in the dispatcher": """
def listen():
    try:
        dist.reduce(torch.ones(1), 0, group=groups[rank])
    except RuntimeError:
        pass
groups = [dist.new_group(), dist.new_group()]
dist.reduce(torch.ones(1), 0, async_op=True)
threading.Thread(target=listen, daemon=True).start()
time.sleep(0.2)
""",
    "communicating in an exit handler": """
import atexit
atexit.register(lambda: dist.all_reduce(torch.ones(1), async_op=True).get_future().wait())
dist.barrier(async_op=True).get_future().wait()
""",
    "after forks": """
for batch in torch.utils.data.DataLoader(range(8), batch_size=2, num_workers=1, multiprocessing_context="fork"):
    dist.all_reduce(batch, async_op=True).get_future().wait()
if (child := os.fork()) == 0:
    sys.exit(0)
assert os.waitpid(child, 0)[1] == 0
dist.barrier()
""",
}


@pytest.mark.parametrize(
    ("ending", "is_traced"),
    [*((ending, False) for ending in ENDINGS), ("after forks", True), ("in the dispatcher", True)],
)
def test_exit_without_destroying_the_group_is_clean(ending, is_traced, tmp_path):
    environment = {"PYTHONWARNINGS": "ignore::DeprecationWarning", "SHOAL_TRACE": str(tmp_path) * is_traced}
    for result in launched(python(START + ENDINGS[ending]), 2, **environment):
        assert (result.returncode, result.stderr) == (0, "")


def test_an_uncaught_exception_is_named_by_the_other_rank():
    first, second = launched(python(START + "assert rank == 0, 'bad batch'\ndist.barrier()"), 2)
    assert "bad batch" in second.stderr
    assert "PeerError: rank 1 (" in first.stderr


def test_importing_torch_loads_next_to_nothing_of_shoal():
    result = run(
        python("import sys, torch; print(*sorted(name for name in sys.modules if name.startswith('shoal')))")
    )
    assert result.stdout.split() == [
        "shoal",
        "shoal._autoload",
        "shoal._backends",
        "shoal._lazy",
        "shoal.errors",
        "shoal.torch",
        "shoal.torch._no_compile",
        "shoal.torch._patching",
        "shoal.torch._registration",
        "shoal.torch._versions",
    ]


def test_until_shoal_is_asked_for_torch_has_one_hook_of_it():
    code = """
        import types, torch, torch.distributed as dist
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        dist.all_reduce(torch.ones(1))
        owners = dist.distributed_c10d, dist.ProcessGroup, dist.ProcessGroupGloo, dist.Work, dist.Store
        for owner in (*owners, torch.nn.parallel.DistributedDataParallel):
            for name, value in vars(owner).items():
                value = getattr(value, "__func__", value)
                cells = [cell.cell_contents for cell in getattr(value, "__closure__", None) or ()]
                functions = [part for part in (value, *cells) if isinstance(part, types.FunctionType)]
                if any(function.__globals__["__name__"].startswith("shoal") for function in functions):
                    print(name)
    """
    assert run(python(code)).stdout.split() == ["_new_process_group_helper"]


@needs_backends
def test_torch_finds_the_backend_by_its_entry_point_and_needs_no_hook():
    code = """
        import sys, torch, torch.distributed as dist
        assert "shoal" not in sys.modules
        dist.init_process_group("shoal", store=dist.HashStore(), rank=0, world_size=1)
        dist.all_reduce(tensor := torch.ones(1))
        print(type(dist.group.WORLD) is dist.ProcessGroup, dist.get_backend_impl().name(), tensor.item())
    """
    result = run(python(code), TORCH_DEVICE_BACKEND_AUTOLOAD="0")
    assert result.stdout == "True shoal 1.0\n", result.stderr


def test_a_failing_hook_does_not_break_import_torch():
    result = run(
        python("import sys; sys.modules['shoal.torch'] = None; import torch; print(torch.ones(1).item())")
    )
    assert result.stdout == "1.0\n"
    assert "Shoal could not register" in result.stderr


def test_a_communicator_joins_the_launchers_job():
    code = "import numpy, shoal; x = numpy.ones(1); shoal.Communicator().all_reduce(x); print(x[0])"
    assert [result.stdout for result in launched(python(code), 2)] == ["2.0\n"] * 2
