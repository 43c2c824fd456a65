"""FlashInfer's prefill kernels. Untried: it has run only against a stand-in for the library, on the CPU."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from flashinfer import (
    BatchPrefillWithPagedKVCacheWrapper,
    BatchPrefillWithRaggedKVCacheWrapper,
    single_prefill_with_kv_cache,
)

import attnfuzz

Tensor = Any

_LN_2 = math.log(2)  # Its LSE is in base 2.
_WORKSPACE_BYTES = 128 << 20  # The size that its manual recommends.

# The back end fa2 sums the rounded weights, and rounds partial outputs to the output's type before it merges them.
_DECLARED: dict[str, Any] = {
    "layout": "BSHD",
    "dtypes": "f16,bf16",
    "causal": "bottom_right",
    "grouped": True,
    "lse": "BSH",
    "allow": "rounded-sum,split",
    "compiles": True,
    "devices": "cuda",
    "notes": "this adapter has not been tried on a GPU",
}
_SIZES = "head_dim=64,128,256"


# Its one mask serves all heads, and replaces the causal rule.
@attnfuzz.kernel(
    **_DECLARED, masks="bool", domain=f"{_SIZES} mask_broadcast=h,bh mask=none|window=no causal=none|q_len<=kv_len"
)
def dense(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor = None,
    causal: bool = False,
    scale: float | None = None,
    window_left: int = -1,
    backend: str = "fa2",
) -> tuple[Tensor, Tensor]:
    masks = [None] * len(q) if attn_mask is None else attn_mask.expand(len(q), 1, q.shape[1], k.shape[1])[:, 0]
    options = {"causal": causal, "sm_scale": scale, "window_left": window_left, "backend": backend, "return_lse": True}
    with attnfuzz.timed():
        results = [
            single_prefill_with_kv_cache(q[b], k[b], v[b], custom_mask=masks[b], **options) for b in range(len(q))
        ]
    return torch.stack([out for out, _ in results]), torch.stack([lse for _, lse in results]) * _LN_2


@functools.cache
def _wrapper(kind: Any, device: Any, backend: str) -> Any:
    """One serves every call, as in a server."""
    return kind(torch.zeros(_WORKSPACE_BYTES, dtype=torch.uint8, device=device), "NHD", backend=backend)


def _check_lengths(causal: bool, cu_seqlens_q: Tensor, kv_lens: Tensor) -> None:
    if causal and bool((cu_seqlens_q.diff() > kv_lens).any()):
        raise attnfuzz.Refused("FlashInfer's causal attention needs at least as many keys as queries")


def _run(wrapper: Any, plan: tuple[Any, ...], q: Tensor, *keys: Any, **options: Any) -> tuple[Tensor, Tensor]:
    try:
        wrapper.plan(*plan, q_data_type=q.dtype, **options)
    except RuntimeError as error:
        if "workspace" in str(error).lower():
            raise attnfuzz.Refused("FlashInfer's plan needs a larger workspace") from error
        raise
    with attnfuzz.timed():
        out, lse = wrapper.run(q, *keys, return_lse=True)
    return out, lse * _LN_2


@attnfuzz.kernel(**_DECLARED, forms="packed", domain=_SIZES)
def packed(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    causal: bool = False,
    scale: float | None = None,
    window_left: int = -1,
    backend: str = "fa2",
) -> tuple[Tensor, Tensor]:
    _check_lengths(causal, cu_seqlens_q, cu_seqlens_k.diff())
    wrapper = _wrapper(BatchPrefillWithRaggedKVCacheWrapper, q.device, backend)
    plan = (cu_seqlens_q, cu_seqlens_k, q.shape[1], k.shape[1], q.shape[2])
    return _run(wrapper, plan, q, k, v, causal=causal, sm_scale=scale, window_left=window_left)


def _page_lists(block_table: Tensor, kv_lens: Tensor, page_size: int) -> tuple[Tensor, Tensor, Tensor]:
    """Where each sequence's pages start in one list, that list, and the keys in each sequence's last page."""
    counts = (kv_lens + page_size - 1) // page_size
    starts = torch.cat([counts.new_zeros(1), counts.cumsum(0).int()])
    used = torch.arange(block_table.shape[1], device=block_table.device) < counts[:, None]
    return starts, block_table[used], kv_lens - (counts - 1) * page_size


@attnfuzz.kernel(**_DECLARED, forms="paged", domain=_SIZES)
def paged(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    cu_seqlens_q: Tensor,
    kv_lens: Tensor,
    block_table: Tensor,
    causal: bool = False,
    scale: float | None = None,
    window_left: int = -1,
    backend: str = "fa2",
) -> tuple[Tensor, Tensor]:
    _check_lengths(causal, cu_seqlens_q, kv_lens)
    wrapper = _wrapper(BatchPrefillWithPagedKVCacheWrapper, q.device, backend)
    _, page_size, kv_heads, head_dim = k_cache.shape
    plan = (cu_seqlens_q, *_page_lists(block_table, kv_lens, page_size), q.shape[1], kv_heads, head_dim, page_size)
    return _run(wrapper, plan, q, (k_cache, v_cache), causal=causal, sm_scale=scale, window_left=window_left)
