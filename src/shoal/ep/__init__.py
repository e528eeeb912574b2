"""Expert parallelism: tokens go to the ranks that hold their experts, and the experts' results come back."""

from shoal.ep._dispatcher import Dispatcher
from shoal.ep._fp8 import dequantize, quantize
from shoal.ep._results import Batched, Combined, Dispatched, Pending
from shoal.ep._routing import Routing

__all__ = ["Batched", "Combined", "Dispatched", "Dispatcher", "Pending", "Routing", "dequantize", "quantize"]
