"""Both modes on one process group."""

import weakref

import torch.distributed as dist

from shoal.ep._low_latency import LowLatency
from shoal.ep._throughput import Throughput
from shoal.ep._wire import Wire


class Modes:
    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self.wire = Wire(group)
        self.throughput, self.low_latency = Throughput(self.wire), LowLatency(self.wire)
        # A cycle would keep the pool's memory until the next collection.
        low_latency = weakref.proxy(self.low_latency)
        self.wire.stand_in = lambda notice: low_latency.stand_in(notice)
