"""The budget of a row's length, which judges `randn` inputs, and the allowances that an error fits."""

import subprocess
import sys

import pytest
import torch
from conftest import ROOT, compile_plugin, numpy_kernel
from safetensors.torch import load_file, save_file

import attnfuzz

pytestmark = pytest.mark.filterwarnings("error")
NOISY = '{"dtype":"f32","q_len":2,"kv_len":8192,"head_dim":16}'


def inputs(keys, dtype=torch.float32, queries=16):
    generator = torch.Generator().manual_seed(1)
    return [torch.randn(1, 1, length, 64, generator=generator).to(dtype) for length in (queries, keys, keys)]


def exact(q, k, v, round_weights=lambda weights: weights):
    scores = q.double() @ k.double().mT / 8
    weights = (scores - scores.amax(-1, keepdim=True)).exp()
    return (round_weights(weights) @ v.double() / weights.sum(-1, keepdim=True)).to(q.dtype)


def failure(*arguments, **keywords):
    with pytest.raises(AssertionError) as caught:
        attnfuzz.assert_close(*arguments, **keywords)
    return str(caught.value)


FAULTS = {
    "last key": lambda q, k, v: exact(q, k[:, :, :-1], v[:, :, :-1]),
    "last 32 keys": lambda q, k, v: exact(q, k[:, :, :-32], v[:, :, :-32]),
    "gain": lambda q, k, v: (exact(q, k, v).double() * 1.03).to(q.dtype),
    "fp8 weights": lambda q, k, v: exact(q, k, v, lambda weights: weights.to(torch.float8_e4m3fn).double()),
    "zeros": lambda q, k, v: torch.zeros_like(q),
}


def tf32(x):
    return (x.float().view(torch.int32) & -(1 << 13)).view(torch.float32).double()


def test_a_gain_or_dropped_keys_fail_among_32768_keys():
    q, k, v = inputs(32768)
    out = exact(q, k, v)
    attnfuzz.assert_close(out, q, k, v)
    assert failure(out * 1.1, q, k, v) and failure(out * 1.02, q, k, v).startswith("FAIL inaccurate")
    assert "row budget" in failure(exact(q, k[:, :, :-64], v[:, :, :-64]), q, k, v)


@pytest.mark.slow
def test_most_small_faults_fail_on_normal_inputs():
    caught = 0
    for dtype in (torch.float16, torch.bfloat16):
        for keys in (512, 4096, 32768, 131072):
            q, k, v = inputs(keys, dtype)
            attnfuzz.assert_close(exact(q, k, v), q, k, v)
            for fault in FAULTS.values():
                try:
                    attnfuzz.assert_close(fault(q, k, v), q, k, v)
                except AssertionError:
                    caught += 1
    print(f"caught {caught} of 40")
    assert caught >= 30


@pytest.mark.parametrize(
    ("why", "spoil"),
    [
        ("a mean", lambda v: v + 1),
        ("signs that follow the last key's", lambda v: v[:, :, ::2].repeat_interleave(2, 2)),
        ("signs that follow the last channel's", lambda v: v[..., ::2].repeat_interleave(2, 3)),
        ("a loud channel", lambda v: v * torch.tensor([3.0] + [1.0] * 63)),
        ("zeros", lambda v: v * (v.abs() > 0.2)),
    ],
)
def test_only_noise_has_row_budgets(why, spoil):
    q, k, v = inputs(256)
    assert attnfuzz.reference(q, k, v).row_budget.isfinite().all()
    assert attnfuzz.reference(q, k, spoil(v)).row_budget.isinf().all(), why


def test_few_keys_and_low_sums_have_none():
    assert attnfuzz.reference(*inputs(63)).row_budget.isinf().all()
    assert attnfuzz.reference(*inputs(256), allow="low-sums").row_budget.isinf().all()


def mean_of_rounded_values(allow, lowest, seed):
    """A correct call whose weights are all alike, and whose V piles up on `lowest` and 127 times a scale."""
    generator = torch.Generator().manual_seed(seed)
    codes = (200 * torch.randn(1, 1, 8192, 64, generator=generator)).round().clamp(lowest, 127)
    scale = (1 + torch.rand(1, generator=generator)).item() / 128
    q, v = torch.zeros(1, 1, 1, 64), codes * scale
    if allow == "tf32":
        return (tf32(v).mean(2, keepdim=True).float(), q, v, v), {"allow": allow}
    out = v.half().double().mean(2, keepdim=True).half()  # Under `split`, each key is a part of its own.
    return (out, q.half(), codes.char(), codes.char()), {"allow": allow, "k_descale": 1, "v_descale": scale}


@pytest.mark.parametrize("allow", ["dequant", "split", "tf32"])
def test_roundings_of_v_that_do_not_cancel_are_no_fault(allow):
    for seed in range(10):
        arrays, options = mean_of_rounded_values(allow, -128, seed)
        attnfuzz.assert_close(*arrays, **options)
        assert attnfuzz.reference(*arrays[1:], **options).row_budget.isinf().all()
        assert attnfuzz.reference(*arrays[1:], **options | {"allow": ""}).row_budget.isfinite().all()


@pytest.mark.parametrize("allow", ["dequant", "split", "tf32"])
def test_a_symmetric_v_keeps_its_row_budget_when_it_is_rounded(allow):
    for seed in range(10):
        (out, *arrays), options = mean_of_rounded_values(allow, -127, seed)
        attnfuzz.assert_close(out, *arrays, **options)
        assert failure(out * 1.02, *arrays, **options).startswith("FAIL inaccurate")
    assert attnfuzz.reference(*inputs(32768), allow=allow).row_budget.isfinite().all()


def test_clipped_int8_codes_pass_in_both_oracles(cli):
    shape = '"dtype":"f16","q_heads":3,"q_len":1,"kv_len":2383,"head_dim":8'
    case = f'{{{shape},"kv_dtype":"i8","scales_per":"head","codes":"clipped","values":"uniform_wide","seed":32030}}'
    for oracle in ([], ["--oracle", "exact"]):
        assert cli.json("replay", case, "-k", "zoo.ok_dequant", *oracle)["kernels"][0]["passed"] == 1


def test_row_budgets_have_the_shape_of_the_rows():
    q, k, v = (torch.cat([x, 2 * x], 1) for x in inputs(128))
    heads_first = attnfuzz.reference(q, k, v).row_budget
    tokens_first = [x.transpose(1, 2) for x in (q, k, v)]
    assert torch.equal(attnfuzz.reference(*tokens_first, layout="BSHD").row_budget, heads_first.transpose(1, 2))
    packed = attnfuzz.reference(*(x[0] for x in tokens_first), cu_seqlens_q=[0, 16], cu_seqlens_k=[0, 128])
    assert torch.equal(packed.row_budget, heads_first[0].T)


def test_an_export_holds_the_budget_that_judge_applies(cli):
    cli("export", NOISY, "-o", "a.safetensors")
    arrays = load_file(cli.folder / "a.safetensors")
    direction = arrays["answer"] / arrays["answer"].norm(dim=-1, keepdim=True)
    for share, verdict in [(0.99, "pass"), (1.01, "inaccurate")]:
        out = arrays["answer"] + share * arrays["budget_row"][..., None] * direction
        save_file({**arrays, "out": out}, cli.folder / "b.safetensors")
        (result,) = cli.json("judge", "b.safetensors", code=int(share > 1))["results"]
        assert (result["verdict"], result["row_ratio"], result["ignored"]) == (verdict, pytest.approx(share), [])
        assert result["ratio"] == pytest.approx(((out - arrays["answer"]).abs() / arrays["budget"]).max().item())
    cli("judge", "b.safetensors", "--track-only")


def test_an_emitted_script_checks_rows(cli):
    cli.write("mine.py", numpy_kernel(after="out *= 1.01"))
    assert (
        cli.json("repro", NOISY, "-k", "mine.py:attend", "--emit", "python", "-o", "bug.py")["verdict"] == "inaccurate"
    )
    done = subprocess.run([sys.executable, "bug.py"], cwd=cli.folder, capture_output=True, text=True)
    assert done.returncode == 1 and "FAIL the row out[0, 0, " in done.stdout
    cli.write("mine.py", numpy_kernel())
    subprocess.run([sys.executable, "bug.py"], cwd=cli.folder, check=True)


def test_an_emitted_program_checks_rows(cli):
    source = (ROOT / "examples/plugin/naive.c").read_text()
    compile_plugin(cli.write("mine.c", source.replace("j < keys;", "j < keys && j < 8191;")), cli.folder / "mine.so")
    assert cli.json("repro", NOISY, "-k", "mine.so", "--emit", "cpp", "-o", "bug.cc")["verdict"] == "inaccurate"
    subprocess.run(["c++", "-std=c++17", "bug.cc", "-o", "bug", "-ldl", "-lz"], cwd=cli.folder, check=True)
    done = subprocess.run(["./bug"], cwd=cli.folder, capture_output=True, text=True)
    assert done.returncode == 1 and "FAIL the row of out[0,0," in done.stdout
    compile_plugin(cli.write("mine.c", source), cli.folder / "mine.so")
    subprocess.run(["./bug"], cwd=cli.folder, check=True)


def test_a_failure_of_rows_shrinks_to_one_of_an_element(cli):
    cli.write("mine.py", numpy_kernel(after="out *= 1.01"))
    (finding,) = cli.json("replay", NOISY, "-k", "mine.py:attend", code=1)["findings"]
    assert (finding["kind"], finding["case"]["kv_len"], finding["fits"]) == ("over-budget", 1, [])


def test_inputs_under_which_zeros_would_pass_fail():
    q, k, v = inputs(64)
    zeros = torch.zeros_like(q)
    assert failure(zeros, q, k, v, scale=1e9).startswith("FAIL undecided")
    assert failure(zeros, q, k * torch.nan, v).startswith("FAIL undecided")
    with pytest.warns(attnfuzz.UndecidedWarning):
        attnfuzz.assert_close(zeros, q, k, v, scale=1e9, undecided="warn")
    with pytest.warns(attnfuzz.UndecidedWarning):
        attnfuzz.assert_close(zeros, q, k, 0 * v)  # Here they are right.
    with pytest.raises(ValueError, match="undecided is"):
        attnfuzz.assert_close(zeros, q, k, v, undecided="ignore")


@pytest.mark.parametrize("keys", [16, 512, 2048])
def test_a_real_rounding_is_offered_its_allowance(keys):
    q, k, v = inputs(keys)
    out = (tf32((tf32(q) @ tf32(k).mT / 8).softmax(-1)) @ tf32(v)).float()
    assert 'passes with allow="tf32"' in failure(out, q, k, v)
    for loudness in (2, 6):
        q, k, v = inputs(keys, torch.bfloat16, queries=128)
        q, k = q * loudness, k * 2
        assert 'allow="low-scores"' in failure((q @ k.mT / 8).softmax(-1) @ v, q, k, v)


@pytest.mark.parametrize("keys", [32, 512, 32768])
@pytest.mark.parametrize(("dtype", "gain"), [(torch.float32, 1.5), (torch.float32, 1.02), (torch.bfloat16, 1.5)])
def test_a_gain_is_offered_no_allowance(keys, dtype, gain):
    q, k, v = inputs(keys, dtype)
    assert "allow=" not in failure(exact(q, k, v) * gain, q, k, v)


def test_an_error_far_below_a_rounding_is_not_put_down_to_it():
    q, k, v = inputs(1)
    assert "allow=" not in failure(exact(q, k, v) * (1 + 4e-6), q, k, v)


@pytest.mark.parametrize(
    ("fault", "case", "fits"),
    [
        ("out *= 1.5 if keys > 4096 else 1", '{"kv_len":5000,"head_dim":64}', []),
        ("out *= 1.005", '{"kv_len":5,"head_dim":4}', []),
        ("out = (out.astype('f4').view('i4') & -8192).view('f4')", '{"kv_len":5,"head_dim":4}', ["tf32"]),
    ],
)
def test_a_finding_fits_an_allowance_only_at_its_size(cli, fault, case, fits):
    cli.write("mine.py", numpy_kernel(after=fault))
    (finding,) = cli.json("replay", case, "-k", "mine.py:attend", "--only", "dtype=f32", code=1)["findings"]
    assert finding["fits"] == fits


def test_a_weight_that_pytorch_rounds_up_twice_among_the_subnormals_is_no_fault(cli):
    shape = '"q_heads":5,"q_len":12,"kv_len":4,"head_dim":6'
    case = f'{{{shape},"scores":"uniform_wide","seed":5842,"value_gain":30,"values":"one_hot"}}'
    assert cli.json("replay", case, "-k", "torch.math")["kernels"][0]["passed"] == 1
