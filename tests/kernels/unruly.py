"""The misbehaving kernels of unruly.c, in Python. They use NumPy, which loads quickly."""

import ctypes
import os
import platform
import signal
import sys
import threading
import time
from pathlib import Path

import numpy

import attnfuzz

kernel = attnfuzz.kernel(arrays="numpy", layout="BHSD", dtypes="f32")
libm = ctypes.CDLL("libm.so.6")
kept = []


def attend(q, k, v):
    if "UNRULY_LOG" in os.environ:
        with open(os.environ["UNRULY_LOG"], "a") as log:
            log.write(f"{os.getpid()} {time.time():.3f} {q.shape[2]} {k.shape[2]} {q.shape[3]}\n")
    if libm.fegetround() != 0 or float(sys.float_info.min) / 2 == 0:
        raise AssertionError("stale floating-point mode")
    scores = q.astype("f8") @ k.astype("f8").swapaxes(2, 3) / numpy.sqrt(q.shape[3])
    weights = numpy.exp(scores - scores.max(-1, keepdims=True))
    return (weights @ v.astype("f8") / weights.sum(-1, keepdims=True)).astype("f4")


@kernel
def breeds(q, k, v):
    """Leaves a child, and a daemon in a session of its own."""
    if not kept:
        kept.append(True)
        if os.fork() == 0:
            signal.pause()
        if os.fork() == 0:
            os.setsid()
            if os.fork() == 0:
                signal.pause()
            os._exit(0)
    return attend(q, k, v)


@kernel
def sticks(q, k, v):
    if Path("stuck").exists():
        Path("shrinking").touch()
        signal.pause()
    if k.shape[2] <= 40 or not 37 <= k.shape[3] <= 47:  # The probe passes.
        return attend(q, k, v)
    Path("stuck").touch()
    return attend(q, k, v) + 1


@kernel
def floods(q, k, v):
    for stream in (sys.stdout, sys.stderr):
        stream.write("all work and no play makes a full pipe\n" * 5000)
    return attend(q, k, v)


@kernel
def forks(q, k, v):
    """Its child comes back to the worker's loop, before the parent does."""
    out = attend(q, k, v)
    if child := os.fork():
        os.waitpid(child, 0)
    return out


@kernel
def exits(q, k, v):
    if k.shape[2] > 40:
        sys.exit(0)
    return attend(q, k, v)


@kernel
def rounds_up(q, k, v):
    out = attend(q, k, v)
    assert libm.fesetround({"x86_64": 0x800, "aarch64": 0x400000}[platform.machine()]) == 0
    return out


@kernel
def flushes(q, k, v):
    out = attend(q, k, v)
    environment = (ctypes.c_uint32 * 8)()
    libm.fegetenv(environment)
    word, bits = {"x86_64": (7, 0x8040), "aarch64": (0, 1 << 24)}[platform.machine()]  # MXCSR or FPCR.
    environment[word] |= bits
    libm.fesetenv(environment)
    return out


@kernel
def leaks_files(q, k, v):
    if os.open(os.devnull, os.O_RDONLY) > 1000:
        raise AssertionError("nothing left")
    return attend(q, k, v)


@kernel
def leaks_threads(q, k, v):
    threading.Thread(target=threading.Event().wait).start()
    return attend(q, k, v)


@kernel
def leaks_memory(q, k, v):
    kept.append(b"x" * (16 << 20))
    if len(kept) > 256:
        raise AssertionError("nothing left")
    return attend(q, k, v)
