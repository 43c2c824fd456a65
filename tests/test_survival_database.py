"""A database that is shared, locked, full, read-only, too new or on a network."""

import fcntl
import json
import os
import shlex
import shutil
import signal
import sqlite3
import struct
import subprocess
import time
from collections import Counter
from contextlib import closing

import pytest
from conftest import ROOT, compile_plugin
from night import PATIENCE, UNLIKE_PROBES, Night, wait_for

FAULTY = "zoo.lone_key_dropped"


@pytest.fixture
def night(cli):
    with closing(Night(cli)) as night:
        yield night


def connect(cli):
    return closing(sqlite3.connect(cli.db, isolation_level=None, timeout=PATIENCE))


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file() and "-shm" not in path.name}


def in_namespace(*flags):
    if not shutil.which("unshare") or subprocess.run(["unshare", *flags, "true"], capture_output=True).returncode != 0:
        pytest.skip("needs unshare and user namespaces")
    return ["unshare", *flags]


def leave_in_log(cli, script):
    """Makes the files what a writer that was killed would leave: with its last transaction only in the log."""
    with connect(cli) as connection:
        connection.executescript(script)
        contents = files(cli.folder)
    for name, content in contents.items():
        (cli.folder / name).write_bytes(content)


@pytest.fixture(scope="session")
def network(tmp_path_factory):
    return str(compile_plugin(ROOT / "tests/kernels/network.c", tmp_path_factory.mktemp("preload") / "network.so"))


@pytest.mark.parametrize("place", ["local", "network"])
def test_runs_that_create_one_database_at_once_keep_each_others_findings(cli, night, unruly, network, place):
    if place == "network":
        cli.env["LD_PRELOAD"] = network
    kernels = [f"{unruly}:two_faults", FAULTY, f"{unruly}:crashes", *["cpu.math"] * 3]
    runs = [cli.start("fuzz", "-k", kernel, "--runs", 300, "--seed", 1, "--jobs", 1, "--json") for kernel in kernels]
    outputs = [run.communicate(timeout=PATIENCE) for run in runs]
    assert [run.returncode for run in runs] == [1, 1, 1, 0, 0, 0], outputs
    assert night.check_database(*["finished"] * 6) == 1800
    found = {finding["id"] for output, _ in outputs for finding in json.loads(output)["findings"]}
    assert {row["id"] for row in cli.sql("SELECT id FROM findings WHERE status = 'open'")} == found


def test_queries_and_a_second_run_work_while_one_writes(cli, night):
    night.start("-k", FAULTY, "--seed", 1, "--jobs", 1, "--no-corners")
    night.wait_for(lambda: night.saved() and cli.sql("SELECT id FROM findings"))
    cli.fuzz("cpu.math", runs=50)
    agree = "SELECT (SELECT count(*) FROM results) = (SELECT sum(cases) FROM totals) AS agree"
    assert "1" in cli("query", "--csv", agree).stdout
    assert sorted(run["status"] for run in cli.json("runs")) == ["finished", "running"]
    assert {row["id"] for row in night.stop(1)["findings"]} == {row["id"] for row in cli.sql("SELECT id FROM findings")}


@pytest.mark.parametrize("holder", ["writer", "reader on a network"])
def test_a_passing_lock_loses_nothing(cli, night, unruly, network, holder):
    if holder != "writer":
        cli.env["LD_PRELOAD"] = network
    night.start("-k", f"{unruly}:behaves", *UNLIKE_PROBES, "--jobs", 1)
    night.wait_for(night.saved)
    with connect(cli) as connection:
        connection.executescript("BEGIN IMMEDIATE" if holder == "writer" else "BEGIN; SELECT count(*) FROM _run")
        assert "waiting for the database" in night.process.stderr.readline()
        night.go_on()
    run = night.stop()
    assert night.check_database("interrupted") == run["cases"]
    assert night.unsaved_shapes() <= night.shapes_in_flight()


def check_reproducible(cli, run):
    """Without the database."""
    assert run["findings"]
    for finding in run["findings"]:
        again = cli.json(*shlex.split(finding["rerun"])[1:], "--db", "other.db", code=1)
        assert [row["case"] for row in again["findings"]] == [finding["case"]]


@pytest.mark.parametrize("end", ["patience", "signal"])
def test_a_lasting_lock_stops_the_run_with_its_findings(cli, night, end):
    cli.env["ATTNFUZZ_LOCK_WAIT"] = "1s" if end == "patience" else "1h"
    night.start("-k", FAULTY, "--seed", 1, "--jobs", 1, "--allow", "tf32")
    night.wait_for(lambda: night.saved() and cli.sql("SELECT id FROM findings WHERE needs != ''"))
    with connect(cli) as connection:
        connection.execute("BEGIN IMMEDIATE")
        run = night.finish(2) if end == "patience" else night.stop(2, signal.SIGTERM)
    assert "locked by another program; the latest results were not saved" in night.errors
    assert run["findings"][0]["rerun"].endswith("--allow tf32")
    night.check_database("interrupted")
    check_reproducible(cli, run)


def test_a_signal_ends_the_wait_for_a_lock_at_the_start(cli, night, unruly):
    cli.fuzz("cpu.math", runs=5)
    with connect(cli) as connection:
        connection.execute("BEGIN IMMEDIATE")
        night.start("-k", f"{unruly}:behaves", "--jobs", 1)
        night.wait_for(lambda: len(night.processes()) >= 3)
        assert night.stop(2) is None
    night.check_database("finished")


@pytest.mark.parametrize("limit", ["disk", "file size"])
def test_a_full_disk_stops_the_run_with_its_findings(cli, night, limit):
    if limit == "disk":
        # Another program takes all that is left, once the run has saved something.
        script = 'mkdir disk; mount -t tmpfs -o size=64m none disk; "$@" --db disk/attnfuzz.db & '
        script += 'until [ -n "$(find disk -name "*-wal" -size +400k)" ]; do sleep 0.01; done; '
        script += "cat /dev/zero >disk/.filler 2>/dev/null; wait $!; code=$?; cp disk/* .; exit $code"
        wrapper = [*in_namespace("-Urm"), "sh", "-c", script, "sh"]
    else:
        wrapper = ["prlimit", f"--fsize={1 << 20}"]
    night.start(
        "-k",
        FAULTY,
        "--only",
        "plain q_len<=8 kv_len<=130 head_dim<=8 batch=1 q_heads=1",
        "--seed",
        1,
        "--jobs",
        1,
        wrapper=wrapper,
    )
    run = night.finish(2)
    assert "full" in night.errors and "the latest results were not saved" in night.errors
    finding = run["findings"][0]
    # The save that fails may hold nothing but a finding, for which the job waits.
    assert night.check_database("interrupted" if "rerun" in finding else "failed") <= run["cases"]
    if "rerun" in finding:
        check_reproducible(cli, run)
    else:
        cli("repro", finding["id"], code=1)


@pytest.mark.parametrize("place", ["local", "network"])
def test_a_newer_version_that_is_only_in_the_log_is_refused_untouched(cli, network, place):
    cli.fuzz("cpu.math", runs=5)
    leave_in_log(cli, "PRAGMA user_version = 99")
    if place == "network":
        cli.env["LD_PRELOAD"] = network
    before = files(cli.folder)
    assert before["attnfuzz.db"][63] != 99
    for command in (["fuzz", "--runs", 5], ["runs"], ["query", "SELECT 1"]):
        assert "newer release" in cli.error(*command)
    assert files(cli.folder) == before


def test_a_database_that_was_moved_to_a_network_leaves_wal_mode(cli, night, network):
    cli.fuzz("cpu.math", runs=5)
    leave_in_log(cli, "UPDATE _run SET jobs = 77")
    cli.env["LD_PRELOAD"] = network
    cli.fuzz("cpu.math", runs=5)
    assert list(cli.folder.glob("attnfuzz.db-*")) == []
    assert cli.sql("PRAGMA journal_mode") == [{"journal_mode": "delete"}]
    assert cli.sql("SELECT max(jobs) AS jobs FROM runs") == [{"jobs": 77}]
    assert night.check_database("finished", "finished") == 10


@pytest.mark.parametrize(
    ("system", "mode"),
    [
        (0x18031977, "delete"),  # Weka
        (0xAAD7AAEA, "delete"),  # PanFS
        (0x5346414F, "delete"),  # AFS
        (0x01161970, "delete"),  # GFS2
        (0x7461636F, "delete"),  # OCFS2
        (0xBEEFDEAD, "delete"),  # StorNext
        (0x517B, "delete"),  # SMB
        (0xEF53, "wal"),  # ext4
        (0x794C7630, "wal"),  # overlay
    ],
)
def test_only_a_file_system_that_is_known_to_be_local_gets_a_log(cli, network, system, mode):
    cli.env.update(LD_PRELOAD=network, FILE_SYSTEM=hex(system))
    cli.fuzz("cpu.math", runs=1)
    assert cli.sql("PRAGMA journal_mode") == [{"journal_mode": mode}]


def test_no_checkpoint_runs_without_the_write_lock(cli):
    """Bytes 120 and 121 of the -shm file are the locks for writing and for a checkpoint. One process's adjoin."""
    search = ["fuzz", "-k", "cpu.flash", "--only", "q_len<=4 kv_len<=4", "--time", "1h", "-j", 1, "--max-db", "1MB"]
    runs, seen, layout = [cli.start(*search) for _ in range(2)], Counter(), "hhqqi4x"
    try:
        wait_for((cli.folder / "attnfuzz.db-shm").exists)
        deadline, was_held = time.monotonic() + PATIENCE, False
        with open(cli.folder / "attnfuzz.db-shm", "rb") as file:
            while sum(seen.values()) < 8 and time.monotonic() < deadline:
                asked = struct.pack(layout, fcntl.F_WRLCK, os.SEEK_SET, 121, 1, 0)
                kind, _, first, _, _ = struct.unpack(layout, fcntl.fcntl(file, fcntl.F_GETLK, asked))
                if kind != fcntl.F_UNLCK and (first != 120 or not was_held):
                    seen[first] += 1
                was_held = kind != fcntl.F_UNLCK
    finally:
        for run in runs:
            run.send_signal(signal.SIGINT)
            run.communicate()
    assert seen == {120: 8} and cli.sql("PRAGMA integrity_check") == [{"integrity_check": "ok"}]


def test_a_network_database_that_cannot_be_shared_is_refused_with_the_reason(cli, network):
    cli.fuzz("cpu.math", runs=5)
    cli.env.update(LD_PRELOAD=network, ATTNFUZZ_LOCK_WAIT="200ms")
    with connect(cli) as connection:
        connection.execute("SELECT * FROM runs").fetchall()
        assert "has it open in WAL mode" in cli.error("fuzz", "--runs", 5)
    cli.env["NO_LOCKS"] = "1"
    assert "without file locks" in cli.error("fuzz", "--runs", 5, "--db", "new.db")
    assert not (cli.folder / "new.db").exists()


@pytest.mark.parametrize("what", ["file", "folder", "folder with a log"])
def test_a_read_only_database_can_be_queried(cli, what):
    powerless = in_namespace("-U")  # Root too must then heed permissions.
    cli.fuzz("cpu.math", runs=5)
    if what == "folder with a log":
        leave_in_log(cli, "UPDATE _run SET jobs = 77")
    before = sorted(cli.folder.iterdir()), files(cli.folder)

    def run(*arguments):
        return subprocess.run([*powerless, cli.program, *arguments], cwd=cli.folder, capture_output=True, text=True)

    (cli.db if what == "file" else cli.folder).chmod(0o555)
    try:
        runs, refusal = run("runs", "--json"), run("fuzz", "--runs", "5")
    finally:
        cli.folder.chmod(0o755)
    assert runs.returncode == 0, runs.stderr
    assert [(row["cases"], row["jobs"]) for row in json.loads(runs.stdout)] == [(5, 77 if "log" in what else 1)]
    assert refusal.returncode == 2 and "read-only" in refusal.stderr
    assert (sorted(cli.folder.iterdir()), files(cli.folder)) == before
