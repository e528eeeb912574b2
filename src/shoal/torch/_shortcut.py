"""Short ways from torch.distributed's most frequent functions to the core.

torch spends more time packing a call's options, and the group unpacking them, than a short collective takes.
Tensor-parallel inference makes such calls several times per layer and token. All but the plain synchronous case
still goes torch's way, and as ranks may differ in that, both ways must give the core the same call.
"""

from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch.autograd import profiler
from torch.distributed import distributed_c10d
from torch.overrides import has_torch_function_unary

from shoal.torch._collectives import REDUCTION_NAMES, Collectives, element_splits
from shoal.torch._staging import DTYPES, Raw, as_raw

Function = Callable[..., Any]

# By identity, since comparing torch's enums is slow too. The objects are kept so that their ids stay theirs.
_OPS = {name: getattr(dist.ReduceOp, name.upper()) for name in REDUCTION_NAMES}
_NAME_BY_ID = {id(op): name for name, op in _OPS.items()}
_SUM = _OPS["sum"]
# torch may pass these on as another dtype.
_VIEWED = {index for dtype, index in DTYPES.items() if dtype.is_complex or "float8" in str(dtype)}
_observer: Function | None = None


def observe(observer: Function) -> None:
    """The tracer. It gets the group, a method's name with its arguments, and the core's call to make."""
    global _observer
    _observer = observer


def _if_plain(group: Any, async_op: bool) -> Any:
    """The group, if it is Shoal's and nothing in torch has a part in the call."""
    world = distributed_c10d._world
    own: Any = world.default_pg if group is None else group
    if (
        Collectives in type(own).__bases__
        and not async_op
        and "cpu" not in own._carried_devices
        and not profiler._is_profiler_enabled
        and not world.pg_coalesce_state
    ):
        return own
    return None


def _raw(tensor: Any) -> Raw | None:
    raw = None if has_torch_function_unary(tensor) else as_raw(tensor)
    return raw if raw and raw[2] not in _VIEWED else None


def _all_reduce(long_way: Function) -> Function:
    def all_reduce(tensor: Any, op: Any = _SUM, group: Any = None, async_op: bool = False) -> Any:
        if not (
            (own := _if_plain(group, async_op))
            and (name := _NAME_BY_ID.get(id(op)))
            and (raw := _raw(tensor))
        ):
            return long_way(tensor, op, group, async_op)
        if _observer:
            return _observer(own, ("allreduce", tensor, name), own._native.all_reduce, raw, name)
        return own._native.all_reduce(raw, name)

    return all_reduce


def _broadcast(long_way: Function) -> Function:
    def broadcast(
        tensor: Any, src: Any = None, group: Any = None, async_op: bool = False, group_src: Any = None
    ) -> Any:
        if not (
            (own := _if_plain(group, async_op))
            and (raw := _raw(tensor))
            and type(root := distributed_c10d._canonicalize_group_rank(own, src, group_src)) is int
            and 0 <= root < own._native.size
        ):
            return long_way(tensor, src, group, async_op, group_src)
        if _observer:
            return _observer(own, ("broadcast", tensor, root), own._native.broadcast, raw, root)
        return own._native.broadcast(raw, root)

    return broadcast


def _all_gather(long_way: Function) -> Function:
    def all_gather(output_tensor: Any, input_tensor: Any, group: Any = None, async_op: bool = False) -> Any:
        if not (
            (own := _if_plain(group, async_op))
            and (to := _raw(output_tensor))
            and (source := _raw(input_tensor))
        ):
            return long_way(output_tensor, input_tensor, group, async_op)
        if _observer:
            call = "all_gather_single", output_tensor, input_tensor
            return _observer(own, call, own._native.all_gather, to, source)
        return own._native.all_gather(to, source)

    return all_gather


def _reduce_scatter(long_way: Function) -> Function:
    def reduce_scatter(
        output: Any, input: Any, op: Any = _SUM, group: Any = None, async_op: bool = False
    ) -> Any:
        if not (
            (own := _if_plain(group, async_op))
            and (name := _NAME_BY_ID.get(id(op)))
            and (to := _raw(output))
            and (source := _raw(input))
        ):
            return long_way(output, input, op, group, async_op)
        if _observer:
            call = "reduce_scatter_single", output, input, name
            return _observer(own, call, own._native.reduce_scatter, to, source, name)
        return own._native.reduce_scatter(to, source, name)

    return reduce_scatter


def _all_to_all(long_way: Function) -> Function:
    def all_to_all(
        output: Any,
        input: Any,
        output_split_sizes: Any = None,
        input_split_sizes: Any = None,
        group: Any = None,
        async_op: bool = False,
    ) -> Any:
        if not (
            (own := _if_plain(group, async_op))
            and type(output_rows := [] if output_split_sizes is None else output_split_sizes) is list
            and type(input_rows := [] if input_split_sizes is None else input_split_sizes) is list
            and (to := _raw(output))
            and (source := _raw(input))
        ):
            return long_way(output, input, output_split_sizes, input_split_sizes, group, async_op)
        ranks = own._native.size
        splits = element_splits(output, output_rows, ranks), element_splits(input, input_rows, ranks)
        if _observer:
            call = "all_to_all_single", output, input, output_rows, input_rows
            return _observer(own, call, own._native.all_to_all, to, source, *splits)
        return own._native.all_to_all(to, source, *splits)

    return all_to_all


def _barrier(long_way: Function) -> Function:
    def barrier(group: Any = None, async_op: bool = False, *more: Any, **named: Any) -> Any:
        if more or named or not (own := _if_plain(group, async_op)) or own._carried is not None:
            return long_way(group, async_op, *more, **named)
        return _observer(own, ("barrier",), own._native.barrier) if _observer else own._native.barrier()

    return barrier


SHORTCUTS = {
    "all_reduce": _all_reduce,
    "broadcast": _broadcast,
    **dict.fromkeys(("all_gather_single", "all_gather_into_tensor"), _all_gather),
    **dict.fromkeys(("reduce_scatter_single", "reduce_scatter_tensor"), _reduce_scatter),
    "all_to_all_single": _all_to_all,
    "barrier": _barrier,
}
