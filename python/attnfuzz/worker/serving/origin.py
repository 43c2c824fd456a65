"""Whose code raised an exception: the kernel's own, or a library's that the kernel misused."""

from __future__ import annotations

import ast
import dis
import functools
import inspect
import itertools
import linecache
import sys
from collections.abc import Iterator
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING

from attnfuzz.worker.serving.user_files import is_users

if TYPE_CHECKING:
    from attnfuzz.worker.serving.loading import Target

# What a kernel computes with. Their checks catch its mistakes, and say nothing of what it means to take.
_ARRAY_LIBRARIES = {"torch", "numpy", "scipy", "jax", "jaxlib", "cupy", "triton", "paddle", "ml_dtypes", "builtins"}
_PYTORCH_OPERATORS = {"aten", "prims", "prim"}
_CHECK_TYPES = (RuntimeError, ValueError, TypeError, AssertionError)


def _entries(error: BaseException) -> list[TracebackType]:
    """The outermost first, without those that Cython makes up for its compiled functions."""
    entries, entry = [], error.__traceback__
    while entry is not None:
        if not entry.tb_frame.f_code.co_filename.endswith((".pyx", ".pxi")):
            entries.append(entry)
        entry = entry.tb_next
    return entries


def _instruction(entry: TracebackType) -> str:
    return dis.opname[entry.tb_frame.f_code.co_code[entry.tb_lasti]]


@functools.lru_cache(maxsize=16)
def _calls_in(file: str) -> list[ast.Call]:
    return [node for node in ast.walk(ast.parse("".join(linecache.getlines(file)))) if isinstance(node, ast.Call)]


def _callees(entry: TracebackType) -> Iterator[object]:
    """What the failing instruction called. Before Python 3.11, that may be any call on its line."""
    frame = entry.tb_frame
    code = frame.f_code
    end = None
    if hasattr(code, "co_positions"):
        end = next(itertools.islice(code.co_positions(), entry.tb_lasti // 2, None))[1::2]
    for call in _calls_in(code.co_filename) if "CALL" in _instruction(entry) else ():
        on_line = call.lineno <= entry.tb_lineno <= (call.end_lineno or 0)
        if (call.end_lineno, call.end_col_offset) == end or (end is None and on_line):
            yield eval(compile(ast.Expression(call.func), "<callee>", "eval"), {**frame.f_globals, **frame.f_locals})


def _package_of(callee: object) -> str:
    owner = getattr(callee, "__self__", callee)
    module = getattr(callee, "__module__", None) or (owner if inspect.isclass(owner) else type(owner)).__module__
    return str(module).partition(".")[0]


class OwnCode:
    """The user's files, and the package that holds the kernel even if it is installed."""

    def __init__(self, target: Target) -> None:
        self._package = target.module.__name__.partition(".")[0]
        folders = getattr(sys.modules.get(self._package), "__path__", [target.file])
        self._places = [Path(folder) for folder in ([target.file] if target.package else folders) if folder]

    def _holds(self, entry: TracebackType) -> bool:
        file = entry.tb_frame.f_code.co_filename
        return is_users(file) or any(map(Path(file).is_relative_to, self._places))

    def _is_own_compiled(self, callee: object) -> bool:
        while isinstance(callee, functools.partial):
            callee = callee.func
        if inspect.isfunction(getattr(callee, "__func__", callee)) or inspect.isclass(callee):
            return False
        package = _package_of(callee)
        file = getattr(sys.modules.get(package), "__file__", None) or ""
        is_standard = package in sys.builtin_module_names or Path(file).parent.name == "lib-dynload"
        return package == self._package or not (package in _ARRAY_LIBRARIES or is_standard)

    def raised(self, error: BaseException) -> bool:
        """Whether it comes from an assert or a raise in this code, or from a check in its compiled code."""
        *outer, last = _entries(error)
        frame = last.tb_frame
        if _instruction(last) == "RAISE_VARARGS":
            return self._holds(last) or frame.f_code.co_name.endswith("static_assert")
        if not isinstance(error, _CHECK_TYPES) or "incompatible function arguments" in str(error):
            return False
        if frame.f_globals.get("__name__") == "torch._ops" and frame.f_code.co_name == "__call__":
            return self._package == "torch" or str(frame.f_locals["self"]).partition(".")[0] not in _PYTORCH_OPERATORS
        if not self._holds(last) and any(map(self._holds, outer)):
            return False  # A library's own call of compiled code.
        try:
            return any(map(self._is_own_compiled, _callees(last)))
        except Exception:  # The callee cannot be named again, so nothing shows that this is deliberate.
            return False

    def cause_of(self, error: BaseException) -> BaseException:
        """Compilers and interpreters wrap what the kernel raises."""
        while error.__cause__ is not None and error.__cause__.__traceback__ and not self._holds(_entries(error)[-1]):
            error = error.__cause__
        return error

    def last_line(self, error: BaseException) -> tuple[str, int] | None:
        """The file and line of this code that ran last."""
        own = [entry for entry in (*_entries(error), *_entries(self.cause_of(error))) if self._holds(entry)]
        return (own[-1].tb_frame.f_code.co_filename, own[-1].tb_lineno) if own else None
