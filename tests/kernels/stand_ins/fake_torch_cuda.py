"""Stands in for torch.cuda. After install(), `--device cuda` works on a separate copy in host memory."""

import os
import time
import types

import torch

from attnfuzz.worker.serving import device

pending = None  # The text of an asynchronous fault. Like CUDA's, it shows at the next wait and at every later one.
owner = None  # The process that made the context.
count = 2
free_bytes = 6 << 30
segments = []
calls = []


def synchronize():
    calls.append("synchronize")
    if owner != os.getpid():
        raise RuntimeError("Cannot re-initialize CUDA in forked subprocess")
    if pending:
        raise RuntimeError(f"{pending}\nCUDA kernel errors might be asynchronously reported at some other API call")
    Event.finished = time.perf_counter()


def set_device(index):
    global owner
    owner = owner or os.getpid()
    calls.append(f"set_device {index}")


class Event:
    finished = 0.0

    def __init__(self, enable_timing):
        assert enable_timing

    def record(self):
        self.at = time.perf_counter()

    def elapsed_time(self, other):
        assert self.at <= other.at <= Event.finished, "both events must have completed"
        return 0.25


REPLACED = {
    "synchronize": synchronize,
    "set_device": set_device,
    "Event": Event,
    "is_initialized": lambda: owner is not None,
    "device_count": lambda: count,
    "get_device_name": lambda index: f"Mock GPU {index}",
    "get_allocator_backend": lambda: "native",
    "current_stream": lambda: types.SimpleNamespace(cuda_stream=0),
    "mem_get_info": lambda: (free_bytes, 8 << 30),
    "memory_snapshot": lambda: segments,
    "empty_cache": lambda: calls.append("empty_cache"),
}


def install(replace=setattr):
    for name, value in REPLACED.items():
        getattr(torch.cuda, name)  # The real one must exist.
        replace(torch.cuda, name, value)
    replace(torch.backends.cuda, "is_built", lambda: True)
    replace(device, "cuda_device", lambda torch, index: torch.device("cpu"))
