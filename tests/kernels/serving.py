"""Kernels that declare nothing about memory, and the mistakes that a server's layouts bring out in them."""

import torch

import attnfuzz

plain = attnfuzz.kernel(dtypes="f32", layout="BSHD", grouped=False, lse=False)


def _attend(q, k, v, seen=None):
    """[B, S, H, D] in and out. `seen` is [B, Sk]."""
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * q.shape[3] ** -0.5
    if seen is not None:
        scores, v = scores.masked_fill(~seen[:, None, None], -torch.inf), v.where(seen[..., None, None], 0)
    return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(3), v)


@plain
def needs_contiguous(q, k, v):
    return _attend(q, k.view(-1).view(k.shape), v)


@plain
def assumes_contiguous(q, k, v):
    return _attend(q, k, v.as_strided(v.shape, torch.empty(v.shape).stride()))


@attnfuzz.kernel(dtypes="f32", layout="BSHD", grouped=False, lse=False, strides=False)
def opts_out(q, k, v):
    return assumes_contiguous(q, k, v)


@plain
def raises_on_any_long_call(q, k, v):
    return _attend(q, k, v) if k.shape[1] <= 200 else q[q.shape[0]]


@plain
def paged(q, k_cache, v_cache, block_table, cache_seqlens):
    k, v = (pool[block_table.long()].flatten(1, 2) for pool in (k_cache, v_cache))
    return _attend(q, k, v, torch.arange(k.shape[1]) < cache_seqlens[:, None])


@plain
def in_vllms_words(query, key_cache, value_cache, block_tables, query_start_loc, seq_lens):
    sequences = zip(query.split(query_start_loc.diff().tolist()), block_tables, seq_lens)
    return torch.cat(
        [paged(q[None], key_cache, value_cache, pages[None], keys[None])[0] for q, pages, keys in sequences]
    )


@plain
def copies_the_pool(q, k_cache, v_cache, block_table, cache_seqlens):
    return paged(q, k_cache.clone(), v_cache.clone(), block_table, cache_seqlens)


@plain
def padded(q, k, v, q_lens, kv_lens):
    return _attend(q, k, v, torch.arange(k.shape[1]) < kv_lens[:, None])


@plain
def longest_is_full(q, k, v, q_lens, kv_lens):
    return padded(q, k, v, q_lens, kv_lens.where(kv_lens < kv_lens.max(), k.shape[1]))


@attnfuzz.kernel(dtypes="f32", layout="BSHD", grouped=False, lse=False, padded_rows="zero")
def zeroes_padding(q, k, v, q_lens, kv_lens):
    return padded(q, k, v, q_lens, kv_lens).where((torch.arange(q.shape[1]) < q_lens[:, None])[..., None, None], 0)
