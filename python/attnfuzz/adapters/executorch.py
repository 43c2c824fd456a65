"""ExecuTorch's attention operators for language models, through their PyTorch bindings. Checked against release 1.4."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import executorch.extension.pybindings
import torch

import attnfuzz

Tensor = Any


def _load_operators() -> None:
    """Loads the two compiled parts alone. The Python modules around them import the whole exporter, which is slow."""
    try:
        from executorch.extension.pybindings import _portable_lib as runtime
    except ImportError:
        from executorch.extension.pybindings import _C as runtime  # Its name in later releases.
    extensions = Path(executorch.extension.pybindings.__path__[0]).parent
    torch.ops.load_library(next(extensions.glob("llm/custom_ops/*custom_ops_aot_lib.*")))
    if "OMP_NUM_THREADS" in os.environ:
        runtime._unsafe_reset_threadpool(int(os.environ["OMP_NUM_THREADS"]))


_load_operators()


def _whole_cache_mask(mask: Tensor, q: Tensor, k_cache: Tensor, kv_len: int) -> Tensor:
    """The operators take f32 [queries, capacity], and abort on any other shape."""
    used = mask[0, 0].float().expand(q.shape[1], kv_len)
    return torch.nn.functional.pad(used, (0, k_cache.shape[1] - kv_len), value=float("-inf")).contiguous()


# From op_sdpa.cpp and op_sdpa_impl.h:
# - One mask serves every head and sequence, and excludes is_causal.
# - With a mask, every slot of the cache is a key, so NaN in an unused one would be part of the input.
# - Nothing guards the division by a row's sum, so a row with no visible key has no defined value.
# - An append past the capacity has a check, so invalid calls are meant to be rejected.
@attnfuzz.kernel(
    forms="cache,decode",
    layout="BSHD",
    causal="bottom_right",
    masks="additive",
    grouped=True,
    invalid=True,
    empty_rows="any",
    lse=False,
    devices="cpu",
    domain="mask_dtype=same,f32 mask_broadcast=bh,bhq,bhk,bhqk mask=none|fill=loud",
)
def cache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    start_pos: int,
    k: Tensor = None,
    v: Tensor = None,
    attn_mask: Tensor = None,
    is_causal: bool = False,
    scale: float | None = None,
) -> Tensor:
    """Appends k and v if there are any. Query 0 sits at the slot `start_pos`."""
    tokens = q.shape[1]
    if attn_mask is not None:
        attn_mask = _whole_cache_mask(attn_mask, q, k_cache, start_pos + tokens)
    options = (attn_mask, 0.0, is_causal, scale)
    with attnfuzz.timed():
        if k is None:
            return torch.ops.llama.custom_sdpa(q, k_cache, v_cache, start_pos, *options)
        return torch.ops.llama.sdpa_with_kv_cache(q, k, v, k_cache, v_cache, start_pos, tokens, *options)
