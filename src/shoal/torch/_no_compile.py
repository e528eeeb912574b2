"""Keeps torch.compile out of Shoal.

After a graph break, torch.compile compiles whatever Python the eager code calls. It cannot trace raw addresses, and
it raises at any attribute of a process group that it does not know.
"""

from collections.abc import Callable
from contextlib import suppress
from types import CodeType, FunctionType
from typing import Any, TypeVar

import torch

Function = TypeVar("Function", bound=Callable[..., Any])
Class = TypeVar("Class", bound=type)


def skip_code(code: CodeType) -> CodeType:
    """Makes torch.compile skip the frames of `code`, and everything that they call."""
    with suppress(AttributeError):  # If torch lacks these internals, torch.compile raises in Shoal's code.
        frames: Any = torch._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(code, frames._FrameExecStrategy(skip, skip))
    return code


def never_compiled(function: Function) -> Function:
    """Makes torch.compile skip `function` and everything that it calls.

    torch.compiler.disable does the same, but it takes seconds to import and slows every call down.
    """
    vars(function)["_torchdynamo_disable"] = True
    skip_code(function.__code__)
    return function


def methods_never_compiled(kind: Class) -> Class:
    for member in vars(kind).values():
        if isinstance(function := getattr(member, "fget", member), FunctionType):
            never_compiled(function)
    return kind


def is_traced() -> bool:
    """Whether a tracer or a dispatch mode is active, which would miss work that is done through raw addresses."""
    return (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or torch._C._dispatch_tls_is_dispatch_key_included(torch._C.DispatchKey.PreDispatch)
    )
