"""Fresh workers as forks of one that has only loaded the kernel. Importing a library again would take seconds."""

from __future__ import annotations

import ctypes
import gc
import json
import os
import signal
import sys
import time
from typing import Any

from attnfuzz.worker.serving import protocol

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


def _prctl(option: int, value: int) -> None:
    ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value))


def can_fork(harness: int) -> bool:
    """Threads and GPU contexts do not survive a fork, and the harness can adopt only its own descendants' orphans."""
    if os.getppid() != harness or len(os.listdir("/proc/self/task")) > 1:
        return False
    cuda = sys.modules.get("torch.cuda")
    if cuda is not None and cuda.is_initialized():
        return False
    files = (os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd"))
    return not any(file.startswith("/dev/") and file not in ("/dev/null", "/dev/urandom") for file in files)


def _become_worker(harness: int, stream_fd: int, output_fd: int) -> None:
    os.setpgid(0, 0)
    os.dup2(stream_fd, protocol.SOCKET_FD, inheritable=False)
    os.dup2(output_fd, 1)
    os.dup2(output_fd, 2)
    os.close(stream_fd)
    os.close(output_fd)
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)  # The kernel's daemons last as long as this worker.
    if os.getppid() != harness:
        os._exit(1)


def serve_forks(channel: protocol.Channel, harness: int) -> dict[str, Any]:
    """Returns only in each new worker, with its argument, and with `channel` leading to the harness anew."""
    sys.stdout.flush()
    sys.stderr.flush()
    gc.freeze()
    _prctl(_PR_SET_CHILD_SUBREAPER, 0)  # Or the workers would come back here as orphans.
    channel.send_json({"forks": True})
    while True:
        fds = channel.receive_fds(2)
        argument = channel.receive()
        if argument is None:
            os._exit(0)
        # The worker is orphaned at once, so that the harness adopts it and learns how it ends.
        middle = os.fork()
        if middle == 0:
            middle = os.getpid()
            worker = os.fork()
            if worker != 0:
                channel.send_json({"pid": worker})
                os._exit(0)
            while os.getppid() == middle:
                time.sleep(1e-4)
            _become_worker(harness, *fds)
            return dict(json.loads(argument))
        if os.waitpid(middle, 0)[1] != 0:
            os._exit(1)  # It was killed, and the harness must not wait for its answer.
        for fd in fds:
            os.close(fd)
