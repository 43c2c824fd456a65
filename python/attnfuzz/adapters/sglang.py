"""SGLang's Triton attention. Checked against release 1.0 under Triton's interpreter, and untried on a GPU."""

from __future__ import annotations

import importlib
import importlib.util
import sys
import types
from typing import Any

import torch

import attnfuzz

Tensor = Any


def _load(name: str) -> Any:
    """The package's own start-up, and its module of four questions about the device, import a whole server."""
    if "sglang" not in sys.modules:
        spec = importlib.util.find_spec("sglang")
        assert spec is not None
        sys.modules["sglang"] = importlib.util.module_from_spec(spec)
        sys.modules["sglang.srt.utils"] = utils = types.ModuleType("sglang.srt.utils")
        vars(utils).update(
            is_hip=lambda: torch.version.hip is not None,
            is_gfx95_supported=lambda: False,
            is_gfx1250_supported=lambda: False,
            get_device_core_count=lambda n: torch.cuda.get_device_properties(n).multi_processor_count,
        )
    return importlib.import_module(f"sglang.kernels.ops.attention.{name}")


_decode = _load("decode_attention").decode_attention_fwd
_extend = _load("extend_attention").extend_attention_fwd

_LATENT_SIZES = ((576, 512), (288, 256))  # For these it can take V from the tile of K that it has loaded.
_DECLARED: dict[str, Any] = {
    "forms": "paged",
    "grouped": True,
    "own_v_dim": True,
    "strides": False,  # Its pools are [slots, Hkv, D], which pages can only be viewed as if they are contiguous.
    "lse": "BSH",
    "compiles": lambda device: device == "cuda",
    "devices": "cpu,cuda",
    "libraries": "sglang,triton",
    "notes": lambda device: () if device == "cpu" else "this adapter has not been tried on a GPU",
}


def _domain(clauses: str) -> Any:
    return lambda device: clauses if device == "cpu" else f"{clauses} head_dim=16..576 v_dim=16..512"


def _slots(block_table: Tensor, page_size: int, begins: Tensor, ends: Tensor) -> tuple[Tensor, Tensor]:
    """Where each sequence's share of one list starts, and that list: the slots of its keys from `begins` to `ends`."""
    keys = torch.arange(block_table.shape[1] * page_size, device=block_table.device)
    slots = block_table.long()[:, keys // page_size] * page_size + keys % page_size
    starts = torch.cat([ends.new_zeros(1), (ends - begins).cumsum(0).int()])
    return starts, slots[(keys >= begins[:, None]) & (keys < ends[:, None])]


def _allow(names: str) -> Any:
    return lambda device: f"{names},tf32" if device == "cuda" else names


def _number(scale: Tensor) -> float:
    return 1.0 if scale is None else float(scale)


# From the kernel's source: with grouped heads it casts Q and the weights to the type of an fp8 cache. So Q may come so.
@attnfuzz.kernel(
    **_DECLARED,
    allow=_allow("fp8-weights"),
    domain=_domain(
        "q_len=1 v_in_k=any kv_dtype=same,e4m3,e5m2 q_dtype=same,e4m3 "
        "q_dtype=same|kv_dtype=e4m3 q_dtype=same|grouped=yes"
    ),
)
def decode(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    out: Tensor,
    cu_seqlens_q: Tensor,
    kv_lens: Tensor,
    block_table: Tensor,
    scale: float,
    softcap: float = 0.0,
    sinks: Tensor = None,
    q_descale: Tensor = None,
    k_descale: Tensor = None,
    v_descale: Tensor = None,
    num_splits: int = 4,
) -> tuple[Tensor, Tensor]:
    starts, slots = _slots(block_table, k_cache.shape[1], kv_lens * 0, kv_lens)
    rows = (*q.shape[:2], num_splits)
    parts, part_lse, lse = (
        q.new_empty(shape, dtype=torch.float32) for shape in ((*rows, out.shape[2]), rows, rows[:2])
    )
    pools, splits = (k_cache.flatten(0, 1), v_cache.flatten(0, 1)), (torch.full_like(kv_lens, num_splits), num_splits)
    has_mla = k_cache.data_ptr() == v_cache.data_ptr() and (q.shape[2], out.shape[2]) in _LATENT_SIZES
    options = {"logit_cap": softcap, "sinks": sinks, "has_mla": has_mla, "lse_out": lse}
    scales = (scale * _number(q_descale), _number(k_descale), _number(v_descale))
    with attnfuzz.timed():
        _decode(q, *pools, out, starts, slots, parts, part_lse, *splits, *scales, **options)
    return out, lse if sinks is None else torch.logaddexp(lse, sinks)  # Its own leaves the sink out.


def _flat_mask(mask: Tensor, q_lens: Tensor, kv_lens: Tensor, causal: bool) -> tuple[Tensor, Tensor, bool]:
    """Each sequence's [queries, keys] end to end, where each starts, and whether all show their whole prefix."""
    mask = mask.expand(len(q_lens), 1, int(q_lens.max()), int(kv_lens.max()))
    rows = [mask[b, 0, :queries, :keys] for b, (queries, keys) in enumerate(zip(q_lens.tolist(), kv_lens.tolist()))]
    if causal:  # Among the new tokens, the mask takes that rule's place.
        rows = [x.tril(x.shape[1] - len(x)) for x in rows]
    starts = torch.cat([q_lens.new_zeros(1), q_lens * kv_lens]).cumsum(0)
    return torch.cat([x.flatten() for x in rows]), starts, all(x[:, : x.shape[1] - len(x)].all() for x in rows)


# From the kernel's source: a window of 0 is none, and without a causal rule it has two equal sides. It casts Q and
# the weights to the type of an fp8 prefix, unless `bf16_dot` is set. The new tokens come in Q's type.
@attnfuzz.kernel(
    **_DECLARED,
    causal="bottom_right",
    masks="bool",
    mask_with_causal=True,
    allow=_allow("dequant,fp8-weights"),
    domain=_domain(
        "q_lens<=kv_lens v_in_k=any window=no|window_left>0 causal!=none|window=no|window_left=window_right "
        "mask_broadcast=h,bh,hq,hk,bhq,bhk,hqk,bhqk kv_dtype=same,e4m3,e5m2"
    ),
)
def extend(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    out: Tensor,
    cu_seqlens_q: Tensor,
    kv_lens: Tensor,
    max_seqlen_q: int,
    block_table: Tensor,
    causal: bool = False,
    scale: float | None = None,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    sinks: Tensor = None,
    attn_mask: Tensor = None,
    k_descale: Tensor = None,
    v_descale: Tensor = None,
    bf16_dot: bool = False,
) -> tuple[Tensor, Tensor]:
    """It takes the new tokens apart from the prefix. As in SGLang's back end, only the window's is listed."""
    q_lens, window, page_size = cu_seqlens_q.diff(), window_size[0], k_cache.shape[1]
    prefix = kv_lens - q_lens
    skipped = (prefix - window).clamp(min=0) if window > 0 else prefix * 0
    listed, (_, new) = _slots(block_table, page_size, skipped, prefix), _slots(block_table, page_size, prefix, kv_lens)
    k, v = k_cache.flatten(0, 1), v_cache.flatten(0, 1)
    mask, mask_starts, open_prefix = (None, None, True)
    if attn_mask is not None:
        mask, mask_starts, open_prefix = _flat_mask(attn_mask, q_lens, kv_lens, causal)
    lse = q.new_empty(q.shape[:2], dtype=torch.float32)
    options = {"sm_scale": scale, "logit_cap": softcap, "sinks": sinks, "skip_prefix_custom_mask": open_prefix}
    options.update(sliding_window_size=window, window_kv_offsets=skipped, lse_extend=lse, bf16_dot=bf16_dot)
    scales = (_number(k_descale), _number(v_descale))
    new_tokens = [(pool[new].float() * factor).to(q.dtype) for pool, factor in zip((k, v), scales)]
    tensors = (q, *new_tokens, out, k, v, cu_seqlens_q, *listed)
    with attnfuzz.timed():
        _extend(*tensors, mask, causal, mask_starts, max_seqlen_q, *scales, **options)
    return out, lse
