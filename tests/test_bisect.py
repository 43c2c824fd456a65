"""`attnfuzz bisect`, on scratch repositories."""

import json
import os
import shlex
import signal
import subprocess
import time

import numpy as np
import pytest
from conftest import ROOT

BUILD = f"mkdir -p out && cc -shared -fPIC -O1 -I{shlex.quote(str(ROOT))}/kernels/include kernel.c -o out/k.so -lm"
DRIFTING = f'#include "{ROOT}/tests/kernels/drifting.c"\n'
LONG = json.dumps({"q_len": 2, "kv_len": 2049, "head_dim": 8, "scores": "needle_last"})
SMALL = json.dumps({"q_len": 2, "kv_len": 9, "head_dim": 8})
SUBJECT = "Speed up $(touch owned) 'all' <b>%s</b>"
GIT_ENV = {
    "GIT_CONFIG_GLOBAL": os.devnull,
    "GIT_CONFIG_NOSYSTEM": "1",
    **{f"GIT_{role}_{key}": "test" for role in ("AUTHOR", "COMMITTER") for key in ("NAME", "EMAIL")},
}

PYTHON = """
import attnfuzz
import numpy as np

calls = 0

@attnfuzz.kernel(arrays="numpy", dtypes="f32")
def attend(q, k, v):
    global calls
    calls += 1
    scores = q.astype(float) @ k.swapaxes(-1, -2) / q.shape[-1] ** 0.5
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return (weights @ v / weights.sum(-1, keepdims=True) + (k.shape[2] == 9 and {wrong})).astype(q.dtype)
"""


class Repo:
    def __init__(self, folder):
        self.folder = folder
        folder.mkdir(exist_ok=True)
        self.git("init", "-q", "-b", "main")
        (folder / ".gitignore").write_text("out\n")
        self.commits = []

    def git(self, *arguments):
        command = ["git", "-C", self.folder, "-c", "protocol.file.allow=always", *arguments]
        return subprocess.run(
            command, env=os.environ | GIT_ENV, check=True, capture_output=True, text=True
        ).stdout.strip()

    def commit(self, files, subject=None):
        for name, text in files.items():
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).write_text(text)
        self.git("add", "-A")
        self.git("commit", "-q", "--allow-empty", "-m", subject or f"Step {len(self.commits)}")
        self.commits.append(self.git("rev-parse", "HEAD"))

    def history(self, count, fault, loss=None, broken=()):
        for n in range(count):
            switches = {"#define FAULT": n >= fault, "#define LOSS": loss and n >= loss, "#error typo": n in broken}
            source = "".join(f"{line}\n" for line, on in switches.items() if on) + DRIFTING
            self.commit({"kernel.c": source}, SUBJECT if n == fault else None)

    def build_at(self, n):
        self.git("checkout", "-q", self.commits[n])
        subprocess.run(BUILD, shell=True, cwd=self.folder, check=True)

    def state(self):
        """Every file, git's own included."""
        return {p: (p.read_bytes(), p.stat().st_mtime_ns) for p in self.folder.rglob("*") if p.is_file()}


@pytest.fixture
def repo(cli):
    """A repository beside the database. No test may leave a tree behind."""
    temporary = cli.folder / "tmp dir"
    temporary.mkdir()
    cli.env.update(GIT_ENV, TMPDIR=str(temporary))
    yield Repo(cli.folder / "my repo")
    assert not trees(cli)


def trees(cli):
    return list((cli.folder / "tmp dir").glob("*/tree"))


def plugin_flags(repo, build=BUILD):
    return ("-k", "my repo/out/k.so", "--good", repo.commits[0], "--bad", "main", "--build", build)


@pytest.mark.slow
def test_drift_and_bisect_in_thirty_commits(cli, repo):
    repo.history(30, loss=11, fault=22, broken=(5, 14, 15, 18, 26))
    for n in (0, 20):
        repo.build_at(n)
        cli("replay", "-k", "my repo/out/k.so")
    [change] = [c for c in cli.json("drift", "--threshold", "2%", code=1)["changes"] if c["metric"] == "rms"]
    assert "dtype=bf16" in change["slice"] and "kv_len" in change["slice"]
    assert change["factor"] == pytest.approx(1.03, abs=0.008)

    blame = cli.json("bisect", "--drift", "--good", repo.commits[0], "--build", BUILD, "--threshold", "2%")
    assert blame["commit_id"] == repo.commits[11]
    assert blame["sought"].startswith("rms") and change["slice"] in blame["sought"]

    repo.build_at(29)
    finding = cli.json("replay", "-k", "my repo/out/k.so", code=1)["findings"][0]
    assert any(c["metric"] == "verdict" for c in cli.json("drift", code=1)["changes"])
    assert cli.json("bisect", "--drift", *plugin_flags(repo))["commit_id"] == repo.commits[22]
    blame = cli.json("bisect", finding["id"], "--good", repo.commits[0], "--build", BUILD)
    assert (blame["commit_id"], blame["subject"]) == (repo.commits[22], SUBJECT)

    skipped = [step for step in blame["steps"] if step["result"] == "skip"]
    assert skipped
    for step in skipped:
        with open(step["log"]) as log:
            assert "typo" in log.read()
    for step in blame["steps"]:
        [row] = cli.sql("SELECT * FROM totals JOIN runs USING (run) WHERE run = ?", step["run"])
        assert (row["command"], row["kernel"], row["commit_id"]) == ("bisect", "my repo/out/k.so", step["commit_id"])


def test_the_checkout_is_untouched_in_the_midst_of_the_users_own_work(cli, repo):
    repo.history(5, fault=3)
    (repo.folder / "kernel.c").write_text("stashed")
    repo.git("stash")
    repo.git("bisect", "start", "main", repo.commits[0])
    (repo.folder / "kernel.c").write_text("staged")
    repo.git("add", "kernel.c")
    (repo.folder / "kernel.c").write_text("edited")
    cli.env.update(GIT_DIR=str(repo.folder / ".git"), GIT_INDEX_FILE=str(repo.folder / ".git/index"))
    before = repo.state()
    assert f"first bad commit is {repo.commits[3][:10]} {SUBJECT}" in cli("bisect", LONG, *plugin_flags(repo)).stdout
    assert repo.state() == before


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_leaves_nothing_behind(cli, repo, sent):
    repo.history(2, fault=1)
    before, started = repo.state(), cli.folder / "started"
    process = cli.start("bisect", LONG, *plugin_flags(repo, f"touch {shlex.quote(str(started))}; exec sleep 60"))
    while not started.exists():
        assert process.poll() is None
        time.sleep(0.02)
    cli("bisect", LONG, *plugin_flags(repo))
    assert len(trees(cli)) == 1, "another bisection leaves a live tree alone"
    process.send_signal(sent)
    errors = process.communicate(timeout=30)[1]
    if sent == signal.SIGKILL:
        cli("bisect", LONG, *plugin_flags(repo))
    else:
        assert process.returncode == 2 and "interrupted" in errors
    assert repo.state() == before


def test_a_judged_recording_is_not_taken_for_the_kernel_that_drifts(cli, repo):
    repo.history(3, fault=2)
    repo.build_at(2)
    suite = cli.write("suite.jsonl", LONG)
    cli("replay", suite, "-k", "my repo/out/k.so", code=1)
    ones = np.ones((1, 1, 2, 4), np.float32)
    np.savez(cli.folder / "call.npz", q=ones, k=ones, v=ones, out=ones)
    cli("judge", "call.npz", "--repo", repo.folder)
    blame = cli.json("bisect", "--drift", "--cases", suite, "--good", repo.commits[0], "--build", BUILD)
    assert blame["commit_id"] == repo.commits[2]


def test_skips_can_leave_several_candidates(cli, repo):
    repo.history(6, fault=3, broken=(2, 3))
    blame = cli.json("bisect", LONG, *plugin_flags(repo), code=2)
    assert blame["commit_id"] is None
    assert [candidate["commit_id"] for candidate in blame["candidates"]] == repo.commits[4:1:-1]


@pytest.mark.parametrize("flags", [(), ("--incremental",)])
def test_a_stale_build_is_never_tested(cli, repo, flags):
    repo.history(3, fault=2, broken=(1,))
    blame = cli.json("bisect", LONG, *plugin_flags(repo, BUILD + " || true"), *flags, code=2)
    assert [step["result"] for step in blame["steps"]] == ["good", "bad", "skip"]


def test_a_fault_on_a_merged_branch(cli, repo):
    repo.history(2, fault=9)
    repo.git("checkout", "-qb", "side")
    repo.commit({"notes": ""})
    repo.commit({"kernel.c": "#define FAULT\n" + DRIFTING})
    repo.git("checkout", "-q", "main")
    repo.commit({"readme": ""})
    repo.git("merge", "-q", "--no-edit", "side")
    assert cli.json("bisect", LONG, *plugin_flags(repo))["commit_id"] == repo.commits[3]


@pytest.mark.parametrize("at_hand", [True, False])
def test_a_fault_that_came_with_a_submodule(cli, repo, at_hand):
    library = Repo(cli.folder / "library")
    library.history(2, fault=1)
    repo.git("submodule", "add", library.folder, "third party/lib")
    for pinned in (0, 0, 1, 1):
        repo.git("-C", "third party/lib", "checkout", "-q", library.commits[pinned])
        repo.commit({"kernel.c": '#include "third party/lib/kernel.c"\n'})
    if at_hand:
        library.folder.rename(cli.folder / "gone")
    else:
        repo.git("submodule", "deinit", "--all")
        (repo.folder / ".git/modules").rename(cli.folder / "gone")
        cli.env["GIT_ALLOW_PROTOCOL"] = "file"
    before = repo.state()
    assert cli.json("bisect", LONG, *plugin_flags(repo))["commit_id"] == repo.commits[2]
    assert repo.state() == before


def test_a_python_module_must_come_from_the_tree(cli, repo):
    for wrong in ("False", "False", "True", "a syntax error", "True"):
        repo.commit({"src/mine/__init__.py": PYTHON.format(wrong=wrong)})
    command = ("bisect", SMALL, "-k", "mine:attend", "--repo", repo.folder, "--good", repo.commits[0])
    cli.env["PYTHONPATH"] = str(repo.folder / "src")
    assert cli.json(*command)["commit_id"] == repo.commits[2]

    # This is what an editable install does.
    cli.write("site/sitecustomize.py", f"import sys\nsys.path.append({str(repo.folder / 'src')!r})\n")
    cli.env["PYTHONPATH"] = str(cli.folder / "site")
    assert f"loaded from {repo.folder}/src/mine/__init__.py, which is in your checkout" in cli.error(*command)


def test_a_flaky_finding_is_tried_many_times(cli, repo):
    for wrong in ("False", "calls % 13 == 0", "calls % 13 == 0"):
        repo.commit({"mine.py": PYTHON.format(wrong=wrong)})
    cases = cli.write("cases.jsonl", f"{SMALL}\n" * 13)
    [finding] = cli.json("replay", cases, "-k", f"{repo.folder}/mine.py:attend", code=1)["findings"]
    blame = cli.json("bisect", finding["id"], "--good", repo.commits[0])
    assert blame["commit_id"] == repo.commits[1]
    assert blame["steps"][0]["detail"] == "passes 200 of 200 tries"


def test_bad_input_says_what_to_do_next(cli, repo):
    repo.history(4, fault=2)

    def error(good, bad, *flags, kernel="my repo/out/k.so"):
        return cli("bisect", LONG, "-k", kernel, "--good", good, "--bad", bad, *flags, code=2).stderr

    assert "'nope' is no commit" in error("nope", "main")
    assert "swap them" in error("main", "main~3")
    assert "the same commit" in error("main", "HEAD")
    assert "give --build" in error("main~3", "main")
    assert "exit code 7" in error("main~3", "main", "--build", "exit 7")
    assert "is bad too" in error("main~1", "main", "--build", BUILD)
    assert "is as good as" in error("main~3", "main~2", "--build", BUILD)
    assert "--repo DIR" in error("main~3", "main", kernel="k.so")
    assert "lies outside" in error("main~3", "main", "--repo", repo.folder, kernel="k.so")
    assert "is bundled" in error("main~3", "main", kernel="cpu.flash")
    assert "--metric" in cli.error("bisect", "--drift", "--good", "main", "--metric", "speed")
    assert "either" in cli.error("bisect", "--good", "main")

    repo.build_at(3)
    link = f"mkdir out && ln -s {shlex.quote(str(repo.folder))}/out/k.so out"
    assert "in your checkout" in error("main~3", "main", "--build", link)
