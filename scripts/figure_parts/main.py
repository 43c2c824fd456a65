"""Measures the figures of docs/figures.md again, on this machine, and writes them to one Markdown file.

Each figure is saved as it ends, and the same command continues an interrupted run. A file from another commit, machine
or scale is renamed, and all is measured anew. Exits 1 if a part could not be measured, and 2 if nothing could start.
"""

from __future__ import annotations

import argparse
import math
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

from . import host
from .bench import Bench
from .host import GGML, ROOT, Failure
from .parts import PARTS, Part, Step
from .report import Report


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("figures", description=__doc__)
    add, names = parser.add_argument, [part.name for part in PARTS]
    add("--list", action="store_true", help="print the parts, and about how long each takes on two cores")
    add("--part", action="append", choices=names, metavar="NAME", help="measure only this part. Repeatable")
    add("--scale", type=float, default=1, metavar="X", help="multiply the seeds, runs and times of searches")
    add("--again", action="store_true", help="also measure those of the parts that the file has already")
    add("--build", type=Path, metavar="DIR", help="use this build as it is. Default: build what is needed in build/")
    add("-o", "--out", type=Path, default=ROOT / "build/figures.md", metavar="FILE", help="Default: build/figures.md")
    arguments = parser.parse_args()
    if not 0 < arguments.scale < math.inf:
        parser.error("--scale must be a positive number")
    if arguments.build and not (arguments.build / "attnfuzz").is_file():
        parser.error(f"{arguments.build} has no attnfuzz")
    arguments.parts = [part for part in PARTS if part.name in (arguments.part or names)]
    return arguments


def print_parts(parts: list[Part], scale: float) -> None:
    minutes = [sum(step.minutes * (scale if step.scales else 1) for step in part.steps) for part in parts]
    for part, estimate in zip(parts, minutes):
        print(f"{part.name:24}{math.ceil(estimate):4} min  {part.title}")
    print(f"{'In all':24}{math.ceil(sum(minutes)):4} min  on two cores, without building and installing")


def open_report(path: Path, scale: float) -> Report:
    report = Report(host.machine(), host.commit(), scale)
    path.parent.mkdir(parents=True, exist_ok=True)
    if not path.exists():
        return report
    if (earlier := Report.load(path)).is_like(report):
        return earlier
    kept = path.rename(path.with_stem(f"{path.stem}-{time.strftime('%Y%m%d-%H%M%S')}"))
    say(f"{path} was from another commit, machine or scale, and is now {kept}.")
    return report


def prepare(steps: list[Step], existing_build: Path | None) -> dict[str, Path | Failure]:
    """Installs and builds before anything is timed. Gives each environment's folder, or why it has none."""
    environments: dict[str, Path | Failure] = {}
    for name in sorted({step.environment for step in steps} - {"", GGML if existing_build else ""}):
        say(f"Installing the environment {name}, if it is missing")
        try:
            environments[name] = host.install(name)
        except Failure as failure:
            environments[name] = failure
            say(str(failure))
    if steps and not existing_build:
        ggml = environments.get(GGML)
        host.build({program for step in steps for program in step.programs}, ggml if isinstance(ggml, Path) else None)
    return environments


def measure(report: Report, part: Part, step: Step, build: Path, prefix: Path | Failure | None) -> None:
    if isinstance(prefix, Failure):
        raise prefix
    if missing := [program for program in step.programs if not (build / program).exists()]:
        raise Failure(f"the build lacks {' and '.join(missing)}")
    prefix = None if step.environment == GGML else prefix
    with tempfile.TemporaryDirectory(prefix="figures-") as folder:
        bench = Bench(Path(folder), build, prefix and prefix / "bin/python", report.scale)
        text = step.measure(bench)
    note = f"  # With the Python of `scripts/environment {step.environment}`." if prefix else ""
    report.record(part, step, commands=[command + note for command in bench.commands], text=text)
    software = [host.system(), *host.compilers(build / "attnfuzz"), *bench.libraries]
    report.software = sorted({*report.software, *software, *(host.versions(prefix) if prefix else [])})


def measure_all(arguments: argparse.Namespace) -> int:
    report = open_report(arguments.out, arguments.scale)
    chosen = [(part, step) for part in arguments.parts for step in part.steps]
    pending = [(part, step) for part, step in chosen if arguments.again or "text" not in report.outcome(part, step)]
    say(f"{len(pending)} of {len(chosen)} measurements remain.")
    environments = prepare([step for _, step in pending], arguments.build)
    build, failures = (arguments.build or ROOT / "build").resolve(), []
    for number, (part, step) in enumerate(pending, 1):
        name, start = f"{part.name} {step.label}".strip(), time.monotonic()
        say(f"[{number}/{len(pending)}] {name}")
        try:
            measure(report, part, step, build, environments.get(step.environment))
            say(f"  took {time.monotonic() - start:.0f} s")
        except Exception as error:  # One fault must not cost the hours of the other parts.
            reason = str(error) if isinstance(error, Failure) else traceback.format_exc().strip()
            report.record(part, step, failure=reason)
            failures.append((part.name, f"{name}: {reason}"))
            say(f"  failed: {reason}")
        report.save(arguments.out, PARTS)
    for _, failure in failures:
        print(f"Not measured: {failure}")
    failed, parts = len(dict(failures)), len(arguments.parts)
    print(f"Parts measured: {parts - failed} of {parts}. Failed: {failed}. The figures are in {arguments.out}")
    return 1 if failures else 0


def main() -> int:
    arguments = parse_arguments()
    if arguments.list:
        print_parts(arguments.parts, arguments.scale)
        return 0
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
            signal.signal(number, signal.default_int_handler)
    try:
        return measure_all(arguments)
    except (Failure, OSError, subprocess.CalledProcessError) as error:
        say(f"figures: {error}")
        return 2
    except KeyboardInterrupt:
        say("figures: interrupted. The same command, without --again, continues from here.")
        return 130
