"""The recipes of docs/frameworks.md must give gloo's weights, bit for bit. `make test-frameworks` installs them."""

import importlib.util
import re
import sys
from pathlib import Path

import pytest

from support.commands import need_namespaces, run, torchrun

EXAMPLES = Path(__file__).parents[2] / "examples/frameworks"
pytestmark = pytest.mark.timeout(900)


def weights_after(script, *arguments, **environment):
    """With whether Shoal served the job. It runs with only loopback, since Ray looks around its network."""
    launcher = [sys.executable] if script == "with_ray.py" else torchrun(2)
    isolated = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    quiet = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_DEDUP_LOGS": "0", "HF_HUB_OFFLINE": "1"}
    command = [*isolated, *launcher, script, *arguments]
    result = run(command, timeout=400, cwd=EXAMPLES, SHOAL_DEBUG="1", **quiet, **environment)
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-4000:]
    (weights,) = re.findall(r"weights \w{16}", result.stdout)
    return weights, "shoal: rank 1" in result.stdout + result.stderr


@pytest.mark.parametrize(
    ("package", "script"),
    [
        ("lightning", "with_lightning.py"),
        ("transformers", "with_trainer.py"),
        ("deepspeed", "with_deepspeed.py"),
        ("ray", "with_ray.py"),
    ],
)
def test_a_recipe_gives_gloos_weights(package, script):
    if not importlib.util.find_spec(package):
        pytest.skip(f"needs {package}")
    need_namespaces("ip")
    weights, is_shoal = weights_after(script, "gloo")
    assert not is_shoal
    assert weights_after(script, "gloo", SHOAL_REPLACE="gloo") == (weights, True)
    if package != "transformers":  # The Trainer refuses a name that it does not know.
        assert weights_after(script, "shoal") == (weights, True)


def test_torchfts_gloo_group_is_served():
    if not importlib.util.find_spec("torchft"):
        pytest.skip("needs torchft")
    code = """
import torch, torch.distributed as dist, torchft
store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
group = torchft.ProcessGroupGloo()
for quorum in range(2):
    group.configure(f"127.0.0.1:{store.port}/{quorum}", "replica", 0, 1)
    group.allreduce([tensor := torch.ones(1)], dist.AllreduceOptions()).wait()
    print(type(group.parent._get_backend(torch.device("cpu"))).__module__.split(".")[0], tensor.item())
"""
    result = run([sys.executable, "-c", code], SHOAL_REPLACE="gloo")
    assert result.stdout == "shoal 1.0\n" * 2, result.stderr
