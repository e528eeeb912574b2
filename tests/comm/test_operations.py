"""The table of operations in Python, the one in C++ and the type stubs describe the same collectives.

test_properties.py checks their results.
"""

import ast
from pathlib import Path

import numpy as np
import pytest

import shoal
from shoal import _core
from shoal.ops import COLLECTIVES, TABLE
from support.ranks import run_ranks

BUFFER_ARGUMENTS = {
    "none": ["timeout"],
    "in_place": ["buffer"],
    "gather": ["output", "input"],
    "scatter": ["output", "input"],
    "exchange": ["output", "input", "output_splits", "input_splits"],
}


def arguments_in(function):
    return [argument.arg for argument in function.args.args]


def test_the_core_has_no_collective_that_the_table_lacks():
    methods = {name for name in vars(_core.Group) if not name.startswith("_")}
    assert methods - {"send", "recv", "abort", "close", "rank", "size", "timeout"} == set(COLLECTIVES)


@pytest.mark.parametrize("name", list(COLLECTIVES))
def test_the_binding_and_its_stub_take_what_the_table_says(name):
    operation = TABLE[name]
    options = ["root"] * operation.is_rooted + ["op"] * operation.reduces
    expected = ["self", *BUFFER_ARGUMENTS[operation.buffers], *options, "async_op"]
    signature = getattr(_core.Group, name).__doc__.splitlines()[0]
    assert arguments_in(ast.parse(f"def {signature}: ...").body[0]) == expected
    stubs = ast.parse(Path(shoal.__file__).with_name("_core.pyi").read_text())
    (group,) = [node for node in stubs.body if getattr(node, "name", "") == "Group"]
    assert [arguments_in(node) for node in group.body if getattr(node, "name", "") == name] == [expected]


@pytest.mark.parametrize("name", [name for name in COLLECTIVES if TABLE[name].buffers != "none"])
def test_a_rank_with_another_dtype_fails_every_rank(name):
    operation = TABLE[name]

    def body(place):
        group, dtype = place.communicator(), np.int32 if place.rank == 2 else np.float32
        has_blocks = [operation.has_output_blocks, operation.has_input_blocks]
        buffers = [np.zeros(12 if blocks else 4, dtype) for blocks in has_blocks]
        buffers = buffers[:1] if operation.buffers == "in_place" else buffers
        with pytest.raises(shoal.MismatchError, match=rf"called {name}\(.*int32"):
            getattr(group, name)(*buffers, *[0] * operation.is_rooted)

    run_ranks(body, 3, timeout=30)
