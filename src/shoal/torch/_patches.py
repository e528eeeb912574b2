"""All that Shoal changes inside torch.distributed, and all that depends on torch's version.

Each patch passes on untouched what does not concern a Shoal group. This file is loaded by `import torch`, so it
imports the rest of Shoal only when a group needs it.
"""

import functools
import inspect
import os
import sys
import warnings
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from shoal.errors import ShoalError
from shoal.torch._eager import never_compiled

NAME = "shoal"
_PLUGIN = NAME.upper()
_NEWEST_KNOWN = (2, 15)
_c10d: Any = getattr(dist, "distributed_c10d", None)


def install() -> None:
    if not dist.is_available() or NAME in dist.Backend.backend_list:
        return
    devices = ["cpu", "cuda"]
    dist.Backend.register_backend(NAME, _refuse_unpatched, extended_api=True, devices=devices)
    patches: dict[str, Callable[..., Any]] = {
        "_new_process_group_helper": _new_process_group_helper,
        "_get_split_source": _get_split_source,
        "_set_pg_timeout": _set_pg_timeout,
        "monitored_barrier": _monitored_barrier,
        "batch_isend_irecv": _batch_isend_irecv,
    }
    if not all(hasattr(_c10d, name) for name in patches):
        if os.environ.get("SHOAL_REPLACE"):
            warnings.warn(
                f"SHOAL_REPLACE is ignored: Shoal does not know torch {torch.__version__}", stacklevel=1
            )
        return
    # Up to 2.13, any registered plugin changes the default backend of groups like "cpu:gloo".
    del dist.Backend._plugins[_PLUGIN]
    for name, patch in patches.items():
        patch_function(name, patch)
    if hasattr(_c10d, "_maybe_attach_flight_recorder"):
        patch_function("_maybe_attach_flight_recorder", _maybe_attach_flight_recorder)


@functools.cache
def watch_group_creation(patch: Callable[..., Any]) -> None:
    if dist.is_available() and hasattr(_c10d, "_new_process_group_helper"):
        patch_function("_new_process_group_helper", patch)


def patch_function(name: str, patch: Callable[..., Any]) -> None:
    """`patch` gets the original, and then the arguments."""
    original = getattr(_c10d, name)

    @never_compiled
    @functools.wraps(original)
    def patched(*args: Any, **kwargs: Any) -> Any:
        return patch(original, *args, **kwargs)

    for module in (_c10d, dist):
        if getattr(module, name, None) is original:
            setattr(module, name, patched)


def speed_up(name: str, improve: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """Swaps the body inside the decorator of a function of torch.distributed, which stays the same object for all
    that have imported it, and for torch.compile. Only where the body is known; other versions just go without."""
    version = tuple(int(part) for part in torch.__version__.split(".")[:2])
    outer: Any = getattr(_c10d, name, None)
    for cell in getattr(outer, "__closure__", None) or ():
        inner: Any = cell.cell_contents
        is_torchs_own = getattr(getattr(inner, "__code__", None), "co_filename", None) == _c10d.__file__
        if version <= _NEWEST_KNOWN and is_torchs_own and inner is getattr(outer, "__wrapped__", None):
            faster = never_compiled(improve(cell.cell_contents))
            ours, theirs = map(inspect.getfullargspec, (faster, inner))
            if ours.args == (theirs.args[: len(ours.args)] if ours.varkw else theirs.args):
                cell.cell_contents = faster


def _refuse_unpatched(*_: object) -> None:
    raise ShoalError(f"Shoal does not know torch {torch.__version__}; it is tested with 2.11 to 2.16")


def _as_shoal(group: object) -> Any:
    """The group (None: the default one) if it is Shoal's, else None."""
    group = dist.GroupMember.WORLD if group is None else group
    module = sys.modules.get("shoal.torch._group")
    return group if module and isinstance(group, module.ShoalProcessGroup) else None


# ---- Creating groups


def _devices_for_shoal(backends: dict[str, str]) -> list[str]:
    from shoal.settings import replaces_gloo

    names = {NAME}
    if replaces_gloo() and "nccl" in backends.values():
        warnings.warn(
            "SHOAL_REPLACE=gloo leaves groups that contain NCCL alone, because Shoal has not been tested on a "
            'GPU; to use it there, ask for "cpu:shoal,cuda:nccl"',
            stacklevel=1,
        )
    elif replaces_gloo():
        names.add("gloo")
    return [device for device, backend in backends.items() if backend in names]


def _new_process_group_helper(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """torch drops all other backends once one is a Python class, so they are made first, and carried."""
    given = dict(inspect.signature(original).bind(*args, **kwargs).arguments)
    asked = given["backend"]
    if NAME not in str(asked).lower() and not os.environ.get("SHOAL_REPLACE"):
        return original(**given)
    config = _c10d.BackendConfig(asked)
    backends = config.get_device_backend_map()
    devices = _devices_for_shoal(backends)
    if not devices:
        return original(**given)

    carried = None
    others = ",".join(f"{device}:{name}" for device, name in backends.items() if device not in devices)
    device_id = given.get("device_id")
    if others:
        their_id = device_id if device_id is not None and device_id.type not in devices else None
        carried, store = original(**{**given, "backend": others, "device_id": their_id})
        if store is None or _as_shoal(carried):  # not a member, or the group's tag was known
            return carried, store
        _forget(carried, given["group_name"])

    def create(options: Any, _: object) -> Any:
        from shoal.torch._group import ShoalProcessGroup

        group = ShoalProcessGroup(
            options.store,
            options.group_rank,
            options.global_ranks_in_group or range(options.group_size),
            options.timeout,
            name=given["group_name"],
            description=given.get("group_desc") or "undefined",
            backend=backends[devices[0]],
            devices=devices,
            carried=carried,
        )
        if device_id is not None:
            group.bound_device_id = device_id
        return group

    dist.Backend._plugins[_PLUGIN] = dist.Backend._BackendPlugin(create, True)
    try:
        group, store = original(**{**given, "backend": NAME, "device_id": None})
    finally:
        dist.Backend._plugins.pop(_PLUGIN, None)
    if store is not None:
        _c10d._world.pg_map[group] = (asked, store)
        _c10d._world.pg_backend_config[group] = str(config)
    return group, store


def _forget(group: dist.ProcessGroup, name: str) -> None:
    world = _c10d._world
    for table in (
        world.pg_map,
        world.pg_names,
        world.pg_backend_config,
        world.pg_to_tag,
        world.pg_group_ranks,
    ):
        table.pop(group, None)
    for tagged in world.tags_to_pg.values():
        tagged[:] = [other for other in tagged if other is not group]
    _c10d._unregister_process_group(name)
    if hook := getattr(world, "pg_flight_recorder_hooks", {}).pop(group, None):
        hook.remove()


def _maybe_attach_flight_recorder(original: Callable[..., Any], group: Any, *args: Any) -> None:
    """From 2.15. The hook asks for a C++ backend, which a Python group lacks."""
    if not _as_shoal(group):
        original(group, *args)


def _get_split_source(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """NCCL can only be split from NCCL."""
    source = original(*args, **kwargs)
    return None if source is not None and _as_shoal(source) else source


def split_carried(carried: dist.ProcessGroup, ranks: list[int], **options: Any) -> Any:
    """`device_types` is new in 2.13."""
    return carried.split_group(ranks, **{name: value for name, value in options.items() if value is not None})


@functools.cache
def idle_gloo() -> Any:
    """DDP's logger takes any group named gloo for the real class, and reads its thread count. This one-rank
    backend is there to be read. It is never destroyed, which would hang in a forked child."""
    import ctypes

    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._devices = [gloo.create_device(hostname="127.0.0.1")]
    backend = gloo(dist.HashStore(), 0, 1, options)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(backend))
    return backend


@functools.cache
def replace_builtin_fp16_hook() -> None:
    """The C++ hook cannot read a Python future. The Python hook computes the same."""
    ddp: Any = torch.nn.parallel.DistributedDataParallel
    original = ddp._register_builtin_comm_hook

    @functools.wraps(original)
    def register(self: Any, comm_hook_type: Any) -> Any:
        if comm_hook_type != dist.BuiltinCommHookType.FP16_COMPRESS or not _as_shoal(self.process_group):
            return original(self, comm_hook_type)
        from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

        return self.register_comm_hook(self.process_group, fp16_compress_hook)

    ddp._register_builtin_comm_hook = register


@functools.cache
def route_all_gather_out() -> Any:
    """Inductor emits this operator, whose C++ calls a method that Python groups cannot override."""
    name = "all_gather_into_tensor_out"
    library = torch.library.Library("_c10d_functional", "IMPL")

    @never_compiled
    def kernel(
        original: Any, keys: Any, input: torch.Tensor, size: int, group: Any, *, out: torch.Tensor
    ) -> Any:
        own = _as_shoal(_c10d._resolve_process_group(group) if isinstance(group, str) else group)
        if not own:
            return original.call_boxed(keys, input, size, group, out=out)
        torch._C._distributed_c10d._register_work(out, own.all_gather_single(out, input))
        return out

    for key in ("CPU", "CUDA"):
        original = torch.library.get_kernel(f"_c10d_functional::{name}", key)
        library.impl(name, functools.partial(kernel, original), key, with_keyset=True)
    return library  # the kernels last as long as it does


# ---- Calls that look for a backend by its name or type


def _set_pg_timeout(original: Callable[..., Any], timeout: timedelta, group: Any = None) -> Any:
    own = _as_shoal(group)
    return own.set_timeout(timeout) if own else original(timeout, group)


def _monitored_barrier(
    original: Callable[..., Any], group: Any = None, timeout: Any = None, wait_all_ranks: bool = False
) -> Any:
    """Up to 2.13, torch refuses any backend not named gloo."""
    own = _as_shoal(group)
    if not own:
        return original(group, timeout, wait_all_ranks)
    return own.monitored_barrier(
        timedelta(seconds=timeout) if isinstance(timeout, int | float) else timeout, wait_all_ranks
    )


def _batch_isend_irecv(original: Callable[..., Any], p2p_op_list: Any) -> Any:
    """Up to 2.13, torch batches only for its own group class, and NCCL deadlocks on unbatched exchanges."""
    _c10d._check_p2p_op_list(p2p_op_list)
    own = _as_shoal(p2p_op_list[0].group)
    device = p2p_op_list[0].tensor.device
    if not own or not own._get_backend(device).supports_coalescing:
        return original(p2p_op_list)
    with _c10d._coalescing_manager(own, device, async_ops=True) as batch:
        for op in p2p_op_list:
            peer = {"group_dst" if op.op is dist.isend else "group_src": op.group_peer}
            op.op(op.tensor, group=op.group, tag=op.tag, **peer)
    return batch.works
