"""The FlexAttention adapter on the stand-in GPU. Its score_mod and mask_mod are applied whole, with no compiler."""

import fake_torch_cuda
import torch

from attnfuzz.adapters import flex as adapter
from attnfuzz.adapters.flex import flex  # noqa: F401

fake_torch_cuda.install()


def unfused(q, k, v, score_mod, mask_mod, scale, enable_gqa):
    assert enable_gqa == (q.shape[1] != k.shape[1])
    k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q.double() @ k.transpose(2, 3) * (q.shape[3] ** -0.5 if scale is None else scale)
    places = torch.meshgrid(*map(torch.arange, scores.shape), indexing="ij")
    if score_mod is not None:
        scores = score_mod(scores, *places)
    scores = scores.masked_fill(~mask_mod(*places), -torch.inf)
    empty = (scores == -torch.inf).all(3, keepdim=True)
    weights = scores.masked_fill(empty, 0).softmax(3).masked_fill(empty, 0)
    return (weights @ v).to(q.dtype), scores.detach().logsumexp(3).float()


adapter.create_block_mask = lambda mask_mod, *_, **__: mask_mod
adapter._compiled = unfused
