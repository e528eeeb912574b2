"""DeepEP's settings for tuning its kernels, which Shoal accepts and ignores."""

from dataclasses import dataclass

# Every size hint returns this. Shoal needs no such buffer, but programs check that the hints are above 0.
DUMMY_SIZE = 128


@dataclass
class Config:
    num_sms: int = 20
    num_max_nvl_chunked_send_tokens: int = 6
    num_max_nvl_chunked_recv_tokens: int = 256
    num_max_rdma_chunked_send_tokens: int = 6
    num_max_rdma_chunked_recv_tokens: int = 256

    def get_nvl_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        return DUMMY_SIZE

    get_rdma_buffer_size_hint = get_nvl_buffer_size_hint
