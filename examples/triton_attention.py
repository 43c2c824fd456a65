"""A flash attention kernel in Triton. It needs no wrapper and knows nothing of the fuzzer:

    attnfuzz fuzz -k examples/triton_attention.py:attend --device cuda

Without `--device cuda`, Triton's interpreter runs it on the CPU, though not in bf16.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl

TILE_Q, TILE_K = 64, 32


@triton.jit  # type: ignore[untyped-decorator]
def flash(  # type: ignore[no-untyped-def]
    q_ptr, k_ptr, v_ptr, out_ptr, lse_ptr, scale, q_len, kv_len, head_dim, group,
    CAUSAL: tl.constexpr, TILE_Q: tl.constexpr, TILE_K: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    """One program serves one tile of queries of one head. Heads are counted through the batch."""
    tiles = tl.cdiv(q_len, TILE_Q)
    head = (tl.program_id(0) // tiles).to(tl.int64)
    first = tl.program_id(0) % tiles * TILE_Q
    rows, channels = first + tl.arange(0, TILE_Q), tl.arange(0, CHANNELS)[None, :]
    q_at = (head * q_len + rows[:, None]) * head_dim + channels
    q_valid = (rows[:, None] < q_len) & (channels < head_dim)
    q = tl.load(q_ptr + q_at, q_valid, other=0.0)

    peak = tl.full([TILE_Q], float("-inf"), tl.float32)
    total = tl.zeros([TILE_Q], tl.float32)
    sums = tl.zeros([TILE_Q, CHANNELS], tl.float32)
    end = tl.minimum(kv_len, first + TILE_Q) if CAUSAL else kv_len
    for start in range(0, end, TILE_K):
        keys = start + tl.arange(0, TILE_K)
        kv_at = (head // group * kv_len + keys[:, None]) * head_dim + channels
        kv_valid = (keys[:, None] < kv_len) & (channels < head_dim)
        k = tl.load(k_ptr + kv_at, kv_valid, other=0.0)
        v = tl.load(v_ptr + kv_at, kv_valid, other=0.0)
        visible = keys[None, :] < kv_len
        if CAUSAL:
            visible = visible & (keys[None, :] <= rows[:, None])
        # Scale first and hide afterwards: -inf times a scale of zero or less would not be -inf.
        scores = tl.where(visible, tl.dot(q, tl.trans(k), input_precision="ieee") * scale, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))  # Finite, since every row sees key 0.
        weights, decay = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
        total = total * decay + tl.sum(weights, 1)
        sums = sums * decay[:, None] + tl.dot(weights.to(v.dtype), v, input_precision="ieee")
        peak = new_peak

    tl.store(out_ptr + q_at, (sums / total[:, None]).to(q.dtype), q_valid)
    tl.store(lse_ptr + head * q_len + rows, peak + tl.log(total), rows < q_len)


def attend(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, is_causal: bool = False, scale: float | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Takes [batch, heads, tokens, head_dim], where K and V may have fewer heads. Returns the output and its LSE."""
    batch, heads, q_len, head_dim = q.shape
    if head_dim > 128:
        raise ValueError("head_dim is at most 128")
    q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
    out, lse = torch.empty_like(q), q.new_empty(q.shape[:3], dtype=torch.float32)
    scale = head_dim**-0.5 if scale is None else scale
    flash[(batch * heads * triton.cdiv(q_len, TILE_Q),)](
        q, k, v, out, lse, scale, q_len, k.shape[2], head_dim, heads // k.shape[1],
        is_causal, TILE_Q, TILE_K, max(16, triton.next_power_of_2(head_dim)),
    )  # fmt: skip
    return out, lse
