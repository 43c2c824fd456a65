"""The probe's calls. Their scores are nearly flat, so an output only shows which keys and which head were read.

In V, the even channels hold the key's position, from -1 to 1, and the odd ones +1 or -1 by head. A wrong scale or a
poor softmax then changes nothing, and most other faults move the output far less than a wrong reading does.
"""

from __future__ import annotations

import json
import math
from typing import Any, Callable, NamedTuple

from attnfuzz.vocabulary import DEFAULTS, DTYPE_NAMES, ENCODINGS
from attnfuzz.worker.probing.codes import GAINS, stored, stored_type
from attnfuzz.worker.serving.arrays import Array, Arrays, Tensors
from attnfuzz.worker.serving.protocol import Options
from attnfuzz.worker.signature.scales import Codes

_BLOCK = 128
_PAGE = 256  # flash_attn takes no smaller one.

Heads = list[list[float]]  # For each head, the first two channels of each query.
Pattern = Callable[[int, int, int], tuple[float, float]]  # Of a sequence, head and token: its even and odd channels.

# Values of options that change nothing that the probe can see, and what a case would say for each.
_IDLE_NUMBERS = {"softcap": 50.0, "chunk": 4096}
_IDLE_FIELDS: dict[str, dict[str, Any]] = {
    "sinks": {"sinks": "below"},
    "alibi_slopes": {"alibi": "usual"},
    "indices": {"indices": "full"},
}
_IDLE_SINK = -64.0


class ProbeCall(NamedTuple):
    """A call whose sequences are alike, but that every second one has its positions negated."""

    form: str
    layout: str
    dtype: str
    q_heads: int
    kv_heads: int
    q_len: int
    kv_len: int
    head_dim: int
    causal: str = "none"
    page_size: int = _PAGE
    batch: int = 1
    latent: int = 0  # The channels of a V inside K, if it is there.
    idle: tuple[str, ...] = ()  # The options that it has, by role.
    steep: bool = False  # The scores rise by 8 along the keys, so that what happens to them shows.
    codes: Codes = Codes()
    signs: bool = False  # Every channel of V is the head's sign, and every scale is 1, so that only the codes can show.
    raised: str = ""  # V's scales are 3 for every "head" but the first, or for every second "token".
    appended: float = 1  # A factor on the new tokens of V.

    @property
    def packed(self) -> bool:
        return self.form in ("packed", "paged")

    @property
    def fills_blocks(self) -> bool:
        block = ENCODINGS[self.codes.kv_dtype].block if self.codes else 0
        return not block or self.head_dim % block == self.latent % block == 0

    def case_line(self) -> str:
        absent = {
            "batch",
            "latent",
            "idle",
            "steep",
            *("codes", "signs", "raised", "appended"),
            *["layout"] * self.packed,
            *["page_size"] * (self.form != "paged"),
        }
        case = {name: value for name, value in self._asdict().items() if name not in absent}
        for role in self.idle:
            case |= _IDLE_FIELDS.get(role) or {role: _IDLE_NUMBERS[role]}
        case |= {name: word for name, word in self.codes._asdict().items() if word != Codes._field_defaults[name]}
        case |= {"top_k": self.kv_len} if "indices" in self.idle else {}
        return json.dumps(case | ({"v_dim": self.latent, "v_in_k": "yes"} if self.latent else {}))

    def options(self) -> Options:
        sizes = {"max_q_len": self.q_len, "max_kv_len": self.kv_len, "start_pos": self.kv_len - self.q_len}
        words = {"form": self.form, "layout": self.layout, "causal": self.causal}
        idle = {role: value for role, value in _IDLE_NUMBERS.items() if role in self.idle}
        return DEFAULTS | sizes | words | idle | self.codes._asdict() | {"block_q": _BLOCK, "block_k": _BLOCK}

    def shown(self, causal: str, query: int) -> range:
        """The keys that a query sees under that alignment."""
        shift = {"none": self.kv_len, "top_left": 0, "bottom_right": self.kv_len - self.q_len}[causal]
        return range(min(query + shift + 1, self.kv_len))

    def position(self, sequence: int, key: float) -> float:
        """What the even channels of V hold."""
        return ((2 * key + 1) / self.kv_len - 1) * (-1 if sequence % 2 else 1)

    def expected(self, causal: str) -> Heads:
        """The output of the first sequence under that alignment."""
        seen = [len(self.shown(causal, query)) for query in range(self.q_len)]
        rows = [(count / self.kv_len - 1, 1) if count > 0 else (0, 0) for count in seen]
        signs = [(-1) ** (head * self.kv_heads // self.q_heads) for head in range(self.q_heads)]
        return [[x for mean, any_key in rows for x in (mean, any_key * sign)] for sign in signs]

    def observed(self, arrays: Arrays, out: Array) -> Heads:
        """The heads of each sequence in turn."""
        if self.packed:
            out = out.reshape(self.batch, self.q_len, self.q_heads, -1).swapaxes(1, 2)
        return [[x for row in head for x in row] for sequence in arrays.floats(out[..., :2]) for head in sequence]

    def tensors(self, arrays: Arrays) -> Tensors:
        def faint(_: int, head: int, token: int) -> tuple[float, float]:
            return ((head + token) % 3 - 1) / 64, ((head + token) % 5 - 2) / 64

        def marked(sequence: int, head: int, token: int) -> tuple[float, float]:
            return (-1) ** head if self.signs else self.position(sequence, token), (-1) ** head

        def new(*place: int) -> tuple[float, float]:
            even, odd = marked(*place)
            return even * self.appended, odd * self.appended

        def level(*_: int) -> tuple[float, float]:
            return 8 / self.head_dim**0.5 * self.steep, 0

        scores_show = self.steep or self.latent > 0
        lse = arrays.make([[math.nan] * self.q_len] * self.q_heads * self.batch, "float32")
        queries, width = range(self.q_len), self.latent or self.head_dim
        t = {
            "q": self._tensor(
                arrays, self.q_heads, queries, level if scores_show else faint, encoding=self.codes.q_dtype
            ),
            "out": self._tensor(arrays, self.q_heads, queries, lambda *_: (math.nan, math.nan), width),
            "lse": lse.reshape(self.q_heads, -1) if self.packed else lse.reshape(self.batch, self.q_heads, -1),
            **self._indices(arrays),
            **self._idle_tensors(arrays),
        }
        slots = self._pages() * self.page_size if self.form == "paged" else self.kv_len
        t.update(self._scales(arrays, "q", self.q_heads, queries))
        for name, shows in (("k", scores_show), ("v", True)):
            whole = self._tensor(
                arrays, self.kv_heads, range(slots), marked if shows else faint, encoding=self.codes.kv_dtype
            )
            t[f"{name}_cache" if self.form in ("decode", "cache", "paged") else name] = self._paged(whole)
            t.update(self._scales(arrays, name, self.kv_heads, range(slots)))
            if self.form == "cache":
                tokens = range(self.kv_len - self.q_len, self.kv_len)
                t[name] = self._tensor(arrays, self.kv_heads, tokens, new if shows else faint)
        for name in ("k", "k_cache", "k_descale") if self.latent else ():
            if name in t:
                is_shared = name == "k_descale" and self.codes.per("k") != "block"
                t[f"v{name[1:]}"] = t[name] if is_shared else t[name][..., : t[name].shape[-1] * width // self.head_dim]
        return t

    def _paged(self, rows: Array) -> Array:
        return rows.reshape(-1, self.page_size, *rows.shape[1:]) if self.form == "paged" else rows

    def _gain(self, encoding: str) -> float:
        return 1 if self.signs else GAINS.get(encoding, 1)

    def _scales(self, arrays: Arrays, operand: str, heads: int, tokens: range) -> Tensors:
        """NaN follows those that are shared, for a kernel that takes them for more."""
        per, name = self.codes.per(operand), f"{operand}_descale"
        if not per:
            return {}
        kind = self.codes.q_dtype if operand == "q" else self.codes.kv_dtype
        encoding, raised = ENCODINGS[kind], self.raised if operand == ("k" if self.latent else "v") else ""

        def scale(sequence: int, head: int, token: int = 0) -> list[float]:
            is_raised = token % 2 if raised == "token" else raised and sequence + head
            return [(3 if is_raised else 1) / self._gain(kind)]

        if per in ("token", "block"):
            count = self.head_dim // encoding.block if encoding.block else 1
            rows = self._rows(arrays, heads, tokens, scale, DTYPE_NAMES[encoding.scale], count, room=8)
            shared = {f"{operand}_global_scale": arrays.make([1.0], "float32")} if encoding.has_global_scale else {}
            return {name: rows if operand == "q" else self._paged(rows), **shared}
        shape = (self.batch, self.kv_heads) if per == "head" else (1,)
        values = [scale(*divmod(n, self.kv_heads))[0] for n in range(math.prod(shape))]
        beyond = [math.nan] * (self.batch * heads * len(tokens) * self.head_dim // 16)
        return {name: arrays.make(values + beyond, "float32")[: len(values)].reshape(shape)}

    def _pages(self) -> int:
        return -(-self.kv_len // self.page_size)

    def _idle_tensors(self, arrays: Arrays) -> Tensors:
        lists = {"sinks": [_IDLE_SINK] * self.q_heads, "alibi_slopes": [0.0] * self.q_heads}
        t = {role: arrays.make(values, "float32") for role, values in lists.items() if role in self.idle}
        if "indices" in self.idle:
            t["indices"] = arrays.make([[list(range(self.kv_len))] * self.q_len] * self.batch, "int32")
        return t

    def _tensor(
        self, arrays: Arrays, heads: int, tokens: range, pattern: Pattern, width: int = 0, encoding: str = "same"
    ) -> Array:
        width = width or self.head_dim
        if encoding == "same":
            return self._rows(arrays, heads, tokens, pattern, DTYPE_NAMES[self.dtype], width)

        def run(*place: int) -> list[float]:
            return stored(encoding, pattern(*place), self._gain(encoding))

        return self._rows(arrays, heads, tokens, run, stored_type(encoding), ENCODINGS[encoding].stored(width), room=2)

    def _rows(
        self, arrays: Arrays, heads: int, tokens: range, run: Callable[..., Any], dtype: str, width: int, room: int = 1
    ) -> Array:
        """Contiguous in the trial's layout. Zeros follow it, for a kernel that takes K to have as many heads as Q, or
        `room` times the channels."""
        heads_first, sequences = self.layout == "BHSD" and not self.packed, range(self.batch)
        if heads_first:
            places = [(b, h, i) for b in sequences for h in range(heads) for i in tokens]
        else:
            places = [(b, h, i) for b in sequences for i in tokens for h in range(heads)]
        runs = [run(*place) for place in places]
        slack = [[0.0] * len(runs[0])] * (len(places) * (room * self.q_heads // heads - 1))
        flat = arrays.library.tile(arrays.make(runs + slack, dtype), (1, width // len(runs[0])))[: len(places)]
        if heads_first:
            return flat.reshape(self.batch, heads, len(tokens), width)
        if self.packed:
            return flat.reshape(-1, heads, width)
        return flat.reshape(self.batch, len(tokens), heads, width).swapaxes(1, 2)

    def _indices(self, arrays: Arrays) -> Tensors:
        lists: dict[str, list[Any]] = {}
        if self.form != "dense":
            lists.update(q_lens=[self.q_len] * self.batch, kv_lens=[self.kv_len] * self.batch)
        if self.packed:
            for name, length in (("cu_seqlens_q", self.q_len), ("cu_seqlens_k", self.kv_len)):
                lists[name] = [b * length for b in range(self.batch + 1)]
        if self.form == "paged":
            lists["block_table"] = [[b * self._pages() + n for n in range(self._pages())] for b in range(self.batch)]
        t = {name: arrays.make(values, "int32") for name, values in lists.items()}
        if self.form == "sparse":
            row = list(range(-(-self.kv_len // _BLOCK)))
            t["blocks"] = arrays.make([[[row] * -(-self.q_len // _BLOCK)] * self.q_heads] * self.batch, "uint16")
        return t


def distance(a: Heads, b: Heads) -> float:
    """One less the cosine: 0 for outputs equal up to a factor, 1 for unrelated ones. Ignores what is wild in either."""
    pairs = [(x, y) for xs, ys in zip(a, b) for x, y in zip(xs, ys) if abs(x) < 1e6 and abs(y) < 1e6]
    norms = math.sqrt(sum(x * x for x, _ in pairs) * sum(y * y for _, y in pairs))
    return 1 - sum(x * y for x, y in pairs) / norms if norms > 0 else 1.0
