"""scripts/gpu-check and scripts/gpu-bundle, and the install rules behind them. None of this needs a GPU."""

import dataclasses
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tarfile
import time
from pathlib import Path

import pytest
from conftest import EMULATED, PROGRAM, ROOT, has_gpu, numpy_kernel

sys.path.insert(0, str(ROOT / "scripts"))

from gpu_check import (
    adapters,
    commands,
    coverage,
    faults,
    feature_cases,
    features,
    kernels,
    main,
    programs,
    pytorch,
    steps,
)  # noqa: E402
from gpu_check.setup import REHEARSAL, Setup  # noqa: E402

SYSTEM_LIBRARY = re.compile(r"lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+)\.so")
without_gpu = pytest.mark.skipif(has_gpu(), reason="is about a machine without a GPU")


def check(*arguments, code, script=ROOT / "scripts/gpu-check", **options):
    done = subprocess.run([sys.executable, script, *map(str, arguments)], capture_output=True, text=True, **options)
    assert done.returncode == code, done.stdout + done.stderr
    return done


def rows(out):
    return {row["step"]: row for row in json.loads((out / "results.json").read_text())["steps"]}


def outside_libraries(tree):
    """Those that the loader takes from outside the tree, for any program or module in it."""
    files = [*tree.glob("bin/*"), *tree.rglob("*.so"), tree / "lib/attnfuzz/attnfuzz-worker"]
    listing = subprocess.run(["ldd", *filter(Path.is_file, files)], capture_output=True, text=True, check=True).stdout
    found = re.findall(r"(\S+) => (.*)", listing)
    assert any(place.startswith(str(tree)) for _, place in found)
    return {name for name, place in found if not place.startswith(str(tree)) and not SYSTEM_LIBRARY.match(name)}


def test_an_installed_tree_can_be_moved_and_needs_no_library_of_ours(tmp_path):
    for component in ("program", "libraries"):
        command = ["cmake", "--install", PROGRAM.parent, "--prefix", tmp_path / "first", "--component", component]
        subprocess.run(command, check=True, capture_output=True)
    tree = (tmp_path / "first").rename(tmp_path / "moved here")
    assert outside_libraries(tree) == set()
    libraries = tree / "lib/attnfuzz/libraries"
    for library in libraries.glob("*.so*"):
        assert list((libraries / "licences" / library.name.split(".")[0]).iterdir())
    assert (tree / "include/attnfuzz_plugin.h").is_file()
    assert [path for path in tree.rglob("*") if path.is_symlink()] == []
    command = [tree / "bin/attnfuzz", "replay", "decode", "-k", "cpu.flash", "-k", "torch.math", "--json"]
    done = subprocess.run([*command, "--python", sys.executable], cwd=tmp_path, capture_output=True, check=True)
    assert [kernel["verdicts"] for kernel in json.loads(done.stdout)["kernels"]] == [{"pass": 2}] * 2


@without_gpu
@pytest.mark.parametrize(
    ("libraries", "reason"),
    [("", "there is no usable GPU"), (EMULATED, "is not NVIDIA's driver")],
    ids=["none", "mock"],
)
def test_without_a_gpu_it_exits_2_and_leaves_nothing(tmp_path, libraries, reason):
    done = check(code=2, cwd=tmp_path, env={**os.environ, "LD_LIBRARY_PATH": str(libraries)})
    assert reason in done.stderr and done.stdout == ""
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["paec"], "there is no step named paec"),
        (["--bundle", "missing"], "there is no bundle at missing"),
        (["--bundle", "notes.txt"], "cannot unpack notes.txt"),
        (["--bundle", "."], "neither a bundle nor a built checkout"),
        (["--bundle", ROOT, "-o", "."], "is not empty"),
        (["--bundle", ROOT, "-o", "notes.txt"], "cannot use the folder notes.txt"),
        (["--confirmed", "missing"], "missing is not a file"),
        (["--python", "missing"], "there is no interpreter missing"),
    ],
)
def test_bad_usage_is_named(tmp_path, arguments, message):
    (tmp_path / "notes.txt").write_text("notes")
    assert message in check("--rehearse", *arguments, code=2, cwd=tmp_path).stderr


def test_a_rehearsal_goes_on_after_a_failed_step_and_meets_no_target(tmp_path):
    arguments = ["--rehearse", "--bundle", ROOT, "--python", shutil.which("false"), "-o", tmp_path]
    done = check(*arguments, "pace", "suites", "sanitizer", code=1)
    found = rows(tmp_path)
    assert {name: row["result"] for name, row in found.items() if row["reason"] != "not chosen"} == {
        "pace": "FAIL",
        "suites": "rehearsed",
        "sanitizer": "rehearsed",
    }
    assert found["suites"]["measured"] == "(CPU stand-in) 11 of 11 passed"
    assert done.stdout.startswith("REHEARSAL: NO GPU WAS USED")
    assert done.stdout.startswith((tmp_path / "table.txt").read_text())
    assert re.findall(r"(?m)^(\d) .*  (\w[\w ]*)$", done.stdout) == [
        ("1", "not run"),
        ("2", "not run"),
        ("3", "not run"),
        ("4", "FAIL"),
        ("5", "not run"),
        ("6", "not run"),
    ]
    assert "--sanitize=racecheck" in (tmp_path / "log.txt").read_text()


@without_gpu
def test_no_step_passes_where_the_gpu_goes_missing(tmp_path):
    script = tmp_path / "check.py"
    script.write_text("from gpu_check import host, main\nhost.gpu_name = lambda: 'Gone'\nexit(main.main())")
    environment = {**os.environ, "PYTHONPATH": str(ROOT / "scripts")}
    chosen = ["agreement", "oracle", "suites", "sanitizer", "zoo", "speed", "features"]
    check("--bundle", ROOT, "-o", tmp_path / "out", *chosen, code=1, script=script, env=environment)
    for row in rows(tmp_path / "out").values():
        assert row["result"] in ("FAIL", "not run") and row["reason"] and "itself failed" not in row["reason"]


def test_an_interrupt_still_gives_the_table(tmp_path):
    command = [sys.executable, ROOT / "scripts/gpu-check", "--rehearse", "--bundle", ROOT, "-o", tmp_path]
    with subprocess.Popen([*command, "pace", "suites"], stdout=subprocess.PIPE, text=True) as process:
        while not (tmp_path / "attnfuzz.db").exists():
            assert process.poll() is None
            time.sleep(0.02)
        process.send_signal(signal.SIGINT)
        assert "not run: interrupted" in process.communicate()[0]
    assert process.returncode == 1


def test_the_stages_fit_into_eight_minutes_and_pass_on_what_they_leave():
    assert sum(stage.seconds for stage in steps.STAGES) < main.SECONDS < 8 * 60
    assert sorted(step for stage in steps.STAGES for step in stage.steps) == sorted(steps.STEPS)
    plan = main.schedule(["zoo", "oracle", "suites"], 470)
    assert [([step.name for step in stage], end) for stage, end in plan] == [
        (["oracle"], 470 - steps.STAGES[-1].seconds),
        (["suites", "zoo"], 470),
    ]


def test_the_campaign_keeps_most_of_the_cores_of_its_stage():
    assert main.share_cores([steps.CAMPAIGN, steps.FEATURES], 16) == [12, 4]
    assert main.share_cores([steps.CAMPAIGN, steps.FEATURES], 1) == [1, 1]
    assert main.share_cores([steps.FEATURES], 16) == [16]


def test_a_command_that_ignores_the_interrupt_is_killed_with_its_children(tmp_path, monkeypatch):
    monkeypatch.setattr(commands, "GRACE_SECONDS", 1.1)
    runner = commands.Commands(tmp_path, dict(os.environ), tmp_path / "log")
    done = runner.run(time.monotonic() + 2, "sh", "-c", "trap '' INT; sleep 600 & echo $!; wait")
    assert (done.code, done.problem()) == (-signal.SIGKILL, "out of time")
    status = Path(f"/proc/{int(done.stdout)}/cmdline")
    while status.exists() and status.read_text():
        time.sleep(0.01)
    with pytest.raises(commands.Broken, match="out of time"):
        runner.run(time.monotonic(), "true")


def test_the_pace_is_taken_on_calls_that_the_back_ends_can_launch(cli):
    cli.fuzz(
        "cpu.flash", *pytorch.PACE_CASES, "--only", "form=dense dtype=f16 head_dim<=16 q_len<=4 kv_len<=4", runs=1500
    )
    for case in (json.loads(row["case_line"]) for row in cli.sql("SELECT case_line FROM results")):
        assert max(case["batch"], case["q_heads"]) <= 65535 and not any(name.endswith("_offset") for name in case)
        assert {value for name, value in case.items() if name.endswith("_strides")} <= {"transposed"}


def finding(kernel, kind, known=None, **fields):
    case = {"dtype": "f16", "q_heads": 2, "causal": "none", "scale": None, **fields}
    words = {"id": "0123abcd", "needs": "", "detail": "", "corner": False}
    return {"kernel": kernel, "kind": kind, "known": known, "case": case, **words}


KNOWN = [
    finding("torch.cudnn", "nonfinite", mask="additive", mask_dtype="f32"),
    finding("torch.cudnn", "empty-row", mask="bool"),
    finding("torch.cudnn", "over-budget", mask="bool", score_gain=12),
    finding("torch.cudnn", "nonfinite", causal="top_left", scale=-1),
    finding("torch.efficient", "over-budget", kv_shared="heads", mask="additive"),
    finding("torch.efficient", "over-budget", kv_shared="both", causal="top_left"),
    finding("torch.flash", "nonfinite", causal="top_left", scale=0),
]


def report(*findings, error=None, seconds=181, **verdicts):
    kernel = {"cases": sum(verdicts.values()), "verdicts": verdicts, "notes": [], "refusals": [], "sampled": 0}
    return {"findings": list(findings), "error": error, "seconds": seconds, "kernels": [kernel]}


def test_each_known_fault_takes_its_own_finding_and_no_lookalike():
    lookalikes = [
        finding("torch.math", "nonfinite", causal="top_left", scale=0),
        finding("torch.flash", "nonfinite", scale=0),
        finding("torch.flash", "crash", causal="top_left", scale=0),
        finding("torch.cudnn", "over-budget", mask="bool"),
        finding("torch.cudnn", "empty-row", mask="additive"),
        finding("torch.efficient", "over-budget", kv_shared="batch", causal="top_left"),
    ]
    found, others = faults.sort_findings(KNOWN + lookalikes)
    assert (list(found.values()), others) == ([[one] for one in KNOWN], lookalikes)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernel", "text"),
    [
        ("mask_rounded_to_t", "an f32 mask on half inputs"),
        ("bool_mask_finite", "a hidden key that outscores a bool mask"),
    ],
)
def test_real_findings_of_like_faults_are_recognized(cli, kernel, text):
    flags = ["--only", "dtype=f16 form=dense mask!=none", "--empty-rows", "any"]
    findings = cli.fuzz(f"zoo.{kernel}", *flags, runs=8000, code=None)["findings"]
    found, _ = faults.sort_findings([{**one, "kernel": "torch.cudnn"} for one in findings])
    assert text in [fault.text for fault, matches in found.items() if matches]


@pytest.mark.parametrize(
    ("run", "result"),
    [
        (report(*KNOWN), ("pass", "")),
        (report(*KNOWN, finding("torch.math", "hang", known="real")), ("pass", "")),
        (report(*KNOWN, error="out of time"), ("pass", "")),
        (report(*KNOWN, error="out of time", seconds=100), ("FAIL", "all: out of time")),
        (report(*KNOWN[1:], finding("torch.math", "hang")), ("FAIL", "1 missed, 1 to confirm")),
    ],
)
def test_the_campaign_passes_with_every_fault_found_and_the_rest_confirmed(run, result):
    assert pytorch.judge_campaign({"all": run}, 180).result(rehearsal=False) == result


@pytest.mark.parametrize(
    ("verdicts", "result"),
    [
        ({"pass": 9, "undecided": 1}, ("pass", "")),
        ({"pass": 9, "hang": 1}, ("FAIL", "1 failed")),
        ({"pass": 8, "refused": 1}, ("FAIL", "2 were not judged")),
        ({"undecided": 10}, ("FAIL", "none was decided")),
    ],
)
def test_a_replay_passes_only_if_every_case_was_judged(verdicts, result):
    assert kernels.judge_replay(report(**verdicts), 10).result(rehearsal=False) == result


def test_the_zoo_needs_each_fault_found_and_its_control_clean():
    fault = finding("cuda_zoo.race", "nonfinite")
    for faulty, control, result in [
        ([fault], [], ("pass", "")),
        ([], [], ("FAIL", "missed race")),
        ([fault], [fault], ("FAIL", "ok_plain has no fault, but failed")),
    ]:
        runs = {"cuda_zoo.race": report(*faulty), "cuda_zoo.ok_plain": report(*control)}
        assert kernels.judge_zoo(runs).result(rehearsal=False) == result


@pytest.mark.parametrize(("bf16_ms", "result"), [(2.5, "pass"), (2.6, "FAIL"), (None, "FAIL")])
def test_the_slower_dtype_decides_the_speed(bf16_ms, result):
    times = [("torch.flash", "f16", 1), ("torch.flash", "bf16", 1), ("cuda.flash", "f16", 2)]
    times += [("cuda.flash", "bf16", bf16_ms)] if bf16_ms else []
    timings = [{"kernel": kernel, "case": {"dtype": dtype}, "ns": 1e6 * ms} for kernel, dtype, ms in times]
    outcome = kernels.judge_speed({"timings": timings, "failed": [], "skipped": [], "error": None})
    assert outcome.result(rehearsal=False)[0] == result
    assert outcome.measured.startswith("f16 50.0% (2 ms against 1)")


@pytest.mark.parametrize(
    ("inside", "result"),
    [
        ('<skipped message="its library is not installed"/>', ("pass", "")),
        ('<skipped message="needs the CUDA toolkit"/>', ("pass", "")),
        ('<skipped message="needs a GPU"/>', ("FAIL", "1 skipped")),
        ("<error/>", ("FAIL", "1 failed; see log.txt")),
    ],
)
def test_a_skipped_test_is_no_pass(tmp_path, inside, result):
    file = tmp_path / "tests.xml"
    file.write_text(f'<testsuite><testcase name="a"/><testcase name="b">{inside}</testcase></testsuite>')
    outcome = programs.read_junit(file, commands.Finished(0, "", "", False))
    assert (outcome.measured, outcome.result(rehearsal=False)) == ("1 of 2 tests passed", result)


@pytest.fixture
def rehearsal(tmp_path):
    """A step's setup, with time to spare."""
    runner = commands.Commands(tmp_path, {**os.environ, "ATTNFUZZ_PYTHON": sys.executable}, tmp_path / "log.txt")
    return Setup(ROOT, tmp_path, runner, REHEARSAL, sys.executable, 1, None, deadline=time.monotonic() + 36_000)


def exercise(setup, kernel):
    """The step's outcome on one kernel, and the kernel's entries in the two grids."""
    outcome = coverage.summarize(adapters.check_kernels(setup, [kernel]), {}, rehearsal=True)
    return outcome, outcome.data[kernel]["options"], outcome.data[kernel]["invariants"]


def exercised(entry):
    return {column for column, cell in entry["cells"].items() if re.fullmatch(r"([1-9]\d*)/\1", cell)}


QUICK_DECLARED = {
    "cuda.split": "",
    "flash_attn3.fp8": "softcap chunk quantized",
}
SLOW_DECLARED = {
    "cuda.flash": "",
    "flash_attn.cache": "softcap ALiBi",
    "flash_attn.dense": "softcap ALiBi gradients",
    "flash_attn.packed": "softcap ALiBi gradients",
    "flash_mla.decode": "latent",
    "flash_mla.sparse": "sinks top-k latent",
    "flashinfer.dense": "softcap ALiBi",
    "flashinfer.latent": "latent",
    "flashinfer.packed": "softcap ALiBi",
    "flashinfer.paged": "softcap ALiBi sinks quantized",
    "torch.flex": "softcap ALiBi chunk gradients",
    **dict.fromkeys(["torch.cudnn", "torch.efficient", "torch.flash", "torch.math"], "gradients"),
}


@pytest.mark.parametrize(
    "kernel", [*QUICK_DECLARED, *(pytest.param(one, marks=pytest.mark.slow) for one in SLOW_DECLARED)]
)
def test_all_that_a_kernel_declares_is_exercised_and_nothing_else(rehearsal, kernel):
    outcome, options, invariants = exercise(rehearsal, kernel)
    assert outcome.result(rehearsal=True)[0] == "rehearsed", "\n".join(outcome.notes)
    declared = {*(QUICK_DECLARED | SLOW_DECLARED)[kernel].split()}
    assert exercised(options) == declared == {column for column, cell in options["cells"].items() if cell != "-"}
    assert invariants["cells"]["repeat"].startswith("held") and invariants["cells"]["batch"] != "no pairs"


def test_every_adapter_that_names_cuda_is_checked_or_said_to_be_missing(rehearsal):
    folder = ROOT / "python/attnfuzz/adapters"
    modules = {file.stem for file in folder.glob("*.py") if re.search(r'devices"?[=:] ?"[\w,]*cuda', file.read_text())}
    index = json.loads((folder / "index.json").read_text())
    expected = {name for name, entry in index.items() if re.split("[.:]", entry["target"])[2] in modules}
    names, absent = adapters.list_kernels(rehearsal)
    assert {*names, *absent} - {"cuda.flash", "cuda.split"} == expected
    assert {name for name in expected if not name.startswith(("vllm.", "sglang."))} <= {*QUICK_DECLARED, *SLOW_DECLARED}


def plant(setup, monkeypatch, line, parameters="", declared=""):
    """The name of a kernel for the CPU that is right but for `line`, which may change `out`."""
    source = f"""
import torch
import attnfuzz

@attnfuzz.kernel(layout="BHSD", dtypes="bf16", causal="bottom_right", grouped=True, lse=False, {declared})
def attend(q, k, v, causal=False, {parameters}):
    k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    seen = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool).tril(k.shape[2] - q.shape[2]) | (not causal)
    out = (q.double() @ k.transpose(2, 3) / q.shape[3] ** 0.5).masked_fill(~seen, -torch.inf).softmax(3) @ v
    {line}
    return out.to(q.dtype)
"""
    (setup.commands.folder / "planted.py").write_text(source)
    monkeypatch.setattr(adapters, "_ON_THE_CPU", ("planted.py",))
    return "planted.py:attend"


@pytest.mark.parametrize(
    ("line", "cell", "reason"),
    [
        ("pass", "0/3", "found "),
        pytest.param(
            "if softcap: raise attnfuzz.Refused('no caps today')",
            "MISSED",
            "no decided case had softcap",
            marks=pytest.mark.slow,
        ),
    ],
    ids=["ignored", "refused"],
)
def test_a_declared_option_that_is_ignored_or_refused_fails(rehearsal, monkeypatch, line, cell, reason):
    kernel = plant(rehearsal, monkeypatch, line, parameters="softcap=0.0", declared="domain='softcap=any'")
    outcome, options, _ = exercise(rehearsal, kernel)
    assert (options["cells"]["softcap"], options["result"]) == (cell, "FAIL") and reason in options["reason"]
    assert outcome.result(rehearsal=True) == ("FAIL", f"{kernel}; see below")
    assert any(re.match(rf"{kernel} +{cell} .* FAIL: ", note) for note in outcome.notes)


@pytest.mark.slow
@pytest.mark.parametrize(("promise", "cell", "result"), [("repeat", "broke", "rehearsed"), ("batch", "BROKE", "FAIL")])
def test_a_broken_invariant_fails_only_if_it_was_promised(rehearsal, monkeypatch, promise, cell, result):
    line = "if len(q) == 1: out = out * (1 + 2**-11)"
    _, options, invariants = exercise(rehearsal, plant(rehearsal, monkeypatch, line, declared=f"invariant={promise!r}"))
    assert (options["result"], invariants["result"]) == (result, result)  # A promise holds in every replay.
    assert invariants["cells"]["batch"].startswith(cell)
    assert ("it breaks its promise of batch" in invariants["reason"]) == (result == "FAIL")


@pytest.mark.parametrize(("known", "result"), [("reported upstream", "pass"), (coverage.NOT_PROMISED, "FAIL")])
def test_only_a_confirmed_finding_excuses_a_broken_promise(known, result):
    run = report({**finding("torch.flash", "bits-differ", known), "invariant": "batch"})
    run["kernels"][0]["covered"] = {"invariants": {"batch": {"pairs": 4, "differ": 1, "in_gradients": 0}}}
    line = coverage.judge_invariants({"batch": True}, run)
    assert (line.cells, line.outcome.result(rehearsal=False)[0]) == ({"batch": "BROKE 1/4"}, result)


def test_a_promise_that_no_pair_tested_fails():
    tallies = {name: {"pairs": pairs, "differ": 0, "in_gradients": 0} for name, pairs in (("repeat", 3), ("chunks", 0))}
    run = report()
    run["kernels"][0]["covered"] = {"invariants": tallies}
    for promised, cell, result in [(False, "no pairs", "pass"), (True, "NO PAIRS", "FAIL")]:
        line = coverage.judge_invariants({"repeat": False, "chunks": promised}, run)
        assert (line.cells, line.outcome.result(False)[0]) == ({"repeat": "held 3", "chunks": cell}, result)


@pytest.mark.parametrize("verdict", ["undecided", "refused", None])
def test_one_encoding_does_not_stand_for_another(verdict):
    declared = {feature for feature in features.FEATURES if feature.name in ("kv_dtype=e4m3", "kv_dtype=i8")}
    results = [({"kv_dtype": "e4m3"}, "pass")] + ([({"kv_dtype": "i8"}, verdict)] if verdict else [])
    line = coverage.judge_options(declared, report(), results)
    assert line.cells["quantized"] == "MISSED"
    assert line.outcome.result(rehearsal=False) == ("FAIL", "no decided case had kv_dtype=i8")


def test_every_feature_has_a_case_that_a_kernel_with_all_of_them_passes(cli):
    declared = features.read_declaration(cli.fuzz("cpu.flash", "--backward", runs=1)["kernels"][0])
    assert declared.features == {*features.FEATURES}
    cases = feature_cases.for_options(declared, 1)
    run = cli.json("replay", cli.write("cases.jsonl", "\n".join(map(json.dumps, cases))), "-k", "cpu.flash")
    found = cli.sql("SELECT case_line, verdict FROM results WHERE run = ?", run["run"])
    results = [(json.loads(row["case_line"]), row["verdict"]) for row in found]
    assert len(results) == len(cases)
    assert exercised({"cells": coverage.judge_options(declared.features, run, results).cells}) == {
        *coverage.OPTION_COLUMNS
    }


def test_a_kernel_without_bf16_gets_its_cases_in_f16(cli):
    run = cli.fuzz(f"{cli.write('half.py', numpy_kernel())}:attend", "--backward", runs=1)
    declared = features.read_declaration(run["kernels"][0])
    assert declared.features == set()
    assert {case["dtype"] for case in feature_cases.for_invariants(declared, 1)} == {"f16"}


def test_kernels_share_the_time_and_none_gets_more_than_is_left():
    assert adapters.share_of_time(100, 340, waiting=21, lanes=4) == 140
    assert adapters.share_of_time(100, 340, waiting=4, lanes=4) == 340
    assert adapters.share_of_time(100, 340, waiting=21, lanes=1) == 100 + adapters.USEFUL_SECONDS
    assert adapters.share_of_time(330, 340, waiting=21, lanes=1) == 340


def test_what_gets_no_time_is_skipped_with_the_reason_and_starts_nothing(rehearsal):
    late, skipped = dataclasses.replace(rehearsal, deadline=0), ("not run", "skipped, since no time was left")
    row = main.run_step(steps.FEATURES, late)
    assert (row.result, row.reason) == skipped
    outcome, *entries = exercise(late, "torch.flash")
    assert [(entry["result"], entry["reason"], entry["cells"]) for entry in entries] == [(*skipped, {})] * 2
    assert (outcome.measured, outcome.result(rehearsal=False)[0]) == ("0 of 1 kernels passed", "not run")
    assert not rehearsal.commands.log.exists()


def test_a_missing_library_is_shown_as_not_run_and_fails_nothing():
    passed, absent = coverage.judge_options(set(), report(), []), {"vllm.fp8": "it is not installed"}
    outcome = coverage.summarize({"torch.flash": (passed, passed)}, absent, rehearsal=False)
    assert (outcome.measured, outcome.result(False)) == ("1 of 1 kernels passed; 1 not installed", ("pass", ""))
    assert any(re.fullmatch("vllm.fp8 +not run: it is not installed", note) for note in outcome.notes)
    assert coverage.summarize({}, absent, rehearsal=False).result(False)[0] == "not run"


@pytest.mark.slow
def test_the_check_picks_every_file_with_a_test_marked_gpu():
    command = [sys.executable, "-m", "pytest", "--collect-only", "-q", "-m", "gpu", "-p", "no:cacheprovider"]
    listing = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    marked = {ROOT / line.partition("::")[0] for line in listing.splitlines() if "::" in line}
    assert marked and marked <= set(programs.gpu_test_files(ROOT))


@pytest.mark.slow
def test_the_bundle_is_small_and_rehearses_every_step_elsewhere(tmp_path):
    if not (PROGRAM.parent / "lib/attnfuzz/cuda_oracle.so").exists():
        pytest.skip("needs the CUDA toolkit")
    archive = tmp_path / "bundle.tar.gz"
    subprocess.run([ROOT / "scripts/gpu-bundle", archive], check=True)
    assert archive.stat().st_size < 40e6
    with tarfile.open(archive) as tar:
        tar.extractall(tmp_path / "else where", filter="data")
    bundle = tmp_path / "else where/attnfuzz-gpu"
    assert outside_libraries(bundle / "build") == set()
    bare = [sys.executable, "-S", "-c", "import pytest, xdist.plugin, execnet"]
    subprocess.run(bare, env={"PYTHONPATH": str(bundle / "build/site")}, check=True)

    done = check("--rehearse", "-o", tmp_path / "out", code=1, script=bundle / "scripts/gpu-check")
    assert {row["result"] for row in rows(tmp_path / "out").values()} == {"rehearsed"}, done.stdout
    assert "found   torch.flash: causal with a scale of zero or less" in done.stdout
