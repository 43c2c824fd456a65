"""What a step works with, and all that differs between a check and a rehearsal."""

from __future__ import annotations

import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .commands import GRACE_SECONDS, Broken, Commands, Finished, NotRun

LEAST_SECONDS = GRACE_SECONDS + 3  # With less, a command would be stopped as it starts.


@dataclass(frozen=True)
class Sizes:
    oracle_length: int
    bench_shape: tuple[int, int, int, int]  # B, H, S, D
    pace_seconds: float
    campaign_seconds: float
    zoo_seconds: float  # For each fault.


FULL = Sizes(16384, (2, 16, 4096, 128), pace_seconds=10, campaign_seconds=180, zoo_seconds=120)
REHEARSAL = Sizes(128, (1, 2, 64, 128), pace_seconds=1, campaign_seconds=4, zoo_seconds=12)


@dataclass(frozen=True)
class Setup:
    bundle: Path
    out: Path
    commands: Commands
    sizes: Sizes
    python: str
    seed: int
    confirmed: Path | None
    deadline: float = 0
    cores: int = 1  # This step's share.

    @property
    def rehearsal(self) -> bool:
        return self.sizes is REHEARSAL

    def require_time(self) -> None:
        if self.commands.cancelled.is_set():
            raise NotRun("interrupted")
        if self.deadline - time.monotonic() < LEAST_SECONDS:
            raise NotRun("skipped, since no time was left")

    def built(self, *places: str) -> Path:
        """The first of the files that is in build/. A bundle and a checkout keep some in different places."""
        for place in places:
            if (self.bundle / "build" / place).exists():
                return self.bundle / "build" / place
        raise NotRun(f"the build has no {places[0]}")

    def cuda_kernel(self, name: str) -> str:
        family, _, member = name.partition(".")
        if self.rehearsal:
            return f"{self.built(f'emulated/kernels/{family}.so')}:{member}"
        self.built(f"lib/attnfuzz/kernels/{family}.so")
        return name

    def torch_kernel(self, name: str) -> str:
        """On the CPU, the math back end stands in for those that PyTorch has only on CUDA."""
        return "torch.math" if self.rehearsal and name != "torch.flash" else name

    def run(self, *words: object, environment: dict[str, str] | None = None) -> Finished:
        return self.commands.run(self.deadline, *words, environment=environment)

    def attnfuzz(self, *words: object, db: str = "attnfuzz.db", environment: dict[str, str] | None = None) -> Any:
        """The command's JSON, with its `exit_code` and `stderr`. If it broke off, `error` says why."""
        flags, environment = ["--db", self.out / db, "--json"], dict(environment or {})
        if self.rehearsal:  # Each kernel takes its own device: the mock GPU for a plugin, and the CPU for PyTorch.
            folders = [str(self.built("emulated/libcuda.so.1").parent), os.environ.get("LD_LIBRARY_PATH")]
            environment.update(LD_LIBRARY_PATH=os.pathsep.join(filter(None, folders)), CUDA_VISIBLE_DEVICES="0")
        else:
            flags = ["--device", "cuda", *flags]
        done = self.run(self.built("attnfuzz"), *words, *flags, environment=environment)
        error = done.problem() if done.stopped or done.code not in (0, 1) else None
        return {**done.json(), "exit_code": done.code, "stderr": done.stderr[-10_000:], "error": error}

    def search(self, kernel: str, seconds: float, jobs: int, *flags: object, db: str = "attnfuzz.db") -> Any:
        """A search that gives no report gets an empty one with an error, so that those beside it still count."""
        try:
            return self.attnfuzz(
                "fuzz", "-k", kernel, "--time", seconds, "--jobs", jobs, "--seed", self.seed, *flags, db=db
            )
        except Broken as reason:
            return {"error": str(reason), "seconds": 0, "findings": [], "kernels": []}
