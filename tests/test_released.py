"""The two promises: what worked with a release still works, and what it stored still opens.

If one of these fails, mend the code and not the fixture.
"""

import json
import shutil

import pytest
from conftest import ROOT, compile_plugin
from released import interface, tensor_hashes


@pytest.fixture(params=sorted((ROOT / "tests/fixtures/released").glob("*.*/")), ids=lambda folder: folder.name)
def release(cli, request):
    """Copies a release's files into the working folder, and gives what its database showed."""
    shutil.copytree(request.param, cli.folder, dirs_exist_ok=True)
    return json.loads((cli.folder / "stored.json").read_text())


def test_no_public_name_is_gone(cli, release):
    cli.db.unlink()
    today = interface(cli)
    for kind, names in json.loads((cli.folder / "interface.json").read_text()).items():
        assert names and set(names) <= set(today[kind])


@pytest.mark.parametrize("merged", [False, True], ids=["opened", "merged"])
def test_every_view_shows_what_it_did(cli, release, merged):
    if merged:
        cli.db.rename(cli.folder / "old.db")
        cli("merge", "old.db")
    for view, rows in release["views"].items():
        today = cli.json("query", f"SELECT {', '.join(rows[0])} FROM {view}")
        assert sorted(today, key=repr) == sorted(rows, key=repr)


def test_work_goes_on_from_its_database(cli, release):
    findings = cli.json("findings")["findings"]
    assert len(findings) == len(release["views"]["findings"]) >= 2
    for finding in findings:
        assert cli.json("repro", finding["id"], code=1)["findings"][0]["id"] == finding["id"]
    cli("replay", "cases.jsonl", "-k", "cpu.flash", "--commit", "next")
    cases = len((cli.folder / "cases.jsonl").read_text().splitlines())
    for mark in ([], ["--baseline", "attnfuzz.baseline"]):
        comparisons = cli.json("drift", "-k", "cpu.flash", "--threshold", "100%", *mark)["comparisons"]
        assert any(step["since"] != "previous" and step["paired"] == cases for step in comparisons)
    cli.fuzz("cpu.flash", runs=50)
    cli("report", "-o", "report.html")


def test_a_recorded_case_has_the_same_id_and_bits(cli, release):
    for number, entry in enumerate(release["recorded"]):
        (exported,) = cli.json("export", json.dumps(entry["case"]), "-o", f"{number}.safetensors")["files"]
        assert exported["case_id"] == entry["case_id"]
        assert entry["sha256"] and entry["sha256"].items() <= tensor_hashes(cli.folder / exported["file"]).items()


def test_a_plugin_built_against_its_header_runs(cli, release):
    plugin = compile_plugin(cli.folder / "naive.c", cli.folder / "naive.so", include=cli.folder)
    assert cli.fuzz(plugin, runs=200)["kernels"][0]["passed"] > 100
