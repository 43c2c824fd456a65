"""`report`: the data that the page embeds, the file itself, and the page as a browser draws it."""

import json
import re
import shutil
import sqlite3
import subprocess
from contextlib import closing
from html.parser import HTMLParser
from statistics import geometric_mean

import pytest
from conftest import numpy_kernel

MARKUP = '</script><!--<script><img src=x onerror="document.title=1">&amp;'
SUITE = [
    {"dtype": dtype, "q_heads": 2, "q_len": 32, "kv_len": kv_len, "head_dim": 32, "seed": seed}
    for dtype in ("f16", "f32")
    for kv_len in (16, 64, 200)
    for seed in range(8)
]


class Page(HTMLParser):
    """The elements of a page, the data that it embeds, and the text of each section."""

    def __init__(self, source):
        super().__init__()
        self.elements, self.text, self.inside = [], {}, None
        self.feed(source)
        self.data = json.loads(self.text["data"])
        self.kernels = {kernel["name"]: kernel for kernel in self.data["kernels"]}

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))
        if tag in ("script", "section"):
            self.inside = dict(attributes).get("id")

    def handle_data(self, data):
        self.text[self.inside] = self.text.get(self.inside, "") + data

    def count(self, tag=None, kind=None):
        return sum(tag in (None, name) and kind in (None, found.get("class")) for name, found in self.elements)


def report(cli, *arguments):
    cli("report", "-o", "out.html", *arguments)
    return Page((cli.folder / "out.html").read_text(encoding="utf-8"))


def replay(cli, commit, *arguments, cases=SUITE):
    cli.write("suite.jsonl", "\n".join(map(json.dumps, cases)))
    cli("replay", "suite.jsonl", "-k", "cpu.flash", "--commit", commit, *arguments)


def edit(cli, statement, *values):
    with closing(sqlite3.connect(cli.db)) as connection, connection:
        connection.execute(statement, values)


def log_a_step(cli):
    """Three releases, run out of order. In the last, f16 is 1.6% worse."""
    for commit in ("1.10", "1.8", "1.9"):
        replay(cli, commit, "-k", "cpu.math")
    edit(cli, "UPDATE _pinned SET ns = 1000")  # So that a busy machine adds no change.
    edit(
        cli,
        """UPDATE _pinned SET rms = rms * 1.016, output_hash = ~output_hash
           WHERE entry = (SELECT id FROM _entry WHERE kernel = 'cpu.flash' AND commit_id = '1.10')
             AND case_id IN (SELECT id FROM _case WHERE line LIKE '%"f16"%')""",
    )


def log_markup(cli):
    """A finding whose kernel, commit subject and message hold markup, the first two with a byte that is not UTF-8."""
    cli.fuzz("zoo.lone_key_dropped", "--first", code=1)
    raw = MARKUP.encode() + b"\xff"
    edit(cli, "UPDATE _entry SET subject = CAST(? AS TEXT)", raw)
    edit(cli, "UPDATE _entry SET kernel = CAST(? AS TEXT) WHERE kernel LIKE 'zoo.%'", raw)
    edit(cli, "UPDATE _finding SET body = json_set(body, '$.kernel', ?, '$.detail', ?)", MARKUP + "\ufffd", MARKUP)


def test_a_small_step_is_marked_on_its_kernel_and_dtype(cli):
    log_a_step(cli)
    page = report(cli)
    flash = page.kernels["cpu.flash"]
    assert [entry["commit_id"] for entry in flash["entries"]] == ["1.8", "1.9", "1.10"]
    for dtype, step in (("f16", 1.016), ("f32", 1)):
        values = [point["value"] for point in flash["error"][dtype]]
        assert values == pytest.approx([values[0], values[0], values[0] * step])
    quiet, moved = flash["steps"]
    assert quiet["changes"] == [] and (moved["before"], moved["after"]) == (1, 2)
    [change] = moved["changes"]
    assert (change["metric"], change["dtypes"], change["worse"]) == ("rms", ["f16"], True)
    assert change["ratio"] == pytest.approx(1.016)
    assert [step["changes"] for step in page.kernels["cpu.math"]["steps"]] == [[], []]


def test_a_small_step_is_noise_once_a_commit_has_given_other_bits(cli):
    log_a_step(cli)
    replay(cli, "1.8")
    edit(cli, "UPDATE _pinned SET ns = 1000")
    edit(cli, "UPDATE _pinned SET output_hash = ~output_hash WHERE entry = (SELECT max(id) FROM _entry)")
    steps = report(cli).kernels["cpu.flash"]["steps"]
    assert [step["changes"] for step in steps] == [[], [], []]
    assert "count as noise" in steps[-1]["notes"][0]


def test_other_cases_do_not_move_the_line(cli):
    replay(cli, "1.0", cases=SUITE[:16])
    replay(cli, "1.1", cases=[{**SUITE[0], "seed": 99}])
    replay(cli, "1.2")
    flash = report(cli).kernels["cpu.flash"]
    first, last = flash["error"]["f16"]
    assert (first["entry"], first["cases"], last["entry"], last["cases"]) == (0, 16, 2, 24)
    assert first["value"] == pytest.approx(last["value"])
    assert [(step["before"], step["after"]) for step in flash["steps"]] == [(0, 2)]


def test_lengths_and_pairs_agree_with_sql(cli):
    replay(cli, "1.0", "-k", "cpu.math")
    page = report(cli)
    query = "SELECT rms FROM results WHERE kernel = ? AND dtype = 'f32' AND kv_len >= ? ORDER BY rms"
    flash, math, longest = (
        [row["rms"] for row in cli.sql(query, *values)]
        for values in (("cpu.flash", 0), ("cpu.math", 0), ("cpu.flash", 200))
    )
    [series] = [series for series in page.kernels["cpu.flash"]["lengths"] if series["dtype"] == "f32"]
    assert [(found["kv_len"], found["cases"]) for found in series["bins"]] == [(16, 8), (64, 8), (256, 8)]
    assert series["bins"][-1]["median"] == longest[4]
    baseline, other = [row for row in page.data["side_by_side"] if row["dtype"] == "f32"]
    assert (baseline["kernel"], baseline["rms_ratio"], other["cases"]) == ("cpu.flash", 1, 24)
    assert other["rms_ratio"] == pytest.approx(geometric_mean(math) / geometric_mean(flash))


def test_times_come_from_bench_and_from_one_kind_of_machine(cli):
    replay(cli, "1.0")
    assert not report(cli).kernels["cpu.flash"]["benched"]
    for commit in ("1.0", "1.1", "1.2"):
        cli("bench", json.dumps(SUITE[0]), "-k", "cpu.flash", "--commit", commit, "--repetitions", 5)
    edit(cli, "UPDATE _timing SET ns = 1000 * entry")
    edit(cli, "UPDATE _run SET machine = 'another' WHERE number = 3")
    flash = report(cli).kernels["cpu.flash"]
    assert flash["benched"]
    assert [point["value"] for point in flash["time"]["f16"]] == pytest.approx([2000, 4000])


def test_a_search_alone_gives_its_findings_and_coverage(cli):
    found = cli.fuzz("zoo.lone_key_dropped", "--first", "--db", "my runs.db", code=1)["findings"][0]
    page = report(cli, "--db", "my runs.db")
    [finding] = [finding for finding in page.data["findings"] if finding["id"] == found["id"]]
    assert dict(finding["explanation"])["rerun"] == f"attnfuzz repro {found['id']} --db 'my runs.db'"
    assert max(map(max, finding["error_map"])) > 1
    [kernel] = page.data["kernels"]
    assert kernel["error"] == {} and kernel["steps"] == []
    assert {series["source"] for series in kernel["lengths"]} == {"fuzzed"}
    assert kernel["entries"][0]["verdicts"]["pass"] > 0 and kernel["covered"]["largest"]["kv_len"] > 64


def test_text_stays_text_and_nothing_is_fetched(cli):
    log_markup(cli)
    page = report(cli)
    assert page.kernels[MARKUP + "\ufffd"]["entries"][0]["subject"] == MARKUP + "\ufffd"
    assert MARKUP in dict(page.data["findings"][0]["explanation"])["worst"]
    assert page.count("script") == 2 and page.count("img") == 0
    assert [found[name] for _, found in page.elements for name in ("src", "href") if name in found] == ["data:,"]
    [policy] = [found["content"] for _, found in page.elements if found.get("http-equiv") == "Content-Security-Policy"]
    assert policy.startswith("default-src 'none'") and "unsafe" not in policy


def test_choosing_kernels(cli):
    replay(cli, "1.0", "-k", "cpu.math")
    summary = {"file": "report.html", "kernels": ["cpu.math"], "runs": 1, "results": 48}
    assert cli.json("report", "-k", "cpu.m*") == {**summary, "changes": 0, "open_findings": 0}
    assert "no run has the kernel 'cpu.none'; `attnfuzz runs`" in cli.error("report", "-k", "cpu.none")


def test_without_runs_it_says_what_to_run(cli):
    assert "run `attnfuzz fuzz` first" in cli.error("report")
    assert list(cli.folder.iterdir()) == []
    replay(cli, "1.0", cases=SUITE[:1])
    edit(cli, "DELETE FROM _entry")
    assert "has no runs; run `attnfuzz fuzz`" in cli.error("report")


def test_it_replaces_a_report_but_no_database(cli):
    replay(cli, "1.0", cases=SUITE[:1])
    (cli.folder / "link.html").symlink_to(cli.db)
    shutil.copy(cli.db, cli.folder / "other.db")
    before = cli.db.read_bytes()
    for name in ("attnfuzz.db", "./attnfuzz.db-wal", "link.html", "other.db"):
        assert "is a database's file" in cli.error("report", "-o", name)
    assert "not a plain file" in cli.error("report", "-o", ".")
    assert "No such file or directory" in cli.error("report", "-o", "missing/out.html")
    assert cli.db.read_bytes() == before
    (cli.folder / "kept.html").hardlink_to(cli.write("out.html", "old"))
    assert report(cli).data["runs"] == 1
    assert (cli.folder / "kept.html").read_text() == "old"  # So a reader of the old file saw no part of the new one.
    assert list(cli.folder.glob(".attnfuzz*")) == []


def render(cli):
    """The report after its script has run. An error or a blocked request would show on the console."""
    report(cli)
    flags = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking", "--no-first-run"]
    flags += [f"--user-data-dir={cli.folder / 'profile'}", "--enable-logging=stderr", "--dump-dom"]
    command = ["chromium", *flags, (cli.folder / "out.html").as_uri()]
    done = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120, check=True)
    assert re.findall(r".*:CONSOLE.*", done.stderr) == []
    return Page(done.stdout)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="no chromium in PATH: installing it takes apt and root")
def test_the_page_in_a_browser(cli):
    cli.fuzz("cpu.flash", "--commit", "1.0", runs=500)
    page = render(cli)
    assert all(word in page.text["invariants"] for word in ("placement", "held", "broke"))
    assert "attnfuzz replay drift" in page.text["error"] and "No open findings" in page.text["findings"]

    log_a_step(cli)
    log_markup(cli)
    page = render(cli)
    found = page.data["findings"][0]
    assert "1.9 → 1.10" in page.text["overview"] and "+1.6%" in page.text["error"]
    assert page.count("g", "change worse") == 1 and page.count("g", "change better") == 0
    assert "cpu.math" in page.text["kernels"] and "rms by kv_len" in page.text["length"]
    assert f"attnfuzz repro {found['id']}" in page.text["findings"] and page.count("rect", "beyond") > 0
    assert all(MARKUP in page.text[section] for section in ("overview", "error", "coverage", "findings"))
    assert page.count("script") == 2 and page.count("img") == 0
    assert not any(
        name.startswith("on") or "NaN" in (value or "")
        for _, found in page.elements
        for name, value in found.items()
        if name != "nonce"
    )


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="no chromium in PATH: installing it takes apt and root")
def test_the_page_shows_the_messages_of_refusals(cli):
    log_refusals(cli)
    page = render(cli)
    assert all("AssertionError: one tile" in page.text[section] for section in ("overview", "coverage"))


def log_refusals(cli):
    """Long cases fail at the second commit, and are refused at the third."""
    cli.write("suite.jsonl", "\n".join(map(json.dumps, SUITE)))
    for commit, line in enumerate(["pass", "v = v * (1.5 if keys > 64 else 1)", "assert keys <= 64, 'one tile'"]):
        cli.write("mine.py", numpy_kernel(line))
        cli("replay", "suite.jsonl", "-k", "mine.py:attend", "--commit", commit, code=int(commit == 1))


def test_the_line_comes_back_with_the_bits_and_refusals_have_their_messages(cli):
    log_refusals(cli)
    (kernel,) = report(cli).kernels.values()
    first, second, third = (point["value"] for point in kernel["error"]["f16"])
    assert second > 3 * first and third == pytest.approx(first)
    assert kernel["entries"][-1]["refusals"] == [{"message": "AssertionError: one tile", "count": 16}]
    assert "refused with: AssertionError: one tile" in kernel["steps"][-1]["notes"]
