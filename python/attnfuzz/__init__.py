"""Test attention kernels against an exact answer, with no tolerance. Importing this package loads no array library."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

from attnfuzz.declaration import Refused, kernel
from attnfuzz.timing import timed

if TYPE_CHECKING:
    from attnfuzz.api.capturing import Capture, capture
    from attnfuzz.api.fuzzing import Run, assert_invariant, fuzz
    from attnfuzz.api.judging import Reference, UndecidedWarning, assert_close, reference
    from attnfuzz.api.suites import suite

__all__ = [
    "Capture",
    "Reference",
    "Refused",
    "Run",
    "UndecidedWarning",
    "assert_close",
    "assert_invariant",
    "capture",
    "fuzz",
    "kernel",
    "reference",
    "suite",
    "timed",
]

# The worker imports this package too, in a Python that may have none of their dependencies.
_ON_FIRST_USE = {
    "capturing": ("Capture", "capture"),
    "fuzzing": ("Run", "assert_invariant", "fuzz"),
    "judging": ("Reference", "UndecidedWarning", "assert_close", "reference"),
    "suites": ("suite",),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for module, names in _ON_FIRST_USE.items():
            if name in names:
                return getattr(importlib.import_module(f"attnfuzz.api.{module}"), name)
        raise AttributeError(f"module 'attnfuzz' has no attribute '{name}'")

    def __dir__() -> list[str]:
        return __all__
