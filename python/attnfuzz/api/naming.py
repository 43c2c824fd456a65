"""What -k is to say for a callable of this process."""

from __future__ import annotations

import contextlib
import hashlib
import importlib.machinery
import inspect
import io
import os
import pickle
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

_LOADER = """\
# Written by attnfuzz, so that `attnfuzz repro` can run a function that has no file of its own.
import pickle
import sys

sys.path[:0] = [folder for folder in {path!r} if folder not in sys.path]
kernel = pickle.loads(bytes.fromhex({data!r}))
"""


class Named(NamedTuple):
    kernel: str
    repo: str | None = None
    scratch: Path | None = None  # A file that only a finding would need again.


def _is_importable(module: str) -> bool:
    package = module.partition(".")[0]
    spec = getattr(sys.modules.get(package), "__spec__", None)
    if spec is None or package == "__main__":
        return False
    return (
        not spec.has_location
        or "site-packages" in spec.origin
        or bool(importlib.machinery.PathFinder.find_spec(package))
    )


def _home(value: object) -> tuple[str, str] | None:
    """The module and the name under which another process finds this very object."""
    module, name = getattr(value, "__module__", None), getattr(value, "__name__", None)
    if not isinstance(module, str) or not isinstance(name, str) or not _is_importable(module):
        return None
    return (module, name) if getattr(sys.modules.get(module), name, None) is value else None


class _Import:
    def __init__(self, module: str) -> None:
        self.module = module

    def __reduce__(self) -> tuple[Any, ...]:
        return importlib.import_module, (self.module,)


def _set_aside_annotations(function: Any, undo: contextlib.ExitStack) -> None:
    """cloudpickle evaluates those that Python 3.14 defers, which may name a type that only a type checker imports."""
    try:
        function.__annotations__  # noqa: B018
    except NameError:
        undo.callback(setattr, function, "__annotate__", function.__annotate__)
        function.__annotations__ = {}


def _pickled(function: object) -> bytes:
    import cloudpickle

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, value: object) -> Any:
            if inspect.isfunction(value):
                _set_aside_annotations(value, undo)
            # What a decorator made of a function, such as a Triton kernel, may hold locks and compiled code.
            is_made = callable(value) and not inspect.isroutine(value) and not inspect.isclass(value)
            if is_made and (home := _home(value)):
                return getattr, (_Import(home[0]), home[1])
            return super().reducer_override(value)

    file = io.BytesIO()
    with contextlib.ExitStack() as undo:
        module = sys.modules.get(getattr(function, "__module__", None) or "")
        if module is not None and module.__name__ != "__main__" and not _is_importable(module.__name__):
            cloudpickle.register_pickle_by_value(module)  # As under pytest's --import-mode=importlib.
            undo.callback(cloudpickle.unregister_pickle_by_value, module)
        try:
            Pickler(file).dump(function)
        except (pickle.PicklingError, TypeError) as error:
            raise TypeError(
                f"attnfuzz runs a kernel in a process of its own, and cannot send {function!r} there ({error}); "
                "make that object inside the function, or move the function to a file that can be imported"
            ) from error
    return file.getvalue()


def _repository(function: object) -> str | None:
    file = getattr(sys.modules.get(getattr(function, "__module__", None) or ""), "__file__", None)
    folder = os.path.dirname(os.path.abspath(file)) if file else os.getcwd()
    if "site-packages" in folder or not shutil.which("git"):
        return None
    # In a hook, GIT_DIR would answer for any folder.
    environment = {name: value for name, value in os.environ.items() if name not in ("GIT_DIR", "GIT_WORK_TREE")}
    asked = subprocess.run(["git", "-C", folder, "rev-parse", "--verify", "HEAD"], capture_output=True, env=environment)
    return folder if asked.returncode == 0 else None


def name_kernel(function: Any, database: str | os.PathLike[str], name: str | None = None) -> Named:
    """A function at the top of a module goes by its file. Any other is pickled into a file beside the database."""
    if isinstance(function, (str, os.PathLike)):
        return Named(os.fspath(function))
    if not callable(function):
        raise TypeError(f"a kernel is a callable or a name as for -k, not {type(function).__name__}")
    if name is None and (home := _home(function)):
        file = getattr(sys.modules[home[0]], "__file__", None) or ""
        by_file = file.endswith(".py") and "." not in home[0] and "site-packages" not in file and "__init__" not in file
        return Named(f"{os.path.relpath(file) if by_file else home[0]}:{home[1]}")
    if name is not None and not re.fullmatch(r"\w[\w.-]*", name):
        raise ValueError(
            f"name becomes the name of a file, so it takes letters, digits, '_', '.' and '-', not {name!r}"
        )
    data = _pickled(function)
    own = re.sub(r"\W", "", getattr(function, "__name__", type(function).__name__))
    folder = Path(f"{os.fspath(database)}.kernels")
    folder.mkdir(exist_ok=True)
    path = folder / f"{name or f'{own}-{hashlib.sha256(data).hexdigest()[:8]}'}.py"
    scratch = path if name is None and not path.exists() else None
    with tempfile.NamedTemporaryFile("w", encoding="utf-8", dir=folder, prefix=".", delete=False) as draft:
        draft.write(_LOADER.format(path=[os.path.abspath(entry) for entry in sys.path], data=data.hex()))
    os.replace(draft.name, path)
    return Named(f"{path}:kernel", _repository(function), scratch)
