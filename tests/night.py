"""A run in the background, and what can be seen of it from outside."""

import json
import os
import signal
import sqlite3
import subprocess
import time
import uuid
from collections import defaultdict, deque, namedtuple
from contextlib import suppress
from pathlib import Path

from conftest import ROOT

PATIENCE = 120  # Far beyond what anything here takes, and far below the limits that the runs are given.
SMALL = ["--only", "plain q_len<=64 kv_len<=200 head_dim<=64"]
UNLIKE_PROBES = [*SMALL, "--only", "head_dim=37..47"]  # So that the log tells cases from the calls of a Python probe.

Call = namedtuple("Call", "pid time shape")


def wait_for(condition, seconds=PATIENCE):
    end = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < end, "it never happened"
        time.sleep(0.01)
    return value


def unruly_kernel(plugin, language, name):
    return f"{plugin}:{name}" if language == "native" else f"{ROOT}/tests/kernels/unruly.py:{name}"


def parent_of(pid):
    with suppress(OSError):
        return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])


def as_a_shell_would():
    os.setpgrp()
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The tests themselves may run under nohup.


class Night:
    def __init__(self, cli):
        self.cli = cli
        self.log = cli.folder / "calls.log"
        self.mark = f"NIGHT_{uuid.uuid4().hex}"
        cli.env.update({"UNRULY_LOG": str(self.log), self.mark: "1"})

    def start(self, *arguments, wrapper=(), **streams):
        """Starts a search that would last an hour, in a process group of its own."""
        command = [*wrapper, self.cli.program, "fuzz", "--runs", 10**9, "--time", "1h", "--json", *arguments]
        self.process = subprocess.Popen(
            list(map(str, command)),
            cwd=self.cli.folder,
            env=self.cli.env,
            text=True,
            preexec_fn=as_a_shell_would,
            **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **streams},
        )

    def wait_for(self, condition):
        """Fails at once if the run ends first."""

        def check():
            ended = self.process.poll() is not None
            value = condition()
            assert value or not ended, self.process.communicate()
            return value

        return wait_for(check)

    def finish(self, code):
        """The summary, if there is one."""
        output, self.errors = self.process.communicate(timeout=PATIENCE)
        assert self.process.returncode == code, f"{output}\n{self.errors}"
        wait_for(lambda: not self.processes())
        return json.loads(output) if output else None

    def stop(self, code=0, sent=signal.SIGINT):
        os.killpg(self.process.pid, sent)
        return self.finish(code)

    def processes(self):
        """All that descend from the run and live, wherever they have moved. Their shared memory ends with them."""
        pids = []
        for folder in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                if self.mark.encode() in (folder / "environ").read_bytes():
                    pids.append(int(folder.name))
        return pids

    def calls(self):
        lines = self.log.read_text().split("\n")[:-1] if self.log.exists() else []
        return [Call(int(pid), float(at), tuple(map(int, shape))) for pid, at, *shape in map(str.split, lines)]

    def go_on(self):
        """Waits until the kernel has been called some more times."""
        size = self.log.stat().st_size if self.log.exists() else 0
        self.wait_for(lambda: self.log.exists() and self.log.stat().st_size > size + 3000)

    def saved(self):
        with suppress(sqlite3.OperationalError):
            return self.cli.db.exists() and self.cli.sql("SELECT total(cases) AS n FROM totals")[0]["n"]
        return 0  # The file has no tables yet.

    def check_database(self, *statuses):
        assert [run["status"] for run in self.cli.json("runs")] == list(statuses)
        assert self.cli.sql("PRAGMA integrity_check") == [{"integrity_check": "ok"}]
        assert self.cli.sql("PRAGMA foreign_key_check") == []
        rows = self.cli.sql("SELECT count(*) AS n FROM results")[0]["n"]
        assert rows == self.saved()
        return rows

    def unsaved_shapes(self, until=float("inf")):
        """Those of the cases that the kernel logged, which are in no row."""
        rows = {tuple(row.values()) for row in self.cli.sql("SELECT q_len, kv_len, head_dim FROM results")}
        return {call.shape for call in self.calls() if call.time < until and 37 <= call.shape[2] <= 47} - rows

    def shapes_in_flight(self):
        """What each worker was given last: two batches of 16, and the calls that are related to one case."""
        last = defaultdict(lambda: deque(maxlen=40))
        for call in self.calls():
            last[call.pid].append(call.shape)
        return set().union(*last.values())

    def close(self):
        for pid in self.processes():
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
