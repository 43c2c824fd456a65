"""The documented behaviour of FlashInfer's prefill calls, in plain PyTorch. Options are taken by keyword only."""

import math

import fake_torch_cuda
import torch
from styles import core

__version__ = "0+stand.in"
fake_torch_cuda.install()


def single_prefill_with_kv_cache(
    q, k, v, *, custom_mask=None, causal=False, sm_scale=None, window_left=-1, backend="auto", return_lse=False
):
    assert q.dtype in (torch.float16, torch.bfloat16) and q.shape[-1] in (64, 128, 256) and backend == "fa2"
    assert custom_mask is None or (custom_mask.dtype, custom_mask.shape) == (torch.bool, (len(q), len(k)))
    align = "bottom_right" if causal and custom_mask is None else None
    assert align is None or len(q) <= len(k)
    out, lse = core(*(x.transpose(0, 1)[None] for x in (q, k, v)), align, sm_scale, custom_mask, (window_left, -1))
    return (out[0].transpose(0, 1), lse[0].T / math.log(2)) if return_lse else out[0].transpose(0, 1)


class _Batch:
    def __init__(self, float_workspace_buffer, kv_layout="NHD", *, backend="auto"):
        assert float_workspace_buffer.dtype == torch.uint8 and kv_layout == "NHD"
        self.backend = backend

    def _plan(self, indices, sizes, causal=False, sm_scale=None, window_left=-1, q_data_type=torch.float16):
        assert all(x.dtype == torch.int32 and x.dim() == 1 for x in indices)
        self.q_lens, self.sizes = indices[0].diff().tolist(), (*sizes, q_data_type)
        self.options = {"causal": causal, "sm_scale": sm_scale, "window_left": window_left, "backend": self.backend}

    def _run(self, q, keys, values, return_lse):
        assert (q.shape[1], keys[0].shape[1], q.shape[2], q.dtype) == self.sizes and len(keys) == len(self.q_lens)
        sequences = zip(q.split(self.q_lens), keys, values)
        results = [single_prefill_with_kv_cache(*one, **self.options, return_lse=True) for one in sequences]
        out, lse = map(torch.cat, zip(*results))
        return (out, lse) if return_lse else out


class BatchPrefillWithRaggedKVCacheWrapper(_Batch):
    def plan(self, qo_indptr, kv_indptr, num_qo_heads, num_kv_heads, head_dim_qk, **options):
        self._plan((qo_indptr, kv_indptr), (num_qo_heads, num_kv_heads, head_dim_qk), **options)
        self.kv_lens = kv_indptr.diff().tolist()

    def run(self, q, k, v, *, return_lse=False):
        return self._run(q, k.split(self.kv_lens), v.split(self.kv_lens), return_lse)


class BatchPrefillWithPagedKVCacheWrapper(_Batch):
    def plan(
        self, qo_indptr, paged_kv_indptr, paged_kv_indices, paged_kv_last_page_len, num_qo_heads, num_kv_heads,
        head_dim_qk, page_size, **options,
    ):  # fmt: skip
        indices = (qo_indptr, paged_kv_indptr, paged_kv_indices, paged_kv_last_page_len)
        self._plan(indices, (num_qo_heads, num_kv_heads, head_dim_qk), **options)
        assert all(1 <= count <= page_size for count in paged_kv_last_page_len)
        self.pages = paged_kv_indices.split(paged_kv_indptr.diff().tolist())
        self.lengths = ((paged_kv_indptr.diff() - 1) * page_size + paged_kv_last_page_len).tolist()

    def run(self, q, paged_kv_cache, *, return_lse=False):
        keys, values = (
            [cache[pages].flatten(0, 1)[:length] for pages, length in zip(self.pages, self.lengths)]
            for cache in paged_kv_cache
        )
        return self._run(q, keys, values, return_lse)
