"""A Python function as a kernel: its descriptor, and its answer to each request."""

from __future__ import annotations

import dataclasses
import functools
import platform
import reprlib
import sys
from typing import Any, Callable

from attnfuzz.declaration import declaration_of
from attnfuzz.vocabulary import DTYPE_NAMES, GRADIENTS, LAYOUTS, NUMERIC_OPTIONS, OUTPUT_BITS
from attnfuzz.worker import StartError
from attnfuzz.worker.probing.probe import DeviceLost, NoCallWorks, Probe
from attnfuzz.worker.serving import interpreter, protocol
from attnfuzz.worker.serving.arrays import Tensors
from attnfuzz.worker.serving.caller import Caller
from attnfuzz.worker.serving.device import arrays_for
from attnfuzz.worker.serving.failures import BadResult, DeviceFault, is_out_of_memory, reply_for
from attnfuzz.worker.serving.loading import Target, adapters, version_of
from attnfuzz.worker.serving.origin import OwnCode
from attnfuzz.worker.serving.poison import Poisoner
from attnfuzz.worker.serving.protocol import Reply, Request
from attnfuzz.worker.serving.user_files import hash_of_sources, is_installed
from attnfuzz.worker.signature.conventions import (
    Conventions,
    Equalities,
    domain_text,
    tentative_layouts,
    unused_options,
    with_domain_read,
)
from attnfuzz.worker.signature.parameters import layers, parameters_of
from attnfuzz.worker.signature.roles import Roles, role_by_name
from attnfuzz.worker.signature.scales import check_declared
from attnfuzz.worker.signature.source import source_of

_WRAPPER = """\
Write a wrapper like this one, and name it with -k:

    def attend(q, k, v, is_causal=False, scale=None):
        # q is [batch, heads, q_len, head_dim]; k and v are [batch, heads, kv_len, head_dim].
        return {function}({arguments})  # Shaped like q."""
_LOGGED_LIBRARIES = ("triton", "flash_attn", "flashinfer", "jax", "ml_dtypes")


@dataclasses.dataclass(frozen=True)
class Settings:
    """The part of the worker's argument that concerns one kernel."""

    device: str = "cpu"
    threads: int = 0
    layout: str = ""
    params: dict[str, Any] = dataclasses.field(default_factory=dict)
    known: dict[str, Any] | None = None
    backward: bool | None = None


class Kernel:
    def __init__(
        self,
        target: Target,
        settings: Settings,
        announce: Callable[[dict[str, Any]], None],
        parse: Callable[[str], Equalities],
    ) -> None:
        """`announce` gets the best descriptor so far before each call of the probe. Raises StartError."""
        self._target, self._device, self._params = target, settings.device, settings.params
        self._wants_backward = settings.backward
        self._own = OwnCode(target)
        self._declare(settings, parse)
        self._arrays = arrays_for(self._declared.arrays, settings.device, settings.threads)
        usual = ("f32", "f16", "bf16") if settings.device == "cpu" else ("f16", "bf16", "f32")
        wanted = self._declared.dtypes or usual
        self._dtypes = tuple(dtype for dtype in wanted if self._arrays.dtypes[DTYPE_NAMES[dtype]] is not None)
        self._lacks_bf16 = len(self._dtypes) < len(wanted)
        if not self._dtypes:
            raise StartError(f"{target.name}: bf16 in NumPy needs ml_dtypes (pip install ml_dtypes)")
        self._find_roles()
        self._sources = settings.known.get("sources", "") if settings.known else hash_of_sources()
        if settings.known and "conventions" in settings.known:
            self.conventions = Conventions.from_json(settings.known["conventions"])
        else:
            self.conventions = self._probe(
                settings.params, lambda conventions: announce(self._describe(self._marked(conventions)))
            )
            self._sources = hash_of_sources()  # With what its calls have imported.
        self._find_roles(self.conventions.options.mere)
        if not self._usable_dtypes(self.conventions):
            raise StartError(f"{target.name}: Triton's interpreter computes bf16 wrongly, so pass --device cuda")
        self._caller = Caller(target.function, self._roles, self.conventions, self._arrays)
        self._poisoner = Poisoner(self._arrays)

    def _declare(self, settings: Settings, parse: Callable[[str], Equalities]) -> None:
        name, kind = self._target.name, settings.device.partition(":")[0]
        try:
            declared = declaration_of(layers(self._target.function), kind)
        except (TypeError, ValueError) as error:
            raise StartError(f"{name}: {error}") from error
        self._equal = parse(declared.domain) if declared.domain else {}
        declared = with_domain_read(declared, self._equal)
        if declared.devices and kind not in declared.devices:
            raise StartError(f"{name} does not run on {kind}: pass --device {' or '.join(declared.devices)}")
        if settings.layout:
            if settings.layout.upper() not in LAYOUTS:
                raise StartError(f"--layout is one of {', '.join(LAYOUTS)}, not '{settings.layout}'")
            if self._target.package is None:  # An adapter's layout is no guess.
                declared = dataclasses.replace(declared, layout=(settings.layout.upper(),))
        self._declared = declared

    def _find_roles(self, mere: tuple[str, ...] = ()) -> None:
        name, params = self._target.name, self._params
        try:
            self._roles = roles = Roles(parameters_of(self._target.function), self._declared, params, mere)
            check_declared(roles, self._equal, self._arrays.dtypes)
        except StartError as error:
            raise StartError(f"{name}: {error}") from error
        if unfilled := roles.unfilled(params):
            problem = f"nothing is known to pass for {', '.join(unfilled)}. Give a value with --param {unfilled[0]}=..."
            raise self._needs_wrapper(problem)
        if not roles.forms:
            raise self._needs_wrapper("its parameters fit no form of attention; the first three are q, k and v")

    def _needs_wrapper(self, problem: str) -> StartError:
        known = {"q": "q", "k": "k", "v": "v", "causal": "is_causal", "scale": "scale"}
        required = (p for p in self._roles.parameters if p.default is p.empty)
        arguments = ", ".join(known.get(self._roles.of_name.get(p.name, ""), f"<{p.name}>") for p in required)
        wrapper = _WRAPPER.format(function=self._target.attribute, arguments=arguments)
        return StartError(f"{self._target.name}: {problem}\n{wrapper}")

    def _probe(self, params: dict[str, Any], announce: Callable[[Conventions], None]) -> Conventions:
        function, roles, declared = self._target.function, self._roles, self._declared
        probe = Probe(
            function, roles, declared, self._arrays, self._dtypes, params, self._equal, self._wants_backward, announce
        )
        try:
            return self._marked(probe.run(is_users=self._target.package is None))
        except NoCallWorks as error:
            device = " If it needs a GPU, pass --device cuda." if self._device == "cpu" else ""
            raise self._needs_wrapper(f"no call works.{device} The first, {error}") from error

    def _marked(self, conventions: Conventions) -> Conventions:
        """Says whether Triton's interpreter runs it. An adapter may not have been called yet."""
        if not interpreter.has_run() and not ("triton" in self._declared.libraries and interpreter.is_loaded()):
            return conventions
        if "torch" in sys.modules and sys.modules["torch"].cuda.is_initialized():
            raise StartError(
                f"{self._target.name} moves its tensors to a GPU, but under --device cpu Triton interprets it: "
                "pass --device cuda, or set TRITON_INTERPRET=0"
            )
        return dataclasses.replace(conventions, interpreted=True)

    def _usable_dtypes(self, conventions: Conventions) -> tuple[str, ...]:
        wrong = interpreter.WRONG_DTYPES if conventions.interpreted else ()
        return tuple(dtype for dtype in self._dtypes if dtype not in wrong)

    def _bound_options(self) -> str:
        """Clauses for the numeric options that a partial has fixed."""
        partials = [layer for layer in layers(self._target.function) if isinstance(layer, functools.partial)]
        bound = {role_by_name(name): value for layer in reversed(partials) for name, value in layer.keywords.items()}
        numbers = {role: bound[role] for role in NUMERIC_OPTIONS if isinstance(bound.get(role), (int, float))}
        return "".join(f" {role}={value!r}" for role, value in numbers.items() if value > 0)

    def descriptor(self) -> dict[str, Any]:
        return {**self._describe(self.conventions), **self._arrays.memory()}

    def _unvaried(self) -> list[str]:
        """The parameters that no case sets, with what they hold. The harness knows those of --param."""
        values = {
            p.name: 0.0 if p.default is p.empty else p.default
            for p in self._roles.parameters
            if self._roles.of_name.get(p.name, "dropout_p") == "dropout_p" and p.name not in self._params
        }
        for layer in layers(self._target.function):
            values.update(layer.keywords if isinstance(layer, functools.partial) else {})
        return [f"{name}={reprlib.repr(value)}" for name, value in values.items()]

    def _describe(self, conventions: Conventions) -> dict[str, Any]:
        target, declared = self._target, self._declared
        libraries = [*declared.libraries, *([target.package] if target.package else [])]
        versions = {name: version_of(name) for name in (*libraries, *_LOGGED_LIBRARIES) if name in sys.modules}
        roles = Roles(parameters_of(target.function), declared, self._params, conventions.options.mere)
        dtypes = self._usable_dtypes(conventions) or self._dtypes
        unused = unused_options(roles, declared, conventions, self._equal)
        if target.package is not None:
            unused = dict.fromkeys(unused, "the adapter does not take it")
        if self._lacks_bf16:
            unused["dtype"] = "NumPy needs the package ml_dtypes for bf16"
        if dtypes != self._dtypes:
            unused["dtype"] = "Triton's interpreter computes bf16 wrongly"
        package = libraries[0] if target.package else target.module.__name__ if is_installed(target.file) else None
        backward = conventions.backward
        outputs = ("out", *["lse"] * (conventions.lse != "none"), *(() if backward.no_gradients else GRADIENTS))
        optional = {"version": package and version_of(package), "example": conventions.example}
        return {
            "name": target.name,
            "domain": domain_text(roles, declared, conventions, dtypes, self._equal) + self._bound_options(),
            "tentative": tentative_layouts(self._roles, declared),
            "allow": list(declared.allow),
            "invariant": ",".join(declared.invariant),
            "empty_rows": declared.empty_rows,
            "padded_rows": declared.padded_rows,
            "outputs": _output_bits(*outputs),
            "device": self._device,
            "file": target.file,
            "versions": {
                "python": platform.python_version(),
                **self._arrays.versions(),
                **{name: version for name, version in versions.items() if version},
            },
            "compiles": declared.compiles,
            "notes": [*declared.notes, *[interpreter.NOTE] * conventions.interpreted, *conventions.notes],
            "interpreter": interpreter.DEVICE if conventions.interpreted else "",
            "unused": unused,
            "unvaried": self._unvaried(),
            "backward": adapters()[target.name].get("backward", "") if target.package else backward.name,
            "tests_backward": target.package is None and bool(backward.is_own or declared.backward),
            "no_gradients": backward.no_gradients,
            "sources": self._sources,
            "conventions": dataclasses.asdict(conventions),
            **{key: value for key, value in optional.items() if value},
        }

    def source(self, request: Request) -> str:
        return source_of(self._target, self._roles, self.conventions, self._declared.arrays, self._device, request)

    def run(self, arena: memoryview, request: Request) -> Reply:
        self._out_of_memory = False
        reply = self._answer(arena, request)
        if reply.needs_restart:
            return reply
        try:
            self._arrays.store()  # A call that was declined may have written where it must not, too.
        except DeviceFault as error:
            return reply_for(error, promised=True, own=self._own)
        self._arrays.release(self._out_of_memory)
        return reply if self._arrays.on_host else reply._replace(free_bytes=self._arrays.memory().get("free_bytes", -1))

    def _answer(self, arena: memoryview, request: Request) -> Reply:
        t: Tensors = {}
        try:
            t = self._arrays.load(arena, request)
            return self._call(t, request)
        except Exception as error:
            self._out_of_memory = is_out_of_memory(error)
            invalid = bool(t) and _is_invalid(request)
            if invalid and isinstance(error, BadResult):
                return Reply(protocol.OK)  # It returned where it should have raised, and that is the finding.
            reply = reply_for(error, promised=self._declared.domain is not None, own=self._own)
            if invalid and reply.needs_restart:  # An error would count as the rejection that the call deserves.
                raise DeviceLost(reply.message) from error
            return reply._replace(status=protocol.REFUSED) if invalid else reply

    def _call(self, t: Tensors, request: Request) -> Reply:
        call = self._caller.prepare(t, request.options, request.params)
        poisoned = request.repeats <= 1  # Repeats are for timing, which filling memory would disturb.
        if poisoned:
            self._poisoner.begin(t["out"], *([t[name] for name in GRADIENTS if name in t] if "dout" in t else ()))
        try:
            ns = call.run(request.repeats)
        finally:
            self._poisoner.end()
        call.store_out()
        return Reply(protocol.OK, "", ns, _output_bits("out", *["lse"] * call.store_lse(), *call.store_gradients()))


@functools.cache
def _output_bits(*written: str) -> int:
    return sum(OUTPUT_BITS[name] for name in written)


def _is_invalid(request: Request) -> bool:
    """Whether the call breaks one of the rules that a case may break on purpose."""
    t = request.tensors  # The kernel may have reshaped its own in place.
    if "block_table" in t or "cu_seqlens_q" in t:
        return False
    if "k_cache" in t:
        return bool(request.options["max_kv_len"] > t["k_cache"].shape[2])
    return bool(t["k"].shape[2] != t["v"].shape[2] or t["q"].shape[1] % max(t["k"].shape[1], 1))
