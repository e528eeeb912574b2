"""Tables of a made-up machine whose times are known everywhere."""

from shoal.ops import bus_factor

SIZES = [1 << power for power in range(8, 29)]


def ring_seconds(operation, size, ranks, rate=100e9):
    steps = (ranks - 1) * (2 if operation == "all_reduce" else 1)
    return 4e-6 + 1e-6 * steps + size * bus_factor(operation, ranks) / rate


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
