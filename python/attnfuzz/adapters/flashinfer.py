"""FlashInfer's prefill and latent kernels. Untried: it has run only against a stand-in for the library, on the CPU."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from flashinfer import (
    BatchAttentionWithAttentionSinkWrapper,
    BatchMLAPagedAttentionWrapper,
    BatchPrefillWithPagedKVCacheWrapper,
    BatchPrefillWithRaggedKVCacheWrapper,
    single_prefill_with_kv_cache,
)

import attnfuzz

Tensor = Any

_LN_2 = math.log(2)  # Its LSE is in base 2.
_WORKSPACE_BYTES = 128 << 20  # The size that its manual recommends.

# The back end fa2 sums the rounded weights, and rounds partial outputs to the output's type before it merges them.
# Its soft cap uses the GPU's approximate tanh.
_DECLARED: dict[str, Any] = {
    "layout": "BSHD",
    "dtypes": "f16,bf16",
    "causal": "bottom_right",
    "grouped": True,
    "lse": "BSH",
    "allow": "rounded-sum,split,fast-tanh",
    "compiles": True,
    "devices": "cuda",
    "notes": "this adapter has not been tried on a GPU",
}
# Its one mask serves all heads, and replaces the causal rule. Its ALiBi has the usual slopes and comes before the cap.
# It adds the slope times j - i, which stands for the distance only behind the query.
_DOMAIN = (
    "head_dim=64,128,256 mask_broadcast=h,bh mask=none|window=no causal=none|surplus_queries=no "
    "alibi=none,usual alibi=none|causal!=none alibi=none|softcap=0"
)


def _options(causal: bool, scale: float | None, window_left: int, softcap: float, slopes: Tensor) -> dict[str, Any]:
    options = {"causal": causal, "sm_scale": scale, "window_left": window_left, "logits_soft_cap": softcap}
    return options | {"pos_encoding_mode": "NONE" if slopes is None else "ALIBI"}


def _natural(lse: Tensor, options: dict[str, Any]) -> Tensor:
    """ALiBi shifts it."""
    return None if options.get("pos_encoding_mode") == "ALIBI" else lse * _LN_2


@attnfuzz.kernel(**_DECLARED, masks="bool", domain=_DOMAIN)
def dense(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor = None,
    causal: bool = False,
    scale: float | None = None,
    window_left: int = -1,
    softcap: float = 0.0,
    alibi_slopes: Tensor = None,
    backend: str = "fa2",
) -> tuple[Tensor, Tensor]:
    masks = [None] * len(q) if attn_mask is None else attn_mask.expand(len(q), 1, q.shape[1], k.shape[1])[:, 0]
    options = _options(causal, scale, window_left, softcap, alibi_slopes) | {"backend": backend, "return_lse": True}
    with attnfuzz.timed():
        results = [
            single_prefill_with_kv_cache(q[b], k[b], v[b], custom_mask=masks[b], **options) for b in range(len(q))
        ]
    return torch.stack([out for out, _ in results]), _natural(torch.stack([lse for _, lse in results]), options)


@functools.cache
def _wrapper(kind: Any, device: Any, backend: str, **settings: Any) -> Any:
    """One serves every call, as in a server."""
    return kind(torch.zeros(_WORKSPACE_BYTES, dtype=torch.uint8, device=device), backend=backend, **settings)


def _flat_mask(mask: Tensor, cu_seqlens_q: Tensor, kv_lens: Tensor) -> Tensor:
    """Each sequence's [queries, keys], end to end."""
    if mask is None:
        return None
    lengths = zip(cu_seqlens_q.diff().tolist(), kv_lens.tolist())
    rows = mask.expand(len(kv_lens), *mask.shape[1:])[:, 0]
    return torch.cat([x[:queries, :keys].flatten() for x, (queries, keys) in zip(rows, lengths)])


def _run(wrapper: Any, plan: tuple[Any, ...], q: Tensor, *keys: Any, **options: Any) -> tuple[Tensor, Tensor]:
    scales = {name: float(options.pop(name)) for name in ("k_scale", "v_scale") if name in options}
    try:
        wrapper.plan(*plan, q_data_type=q.dtype, **options)
    except RuntimeError as error:
        if "workspace" in str(error).lower():
            raise attnfuzz.Refused("FlashInfer's plan needs a larger workspace") from error
        raise
    with attnfuzz.timed():
        out, lse = wrapper.run(q, *keys, return_lse=True, **scales)
    return out, _natural(lse, options)


@attnfuzz.kernel(**_DECLARED, forms="packed", masks="bool", domain=_DOMAIN)
def packed(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    causal: bool = False,
    scale: float | None = None,
    window_left: int = -1,
    softcap: float = 0.0,
    alibi_slopes: Tensor = None,
    attn_mask: Tensor = None,
    backend: str = "fa2",
) -> tuple[Tensor, Tensor]:
    wrapper = _wrapper(BatchPrefillWithRaggedKVCacheWrapper, q.device, backend)
    plan = (cu_seqlens_q, cu_seqlens_k, q.shape[1], k.shape[1], q.shape[2])
    options = _options(causal, scale, window_left, softcap, alibi_slopes)
    return _run(wrapper, plan, q, k, v, custom_mask=_flat_mask(attn_mask, cu_seqlens_q, cu_seqlens_k.diff()), **options)


def _page_lists(block_table: Tensor, kv_lens: Tensor, page_size: int) -> tuple[Tensor, Tensor, Tensor]:
    """Where each sequence's pages start in one list, that list, and the keys in each sequence's last page."""
    counts = (kv_lens + page_size - 1) // page_size
    starts = torch.cat([counts.new_zeros(1), counts.cumsum(0).int()])
    used = torch.arange(block_table.shape[1], device=block_table.device) < counts[:, None]
    return starts, block_table[used], kv_lens - (counts - 1) * page_size


@attnfuzz.kernel(
    **_DECLARED,
    forms="paged",
    masks="bool",
    domain=f"{_DOMAIN} sinks=none|softcap=0 sinks=none|alibi=none sinks=none|mask=none "
    "kv_dtype=same,e4m3,e5m2 sinks=none|kv_dtype=same",
)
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
    softcap: float = 0.0,
    alibi_slopes: Tensor = None,
    sinks: Tensor = None,
    attn_mask: Tensor = None,
    k_scale: Tensor = None,
    v_scale: Tensor = None,
    backend: str = "fa2",
) -> tuple[Tensor, Tensor]:
    _, page_size, kv_heads, head_dim = k_cache.shape
    plan = (cu_seqlens_q, *_page_lists(block_table, kv_lens, page_size), q.shape[1], kv_heads, head_dim, page_size)
    options = _options(causal, scale, window_left, softcap, alibi_slopes)
    if (
        k_scale is not None
    ):  # It widens the codes, and multiplies the rounded output by V's scale, which `split` covers.
        options |= {"kv_data_type": k_cache.dtype, "k_scale": k_scale, "v_scale": v_scale}
    if sinks is None:
        wrapper = _wrapper(BatchPrefillWithPagedKVCacheWrapper, q.device, backend)
        mask = _flat_mask(attn_mask, cu_seqlens_q, kv_lens)
        return _run(wrapper, plan, q, (k_cache, v_cache), custom_mask=mask, **options)
    # Sinks have a kernel of their own, which takes them and the scale after the cache.
    settings = {"q_data_type": q.dtype, "kv_data_type": q.dtype, "head_dim_qk": head_dim, "head_dim_vo": head_dim}
    wrapper = _wrapper(BatchAttentionWithAttentionSinkWrapper, q.device, backend, window_left=window_left, **settings)
    return _run(wrapper, plan, q, (k_cache, v_cache), sinks, head_dim**-0.5 if scale is None else scale, **options)


@attnfuzz.kernel(**_DECLARED, forms="paged", domain="head_dim=576 v_dim=512 kv_heads=1 causal=none|surplus_queries=no")
def latent(
    q_nope: Tensor,
    q_pe: Tensor,
    ckv_cache: Tensor,
    kpe_cache: Tensor,
    cu_seqlens_q: Tensor,
    kv_lens: Tensor,
    block_table: Tensor,
    scale: float,
    causal: bool = False,
    backend: str = "fa2",
) -> tuple[Tensor, Tensor]:
    wrapper, page_size = _wrapper(BatchMLAPagedAttentionWrapper, q_nope.device, backend), ckv_cache.shape[1]
    starts, pages, _ = _page_lists(block_table, kv_lens, page_size)
    sizes = (*q_nope.shape[1:], q_pe.shape[2], page_size)
    wrapper.plan(cu_seqlens_q, starts, pages, kv_lens, *sizes, causal, scale, q_nope.dtype, ckv_cache.dtype)
    with attnfuzz.timed():
        out, lse = wrapper.run(q_nope.contiguous(), q_pe.contiguous(), ckv_cache, kpe_cache, return_lse=True)
    return out, lse * _LN_2
