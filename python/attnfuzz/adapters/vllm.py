"""vLLM's unified Triton attention. Checked against release 0.36 under Triton's interpreter, and untried on a GPU."""

from __future__ import annotations

import importlib
import os
from typing import Any

import torch

import attnfuzz

Tensor = Any

_SPLIT_BLOCKS = 128  # Its back end splits the keys of up to this many blocks of queries, over all key heads.
_SPARE_ROWS = 256  # The kernel loads a row of qq_bias for each row of a tile, also past the last query.


def _load() -> Any:
    if os.environ.get("TRITON_INTERPRET") == "1":  # Finding no GPU, vLLM puts a dummy in Triton's place unless told so.
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    return importlib.import_module("vllm.v1.attention.ops.triton_unified_attention")


_module = _load()


def _draft_bias(mask: Tensor, cu_seqlens_q: Tensor, kv_lens: Tensor) -> Tensor:
    """Its one mask is among the new tokens, and serves every sequence and head."""
    bias = mask.float() if mask.is_floating_point() else torch.where(mask, 0.0, -torch.inf)
    lengths = list(zip(cu_seqlens_q.diff().tolist(), kv_lens.tolist()))
    longest = max(queries for queries, _ in lengths)
    bias = bias.expand(len(lengths), bias.shape[1], longest, int(kv_lens.max()))
    rows = [bias[b, :, :queries, :keys] for b, (queries, keys) in enumerate(lengths)]
    draft = max(rows, key=lambda x: x.shape[1])[0, :, -longest:]
    for x, (queries, keys) in zip(rows, lengths):
        if x[..., : keys - queries].any() or (x[..., keys - queries :] != draft[:queries, :queries]).any():
            raise attnfuzz.Refused("qq_bias holds one mask among the new tokens, for all sequences and heads")
    return torch.nn.functional.pad(draft, (0, 0, 0, _SPARE_ROWS)).contiguous()


def _split_buffers(q: Tensor, kv_heads: int, splits: int) -> dict[str, Any]:
    """With these it splits the keys, where the batch is small and has at most 8 queries to a sequence."""
    shape, width = (*q.shape[:2], splits), 1 << (q.shape[2] - 1).bit_length()
    return {
        "seq_threshold_3D": _SPLIT_BLOCKS // kv_heads,
        "num_par_softmax_segments": splits,
        "softmax_segm_output": q.new_empty((*shape, width), dtype=torch.float32),
        "softmax_segm_max": q.new_empty(shape, dtype=torch.float32),
        "softmax_segm_expsum": q.new_empty(shape, dtype=torch.float32),
    }


def _scales(k_cache: Tensor, q_descale: Tensor, k_descale: Tensor, v_descale: Tensor) -> dict[str, Any]:
    scales = {"q_descale": q_descale, "k_descale": k_descale, "v_descale": v_descale}
    if k_descale is None:
        return scales
    modes = _module.KVQuantMode
    if k_descale.dim() == 1:
        return scales | {"kv_quant_mode": modes.FP8_PER_TENSOR}
    mode = modes.FP8_PER_TOKEN_HEAD if k_cache.is_floating_point() else modes.INT8_PER_TOKEN_HEAD
    by_token = {"k_scale_cache": k_descale[..., 0], "v_scale_cache": v_descale[..., 0], "kv_quant_mode": mode}
    return dict.fromkeys(scales) | by_token


# From the kernel's source:
# - The queries are the last tokens of their sequence, and Q's channels are adjacent.
# - It reads one side of the window. Without a causal rule that counts for both.
# - A chunk is a causal window with chunk_lookback=0, so a call cannot have both.
# - An fp8 cache has one scale, and is rounded to Q's type. Or Q has that type too, and so have the weights. Scales for
#   each token go with fp8 or int8.
# - ALiBi adds the slope times a key's position, which stands for its distance only behind the query.
_DOMAIN = (
    "q_lens<=kv_lens q_strides!=inner out_strides!=inner window=no|window_left>=0 "
    "causal!=none|window=no|window_left=window_right"
)
_DECLARED: dict[str, Any] = {
    "forms": "paged",
    "causal": "bottom_right",
    "mask_with_causal": True,
    "grouped": True,
    "strides": True,
    "lse": False,
    "compiles": lambda device: device == "cuda",
    "devices": "cpu,cuda",
    "libraries": "vllm,triton",
    "notes": lambda device: () if device == "cpu" else "this adapter has not been tried on a GPU",
}


def _domain(clauses: str) -> Any:
    return lambda device: f"{_DOMAIN} {clauses}" + " head_dim=16..256" * (device != "cpu")


@attnfuzz.kernel(
    **_DECLARED,
    allow=lambda device: "dequant,tf32" if device == "cuda" else "dequant",
    domain=_domain(
        "alibi=none,usual,unequal alibi=none|causal!=none chunk=0|causal!=none chunk=0|window=no "
        "mask_pattern=open,chain,tree mask_broadcast=none,h mask_dtype=same,f32 "
        "kv_dtype=same,e4m3,e5m2,i8 scales_per=tensor,token kv_dtype!=i8|scales_per=token"
    ),
)
def unified(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    out: Tensor,
    cu_seqlens_q: Tensor,
    kv_lens: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    block_table: Tensor,
    scale: float,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    alibi_slopes: Tensor = None,
    sinks: Tensor = None,
    attn_mask: Tensor = None,
    q_descale: Tensor = None,
    k_descale: Tensor = None,
    v_descale: Tensor = None,
    num_splits: int = 4,
) -> None:
    options = {"alibi_slopes": alibi_slopes, "sinks": sinks, **_scales(k_cache, q_descale, k_descale, v_descale)}
    if attn_mask is not None:
        options["qq_bias"] = _draft_bias(attn_mask, cu_seqlens_q, kv_lens)
    if attention_chunk > 0:
        window_size, options["chunk_lookback"] = (attention_chunk - 1, 0), 0
    if num_splits > 1:
        options.update(_split_buffers(q, k_cache.shape[2], num_splits))
    lengths = (cu_seqlens_q, max_seqlen_q, kv_lens, max_seqlen_k)
    with attnfuzz.timed():
        _module.unified_attention(
            q, k_cache, v_cache, out, *lengths, scale, causal, window_size, block_table, softcap, **options
        )


# Apart from the other, since only these calls round their weights to fp8.
@attnfuzz.kernel(**_DECLARED, dtypes="f16,bf16", allow="fp8-weights", domain=_domain("kv_dtype=e4m3 q_dtype=e4m3"))
def fp8(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    out: Tensor,
    cu_seqlens_q: Tensor,
    kv_lens: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    block_table: Tensor,
    scale: float,
    q_descale: Tensor,
    k_descale: Tensor,
    v_descale: Tensor,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    sinks: Tensor = None,
    num_splits: int = 4,
) -> None:
    tensors = (q, k_cache, v_cache, out, cu_seqlens_q, kv_lens, max_seqlen_q, max_seqlen_k, block_table)
    options = {"q_descale": q_descale, "k_descale": k_descale, "v_descale": v_descale, "num_splits": num_splits}
    unified(*tensors, scale, causal, window_size, softcap=softcap, sinks=sinks, **options)
