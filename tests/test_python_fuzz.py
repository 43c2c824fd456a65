"""attnfuzz.fuzz and attnfuzz.suite, as a script, a notebook and pytest use them."""

import functools
import json
import subprocess
import sys
import threading
import xml.etree.ElementTree as ET

import pytest
import torch
from conftest import ROOT

import attnfuzz

sdpa = torch.nn.functional.scaled_dot_product_attention
QUICK = {"runs": 60, "seed": 1, "jobs": 1, "only": "plain", "no_corners": True}


@pytest.fixture(autouse=True)
def in_folder(cli, monkeypatch):
    monkeypatch.chdir(cli.folder)


def python(cli, *arguments, code=0):
    environment = {**cli.env, "PYTHONPATH": str(ROOT / "python"), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    done = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == code, done.stdout + done.stderr
    return done


def keeping(keys):
    return lambda q, k, v: sdpa(q, k[:, :, :keys], v[:, :, :keys])


def test_a_right_closure_passes_and_leaves_only_the_database(cli):
    run = attnfuzz.fuzz(keeping(10**9), **QUICK)
    assert (run.cases, run.findings, run.failed) == (60, [], False)
    assert f"run {run.run}: 60 cases" in repr(run)
    assert cli.sql("SELECT run, cases FROM runs") == [{"run": run.run, "cases": 60}]
    assert list((cli.folder / "attnfuzz.db.kernels").iterdir()) == []


def test_a_wrong_closure_fails_with_a_finding_that_can_be_rerun(cli):
    with pytest.raises(AssertionError, match=r"FAIL (\w+) .*over-budget(.*\n)+  needs   kv_len 21 or more") as caught:
        attnfuzz.fuzz(keeping(20), time=60, first=True, jobs=1, seed=1, only="plain")
    rerun = str(caught.value).split("rerun   attnfuzz ")[1].splitlines()[0].split()
    del cli.env["ATTNFUZZ_PYTHON"]
    cli(*rerun, code=1)


def test_a_name_keeps_findings_together_while_the_code_changes():
    wrong = attnfuzz.fuzz(keeping(20), name="mine", db="other.db", check=False, **QUICK)
    assert wrong.failed and wrong.findings[0]["kernel"] == "other.db.kernels/mine.py:kernel"
    mended = attnfuzz.fuzz(keeping(10**9), name="mine", db="other.db", **QUICK)
    assert mended.json["kernels"][0]["fixed"] == [finding["id"] for finding in wrong.findings]


@pytest.mark.parametrize(("error", "kept"), [(RuntimeError, 1), (ValueError, 0)])
def test_a_pickled_kernel_outlives_an_error_that_may_have_come_after_findings(cli, monkeypatch, error, kept):
    def fail(*_):
        raise error("attnfuzz: stopped")

    monkeypatch.setattr("attnfuzz.api.command.run", fail)
    with pytest.raises(error, match="stopped"):
        attnfuzz.fuzz(lambda q, k, v: sdpa(q, k, v), **QUICK)
    assert len(list((cli.folder / "attnfuzz.db.kernels").iterdir())) == kept


def test_partials_parameters_and_names_of_kernels(cli):
    def attend(q, k, v, gain, tile=1):
        return sdpa(q, k, v) * (gain if tile < 8 else 2)

    run = attnfuzz.fuzz(functools.partial(attend, gain=1), param={"tile": [1, 8]}, check=False, **QUICK)
    assert [finding["case"]["params"] for finding in run.findings] == [{"tile": 8}]
    assert attnfuzz.fuzz("cpu.flash", **QUICK).cases == 60


def test_a_function_of_an_extension_is_logged_under_its_version(cli):
    assert attnfuzz.fuzz(sdpa, check=False, **QUICK).cases == 60
    assert cli.sql("SELECT DISTINCT commit_id FROM results") == [{"commit_id": torch.__version__}]


def test_what_cannot_be_tested_is_an_error():
    lock = threading.Lock()
    with pytest.raises(TypeError, match="cannot send"):
        attnfuzz.fuzz(lambda q, k, v: lock and q)
    with pytest.raises(ValueError, match="ZeroDivisionError"):
        attnfuzz.fuzz(lambda q, k, v: 1 / 0, **QUICK)
    with pytest.raises(ValueError, match="did you mean '--runs'"):
        attnfuzz.fuzz("cpu.flash", rnus=5)
    with pytest.raises(ValueError, match="name of a file"):
        attnfuzz.fuzz(keeping(1), name="../up")


MINE = """
import attnfuzz, numpy as np, threading

@attnfuzz.kernel(arrays="numpy", dtypes="f32")
def attend(q, k, v):
    scores = q.astype(float) @ k[:, :, :KEYS].astype(float).swapaxes(2, 3) / q.shape[-1] ** 0.5
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return (weights / weights.sum(-1, keepdims=True) @ v[:, :, :KEYS]).astype(q.dtype)

class Compiled:
    def __init__(self):
        self.__name__, self.__module__, self.lock = "compiled", __name__, threading.Lock()
    def __call__(self, q, k, v):
        return attend(q, k, v)

compiled = Compiled()
KEYS = 10**9
"""


def test_a_script_sends_its_own_functions_and_imports_the_others(cli):
    cli.write("mine.py", MINE)
    script = f"""
import attnfuzz
from mine import attend, compiled
own = attnfuzz.kernel(lambda q, k, v: compiled(q, k, v), arrays="numpy", dtypes="f32")
print(*(attnfuzz.fuzz(kernel, **{QUICK}).json["kernels"][0]["kernel"] for kernel in (attend, own)))
"""
    by_file, pickled = python(cli, "-c", script).stdout.split()
    assert by_file == "mine.py:attend" and pickled.startswith("attnfuzz.db.kernels/lambda-")
    cli.write("eager.py", MINE + "attnfuzz.fuzz(attend, runs=1)")
    assert "move the call into a test" in python(cli, "-c", "import eager", code=1).stderr


CASES = [{"kv_len": 5}, {"kv_len": 30, "head_dim": 8}, {"dtype": "f16"}, {"kv_len": 9, "q_len": 4}]


@pytest.fixture
def run_suite(cli):
    cli.write("cases.jsonl", "".join(json.dumps(case) + "\n" for case in CASES))

    def run(keys, *arguments, settings="", code):
        cli.write(
            "test_mine.py", f"{MINE}KEYS = {keys}\ntest_cases = attnfuzz.suite(attend, 'cases.jsonl', {settings})\n"
        )
        plugins = ["-p", "attnfuzz.pytest_plugin", "-p", "xdist.plugin"]
        done = python(cli, "-m", "pytest", *plugins, "--junitxml=out.xml", *arguments, code=code)
        cases = sorted(ET.parse(cli.folder / "out.xml").iter("testcase"), key=lambda case: case.get("name"))
        marks = [[part.get("type", part.tag) for part in case if part.tag != "properties"] for case in cases]
        return done.stdout, [mark[0] if mark else "passed" for mark in marks]

    return run


@pytest.mark.parametrize("arguments", [[], ["-n", "2"], ["--import-mode=importlib"]], ids=str)
def test_a_suite_is_a_test_for_each_case_and_one_run(cli, run_suite, arguments):
    text, outcomes = run_suite(20, *arguments, code=1)
    assert outcomes == ["pytest.skip", "failure", "passed", "passed"]
    assert "test_cases[dense-f32-1x1x1x30x8-" in text and "needs   kv_len 21 or more" in text
    (run,) = cli.sql("SELECT run, command, cases FROM runs")
    assert (run["command"], run["cases"]) == ("replay", 3) and f"attnfuzz logged run {run['run']}" in text
    cli(*text.split("rerun: attnfuzz ")[1].splitlines()[0].split(), code=1)


def test_only_selected_cases_run_and_known_findings_are_expected(cli, run_suite):
    assert run_suite(20, "-k", "1x1x4x9", "--attnfuzz-db", "log.db", code=0)[1] == ["passed"]
    assert cli.json("query", "SELECT kv_len FROM results", "--db", "log.db") == [{"kv_len": 9}]
    run_suite(20, code=1)
    cli.list_as_known()
    outcomes = run_suite(20, settings="known='known.txt', only='dtype=f32'", code=0)[1]
    assert outcomes == ["pytest.xfail", "passed", "passed"]


def test_a_suite_that_tests_nothing_fails(run_suite):
    text, outcomes = run_suite(20, settings="only='dtype=f16'", code=1)
    assert outcomes == ["failure"] and "nothing was judged" in text
