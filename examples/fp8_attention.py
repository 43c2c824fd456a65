"""Attention on a cache of 8-bit codes. The names of its parameters are all that attnfuzz needs:

attnfuzz fuzz -k examples/fp8_attention.py:attend
"""

from __future__ import annotations

import functools

import torch


@functools.cache
def values_of(dtype: torch.dtype) -> torch.Tensor:
    """PyTorch's CPU converts fp8 an element at a time, so a table is faster."""
    return torch.arange(256, dtype=torch.uint8).view(dtype).float()


def attend(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, k_descale: torch.Tensor, v_descale: torch.Tensor
) -> torch.Tensor:
    batch, heads, q_len, head_dim = q.shape
    keys, values = (
        values_of(x.dtype).index_select(0, x.view(torch.uint8).flatten().int()).view(x.shape) for x in (k, v)
    )
    # The query heads of one key head are rows of one product.
    queries = q.float().reshape(batch, k.shape[1], -1, head_dim)
    scores = queries @ keys.mT * (k_descale.item() / head_dim**0.5)
    return (scores.softmax(-1) @ values * v_descale.item()).reshape(batch, heads, q_len, -1).to(q.dtype)
