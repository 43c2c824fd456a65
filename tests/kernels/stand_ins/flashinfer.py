"""The documented behaviour of FlashInfer's prefill calls, in plain PyTorch. Options are taken by keyword only."""

import math

import fake_torch_cuda
import torch
from styles import core

__version__ = "0+stand.in"
fake_torch_cuda.install()


def _slopes(heads):
    n = 1 << (heads.bit_length() - 1)
    return torch.tensor([2 ** (-8 * (h + 1) / n) if h < n else 2 ** (-4 * (2 * (h - n) + 1) / n) for h in range(heads)])


def _attend(q, k, v, mask, causal, scale, window_left=-1, **options):
    assert q.dtype in (torch.float16, torch.bfloat16)
    assert mask is None or (mask.dtype, mask.shape) == (torch.bool, (len(q), len(k)))
    align = "bottom_right" if causal and mask is None else None
    assert align is None or len(q) <= len(k)
    out, lse = core(*(x.transpose(0, 1)[None] for x in (q, k, v)), align, scale, mask, (window_left, -1), **options)
    return out[0].transpose(0, 1), lse[0].T / math.log(2)


def single_prefill_with_kv_cache(
    q, k, v, *, custom_mask=None, causal=False, pos_encoding_mode="NONE", sm_scale=None, window_left=-1,
    logits_soft_cap=None, backend="auto", return_lse=False, _sinks=None,
):  # fmt: skip
    assert q.shape[-1] in (64, 128, 256) and backend == "fa2"
    slopes = {"NONE": None, "ALIBI": _slopes(q.shape[1])}[pos_encoding_mode]
    assert slopes is None or (causal and not logits_soft_cap)
    options = {"cap": logits_soft_cap, "slopes": slopes, "sinks": _sinks}
    out, lse = _attend(q, k, v, custom_mask, causal, sm_scale, window_left, **options)
    return (out, lse + (slopes is not None)) if return_lse else out


class _Batch:
    def __init__(self, float_workspace_buffer, kv_layout="NHD", *, backend="auto"):
        assert float_workspace_buffer.dtype == torch.uint8 and kv_layout == "NHD"
        self.backend = backend

    def _plan(self, indices, sizes, custom_mask=None, q_data_type=torch.float16, kv_data_type=None, **options):
        assert all(x.dtype == torch.int32 and x.dim() == 1 for x in indices)
        self.q_lens, self.sizes, self.mask = indices[0].diff().tolist(), (*sizes, q_data_type), custom_mask
        self.kv_data_type = kv_data_type or q_data_type
        self.options = {**options, "backend": self.backend}

    def _run(self, q, keys, values, return_lse):
        assert (q.shape[1], keys[0].shape[1], q.shape[2], q.dtype) == self.sizes and len(keys) == len(self.q_lens)
        shapes, masks = [(count, len(k)) for count, k in zip(self.q_lens, keys)], [None] * len(keys)
        if self.mask is not None:
            masks = [x.view(shape) for x, shape in zip(self.mask.split([math.prod(s) for s in shapes]), shapes)]
        results = [
            single_prefill_with_kv_cache(*one, custom_mask=mask, **self.options, return_lse=True)
            for *one, mask in zip(q.split(self.q_lens), keys, values, masks)
        ]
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

    def run(self, q, paged_kv_cache, *, k_scale=None, v_scale=None, return_lse=False):
        assert paged_kv_cache[0].dtype == self.kv_data_type
        keys, values = (
            [cache[pages].flatten(0, 1)[:length] for pages, length in zip(self.pages, self.lengths)]
            for cache in paged_kv_cache
        )
        if k_scale is not None:
            keys, values = [k.float() * k_scale for k in keys], [v.float() * v_scale for v in values]
        return self._run(q, keys, values, return_lse)


class BatchAttentionWithAttentionSinkWrapper(BatchPrefillWithPagedKVCacheWrapper):
    def __init__(self, workspace, *, backend, q_data_type, kv_data_type, head_dim_qk, head_dim_vo, window_left):
        super().__init__(workspace, backend=backend)
        self.built_for = (q_data_type, kv_data_type, head_dim_qk, head_dim_vo, window_left)

    def run(self, q, paged_kv_cache, sinks, sm_scale, *, return_lse=False):
        assert self.built_for == (q.dtype, q.dtype, q.shape[2], q.shape[2], self.options["window_left"])
        self.options.update(_sinks=sinks, sm_scale=sm_scale)
        return super().run(q, paged_kv_cache, return_lse=return_lse)


class BatchMLAPagedAttentionWrapper:
    def __init__(self, float_workspace_buffer, *, backend="auto"):
        assert float_workspace_buffer.dtype == torch.uint8

    def plan(
        self, qo_indptr, kv_indptr, kv_indices, kv_len_arr, num_heads, head_dim_ckv, head_dim_kpe, page_size, causal,
        sm_scale, q_data_type, kv_data_type,
    ):  # fmt: skip
        self.sequences = list(zip(kv_indices.split(kv_indptr.diff().tolist()), kv_len_arr.tolist()))
        self.q_lens, self.options = qo_indptr.diff().tolist(), (None, causal, sm_scale)
        self.sizes = (num_heads, head_dim_ckv, page_size, head_dim_kpe, q_data_type, kv_data_type)

    def run(self, q_nope, q_pe, ckv_cache, kpe_cache, *, return_lse=False):
        assert self.sizes == (*q_nope.shape[1:], *kpe_cache.shape[1:], q_nope.dtype, ckv_cache.dtype)
        results = []
        for q, (pages, length) in zip(torch.cat([q_nope, q_pe], -1).split(self.q_lens), self.sequences):
            v, rest = (cache[pages].flatten(0, 1)[:length, None] for cache in (ckv_cache, kpe_cache))
            results.append(_attend(q, torch.cat([v, rest], -1), v, *self.options))
        out, lse = map(torch.cat, zip(*results))
        return (out, lse) if return_lse else out
