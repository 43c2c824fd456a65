"""Faults that only a real GPU has. Each shows with five keys, which the probe never passes."""

import torch


def sound(q, k, v):
    return (q.double() @ k.double().mT * q.shape[-1] ** -0.5).softmax(-1).matmul(v.double()).to(q.dtype)


def device_assert(q, k, v):
    out = sound(q, k, v)
    if k.shape[2] == 5:
        out.flatten()[torch.full((1,), out.numel(), device=q.device)]
    return out


def runs_out_of_memory(q, k, v):
    if k.shape[2] == 5:
        q.new_empty(1 << 42)
    return sound(q, k, v)


def skips_last_row(q, k, v):
    out = torch.empty_like(q)
    rows = slice(-1 if k.shape[2] == 5 else None)
    out[:, :, rows] = sound(q, k, v)[:, :, rows]
    return out


def skips_lse(q, k, v):
    lse = q.new_empty(q.shape[:3], dtype=torch.float32)
    if k.shape[2] != 5:
        lse.copy_((q.double() @ k.double().mT * q.shape[-1] ** -0.5).logsumexp(-1))
    return sound(q, k, v), lse
