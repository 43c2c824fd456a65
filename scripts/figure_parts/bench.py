"""Where the commands of one measurement run."""

from __future__ import annotations

import json
import math
import os
import resource
import shlex
import signal
import subprocess
import sys
import tempfile
from collections.abc import Container
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from .host import ROOT, Failure, tail


class Done(NamedTuple):
    output: str
    usage: resource.struct_rusage  # Of the command and its descendants, as GNU time gives it.


class Bench:
    """An empty folder with links to the checkout, so that a command runs there as it reads in the report."""

    def __init__(self, folder: Path, build: Path, python: Path | None, scale: float) -> None:
        self.folder, self.python, self.scale = folder, str(python or sys.executable), scale
        self.commands: list[str] = []
        self.libraries: list[str] = []  # Those that only a run can name.
        (folder / "build").symlink_to(build)
        for name in ("examples", "kernels", "scripts", "tests"):
            (folder / name).symlink_to(ROOT / name)

    def count(self, full: int) -> int:
        return max(1, math.ceil(round(full * self.scale, 6)))

    def time(self, full: float, least: float = 1) -> str:
        return f"{max(least, round(full * self.scale, 2)):g}"

    def run(self, command: str, codes: Container[int] = (0,), show: bool = True) -> Done:
        words = shlex.split(command)
        self.commands += [shlex.join(words)] if show else []
        if words[0] == "attnfuzz":
            words[0] = str(self.folder / "build/attnfuzz")
        elif words[0].startswith("scripts/"):
            words.insert(0, self.python)
        variables = {**os.environ, "ATTNFUZZ_PYTHON": self.python}
        with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+", errors="replace") as errors:
            process = subprocess.Popen(
                words, cwd=self.folder, env=variables, stdout=output, stderr=errors, start_new_session=True
            )
            try:
                _, status, usage = os.wait4(process.pid, 0)
            except KeyboardInterrupt:  # A script's own children must end too.
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                raise
            process.returncode = os.waitstatus_to_exitcode(status)
            output.seek(0)
            errors.seek(0)
            if process.returncode not in codes:
                said = tail(errors.read() or output.read())
                raise Failure(f"`{command}` ended with status {process.returncode}:\n{said}")
            return Done(output.read(), usage)

    def fuzz(self, flags: str, show: bool = True) -> Any:
        """The summary of a search from an empty database. A finding is a figure here, and no failure.

        The database is not kept, so each finding is shown below the command, with its case.
        """
        for path in self.folder.glob("attnfuzz.db*"):
            if path.is_file():
                path.unlink()
        summary = json.loads(self.run(f"attnfuzz fuzz {flags} --json", codes=(0, 1), show=show).output)
        if summary["interrupted"] or summary["error"]:
            raise Failure(f"`attnfuzz fuzz {flags}` ended early: {summary['error'] or 'it was interrupted'}")
        if show:
            self.commands += [f"# {f['kernel']} {f['kind']}: {json.dumps(f['case'])}" for f in summary["findings"]]
        return summary

    def query(self, sql: str) -> Any:
        """The first row, from the database of the last command."""
        return json.loads(self.run(f"attnfuzz query {shlex.quote(sql)} --json", show=False).output)[0]
