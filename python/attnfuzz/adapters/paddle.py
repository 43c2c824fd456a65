"""Paddle's scaled_dot_product_attention on the CPU. Checked against release 3.3."""

from __future__ import annotations

from typing import Any

import paddle

import attnfuzz

Array = Any

paddle.set_device("cpu")


# From sdpa.py and _math_attention in flash_attention.py:
# - The CPU always takes the unfused path, whose operators have no half types there.
# - Q is multiplied by the scale before the product.
# - Causal is triu(diagonal=1), which is top left, and is documented to ignore a mask.
# - Empty tensors have a path of their own, and the heads are checked.
# - A row of -inf goes through the softmax unguarded, so it has no defined value.
@attnfuzz.kernel(
    arrays="numpy",
    layout="BSHD",
    dtypes="f32",
    causal="top_left",
    grouped=True,
    own_v_dim=True,
    zero_sizes=True,
    invalid=True,
    allow="prescale",
    empty_rows="any",
    lse=False,
    devices="cpu",
    domain="",
)
def sdpa(
    q: Array, k: Array, v: Array, attn_mask: Array = None, is_causal: bool = False, scale: float | None = None
) -> Array:
    tensors = [None if array is None else paddle.to_tensor(array) for array in (q, k, v, attn_mask)]
    with attnfuzz.timed():
        out = paddle.nn.functional.scaled_dot_product_attention(*tensors, is_causal=is_causal, scale=scale)
    return out.numpy()
