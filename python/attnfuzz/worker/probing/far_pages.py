"""Whether a function can afford a pool of pages that spans gigabytes. It can if it reads only those in its table."""

from __future__ import annotations

import ctypes
import math
import mmap
import os
from typing import Callable

from attnfuzz.worker.probing.calls import ProbeCall
from attnfuzz.worker.serving.arrays import Arrays, Tensors

_POOL_BYTES = 1 << 26
_BLOCK_BYTES = 512  # The unit of st_blocks.
_DEVICE_BYTES = 32 << 30  # A device holds such pools whole: 16 GiB in f32.


def objection(arrays: Arrays, trial: ProbeCall, run: Callable[[Tensors], object]) -> str:
    """Why it cannot, or "". Runs it on pools of zeros that take memory only where they are read."""
    if not arrays.on_host:
        is_roomy = arrays.memory().get("free_bytes", 0) >= _DEVICE_BYTES
        return "" if is_roomy else f"they need a device with {_DEVICE_BYTES >> 30} GiB free"
    t = trial.tensors(arrays)
    dtype, page, v_width = t["k_cache"].dtype, t["k_cache"].shape[1:], t["v_cache"].shape[-1]
    pages = _POOL_BYTES // (math.prod(page) * dtype.itemsize)
    with open(ctypes.CDLL(None).memfd_create(b"pools", 0), "r+b") as file:  # conda's Python has no os.memfd_create.
        file.truncate(2 * _POOL_BYTES)
        memory = mmap.mmap(file.fileno(), 0)
        for index, name in enumerate(("k_cache", "v_cache")):
            flat = arrays.library.frombuffer(
                memory, dtype=dtype, count=pages * math.prod(page), offset=index * _POOL_BYTES
            )
            t[name] = flat.reshape(pages, *page)
        if trial.latent:
            t["v_cache"] = t["k_cache"][..., :v_width]
        run(t)
        touched = os.fstat(file.fileno()).st_blocks * _BLOCK_BYTES
    return "it reads pages that its block table does not name" if 2 * touched > _POOL_BYTES else ""
