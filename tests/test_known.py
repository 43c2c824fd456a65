"""--known: what an entry covers, and what it must not."""

import json
import shutil

import pytest
from conftest import ROOT, numpy_kernel

KERNEL = "mine.py:attend"
SMALL = ["--only", "batch<=2 q_heads<=2 q_len<=8 kv_len<=400 head_dim<=32"]
SLIGHT = "out *= 1.01 if keys > 100 else 1"


@pytest.fixture
def listed(cli):
    """A kernel that is 1% off past 100 keys, its entry, and no database."""
    cli.write("mine.py", numpy_kernel(after=SLIGHT))
    (finding,) = cli.fuzz(KERNEL, *SMALL, runs=300, code=1)["findings"]
    cli.list_as_known("slightly off")
    cli.db.rename(cli.folder / "first.db")
    return finding


def search(cli, *arguments, code, kernel=KERNEL):
    return cli.fuzz(kernel, *SMALL, "--known", "known.txt", *arguments, runs=300, seed=2, code=code)["findings"]


def test_an_entry_covers_its_finding_with_or_without_a_database(cli, listed):
    line = (cli.folder / "known.txt").read_text()
    entry = json.loads(line[9 : line.rindex("}") + 1])
    assert entry == {"kernel": KERNEL, "kind": "over-budget", "region": "kv_len>=101", "error": entry["error"]}
    for database in ("attnfuzz.db", "first.db"):
        (finding,) = search(cli, "--db", database, code=0, kernel=f"./{KERNEL}")
        assert (finding["id"], finding["known"]) == (listed["id"], "slightly off")
    assert cli.list_as_known("slightly off").read_text() == line
    cli("repro", listed["id"], "--known", "known.txt", code=1)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("k, v = k[:, :, :16], v[:, :, :16]", "pass"),
        ("pass", "out *= 1.01 if keys > 50 else 1"),
        ("pass", "out *= 1.2 if keys > 100 else 1"),
        ("pass", "out *= np.nan if keys > 200 else 1.01 if keys > 100 else 1"),
    ],
    ids=["16 keys", "a wider region", "a larger error", "NaN inside"],
)
@pytest.mark.parametrize("database", ["attnfuzz.db", "first.db"])
def test_an_entry_covers_no_other_region_and_no_larger_error(cli, listed, before, after, database):
    cli.write("mine.py", numpy_kernel(before, after))
    findings = search(cli, "--db", database, code=1)
    assert all(finding["id"] != listed["id"] for finding in findings if finding["fails_run"])
    cli.list_as_known("too", "--db", database)
    search(cli, "--db", database, code=0)


def test_an_entry_covers_no_other_kernel(cli, listed):
    shutil.copy(cli.folder / "mine.py", cli.folder / "other.py")
    search(cli, code=1, kernel="other.py:attend")


def test_an_entry_of_a_fault_that_varies_with_the_values_holds_on_other_seeds(cli):
    cli.fuzz("zoo.lone_key_dropped", "--first", "--only", "chunk=0 indices=none", code=1)  # With these, it gives NaN.
    line = cli("findings", "--as-known").stdout
    cli.write("known.txt", f"\ufeff# Waiting for a fix\r\n\r\n{line[:8].upper()}{line[8:-1]}: the tail, upstream\r\n")
    cli.db.unlink()
    (known,) = cli.fuzz("zoo.lone_key_dropped", "--known", "known.txt", runs=1000, seed=2)["findings"]
    assert known["known"] == "the tail, upstream"


@pytest.mark.parametrize("database", ["attnfuzz.db", "first.db"])
def test_a_bare_id_gets_the_line_that_replaces_it(cli, listed, database):
    cli.write("known.txt", f"{listed['id'][:6]} slightly off\n")
    message = cli.error(
        "fuzz", "-k", KERNEL, *SMALL, "--known", "known.txt", "--runs", 300, "--seed", 1, "--jobs", 1, "--db", database
    )
    assert "known.txt, line 1: " in message and message.endswith("} slightly off\n")
    cli.write("known.txt", message.splitlines()[-1])
    search(cli, code=0)


def test_a_finding_of_the_first_release_gives_a_line(cli):
    shutil.copytree(ROOT / "tests/fixtures/released/1.0", cli.folder, dirs_exist_ok=True)
    cli.list_as_known()
    for finding in cli.json("findings")["findings"]:
        cli("replay", json.dumps(finding["case"]), "-k", finding["kernel"], "--known", "known.txt")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("upstream bug", "expected a finding's id"),
        ('3f9a1c07 {"kernel":"a","kind":"over-budget","region":""}', "'error' must be a number"),
        ('3f9a1c07 {"kernel":"a","kind":"hang","regoin":""}', "did you mean 'region'"),
        ('3f9a1c07 {"kernel":"a","kind":"pass","region":""}', "no kind of failure"),
        ('3f9a1c07 {"kernel":"a","kind":"hang","region":"kv_len>>1"}', "kv_len>>1"),
        ('3f9a1c07 {"kernel":"a"', ""),
    ],
)
def test_a_bad_line_is_named(cli, line, message):
    cli.write("known.txt", f"# First\n{line}\n")
    error = cli.error("fuzz", "-k", "cpu.flash", "--runs", 5, "--known", "known.txt")
    assert "known.txt, line 2: " in error and message in error


def test_an_entry_goes_by_the_judged_call_and_not_by_those_before_it(cli, listed):
    case = '{"kv_len":200,"before":[{"kv_len":1}]}'
    (finding,) = cli.json("replay", case, "-k", KERNEL, "--known", "known.txt")["findings"]
    assert finding["known"] == "slightly off"
