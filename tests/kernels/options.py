"""Attention with the options of serving kernels, as people write it, with no word of attnfuzz."""

import functools

import torch
from styles import core


def _listed(indices, keys):
    return (indices[..., None] == torch.arange(keys)).any(-2)


def _chunks(q, k, size):
    places = torch.arange(q.shape[2]) + k.shape[2] - q.shape[2]
    return places[:, None] // size == torch.arange(k.shape[2]) // size


def _pages(cache, block_table, lengths):
    """Each sequence as [1, Hkv, S, D]."""
    return [cache[pages].flatten(0, 1)[:n].transpose(0, 1)[None] for pages, n in zip(block_table, lengths)]


def everything(q, k, v, causal=False, softcap=0.0, alibi_slopes=None, s_aux=None, attention_chunk=0, indices=None):
    mask = torch.ones(1, 1, dtype=torch.bool) if indices is None else _listed(indices, k.shape[2])[:, None]
    if attention_chunk:
        mask = mask & _chunks(q, k, attention_chunk)
    return core(q, k, v, "bottom_right" if causal else None, None, mask, cap=softcap, slopes=alibi_slopes, sinks=s_aux)


def always_capped(q, k, v, softcap=30.0):
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = q.double() @ k.double().mT * q.shape[3] ** -0.5
    return ((softcap * (scores / softcap).tanh()).softmax(-1) @ v.double()).to(q.dtype)


def capped_unless_none(q, k, v, logit_cap=30.0):
    return core(q, k, v)[0] if logit_cap is None else always_capped(q, k, v, logit_cap)


bound_cap = functools.partial(always_capped, softcap=7.5)


def own_defaults(q, k, v, scale=1.0, window_size=(32, 0)):
    ahead = torch.arange(k.shape[2]) - torch.arange(q.shape[2])[:, None] - k.shape[2] + q.shape[2]
    return core(q, k, v, None, scale, (-window_size[0] <= ahead) & (ahead <= window_size[1]))[0]


def always_chunked(q, k, v, chunk_size=64):
    return core(q, k, v, mask=_chunks(q, k, chunk_size))[0]


def tiled(q, k, v, chunk_size=64, indices=None):
    """Neither name is an option here."""
    k, v = (x if indices is None else x[indices] for x in (k, v))
    return torch.cat([core(rows, k, v)[0] for rows in q.split(chunk_size, 2)], 2)


def always_sinks(q, k, v, sinks):
    assert sinks.dtype == q.dtype
    return core(q, k, v, sinks=sinks)[0]


def bf16_sinks(q, k, v, learnable_sink=None):
    assert learnable_sink is None or learnable_sink.dtype == torch.bfloat16
    return core(q, k, v, sinks=learnable_sink)[0]


def shared_slopes(q, k, v, alibi_slopes=None):
    """It reads them as a kernel does that gets a pointer."""
    return core(q, k, v, slopes=None if alibi_slopes is None else alibi_slopes.as_strided(q.shape[1:2], (1,)))[0]


def lists_by_head(q, k, v, indices):
    return core(q, k, v, mask=_listed(indices.view(*q.shape[:3], -1), k.shape[2]))[0]


def latent_paged(q, k_cache, block_table, cache_seqlens, head_dim_v, softmax_scale=None, indices=None):
    """As in FlashMLA, the lists hold slots."""
    results = []
    for b, k in enumerate(_pages(k_cache, block_table, cache_seqlens)):
        slots = (block_table[b, :, None] * k_cache.shape[1] + torch.arange(k_cache.shape[1])).flatten()[: k.shape[2]]
        mask = None if indices is None else (indices[b, :, :, None] == slots).any(-2)
        results.append(core(q[b].transpose(0, 1)[None], k, k[..., :head_dim_v], None, softmax_scale, mask)[0])
    return torch.cat(results).transpose(1, 2)


def latent_in_parts(q_nope, q_pe, ckv_cache, kpe_cache, sm_scale):
    scores = sum(
        torch.einsum("bqhd,bkd->bqhk", q.double(), k.double()) for q, k in [(q_nope, ckv_cache), (q_pe, kpe_cache)]
    )
    return torch.einsum("bqhk,bkd->bqhd", (scores * sm_scale).softmax(-1), ckv_cache.double()).to(q_nope.dtype)


def masked_pages(q, k_cache, v_cache, block_table, cache_seqlens, attn_mask=None):
    results = []
    for b, (k, v) in enumerate(zip(*(_pages(x, block_table, cache_seqlens) for x in (k_cache, v_cache)))):
        mask = None if attn_mask is None else attn_mask[b % len(attn_mask), ..., : k.shape[2]]
        results.append(core(q[b].transpose(0, 1)[None], k, v, mask=mask)[0])
    return torch.cat(results).transpose(1, 2)


def masked_unless_paged(q, k, v, attn_mask=None, block_table=None, kv_lens=None):
    if block_table is not None:
        return masked_pages(q, k, v, block_table, kv_lens)
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    rows = []
    for b, keys in enumerate([k.shape[2]] * len(q) if kv_lens is None else kv_lens):
        mask = None if attn_mask is None else attn_mask[b % len(attn_mask), ..., :keys]
        rows.append(core(q[b, None], k[b, None, :, :keys], v[b, None, :, :keys], mask=mask)[0])
    return torch.cat(rows).transpose(1, 2)


def like_hugging_face(module, query, key, value, attention_mask, scaling, dropout=0.0, **kwargs):
    assert module.num_key_value_groups * key.shape[1] == query.shape[1] and not module.training
    return core(query, key, value, None, scaling, attention_mask, sinks=module.sinks)[0].transpose(1, 2), None


# The faults.


def first_sequences_slopes(q, k, v, alibi_slopes=None):
    return core(q, k, v, slopes=alibi_slopes if alibi_slopes is None or alibi_slopes.dim() == 1 else alibi_slopes[0])[0]


def chunks_one_key_late(q, k, v, chunk_size=None):
    return core(q, k, v, mask=None if chunk_size is None else _chunks(q, k, chunk_size).roll(1, -1))[0]
