"""The verdict on one call, and its exact answer."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from attnfuzz.api import server
from attnfuzz.api.arrays import Array, is_torch, like, on_host, type_name
from attnfuzz.api.autocast import autocast_type, rounded
from attnfuzz.api.call import Call
from attnfuzz.vocabulary import GRADIENTS


class UndecidedWarning(UserWarning):
    """The inputs cannot tell a right kernel from a wrong one."""


class _Results(NamedTuple):
    answer: Any
    lse: Any
    budget: Any


class Reference(_Results):
    """The tuple (answer, lse, budget), in f64. An element passes if abs(out - answer) <= budget.

    A row passes if the length of out - answer along the channels is at most its `row_budget`.
    """

    lse_budget: Any
    row_budget: Any
    grads: tuple[Any, ...] = ()  # With dout: dq, dk and dv, and then the gradient of any sinks.
    grad_budgets: tuple[Any, ...] = ()  # Infinite where nothing is asked.


def _wrong_form(call: Call, name: str, result: Array) -> str | None:
    q, shape = call.tensors["q"], call.out_shape if name == "out" else call.shapes[name[1:]]
    if result.shape != shape:
        return f"{name} has shape {list(result.shape)}, but should have {list(shape)}"
    if (
        name != "dsinks"
        and type_name(q) in ("f16", "bf16", "f32")
        and result.dtype != q.dtype
        and result.itemsize <= q.itemsize
    ):
        return f"{name} is {type_name(result)}, but should be {type_name(q)} like q, or wider"
    return None


def _named_gradients(dout: Any, grads: Any) -> dict[str, Array]:
    if dout is None and grads is None:
        return {}
    if dout is None or not isinstance(grads, (tuple, list)) or len(grads) not in (3, 4):
        raise TypeError("gradients take both dout= and grads=(dq, dk, dv), where that of any sinks may follow")
    if all(x is None for x in grads):
        raise ValueError("every gradient in grads is None: do the inputs require grad, and has backward() run?")
    return {name: on_host(name, x) for name, x in zip(GRADIENTS, grads) if x is not None}


class _Question:
    """One output, which can be judged under other keywords and settings than it came with."""

    def __init__(
        self, inputs: tuple[Any, ...], out: Any, lse: Any, dout: Any, grads: Any, keywords: Mapping[str, Any]
    ) -> None:
        self.inputs, self.keywords = inputs, keywords
        self.gradients = _named_gradients(dout, grads)
        self.dout = None if dout is None else on_host("dout", dout)
        self.half = out.dtype if is_torch(out) and out.element_size() == 2 else None
        self.out, self.lse = on_host("out", out), None if lse is None else on_host("lse", lse)

    def call(self, **changed: Any) -> Call:
        q, k, v = self.inputs
        if self.keywords.get("out_dtype") is None:  # It counts only beside an fp8 q.
            changed["out_dtype"] = type_name(self.out)
        return Call(q, k, v, {**self.keywords, **changed})

    def under_autocast(self) -> _Question | None:
        """With the inputs that autocast to the type of `out` would give the kernel. None if it would change none."""
        other = copy.copy(self)
        other.inputs, other.keywords = rounded(self.half, self.inputs, self.keywords)
        pairs = zip([*self.inputs, *self.keywords.values()], [*other.inputs, *other.keywords.values()])
        return other if any(given is not cast for given, cast in pairs) else None

    def result(self, question: str, settings: Mapping[str, Any], call: Call) -> dict[str, Any]:
        __tracebackhide__ = True
        if "dsinks" in self.gradients and "sinks" not in call.shapes:
            raise ValueError("grads has a fourth gradient, but the call has no sinks")
        if self.dout is not None:
            call.add_dout(self.dout)
        for name, result in {"out": self.out, **self.gradients}.items():
            if problem := _wrong_form(call, name, result):
                raise AssertionError(f"FAIL {problem}")
        call.add_results(self.out, self.lse)
        call.add_gradients(self.gradients)
        return dict(server.ask(question, call.tensors, call.metadata, settings))

    def passes(self, settings: Mapping[str, Any], **changed: Any) -> bool:
        try:
            return bool(self.result("verdict", settings, self.call(**changed))["verdict"] == "pass")
        except (AssertionError, ValueError):  # The tensors cannot be read that way.
            return False

    def forms(self, settings: Mapping[str, Any], call: Call) -> Iterator[str]:
        """How it passes with inputs of another type, or in another layout."""
        if (cast := self.under_autocast()) and cast.passes(settings):
            yield f"passes with its inputs rounded to {type_name(self.out)}: under autocast, assert inside the block"
        if call.packed or call.layout == "BSH":
            return
        other = "BSHD" if call.layout == "BHSD" else "BHSD"
        if self.passes(settings, layout=other):
            yield f'passes with layout="{other}"'
        if self.out.ndim == 4 and self.out.swapaxes(1, 2).shape == call.out_shape:
            swapped = copy.copy(self)
            swapped.out = self.out.swapaxes(1, 2)
            if swapped.passes(settings):
                yield f"out is right in layout {other}, but q, k and v are {call.layout}"

    def fits(self, settings: Mapping[str, Any], call: Call, result: Mapping[str, Any]) -> Iterator[str]:
        """The other readings that explain it."""
        yield from self.forms(settings, call)
        other = {"top_left": "bottom_right", "bottom_right": "top_left"}.get(call.metadata["causal"])
        if other and self.passes(settings, is_causal=None, causal=other, layout=call.layout):
            yield f'passes with causal="{other}"'
        if result["fit_sets"]:
            sets = (",".join([*settings["allow"], *names]) for names in result["fit_sets"])
            yield "passes with " + " or ".join(f'allow="{names}"' for names in sets)


def _failure_text(result: Mapping[str, Any], fits: Iterable[str], call: Call) -> str:
    kind = result["verdict"]
    factor = f", {result['ratio']:,.3g}x" if kind == "over-budget" and result["ratio"] is not None else ""
    if factor and 100 <= result["ratio"] < 1e9:
        factor = f", {int(result['ratio']):,}x"
    past_rms = result["detail"].startswith("rms ")
    order = "" if call.metadata.get("layout") == "BHSD" else " (batch, head, token, channel)"
    lines = [f"FAIL {kind}{factor}", f"  case    {result['description']}"]
    lines.append(f"  why     rms {result['rms']:.4g}" if past_rms else f"  worst   {result['detail']}{order}")
    lines += [] if past_rms else [f"  fits    {fit}" for fit in fits]
    if result["fits_untried"]:
        lines.append("  hint    an allowance may explain this: a call with fewer keys would tell which")
    if kind == "empty-row":
        lines.append('  hint    if the kernel is meant to do that, declare it: empty_rows="nan" or "any"')
    return "\n".join(lines)


def assert_close(
    out: Any,
    q: Any,
    k: Any,
    v: Any,
    attn_mask: Any = None,
    *,
    lse: Any = None,
    dout: Any = None,
    grads: Sequence[Any] | None = None,
    allow: str | Iterable[str] = (),
    empty_rows: str | None = None,
    max_rms: float | None = None,
    all_rows: bool = True,
    undecided: Literal["fail", "warn"] = "fail",
    msg: str | None = None,
    **keywords: Any,
) -> None:
    """Raises AssertionError unless rounding alone explains how `out` differs from the attention of q, k and v.

    `keywords` are those of the call, as PyTorch or flash_attn names them, and `layout`. `out` may be (out, lse).
    Quantized tensors come as their codes, with k_descale and the like, and with `kv_dtype` if they are packed.
    With `dout`, the gradient of the output, it also judges grads=(dq, dk, dv), of which any may be None.
    It also fails if zeros would pass for an answer that is not zero. undecided="warn" makes that an UndecidedWarning.
    """
    __tracebackhide__ = True
    if undecided not in ("fail", "warn"):
        raise ValueError(f'undecided is "fail" or "warn", not {undecided!r}')
    if isinstance(out, tuple):
        out, lse = out[0], out[1] if lse is None and len(out) > 1 else lse
    if attn_mask is not None:
        keywords["attn_mask"] = attn_mask
    allow = [allow] if isinstance(allow, str) else list(allow)
    settings = {"allow": allow, "empty_rows": empty_rows, "max_rms": max_rms, "all_rows": all_rows}
    question = _Question((q, k, v), out, lse, dout, grads, keywords)
    # Autocast rounds for PyTorch's own operators, but a custom kernel may have got its inputs as they are.
    if question.half == autocast_type(q) and (cast := question.under_autocast()) and not question.passes(settings):
        question = cast
    call = question.call()

    prefix = "" if msg is None else f"{msg}\n"
    try:
        result = question.result("explained", settings, call)
    except (AssertionError, ValueError) as error:
        fits = [f"  fits    {fit}" for fit in question.forms(settings, call)]
        if not fits and isinstance(error, ValueError):
            raise
        cause = str(error).removeprefix("attnfuzz: ")
        problem = cause if isinstance(error, AssertionError) else f"FAIL in layout {call.layout}: {cause}"
        raise AssertionError(prefix + "\n".join([problem, *fits])) from None
    if result["verdict"] == "pass":
        return
    if result["verdict"] != "undecided":
        raise AssertionError(prefix + _failure_text(result, question.fits(settings, call, result), call))
    text = (
        "these inputs prove nothing: f32 cannot resolve their scores, they are too large to judge, or zeros would pass"
    )
    if undecided == "fail" and not result["zeros_are_right"]:
        hint = 'use fewer keys or a few dominant ones, smaller scores or fewer allowances; or pass undecided="warn"'
        raise AssertionError(
            f"{prefix}FAIL undecided\n  case    {result['description']}\n  why     {text}\n  hint    {hint}"
        )
    warnings.warn(f"{text} ({result['description']})", UndecidedWarning, stacklevel=2)


def reference(
    q: Any, k: Any, v: Any, attn_mask: Any = None, *, dout: Any = None, allow: str | Iterable[str] = (), **keywords: Any
) -> Reference:
    """The exact attention of q, k and v, its log-sum-exp, and how far rounding may move each element of a kernel's.

    `keywords` are as for assert_close. With an fp8 q, `out_dtype` is the type of the kernel's output, bf16 by default.
    With `dout`, the result's `grads` and `grad_budgets` are the exact gradients and theirs.
    The results are torch tensors if q is one, and otherwise NumPy arrays.
    """
    keywords = keywords if attn_mask is None else {**keywords, "attn_mask": attn_mask}
    (q, k, v), keywords = rounded(autocast_type(q), (q, k, v), keywords)
    call = Call(q, k, v, keywords)
    if dout is not None:
        call.add_dout(on_host("dout", dout))
    found = server.ask("answer", call.tensors, call.metadata, {"allow": allow})
    answer, budget, lse, lse_budget, row_budget = (
        found[part] for part in ("answer", "budget", "answer_lse", "budget_lse", "budget_row")
    )
    shapes = {} if dout is None else call.shapes
    grads, grad_budgets = (
        tuple(like(found[f"{part}_d{name}"].reshape(own), q) for name, own in shapes.items())
        for part in ("answer", "budget")
    )
    shape = call.out_shape
    result = Reference(like(answer.reshape(shape), q), like(call.restore_lse(lse), q), like(budget.reshape(shape), q))
    result.lse_budget = like(call.restore_lse(lse_budget), q)
    result.row_budget = like(call.restore_rows(row_budget), q)
    result.grads, result.grad_budgets = grads, grad_budgets
    return result
