"""OpenVINO's ScaledDotProductAttention on the CPU, as a model of one node. Checked against release 2026.5."""

from __future__ import annotations

import functools
import os
from typing import Any

import numpy
import openvino
from openvino import opset13
from openvino.utils.node_factory import NodeFactory

import attnfuzz

Array = Any

_CORE = openvino.Core()
_TYPES = {"float32": "f32", "float16": "f16", "bfloat16": "bf16", "bool": "boolean"}


def _type(array: Array) -> Any:
    return getattr(openvino.Type, _TYPES[array.dtype.name])


@functools.lru_cache(maxsize=64)
def _request(inputs: tuple[tuple[str, int], ...], causal: bool) -> Any:
    """`inputs` are types with ranks, and shapes stay open. Left to itself, it computes f32 in bf16 on some CPUs."""
    parameters = [opset13.parameter([-1] * rank, getattr(openvino.Type, name)) for name, rank in inputs]
    node = NodeFactory("opset13").create("ScaledDotProductAttention", parameters, {"causal": causal})
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": int(os.environ.get("OMP_NUM_THREADS", "0"))}
    return _CORE.compile_model(openvino.Model([node], parameters), "CPU", settings).create_infer_request()


# From the operation's specification:
# - The causal rule is top left, and replaces the mask. Key heads are broadcast, so there is one or one for each head.
# - The optional inputs are the mask, the scale and the sinks, each only with those before. All but a bool mask have
#   Q's type, so the scale must be exact in it.
# The CPU plugin compiles it into separate operations, which in bf16 pass on the scores in that type.
@attnfuzz.kernel(
    arrays="numpy",
    layout="BHSD",
    causal="top_left",
    grouped=True,
    own_v_dim=True,
    strides=False,
    allow="low-scores",
    empty_rows="any",
    lse=False,
    devices="cpu",
    domain="grouped=no|kv_heads=1 dtype=f32|scale=default,1,0.125,0,-0.5 dtype=f32|sinks=none,near,above,below "
    "dtype=f32|sinks=none|scale=1,0.125",
)
def sdpa(
    q: Array,
    k: Array,
    v: Array,
    attn_mask: Array = None,
    is_causal: bool = False,
    scale: float | None = None,
    sinks: Array = None,
) -> Array:
    optional = [attn_mask, scale, None if sinks is None else sinks.reshape(1, -1, 1, 1)]
    while optional and optional[-1] is None:
        optional.pop()
    given = (default if x is None else x for x, default in zip(optional, (0, q.shape[3] ** -0.5, None)))
    arrays = [q, k, v, *(x if x is attn_mask else numpy.array(x, q.dtype) for x in given)]
    request = _request(tuple((_TYPES[x.dtype.name], x.ndim) for x in arrays), is_causal)
    for index, x in enumerate(arrays):
        tensor = openvino.Tensor(_type(x), list(x.shape))
        tensor.data[...] = x.view(tensor.data.dtype)  # It shows bf16 as f16.
        request.set_input_tensor(index, tensor)
    with attnfuzz.timed():
        request.infer()
    return request.get_output_tensor().data.view(q.dtype).copy()
