"""Source text that makes one call with nothing but the kernel's own library."""

from __future__ import annotations

import ast
import inspect
import re
import sys

import attnfuzz
from attnfuzz.worker.serving import interpreter
from attnfuzz.worker.serving.loading import Target
from attnfuzz.worker.serving.protocol import Request
from attnfuzz.worker.signature.binding import HELPERS, Binding, literals, variant_of
from attnfuzz.worker.signature.conventions import Conventions
from attnfuzz.worker.signature.roles import Roles

_UNUSED_NAMES = " ".join(sorted({*attnfuzz.__all__} - {"kernel", "timed", "Refused"}))
_STAND_IN = f"""\
import contextlib
import sys
import types

# The kernel's file uses the fuzzer's decorator, which changes nothing about a call.
stand_in = types.SimpleNamespace(
    kernel=lambda f=None, **_: f or (lambda f: f), timed=contextlib.nullcontext, Refused=RuntimeError
)
for unused in "{_UNUSED_NAMES}".split():
    setattr(stand_in, unused, lambda *_, **__: None)
sys.modules.setdefault("attnfuzz", stand_in)
"""

_TO_DEVICE = """
def to_device(x):
    whole = x.as_strided((x.untyped_storage().nbytes() // x.itemsize,), (1,), 0).to({device!r}, copy=True)
    return whole.as_strided(x.shape, x.stride(), x.storage_offset())
"""


def _is_ours(node: ast.AST) -> bool:
    return any(isinstance(child, ast.Name) and child.id == "attnfuzz" for child in ast.walk(node))


class _WithoutAttnfuzz(ast.NodeTransformer):
    """Strips an adapter of its decorator, its marks and its annotations."""

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        node.decorator_list = [decorator for decorator in node.decorator_list if not _is_ours(decorator)]
        node.returns = None
        return self.generic_visit(node)

    def visit_arg(self, node: ast.arg) -> ast.AST:
        return ast.arg(node.arg)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST | None:
        return node.value and ast.copy_location(ast.Assign([node.target], self.visit(node.value)), node)

    def visit_With(self, node: ast.With) -> ast.AST | list[ast.stmt]:
        node.items = [item for item in node.items if not _is_ours(item)]
        self.generic_visit(node)
        return node if node.items else node.body

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        return ast.Name("RuntimeError") if ast.unparse(node) == "attnfuzz.Refused" else self.generic_visit(node)


def _defined(node: ast.stmt) -> set[str]:
    if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
        return {node.name}
    if isinstance(node, (ast.Import, ast.ImportFrom)):
        return {(alias.asname or alias.name).partition(".")[0] for alias in node.names}
    return {name.id for name in ast.walk(node) if isinstance(name, ast.Name) and isinstance(name.ctx, ast.Store)}


def _is_set_up(node: ast.stmt) -> bool:
    """A statement that is there for its effect: a call, or a change to another module's settings."""
    if isinstance(node, ast.Expr):
        return not isinstance(node.value, ast.Constant)
    return not _defined(node)


def _adapter_code(target: Target) -> str:
    """The adapter's function, and as much of its file as that needs."""
    statements = _WithoutAttnfuzz().visit(ast.parse(inspect.getsource(target.module))).body
    needed, kept = {target.attribute}, []
    while more := [s for s in statements if s not in kept and (_defined(s) & needed or _is_set_up(s))]:
        kept += more
        needed |= {name.id for statement in more for name in ast.walk(statement) if isinstance(name, ast.Name)}
    text = "\n".join(
        f"\n\n{ast.unparse(s)}\n\n" if isinstance(s, (ast.FunctionDef, ast.ClassDef)) else ast.unparse(s)
        for s in statements
        if s in kept
    )
    return re.sub(r"\n{4,}", "\n\n\n", text).strip() + "\n"


def _uses_attnfuzz() -> bool:
    """Whether some module of the user's holds this package or a part of it."""
    ours = sys.modules["attnfuzz"]
    modules = [module for name, module in list(sys.modules.items()) if name.partition(".")[0] == "attnfuzz"]
    parts = {id(ours), *(id(vars(module)[name]) for module in modules for name in ours.__all__ if name in vars(module))}
    others = (module for name, module in list(sys.modules.items()) if name.partition(".")[0] != "attnfuzz")
    return any(id(value) in parts for module in others for value in list(getattr(module, "__dict__", {}).values()))


def _call_lines(binding: Binding, function: str, roles: Roles, conventions: Conventions) -> list[str]:
    arguments = [*binding.positional, *(f"{name}={value}" for name, value in binding.keywords.items())]
    lines = [f"result = {function}(", *(f"    {argument}," for argument in arguments), ")"]
    if binding.returns_gradients:
        lines += ["*result, gradients = result", f"gradients = {binding.restore_gradients()}"]
    if conventions.lse == "none":
        lines.append("out, lse = result[0] if isinstance(result, (tuple, list)) else result, None")
    else:
        lines.append("out, lse = (*result, None)[:2] if isinstance(result, (tuple, list)) else (result, None)")
    if "out" in roles:
        lines.append(f"out = {binding.present('out')} if out is None else out")
    if binding.restore_out() != "out":
        lines.append(f"out = {binding.restore_out()}")
    if conventions.lse != "none":
        if "lse" in roles:
            lines.append(f"lse = {binding.present_lse()} if lse is None else lse")
        lines.append(f"lse = None if lse is None else {binding.restore_lse()}")
    if not binding.leaves:
        return lines
    lines.append(f"gradients = gradients_of(out, t, {binding.leaves!r})")
    return [f"t = as_leaves(t, {binding.leaves!r})", "with torch.enable_grad():", *(f"    {line}" for line in lines)]


def source_of(
    target: Target, roles: Roles, conventions: Conventions, arrays: str, device: str, request: Request
) -> str:
    """Defines run(t), which takes the ABI's tensors on the CPU and returns its outputs by name, in the ABI's order."""
    shapes = {name: wire.shape for name, wire in request.tensors.items()}
    binding = Binding(roles, conventions, variant_of(request.options, shapes, request.params))
    if target.package is not None:
        head, function = _adapter_code(target), target.attribute
    else:
        stand_in = _STAND_IN + "\n" if _uses_attnfuzz() else ""
        head, function = f"{stand_in}{target.imports}kernel = module.{target.attribute}\n", "kernel"
    if conventions.interpreted:
        head = interpreter.SWITCH_ON + head + "\n" + interpreter.MEND
    values = literals(request.options, shapes, request.params)
    lines = [line.format_map(values) for line in _call_lines(binding, function, roles, conventions)]
    helpers = [text for name, text in HELPERS.items() if any(f"{name}(" in line for line in lines)]
    if arrays == "torch" and device != "cpu":
        helpers.append(_TO_DEVICE.format(device=device))
        lines.insert(0, "host, t = t, {name: to_device(x) for name, x in t.items()}")
        written = ("k_cache", "v_cache", "k_descale", "v_descale") if {"k_cache", "k"} <= set(shapes) else ()
        lines += [f'host["{name}"].copy_(t["{name}"])' for name in written if name in shapes]
    value = "x.detach().cpu()" if binding.leaves else "x.cpu()" if arrays == "torch" else "numpy.asarray(x)"
    outputs = '("out", out), ("lse", lse)' + ", *gradients.items()" * ("dout" in shapes)
    lines.append(f"return {{name: {value} for name, x in [{outputs}] if x is not None}}")
    body = "".join(f"    {line}\n" for line in lines)
    run = ("\n@torch.no_grad()" if arrays == "torch" else "") + f"\ndef run(t):\n{body}"
    library = "" if f"import {arrays}" in head.splitlines() else f"import {arrays}\n"
    return f"# arrays: {arrays}\n" + "\n".join([library + head, *helpers, run])
