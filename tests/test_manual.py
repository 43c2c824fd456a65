"""Runs the commands and the Python that the README and docs/ show, in a small project of a user's."""

import os
import re
import shutil
import subprocess
import sys

import pytest
from conftest import PROGRAM, ROOT, Cli, compile_plugin, environment_python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

# Lines that cannot run here. Their flags are still checked.
ELSEWHERE = {
    r"cuda(?!\.so)|--sanitize|nvcc|first GPU|gpu-check|gpu-bundle": "needs a GPU, and scripts/gpu-check runs its like",
    r"attnfuzz slurm": "needs a cluster, and test_slurm.py runs its like",
    r"pip install|apt install": "installs, and test_packaging.py runs its like",
    r"scripts/(run|test|sanitize)|build/sanitize": "builds the tree, as CI does",
}
SLOW = r"scripts/environment|bench -k cpu.flash|paddle|build/emulated"

# Long searches end early, and a finding is no failure of the manual.
COMMAND = """#!/bin/bash
arguments=("${@//3f9a1c/$FINDING}")
[ "$1" != fuzz ] || arguments+=(--runs 5 --jobs 1 --seed 1)
"$ATTNFUZZ_PROGRAM" "${arguments[@]}"
code=$?
[ $code -le 1 ] || { echo "exit code $code: $*" >>"$HOME/failed"; exit $code; }
"""

# Its last commit loses accuracy, and drops a key.
KERNEL = """
import torch

def attend(q, k, v, is_causal=False, scale=None):
    if FAULTY and k.shape[2] == 65:
        k, v = k[:, :, :64], v[:, :, :64]
    out = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=is_causal, scale=scale)
    return out * (1 + 2**-7) if FAULTY and q.dtype == torch.bfloat16 else out

attention = attend
FAULTY = """

CMAKE = """
cmake_minimum_required(VERSION 3.18)
project(mine C)
add_library(mine MODULE {root}/tests/kernels/drifting.c)
target_include_directories(mine PRIVATE {root}/kernels/include)
target_compile_options(mine PRIVATE -O2 {switch})
target_link_libraries(mine m)
"""

# Stands for a program on other hardware. It hands back the answers that export wrote.
RUNNER = """
import pathlib, shutil, sys
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

for path in map(pathlib.Path, sys.argv[1:]):
    if path.is_dir():
        shutil.copy(path / "golden_gpu.bin", "out.bin"), shutil.copy(path / "golden_lse.bin", "lse.bin")
    else:
        arrays = load_file(path)
        save_file({**arrays, "out": arrays["answer"]}, path, safe_open(path, "np").metadata())
"""

PREAMBLE = """
import numpy as np, safetensors.torch, torch, attnfuzz
from mine import attend
torch.manual_seed(0)
q, k, v = (torch.randn(2, 4, 30, 32).half() for _ in "qkv")
out = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
model, tokens = lambda tokens: attend(tokens, k, v), q
fuzz = attnfuzz.fuzz
attnfuzz.fuzz = lambda *arguments, **keywords: fuzz(*arguments, **keywords, runs=5, jobs=1, seed=1)
"""


def blocks(language):
    """The text of each block, and where it stands."""
    for page in PAGES:
        text = page.read_text()
        for block in re.finditer(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
            yield block[1].replace("\\\n", ""), f"{page.name}:{text.count(chr(10), 0, block.start()) + 1}"


def shell_blocks():
    for text, place in blocks("sh"):
        lines = {}
        for line in filter(None, text.splitlines()):
            reason = next((reason for pattern, reason in ELSEWHERE.items() if re.search(pattern, line)), None)
            lines.setdefault(reason, []).append(line)
        for reason, part in lines.items():
            script = "\n".join(part)
            marks = [pytest.mark.skip(reason=reason)] if reason else [pytest.mark.slow] * bool(re.search(SLOW, script))
            yield pytest.param(script, id=place, marks=marks)


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    cli = Cli(tmp_path_factory.mktemp("project"))
    folder = cli.folder

    cli.git("init")
    for name in ("examples", "corpus"):
        shutil.copytree(ROOT / name, folder / name)
    for switch in ("", "-DTRUNCATE"):
        cli.write("mine.py", f"{KERNEL}{bool(switch)}\n")
        cli.write("CMakeLists.txt", CMAKE.format(root=ROOT, switch=switch))
        cli.git("add", "mine.py", "CMakeLists.txt")
        cli.git("commit", "-m", "Change the kernel")
        cli("replay", '{"dtype":"bf16","q_len":40,"kv_len":40,"head_dim":16}', "-k", "mine.py:attend", code=None)
        if not switch:
            cli.git("tag", "v1.2")
    (finding,) = cli.json("minimize", '{"kv_len":65,"head_dim":8}', "-k", "mine.py:attend", code=1)["findings"]
    compile_plugin(ROOT / "tests/kernels/drifting.c", folder / "libmine.so")
    cli("replay", '{"kv_len":3}', "-k", "torch.math")
    for name in ("laptop.db", "nodes/1.db"):
        (folder / name).parent.mkdir(exist_ok=True)
        cli.fuzz("cpu.flash", "--db", name, runs=5)
    cli.write("crash-1a2b3c", '{"kv_len":3}')
    cli.write("run-my-kernel", f"#!{sys.executable}{RUNNER}").chmod(0o755)
    cli.write("bin/attnfuzz", COMMAND).chmod(0o755)
    recordings = [text for text, _ in blocks("python") if "capture(" in text or "savez(" in text]
    environment = {**cli.env, "PYTHONPATH": str(ROOT / "python")}
    subprocess.run([sys.executable, "-c", "".join([PREAMBLE, *recordings])], cwd=folder, env=environment, check=True)
    return folder, finding["id"]


@pytest.fixture
def project(cli, template):
    folder, finding = template
    # A finding remembers where its kernel lies, so each test has the project to itself in turn, and not a copy.
    shutil.copytree(folder, cli.folder / "saved", symlinks=True)
    (folder / "scripts").symlink_to(ROOT / "scripts")
    (folder / "build").mkdir()
    for built in [*PROGRAM.parent.glob("fuzz_*"), PROGRAM.parent / "emulated", PROGRAM.parent / "cmake_install.cmake"]:
        (folder / "build" / built.name).symlink_to(built)
    (cli.folder / "envs").mkdir()
    (cli.folder / "envs/mine").symlink_to(sys.prefix)
    variables = {
        "PATH": f"{folder}/bin:{os.environ['PATH']}",
        "HOME": str(cli.folder),
        "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME", os.path.expanduser("~/.cache")),
        "FINDING": finding,
        "ATTNFUZZ_PROGRAM": str(PROGRAM),
        "PYTHONPATH": str(ROOT / "python"),
    }
    yield {"cwd": folder, "env": {**cli.env, **variables}, "capture_output": True, "text": True, "timeout": 900}
    shutil.rmtree(folder)
    shutil.move(cli.folder / "saved", folder)


@pytest.mark.parametrize("script", list(shell_blocks()))
def test_a_block_of_commands(cli, project, script):
    if "paddle" in script:
        (project["cwd"] / "attnfuzz.toml").write_text(
            f'[kernel."paddle.sdpa"]\npython = "{environment_python("paddle")}"'
        )
    script = re.sub(r"-max_total_time=\d+|-runs=\d+", "-runs=20", script)
    if not shutil.which("clang"):
        script = re.sub("^clang ", "clang-19 ", script, flags=re.MULTILINE)
    done = subprocess.run(["bash", "-e", "-c", script + "\nwait"], **project)
    assert done.returncode == 0 and not (cli.folder / "failed").exists(), done.stdout + done.stderr


@pytest.mark.parametrize("code", [pytest.param(text, id=place) for text, place in blocks("python")])
def test_a_block_of_python(project, code):
    (project["cwd"] / "test_block.py").write_text(PREAMBLE + code)
    runner = ["-m", "pytest", "-p", "attnfuzz.pytest_plugin"] if "test_" in code else []
    done = subprocess.run([sys.executable, *runner, "test_block.py"], **project)
    assert done.returncode == 0, done.stdout + done.stderr


def test_every_command_that_is_mentioned_has_its_flags(cli):
    texts = [page.read_text().replace("\\\n", "") for page in [*PAGES, *(ROOT / "examples/ci").iterdir()]]
    mentions = [
        words for text in texts for words in re.findall(r"(?<![/~])attnfuzz ([a-z]+ (?:\S+ )?-[^`\n#|&]*)", text)
    ]
    assert len(mentions) > 40
    for command, *words in map(str.split, mentions):
        known = cli("completion", "--line", f"attnfuzz {command} -").stdout.split()
        assert {word.partition("=")[0] for word in words if re.match("--?[a-z]", word)} <= set(known), (command, words)
