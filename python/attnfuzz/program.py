"""Where the native program is."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from pathlib import Path


def find() -> Path:
    """The program that ATTNFUZZ_PROGRAM names, or else the one that came with this package, or else the first in PATH.

    Raises FileNotFoundError if there is none.
    """
    named = os.environ.get("ATTNFUZZ_PROGRAM")
    if named:
        found = shutil.which(named)
        if found is None:
            raise FileNotFoundError(f"ATTNFUZZ_PROGRAM is {named}, which is not a file that can be run")
        return Path(found).absolute()
    package = Path(__file__).resolve().parent
    for program in _candidates(package):
        if _is_native(program):
            return program.absolute()
    raise FileNotFoundError(
        f"the attnfuzz program is neither with the package in {package} nor in PATH; install the wheel, "
        "build a checkout with scripts/run, or name the program in ATTNFUZZ_PROGRAM"
    )


def _candidates(package: Path) -> Iterator[Path]:
    yield package / "native/bin/attnfuzz"  # A wheel.
    if package.parent.match("lib/attnfuzz/python"):  # A tree of cmake --install.
        yield package.parents[3] / "bin/attnfuzz"
    elif package.parent.name == "python":  # A checkout.
        yield package.parents[1] / "build/attnfuzz"
    for folder in os.get_exec_path():
        if folder:
            yield Path(folder, "attnfuzz")


def _is_native(program: Path) -> bool:
    """False for the command that pip writes, which would only ask find() again."""
    if not (os.path.isfile(program) and os.access(program, os.R_OK | os.X_OK)):
        return False
    with program.open("rb") as file:
        return file.read(4) == b"\x7fELF"
