"""Soft-capping, from the draw to the database."""

import json

import numpy as np
import pytest
import torch

import attnfuzz

KERNELS = """
import numpy, attnfuzz

def attend(q, k, v, mask, cap, late=False):
    scores = q.astype(float) @ k.astype(float).swapaxes(2, 3) / q.shape[3] ** 0.5
    bias = 0 if mask is None else mask.astype(float)
    capped = (lambda x: cap * numpy.tanh(x / cap)) if cap else lambda x: x
    scores = capped(scores + bias) if late else capped(scores) + bias
    weights = numpy.exp(scores - scores.max(3, keepdims=True).clip(-1e300))
    return (weights @ v / weights.sum(3, keepdims=True).clip(1e-300)).astype(q.dtype)

declared = attnfuzz.kernel(arrays="numpy", layout="BHSD", grouped=False, lse=False)

@declared
def right(q, k, v, attn_bias=None, softcap=0.0): return attend(q, k, v, attn_bias, softcap)

@declared
def as_in_flashinfer(q, k, v, logits_soft_cap=None): return attend(q, k, v, None, logits_soft_cap)

@declared
def as_in_sglang(q, k, v, logit_cap): return attend(q, k, v, None, logit_cap)

@declared
def ignores_it(q, k, v, softcap=0.0): return attend(q, k, v, None, 0)

@declared
def caps_the_mask(q, k, v, attn_bias=None, softcap=0.0): return attend(q, k, v, attn_bias, softcap, late=True)

@declared
def lacks_it(q, k, v): return attend(q, k, v, None, 0)
"""
SMALL = ["--only", "batch<=2 q_heads<=2 q_len<=40 kv_len<=100 head_dim<=32", "--no-corners"]
CAPS = "SELECT json_extract(case_line, '$.softcap') AS cap FROM results WHERE cap AND verdict = 'pass'"


@pytest.fixture(autouse=True)
def kernels(cli):
    cli.write("mine.py", KERNELS)


@pytest.mark.parametrize("kernel", ["cpu.split", "mine.py:right", "mine.py:as_in_flashinfer", "mine.py:as_in_sglang"])
def test_a_kernel_that_takes_it_gets_many_caps_and_passes(cli, kernel):
    assert cli.fuzz(kernel, *SMALL, runs=500)["findings"] == []
    caps = {row["cap"] for row in cli.sql(CAPS)}
    assert len(caps) > 10 and 0.5 <= min(caps) < 2 and 20 <= max(caps) <= 50


def test_a_kernel_that_lacks_it_gets_none_and_is_told(cli):
    run = cli.fuzz("mine.py:lacks_it", *SMALL, runs=200)
    assert cli.sql(CAPS) == [] and "no parameter named softcap" in run["text"]
    assert "it needs softcap=0" in cli("repro", '{"softcap": 30}', "-k", "mine.py:lacks_it", code=2).stdout


@pytest.mark.parametrize(("kernel", "needs_a_mask"), [("ignores_it", False), ("caps_the_mask", True)])
def test_a_fault_is_one_finding_that_needs_it(cli, kernel, needs_a_mask):
    cli.fuzz(f"mine.py:{kernel}", *SMALL, runs=600, code=1)
    findings = cli.sql("SELECT * FROM findings")
    assert 1 <= len(findings) <= 1 + needs_a_mask
    for finding in findings:
        assert "a soft cap" in finding["needs"] and ("mask" in finding["needs"]) == needs_a_mask
        assert json.loads(finding["case_line"])["softcap"] > 0
        cli("repro", finding["id"], code=1)


def test_assert_close_and_judge_take_it(cli):
    q, k, v = 3 * torch.randn(3, 1, 2, 9, 16, generator=torch.Generator().manual_seed(1))
    out = (5 * torch.tanh(q.double() @ k.double().mT / 4 / 5)).softmax(3) @ v.double()
    torch.testing.assert_close(attnfuzz.reference(q, k, v, softcap=5).answer, out)
    attnfuzz.assert_close(out.float(), q, k, v, logits_soft_cap=5.0)
    with pytest.raises(AssertionError, match="over-budget"):
        attnfuzz.assert_close(out.float(), q, k, v, softcap=5.01)
    with pytest.raises(ValueError, match="softcap is -1.0, outside its limits"):
        attnfuzz.assert_close(out.float(), q, k, v, softcap=-1)

    np.savez(cli.folder / "call.npz", q=q, k=k, v=v, out=out.float(), softcap=5.0)
    cli("judge", "call.npz")
    cli("judge", "call.npz", "--set", "softcap=0", code=1)
    cli("replay", "call.npz", "-k", "cpu.flash")
    assert [row["cap"] for row in cli.sql(CAPS)] == [5, 5]
