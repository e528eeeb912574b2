"""Megatron's own token dispatcher with its DeepEP backend, on Shoal."""

import importlib.util
from pathlib import Path

import pytest
import torch

from support.commands import python, run

HERE = Path(__file__).parent


@pytest.mark.skipif(not importlib.util.find_spec("megatron"), reason="needs megatron-core")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="Megatron needs an older torch")
def test_it_trains_with_the_outputs_and_gradients_of_one_process():
    """Megatron takes long to import, so all jobs are forked from one process."""
    code = """
        import megatron_layer
        from support.ranks import run_ranks

        for backend, ranks, layout in [("gloo", 2, "shm"), ("shoal", 2, "shm"), ("shoal", 4, "mixed")]:
            run_ranks(lambda place: megatron_layer.train(place.init(backend)), ranks, layout)
    """
    paths = f"{HERE}:{HERE.parent}"
    # Compiling Megatron's fused functions would take most of the time.
    result = run(
        python(code), timeout=200, SHOAL_REPLACE="deep_ep", PYTHONPATH=paths, TORCHDYNAMO_DISABLE="1"
    )
    assert result.returncode == 0, result.stderr[-4000:]
