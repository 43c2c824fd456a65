"""The one process that judges a Python program's calls of assert_close."""

import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from conftest import ROOT

import attnfuzz
from attnfuzz.api import server


def call(seed=0, keys=40, gain=1):
    q, k, v = (
        np.random.default_rng([seed, n]).standard_normal((1, 2, size, 64)) for n, size in enumerate((3, keys, keys))
    )
    q, k, v = (x.astype("f2") for x in (gain * q, k, v))
    weights = np.exp(q.astype("f8") @ k.astype("f8").swapaxes(2, 3) / 8)
    return (weights / weights.sum(3, keepdims=True) @ v).astype("f2"), q, k, v


def tells_right_from_wrong(seed):
    out, *inputs = call(seed)
    attnfuzz.assert_close(out, *inputs)
    with pytest.raises(AssertionError, match="FAIL over-budget"):
        attnfuzz.assert_close(out + np.float16(0.1), *inputs)
    return True


def test_later_calls_start_no_process_and_write_no_file(monkeypatch):
    tells_right_from_wrong(0)
    monkeypatch.setattr(subprocess, "Popen", None)
    monkeypatch.setattr(tempfile, "tempdir", "/nowhere")
    tells_right_from_wrong(1)
    out, *inputs = call(2)
    answer, _, budget = attnfuzz.reference(*inputs)
    with pytest.raises(ValueError, match="nonsense"):
        attnfuzz.assert_close(out, *inputs, allow="nonsense")
    attnfuzz.assert_close(out, *inputs)
    assert (abs(out - answer) <= budget).all()  # The later calls have left it alone.


def test_threads_get_their_own_verdicts():
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(tells_right_from_wrong, range(40)))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_children_leave_the_parents_server_alone():
    tells_right_from_wrong(0)
    before = server._idle[-1].process
    with multiprocessing.get_context("fork").Pool(2) as pool:
        assert all(pool.map(tells_right_from_wrong, range(10)))
    assert tells_right_from_wrong(1) and server._idle[-1].process is before


def test_a_server_that_was_killed_is_replaced():
    tells_right_from_wrong(0)
    for idle in server._idle:
        idle.process.kill()
        idle.process.wait()
    assert tells_right_from_wrong(1)


def test_the_answer_to_an_interrupted_call_does_not_reach_the_next():
    out, *inputs = call()
    attnfuzz.assert_close(out, *inputs)
    os.kill(server._idle[-1].process.pid, signal.SIGSTOP)
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, 0.3)
    with pytest.raises(KeyboardInterrupt):
        attnfuzz.assert_close(out, *inputs)
    signal.signal(signal.SIGALRM, before)
    with pytest.raises(AssertionError):
        attnfuzz.assert_close(-out, *inputs)


@pytest.mark.parametrize("ending", ["pass", "os.kill(os.getpid(), 9)"])
def test_the_server_ends_with_its_program(ending):
    script = (
        f"import os, numpy, attnfuzz; x = numpy.ones((1, 1, 1, 8), 'f4'); attnfuzz.assert_close(x, x, x, x); {ending}"
    )
    # The server holds standard error open, so this returns only once it has gone.
    done = subprocess.run(
        [sys.executable, "-Werror", "-c", script], cwd=ROOT / "python", capture_output=True, timeout=60
    )
    assert (done.returncode, done.stderr) == (0 if ending == "pass" else -9, b"")


def test_a_call_that_outgrows_the_kept_memory_gives_it_back(monkeypatch):
    monkeypatch.setattr(server, "_KEPT_BYTES", 1 << 16)
    attnfuzz.assert_close(*call(keys=2000))
    assert os.fstat(server._idle[-1]._file.fileno()).st_size == 0
    assert tells_right_from_wrong(1)


def test_a_failure_on_long_rows_says_that_no_allowance_was_tried():
    out, *inputs = call(keys=32768, gain=3)
    attnfuzz.assert_close(out, *inputs)
    with pytest.raises(AssertionError, match="FAIL over-budget(.*\n)+  hint    an allowance may explain this"):
        attnfuzz.assert_close(out * np.float16(1.05), *inputs)
