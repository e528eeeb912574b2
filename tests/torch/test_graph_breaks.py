"""After a graph break, torch.compile must not follow a call into Shoal or its recorder."""

import pytest
import torch
import torch.distributed as dist

import shoal
from shoal.torch._versions import HAS_PYTHON_BACKENDS
from support.ranks import run_ranks


def exchange(tensor):
    rank = dist.get_rank()
    (work,) = dist.batch_isend_irecv([dist.P2POp(dist.isend if rank else dist.irecv, tensor, 1 - rank)])
    work.wait()


# Each with what it leaves on rank 0, where the ranks begin with 1 and 2.
CALLS = [
    (lambda tensor: dist.broadcast(tensor, 1), 2),
    (lambda tensor: dist.reduce(tensor, 0), 3),
    (lambda tensor: dist.all_reduce(tensor, async_op=True).wait(), 3),
    (lambda tensor: dist.all_reduce(tensor, async_op=True).get_future().wait(), 3),
    (lambda tensor: dist.send(tensor, 0) if dist.get_rank() else dist.recv(tensor, 1), 2),
    (exchange, 2),
    (lambda _: dist.barrier(), 1),
    (lambda _: dist.new_group([0, 1]), 1),
]


@pytest.mark.parametrize(("backend", "is_traced"), [("shoal", False), ("shoal", True), ("gloo", True)])
def test_calls_between_two_graphs(backend, is_traced, tmp_path, monkeypatch):
    from torch._dynamo import convert_frame

    if is_traced:
        monkeypatch.setenv("SHOAL_TRACE", str(tmp_path))
    # From 2.14, torch.compile fails inside torch's own monitored_barrier on any backend, unless that is wrapped.
    calls = CALLS + [(lambda _: dist.monitored_barrier(), 1)] * (is_traced or not HAS_PYTHON_BACKENDS)

    def body(place):
        place.init(backend)
        results = []
        for call, _ in calls:

            def step(tensor, call=call):
                tensor = tensor + place.rank
                call(tensor)
                return 10 * tensor

            torch.compiler.reset()
            results.append(torch.compile(step, backend="eager")(torch.ones(1)).item())
            files = {code().co_filename for code in convert_frame.input_codes.seen}
            assert __file__ in files
            assert [file for file in files if file.startswith(shoal.__path__[0])] == []
        return results

    assert run_ranks(body, 2)[0] == [10 * right for _, right in calls]
    assert bool(list(tmp_path.iterdir())) == is_traced
