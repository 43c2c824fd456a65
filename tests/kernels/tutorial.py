"""Kernels with the habits of a compiled one: a narrow domain, and a wait on each new shape."""

import time

import torch


def _attend(q, k, v, causal, scale):
    scores = q.float() @ k.float().mT * scale
    if causal:
        scores = scores.masked_fill(~torch.ones(scores.shape[-2:], dtype=torch.bool).tril(), float("-inf"))
    return (scores.softmax(-1) @ v.float()).to(q.dtype)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, v, causal, sm_scale):
        assert q.shape[-1] in {16, 32, 64, 128}
        assert q.shape == k.shape and q.shape[2] % 128 == 0
        return _attend(q, k, v, causal, sm_scale)


attention = _Attention.apply
_compiled = set()


def slow_to_compile(q, k, v, is_causal=False):
    """Takes 3 s on each new shape, and drops the keys of a last partial tile."""
    key = (q.dtype, q.shape, k.shape, is_causal)
    if key not in _compiled:
        _compiled.add(key)
        time.sleep(3)
    keys = k.shape[2] if k.shape[2] < 64 else k.shape[2] // 64 * 64
    return _attend(q, k[:, :, :keys], v[:, :, :keys], is_causal, q.shape[-1] ** -0.5)
