"""Tuning for DeepEP's kernels, which Shoal takes and does not need."""

from dataclasses import dataclass

# Shoal sizes its memory by itself, but programs test these sizes against 0.
TOKEN_SIZE = 128


@dataclass
class Config:
    num_sms: int = 20
    num_max_nvl_chunked_send_tokens: int = 6
    num_max_nvl_chunked_recv_tokens: int = 256
    num_max_rdma_chunked_send_tokens: int = 6
    num_max_rdma_chunked_recv_tokens: int = 256

    def get_nvl_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        return TOKEN_SIZE

    def get_rdma_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        return TOKEN_SIZE
