"""The process that judges this one's calls. cli/api_server.h says what the two exchange."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import json
import mmap
import os
import subprocess
from collections.abc import Mapping
from typing import IO, Any, cast

from attnfuzz import program
from attnfuzz.api.arrays import Array, header_of, read_arrays, write_into
from attnfuzz.api.command import texts_of

_MFD_CLOEXEC = 1
_KEPT_BYTES = 1 << 28  # More shared memory than this is given back after the call.


def _new_memory() -> int:
    """The descriptor of memory with no name in the file system. Conda's Python has no os.memfd_create."""
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"attnfuzz", _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), f"cannot make shared memory: {os.strerror(ctypes.get_errno())}")
    return descriptor


class _Server:
    def __init__(self) -> None:
        self.named = os.environ.get("ATTNFUZZ_PROGRAM")
        path = program.find()
        self._file = open(_new_memory(), "r+b", buffering=0)  # noqa: SIM115
        self._memory = mmap.mmap(-1, 1)
        self.process = subprocess.Popen(
            [path, "--serve-api", str(self._file.fileno())],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            pass_fds=[self._file.fileno()],
            cwd="/",
            start_new_session=True,  # A Ctrl-C between two calls is not meant for it.
        )
        self._requests, self._replies = cast("IO[bytes]", self.process.stdin), cast("IO[bytes]", self.process.stdout)

    def _cover(self, size: int) -> mmap.mmap:
        if size > len(self._memory):
            self._file.truncate(max(size, os.fstat(self._file.fileno()).st_size))
            self._memory = mmap.mmap(self._file.fileno(), size)
        return self._memory

    def ask(self, request: dict[str, Any], tensors: Mapping[str, Array], metadata: Mapping[str, str]) -> dict[str, Any]:
        header = header_of(tensors, metadata)
        size = len(header) + sum(array.nbytes for array in tensors.values())
        write_into(self._cover(size), header, tensors)
        os.write(self._requests.fileno(), json.dumps({**request, "bytes": size}).encode() + b"\n")
        line = self._replies.readline()
        if not line:
            raise RuntimeError(f"attnfuzz ended with status {self.process.wait()}")
        reply = json.loads(line)
        if "bytes" in reply:
            reply = read_arrays(self._cover(reply["bytes"]))
        if len(self._memory) > _KEPT_BYTES:
            self._memory = mmap.mmap(-1, 1)
            self._file.truncate(0)
        return dict(reply)

    def close(self) -> None:
        """In a forked child, this leaves the parent's server alone: it cannot be waited for, and so counts as ended."""
        self.process.kill()
        self.process.wait()
        for stream in (self._requests, self._replies, self._file):
            stream.close()


# A call takes one that is idle, so threads do not wait for each other.
_idle: list[_Server] = []


def _close_idle() -> None:
    while _idle:
        _idle.pop().close()


atexit.register(_close_idle)
os.register_at_fork(after_in_child=_close_idle)


def _take() -> _Server:
    with contextlib.suppress(IndexError):  # None is left.
        while server := _idle.pop():
            if server.process.poll() is None and server.named == os.environ.get("ATTNFUZZ_PROGRAM"):
                return server
            server.close()
    return _Server()


def ask(question: str, tensors: Mapping[str, Array], metadata: Mapping[str, str], settings: Mapping[str, Any]) -> Any:
    """Raises ValueError for bad input, or else RuntimeError."""
    server = _take()
    try:
        reply = server.ask({"ask": question, "settings": texts_of(settings)}, tensors, metadata)
    except BaseException:  # Such as KeyboardInterrupt. Its answer to this call must not reach the next.
        server.close()
        raise
    _idle.append(server)
    if "error" in reply:
        raise (RuntimeError if reply["is_ours"] else ValueError)(f"attnfuzz: {reply['error']}")
    return reply
