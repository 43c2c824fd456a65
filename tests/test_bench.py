"""`attnfuzz bench`. Nothing here asserts how long a call takes."""

import json
import re
import signal
import statistics
import subprocess
import time
from pathlib import Path

import pytest
from conftest import ROOT

COMPARE = Path("/usr/share/benchmark/compare.py")
QUICK = ("--repetitions", 5, "--repetition-time", "0.2ms")


def case(**fields):
    return json.dumps({"q_len": 8, "kv_len": 32, "head_dim": 16, **fields})


def test_every_repetition_is_stored_and_reported(cli):
    report = cli.json(
        "bench", case(), case(), case(dtype="f16"), "-k", "cpu.flash", "-k", "cpu.math", *QUICK, "-o", "b"
    )
    assert [(t["kernel"], t["case"]["dtype"]) for t in report["timings"]] == [
        (kernel, dtype) for dtype in ("f32", "f16") for kernel in ("cpu.flash", "cpu.math")
    ]
    benchmarks = json.loads((cli.folder / "b").read_text())["benchmarks"]
    for timing in report["timings"]:
        rows = cli.sql("SELECT * FROM timings WHERE kernel = ? AND case_id = ?", timing["kernel"], timing["case_id"])
        assert [row["repetition"] for row in rows] == [0, 1, 2, 3, 4]
        assert {(row["run"], row["machine"], row["calls"]) for row in rows} == {
            (report["run"], report["machine"], timing["calls"])
        }
        assert all(row["calibration_ns"] > 0 for row in rows)
        assert timing["ns"] == pytest.approx(statistics.median(row["ns"] for row in rows))
        name = f"{timing['kernel']}/{timing['case_id']}/manual_time_median"
        [median] = [benchmark for benchmark in benchmarks if benchmark["name"] == name]
        for theirs, ours in [
            ("real_time", "ns"),
            ("cpu_time", "ns"),
            ("flops_per_second",) * 2,
            ("bytes_per_second",) * 2,
        ]:
            assert median[theirs] == pytest.approx(timing[ours])
    assert cli.sql("SELECT command, status FROM runs") == [{"command": "bench", "status": "finished"}]


@pytest.mark.parametrize(
    ("fields", "scores", "rows"),
    [
        ({}, 8 * 32, 8 + 32),
        ({"causal": "top_left"}, 36, 8 + 8),
        ({"q_heads": 4, "kv_heads": 2}, 4 * 8 * 32, 4 * 8 + 2 * 32),
        ({"causal": "bottom_right", "window_left": 2}, 8 * 3, 8 + 10),
    ],
)
def test_rates_count_only_what_is_visible(cli, fields, scores, rows):
    [timing] = cli.json("bench", case(**fields), "-k", "cpu.flash", *QUICK)["timings"]
    assert (timing["flops"], timing["bytes"]) == (scores * 4 * 16, rows * 2 * 16 * 4)


def test_the_default_suite_has_shapes_for_a_kernel_of_one_dtype(cli, unruly):
    text = cli("bench", "-k", f"{unruly}:behaves", "--only", "q_len=1", *QUICK).stdout
    assert "f32, 2 heads, q_len 1, kv_len 2048" in text
    assert "skipped 2 cases: it needs dtype=f32" in text
    assert "skipped 6 cases: --only q_len=1" in text


@pytest.mark.parametrize(("name", "reason"), [("two_faults", "over-budget"), ("crashes", "crash")])
def test_a_wrong_kernel_is_not_timed(cli, unruly, name, reason):
    report = cli.json("bench", case(), case(kv_len=101), "-k", f"{unruly}:{name}", *QUICK, code=1)
    [failed] = report["failed"]
    assert failed["case"]["kv_len"] == 101 and failed["reason"].startswith(reason)
    assert [row["case_id"] for row in cli.sql("SELECT DISTINCT case_id FROM timings")] == [
        report["timings"][0]["case_id"]
    ]
    cli("repro", failed["case_id"], code=1)


def test_timing_nothing_is_an_error(cli, unruly):
    done = cli("bench", case(), "-k", f"{unruly}:refuses", code=2)
    assert "skipped 1 case: refused: not today" in done.stdout
    assert "nothing was timed" in done.stderr


def test_bad_input(cli):
    assert "-k" in cli.error("bench")
    assert "--repetition-time" in cli.error("bench", "-k", "cpu.flash", "--repetition-time", "soon")
    assert "cannot write" in cli.error("bench", "-k", "cpu.flash", "-o", "missing/b.json")
    assert "is a database's file" in cli.error("bench", "-k", "cpu.flash", "-o", "attnfuzz.db")


def test_a_python_kernel_is_called_at_least_twice_a_repetition(cli):
    kernel = f"{ROOT}/tests/kernels/faulty.py:drops_last_tile"
    report = cli.json("bench", case(), "-k", kernel, "--repetitions", 3, "--repetition-time", "0.000001ms")
    assert [(timing["calls"], timing["repetitions"]) for timing in report["timings"]] == [(2, 3)]


@pytest.mark.parametrize("compares", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_ctrl_c_keeps_what_was_measured(cli, compares):
    if compares and not COMPARE.exists():
        pytest.skip("needs Google Benchmark's compare.py (apt: libbenchmark-tools python3-scipy)")
    cli("bench", case(), "-k", "cpu.flash", *QUICK)
    process = cli.start("bench", case(), "-k", "cpu.flash", "--repetitions", 50000, "-o", "b", "--json")
    while process.poll() is None and not cli.sql("SELECT 1 FROM runs WHERE status = 'running' AND seconds > 1"):
        time.sleep(0.05)
    process.send_signal(signal.SIGINT)
    report = json.loads(process.communicate(timeout=60)[0])
    assert process.returncode == 0 and report["interrupted"]
    assert cli.sql("SELECT status FROM runs WHERE run = ?", report["run"]) == [{"status": "interrupted"}]
    assert len(cli.sql("SELECT 1 FROM timings WHERE run = ?", report["run"])) == report["timings"][0]["repetitions"]
    entries = json.loads((cli.folder / "b").read_text())["benchmarks"]
    times = [entry["real_time"] for entry in entries if entry["run_type"] == "iteration"]
    assert len(times) == report["timings"][0]["repetitions"] and min(times) > 0
    (mean,) = (entry["real_time"] for entry in entries if entry.get("aggregate_name") == "mean")
    assert mean == pytest.approx(statistics.mean(times))
    if compares:
        command = ["/usr/bin/python3", COMPARE, "-a", "--no-color", "benchmarks", "b", "b"]
        output = subprocess.check_output(command, cwd=cli.folder, text=True)
        assert set(re.findall(r"[+-]\d\.\d{4}\b", output)) == {"+0.0000"}
