"""One rank of a prefill or a decode server, as far as SGLang's NIXL transport is concerned.

The transport and the functions that compute its indices are SGLang's own. The name `nixl` means Shoal or NIXL,
depending on SHOAL_REPLACE. As a program, this answers calls that arrive as lines of JSON.
"""

import json
import os
import sys
import time
import zlib

import numpy as np
from sglang.srt.disaggregation.common.staging_buffer import compute_head_slice_params
from sglang.srt.disaggregation.nixl.conn import expand_page_indices_for_slice
from sglang.srt.disaggregation.nixl.transport import NixlTransport, Registration, StridedRun
from sglang.srt.disaggregation.transport.base import Result, Status
from sglang.srt.runtime_context import get_context

HEADS, HEAD_BYTES, PAGE = 8, 256, 16  # as in Llama 3 8B; a page has 16 tokens


class Rank:
    def __init__(self, threads: int, tp_size: int, tp_rank: int, buffers: int, pages: int) -> None:
        """There is a buffer for the keys of each layer, and one for its values."""
        with get_context().override_server_args(device="cpu"):
            self.transport = NixlTransport.create(
                backend="UCX", backend_params={}, num_threads=threads, gpu_id=0, init_timeout_s=60
            )
        self.tp_size, self.tp_rank, self.peers = tp_size, tp_rank, {}
        self.cache = np.zeros((buffers, pages, PAGE, HEADS // tp_size, HEAD_BYTES), np.uint8)
        self.bases, size = [each.ctypes.data for each in self.cache], self.cache[0].nbytes
        self.transport.register_all(
            [Registration(key, base, size, -1) for key, base in enumerate(self.bases)]
        )

    def describe(self) -> list:
        """The arguments of a peer's `connect`."""
        transport = self.transport
        return [transport.agent_name, transport.agent_metadata.hex(), self.bases, self.tp_size, self.tp_rank]

    def connect(self, name: str, metadata: str, bases: list[int], tp_size: int, tp_rank: int) -> None:
        """Prepares the lists that SGLang's NixlKVManager prepares for such a peer."""
        remote = self.transport.import_registration(
            agent_name=name,
            metadata=bytes.fromhex(metadata),
            bases=dict(enumerate(bases)),
            devices=dict.fromkeys(range(len(bases)), -1),
        )
        own_head, heads, their_head, _ = compute_head_slice_params(
            self.tp_size, tp_size, self.tp_rank, tp_rank, HEADS
        )
        # With equal layouts a block is a whole page, and otherwise some heads of one token.
        tokens = PAGE if tp_size == self.tp_size else 1
        length, groups = tokens * heads * HEAD_BYTES, max(tp_size // self.tp_size, 1)
        count, stride = self.cache.shape[1] * PAGE // tokens, tokens * HEADS // tp_size * HEAD_BYTES
        keys = range(len(bases))
        self.transport.prepare(
            None, "kv", [StridedRun(key, 0, length, length, count * groups) for key in keys]
        )
        self.transport.prepare(
            remote, "kv", [StridedRun(key, their_head * HEAD_BYTES, length, stride, count) for key in keys]
        )
        self.peers[tp_rank] = remote, PAGE // tokens, groups, own_head // heads

    def send(self, tp_rank: int, own_pages: list[int], their_pages: list[int]) -> Result:
        remote, blocks, groups, group = self.peers[tp_rank]
        shape = *self.cache.shape[:2], blocks
        handles = self.transport.write_prepared(
            src_layout="kv",
            src_indices=expand_page_indices_for_slice(np.array(own_pages, np.int32), *shape, groups, group),
            remote=remote,
            dst_layout="kv",
            dst_indices=expand_page_indices_for_slice(np.array(their_pages, np.int32), *shape),
        )
        while (result := self.transport.status_all(handles)).status is Status.PENDING:
            time.sleep(0)
        return result

    # ---- For the benchmark

    def fill(self, seed: int) -> None:
        words = self.cache.reshape(-1).view(np.uint64)
        words[:] = np.arange(len(words), dtype=np.uint64) * np.uint64(2 * seed + 1)

    def checksum(self, pages: list[int], heads: int) -> int:
        return zlib.crc32(np.ascontiguousarray(self.cache[:, pages, :, :heads]))

    def time(self, own_pages: list[int], their_pages: list[int], repeats: int) -> float:
        start = time.perf_counter()
        for _ in range(repeats):
            if (result := self.send(0, own_pages, their_pages)).status is not Status.DONE:
                sys.exit(result.reason)
        return (time.perf_counter() - start) / repeats


if __name__ == "__main__":
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # The libraries print their logs.
    threads, rank = int(os.environ["THREADS"]) * (sys.argv[2] == "initiator"), None
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        if method == "start":
            if rank:
                rank.transport.close()
            rank, method, arguments = Rank(threads, *arguments), "describe", []
        print(json.dumps(getattr(rank, method)(*arguments)), file=answers, flush=True)
