"""Expert parallelism: tokens go to the ranks that hold their experts, and the experts' results come back.

_dispatcher.py has the public calls. A mode (_throughput.py or _low_latency.py) checks a call with all ranks
(_group.py) and computes its index arrays (_layout.py). A transport (_transport.py) then moves the rows.
"""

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
from shoal.ep._planning import token_in_rank_mask
from shoal.ep._results import Batched, Combined, Dispatched, Pending
from shoal.ep._routing import Routing, ThroughputRouting
from shoal.ep._runtime import Runtime
from shoal.ep._throughput import RoutingRequest, experts_of_rows, weights_of_rows

__all__ = ["Batched", "Combined", "Dispatched", "Dispatcher", "Pending", "Routing", "dequantize", "quantize"]
