"""Kernels that use the decorator."""

import numpy as np

import attnfuzz


@attnfuzz.kernel(arrays="numpy", dtypes="float32,half", strides=True, own_v_dim=True, grouped=False)
def in_numpy(q, k, v, scale=None):
    scores = q.astype("f8") @ k.astype("f8").swapaxes(-1, -2) * (q.shape[-1] ** -0.5 if scale is None else scale)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return (weights @ v / weights.sum(-1, keepdims=True)).astype(q.dtype)


@attnfuzz.kernel(arrays="numpy", layout="BHSD", grouped=False, lse=False, domain="head_dim<=16")
def breaks_its_promise(q, k, v):
    if q.shape[-1] == 6:
        raise attnfuzz.Refused("no six channels")
    if q.shape[-1] == 8:
        raise IndexError("eight channels")
    with attnfuzz.timed():
        return in_numpy(q, k, v)
