"""The methods of FakeGpu on a real GPU, so that the same tests run on both."""

import torch

from support.devices import GPUS

_CYCLES_PER_SECOND = 1_500_000_000


class RealGpu:
    def __init__(self, rank):
        self.device = torch.device("cuda", rank % GPUS)
        torch.cuda.set_device(self.device)

    def put(self, tensor):
        return tensor.to(self.device)

    def get(self, tensor):
        return tensor.cpu()

    def sleep(self, seconds):
        torch.cuda._sleep(int(seconds * _CYCLES_PER_SECOND))

    def other_stream(self):
        return torch.cuda.stream(torch.cuda.Stream())

    def capture(self, function):
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            function()
        return graph.replay
