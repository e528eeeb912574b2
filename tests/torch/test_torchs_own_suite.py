import json
import sys
from pathlib import Path

import pytest
import torch

import support
from support.commands import run

# As many pass on gloo itself with this version, and all others skip there too.
PASSING_ON_GLOO = {"2.13": 90, "2.16": 90}


@pytest.mark.timeout(900)
@pytest.mark.parametrize("fast_paths", ["1", "0"])
def test_passes_with_gloo_replaced(fast_paths, tmp_path):
    file = tmp_path / "outcomes.json"
    suite = Path(support.__file__).with_name("torch_suite.py")
    environment = {"SHOAL_REPLACE": "gloo", "SHOAL_FAST_PATHS": fast_paths, "CI": ""}
    result = run([sys.executable, suite, file], timeout=880, cwd=tmp_path, **environment)
    assert result.returncode == 0, result.stderr[-3000:]
    outcomes = json.loads(file.read_text())
    assert {
        name: outcome["detail"] for name, outcome in outcomes.items() if outcome["status"] == "failed"
    } == {}
    passed = {
        name: outcome["bytes_sent"] for name, outcome in outcomes.items() if outcome["status"] == "passed"
    }
    assert len(passed) >= PASSING_ON_GLOO.get(torch.__version__.rpartition(".")[0], 80)
    # Three ranks ran each test, on a group of Shoal's.
    assert all(len(sent) == 3 and None not in sent for sent in passed.values())
    for name in (
        "test_all_reduce_sum",
        "test_DistributedDataParallelCPU",
        "test_send_recv",
        "test_sparse_all_reduce_sum",
    ):
        assert min(passed[name]) > 0
