"""`--sanitize` of repro and replay, with a stand-in for compute-sanitizer, and with the real one on a GPU."""

import json
import os
import shlex
import shutil
import sys
from pathlib import Path

import pytest
from conftest import EMULATED, ROOT

PLUGIN = EMULATED / "unruly_cuda.so"
OVERRUN = "Invalid __global__ read of size 4 bytes\n    at attend+0x70\nERROR SUMMARY: 2 errors"
RACE = "Error: Race reported between Write and Read\nRACECHECK SUMMARY: 3 hazards displayed (1 error, 2 warnings)"
WARNING = "Warning: Race reported between Write and Read\nRACECHECK SUMMARY: 1 hazard displayed (0 errors, 1 warning)"


def case(**fields):
    return json.dumps({"q_len": 3, "kv_len": 48, "head_dim": 8, **fields})


def script(cli, name, *command):
    path = cli.write(f"bin/{name}", f'#!/bin/sh\nexec {shlex.join(map(str, command))} "$@"\n')
    path.chmod(0o755)
    return path


@pytest.fixture
def launches(cli, mock_driver):
    """Puts the stand-in in PATH. Returns a function that lists what it has run."""
    tool = script(cli, "compute-sanitizer", sys.executable, ROOT / "tests/cuda_driver/compute_sanitizer.py")
    calls, temporary = cli.write("calls.jsonl", ""), cli.folder / "100%p"
    temporary.mkdir()
    cli.env.update(FAKE_CALLS=str(calls), FAKE_REPORT="ERROR SUMMARY: 0 errors", TMPDIR=str(temporary))
    cli.env["PATH"] = f"{tool.parent}{os.pathsep}{cli.env['PATH']}"
    yield lambda: [json.loads(line) for line in calls.read_text().splitlines()]
    assert list(temporary.glob("attnfuzz-*")) == []


def test_a_clean_run_passes_and_is_logged_apart(cli, launches):
    done = cli("repro", "--sanitize", case(), "-k", f"{PLUGIN}:behaves")
    assert done.stderr == "compute-sanitizer's memcheck reported no error\n"
    assert [launch["options"]["--tool"] for launch in launches()] == ["memcheck"]
    assert cli.sql("SELECT device FROM totals") == [{"device": "cuda under memcheck"}]


@pytest.mark.parametrize(
    ("tool", "report", "code", "ending"),
    [
        ("memcheck", OVERRUN, 1, "reported 2 errors"),
        ("racecheck", RACE, 1, "reported 1 error"),
        ("racecheck", WARNING, 0, "reported no error"),
        ("initcheck", "Error: process didn't terminate successfully", 2, "did not finish its check"),
        ("synccheck", "Error: Device not supported.\nERROR SUMMARY: 1 error", 2, "did not finish its check"),
    ],
)
def test_the_report_is_shown_and_decides_the_exit_code(cli, launches, tool, report, code, ending):
    cli.env["FAKE_REPORT"] = report
    done = cli("repro", case(), "-k", f"{PLUGIN}:behaves", f"--sanitize={tool}", "--json", code=code)
    assert json.loads(done.stdout)["findings"] == []
    assert report.splitlines()[0] in done.stderr
    assert done.stderr.endswith(f"compute-sanitizer's {tool} {ending}\n")
    assert [launch["options"]["--tool"] for launch in launches()] == [tool]


@pytest.mark.parametrize("shares", [{"shared_buffer": "kv"}, {"v_in_k": "yes", "v_dim": 4}])
def test_an_append_lasts_in_caches_that_share_memory(cli, launches, shares):
    append = case(form="cache", dtype="f16", q_len=1, kv_len=4, **shares)
    run = cli.json("repro", "--sanitize", append, "-k", f"{EMULATED}/kernels/cuda.so:flash")
    assert run["kernels"][0]["verdicts"] == {"pass": 1}


@pytest.mark.parametrize(
    ("fields", "placement"),
    [({}, [0, 8, 96]), ({"q_offset": 3}, [12, 8, 96]), ({"q_strides": "padded"}, [0, 16, 160])],
)
def test_an_allocation_ends_with_its_tensor(cli, launches, fields, placement):
    [finding] = cli.json("repro", case(**fields), "-k", f"{PLUGIN}:tells", "--sanitize", code=1)["findings"]
    assert json.loads(finding["detail"]) == placement


def test_a_suite_shares_one_worker_and_is_still_judged(cli, launches):
    cases = [case(), case(k_offset=5, out_offset=1), case(out_strides="padded_odd"), case(layout="BSHD", q_heads=2)]
    suite = cli.write("suite.jsonl", "\n".join(cases))
    cli("replay", suite, "-k", f"{PLUGIN}:behaves", "--sanitize")
    assert (len(launches()), cli.sql("SELECT verdict FROM results")) == (1, [{"verdict": "pass"}] * 4)
    assert "k[0,0,40,0] was changed" in cli("repro", case(), "-k", f"{PLUGIN}:scribbles", "--sanitize", code=1).stdout


@pytest.mark.parametrize("name", ["strays", "hangs"])
def test_a_worker_that_fails_leaves_its_report_and_no_process(cli, launches, name):
    cli.env["FAKE_REPORT"] = OVERRUN
    limit = ["--timeout", "10ms"] if name == "hangs" else []
    assert "attend+0x70" in cli("repro", case(), "-k", f"{PLUGIN}:{name}", "--sanitize", *limit, code=1).stderr
    assert {Path(f"/proc/{launch['pid']}").exists() for launch in launches()} == {False}


def test_a_python_kernel_is_probed_bare_and_then_never_forked(cli, launches):
    """This interpreter runs the kernel on the CPU, and says that the device is cuda."""
    cli.write(
        "pretend.py",
        "import sys\n"
        f"sys.path.insert(0, {str(ROOT / 'python')!r})\n"
        "from attnfuzz.worker.serving import kernel, serve\n"
        "describe = kernel.Kernel.descriptor\n"
        "kernel.Kernel.descriptor = lambda self: {**describe(self), 'device': 'cuda'}\n"
        "serve.main(sys.argv.pop())\n",
    )
    python = script(cli, "pretend", sys.executable, cli.folder / "pretend.py")
    cli("repro", case(), "-k", "torch.math", "--python", python, "--sanitize")
    [launch] = launches()
    request = json.loads(launch["command"][-1])
    assert (request["sanitize"], "known" in request, "harness" in request) == (True, True, False)
    assert not launch["caching"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["-k", "cpu.flash", "--sanitize"], "--sanitize checks CUDA kernels, but the device is cpu"),
        (["-k", "cpu.flash", "--sanitize=racechek"], "not 'racechek'; did you mean"),
        (["-k", "cpu.flash", "--sanitize", "--emit", "cpp"], "--sanitize and --emit do not go together"),
    ],
)
def test_misuse_is_refused(cli, launches, flags, message):
    assert message in cli.error("repro", case(), *flags)
    assert launches() == []


def test_a_missing_tool_is_named(cli):
    cli.env.update(PATH=str(cli.folder), CUDA_HOME="/nowhere")
    message = cli.error("repro", case(), "-k", f"{PLUGIN}:behaves", "--sanitize")
    assert "needs compute-sanitizer, which is neither in PATH nor in /nowhere/bin" in message


def test_a_tool_that_cannot_start_the_worker_is_heard(cli, launches):
    script(cli, "compute-sanitizer", "sh", "-c", "echo unrecognised option; exit 255")
    assert "unrecognised option" in cli.error("repro", case(), "-k", f"{PLUGIN}:behaves", "--sanitize")


@pytest.mark.gpu
@pytest.mark.skipif(shutil.which("compute-sanitizer") is None, reason="needs compute-sanitizer in PATH")
def test_the_real_tool_passes_a_correct_kernel_and_reports_a_stray_store(cli):
    cli("repro", case(), "-k", f"{PLUGIN}:behaves", "--sanitize")
    assert "Invalid __global__ write" in cli("repro", case(), "-k", f"{PLUGIN}:strays", "--sanitize", code=1).stderr
