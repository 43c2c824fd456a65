"""Correct functions whose conventions are not the commonest: how they are annotated, and what they are given."""

import subprocess
import sys

import pytest
from conftest import ROOT, environment_python
from test_python_worker import KERNELS

SMALL = ["--no-corners", "--only", "q_len<=20 kv_len<=40 batch<=3 q_heads<=4 head_dim<=16"]

# It writes its LSE as a compiled kernel would: from the start of the memory on, whatever the strides say.
IN_PLACE = """
import attnfuzz, torch
from styles import core

def write(lse, values):
    assert lse.shape == values.shape and lse.is_contiguous()
    lse.copy_(values)

@attnfuzz.kernel(layout="BSH", lse="BSH", grouped=False, strides=True)
def tokens_first(q, k, v, num_heads, out, lse):
    answer, sums = core(*(x.unflatten(2, (num_heads, -1)).transpose(1, 2) for x in (q, k, v)))
    out.copy_(answer.transpose(1, 2).flatten(2))
    write(lse, sums.mT)

@attnfuzz.kernel(layout="BSHD", lse=True, grouped=False, forms="paged", domain="page_size=16")
def batched_pages(q, k_cache, v_cache, cache_seqlens, block_table, lse):
    tables = zip(block_table, cache_seqlens)
    keys = [[x[table[: -(-n // 16)]].flatten(0, 1)[:n] for x in (k_cache, v_cache)] for table, n in tables]
    results = [core(*(x.transpose(0, 1)[None] for x in (one, *kv))) for one, kv in zip(q, keys)]
    write(lse, torch.cat([sums for _, sums in results]))
    return torch.cat([out for out, _ in results]).transpose(1, 2), lse
"""

OPEN_IS_NONE = """
from styles import core

def sides(q, k, v, window_left=None, window_right=None):
    assert -1 not in (window_left, window_right), "that is a distance"
    return core(q, k, v, window=[-1 if side is None else side for side in (window_left, window_right)])[0]

def pair(q, k, v, window_size=(None, None)):
    return sides(q, k, v, *window_size)
"""

DEFERRED = """
from typing import TYPE_CHECKING
import torch
import attnfuzz

if TYPE_CHECKING:
    from torch import Tensor

def attend(q: Tensor, k: Tensor, v: Tensor, is_causal: bool = False) -> Tensor:
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=is_causal)

class Layer(torch.nn.Module):
    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return attend(q, k, v)

class Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return attend(q, k, v)

def closure():
    def inner(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return attend(q, k, v)
    return inner
"""


@pytest.fixture(autouse=True)
def styles(cli):
    cli.env["PYTHONPATH"] = str(KERNELS)


@pytest.mark.parametrize("name", ["tokens_first", "batched_pages"])
def test_results_are_written_in_place_in_any_order(cli, name):
    cli.write("mine.py", IN_PLACE)
    report = cli.fuzz(f"mine.py:{name}", *SMALL, runs=150)
    assert report["findings"] == [] and report["kernels"][0]["refused"] == 0
    (row, *_) = cli.sql("SELECT case_id FROM results WHERE lse_error > 0 AND min(batch, q_heads, q_len) > 1")
    cli("repro", row["case_id"], "-k", f"mine.py:{name}", "--emit", "python", "-o", "script.py")
    subprocess.run([sys.executable, "script.py"], cwd=cli.folder, env=cli.env, check=True)


@pytest.mark.parametrize("name", ["sides", "pair"])
def test_an_open_side_of_a_window_is_none_where_the_default_is(cli, name):
    cli.write("mine.py", OPEN_IS_NONE)
    cases = '{"q_len":5,"kv_len":9,"window_left":2}\n{"q_len":5,"kv_len":9,"window_right":1}\n'
    assert cli.json("replay", cli.write("cases.jsonl", cases), "-k", f"mine.py:{name}")["kernels"][0]["passed"] == 2


@pytest.mark.slow
@pytest.mark.parametrize("name", ["attend", "Layer", "Layer.forward", "Function.apply"])
def test_deferred_annotations_are_never_evaluated(cli, name):
    cli.write("mine.py", DEFERRED)
    report = cli.fuzz(f"mine.py:{name}", "--python", environment_python("python-3.14"), *SMALL, runs=200)
    assert report["kernels"][0]["passed"] > 150
    assert '"python":"3.14.' in cli.sql("SELECT versions FROM totals")[0]["versions"]


@pytest.mark.slow
def test_a_closure_with_deferred_annotations_is_fuzzed(cli):
    script = cli.write("main.py", DEFERRED + "print(attnfuzz.fuzz(closure(), runs=20, only='plain kv_len<9').cases)")
    environment = {**cli.env, "PYTHONPATH": str(ROOT / "python"), "ATTNFUZZ_PROGRAM": str(cli.program)}
    assert (
        subprocess.check_output([environment_python("python-3.14"), script], cwd=cli.folder, env=environment) == b"20\n"
    )
