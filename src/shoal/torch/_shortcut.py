"""A short way from `dist.all_reduce` to the core.

torch spends more time packing a call's options, and the group unpacking them, than a short all_reduce takes.
Tensor-parallel inference makes that call twice per layer and token. All but the plain synchronous case still goes
torch's way.
"""

from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch.autograd import profiler
from torch.distributed import distributed_c10d
from torch.overrides import has_torch_function_unary

from shoal.torch._collectives import REDUCTION_NAMES, Collectives
from shoal.torch._staging import DTYPES, as_raw

# By identity, since comparing torch's enums is slow too. The objects are kept so that their ids stay theirs.
_OPS = {name: getattr(dist.ReduceOp, name.upper()) for name in REDUCTION_NAMES}
_NAME_BY_ID = {id(op): name for name, op in _OPS.items()}
_COMPLEX = {index for dtype, index in DTYPES.items() if dtype.is_complex}
_observer: Callable[..., None] | None = None


def observe(observer: Callable[..., None]) -> None:
    """The tracer, which makes the call itself."""
    global _observer
    _observer = observer


def with_shortcut(long_way: Callable[..., Any], group_type: type[Collectives]) -> Callable[..., Any]:
    def all_reduce(tensor: Any, op: Any = _OPS["sum"], group: Any = None, async_op: bool = False) -> Any:
        world = distributed_c10d._world
        own: Any = world.default_pg if group is None else group
        if (
            type(own) is group_type
            and not async_op
            and "cpu" not in own._carried_devices
            and not profiler._is_profiler_enabled
            and not world.pg_coalesce_state
            and not has_torch_function_unary(tensor)
            and (name := _NAME_BY_ID.get(id(op)))
            and (raw := as_raw(tensor))
            and raw[2] not in _COMPLEX
        ):
            return _observer(own, tensor, raw, name) if _observer else own._native.all_reduce(raw, name)
        return long_way(tensor, op, group, async_op)

    return all_reduce
