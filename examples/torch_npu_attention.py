"""Wrappers for torch_npu's two inference attention calls. UNTRIED: they have never run on an Ascend device.

    attnfuzz fuzz -k examples/torch_npu_attention.py:prompt --device npu
    attnfuzz replay decode -k examples/torch_npu_attention.py:incremental --device npu

They follow the calls' documentation, which differs from PyTorch's in two ways that are easy to miss: the default scale
is 1, and True in a mask hides a key.
"""

from __future__ import annotations

from typing import Any

import torch_npu

import attnfuzz

Tensor = Any

_SHARED: dict[str, Any] = {
    "layout": "BSH",
    "dtypes": "f16,bf16",
    "grouped": True,
    "empty_rows": "any",
    "lse": False,
    "devices": "npu",
    "notes": "this wrapper has not been tried on an Ascend device",
}
_SIZES = "head_dim%16=0 head_dim<=512 q_heads<=64"


@attnfuzz.kernel(**_SHARED, forms="dense,padded", masks="bool", domain=f"{_SIZES} mask_broadcast=h,bh")
def prompt(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    num_heads: int,
    num_kv_heads: int,
    scale: float,
    attn_mask: Tensor = None,
    q_lens: Tensor = None,
    kv_lens: Tensor = None,
) -> Tensor:
    """Prefill. `attnfuzz replay` restates a causal case as a mask."""
    return torch_npu.npu_prompt_flash_attention(
        q,
        k,
        v,
        atten_mask=None if attn_mask is None else ~attn_mask,
        sparse_mode=0 if attn_mask is None else 1,  # 1 reads the whole mask, where 0 reads a band of it.
        actual_seq_lengths=None if q_lens is None else q_lens.tolist(),
        actual_seq_lengths_kv=None if kv_lens is None else kv_lens.tolist(),
        num_heads=num_heads,
        num_key_value_heads=num_kv_heads,
        scale_value=scale,
        input_layout="BSH",
    )


@attnfuzz.kernel(**_SHARED, forms="decode", domain=_SIZES)
def incremental(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, kv_lens: Tensor, num_heads: int, num_kv_heads: int, scale: float
) -> Tensor:
    """Decode. Here actual_seq_lengths counts keys, where in the other call it counts queries."""
    return torch_npu.npu_incre_flash_attention(
        q,
        k_cache,
        v_cache,
        actual_seq_lengths=kv_lens.tolist(),
        num_heads=num_heads,
        num_key_value_heads=num_kv_heads,
        scale_value=scale,
        input_layout="BSH",
        inner_precise=0,  # The precise mode. The default trades accuracy for speed.
    )
