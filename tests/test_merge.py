"""`merge`: all or nothing, and nothing twice."""

import json
import os
import shutil
import sqlite3
from contextlib import closing

import pytest
from night import wait_for

VIEWS = {
    "results": "run, sequence",
    "totals": "run, kernel",
    "runs": "run",
    "timings": "run, kernel, case_id, repetition",
}
FAULTY = "zoo.mask_drops_causal"


def rows(path, query):
    with closing(sqlite3.connect(path)) as connection:
        return connection.execute(query).fetchall()


def edit(path, script):
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(script)


def dump(path):
    with closing(sqlite3.connect(path)) as connection:
        return list(connection.iterdump())


def views(*paths):
    return {
        view: sorted((row for path in paths for row in rows(path, f"SELECT * FROM {view}")), key=repr) for view in VIEWS
    }


def search(cli, name, kernel="cpu.flash", *, seed=1, runs=200, code=0):
    cli.fuzz(kernel, "--db", name, "--only", "q_len<=64 kv_len<=200", runs=runs, seed=seed, code=code)
    return cli.folder / name


def start_search(cli, name):
    """A run that goes on until it is stopped, once it has logged results."""
    process = cli.start(
        "fuzz", "-k", "cpu.flash", "--only", "q_len<=8 kv_len<=8", "--time", "5m", "-j", 1, "--db", name
    )
    wait_for(lambda: logged(cli, name) > 0)
    return process


def logged(cli, name):
    done = cli("query", "--json", "--db", name, "SELECT coalesce(sum(cases), 0) AS n FROM runs", code=None)
    return json.loads(done.stdout)[0]["n"] if done.returncode == 0 else 0


def test_every_table_arrives_and_a_repeat_changes_nothing(cli):
    a, b = search(cli, "a.db"), search(cli, "b.db", "cpu.math", seed=2)
    case = cli.write("case.jsonl", '{"q_len": 3, "kv_len": 5, "head_dim": 8}\n')
    cli("replay", case, "-k", "cpu.flash", "--db", b)
    cli("drift", "--accept", "--db", b)
    edit(b, "INSERT INTO _timing SELECT entry, case_id, 0, 4, 1500, 90 FROM _pinned")
    assert rows(a, "SELECT * FROM _term") != rows(b, "SELECT * FROM _term")

    merged = cli.json("merge", a, b)
    assert (merged["new_runs"], merged["results"]) == (3, 401)
    assert views(cli.db) == views(a, b) and len(views(cli.db)["timings"]) == 1
    corpus = "SELECT kernel, line FROM _corpus ORDER BY id"
    assert rows(cli.db, corpus) == rows(a, corpus) + rows(b, corpus) != []
    marks = "SELECT r.id, time FROM _accepted JOIN _entry e ON e.id = entry JOIN _run r ON number = run"
    assert rows(cli.db, marks) == rows(b, marks) != []

    before = cli.db.read_bytes()
    assert "unchanged" in cli("merge", b, a, a).stdout
    assert cli.db.read_bytes() == before

    cli("replay", case, "-k", "cpu.flash")
    cli("drift", "--accept")
    assert not cli.json("merge", b)["changed"]  # The mark that was replaced stays away.


def test_equal_findings_are_joined_and_the_smaller_case_wins(cli):
    small = search(cli, "small.db", FAULTY, code=1)
    large = shutil.copy(small, cli.folder / "large.db")
    edit(large, "UPDATE _run SET id = 'f00000000000'; UPDATE _finding SET body = json_set(body, '$.case.batch', 7)")
    expected = rows(small, "SELECT id, 2 * count, case_line FROM findings")
    for name, sources in {"x.db": (small, large), "y.db": (large, small)}.items():
        cli("merge", *sources, "--db", name)
        cli("merge", *sources, "--db", name)
        assert rows(cli.folder / name, "SELECT id, count, case_line FROM findings") == expected
    cli("repro", expected[0][0], "--db", "y.db", code=1)


def test_the_latest_evidence_says_whether_a_finding_is_fixed(cli):
    seen = search(cli, "seen.db", FAULTY, code=1)
    fixed = shutil.copy(seen, cli.folder / "fixed.db")
    search(cli, "fixed.db", runs=10)
    edit(fixed, "UPDATE _finding SET fixed_in = 2")
    again = search(cli, "again.db", FAULTY, code=1)
    orders = [(seen, fixed), (fixed, seen), (seen, fixed, again), (again, fixed, seen), (fixed, again, fixed)]
    for number, order in enumerate(orders):
        for source in order:
            cli("merge", source, "--db", f"{number}.db")
        expected = "open" if again in order else "fixed"
        assert rows(cli.folder / f"{number}.db", "SELECT DISTINCT status FROM findings") == [(expected,)]


def test_snapshots_of_a_live_run_add_only_what_is_new(cli):
    process = start_search(cli, "live.db")
    try:
        cli("merge", "live.db", "--db", "early.db")
        early = cli.json("merge", "early.db")["results"]
        assert cli.sql("SELECT status, cases FROM runs") == [{"status": "interrupted", "cases": early}]
        wait_for(lambda: logged(cli, "live.db") > early)
    finally:
        process.terminate()
        process.communicate()
    live = cli.folder / "live.db"
    edit(live, "UPDATE _run SET status = 'finished'")
    cli("prune", "--older-than", 0)
    later = cli.json("merge", live)
    assert (later["updated_runs"], later["results"]) == (1, logged(cli, live) - early)
    assert views(cli.db)["runs"] == views(live)["runs"] and views(cli.db)["totals"] == views(live)["totals"]
    assert cli.sql("SELECT min(sequence) >= ? AS new FROM results WHERE verdict = 'pass'", early) == [{"new": 1}]
    assert not cli.json("merge", "early.db", live)["changed"]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), "there is no database"),
        (lambda path: path.write_bytes(b""), "is empty"),
        (lambda path: path.write_text("notes"), "is not an attnfuzz database"),
        (lambda path: edit(path, "PRAGMA user_version = 99"), "newer release"),
        (lambda path: os.truncate(path, path.stat().st_size // 2), "malformed"),
        (lambda path: edit(path, "DELETE FROM _term"), "damaged"),
    ],
)
def test_one_bad_source_is_named_and_nothing_is_merged(cli, damage, message):
    search(cli, cli.db.name, runs=5)
    before = dump(cli.db)
    good, bad = search(cli, "good.db", runs=5), search(cli, "bad.db", runs=50)
    damage(bad)
    error = cli.error("merge", good, bad)
    assert message in error and "bad.db" in error
    assert dump(cli.db) == before


def test_the_target_is_no_source_and_a_read_only_file_is_left_alone(cli):
    search(cli, cli.db.name, runs=5)
    (cli.folder / "link.db").symlink_to(cli.db)
    assert "link.db is the target itself" in cli.error("merge", "link.db")
    (cli.folder / "ro").mkdir()
    source = search(cli, "ro/a ?b%20#.db", runs=7)
    source.chmod(0o444)
    source.parent.chmod(0o555)
    done = cli("merge", cli.db, source)
    assert "7 results" in done.stdout and "which is the target" in done.stderr
    assert list(source.parent.iterdir()) == [source]


def test_a_thousand_sources_arrive_whole_or_not_at_all(cli):
    first = search(cli, "first.db", runs=60)
    edit(first, "DELETE FROM _corpus; UPDATE _run SET id = 'f00000000000'; VACUUM")
    image = first.read_bytes()
    names = [cli.folder / f"{n}.db" for n in range(1000)]
    for n, name in enumerate(names):
        name.write_bytes(image.replace(b"f00000000000", b"f%011d" % n))
    search(cli, cli.db.name, runs=5)
    log = cli.folder / "attnfuzz.db-wal"
    process = cli.start("merge", *names)
    wait_for(lambda: process.poll() is not None or (log.exists() and log.stat().st_size > 0))
    process.kill()
    process.communicate()
    count = "SELECT (SELECT count(*) FROM runs), count(*) FROM results"
    assert rows(cli.db, count) in ([(1, 5)], [(1001, 60005)])
    cli("merge", *names)
    assert rows(cli.db, count) == [(1001, 60005)] and rows(cli.db, "PRAGMA integrity_check") == [("ok",)]
    for name in names:
        name.unlink()
