"""ONNX Runtime's two attention operators on the CPU, as models of one node. Checked against releases 1.24 and 1.32."""

from __future__ import annotations

import functools
import os
from typing import Any

import numpy
import onnxruntime
from onnx import helper

import attnfuzz

Array = Any

_OPSETS = {"Attention": ("", 23), "GroupQueryAttention": ("com.microsoft", 1)}


@functools.lru_cache(maxsize=64)
def _session(operator: str, inputs: tuple[tuple[str, Any], ...], outputs: tuple[str, ...], **attributes: Any) -> Any:
    """`inputs` are names with types, where the name "" skips an optional input. Shapes stay open."""

    def declare(name: str, dtype: Any) -> Any:
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), None)

    domain, version = _OPSETS[operator]
    node = helper.make_node(operator, [name for name, _ in inputs], outputs, domain=domain, **attributes)
    sources = [declare(name, dtype) for name, dtype in inputs if name]
    graph = helper.make_graph([node], operator, sources, [declare(name, inputs[0][1]) for name in outputs])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid(domain, version)], ir_version=10)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = int(os.environ.get("OMP_NUM_THREADS", "0"))
    options.enable_cpu_mem_arena = False  # Each kept session would hold on to its largest call's memory.
    options.log_severity_level = 4  # An error is raised as well as logged.
    return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


def _typed(feeds: dict[str, Array]) -> tuple[tuple[str, Any], ...]:
    return tuple(("", None) if array is None else (name, array.dtype) for name, array in feeds.items())


# From the operator's specification in opset 23:
# - Without a past, causal is top left. It composes with a mask, which is bool or of Q's type, and may be broadcast
#   along any axis.
# - The scale is applied as its square root, so it is positive.
# - The soft cap comes before the mask.
# - The softmax runs in the inputs' type, so the scores are rounded to it.
# - A row with no visible key holds zeros.
@attnfuzz.kernel(
    arrays="numpy",
    layout="BHSD",
    dtypes="f32,f16",
    causal="top_left",
    mask_with_causal=True,
    grouped=True,
    own_v_dim=True,
    invalid=True,
    allow="low-scores",
    lse=False,
    devices="cpu",
    domain="scale=any scale=default|scale>0",
)
def attention(
    q: Array,
    k: Array,
    v: Array,
    attn_mask: Array = None,
    is_causal: bool = False,
    scale: float | None = None,
    softcap: float = 0.0,
) -> Array:
    feeds = {"q": q, "k": k, "v": v, **({} if attn_mask is None else {"mask": attn_mask})}
    session = _session("Attention", _typed(feeds), ("out",), is_causal=int(is_causal), scale=scale, softcap=softcap)
    with attnfuzz.timed():
        return session.run(None, feeds)[0]


def _merged(x: Array) -> Array:
    """[B, H, S, D] as [B, S, H x D]."""
    return numpy.ascontiguousarray(x.swapaxes(1, 2)).reshape(x.shape[0], x.shape[2], -1)


# From the operator's schema and its input checks:
# - It is always causal, with the new tokens last. seqlens_k is each sequence's length after the append, minus 1.
# - The head size is a multiple of 8, and several tokens may follow a past only in a batch of one.
# - attention_bias may be broadcast along the batch and the heads alone.
# - head_sink has Q's type.
# - local_window_size counts the query's own key, as a run of this release shows.
@attnfuzz.kernel(
    arrays="numpy",
    forms="cache",
    layout="BHSD",
    dtypes="f32,f16",
    causal="bottom_right",
    mask_with_causal=True,
    grouped=True,
    invalid=True,
    empty_rows="any",
    lse=False,
    devices="cpu",
    strides=False,  # A binding is a pointer and a shape.
    domain="causal=bottom_right head_dim%8=0 batch=1|q_len=1|q_len=kv_len mask_broadcast=none,b,h,bh "
    "dtype=f32|sinks!=precise",
)
def gqa(
    q: Array,
    k: Array,
    v: Array,
    k_cache: Array,
    v_cache: Array,
    kv_lens: Array,
    attn_bias: Array = None,
    scale: float | None = None,
    window_left: int = -1,
    softcap: float = 0.0,
    sinks: Array = None,
) -> Array:
    """The past and the present share their buffers, as they do in generation, so the append is in place."""
    if q.shape[0] > 1 and 1 < q.shape[2] < kv_lens.max():  # The domain cannot say this of a case's earlier steps.
        raise attnfuzz.Refused("several tokens may follow a past only in a batch of one")
    feeds = {"q": _merged(q), "k": _merged(k), "v": _merged(v), "past_key": k_cache, "past_value": v_cache}
    feeds.update(seqlens_k=kv_lens - 1, total_sequence_length=numpy.array(kv_lens.max()))
    if attn_bias is not None or sinks is not None:
        feeds.update(cos_cache=None, sin_cache=None, position_ids=None, attention_bias=attn_bias)
    if sinks is not None:
        feeds.update(head_sink=sinks.astype(q.dtype))
    session = _session(
        "GroupQueryAttention",
        _typed(feeds),
        ("out", "present_key", "present_value"),
        num_heads=q.shape[1],
        kv_num_heads=k.shape[1],
        scale=scale,
        softcap=softcap,
        local_window_size=window_left + 1 if window_left >= 0 else -1,
    )
    out = numpy.empty_like(feeds["q"])
    binding = session.io_binding()
    for name, array in feeds.items():
        if array is not None:
            binding.bind_input(name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)
    for name, array in {"out": out, "present_key": k_cache, "present_value": v_cache}.items():
        binding.bind_output(name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)
    with attnfuzz.timed():
        session.run_with_iobinding(binding)
    return out.reshape(q.shape[0], q.shape[2], q.shape[1], -1).swapaxes(1, 2)
