"""Small calls reach a worker in batches, and each still gets its own verdict."""

import os
import subprocess

import pytest
from conftest import PROGRAM, ROOT, compile_plugin, numpy_kernel

SMALL = "batch=1 q_heads=1 q_len=1..16 kv_len=1..40 head_dim=1..16"
SHAPE = "q_len || ' ' || kv_len || ' ' || head_dim AS shape"


@pytest.fixture(scope="module")
def plugin(tmp_path_factory):
    return compile_plugin(ROOT / "tests/kernels/queued.c", tmp_path_factory.mktemp("plugin") / "queued.so")


@pytest.fixture(params=["one core", "all cores"])
def cores(request):
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)} if request.param == "one core" else allowed)
    yield
    os.sched_setaffinity(0, allowed)


def calls(cli):
    return [line.split(",") for line in (cli.folder / "calls").read_text().splitlines()]


@pytest.mark.parametrize(
    ("name", "verdict"),
    [
        ("crashes", "crash"),
        pytest.param("hangs", "hang", marks=pytest.mark.slow),
        ("overruns", "memory"),
        ("runs_away", "crash"),
    ],
)
def test_a_fault_in_a_batch_names_its_own_case(cli, plugin, cores, name, verdict):
    flags = ["--only", f"plain {SMALL}", "--timeout", "0.2", "--effort", 0]
    summary = cli.fuzz(f"{plugin}:{name}", *flags, runs=1500, code=1)
    failures = cli.sql(f"SELECT DISTINCT {SHAPE}, verdict FROM results WHERE verdict NOT IN ('pass', 'undecided')")
    assert failures == [{"shape": (cli.folder / "doomed").read_text(), "verdict": verdict}]
    assert summary["cases"] == 1500


def test_calls_run_in_the_order_of_their_results_and_under_the_usual_scheduling(cli, plugin, cores):
    cli.fuzz(f"{plugin}:behaves", "--only", SMALL, runs=1500)
    made = calls(cli)
    shapes = iter(shape for shape, *_ in made)  # Related and earlier calls come between.
    assert all(row["shape"] in shapes for row in cli.sql(f"SELECT {SHAPE} FROM results ORDER BY sequence"))
    assert any(int(waiting) > 0 for _, waiting, *_ in made)
    assert {int(policy) for _, _, policy, _ in made} == {os.sched_getscheduler(0)}


def test_every_call_is_judged_when_the_time_runs_out(cli, plugin, cores):
    cli("fuzz", "-k", f"{plugin}:behaves", "--only", f"plain {SMALL}", "--time", "0.5s", "--jobs", 1)
    last = {row["shape"] for row in cli.sql(f"SELECT {SHAPE} FROM results ORDER BY sequence DESC LIMIT 33")}
    assert calls(cli)[-1][0] in last


def test_the_calls_behind_one_that_is_cut_off_start_no_worker(cli):
    again = "if os.path.exists('late'): open('again', 'w')"
    cli.write(
        "mine.py", numpy_kernel(again, "if len(calls) > 500: open('late', 'w'); time.sleep(600)", "", "compiles=True")
    )
    cli("fuzz", "-k", "mine.py:attend", "--only", f"plain {SMALL}", "--time", 4, "-j", 1, "--timeout", 900, "--seed", 1)
    assert (cli.folder / "late").exists() and not (cli.folder / "again").exists()


def test_an_earlier_call_has_the_addresses_of_its_case(cli, plugin):
    cli.fuzz(f"{plugin}:behaves", "--only", f"{SMALL} earlier_calls=yes", runs=300)
    assert {waiting for _, waiting, *_ in calls(cli)} == {"0"}


def test_a_seeded_search_is_the_same_on_one_core_and_on_all(cli):
    allowed, query = os.sched_getaffinity(0), "SELECT case_id, verdict, output_hash FROM results ORDER BY sequence"
    runs = []
    try:
        for cores in ({min(allowed)}, allowed):
            os.sched_setaffinity(0, cores)
            cli.db.unlink(missing_ok=True)
            cli.fuzz("zoo.lone_key_dropped", "-k", "cpu.flash", "--only", "kv_len<=70 q_len<=16", runs=1500, code=1)
            runs.append(cli.sql(query))
    finally:
        os.sched_setaffinity(0, allowed)
    assert len(runs[0]) > 1500 and runs[0] == runs[1]


def test_a_python_kernel_that_dies_in_a_batch_names_its_case(cli):
    dies = (
        "if len(calls) > 300 and keys == 23 or keys == 23 and os.path.exists('armed'): open('armed', 'w'); os.abort()"
    )
    cli.write("mine.py", numpy_kernel(before=dies))
    cli.fuzz("mine.py:attend", "--only", f"plain {SMALL}", "--effort", 0, runs=1200, code=1)
    assert cli.sql("SELECT DISTINCT kv_len FROM results WHERE verdict = 'crash'") == [{"kv_len": 23}]


def test_the_results_of_many_jobs_are_all_logged_and_merge(cli):
    program = PROGRAM.parent / "campaign/supervisor_benchmark"
    subprocess.run([program, cli.db, "32", "0.3"], check=True, capture_output=True)
    count = "SELECT count(*) AS n, count(DISTINCT case_id) AS cases, min(json_valid(case_line)) AS valid FROM results"
    (logged,) = cli.sql(count)
    assert logged["valid"] and [{"cases": logged["n"]}] == cli.sql("SELECT cases FROM totals")
    cli.db.rename(cli.folder / "many.db")
    cli("merge", "many.db")
    assert cli.sql(count) == [logged]
