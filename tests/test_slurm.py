"""`slurm`: its scripts under a fake sbatch, and with --all the whole of it on a real Slurm."""

import json
import os
import shlex
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import real_slurm
from conftest import EMULATED, has_gpu, numpy_kernel
from test_merge import FAULTY, edit, rows, wait_for

SMALL = ["--only", "q_len<=64 kv_len<=200", "--jobs", 1, "--seed", 100]
AWKWARD = 'it\'s 100%j "$(touch pwned)" `x`'

FAKE = """\
#!{python}
import json, pathlib, sys
calls = pathlib.Path(sys.argv[0]).with_name("calls")
with calls.open("a") as file:
    print(json.dumps([pathlib.Path(sys.argv[0]).name, *sys.argv[1:]]), file=file)
if "--refuse" in sys.argv:
    sys.exit("sbatch: error: Invalid account")
chosen = ";west" if any("east,west" in word for word in sys.argv) else ""
print(f"{{40 + len(calls.read_text().splitlines())}}{{chosen}}")
"""


class Array:
    """Stands in for Slurm: notes what is submitted, and runs the scripts when told to."""

    def __init__(self, cli):
        self.cli = cli
        for name in ["sbatch", "scancel"]:
            cli.write(f"bin/{name}", FAKE.format(python=sys.executable)).chmod(0o755)
        self.scratch = cli.folder / "scratch"
        self.scratch.mkdir()
        cli.env.update(PATH=f"{cli.folder}/bin:{cli.env['PATH']}", TMPDIR=str(self.scratch))

    def submit(self, *arguments, kernel="cpu.flash", tasks=1):
        self.folder = Path(self.cli.json("slurm", "--tasks", tasks, "-k", kernel, *arguments)["folder"])

    def calls(self):
        return [json.loads(line) for line in (self.cli.folder / "bin/calls").read_text().splitlines()]

    def start(self, script, **variables):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        environment = {**self.cli.env, **variables}
        return subprocess.Popen(["bash", self.folder / script], cwd="/", env=environment, text=True, **pipes)

    def start_task(self, task):
        return self.start("task.sh", SLURM_ARRAY_TASK_ID=str(task))

    def run(self, task):
        return finish(self.start_task(task))

    def collect(self, code=0):
        return self.cli.json("slurm", "--collect", self.folder, code=code)

    def parts(self, task=0, attempt="*"):
        return sorted(self.folder.glob(f"tasks/{task}/{attempt}/*.db"))


def finish(process, code=0):
    output, _ = process.communicate(timeout=300)
    assert process.returncode == code, output
    return output


def assert_whole(database):
    """Every case that a run counted has its result, once."""
    results = rows(database, "SELECT run, count(*), max(sequence) + 1 FROM results GROUP BY run ORDER BY run")
    assert results == rows(database, "SELECT run, cases, cases FROM runs WHERE cases > 0 ORDER BY run")


@pytest.fixture
def array(cli):
    return Array(cli)


def test_tasks_search_apart_and_the_merge_job_sums_them_up(cli, array):
    cli.folder = cli.folder / AWKWARD
    cli.folder.mkdir()
    options = ["--sbatch=--gres=gpu:1", "--sbatch", "-p long", "--sbatch", f"--comment={AWKWARD}"]
    array.submit(*SMALL, "--runs", 300, "--time", "1h", "--commit", AWKWARD, *options, kernel=FAULTY, tasks=3)
    tasks, merge = map(json.loads, (cli.folder.parent / "bin/calls").read_text().splitlines())
    assert {"--array=0-2", "--time=70", "--cpus-per-task=1", "--gres=gpu:1", f"--comment={AWKWARD}"} < set(tasks)
    assert f"--output={str(array.folder).replace('%', '%%')}/logs/task-%a.log" in tasks
    assert "--dependency=afterany:41" in merge and merge[-3:-1] == ["-p", "long"] and "--gres=gpu:1" not in merge

    array.run(0), array.run(2)
    summary = finish(array.start("merge.sh"), code=1)
    assert "task 1 saved nothing" in summary and "2 of 3 tasks finished: 600 cases" in summary and "FAIL" in summary
    array.run(1)
    assert "already finished" in array.run(1)
    collected = array.collect(code=1)
    assert (collected["cases"], collected["added"], collected["problems"]) == (900, 300, [])
    database = cli.folder / "attnfuzz.db"
    assert rows(database, "SELECT seed, status FROM runs ORDER BY 1") == [(100 + n, "finished") for n in range(3)]
    assert rows(database, "SELECT DISTINCT commit_id FROM results") == [(AWKWARD,)]
    assert collected["findings"] == cli.json("findings")["findings"]
    assert_whole(database)
    assert list(array.scratch.iterdir()) == [] and not Path("/pwned").exists()


def test_a_task_starts_from_the_corpus_and_the_open_findings(cli, array):
    found = cli.fuzz(FAULTY, *SMALL[:2], runs=300, code=1)["findings"]
    known = cli.list_as_known()
    array.submit(*SMALL, "--runs", len(found), "--known", known, kernel=FAULTY)
    corpus = "SELECT kernel, line FROM _corpus ORDER BY id"
    assert rows(array.folder / "start.db", corpus) == rows(cli.db, corpus) != []
    assert rows(array.folder / "start.db", "SELECT * FROM results") == []
    array.run(0)
    assert {finding["id"] for finding in array.collect()["findings"]} == {finding["id"] for finding in found}
    assert_whole(cli.db)


def test_a_task_reports_a_fix(cli, array):
    cli.fuzz(FAULTY, *SMALL[:2], runs=300, code=1)
    edit(cli.db, "UPDATE _finding SET kernel = 'cpu.flash', body = json_set(body, '$.kernel', 'cpu.flash')")
    array.submit(*SMALL, "--runs", 20)
    array.run(0)
    assert array.collect()["fixed"] == [row["id"] for row in cli.sql("SELECT id FROM findings")] != []
    assert cli.json("findings")["findings"] == []


@pytest.mark.slow
def test_a_stopped_task_keeps_what_it_saved_and_goes_on_for_the_time_left(cli, array):
    array.submit(*SMALL, "--time", "5m", "--save-every", "200ms", tasks=2)
    for attempt, (number, code) in enumerate([(signal.SIGKILL, -signal.SIGKILL), (signal.SIGTERM, 2)]):
        process = array.start_task(1)
        wait_for(lambda name=f"{attempt:04}": len(array.parts(1, name)) >= 8)
        process.send_signal(number)
        output = finish(process, code)
    stopped = array.collect(code=2)["tasks"][1]
    assert (stopped["state"], stopped["attempts"]) == ("unfinished", 2)
    assert f": {cli.sql('SELECT cases FROM runs WHERE seed = 103')[0]['cases']:,} cases in" in output
    assert sum(rows(part, "SELECT count(*) FROM results")[0][0] for part in array.parts(1)) == stopped["cases"] > 0

    plan = json.loads((array.folder / "array.json").read_text())
    (array.folder / "array.json").write_text(json.dumps({**plan, "seconds": stopped["seconds"] + 1.5}))
    assert "1.5s left" in array.run(1)
    collected = array.collect(code=2)
    assert collected["tasks"][1]["state"] == "finished" and collected["problems"] == ["task 0 saved nothing"]
    runs = [(101, "interrupted"), (103, "interrupted"), (105, "finished")]
    assert rows(cli.db, "SELECT seed, status FROM runs ORDER BY 1") == runs
    assert_whole(cli.db)

    for part in array.parts(1)[::-3] + array.parts(1):  # In any order, they come to the same.
        cli("merge", part, "--db", "shuffled.db")
    for query in ["SELECT * FROM results ORDER BY run, sequence", "SELECT * FROM runs ORDER BY run"]:
        assert rows(cli.folder / "shuffled.db", query) == rows(cli.db, query)


def test_only_the_first_task_replays_the_drift_suite(cli, array):
    array.submit(*SMALL, "--time", "10m", tasks=2)
    for task in range(2):
        process = array.start_task(task)
        wait_for(lambda task=task: array.parts(task))
        process.terminate()
        finish(process, 2)
    assert "tasks 0-1 unfinished" in array.collect(code=2)["problems"]
    replayed = "SELECT DISTINCT r.seed FROM results JOIN runs r USING (run) WHERE source = 'replayed'"
    assert rows(cli.db, replayed) == [(100,)]


def test_a_damaged_part_is_named_and_costs_only_itself(cli, array):
    array.submit(*SMALL, "--runs", 50, tasks=2)
    array.run(0), array.run(1)
    for part in array.parts(0):
        part.chmod(0o644)
        os.truncate(part, 5000)
    collected = array.collect(code=2)
    assert collected["cases"] == 50 and str(array.parts(0)[0]) in collected["problems"][0]


def test_the_kernel_is_checked_first(cli, array):
    submit = ["slurm", "--tasks", 2, "-k"]
    assert "--no-check" in cli.error(*submit, cli.write("broken.so", "not a library"))
    assert "no case satisfies" in cli.error(*submit, "cpu.flash", "--only", "q_len<2 q_len>5")
    assert not (cli.folder / "bin/calls").exists() and not cli.db.exists()
    array.submit("--no-check", kernel="broken.so")
    assert "broken.so" in finish(array.start_task(0), code=2)
    assert array.collect(code=2)["problems"] == ["task 0 saved nothing", "nothing was judged on broken.so"]


def test_a_login_node_needs_no_gpu(cli, array):
    if has_gpu():
        pytest.skip("this machine has a GPU")
    kernel = cli.write("mine.py", "raise RuntimeError('Found no NVIDIA driver')\n")
    done = cli("slurm", "--tasks", 2, "-k", f"{kernel}:attention", "--device", "cuda")
    assert "without a GPU" in done.stderr and len(array.calls()) == 2


def test_a_refusal_by_sbatch_leaves_nothing_queued(cli, array):
    submit = ["slurm", "--tasks", 2, "-k", "cpu.flash", "--folder", "night"]
    assert "Invalid account" in cli.error(*submit, "--sbatch=--refuse")
    assert "job 42, was cancelled" in cli.error(*submit, "--merge-sbatch=--refuse")
    assert array.calls()[-1] == ["scancel", "42"]
    assert "is not empty" in cli.error(*submit)


def test_without_sbatch_only_a_dry_run_works(cli):
    cli.env["PATH"] = str(cli.folder)
    submit = ["slurm", "--tasks", 4, "--time", "8h", "-k", "cpu.flash"]
    assert "sbatch is not in PATH" in cli.error(*submit)
    shown = cli(*submit, "--dry-run", "--setup", "module load cuda").stdout
    assert "--array=0-3" in shown and "module load cuda\nexec " in shown and "afterany" in shown
    assert "--tasks" in cli.error("slurm")
    assert "no option of sbatch" in cli.error(*submit, "--sbatch", "gpu")
    assert "no array.json" in cli.error("slurm", "--collect", ".")
    assert list(cli.folder.iterdir()) == []


@pytest.mark.parametrize("option", ["-M east,west", "-Meast,west", "--clusters=east,west", "--cluster=east,west"])
def test_the_merge_and_the_hint_address_the_cluster_that_took_the_array(cli, array, option):
    done = cli("slurm", "--tasks", 2, "-k", "cpu.flash", f"--sbatch={option}", "--sbatch=--part=long")
    assert "scancel 41 --clusters=west" in done.stdout
    assert array.calls()[1][-3:-1] == ["--part=long", "--clusters=west"]


def test_the_merge_has_a_time_limit_that_fits_its_work(cli):
    def limits(*flags):
        _, merge = cli.json("slurm", "-k", "cpu.flash", "--dry-run", "--no-check", *flags)["jobs"]
        return [word for word in merge["command"] if word.startswith(("--time", "-t"))]

    assert limits("--tasks", 2, "--time", "1h", "--max-db", "1MB") == ["--time=11"]
    assert limits("--tasks", 2, "--runs", 100) == ["--time=11", "--time-min=10"]
    assert limits("--tasks", 1000, "--time", "1m", "--max-db", "1GB") == ["--time=12", "--time-min=11"]
    assert limits("--tasks", 1000, "--sbatch=--time=30", "--sbatch=--time-min=5") == ["--time=30"]
    assert limits("--tasks", 1000, "--merge-sbatch=-t5") == ["-t5"]


@pytest.mark.slow
def test_an_array_shares_the_room_among_its_tasks(cli, array):
    tiny = ["--only", "plain q_len<=4 kv_len<=8 head_dim<=8 batch=1 q_heads=1", "--jobs", 1]
    array.submit(*tiny, "--runs", 40_000, "--max-db", "1500KB", "--save-every", "1s", tasks=2)
    assert all("the database keeps 1 in " in array.run(task) for task in range(2))
    collected = array.collect()
    assert collected["cases"] == 80_000 and collected["one_in"] > 1 and cli.db.stat().st_size < 1_500_000
    assert "the database keeps 1 in " in cli("slurm", "--collect", array.folder).stdout
    assert len(rows(cli.db, "SELECT DISTINCT run, sequence / 10000 FROM results")) == 8


def test_an_array_is_not_green_where_no_pair_tested_its_promise(array):
    array.submit(*SMALL, "--runs", 30, "--invariant", "chunks", "--only", "causal=none")
    finish(array.start_task(0), code=2)
    (problem,) = array.collect(code=2)["problems"]
    assert problem.startswith("no pair of calls tested --invariant on cpu.flash")


def test_an_array_is_not_green_on_a_kernel_that_only_rejects_invalid_calls(cli, array):
    kernel = cli.write("mine.py", numpy_kernel("raise attnfuzz.Refused('no')", declared="invalid=True"))
    array.submit(*SMALL, "--runs", 300, kernel=f"{kernel}:attend")
    finish(array.start_task(0), code=2)
    collected = array.collect(code=2)
    assert collected["kernels"][0]["passed"] > 0 and collected["problems"][0].startswith("nothing was judged")


def test_an_array_is_not_green_where_a_full_gpu_left_a_failure_open(cli, array, mock_driver):
    cli.env.update(MOCK_CUDA_MEMORY=str(1 << 30), MOCK_CUDA_TAKEN=str(cli.write("taken", str(1000 << 20))))
    array.submit(*SMALL, "--runs", 2, kernel=f"{EMULATED}/unruly_cuda.so:ignores_workspace")
    finish(array.start_task(0), code=2)
    assert "a GPU had too little free memory to judge some calls" in array.collect(code=2)["problems"]


@contextmanager
def started(cli, **clusters):
    if reason := real_slurm.obstacle(*["slurmdbd", "mariadbd"] * (len(clusters) > 1)):
        pytest.skip(reason)
    with real_slurm.Slurm(**clusters) as slurm:
        cli.env.update(PATH=f"{slurm.bin}:{cli.env['PATH']}", TMPDIR=str(slurm.scratch))
        yield slurm


@pytest.mark.slow
def test_on_two_real_nodes_one_of_which_is_lost(cli):
    folder = cli.folder / "night"
    with started(cli, main=["left", "right"]) as slurm:
        flags = ["--time", "20s", "--save-every", "1s", "--folder", folder, "-k", FAULTY, *SMALL]
        submitted = cli.json("slurm", "--tasks", 2, "--sbatch=--exclusive", *flags)
        wait_for(lambda: all(len(list(folder.glob(f"tasks/{task}/*/*.db"))) >= 4 for task in range(2)))
        lost = int(slurm("squeue", "-h", "-o%K", "--nodelist=right"))
        slurm.cut_power("right")
        wait_for(lambda: slurm("squeue", "-h") == "", seconds=400)
        assert slurm("sinfo", "-h", "-o%T", "--nodes=right").startswith("down")
        merge = slurm("scontrol", "show", "job", submitted["merge_job"])
    assert "ExitCode=1:0" in merge and "TimeLimit=00:11:00" in merge  # The partition's default is a minute.
    assert "2 of 2 tasks finished" in (folder / "merge.log").read_text()
    runs = {(101 - lost, "left", "finished"), (100 + lost, "right", "interrupted"), (102 + lost, "left", "finished")}
    assert set(rows(cli.db, "SELECT seed, host, status FROM runs WHERE cases > 0")) == runs
    assert 40 <= rows(cli.db, "SELECT sum(seconds) FROM runs")[0][0] < 60  # The second attempt had what was left.
    assert rows(cli.db, "SELECT 1 FROM _sighting JOIN _run ON number = run WHERE host = 'right'")
    assert_whole(cli.db)


@pytest.mark.slow
def test_on_two_real_clusters_all_goes_to_the_one_that_took_the_array(cli):
    with started(cli, east=["left"], west=["right"]) as slurm:
        # East can start the merge job, but not a task.
        slurm("sbatch", "--output=/dev/null", "--time=5", "--wrap=sleep 300")
        wait_for(lambda: slurm("squeue", "-h", "-o%T") == "RUNNING")
        flags = ["--time", "1h", "--folder", "night", "-k", "cpu.flash", "--jobs", 2, *SMALL[:2]]
        hint = cli("slurm", "--tasks", 1, "--sbatch=-M east,west", *flags).stdout.partition("stop ")[2]
        wait_for(lambda: list(cli.folder.glob("night/tasks/0/*/*.db")))
        slurm(*shlex.split(hint))
        log = cli.folder / "night/merge.log"
        wait_for(lambda: log.exists() and "task 0: unfinished" in log.read_text())
        assert slurm("squeue", "-h", "-o%j %T") == "wrap RUNNING"  # It has the array's number, and is untouched.
    assert rows(cli.db, "SELECT host FROM runs") == [("right",)]


@pytest.mark.slow
def test_a_real_partition_lowers_a_long_merge_to_its_own_limit(cli):
    with started(cli, main=["left"]) as slurm:
        slurm("scontrol", "update", "PartitionName=main", "MaxTime=10")
        flags = ["--runs", 50, "--folder", "night", "-k", "cpu.flash", *SMALL]
        merge = cli.json("slurm", "--tasks", 1, *flags)["merge_job"]
        wait_for(lambda: slurm("squeue", "-h") == "")
        assert "JobState=COMPLETED" in slurm("scontrol", "show", "job", merge)


@pytest.mark.slow
def test_on_a_real_slurm_with_a_requeue_and_a_cancel(cli):
    with started(cli, main=["left"]) as slurm:
        folder = cli.folder / AWKWARD
        flags = ["--time", "12s", "--save-every", "1s", "--folder", folder, "-k", "cpu.flash", *SMALL]
        submitted = cli.json("slurm", "--tasks", 3, "--sbatch=--array=0-2%2", *flags)
        job = submitted["array_job"]
        slurm("scancel", f"{job}_2")
        wait_for(lambda: all(len(list(folder.glob(f"tasks/{task}/*/*.db"))) >= 2 for task in range(2)))
        slurm("scontrol", "requeue", f"{job}_0")
        slurm("scancel", f"{job}_1")
        wait_for(lambda: slurm("squeue", "-h") == "", seconds=300)
        assert "ExitCode=2:0" in slurm("scontrol", "show", "job", submitted["merge_job"])
    summary = (folder / "merge.log").read_text()
    assert "1 of 3 tasks finished" in summary and "no findings" in summary
    assert "task 1: unfinished" in summary and "task 2 saved nothing" in summary
    runs = [(100, "interrupted"), (101, "interrupted"), (103, "finished")]
    assert rows(cli.db, "SELECT seed, status FROM runs ORDER BY 1") == runs
    assert rows(cli.db, "SELECT sum(failed) FROM totals") == [(0,)]
    (cancelled,) = rows(cli.db, "SELECT cases FROM runs WHERE seed = 101")[0]
    assert f": {cancelled:,} cases in" in (folder / "logs/task-1.log").read_text()
    assert_whole(cli.db)
