"""Generates the data that is sent, and the results that it must give.

Every value follows from a key: a hash of the task, group, iteration, source, destination and position. So a rank
knows the result of a reduction over any number of ranks without computing their inputs. All partial results are
whole numbers that the dtype holds exactly, so the order of a sum does not matter and results compare bit for bit.
"""

import torch
from torch import Tensor

BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# Outputs start as all ones, which is a NaN in every float type, and which `copy_pattern` never gives.
POISON = -1
_MAX_EXACT = 1 << 40
# An average over a rank count that is not a power of two must round, and may be off by this many ULPs.
_AVERAGE_ERROR = 4
_MAX_AVERAGED = 4  # At most this many ranks contribute to each element of such an average.


def hash_keys(keys: Tensor, salt: Tensor | int) -> Tensor:
    """Hashes with two rounds of multiply and shift. The constants are arbitrary odd numbers."""
    keys = (keys + salt) * 0x5851F42D4C957F2D
    keys = (keys ^ (keys >> 29)) * 0x2545F4914F6CDD1D
    return keys ^ (keys >> 32)


def _random_below(keys: Tensor, salt: Tensor | int, limit: int) -> Tensor:
    return (hash_keys(keys, salt) & ((1 << 62) - 1)) % limit


def copy_pattern(keys: Tensor, width: int) -> Tensor:
    """The data of a call that only copies: random bits, but no NaN or subnormal, which a backend may change."""
    top = 8 * width - 1
    return ((keys & ~(1 << top - 1)) | 1 << top - 2).to(BITS[width])


class ReductionPattern:
    """Generates each rank's input to a reduction, and the result. All values are returned as raw bits.

    At each position, a rank has a role from 0 to `ranks` - 1, which decides what the rank contributes.
    """

    def __init__(self, reduction: str, dtype: torch.dtype, ranks: int) -> None:
        self._reduction, self._dtype, self._ranks = reduction, dtype, ranks
        exact = int(2 / torch.finfo(dtype).eps) if dtype.is_floating_point else torch.iinfo(dtype).max
        self._max_exact = min(exact, _MAX_EXACT)
        self.is_exact = reduction != "avg" or ranks.bit_count() == 1
        # At each position of a sum, `_adders` ranks contribute about `_step` each, and the others zero.
        self._adders = min(ranks, self._max_exact // 2 - 1, ranks if self.is_exact else _MAX_AVERAGED)
        self._step = self._max_exact // (self._adders + 1)
        # The roles rotate by this many ranks from one position to the next, so that every rank affects the result.
        self.stride = self._adders if reduction in ("sum", "avg") else 1

    def _sign(self, keys: Tensor, salt: int) -> Tensor | int:
        return 1 - 2 * (hash_keys(keys, -1 - salt) & 1) if self._dtype.is_signed else 1

    def _prefix_sum(self, keys: Tensor, count: Tensor | int) -> Tensor:
        """Grows with `count`. A rank adds the difference of two neighbouring values, so the sum telescopes."""
        return count * self._step + _random_below(keys, count + 2, self._step)

    def _decisive(self, keys: Tensor) -> Tensor:
        """The input of role 0, which decides a product, min or max: from 2 to half of the largest exact number."""
        return 2 + _random_below(keys, 1, self._max_exact // 2 - 1)

    def _extreme(self, values: Tensor) -> Tensor:
        return values if self._reduction == "max" else self._max_exact + 1 - values

    def _as_bits(self, numbers: Tensor) -> Tensor:
        bits = BITS[self._dtype.itemsize]
        if not self._dtype.is_floating_point:
            return numbers.to(bits)
        wide = torch.float64 if self._dtype == torch.float64 else torch.float32
        return numbers.to(wide).to(self._dtype).view(bits)

    def input(self, keys: Tensor, rotation: Tensor, rank: int) -> Tensor:
        """`rotation` shifts the roles among the ranks, so that in time even a single element tests every rank."""
        role = (rotation + rank) % self._ranks
        if self._reduction in ("sum", "avg"):
            addend = self._prefix_sum(keys, role + 1) - self._prefix_sum(keys, role)
            return self._as_bits(addend * (role < self._adders) * self._sign(keys, 0))
        if self._reduction == "product":
            size = torch.where(role == 0, self._decisive(keys), 1 + (role == 1))
            return self._as_bits(size * self._sign(keys, rank) * self._sign(keys, rank + 1))
        losing = 1 + _random_below(keys, rank + 2, self._max_exact // 2)
        winning = self._decisive(keys) + self._max_exact // 2
        return self._as_bits(self._extreme(torch.where(role == 0, winning, losing)))

    def result(self, keys: Tensor) -> Tensor:
        if self._reduction in ("sum", "avg"):
            total = (self._prefix_sum(keys, self._adders) - self._prefix_sum(keys, 0)) * self._sign(keys, 0)
            return self._as_bits(total.double() / self._ranks if self._reduction == "avg" else total)
        if self._reduction == "product":
            sign = self._sign(keys, 0) * self._sign(keys, self._ranks)
            return self._as_bits(self._decisive(keys) * min(self._ranks, 2) * sign)
        return self._as_bits(self._extreme(self._decisive(keys) + self._max_exact // 2))

    def is_near(self, got: Tensor, expected: Tensor) -> Tensor:
        limits = torch.finfo(self._dtype)
        got, expected = got.view(self._dtype).double(), expected.view(self._dtype).double()
        tolerance = _AVERAGE_ERROR * limits.eps * (expected.abs() + limits.smallest_normal)
        return (got - expected).abs() <= tolerance
