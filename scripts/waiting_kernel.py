"""For bench-campaign: a kernel whose every call takes 2 ms, as if it waited for a GPU."""

import time
from typing import Any

import torch

SECONDS = 2e-3


def attend(q: Any, k: Any, v: Any) -> Any:
    end = time.perf_counter() + SECONDS
    out = torch.nn.functional.scaled_dot_product_attention(q, k, v)
    time.sleep(max(end - time.perf_counter(), 0))
    return out
