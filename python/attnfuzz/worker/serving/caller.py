"""Makes one call of the function, times it, and puts its results where the ABI wants them."""

from __future__ import annotations

from typing import Any, Callable

from attnfuzz.timing import timed
from attnfuzz.worker.serving.arrays import Array, Arrays, Tensors
from attnfuzz.worker.serving.failures import BadResult
from attnfuzz.worker.serving.protocol import Options
from attnfuzz.worker.signature.binding import Binding, Compiled, Variant, variant_of
from attnfuzz.worker.signature.conventions import Conventions
from attnfuzz.worker.signature.roles import Roles


class Caller:
    def __init__(self, function: Callable[..., Any], roles: Roles, conventions: Conventions, arrays: Arrays) -> None:
        self.function, self.roles, self.conventions, self.arrays = function, roles, conventions, arrays
        self._compiled: dict[Variant, Compiled] = {}
        self.clock, self.section_clock = arrays.clock(), arrays.clock()

    def prepare(self, t: Tensors, options: Options, params: dict[str, Any]) -> Call:
        shapes = {name: tensor.shape for name, tensor in t.items()}
        variant = variant_of(options, shapes, params)
        if variant not in self._compiled:
            self._compiled[variant] = Binding(self.roles, self.conventions, variant).compile()
        return Call(self, self._compiled[variant], t, options, shapes, params)


class Call:
    """Its steps are apart so that the probe can look at a result before it is judged to be malformed."""

    def __init__(
        self, caller: Caller, code: Compiled, t: Tensors, options: Options, shapes: Any, params: dict[str, Any]
    ) -> None:
        self._caller, self._code, self._t, self._options, self._shapes = caller, code, t, options, shapes
        self._positional, self._keywords = code.arguments(t, options, shapes, params)
        self.out: object = None
        self.lse: object = None

    def run(self, repeats: int = 1) -> int:
        """Returns the nanoseconds of all repeats together."""
        function, clock, section = self._caller.function, self._caller.clock, timed()
        positional, keywords = self._positional, self._keywords
        clock.reset()
        section.reset(self._caller.section_clock)
        try:
            for _ in range(max(repeats, 1)):
                result = None  # Frees the last one outside the time.
                clock.start()
                result = function(*positional, **keywords)
                clock.stop()
        finally:
            self._caller.arrays.wait()  # Also after an exception, or the next call would get the blame.
        self.out, self.lse = (*result, None, None)[:2] if isinstance(result, (tuple, list)) else (result, None)
        return (section.clock if section.used else clock).total()

    def store_out(self) -> None:
        if self.out is None and "out" in self._caller.roles:
            return
        target = self._t["out"]
        out = self._array("out", self.out)
        expected = self._code.expected_out(self._t, self._options, self._shapes).shape
        if out.shape != expected:
            raise BadResult(f"out has shape {list(out.shape)}, but the call needs {list(expected)}")
        if out.dtype != target.dtype:
            raise BadResult(f"out has type {out.dtype}, but the call needs {target.dtype}")
        self._caller.arrays.copy(target, self._code.restore_out(out, self._options, self._shapes))

    def lse_fits(self) -> bool:
        """Whether the second result has the shape of an LSE, give or take axes of size 1."""
        lse = self._caller.arrays.accept(self.lse)
        expected = self._code.expected_lse(self._options, self._shapes)
        return lse is not None and [size for size in lse.shape if size != 1] == [size for size in expected if size != 1]

    def store_lse(self) -> bool:
        """Returns whether there is one."""
        if self._caller.conventions.lse == "none" or "lse" not in self._t:
            return False
        if self.lse is None and "lse" not in self._caller.roles:
            return False
        if self.lse is None:
            self.lse = self._code.lse_in_place(self._t, self._options, self._shapes)
        lse = self._array("lse", self.lse)
        expected = self._code.expected_lse(self._options, self._shapes)
        if lse.shape != expected and not self.lse_fits():
            raise BadResult(f"lse has shape {list(lse.shape)}, but the call needs {list(expected)}")
        self._caller.arrays.copy(self._t["lse"], self._code.restore_lse(lse, self._options, self._shapes))
        return True

    def _array(self, name: str, result: object) -> Array:
        array = self._caller.arrays.accept(result)
        if array is None:
            library = self._caller.arrays.library.__name__
            raise BadResult(f"{name} is a {type(result).__name__}, but the call needs a {library} array")
        return array
