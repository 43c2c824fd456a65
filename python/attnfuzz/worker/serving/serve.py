"""The worker's life: a hello, and then a reply to each request."""

from __future__ import annotations

import ctypes
import gc
import json
import mmap
import os
import socket
import sys
from typing import Any, NoReturn

from attnfuzz.worker import StartError
from attnfuzz.worker.probing.probe import DeviceLost
from attnfuzz.worker.serving import interpreter, protocol
from attnfuzz.worker.serving.forking import can_fork, serve_forks
from attnfuzz.worker.serving.kernel import Kernel, Settings
from attnfuzz.worker.serving.loading import adapters, is_usable, keep_user_code_fresh, load


class _Aftercare:
    """Undoes what a call of the kernel may have done to the process in which this was made."""

    def __init__(self) -> None:
        self._pid = os.getpid()
        libm = ctypes.CDLL(None)
        if not hasattr(libm, "fesetenv"):
            libm = ctypes.CDLL("libm.so.6")
        self._environment = ctypes.create_string_buffer(256)  # An fenv_t: the rounding mode and flush-to-zero.
        libm.fegetenv(self._environment)
        self._restore = libm.fesetenv

    def __call__(self) -> None:
        if os.getpid() != self._pid:
            os._exit(0)  # The kernel forked, and its child came back here.
        self._restore(self._environment)


def _listing() -> list[dict[str, Any]]:
    return [
        {"name": name, "usable": is_usable(entry), "install": entry["install"]} for name, entry in adapters().items()
    ]


def _start(argument: dict[str, Any], channel: protocol.Channel) -> tuple[Kernel, _Aftercare]:
    keep_user_code_fresh()
    interpreter.choose(argument.get("device") or "cpu")
    target = load(argument["target"])
    interpreter.mend()
    if "harness" in argument and can_fork(argument["harness"]):
        argument = serve_forks(channel, argument["harness"])
    given = {name: argument[name] for name in ("device", "threads", "layout", "params", "known") if argument.get(name)}
    aftercare = _Aftercare()

    def announce(guess: dict[str, Any]) -> None:
        aftercare()
        channel.send_json({"probing": guess})

    def parse(domain: str) -> Any:
        channel.send_json({"parse": domain})
        return json.loads(channel.receive() or "{}")

    kernel = Kernel(target, Settings(**given, backward=argument.get("backward")), announce, parse)
    aftercare()
    return kernel, aftercare


class _Arena:
    """The memory that is shared with the harness."""

    def __init__(self) -> None:
        self._kept = memoryview(b"")
        self._frames: dict[int, memoryview] = {}

    def frame(self, request: protocol.Request) -> memoryview:
        """From the request's frame on. Frames at one place get the same object for as long as the mapping lasts."""
        start, end = request.arena_start, request.arena_start + request.arena_bytes
        if end > len(self._kept):
            mapped = memoryview(mmap.mmap(protocol.ARENA_FD, end))
            if end > protocol.KEPT_ARENA_BYTES:
                return mapped[start:]
            self._kept, self._frames = mapped, {}  # The old one lasts while a tensor views it.
        if start not in self._frames:
            self._frames[start] = self._kept[start:]
        return self._frames[start]


def _answer(kernel: Kernel, aftercare: _Aftercare, channel: protocol.Channel) -> None:
    arena = _Arena()
    while (message := channel.receive()) is not None:
        request = protocol.parse_request(message)
        if request.action == protocol.SOURCE:
            channel.send(protocol.Reply(protocol.OK, kernel.source(request)).pack())
            continue
        reply = kernel.run(arena.frame(request), request)
        aftercare()
        channel.send(reply.pack())


def _serve(argument: dict[str, Any], channel: protocol.Channel) -> None:
    if argument.get("list") and not argument.get("target"):
        return channel.send_json({"kernels": _listing()})
    try:
        kernel, aftercare = _start(argument, channel)
    except StartError as error:
        return channel.send_json({"error": str(error)})
    channel.send_json(kernel.descriptor())
    gc.freeze()  # Or each full collection would walk all of the library's objects, inside some kernel's time.
    _answer(kernel, aftercare, channel)


def main(argument: str) -> NoReturn:
    stream = socket.socket(fileno=protocol.SOCKET_FD)
    stream.set_inheritable(False)  # A compiler that the kernel starts must not keep it open after a crash.
    status = 0
    try:
        _serve(json.loads(argument), protocol.Channel(stream))
    except SystemExit as request:
        status = request.code if isinstance(request.code, int) else int(request.code is not None)
        print(f"the kernel called sys.exit({request.code!r})", file=sys.stderr)
    except DeviceLost as error:
        status = 1
        print(error, file=sys.stderr)
    except (BrokenPipeError, ConnectionResetError):
        status = 1  # The harness has gone.
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)  # Waits for no thread of the kernel's, and skips the slow unloading of its library.
