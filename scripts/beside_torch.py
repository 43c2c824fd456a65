"""What bench-flash and bench-oracle share: each times a Google Benchmark program beside PyTorch."""

import argparse
import functools
import importlib.util
import sys
import time
from pathlib import Path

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

    call = widened if widen else functools.partial(attend, *inputs)
    with torch.inference_mode(), sdpa_kernel(getattr(SDPBackend, backend)):
        call()
        calls, start = 0, time.process_time()
        while time.process_time() - start < ROUND_SECONDS:
            call()
            calls += 1
        return (time.process_time() - start) / calls * 1e6
