"""The cases that exercise each feature and invariant. They are few, since many kernels compile for each.

attnfuzz restates a dense case in a kernel's own form, and skips those that a kernel cannot take.
"""

from __future__ import annotations

from . import features
from .features import Case, Declaration

_CAUSAL: Case = {"batch": 2, "causal": "bottom_right", "head_dim": 64}
_PREFILL: Case = {**_CAUSAL, "q_heads": 2, "kv_heads": 2, "q_len": 131, "kv_len": 131}
_STEP: Case = {**_CAUSAL, "q_heads": 4, "kv_heads": 2, "q_len": 1, "kv_len": 700}

_FP8: Case = {"kv_dtype": "e4m3", "q_dtype": "e4m3", "codes": "varied"}
_LATENT: Case = {"kv_heads": 1, "head_dim": 576, "v_dim": 512, "v_in_k": "yes"}
_LATENT_PAGES: Case = {**_LATENT, "form": "paged", "page_size": 64, "page_order": "shuffled"}
_LISTS: Case = {"causal": "none", "indices": "mixed", "top_k": 128}
_LATENT_LISTS: Case = {**_LATENT, **_LISTS, "q_heads": 64, "q_len": 3}
_BACKWARD: Case = {"backward": "yes", "scores": "needle_pairs"}  # One needle would leave dQ and dK near zero.

_SOFTCAP: Case = {"softcap": 2.5}
_ALIBI: Case = {"alibi": "usual"}
_SINKS: Case = {"sinks": "near"}
_CHUNK: Case = {"chunk": 48}

_OPTIONS: list[Case] = [
    {},
    _BACKWARD,
    _SOFTCAP,
    _ALIBI,
    _SINKS,
    _CHUNK,
    _LISTS,
    _LATENT_PAGES,
    *({"kv_dtype": word, "codes": "varied"} for word in features.KV_ENCODINGS),
    *({"kv_dtype": word, "codes": "varied", "scales_per": "token"} for word in ("e4m3", "i8")),
    *({**_FP8, "kv_dtype": word, "q_dtype": word} for word in features.Q_ENCODINGS),
    # Some kernels take nothing but fp8, or nothing but lists of latent keys.
    *({**_FP8, **option} for option in (_SOFTCAP, _SINKS, _CHUNK)),
    _LATENT_LISTS,
    {**_LATENT_LISTS, **_SINKS},
]

# A prefill of each comes first, so that a kernel which runs out of time has met as many features as it could.
_FOR_OPTIONS: list[Case] = [
    *({**shape, **option} for shape in (_PREFILL, _STEP) for option in _OPTIONS),
    *({**_PREFILL, **_BACKWARD, **option} for option in (_SOFTCAP, _ALIBI, _SINKS, _CHUNK)),
]

# Unequal lengths let a kernel choose its splits from the batch, and mirrored values let another order of sums show.
_RAGGED: Case = {**_STEP, "kv_lens": [700, 130], "values": "mirrored"}
_PAGED: Case = {**_RAGGED, "form": "paged", "page_size": 256, "page_order": "shuffled"}
_FOR_INVARIANTS: list[Case] = [
    _PREFILL,
    {**_PREFILL, **_BACKWARD},
    {**_PREFILL, "q_strides": "transposed", "k_strides": "transposed", "v_strides": "transposed"},
    {**_STEP, "values": "mirrored"},
    {**_RAGGED, "form": "decode", "capacity": 768},
    _PAGED,
    {**_PREFILL, **_FP8},
    {**_PAGED, **_FP8},
    {**_PREFILL, **_LATENT_PAGES},
    {**_STEP, **_LATENT_PAGES, "kv_lens": [700, 130]},
    {**_STEP, **_LATENT_LISTS},
]


def _within(cases: list[Case], declared: Declaration, seed: int) -> list[Case]:
    """attnfuzz would turn an option that the kernel lacks into a mask, and the case would pass without testing it."""
    own = {"dtype": declared.dtype, "seed": seed}
    return [{**case, **own} for case in cases if features.of_case(case) <= declared.features]


def for_options(declared: Declaration, seed: int) -> list[Case]:
    return _within(_FOR_OPTIONS, declared, seed)


def for_invariants(declared: Declaration, seed: int) -> list[Case]:
    return _within(_FOR_INVARIANTS, declared, seed)
