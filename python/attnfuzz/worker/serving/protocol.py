"""The messages of kernels/protocol.h."""

from __future__ import annotations

import functools
import json
import socket
import struct
from typing import Any, NamedTuple

SOCKET_FD, ARENA_FD = 3, 4
KEPT_ARENA_BYTES = 1 << 26  # kernels/worker/arena_mapping.h says why a larger mapping lasts for one call.
POISON, FRESH_BYTE = 0xFFA5, 0xFE  # What cases/layout/frame.cc looks for.
RUN, SOURCE = range(2)
OK, REFUSED, ERROR = range(3)
DTYPES = ("float32", "float16", "bfloat16", "float64", "bool", "int32", "int64", "uint16")

LENGTH = struct.Struct("=I")
HEAD = struct.Struct("=4iq")
OPTIONS = struct.Struct("=4x5id7q")
TENSOR = struct.Struct("=16s2i9q")
EXTENT = struct.Struct("=2q")
REPLY = struct.Struct("=i2B2x3q")


class Options(NamedTuple):
    form: int = 0
    layout: int = 0
    causal: int = 0
    window_align: int = 2
    has_scale: int = 0
    scale: float = float("nan")
    window_left: int = -1
    window_right: int = -1
    max_q_len: int = 1
    max_kv_len: int = 1
    start_pos: int = -1
    block_q: int = 0
    block_k: int = 0


class WireTensor(NamedTuple):
    dtype: int
    offset: int  # In bytes.
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # In elements.


class Request(NamedTuple):
    action: int
    repeats: int
    arena_bytes: int
    options: Options
    tensors: dict[str, WireTensor]
    extents: bytes  # Left packed, since only a worker for another device reads them.
    params: dict[str, Any]


class Reply(NamedTuple):
    status: int
    message: str = ""
    ns: int = 0
    wrote_lse: bool = False
    needs_restart: bool = False
    free_bytes: int = -1

    def pack(self) -> bytes:
        head = REPLY.pack(self.status, self.wrote_lse, self.needs_restart, self.ns, 0, self.free_bytes)
        return head + self.message.encode(errors="backslashreplace")


@functools.lru_cache(maxsize=1)
def _parse_tensors(data: bytes) -> dict[str, WireTensor]:
    return {
        row[0].partition(b"\0")[0].decode(): WireTensor(row[1], row[3], row[4 : 4 + row[2]], row[8 : 8 + row[2]])
        for row in TENSOR.iter_unpack(data)
    }


def parse_request(data: bytes) -> Request:
    action, tensor_count, extent_count, repeats, arena_bytes = HEAD.unpack_from(data)
    tensors_at = HEAD.size + OPTIONS.size
    extents_at = tensors_at + tensor_count * TENSOR.size
    params_at = extents_at + extent_count * EXTENT.size
    tensors = _parse_tensors(data[tensors_at:extents_at])
    params = {}
    if params_at < len(data):
        words = data[params_at:].decode().split("\0")
        params = {name: json.loads(value) for name, value in zip(words[::2], words[1::2])}
    options = Options._make(OPTIONS.unpack_from(data, HEAD.size))
    return Request(action, repeats, arena_bytes, options, tensors, data[extents_at:params_at], params)


class Channel:
    """Length-prefixed messages on a stream socket."""

    def __init__(self, stream: socket.socket) -> None:
        self._stream = stream
        self._reader = stream.makefile("rb")

    def send(self, message: bytes) -> None:
        self._stream.sendall(LENGTH.pack(len(message)) + message)

    def send_json(self, value: object) -> None:
        # A path or an exception may hold lone surrogates, which strict JSON readers reject.
        self.send(json.dumps(value, ensure_ascii=False).encode(errors="replace"))

    def receive_fds(self, count: int) -> list[int]:
        """Descriptors that travel with one byte, ahead of a message."""
        return socket.recv_fds(self._stream, 1, count)[1]

    def receive(self) -> bytes | None:
        """The next message, or None once the other end has closed."""
        prefix = self._reader.read(LENGTH.size)
        if len(prefix) < LENGTH.size:
            return None
        (length,) = LENGTH.unpack(prefix)
        message = self._reader.read(length)
        return message if len(message) == length else None
