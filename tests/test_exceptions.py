"""Which exceptions of a Python kernel are refusals, and which are findings."""

import shlex
import subprocess
import sys
import sysconfig

import pytest
from conftest import environment_python, numpy_kernel
from test_python_worker import PLAIN, Staged, equalities

from attnfuzz.worker.serving import protocol
from attnfuzz.worker.serving.kernel import Kernel, Settings
from attnfuzz.worker.serving.loading import load

KERNEL = """
import math, statistics, torch, attnfuzz, helper, checks, installed

@attnfuzz.kernel(layout="BHSD", grouped=False, lse=False, domain={domain!r})
def attend(q, k, v):
    if q.shape[3] == 8:
        {statement}
    return q
"""
EXTENSION = """
#include <Python.h>
static PyObject* forward(PyObject* self, PyObject* q) { return PyErr_Format(PyExc_RuntimeError, "size must be 64"); }
static PyObject* at(PyObject* self, PyObject* q) { return PyErr_Format(PyExc_IndexError, "vector::_M_range_check"); }
static PyMethodDef methods[] = {{"forward", forward, METH_O}, {"at", at, METH_O}, {NULL}};
static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "checks", NULL, -1, methods};
PyMODINIT_FUNC PyInit_checks(void) { return PyModule_Create(&module); }
"""
INSTALLED = """
import checks
def rearrange(x): raise ValueError("shape mismatch")
def fused(x): raise ValueError("head sizes above 4 are not supported")
def wrapping(function):
    try: function()
    except Exception as error: raise RuntimeError(repr(error)) from error
def attend(q, k, v):
    assert q.shape[3] != 8
    return q
"""


@pytest.fixture(scope="module")
def modules(tmp_path_factory):
    """A helper of the user's, their compiled extension, and an installed library."""
    folder = tmp_path_factory.mktemp("modules")
    (folder / "site-packages").mkdir()
    (folder / "site-packages/installed.py").write_text(INSTALLED)
    (folder / "helper.py").write_text("def check(): raise ValueError('too small')\ndef slip(): return [][0]")
    (folder / "checks.c").write_text(EXTENSION)
    include = sysconfig.get_paths()["include"]
    subprocess.run(["cc", "-shared", "-fPIC", f"-I{include}", "checks.c", "-o", "checks.so"], cwd=folder, check=True)
    sys.path += [str(folder), str(folder / "site-packages")]
    yield folder
    sys.path[:] = [entry for entry in sys.path if not entry.startswith(str(folder))]


def reply_of(target):
    return Staged(PLAIN._replace(head_dim=8)).run(Kernel(load(target), Settings(), lambda guess: None, equalities))


def reply_to(tmp_path, statement, domain=None):
    (tmp_path / "raising.py").write_text(KERNEL.format(statement=statement, domain=domain))
    return reply_of(f"{tmp_path}/raising.py:attend")


@pytest.mark.parametrize(
    "statement",
    [
        "raise attnfuzz.Refused('no')",
        "assert q.shape[3] > 8",
        "raise IndexError('on purpose')",
        "helper.check()",
        "checks.forward(q.reshape(q.shape))",
        "installed.wrapping(helper.check)",
        "torch.empty(1 << 60, dtype=torch.uint8)",
        "raise RuntimeError('CUDA out of memory. Tried to allocate 2 GiB')",
        "installed.fused(q)",
        "q.long().softmax(-1)",
    ],
)
def test_a_deliberate_exception_is_a_refusal(modules, tmp_path, statement):
    assert reply_to(tmp_path, statement).status == protocol.REFUSED


@pytest.mark.parametrize(
    "statement",
    [
        "k[:, :, 9999]",
        "k.reshape(-1, 77)",
        "torch.matmul(q, q)",
        "torch.ops.aten.matmul(q, q)",
        "{64: 1}[8]",
        "q + None",
        "8 + None",
        "None < 8",
        "math.log(0)",
        "statistics.mean([])",
        "helper.slip()",
        "checks.at(q)",
        "installed.rearrange(q)",
        "installed.wrapping(helper.slip)",
        "raise RuntimeError('x INTERNAL ASSERT FAILED at Attention.cpp:1')",
    ],
)
def test_any_other_is_an_error_with_its_line(modules, tmp_path, statement):
    reply = reply_to(tmp_path, statement)
    place = "helper.py:2: def slip(): return [][0]" if "slip" in statement else f"raising.py:7: {statement}"
    assert (reply.status, reply.needs_restart) == (protocol.ERROR, False)
    assert reply.message.endswith(f"; raised at {place}")


def test_an_assert_of_an_installed_kernel_is_its_own(modules):
    assert reply_of("installed:attend").status == protocol.REFUSED


def test_a_device_error_or_a_broken_promise_is_an_error(modules, tmp_path):
    lost = reply_to(tmp_path, "raise RuntimeError('CUDA error: an illegal memory access was encountered')")
    assert (lost.status, lost.needs_restart) == (protocol.ERROR, True)
    assert reply_to(tmp_path, "assert False", domain="").status == protocol.ERROR
    assert reply_to(tmp_path, "raise MemoryError", domain="").status == protocol.REFUSED


def test_an_error_comes_with_the_clause_that_leaves_it_out(cli):
    cli.write("mine.py", numpy_kernel("if keys > 64: k[:, :, (keys + 63) // 64 * 64 - 1]"))
    small = ["--only", "q_len<=8 kv_len<=300 batch<=2 q_heads<=2"]
    run = cli.fuzz("mine.py:attend", *small, runs=300, code=1)
    (finding,) = run["findings"]
    assert (finding["kind"], finding["leave_out"]) == ("error", "kv_len<65|kv_len%64=0")
    assert "  raised  mine.py:12: if keys > 64: k[" in run["text"]
    avoid = shlex.split(next(line for line in run["text"].splitlines() if line.startswith("  avoid")))[1:]
    assert cli.fuzz("mine.py:attend", *small, *avoid, runs=300)["findings"] == []


def test_that_clause_and_the_needs_spare_the_masks_that_work(cli):
    before = "bias = np.broadcast_to(0, keys) if attn_bias is None else attn_bias[:, :, np.arange(q.shape[2])]"
    cli.write("mine.py", numpy_kernel(before, parameters="attn_bias=None"))
    case = '{"q_len":3,"kv_len":3,"mask":"additive","mask_broadcast":"q"}'
    (finding,) = cli.json("replay", case, "-k", "mine.py:attend", code=1)["findings"]
    assert "mask_broadcast q or bq or " in finding["needs"]
    assert finding["leave_out"] == "mask!=additive|mask_broadcast!=q,bq,hq,bhq,qk,bqk,hqk,bhqk"


TRITON = """
import torch, triton, triton.language as tl

@triton.jit
def check(size: tl.constexpr):
    tl.static_assert(size != 8, "eight")
    tl.arange(0, size)

def attend(q, k, v):
    check[(1,)](q.shape[3])
    return torch.nn.functional.scaled_dot_product_attention(q, k, v)
"""


@pytest.mark.slow
def test_a_static_assert_of_triton_is_a_refusal(cli):
    cli.write("mine.py", TRITON)
    cases = '[{"head_dim":16},{"head_dim":8},{"head_dim":24}]'
    cli("repro", cases, "-k", "mine.py:attend", "--python", environment_python("triton"), code=1)
    assert [row["verdict"] for row in cli.sql("SELECT verdict FROM results")] == ["pass", "refused", "error"]
