"""Swaps the body of a function of torch.distributed, but only if its source is one that Shoal was tested with."""

import ast
import functools
import inspect
import zlib
from collections.abc import Callable
from types import CellType, FunctionType
from typing import Any

from torch.distributed import distributed_c10d

from shoal.torch._no_compile import skip_code

Function = Callable[..., Any]

# The digests of torch 2.11 to 2.16. CONTRIBUTING.md says how to add one.
KNOWN: dict[str, tuple[str, ...]] = {
    "all_gather": ("e8160c07", "a094270a", "f774b689"),
    "all_gather_into_tensor": ("8164f1a5",),
    "all_gather_single": ("cc3c16e5", "d125f764", "ec1a7008"),
    "all_reduce": ("65eae0f6", "53acc2ec", "00ad0e91"),
    "all_to_all": ("06db7777", "803b7afd", "41cde05c"),
    "all_to_all_single": ("57172490", "4828d887", "b458cd11", "8d08ef0f"),
    "barrier": ("f70423e2", "9fee7b82", "e60455b8"),
    "batch_isend_irecv": ("dc59a1ea", "a05643f1", "0f3a53af"),
    "broadcast": ("2fb63207", "d974f370", "f8974b84", "47ec031e"),
    "gather": ("a151a0a0", "7df63b4a", "4ba67430", "f6a01728", "f126f8ea"),
    "irecv": ("e926e177", "3d1829cc"),
    "isend": ("3f6ba5df", "4b5d6498"),
    "recv": ("db5cf090", "ad772d17"),
    "reduce": ("465aaf94", "910a044e", "9e274c04", "f69f8b11"),
    "reduce_scatter": ("9d46fa18", "43ece240", "89d5dfb9", "5f10ce36"),
    "reduce_scatter_single": ("b6a42379", "46787479", "feac29bd"),
    "reduce_scatter_tensor": ("dff5410a",),
    "scatter": ("1a9c004c", "04b54d59", "4e542b32"),
    "send": ("7a3a413d", "6599f16b"),
}
# The functions that do most of another function's work, and so count in its digest.
_CALLEES = {"send": ("isend",), "recv": ("irecv",), "batch_isend_irecv": ("isend", "irecv")}
# These have no decorator, so their code is swapped.
_UNDECORATED = ("isend", "irecv", "batch_isend_irecv")


def _code_lines(function: Function) -> list[str]:
    source = inspect.getsource(function)
    definition: Any = ast.parse(source).body[0]
    lines = source.splitlines()
    if ast.get_docstring(definition):
        del lines[definition.body[0].lineno - 1 : definition.body[0].end_lineno]
    return [line for line in lines if line.strip() and not line.lstrip().startswith("#")]


def digest_of(*functions: Function) -> str:
    """A checksum of the functions' source, without their docstrings and comment lines."""
    code = [line for function in functions for line in _code_lines(function)]
    return format(zlib.crc32("\n".join(code).encode()), "08x")


def _cell_with_body(function: Any) -> CellType | None:
    """The closure cell in which the innermost decorator holds the function's body."""
    while inner := getattr(function, "__wrapped__", None):
        if not hasattr(inner, "__wrapped__"):
            cells = getattr(function, "__closure__", None) or ()
            return next((cell for cell in cells if cell.cell_contents is inner), None)
        function = inner
    return None


def _forward(*positional: Any, _fast_path: Function, **named: Any) -> Any:
    return _fast_path(*positional, **named)


def _swap_code(function: Any, make_fast_path: Callable[[Function], Function]) -> None:
    body = FunctionType(function.__code__, function.__globals__, argdefs=function.__defaults__)
    functools.update_wrapper(body, function)
    del vars(body)["__wrapped__"]
    function.__kwdefaults__ = {"_fast_path": make_fast_path(body)}
    function.__wrapped__, function.__signature__ = body, inspect.signature(body)  # These serve `inspect`.
    function.__code__ = skip_code(_forward.__code__.replace(co_name=body.__name__))


def _is_wrapped_by_others(function: Any) -> bool:
    return hasattr(function, "__wrapped__") and "_fast_path" not in (function.__kwdefaults__ or ())


def swap_body(name: str, make_fast_path: Callable[[Function], Function]) -> str | None:
    """Replaces the body with `make_fast_path(body)`, or returns why it cannot.

    The function stays the same object, for modules that have imported it and for torch.compile and P2POp, which
    recognize it by identity.
    """
    try:
        function = getattr(distributed_c10d, name)
        cell = _cell_with_body(function)
        is_bare = name in _UNDECORATED and not hasattr(function, "__wrapped__")
        if cell is None and not is_bare:
            return "it is not torch's own, or its decorators have changed"
        callees = [getattr(distributed_c10d, callee) for callee in _CALLEES.get(name, ())]
        if any(map(_is_wrapped_by_others, callees)):
            return "it would skip another library's wrapper around isend or irecv"
        if (digest := digest_of(cell.cell_contents if cell else function, *callees)) not in KNOWN[name]:
            return f"torch has changed it, to digest {digest}"
    except (AttributeError, OSError, SyntaxError, TypeError, ValueError):
        return "its source cannot be read"
    if cell:
        cell.cell_contents = make_fast_path(cell.cell_contents)
    else:
        _swap_code(function, make_fast_path)
    return None
