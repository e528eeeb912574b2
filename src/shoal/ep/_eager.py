"""Keeps torch.compile out of the calls, whose NumPy and raw addresses it cannot trace."""

import sys
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

import torch

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def never_compiled(method: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """torch.compiler.disable would import the compiler, which takes seconds."""
    disabled = torch._disable_dynamo(method)

    @wraps(method)
    def call(*arguments: Arguments.args, **named: Arguments.kwargs) -> Result:
        return (disabled if "torch._dynamo" in sys.modules else method)(*arguments, **named)

    return call
