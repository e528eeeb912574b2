"""What a call costs on its way to the core, by a fast path and through torch's dispatcher. Run it under torchrun.

It has one rank, so that no data moves.
"""

import os
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from harness import Batch, heading, race, row

from shoal.units import format_seconds

_FUNCTIONAL = torch.ops._c10d_functional


def calls(group: dist.ProcessGroup, tensor: torch.Tensor) -> dict[str, Callable[[], object]]:
    start = partial(dist.all_reduce, tensor, group=group, async_op=True)
    functional = partial(_FUNCTIONAL.all_reduce_, tensor, "sum", group.group_name)
    return {
        "all_reduce": partial(dist.all_reduce, tensor, group=group),
        "all_reduce, async, and its wait": lambda: start().wait(),
        "all_reduce, async, and its future": lambda: start().get_future().wait(),
        "functional all_reduce, and its wait": lambda: _FUNCTIONAL.wait_tensor(functional()),
    }


def group_with(backend: str, **variables: str) -> dist.ProcessGroup:
    os.environ.update(variables)
    dist.barrier(group := dist.new_group(backend=backend))
    for name in variables:
        del os.environ[name]
    return group


def main() -> None:
    dist.init_process_group("shoal")
    groups = {
        "Shoal": group_with("shoal"),
        "without fast paths": group_with("shoal", SHOAL_FAST_PATHS="0"),
        "and without the flight recorder": group_with(
            "shoal", SHOAL_FAST_PATHS="0", TORCH_FR_BUFFER_SIZE="0"
        ),
        "gloo": group_with("gloo"),
    }
    heading("A call on one rank", ["call", *groups])
    tensor = torch.ones(2)
    by_group = {name: calls(group, tensor) for name, group in groups.items()}
    for title in by_group["gloo"]:
        batches = {
            name: Batch(
                [each[title]] * 200, partial(tensor.fill_, 1), lambda: bool(tensor.eq(1).all()), dist.barrier
            )
            for name, each in by_group.items()
        }
        row([title, *map(format_seconds, race(batches).values())])
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
