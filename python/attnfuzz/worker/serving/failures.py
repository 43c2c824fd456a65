"""What an exception from a kernel means, and how to say it in one line."""

from __future__ import annotations

import linecache
import os
import re
import traceback

from attnfuzz.declaration import Refused
from attnfuzz.worker.serving.origin import OwnCode
from attnfuzz.worker.serving.protocol import ERROR, REFUSED, Reply

_LONGEST_MESSAGE = 400
_GAP = " ... "
_RAISED_AT = "; raised at "  # As in triage/causes.h.
_OUT_OF_MEMORY = re.compile(
    r"out of memory|can't allocate memory|bad_alloc|_ALLOC(ATION)?_FAILED|RESOURCE_EXHAUSTED", re.I
)
_TILE_TOO_LARGE = "out of resource: "  # Triton's words for a lack of shared memory or registers.
_DEVICE_ERROR = re.compile(
    r"(CUDA|HIP|cuDNN)( driver)? error|Error \[(CUDA|HIP)\]|cudaError|CUDA_ERROR_|illegal memory access"
    r"|device-side assert|CU(BLAS|DNN)_STATUS_(EXECUTION_FAILED|INTERNAL_ERROR)"
)
_DEVICE_DECLINES = re.compile(r"_STATUS_NOT_SUPPORTED")
_UNSUPPORTED = re.compile(
    r"(not|n't|no)[ _](currently |yet |be )?(support|implemented)|unsupported|unimplemented|only support|supports? only"
    r"|supported only|\bNYI\b|No available kernel|No viable backend|no kernel found to launch"
    r"|No (valid )?(execution plans|engine configs)",
    re.I,
)
# Python and PyTorch use the same words for plain mistakes.
_MISTAKE = re.compile(r"unsupported (operand|operation|format)|not supported between|object (does not|doesn't) support")
_INTERNAL_ERROR = re.compile(r"INTERNAL ASSERT FAILED|internal (compiler )?error|^INTERNAL:", re.I)


class BadResult(Exception):
    """The kernel returned, but not what the call asks for."""


class DeviceFault(Exception):
    """Work that the call left on the device failed, and the device's context with it."""


def _statement(file: str, number: int) -> str:
    """The source that starts on that line, as far as its brackets reach."""
    text = ""
    for line in linecache.getlines(file)[number - 1 : number + 7]:
        text += " " + line.strip()
        if sum(map(text.count, "([{")) <= sum(map(text.count, ")]}")):
            break
    return text.strip()


def one_line(error: BaseException) -> str:
    """The exception's type and text. For one without text, such as a bare assert, its source stands in."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    text = " ".join(lines[:2] if lines and lines[0].endswith(":") else lines[:1])
    if not text and error.__traceback__ is not None:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        text = _statement(frame.filename, frame.lineno or 0)
    if not isinstance(error, (Refused, BadResult, DeviceFault)):
        text = f"{type(error).__name__}: {text}".removesuffix(": ")
    if len(text) <= _LONGEST_MESSAGE:
        return text
    half = (_LONGEST_MESSAGE - len(_GAP)) // 2  # C++ libraries put the cause last, after a path and a signature.
    return text[:half] + _GAP + text[-half:]


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(str(error)) is not None


def loses_device(error: Exception) -> bool:
    """Whether the worker needs a new context after it."""
    if isinstance(error, Refused) or (is_out_of_memory(error) and not isinstance(error, DeviceFault)):
        return False
    text = str(error)
    return isinstance(error, DeviceFault) or bool(_DEVICE_ERROR.search(text) and not _DEVICE_DECLINES.search(text))


def _is_deliberate(error: Exception, own: OwnCode) -> bool:
    if isinstance(error, (BadResult, SystemError)) or _INTERNAL_ERROR.search(str(error)):
        return False
    cause = own.cause_of(error)
    for layer in (error, cause):
        text = str(getattr(layer, "error_message", layer))  # Triton's whole text quotes the source around the error.
        if isinstance(layer, NotImplementedError) or (_UNSUPPORTED.search(text) and not _MISTAKE.search(text)):
            return True
    return type(cause).__name__ == "CompileTimeAssertionFailure" or own.raised(cause)


def reply_for(error: Exception, promised: bool, own: OwnCode) -> Reply:
    """`promised` says that the call is inside a declared domain."""
    message, lost = one_line(error), loses_device(error)
    declines = isinstance(error, Refused) or is_out_of_memory(error) or _TILE_TOO_LARGE in str(error)
    if not lost and (declines or (not promised and _is_deliberate(error, own))):
        return Reply(REFUSED, message)
    if place := own.last_line(error):
        source = _statement(*place)[:_LONGEST_MESSAGE]
        message += f"{_RAISED_AT}{os.path.basename(place[0])}:{place[1]}: {source}".removesuffix(": ")
    return Reply(ERROR, message, needs_restart=lost)
