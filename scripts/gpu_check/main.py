"""Checks the CUDA code on a GPU host in under eight minutes, and prints one table.

Exits 0 if every step ran on a GPU and passed, 2 if it cannot start, and otherwise 1.
"""

from __future__ import annotations

import argparse
import dataclasses
import json
import os
import shutil
import signal
import sys
import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from . import host, table
from .commands import Broken, Commands, NotRun
from .setup import FULL, REHEARSAL, Setup
from .steps import STAGES, STEPS, Stage, Step
from .table import Outcome, Row

SECONDS = 470  # In all. The stages' own shares leave some of it for finding the GPU and unpacking.


def parse_arguments() -> argparse.Namespace:
    steps = "\n".join(f"  {step.name:14}{step.what}" for step in STEPS)
    parser = argparse.ArgumentParser(
        "gpu-check",
        description=__doc__,
        epilog=f"steps:\n{steps}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("steps", nargs="*", metavar="STEP", help="run only these, which then share all the time")
    add("-o", "--out", type=Path, metavar="DIR", help="a new or empty folder for the results. Default: gpu-check-TIME")
    add("--bundle", type=Path, help="an archive, an unpacked one or a built checkout. Default: dist/gpu-bundle.tar.gz")
    add("--python", metavar="EXE", help="an interpreter with PyTorch. Default: $ATTNFUZZ_PYTHON, or else this one")
    add("--confirmed", type=Path, metavar="FILE", help="findings confirmed as real, in the format of --known")
    add("--seed", type=int, default=1, help="of every search, and of the values in the step features. Default: 1")
    add("--rehearse", action="store_true", help="use no GPU: small cases, emulated CUDA and PyTorch on the CPU")
    arguments = parser.parse_args()
    names = [step.name for step in STEPS]
    for name in arguments.steps:
        if name not in names:
            parser.error(f"there is no step named {name}. The steps are {', '.join(names)}")
    if arguments.confirmed and not arguments.confirmed.is_file():
        parser.error(f"--confirmed {arguments.confirmed} is not a file")
    if arguments.seed < 0:
        parser.error("--seed cannot be negative")
    arguments.steps = arguments.steps or names
    python = arguments.python or os.environ.get("ATTNFUZZ_PYTHON") or sys.executable
    if not (found := shutil.which(python)):
        parser.error(f"there is no interpreter {python}")
    arguments.python = os.path.abspath(found)  # Following its link would leave a virtual environment.
    return arguments


def make_folder(named: Path | None) -> Path:
    """An earlier run's database would lead the searches to their findings."""
    folder = named or Path(time.strftime("gpu-check-%Y%m%d-%H%M%S"))
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()):
            raise host.Unusable(f"{folder} is not empty. Name a new folder with --out")
        (folder / "log.txt").touch()
    except OSError as error:
        raise host.Unusable(f"cannot use the folder {folder}: {error.strerror}") from error
    return folder.resolve()


def run_step(step: Step, setup: Setup) -> Row:
    start = time.monotonic()
    try:
        setup.require_time()
        outcome = step.run(setup)
    except NotRun as reason:
        return step.row(table.NOT_RUN, str(reason))
    except Broken as reason:
        outcome = Outcome(problems=[str(reason)])
    except Exception as error:  # Time on a GPU is scarce, so a fault in one step must not cost the others.
        setup.commands.note(traceback.format_exc())
        outcome = Outcome(problems=[f"gpu-check itself failed with {error!r}; see log.txt"])
    row = step.row(*outcome.result(setup.rehearsal))
    row.measured, row.notes, row.data = outcome.measured, outcome.notes, outcome.data
    if setup.rehearsal and row.measured:
        row.measured = f"(CPU stand-in) {row.measured}"
    row.seconds = round(time.monotonic() - start, 1)
    print(f"{step.name} took {row.seconds:.0f} s", file=sys.stderr, flush=True)
    return row


def schedule(chosen: list[str], end: float) -> list[tuple[list[Step], float]]:
    """The steps of each stage and their deadline. A stage may use all the time that is not the share of a later one."""
    stages = [Stage(stage.seconds, [step for step in stage.steps if step.name in chosen]) for stage in STAGES]
    stages = [stage for stage in stages if stage.steps]
    return [(stage.steps, end - sum(later.seconds for later in stages[n + 1 :])) for n, stage in enumerate(stages)]


def share_cores(steps: list[Step], cores: int) -> list[int]:
    return [max(1, cores * step.weight // sum(other.weight for other in steps)) for step in steps]


def save(folder: Path, heading: list[str], facts: dict[str, object], rows: dict[str, Row]) -> str:
    text = table.render(heading, list(rows.values()))
    (folder / "table.txt").write_text(text + "\n", encoding="utf-8")
    results = {**facts, "steps": [dataclasses.asdict(row) for row in rows.values()]}
    (folder / "results.json").write_text(json.dumps(results, indent=1) + "\n")
    return text


def check(arguments: argparse.Namespace, scratch: Path) -> int:
    start = time.monotonic()
    gpu = None if arguments.rehearse else host.gpu_name()
    bundle = host.open_bundle(arguments.bundle, scratch)
    out = make_folder(arguments.out)
    # The commands run in the scratch folder, which keeps them from a project's attnfuzz.toml.
    environment = {**os.environ, "ATTNFUZZ_PYTHON": arguments.python, "ATTNFUZZ_PROGRAM": f"{bundle}/build/attnfuzz"}
    commands = Commands(scratch, environment, out / "log.txt")
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: commands.cancelled.set())
    setup = Setup(
        bundle=bundle,
        out=out,
        commands=commands,
        sizes=REHEARSAL if arguments.rehearse else FULL,
        python=arguments.python,
        seed=arguments.seed,
        confirmed=arguments.confirmed and arguments.confirmed.resolve(),
    )

    cores = len(os.sched_getaffinity(0))
    where = gpu or "REHEARSAL: NO GPU WAS USED, and no figure below says anything about a target."
    heading = [where, f"Checked {host.describe(bundle)} on {cores} cores, with seed {arguments.seed}."]
    facts = {"gpu": gpu, "build": host.describe(bundle), "cores": cores, "seed": arguments.seed}
    rows = {
        step.name: step.row(table.NOT_RUN, "not reached" if step.name in arguments.steps else "not chosen")
        for step in STEPS
    }
    for steps, deadline in schedule(arguments.steps, start + SECONDS):
        with ThreadPoolExecutor(len(steps)) as pool:
            setups = [dataclasses.replace(setup, deadline=deadline, cores=own) for own in share_cores(steps, cores)]
            rows.update({row.step: row for row in pool.map(run_step, steps, setups)})
        facts["seconds"] = round(time.monotonic() - start, 1)
        text = save(out, heading, facts, rows)  # After each stage, in case the host is taken away.
    print(f"{text}\n\nThat took {facts['seconds']:.0f} s. The results are in {out}")
    return 0 if table.worst(list(rows.values())) == table.PASS else 1


def main() -> int:
    arguments = parse_arguments()
    try:
        with tempfile.TemporaryDirectory(prefix="gpu-check-") as scratch:
            return check(arguments, Path(scratch))
    except host.Unusable as error:
        print(f"gpu-check: {error}", file=sys.stderr)
        return 2
