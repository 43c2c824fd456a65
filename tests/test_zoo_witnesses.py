"""The zoo's witnesses and the example plugin, through the program and its worker."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
ZOO = json.loads((ROOT / "kernels/zoo/zoo.json").read_text())


def run(folder, *arguments):
    command = [ROOT / "build/attnfuzz", *arguments, "--db", folder / "zoo.db", "--json"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert done.returncode in (0, 1), done.stderr
    return done.returncode, json.loads(done.stdout)


@pytest.mark.parametrize("entry", [entry for entry in ZOO if not entry.get("flaky")], ids=lambda entry: entry["name"])
def test_witness_gets_its_verdict(entry, tmp_path):
    limit = ["--timeout", "1s"] if entry["verdict"] == "hang" else []
    code, report = run(tmp_path, "repro", json.dumps(entry["witness"]), "-k", f"zoo.{entry['name']}", *limit)
    kinds = [finding["kind"] for finding in report["findings"]]
    assert (code, kinds) == ((0, []) if entry["kind"] == "control" else (1, [entry["verdict"]]))


def test_example_plugin_builds_outside_the_tree_and_passes(tmp_path):
    source, build = tmp_path / "plugin", tmp_path / "build"
    shutil.copytree(ROOT / "examples/plugin", source)
    shutil.copy(ROOT / "kernels/include/attnfuzz_plugin.h", tmp_path)
    subprocess.run(["cmake", "-S", source, "-B", build, f"-DATTNFUZZ_INCLUDE_DIR={tmp_path}"], check=True)
    subprocess.run(["cmake", "--build", build], check=True)
    code, report = run(tmp_path, "fuzz", "-k", build / "naive.so", "--runs", "300", "--jobs", "1", "--seed", "1")
    assert (code, report["findings"]) == (0, [])
    assert report["cases"] >= 300
