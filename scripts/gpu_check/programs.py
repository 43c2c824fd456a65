"""The steps that run GoogleTest, Google Benchmark and pytest."""

from __future__ import annotations

import os
import re
import shutil
from pathlib import Path
from xml.etree import ElementTree

from .commands import Broken, Finished, NotRun
from .setup import Setup
from .table import Outcome

ORACLE_SECONDS = 0.5
_USES_GPU = re.compile(r"mark\.gpu|def test_\w*\([^)]*\bcuda\b")  # The marker, or the fixture that adds it.
_OPTIONAL = re.compile("is not installed|needs the CUDA toolkit")
_UNITS = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1}


def read_junit(file: Path, done: Finished) -> Outcome:
    """A skipped test falls short, unless it needs what a host may lack, such as flash_attn or nvcc."""
    if not file.exists():
        raise Broken(done.problem())
    tests = [test for test in ElementTree.parse(file).iter("testcase") if test.get("name")]
    failed = [test for test in tests if test.find("failure") is not None or test.find("error") is not None]
    skips = [skip.get("message", "").strip() for test in tests if (skip := test.find("skipped")) is not None]
    reasons = sorted({skip.splitlines()[-1] if skip else "no reason given" for skip in skips})
    if not done.stopped and done.code == 0 and tests and len(skips) == len(tests):
        raise NotRun("; ".join(reasons))
    outcome = Outcome(f"{len(tests) - len(failed) - len(skips)} of {len(tests)} tests passed")
    outcome.notes = [f"failed: {test.get('name')}" for test in failed] + [f"skipped: {reason}" for reason in reasons]
    if failed:
        outcome.problems.append(f"{len(failed)} failed; see log.txt")
    if done.stopped or (done.code != 0 and not failed):
        outcome.problems.append(done.problem())
    elif not tests:
        outcome.problems.append("no test was found")
    if unexcused := sum(not _OPTIONAL.search(skip) for skip in skips):
        outcome.shortfall = f"{unexcused} skipped"
    return outcome


def _oracle_program(setup: Setup, name: str) -> Path:
    return setup.built(f"bin/{name}", f"oracles/{name}")


def oracle_agreement(setup: Setup) -> Outcome:
    test = f"{'Emulated' if setup.rehearsal else ''}CudaOracle.AgreesOnAThousandCases"
    file = setup.commands.folder / "agreement.xml"
    done = setup.run(_oracle_program(setup, "cuda_oracle_test"), f"--gtest_filter={test}", f"--gtest_output=xml:{file}")
    outcome = read_junit(file, done)
    if not outcome.problems:
        outcome.measured = "all agree"
    return outcome


def oracle_speed(setup: Setup) -> Outcome:
    program, length = _oracle_program(setup, "cuda_oracle_benchmark"), setup.sizes.oracle_length
    if setup.rehearsal:
        program = _beside_emulated_oracle(setup, program)
    flags = [f"--benchmark_filter=^verdict/1,8,{length},{length},128/", "--benchmark_repetitions=3"]
    done = setup.run(program, *flags, "--benchmark_format=json")
    if done.code != 0:
        raise Broken(done.problem())
    report = done.json()
    (median,) = (run for run in report["benchmarks"] if run.get("aggregate_name") == "median")
    seconds = median["real_time"] * _UNITS[median["time_unit"]]
    outcome = Outcome(f"{seconds:.3f} s for {median['rows']:,.0f} rows", data=report)
    if median["rows"] != 8 * length:
        outcome.problems.append("it left rows out")
    if seconds > ORACLE_SECONDS:
        outcome.shortfall = "too slow"
    return outcome


def _beside_emulated_oracle(setup: Setup, program: Path) -> Path:
    """The benchmark loads the module of the tree that it lies in, so it gets a tree with the emulated one."""
    tree = setup.commands.folder / "emulated-tree"
    for folder in ("bin", "lib/attnfuzz"):
        (tree / folder).mkdir(parents=True)
    (tree / "lib/attnfuzz/cuda_oracle.so").symlink_to(setup.built("emulated/cuda_oracle.so"))
    (tree / "lib/attnfuzz/libraries").symlink_to(setup.bundle / "build/lib/attnfuzz/libraries")
    return Path(shutil.copy(program, tree / "bin"))


def gpu_test_files(bundle: Path) -> list[Path]:
    """The others may import what a GPU host lacks."""
    return [file for file in sorted(bundle.glob("tests/test_*.py")) if _USES_GPU.search(file.read_text("utf-8"))]


def marked_tests(setup: Setup) -> Outcome:
    file, folder = setup.commands.folder / "tests.xml", setup.commands.folder / "tests"
    chosen = ["-k", "[mock"] if setup.rehearsal else ["-m", "gpu"]
    flags = ["--all", "-q", "-p", "no:cacheprovider", f"--junit-xml={file}", f"--basetemp={folder}"]
    flags += ["-p", "xdist.plugin", f"--numprocesses={2 * setup.cores}", "--dist=worksteal"]
    paths = [str(setup.bundle / "build/site"), os.environ.get("PYTHONPATH")]
    environment = {"PYTHONPATH": os.pathsep.join(filter(None, paths)), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    files = gpu_test_files(setup.bundle)
    done = setup.run(setup.python, "-m", "pytest", *files, *chosen, *flags, environment=environment)
    return read_junit(file, done)
