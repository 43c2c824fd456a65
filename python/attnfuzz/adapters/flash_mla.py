"""DeepSeek's FlashMLA. Untried: it has run only against a stand-in for the library, on the CPU."""

from __future__ import annotations

from typing import Any

import torch
from flash_mla import flash_mla_sparse_fwd, flash_mla_with_kvcache, get_mla_metadata

import attnfuzz

Tensor = Any

# From flash_mla_interface.py as of 2026. Sparse decoding needs an fp8 cache, and so has no adapter here.
_DECLARED: dict[str, Any] = {
    "layout": "BSHD",
    "grouped": True,
    "strides": False,
    "devices": "cuda",
    "notes": "this adapter has not been tried on a GPU",
}
_SIZES = "head_dim=576 v_dim=512 kv_heads=1"


@attnfuzz.kernel(
    **_DECLARED, forms="paged", dtypes="f16,bf16", causal="bottom_right", lse=True, domain=f"{_SIZES} page_size=64"
)
def decode(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor,
    cache_seqlens: Tensor,
    head_dim_v: int,
    scale: float | None = None,
    causal: bool = False,
) -> tuple[Tensor, Tensor]:
    plan, _ = get_mla_metadata()  # One holds only for the same lengths.
    out, lse = flash_mla_with_kvcache(
        q, k_cache, block_table, cache_seqlens, head_dim_v, plan, softmax_scale=scale, causal=causal
    )
    return out, lse


# Its kernels work on 64 heads and 128 listed keys at a time.
@attnfuzz.kernel(
    **_DECLARED, dtypes="bf16", lse="BSH", domain=f"{_SIZES} q_heads=64,128 indices=full,mixed top_k%128=0"
)
def sparse(
    q: Tensor, k: Tensor, head_dim_v: int, indices: Tensor, scale: float, sinks: Tensor = None
) -> tuple[Tensor, Tensor]:
    with attnfuzz.timed():
        results = [
            flash_mla_sparse_fwd(q[b], k[b], indices[b, :, None], scale, head_dim_v, attn_sink=sinks)
            for b in range(len(q))
        ]
    out, lse = torch.stack([out for out, _, _ in results]), torch.stack([lse for _, _, lse in results])
    return out, lse if sinks is None else torch.logaddexp(lse, sinks)  # Its own leaves the sink out.
