"""Quantized K and V, from a function's names to the verdict, the database, recordings and reproducers."""

import json
import shutil

import numpy as np
import pytest
import torch
from conftest import ROOT, environment_python, numpy_kernel
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from test_emit import CPU_PLUGIN, ZOO, assert_fails, assert_passes, compile_program, emit, execute, run_script

import attnfuzz

KERNELS = f"{ROOT}/tests/kernels/quantized.py"
SMALL = ["--only", "batch<=3 q_heads<=4 q_len<=40 kv_len<=100 head_dim<=64 v_dim<=64", "--no-corners"]
ENCODINGS = ("e4m3", "e5m2", "i8", "q8_0", "q4_0", "nvfp4", "mxfp4")
SIZES = {"dtype": "f16", "batch": 2, "q_heads": 4, "kv_heads": 2, "q_len": 3, "kv_len": 40, "head_dim": 32}
PERS = "tensor head token"


@pytest.mark.parametrize(
    ("function", "encodings", "pers"),
    [
        ("broadcasting", "same e4m3 e5m2 i8", PERS),
        ("numbers", "same e4m3", "tensor"),
        pytest.param("like_flash_attn_3", "e4m3", "head", marks=pytest.mark.slow),
        ("fp8_queries", "same e4m3 e5m2 i8", "head"),
        ("first_scale", "e4m3", "tensor"),
        ("paged_int8", "i8", "token"),
        ("mxfp4", "mxfp4", "block"),
        ("nvfp4", "nvfp4", "block"),
        ("ggml_blocks", "q8_0 q4_0", "block"),
        ("appending", "e4m3", "tensor"),
        ("appending_int8", "i8", "token"),
        ("appending_blocks", "q8_0 q4_0 nvfp4 mxfp4", "block"),
    ],
)
def test_a_function_gets_the_codes_that_it_takes_and_passes(cli, function, encodings, pers):
    run = cli.fuzz(f"{KERNELS}:{function}", *SMALL, runs=200)
    passed = cli.sql("SELECT kv_dtype, scales_per FROM results WHERE verdict = 'pass'")
    assert run["findings"] == [] and len(passed) > 120
    assert {row["kv_dtype"] for row in passed} == set(encodings.split())
    assert {row["scales_per"] for row in passed} - {None} == set(pers.split())


@pytest.mark.parametrize(
    ("function", "kind", "needs"),
    [
        ("wrong_sequence", "over-budget", "batch"),
        ("ignores_value_scale", "over-budget", ""),
        ("overflows_on_codes", "nonfinite", "kv_dtype"),
        ("swapped_nibbles", "over-budget", ""),
        ("clamps_at_240", "memory", ""),
    ],
)
def test_the_probe_excuses_no_fault_of_scales_or_codes(cli, function, kind, needs):
    findings = cli.fuzz(f"{KERNELS}:{function}", *SMALL, runs=60, code=1)["findings"]
    assert all(finding["kind"] == kind and needs in finding["needs"] for finding in findings)


def test_a_function_that_rounds_the_values_is_told_so(cli):
    kernel = f"{KERNELS}:rounds_to_its_type"
    (finding,) = cli.fuzz(kernel, *SMALL, runs=100, code=1)["findings"]
    assert "dequant" in finding["fits"]
    assert cli.fuzz(kernel, *SMALL, "--allow", "dequant", runs=200)["findings"] == []


def test_a_fault_that_needs_no_codes_is_shrunk_to_none(cli):
    witness = ZOO["lone_key_dropped"]["witness"] | {"kv_dtype": "e4m3", "scales_per": "token"}
    (finding,) = cli.json("replay", json.dumps(witness), "-k", "zoo.lone_key_dropped", code=1)["findings"]
    assert "kv_dtype" not in finding["case"]


def test_the_suite_passes_and_logs_what_each_encoding_costs(cli):
    kernels = cli.json("replay", "quantized", "-k", "cpu.flash", "-k", "cpu.split")["kernels"]
    assert [entry["verdicts"] for entry in kernels] == [{"pass": 121}] * 2
    query = """SELECT kv_dtype, avg(quantization_error) AS cost FROM results
               WHERE q_len = 160 AND scales_per IN ('tensor', 'block') GROUP BY 1 ORDER BY 2"""
    assert [row["kv_dtype"] for row in cli.sql(query)][:4] == ["q8_0", "i8", "e4m3", "e5m2"]


def test_the_cost_is_the_distance_between_the_exact_answers(cli):
    case = {"q_len": 8, "kv_len": 50, "head_dim": 32}
    cli("replay", json.dumps(case), "-k", "cpu.flash", "--kv-dtype", "same,q4_0")
    plain, coded = cli.sql("SELECT case_line, quantization_error FROM results ORDER BY kv_dtype DESC")
    for name, row in [("plain", plain), ("coded", coded)]:
        cli("export", row["case_line"], "-o", f"{name}.safetensors")
    exact, quantized = (load_file(cli.folder / f"{name}.safetensors")["answer"] for name in ("plain", "coded"))
    assert plain["quantization_error"] is None
    assert coded["quantization_error"] == pytest.approx(((quantized - exact).norm() / exact.norm()).item())


def test_bench_times_codes_and_drift_pairs_them(cli):
    case = json.dumps(SIZES | {"form": "cache"})
    run = cli.json("bench", case, "-k", "cpu.flash", "--kv-dtype", ",".join(ENCODINGS), "--repetitions", 10)
    assert len(run["timings"]) == 7 and run["failed"] == []
    for commit in ("old", "new"):
        cli("replay", "quantized", "-k", "cpu.flash", "--only", "q_len<100 head_dim<=64", "--commit", commit)
    assert cli.json("drift", "old", "new")["changes"] == []


@pytest.fixture
def call():
    """q, k and v, the scales, and the output by PyTorch in f64."""
    generator = torch.Generator().manual_seed(1)
    q = torch.randn(2, 4, 9, 32, generator=generator).half()
    k, v = (100 * torch.randn(2, 2, 40, 32, generator=generator).clamp(-4, 4) for _ in "kv")
    k, v = k.to(torch.float8_e4m3fn), v.to(torch.float8_e4m3fn)
    scales = {f"{x}_descale": (1 + torch.rand(2, 2, generator=generator)) / 150 for x in "kv"}
    wide = (x.double() * scale[..., None, None] for x, scale in zip((k, v), scales.values()))
    return (q, k, v), scales, torch.nn.functional.scaled_dot_product_attention(q.double(), *wide, enable_gqa=True)


def test_assert_close_and_reference_take_codes(call):
    inputs, scales, out = call
    torch.testing.assert_close(attnfuzz.reference(*inputs, **scales).answer, out)
    attnfuzz.assert_close(out.half(), *inputs, k_scale=scales["k_descale"], v_scale=scales["v_descale"])
    with pytest.raises(AssertionError, match="over-budget"):
        attnfuzz.assert_close((1.01 * out).half(), *inputs, **scales)


def test_an_fp8_query_is_judged_in_the_type_of_the_output(call):
    (q, k, v), scales, _ = call
    inputs, scales = (q.to(torch.float8_e4m3fn), k, v), {**scales, "q_descale": 0.7}
    coarse, fine = (attnfuzz.reference(*inputs, **scales, out_dtype=dtype) for dtype in (None, torch.float16))
    assert (coarse.budget > 4 * fine.budget).all()
    attnfuzz.assert_close(fine.answer.bfloat16(), *inputs, **scales)
    with pytest.raises(AssertionError, match="over-budget"):
        attnfuzz.assert_close((1.01 * fine.answer).half(), *inputs, **scales)


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"k_descale": None}, "k is e4m3, but its scale k_descale is missing"),
        ({"v_descale": torch.ones(2, 3)}, r"v_descale has shape \[2, 3\], but should be \[1\], \[B, Hkv\]"),
        ({"v_descale": float("inf")}, "v_descale holds inf"),
        ({"q_descale": 0.5}, "q holds no codes"),
        ({"kv_dtype": "e5m2"}, "k is e4m3, but kv_dtype needs e5m2"),
        ({"kv_dtype": "fp7"}, "kv_dtype"),
    ],
)
def test_bad_input_is_refused_by_name(call, changed, message):
    inputs, scales, _ = call
    with pytest.raises(ValueError, match=message):
        attnfuzz.reference(*inputs, **scales | changed)


def test_a_head_size_that_does_not_fill_its_blocks_is_refused(cli):
    for arguments in (['{"head_dim":48,"kv_dtype":"q8_0"}'], ['{"head_dim":48}', "--kv-dtype", "q8_0"]):
        assert "head_dim 48 does not fill" in cli.error("replay", *arguments, "-k", "cpu.flash")
    q, k = np.zeros((1, 1, 1, 48), "f4"), np.zeros((1, 1, 1, 24), "u1")
    with pytest.raises(ValueError, match="do not fill the blocks of kv_dtype mxfp4"):
        attnfuzz.reference(q, k, k, kv_dtype="mxfp4", k_scale=k[..., :1], v_scale=k[..., :1])
    with pytest.raises(ValueError, match="bare bytes"):
        attnfuzz.reference(q, k, k)


def test_a_recording_keeps_its_codes_through_judge_replay_and_shrinking(cli, call):
    inputs, scales, out = call
    save_file({**dict(zip("qkv", inputs)), **scales, "out": out.half()}, cli.folder / "call.safetensors")
    cli("judge", "call.safetensors")
    cli("replay", "call.safetensors", "-k", "cpu.split")
    cli("export", "call.safetensors", "-o", "again/", "--format", "npy")
    np.testing.assert_allclose(np.load(cli.folder / "again/answer.npy"), out, atol=1e-12)
    (finding,) = cli.json("replay", "call.safetensors", "-k", "zoo.value_scale_of_first_head", code=1)["findings"]
    cli("repro", finding["id"], code=1)


@pytest.mark.parametrize("kind", ["safetensors", "npy"])
def test_every_encoding_in_every_form_comes_back_from_a_file(cli, kind):
    forms = [{"form": form} for form in ("dense", "padded", "packed", "paged", "sparse")]
    forms += [{"form": "decode", "q_len": 1}, {"layout": "BSH"}, {"layout": "BSHD", "v_in_k": "yes"}]
    codings = [{"kv_dtype": name, "scales_per": "token"} for name in ENCODINGS[:3]]
    codings += [{"kv_dtype": name} for name in ENCODINGS] + [
        {"kv_dtype": "i8", "q_dtype": "e4m3", "scales_per": "head"}
    ]
    cli.write("cases.jsonl", "\n".join(json.dumps(SIZES | form | coding) for form in forms for coding in codings))
    for file in cli.json("export", "cases.jsonl", "-o", "all/", "--format", kind)["files"]:
        path = cli.folder / file["file"]
        if kind == "npy":
            shutil.copy(path / "answer.npy", path / "out.npy")
        else:
            with safe_open(path, "pt") as opened:
                arrays, metadata = load_file(path), opened.metadata()
            save_file({**arrays, "out": arrays["answer"].clone()}, path, metadata)
    results = cli.json("judge", "all")["results"]
    assert [result["verdict"] for result in results] == ["pass"] * len(forms) * len(codings)
    assert len(cli.sql("SELECT DISTINCT kv_dtype, scales_per FROM results")) == len(codings)


def test_a_recorded_append_is_checked_code_by_code(cli, call):
    (q, k, v), _, _ = call
    new = {"k": k[:, :, -9:].half() * 0.3, "v": v[:, :, -9:].half() * 0.3}
    out = attnfuzz.reference(q, k, v, k_scale=0.3, v_scale=0.3).answer
    before = {
        f"{name}_cache": x.view(torch.uint8).index_fill(2, torch.arange(31, 40), 0) for name, x in zip("kv", (k, v))
    }

    def judge(index, code):
        after = {"k_cache_after": k.view(torch.uint8).clone(), "v_cache_after": v.view(torch.uint8).clone()}
        after["v_cache_after"][index] ^= 1
        metadata = {"kv_dtype": "e4m3", "k_scale": "0.3", "v_scale": "0.3", "start_pos": "31"}
        save_file({"q": q, "out": out, **new, **before, **after}, cli.folder / "call.safetensors", metadata)
        return cli("judge", "call.safetensors", code=code).stdout

    judge(slice(0), code=0)
    assert "v_cache[1,0,35,7] is wrong after the append" in judge((1, 0, 35, 7), code=1)
    assert "memory" in judge((1, 0, 3, 7), code=1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("right", "wrong", "fields", "verdict"),
    [
        ("mxfp4", "swapped_nibbles", {"kv_dtype": "mxfp4"}, "over-budget"),
        ("appending", "clamps_at_240", {"kv_dtype": "e4m3", "form": "cache", "codes": "clipped"}, "memory"),
    ],
)
def test_a_script_fails_until_the_function_is_fixed(cli, right, wrong, fields, verdict):
    source = f"import sys\nsys.path.append({str(ROOT / 'tests/kernels')!r})\nfrom quantized import {{}} as attend\n"
    cli.write("mine.py", source.format(wrong))
    assert emit(cli, SIZES | {"kv_heads": 4} | fields, "mine.py:attend", "python") == verdict
    assert_fails(run_script(cli), verdict)
    cli.write("mine.py", source.format(right))
    assert_passes(run_script(cli))


@pytest.mark.parametrize(
    "coding",
    [
        {"kv_dtype": "nvfp4"},
        *(pytest.param({"kv_dtype": name}, marks=pytest.mark.slow) for name in ENCODINGS if name != "nvfp4"),
        pytest.param({"kv_dtype": "i8", "scales_per": "token", "v_in_k": "yes"}, marks=pytest.mark.slow),
        pytest.param({"kv_dtype": "e5m2", "scales_per": "head", "q_dtype": "e4m3"}, marks=pytest.mark.slow),
    ],
    ids=lambda coding: "-".join(coding.values()),
)
def test_a_program_checks_an_append(cli, coding):
    assert emit(cli, SIZES | {"form": "cache"} | coding, "zoo.append_truncates", "cpp") == "memory"
    compile_program(cli)
    assert_fails(execute("./repro", folder=cli.folder), "memory")
    assert_passes(execute("./repro", CPU_PLUGIN, "flash", folder=cli.folder))


@pytest.mark.slow
@pytest.mark.parametrize("kv_dtype", ["i8", *ENCODINGS[3:]])
def test_a_script_accepts_the_scales_that_a_function_chose(cli, kv_dtype):
    function, fields = ("appending_int8", {"scales_per": "token"}) if kv_dtype == "i8" else ("appending_blocks", {})
    case = SIZES | {"form": "cache", "kv_heads": 4, "kv_dtype": kv_dtype} | fields
    assert emit(cli, case, f"{KERNELS}:{function}", "python") == "pass"
    assert_passes(run_script(cli))


@pytest.mark.slow
def test_a_numpy_function_gets_the_types_of_ml_dtypes(cli):
    decode = "k, v = (x.astype('f8') * scale for x, scale in ((k, k_scale), (v, v_scale)))"
    cli.write("mine.py", numpy_kernel(before=decode, parameters="k_scale=1.0, v_scale=1.0"))
    python = environment_python("jax-onnx")
    assert cli.fuzz("mine.py:attend", *SMALL, "--python", python, runs=300)["findings"] == []
    passed = cli.sql("SELECT DISTINCT kv_dtype FROM results WHERE verdict = 'pass'")
    assert {row["kv_dtype"] for row in passed} == {"same", "e4m3", "e5m2", "i8"}
    assert emit(cli, {"kv_len": 5, "head_dim": 8, "kv_dtype": "e4m3"}, "mine.py:attend", "python", "--python", python)
    assert_passes(run_script(cli, python))


def test_the_error_of_quantization_takes_each_sequence_with_its_own_keys(cli):
    lengths = {"form": "padded", "batch": 2, "q_heads": 8, "q_len": 64, "q_lens": [1, 64], "kv_len": 64}
    cli("repro", json.dumps({**lengths, "dtype": "f16", "head_dim": 16, "kv_dtype": "int8"}), "-k", "cpu.flash")
    assert 0 < cli.sql("SELECT quantization_error AS error FROM results")[0]["error"] < 0.05
