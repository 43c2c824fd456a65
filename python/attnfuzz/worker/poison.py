"""Makes memory that a kernel allocates and never writes show in its output, as the harness's own poison.

Otherwise a `torch.empty` often holds the right answer, left there by the last call. Two things prevent that. During a
call glibc fills each block that it hands out. Caches that sit above it (its own for small blocks, NumPy's, a device's)
hand out the block that was freed last, so they are fed poisoned blocks of the output's size beforehand. On a GPU,
every other free block is poisoned too, which reaches an LSE and scratch buffers.
"""

from __future__ import annotations

import ctypes
import math

from attnfuzz.worker.arrays import Array, Arrays
from attnfuzz.worker.protocol import POISON

_M_PERTURB = -6
_FRESH_BYTE = 0xFE  # glibc fills with one byte. Repeated, this one is NaN in f16 and -1.7e38 in bf16 and f32.
_LARGEST_CACHED_BYTES = 1032


def _signed(pattern: bytes, size: int) -> int:
    return int.from_bytes(pattern * (size // len(pattern)), "little", signed=True)


_FRESH = {size: _signed(bytes([_FRESH_BYTE]), size) for size in (2, 4)}
_POISON = {size: _signed(POISON.to_bytes(2, "little"), size) for size in (2, 4)}


class Poisoner:
    def __init__(self, arrays: Arrays) -> None:
        self._arrays = arrays
        self._mallopt = getattr(ctypes.CDLL(None), "mallopt", None) if arrays.on_host else None

    def begin(self, out: Array) -> None:
        size = math.prod(out.shape) * out.itemsize
        if size <= _LARGEST_CACHED_BYTES or self._mallopt is None:
            blocks = [self._arrays.filled(size // 2, _POISON[2]) for _ in range(2)]
            del blocks
        self._arrays.fill_freed(_POISON[2])
        if self._mallopt is not None:
            self._mallopt(_M_PERTURB, _FRESH_BYTE ^ 0xFF)

    def end(self) -> None:
        if self._mallopt is not None:
            self._mallopt(_M_PERTURB, 0)

    def mark_unwritten(self, out: Array) -> None:
        """Turns glibc's fill into the poison that the harness looks for."""
        if self._mallopt is not None:
            self._arrays.replace_bits(out, _FRESH[out.itemsize], _POISON[out.itemsize])
