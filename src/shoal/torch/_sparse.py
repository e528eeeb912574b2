"""The sum of sparse COO tensors: every rank gathers all entries, in rank order, and coalesces them."""

import zlib

import torch
from torch import Tensor

from shoal import _core
from shoal.errors import MismatchError, UsageError
from shoal.ops import Reduction
from shoal.torch._staging import Staging


def _gather(group: _core.Group, own: Tensor, counts: list[int], timeout: float | None) -> Tensor:
    whole = own.new_empty((sum(counts), *own.shape[1:]))
    staging = Staging()
    request = group.all_gather(
        [staging.write(block) for block in whole.split(counts)], staging.read(own), True
    )
    if timeout:
        request._set_timeout(timeout)
    try:
        request.wait()
    except KeyboardInterrupt:
        group.abort()  # The other ranks would wait for the exchanges that follow.
        raise
    return whole


def sparse_all_reduce(
    group: _core.Group, tensor: Tensor, reduction: Reduction, timeout: float | None
) -> None:
    """Blocks, because the size of the second exchange is the result of the first."""
    if reduction != "sum":
        raise UsageError(f"sparse tensors can only be reduced with sum, not with {reduction}")
    with torch.no_grad():
        own = tensor.detach().coalesce().cpu()
        kind = f"{own.dtype} {list(own.shape)} with {own.sparse_dim()} sparse dimensions"
        header = torch.tensor([[own._nnz(), zlib.crc32(kind.encode())]], device="cpu")
        counts, kinds = _gather(group, header, [1] * group.size, timeout).T.tolist()
        if len(set(kinds)) > 1:
            other = next(rank for rank, theirs in enumerate(kinds) if theirs != kinds[group.rank])
            group.abort()
            raise MismatchError(
                f"ranks disagree on a sparse all_reduce: the group's rank {group.rank} has {kind}, "
                f"but its rank {other} has another dtype or shape"
            )
        indices = _gather(group, own.indices().T, counts, timeout).T
        values = _gather(group, own.values(), counts, timeout)
        total = torch.sparse_coo_tensor(indices, values, own.shape, check_invariants=False).coalesce()
        tensor.copy_(total.to(tensor.device))
