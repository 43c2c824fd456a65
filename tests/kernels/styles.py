"""Correct attention in the styles that people write it, with no word of attnfuzz."""

import functools

import torch


def core(q, k, v, align=None, scale=None, mask=None, window=(-1, -1), *, cap=None, slopes=None, sinks=None):
    """BHSD, in f64. Returns (out, lse)."""
    k, v = (x.double().repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = q.double() @ k.transpose(-1, -2) * (q.shape[-1] ** -0.5 if scale is None else scale)
    q_len, kv_len = scores.shape[-2:]
    ahead = torch.arange(kv_len) - torch.arange(q_len)[:, None] - (0 if align == "top_left" else kv_len - q_len)
    if cap:
        scores = cap * (scores / cap).tanh()
    if slopes is not None:
        scores = scores - slopes[..., None, None].double() * ahead.abs()
    left, right = window[0], 0 if align else window[1]
    hidden = ((ahead < -left) & (left >= 0)) | ((ahead > right) & (right >= 0))
    if mask is not None and mask.dtype == torch.bool:
        hidden = hidden | ~mask
    elif mask is not None:
        scores = scores + mask
    scores = scores.masked_fill(hidden, -torch.inf)
    empty = (scores == -torch.inf).all(-1, keepdim=True)
    if sinks is not None:
        scores = torch.cat([scores, sinks.double()[:, None, None].expand_as(empty)], -1)
    return (scores.softmax(-1)[..., :kv_len].masked_fill(empty, 0) @ v).to(q.dtype), scores.logsumexp(-1).float()


def sequence(q, k, v, causal, scale=None, window=(-1, -1), **options):
    """One sequence as [S, H, D]. Returns (out [S, H, D], lse [H, S])."""
    if window[0] >= 0:  # Keys behind every window are never read.
        v = v.masked_fill((torch.arange(len(k)) < len(k) - len(q) - window[0])[:, None, None], 0)
    q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
    out, lse = core(q, k, v, "bottom_right" if causal else None, scale, window=window, **options)
    return out[0].transpose(0, 1), lse[0]


def bare(query, key, value):
    assert query.shape[1] == key.shape[1]
    return core(query, key, value)[0]


def short_only(q, k, v):
    """It declines the probe's first shape, but not that shape with heads and tokens swapped."""
    assert k.shape[2] <= 64
    return bare(q, k, v)


def like_pytorch(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, enable_gqa=False):
    assert enable_gqa or query.shape[1] == key.shape[1]
    return core(query, key, value, "top_left" if is_causal else None, scale, attn_mask)[0]


def flash_attn_func(
    q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), return_attn_probs=False
):
    out, lse = map(torch.stack, zip(*(sequence(*one, causal, softmax_scale, window_size) for one in zip(q, k, v))))
    return (out, lse, None) if return_attn_probs else out


def flash_attn_varlen_func(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, softmax_scale=None, causal=False, block_table=None
):
    results = []
    for b in range(len(cu_seqlens_q) - 1):
        begin, end = cu_seqlens_k[b : b + 2].tolist()
        assert end - begin <= max_seqlen_k and cu_seqlens_q[b + 1] - cu_seqlens_q[b] <= max_seqlen_q
        keys = (x[begin:end] if block_table is None else _pages(x, block_table[b], end - begin) for x in (k, v))
        results.append(sequence(q[cu_seqlens_q[b] : cu_seqlens_q[b + 1]], *keys, causal, softmax_scale))
    return torch.cat([out for out, _ in results]), torch.cat([lse for _, lse in results], 1)


def _pages(cache, table, length):
    return cache[table[: -(-length // cache.shape[1])].long()].flatten(0, 1)[:length]


def flash_attn_with_kvcache(
    q,
    k_cache,
    v_cache,
    k=None,
    v=None,
    cache_seqlens=None,
    block_table=None,
    softmax_scale=None,
    causal=False,
    num_splits=0,
    return_softmax_lse=False,
):
    results = []
    for b, length in enumerate(cache_seqlens.tolist()):
        if k is not None:
            k_cache[b, length : length + k.shape[1]], v_cache[b, length : length + k.shape[1]] = k[b], v[b]
            length += k.shape[1]
        keys = (x[b, :length] if block_table is None else _pages(x, block_table[b], length) for x in (k_cache, v_cache))
        results.append(sequence(q[b], *keys, causal, softmax_scale))
    out, lse = map(torch.stack, zip(*results))
    return (out, lse) if return_softmax_lse else out


def sdpa_with_kv_cache(q, k, v, k_cache, v_cache, start_pos, seq_len, is_causal=False):
    end = start_pos + seq_len
    k_cache[:, start_pos:end], v_cache[:, start_pos:end] = k, v
    return flash_attn_func(q, k_cache[:, :end], v_cache[:, :end], causal=is_causal)


def padded_blocks(q, k, v, q_lens, kv_lens, out, blocks=None, block_q=128, block_k=128):
    for b, (q_len, kv_len) in enumerate(zip(q_lens.tolist(), kv_lens.tolist())):
        mask = None
        if blocks is not None:
            rows = blocks[b].long()[:, torch.arange(q_len) // block_q]
            mask = (rows[..., None] == torch.arange(kv_len) // block_k).any(-2)
        out[b, :, :q_len] = core(q[b, None, :, :q_len], k[b, None, :, :kv_len], v[b, None, :, :kv_len], mask=mask)[0][0]


def merged_heads(q, k, v, num_heads, num_kv_heads):
    q, k, v = q.unflatten(2, (num_heads, -1)), k.unflatten(2, (num_kv_heads, -1)), v.unflatten(2, (num_kv_heads, -1))
    return flash_attn_func(q, k, v).flatten(2)


def tokens_first(q, k, v, causal=True):
    """BSHD, top left, with LSE as [B, S, H]. Nothing in its signature says so."""
    out, lse = core(*(x.transpose(1, 2) for x in (q, k, v)), "top_left" if causal else None)
    return out.transpose(1, 2), lse.transpose(1, 2)


def with_weights(q, k, v):
    return bare(q, k, v), (q.float() @ k.float().transpose(-1, -2)).softmax(-1)


class Tutorial(torch.autograd.Function):
    """Takes what the Triton tutorial's kernel takes."""

    @staticmethod
    def forward(ctx, q, k, v, causal, sm_scale, warp_specialize=True):
        assert q.dtype == torch.float16
        assert q.shape == k.shape and q.shape[2] % 128 == 0
        assert k.shape[-1] in {16, 32, 64, 128}
        return core(q, k, v, "top_left" if causal else None, sm_scale)[0]


class Layer(torch.nn.Module):
    def forward(self, q, k, v, is_causal=False):
        return like_pytorch(q, k, v, is_causal=is_causal)


tutorial = Tutorial.apply
always_causal = functools.partial(like_pytorch, is_causal=True)
