"""The step that takes each CUDA adapter and bundled CUDA kernel through all that it declares."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import math
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from . import coverage, feature_cases, features
from .commands import Broken, NotRun
from .coverage import Line
from .features import Case, Declaration
from .setup import LEAST_SECONDS, Setup
from .table import Outcome

DATABASE = "features.db"
USEFUL_SECONDS = 30  # For a kernel's three commands, each of which imports its library.

_ON_EITHER_DEVICE = ("torch.", "vllm.", "sglang.")  # `attnfuzz kernels` marks only those that need a GPU.
_COMPILING = ("torch.flex", "vllm.", "sglang.", "flashinfer.")

# In a rehearsal. The other libraries have stand-ins under their own names.
_STAND_INS = {
    "torch.flash": "fused_operators.py:flash",
    "torch.efficient": "fused_operators.py:efficient",
    "torch.cudnn": "fused_operators.py:cudnn",
    "torch.flex": "unfused_flex.py:flex",
}
_ON_THE_CPU = ("torch.math", "vllm.", "sglang.")


class Subject:
    """One kernel, in the time that it was given."""

    def __init__(self, setup: Setup, name: str, deadline: float) -> None:
        self.name = name
        self.step = setup  # With the deadline of the whole step.
        self.setup = dataclasses.replace(setup, deadline=deadline)

    def check(self) -> tuple[Line, Line]:
        """Its options, and then its invariants."""
        try:
            declared = self._declaration()
        except (NotRun, Broken) as reason:
            return _line_without_result(reason), _line_without_result(reason)
        return _attempt(lambda: self._options(declared)), _attempt(lambda: self._invariants(declared))

    def _declaration(self) -> Declaration:
        """Only a search reports a kernel's domain and promises, so this is a search of one case."""
        flags = ["--runs", 1, "--jobs", 1, "--seed", self.setup.seed, "--effort", 0, "--backward"]
        report = self._attnfuzz("fuzz", *flags, db=self.setup.commands.folder / f"{self.name}.db")
        (kernel,) = report["kernels"]
        if report["interrupted"] or not kernel["cases"]:
            raise Broken(report["error"] or "it ran no case")
        return features.read_declaration(kernel)

    def _options(self, declared: Declaration) -> Line:
        cases = self._write_cases("options", feature_cases.for_options(declared, self.setup.seed))
        report = self._attnfuzz("replay", cases, *(["--known", self.setup.confirmed] if self.setup.confirmed else []))
        # This may outlast the kernel's own time, so that a replay which was stopped still shows how far it came.
        query = f"SELECT case_line, verdict FROM results WHERE run = '{report['run']}'"
        rows = self.step.run(self.step.built("attnfuzz"), "query", query, "--db", self.step.out / DATABASE, "--json")
        if rows.code != 0:
            raise Broken(rows.problem())
        results = [(json.loads(row["case_line"]), row["verdict"]) for row in rows.json()]
        return coverage.judge_options(declared.features, report, results)

    def _invariants(self, declared: Declaration) -> Line:
        """A replay compares only what is promised. So it promises all, and lists the rest as known to break.

        That also spares it the shrinking, in which a kernel would compile for dozens of shapes.
        """
        lines = [self.setup.confirmed.read_text("utf-8")] if self.setup.confirmed else []
        for name in (name for name, promised in declared.promised.items() if not promised):
            entry = {"kernel": self._kernel(), "kind": "bits-differ", "invariant": name, "region": ""}
            finding = hashlib.sha256(f"{self.name} {name}".encode()).hexdigest()[:8]
            lines.append(f"{finding} {json.dumps(entry)} {coverage.NOT_PROMISED}")
        cases = self._write_cases("invariants", feature_cases.for_invariants(declared, self.setup.seed))
        report = self._attnfuzz("replay", cases, "--invariant", "all", "--known", self._write("known.txt", lines))
        return coverage.judge_invariants(declared.promised, report)

    def _kernel(self) -> str:
        if self.name.startswith("cuda."):
            return self.setup.cuda_kernel(self.name)
        if self.setup.rehearsal and self.name in _STAND_INS:
            return f"{self.setup.bundle}/tests/kernels/stand_ins/{_STAND_INS[self.name]}"
        return self.name

    def _attnfuzz(self, command: str, *words: object, db: str | Path = DATABASE) -> Any:
        self.setup.require_time()
        flags, environment = ["-k", self._kernel()], {}
        if self.setup.rehearsal and not self.name.startswith(_ON_THE_CPU):
            flags, environment = [*flags, "--device", "cuda"], _stand_ins(self.setup)
        report = self.setup.attnfuzz(command, *words, *flags, db=str(db), environment=environment)
        if not report.get("kernels"):
            raise Broken(report["error"])
        return report

    def _write_cases(self, purpose: str, cases: list[Case]) -> Path:
        return self._write(f"{purpose}.jsonl", [json.dumps(case) for case in cases])

    def _write(self, ending: str, lines: list[str]) -> Path:
        file = self.setup.commands.folder / f"{self.name}-{ending}"
        file.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
        return file


def _line_without_result(reason: NotRun | Broken) -> Line:
    return Line(Outcome(skipped=str(reason)) if isinstance(reason, NotRun) else Outcome(problems=[str(reason)]))


def _attempt(part: Callable[[], Line]) -> Line:
    try:
        return part()
    except (NotRun, Broken) as reason:
        return _line_without_result(reason)


def _stand_ins(setup: Setup) -> dict[str, str]:
    folders = [f"{setup.bundle}/tests/kernels/stand_ins", f"{setup.bundle}/tests/kernels", os.environ.get("PYTHONPATH")]
    return {"PYTHONPATH": os.pathsep.join(filter(None, folders))}


def list_kernels(setup: Setup) -> tuple[list[str], dict[str, str]]:
    """The kernels for CUDA that are installed, and why the others are not."""
    environment = _stand_ins(setup) if setup.rehearsal else {}
    done = setup.run(setup.built("attnfuzz"), "kernels", "--json", environment=environment)
    if done.code != 0:
        raise Broken(done.problem())
    listed = [item for item in done.json() if item["needs_gpu"] or item["kernel"].startswith(_ON_EITHER_DEVICE)]
    usable = {item["kernel"]: item["usable"] for item in listed if not item["kernel"].startswith("cuda_zoo.")}
    absent = {name: "it is not installed" for name in usable if not usable[name]}
    return [name for name in usable if usable[name]], absent


def share_of_time(now: float, end: float, waiting: int, lanes: int) -> float:
    """The deadline of the first of the kernels `waiting`. They share alike, unless that would be of no use to any."""
    return min(end, now + max(USEFUL_SECONDS, (end - now) / math.ceil(waiting / lanes)))


def check_kernels(setup: Setup, names: list[str]) -> dict[str, tuple[Line, Line]]:
    """One on each core. Those that compile come last, and so get the time that the others leave."""
    queue = sorted(names, key=lambda name: name.startswith(_COMPILING))
    end = setup.deadline - LEAST_SECONDS  # The rest is for reading the results.

    def check(place: int) -> tuple[Line, Line]:
        deadline = share_of_time(time.monotonic(), end, len(queue) - place, setup.cores)
        return Subject(setup, queue[place], deadline).check()

    with ThreadPoolExecutor(setup.cores) as pool:
        return dict(zip(queue, pool.map(check, range(len(queue)))))


def check_all(setup: Setup) -> Outcome:
    names, absent = list_kernels(setup)
    return coverage.summarize(check_kernels(setup, names), absent, setup.rehearsal)
