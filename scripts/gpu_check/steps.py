"""The steps, their targets, and their order."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from . import adapters, kernels, programs, pytorch
from .setup import Setup
from .table import Outcome, Row


class Step(NamedTuple):
    name: str
    number: int  # Its key in table.TARGETS.
    what: str
    target: str
    run: Callable[[Setup], Outcome]
    weight: int = 1  # Its share of the cores, against the steps beside it.

    def row(self, result: str, reason: str) -> Row:
        return Row(self.name, self.number, self.what, self.target, result, reason)


class Stage(NamedTuple):
    seconds: float  # Kept for it, whatever the earlier stages do.
    steps: list[Step]  # They run side by side.


AGREEMENT = Step("agreement", 1, "against the CPU oracle", "1,000 seeded cases", programs.oracle_agreement)
ORACLE = Step(
    "oracle", 1, "every row of B1 H8 S16384 D128", f"at most {programs.ORACLE_SECONDS} s", programs.oracle_speed
)
SUITES = Step("suites", 2, "the five pinned suites on cuda.flash", "every f16 and bf16 case passes", kernels.suites)
SANITIZER = Step("sanitizer", 2, "cuda.flash and cuda.split under compute-sanitizer", "clean", kernels.sanitizer)
ZOO = Step("zoo", 2, "a search on each faulty CUDA kernel", "each fault found", kernels.zoo)
SPEED = Step(
    "speed", 3, "against torch.flash on B2 H16 S4096 D128", f"at least {kernels.SPEED_SHARE:.0%}", kernels.speed
)
PACE = Step(
    "pace", 4, "torch.flash and torch.efficient, lengths up to 256", f"{pytorch.PACE} cases/s on each", pytorch.pace
)
CAMPAIGN = Step(
    "campaign",
    5,
    "three minutes on four back ends",
    "each known fault found, and the rest confirmed",
    pytorch.campaign,
    3,
)
FEATURES = Step(
    "features",
    6,
    "options, encodings, gradients and invariants",
    "each that is declared is exercised and passes",
    adapters.check_all,
)
TESTS = Step("tests", 0, "the end-to-end tests marked gpu", "all pass", programs.marked_tests)

# What is timed has the GPU to itself. The kernels that fault and hang on purpose come last.
STAGES = (
    Stage(15, [ORACLE]),
    Stage(30, [SPEED]),
    Stage(45, [PACE]),
    Stage(230, [CAMPAIGN, FEATURES]),  # The longest stage, since most adapters compile.
    Stage(130, [AGREEMENT, SUITES, SANITIZER, ZOO, TESTS]),
)
STEPS = (AGREEMENT, ORACLE, SUITES, SANITIZER, ZOO, SPEED, PACE, CAMPAIGN, FEATURES, TESTS)
