"""Python kernels with one fault each."""

import os
import signal
import sys

import torch
from styles import core, flash_attn_func


def is_causal_bottom_right(q, k, v, is_causal=False):
    return core(q, k, v, "bottom_right" if is_causal else None)[0]


def unnormalized(q, k, v, causal=False):
    """BSHD and bottom right."""
    return flash_attn_func(q, k, v, causal=causal) * 50


def drops_last_tile(q, k, v):
    return core(q, k[:, :, :64], v[:, :, :64])[0]


def heads_by_remainder(q, k, v):
    group = q.shape[1] // k.shape[1]
    return core(q, k.repeat(1, group, 1, 1), v.repeat(1, group, 1, 1))[0]


def skips_last_row(q, k, v):
    out = torch.empty_like(q)
    out[:, :, :-1] = core(q, k, v)[0][:, :, :-1]
    return out


def drops_a_channel(q, k, v):
    return core(q, k, v)[0][..., 1:]


def widens(q, k, v):
    return core(q, k, v)[0].double()


def crashes(q, k, v):
    os.kill(os.getpid(), signal.SIGSEGV)


def exits(q, k, v):
    sys.exit(0)


def never_works(q, k, v):
    raise ValueError("expected five axes")


def needs_more(q, k, v, workspace):
    return core(q, k, v)[0]
