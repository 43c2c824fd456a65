"""FlashAttention 2, from release 2.7 on. Untried: it has run only against a stand-in for the library, on the CPU."""

from __future__ import annotations

from typing import Any

from flash_attn import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache

import attnfuzz

Tensor = Any

# From the docstrings of flash_attn_interface.py and the checks in flash_api.cpp. Split keys are merged in f32, and the
# denominator sums unrounded weights, so its one allowance is for the tanh of its soft cap.
_DECLARED: dict[str, Any] = {
    "layout": "BSHD",
    "dtypes": "f16,bf16",
    "causal": "bottom_right",
    "grouped": True,
    "strides": True,
    "lse": True,
    "allow": "fast-tanh",
    "devices": "cuda",
    "notes": "this adapter has not been tried on a GPU",
}
_SIZES = "head_dim<=256 page_size%256=0"


def _checked(out: Tensor, lse: Tensor, alibi_slopes: Tensor) -> tuple[Tensor, Tensor]:
    """Where it takes a call for causal, which depends on the lengths and the window, ALiBi shifts its LSE."""
    return out, lse if alibi_slopes is None else None


@attnfuzz.kernel(**_DECLARED, backward=True, domain=_SIZES)
def dense(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool = False,
    scale: float | None = None,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor = None,
) -> tuple[Tensor, Tensor]:
    out, lse, _ = flash_attn_func(
        q,
        k,
        v,
        softmax_scale=scale,
        causal=causal,
        window_size=window_size,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        return_attn_probs=True,
    )
    return _checked(out, lse, alibi_slopes)


@attnfuzz.kernel(**_DECLARED, forms="packed,paged", backward=True, domain=_SIZES)
def packed(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    block_table: Tensor = None,
    causal: bool = False,
    scale: float | None = None,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor = None,
) -> tuple[Tensor, Tensor]:
    out, lse, _ = flash_attn_varlen_func(
        q,
        k,
        v,
        cu_seqlens_q,
        cu_seqlens_k,
        max_seqlen_q,
        max_seqlen_k,
        softmax_scale=scale,
        causal=causal,
        window_size=window_size,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        return_attn_probs=True,
        block_table=block_table,
    )
    return _checked(out, lse, alibi_slopes)


@attnfuzz.kernel(**_DECLARED, forms="decode,cache,paged", domain=f"{_SIZES} k_strides!=inner v_strides!=inner")
def cache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    cache_seqlens: Tensor,
    k: Tensor = None,
    v: Tensor = None,
    block_table: Tensor = None,
    causal: bool = False,
    scale: float | None = None,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor = None,
    num_splits: int = 0,
) -> tuple[Tensor, Tensor]:
    out, lse = flash_attn_with_kvcache(
        q,
        k_cache,
        v_cache,
        k,
        v,
        cache_seqlens=cache_seqlens,
        block_table=block_table,
        softmax_scale=scale,
        causal=causal,
        window_size=window_size,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        num_splits=num_splits,
        return_softmax_lse=True,
    )
    return _checked(out, lse, alibi_slopes)
