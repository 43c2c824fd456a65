"""A database of release 1.0 opens whole, whether or not it can be upgraded."""

import json
import shutil
import sqlite3
import subprocess
import time
from contextlib import closing

import pytest
from conftest import ROOT, compile_plugin
from test_survival_database import in_namespace

RELEASE = ROOT / "tests/fixtures/released/1.0"
VIEWS = json.loads((RELEASE / "stored.json").read_text())["views"]
TINY = ["replay", '{"kv_len":3,"head_dim":8}', "-k", "cpu.flash", "--commit", "new"]


@pytest.fixture(autouse=True)
def released(cli):
    shutil.copy(RELEASE / "attnfuzz.db", cli.db)


def execute(cli, sql, *values):
    with closing(sqlite3.connect(cli.db)) as connection, connection:
        return connection.execute(sql, values).fetchall()


def assert_whole(query):
    for view in ("results", "runs", "timings", "findings"):
        today = query(f"SELECT {', '.join(VIEWS[view][0])} FROM {view}")
        assert [row for row in VIEWS[view] if row not in today] == []


def test_adding_a_run_upgrades_it_and_rewrites_no_result(cli):
    pages = "SELECT pageno, payload, ncell FROM dbstat WHERE name = '_fuzzed'"
    before = execute(cli, pages)
    cli(*TINY)
    assert execute(cli, "PRAGMA user_version") == [(5,)] and execute(cli, pages) == before
    assert_whole(cli.sql)
    assert cli.sql("SELECT DISTINCT lse_ratio FROM results WHERE commit_id != 'new'") == [{"lse_ratio": None}]
    (new,) = cli.sql("SELECT * FROM results WHERE commit_id = 'new'")
    assert 0 < new["lse_ratio"] != new["out_ratio"] and new["ratio"] == max(new["lse_ratio"], new["out_ratio"])


@pytest.mark.parametrize("read_only", [False, True], ids=["writable", "read-only"])
def test_reading_and_merging_leave_it_as_it_is(cli, read_only):
    prefix = in_namespace("-U") if read_only else []  # Root too must then heed permissions.
    cli.db.chmod(0o444 if read_only else 0o644)

    def run(*arguments):
        return json.loads(subprocess.check_output([*prefix, cli.program, *arguments, "--json"], cwd=cli.folder))

    assert_whole(lambda sql: run("query", sql))
    assert run("query", "SELECT DISTINCT row_ratio, lse_rms FROM results") == [{"row_ratio": None, "lse_rms": None}]
    assert len(run("findings")["findings"]) == 2 and run("report", "-o", "report.html")
    assert run("merge", cli.db, "--db", "new.db")["results"] == len(VIEWS["results"])
    assert_whole(lambda sql: run("query", sql, "--db", "new.db"))
    assert cli.db.read_bytes() == (RELEASE / "attnfuzz.db").read_bytes()


def test_it_can_be_pruned_without_an_upgrade(cli):
    assert cli.json("prune", "--older-than", 0)["results"] > 0
    assert execute(cli, "PRAGMA user_version") == [(1,)]


@pytest.mark.parametrize("journal", ["wal", pytest.param("delete", marks=pytest.mark.slow)])
def test_a_kill_at_any_write_of_the_upgrade_loses_nothing(cli, journal):
    killer = compile_plugin(ROOT / "tests/kernels/killed_at_write.c", cli.folder / "killer.so")
    shutil.copy(cli.db, cli.folder / "same.db")
    versions = []
    for write in range(1, 200):
        for file in cli.folder.glob("attnfuzz.db*"):
            file.unlink()
        shutil.copy(RELEASE / "attnfuzz.db", cli.db)
        execute(cli, f"PRAGMA journal_mode = {journal}")
        environment = {**cli.env, "LD_PRELOAD": str(killer), "KILLED_AT_WRITE": str(write)}
        done = subprocess.run([cli.program, "merge", "same.db"], cwd=cli.folder, env=environment, capture_output=True)
        assert_whole(lambda sql: cli.json("query", sql))
        versions += execute(cli, "PRAGMA user_version")[0]
        cli("merge", "same.db")
        assert_whole(cli.sql)
        if done.returncode != -9:
            break
    assert done.returncode == 0 and versions == sorted(versions) and set(versions) == {1, 5}


def test_it_is_not_upgraded_under_a_run_of_the_older_release(cli):
    running = "UPDATE _run SET status = 'running', host = 'elsewhere', updated = ? WHERE number = 1"
    execute(cli, running, time.time() + 600)
    assert "a run of an older release is writing to it" in cli.error(*TINY)
    assert execute(cli, "PRAGMA user_version") == [(1,)]
    execute(cli, running, time.time() - 600)  # It has died.
    cli(*TINY)
