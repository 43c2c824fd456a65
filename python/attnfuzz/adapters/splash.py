"""JAX's splash attention for TPUs, under Pallas's interpreter on the CPU. Checked against release 0.10."""

from __future__ import annotations

import functools
import operator
from typing import Any

import jax
import numpy
from jax.experimental.pallas.ops.tpu.splash_attention import splash_attention_kernel, splash_attention_mask

import attnfuzz

Array = Any

jax.config.update("jax_platforms", "cpu")


@functools.lru_cache(maxsize=64)
def _rule(shape: tuple[int, int], causal: bool, shift: int, window: tuple[int, int], chunk: int) -> Any:
    """The kernel computes a lone rule itself, and is compiled for that very object."""
    rules = []
    if chunk > 0:
        rules.append(splash_attention_mask.ChunkedCausalMask(shape, chunk))
    if max(window) >= 0:
        left, right = (None if side < 0 else side for side in window)
        rules.append(splash_attention_mask.LocalMask(shape, (left, 0 if causal else right), shift))
    if causal and not rules:
        rules.append(splash_attention_mask.CausalMask(shape, shift))
    return functools.reduce(operator.and_, rules) if rules else splash_attention_mask.FullMask(shape)


def _forward(kernel: Any, q: Array, k: Array, v: Array, sinks: Array) -> tuple[Array, ...]:
    out, (lse,) = kernel(q, k, v, sinks=sinks)
    return out, lse


def _with_gradients(dout: Array, kernel: Any, *inputs: Array) -> tuple[Array, ...]:
    out, backward = jax.vjp(lambda q, k, v, sinks: kernel(q, k, v, sinks=sinks), *inputs)
    return out, *backward(dout)


# From its source:
# - It has no scale: models scale Q beforehand. Lengths are whole blocks of 128, and a call is one sequence.
# - Its chunks are causal and aligned top left.
# - A hidden key's score is replaced by a finite number, so a row with no visible key holds a mean of V, or NaN.
@attnfuzz.kernel(
    arrays="numpy",
    layout="BHSD",
    dtypes="f32,bf16",
    causal="top_left,bottom_right",
    masks="bool",
    mask_with_causal=True,
    grouped=True,
    own_v_dim=True,
    empty_rows="any",
    lse=True,
    backward=True,
    compiles=True,
    devices="cpu",
    libraries="jax,jaxlib",
    domain="scale=1 q_len%128=0 kv_len%128=0 chunk=0|causal=top_left",
)
def splash(
    q: Array,
    k: Array,
    v: Array,
    attn_mask: Array = None,
    causal: str | bool = False,
    window_size: tuple[int, int] = (-1, -1),
    window_align: str = "bottom_right",
    attention_chunk: int = 0,
    softcap: float = 0.0,
    sinks: Array = None,
    dout: Array = None,
) -> tuple[Any, ...]:
    shape = (q.shape[2], k.shape[2])
    shift = shape[1] - shape[0] if (causal or window_align) == "bottom_right" else 0
    rule = _rule(shape, bool(causal), shift, window_size, attention_chunk)
    results = []
    for b in range(len(q)):
        masks = [rule] * q.shape[1]
        if attn_mask is not None:
            shown = numpy.broadcast_to(attn_mask, (*q.shape[:2], *shape))[b]
            masks = [rule & splash_attention_mask.NumpyMask(numpy.array(head)) for head in shown]
        # A kernel that returns its LSE has no backward pass.
        kernel = splash_attention_kernel.make_splash_mha_single_device(
            splash_attention_mask.MultiHeadMask(masks),
            save_residuals=dout is None,
            attn_logits_soft_cap=softcap or None,
            interpret=True,
        )
        with attnfuzz.timed():
            run = _forward if dout is None else functools.partial(_with_gradients, dout[b])
            results.append(jax.block_until_ready(run(kernel, q[b], k[b], v[b], sinks)))
    out, *rest = (None if parts[0] is None else numpy.stack(parts) for parts in zip(*results))
    if dout is None:
        return out, *rest
    dq, dk, dv, dsinks = rest
    return out, None, (dq, dk, dv, None if dsinks is None else dsinks.sum(0))
