"""Expert parallelism: tokens go to the ranks that hold their experts, and the experts' results come back."""

from shoal.ep._checks import (
    INDICES,
    check_count,
    check_num_experts,
    check_rows,
    check_tensor,
    check_tokens,
    read_experts,
)
from shoal.ep._dispatcher import Dispatcher
from shoal.ep._fp8 import dequantize, quantize
from shoal.ep._modes import Modes
from shoal.ep._planning import ranks_wanting
from shoal.ep._results import Batched, Combined, Dispatched, Pending
from shoal.ep._routing import Routing, ThroughputRouting
from shoal.ep._throughput import Choices, experts_of_rows, weights_of_rows

__all__ = ["Batched", "Combined", "Dispatched", "Dispatcher", "Pending", "Routing", "dequantize", "quantize"]
