"""Records the attention of a running PyTorch model."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import os
import threading
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Callable

from attnfuzz.api.arrays import header_of, on_host, write_new
from attnfuzz.api.autocast import autocast_type, rounded
from attnfuzz.api.call import Call, is_causal_bias

_PARAMETERS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale", "enable_gqa")
_LARGEST_SCALE = 2.0**64  # That of a recording.


@dataclasses.dataclass
class Capture:
    """What has been recorded so far."""

    folder: Path
    files: list[Path] = dataclasses.field(default_factory=list)
    bytes: int = 0
    skipped: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)  # By reason.


class _Recorder:
    def __init__(self, torch: Any, result: Capture, max_bytes: int) -> None:
        self._torch, self._result, self._max_bytes = torch, result, max_bytes
        self._lock = threading.Lock()
        self._thread = threading.local()
        self._number = 0
        self.active = True

    def _invoke(self, function: Callable[..., Any], arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        bias: Any = keywords.get("attn_mask", arguments[3] if len(arguments) > 3 else None)
        if is_causal_bias(bias):  # It acts only on what the module holds, which is now our wrapper.
            wrapper = self._torch.nn.functional.scaled_dot_product_attention
            return bias.__torch_function__(wrapper, (), arguments, keywords)
        return function(*arguments, **keywords)

    def call(self, function: Callable[..., Any], arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        compiling = getattr(getattr(self._torch, "compiler", None), "is_compiling", bool)()
        if compiling or not self.active or getattr(self._thread, "inside", False):
            return self._invoke(function, arguments, keywords)
        self._thread.inside = True  # One call may come both ways: through the module, and through the mode.
        try:
            out = self._invoke(function, arguments, keywords)
            with self._lock:
                if reason := self._record({**dict(zip(_PARAMETERS, arguments)), **keywords}, out):
                    self._result.skipped[reason] += 1
            return out
        finally:
            self._thread.inside = False

    def _record(self, named: dict[str, Any], out: Any) -> str | None:
        """Returns why it could not."""
        torch, result = self._torch, self._result
        inputs = tuple(named.pop(name) for name in _PARAMETERS[:3])
        if out.dtype not in (torch.float16, torch.bfloat16, torch.float32):
            return f"of type {out.dtype}"
        if (
            out.is_nested
            or out.is_meta
            or type(out) is not torch.Tensor
            or torch._C._functorch.is_functorch_wrapped_tensor(out)
        ):
            return "with nested, meta, distributed or traced tensors"
        too_large = f"past max_bytes={self._max_bytes}"
        if result.bytes + sum(x.numel() for x in inputs) * out.element_size() > self._max_bytes:
            return too_large  # Before anything is copied from the device.
        if inputs[1].shape[-2] != inputs[2].shape[-2]:
            return "with K and V of different lengths"
        if not abs(named.get("scale") or 0) <= _LARGEST_SCALE:
            return "with a scale that is NaN or beyond 2^64"
        dropout = named.pop("dropout_p", 0)
        (q, k, v), named = rounded(autocast_type(out), inputs, named)
        try:
            call = Call(q, k, v, {**named, "layout": "BHSD"})
            if not dropout:
                call.add_results(on_host("out", out), None)
        except (TypeError, ValueError) as error:  # PyTorch has taken the call, so the model must go on.
            return f"that attnfuzz cannot read ({error})"
        call.metadata["kernel"] = "captured"
        size = len(header_of(call.tensors, call.metadata)) + sum(array.nbytes for array in call.tensors.values())
        if result.bytes + size > self._max_bytes:
            return too_large
        try:
            result.files.append(self._write(call))
        except OSError as error:  # The model's run may be worth more than its recording.
            return f"that could not be written ({error.strerror})"
        result.bytes += size
        return None

    def _write(self, call: Call) -> Path:
        while True:  # An earlier capture, or another process, may use the same folder.
            path = self._result.folder / f"{self._number:06d}.safetensors"
            self._number += 1
            with contextlib.suppress(FileExistsError):
                write_new(path, call.tensors, call.metadata)
                return path


@contextlib.contextmanager
def capture(folder: str | os.PathLike[str], max_bytes: int = 1 << 30) -> Iterator[Capture]:
    """Writes each call of scaled_dot_product_attention to `folder` as a recording, until they take `max_bytes`.

    Warns at the end if calls were left out, or if there were none.
    """
    import torch

    result = Capture(Path(folder).absolute())
    result.folder.mkdir(parents=True, exist_ok=True)
    recorder = _Recorder(torch, result, max_bytes)
    functional, built_in = torch.nn.functional, torch._C._nn.scaled_dot_product_attention
    original = functional.scaled_dot_product_attention

    # The mode sees a function that was imported by name. The wrapper sees other threads, and the call that PyTorch's
    # own MultiheadAttention makes while the mode is suspended.
    class Mode(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
        def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if function is built_in:
                return recorder.call(function, args, kwargs or {})
            return function(*args, **(kwargs or {}))

    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        return recorder.call(original, arguments, keywords)

    functional.scaled_dot_product_attention = wrapper
    try:
        with Mode():
            yield result
    finally:
        functional.scaled_dot_product_attention = original
        recorder.active = False  # A module that was imported meanwhile may keep the wrapper.
    if result.skipped:
        reasons = "; ".join(f"{count} {reason}" for reason, count in result.skipped.items())
        warnings.warn(f"attnfuzz.capture recorded {len(result.files)} calls, and left out {reasons}", stacklevel=3)
    elif not result.files:
        advice = 'run the model without torch.compile, and in transformers with attn_implementation="sdpa"'
        warnings.warn(f"attnfuzz.capture saw no call of scaled_dot_product_attention: {advice}", stacklevel=3)
