"""Makes memory that a kernel allocates and never writes show in its output, as poison that the harness knows.

Otherwise a `torch.empty` often holds the right answer, left there by the last call. Two things prevent that. During a
call glibc fills each block that it hands out. Caches that sit above it (its own for small blocks, NumPy's, a device's)
hand out the block that was freed last, so they are fed poisoned blocks of each output's size beforehand. On a GPU,
every other free block is poisoned too, which reaches an LSE and scratch buffers.
"""

from __future__ import annotations

import ctypes

from attnfuzz.worker.serving.arrays import Array, Arrays
from attnfuzz.worker.serving.protocol import FRESH_BYTE, POISON

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_PERTURB = -1, -3, -6
_LARGEST_HEAP_BLOCK = 32 << 20
_LARGEST_CACHED_BYTES = 1032
_POISON_BITS = POISON - (1 << 16)  # As a signed 16-bit word.


class Poisoner:
    def __init__(self, arrays: Arrays) -> None:
        self._arrays = arrays
        self._mallopt = getattr(ctypes.CDLL(None), "mallopt", None) if arrays.on_host else None
        if self._mallopt is not None:
            # Filling memory that is mapped anew for each call costs a fault for every page. glibc raises its limits to
            # these by itself, but only once it has seen a block that large.
            self._mallopt(_M_MMAP_THRESHOLD, _LARGEST_HEAP_BLOCK)
            self._mallopt(_M_TRIM_THRESHOLD, 2 * _LARGEST_HEAP_BLOCK)

    def begin(self, *outputs: Array) -> None:
        if sizes := [x.nbytes for x in outputs if x.nbytes <= _LARGEST_CACHED_BYTES or self._mallopt is None]:
            blocks = [self._arrays.filled(size // 2, _POISON_BITS) for size in sizes for _ in range(2)]
            del blocks
        self._arrays.fill_freed(_POISON_BITS)
        if self._mallopt is not None:
            self._mallopt(_M_PERTURB, FRESH_BYTE ^ 0xFF)

    def end(self) -> None:
        if self._mallopt is not None:
            self._mallopt(_M_PERTURB, 0)
