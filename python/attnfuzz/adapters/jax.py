"""jax.nn.dot_product_attention with the XLA implementation, on the CPU. Checked against release 0.10."""

from __future__ import annotations

import functools
from typing import Any

import jax
import numpy

import attnfuzz

Array = Any

jax.config.update("jax_platforms", "cpu")
_eager = functools.partial(jax.nn.dot_product_attention, implementation="xla", return_residual=True)


def _with_gradients(q: Array, k: Array, v: Array, dout: Array, **options: Any) -> tuple[Any, ...]:
    out, backward, lse = jax.vjp(functools.partial(_eager, **options), q, k, v, has_aux=True)
    return out, lse, backward(dout)


_compiled = {function: jax.jit(function, static_argnames="is_causal") for function in (_eager, _with_gradients)}


# From _dot_product_attention_core in jax/_src/nn/functions.py:
# - The causal rule and the window are both top left, and combine with a mask and with the lengths.
# - LSE is [B, S, H], and is rounded to the inputs' type.
# - A hidden key's score is replaced by a finite number, so a row with no visible key holds the mean of V.
@attnfuzz.kernel(
    arrays="numpy",
    forms="dense,padded",
    layout="BSHD",
    causal="top_left",
    mask_with_causal=True,
    grouped=True,
    invalid=True,
    allow="low-lse",
    empty_rows="any",
    lse="BSH",
    backward=True,
    compiles=True,
    devices="cpu",
    libraries="jax,jaxlib",
    domain="mask_dtype=same,f32",
)
def xla(
    q: Array,
    k: Array,
    v: Array,
    attn_mask: Array = None,
    is_causal: bool = False,
    scale: float | None = None,
    window_size: tuple[int, int] = (-1, -1),
    q_lens: Array = None,
    kv_lens: Array = None,
    dout: Array = None,
) -> tuple[Any, ...]:
    options = {"is_causal": is_causal, "scale": scale, "query_seq_lengths": q_lens, "key_value_seq_lengths": kv_lens}
    if attn_mask is not None:
        options["mask" if attn_mask.dtype == bool else "bias"] = attn_mask
    if max(window_size) >= 0:  # JAX has no open side.
        options["local_window_size"] = tuple(side if side >= 0 else q.shape[1] + k.shape[1] for side in window_size)
    # The CPU lacks the f16 product that JAX asks for first. Under jit that error comes too late for its fallback.
    attend: Any = _eager if dout is None else _with_gradients
    attend = attend if q.dtype == numpy.float16 else _compiled[attend]
    with attnfuzz.timed():
        out, lse, *gradients = jax.block_until_ready(attend(q, k, v, *[dout] * (dout is not None), **options))
    return numpy.asarray(out), numpy.asarray(lse, numpy.float32), *gradients
