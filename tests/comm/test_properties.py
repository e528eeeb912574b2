"""Every collective in the table against NumPy, over dtype, size, rank count and layout, on both interfaces."""

import functools
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from shoal.ops import COLLECTIVES, TABLE
from support import reference
from support.ranks import LAYOUTS, job

TESTED = [TABLE[name] for name in (*COLLECTIVES, "send_recv") if name != "barrier"]
REDUCING = tuple(operation.name for operation in TESTED if operation.reduces)
MOVING = tuple(operation.name for operation in TESTED if not operation.reduces)
REDUCIBLE = (*reference.FLOATS, *reference.INTEGERS, *reference.COMPLEX, "bool")
# Around the sizes at which algorithms, slices and frames change.
EDGES = [size << 10 for size in (8, 16, 32, 64, 128, 256, 512, 1024)]


@dataclass(frozen=True)
class Case:
    operation: str
    dtype: str
    reduction: str
    count: int
    root: int
    seed: int
    uneven: bool
    as_lists: bool
    strided: bool
    async_op: bool
    through_torch: bool


@st.composite
def cases(draw, ranks):
    operation = draw(st.sampled_from(REDUCING * 2 + MOVING))
    dtype = draw(st.sampled_from(REDUCIBLE + (() if operation in REDUCING else reference.FLOAT8)))
    size = reference.storage_of(dtype).itemsize
    near_edge = st.builds(lambda edge, step: edge // size + step, st.sampled_from(EDGES), st.integers(-1, 1))
    return Case(
        operation,
        dtype,
        draw(st.sampled_from(reference.reductions_of(dtype))),
        draw(st.integers(0, 70) | near_edge | st.integers(0, 1_500_000 // size)),
        draw(st.integers(0, ranks - 1)),
        draw(st.integers(0, 1 << 30)),
        *draw(st.tuples(*[st.booleans()] * 4)),
        through_torch=draw(st.booleans()) and bool(TABLE[operation].torch_functions),
    )


class Rank:
    """One rank's buffers for a case. Every rank can compute every other's inputs."""

    def __init__(self, case, rank, ranks, exact):
        self.case, self.rank, self.ranks, self.exact = case, rank, ranks, exact

    def count(self, source, destination):
        """The elements in one block. Those of rooted operations and of single buffers are all alike."""
        operation = TABLE[self.case.operation]
        key = [source] * operation.has_output_blocks + [destination] * operation.has_input_blocks
        if not (self.case.uneven and key) or operation.is_rooted:
            return self.case.count
        return self.case.count * int(np.random.default_rng([self.case.seed, *key]).integers(0, 4)) // 3

    def values(self, source, destination):
        """What `source` has for `destination`."""
        case, count = self.case, self.count(source, destination)
        block = destination if TABLE[case.operation].has_input_blocks else 0
        return reference.random_values([case.seed, source, block], count, case.dtype, self.exact)

    def plan(self):
        """The input blocks, and the output blocks that must result."""
        case, rank, operation = self.case, self.rank, TABLE[self.case.operation]
        if case.operation == "send_recv":
            return [self.values(rank, 0)], [self.values((rank - case.root) % self.ranks, 0)]
        inputs = [self.values(rank, rank)]
        if operation.has_input_blocks:
            inputs = [
                self.values(rank, to) for to in range(self.ranks) if operation.sends_from(rank, case.root)
            ]
        outputs = [self.values(source, rank) for source in operation.sources(rank, case.root, self.ranks)]
        if outputs and operation.reduces:
            outputs = [reference.reduced(outputs, case.dtype, case.reduction)]
        return inputs, outputs or (inputs if operation.buffers == "in_place" else [])

    def buffer(self, values):
        """The array, and what the call is given for it."""
        array = np.empty(2 * len(values), values.dtype)[::2] if self.case.strided else np.empty_like(values)
        array[:] = values
        if self.case.through_torch or array.dtype.name != self.case.dtype:
            return array, torch.from_numpy(array).view(getattr(torch, self.case.dtype))
        return array, array


def call_communicator(group, case, output, input, splits):
    options = {"async_op": case.async_op}
    if case.operation == "send_recv":
        sending = group.send(input, (group.rank + case.root) % group.size, case.seed, async_op=True)
        return [group.recv(output, (group.rank - case.root) % group.size, case.seed, async_op=True), sending]
    if case.operation in REDUCING:
        options["op"] = case.reduction
    if TABLE[case.operation].is_rooted:
        options["root"] = case.root
    buffers = [input] if output is input else [output, input]
    return [getattr(group, case.operation)(*buffers, *splits, **options)]


def call_torch(case, output, input, splits):
    options, rank, ranks = {"async_op": case.async_op}, dist.get_rank(), dist.get_world_size()
    if case.operation in REDUCING:
        options["op"] = getattr(dist.ReduceOp, case.reduction.upper())
    as_lists = isinstance(output, list) or isinstance(input, list)
    match case.operation:
        case "send_recv":
            sending = dist.isend(input, (rank + case.root) % ranks, tag=case.seed)
            return [dist.irecv(output, (rank - case.root) % ranks, tag=case.seed), sending]
        case "all_reduce":
            return [dist.all_reduce(input, **options)]
        case "reduce" | "broadcast":
            return [getattr(dist, case.operation)(input, case.root, **options)]
        case "gather":
            return [dist.gather(input, output, case.root, **options)]
        case "scatter":
            return [dist.scatter(output, input, case.root, **options)]
    single = {"all_gather": "all_gather_into_tensor", "reduce_scatter": "reduce_scatter_tensor"}
    name = case.operation if as_lists else single.get(case.operation, "all_to_all_single")
    return [getattr(dist, name)(output, input, *splits, **options)]


@functools.cache
def joined(place):
    place.init()
    return place.communicator()


def check(place, case, exact):
    group, operation = joined(place), TABLE[case.operation]
    me = Rank(case, place.rank, place.size, exact)
    inputs, expected = me.plan()
    as_lists = case.as_lists or (case.uneven and case.operation != "all_to_all")
    as_lists |= case.through_torch and case.operation in ("gather", "scatter")

    def side(blocks, per_rank):
        if not blocks:
            return [], None
        pairs = [
            me.buffer(block) for block in (blocks if per_rank and as_lists else [np.concatenate(blocks)])
        ]
        arrays, buffers = map(list, zip(*pairs, strict=True))
        return arrays, buffers if per_rank and as_lists else buffers[0]

    input_arrays, input = side(inputs, operation.has_input_blocks)
    if operation.buffers == "in_place":
        output_arrays, output = input_arrays, input
    else:
        poisoned = [np.ones_like(block) for block in expected]
        output_arrays, output = side(poisoned, operation.has_output_blocks)
    with_splits = case.operation == "all_to_all" and case.uneven and not as_lists
    splits = [[len(block) for block in blocks] for blocks in (expected, inputs)] if with_splits else []

    call = call_torch if case.through_torch else functools.partial(call_communicator, group)
    for request in call(case, output, input, splits):
        if request is not None:
            request.wait()

    def joined_bytes(arrays):
        return b"".join(array.tobytes() for array in arrays)

    if case.operation in REDUCING and exact:
        # Only the sign of a zero depends on the order here.
        wide = [reference.widen(arrays[0], case.dtype) for arrays in (output_arrays, expected)]
        np.testing.assert_array_equal(*wide)
    else:
        is_right = joined_bytes(output_arrays) == joined_bytes(expected)
        assert is_right
    if output is not input:
        is_untouched = joined_bytes(input_arrays) == joined_bytes(inputs)
        assert is_untouched


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("ranks", [1, 2, 3, 4, 5])
def test_collectives_match_numpy(ranks, layout):
    with job(check, ranks, layout) as world:
        # A failure leaves the ranks out of step, so there is no shrinking.
        @settings(max_examples=40 * min(ranks, 3), phases=[Phase.generate])
        @given(cases(ranks))
        def holds(case):
            # On one host the order of a sum is known, so any floats must match bit for bit.
            world.call(case, layout != "shm", timeout=30)

        holds()
