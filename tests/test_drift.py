"""`drift`, on builds of tests/kernels/drifting.c. Timings here are made up; scripts/bench-drift measures real ones."""

import random
import shutil
import sqlite3
from contextlib import closing

import numpy as np
import pytest
from conftest import ROOT, Cli, compile_plugin

KERNEL = "./drifting.so"
LONG_BF16 = "dtype=bf16 kv_len=1025.."
BUILDS = {"plain": "-DTILE=64", "loss": "-DLOSS", "fault": "-DFAULT", "truncate": "-DTRUNCATE", "tile": "-DTILE=256"}


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """A repository with a tagged commit for each build, and a database in which the first was replayed last."""
    cli = Cli(tmp_path_factory.mktemp("history"))
    cli.git("init", "-q")
    for name in BUILDS:
        cli.git("commit", "-q", "--allow-empty", "-m", name)
        cli.git("tag", name)
    for name, flag in reversed(BUILDS.items()):
        cli.git("checkout", "-q", name)
        compile_plugin(ROOT / "tests/kernels/drifting.c", cli.folder / KERNEL, flag)
        cli("replay", "-k", KERNEL, code=1 if name == "fault" else 0)
    cli.git("checkout", "-q", "tile")
    edit(cli, "UPDATE _pinned SET ns = 1000")
    return cli


@pytest.fixture
def history(recorded, cli):
    shutil.copy(recorded.db, cli.db)
    shutil.copy(recorded.folder / KERNEL, cli.folder)
    return cli


@pytest.fixture
def single(history):
    """The run of the plain build alone, as version 1.0."""
    edit(history, "DELETE FROM _entry WHERE subject != 'plain'")
    edit(history, "UPDATE _entry SET commit_id = '1.0', repo = ''")
    return history


def edit(cli, statement, *values):
    with closing(sqlite3.connect(cli.db)) as connection, connection:
        return connection.execute(statement, values).lastrowid


def add_run(cli, commit, rms="rms", ns="ns", where="1", command="replay", status="finished", machine=None):
    """A copy of the plain build's run. `rms`, `ns` and `where` are SQL over its results and their cases."""
    run = edit(
        cli,
        """INSERT INTO _run SELECT NULL, 'f' || lower(hex(randomblob(5))), ?, started + 1, updated + 1, ?, seed, jobs,
           host, process, coalesce(?, (SELECT machine FROM _run WHERE number = 5)), version
           FROM _run ORDER BY started DESC LIMIT 1""",
        *(command, status, machine),
    )
    copy = "SELECT NULL, ?, kernel, ?, '', '', device, threads, allow, versions, settings, covered, 0 FROM _entry"
    entry = edit(cli, f"INSERT INTO _entry {copy} WHERE id = 5", run, commit)
    edit(
        cli,
        f"""INSERT INTO _pinned (entry, sequence, case_id, file, verdict, ratio, rms, bias, max_error, lse_error,
            output_hash, ns, sampled)
            SELECT ?, sequence, case_id, file, verdict, ratio, {rms}, bias, max_error, lse_error,
            output_hash + ({rms} != rms) * ?, {ns}, sampled
            FROM _pinned JOIN _case ON id = case_id WHERE entry = 5 AND {where}""",
        *(entry, entry),
    )
    return entry


def add_bench(cli, commit, kernel_pace=1.0, machine_pace=1.0, **options):
    entry = add_run(cli, commit, where="sequence % 40 = 0", command="bench", **options)
    noise = random.Random(entry)
    for case in cli.sql("SELECT case_id FROM _pinned WHERE entry = ?", entry):
        for repetition in range(10):
            times = [1e5 * machine_pace * pace * noise.lognormvariate(0, 0.03) for pace in (kernel_pace, 1)]
            edit(cli, "INSERT INTO _timing VALUES (?, ?, ?, 1, ?, ?)", entry, case["case_id"], repetition, *times)
    return entry


def found(report):
    return [(change["metric"], change["slice"]) for change in report["changes"]]


def compared(report):
    return [(step["since"], step["old"]["commit_id"], step["new"]["commit_id"]) for step in report["comparisons"]]


def test_names_the_slice_of_a_small_loss(history):
    report = history.json("drift", "plain", "loss", "--threshold", "2%", code=1)
    assert found(report) == [("rms", LONG_BF16)]
    (change,) = report["changes"]
    assert 1 < change["interval"][0] < change["factor"] < change["interval"][1] < 1.05
    assert change["factor"] == pytest.approx(1.03, abs=0.005)
    assert history.json("repro", change["case_id"], "-k", KERNEL, "--only", change["slice"])["cases"] == 1


def test_reports_without_failing_below_the_threshold_or_for_the_better(history):
    assert "worse   rms +" in history("drift", "HEAD~4", "HEAD~3").stdout
    (change,) = history.json("drift", "loss", "plain", "--threshold", "0%")["changes"]
    assert not change["worse"] and change["factor"] < 1


def test_a_new_fault_fails_at_any_threshold(history):
    change = history.json("drift", "plain", "fault", "--threshold", "1e9%", code=1)["changes"][0]
    assert (change["metric"], change["from"], change["to"]) == ("verdict", "pass", "over-budget")
    assert change["slice"].startswith("dtype=f32 kv_len=2049..")
    history("drift", "fault", "plain")


def test_truncation_shows_as_bias(history):
    assert ("bias", "dtype=bf16") in found(history.json("drift", "plain", "truncate", code=1))


def test_other_tiles_raise_no_alert_and_within_one_commit_no_change(history):
    history("drift", "plain", "tile", "--threshold", "2%")
    edit(history, "UPDATE _entry SET commit_id = 'same' WHERE subject IN ('plain', 'tile')")
    report = history.json("drift", "same", "same")
    assert found(report) == [] and "other bits" in report["comparisons"][0]["notes"][0]


def test_the_latest_run_is_the_new_one_and_the_earliest_goes_by_ancestry(history, recorded):
    plain, loss, truncate = recorded.git("rev-parse", "plain", "loss", "truncate").split()
    assert compared(history.json("drift")) == [("previous", loss, plain)]
    add_run(history, truncate + "-dirty")
    add_run(history, truncate)
    assert compared(history.json("drift")) == [
        ("previous", truncate + "-dirty", truncate),
        ("earliest", plain, truncate),
    ]
    assert compared(history.json("drift", plain[:12], loss[:12])) == [("given", plain, loss)]


def test_the_earliest_package_goes_by_version(single):
    edit(single, "UPDATE _entry SET commit_id = '1.10.0+cpu'")
    for version in ("1.9.1", "1.10.0rc1", "1.9.2"):
        add_run(single, version)
    assert compared(single.json("drift")) == [("previous", "1.10.0rc1", "1.9.2"), ("earliest", "1.9.1", "1.9.2")]


def test_side_runs_displace_nothing(single):
    add_run(single, "1.1", rms="rms * 1.1")
    add_run(single, "1.2", command="repro", where="sequence = 0")
    add_run(single, "1.3", command="bisect")
    edit(single, "UPDATE _entry SET covered = '{}' WHERE id = ?", add_run(single, "1.5", command="fuzz", where="0"))
    add_bench(single, "1.6")
    add_bench(single, "1.7")
    assert compared(single.json("drift", code=1)) == [("previous", "1.0", "1.1"), ("previous", "1.6", "1.7")]


def test_separate_changes_stay_separate(single):
    add_run(single, "1.1", rms="rms * iif(dtype = 0, 0.8, iif(kv_len > 1024, 1.1, 1))")
    assert found(single.json("drift", code=1)) == [("rms", "dtype=f32"), ("rms", LONG_BF16)]


def test_an_average_hides_neither_a_part_nor_one_case(single):
    add_run(single, "1.1", rms="rms * iif(dtype = 2 AND kv_len > 1024, 1.09, 1.03)")
    assert ("rms", LONG_BF16) in found(single.json("drift", code=1))
    add_run(single, "1.2", rms="rms * iif(sequence = 7, 10, 1)")
    (change,) = single.json("drift", "1.0", "1.2", code=1)["changes"]
    assert (change["cases"], change["factor"]) == (1, pytest.approx(10))


def test_small_steps_add_up_until_accepted(single):
    for step in range(1, 11):
        add_run(single, f"1.{step}", rms=f"rms * {1.01**step}")
    changes = single.json("drift", code=1)["changes"]
    assert [(c["since"], round(c["factor"], 2)) for c in changes] == [("previous", 1.01), ("earliest", 1.1)]
    single("drift", "--accept")
    single("drift", "--threshold", "0.1%")
    add_run(single, "1.11", rms="rms * 1.14")
    add_run(single, "1.12", rms="rms * 1.18")
    assert compared(single.json("drift", code=1))[1] == ("accepted", "1.10", "1.12")


def test_a_baseline_serves_a_fresh_database(single):
    assert "--accept" in single.error("drift", "--baseline", "mark")
    single("drift", "--accept", "--baseline", "mark")
    text = (single.folder / "mark").read_text()
    assert text.startswith("attnfuzz-baseline 1\n")
    assert found(single.json("drift", "--baseline", "mark")) == []
    add_run(single, "1.1", rms="rms * iif(dtype = 2, 1.1, 1)")
    edit(single, "DELETE FROM _entry WHERE commit_id = '1.0'")
    assert found(single.json("drift", "--baseline", "mark", code=1)) == [("rms", "dtype=bf16")]

    cut = "".join(text.splitlines(keepends=True)[:9])
    for bad in (
        "",
        "notes\n",
        cut,
        text.replace("baseline 1", "baseline 3"),
        text.replace(" pass ", " x "),
        text + "{",
    ):
        path = single.write("bad", bad)
        assert "attnfuzz drift --accept" in single.error("drift", "--baseline", "bad", "--accept")
        assert path.read_text() == bad


def test_calibration_tells_a_slow_kernel_from_a_slow_machine(single):
    add_bench(single, "1.1")
    add_bench(single, "1.2", machine_pace=1.3)
    assert found(single.json("drift")) == []
    single("drift", "--accept", "--baseline", "mark")
    add_bench(single, "1.3", kernel_pace=1.2, machine_pace=1.4)
    (change,) = single.json("drift", "--baseline", "mark", code=1)["changes"]
    assert (change["metric"], change["slice"], change["factor"]) == ("time", "", pytest.approx(1.2, abs=0.03))

    add_bench(single, "1.4", kernel_pace=3, machine="another")
    assert "times are not compared" in single("drift", "1.1", "1.4").stdout


def test_a_busy_machine_gets_a_note_and_no_alert(single):
    add_bench(single, "1.1")
    edit(single, "UPDATE _timing SET ns = ns * (1.5 + repetition) WHERE entry = ?", add_bench(single, "1.2"))
    assert "the machine was busy" in single("drift").stdout


def test_single_calls_show_only_gross_changes_of_time(single):
    add_run(single, "1.1", ns="ns * 2")
    assert found(single.json("drift")) == []
    add_run(single, "1.2", ns="ns * 10")
    assert found(single.json("drift", "1.0", "1.2", code=1)) == [("time", "")]


def test_recordings_pair_by_their_inputs(cli):
    q, k, v = np.random.default_rng(1).standard_normal((3, 1, 2, 32, 16)).astype(np.float16)
    weights = np.exp(q.astype(float) @ k.astype(float).swapaxes(-1, -2) / 4)
    out = (weights @ v / weights.sum(-1, keepdims=True)).astype(np.float16)
    np.savez(cli.folder / "old.npz", q=q, k=k, v=v, out=out)
    np.savez(cli.folder / "new.npz", q=q, k=k, v=v, out=out * 2)
    cli("judge", "old.npz")
    cli("judge", "new.npz", code=1)
    (change,) = cli.json("drift", code=1)["changes"]
    assert (change["to"], change["rerun"]) == ("over-budget", "attnfuzz judge new.npz")


def test_says_what_else_differs(single):
    entry = add_run(single, "1.1")
    edit(single, """UPDATE _entry SET threads = 4, allow = 'tf32', versions = '{"blas":"2"}' WHERE id = ?""", entry)
    text = single("drift").stdout
    assert all(part in text for part in ("threads differ: 1 -> 4", "none -> tf32", "blas differs: none -> 2"))


def test_bad_input_says_what_to_run(single):
    assert f"single run; run `attnfuzz replay -k {KERNEL}`" in single.error("drift")
    assert "single run" in single.error("drift", "1.0", "1.0")
    assert "attnfuzz runs" in single.error("drift", "1.0", "nowhere")
    assert "OLD NEW" in single.error("drift", "1.0")
    assert "attnfuzz runs" in single.error("drift", "-k", "other")
    assert "5%" in single.error("drift", "--threshold", "5")
    add_run(single, "1.1", where="dtype = 0")
    add_run(single, "1.2", where="dtype = 2")
    assert "no case in common" in single.error("drift", "1.1", "1.2")
    assert "fits 3 commits" in single.error("drift", "1.", "1.2")
