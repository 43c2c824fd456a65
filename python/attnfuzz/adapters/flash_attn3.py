"""FlashAttention 3 on fp8 inputs. Untried: it has run only against a stand-in for the library, on the CPU."""

from __future__ import annotations

from typing import Any

from flash_attn_interface import flash_attn_func

import attnfuzz

Tensor = Any


# Q, K and V are all e4m3, with a scale for each sequence and key head, and the output is bf16. Both products run on fp8
# tensor cores, so the weights are rounded to e4m3 too.
@attnfuzz.kernel(
    layout="BSHD",
    dtypes="bf16",
    causal="bottom_right",
    grouped=True,
    lse=True,
    allow="fp8-weights,fast-tanh",
    devices="cuda",
    notes="this adapter has not been tried on a GPU",
    domain="kv_dtype=e4m3 q_dtype=e4m3 scales_per=head head_dim%16=0 head_dim<=256",
)
def fp8(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_descale: Tensor,
    k_descale: Tensor,
    v_descale: Tensor,
    causal: bool = False,
    scale: float | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
) -> tuple[Tensor, Tensor]:
    scales = {"softmax_scale": scale, "q_descale": q_descale, "k_descale": k_descale, "v_descale": v_descale}
    options = {"causal": causal, "window_size": window_size, "attention_chunk": attention_chunk, "softcap": softcap}
    out, lse = flash_attn_func(q, k, v, **scales, **options, num_splits=num_splits, return_attn_probs=True)
    return out, lse
