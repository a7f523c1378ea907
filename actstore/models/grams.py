"""A Gram matrix with float64's accuracy, also on a GPU whose float64 is some 60 times slower than its float32."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

_FAST_FLOAT64 = {(6, 0), (7, 0), (8, 0), (9, 0), (10, 0)}  # the compute capabilities of P100, V100, A100, H100 and B200
_DIGITS = 6  # of base 256
_BITS = 8 * _DIGITS - 2  # so that the top digit has room for its sign and for a carry
# The digits whose products are kept. The squares of digit 2 are small too, but all have the same sign.
_PAIRS = [(2, 2), *((low, high) for high in range(_DIGITS) for low in range(high + 1) if low + high >= _DIGITS - 1)]
_MOST_ROWS = 1 << 16  # whose products of two digits add up within an int32


def plain_gram(rows: Tensor) -> Tensor:
    return rows.T @ rows


def integer_gram(rows: Tensor) -> Tensor:
    """rowsᵀ rows for float64 rows, from exact int8 matrix multiplications.

    Each column is rounded to 46 bits below its largest value, and written in digits of -128 to 127. Products of digits
    that fall below those 46 bits are left out. A column that is not finite gives NaN.
    """
    width, largest = rows.shape[1], rows.abs().amax(dim=0)
    units = torch.ldexp(torch.ones_like(largest), torch.frexp(largest).exponent - _BITS) + 0 * largest
    total = rows.new_zeros(width, width)
    for some in rows.split(_MOST_ROWS):
        whole = functional.pad((some / units).round_().long().T, (0, -len(some) % 32, 0, -width % 32)).contiguous()
        # With 128 added to each, the digits are the number's bytes. Flipping a byte's top bit takes it off again.
        octets = whole.add_(int("80" * _DIGITS, 16)).view(torch.uint8).unflatten(1, (-1, 8))
        digits = [(octets[:, :, place] ^ 0x80).view(torch.int8).contiguous() for place in range(_DIGITS)]
        for low, high in _PAIRS:
            product = torch._int_mm(digits[low], digits[high].T)[:width, :width]
            total.add_(product, alpha=256.0 ** (low + high) / (2 if low == high else 1))
    return (total + total.T) * units * units[:, None]


@functools.cache
def gram_for(device: torch.device) -> Callable[[Tensor], Tensor]:
    """The integer way on a GPU with slow float64, once a trial there has given the right answer."""
    if device.type != "cuda" or torch.cuda.get_device_capability(device) in _FAST_FLOAT64:
        return plain_gram
    trial = torch.arange(300 * 40, dtype=torch.float64, device=device).sin().view(300, 40)
    try:
        is_right = torch.allclose(integer_gram(trial), plain_gram(trial), rtol=0, atol=1e-9)
    except RuntimeError:  # an older GPU has no int8 matrix multiplication
        return plain_gram
    return integer_gram if is_right else plain_gram
