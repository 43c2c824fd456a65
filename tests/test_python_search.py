"""The search on the Python functions that people write, and on real releases of PyTorch."""

import subprocess

import pytest
from conftest import ROOT, environment_python, unusual

pytest.importorskip("torch", reason="Python kernels need PyTorch")

KERNELS = ROOT / "tests/kernels"


def test_plain_f16_attention_is_told_which_allowance_it_fits(cli):
    kernel = f"{ROOT}/examples/naive_attention.py:attend"
    flags = ["--only", "dtype=f16", "--no-corners"]
    findings = cli.fuzz(kernel, *flags, runs=600, code=1)["findings"]
    assert [finding["fit_sets"][0] for finding in findings if finding["kind"] == "over-budget"] == [["low-scores"]]
    allowed = cli.fuzz(kernel, *flags, "--allow", "low-scores", runs=600, code=None)["findings"]
    assert "over-budget" not in [finding["kind"] for finding in allowed]


def test_is_causal_that_aligns_bottom_right_is_told_so(cli):
    findings = cli.fuzz(f"{KERNELS}/faulty.py:is_causal_bottom_right", "--no-corners", runs=300, code=1)["findings"]
    assert (findings[0]["kind"], findings[0]["fits"]) == ("over-budget", ["bottom_right"])
    assert "passes if causal is aligned bottom_right" in cli("findings", findings[0]["id"]).stdout


def test_a_narrow_function_gets_the_line_under_which_it_passes(cli):
    kernel = f"{KERNELS}/tutorial.py:attention"
    first = cli.fuzz(kernel, runs=150)["kernels"][0]
    assert first["verdicts"]["refused"] < 20
    again = cli.fuzz(kernel, "--only", first["passes_only"], "--strict", runs=100, seed=2)["kernels"][0]
    assert set(again["verdicts"]) <= {"pass", "undecided"}
    assert {row["head_dim"] for row in cli.sql("SELECT head_dim FROM results WHERE verdict = 'pass'")} == {
        16,
        32,
        64,
        128,
    }


@pytest.mark.slow
def test_a_kernel_that_compiles_for_each_shape_still_gets_a_thousand_cases(cli):
    run = cli.fuzz(f"{KERNELS}/tutorial.py:slow_to_compile", "--time", "5m", runs=1000, code=1)
    assert run["cases"] == 1000
    assert any("compiles for each new shape" in note for note in run["kernels"][0]["notes"])
    assert run["findings"][0]["case"]["kv_len"] > 64


@pytest.mark.slow
@pytest.mark.parametrize(
    ("environment", "kind", "feature"),
    [("torch", "nonfinite", "scale<=0"), ("torch-2.4.1", "empty-row", "mask"), ("torch-2.5.1", "nan-hidden", "nan_q")],
)
def test_the_search_finds_a_real_fault_of_pytorch(cli, environment, kind, feature):
    python = environment_python(environment)
    findings = cli.fuzz("torch.flash", "--python", python, "--strict", runs=3000, code=1)["findings"]
    (finding,) = (finding for finding in findings if finding["kind"] == kind and feature in finding["features"])
    assert len(unusual(finding["case"])) <= 4
    cli("repro", finding["id"], "--emit", "python", "-o", "report.py")
    script = subprocess.run([python, "-I", "report.py"], cwd=cli.folder, capture_output=True, text=True)
    assert (script.returncode, "Traceback" in script.stderr) == (1, False)


@pytest.mark.parametrize(
    "prelude", ["", "threading.Thread(target=time.sleep, args=[999]).start()"], ids=["forked", "threaded"]
)
def test_a_restart_imports_the_kernel_again_only_if_it_has_threads(cli, prelude):
    source = f"""
import os, threading, time, attnfuzz
{prelude}
open("imports", "a").write("x")

@attnfuzz.kernel(arrays="numpy", dtypes="f32", layout="BHSD", grouped=False, lse=False, domain="kv_len=1 nan_q=none")
def attend(q, k, v):
    if q.shape[2] == 7:
        os.abort()
    return v.repeat(q.shape[2], 2)
"""
    cli.write("mine.py", source)
    findings = cli.json("minimize", '{"q_len":7,"head_dim":4}', "-k", "mine.py:attend", code=1)["findings"]
    assert [(finding["kind"], unusual(finding["case"])) for finding in findings] == [("crash", {"q_len": 7})]
    assert ((cli.folder / "imports").read_text() == "x") == (not prelude)
