"""A search that outgrows its disk or --max-db, and `prune` on a disk that is full."""

import json
import os
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
from conftest import ROOT, compile_plugin
from night import wait_for
from test_merge import edit, rows, views
from test_survival_database import FAULTY, in_namespace, leave_in_log, network  # noqa: F401 (a fixture)

TINY = ["--only", "plain q_len<=4 kv_len<=130 head_dim<=4 batch=1 q_heads=1"]
RESULT_BYTES = 100  # At least.


class Disk:
    """A small file system, which this process reaches through the one that holds its namespace."""

    def __init__(self, cli, size):
        (cli.folder / "disk").mkdir()
        script = f"mount -t tmpfs -o size={size} none disk && touch mounted && exec sleep 3600"
        self.holder = subprocess.Popen([*in_namespace("-Urm"), "sh", "-c", script], cwd=cli.folder)
        wait_for((cli.folder / "mounted").exists)
        self.path = Path(f"/proc/{self.holder.pid}/cwd/disk")
        enter = ["nsenter", f"--target={self.holder.pid}", "--user", "--mount", "--preserve-credentials", "--wd"]
        command = shlex.join([*enter, str(cli.program)])
        cli.program = cli.write("inside", f'#!/bin/sh\nexec {command} "$@" --db disk/attnfuzz.db\n')
        cli.program.chmod(0o755)
        cli.env["TMPDIR"] = str(cli.folder)
        self.cli = cli

    def fill(self):
        with pytest.raises(OSError, match="No space left"), open(self.path / "filler", "ab", buffering=0) as file:
            while True:
                file.write(bytes(4096))

    def copy_out(self):
        """To where `cli.sql` reads."""
        for file in self.cli.folder.glob("attnfuzz.db*"):
            file.unlink()
        for file in self.path.glob("attnfuzz.db*"):
            shutil.copy(file, self.cli.folder)


@pytest.fixture
def disk(cli):
    disks = []
    yield lambda size: disks.append(Disk(cli, size)) or disks[-1]
    for made in disks:
        made.holder.kill()
        made.holder.wait()


@pytest.mark.slow
def test_past_max_db_it_keeps_the_totals_the_failures_the_worst_and_an_even_sample(cli):
    search = ["fuzz", "-k", FAULTY, "-k", "cpu.flash", *TINY, "--runs", 20_000, "--seed", 1, "-j", 1, "--json"]
    whole = cli.start(*search, "--db", "whole.db")
    done = cli(*search, "--max-db", "600 KB", code=1)
    run, unlimited = json.loads(done.stdout), json.loads(whole.communicate()[0])
    one_in = run["one_in"]
    assert (unlimited["one_in"], run["failures_one_in"]) == (1, 1) and "sample" not in unlimited["text"].split("\n")[-2]
    assert done.stderr.count("keeps only a sample") == 1 and f"keeps 1 in {one_in} of" in run["text"]
    assert 200_000 < cli.db.stat().st_size <= 600_000 and run["findings"] == unlimited["findings"]

    def same(query):
        assert rows(cli.db, query) == rows(cli.folder / "whole.db", query) != []

    same("SELECT kernel, cases, passed, undecided, refused, failed, max_ratio FROM totals ORDER BY 1")
    same("SELECT sequence, case_line, ratio FROM results WHERE verdict NOT IN ('pass', 'undecided') ORDER BY 1")
    same("SELECT ratio FROM results WHERE verdict = 'pass' AND kernel = 'cpu.flash' ORDER BY 1 DESC LIMIT 100")
    same(f"SELECT key, entry, case_id, ratio FROM _fuzzed WHERE case_id % {one_in} = 0")
    others = f"SELECT count(*) FROM _fuzzed WHERE case_id % {one_in} != 0 AND verdict <= 2"
    assert 100 <= rows(cli.db, others)[0][0] < 500  # Those that were once among the worst.
    assert rows(cli.db, "SELECT DISTINCT json_extract(covered, '$.one_in') FROM totals") == [(one_in,)]

    cli("merge", cli.db, "--db", "merged.db")
    assert views(cli.folder / "merged.db") == views(cli.db)
    cli("report")


def test_a_database_that_is_at_its_limit_keeps_its_earlier_runs_and_hardly_grows(cli):
    cli.fuzz("cpu.flash", *TINY, runs=6000)
    before, size = views(cli.db), cli.db.stat().st_size
    run = cli.fuzz("cpu.flash", *TINY, "--max-db", "200KB", runs=6000, seed=2)
    assert run["cases"] == 6000 and run["one_in"] >= 8 and cli.db.stat().st_size < size + 150_000
    assert set(before["results"]) < set(views(cli.db)["results"])


def test_a_size_must_have_a_unit(cli):
    assert "--max-db takes a size such as 500MB" in cli.error("fuzz", "--max-db", "500")
    assert not cli.db.exists()


@pytest.mark.parametrize(
    ("size", "limit"),
    [(1_000_000, ["--runs", 55_000]), pytest.param(8_000_000, ["--time", "90s"], marks=pytest.mark.slow)],
)
def test_a_search_of_ten_times_its_disk_runs_to_its_end(cli, disk, size, limit):
    small = disk(size)
    run = cli.json("fuzz", "-k", FAULTY, "-k", "cpu.flash", *TINY, *limit, "--seed", 1, "-j", 2, code=1)
    assert run["cases"] * RESULT_BYTES > 10 * size and run["error"] is None and run["one_in"] > 1
    assert limit[0] == "--runs" or run["seconds"] >= 90
    small.copy_out()
    assert cli.db.stat().st_size < 0.7 * size and rows(cli.db, "PRAGMA integrity_check") == [("ok",)]
    assert rows(cli.db, "SELECT status, cases FROM runs") == [("finished", run["cases"])]
    totals = [(kernel["kernel"], kernel["passed"], kernel["failed"]) for kernel in run["kernels"]]
    assert sorted(rows(cli.db, "SELECT kernel, passed, failed FROM totals")) == sorted(totals)
    findings = {(finding["id"], finding["count"]) for finding in run["findings"]}
    assert set(rows(cli.db, "SELECT id, count FROM findings")) == findings != set()
    quarters = f"SELECT count(*) FROM results WHERE verdict = 'pass' GROUP BY 4 * sequence / {run['cases']}"
    counts = [count for (count,) in rows(cli.db, quarters)]
    assert len(counts) == 4 and max(counts) < 2.5 * min(counts)


def test_a_search_makes_way_when_others_fill_the_disk(cli, disk, unruly):
    small = disk("32m")
    process = cli.start("fuzz", "-k", f"{unruly}:waits", *TINY, "--runs", 25_000, "-j", 1, "--timeout", "5m", "--json")
    wait_for((cli.folder / "waiting").exists)  # The run has seen the empty disk, and has logged no result.
    (small.path / "filler").write_bytes(bytes(27_500_000))
    (cli.folder / "go").touch()
    run = json.loads(process.communicate()[0])
    assert process.returncode == 0 and "what is left of the disk" in run["text"] and run["cases"] == 25_000


@pytest.fixture(params=["closed", "with a log that the file has no room for", "on a network"])
def full_disk(request, cli, disk, network):  # noqa: F811
    """The disk, and the results that pruning must keep."""
    cli.env["LD_PRELOAD"] = network if request.param == "on a network" else ""
    cli.fuzz(FAULTY, *TINY, runs=500, code=1)
    script = "CREATE TEMP TABLE copy AS SELECT * FROM _fuzzed WHERE verdict = 0;" + "".join(
        f"UPDATE copy SET key = key + {512 << n}; INSERT INTO _fuzzed SELECT * FROM copy;"
        "DELETE FROM copy; INSERT INTO copy SELECT * FROM _fuzzed WHERE verdict = 0;"
        for n in range(6)
    )
    if "log" in request.param:
        leave_in_log(cli, script)
    else:
        edit(cli.db, script)
    files = {file.name: file.read_bytes() for file in cli.folder.glob("attnfuzz.db*") if "-shm" not in file.name}
    kept = rows(cli.db, "SELECT * FROM results WHERE verdict != 'pass'")
    full = disk(sum(map(len, files.values())) + 100_000)
    for name, content in files.items():
        (full.path / name).write_bytes(content)
    full.fill()
    return full, kept


def check_pruned(cli, full, kept):
    assert sorted(file.name for file in full.path.iterdir()) == ["attnfuzz.db", "filler"]
    assert list(cli.folder.glob("attnfuzz-log-*")) == []
    full.copy_out()
    assert rows(cli.db, "SELECT * FROM results") == kept and rows(cli.db, "PRAGMA integrity_check") == [("ok",)]
    assert cli.db.stat().st_size < 500_000


def test_prune_works_on_a_full_disk(cli, full_disk):
    full, kept = full_disk
    assert "`attnfuzz prune`" in cli.error("fuzz", "--runs", 5)
    expected = cli.json("prune", "--older-than", 0, "--dry-run")["results"]
    full.fill()
    assert cli.json("prune", "--older-than", 0)["results"] == expected > 10_000
    check_pruned(cli, full, kept)


@pytest.mark.parametrize(
    "writes", [[3, 20], pytest.param(range(1, 10**4, 3), marks=pytest.mark.slow)], ids=["few", "many"]
)
def test_a_kill_while_pruning_a_full_disk_loses_nothing(cli, full_disk, writes):
    killer = compile_plugin(ROOT / "tests/kernels/killed_at_write.c", cli.folder / "killer.so")
    (full, kept), preload = full_disk, cli.env["LD_PRELOAD"]
    night = {file: file.read_bytes() for file in full.path.iterdir()}
    for count in writes:
        for file in full.path.iterdir():
            file.unlink()
        for file, content in night.items():
            file.write_bytes(content)
        cli.env.update(LD_PRELOAD=f"{killer} {preload}", KILLED_AT_WRITE=str(count))
        if cli("prune", "--older-than", 0, code=None).returncode != -9:
            assert count > 20
            break
        cli.env["LD_PRELOAD"] = preload
        if any(file.is_symlink() for file in full.path.iterdir()):
            assert "`attnfuzz prune` finishes it" in cli.error("runs")
        cli("prune", "--older-than", 0)
        check_pruned(cli, full, kept)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["ext4", "xfs"])
def test_prune_works_on_a_real_disk_that_takes_not_even_an_empty_file(cli, kind):
    if os.geteuid() != 0 or not shutil.which(f"mkfs.{kind}") or not os.path.exists("/dev/loop-control"):
        pytest.skip(f"needs root, loop devices and mkfs.{kind}")
    cli.fuzz("cpu.flash", *TINY, runs=100_000)
    kept = rows(cli.db, "SELECT * FROM results WHERE verdict != 'pass'")
    script = f"""set -e
        truncate -s 320M image; mkfs.{kind} -q image; mkdir disk; mount -o loop image disk; mv attnfuzz.db disk
        ! cat /dev/zero >disk/filler
        for n in $(seq 5000); do head -c 1024 /dev/zero >disk/$n || touch disk/$n || break; done
        "$0" prune --older-than 0 --db disk/attnfuzz.db; cp disk/attnfuzz.db* ."""
    subprocess.run(["unshare", "-m", "sh", "-c", script, cli.program], cwd=cli.folder, check=True)
    (cli.folder / "image").unlink()
    assert rows(cli.db, "SELECT * FROM results") == kept and rows(cli.db, "PRAGMA integrity_check") == [("ok",)]


def test_prune_to_a_size_drops_the_oldest_runs_whole(cli):
    for seed in range(3):
        cli.fuzz(FAULTY, *TINY, runs=2500, seed=seed, code=1)
    before = views(cli.db)
    limit = cli.db.stat().st_size * 55 // 100
    assert cli.json("prune", "--max-db", limit, "--dry-run")["results"] == 5000
    assert "dropped 5,000 fuzz results of 2 runs" in cli("prune", "--max-db", limit).stdout
    assert rows(cli.db, "SELECT r.seed, count(*) FROM results JOIN runs r USING (run) GROUP BY 1") == [(2, 2500)]
    assert cli.db.stat().st_size <= limit and {**views(cli.db), "results": []} == {**before, "results": []}


@pytest.mark.slow
@pytest.mark.parametrize("example", ["github-actions.yml", "attnfuzz-nightly.service"])
def test_the_nights_of_an_example_stay_within_its_limits(cli, example):
    """With its own commands, at a thousandth or less of their sizes."""
    scaled = {"200MB": 600_000, "2GB": 2_000_000, "20GB": 2_000_000, "30GB": 3_000_000}
    lines = [line.partition("attnfuzz ")[2] for line in (ROOT / "examples/ci" / example).read_text().splitlines()]
    (fuzz,), (prune,) = ([line.split() for line in lines if line.startswith(name)] for name in ("fuzz ", "prune "))
    limit = scaled[fuzz[fuzz.index("--max-db") + 1]]
    for seed in range(12):
        run = cli.fuzz(FAULTY, *TINY, "--max-db", limit, runs=40_000, seed=seed, code=1)
        assert cli.db.stat().st_size <= limit
        assert cli.sql("SELECT count(*) AS n FROM results WHERE run = ?", run["run"])[0]["n"] > 2000
        cli(*(scaled.get(word, word) for word in prune))
        assert cli.db.stat().st_size <= scaled[prune[-1]]
