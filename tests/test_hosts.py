"""What the host allows and tells: its cgroups, its git and its shared memory."""

import os
import subprocess
import uuid
from contextlib import ExitStack
from pathlib import Path

import pytest
from conftest import numpy_kernel
from test_survival_database import in_namespace

CASE = '{"q_len":2,"kv_len":3,"head_dim":4}'


def default_jobs(cli, *wrapper):
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("needs two cores")
    program, cli.program = cli.program, wrapper[0]
    cli(*wrapper[1:], program, "fuzz", "-k", "cpu.math", "--runs", 4)
    return cli.sql("SELECT jobs FROM runs")[0]["jobs"]


@pytest.mark.parametrize(
    ("line", "files", "limited"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "50000 100000"}, True),
        ("0::/a/b", {"a/b/cpu.max": "max 100000"}, False),
        ("3:cpu,cpuacct:/docker/abc", {"cpu/cpu.cfs_quota_us": "100000", "cpu/cpu.cfs_period_us": "100000"}, True),
        ("3:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, False),
    ],
)
def test_a_quota_of_either_version_limits_the_jobs(cli, line, files, limited):
    cli.write("own", line + "\n")
    for name, text in files.items():
        cli.write(f"groups/{name}", text + "\n")
    script = 'mount --bind groups /sys/fs/cgroup && mount --bind own /proc/$$/cgroup && exec "$@"'
    assert (default_jobs(cli, *in_namespace("-Urm"), "sh", "-c", script, "sh") == 1) == limited


@pytest.mark.slow
def test_the_quota_of_a_real_parent_group_limits_the_jobs(cli):
    own = [line.split(":") for line in Path("/proc/self/cgroup").read_text().splitlines()]
    places = [Path(f"/sys/fs/cgroup/cpu{path}") for _, names, path in own if "cpu" in names.split(",")]
    if not places or not os.access(places[0], os.W_OK):
        pytest.skip("needs a cgroup of the first version in which it may make others")
    parent = places[0] / f"attnfuzz-{uuid.uuid4().hex}"
    with ExitStack() as undo:
        for group in (parent, parent / "child"):
            group.mkdir()
            undo.callback(group.rmdir)
        (parent / "cpu.cfs_quota_us").write_text((parent / "cpu.cfs_period_us").read_text())
        assert default_jobs(cli, "sh", "-c", 'echo $$ >"$0" && exec "$@"', parent / "child/cgroup.procs") == 1


def repository(cli, name):
    cli.write(f"{name}/mine.py", f"# {name}\n{numpy_kernel()}")
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", name]):
        cli.git("-C", name, *command)
    return cli.git("-C", name, "rev-parse", "HEAD")


def test_in_a_hook_of_another_repository_the_commit_is_still_the_kernels(cli):
    commit, _ = repository(cli, "kernels"), repository(cli, "other")
    cli.env.update(GIT_DIR=str(cli.folder / "other/.git"), GIT_INDEX_FILE=str(cli.folder / "other/.git/index"))
    assert cli.json("replay", CASE, "-k", "kernels/mine.py:attend")["kernels"][0]["commit_id"] == commit


def test_a_checkout_that_git_refuses_is_named_with_the_remedy(cli):
    if os.geteuid() != 0:
        pytest.skip("needs root to give a checkout to another user")
    commit = repository(cli, "their kernels")
    os.chown(cli.folder / "their kernels", 12345, 12345)
    cli.env.update(GIT_CONFIG_GLOBAL=str(cli.folder / "gitconfig"), GIT_CONFIG_NOSYSTEM="1")
    kernel = ["-k", "their kernels/mine.py:attend"]
    (report,) = cli.json("replay", CASE, *kernel)["kernels"]
    (remedy,) = [note.partition("run: ")[2] for note in report["notes"] if "another user owns" in note]
    assert report["commit_id"].startswith("file-")
    assert remedy in cli.error("replay", CASE, *kernel, "--repo", "their kernels")
    assert remedy in cli("bench", CASE, *kernel, "--repetitions", 5, "--repetition-time", "0.2ms").stderr
    subprocess.run(remedy, shell=True, env=cli.env, check=True)
    assert cli.json("replay", CASE, *kernel)["kernels"][0]["commit_id"] == commit


def test_a_worker_leaves_no_file_of_openmp_behind(cli):
    mark = 'open("pid", "w").write(str(os.getpid()))'
    source = f"import torch\n{numpy_kernel(before=f'torch.ones(1 << 20).sum(); {mark}')}"
    cli("replay", CASE, "-k", f"{cli.write('mine.py', source)}:attend", "--threads", 2)
    assert list(Path("/dev/shm").glob(f"__KMP_REGISTERED_LIB_{(cli.folder / 'pid').read_text()}_*")) == []
