"""Makes torch's operations on CPU tensors behave as they would on the fake GPU.

Outside a capture, an operation first waits for the current stream. In a capture it is recorded for the graph, and
anything that would bring a value to the host fails. New memory is full of junk, and is never used again.
"""

from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from shoal import device as gpu
from shoal.compat.deep_ep import _events

_ALLOCATIONS = ("empty", "new_empty", "empty_like", "empty_strided", "new_empty_strided")


def _on_meta(tensor):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


class _InStreams(TorchDispatchMode):
    def __init__(self, fake):
        super().__init__()
        self._fake = fake

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        fake, kwargs = self._fake, kwargs or {}
        if function.is_view:
            return function(*args, **kwargs)
        if function._opname in _ALLOCATIONS:
            result = function(*args, **kwargs)
            result.untyped_storage().fill_(0xAB)
        elif fake.is_capturing:
            result = self._record(function, args, kwargs)
        else:
            fake.finish_queued_work()
            result = function(*args, **kwargs)
        fake._kept += [
            each.untyped_storage() for each in tree_leaves(result) if isinstance(each, torch.Tensor)
        ]
        return result

    def _record(self, function, args, kwargs):
        if function._schema.is_mutable:
            self._fake.call_in_stream(lambda: function(*args, **kwargs))
            return args[0]
        # On the meta device, an operation fails if its result's shape or a Python value depends on the data.
        on_meta = tree_map_only(torch.Tensor, _on_meta, (args, kwargs))
        like = function(*on_meta[0], **on_meta[1] | ({"device": "meta"} if kwargs.get("device") else {}))
        result = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype)
        self._fake.call_in_stream(lambda: result.copy_(function(*args, **kwargs)))
        return result


def _streams_module(fake):
    """The part of torch.cuda that DeepEP's events use."""

    class Stream:
        def __init__(self, priority=0, handle=None):
            self.handle = fake._driver.fake_stream() if handle is None else handle

        def record_event(self):
            return fake._driver.fake_record(self.handle)

        def wait_event(self, event):
            fake._driver.fake_wait(self.handle, event)

        def wait_stream(self, other):
            self.wait_event(other.record_event())

    return SimpleNamespace(
        Stream=Stream,
        current_stream=lambda: Stream(handle=fake.stream),
        stream=lambda stream: fake._using(stream.handle),
    )


def install(fake):
    def after_the_stream(read):
        return lambda *args, **kwargs: (fake.finish_queued_work(), read(*args, **kwargs))[1]

    torch.Tensor.tolist, torch.Tensor.numpy = map(after_the_stream, (torch.Tensor.tolist, torch.Tensor.numpy))
    torch.Tensor.record_stream = lambda tensor, stream: None
    module = _streams_module(fake)
    _events._device_module = lambda: module
    gpu.has_streams, gpu.is_capturing = gpu.is_gpu, lambda: fake.is_capturing
    gpu.finish_queued_work = lambda _: fake.finish_queued_work()
    gpu.finish_all_work = lambda _: fake._driver.fake_synchronize_all()
    _InStreams(fake).__enter__()
