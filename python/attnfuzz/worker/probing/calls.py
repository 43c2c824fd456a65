"""The probe's calls. Their scores are nearly flat, so an output only shows which keys and which head were read.

In V, the even channels hold the key's position, from -1 to 1, and the odd ones +1 or -1 by head. A wrong scale or a
poor softmax then changes nothing, and most other faults move the output far less than a wrong reading does.
"""

from __future__ import annotations

import json
import math
from typing import Any, NamedTuple

from attnfuzz.vocabulary import DEFAULTS, DTYPE_NAMES
from attnfuzz.worker.serving.arrays import Array, Arrays, Tensors
from attnfuzz.worker.serving.protocol import Options

_BLOCK = 128
_PAGE = 256  # flash_attn takes no smaller one.

Heads = list[list[float]]  # For each head, the first two channels of each query.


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

    @property
    def packed(self) -> bool:
        return self.form in ("packed", "paged")

    def case_line(self) -> str:
        absent = {
            "batch",
            "latent",
            "idle",
            "steep",
            *["layout"] * self.packed,
            *["page_size"] * (self.form != "paged"),
        }
        case = {name: value for name, value in self._asdict().items() if name not in absent}
        for role in self.idle:
            case |= _IDLE_FIELDS.get(role) or {role: _IDLE_NUMBERS[role]}
        case |= {"top_k": self.kv_len} if "indices" in self.idle else {}
        return json.dumps(case | ({"v_dim": self.latent, "v_in_k": "yes"} if self.latent else {}))

    def options(self) -> Options:
        sizes = {"max_q_len": self.q_len, "max_kv_len": self.kv_len, "start_pos": self.kv_len - self.q_len}
        words = {"form": self.form, "layout": self.layout, "causal": self.causal}
        idle = {role: value for role, value in _IDLE_NUMBERS.items() if role in self.idle}
        return DEFAULTS | sizes | words | idle | {"block_q": _BLOCK, "block_k": _BLOCK}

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
            return self.position(sequence, token), (-1) ** head

        def level(*_: int) -> tuple[float, float]:
            return 8 / self.head_dim**0.5 * self.steep, 0

        scores_show = self.steep or self.latent > 0
        lse = arrays.make([[math.nan] * self.q_len] * self.q_heads * self.batch, "float32")
        queries, width = range(self.q_len), self.latent or self.head_dim
        t = {
            "q": self._tensor(arrays, self.q_heads, queries, level if scores_show else faint),
            "out": self._tensor(arrays, self.q_heads, queries, lambda *_: (math.nan, math.nan), width),
            "lse": lse.reshape(self.q_heads, -1) if self.packed else lse.reshape(self.batch, self.q_heads, -1),
            **self._indices(arrays),
            **self._idle_tensors(arrays),
        }
        slots = self._pages() * self.page_size if self.form == "paged" else self.kv_len
        for name, pattern in (("k", marked if scores_show else faint), ("v", marked)):
            whole = self._tensor(arrays, self.kv_heads, range(slots), pattern)
            if self.form == "paged":
                whole = whole.reshape(-1, self.page_size, self.kv_heads, self.head_dim)
            t[f"{name}_cache" if self.form in ("decode", "cache", "paged") else name] = whole
            if self.form == "cache":
                t[name] = self._tensor(arrays, self.kv_heads, range(self.kv_len - self.q_len, self.kv_len), pattern)
        if self.latent:
            t.update({f"v{name[1:]}": t[name][..., :width] for name in ("k", "k_cache") if name in t})
        return t

    def _pages(self) -> int:
        return -(-self.kv_len // self.page_size)

    def _idle_tensors(self, arrays: Arrays) -> Tensors:
        lists = {"sinks": [_IDLE_SINK] * self.q_heads, "alibi_slopes": [0.0] * self.q_heads}
        t = {role: arrays.make(values, "float32") for role, values in lists.items() if role in self.idle}
        if "indices" in self.idle:
            t["indices"] = arrays.make([[list(range(self.kv_len))] * self.q_len] * self.batch, "int32")
        return t

    def _tensor(self, arrays: Arrays, heads: int, tokens: range, pattern: Any, width: int = 0) -> Array:
        """Contiguous in the trial's layout. Zeros follow it, for a kernel that takes K to have as many heads as Q."""
        heads_first, sequences, width = (
            self.layout == "BHSD" and not self.packed,
            range(self.batch),
            width or self.head_dim,
        )
        if heads_first:
            places = [(b, h, i) for b in sequences for h in range(heads) for i in tokens]
        else:
            places = [(b, h, i) for b in sequences for i in tokens for h in range(heads)]
        slack = [(0.0, 0.0)] * (len(places) * (self.q_heads // heads - 1))
        pairs = arrays.make([pattern(*place) for place in places] + slack, DTYPE_NAMES[self.dtype])
        flat = arrays.library.tile(pairs, (1, width // 2))[: len(places)]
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
