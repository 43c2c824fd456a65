"""Signals and kill -9, at any moment and to any process, and kernels that abuse their worker."""

import os
import pty
import random
import signal
import time
from collections import Counter
from contextlib import closing, suppress
from pathlib import Path

import pytest
from conftest import ROOT, compile_plugin, numpy_kernel, unusual
from night import SMALL, UNLIKE_PROBES, Night, parent_of, unruly_kernel, wait_for

LANGUAGES = ["native", "python"]
SIGNALS = [signal.SIGINT, signal.SIGTERM]


@pytest.fixture
def night(cli):
    with closing(Night(cli)) as night:
        yield night


def is_worker(pid):
    with suppress(OSError):
        return b'"target"' in Path(f"/proc/{pid}/cmdline").read_bytes()


def victims(night, role):
    parents = {pid: parent_of(pid) for pid in sorted(night.processes())}
    jobs = [pid for pid, parent in parents.items() if parent == night.process.pid and not is_worker(pid)]
    workers = [pid for pid, parent in parents.items() if parent in jobs and is_worker(pid)]
    if role == "template":  # It is there first, and never calls the kernel.
        return sorted(set(workers) - {call.pid for call in night.calls()})[:1]
    children = [pid for pid, parent in parents.items() if parent in workers]
    return {"job": jobs, "worker": workers[-1:], "child": children}[role]


def kill_one(night, role, choose):
    with suppress(ProcessLookupError):
        os.kill(choose(night.wait_for(lambda: victims(night, role))), signal.SIGKILL)
        return True


ROLES = [(language, role) for role in ("supervisor", "group", "job", "worker", "child") for language in LANGUAGES]
ROLES.append(("python", "template"))


@pytest.mark.parametrize("seed", [pytest.param(n, marks=[pytest.mark.slow] * (n >= len(ROLES))) for n in range(100)])
def test_kill_9_at_a_seeded_moment(cli, night, unruly, seed):
    language, role = ROLES[seed % len(ROLES)]
    draw = random.Random(seed)
    jobs, fatal = draw.choice([1, 2]), role in ("supervisor", "group")
    night.start("-k", unruly_kernel(unruly, language, "breeds"), *UNLIKE_PROBES, "--seed", seed, "--jobs", jobs)
    if fatal and (seed < 2 or draw.random() < 0.3):  # Late enough that some results are over two seconds old.
        night.wait_for(night.saved)
        time.sleep(draw.uniform(1.5, 2.5))
    else:
        time.sleep(draw.random() ** 2 * (0.2 if language == "native" else 1))

    if not fatal:
        wait_for(lambda: kill_one(night, role, draw.choice))
        if role == "template":  # Only a restart needs it.
            night.go_on()
            wait_for(lambda: kill_one(night, "worker", draw.choice))
        night.go_on()
        night.wait_for(night.saved)
        run = night.stop()
        assert run["findings"] == [] and set(run["kernels"][0]["verdicts"]) <= {"pass", "undecided"}
        assert night.check_database("interrupted") == run["cases"]
        assert night.unsaved_shapes() <= night.shapes_in_flight()
        return

    moment = time.time()
    (os.kill if role == "supervisor" else os.killpg)(night.process.pid, signal.SIGKILL)
    night.finish(-signal.SIGKILL)
    if cli.db.exists() and cli("runs", code=None).returncode == 0 and cli.json("runs"):
        night.check_database("interrupted")
        assert night.unsaved_shapes(until=moment - 2) <= night.shapes_in_flight()
        assert cli.json("findings")["findings"] == []
    cli.fuzz(f"{unruly}:behaves", runs=5)  # Whatever was left is fit for the next run.


@pytest.mark.parametrize("language", LANGUAGES)
@pytest.mark.parametrize("how", ["supervisor", "job", *SIGNALS])
def test_a_finding_that_is_still_being_minimized_is_kept(cli, night, unruly, language, how):
    kernel = unruly_kernel(unruly, language, "sticks")
    night.start("-k", kernel, *UNLIKE_PROBES, "--seed", 1, "--jobs", 1, "--timeout", "1h")
    night.wait_for((cli.folder / "shrinking").exists)
    if how == "supervisor":
        night.process.kill()
        night.finish(-signal.SIGKILL)
    else:
        if how == "job":
            (job,) = victims(night, "job")
            os.kill(job, signal.SIGKILL)
            night.wait_for(lambda: set(victims(night, "job")) - {job})
        assert len(night.stop(1, signal.SIGINT if how == "job" else how)["findings"]) == 1
    night.check_database("interrupted")
    (finding,) = cli.json("findings", code=None)["findings"]
    assert (finding["kind"], finding["minimal"], finding["case"]["kv_len"] > 40) == ("over-budget", False, True)


@pytest.mark.parametrize("sent", SIGNALS)
def test_a_signal_while_loading_changes_nothing(cli, night, sent):
    cli.write("slow.py", "import time\nopen('loading', 'w')\ntime.sleep(3600)\n")
    night.start("-k", "slow.py:attend")
    night.wait_for((cli.folder / "loading").exists)
    assert night.stop(2, sent) is None
    assert night.errors == "attnfuzz: interrupted\n" and not cli.db.exists()


@pytest.mark.parametrize("sent", SIGNALS)
def test_a_signal_ends_a_hang(night, unruly, sent):
    night.start("-k", "cpu.flash", "-k", f"{unruly}:hangs_later", *SMALL, "--seed", 1, "--jobs", 1, "--timeout", "1h")
    night.wait_for(lambda: any(call.shape[1] > 100 for call in night.calls()))
    run = night.stop(0 if sent == signal.SIGINT else 2, sent)
    assert (run["interrupted"], run["findings"]) == (True, [])
    assert night.check_database("interrupted") == run["cases"] > 0


@pytest.mark.parametrize("sent", SIGNALS)
def test_a_signal_ends_a_large_case_in_the_oracle(night, unruly, sent):
    shape = "plain batch=1 q_heads=1 q_len=512 kv_len=512 head_dim=128"
    night.start("-k", f"{unruly}:behaves", "--only", shape, "--oracle", "exact", "--all-rows", "--jobs", 1)
    (call,) = night.wait_for(night.calls)
    night.wait_for(lambda: "State:\tS" in Path(f"/proc/{call.pid}/status").read_text())  # It has answered.
    run = night.stop(2, sent)
    assert (run["interrupted"], run["cases"]) == (True, 0) and "nothing was judged" in night.errors
    night.check_database("interrupted")


@pytest.mark.parametrize("whom", ["all", "job"])
def test_sigterm_from_a_scheduler_is_an_interruption_and_no_finding(night, unruly, whom):
    night.start("-k", f"{unruly}:breeds", *SMALL, "--jobs", 2)
    night.wait_for(night.saved)
    for pid in sorted(night.processes()) if whom == "all" else victims(night, "job")[:1]:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGTERM)
    run = night.finish(2)
    assert (run["interrupted"], run["findings"]) == (True, [])


def test_ctrl_z_suspends_the_jobs_too(night, unruly):
    night.start("-k", f"{unruly}:behaves", *SMALL, "--jobs", 2)
    night.wait_for(night.saved)
    pids = [night.process.pid, *victims(night, "job")]
    os.killpg(night.process.pid, signal.SIGTSTP)
    night.wait_for(lambda: all("State:\tT" in Path(f"/proc/{pid}/status").read_text() for pid in pids))
    os.killpg(night.process.pid, signal.SIGCONT)
    night.go_on()
    assert night.stop()["findings"] == []


@pytest.mark.parametrize("stream", ["terminal", "pipe", "none"])
def test_a_run_that_loses_its_output_loses_nothing_else(night, unruly, stream):
    ours, theirs = pty.openpty() if stream == "terminal" else os.pipe()
    wrapper = ["sh", "-c", 'exec "$@" <&- >&- 2>&-', "sh"] if stream == "none" else []
    night.start("-k", f"{unruly}:behaves", *UNLIKE_PROBES, "--jobs", 1, wrapper=wrapper, stdout=theirs, stderr=theirs)
    os.close(theirs)
    night.wait_for(night.saved)
    os.close(ours)
    before = night.saved()
    night.wait_for(lambda: night.saved() > before)
    night.stop()
    night.check_database("interrupted")
    assert night.unsaved_shapes() <= night.shapes_in_flight()


def test_the_children_that_a_shell_leaves_to_it_are_not_its_to_kill(cli, night):
    wrapper = ["bash", "-c", 'exec "$@" > >(cat > summary.json)', "bash"]
    night.start("-k", "cpu.math", wrapper=wrapper)
    night.wait_for(night.saved)
    night.process.terminate()
    night.finish(2)
    assert '"interrupted":true' in (cli.folder / "summary.json").read_text()


@pytest.mark.parametrize("name", ["floods", "forks", "rounds_up", "flushes"])
def test_an_unruly_python_kernel_harms_no_verdict(cli, unruly, name):
    run = cli.fuzz(unruly_kernel(unruly, "python", name), *SMALL, runs=60)
    assert run["kernels"][0]["verdicts"] == {"pass": 60}


def test_a_python_kernel_that_exits_is_a_finding_and_the_run_goes_on(cli, unruly):
    run = cli.fuzz(unruly_kernel(unruly, "python", "exits"), *SMALL, runs=60, code=1)
    assert [(finding["kind"], unusual(finding["case"])) for finding in run["findings"]] == [("crash", {"kv_len": 41})]
    assert run["cases"] == 60


LEAKS = [(language, "leaks_files", 1100) for language in LANGUAGES] + [("native", "forks", 600)]
LEAKS += [(language, "leaks_threads", 600) for language in LANGUAGES]
LEAKS += [pytest.param(language, "leaks_memory", 300, marks=pytest.mark.slow) for language in LANGUAGES]


@pytest.mark.parametrize(("language", "name", "runs"), LEAKS)
def test_a_worker_that_leaks_is_replaced_in_time(cli, night, unruly, language, name, runs):
    runs += 4 * os.cpu_count() * (name in ("forks", "leaks_threads"))
    run = cli.fuzz(unruly_kernel(unruly, language, name), "--only", "plain q_len<=4 kv_len<=9 head_dim<=8", runs=runs)
    assert run["kernels"][0]["verdicts"] == {"pass": runs}
    assert max(Counter(call.pid for call in night.calls()).values()) < 0.9 * runs
    assert night.processes() == []


@pytest.mark.parametrize("threads", [None, 3])
def test_openmp_gets_the_threads_that_were_asked_for(cli, threads):
    plugin = compile_plugin(ROOT / "tests/kernels/unruly.c", cli.folder / "openmp.so", "-fopenmp")
    cli.env.update(OMP_NUM_THREADS="7", UNRULY_THREADS=str(threads or 1))
    run = cli.fuzz(f"{plugin}:behaves", *SMALL, *(["--threads", threads] if threads else []), runs=10)
    assert run["kernels"][0]["verdicts"] == {"pass": 10}


@pytest.mark.parametrize("kernel", ["cpu.flash", "torch.flash"])
def test_far_strides_leave_no_page_tables_behind(night, kernel):
    """Each of these cases needs some 400 kB of them, in the job and in the worker."""
    only = "q_strides=far batch=30..90 q_heads=1 q_len=1 kv_len=1 head_dim=1 no-corners"
    night.start("-k", kernel, "--only", only, "--jobs", 1)
    night.wait_for(lambda: night.saved() > 300)
    statuses = [Path(f"/proc/{pid}/status").read_text() for pid in night.processes()]
    night.stop()
    kilobytes = [int(status.partition("VmPTE:")[2].split()[0]) for status in statuses]
    assert len(kilobytes) >= 3 and max(kilobytes) < 4000


@pytest.mark.parametrize("sent", [signal.SIGTERM, signal.SIGHUP])
def test_a_search_that_a_signal_cut_short_is_not_green(cli, night, sent):
    night.start("-k", "cpu.flash", *SMALL, "--junit", "junit.xml")
    night.wait_for(night.saved)
    night.stop(2, sent)
    assert f"interrupted by {sent.name}" in night.errors
    assert f'<error message="interrupted by {sent.name}' in (cli.folder / "junit.xml").read_text()


def test_another_job_runs_the_pinned_cases_of_one_that_was_killed(cli):
    kill = "if k.shape[2] == 37 and not os.path.exists('killed'): open('killed', 'w'); os.kill(os.getppid(), 9)"
    cli.write("mine.py", numpy_kernel(kill))
    cli.write("cases.jsonl", "\n".join(f'{{"kv_len":{keys},"head_dim":5}}' for keys in range(30, 45)))
    kernels = cli.json("replay", "cases.jsonl", "-k", "cpu.math", "-k", "mine.py:attend", "--only", "kv_len!=31")[
        "kernels"
    ]
    assert [(kernel["passed"], sum(kernel["skipped"].values())) for kernel in kernels] == [(14, 1)] * 2
    assert "a job was killed, and another took its place" in kernels[0]["notes"]
