"""A flash attention kernel in Triton, with its backward pass. It needs no wrapper and knows nothing of the fuzzer:

    attnfuzz fuzz -k examples/triton_attention.py:attend --device cuda

Without `--device cuda`, Triton's interpreter runs it on the CPU, though not in bf16.
"""

from __future__ import annotations

from typing import Any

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


@triton.jit  # type: ignore[untyped-decorator]
def load_tile(ptr, head, tokens, length, head_dim, CHANNELS: tl.constexpr):  # type: ignore[no-untyped-def]
    """Returns the tile, where it lies, and which of its elements exist."""
    channels = tl.arange(0, CHANNELS)[None, :]
    at, valid = (
        (head * length + tokens[:, None]) * head_dim + channels,
        (tokens[:, None] < length) & (channels < head_dim),
    )
    return tl.load(ptr + at, valid, other=0.0), at, valid


@triton.jit  # type: ignore[untyped-decorator]
def weigh(  # type: ignore[no-untyped-def]
    q, k, v, dout, lse_ptr, delta_ptr, scale, rows, keys, q_len, kv_len, CAUSAL: tl.constexpr
):
    """The weights of a tile, and the gradient of its products q.k."""
    lse, delta = tl.load(lse_ptr + rows, rows < q_len, other=0.0), tl.load(delta_ptr + rows, rows < q_len, other=0.0)
    visible = (keys[None, :] < kv_len) & (rows[:, None] < q_len)
    if CAUSAL:
        visible = visible & (keys[None, :] <= rows[:, None])
    scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
    weights = tl.exp(tl.where(visible, scores - lse[:, None], float("-inf")))
    dots = weights * (tl.dot(dout, tl.trans(v), input_precision="ieee") - delta[:, None]) * scale
    return weights.to(q.dtype), dots.to(q.dtype)


@triton.jit  # type: ignore[untyped-decorator]
def flash_dq(  # type: ignore[no-untyped-def]
    q_ptr, k_ptr, v_ptr, dout_ptr, lse_ptr, delta_ptr, dq_ptr, scale, q_len, kv_len, head_dim, group,
    CAUSAL: tl.constexpr, TILE_Q: tl.constexpr, TILE_K: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    """One program serves one tile of queries, as in the forward pass."""
    tiles = tl.cdiv(q_len, TILE_Q)
    head = (tl.program_id(0) // tiles).to(tl.int64)
    first = tl.program_id(0) % tiles * TILE_Q
    rows, lse, delta = first + tl.arange(0, TILE_Q), lse_ptr + head * q_len, delta_ptr + head * q_len
    q, at, valid = load_tile(q_ptr, head, rows, q_len, head_dim, CHANNELS)
    dout, _, _ = load_tile(dout_ptr, head, rows, q_len, head_dim, CHANNELS)
    dq = tl.zeros([TILE_Q, CHANNELS], tl.float32)
    for start in range(0, tl.minimum(kv_len, first + TILE_Q) if CAUSAL else kv_len, TILE_K):
        keys = start + tl.arange(0, TILE_K)
        k, _, _ = load_tile(k_ptr, head // group, keys, kv_len, head_dim, CHANNELS)
        v, _, _ = load_tile(v_ptr, head // group, keys, kv_len, head_dim, CHANNELS)
        _, dots = weigh(q, k, v, dout, lse, delta, scale, rows, keys, q_len, kv_len, CAUSAL)
        dq += tl.dot(dots, k, input_precision="ieee")
    tl.store(dq_ptr + at, dq.to(q.dtype), valid)


@triton.jit  # type: ignore[untyped-decorator]
def flash_dkv(  # type: ignore[no-untyped-def]
    q_ptr, k_ptr, v_ptr, dout_ptr, lse_ptr, delta_ptr, dk_ptr, dv_ptr, scale, q_len, kv_len, head_dim, group,
    CAUSAL: tl.constexpr, TILE_Q: tl.constexpr, TILE_K: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    """One program serves one tile of keys, and sums over the queries of all the heads in its group."""
    tiles = tl.cdiv(kv_len, TILE_K)
    kv_head = (tl.program_id(0) // tiles).to(tl.int64)
    first = tl.program_id(0) % tiles * TILE_K
    keys = first + tl.arange(0, TILE_K)
    k, at, valid = load_tile(k_ptr, kv_head, keys, kv_len, head_dim, CHANNELS)
    v, _, _ = load_tile(v_ptr, kv_head, keys, kv_len, head_dim, CHANNELS)
    dk, dv = tl.zeros([TILE_K, CHANNELS], tl.float32), tl.zeros([TILE_K, CHANNELS], tl.float32)
    for member in range(group):
        head = kv_head * group + member
        lse, delta = lse_ptr + head * q_len, delta_ptr + head * q_len
        for start in range(first if CAUSAL else 0, q_len, TILE_Q):
            rows = start + tl.arange(0, TILE_Q)
            q, _, _ = load_tile(q_ptr, head, rows, q_len, head_dim, CHANNELS)
            dout, _, _ = load_tile(dout_ptr, head, rows, q_len, head_dim, CHANNELS)
            weights, dots = weigh(q, k, v, dout, lse, delta, scale, rows, keys, q_len, kv_len, CAUSAL)
            dv += tl.dot(tl.trans(weights), dout, input_precision="ieee")
            dk += tl.dot(tl.trans(dots), q, input_precision="ieee")
    tl.store(dk_ptr + at, dk.to(k.dtype), valid)
    tl.store(dv_ptr + at, dv.to(v.dtype), valid)


class Attention(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(
        ctx: Any, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, is_causal: bool, scale: float
    ) -> tuple[torch.Tensor, torch.Tensor]:
        batch, heads, q_len, head_dim = q.shape
        out, lse = torch.empty_like(q), q.new_empty(q.shape[:3], dtype=torch.float32)
        channels = max(16, triton.next_power_of_2(head_dim))
        ctx.sizes = (scale, q_len, k.shape[2], head_dim, heads // k.shape[1], is_causal, TILE_Q, TILE_K, channels)
        flash[(batch * heads * triton.cdiv(q_len, TILE_Q),)](q, k, v, out, lse, *ctx.sizes)
        ctx.save_for_backward(q, k, v, out, lse)
        ctx.mark_non_differentiable(lse)
        return out, lse

    @staticmethod
    def backward(ctx: Any, dout: torch.Tensor, _: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        q, k, v, out, lse = ctx.saved_tensors
        dout = dout.contiguous()  # Autograd hands over any strides.
        inputs = (q, k, v, dout, lse, (dout.float() * out.float()).sum(-1))
        dq, dk, dv = torch.empty_like(q), torch.empty_like(k), torch.empty_like(v)
        flash_dq[(q.shape[0] * q.shape[1] * triton.cdiv(q.shape[2], TILE_Q),)](*inputs, dq, *ctx.sizes)
        flash_dkv[(k.shape[0] * k.shape[1] * triton.cdiv(k.shape[2], TILE_K),)](*inputs, dk, dv, *ctx.sizes)
        return dq, dk, dv, None, None


def attend(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, is_causal: bool = False, scale: float | None = None
) -> Any:
    """Takes [batch, heads, tokens, head_dim], where K and V may have fewer heads. Returns the output and its LSE."""
    head_dim = q.shape[-1]
    if head_dim > 128:
        raise ValueError("head_dim is at most 128")
    scale = head_dim**-0.5 if scale is None else scale
    return Attention.apply(q.contiguous(), k.contiguous(), v.contiguous(), is_causal, scale)
