"""The back ends of PyTorch's scaled_dot_product_attention, from release 2.4 on.

The output always comes from the public call, since that is what models run. On the CPU, LSE is what that call
saves for its backward pass. On a GPU gradients affect the choice of kernel, so the operator is called for it.
"""

from __future__ import annotations

import contextlib
import functools
import re
import warnings
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import pad, scaled_dot_product_attention

import attnfuzz

Tensor = Any

_SINCE_2_5 = torch.__version__ >= "2.5.0a0"
_UNTRIED = "this adapter has not been tried on a GPU"

# How a back end declines: when it is chosen, in the efficient one's checks of alignment and strides, and in cuDNN's
# planning.
_DECLINES = re.compile(
    r"No available kernel|No viable backend|is not correctly aligned|no kernel found to launch"
    r"|(stride|size)\(-?\d\) overflows|last dimension must be contiguous|must have contiguous last dimension"
    r"|No (valid )?(execution plans|engine configs)"
)

torch.set_float32_matmul_precision("highest")  # No TF32, which some installations turn on for the math back end.

# All that the public call is documented to take. What one back end cannot serve, it refuses.
_DOCUMENTED: dict[str, Any] = {
    "layout": "BHSD",
    "causal": "top_left",
    "grouped": _SINCE_2_5,
    "strides": True,
    "zero_sizes": True,
    "invalid": True,
    "backward": True,
}
_MASKS = "mask_dtype=same,f32"

# The limits of shape in aten/src/ATen/native/transformers/cuda/sdp_utils.cpp that hold for every release and GPU.
_CUDA_FLASH = "mask=none head_dim<=256 causal=none|q_len=kv_len"
_EFFICIENT = "head_dim%4=0 v_dim%4=0 dtype=f32|head_dim%8=0 dtype=f32|v_dim%8=0"  # Its bias must have the type of q.
_CUDNN = f"{_MASKS} head_dim%8=0 v_dim%8=0 head_dim<=256 v_dim<=256 kv_len!=1"


_PINNED = contextlib.ExitStack()
warnings.filterwarnings("ignore", category=UserWarning, module=__name__)  # Each back end that is passed over warns.


@functools.lru_cache(maxsize=1)
def _pin(backend: Any) -> None:
    """Lasts until another is pinned. A worker has one kernel, and pinning takes as long as a small call."""
    _PINNED.close()
    _PINNED.enter_context(sdpa_kernel(backend))


def _attend(backend: Any, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    if _SINCE_2_5 and q.shape[1] != k.shape[1]:
        options["enable_gqa"] = True
    _pin(backend)
    try:
        with attnfuzz.timed():
            return scaled_dot_product_attention(q, k, v, **options)
    except RuntimeError as error:
        if reason := _DECLINES.search(str(error)):
            raise attnfuzz.Refused(f"PyTorch's {backend.name} declines the call: {reason[0].lower()}") from error
        raise


def _bias(mask: Tensor, dtype: Any) -> Tensor:
    """Only the public call takes a bool mask."""
    if mask is None or mask.dtype != torch.bool:
        return mask
    return torch.zeros(mask.shape, dtype=dtype, device=mask.device).masked_fill_(~mask, float("-inf"))


def _aligned_bias(mask: Tensor, q: Tensor, k: Tensor) -> Tensor:
    """The efficient operator takes a bias of full shape whose rows start at multiples of 16 bytes."""
    if mask is None:
        return None
    keys = k.shape[2]
    rows = q.new_zeros((*mask.shape[:3], keys + -keys % 16))[..., :keys]
    return rows.copy_(_bias(mask, q.dtype)).expand(*q.shape[:3], keys)


def _reaches_operator(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """The public call answers empty inputs itself, and invalid ones have no LSE."""
    filled = min(q.numel(), k.numel(), v.numel()) > 0
    return bool(filled and k.shape[:3] == v.shape[:3] and q.shape[1] % k.shape[1] == 0)


@attnfuzz.kernel(
    **_DOCUMENTED,
    domain=lambda device: _MASKS if device == "cpu" else _CUDA_FLASH,
    dtypes=lambda device: "f32,f16,bf16" if device == "cpu" else "f16,bf16",
    lse=True,
    devices="cpu,cuda",
    notes=lambda device: () if device == "cpu" else _UNTRIED,
)
def flash(
    q: Tensor, k: Tensor, v: Tensor, attn_mask: Tensor = None, is_causal: bool = False, scale: float | None = None
) -> tuple[Tensor, Tensor]:
    options = {"attn_mask": attn_mask, "is_causal": is_causal, "scale": scale}
    if q.is_cpu:
        with torch.set_grad_enabled(True):
            out = _attend(
                SDPBackend.FLASH_ATTENTION, q if q.requires_grad else q.detach().requires_grad_(), k, v, **options
            )
        lse = getattr(out.grad_fn, "_saved_logsumexp", None)  # The public call answers empty inputs itself.
        return out if q.requires_grad else out.detach(), lse
    out = _attend(SDPBackend.FLASH_ATTENTION, q, k, v, **options)
    if not _reaches_operator(q, k, v):
        return out, None
    if spare := -q.shape[-1] % 8:  # As the public call does.
        scale = q.shape[-1] ** -0.5 if scale is None else scale
        q, k, v = (pad(x, (0, spare)) for x in (q, k, v))
    if is_causal and q.shape[2] != k.shape[2]:
        return out, None  # The operator aligns bottom right.
    return out, torch.ops.aten._scaled_dot_product_flash_attention(q, k, v, 0.0, is_causal, scale=scale)[1]


# Before 2.5 it did not widen half inputs, so it rounded the scaled Q and K, and the scores, to their type.
@attnfuzz.kernel(
    **_DOCUMENTED, domain=_MASKS, own_v_dim=True, lse=False, allow="" if _SINCE_2_5 else "prescale,low-scores"
)
def math(
    q: Tensor, k: Tensor, v: Tensor, attn_mask: Tensor = None, is_causal: bool = False, scale: float | None = None
) -> Tensor:
    return _attend(SDPBackend.MATH, q, k, v, attn_mask=attn_mask, is_causal=is_causal, scale=scale)


@attnfuzz.kernel(**_DOCUMENTED, domain=_EFFICIENT, own_v_dim=True, lse=True, devices="cuda", notes=_UNTRIED)
def efficient(
    q: Tensor, k: Tensor, v: Tensor, attn_mask: Tensor = None, is_causal: bool = False, scale: float | None = None
) -> tuple[Tensor, Tensor]:
    out = _attend(SDPBackend.EFFICIENT_ATTENTION, q, k, v, attn_mask=attn_mask, is_causal=is_causal, scale=scale)
    if not _reaches_operator(q, k, v):
        return out, None
    if q.shape[1] != k.shape[1]:
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    operator = torch.ops.aten._scaled_dot_product_efficient_attention
    lse = operator(q, k, v, _aligned_bias(attn_mask, q, k), True, 0.0, is_causal, scale=scale)[1]
    return out, lse[..., : q.shape[2]]  # It is padded to a multiple of 32.


# cuDNN builds a plan for each shape, and a second one for the LSE.
@attnfuzz.kernel(
    **_DOCUMENTED,
    domain=_CUDNN,
    dtypes="f16,bf16",
    own_v_dim=True,
    lse=True,
    compiles=True,
    devices="cuda",
    notes=_UNTRIED,
)
def cudnn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor = None,
    is_causal: bool = False,
    scale: float | None = None,
    with_lse: bool = True,
) -> tuple[Tensor, Tensor]:
    out = _attend(SDPBackend.CUDNN_ATTENTION, q, k, v, attn_mask=attn_mask, is_causal=is_causal, scale=scale)
    if not with_lse or not _reaches_operator(q, k, v):
        return out, None
    operator = torch.ops.aten._scaled_dot_product_cudnn_attention
    try:
        return out, operator(q, k, v, _bias(attn_mask, q.dtype), True, 0.0, is_causal, scale=scale)[1]
    except RuntimeError as error:
        if _DECLINES.search(str(error)):
            return out, None
        raise
