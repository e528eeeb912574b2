"""A request's KV cache through SGLang's transport, on Shoal and on NIXL. `make benchmark-engines` runs it."""

import statistics
import sys
import time
from contextlib import ExitStack

import numpy as np
import psutil
from harness import ratio
from transfers import ROUNDS, Processes, table

from shoal.compat import nixl
from shoal.units import format_seconds

BUFFERS, PAGES, REQUEST_PAGES = 64, 256, 128  # 32 layers, and a request of 2048 tokens
LAYOUTS = [(4, 4), (4, 2), (2, 4)]  # the tensor-parallel sizes of prefill and decode
# SGLang asks for 8 threads. NIXL also runs without them, and counts with its better time.
CONTENDERS = [
    ("Shoal", {"SHOAL_REPLACE": "nixl", "THREADS": "8"}),
    ("NIXL", {"THREADS": "8"}),
    ("NIXL", {"THREADS": "0"}),
]
LINKS = {"one host": {}, "TCP": {"SHOAL_TRANSPORT": "tcp", "UCX_TLS": "tcp"}}


def time_request(pair: Processes, seed: int, heads: int) -> float:
    generator = np.random.default_rng(seed)
    pages = [generator.permutation(PAGES)[:REQUEST_PAGES].tolist() for _ in range(2)]
    with pair.turn():
        pair.ask(0, "fill", seed)
        seconds = float(pair.ask(0, "time", *pages, 2))
        if len({pair.ask(side, "checksum", pages[side], heads) for side in (0, 1)}) > 1:
            sys.exit(f"{pair.engine} moved wrong bytes")
    return seconds


def requests(link: str) -> None:
    table(f"A request's KV cache, {link}", ["prefill TP", "decode TP", "Shoal", "NIXL", "speed-up"])
    with ExitStack() as stack:
        pairs = [Processes(stack, "kv_cache_rank.py", name, own | LINKS[link]) for name, own in CONTENDERS]
        for sizes in LAYOUTS:
            for pair in pairs:
                with pair.turn():
                    _, target = (pair.ask(side, "start", sizes[side], 0, BUFFERS, PAGES) for side in (0, 1))
                    pair.ask(0, "connect", *target)
            rounds = [
                [time_request(pair, seed, 8 // max(sizes)) for pair in pairs] for seed in range(1 + ROUNDS)
            ]
            ours, *theirs = map(statistics.median, zip(*rounds[1:], strict=True))
            cells = (
                *map(str, sizes),
                format_seconds(ours),
                format_seconds(min(theirs)),
                ratio(min(theirs) / ours, 1.5),
            )
            print(f"| {' | '.join(cells)} |", flush=True)


def strided_list() -> None:
    agent, memory = nixl.nixl_agent("strided"), np.empty((100, 1_000_000, 16), np.uint8)
    agent.register_memory([(part.ctypes.data, part.nbytes, 0, "") for part in memory], "DRAM")
    runs = np.array([(part.ctypes.data, 8, 0, 16, len(part)) for part in memory], np.uint64)
    before, start = psutil.Process().memory_info().rss, time.perf_counter()
    handle = agent.prep_xfer_dlist("NIXL_INIT_AGENT", runs, "DRAM")
    seconds, grown = time.perf_counter() - start, psutil.Process().memory_info().rss - before
    print(f"\nA strided list of 100 million blocks takes {format_seconds(seconds)} and {grown / 1e6:.2f} MB.")
    handle.release()


if __name__ == "__main__":
    strided_list()
    for each in sys.argv[1:] or LINKS:
        requests(each)
