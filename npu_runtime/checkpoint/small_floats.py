"""Widens floats of 8 bits: block-wise FP8 weights, and scales that are bare exponents."""

import torch
from torch import Tensor

from npu_runtime.errors import ConfigError
from npu_runtime.platforms.matrices import row_slabs

_NOT_AN_EXPONENT = 255
_FLOAT32_MANTISSA_BITS = 23
_FP8_NAN = 0x7F
# The exponents of float16 and of FP8 have the biases 15 and 7.
_FP8_OVER_FLOAT16 = 2.0**8


def powers_of_two(exponents: Tensor, name: str) -> Tensor:
    """Returns 2 ** (exponent - 127) in float32, for the bytes of the format E8M0."""
    if exponents.numel() and exponents.max() == _NOT_AN_EXPONENT:
        raise ConfigError(f"the scales in {name} are not all finite, so its file is damaged")
    bits = exponents.int() << _FLOAT32_MANTISSA_BITS
    # The smallest power is subnormal, so it is the first bit of a mantissa.
    return bits.clamp_(min=1 << (_FLOAT32_MANTISSA_BITS - 1)).view(torch.float32)


def widen_fp8(codes: Tensor, scales: Tensor, scale_rows: Tensor, out: Tensor, name: str) -> None:
    """Multiplies row i of an E4M3 matrix, given as int8, by the row `scale_rows[i]` of float32 `scales`."""
    scales = scales * _FP8_OVER_FLOAT16
    for rows in row_slabs(codes):
        if (codes[rows] & _FP8_NAN).max() == _FP8_NAN:
            raise ConfigError(f"the weights in {name} are not all finite, so its file is damaged")
        # torch converts FP8 one number at a time. It is faster to move the bits into a float16, where the
        # sign, which has spread over the upper byte, must be cleared from the exponent's first bit.
        halves = codes[rows].short().bitwise_left_shift_(7).bitwise_and_(~0x4000).view(torch.float16)
        out[rows] = halves.float().mul_(scales.index_select(0, scale_rows[rows]))
