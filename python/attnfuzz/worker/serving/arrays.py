"""The arena's bytes as the arrays that a kernel takes: NumPy's or PyTorch's. device.py puts them on a device."""

from __future__ import annotations

import abc
import importlib
import importlib.util
import sys
from typing import Any

from attnfuzz.timing import Clock
from attnfuzz.worker import StartError
from attnfuzz.worker.serving.protocol import DTYPES, KEPT_ARENA_BYTES, Request, WireTensor

Array = Any
Tensors = dict[str, Array]

_ITEM_BYTES = (4, 2, 2, 8, 1, 4, 8, 2, 1, 1, 1, 1, 1)
_ALIGNMENT = 64


def _span(wire: WireTensor) -> int:
    """Elements from the first to the last."""
    span = 1
    for size, stride in zip(wire.shape, wire.strides):
        span += (size - 1) * stride
    return span


class Arrays(abc.ABC):
    """What the worker needs of an array library."""

    library: Any
    on_host = True

    def __init__(self, dtypes: list[Any]) -> None:
        self.dtypes = dict(zip(DTYPES, dtypes))  # None for one that the library lacks.
        self._by_code = dtypes

    @abc.abstractmethod
    def load(self, arena: memoryview, request: Request) -> Tensors:
        """Views with the request's exact strides and offsets."""

    # On the host, these four have nothing to do.
    def wait(self) -> None:  # noqa: B027
        """Returns once all work is done. Raises DeviceFault if some of it failed."""

    def store(self) -> None:  # noqa: B027
        """Makes the arena show what was written to the views and around them."""

    def release(self, failed: bool) -> None:  # noqa: B027
        """Ends a call whose views are gone. `failed` says that memory ran out."""

    def fill_freed(self, bits: int) -> None:  # noqa: B027
        """Fills the memory that a device's allocator will hand out next with a 16-bit word."""

    def memory(self) -> dict[str, int]:
        """A device's free_bytes and total_bytes, if it tells them."""
        return {}

    def clock(self) -> Clock:
        return Clock()

    def versions(self) -> dict[str, str]:
        return {self.library.__name__: str(self.library.__version__)}

    @abc.abstractmethod
    def make(self, values: list[Any], dtype: str) -> Array:
        """A new array from nested lists."""

    @abc.abstractmethod
    def filled(self, count: int, bits: int) -> Array:
        """A new run of 16-bit words."""

    @abc.abstractmethod
    def accept(self, result: object) -> Array | None:
        """A kernel's result as an array, or None if it is no array."""

    @abc.abstractmethod
    def copy(self, target: Array, source: Array) -> None: ...

    @abc.abstractmethod
    def floats(self, array: Array) -> Any:
        """Nested lists of Python floats."""


class NumpyArrays(Arrays):
    def __init__(self) -> None:
        self.library = numpy = _require("numpy")
        more = importlib.import_module("ml_dtypes") if importlib.util.find_spec("ml_dtypes") else None
        lacking = [name for name in DTYPES if name.startswith(("bfloat", "float8"))]
        super().__init__([getattr(more, name, None) if name in lacking else numpy.dtype(name) for name in DTYPES])

    def load(self, arena: memoryview, request: Request) -> Tensors:
        return {name: self._view(arena, wire) for name, wire in request.tensors.items()}

    def _view(self, arena: memoryview, wire: WireTensor) -> Array:
        dtype, size = self._by_code[wire.dtype], _ITEM_BYTES[wire.dtype]
        if 0 in wire.shape:
            return self.library.empty(wire.shape, dtype)
        return self.library.ndarray(wire.shape, dtype, arena, wire.offset, [step * size for step in wire.strides])

    def make(self, values: list[Any], dtype: str) -> Array:
        return self.library.array(values).astype(self.dtypes[dtype])

    def filled(self, count: int, bits: int) -> Array:
        return self.library.full(count, bits, "int16")

    def accept(self, result: object) -> Array | None:
        return self.library.asarray(result) if hasattr(result, "__array__") else None

    def copy(self, target: Array, source: Array) -> None:
        target[...] = source

    def floats(self, array: Array) -> Any:
        return array.astype("float32").tolist()


class TorchArrays(Arrays):
    def __init__(self, threads: int) -> None:
        self.library = torch = _require("torch")
        super().__init__([getattr(torch, name, None) for name in DTYPES])
        self.device = torch.device("cpu")
        # Of the last call at each place in the arena, for the next one there of the same shape.
        self._last: dict[int, tuple[memoryview, dict[str, WireTensor], Tensors]] = {}
        torch.set_grad_enabled(False)
        if threads > 0:
            torch.set_num_threads(threads)

    def load(self, arena: memoryview, request: Request) -> Tensors:
        last_arena, wires, views = self._last.get(request.arena_start, (None, None, {}))
        if arena is not last_arena or request.tensors != wires:
            views = {name: self._view(arena, wire) for name, wire in request.tensors.items()}
            if self.on_host and len(arena) <= KEPT_ARENA_BYTES:
                self._last[request.arena_start] = arena, request.tensors, views
        # A kernel gets new tensors, since it may change their shapes in place.
        return {name: view.detach() for name, view in views.items()}

    def _view(self, arena: memoryview, wire: WireTensor) -> Array:
        """Each has a storage of its own, so that storage_offset() is the case's and not a place in the arena."""
        dtype, size = self._by_code[wire.dtype], _ITEM_BYTES[wire.dtype]
        if 0 in wire.shape:
            return self.library.empty(0, dtype=dtype, device=self.device).as_strided(wire.shape, wire.strides)
        lead = wire.offset % _ALIGNMENT
        flat = self._flat(arena, dtype, wire.offset - lead, lead // size + _span(wire))
        return flat.as_strided(wire.shape, wire.strides, lead // size)

    def _flat(self, arena: memoryview, dtype: Any, offset: int, count: int) -> Array:
        return self.library.frombuffer(arena, dtype=dtype, count=count, offset=offset)

    def make(self, values: list[Any], dtype: str) -> Array:
        return self.library.tensor(values).to(self.dtypes[dtype]).to(self.device)

    def filled(self, count: int, bits: int) -> Array:
        return self.library.full((count,), bits, dtype=self.library.int16, device=self.device)

    def accept(self, result: object) -> Array | None:
        return result if isinstance(result, self.library.Tensor) else None

    def copy(self, target: Array, source: Array) -> None:
        if source.data_ptr() != target.data_ptr() or source.stride() != target.stride():
            target.copy_(source)

    def floats(self, array: Array) -> Any:
        return array.float().tolist()


def missing_package(package: str, install: str) -> StartError:
    return StartError(
        f"{sys.executable} has no {package}: pass --python with a Python that has it, or install it ({install})"
    )


def _require(package: str) -> Any:
    if importlib.util.find_spec(package) is None:
        raise missing_package(package, f"pip install {package}")
    try:
        return importlib.import_module(package)
    except Exception as error:
        raise StartError(f"{sys.executable} cannot import {package}: {type(error).__name__}: {error}") from error
