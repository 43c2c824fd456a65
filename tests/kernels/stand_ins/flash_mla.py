"""The signatures and documented behaviour of FlashMLA, in plain PyTorch."""

import fake_torch_cuda
import torch
from styles import sequence

__version__ = "0+stand.in"
fake_torch_cuda.install()


def get_mla_metadata():
    return "plan", None


def flash_mla_with_kvcache(
    q, k_cache, block_table, cache_seqlens, head_dim_v, tile_scheduler_metadata, num_splits=None, softmax_scale=None,
    causal=False,
):  # fmt: skip
    assert (k_cache.shape[1:], head_dim_v, tile_scheduler_metadata) == ((64, 1, 576), 512, "plan")
    keys = (k_cache[pages].flatten(0, 1)[:length] for pages, length in zip(block_table, cache_seqlens))
    results = (sequence(one, k, k[..., :head_dim_v], causal, softmax_scale) for one, k in zip(q, keys))
    return tuple(map(torch.stack, zip(*results)))


def flash_mla_sparse_fwd(q, kv, indices, sm_scale, d_v=512, attn_sink=None):
    assert q.dtype == torch.bfloat16 and indices.shape[:2] == (len(q), 1) and indices.dtype == torch.int32
    listed = (indices == torch.arange(len(kv))[:, None]).any(-1)
    out, _ = sequence(q, kv, kv[..., :d_v], False, sm_scale, mask=listed, sinks=attn_sink)
    _, lse = sequence(q, kv, kv[..., :d_v], False, sm_scale, mask=listed)
    return out, None, lse.T
