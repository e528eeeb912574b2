"""On a torch that has changed, Shoal works through the public interface, or stops and names both versions."""

import textwrap

import pytest
import torch

import shoal
from support.commands import python, run
from support.ranks import needs_backends

pytestmark = needs_backends
BOTH_VERSIONS = f"Shoal {shoal.__version__} does not work with torch {torch.__version__}"


def job_after(change, backend="shoal", call="dist.all_reduce(tensor)", **environment):
    """Shoal is imported after the change."""
    code = f"""
import torch, torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
{textwrap.dedent(change)}
import shoal.torch
dist.init_process_group({backend!r}, store=dist.HashStore(), rank=0, world_size=1)
tensor = torch.ones(1)
{call}
print(dist.get_backend_impl().name(), tensor.item())
"""
    return run(python(code), TORCH_DEVICE_BACKEND_AUTOLOAD="0", **environment)


@pytest.mark.parametrize(
    "change",
    [
        # torch keeps its own function under another name.
        """
        c10d._make_group = vars(c10d).pop("_new_process_group_helper")
        inner = __import__("inspect").unwrap(c10d.init_process_group)
        names = ["_make_group" if name == "_new_process_group_helper" else name for name in inner.__code__.co_names]
        inner.__code__ = inner.__code__.replace(co_names=tuple(names))
        """,
        "del torch._C._is_tracing, torch._C._dynamo.eval_frame.set_code_exec_strategy, torch.library.get_kernel",
    ],
    ids=["no function to hook", "no private helpers"],
)
def test_what_is_optional_may_be_missing(change):
    result = job_after(change)
    assert result.stdout == "shoal 1.0\n", result.stderr


@pytest.mark.parametrize(
    ("change", "options", "cause"),
    [
        ("del torch._C._distributed_c10d.AllToAllOptions", {}, "AllToAllOptions"),
        (
            "dist.AllreduceOptions.scale = property(lambda options: 1 if options.asyncOp else 2)",
            {"SHOAL_FAST_PATHS": "0"},
            "all_reduce has the new option scale",
        ),
        (
            "",
            {"call": "dist.get_backend_impl().allreduce([tensor], dist.AllreduceOptions(), 'new')"},
            "further arguments",
        ),
        (
            "del dist.Reducer._update_process_group",
            {"backend": "gloo", "SHOAL_REPLACE": "gloo"},
            "DDP sets up its logger in another way",
        ),
    ],
)
def test_a_change_that_matters_stops_the_job(change, options, cause):
    result = job_after(change, **options)
    assert (result.returncode, result.stdout) == (1, "")
    assert BOTH_VERSIONS in (last := result.stderr.splitlines()[-1])
    assert cause in last
