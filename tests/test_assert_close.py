"""attnfuzz.assert_close and attnfuzz.reference, in the words of PyTorch and of flash_attn."""

import json
import subprocess
import warnings

import numpy as np
import pytest
import torch
from conftest import ROOT, environment_python
from safetensors import safe_open
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention as sdpa

import attnfuzz

RECORDINGS = ROOT / "tests/fixtures/recordings"
pytestmark = pytest.mark.filterwarnings("error")


def tensors(*shapes, dtype=torch.float16):
    generator = torch.Generator().manual_seed(1)
    return [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]


def exact(q, k, v, **keywords):
    if "attn_mask" in keywords and keywords["attn_mask"].is_floating_point():
        keywords["attn_mask"] = keywords["attn_mask"].double()
    return sdpa(q.double(), k.double(), v.double(), **keywords)


def flash(q, k, v, left=10**6, right=10**6, scale=None):
    """One sequence [S, H, D] as flash_attn defines it, with its LSE [H, S]."""
    distance = torch.arange(len(k)) - torch.arange(len(q))[:, None] - (len(k) - len(q))
    k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q.double(), k) * (scale or q.shape[-1] ** -0.5)
    scores = scores.masked_fill((distance < -left) | (distance > right), -torch.inf)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), v), scores.logsumexp(-1)


def agrees(answer, q, k, v, lse=None, **keywords):
    """Both functions take the call as meant: the answer is the reference, passes, and fails once it is moved."""
    reference = attnfuzz.reference(q, k, v, **keywords)
    torch.testing.assert_close(reference.answer, answer, rtol=1e-6, atol=1e-7)
    assert reference.budget.shape == answer.shape and 0 < reference.budget.max() < 0.1
    if lse is not None:
        torch.testing.assert_close(reference.lse, lse, rtol=1e-6, atol=1e-7)
        assert reference.lse_budget.shape == lse.shape
    attnfuzz.assert_close(answer.to(q.dtype), q, k, v, lse=None if lse is None else lse.float(), **keywords)
    moved = answer.clone(memory_format=torch.contiguous_format)
    moved.view(-1)[-1] += 1.5 * reference.budget.reshape(-1)[-1]
    with pytest.raises(AssertionError, match=r"FAIL over-budget, 1\.\d+x\n  case .*\n  worst   out\["):
        attnfuzz.assert_close(moved, q, k, v, **keywords)


SHAPES = [(2, 4, 5, 16), (2, 4, 9, 16), (2, 4, 9, 8)]
TORCH_CALLS = {
    "plain": (SHAPES, {}),
    "causal": (SHAPES, {"is_causal": True, "scale": 0.5, "dropout_p": 0.0}),
    "bool mask": (SHAPES, {"attn_mask": (torch.arange(9) % 3 != 1).reshape(1, 9)}),
    "additive mask": (SHAPES, {"attn_mask": tensors((2, 1, 5, 9), dtype=torch.float32)[0]}),
    "grouped": ([(2, 4, 5, 16), (2, 2, 9, 16), (2, 2, 9, 16)], {"enable_gqa": True}),
    "K and V grouped apart": ([(2, 6, 5, 16), (2, 2, 9, 16), (2, 3, 9, 16)], {"enable_gqa": True}),
    "two axes": ([(5, 16), (9, 16), (9, 16)], {}),
    "three axes": ([(3, 5, 16), (3, 9, 16), (3, 9, 16)], {"attn_mask": tensors((3, 5, 9))[0]}),
    "five axes": ([(2, 3, 2, 5, 8), (2, 1, 2, 9, 8), (2, 1, 2, 9, 8)], {"attn_mask": tensors((3, 1, 5, 9))[0]}),
    "broadcast": ([(2, 1, 5, 16), (1, 4, 9, 16), (1, 4, 9, 16)], {}),
}


@pytest.mark.parametrize("name", TORCH_CALLS)
def test_the_keywords_of_pytorch(name):
    shapes, keywords = TORCH_CALLS[name]
    q, k, v = tensors(*shapes)
    agrees(exact(q, k, v, **keywords), q, k, v, **keywords)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_the_real_kernel_passes_on_strided_tensors_that_need_gradients(dtype):
    q, k, v = (x.transpose(1, 2).requires_grad_() for x in tensors(*[(2, 70, 3, 32)] * 3, dtype=dtype))
    attnfuzz.assert_close(sdpa(q, k, v, is_causal=True), q, k, v, is_causal=True)
    with pytest.raises(AssertionError):
        attnfuzz.assert_close(sdpa(q, k, v), q, k, v, is_causal=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_under_autocast_the_inputs_are_what_the_kernel_got(dtype):
    q, k, v = tensors(*[(1, 2, 200, 16)] * 3, dtype=dtype)
    alibi = torch.arange(200.0).expand(200, 200) * 0.7071
    unrounded = exact(q, k, v, attn_mask=alibi).to(dtype)  # As from a kernel that autocast does not know.
    with torch.autocast("cpu", torch.bfloat16):
        out = sdpa(q, k, v, alibi)
        attnfuzz.assert_close(out, q, k, v, alibi)
        attnfuzz.assert_close(unrounded, q, k, v, alibi)
        answer, _, budget = attnfuzz.reference(q, k, v, alibi)
        with pytest.raises(AssertionError, match="FAIL over-budget"):
            attnfuzz.assert_close(sdpa(q, k, v, alibi, scale=0.3), q, k, v, alibi)
    assert ((out - answer).abs() <= budget).all()
    with pytest.raises(AssertionError, match="rounded to bf16: under autocast, assert inside the block"):
        attnfuzz.assert_close(out, q, k, v, alibi)


@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
def test_a_nested_tensor_is_named(layout):
    warnings.filterwarnings("ignore", "The PyTorch API of nested tensors")
    q = torch.nested.nested_tensor(tensors((5, 2, 8), (3, 2, 8)), layout=layout).transpose(1, 2)
    with pytest.raises(TypeError, match="is a nested tensor: .* cu_seqlens_q"):
        attnfuzz.assert_close(q, q, q, q)


def test_a_causal_bias_stands_for_its_rule():
    q, k, v = tensors(*SHAPES)
    agrees(exact(q, k, v, attn_mask=torch.ones(5, 9).tril(4) > 0), q, k, v, attn_mask=causal_lower_right(5, 9))


def test_the_keywords_of_flash_attn():
    q, k, v = tensors((2, 5, 4, 16), (2, 9, 2, 16), (2, 9, 2, 16), dtype=torch.bfloat16)

    def batch(lengths=(9, 9), **rule):
        parts = [flash(q[b], k[b, :n], v[b, :n], **rule) for b, n in enumerate(lengths)]
        return torch.stack([out for out, _ in parts]), q, k, v, torch.stack([lse for _, lse in parts])

    agrees(*batch(right=0, scale=0.5), causal=True, softmax_scale=0.5, deterministic=False, softcap=0.0)
    agrees(*batch(left=2, right=1), window_size=(2, 1))
    agrees(*batch((6, 8), right=0), causal=True, cache_seqlens=torch.tensor([6, 8], dtype=torch.int32))
    agrees(*batch((7, 7)), cache_seqlens=7)
    out, _, _, _, lse = batch((6, 8), right=0)
    table = torch.tensor([[5, 4, 3], [2, 1, 0]])
    pages = [x.reshape(6, 3, 2, 16).flip(0) for x in (k, v)]
    agrees(out, q, *pages, lse, causal=True, cache_seqlens=torch.tensor([6, 8]), block_table=table)
    merged = [x.flatten(2) for x in (batch()[0], q, k, v)]
    agrees(*merged, layout="BSH", num_heads=4)


def test_packed_sequences():
    q, k, v = tensors((7, 2, 16), (12, 2, 16), (12, 2, 16))
    parts = [flash(q[:3], k[:4], v[:4], right=0), flash(q[3:], k[4:], v[4:], right=0)]
    out, lse = torch.cat([out for out, _ in parts]), torch.cat([lse for _, lse in parts], 1)
    starts = {"cu_seqlens_q": torch.tensor([0, 3, 7]), "cu_seqlens_k": torch.tensor([0, 4, 12])}
    agrees(out, q, k, v, lse, causal=True, max_seqlen_q=4, max_seqlen_k=8, **starts)


def test_numpy_arrays_give_numpy_results():
    q, k, v = tensors(*SHAPES)
    arrays = [np.asfortranarray(x.numpy()).astype(">f2") for x in (q, k, v)]
    answer, lse, budget = attnfuzz.reference(*arrays)
    assert isinstance(answer, np.ndarray) and lse.shape == (2, 4, 5) and budget.shape == answer.shape
    attnfuzz.assert_close((sdpa(q, k, v).numpy(), lse.astype(np.float32)), *arrays)
    with pytest.raises(AssertionError, match=r"worst   lse\["):
        attnfuzz.assert_close((answer, lse / np.log(2)), *arrays)


@pytest.mark.slow
def test_jax_arrays(tmp_path):
    script = """
import attnfuzz, jax
q, k, v = jax.random.normal(jax.random.key(0), (3, 2, 33, 4, 16), "bfloat16")
out = jax.nn.dot_product_attention(q, k, v, is_causal=True)
attnfuzz.assert_close(out, q, k, v, is_causal=True, layout="BSHD")
print("passed")
attnfuzz.assert_close(out, q, k, v, layout="BSHD")
"""
    done = subprocess.run(
        [environment_python("jax-onnx"), "-c", script], cwd=ROOT / "python", capture_output=True, text=True
    )
    assert done.stdout == "passed\n" and "AssertionError: FAIL over-budget" in done.stderr


def test_a_failure_says_what_would_pass():
    q, k, v = tensors(*SHAPES)
    with pytest.raises(AssertionError, match='^mine\nFAIL(.*\n)+  fits    passes with causal="top_left"'):
        attnfuzz.assert_close(sdpa(q, k, v, is_causal=True), q, k, v, causal="bottom_right", msg="mine")
    q, k, v = tensors(*[(1, 40, 40, 64)] * 3)
    with pytest.raises(AssertionError, match='passes with layout="BSHD"'):
        attnfuzz.assert_close(sdpa(*(x.transpose(1, 2) for x in (q, k, v))).transpose(1, 2), q, k, v)
    q, k = q * 6, k * 6
    rounded = ((q @ k.mT / 8).float().softmax(-1) @ v.float()).half()
    with pytest.raises(AssertionError, match='passes with .*allow="low-scores"'):
        attnfuzz.assert_close(rounded, q, k, v)
    attnfuzz.assert_close(rounded, q, k, v, allow="low-scores")


def test_an_output_that_is_right_only_in_another_layout_fails():
    for shapes in (SHAPES, [(2, 4, 9, 16)] * 3, [(2, 4, 4, 16)] * 3):
        q, k, v = tensors(*shapes)
        with pytest.raises(AssertionError, match='passes with layout="BHSD"'):
            attnfuzz.assert_close(sdpa(q, k, v), q, k, v, causal=False)
        with pytest.raises(AssertionError, match="out is right in layout BSHD, but q, k and v are BHSD"):
            attnfuzz.assert_close(sdpa(q, k, v).transpose(1, 2), q, k, v)
        with pytest.raises(AssertionError, match='passes with layout="BSHD"'):
            attnfuzz.assert_close(*(x.transpose(1, 2) for x in (sdpa(q, k, v), q, k, v)))
    with pytest.raises(AssertionError):
        attnfuzz.assert_close(sdpa(q, k, v), q, k, v, causal=False, layout="BSHD")


def test_inputs_that_decide_nothing_warn():
    q, k, v = tensors(*SHAPES)
    with pytest.warns(attnfuzz.UndecidedWarning, match="prove nothing"):
        attnfuzz.assert_close(sdpa(q, k, v * 0), q, k, v * 0)


def test_an_empty_row_follows_its_rule():
    q, k, v = tensors(*SHAPES)
    mask = (torch.arange(5) > 0)[:, None].expand(5, 9)
    out = exact(q, k, v).masked_fill(~mask[:, :1], torch.nan)
    with pytest.raises(AssertionError, match="FAIL empty-row(.*\n)+  hint .*empty_rows="):
        attnfuzz.assert_close(out, q, k, v, mask)
    attnfuzz.assert_close(out, q, k, v, mask, empty_rows="nan")


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"atol": 1e-2}, TypeError, "leave out atol"),
        ({"is_casual": True}, TypeError, "did you mean 'is_causal'"),
        ({"dropout_p": 0.1}, ValueError, "dropout_p"),
        ({"rotary_cos": torch.ones(4)}, ValueError, "rotary_cos"),
        ({"scale": 1, "softmax_scale": 1}, TypeError, "give one"),
        ({"is_causal": True, "causal": True}, ValueError, "both"),
        ({"window_size": 3, "layout": "BHSD"}, TypeError, "left, right"),
        ({"allow": "prescal"}, ValueError, "did you mean 'prescale'"),
        ({"attn_mask": torch.ones(5, 9, dtype=torch.int64)}, ValueError, "^attnfuzz: mask holds integers"),
        ({"k": torch.zeros(2, 4, 9, 16)}, ValueError, "k is f32, but q is f16"),
        ({"q": torch.zeros(2, 4, 5, 16).double()}, ValueError, "q is f64, .*: pass what the kernel got"),
        ({"k": torch.zeros(2, 4, 9, 16, device="meta")}, TypeError, "k is a meta tensor"),
        ({"k": None}, TypeError, "k is NoneType"),
        ({"out": torch.zeros(2, 5, 4, 8).half()}, AssertionError, r"shape \[2, 5, 4, 8\], but should have"),
        ({"out": torch.zeros(2, 4, 5, 8).bfloat16()}, AssertionError, "out is bf16, but should be f16"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    q, k, v = tensors(*SHAPES)
    with pytest.raises(error, match=message):
        attnfuzz.assert_close(**{"out": sdpa(q, k, v), "q": q, "k": k, "v": v, **change})


def verdict_of(file):
    with safe_open(file, "pt") as recording:
        arrays, metadata = {name: recording.get_tensor(name) for name in recording.keys()}, recording.metadata()  # noqa: SIM118
    keywords = {name: metadata[name] for name in ("layout", "causal", "scale") if name in metadata}
    try:
        attnfuzz.assert_close(**arrays, **keywords)
    except attnfuzz.UndecidedWarning:
        return "undecided"
    except AssertionError as error:
        return str(error).split()[1].rstrip(",")
    return "pass"


def test_recordings_from_a_gpu_get_their_verdicts_and_leave_no_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    expected = json.loads((RECORDINGS / "expected.json").read_text())
    verdicts = {file.stem: verdict_of(file) for file in RECORDINGS.glob("*.safetensors")}
    assert verdicts == {name: entry["verdict"] for name, entry in expected.items()}
    assert list(tmp_path.iterdir()) == []
