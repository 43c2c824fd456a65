"""The messages of kernels/protocol.h."""

from __future__ import annotations

import functools
import json
import socket
import struct
from typing import Any, NamedTuple

from attnfuzz.vocabulary import DEFAULTS, DTYPE_NAMES, WORDS

SOCKET_FD, ARENA_FD = 3, 4
KEPT_ARENA_BYTES = 1 << 26  # kernels/worker/arena_mapping.h says why a larger mapping lasts for one call.
POISON, FRESH_BYTE = 0xFFA5, 0xFE  # What cases/layout/frame.cc looks for.
RUN, SOURCE = range(2)
OK, REFUSED, ERROR = range(3)
DTYPES = tuple(DTYPE_NAMES.values())

LENGTH = struct.Struct("=I")
HEAD = struct.Struct("=4i3q")
TENSOR = struct.Struct("=16s2i9q")
EXTENT = struct.Struct("=2q")
OPTION = struct.Struct("=24sd")
REPLY = struct.Struct("=i2B2x3q")

Options = dict[str, Any]  # Every one by name, and the form, the layout and the sizes that the tensors do not show.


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
    arena_start: int = 0


class Reply(NamedTuple):
    status: int
    message: str = ""
    ns: int = 0
    written: int = 0  # The sum of OUTPUT_BITS.
    needs_restart: bool = False
    free_bytes: int = -1

    def pack(self) -> bytes:
        head = REPLY.pack(self.status, self.written, self.needs_restart, self.ns, 0, self.free_bytes)
        return head + self.message.encode(errors="backslashreplace")


@functools.lru_cache(maxsize=1)
def _parse_tensors(data: bytes) -> dict[str, WireTensor]:
    return {
        row[0].partition(b"\0")[0].decode(): WireTensor(row[1], row[3], row[4 : 4 + row[2]], row[8 : 8 + row[2]])
        for row in TENSOR.iter_unpack(data)
    }


@functools.lru_cache(maxsize=1)
def _parse_options(data: bytes) -> Options:
    options = dict(DEFAULTS)
    for padded, number in OPTION.iter_unpack(data):
        name = padded.partition(b"\0")[0].decode()
        value = int(number) if name in WORDS or isinstance(DEFAULTS.get(name, 0), int) else number
        options[name] = WORDS[name][value] if name in WORDS else value
    return options


def _parse_params(data: bytes) -> dict[str, Any]:
    words = data.decode().split("\0")
    return {name: json.loads(value) for name, value in zip(words[::2], words[1::2])}


@functools.lru_cache(maxsize=256)  # A shape comes back at each of the places in the arena.
def parse_request(data: bytes) -> Request:
    action, tensor_count, extent_count, repeats, arena_bytes, option_count, arena_start = HEAD.unpack_from(data)
    extents_at = HEAD.size + tensor_count * TENSOR.size
    options_at = extents_at + extent_count * EXTENT.size
    params_at = options_at + option_count * OPTION.size
    options = _parse_options(data[options_at:params_at])
    params = _parse_params(data[params_at:]) if len(data) > params_at else {}
    tensors = _parse_tensors(data[HEAD.size : extents_at])
    return Request(action, repeats, arena_bytes, options, tensors, data[extents_at:options_at], params, arena_start)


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
