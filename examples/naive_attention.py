"""Attention as a textbook writes it. It needs no wrapper:

attnfuzz fuzz -k examples/naive_attention.py:attend --only dtype=f32 --no-corners    # Passes.
attnfuzz fuzz -k examples/naive_attention.py:attend --only dtype=f16 --no-corners    # Rounds its scores to f16.
"""

from __future__ import annotations

import torch


def attend(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, is_causal: bool = False, scale: float | None = None
) -> torch.Tensor:
    scores = q @ k.transpose(-2, -1) * (q.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        visible = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).tril()
        scores = scores.masked_fill(~visible, float("-inf"))
    return torch.softmax(scores, dim=-1) @ v
