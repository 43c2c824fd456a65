"""What pip and CMake install, used from outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
import zipfile

import pytest
from conftest import PROGRAM, ROOT, environment_python

KERNEL = """
import attnfuzz
import numpy as np

@attnfuzz.kernel(arrays="numpy", dtypes="f16,f32")
def attend(q, k, v):
    k, v = k[:, :, :64].astype(float), v[:, :, :64].astype(float)  # The fault.
    scores = q.astype(float) @ k.swapaxes(2, 3) / q.shape[-1] ** 0.5
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return (weights / weights.sum(-1, keepdims=True) @ v).astype(q.dtype)
"""

TESTS = """
import attnfuzz, numpy as np, pytest
from mine import attend

test_pinned = attnfuzz.suite(attend, '{"kv_len":9,"head_dim":8}')

def test_one_output():
    q, k, v = np.random.default_rng(0).standard_normal((3, 1, 2, 30, 8)).astype("f2")
    attnfuzz.assert_close(attend(q, k, v), q, k, v)
    assert attnfuzz.reference(q, k, v).answer.shape == q.shape

def test_a_closure():
    closure = attnfuzz.kernel(lambda q, k, v: attend(q, k, v), arrays="numpy", dtypes="f32")
    with pytest.raises(AssertionError, match="kv_len 65"):
        attnfuzz.fuzz(closure, runs=500, seed=1, jobs=1, first=True)
"""


def run(*command, code=0, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == code, done.stdout + done.stderr
    return done


def install_and_use(python, source, folder):
    """Fuzzes, reports and tests with nothing but the new environment in PATH."""
    run(python, "-m", "venv", folder / "venv")
    tools = folder / "venv/bin"
    run(tools / "pip", "install", source, "pytest")
    project = folder / "my project"
    project.mkdir()
    (project / "mine.py").write_text(KERNEL)
    (project / "test_mine.py").write_text(TESTS)
    bare = {"cwd": project, "env": {"PATH": str(tools), "HOME": str(folder)}}
    search = ["fuzz", "-k", "mine.py:attend", "-k", "cpu.flash", "--runs", 500, "--seed", 1, "--first", "--json"]
    (finding, *_) = json.loads(run("attnfuzz", *search, code=1, **bare).stdout)["findings"]
    assert (finding["kernel"], finding["case"]["kv_len"]) == ("mine.py:attend", 65)
    run("python", "-m", "attnfuzz", "report", "-o", "report.html", **bare)
    assert finding["id"] in (project / "report.html").read_text()
    assert "3 passed" in run("pytest", **bare).stdout
    prefix = run("attnfuzz", "--prefix", **bare).stdout.strip()
    assert prefix.startswith(str(folder / "venv"))
    libraries = run("ldd", f"{prefix}/bin/attnfuzz").stdout
    assert all(prefix in line for line in libraries.splitlines() if "sqlite" in line or "hwy" in line)
    return prefix


def build_and_test_plugin(prefix, folder):
    shutil.copytree(ROOT / "examples/plugin", folder)
    run("cmake", "-S", folder, "-B", folder / "build", f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", folder / "build")
    assert "300 cases" in run("ctest", "--test-dir", folder / "build", "--verbose").stdout


def test_an_installed_tree_serves_a_plugin_and_python(tmp_path):
    run("cmake", "--install", PROGRAM.parent, "--prefix", tmp_path / "first")
    tree = (tmp_path / "first").rename(tmp_path / "moved")
    build_and_test_plugin(tree, tmp_path / "plugin")
    script = "import attnfuzz.program; print(attnfuzz.program.find())"
    found = run(sys.executable, "-c", script, env={"PYTHONPATH": str(tree / "lib/attnfuzz/python")}).stdout
    assert found == f"{tree}/bin/attnfuzz\n"


def test_a_source_build_names_all_that_is_missing(tmp_path):
    absent = [f"-DCMAKE_DISABLE_FIND_PACKAGE_{name}=ON" for name in ("fmt", "CLI11")]
    message = run("cmake", "-S", ROOT, "-B", tmp_path / "a", *absent, code=1).stderr
    assert "apt install libfmt-dev libcli11-dev" in message and "conda-forge fmt cli11" in message
    nowhere = [f"-DCMAKE_FIND_USE_{name}=OFF" for name in ("SYSTEM_ENVIRONMENT_PATH", "CMAKE_SYSTEM_PATH")]
    environment = {name: value for name, value in os.environ.items() if name not in ("CXX", "CMAKE_PREFIX_PATH")}
    assert (
        "needs a C++20 compiler"
        in run("cmake", "-S", ROOT, "-B", tmp_path / "b", *nowhere, code=1, env=environment).stderr
    )


@pytest.mark.slow
def test_one_wheel_serves_old_and_new_pythons(tmp_path):
    wheel = run(ROOT / "scripts/wheel", tmp_path).stdout.strip()
    assert "-py3-none-manylinux" in wheel
    assert "attnfuzz/py.typed" in zipfile.ZipFile(wheel).namelist()
    for name, python in [("old", environment_python("python-3.9")), ("new", sys.executable)]:
        prefix = install_and_use(python, wheel, tmp_path / name)
    build_and_test_plugin(prefix, tmp_path / "plugin")


@pytest.mark.slow
def test_a_git_url_installs(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "g++")  # Every other build uses clang.
    install_and_use(sys.executable, f"git+file://{ROOT}", tmp_path)
