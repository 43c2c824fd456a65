"""`drift` where cases are refused, left out or cut short."""

import json
import re
import sqlite3
from contextlib import closing

import pytest
from conftest import numpy_kernel

KERNEL = "mine.py:attend"
SUITE = [
    {"dtype": dtype, "q_len": 8, "kv_len": keys, "head_dim": 8}
    for dtype in ("f32", "f16")
    for keys in range(10, 110, 10)
]


def replay(cli, commit, *arguments, cases=SUITE, code=0, **faults):
    cli.write("mine.py", numpy_kernel(**faults))
    cli.write("suite.jsonl", "\n".join(map(json.dumps, cases)))
    run = cli.json("replay", "suite.jsonl", "-k", KERNEL, "--commit", commit, *arguments, code=code)["run"]
    edit(cli, "UPDATE _pinned SET ns = 1000")  # So that a busy machine adds no change.
    return run


def edit(cli, *statements):
    with closing(sqlite3.connect(cli.db)) as connection, connection:
        for statement in statements:
            connection.execute(statement)


def test_a_new_refusal_is_an_alert_with_its_message(cli):
    replay(cli, "1")
    replay(cli, "2", before="assert keys <= 64, 'one tile'")
    text = cli("drift", code=1).stdout
    assert "WORSE   verdict pass -> refused" in text and "refused with: AssertionError: one tile" in text


def test_a_failure_that_becomes_a_refusal_is_no_gain(cli):
    replay(cli, "1", after="out *= 2 if keys > 64 else 1", code=1)
    replay(cli, "2", before="assert keys <= 64")
    assert "better" not in cli("drift").stdout


def test_a_narrowed_replay_is_excused_only_by_drifts_own_only(cli):
    replay(cli, "1")
    cli("drift", "--accept", "--baseline", "mark")
    for commit in "23":
        replay(cli, commit, "--only", "dtype=f16")
        assert "did not run 10 of the 20 cases" in cli.error("drift", "--junit", "junit.xml")
        assert "<error " in (cli.folder / "junit.xml").read_text()
    cli.error("drift", "1", "3")
    assert cli.json("drift", "--only", "dtype=f16")["comparisons"][0]["paired"] == 10
    cli.error("drift", "--only", "kv_len<=50")
    cli.db.unlink()
    replay(cli, "4", "--only", "dtype=f16")
    cli.error("drift", "--baseline", "mark")
    cli("drift", "--baseline", "mark", "--only", "dtype=f16")


def test_a_tenth_may_be_missing_and_an_alert_comes_first(cli):
    replay(cli, "1")
    replay(cli, "2", "--only", "kv_len<=90")
    cli("drift")
    replay(cli, "3", "--only", "kv_len<=80", before="assert keys > 10")
    assert cli.json("drift", code=1)["gaps"]


@pytest.mark.parametrize("cases", [SUITE[:2], [{"kv_len": 3}]], ids=["two of its cases", "none of them"])
def test_a_stray_run_does_not_stand_for_the_suite(cli, cases):
    replay(cli, "1")
    replay(cli, "2")
    replay(cli, "2", cases=cases)
    assert cli.json("drift")["comparisons"][0]["paired"] == 20
    replay(cli, "3", cases=[{"kv_len": 4}, *cases[1:]])
    assert "did not run" in cli.error("drift")


def test_each_suite_of_a_commit_is_compared_with_itself(cli):
    for commit, fault in [("1", "pass"), ("2", "assert keys < 100")]:
        replay(cli, commit, before=fault)
        replay(cli, commit, cases=SUITE[:3])
        if commit == "1":
            cli("drift", "--accept", "--baseline", "mark")
    assert [step["paired"] for step in cli.json("drift", code=1)["comparisons"]] == [3, 20]
    steps = cli.json("drift", "--baseline", "mark", code=1)["comparisons"]
    assert sorted(step["paired"] for step in steps if step["since"] == "baseline") == [3, 20]


@pytest.mark.parametrize("keys", [10, 50], ids=["at once", "midway"])
def test_a_newest_run_that_was_cut_short_is_not_passed_over(cli, keys):
    replay(cli, "1")
    replay(cli, "2")
    replay(cli, "3", before=f"if keys == {keys}: os.kill(os.getppid(), 15); time.sleep(9)", code=2)
    assert "(interrupted) did not run" in cli.error("drift")
    assert "cannot be the mark" in cli.error("drift", "--accept")
    replay(cli, "3")
    assert cli.json("drift")["comparisons"][0]["paired"] == 20


def test_a_kernel_of_the_baseline_must_be_run(cli):
    replay(cli, "1", "-k", "cpu.flash")
    cli("drift", "--accept", "--baseline", "mark")
    cli.db.unlink()
    replay(cli, "2")
    assert "cpu.flash is in the baseline but was not run" in cli.error("drift", "--baseline", "mark")
    cli("drift", "--baseline", "mark", "-k", KERNEL)


def test_the_nights_of_a_slow_kernel_compare(cli):
    replay(cli, "1")
    replay(cli, "2")
    late = json.dumps([row["case_id"] for row in cli.sql("SELECT case_id FROM results WHERE sequence >= 5")])
    edit(cli, "DELETE FROM _pinned WHERE entry = 2 AND sequence >= 5")
    cli.error("drift")
    edit(cli, f"UPDATE _entry SET covered = json_set(covered, '$.deferred', json('{late}')) WHERE id = 2")
    assert cli.json("drift")["comparisons"][0]["paired"] == 5


@pytest.mark.slow
def test_a_night_notes_the_cases_that_it_had_no_time_for(cli):
    cli.write("mine.py", numpy_kernel())
    cli("replay", "-k", KERNEL)
    cli.write("mine.py", numpy_kernel("time.sleep(5)"))
    night = cli.start("fuzz", "-k", KERNEL, "--time", "10m", "--jobs", 1, "--timeout", "1m")
    assert "the second half of the time is for the search" in night.communicate()[0]
    assert 0 < cli.json("drift", "--threshold", "100000000%")["comparisons"][0]["paired"] < 50


def test_going_back_to_worse_code_is_a_regression(cli):
    cli.git("init", "-q")
    cli.write("suite.jsonl", "\n".join(map(json.dumps, SUITE)))

    def run(code):
        cli("replay", "suite.jsonl", "-k", KERNEL, code=code)

    for fault, code in [("out *= 2", 1), ("pass", 0)]:
        cli.write("mine.py", numpy_kernel(after=fault))
        cli.git("add", "mine.py")
        cli.git("commit", "-qm", fault)
        run(code)
    cli.git("reset", "--hard", "HEAD~1")
    run(1)
    text = cli("drift", code=1).stdout
    assert "WORSE   verdict pass -> over-budget" in text and "blame" not in text


def test_the_repro_of_an_rms_alert_shows_the_rms(cli):
    replay(cli, "1")
    replay(cli, "2", after="out *= 1 + 3e-7")
    change = next(change for change in cli.json("drift", code=1)["changes"] if change["metric"] == "rms")
    shown = re.search(r"figures +rms ([\d.]+)", cli(*change["rerun"].split()[1:]).stdout)
    logged = cli.sql("SELECT rms FROM results WHERE case_id = ? AND commit_id = '2'", change["case_id"])[0]["rms"]
    assert float(shown[1]) == pytest.approx(logged, rel=1e-3)


def test_accepting_one_suite_keeps_the_baseline_of_another(cli):
    replay(cli, "1", cases=SUITE[:10])
    cli("drift", "--accept", "--baseline", "mark")
    replay(cli, "2", cases=SUITE[10:])
    cli("drift", "--accept", "--baseline", "mark")
    cli.db.unlink()
    replay(cli, "3", cases=SUITE[10:])
    assert "did not run 10 of the 10 cases" in cli.error("drift", "--baseline", "mark")
    replay(cli, "3", cases=SUITE[:10])
    cli("drift", "--baseline", "mark")


def test_only_a_repeat_of_the_same_calls_shows_that_bits_change_by_themselves(cli):
    def is_noise():
        replay(cli, "last", cases=SUITE[:10], after="out *= 1 + 2e-7")
        return "count as noise" in cli("drift", code=None).stdout

    nudged = {"cases": SUITE[:10], "parameters": "nudge=0", "after": "out *= 1 + nudge * 1e-7"}
    replay(cli, "1", "--param", "nudge=1", **nudged)
    replay(cli, "1", **nudged)
    assert not is_noise()
    cli.db.unlink()
    for after in ("out *= 1 + 1e-7", "pass"):
        replay(cli, "1", cases=SUITE[:10], after=after)
        replay(cli, "1", cases=SUITE[10:])
    assert is_noise()
