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


class ProbeCall(NamedTuple):
    """A call with one sequence."""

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

    @property
    def packed(self) -> bool:
        return self.form in ("packed", "paged")

    def case_line(self) -> str:
        absent = {"layout"} if self.packed else set()
        absent |= set() if self.form == "paged" else {"page_size"}
        return json.dumps({name: value for name, value in self._asdict().items() if name not in absent})

    def options(self) -> Options:
        sizes = {"max_q_len": self.q_len, "max_kv_len": self.kv_len, "start_pos": self.kv_len - self.q_len}
        words = {"form": self.form, "layout": self.layout, "causal": self.causal}
        return DEFAULTS | sizes | words | {"block_q": _BLOCK, "block_k": _BLOCK}

    def expected(self, causal: str) -> Heads:
        """The output under that alignment, if query head h reads key head h."""
        shift = {"none": self.kv_len, "top_left": 0, "bottom_right": self.kv_len - self.q_len}[causal]
        seen = [min(query + shift + 1, self.kv_len) for query in range(self.q_len)]
        rows = [(count / self.kv_len - 1, 1) if count > 0 else (0, 0) for count in seen]
        return [[x for mean, any_key in rows for x in (mean, any_key * (-1) ** head)] for head in range(self.q_heads)]

    def observed(self, arrays: Arrays, out: Array) -> Heads:
        rows = arrays.floats((out.swapaxes(0, 1) if self.packed else out[0])[..., :2])
        return [[x for row in head for x in row] for head in rows]

    def tensors(self, arrays: Arrays) -> Tensors:
        def faint(head: int, token: int) -> tuple[float, float]:
            return ((head + token) % 3 - 1) / 64, ((head + token) % 5 - 2) / 64

        def marked(head: int, token: int) -> tuple[float, float]:
            return (2 * token + 1) / self.kv_len - 1, (-1) ** head

        t = {
            "q": self._tensor(arrays, self.q_heads, range(self.q_len), faint),
            "out": self._tensor(arrays, self.q_heads, range(self.q_len), lambda *_: (math.nan, math.nan)),
            "lse": arrays.make([[math.nan] * self.q_len] * self.q_heads, "float32"),
            **self._indices(arrays),
        }
        if not self.packed:
            t["lse"] = t["lse"][None]
        slots = -(-self.kv_len // self.page_size) * self.page_size if self.form == "paged" else self.kv_len
        for name, pattern in (("k", faint), ("v", marked)):
            whole = self._tensor(arrays, self.kv_heads, range(slots), pattern)
            if self.form == "paged":
                whole = whole.reshape(-1, self.page_size, self.kv_heads, self.head_dim)
            t[f"{name}_cache" if self.form in ("decode", "cache", "paged") else name] = whole
            if self.form == "cache":
                t[name] = self._tensor(arrays, self.kv_heads, range(self.kv_len - self.q_len, self.kv_len), pattern)
        return t

    def _tensor(self, arrays: Arrays, heads: int, tokens: range, pattern: Any) -> Array:
        """Contiguous in the trial's layout. Zeros follow it, for a kernel that takes K to have as many heads as Q."""
        heads_first = self.layout == "BHSD" and not self.packed
        if heads_first:
            places = [(h, i) for h in range(heads) for i in tokens]
        else:
            places = [(h, i) for i in tokens for h in range(heads)]
        slack = [(0.0, 0.0)] * (len(places) * (self.q_heads // heads - 1))
        pairs = arrays.make([pattern(*place) for place in places] + slack, DTYPE_NAMES[self.dtype])
        flat = arrays.library.tile(pairs, (1, self.head_dim // 2))[: len(places)]
        if heads_first:
            return flat.reshape(1, heads, len(tokens), self.head_dim)
        tokens_first = flat.reshape(len(tokens), heads, self.head_dim)
        return tokens_first if self.packed else tokens_first[None].swapaxes(1, 2)

    def _indices(self, arrays: Arrays) -> Tensors:
        lists: dict[str, list[Any]] = {}
        if self.form != "dense":
            lists.update(q_lens=[self.q_len], kv_lens=[self.kv_len])
        if self.packed:
            lists.update(cu_seqlens_q=[0, self.q_len], cu_seqlens_k=[0, self.kv_len])
        if self.form == "paged":
            lists["block_table"] = [list(range(-(-self.kv_len // self.page_size)))]
        t = {name: arrays.make(values, "int32") for name, values in lists.items()}
        if self.form == "sparse":
            row = list(range(-(-self.kv_len // _BLOCK)))
            t["blocks"] = arrays.make([[[row] * -(-self.q_len // _BLOCK)] * self.q_heads], "uint16")
        return t


def distance(a: Heads, b: Heads) -> float:
    """One less the cosine: 0 for outputs equal up to a factor, 1 for unrelated ones. Ignores what is wild in either."""
    pairs = [(x, y) for xs, ys in zip(a, b) for x, y in zip(xs, ys) if abs(x) < 1e6 and abs(y) < 1e6]
    norms = math.sqrt(sum(x * x for x, _ in pairs) * sum(y * y for _, y in pairs))
    return 1 - sum(x * y for x, y in pairs) / norms if norms > 0 else 1.0
