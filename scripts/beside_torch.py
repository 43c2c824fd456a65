"""What bench-flash and bench-oracle share: each times a Google Benchmark program beside PyTorch."""

import argparse
import functools
import importlib.util
import sys
import time
from pathlib import Path
from typing import Callable

ROUNDS = 3  # The contenders take turns, and each keeps its best round.
ROUND_SECONDS = 0.2


def find_program(description: str, place: str) -> Path:
    """The program at `place` in the build that the command line names. Exits if it or PyTorch is missing."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--build", type=Path, default=Path(__file__).resolve().parents[1] / "build")
    build: Path = parser.parse_args().build
    program = build / place
    if not program.exists():
        parser.error(f"{program} is missing: run cmake --build {build} --target {program.name}")
    if importlib.util.find_spec("torch") is None:
        parser.error(f"{sys.executable} has no PyTorch: run this script with a Python that does")
    return program


def microseconds(call: Callable[[], object]) -> float:
    call()
    calls, start = 0, time.process_time()
    while time.process_time() - start < ROUND_SECONDS:
        call()
        calls += 1
    return (time.process_time() - start) / calls * 1e6


def time_torch(backend: str, dtype: str, shape: list[int], widen: bool = False) -> float:
    """Microseconds a call. `widen` times what a test suite does to get a reference: widen the inputs, then attend."""
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.nn.functional import scaled_dot_product_attention as attend

    torch.set_num_threads(1)
    batch, heads, q_len, kv_len, head_dim = shape
    element = {"f32": torch.float32, "f16": torch.float16}[dtype]
    inputs = [torch.randn(batch, heads, length, head_dim).to(element) for length in (q_len, kv_len, kv_len)]

    def widened() -> None:
        attend(*(tensor.double() for tensor in inputs))

    with torch.inference_mode(), sdpa_kernel(getattr(SDPBackend, backend)):
        return microseconds(widened if widen else functools.partial(attend, *inputs))


def time_gradients(backend: str, dtype: str, shape: list[int], widen: bool = False) -> float:
    """Microseconds for the backward pass alone, or with `widen` for all that a float64 reference of gradients takes."""
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.nn.functional import scaled_dot_product_attention as attend

    torch.set_num_threads(1)
    batch, heads, q_len, kv_len, head_dim = shape
    element = {"f32": torch.float32, "f16": torch.float16}[dtype]
    *inputs, dout = (torch.randn(batch, heads, n, head_dim).to(element) for n in (q_len, kv_len, kv_len, q_len))

    def widened() -> None:
        leaves = [tensor.double().requires_grad_() for tensor in inputs]
        torch.autograd.grad(attend(*leaves), leaves, dout.double())

    with sdpa_kernel(getattr(SDPBackend, backend)):
        if widen:
            return microseconds(widened)
        out = attend(*(tensor.requires_grad_() for tensor in inputs))
        return microseconds(lambda: torch.autograd.grad(out, inputs, dout, retain_graph=True))


def time_eager(shape: list[int], options: list[str]) -> float:
    """Likewise for a float64 reference with these options, at the values that oracle_benchmark.cc gives them."""
    import torch

    torch.set_num_threads(1)
    batch, heads, q_len, kv_len, head_dim = shape
    inputs = [torch.randn(batch, heads, length, head_dim).half() for length in (q_len, kv_len, kv_len)]
    per_head = torch.rand(heads, 1, 1, dtype=torch.float64)
    lists = torch.rand(batch, 1, q_len, kv_len).argsort()[..., :128]
    places, keys, chunk = torch.arange(q_len)[:, None], torch.arange(kv_len), 128 if len(options) == 1 else 256

    def attend() -> None:
        q, k = (tensor.double() for tensor in inputs[:2])
        scores = q * head_dim**-0.5 @ k.mT
        if "softcap" in options:
            scores.div_(30).tanh_().mul_(30)
        if "alibi" in options:
            scores -= per_head * (places - keys).abs()
        if "chunk" in options:
            scores.masked_fill_(places // chunk != keys // chunk, -torch.inf)
        if "indices" in options:
            scores.masked_fill_(torch.ones(batch, 1, q_len, kv_len).bool().scatter_(-1, lists, False), -torch.inf)
        if "sinks" in options:
            scores = torch.cat([scores, per_head.expand(batch, heads, q_len, 1)], -1)
        torch.matmul(scores.softmax(-1)[..., :kv_len], k if "v_in_k" in options else inputs[2].double())

    with torch.inference_mode():
        return microseconds(attend)
