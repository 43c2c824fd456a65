"""PyTorch's CUDA adapters on the stand-in GPU. The math back end gives their output, and these operators their LSE."""

import fake_torch_cuda
import torch
from styles import core
from torch.nn.attention import SDPBackend, sdpa_kernel

from attnfuzz.adapters import pytorch
from attnfuzz.adapters.pytorch import cudnn, efficient, flash  # noqa: F401

fake_torch_cuda.install()
pytorch.sdpa_kernel = lambda backend: sdpa_kernel(SDPBackend.MATH)


def efficient_operator(q, k, v, bias, compute_log_sumexp, dropout_p=0.0, is_causal=False, *, scale=None):
    assert compute_log_sumexp and dropout_p == 0 and q.shape[1] == k.shape[1]
    if bias is not None:
        assert bias.dtype == q.dtype and bias.shape == (*q.shape[:3], k.shape[2]) and bias.stride(3) == 1
        assert all(stride % 8 == 0 for stride in bias.stride()[:3])
    out, lse = core(q, k, v, "top_left" if is_causal else None, scale, bias)
    return out, torch.nn.functional.pad(lse, (0, -q.shape[2] % 32), value=torch.inf), q, q


def cudnn_operator(q, k, v, bias, compute_log_sumexp, dropout_p=0.0, is_causal=False, debug=False, *, scale=None):
    assert compute_log_sumexp and dropout_p == 0 and (bias is None or bias.is_floating_point())
    out, lse = core(q, k, v, "top_left" if is_causal else None, scale, bias)
    return out, lse[..., None], q, q, 0, 0, q, q, q


library = torch.library.Library("aten", "IMPL")
library.impl("_scaled_dot_product_efficient_attention", efficient_operator, "CPU")
library.impl("_scaled_dot_product_cudnn_attention", cudnn_operator, "CPU")
