"""The machine, the commit, and what is installed and built there."""

from __future__ import annotations

import hashlib
import importlib.metadata
import os
import platform
import re
import subprocess
from collections.abc import Iterable
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SIMD = {"avx512f": "AVX-512", "avx2": "AVX2", "sse4_2": "SSE4", "sve": "SVE", "asimd": "NEON"}  # The widest first.
LIBRARIES = {"torch", "triton", "vllm", "sglang", "executorch", "paddlepaddle", "onnxruntime", "jax", "openvino"}
GGML = "ggml"  # The build links to this environment. The others serve for their Python.


class Failure(Exception):
    """Why something could not be measured."""


def machine() -> str:
    cpu = dict(re.findall(r"^(.+?)\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    flags = cpu.get("flags", cpu.get("Features", "")).split()
    simd = next((name for flag, name in SIMD.items() if flag in flags), "no known SIMD")
    model = cpu.get("model name", platform.machine())
    if "cpu family" in cpu:  # A virtual machine may give every generation the same name.
        model += f" (family {cpu['cpu family']}, model {cpu['model']})"
    return f"{model}, {len(os.sched_getaffinity(0))} cores, {simd}"


def system() -> str:
    release = Path("/etc/os-release")
    named = release.exists() and re.search(r'^PRETTY_NAME="(.*)"', release.read_text(), re.MULTILINE)
    return named[1] if named else platform.platform()


def commit() -> str:
    """Uncommitted changes make it another commit, except in Markdown, into which the figures are copied."""
    head = subprocess.check_output(["git", "rev-parse", "--short=12", "HEAD"], cwd=ROOT, text=True).strip()
    changes = subprocess.check_output(["git", "diff", "HEAD", "--", ".", ":!*.md"], cwd=ROOT)
    return f"{head} with uncommitted changes ({hashlib.sha256(changes).hexdigest()[:8]})" if changes else head


def compilers(program: Path) -> list[str]:
    """As the program itself records them."""
    return [name.decode() for name in re.findall(rb"\0([\w ]*clang version [\d.]+)", program.read_bytes())]


def install(environment: str) -> Path:
    done = subprocess.run([ROOT / "scripts/environment", environment], capture_output=True, text=True, check=False)
    if done.returncode != 0:
        raise Failure(f"the environment {environment} cannot be installed:\n{tail(done.stderr)}")
    return Path(done.stdout.strip())


def versions(prefix: Path) -> list[str]:
    found = importlib.metadata.distributions(path=list(map(str, prefix.glob("lib/python3*/site-packages"))))
    named = {package.metadata["Name"]: package.version for package in found}
    return [f"{name} {named[name]}" for name in LIBRARIES & named.keys()]


def build(programs: Iterable[str], ggml: Path | None) -> None:
    """Builds attnfuzz and these other programs in build/."""
    script = 'set -euo pipefail; source scripts/common.sh; install_toolchain; build build "$@"'
    options = [f"-DATTNFUZZ_GGML={ggml}"] if ggml else []
    targets = ["cpu_program", *sorted(Path(program).name for program in programs)]
    subprocess.run(["bash", "-c", script, "figures", *options, "--", *targets], cwd=ROOT, check=True)


def tail(text: str) -> str:
    return "\n".join(text.strip().splitlines()[-6:])
