"""The steps that run the bundled CUDA kernels."""

from __future__ import annotations

import json
import os
import shlex
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from . import reports
from .commands import Broken, NotRun
from .setup import Setup
from .table import Outcome

SPEED_SHARE = 0.4
SUITES = ("sdpa", "decode", "cache", "paged", "sparse")
DTYPES = ("f16", "bf16")
SANITIZER_TOOLS = ("memcheck", "racecheck", "initcheck", "synccheck")
SMALL_CASES = Path(__file__).with_name("small.jsonl")


def _read_cases(file: Path) -> list[dict[str, Any]]:
    cases = [json.loads(line) for line in file.read_text().splitlines() if line.startswith("{")]
    return [case for case in cases if case.get("dtype") in DTYPES]


def judge_replay(report: Any, expected: int) -> Outcome:
    """Counting against the cases asked for catches those that were skipped or refused."""
    passed, undecided = reports.verdicts(report, "pass"), reports.verdicts(report, "undecided")
    measured = f"{passed} of {expected} passed" + (f", {undecided} undecided" if undecided else "")
    outcome = Outcome(measured, notes=reports.describe_all(report["findings"]), data=report)
    for kernel in report["kernels"]:
        outcome.notes += kernel["notes"] + [f"refused: {refusal['message']}" for refusal in kernel["refusals"]]
        if kernel["sampled"]:
            outcome.notes.append(f"only some rows of {kernel['sampled']} large cases were judged")
    if report["error"]:
        outcome.problems.append(report["error"])
    if failed := reports.judged(report) - passed - undecided:
        outcome.problems.append(f"{failed} failed")
    if (missing := expected - reports.judged(report)) > 0:
        outcome.problems.append(f"{missing} were not judged")
    elif not passed and not failed:
        outcome.problems.append("none was decided")
    return outcome


def suites(setup: Setup) -> Outcome:
    folder = setup.built("lib/attnfuzz/corpus")
    files = [SMALL_CASES] if setup.rehearsal else [folder / f"{suite}.jsonl" for suite in SUITES]
    flags = ["-k", setup.cuda_kernel("cuda.flash"), "--jobs", 2 * setup.cores, "--all-rows"]
    return judge_replay(setup.attnfuzz("replay", *files, *flags), sum(len(_read_cases(file)) for file in files))


def _stand_in_sanitizer(setup: Setup) -> dict[str, str]:
    """The environment that puts the tests' stand-in in the tool's place. It runs the worker and checks nothing."""
    folder = setup.commands.folder / "stand-in"
    folder.mkdir()
    command = shlex.join([sys.executable, str(setup.bundle / "tests/cuda_driver/compute_sanitizer.py")])
    (folder / "compute-sanitizer").write_text(f'#!/bin/sh\nexec {command} "$@"\n')
    (folder / "compute-sanitizer").chmod(0o755)
    path = os.pathsep.join([str(folder), *os.get_exec_path()])
    return {"PATH": path, "FAKE_CALLS": os.devnull, "FAKE_REPORT": "ERROR SUMMARY: 0 errors"}


def sanitizer(setup: Setup) -> Outcome:
    """Each tool runs the small cases: on the suites, it would be far too slow."""
    kernels = ["-k", setup.cuda_kernel("cuda.flash"), "-k", setup.cuda_kernel("cuda.split")]
    environment = _stand_in_sanitizer(setup) if setup.rehearsal else {}

    def under(tool: str) -> Outcome:
        try:
            report = setup.attnfuzz("replay", SMALL_CASES, *kernels, f"--sanitize={tool}", environment=environment)
        except Broken as reason:
            if "needs compute-sanitizer" in str(reason):
                raise NotRun("compute-sanitizer is not installed") from None
            if "Device not supported" in str(reason):
                raise NotRun("compute-sanitizer does not support this device") from None
            return Outcome(problems=[str(reason)])
        outcome = judge_replay(report, 2 * len(_read_cases(SMALL_CASES)))
        if report["exit_code"] == 1 and not outcome.problems:
            outcome.problems.append("it reported errors; see log.txt")
        return outcome

    with ThreadPoolExecutor(len(SANITIZER_TOOLS)) as pool:
        runs = dict(zip(SANITIZER_TOOLS, pool.map(under, SANITIZER_TOOLS)))
    clean = ", ".join(tool for tool, run in runs.items() if not run.problems) or "no tool"
    return Outcome(
        "nothing: the stand-in only starts the workers" if setup.rehearsal else f"clean under {clean}",
        problems=[f"{tool}: {problem}" for tool, run in runs.items() for problem in run.problems],
        notes=[note for run in runs.values() for note in run.notes],
        data={tool: run.data for tool, run in runs.items()},
    )


def zoo(setup: Setup) -> Outcome:
    setup.built("lib/attnfuzz/kernels/cuda_zoo.so")
    listed = setup.run(setup.built("attnfuzz"), "kernels", "--json").json()
    names = [item["kernel"] for item in listed if item["kernel"].startswith("cuda_zoo.")]

    def search(name: str) -> Any:
        # A search ends at its first finding, so only a rare fault takes all this time.
        if _is_control(name):
            return setup.search(setup.cuda_kernel(name), setup.sizes.zoo_seconds / 8, 1, "--first")
        return setup.search(setup.cuda_kernel(name), setup.sizes.zoo_seconds, setup.cores, "--first")

    with ThreadPoolExecutor(max(1, len(names))) as pool:
        return judge_zoo(dict(zip(names, pool.map(search, names))))


def _is_control(name: str) -> bool:
    return name.startswith("cuda_zoo.ok_")


def judge_zoo(runs: dict[str, Any]) -> Outcome:
    """The control shares the faulty kernels' code, so a finding on it would put theirs in doubt."""
    outcome, found, missed = Outcome(data=runs), 0, []
    for name, report in runs.items():
        short, findings = name.partition(".")[2], report["findings"]
        outcome.notes += [f"{short}: {finding['kind']}; needs {finding['needs'] or 'nothing'}" for finding in findings]
        if findings and _is_control(name):
            outcome.problems.append(f"{short} has no fault, but failed")
        elif findings:
            found += 1
        elif report["error"]:
            outcome.problems.append(f"{short}: {report['error']}")
        elif not _is_control(name):
            missed.append(short)
    faults = sum(not _is_control(name) for name in runs)
    if not faults:
        outcome.problems.append("attnfuzz lists no faulty CUDA kernel")
    outcome.measured = f"{found} of {faults} found"
    outcome.notes += [f"{name}: MISSED" for name in missed]
    if missed:  # The emulator is too slow to reach some faults.
        outcome.shortfall = f"missed {', '.join(missed)}"
    return outcome


def speed(setup: Setup) -> Outcome:
    batch, heads, length, head_dim = setup.sizes.bench_shape
    shape = {"batch": batch, "q_heads": heads, "q_len": length, "kv_len": length, "head_dim": head_dim}
    cases = [json.dumps({"dtype": dtype, **shape}) for dtype in DTYPES]
    kernels = ["-k", setup.cuda_kernel("cuda.flash"), "-k", "torch.flash"]
    return judge_speed(setup.attnfuzz("bench", *cases, *kernels, "--repetitions", 20))


def judge_speed(report: Any) -> Outcome:
    outcome, figures = Outcome(data=report), []
    outcome.problems = [f"{item['kernel']}: {item['reason']}" for item in report["failed"] + report["skipped"]]
    if report["error"]:
        outcome.problems.append(report["error"])
    for dtype in DTYPES:
        timings = {item["kernel"]: item for item in report["timings"] if item["case"]["dtype"] == dtype}
        if len(timings) != 2:
            outcome.problems.append(f"{dtype} was not timed on both")
            continue
        theirs = timings.pop("torch.flash")
        (ours,) = timings.values()
        share = theirs["ns"] / ours["ns"]
        figures.append(f"{dtype} {share:.1%} ({ours['ns'] / 1e6:.3g} ms against {theirs['ns'] / 1e6:.3g})")
        if share < SPEED_SHARE:
            outcome.shortfall = "too slow"
    outcome.measured = ", ".join(figures)
    return outcome
