"""What an exception from a kernel means, and how to say it in one line."""

from __future__ import annotations

import linecache
import re
import traceback

from attnfuzz.declaration import Refused
from attnfuzz.worker.protocol import ERROR, REFUSED, Reply

_LONGEST_MESSAGE = 400
_GAP = " ... "
_OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|bad_alloc|_ALLOC_FAILED|RESOURCE_EXHAUSTED", re.I)
_DEVICE_ERROR = re.compile(
    r"(CUDA|HIP|cuDNN)( driver)? error|Error \[(CUDA|HIP)\]|cudaError|CUDA_ERROR_|illegal memory access"
    r"|device-side assert|CU(BLAS|DNN)_STATUS_(EXECUTION_FAILED|INTERNAL_ERROR)"
)
_UNSUPPORTED = re.compile(r"_STATUS_NOT_SUPPORTED")
_INTERNAL_ERROR = re.compile(r"INTERNAL ASSERT FAILED|internal (compiler )?error|^INTERNAL:", re.I)


class BadResult(Exception):
    """The kernel returned, but not what the call asks for."""


class DeviceFault(Exception):
    """Work that the call left on the device failed, and the device's context with it."""


def _statement(error: BaseException) -> str:
    """The source of the statement that raised, as far as its brackets reach."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    text, number = "", frame.lineno or 0
    for line in linecache.getlines(frame.filename)[number - 1 : number + 7]:
        text += " " + line.strip()
        if sum(map(text.count, "([{")) <= sum(map(text.count, ")]}")):
            break
    return text.strip()


def one_line(error: BaseException) -> str:
    """The exception's type and text. For one without text, such as a bare assert, its source stands in."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    text = " ".join(lines[:2] if lines and lines[0].endswith(":") else lines[:1])
    if not text and error.__traceback__ is not None:
        text = _statement(error)
    if not isinstance(error, (Refused, BadResult, DeviceFault)):
        text = f"{type(error).__name__}: {text}".removesuffix(": ")
    if len(text) <= _LONGEST_MESSAGE:
        return text
    half = (_LONGEST_MESSAGE - len(_GAP)) // 2  # C++ libraries put the cause last, after a path and a signature.
    return text[:half] + _GAP + text[-half:]


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(str(error)) is not None


def reply_for(error: Exception, promised: bool) -> Reply:
    """`promised` says that the call is valid and inside a declared domain."""
    text = str(error)
    if isinstance(error, DeviceFault):
        return Reply(ERROR, one_line(error), needs_restart=True)
    if isinstance(error, Refused) or is_out_of_memory(error):
        return Reply(REFUSED, one_line(error))
    if _DEVICE_ERROR.search(text) and not _UNSUPPORTED.search(text):
        return Reply(ERROR, one_line(error), needs_restart=True)
    failed = promised or isinstance(error, (BadResult, SystemError)) or _INTERNAL_ERROR.search(text)
    return Reply(ERROR if failed else REFUSED, one_line(error))
