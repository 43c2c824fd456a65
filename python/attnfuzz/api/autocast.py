"""What PyTorch's autocast does to the inputs of attention."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

from attnfuzz.api.arrays import is_torch
from attnfuzz.api.call import MASK_NAMES, is_causal_bias


def autocast_type(q: Any) -> Any:
    """The type to which this thread's autocast rounds on the device of q. None if it is off."""
    if not is_torch(q):
        return None
    torch = sys.modules["torch"]
    one = torch.ones(1, 1, dtype=torch.float32, device=q.device)  # Releases differ in how to ask outright.
    dtype = torch.mm(one, one).dtype
    return None if dtype == one.dtype else dtype


def rounded(dtype: Any, inputs: tuple[Any, ...], keywords: Mapping[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Autocast rounds every float tensor but one of f64: a mask too, even where q has the type already."""

    def cast(value: Any) -> Any:
        if dtype is None or not is_torch(value) or is_causal_bias(value):
            return value
        return value.to(dtype) if value.is_floating_point() and value.element_size() < 8 else value

    masks = {name: cast(keywords[name]) for name in MASK_NAMES if name in keywords}
    return tuple(map(cast, inputs)), {**keywords, **masks}
