"""The signatures and documented behaviour of flash_attn 2.8, in plain PyTorch."""

import fake_torch_cuda
import torch
from styles import sequence

__version__ = "0+stand.in"
fake_torch_cuda.install()


def _one(q, k, v, causal, scale, window, softcap, slopes, b):
    assert q.dtype in (torch.float16, torch.bfloat16) and q.shape[-1] <= 256 and k.shape == v.shape
    assert slopes is None or (slopes.dtype == torch.float32 and slopes.stride(-1) == 1)
    slopes = slopes if slopes is None or slopes.dim() == 1 else slopes[b]
    out, lse = sequence(q, k, v, causal, scale, window, cap=softcap, slopes=slopes)
    if causal and slopes is not None:
        lse = lse + slopes[:, None] * torch.arange(len(k) - len(q), len(k))
    return out, lse.masked_fill(lse == -torch.inf, torch.inf)


def _pages(cache, table, length):
    assert cache.shape[1] % 256 == 0 and table.dtype == torch.int32
    return torch.cat([cache[page] for page in table[: -(-length // cache.shape[1])].tolist()])[:length]


def flash_attn_func(
    q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None,
    deterministic=False, return_attn_probs=False,
):  # fmt: skip
    options = (causal, softmax_scale, window_size, softcap, alibi_slopes)
    out, lse = map(torch.stack, zip(*(_one(*one, *options, b) for b, one in enumerate(zip(q, k, v)))))
    return (out, lse, None) if return_attn_probs else out


def flash_attn_varlen_func(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p=0.0, softmax_scale=None, causal=False,
    window_size=(-1, -1), softcap=0.0, alibi_slopes=None, deterministic=False, return_attn_probs=False,
    block_table=None,
):  # fmt: skip
    assert cu_seqlens_q.dtype == cu_seqlens_k.dtype == torch.int32
    assert cu_seqlens_q.diff().max() <= max_seqlen_q and cu_seqlens_k.diff().max() <= max_seqlen_k
    results = []
    for b, queries in enumerate(q.split(cu_seqlens_q.diff().tolist())):
        begin, end = cu_seqlens_k[b : b + 2].tolist()
        keys = (x[begin:end] if block_table is None else _pages(x, block_table[b], end - begin) for x in (k, v))
        results.append(_one(queries, *keys, causal, softmax_scale, window_size, softcap, alibi_slopes, b))
    out, lse = torch.cat([out for out, _ in results]), torch.cat([lse for _, lse in results], 1)
    return (out, lse, None) if return_attn_probs else out


def flash_attn_with_kvcache(
    q, k_cache, v_cache, k=None, v=None, rotary_cos=None, rotary_sin=None, cache_seqlens=None, cache_batch_idx=None,
    cache_leftpad=None, block_table=None, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0,
    rotary_interleaved=True, alibi_slopes=None, num_splits=0, return_softmax_lse=False,
):  # fmt: skip
    assert k_cache.stride(-1) == v_cache.stride(-1) == 1 and cache_seqlens.dtype == torch.int32
    results = []
    for b, length in enumerate(cache_seqlens.tolist()):
        if k is not None:
            k_cache[b, length : length + k.shape[1]], v_cache[b, length : length + k.shape[1]] = k[b], v[b]
            length += k.shape[1]
        keys = (x[b, :length] if block_table is None else _pages(x, block_table[b], length) for x in (k_cache, v_cache))
        results.append(_one(q[b], *keys, causal, softmax_scale, window_size, softcap, alibi_slopes, b))
    out, lse = map(torch.stack, zip(*results))
    return (out, lse) if return_softmax_lse else out
