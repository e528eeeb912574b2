"""Makes up output of nccl-tests, in each of its layouts."""

from shoal.ops import IN_BLOCKS, REDUCING, ROOTED, bus_bandwidth

SIZES = (1 << 10, 1 << 20, 1 << 30)
TIMES = (20e-6, 75.5e-6, 9876e-6)


def log(operation="all_reduce", layout="2022", ranks=16, listed=None, slowdown=1.0, wrong=0):
    modern = layout in ("2022", "2025", "2026")
    labels = {
        "redop": "sum" if operation in REDUCING or operation == "send_recv" else "none",
        "root": 0 if operation in ROOTED else -1,
    }
    if not modern:
        labels = {
            name: value
            for name, value in labels.items()
            if operation in (REDUCING if name == "redop" else ROOTED)
        }
    block = {"2017": "time algbw busbw res", "2019": "time algbw busbw error"}.get(
        layout, "time algbw busbw #wrong"
    )
    if layout == "2026":
        block = "cputime algbw busbw #wrong i_min i_max i_p99 i_cv%"
    lines = ["# nThread 1 nGpus 1 minBytes 1024 maxBytes 1073741824 step: 1024(factor)", "# Using devices"]
    if layout in ("2025", "2026"):
        lines[:0] = [
            "# nccl-tests version 2.17.8 nccl-headers=22902 nccl-library=22902",
            f"# Collective test starting: {operation}_perf",
        ]
    for rank in range(ranks) if listed is None else listed:
        who = {"2017": "", "2019": "Pid 7 "}.get(layout, "Group  0 Pid 7 ")
        lines.append(f"#  Rank {rank:2} {who}on gpu{rank // 8:02} device  {rank % 8} [0000:1b:00] Made-up X1")
    header = (
        "bytes N type " + " ".join(labels).replace("redop", "op")
        if layout == "2017"
        else "size count type " + " ".join(labels)
    )
    lines.append(f"#  {header}  {block}  {block}" + " timestamp" * (layout == "2026"))
    for size, seconds in zip(SIZES, TIMES, strict=True):
        seconds *= slowdown
        time = f"{seconds * 1e3:.4f}" if layout == "2017" else f"{seconds * 1e6:.2f}"
        figures = (
            f"{time} {size / seconds / 1e9:.2f} {bus_bandwidth(operation, size, ranks, seconds) / 1e9:.2f}"
        )
        figures += f" {wrong if modern else '5e-07'}" + " 1.0 3.0 2.9 4.5" * (layout == "2026")
        count = size // 4 // (ranks if operation in IN_BLOCKS else 1)
        row = f"{size:12} {count:12}  float  {'  '.join(map(str, labels.values()))}   {figures}   {figures}"
        lines.append(row + " 2026-01-02 03:04:05" * (layout == "2026"))
    return "\n".join([*lines, "# Out of bounds values : 0 OK", "# Avg bus bandwidth    : 1.5", ""])
