"""The back ends of PyTorch's scaled_dot_product_attention, from release 2.4 on.

The output always comes from the public call, since that is what models run. Only LSE comes from the operator behind it.
"""

from __future__ import annotations

import warnings
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import attnfuzz

Tensor = Any

_SINCE_2_5 = torch.__version__ >= "2.5.0a0"
_UNTRIED = "this adapter has not been tried on a GPU"

# All that the public call is documented to take. What one back end cannot serve, it refuses.
_DOCUMENTED: dict[str, Any] = {
    "layout": "BHSD",
    "causal": "top_left",
    "grouped": _SINCE_2_5,
    "strides": True,
    "zero_sizes": True,
    "invalid": True,
    "domain": "mask_dtype=same,f32",
}


def _attend(backend: Any, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    if _SINCE_2_5 and q.shape[1] != k.shape[1]:
        options["enable_gqa"] = True
    with sdpa_kernel(backend), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Each back end that is passed over warns.
        try:
            with attnfuzz.timed():
                return scaled_dot_product_attention(q, k, v, **options)
        except RuntimeError as error:
            if "No available kernel" in str(error) or "No viable backend" in str(error):
                raise attnfuzz.Refused(f"no available kernel: PyTorch's {backend.name} declines the call") from error
            raise


def _bias(mask: Tensor, dtype: Any) -> Tensor:
    """Only the public call takes a bool mask."""
    if mask is None or mask.dtype != torch.bool:
        return mask
    return torch.zeros(mask.shape, dtype=dtype, device=mask.device).masked_fill_(~mask, float("-inf"))


def _reaches_operator(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """The public call answers empty inputs itself, and invalid ones have no LSE."""
    return bool(min(q.numel(), k.numel(), v.numel()) > 0 and k.shape == v.shape and q.shape[1] % k.shape[1] == 0)


@attnfuzz.kernel(
    **{**_DOCUMENTED, "domain": lambda device: _DOCUMENTED["domain"] if device == "cpu" else "mask=none"},
    dtypes=lambda device: "f32,f16,bf16" if device == "cpu" else "f16,bf16",
    lse=True,
    devices="cpu,cuda",
    notes=lambda device: () if device == "cpu" else _UNTRIED,
)
def flash(
    q: Tensor, k: Tensor, v: Tensor, attn_mask: Tensor = None, is_causal: bool = False, scale: float | None = None
) -> tuple[Tensor, Tensor]:
    out = _attend(SDPBackend.FLASH_ATTENTION, q, k, v, attn_mask=attn_mask, is_causal=is_causal, scale=scale)
    if not _reaches_operator(q, k, v):
        return out, None
    if q.device.type == "cpu":
        operator = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        return out, operator(q, k, v, 0.0, is_causal, attn_mask=_bias(attn_mask, q.dtype), scale=scale)[1]
    if q.shape[-1] % 8 != 0 or (is_causal and q.shape[2] != k.shape[2]):
        return out, None  # The public call pads the head size first, and the operator aligns bottom right.
    return out, torch.ops.aten._scaled_dot_product_flash_attention(q, k, v, 0.0, is_causal, scale=scale)[1]


# Before 2.5 it did not widen half inputs, so it rounded the scaled Q and K, and the scores, to their type.
@attnfuzz.kernel(**_DOCUMENTED, own_v_dim=True, lse=False, allow="" if _SINCE_2_5 else "prescale,low-scores")
def math(
    q: Tensor, k: Tensor, v: Tensor, attn_mask: Tensor = None, is_causal: bool = False, scale: float | None = None
) -> Tensor:
    return _attend(SDPBackend.MATH, q, k, v, attn_mask=attn_mask, is_causal=is_causal, scale=scale)


@attnfuzz.kernel(**_DOCUMENTED, own_v_dim=True, lse=False, devices="cuda", notes=_UNTRIED)
def efficient(
    q: Tensor, k: Tensor, v: Tensor, attn_mask: Tensor = None, is_causal: bool = False, scale: float | None = None
) -> Tensor:
    return _attend(SDPBackend.EFFICIENT_ATTENTION, q, k, v, attn_mask=attn_mask, is_causal=is_causal, scale=scale)


# cuDNN builds a plan for each shape.
@attnfuzz.kernel(
    **_DOCUMENTED, dtypes="f16,bf16", own_v_dim=True, lse=False, compiles=True, devices="cuda", notes=_UNTRIED
)
def cudnn(
    q: Tensor, k: Tensor, v: Tensor, attn_mask: Tensor = None, is_causal: bool = False, scale: float | None = None
) -> Tensor:
    return _attend(SDPBackend.CUDNN_ATTENTION, q, k, v, attn_mask=attn_mask, is_causal=is_causal, scale=scale)
