"""Converts tokens to and from FP8, with one scale for each block of 128 elements of the hidden dimension."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from shoal import _core
from shoal.ep._checks import BLOCK, FP8, SUMMABLE, check_tensor
from shoal.torch import as_raw, is_traced

_FP8_MAX, _MIN_AMAX = 448.0, 1e-4


def _in_blocks(x: Tensor) -> Tensor:
    padded = pad(x, (0, -x.shape[-1] % BLOCK)) if x.shape[-1] % BLOCK else x
    return torch.unflatten(padded, -1, (padded.shape[-1] // BLOCK, BLOCK))


def quantize(x: Tensor, *, power_of_two: bool = False) -> tuple[Tensor, Tensor]:
    """Returns float8_e4m3fn [T, H] and its float32 scales [T, H / 128]. The last block may be shorter."""
    check_tensor("x", x, ("tokens", "hidden"), SUMMABLE)
    if is_traced() or not (raw := as_raw(x)):
        return _quantize_in_torch(x.detach(), power_of_two)
    rows, hidden = x.shape
    payload = x.new_empty((rows, hidden), dtype=torch.float8_e4m3fn)
    scales = x.new_empty((rows, -(-hidden // BLOCK)), dtype=torch.float32)
    address, _, dtype, _ = raw
    _core.quantize(dtype, address, payload.data_ptr(), scales.data_ptr(), rows, hidden, bool(power_of_two))
    return payload, scales


def _quantize_in_torch(x: Tensor, power_of_two: bool) -> tuple[Tensor, Tensor]:
    blocks = _in_blocks(x)
    amax = blocks.abs().amax(-1).float().clamp_(min=_MIN_AMAX)
    scales, factors = amax / _FP8_MAX, _FP8_MAX / amax
    if power_of_two:  # Each scale is rounded up, by carrying its mantissa into its exponent.
        scales = (scales.view(torch.int32) + 0x7FFFFF & 0x7F800000).view(torch.float32)
        factors = 1 / scales
    payload = blocks.to(torch.float32, copy=True).mul_(factors.unsqueeze(-1)).to(torch.float8_e4m3fn)
    return payload.flatten(1)[:, : x.shape[1]].contiguous(), scales


def packed_exponents(scales: Tensor) -> Tensor:
    """Converts scales that are powers of two to UE8M0, with four exponents in each int32."""
    exponents = (scales.view(torch.int32) >> 23).to(torch.uint8)
    words = scales.new_zeros((len(scales), -(-scales.shape[1] // 4)), dtype=torch.int32)
    if len(scales):
        words.view(torch.uint8)[:, : scales.shape[1]] = exponents
    return words


def dequantize(x: Tensor, scales: Tensor, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    """Undoes `quantize`, for any number of leading dimensions."""
    check_tensor("x", x, ("rows",) * (getattr(x, "ndim", 2) - 1) + ("hidden",), FP8)
    check_tensor("scales", scales, (*x.shape[:-1], -(-x.shape[-1] // BLOCK)), (torch.float32,), x)
    return (_in_blocks(x.float()) * scales.unsqueeze(-1)).flatten(-2)[..., : x.shape[-1]].to(dtype)
