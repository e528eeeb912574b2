from pathlib import Path

import pytest

from support.commands import run, torchrun

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.parametrize(
    ("name", "ranks", "output"),
    [("ddp.py", 2, "loss 0.0000\n"), ("numpy_ranks.py", 3, "[2. 2. 2. 2.] [0 1 2]\n")],
)
def test_example_runs_under_torchrun(name, ranks, output):
    result = run([*torchrun(ranks), EXAMPLES / name])
    assert (result.returncode, result.stdout) == (0, output), result.stderr
