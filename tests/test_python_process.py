"""The Python worker as a process, seen from the harness's end of the socket. Its kernels need only NumPy."""

import json
import os
import py_compile
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import attnfuzz
from attnfuzz.worker.serving.protocol import Channel

pytest.importorskip("numpy", reason="these kernels take NumPy arrays")

WORKER = Path(attnfuzz.__file__).parent / "worker" / "__main__.py"
NUMPY_KERNEL = """
import attnfuzz, os, sys
{imports}

@attnfuzz.kernel(arrays="numpy", notes={note})
def attend(q, k, v):
    {body}
"""


def greet(folder, flags=(), **argument):
    """Returns the worker's messages up to its hello or its end, and its exit status."""
    ours, theirs = socket.socketpair()
    with ours, theirs:
        command = ["sh", "-c", 'exec "$@" 3<&0 </dev/null', "sh", sys.executable, *flags, WORKER, json.dumps(argument)]
        environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
        worker = subprocess.Popen(command, stdin=theirs, cwd=folder, env=environment)
        theirs.close()
        ours.shutdown(socket.SHUT_WR)
        return [json.loads(message) for message in iter(Channel(ours).receive, None)], worker.wait()


def write_kernel(path, imports="", note="()", body="return q"):
    path.write_text(NUMPY_KERNEL.format(imports=imports, note=note, body=body))


@pytest.mark.parametrize(("body", "status"), [("os.abort()", -signal.SIGABRT), ("sys.exit(7)", 7)])
def test_a_death_in_the_probe_leaves_a_descriptor_to_restart_with(tmp_path, body, status):
    write_kernel(tmp_path / "mine.py", body=body)
    (message,), found = greet(tmp_path, target="mine.py:attend")
    assert found == status
    assert greet(tmp_path, target="mine.py:attend", known=message["probing"]) == ([message["probing"]], 0)


@pytest.mark.parametrize("target", ["mine.py:attend", "mine:attend"])
def test_a_quick_edit_is_seen_and_no_bytecode_is_written(tmp_path, target):
    # The worker has a module named protocol too.
    helper = tmp_path / "protocol.py"
    write_kernel(tmp_path / "mine.py", imports="import protocol", note="protocol.NOTE")
    helper.write_text("NOTE = 'old'")
    assert greet(tmp_path, target=target)[0][-1]["notes"][0] == "old"
    assert not (tmp_path / "__pycache__").exists()

    py_compile.compile(helper)
    before = helper.stat()
    helper.write_text("NOTE = 'new'")
    os.utime(helper, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert greet(tmp_path, target=target)[0][-1]["notes"][0] == "new"


def test_a_file_in_a_package_may_use_relative_imports(tmp_path):
    (tmp_path / "ops").mkdir()
    (tmp_path / "ops" / "__init__.py").write_text("NOTE = 'from the package'")
    write_kernel(tmp_path / "ops" / "mine.py", imports="from . import NOTE", note="NOTE")
    hello = greet("/", target=f"{tmp_path}/ops/mine.py:attend")[0][-1]
    assert (hello["notes"][0], hello["file"]) == ("from the package", str(tmp_path / "ops" / "mine.py"))
    assert "torch" not in hello["versions"]


def test_a_python_without_torch_is_told_what_to_install(tmp_path):
    (tmp_path / "mine.py").write_text("def attend(q, k, v): return q")
    for target in ("torch.flash", "mine.py:attend"):
        (hello,), _ = greet(tmp_path, flags=["-S"], target=target)
        assert "--python" in hello["error"] and "pip install torch" in hello["error"]
    (hello,), _ = greet(tmp_path, flags=["-S"], list=True)
    assert {"name": "torch.flash", "usable": False, "install": "pip install torch"} in hello["kernels"]
