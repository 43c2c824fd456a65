"""The documented behaviour of FlashAttention 3 on fp8 inputs, in plain PyTorch."""

import fake_torch_cuda
import torch
from styles import core

__version__ = "0+stand.in"
fake_torch_cuda.install()


def flash_attn_func(
    q, k, v, softmax_scale=None, causal=False, qv=None, q_descale=None, k_descale=None, v_descale=None,
    window_size=(-1, -1), attention_chunk=0, softcap=0.0, num_splits=1, return_attn_probs=False,
):  # fmt: skip
    assert q.dtype == k.dtype == v.dtype == torch.float8_e4m3fn and q.shape[-1] % 16 == 0
    wide = []
    for x, scales in ((q, q_descale), (k, k_descale), (v, v_descale)):
        assert (scales.shape, scales.dtype) == ((len(q), k.shape[2]), torch.float32)
        wide.append(x.float().transpose(1, 2) * scales.repeat_interleave(x.shape[2] // k.shape[2], 1)[..., None, None])
    position = torch.arange(q.shape[1])[:, None] + k.shape[1] - q.shape[1]
    mask = position // attention_chunk == torch.arange(k.shape[1]) // attention_chunk if attention_chunk else None
    out, lse = core(*wide, "bottom_right" if causal else None, softmax_scale, mask, window_size, cap=softcap)
    out = out.transpose(1, 2).bfloat16()
    return (out, lse) if return_attn_probs else out
