"""PyTorch's FlexAttention, compiled. On the CPU it needs release 2.6 and a C++ compiler."""

from __future__ import annotations

import ctypes
import re
import sys
from pathlib import Path
from typing import Any

import torch
import torch._inductor.config
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import attnfuzz

Tensor = Any


def _link_sleef() -> None:
    """conda-forge's PyTorch keeps SLEEF apart and does not link generated code to it, so no vector code would load."""
    for library in Path(sys.prefix, "lib").glob("libsleef.so.?"):
        ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)
        torch._inductor.config.cpp.vec_isa_ok = True  # Its own check runs in another process, which lacks the library.


_link_sleef()
# Past its limit of variants PyTorch would run the unfused fallback, which is not the kernel under test.
torch._dynamo.config.cache_size_limit = 1 << 20
torch._dynamo.config.accumulated_cache_size_limit = 1 << 20
torch.set_float32_matmul_precision("highest")  # The generated kernel would otherwise multiply f32 as TF32.
_compiled = torch.compile(flex_attention, dynamic=False, fullgraph=True)


def _places(q: Tensor, k: Tensor, align: str) -> Tensor:
    """Where each query sits among the keys."""
    return torch.arange(q.shape[2], device=q.device) + (k.shape[2] - q.shape[2] if align == "bottom_right" else 0)


def _band(places: Tensor, k: Tensor, left: int, right: int, chunk: int) -> Tensor:
    """The keys within `left` and `right` of each query's own place, and in its chunk. -1 leaves a side open."""
    keys = torch.arange(k.shape[2], device=k.device)
    ahead = keys - places[:, None]
    shown = ((ahead >= -left) | (left < 0)) & ((ahead <= right) | (right < 0))
    return shown & (keys // chunk == places[:, None] // chunk) if chunk > 0 else shown


def _score_mod(places: Tensor, softcap: float, slopes: Tensor, bias: Tensor) -> Any:
    """The cap is captured as a tensor, so that another needs no new compilation."""
    cap = torch.tensor([softcap], device=places.device) if softcap > 0 else None

    def score_mod(score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        if cap is not None:
            score = cap[0] * torch.tanh(score / cap[0])
        if slopes is not None:
            score = score - slopes[b, h] * (places[i] - j).abs()
        return score if bias is None else score + bias[b, h, i, j]

    return None if cap is None and slopes is None and bias is None else score_mod


def _in_blocks(q: Tensor, k: Tensor, blocks: Tensor, block_q: int, block_k: int) -> Tensor:
    count = blocks.shape[-1]
    kept = torch.zeros((*blocks.shape[:-1], count + 1), dtype=torch.bool, device=q.device)
    kept.scatter_(-1, blocks.long().clamp(max=count), True)  # The padding lands in the spare column.
    rows = torch.arange(q.shape[2], device=q.device) // block_q
    return kept[:, :, rows][..., torch.arange(k.shape[2], device=q.device) // block_k]


def _with_lse(*arguments: Any, **options: Any) -> tuple[Tensor, Tensor]:
    """Only the GPU's kernel has one. Release 2.9 changed how to ask for it."""
    request = getattr(torch.nn.attention.flex_attention, "AuxRequest", None)
    if request is None:
        out, lse = _compiled(*arguments, **options, return_lse=True)
        return out, lse
    out, extras = _compiled(*arguments, **options, return_aux=request(lse=True))
    return out, extras.lse


# Inductor lacks the case, or none of its tile sizes fits the GPU.
_DECLINES = re.compile("NotImplementedError|NYI|No valid triton configs|out of resource")
_SCALES = "scale=default,1,0.25,0,-0.5"  # Each is compiled in as a constant, so it gets few of them.
# Triton's products need 16 channels, a tile must fit in shared memory, and tiles of up to 128 must divide a block.
_ON_CUDA = "head_dim=16..256 v_dim=16..256 block_q%128=0 block_k%128=0"


@attnfuzz.kernel(
    layout="BHSD",
    causal="top_left,bottom_right",
    mask_with_causal=True,
    grouped=True,
    own_v_dim=True,
    lse=lambda device: device == "cuda",
    backward=lambda device: device == "cuda",
    compiles=True,
    devices="cpu,cuda",
    notes=lambda device: () if device == "cpu" else "this adapter has not been tried on a GPU",
    domain=lambda device: _SCALES if device == "cpu" else f"{_SCALES} {_ON_CUDA}",
)
def flex(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor = None,
    causal: str | bool = False,
    scale: float | None = None,
    window_size: tuple[int, int] = (-1, -1),
    window_align: str = "bottom_right",
    attention_chunk: int = 0,
    softcap: float = 0.0,
    alibi_slopes: Tensor = None,
    blocks: Tensor = None,
    block_q: int = 128,
    block_k: int = 128,
) -> Tensor:
    """All that hides keys goes into one table, so that another mask of the same shape needs no new compilation."""
    shape = (*q.shape[:3], k.shape[2])
    places = _places(q, k, str(causal or window_align))
    visible = _band(places, k, window_size[0], 0 if causal else window_size[1], attention_chunk)
    if blocks is not None:
        visible = visible & _in_blocks(q, k, blocks, block_q, block_k)
    bias = None
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        visible = visible & attn_mask
    elif attn_mask is not None:
        bias = attn_mask.expand(shape).contiguous()
    slopes = None if alibi_slopes is None else alibi_slopes.expand(shape[:2]).contiguous()
    score_mod = _score_mod(places, softcap, slopes, bias)
    table = visible.expand(shape).contiguous()
    block_mask = create_block_mask(
        lambda b, h, i, j: table[b, h, i, j], *shape, device=q.device, BLOCK_SIZE=(block_q, block_k)
    )
    attend = _with_lse if q.is_cuda else _compiled
    try:
        with attnfuzz.timed():
            return attend(q, k, v, score_mod, block_mask, scale=scale, enable_gqa=q.shape[1] != k.shape[1])
    except Exception as error:
        reasons = [line.strip() for line in str(error).splitlines() if _DECLINES.search(line)]
        if reasons or isinstance(error, NotImplementedError) or "InvalidCxxCompiler" in str(error):
            raise attnfuzz.Refused(reasons[0] if reasons else str(error)) from error
        raise
