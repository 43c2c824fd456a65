"""PyTorch's tensors on another device: a mirror of the arena there, the device's clock, and its freed memory.

A usual call waits for the device three times: for the copy there, for the kernel, and for the copy back.
"""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Iterator
from typing import Any

from attnfuzz.timing import Clock
from attnfuzz.worker import StartError
from attnfuzz.worker.serving.arrays import Array, Arrays, NumpyArrays, Tensors, TorchArrays
from attnfuzz.worker.serving.failures import DeviceFault, one_line
from attnfuzz.worker.serving.protocol import EXTENT, Request

_LARGEST_GAP = 128  # Neighbouring tensors lie less than this apart. Far ones leave gaps that must stay untouched.
_SMALLEST_MIRROR = 1 << 22
_KEPT_BYTES = 1 << 28  # Beyond this, idle memory goes back to the device, which other workers share.
_LARGEST_SMALL_BLOCK = 1 << 20  # PyTorch serves no larger request from its pool of small blocks.


def runs_of(extents: bytes) -> list[tuple[int, int]]:
    """The begin and end of each copy. There is one, unless a tensor has far strides or unused pages."""
    runs: list[tuple[int, int]] = []
    for begin, size in sorted(EXTENT.iter_unpack(extents)):
        if runs and begin <= runs[-1][1] + _LARGEST_GAP:
            runs[-1] = runs[-1][0], max(runs[-1][1], begin + size)
        elif size > 0:
            runs.append((begin, begin + size))
    return runs


@contextlib.contextmanager
def _as_device_fault() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise DeviceFault(one_line(error)) from error


class _SynchronizedClock(Clock):
    def __init__(self, arrays: DeviceArrays) -> None:
        super().__init__()
        self._wait = arrays.wait

    def start(self) -> None:
        self._wait()
        super().start()

    def stop(self) -> None:
        self._wait()
        super().stop()


class _EventClock(Clock):
    """Only records events. They are read once the call has been waited for."""

    def __init__(self, cuda: Any) -> None:
        self._cuda = cuda
        self._pairs: list[tuple[Any, Any]] = []
        self.reset()

    def reset(self) -> None:
        self._used = 0

    def start(self) -> None:
        if self._used == len(self._pairs):
            self._pairs.append((self._cuda.Event(enable_timing=True), self._cuda.Event(enable_timing=True)))
        self._pairs[self._used][0].record()

    def stop(self) -> None:
        self._pairs[self._used][1].record()
        self._used += 1

    def total(self) -> int:
        return round(1e6 * sum(float(first.elapsed_time(last)) for first, last in self._pairs[: self._used]))


class DeviceArrays(TorchArrays):
    """Mirrors the arena in one buffer on a device, guards included. The device "cpu:0" takes this path too."""

    on_host = False

    def __init__(self, device: str, threads: int) -> None:
        super().__init__(threads)
        self._pairs: list[tuple[Array, Array]] = []
        try:
            self.device = self._open(device)
            self._mirror = self._bytes(0)
            self._backend.synchronize()
        except Exception as error:  # Each back end has its own way of being absent.
            reason = str(error).strip().partition("\n")[0]
            version = self.library.__version__
            raise StartError(f"PyTorch {version} cannot use the device '{device}': {reason}") from error

    def _open(self, name: str) -> Any:
        device = self.library.device(name)
        self._backend = getattr(self.library, device.type)
        if device.index is not None and hasattr(self._backend, "set_device"):
            self._backend.set_device(device)
        return device

    def _bytes(self, count: int) -> Array:
        return self.library.empty(count, dtype=self.library.uint8, device=self.device)

    def load(self, arena: memoryview, request: Request) -> Tensors:
        torch, runs = self.library, runs_of(request.extents)
        if self._mirror.numel() < runs[-1][1]:
            self._mirror = self._bytes(0)  # Free the old one first: both may not fit.
            self._mirror = self._bytes(max(runs[-1][1], _SMALLEST_MIRROR))
        pairs = [
            (torch.frombuffer(arena, dtype=torch.uint8, count=end - begin, offset=begin), self._mirror[begin:end])
            for begin, end in runs
        ]
        for host, mirrored in pairs:
            mirrored.copy_(host)  # It waits, so a kernel on a stream of its own finds its inputs too.
        self._pairs = pairs
        return super().load(arena, request)

    def _flat(self, arena: memoryview, dtype: Any, offset: int, count: int) -> Array:
        part = self._mirror.untyped_storage()[offset : offset + count * dtype.itemsize]
        return self.library.empty(0, dtype=dtype, device=self.device).set_(part, 0, (count,), (1,))

    def wait(self) -> None:
        with _as_device_fault():
            self._backend.synchronize()

    def store(self) -> None:
        with _as_device_fault():
            for host, mirrored in self._pairs:
                host.copy_(mirrored)

    def release(self, failed: bool) -> None:
        self._pairs = []
        if self._mirror.numel() > _KEPT_BYTES:
            self._mirror = self._bytes(0)

    def memory(self) -> dict[str, int]:
        try:
            return dict(zip(("free_bytes", "total_bytes"), self._backend.mem_get_info()))
        except (AttributeError, AssertionError, RuntimeError):  # The ways in which a back end says that it cannot.
            return {}

    def clock(self) -> Clock:
        return _SynchronizedClock(self)


class CudaArrays(DeviceArrays):
    _idle_bytes = 0

    def _open(self, name: str) -> Any:
        torch = self.library
        self._backend = cuda = torch.cuda
        self._index = torch.device(name).index or 0
        _check_cuda(torch, self._index)
        cuda.set_device(self._index)
        self._caches = cuda.get_allocator_backend() == "native"
        device = cuda_device(torch, self._index)
        self._scrap = torch.empty(1, device=device)
        return device

    def wait(self) -> None:
        # A launch that failed unchecked is reported by the next launch, not by synchronizing.
        with _as_device_fault():
            self._scrap.fill_(1)
        super().wait()

    def fill_freed(self, bits: int) -> None:
        """Takes every block that PyTorch's allocator holds ready, largest first so that each fits exactly."""
        if self._caches:
            sizes = sorted(self._free_blocks(), reverse=True)
            self._idle_bytes = sum(sizes)
            blocks = [self.filled(size // 2, bits) for size in sizes]
            del blocks

    def _free_blocks(self) -> list[int]:
        ours = (self._index, self._backend.current_stream().cuda_stream, (0, 0))  # Other pools belong to CUDA graphs.
        sizes = []
        for segment in self._backend.memory_snapshot():
            if (segment["device"], segment["stream"], tuple(segment.get("segment_pool_id", (0, 0)))) != ours:
                continue
            for size in (block["size"] for block in segment["blocks"] if block["state"] == "inactive"):
                step = _LARGEST_SMALL_BLOCK if segment["segment_type"] == "small" else size
                sizes += [min(step, size - done) for done in range(0, size, step)]
        return sizes

    def release(self, failed: bool) -> None:
        large = max(self._mirror.numel(), self._idle_bytes) > _KEPT_BYTES
        super().release(failed)
        if large or failed:
            self._idle_bytes = 0
            self._backend.empty_cache()

    def clock(self) -> Clock:
        return _EventClock(self._backend)

    def versions(self) -> dict[str, str]:
        torch = self.library
        try:
            cudnn = torch.backends.cudnn.version()
        except RuntimeError as error:  # A cuDNN of the wrong release, which most kernels never load.
            cudnn = one_line(error)
        found = {
            "gpu": self._backend.get_device_name(self._index),
            "driver": _driver_version(),
            "cuda": torch.version.cuda,
            "cudnn": cudnn,
        }
        return {**super().versions(), **{name: str(value) for name, value in found.items() if value}}


def cuda_device(torch: Any, index: int) -> Any:
    return torch.device("cuda", index)


def _system_library(name: str) -> Any:
    try:
        return ctypes.CDLL(name)
    except OSError:
        return None


def _driver_version() -> str | None:
    nvml, text = _system_library("libnvidia-ml.so.1"), ctypes.create_string_buffer(80)
    if nvml is None or nvml.nvmlInit_v2() != 0:
        return None
    nvml.nvmlSystemGetDriverVersion(text, len(text))
    nvml.nvmlShutdown()
    return text.value.decode()


def _check_cuda(torch: Any, index: int) -> None:
    if not torch.backends.cuda.is_built():
        raise RuntimeError("it is a build without CUDA; pass --python with a Python that has a CUDA build")
    count = torch.cuda.device_count()
    if count == 0 and _system_library("libcuda.so.1") is None:
        raise RuntimeError("no NVIDIA driver is installed (libcuda.so.1 is missing)")
    if count == 0:
        raise RuntimeError("the driver shows no GPU; check nvidia-smi and CUDA_VISIBLE_DEVICES")
    if index >= count:
        raise RuntimeError(f"there is no such GPU; the last is cuda:{count - 1}")


def arrays_for(library: str, device: str, threads: int) -> Arrays:
    """NumPy arrays stay on the host whatever the device: such a kernel moves its own data."""
    if library == "numpy":
        return NumpyArrays()
    if device == "cpu":
        return TorchArrays(threads)
    return (CudaArrays if device.partition(":")[0] == "cuda" else DeviceArrays)(device, threads)
