"""Arrays of any library and device as NumPy's, and those as a safetensors file."""

from __future__ import annotations

import json
import mmap
import struct
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy

Array = Any  # A numpy.ndarray. NumPy has no bf16, so here uint16 stands for it. A byte in a named field is fp8.

_FILE_TYPES = {"float16": "F16", "uint16": "BF16", "float32": "F32", "float64": "F64", "bool": "BOOL", "int64": "I64"}
_FILE_TYPES |= {"int8": "I8", "uint8": "U8"}
_FP8_TYPES = {"float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2", "float8_e8m0fnu": "F8_E8M0"}
_PACKED_FP4 = "float4_e2m1fn_x2"


def is_torch(value: object) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def _file_type(array: Array) -> str:
    return str(array.dtype.names[0]) if array.dtype.names else _FILE_TYPES[array.dtype.name]


def type_name(array: Array) -> str:
    return _file_type(array).lower().removeprefix("f8_")


def _from_bytes(name: str, array: Array, dtype: str) -> Array:
    if dtype not in (*_FP8_TYPES, _PACKED_FP4):
        raise TypeError(f"{name} is {dtype}, but the 8-bit floats that attnfuzz reads are {', '.join(_FP8_TYPES)}")
    return array if dtype == _PACKED_FP4 else array.view([(_FP8_TYPES[dtype], "u1")])


def on_host(name: str, value: Any) -> Array:
    """Keeps the bits of a float array. Raises TypeError for a type that a recording cannot hold."""
    if is_torch(value):
        torch = sys.modules["torch"]
        if value.is_nested:
            advice = "pass each sequence in turn, or their values as [tokens, H, D] with cu_seqlens_q and cu_seqlens_k"
            raise TypeError(f"{name} is a nested tensor: {advice}")
        if value.is_meta or value.layout != torch.strided:
            raise TypeError(f"{name} is a {'meta' if value.is_meta else 'sparse'} tensor, but should be a dense one")
        if hasattr(value, "full_tensor"):
            raise TypeError(f"{name} is a distributed tensor: pass {name}.full_tensor() or {name}.to_local()")
        value = value.detach().cpu()
        if value.dtype == torch.bfloat16:
            return value.view(torch.int16).numpy().view(numpy.uint16)
        if value.is_floating_point() and value.element_size() == 1:
            return _from_bytes(name, value.view(torch.uint8).numpy(), str(value.dtype).removeprefix("torch."))
        value = value.resolve_neg().numpy()
    elif type(value).__module__.startswith("cupy"):  # It forbids the implicit copy below.
        value = value.get()
    array = numpy.asarray(value)
    if array.dtype.name == "bfloat16":
        return array.view(numpy.uint16)
    if array.dtype.name.startswith("float8"):
        return _from_bytes(name, array.view(numpy.uint8), array.dtype.name)
    if array.dtype.kind in "iu" and array.itemsize > 1:
        return array.astype(numpy.int64)
    if array.dtype.name not in _FILE_TYPES:
        found = type(value).__name__ if array.dtype.kind == "O" else array.dtype.name
        raise TypeError(f"{name} is {found}, but should be a torch, NumPy or JAX array of f16, bf16 or f32")
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def like(array: Array, example: object) -> Any:
    """An f64 array for the library of `example`. JAX, and most devices but CUDA's, have no f64."""
    if not is_torch(example):
        return array
    tensor, device = sys.modules["torch"].from_numpy(array), example.device  # type: ignore[attr-defined]
    return tensor.to(device) if device.type == "cuda" else tensor


def header_of(tensors: Mapping[str, Array], metadata: Mapping[str, str]) -> bytes:
    entries: dict[str, object] = {"__metadata__": dict(metadata)}
    end = 0
    for name in _in_file_order(tensors):
        array = tensors[name]
        offsets = [end, end := end + array.nbytes]
        entries[name] = {"dtype": _file_type(array), "shape": array.shape, "data_offsets": offsets}
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 8)
    return struct.pack("<Q", len(text)) + text


def _in_file_order(tensors: Mapping[str, Array]) -> list[str]:
    return sorted(tensors, key=lambda name: -tensors[name].itemsize)  # Which keeps each one aligned.


def write_new(path: Path, tensors: Mapping[str, Array], metadata: Mapping[str, str]) -> None:
    """Raises FileExistsError rather than replace a file, and leaves no part of one behind."""
    file = path.open("xb")
    try:
        with file:
            file.write(header_of(tensors, metadata))
            for name in _in_file_order(tensors):
                array = tensors[name]
                file.write(numpy.ascontiguousarray(array, array.dtype.newbyteorder("<")).reshape(-1).data)
    except BaseException:
        path.unlink()
        raise


def write_into(memory: mmap.mmap, header: bytes, tensors: Mapping[str, Array]) -> None:
    """Lays out the same file in memory. `header` is that of header_of."""
    memory[: len(header)] = header
    at = len(header)
    for name in _in_file_order(tensors):
        array = tensors[name]
        numpy.ndarray(array.shape, array.dtype, memory, at)[...] = array
        at += array.nbytes


def read_arrays(memory: mmap.mmap) -> dict[str, Array]:
    """Copies of the f64 tensors of such a file."""
    (length,) = struct.unpack_from("<Q", memory)
    entries = json.loads(memory[8 : 8 + length])
    return {
        name: numpy.ndarray(entry["shape"], "<f8", memory, 8 + length + entry["data_offsets"][0]).copy()
        for name, entry in entries.items()
        if name != "__metadata__"
    }
