"""The data that is sent, and what must come out.

Every value follows from a `key`: a hash of the task, group, iteration, source, destination and position. A rank can
so tell what a reduction over any number of ranks gives, without computing their inputs. All partial results are
whole numbers that the dtype holds exactly, so the order of a sum does not matter and results compare bit for bit.
"""

import torch
from torch import Tensor

BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# All ones: a NaN in every float type, and no value that `moved` gives.
POISON = -1
_MAX_EXACT = 1 << 40
# An average by a number other than a power of two rounds, by at most this many of the dtype's last places.
_AVERAGE_ERROR = 4
_MAX_AVERAGED = 4


def mixed(keys: Tensor, salt: Tensor | int) -> Tensor:
    """Two rounds of multiply and shift. The constants are odd and arbitrary."""
    keys = (keys + salt) * 0x5851F42D4C957F2D
    keys = (keys ^ (keys >> 29)) * 0x2545F4914F6CDD1D
    return keys ^ (keys >> 32)


def _below(keys: Tensor, salt: Tensor | int, limit: int) -> Tensor:
    return (mixed(keys, salt) & ((1 << 62) - 1)) % limit


def moved(keys: Tensor, width: int) -> Tensor:
    """Random bits, but never a NaN or a subnormal, which a library may rightly change on the way."""
    top = 8 * width - 1
    return ((keys & ~(1 << top - 1)) | 1 << top - 2).to(BITS[width])


class Reduced:
    """One rank's inputs to a reduction, and its result."""

    def __init__(self, reduction: str, dtype: torch.dtype, ranks: int) -> None:
        self._reduction, self._dtype, self._ranks = reduction, dtype, ranks
        exact = int(2 / torch.finfo(dtype).eps) if dtype.is_floating_point else torch.iinfo(dtype).max
        self._most = min(exact, _MAX_EXACT)
        self.is_exact = reduction != "avg" or ranks.bit_count() == 1
        # At each position a window of `adders` ranks gives about `step` each, and the others give zero.
        self._adders = min(ranks, self._most // 2 - 1, ranks if self.is_exact else _MAX_AVERAGED)
        self._step = self._most // (self._adders + 1)
        # From one position to the next, the roles move on to ranks that have not had one.
        self.stride = self._adders if reduction in ("sum", "avg") else 1

    def _sign(self, keys: Tensor, salt: int) -> Tensor | int:
        return 1 - 2 * (mixed(keys, -1 - salt) & 1) if self._dtype.is_signed else 1

    def _climb(self, keys: Tensor, stairs: Tensor | int) -> Tensor:
        """Rises with every stair. A rank gives one stair's height, so the sum is that of the whole flight."""
        return stairs * self._step + _below(keys, stairs + 2, self._step)

    def _chosen(self, keys: Tensor) -> Tensor:
        """The value that decides a product or an extreme: from 2 to half of the largest exact number."""
        return 2 + _below(keys, 1, self._most // 2 - 1)

    def _extreme(self, values: Tensor) -> Tensor:
        return values if self._reduction == "max" else self._most + 1 - values

    def _as_bits(self, numbers: Tensor) -> Tensor:
        bits = BITS[self._dtype.itemsize]
        if not self._dtype.is_floating_point:
            return numbers.to(bits)
        wide = torch.float64 if self._dtype == torch.float64 else torch.float32
        return numbers.to(wide).to(self._dtype).view(bits)

    def input(self, keys: Tensor, turn: Tensor, rank: int) -> Tensor:
        """`turn` makes the ranks' roles rotate, so that even one element tries them all."""
        place = (turn + rank) % self._ranks
        if self._reduction in ("sum", "avg"):
            height = self._climb(keys, place + 1) - self._climb(keys, place)
            return self._as_bits(height * (place < self._adders) * self._sign(keys, 0))
        if self._reduction == "product":
            size = torch.where(place == 0, self._chosen(keys), 1 + (place == 1))
            return self._as_bits(size * self._sign(keys, rank) * self._sign(keys, rank + 1))
        beaten = 1 + _below(keys, rank + 2, self._most // 2)
        return self._as_bits(
            self._extreme(torch.where(place == 0, self._chosen(keys) + self._most // 2, beaten))
        )

    def result(self, keys: Tensor) -> Tensor:
        if self._reduction in ("sum", "avg"):
            total = (self._climb(keys, self._adders) - self._climb(keys, 0)) * self._sign(keys, 0)
            return self._as_bits(total.double() / self._ranks if self._reduction == "avg" else total)
        if self._reduction == "product":
            return self._as_bits(
                self._chosen(keys) * min(self._ranks, 2) * self._sign(keys, 0) * self._sign(keys, self._ranks)
            )
        return self._as_bits(self._extreme(self._chosen(keys) + self._most // 2))

    def is_near(self, got: Tensor, expected: Tensor) -> Tensor:
        limits = torch.finfo(self._dtype)
        got, expected = got.view(self._dtype).double(), expected.view(self._dtype).double()
        return (got - expected).abs() <= _AVERAGE_ERROR * limits.eps * (
            expected.abs() + limits.smallest_normal
        )
