"""Running programs against a deadline, with one log of all that they said."""

from __future__ import annotations

import contextlib
import json
import os
import shlex
import signal
import subprocess
import tempfile
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

GRACE_SECONDS = 4.0  # Between the interrupt, on which attnfuzz reports what it has, and the kill.
LOGGED_CHARACTERS = 200_000  # Of each stream of each command.


class Broken(Exception):
    """A step got no measurement, and so has failed."""


class NotRun(Exception):
    """A step lacks something that it needs."""


@dataclass(frozen=True)
class Finished:
    code: int
    stdout: str
    stderr: str
    stopped: bool  # At the deadline.

    def problem(self) -> str:
        if self.stopped:
            return "out of time"
        lines = (self.stderr.strip() or self.stdout.strip()).splitlines()
        ours = [line for line in lines if line.startswith("attnfuzz: ")]
        ending = f"signal {-self.code}" if self.code < 0 else f"exit code {self.code}"
        return ": ".join([ending, *(ours or lines)[-1:]])

    def json(self) -> Any:
        try:
            return json.loads(self.stdout)
        except ValueError:
            raise Broken(self.problem()) from None


class Commands:
    """Any number of threads may run commands at once."""

    def __init__(self, folder: Path, environment: dict[str, str], log: Path) -> None:
        self.folder, self.environment, self.log = folder, environment, log
        self.cancelled = threading.Event()  # Brings every deadline forward to now.
        self._log_lock = threading.Lock()

    def run(self, deadline: float, *words: object, environment: dict[str, str] | None = None) -> Finished:
        """By `deadline`, on the monotonic clock, the command and its process group are gone."""
        command, start = [str(word) for word in words], time.monotonic()
        if self._is_over(deadline - GRACE_SECONDS):
            raise Broken("interrupted" if self.cancelled.is_set() else "out of time")
        # Files and not pipes, which a stray grandchild could hold open.
        with tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
            try:
                process = subprocess.Popen(
                    command,
                    cwd=self.folder,
                    env={**self.environment, **(environment or {})},
                    stdin=subprocess.DEVNULL,
                    stdout=stdout,
                    stderr=stderr,
                    start_new_session=True,
                )
            except OSError as error:
                raise Broken(f"cannot run {command[0]}: {error.strerror}") from error
            stopped = self._wait(process, deadline)
            code = -signal.SIGKILL if process.returncode is None else process.returncode
            done = Finished(code, _text(stdout), _text(stderr), stopped)
        ending = f"exit code {code} after {time.monotonic() - start:.1f} s" + (", stopped" if stopped else "")
        self.note(f"$ {shlex.join(command)}\n{_shortened(done.stdout)}{_shortened(done.stderr)}[{ending}]")
        return done

    def note(self, text: str) -> None:
        with self._log_lock, self.log.open("a", encoding="utf-8") as log:
            log.write(text + "\n\n")

    def _is_over(self, moment: float) -> bool:
        return self.cancelled.is_set() or time.monotonic() >= moment

    def _wait(self, process: subprocess.Popen[bytes], deadline: float) -> bool:
        while process.poll() is None and not self._is_over(deadline - GRACE_SECONDS):
            time.sleep(0.02)
        if process.poll() is not None:
            return False
        process.send_signal(signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(GRACE_SECONDS - 1)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        with contextlib.suppress(subprocess.TimeoutExpired):  # A process that is stuck in the driver does not die.
            process.wait(0.5)
        return True


def _text(file: IO[bytes]) -> str:
    file.seek(0)
    return file.read().decode(errors="replace")


def _shortened(text: str) -> str:
    half = LOGGED_CHARACTERS // 2
    return text if len(text) <= LOGGED_CHARACTERS else f"{text[:half]}\n[...]\n{text[-half:]}"
