"""A call of the C ABI as a call of the function, in source text.

Each argument is a small expression in `t`, the ABI's tensors, with a {placeholder} for each option. The worker compiles
the expressions and a reproducer prints them, so the two cannot make different calls.
"""

from __future__ import annotations

import ast
import contextlib
from collections.abc import Collection
from inspect import Parameter
from typing import Any, Callable, NamedTuple

from attnfuzz.vocabulary import ALIGNMENTS, DEFAULTS, ENCODINGS, NUMERIC_OPTIONS
from attnfuzz.worker import StartError
from attnfuzz.worker.serving.protocol import Options
from attnfuzz.worker.signature.conventions import Conventions
from attnfuzz.worker.signature.roles import Roles
from attnfuzz.worker.signature.scales import Codes

# Functions that the expressions may use. Like them, each works on both PyTorch's tensors and NumPy's arrays.
HELPERS = {
    "merge_heads": """
def merge_heads(x):
    batch, heads, tokens, size = x.shape
    return x.swapaxes(1, 2).reshape(batch, tokens, heads * size)
""",
    "split_batch": """
def split_batch(x, batch):
    return x.reshape(batch, x.shape[0] // max(batch, 1), *x.shape[1:])
""",
    "cloned": """
def cloned(x):
    return x.clone() if hasattr(x, "clone") else x.copy()
""",
    "offsets": """
def offsets(lengths, like):
    sums = like * 0
    sums[1:] = lengths.cumsum(0)
    return sums
""",
    "as_slots": """
def as_slots(t):
    slots = t["indices"] + 0
    for b, keys in enumerate(t["indices"]):
        if "block_table" in t:
            size = t["k_cache"].shape[1]
            slots[b] = t["block_table"][b][keys.clip(0) // size] * size + keys % size
        else:
            slots[b] += t["cu_seqlens_k"][b]
    slots[t["indices"] < 0] = -1
    return slots
""",
    "by_token": """
def by_token(lists, lengths):
    return lists[(lists[..., 0] * 0 + 1).cumsum(1) <= lengths[:, None]]
""",
    "for_heads": """
def for_heads(lists, axis, heads):
    before = (slice(None),) * axis
    return lists[(*before, None)][(*before, [0] * heads)]
""",
    "in_type": """
def in_type(x, like):
    if hasattr(x, "astype"):
        return x.astype(like.dtype)
    return x.bfloat16() if isinstance(like, str) else x.to(like.dtype)
""",
    "for_query_heads": """
def for_query_heads(scales, heads):
    return scales[:, [head * scales.shape[1] // heads for head in range(heads)]]
""",
    "as_bytes": """
def as_bytes(x):
    import sys

    return x.view("uint8" if hasattr(x, "astype") else sys.modules["torch"].uint8)
""",
    "as_leaves": """
def as_leaves(t, names):
    return t | {name: t[name].detach().requires_grad_() for name in names}
""",
    "gradients_of": """
def gradients_of(out, t, names):
    import torch

    found = [None] * len(names)
    if out.requires_grad:
        found = torch.autograd.grad(out, [t[name] for name in names], t["dout"], allow_unused=True)
    # To autograd, None is zeros. But a kernel may take the sinks for constants.
    pairs = [(name, x) for name, x in zip(names, found) if x is not None or name != "sinks"]
    return {"d" + name: torch.zeros_like(t[name]) if x is None else x for name, x in pairs}
""",
    "as_module": """
def as_module(q, kv_heads, sinks):
    import types

    heads, head_dim = q.shape[1], q.shape[3]
    return types.SimpleNamespace(
        num_key_value_groups=heads // max(kv_heads, 1),
        head_dim=head_dim,
        scaling=max(head_dim, 1) ** -0.5,
        sinks=q.new_full((heads,), float("-inf")) if sinks is None else sinks,
        is_causal=False,
        training=False,
        layer_idx=0,
        config=types.SimpleNamespace(),
    )
""",
}

# Each placeholder's value, from the options `o`, the tensors' shapes `s` and the --param values `p`.
_PLACEHOLDERS = {
    **{name: f"o[{name!r}]" for name in (*DEFAULTS, "max_q_len", "max_kv_len", "start_pos", "block_q", "block_k")},
    "default_scale": "max(s['q'][-1], 1) ** -0.5",
    "batch": "s.get('kv_lens', s['q'])[0]",
    "left_or_none": "o['window_left'] if o['window_left'] >= 0 else None",
    "right_or_none": "o['window_right'] if o['window_right'] >= 0 else None",
    "left_or_wide": "o['window_left'] if o['window_left'] >= 0 else o['max_q_len'] + o['max_kv_len']",
    "right_or_wide": "o['window_right'] if o['window_right'] >= 0 else o['max_q_len'] + o['max_kv_len']",
    "total_q": "s['q'][0]",
    "q_slots": "s['q'][2] if len(s['q']) == 4 else o['max_q_len']",
    "q_heads": "s['q'][1]",
    "kv_heads": "s['k'][1] if 'k' in s else s['k_cache'][2 if 'block_table' in s else 1]",
    "head_dim": "s['q'][-1]",
    "v_dim": "s['out'][-1]",
    "v_stored": "s.get('v_cache', s.get('v'))[-1]",
    "last_slot": "o['max_kv_len'] - o['max_q_len']",
    "out_shape": "tuple(s['out'])",
    "bshd_shape": "(s['out'][0], s['out'][2], s['out'][1], s['out'][-1])",
}

_SIDES = ("left", "right")
_OPTIONAL_TENSORS = ("mask", "alibi_slopes", "sinks", "indices")

# For a required parameter whose option the call does not use. Any other gets None.
_NEUTRAL = {
    **{name: repr(off) for name, off in DEFAULTS.items() if isinstance(off, (int, float))},
    "scale": "{default_scale}",
    "enable_gqa": "False",
    "dropout_p": "0.0",
    "window_size": "(-1, -1)",
    "return_lse": "False",
    "kv_dtype": "'same'",
    "out_dtype": 't["out"].dtype',
}


class Variant(NamedTuple):
    """All about a call that changes the text of its expressions."""

    form: str
    layout: str
    causal: str
    windowed: bool
    window_align: str | None  # None unless a window, a chunk or ALiBi needs it.
    numbers: tuple[str, ...]  # The numeric options in use.
    tensors: tuple[str, ...]  # The optional ones that it has.
    v_in_k: bool
    codes: Codes
    grouped: bool
    backward: bool
    params: tuple[str, ...]


def variant_of(options: Options, shapes: dict[str, Any], params: Collection[str]) -> Variant:
    windowed = options["window_left"] >= 0 or options["window_right"] >= 0
    alignment = options["window_align"] if options["causal"] == "none" else options["causal"]
    kv_heads = shapes["k"][1] if "k" in shapes else shapes["k_cache"][2 if "block_table" in shapes else 1]
    return Variant(
        options["form"],
        options["layout"],
        options["causal"],
        windowed,
        alignment if windowed or options["chunk"] or "alibi_slopes" in shapes else None,
        tuple(name for name in NUMERIC_OPTIONS if options[name] != DEFAULTS[name]),
        tuple(name for name in _OPTIONAL_TENSORS if name in shapes),
        "v_in_k" in options,
        # Which type an fp8 Q has changes no expression.
        Codes(
            options.get("kv_dtype", "same"),
            options.get("scales_per", "tensor"),
            "e4m3" if "q_descale" in shapes else "same",
        ),
        shapes["q"][1] != kv_heads,
        "dout" in shapes,
        tuple(params),
    )


class Compiled(NamedTuple):
    arguments: Callable[..., tuple[tuple[Any, ...], dict[str, Any]]]  # Of (t, o, s, p).
    expected_out: Callable[..., Any]  # Of (t, o, s): `out` with the shape in which the function returns it.
    expected_lse: Callable[..., tuple[int, ...]]  # Of (o, s).
    lse_in_place: Callable[..., Any]  # Of (t, o, s).
    restore_out: Callable[..., Any]  # Of (out, o, s).
    restore_lse: Callable[..., Any]  # Of (lse, o, s).
    leaves: tuple[str, ...]  # As in Binding.
    as_leaves: Callable[..., Any]  # Two of HELPERS.
    gradients_of: Callable[..., Any]
    # For a function that returns gradients. Of (t, o, s), the inputs as it gets them, and of (gradients, t, o, s).
    inputs: Callable[..., tuple[Any, ...]]
    restore_gradients: Callable[..., dict[str, Any]]
    lse_is_plain: bool  # In the ABI's order already.


class Binding:
    """The expressions for one variant of call."""

    def __init__(self, roles: Roles, conventions: Conventions, variant: Variant) -> None:
        self._roles, self._conventions, self._variant = roles, conventions, variant
        self._packed = variant.form in ("packed", "paged")
        # flash_attn_with_kvcache takes pages, but its queries are [B, S, H, D].
        self._batched = self._packed and "cu_seqlens_q" not in roles
        # Hugging Face's functions take BHSD, and return BSHD.
        self._out_layout = "BSHD" if "module" in roles else variant.layout
        values = {**self._tensors(), **self._option_tensors(), **self._lengths(), **self._options(), **self._window()}
        self.positional, self.keywords = self._arguments(values | self._scales())
        # Sinks that it gets in a narrower type than the call's would have their gradient rounded to that.
        has_sinks = "sinks" in variant.tensors and conventions.options.sink_type != "bfloat16"
        self._inputs = ("q", "k", "v", *["sinks"] * has_sinks) if variant.backward else ()
        self.leaves = () if "dout" in roles else self._inputs  # What autograd is to give gradients for.
        self.returns_gradients = variant.backward and "dout" in roles

    def present(self, name: str) -> str:
        """A tensor in the layout that the function takes."""
        tensor = f't["{name}"]'
        if self._variant.v_in_k and name in ("v", "v_cache"):  # A view of the same storage.
            is_new = name == "v" and self._variant.form == "cache"
            tensor = f't["k{name[1:]}"][..., :{{{"v_dim" if is_new else "v_stored"}}}]'
        if self._packed:
            return (
                f"split_batch({tensor}, {{batch}})"
                if self._batched and name in ("q", "q_descale", "out", "dout")
                else tensor
            )
        layout = self._out_layout if name in ("out", "dout") else self._variant.layout
        return {"BHSD": "{}", "BSHD": "{}.swapaxes(1, 2)", "BSH": "merge_heads({})"}[layout].format(tensor)

    def restore_out(self) -> str:
        """The function's `out` in the ABI's order."""
        if self._packed:
            return "out.reshape({out_shape})" if self._batched else "out"
        orders = {"BHSD": "out", "BSHD": "out.swapaxes(1, 2)", "BSH": "out.reshape({bshd_shape}).swapaxes(1, 2)"}
        return orders[self._out_layout]

    def restore_gradients(self) -> str:
        """The function's `gradients` by name, in the ABI's order."""
        restore = "x" if self._variant.layout == "BHSD" else "x.reshape(t[name].swapaxes(1, 2).shape).swapaxes(1, 2)"
        restore = "x.reshape(t[name].shape)" if self._packed else restore
        pairs = f"for name, x in zip({self._inputs!r}, gradients) if x is not None"
        return f'dict(("d" + name, {restore}' + (' if name != "sinks" else x' * (restore != "x")) + f") {pairs})"

    def lse_shape(self) -> str:
        """The shape of the function's `lse`, give or take axes of size 1."""
        axes = ["{q_heads}", "{total_q}" if self._packed and not self._batched else "{q_slots}"]
        batch = [] if self._packed and not self._batched else ["{batch}"]
        return f"({', '.join(batch + (axes[::-1] if self._conventions.lse == 'BSH' else axes))})"

    def present_lse(self) -> str:
        """The ABI's `lse`, taken as a contiguous tensor with the axes in the function's order."""
        return f't["lse"].reshape({self.lse_shape()})' if self._reorders_lse() else 't["lse"]'

    def _reorders_lse(self) -> bool:
        return self._conventions.lse == "BSH" or self._batched

    def restore_lse(self) -> str:
        """The function's `lse` in the ABI's order. One that was written in place lies where that is to go."""
        lse = "cloned(lse)" if "lse" in self._roles and self._reorders_lse() else "lse"
        lse += f".reshape({self.lse_shape()})" + (".swapaxes(-1, -2)" if self._conventions.lse == "BSH" else "")
        return lse + (".swapaxes(0, 1).reshape({q_heads}, {total_q})" if self._batched else "")

    def _tensors(self) -> dict[str, str]:
        form = self._variant.form
        values = {"q": self.present("q"), "out": self.present("out")}
        if form not in ("decode", "paged"):
            values.update(k=self.present("k"), v=self.present("v"))
        if form in ("decode", "cache", "paged"):
            for name in "kv":
                values[f"{name}_cache" if "k_cache" in self._roles else name] = self.present(f"{name}_cache")
        if "kpe_cache" in self._roles:
            values.update(self._latent_parts(values["q"], "k_cache" if form in ("decode", "paged") else "k"))
        if self._conventions.lse != "none":
            values["lse"] = self.present_lse()
        if self._variant.backward:
            values["dout"] = self.present("dout")
        if form == "paged":
            values["block_table"] = 't["block_table"]'
        if form == "sparse":
            values.update(blocks='t["blocks"]', block_q="{block_q}", block_k="{block_k}")
        return values

    def _latent_parts(self, q: str, keys: str) -> dict[str, str]:
        k = self.present(keys)
        if not self._conventions.options.latent_axis:
            k = f't["{keys}"]' + ("[:, :, 0]" if self._variant.form == "paged" else "[:, 0]")
        first, rest = "[..., :{v_dim}]", "[..., {v_dim}:]"
        return {"q": q + first, "q_pe": q + rest, "k": k + "[..., :{v_stored}]", "kpe_cache": k + "[..., {v_stored}:]"}

    def _option_tensors(self) -> dict[str, str]:
        use = self._conventions.options
        values = {name: f't["{name}"]' for name in self._variant.tensors}
        if "sinks" in values and use.sink_type != "float32":
            values["sinks"] = f"in_type({values['sinks']}, " + ('t["out"])' if use.sink_type == "same" else '"bf16")')
        if "indices" in values:
            lists = "as_slots(t)" if use.list_slots else values["indices"]
            if use.list_axes.startswith("T"):
                lists = f'by_token({lists}, t["q_lens"])'
            for letter, heads in (("H", "{q_heads}"), ("G", "{kv_heads}")):
                if letter in use.list_axes:
                    lists = f"for_heads({lists}, {use.list_axes.index(letter)}, {heads})"
            values["indices"] = lists
        if "module" in self._roles:
            values["module"] = f'as_module(t["q"], {{kv_heads}}, {values.get("sinks")})'
        return values

    def _scales(self) -> dict[str, str]:
        codes, roles = self._variant.codes, self._roles
        values = {f"{operand}_descale": self._scale(operand) for operand in "qkv" if codes.per(operand)}
        if codes and ENCODINGS[codes.kv_dtype].has_global_scale:
            values.update((name, self._one_scale(name)) for name in ("k_global_scale", "v_global_scale"))
        if codes and (
            roles.default("kv_dtype") in (None, Parameter.empty) or isinstance(roles.default("kv_dtype"), str)
        ):
            values["kv_dtype"] = repr(codes.kv_dtype)
        if codes.per("q"):
            values["out_dtype"] = _NEUTRAL["out_dtype"]
        return values

    def _one_scale(self, name: str) -> str:
        return {"[1]": "{}", "[]": "{}.reshape(())", "float": "{}.item()"}[self._conventions.scales.one].format(
            f't["{name}"]'
        )

    def _scale(self, operand: str) -> str:
        use, name, per = self._conventions.scales, f"{operand}_descale", self._variant.codes.per(operand)
        has_channels = self._packed or self._variant.layout != "BSH"
        if per == "tensor":
            return self._one_scale(name)
        if per == "token":
            return self.present(name) + "[..., 0]" * (has_channels and not use.token_axis)
        if per == "block":
            return f"as_bytes({self.present(name)})" if use.as_bytes else self.present(name)
        scales = f'for_query_heads(t["{name}"], {{q_heads}})' if operand == "q" and use.query_heads else f't["{name}"]'
        axes = "[:, :, None, None]" if self._variant.layout == "BHSD" else "[:, None, :, None]"
        return scales + axes * (use.head_axes and not self._packed)

    def _lengths(self) -> dict[str, str]:
        form, roles = self._variant.form, self._roles
        values = {"max_seqlen_q": "{max_q_len}", "max_seqlen_k": "{max_kv_len}"}
        if form == "dense":
            return values
        values["kv_lens"] = 't["kv_lens"]'
        # flash_attn counts the slots that were in use before the append.
        values["cache_seqlens"] = 't["kv_lens"] - {max_q_len}' if form == "cache" else 't["kv_lens"]'
        if form not in ("decode", "cache"):
            values["q_lens"] = 't["q_lens"]'
        elif roles.requires("start_pos") or not ("kv_lens" in roles or "cache_seqlens" in roles):
            values["start_pos"] = "{start_pos}" if form == "cache" else "{last_slot}"
        if self._packed:
            values["cu_seqlens_q"] = 't["cu_seqlens_q"]'
        if form == "packed":
            values["cu_seqlens_k"] = 't["cu_seqlens_k"]'
        elif form == "paged" and (roles.requires("cu_seqlens_k") or "kv_lens" not in roles):
            values["cu_seqlens_k"] = 'offsets(t["kv_lens"], like=t["cu_seqlens_q"])'
        if form == "packed":  # The offsets say it all, and an optional length may mean something else beside them.
            optional = [role for role in ("q_lens", "kv_lens") if "cu_seqlens_k" in roles and not roles.requires(role)]
            return {role: value for role, value in values.items() if role not in optional}
        return values

    def _options(self) -> dict[str, str]:
        variant = self._variant
        values = {name: f"{{{name}}}" for name in ("q_heads", "kv_heads", "head_dim")} | {"head_dim_v": "{v_dim}"}
        if (
            len(self._conventions.layouts) > 1
            or self._roles.requires("layout")
            or self._roles.name("layout") != "layout"
        ):
            values["layout"] = repr(variant.layout)
        causal = variant.causal != "none"
        takes_either = set(ALIGNMENTS[1:]) <= set(self._conventions.causal)
        values["causal"] = repr(variant.causal if causal and takes_either else causal)
        for name in NUMERIC_OPTIONS:
            if name in variant.numbers:
                values[name] = f"{{{name}}}"
            elif name in self._conventions.options.off_by_none:
                values[name] = "None"
            elif self._roles.default(name) not in (None, DEFAULTS[name]):  # That default would switch it on.
                values[name] = _NEUTRAL[name]
        if variant.grouped:
            values["enable_gqa"] = "True"
        if self._conventions.lse != "none":
            values["return_lse"] = "True"
        return values

    def _window(self) -> dict[str, str]:
        """The defaults show how it writes an open side. Where that is None, it may take -1 as a distance. Where they
        make a window, it may know no open side, and gets one that is wide enough."""
        both = self._roles.default("window_size")
        is_pair = isinstance(both, (tuple, list)) and len(both) == len(_SIDES)
        defaults = both if is_pair else [self._roles.default(f"window_{side}") for side in _SIDES]
        is_on = [isinstance(default, int) and default >= 0 for default in defaults]
        align = self._variant.window_align
        if not self._variant.windowed and not any(is_on):
            return {"window_align": repr(align)} if align else {}
        left, right = (
            f"{{{side}_or_wide}}" if on else f"{{{side}_or_none}}" if default is None else f"{{window_{side}}}"
            for side, default, on in zip(_SIDES, defaults, is_on)
        )
        values = {"window_left": left, "window_right": right, "window_size": f"({left}, {right})"}
        return values | {"window_align": repr(align or "bottom_right")}

    def _arguments(self, values: dict[str, str]) -> tuple[list[str], dict[str, str]]:
        """Leaves out what has a default and no value here, so that the function's own default is tested."""
        given = {name: f"{{p[{name}]}}" for name in self._variant.params}
        for parameter in self._roles.parameters:
            role = self._roles.of_name.get(parameter.name, "")
            if role in values and parameter.name not in self._conventions.options.mere:
                given[parameter.name] = values[role]
            elif parameter.default is Parameter.empty:
                given.setdefault(parameter.name, _NEUTRAL.get(role, "None"))
        leading = [
            parameter
            for position, parameter in enumerate(self._roles.parameters)
            if parameter.kind == Parameter.POSITIONAL_ONLY
            or (position < 3 and parameter.kind != Parameter.KEYWORD_ONLY)
        ]
        while leading and leading[-1].name not in given:
            leading.pop()
        return [given.pop(p.name, "") or _default_text(p) for p in leading], given

    def compile(self) -> Compiled:
        names: dict[str, Any] = {name: f"({source})" for name, source in _PLACEHOLDERS.items()}
        names["p"] = {name: f"p[{name!r}]" for name in self._variant.params}
        positional = "".join(f"{argument}, " for argument in self.positional)
        keywords = "".join(f"{name!r}: {argument}, " for name, argument in self.keywords.items())
        scope: dict[str, Any] = {}
        exec("".join(HELPERS.values()), scope)
        sources = (
            f"lambda t, o, s, p: (({positional}), {{{{{keywords}}}}})",
            f"lambda t, o, s: {self.present('out')}",
            f"lambda o, s: {self.lse_shape()}",
            f"lambda t, o, s: {self.present_lse()}",
            f"lambda out, o, s: {self.restore_out()}",
            f"lambda lse, o, s: {self.restore_lse()}",
        )
        inputs = "".join('t["sinks"], ' if name == "sinks" else f"{self.present(name)}, " for name in self._inputs)
        of_gradients = (f"lambda t, o, s: ({inputs})", f"lambda gradients, t, o, s: {self.restore_gradients()}")
        forward, backward = (
            [eval(text.format_map(names), scope) for text in texts] for texts in (sources, of_gradients)
        )
        parts: list[Any] = [*forward, self.leaves, scope["as_leaves"], scope["gradients_of"], *backward]
        return Compiled._make([*parts, not self._reorders_lse()])


def _default_text(parameter: Parameter) -> str:
    """The default of a parameter that must be passed because a later one is, and neither takes a keyword."""
    text = literal(parameter.default)
    with contextlib.suppress(ValueError, SyntaxError):
        if text.startswith("float(") or ast.literal_eval(text) == parameter.default:
            return text.replace("{", "{{").replace("}", "}}")
    raise StartError(f"cannot pass the default of '{parameter.name}' by position: wrap the function")


def literal(value: object) -> str:
    text = repr(value)
    return f'float("{text}")' if text in ("nan", "inf", "-inf") else text


def literals(options: Options, shapes: dict[str, Any], params: dict[str, Any]) -> dict[str, Any]:
    """What to put in an expression's placeholders to print it for one call."""
    values: dict[str, Any] = {
        name: literal(eval(source, {"o": options, "s": shapes})) for name, source in _PLACEHOLDERS.items()
    }
    return {**values, "p": {name: literal(value) for name, value in params.items()}}
