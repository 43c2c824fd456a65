"""The parameters of any callable, those that `inspect` cannot read included."""

from __future__ import annotations

import ast
import contextlib
import functools
import inspect
import re
import sys
from inspect import Parameter
from typing import Any

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)


def declared_parameters(function: Any) -> list[Parameter]:
    """Python 3.14 defers annotations, which may name a type that only a type checker imports. None is evaluated."""
    if sys.version_info < (3, 14):
        return list(inspect.signature(function).parameters.values())
    import annotationlib

    return list(inspect.signature(function, annotation_format=annotationlib.Format.STRING).parameters.values())


def _derives_from(kind: type, module: str, name: str) -> bool:
    return any((base.__module__, base.__name__) == (module, name) for base in kind.__mro__)


def is_autograd_function(value: object) -> bool:
    return inspect.isclass(value) and _derives_from(value, "torch.autograd.function", "Function")


def layers(function: Any) -> list[Any]:
    """The callable and, in turn, each that it forwards to. A declaration may sit on any of them."""
    owner = getattr(function, "__self__", None)
    if isinstance(function, functools.partial):
        return [function, *layers(function.func)]
    if is_autograd_function(owner):
        return [function, owner, function.__self__.forward]
    if _derives_from(type(function), "torch.nn.modules.module", "Module"):
        return [function, function.forward]
    return [function, type(function).__call__]


def _of_forward(kind: Any) -> list[Parameter]:
    """Function.apply takes no keywords, and supplies `ctx` unless the class has a setup_context."""
    has_context = next(base for base in kind.__mro__ if "setup_context" in vars(base)).__module__.startswith("torch.")
    parameters = declared_parameters(kind.forward)[has_context:]
    return [p.replace(kind=Parameter.POSITIONAL_ONLY) for p in parameters if p.kind in _POSITIONAL]


def _of_schema(schema: Any) -> list[Parameter]:
    return [
        Parameter(
            argument.name,
            Parameter.KEYWORD_ONLY if argument.kwarg_only else Parameter.POSITIONAL_OR_KEYWORD,
            default=argument.default_value if argument.has_default_value() else Parameter.empty,
        )
        for argument in schema.arguments
    ]


def _of_docstring(text: str) -> list[Parameter]:
    """PyTorch's and pybind11's built-ins open their docstring with a signature."""
    found = re.match(r"\s*\w+(\(.*?\))\s*(->|$)", text, re.DOTALL | re.MULTILINE)
    try:
        definition = ast.parse(f"def f{found[1] if found else '()'}: ...").body[0]
    except SyntaxError:
        return []
    assert isinstance(definition, ast.FunctionDef)
    arguments = definition.args
    positional = arguments.posonlyargs + arguments.args
    defaults = [None] * (len(positional) - len(arguments.defaults)) + arguments.defaults + arguments.kw_defaults
    parameters = []
    for argument, node in zip(positional + arguments.kwonlyargs, defaults):
        default = Parameter.empty if node is None else None
        with contextlib.suppress(ValueError):  # It is enough to know that there is a default.
            default = default if node is None else ast.literal_eval(node)
        kind = Parameter.POSITIONAL_OR_KEYWORD if argument in positional else Parameter.KEYWORD_ONLY
        parameters.append(Parameter(argument.arg, kind, default=default))
    return parameters


def _of_partial(function: functools.partial[Any]) -> list[Parameter]:
    """What a partial has bound stays as it is."""
    parameters: list[Parameter] = []
    by_keyword = False
    for parameter in _listed(function.func)[len(function.args) :]:
        if parameter.name in function.keywords:
            by_keyword = True
        elif by_keyword and parameter.kind in _POSITIONAL:
            parameters.append(parameter.replace(kind=Parameter.KEYWORD_ONLY))
        else:
            parameters.append(parameter)
    return parameters


def _listed(function: Any) -> list[Parameter]:
    if isinstance(function, functools.partial):
        return _of_partial(function)
    if is_autograd_function(getattr(function, "__self__", None)):
        return _of_forward(function.__self__)
    if _derives_from(type(function), "torch.nn.modules.module", "Module"):
        return _listed(function.forward)
    if type(function).__module__ in ("torch._ops", "torch._library.custom_ops"):
        operator = getattr(function, "_opoverload", None) if "custom_ops" in type(function).__module__ else function
        return _of_schema(getattr(operator, "default", operator)._schema)  # type: ignore[union-attr]
    try:
        return declared_parameters(function)
    except (TypeError, ValueError):
        return _of_docstring(function.__doc__ or "")


def parameters_of(function: Any) -> list[Parameter]:
    """Without *args: where that, or an unreadable signature, hides q, k and v, they are put in."""
    listed = _listed(function)
    parameters = [p for p in listed if p.kind != Parameter.VAR_POSITIONAL]
    if len(parameters) < len(listed) or not listed:
        count = sum(p.kind in _POSITIONAL for p in parameters)
        parameters[count:count] = [Parameter(name, Parameter.POSITIONAL_ONLY) for name in ("q", "k", "v")[count:]]
    return parameters
