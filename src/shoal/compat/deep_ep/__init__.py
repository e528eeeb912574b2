"""DeepEP's Python API on shoal.ep: `import shoal.compat.deep_ep as deep_ep`."""

import torch

from shoal.compat.deep_ep import utils
from shoal.compat.deep_ep._buffer import Buffer
from shoal.compat.deep_ep._config import Config
from shoal.compat.deep_ep._elastic import ElasticBuffer, EPHandle
from shoal.compat.deep_ep._events import EventHandle, EventOverlap

topk_idx_t = torch.int64

__all__ = [
    "Buffer",
    "Config",
    "EPHandle",
    "ElasticBuffer",
    "EventHandle",
    "EventOverlap",
    "topk_idx_t",
    "utils",
]
