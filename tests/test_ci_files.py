"""--junit and --markdown, and the examples for CI."""

import re
import subprocess
import time
import xml.etree.ElementTree as ET

import pytest
from conftest import ROOT, environment_python

FILES = ("--junit", "out/junit.xml", "--markdown", "summary.md")
CASE = '{"q_len":8,"kv_len":65,"head_dim":16}'


def outcomes(cli):
    """(kernel, outcome) of each test case, after a check of the counts."""
    root = ET.parse(cli.folder / "out/junit.xml").getroot()
    for element in (root, *root):
        for attribute, tag in [("tests", "testcase"), ("failures", "failure"), ("errors", "error")]:
            assert int(element.get(attribute)) == len(list(element.iter(tag)))
    names = [(case.get("classname"), case.get("name")) for case in root.iter("testcase")]
    assert len(set(names)) == len(names)  # GitLab keeps one test of each name.
    return [(case.get("classname"), case[0].tag.replace("system-out", "pass")) for case in root.iter("testcase")]


def markdown(cli):
    return (cli.folder / "summary.md").read_text()


def test_a_finding_fails_its_kernel_alone_until_it_is_known(cli):
    command = ("replay", CASE, "-k", "cpu.flash", "-k", "zoo.lone_key_dropped", *FILES)
    (finding,) = cli.json(*command, code=1)["findings"]
    assert outcomes(cli) == [("cpu.flash", "pass"), ("zoo.lone_key_dropped", "failure")]
    assert markdown(cli).startswith("### attnfuzz replay: 1 failure\n")
    assert f"rerun   attnfuzz repro {finding['id']}" in markdown(cli)
    cli(*command, "--known", cli.list_as_known())
    assert [outcome for _, outcome in outcomes(cli)] == ["pass", "skipped", "pass"]
    assert markdown(cli).startswith("### attnfuzz replay: passed\n")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["-k", "cpu.flahs"], "did you mean"), (["-k", "cpu.flash", "--only", "dtype=f16"], "nothing was judged")],
)
def test_a_run_that_tested_nothing_replaces_an_earlier_pass(cli, arguments, message):
    cli("replay", CASE, "-k", "cpu.flash", *FILES)
    cli.error("replay", CASE, *arguments, *FILES)
    assert [outcome for _, outcome in outcomes(cli)] == ["error"]
    assert markdown(cli).startswith("### attnfuzz replay: error\n") and message in markdown(cli)


def test_a_killed_run_leaves_an_error(cli):
    with cli.start("fuzz", "-k", "cpu.flash", "--time", "1h", "-j", 1, *FILES) as run:
        while not cli.db.exists() and run.poll() is None:
            time.sleep(0.01)
        run.kill()
    assert outcomes(cli) == [("attnfuzz", "error")]


def test_a_file_that_must_not_or_cannot_be_written_is_refused_first(cli):
    assert "cannot write" in cli.error("fuzz", "--time", "1h", "--junit", cli.folder)
    assert "is a database's file" in cli.error("fuzz", "--time", "1h", "--markdown", "./attnfuzz.db")
    assert "the same file" in cli.error("fuzz", "--time", "1h", "--junit", "a", "--markdown", "a")
    assert "go with --collect" in cli.error("slurm", "--tasks", 1, "--junit", "a")
    assert not cli.db.exists()


def test_judge_and_drift(cli):
    cli("judge", ROOT / "tests/fixtures/recordings", *FILES, code=1)
    verdicts = [row["verdict"] for row in cli.sql("SELECT verdict FROM results")]
    kinds = {"pass": "pass", "undecided": "skipped"}
    assert sorted(outcome for _, outcome in outcomes(cli)) == sorted(kinds.get(name, "failure") for name in verdicts)
    source = "import torch\ndef f(q, k, v): return torch.nn.functional.scaled_dot_product_attention(q, k, v) * GAIN\n"
    for commit, gain, code in [("1", 1, 0), ("2", 1, 0), ("3", 2, 1)]:
        cli.write("mine.py", f"{source}GAIN = {gain}")
        cli("replay", CASE, "-k", "mine.py:f", "--commit", commit, "--db", "drift.db", code=code)
        if commit != "1":
            cli("drift", "--db", "drift.db", *FILES, code=code)
            assert set(outcomes(cli)) == {("mine.py:f", "failure" if code else "pass")}


def test_each_note_of_drift_is_a_test_of_its_own(cli):
    for kernel in ("cpu.flash", "cpu.flash", "cpu.math", "cpu.split"):
        cli("replay", CASE, "-k", kernel)
    assert len(cli.json("drift", *FILES)["notes"]) == outcomes(cli).count(("attnfuzz", "skipped")) == 2


def test_what_a_user_wrote_stays_text(cli):
    name = b'<img src=x> ``` a|b \\| @all & "]]> \x1b[31m\x01\xff \xef\xbf\xbf\n# top'.decode(errors="surrogateescape")
    recording = ROOT / "tests/fixtures/recordings/fault-cudnn-hidden-row.safetensors"
    copy = cli.folder / "```<b>.safetensors"
    copy.write_bytes(recording.read_bytes())
    cli("judge", copy.name, "-k", name, "--json", *FILES, code=1)
    ((kernel, _),) = outcomes(cli)
    assert kernel.startswith('<img src=x> ``` a|b \\| @all & "]]>') and kernel.endswith("# top")
    (row,) = [line for line in markdown(cli).splitlines() if line.startswith("| **FAIL**")]
    assert len(re.split(r"(?<!\\)\|", row)) == 6
    outside_code = re.sub(r"(`+)(?!`).*?(?<!`)\1(?!`)", "", markdown(cli), flags=re.DOTALL)
    assert not re.search("[<@`]|top", outside_code)


@pytest.mark.slow
def test_the_example_workflow_is_valid():
    tools = environment_python("actionlint").parent
    workflow = ROOT / "examples/ci/github-actions.yml"
    subprocess.run([tools / "actionlint", f"-shellcheck={tools / 'shellcheck'}", workflow], check=True)
