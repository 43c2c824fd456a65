"""The rows of the probe's calls as codes. All even channels of a row hold one value, and all odd ones another."""

from __future__ import annotations

import math
import struct

from attnfuzz.vocabulary import DTYPE_NAMES, ENCODINGS

_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)

# The code of 1, where a scale of 1 would leave too few steps below that.
GAINS = {"i8": 96, "q8_0": 96, "q4_0": 7, "nvfp4": 4, "mxfp4": 4}


def stored_type(kv_dtype: str) -> str:
    return DTYPE_NAMES["u8" if ENCODINGS[kv_dtype].block else kv_dtype]


def _nibble(value: float) -> int:
    return min(range(8), key=lambda bits: abs(_E2M1[bits] - abs(value))) + 8 * (math.copysign(1, value) < 0)


def stored(kv_dtype: str, pair: tuple[float, float], gain: float) -> list[float]:
    """The shortest run of elements that such a row repeats."""
    even, odd = (value * gain for value in pair)
    scale = list(struct.pack("<e", 1 / gain))
    if kv_dtype == "q8_0":
        return [*scale, *[round(even) % 256, round(odd) % 256] * 16]
    if kv_dtype == "q4_0":
        return [*scale, *[17 * (round(even) + 8), 17 * (round(odd) + 8)] * 8]
    if kv_dtype in ("nvfp4", "mxfp4"):
        return [_nibble(even) + 16 * _nibble(odd)]
    return [round(even), round(odd)] if kv_dtype == "i8" else [even, odd]
