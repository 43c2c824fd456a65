"""A search from start to end: what it logs, what it survives, and what it refuses to begin."""

import json
import shutil
import signal
import sqlite3
from contextlib import closing

import pytest
from conftest import ROOT, compile_plugin, unusual
from night import wait_for

PLAIN = ["dtype", "batch", "q_heads", "kv_heads", "q_len", "kv_len", "head_dim", "causal", "scale", "seed"]


def test_the_bundled_kernels_pass_and_every_case_is_logged(cli):
    run = cli.json("fuzz", "--runs", 1000, "--seed", 1, "--jobs", 2)
    assert [kernel["kernel"] for kernel in run["kernels"]] == ["cpu.flash", "cpu.invariant", "cpu.math", "cpu.split"]
    # Only the first two have a backward pass, which an earlier call may need too.
    (backward,) = cli.sql("SELECT count(*) AS n FROM results WHERE case_line LIKE '%backward%'")
    cases = 4000 - backward["n"]
    assert (run["findings"], run["cases"]) == ([], cases) and cases < 4000
    rows = cli.sql("SELECT * FROM results WHERE run = ?", run["run"])
    assert len(rows) == cases
    assert all(row["ns"] > 0 and row["commit_id"] and row["ratio"] <= 1 for row in rows)
    assert {row["form"] for row in rows} == {"dense", "padded", "decode", "cache", "packed", "paged", "sparse"}
    assert cli.sql("SELECT sum(cases) AS cases FROM totals") == [{"cases": cases}]
    assert [(row["status"], row["cases"]) for row in cli.json("runs")] == [("finished", cases)]


@pytest.mark.slow
def test_a_result_takes_at_most_256_bytes(cli):
    run = cli.fuzz("cpu.flash", runs=20_000)  # The corpus and the terms of case lines grow mostly at the start.
    assert cli.db.stat().st_size / run["cases"] <= 256


def test_a_logged_case_runs_again_to_the_same_bits(cli):
    cli.fuzz("cpu.flash", runs=400)
    fuzzed = cli.sql("SELECT case_id, case_line, output_hash, verdict FROM results ORDER BY sequence")
    cli.write("all.jsonl", "\n".join(row["case_line"] for row in fuzzed))
    replay = cli.json("replay", "all.jsonl", "-k", "cpu.flash")["run"]
    again = cli.sql("SELECT case_id, output_hash, verdict FROM results WHERE run = ? ORDER BY sequence", replay)
    assert again == [{name: row[name] for name in again[0]} for row in fuzzed]
    by_id = cli.json("repro", fuzzed[7]["case_id"][:10])
    assert cli.sql("SELECT case_id FROM results WHERE run = ?", by_id["run"]) == [{"case_id": fuzzed[7]["case_id"]}]


def test_a_seed_repeats_exactly(cli):
    def cases(seed):
        cli.db.unlink(missing_ok=True)
        run = cli.fuzz("zoo.lone_key_dropped", runs=800, seed=seed, code=1)
        return cli.sql("SELECT case_id, verdict FROM results ORDER BY sequence"), run["findings"]

    assert cases(5) == cases(5) != cases(6)


def test_only_narrows_the_cases(cli):
    cli.fuzz("cpu.flash", "--only", "plain", "--only", "dtype=f16,bf16", "--only", "kv_len%128=0 q_len=kv_len", runs=40)
    for row in cli.sql("SELECT * FROM results"):
        assert row["dtype"] != "f32" and row["kv_len"] % 128 == 0 and row["q_len"] == row["kv_len"]
        assert set(json.loads(row["case_line"])) <= set(PLAIN)


@pytest.mark.parametrize(("name", "kind"), [("crashes", "crash"), ("exits", "crash"), ("hangs", "hang")])
def test_a_kernel_that_dies_is_a_finding_and_the_run_goes_on(cli, unruly, name, kind):
    run = cli.fuzz(f"{unruly}:{name}", "--timeout", "200ms", runs=300, code=1)
    assert [(finding["kind"], unusual(finding["case"])) for finding in run["findings"]] == [(kind, {"kv_len": 41})]
    assert set(PLAIN) <= set(run["findings"][0]["case"])
    assert run["cases"] == 300
    assert run["kernels"][0]["verdicts"]["pass"] > 200


@pytest.mark.parametrize("name", ["floods", "forks", "rounds_up", "flushes"])
def test_an_unruly_kernel_harms_no_verdict(cli, unruly, name):
    assert cli.fuzz(f"{unruly}:{name}", runs=100)["cases"] == 100


def test_first_goes_on_past_a_known_finding(cli):
    cli.fuzz("zoo.lone_key_dropped", "--first", "--only", "chunk=0 indices=none", code=1)  # With these, it gives NaN.
    cli.list_as_known("seen before")
    for jobs in (1, 2):
        run = cli.json(
            "fuzz",
            "-k",
            "zoo.lone_key_dropped",
            "--first",
            "--known",
            "known.txt",
            "--runs",
            1000,
            "--seed",
            1,
            "--jobs",
            jobs,
        )
        assert (run["cases"], [finding["known"] for finding in run["findings"]]) == (1000, ["seen before"])


def test_the_next_run_goes_on_from_the_corpus(cli):
    def learned():
        return [json.loads(row["line"]) for row in cli.sql("SELECT line FROM _corpus")]

    def drawn_again(run):
        rows = cli.sql("SELECT DISTINCT case_id FROM results WHERE run = ?", run["run"])
        return len(first & {row["case_id"] for row in rows})

    cli.fuzz("cpu.flash", runs=500, seed=1)
    first = {row["case_id"] for row in cli.sql("SELECT case_id FROM results")}
    corpus = learned()
    assert drawn_again(cli.fuzz("cpu.flash", runs=2000, seed=2)) >= len(corpus) > 50
    assert len(learned()) > len(corpus)
    cli.db.unlink()
    assert drawn_again(cli.fuzz("cpu.flash", runs=2000, seed=2)) < 5


def test_a_run_that_judged_nothing_is_an_error(cli, unruly):
    done = cli("fuzz", "-k", f"{unruly}:refuses", "-k", "cpu.flash", "--runs", 50, "--jobs", 1, code=2)
    assert "refuses: it refused every case" in done.stderr
    assert "not today" in done.stdout
    assert "every case was skipped" in cli.error("repro", '{"dtype":"f16"}', "-k", f"{unruly}:behaves")
    assert "it needs dtype=f32" in cli.error("fuzz", "-k", f"{unruly}:behaves", "--only", "dtype=f16")


def test_refusals_are_learned_and_shown_and_fail_only_under_strict(cli, unruly):
    kernel = cli.fuzz(f"{unruly}:picky", runs=500)["kernels"][0]
    assert kernel["passes_only"] == "head_dim%8=0"
    assert kernel["verdicts"]["refused"] < 25
    assert "\033" not in cli("fuzz", "-k", f"{unruly}:picky", "--runs", 50, "--seed", 1, "--jobs", 1).stdout
    assert [finding["kind"] for finding in cli.fuzz(f"{unruly}:picky", "--strict", runs=100, code=1)["findings"]] == [
        "refused"
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["fuzz", "-k", "cpu.flsh"], "did you mean 'cpu.flash'"),
        (["fuzz", "-k", "gone.py:f"], "gone.py does not exist"),
        (["fuzz", "-k", "broken.py:f"], "no_such_module"),
        (["fuzz", "-k", "broken.py:f", "--python", "no-such-python"], "cannot run no-such-python"),
        (["fuzz", "-k", "cpu.flash", "--device", "cuda"], "it is a CPU kernel, and cannot take --device cuda"),
        (["fuzz", "--only", "kv_length=3"], "did you mean 'kv_len'"),
        (["fuzz", "--only", "kv_len=1..9 kv_len%128=0"], "no case satisfies"),
        (["fuzz", "--allow", "prescaled"], "did you mean 'prescale'"),
        (["fuzz", "--time", "soon"], "such as 90s"),
        (["fuzz", "--runs", "0"], "1 or more"),
        (["fuzz", "--tiem", "1s"], "did you mean '--time'"),
        (["fuzz", "--known", "broken.py"], "broken.py, line 1"),
        (["fuz"], "did you mean 'fuzz'"),
        (["repro", '{"q_len":'], "malformed JSON"),
        (["repro", '{"q_heads":3,"kv_heads":2}'], "cannot be split evenly"),
        (["replay", "spda", "-k", "cpu.flash"], "did you mean 'sdpa'"),
        (["findings"], "there is no database"),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, list) else "",
)
def test_bad_input_gets_one_message_and_changes_nothing(cli, arguments, message):
    cli.write("broken.py", "import no_such_module\n")
    assert message in cli.error(*arguments)
    assert [path.name for path in cli.folder.iterdir()] == ["broken.py"]


def test_a_plugin_of_another_abi_version_is_refused(cli):
    plugin = compile_plugin(ROOT / "tests/kernels/unruly.c", cli.folder / "next.so", "-DMAJOR=99")
    assert "ABI version 99" in cli.error("fuzz", "-k", f"{plugin}:behaves")
    assert not cli.db.exists()


@pytest.mark.parametrize("kind", ["text", "foreign", "newer"])
def test_a_file_that_is_not_our_database_is_left_untouched(cli, kind):
    if kind == "text":
        cli.db.write_text("notes\n")
    else:
        if kind == "newer":
            cli.fuzz("cpu.math", runs=5)
        with closing(sqlite3.connect(cli.db)) as connection:
            connection.executescript("CREATE TABLE mine (x); PRAGMA user_version = 99")
    before = cli.db.read_bytes()
    for command in (["fuzz", "--runs", 5], ["runs"], ["query", "SELECT 1"]):
        assert ("newer release" if kind == "newer" else "not an attnfuzz database") in cli.error(*command)
    assert cli.db.read_bytes() == before
    assert [path.name for path in cli.folder.iterdir()] == ["attnfuzz.db"]


def wait_for_results(cli):
    query = ["query", "--csv", "SELECT count(*) > 0 FROM results"]
    wait_for(lambda: cli.db.exists() and cli(*query, code=None).stdout.endswith("1\n"))


def test_ctrl_c_ends_with_a_summary(cli):
    process = cli.start("fuzz", "--time", "5m", "--json")
    wait_for_results(cli)
    process.send_signal(signal.SIGINT)
    run = json.loads(process.communicate(timeout=60)[0])
    assert (process.returncode, run["interrupted"]) == (0, True)
    assert cli.sql("SELECT status, cases FROM runs") == [{"status": "interrupted", "cases": run["cases"]}]


def test_a_run_whose_supervisor_was_killed_shows_as_interrupted(cli):
    process = cli.start("fuzz", "--time", "5m")
    wait_for_results(cli)
    process.kill()
    process.communicate(timeout=60)  # The pipes close only once every job has gone too.
    assert [run["status"] for run in cli.json("runs")] == ["interrupted"]
    assert cli.sql("PRAGMA integrity_check") == [{"integrity_check": "ok"}]


def test_the_commit_is_that_of_the_kernels_repository(cli, unruly):
    def git(*arguments):
        return cli.git("-C", "repo", *arguments)

    def commit(*flags):
        return cli.json("repro", "{}", "-k", "repo/mine.so:behaves", *flags)["kernels"][0]["commit_id"]

    notes = cli.write("repo/notes.txt", "one")
    shutil.copy(unruly, cli.folder / "repo/mine.so")
    git("init", "-q")
    git("add", "notes.txt")
    git("commit", "-qm", "Begin")
    assert commit() == git("rev-parse", "HEAD")
    notes.write_text("two")
    assert commit() == git("rev-parse", "HEAD") + "-dirty"
    assert commit("--commit", "v1'; DROP TABLE _run") == "v1'; DROP TABLE _run"


def test_settings_come_from_the_nearest_toml_file(cli, unruly):
    shutil.copy(unruly, cli.folder / "mine.so")
    lines = [
        'only = "kv_len<=9"',
        '[kernel."mine.so:behaves"]',
        'allow = ["tf32"]',
        "[kernel.cpu.flash]",
        "no_corners = true",
    ]
    cli.write("attnfuzz.toml", "\ufeff" + "\r\n".join(lines))
    cli.folder = cli.write("deep/er/file", "").parent
    cli("fuzz", "--runs", 50, "--db", cli.db)
    assert cli.sql("SELECT kernel, allow FROM totals") == [
        {"kernel": "mine.so:behaves", "allow": "tf32"},
        {"kernel": "cpu.flash", "allow": ""},
    ]
    assert cli.sql("SELECT max(kv_len) <= 9 AS within FROM results") == [{"within": 1}]
    cli.write("attnfuzz.toml", '\n[kernel."cpu.flash"]\nalow = "tf32"\n')
    assert "line 3: unknown setting 'alow'; did you mean 'allow'?" in cli.error("fuzz")


def test_a_machine_without_git_logs_a_hash_of_the_file(cli):
    cli.write("mine.py", "from torch.nn.functional import scaled_dot_product_attention as attend\n")
    cli.env["PATH"] = str(cli.folder)
    (kernel,) = cli.fuzz("mine.py:attend", "--only", "plain", "--no-corners", runs=5)["kernels"]
    assert kernel["commit_id"].startswith("file-")
    assert "needs git" in cli.error("fuzz", "-k", "cpu.flash", "--repo", ".")
