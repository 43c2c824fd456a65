"""`prune` drops old passing fuzz results, and nothing else."""

import shutil

from test_merge import FAULTY, dump, edit, logged, rows, search, start_search, views, wait_for

AGE = "UPDATE _run SET started = started - 8 * 86400, updated = updated - 8 * 86400"
DOOMED = "source = 'fuzzed' AND verdict = 'pass'"


def test_only_old_passing_fuzz_results_go(cli):
    search(cli, cli.db.name, FAULTY, runs=600, code=1)
    case = cli.write("case.jsonl", '{"q_len": 3, "kv_len": 5, "head_dim": 8}\n')
    for _ in range(2):
        cli("replay", case, "-k", "cpu.flash")
    edit(cli.db, AGE)
    search(cli, cli.db.name, runs=50)
    old = f"{DOOMED} AND kernel = '{FAULTY}'"
    doomed, kept = (rows(cli.db, f"SELECT * FROM results WHERE {test} ({old})") for test in ("", "NOT"))
    before, summaries, findings = dump(cli.db), views(cli.db), cli.json("findings")
    whole = shutil.copy(cli.db, cli.folder / "whole.db")

    assert cli.json("prune", "--older-than", "9d")["results"] == 0
    assert cli.json("prune", "--dry-run")["results"] == len(doomed) > 0
    assert dump(cli.db) == before
    assert f"dropped {len(doomed)} passing fuzz results of 1 run older than 7d" in cli("prune").stdout
    assert not cli.json("merge", whole)["changed"]
    assert rows(cli.db, "SELECT * FROM results") == kept
    assert {**views(cli.db), "results": []} == {**summaries, "results": []}
    assert cli.json("findings") == findings
    assert "no passing fuzz results" in cli("prune").stdout

    cli("prune", "--older-than", 0)
    cli("drift", code=0)
    cli("report")
    assert len(cli.json("runs")) == 4
    cli("repro", findings["findings"][0]["id"], code=1)


def test_the_file_shrinks_beside_a_live_run_that_loses_nothing(cli):
    search(cli, cli.db.name, runs=100)
    edit(
        cli.db,
        """CREATE TEMP TABLE copy AS SELECT * FROM _fuzzed WHERE verdict = 0;"""
        + "".join(
            f"UPDATE copy SET key = key + {100 << n}; INSERT INTO _fuzzed SELECT * FROM copy;"
            "DELETE FROM copy; INSERT INTO copy SELECT * FROM _fuzzed WHERE verdict = 0;"
            for n in range(10)
        ),
    )
    size = cli.db.stat().st_size
    process = start_search(cli, cli.db.name)
    try:
        wait_for(lambda: logged(cli, cli.db.name) > 100)
        pruned = cli.json("prune", "--older-than", 0)
    finally:
        process.terminate()
        process.communicate()
    assert process.returncode == 2
    _, live = cli.sql("SELECT run, cases FROM runs ORDER BY started")
    assert pruned["live"] == [live["run"]] and pruned["results"] > 50_000
    assert cli.sql("SELECT count(*) AS cases, run FROM results WHERE run = ?", live["run"]) == [live]
    assert cli.db.stat().st_size < size / 4 + 400 * live["cases"]
    assert rows(cli.db, "PRAGMA integrity_check") == [("ok",)] and rows(cli.db, "PRAGMA auto_vacuum") == [(2,)]


def test_bad_input(cli):
    assert "there is no database" in cli.error("prune")
    assert "--older-than" in cli.error("prune", "--older-than", "soon")
