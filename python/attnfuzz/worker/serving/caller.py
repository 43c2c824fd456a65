"""Makes one call of the function, times it, and puts its results where the ABI wants them."""

from __future__ import annotations

import contextlib
from typing import Any, Callable

from attnfuzz.timing import Clock, timed
from attnfuzz.vocabulary import GRADIENTS
from attnfuzz.worker.serving.arrays import Array, Arrays, Tensors
from attnfuzz.worker.serving.failures import BadResult
from attnfuzz.worker.serving.protocol import Options
from attnfuzz.worker.signature.binding import Binding, Compiled, Variant, variant_of
from attnfuzz.worker.signature.conventions import Conventions
from attnfuzz.worker.signature.roles import Roles

_NO_GRAPH = contextlib.nullcontext()


class Caller:
    def __init__(self, function: Callable[..., Any], roles: Roles, conventions: Conventions, arrays: Arrays) -> None:
        self.function, self.roles, self.conventions, self.arrays = function, roles, conventions, arrays
        self._compiled: dict[Variant, Compiled] = {}
        self.clock, self.section_clock = arrays.clock(), arrays.clock()
        self._last: tuple[Any, Compiled | None] = (None, None)

    def prepare(self, t: Tensors, options: Options, params: dict[str, Any]) -> Call:
        shapes = {name: tensor.shape for name, tensor in t.items()}
        asked, code = self._last
        if code is None or asked != (options, shapes, params):
            variant = variant_of(options, shapes, params)
            if variant not in self._compiled:
                self._compiled[variant] = Binding(self.roles, self.conventions, variant).compile()
            code = self._compiled[variant]
            self._last = (dict(options), shapes, dict(params)), code
        return Call(self, code, t, options, shapes, params)


class Call:
    """Its steps are apart so that the probe can look at a result before it is judged to be malformed."""

    def __init__(
        self, caller: Caller, code: Compiled, t: Tensors, options: Options, shapes: Any, params: dict[str, Any]
    ) -> None:
        self._caller, self._code, self._t, self._options, self._shapes = caller, code, t, options, shapes
        if code.leaves:
            self._t = code.as_leaves(t, code.leaves)
        with self._graph():
            self._positional, self._keywords = code.arguments(self._t, options, shapes, params)
        self.out: object = None
        self.lse: object = None
        self._gradients: Any = None

    def _graph(self) -> contextlib.AbstractContextManager[object]:
        return self._caller.arrays.library.enable_grad() if self._code.leaves else _NO_GRAPH

    def run(self, repeats: int = 1, differentiates: bool = True) -> int:
        """Returns the nanoseconds of all repeats together, with their backward passes."""
        function, clock, section = self._caller.function, self._caller.clock, timed()
        positional, keywords = self._positional, self._keywords
        clock.reset()
        section.reset(self._caller.section_clock)
        try:
            with self._graph():
                for _ in range(max(repeats, 1)):
                    self.out = self.lse = self._gradients = None  # Frees the last ones outside the time.
                    clock.start()
                    result = function(*positional, **keywords)
                    clock.stop()
                    self._unpack(result)
                    del result
                    if self._code.leaves and differentiates:
                        self._differentiate(section.clock if section.used else clock)
        finally:
            self._caller.arrays.wait()  # Also after an exception, or the next call would get the blame.
        return (section.clock if section.used else clock).total()

    def _unpack(self, result: object) -> None:
        parts = list(result) if isinstance(result, (tuple, list)) else [result]
        if "dout" in self._caller.roles and len(parts) > 1 and isinstance(parts[-1], (tuple, list)):
            self._gradients = parts.pop()
        self.out, self.lse = (*parts, None, None)[:2]

    def _differentiate(self, clock: Clock) -> None:
        out = self.result()
        clock.start()
        self._gradients = self._code.gradients_of(out, self._t, self._code.leaves)
        clock.stop()

    def result(self) -> Array:
        """The output in the ABI's order."""
        if self.out is None and "out" in self._caller.roles:
            return self._t["out"]
        expected = self._code.expected_out(self._t, self._options, self._shapes)
        with self._graph():  # Or a view in another order would be cut off from the function's graph.
            return self._code.restore_out(self._checked("out", self.out, expected), self._options, self._shapes)

    def _checked(self, name: str, result: object, like: Array) -> Array:
        array = self._array(name, result)
        if array.shape != like.shape:
            raise BadResult(f"{name} has shape {list(array.shape)}, but the call needs {list(like.shape)}")
        if array.dtype != like.dtype and name != "dsinks":
            raise BadResult(f"{name} has type {array.dtype}, but the call needs {like.dtype}")
        return array

    def store_gradients(self) -> list[str]:
        """Returns their names."""
        gradients = self._gradients
        if "dout" not in self._t:
            return []
        if not self._code.leaves:
            if gradients is None or len(gradients) < 3:
                raise BadResult("the call has a dout, so the last result must be the tuple (dq, dk, dv)")
            given = zip(GRADIENTS, gradients, self._code.inputs(self._t, self._options, self._shapes))
            checked = [
                None if x is None and name == "dsinks" else self._checked(name, x, like) for name, x, like in given
            ]
            gradients = self._code.restore_gradients(checked, self._t, self._options, self._shapes)
        for name, gradient in gradients.items():
            self._caller.arrays.copy(self._t[name], gradient)
        return list(gradients)

    def store_out(self) -> None:
        if self.out is not None or "out" not in self._caller.roles:
            self._caller.arrays.copy(self._t["out"], self.result())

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
        target = self._t["lse"]
        if not self._code.lse_is_plain or lse.shape != target.shape:
            lse = self._code.restore_lse(lse, self._options, self._shapes)
        self._caller.arrays.copy(target, lse)
        return True

    def _array(self, name: str, result: object) -> Array:
        array = self._caller.arrays.accept(result)
        if array is None:
            library = self._caller.arrays.library.__name__
            raise BadResult(f"{name} is a {type(result).__name__}, but the call needs a {library} array")
        return array
