"""A check that cannot fail proves nothing, so every kind of fault is put into every collective."""

import functools

import pytest
import torch
import torch.distributed as dist

from shoal.bench._call_task import CallSpec
from shoal.bench.ranks import _torch_driver
from shoal.bench.ranks._buffers import PERIOD, Buffers
from shoal.bench.ranks._patterns import ReductionPattern, hash_keys
from shoal.ops import DTYPES, ELEMENT_BYTES, OPERATIONS, REDUCING
from support.bench import bench, shoal

CPU = torch.device("cpu")
MOVING = [operation for operation in OPERATIONS if operation != "barrier"]


def raw(tensor):
    return tensor.view(torch.uint8)


def swap(tensor, buffers, group, one_way=False):
    """Ranks 0 and 1 exchange their tensors."""
    if buffers.rank < 2:
        theirs = torch.empty_like(raw(tensor))
        work = dist.irecv(theirs, 1 - buffers.rank, group)
        dist.send(raw(tensor), 1 - buffers.rank, group)
        work.wait()
        if not (one_way and buffers.rank):
            raw(tensor).copy_(theirs)


def no_op(call, input, output, buffers, group):
    pass


def local_only(call, input, output, buffers, group):
    if len(input) and input is not output:
        raw(output).copy_(raw(input).repeat(-(-len(output) // len(input)))[: len(raw(output))])


def swapped_ranks(call, input, output, buffers, group):
    operation = buffers.call.operation
    by_outputs = operation in ("scatter", "reduce_scatter", "all_to_all", "send_recv")
    if not by_outputs:
        # The order of a reduction's inputs does not matter, so there one stands in for the other.
        swap(input, buffers, group, one_way=operation in REDUCING)
    call()
    if by_outputs:
        swap(output, buffers, group)


def stale(call, input, output, buffers, group):
    call()
    fresh = output.clone()
    output.copy_(vars(buffers).get("earlier", fresh))
    buffers.earlier = fresh


def one_flipped_bit(call, input, output, buffers, group):
    call()
    buffers.calls = vars(buffers).get("calls", 0) + 1
    if buffers.calls == 7 and buffers.rank == (2 if buffers.call.operation == "broadcast" else 0):
        raw(output)[-output.element_size()] ^= 1


def inject(fault):
    real = _torch_driver.call_of

    def call_of(group, buffers, copy):
        output = buffers.outputs[copy]
        input = (
            buffers.inputs[copy]
            if buffers.call.operation not in ("all_reduce", "reduce", "broadcast")
            else output
        )
        return functools.partial(fault, real(group, buffers, copy), input, output, buffers, group)

    _torch_driver.call_of = call_of


@pytest.mark.parametrize("fault", [None, no_op, local_only, swapped_ranks, stale, one_flipped_bit])
def test_every_fault_is_caught_in_every_collective(fault):
    results = bench(
        *(
            "-n",
            3,
            "--backend",
            "shoal",
            "--collective",
            ",".join(MOVING),
            "-o",
            "sum,prod,min,max",
            "-d",
            "bfloat16,int32",
        ),
        *("-b", 24, "-e", "13K", "-f", 512, "--iters", 4, "-w", 4),
        before=fault and functools.partial(inject, fault),
        code=1 if fault else 0,
    )
    rows = results["measurements"]
    assert {row["operation"] for row in rows} == set(MOVING)
    assert len(rows) == (len(MOVING) + 3 * len(REDUCING)) * 2 * 2
    assert [row for row in rows if row["status"] != ("wrong" if fault else "correct")] == []


def test_a_barrier_that_lets_a_rank_through_is_caught():
    def before():
        real = dist.barrier
        dist.barrier = lambda group: real(group) if dist.get_backend(group) == "gloo" else None

    shoals, gloos = bench("--collective", "barrier", "--iters", 2, before=before, code=1)["measurements"]
    assert (shoals["status"], gloos["status"]) == ("wrong", "correct")
    assert "left the barrier before rank 1 had entered" in shoals["detail"]


def test_a_wrong_result_is_told_by_rank_and_element():
    result = shoal(
        "bench",
        "--backend",
        "shoal",
        "--collective",
        "gather",
        "-b",
        64,
        "-e",
        64,
        before=lambda: inject(local_only),
    )
    assert result.code == 1
    assert (
        "WRONG: gather of 64 B float32 on shoal, 2 ranks: on rank 0: element 0 from the group's rank 1 is"
        in result.out
    )


def test_without_the_check_a_result_is_not_called_correct():
    (row,) = bench("--backend", "shoal", "-b", 64, "-e", 64, "-c", 0, before=lambda: inject(no_op))[
        "measurements"
    ]
    assert row["status"] == "unchecked"


def test_every_dtype_and_reduction_is_right_on_shoal():
    rows = bench(
        "-n", 3, "--backend", "shoal", "-d", "all", "-o", "all", "-b", "9K", "-e", "9K", "--iters", 2
    )["measurements"]
    assert {row["dtype"] for row in rows} == set(DTYPES)
    assert {row["status"] for row in rows} == {"correct"}


@pytest.mark.parametrize("ranks", [1, 2, 3, 7, 130])
@pytest.mark.parametrize("reduction", ["sum", "product", "min", "max"])
def test_inputs_reduce_exactly_in_their_own_dtype_in_any_order(reduction, ranks):
    combine = {"sum": torch.add, "product": torch.mul, "min": torch.minimum, "max": torch.maximum}[reduction]
    keys, rotations = hash_keys(torch.arange(300), 1), torch.arange(300)
    for name in DTYPES:
        dtype = getattr(torch, name)
        pattern = ReductionPattern(reduction, dtype, ranks)
        order = torch.randperm(ranks, generator=torch.Generator().manual_seed(ranks)).tolist()
        inputs = [pattern.input(keys, rotations, rank).view(dtype).double() for rank in order]
        total = functools.reduce(
            lambda one, other, dtype=dtype: combine(one, other).to(dtype).double(), inputs
        )
        assert torch.equal(total, pattern.result(keys).view(dtype).double()), name


@pytest.mark.parametrize("dtype", [torch.float8_e5m2, torch.bfloat16, torch.int8, torch.float32])
def test_a_sum_over_98304_ranks_stays_exact_and_needs_every_rank(dtype):
    ranks = 98_304
    pattern, key = ReductionPattern("sum", dtype, ranks), hash_keys(torch.tensor([5]), 1)
    # One position's inputs of all ranks at once: a rotation has the same effect as another rank.
    inputs = pattern.input(key, torch.arange(ranks), 0).view(dtype).double()
    partial_sums = inputs[torch.randperm(ranks, generator=torch.Generator().manual_seed(0))].cumsum(0)
    assert torch.equal(partial_sums.to(dtype).double(), partial_sums)
    assert partial_sums[-1] == pattern.result(key).view(dtype).double() != 0
    assert pattern.input(hash_keys(torch.arange(ranks), 1), torch.arange(ranks), 77_777).count_nonzero() >= 3


@pytest.mark.parametrize("ranks", [2, 3, 6])
def test_an_average_allows_rounding_but_not_a_missing_rank(ranks):
    everyone = [
        Buffers(CallSpec("all_reduce", "bfloat16", 4000, "avg"), rank, ranks, 1, 1, CPU)
        for rank in range(ranks)
    ]
    for buffers in everyone:
        buffers.fill(0)
    # NCCL scales each input first.
    scaled = [buffers.outputs[0] * torch.tensor(1 / ranks, dtype=torch.bfloat16) for buffers in everyone]
    everyone[0].outputs[0].copy_(sum(scaled))
    assert everyone[0].first_error() == ""
    everyone[0].outputs[0].copy_(sum(scaled[1:]))
    assert "should be" in everyone[0].first_error()


@pytest.mark.parametrize("dtype", list(DTYPES))
def test_a_piece_in_the_wrong_place_or_of_another_group_is_caught(dtype):
    spec = CallSpec("broadcast", dtype, 5 * PERIOD * ELEMENT_BYTES[dtype] + 8)
    root, other, stranger = (Buffers(spec, rank, 2, seed, 1, CPU) for rank, seed in ((0, 1), (1, 1), (0, 2)))
    for buffers in (root, other, stranger):
        buffers.fill(3)
    assert "element 0 from the group's rank 0 was never written" in other.first_error()
    other.outputs[0].copy_(root.outputs[0])
    assert other.first_error() == ""
    other.outputs[0][2048:3072] = root.outputs[0][1024:2048]
    assert other.first_error().startswith("element 204")
    other.outputs[0].copy_(stranger.outputs[0])
    assert other.first_error()


@pytest.mark.parametrize(
    ("dtype", "reduction", "ranks", "iterations"),
    [("bfloat16", "sum", 98_304, 1), ("float32", "max", 12_288, 13)],
)
def test_every_rank_decides_some_element_of_a_large_job(dtype, reduction, ranks, iterations):
    for rank in range(5, ranks, ranks // 12):
        buffers = Buffers(CallSpec("all_reduce", dtype, 8192, reduction), rank, ranks, 1, iterations, CPU)
        buffers.fill(0)
        inputs = torch.stack(buffers.outputs)
        assert inputs.count_nonzero() if reduction == "sum" else inputs.max() > 1 << 23
