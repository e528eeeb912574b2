"""Other projects' programs and dumps, whose right answers are known."""

import json

import pytest
import torch._dynamo
import torch.distributed.fsdp  # noqa: F401  (Imported once here, and not by every rank.)

from support.bench import SHARED, needs_shared, shoal
from support.hangs import watched

PROGRAMS = SHARED.parent / "hangs"
EXPECTED = json.loads((PROGRAMS / "expected.json").read_text()) if PROGRAMS.is_dir() else {}
pytestmark = needs_shared


@pytest.mark.parametrize("backend", ["gloo", "shoal"])
@pytest.mark.parametrize("name", EXPECTED)
def test_program(name, backend, tmp_path):
    right = EXPECTED[name]
    stall_after = 2 if "stalled" in right["verdict"] else 30
    found = watched(PROGRAMS / name, right["ranks"], tmp_path, stall_after, BACKEND=backend)
    assert found.verdict in right["verdict"], (tmp_path / "log").read_text()
    assert right["culprit_ranks"] in (None, found.culprit_ranks)
    assert found.sites[0].line in right["lines"] if right["lines"] else not found.sites
    assert "shoal: tracing" not in (tmp_path / "log").read_text()


def diagnosis(folder, *paths):
    result = shoal(
        "diagnose", *paths, "--json", folder / "found.json", "--steps", "--perfetto", folder / "timeline"
    )
    assert result.code == 3, result
    return json.loads((folder / "found.json").read_text())


@pytest.mark.parametrize("name", ["nccl_gpu_error_2nd", "nccl_lock_gil_1st"])
def test_nccl_dumps_give_exactly_the_ranks_whose_faults_were_injected(name, tmp_path):
    assert diagnosis(tmp_path, SHARED / "flight-recorder" / name)["culprit_ranks"] == [9, 14]


@pytest.mark.parametrize("kind", ["pickle", "json"])
@pytest.mark.parametrize(
    ("name", "verdict", "culprits"),
    [
        ("loss_logging", "mismatch", [0]),
        ("ddp_sharded_batches", "stalled", [2]),
        ("grid_norm", "deadlock", [0, 1, 2, 3]),
    ],
)
def test_gloo_dumps(name, verdict, culprits, kind, tmp_path):
    found = diagnosis(tmp_path, SHARED / f"flight-recorder/gloo_{name}" / kind)
    assert (found["verdict"], found["culprit_ranks"]) == (verdict, culprits)
