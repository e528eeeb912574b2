"""The state of both modes on one process group, which a Dispatcher or one of DeepEP's buffers holds."""

import weakref

import torch.distributed as dist

from shoal.ep._group import ExpertGroup
from shoal.ep._low_latency import LowLatency
from shoal.ep._throughput import Throughput


class Runtime:
    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self.group = ExpertGroup(group)
        self.throughput, self.low_latency = Throughput(self.group), LowLatency(self.group)
        # A reference cycle would keep the pool's memory until the next garbage collection.
        low_latency = weakref.proxy(self.low_latency)
        self.group.join_without_data = lambda signature: low_latency.join_without_data(signature)
