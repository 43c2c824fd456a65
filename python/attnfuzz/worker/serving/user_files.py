"""Which of the files that Python loads are the user's."""

from __future__ import annotations

import hashlib
import os
import sys
from pathlib import Path
from types import ModuleType

PACKAGE = Path(__file__).resolve().parents[2]
_INSTALLED = {"site-packages", "dist-packages"}


def is_installed(path: str) -> bool:
    return not _INSTALLED.isdisjoint(Path(path).parts)


def is_users(path: str) -> bool:
    """Whether a file is neither Python's, nor an installed package's, nor this package's."""
    others = (Path(os.__file__).resolve().parent, PACKAGE)
    return not (
        is_installed(path) or path.startswith("<frozen") or any(map(Path(path).resolve().is_relative_to, others))
    )


def hash_of_sources() -> str:
    """Of the user's modules that have been loaded, so that an edit to any of them counts as other code."""
    files = {vars(module).get("__file__") for module in list(sys.modules.values()) if isinstance(module, ModuleType)}
    own = (Path(file) for file in files if isinstance(file, str) and not is_installed(file) and is_users(file))
    digests = sorted(hashlib.sha256(file.read_bytes()).digest() for file in own if file.is_file())
    return hashlib.sha256(b"".join(digests)).hexdigest()
