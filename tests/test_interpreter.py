"""Triton kernels on the CPU, where its interpreter runs them."""

import json
import sqlite3
import subprocess
from contextlib import closing

import pytest
from conftest import ROOT, environment_python

SMALL = "batch<=2 q_heads<=4 q_len<=130 kv_len<=200"
DEVICE = "triton-interpreter"

# It copies the answer through a Triton kernel. The compiler reads `and` of two blocks element by element.
COPYING = """
import torch, triton, triton.language as tl

@triton.jit
def copy(source, target, count):
    at = tl.program_id(0) * 256 + tl.arange(0, 256)
    inside = at < count and at >= 0
    tl.store(target + at, tl.load(source + at, mask=inside) * GAIN, mask=inside)

def attend(q, k, v):
    answer = torch.nn.functional.scaled_dot_product_attention(q, k, v).contiguous()
    out = torch.empty_like(answer)
    copy[(triton.cdiv(out.numel(), 256),)](answer, out, out.numel())
    return out
"""


def write_copying(cli, gain):
    cli.write("mine.py", COPYING.replace("GAIN", str(gain)))
    return "mine.py:attend"


def update(cli, statement, *values):
    with closing(sqlite3.connect(cli.db)) as connection, connection:
        assert connection.execute(statement, values).rowcount > 0


@pytest.fixture
def triton(cli):
    cli.env.pop("TRITON_INTERPRET", None)
    cli.env["ATTNFUZZ_PYTHON"] = str(environment_python("triton"))
    return cli


@pytest.mark.slow
def test_the_example_is_interpreted_unasked_and_passes(triton):
    run = triton.fuzz(f"{ROOT}/examples/triton_attention.py:attend", "--only", SMALL, runs=80)
    (kernel,) = run["kernels"]
    assert run["findings"] == [] and kernel["passed"] >= 60
    assert "Triton's interpreter runs it" in run["text"] and "computes bf16 wrongly" in run["text"]
    assert triton.sql("SELECT device FROM totals") == [{"device": DEVICE}]
    assert {row["dtype"] for row in triton.sql("SELECT dtype FROM results")} == {"f16", "f32"}
    assert len(triton.sql("SELECT 1 FROM gradients WHERE verdict = 'pass'")) >= 45


@pytest.mark.slow
def test_a_function_that_launches_no_kernel_is_not_interpreted(triton):
    triton.write("mine.py", COPYING.replace("    out = torch", "    return answer\n    out = torch"))
    triton.fuzz("mine.py:attend", "--only", SMALL, "--no-corners", runs=50)
    assert triton.sql("SELECT device FROM totals") == [{"device": "cpu"}]
    assert triton.sql("SELECT 1 FROM results WHERE dtype = 'bf16'")


@pytest.mark.slow
@pytest.mark.parametrize(("gain", "code"), [(1, 0), (2, 1)])
def test_a_reproducer_interprets_it_the_same_way(triton, gain, code):
    case, kernel = '{"q_len":3,"kv_len":5,"head_dim":8}', write_copying(triton, gain)
    triton("repro", case, "-k", kernel, code=code)
    triton.write("script.py", triton("repro", case, "-k", kernel, "--emit", "python", code=None).stdout)
    command = [triton.env["ATTNFUZZ_PYTHON"], "script.py"]
    done = subprocess.run(command, cwd=triton.folder, env=triton.env, capture_output=True, text=True)
    assert done.returncode == code and "Traceback" not in done.stderr, done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(("device", "status"), [("cpu", "fixed"), ("cuda", "open")])
def test_it_fixes_no_finding_from_a_gpu(triton, device, status):
    flags = ["--only", f"{SMALL} dtype=f32", "--no-corners"]
    triton.fuzz(write_copying(triton, 2), *flags, runs=10, code=1)
    (row,) = triton.sql("SELECT json_extract(body, '$.settings') AS settings FROM _finding")
    settings = json.dumps({**json.loads(row["settings"]), "device": [device]})
    update(triton, "UPDATE _finding SET body = json_set(body, '$.settings', ?)", settings)
    triton.fuzz("mine.py:attend", *flags, runs=10, code=1)  # Meeting it again must not make it the interpreter's.
    triton.fuzz(write_copying(triton, 1), *flags, runs=10)
    assert triton.sql("SELECT status FROM findings") == [{"status": status}]


def test_it_is_never_chosen_for_a_gpu(monkeypatch):
    from attnfuzz.worker.serving import interpreter

    monkeypatch.setenv("TRITON_INTERPRET", "1")
    interpreter.choose("cuda:1")
    assert "TRITON_INTERPRET" not in interpreter.os.environ


def replay_on(cli, device):
    run = cli.json("replay", '[{"kv_len":9},{"kv_len":70}]', "-k", "cpu.flash")["run"]
    update(cli, "UPDATE _entry SET device = ? WHERE run = (SELECT number FROM _run WHERE id = ?)", device, run)
    return run


def test_drift_pairs_it_with_no_gpu_run(cli):
    gpu = replay_on(cli, "cuda")
    cli("drift", "--accept", "--baseline", "gpu.baseline")
    first = replay_on(cli, DEVICE)
    assert f"has a single run on {DEVICE}" in cli.error("drift")
    assert f"is on {DEVICE}, which does not compare with cuda" in cli.error("drift", gpu, first)

    second_gpu = replay_on(cli, "cuda")
    text = cli("drift").stdout
    assert gpu in text and second_gpu in text and first not in text
    second = replay_on(cli, DEVICE)
    assert f"(run {first}) -> " in (text := cli("drift").stdout) and f"(run {second})" in text
    assert text.count("paired") == 2

    cli.db.unlink()
    replay_on(cli, DEVICE)
    assert "does not compare with cuda" in cli.error("drift", "--baseline", "gpu.baseline")
