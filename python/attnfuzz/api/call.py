"""A call in the words of PyTorch or flash_attn, restated as a recording."""

from __future__ import annotations

import math
import operator
from collections.abc import Mapping
from typing import Any

import numpy

from attnfuzz.api.arrays import Array, on_host, type_name
from attnfuzz.declaration import suggestion
from attnfuzz.vocabulary import (
    ALIASES,
    ALIGNMENTS,
    DTYPE_SPELLINGS,
    ENCODINGS,
    LAYOUTS,
    NUMERIC_OPTIONS,
    UNMODELLED,
    Encoding,
)

_OPTION_TENSORS = ("alibi_slopes", "sinks", "indices")
_SCALES = ("q_descale", "k_descale", "v_descale", "k_global_scale", "v_global_scale")
_NUMBERS = (*NUMERIC_OPTIONS, "head_dim_v")
_SYNONYMS = {name: [*ALIASES[name], name] for name in ("mask", "kv_lens", *_OPTION_TENSORS, *_SCALES, *_NUMBERS)}
_SYNONYMS["kv_lens"].append("cache_seqlens")
MASK_NAMES = _SYNONYMS["mask"]
_OTHERS: tuple[str, ...] = (
    "is_causal",
    "causal",
    "window_size",
    "cu_seqlens_q",
    "cu_seqlens_k",
    "block_table",
    "layout",
    "num_heads",
)
_OTHERS += ("kv_dtype", "out_dtype")
# These do not change the right answer.
_IDLE = ("enable_gqa", "deterministic", "num_splits", "max_seqlen_q", "max_seqlen_k", "rotary_interleaved")
_IDLE_RESULTS = ("return_lse", *ALIASES["return_lse"])
KEYWORDS = [*(name for names in _SYNONYMS.values() for name in names), *_OTHERS, *_IDLE, *_IDLE_RESULTS]


def _given(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Those that say something, each under one name."""
    for name, value in keywords.items():
        if name in ("rtol", "atol"):
            raise TypeError(f"attnfuzz works out the tolerance of each element itself: leave out {name}")
        if name in KEYWORDS:
            continue
        ending = next((ending for ending in UNMODELLED if f"_{name}".endswith(f"_{ending}")), None)
        if ending is None:
            raise TypeError(f"unknown keyword '{name}'{suggestion(name, KEYWORDS)}")
        if value is not None and not (isinstance(value, (int, float)) and value == UNMODELLED[ending]):
            raise ValueError(f"attnfuzz cannot judge a call with {name}")
    given = {name: keywords[name] for name in _OTHERS if keywords.get(name) is not None}
    for meaning, names in _SYNONYMS.items():
        used = [name for name in names if keywords.get(name) is not None]
        if len(used) > 1:
            raise TypeError(f"{used[0]} and {used[1]} mean the same: give one")
        given.update((meaning, keywords[name]) for name in used)
    return given


def _implies_bshd(keywords: Mapping[str, Any]) -> bool:
    """Whether no layout is given, and the keywords are flash_attn's, whose layout is BSHD."""
    if keywords.get("layout") is not None or {"is_causal", "attn_mask", "enable_gqa", "sm_scale"} & set(keywords):
        return False
    theirs = {"softmax_scale", "window_size", "cache_seqlens", "seqused_k", "block_table"}
    return bool(theirs & set(keywords)) or not isinstance(keywords.get("causal", ""), str)


def is_causal_bias(mask: object) -> bool:
    """PyTorch's stand-in for a mask, whose elements mean nothing."""
    return type(mask).__name__ == "CausalBias"


def _causal(given: dict[str, Any]) -> str:
    rules = {"top_left"} if given.get("is_causal") else set()
    causal = given.get("causal", False)
    if isinstance(causal, str) and causal not in ALIGNMENTS:
        raise ValueError(f"causal is a bool, top_left or bottom_right, not {causal!r}{suggestion(causal, ALIGNMENTS)}")
    if causal and causal != "none":
        rules.add(causal if isinstance(causal, str) else "bottom_right")
    if is_causal_bias(given.get("mask")):
        rules.add("bottom_right" if given.pop("mask").variant.name == "LOWER_RIGHT" else "top_left")
    if len(rules) > 1:
        raise ValueError("the call is causal both at the top left (as is_causal says) and at the bottom right")
    return rules.pop() if rules else "none"


def _window(size: Any) -> dict[str, str]:
    if not isinstance(size, (tuple, list)) or len(size) != 2:
        raise TypeError(f"window_size is (left, right), where -1 leaves a side open, not {size!r}")
    left, right = (-1 if side is None else max(operator.index(side), -1) for side in size)
    return {"window_left": str(left), "window_right": str(right)}


def _encoding(kv_dtype: Any) -> Encoding:
    """Only one with blocks matters here."""
    return ENCODINGS.get(str(kv_dtype).strip().lower(), ENCODINGS["e4m3"])


def _add_latent_values(tensors: dict[str, Array], width: int | None, encoding: Encoding) -> None:
    if width is None:
        raise TypeError("v is None: give head_dim_v, the number of K's first channels that are V")
    tensors["v"] = tensors["k"][..., : encoding.stored(operator.index(width))]
    if "k_descale" in tensors:
        tensors.setdefault(
            "v_descale", tensors["k_descale"][..., : width // encoding.block if encoding.block else None]
        )
    if "k_global_scale" in tensors:
        tensors.setdefault("v_global_scale", tensors["k_global_scale"])


def _output_type(dtype: Any) -> str:
    text = getattr(dtype, "__name__", str(dtype)).removeprefix("torch.").lower()
    for name in ("f16", "bf16", "f32"):
        if text in (name, *DTYPE_SPELLINGS[name]):
            return name
    raise ValueError(f"the output of an fp8 q is f16, bf16 or f32, not {dtype}")


def _with_rank(array: Array, rank: int) -> Array:
    return array.reshape((1,) * (rank - array.ndim) + array.shape)


def _with_same_heads(q: Array, k: Array, v: Array) -> tuple[Array, Array]:
    """PyTorch lets K and V group the query heads each in its own way."""
    heads = math.lcm(k.shape[-3], v.shape[-3])
    if k.shape[-3] == v.shape[-3] or heads == 0 or q.shape[-3] % heads:
        return k, v
    return k.repeat(heads // k.shape[-3], -3), v.repeat(heads // v.shape[-3], -3)


class Call:
    """The tensors and metadata of a recording, and the way between its results' shapes and the caller's."""

    def __init__(self, q: Any, k: Any, v: Any, keywords: Mapping[str, Any]) -> None:
        given = _given(keywords)
        self.layout = str(given.get("layout", "BSHD" if _implies_bshd(keywords) else "BHSD")).upper()
        if self.layout not in LAYOUTS:
            raise ValueError(f"layout is one of {', '.join(LAYOUTS)}, not {given['layout']!r}")
        self.metadata = {"causal": _causal(given), **_window(given.get("window_size", (-1, -1)))}
        self.metadata.update((name, repr(float(given[name]))) for name in _NUMBERS if name in given)
        arrays = ("mask", "kv_lens", "cu_seqlens_q", "cu_seqlens_k", "block_table", *_OPTION_TENSORS)
        named = {
            "q": q,
            "k": k,
            **({} if v is None else {"v": v}),
            **{name: given[name] for name in arrays if name in given},
        }
        self.tensors = {name: on_host(name, value) for name, value in named.items()}
        # Of the inputs that may have gradients, as the caller has them.
        self.shapes = {name: self.tensors[name].shape for name in ("q", "k", "v", "sinks") if name in self.tensors}
        self.tensors.update((name, numpy.atleast_1d(on_host(name, given[name]))) for name in _SCALES if name in given)
        self._encoding = _encoding(given.get("kv_dtype"))
        if "kv_dtype" in given:
            self.metadata["kv_dtype"] = getattr(given["kv_dtype"], "__name__", str(given["kv_dtype"]))
        self.dtype = type_name(self.tensors["q"])  # That of the output.
        if self.dtype in ("e4m3", "e5m2"):
            self.dtype = self.metadata["dtype"] = _output_type(given.get("out_dtype", "bf16"))
        if v is None:
            _add_latent_values(self.tensors, given.get("head_dim_v"), self._encoding)
        for name in "qkv":
            array = self.tensors[name]
            if type_name(array) == "f64":
                raise ValueError(
                    f"{name} is f64, but attention is judged in f16, bf16 or f32: pass what the kernel got"
                )
            if array.ndim < 2:
                raise ValueError(f"{name} has shape {list(array.shape)}, with no room for tokens and channels")
        if "mask" in self.tensors and self.tensors["mask"].ndim == 0:
            self.tensors["mask"] = self.tensors["mask"].reshape(1)
        if self.layout == "BSH" and "head_dim_v" in given:
            raise ValueError("layout BSH cannot hold head_dim_v: pass v, and leave that out")
        if "kv_lens" in self.tensors and self.tensors["kv_lens"].ndim == 0:
            self.tensors["kv_lens"] = numpy.full(len(self.tensors["q"]), self.tensors["kv_lens"])

        self.packed = "cu_seqlens_q" in given or "block_table" in given
        self.out_shape: tuple[int, ...] = (*self.tensors["q"].shape[:-1], self._channels("v"))
        self._unpacked: tuple[int, ...] = ()  # [B, S, H] of queries that had a batch axis, and were packed here.
        if "block_table" in given:
            self._page()
        elif not self.packed:
            self.metadata["layout"] = self.layout
            if self.layout == "BHSD":
                self._broadcast()
            elif self.layout == "BSH":
                self._split_heads(given.get("num_heads"))

    def _channels(self, name: str) -> int:
        return self._encoding.channels(self.tensors[name].shape[-1])

    def _page(self) -> None:
        tensors = self.tensors
        tensors["k_cache"], tensors["v_cache"] = tensors.pop("k"), tensors.pop("v")
        if "cu_seqlens_k" in tensors:
            tensors.setdefault("kv_lens", numpy.diff(tensors.pop("cu_seqlens_k")))
        if "kv_lens" not in tensors:
            raise TypeError("block_table needs cache_seqlens, seqused_k or cu_seqlens_k")
        if "cu_seqlens_q" not in tensors and tensors["q"].ndim == 4:
            batch, tokens, heads, width = tensors["q"].shape
            self._unpacked = (batch, tokens, heads)
            tensors["q"] = tensors["q"].reshape(batch * tokens, heads, width)
            tensors["q_lens"] = numpy.full(batch, tokens)
            if "q_descale" in tensors and tensors["q_descale"].shape[:3] == self._unpacked:
                tensors["q_descale"] = tensors["q_descale"].reshape(batch * tokens, heads, 1)

    def _broadcast(self) -> None:
        """PyTorch takes any number of batch axes, and broadcasts those and the heads."""
        tensors = self.tensors
        rank = max(tensors[name].ndim for name in "qkv")
        q, k, v = (_with_rank(tensors[name], max(rank, 4)) for name in "qkv")
        try:
            batch = numpy.broadcast_shapes(q.shape[:-3], k.shape[:-3], v.shape[:-3])
            k, v = _with_same_heads(q, k, v)
            (kv_heads,) = numpy.broadcast_shapes(k.shape[-3:-2], v.shape[-3:-2])
        except ValueError:
            shapes = ", ".join(str(list(tensors[name].shape)) for name in "qkv")
            raise ValueError(f"q, k and v have shapes {shapes}, whose batches or heads differ in layout BHSD") from None
        q_heads = kv_heads if q.shape[-3] == 1 else q.shape[-3]
        spread = {"q": (q, q_heads), "k": (k, kv_heads), "v": (v, kv_heads)}
        if len(batch) > 1 and "mask" in tensors:
            mask = _with_rank(tensors["mask"], rank)
            spread["mask"] = (mask, mask.shape[-3])
        for name in "qkv":  # Scales with all the axes of their codes.
            if (scales := tensors.get(f"{name}_descale")) is not None and scales.ndim == tensors[name].ndim != 4:
                scales = _with_rank(scales, max(rank, 4))
                spread[f"{name}_descale"] = (scales, spread[name][1]) if scales.shape[-3:-1] != (1, 1) else (scales, 1)
        for name, (array, heads) in spread.items():
            rest = (heads, *array.shape[-2:])
            tensors[name] = numpy.broadcast_to(array, batch + rest).reshape(math.prod(batch), *rest)
        self.out_shape = (*batch, q_heads, q.shape[-2], self._channels("v"))[-rank:]

    def _split_heads(self, heads: int | None) -> None:
        if heads is None:
            raise TypeError("layout BSH needs num_heads")
        self.metadata["q_heads"] = str(heads)
        q, k, v = self.tensors["q"].shape[-1], self._channels("k"), self._channels("v")
        self.out_shape = (*self.out_shape[:-1], q * v // max(k, 1))

    def add_results(self, out: Array, lse: Array | None) -> None:
        """`out` must have the shape `out_shape`."""
        rows = self.tensors["q"].shape[:-1]
        self.tensors["out"] = out.reshape(*rows, out.shape[-1])
        if lse is None:
            return
        if self._unpacked and lse.ndim == 3:
            lse = lse.swapaxes(0, 1).reshape(lse.shape[1], lse.shape[0] * lse.shape[2])
        elif self.metadata.get("layout") == "BHSD" and lse.shape == self.out_shape[:-1]:
            lse = lse.reshape(rows)
        self.tensors["lse"] = lse

    def add_dout(self, dout: Array) -> None:
        if dout.shape != self.out_shape:
            raise ValueError(
                f"dout has shape {list(dout.shape)}, but should have {list(self.out_shape)} like the output"
            )
        if (
            "block_table" in self.tensors
            or "v" not in self.shapes
            or "k_descale" in self.tensors
            or "kv_dtype" in self.metadata
        ):
            raise ValueError("a call with pages, codes or a V inside K has no backward pass: leave out dout")
        for name, shape in self.shapes.items():
            if math.prod(shape) != self.tensors[name].size:
                raise ValueError(f"{name} is broadcast, so its gradient is a sum over calls: expand it before the call")
        self.tensors["dout"] = dout.reshape(*self.tensors["q"].shape[:-1], dout.shape[-1])

    def add_gradients(self, gradients: Mapping[str, Array]) -> None:
        """Each must have the shape of its input."""
        self.tensors.update((name, x.reshape(self.tensors[name[1:]].shape)) for name, x in gradients.items())

    def restore_lse(self, lse: Array) -> Array:
        if self._unpacked:
            batch, tokens, heads = self._unpacked
            return lse.reshape(heads, batch, tokens).swapaxes(0, 1)
        return lse.reshape(self.out_shape[:-1]) if self.metadata.get("layout") == "BHSD" else lse

    def restore_rows(self, rows: Array) -> Array:
        """From the shape of a recording's LSE to that of `out` without its channels. BSH keeps an axis of heads."""
        if self.metadata.get("layout") == "BSH":
            return rows.swapaxes(1, 2)
        tokens_first = self.packed or self.layout == "BSHD"
        return (rows.swapaxes(-1, -2) if tokens_first else rows).reshape(self.out_shape[:-1])
