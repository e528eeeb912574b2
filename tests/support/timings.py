"""Tables of a made-up machine whose times are known everywhere."""

import random

from shoal.ops import bus_factor

NOISE = 0.06
SIZES = [1 << power for power in range(8, 29)]


def ring_seconds(operation, size, ranks, rate=100e9):
    steps = (ranks - 1) * (2 if operation == "all_reduce" else 1)
    return 4e-6 + 1e-6 * steps + size * bus_factor(operation, ranks) / rate


def noisy_seconds(operation, size, ranks, nodes, seed=0):
    """A less tidy machine, with noise, a slower protocol for small sizes, and links that 8 ranks must share."""
    steps = (ranks - 1) * (2 if operation == "all_reduce" else 1)
    rate = (200e9 if nodes == 1 else 100e9) / (2 if size < 1 << 18 else 1) / (1.1 if ranks >= 8 else 1)
    noise = random.Random(f"{seed} {operation} {size} {ranks}").lognormvariate(0, NOISE)
    return (
        4e-6 + steps * (1e-6 if nodes == 1 else 2e-6) + size * bus_factor(operation, ranks) / rate
    ) * noise


def write_table(
    path,
    ranks=(2, 4, 8),
    sizes=SIZES,
    operations=("all_reduce", "all_gather"),
    device="X1",
    version="1",
    seconds=ring_seconds,
):
    rows = [
        f"{version},{device},{operation},half,{count},{size // 2},{seconds(operation, size, count) * 1e3:.9g}\n"
        for operation in operations
        for count in ranks
        for size in sizes
    ]
    path.write_text("version,device,op_name,nccl_dtype,num_gpus,message_size,latency\n" + "".join(rows))
    return path


def write_timings(path, layouts, seconds, sizes=SIZES):
    """`layouts` are pairs of ranks and nodes."""
    rows = [
        f"all_gather,X1,half,{ranks},{nodes},{size},{seconds(size, ranks, nodes) * 1e6:.9g}\n"
        for ranks, nodes in layouts
        for size in sizes
    ]
    path.write_text("op,device,dtype,num_gpus,num_nodes,bytes,time_us\n" + "".join(rows))
    return path
