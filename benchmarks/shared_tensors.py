"""Tensors from the backend's allocator beside ordinary ones. Run it under torchrun."""

import torch
import torch.distributed as dist
from cases import Case
from harness import heading, race, ratio, row

from shoal.torch import backend_of
from shoal.units import MIB, format_seconds, format_size

SIZES = (2 * MIB, 16 * MIB, 128 * MIB)


def shared(tensor: torch.Tensor) -> torch.Tensor:
    backend = backend_of(dist.group.WORLD)
    return (
        backend.allocate_tensor(tensor.numel(), dtype=tensor.dtype, device=tensor.device)
        .view_as(tensor)
        .copy_(tensor)
    )


def main() -> None:
    dist.init_process_group("shoal")
    heading("Shared tensors, and their speed-up over ordinary ones", ["operation", *map(format_size, SIZES)])
    for operation in ("all_reduce", "reduce_scatter", "all_gather"):
        cells = []
        for nbytes in SIZES:
            ordinary, case = (Case(operation, nbytes, torch.float32) for _ in range(2))
            case.input, case.output = shared(case.input), shared(case.output)
            seconds = race(
                {"ordinary": ordinary.on(dist.group.WORLD), "shared": case.on(dist.group.WORLD)}, 1
            )
            cells.append(
                f"{format_seconds(seconds['shared'])}, {ratio(seconds['ordinary'] / seconds['shared'])}"
            )
        row([operation, *cells])
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
