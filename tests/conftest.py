"""What the end-to-end tests share. They run the built program, as a user would."""

import functools
import json
import os
import sqlite3
import subprocess
import sys
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
PROGRAM = Path(os.environ.get("ATTNFUZZ_PROGRAM", ROOT / "build" / "attnfuzz"))
EMULATED = PROGRAM.resolve().parent / "emulated"  # The mock libcuda.so.1, and plugins that run on it.


class Cli:
    """Runs attnfuzz in a folder of its own. Python kernels run in the interpreter that runs the tests."""

    def __init__(self, folder):
        self.program = PROGRAM
        self.folder = folder
        self.db = folder / "attnfuzz.db"
        self.env = {**os.environ, "ATTNFUZZ_PYTHON": sys.executable}

    def __call__(self, *arguments, code=0, timeout=600):
        """The finished process. Asserts its exit code, unless `code` is None."""
        command = [self.program, *map(str, arguments)]
        done = subprocess.run(command, cwd=self.folder, env=self.env, capture_output=True, text=True, timeout=timeout)
        assert code in (None, done.returncode), f"exit code {done.returncode}\n{done.stdout}\n{done.stderr}"
        return done

    def json(self, *arguments, code=0):
        return json.loads(self(*arguments, "--json", code=code).stdout)

    def error(self, *arguments):
        """The message of a command that must be refused as bad input."""
        done = self(*arguments, code=2)
        assert done.stderr.startswith("attnfuzz: ")
        return done.stderr

    def fuzz(self, kernel, *arguments, runs=2000, seed=1, code=0):
        """A search that repeats exactly."""
        return self.json("fuzz", "-k", kernel, "--runs", runs, "--seed", seed, "--jobs", 1, *arguments, code=code)

    def start(self, *arguments):
        command = [self.program, *map(str, arguments)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(command, cwd=self.folder, env=self.env, text=True, **pipes)

    def sql(self, query, *values):
        """Rows as dictionaries, read with plain SQLite."""
        with closing(sqlite3.connect(self.db)) as connection:
            connection.row_factory = sqlite3.Row
            return [dict(row) for row in connection.execute(query, values)]

    def git(self, *arguments):
        identity = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
        return subprocess.check_output(["git", *identity, *arguments], cwd=self.folder, text=True).strip()

    def list_as_known(self, reason="reported", *arguments):
        """Writes the open findings to known.txt."""
        lines = self("findings", "--as-known", *arguments).stdout.splitlines()
        return self.write("known.txt", "".join(f"{line} {reason}\n" for line in lines))

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path


@pytest.fixture
def cli(tmp_path):
    return Cli(tmp_path)


@functools.cache
def has_gpu():
    """Asks the driver, in a process of its own so that the tests hold no context."""
    script = "import ctypes, sys; sys.exit(ctypes.CDLL('libcuda.so.1').cuInit(0) != 0)"
    return subprocess.run([sys.executable, "-c", script], capture_output=True).returncode == 0


@pytest.fixture
def mock_driver(cli):
    """Makes `cli` load the mock driver of tests/cuda_driver/, whose comment lists the variables that steer it."""
    assert (EMULATED / "libcuda.so.1").exists(), "build the target mock_cuda"
    cli.env["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, [str(EMULATED), cli.env.get("LD_LIBRARY_PATH")]))
    cli.env.pop("CUDA_VISIBLE_DEVICES", None)


@dataclass
class Cuda:
    real: bool

    def kernel(self, name):
        """What -k takes for a bundled kernel such as cuda.flash: itself on a GPU, or else its emulated build."""
        family, _, member = name.partition(".")
        return name if self.real else f"{EMULATED}/kernels/{family}.so:{member}"


@pytest.fixture(params=["mock", pytest.param("gpu", marks=pytest.mark.gpu)])
def cuda(request):
    """Runs a test twice: with `cli` on the mock driver, and on a GPU if there is one."""
    if request.param == "mock":
        request.getfixturevalue("mock_driver")
    return Cuda(real=request.param == "gpu")


@functools.cache
def environment_python(name):
    """The interpreter of one of scripts/environment's environments, which is made on first use."""
    folder = subprocess.run([ROOT / "scripts/environment", name], stdout=subprocess.PIPE, text=True, check=True).stdout
    return Path(folder.strip(), "bin", "python")


def compile_plugin(source, library, *flags, compiler="cc", include=ROOT / "kernels/include"):
    command = [compiler, "-shared", "-fPIC", "-O2", f"-I{include}", *flags, source, "-o", library, "-lm"]
    subprocess.run(command, check=True)
    return library


@pytest.fixture(scope="session")
def unruly(tmp_path_factory):
    """The plugin of tests/kernels/unruly.c."""
    return compile_plugin(ROOT / "tests/kernels/unruly.c", tmp_path_factory.mktemp("plugin") / "unruly.so")


def numpy_kernel(before="pass", after="pass", parameters="", declared=""):
    """The source of `attend`, which starts quickly and is right but for a line before its work and a line after."""
    return f"""
import os, random, time
import numpy as np
import attnfuzz

calls = []

@attnfuzz.kernel(arrays="numpy", layout="BHSD", dtypes="f32,f16", grouped=False, lse=False, {declared})
def attend(q, k, v, {parameters}):
    calls.append(k.shape)
    keys, bias = k.shape[2], 0
    {before}
    scores = q.astype("f8") @ k.astype("f8").swapaxes(2, 3) / q.shape[3] ** 0.5 + bias
    weights = np.exp(scores - scores.max(3, keepdims=True))
    out = weights / weights.sum(3, keepdims=True) @ v.astype("f8")
    {after}
    return out.astype(q.dtype)
"""


def unusual(case):
    """A case of --json without the plain fields that are at their defaults."""
    defaults = {"dtype": "f32", "causal": "none", "scale": None, "seed": 0, "kv_heads": case["q_heads"]}
    return {name: value for name, value in case.items() if value != defaults.get(name, 1)}


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also run the slow tests on real libraries and programs")


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: runs only under scripts/test --all")
    config.addinivalue_line("markers", "gpu: needs an NVIDIA GPU")


def pytest_collection_modifyitems(config, items):
    for item in items:
        if "slow" in item.keywords and not config.getoption("--all"):
            item.add_marker(pytest.mark.skip(reason="slow: run scripts/test --all"))
        if item.get_closest_marker("gpu") and not has_gpu():
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU and its driver"))
