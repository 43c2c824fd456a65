"""Triton's interpreter, which runs a GPU kernel on the CPU. Triton chooses it as it reads each kernel's source."""

from __future__ import annotations

import os
import sys

DEVICE = "triton-interpreter"  # As runs are logged.
WRONG_DTYPES = ("bf16",)  # It multiplies their bits as integers.
NOTE = "Triton's interpreter runs it on the CPU: that tests its logic, but not a GPU's compiler, races or speed"

SWITCH_ON = 'import os\n\nos.environ["TRITON_INTERPRET"] = "1"\n'

# Source, since a reproducer needs it too.
MEND = '''
def mend_interpreter():
    """Brings Triton's interpreter into line with its compiler, in four ways that would get a sound kernel blamed."""
    import ast
    import dataclasses
    import functools
    import sys

    module = sys.modules.get("triton.runtime.interpreter")
    if not hasattr(module, "ASTTransformer") or hasattr(module, "is_mended"):
        return
    module.is_mended = True

    def visit_bool(self, node):  # `and` and `or` of blocks work element by element. It takes any block for true.
        bits, word = ("&", "and") if isinstance(node.op, ast.And) else ("|", "or")
        text = f"lambda a, b: (a != 0) {bits} (b() != 0) if getattr(a, 'shape', ()) else a {word} b()"

        def join(a, b):
            call = ast.parse(f"({text})(a, lambda: b)", mode="eval").body
            call.args[0], call.args[1].body = a, b
            return call

        return functools.reduce(join, self.generic_visit(node).values)

    def visit_function(self, node):  # A parameter that is annotated as int64 has that type. It goes by the value.
        self.generic_visit(node)
        for arg in node.args.args:
            if isinstance(arg.annotation, ast.Attribute) and arg.annotation.attr == "int64":
                cast = f"{arg.arg}.to({ast.unparse(arg.annotation)}) if hasattr({arg.arg}, 'to') else {arg.arg}"
                node.body.insert(0, ast.parse(f"{arg.arg} = {cast}").body[0])
        return node

    module.ASTTransformer.visit_BoolOp, module.ASTTransformer.visit_FunctionDef = visit_bool, visit_function

    def convert(values, source, target, rounding, other=getattr(module, "_convert_float", None)):
        # It rounds to fp8 wrongly, and makes numbers of its NaN. A GPU takes the nearest, and saturates.
        import numpy
        import torch

        types = {"fp8e4nv": "float8_e4m3fn", "fp8e5": "float8_e5m2", "fp16": "half", "bf16": "bfloat16"}
        types["fp32"], has_fp8 = "float", source.is_fp8() or target.is_fp8()
        if {source.name, target.name} - set(types) or not has_fp8 or "RTZ" in str(rounding):
            return other(values, source, target, rounding)
        given, wanted = (getattr(torch, types[x.name]) for x in (source, target))
        wide = torch.from_numpy(numpy.array(values).reshape(-1).view("uint8")).view(given).float()
        wide = wide.clamp(-torch.finfo(wanted).max, torch.finfo(wanted).max) if target.is_fp8() else wide
        return wide.to(wanted).view(torch.uint8).numpy().view(f"uint{target.primitive_bitwidth}").reshape(values.shape)

    module._convert_float = convert

    def unless_on_host(method, otherwise):  # Tensors may overlap. Its copies to the host and back cannot.
        return lambda *args: (method if sys.modules["torch"].cuda.is_initialized() else otherwise)(*args)

    executor, builder = module.GridExecutor, module.interpreter_builder
    executor._init_args_hst = unless_on_host(executor._init_args_hst, lambda _, args, kwargs: (args, kwargs))
    executor._restore_args_dev = unless_on_host(executor._restore_args_dev, lambda *_: None)
    if hasattr(builder.options, "sanitize_overflow"):  # A third of its time goes on checks that only debugging reads.
        builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)


mend_interpreter()
'''


def choose(device: str) -> None:
    """On the CPU, TRITON_INTERPRET=0 is left alone: another back end of Triton's may be meant."""
    if device == "cpu":
        os.environ.setdefault("TRITON_INTERPRET", "1")
    else:
        os.environ.pop("TRITON_INTERPRET", None)


def is_loaded() -> bool:
    return "triton.runtime.interpreter" in sys.modules and os.environ.get("TRITON_INTERPRET", "0") != "0"


def mend() -> None:
    if is_loaded():
        exec(MEND, {})


def has_run() -> bool:
    """Many libraries define Triton kernels that a call never reaches. The first launch leaves its grid behind."""
    return is_loaded() and hasattr(sys.modules["triton.runtime.interpreter"].interpreter_builder, "grid_dim")
