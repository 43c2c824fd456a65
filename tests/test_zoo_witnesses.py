"""The zoo's witnesses and the example plugin, through the program and its worker."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
ZOO = json.loads((ROOT / "kernels/zoo/zoo.json").read_text())


@pytest.mark.parametrize("entry", [entry for entry in ZOO if not entry.get("flaky")], ids=lambda entry: entry["name"])
def test_witness_gets_its_verdict(cli, entry):
    limit = ["--timeout", "1s"] if entry["verdict"] == "hang" else []
    kinds = [] if entry["verdict"] == "pass" else [entry["verdict"]]
    report = cli.json("repro", json.dumps(entry["witness"]), "-k", f"zoo.{entry['name']}", *limit, code=len(kinds))
    assert [finding["kind"] for finding in report["findings"]] == kinds


def test_example_plugin_builds_outside_the_tree_and_passes(cli, tmp_path):
    source, build = tmp_path / "plugin", tmp_path / "build"
    shutil.copytree(ROOT / "examples/plugin", source)
    prefix = cli("--prefix").stdout.strip()
    subprocess.run(["cmake", "-S", source, "-B", build, f"-DCMAKE_PREFIX_PATH={prefix}"], check=True)
    subprocess.run(["cmake", "--build", build], check=True)
    report = cli.fuzz(build / "naive.so", runs=300)
    assert (report["cases"], report["findings"]) == (300, [])
