"""The adapters for CUDA libraries, and the Triton example: against stand-ins, and on a GPU where there is one."""

import ast
import importlib.util
import json
import re
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
from conftest import ROOT, environment_python
from test_python_cuda import KERNELS, STAND_INS, need_cuda_build, replay, torch, use_stand_ins

import attnfuzz
from attnfuzz.adapters import pytorch

EXAMPLE = f"{ROOT}/examples/triton_attention.py:attend"
BASE = {"dtype": "f16", "batch": 2, "q_heads": 4, "kv_heads": 2, "q_len": 7, "kv_len": 300, "head_dim": 64}
RAGGED = {"q_lens": [7, 3], "kv_lens": [256, 300]}
OPTIONS = [
    {},
    {"causal": "bottom_right", "scores": "needle_diagonal", "values": "one_hot", "scale": 0.3},
    {"window_left": 5, "dtype": "bf16"},
    {"softcap": 2.5},
    {"causal": "bottom_right", "alibi": "usual"},
]
LATENT = {"kv_heads": 1, "head_dim": 576, "v_dim": 512, "v_in_k": "yes"}
FP8 = {"kv_dtype": "e4m3", "q_dtype": "e4m3", "scales_per": "head", "codes": "varied"}
TREE = {"mask": "bool", "mask_pattern": "tree", "mask_broadcast": "h"}
BACKWARD = {"backward": "yes", "causal": "bottom_right", "scores": "needle_pairs", "dout_strides": "transposed"}
DENSE = [{}]
PACKED = [{"form": "packed", **RAGGED}]
PAGED = [{"form": "paged", "page_size": 256, "page_order": "shuffled", **RAGGED}]
CACHES = [
    {"form": "decode", "q_len": 1, "kv_lens": [9, 300], "capacity": 320},
    {"form": "cache", "kv_lens": [9, 300], "capacity": 320},
    {**PAGED[0], "q_lens": [7, 7]},
]
FORMS = {
    "flash_attn.dense": DENSE,
    "flash_attn.packed": PACKED + PAGED,
    "flash_attn.cache": CACHES,
    "flashinfer.dense": [*DENSE, {"mask": "bool", "mask_pattern": "random", "mask_broadcast": "h"}],
    "flashinfer.packed": PACKED,
    "flashinfer.paged": [*PAGED, {**PAGED[0], "page_size": 1}, {**PAGED[0], "page_size": 16}],
}
# Beside each form with each of OPTIONS.
SERVING = {
    "flash_attn.dense": [{"alibi": "per_sequence", "softcap": 2.5}, BACKWARD],
    "flash_attn.packed": [PACKED[0] | BACKWARD],
    "flashinfer.packed": [PACKED[0] | TREE],
    "flashinfer.paged": [PAGED[0] | TREE, PAGED[0] | {"sinks": "near", "causal": "bottom_right", "window_left": 9}]
    + [PAGED[0] | {"kv_dtype": kv_dtype} for kv_dtype in ("e4m3", "e5m2")],
    "flash_attn3.fp8": [FP8 | options | {"dtype": "bf16"} for options in (*OPTIONS[:4], {"chunk": 64})],
    "flashinfer.latent": [PAGED[0] | LATENT, PAGED[0] | LATENT | {"causal": "bottom_right", "scale": 0.1}],
    "flash_mla.decode": [
        CACHES[2] | LATENT | {"page_size": 64, "causal": causal} for causal in ("none", "bottom_right")
    ],
    "flash_mla.sparse": [
        LATENT | {"dtype": "bf16", "q_heads": 64, "indices": "mixed", "top_k": 128, "sinks": sinks}
        for sinks in ("none", "near")
    ],
}

# Calls like those on which PyTorch 2.11 went wrong on an H100. The adapters' domains must hold them.
SQUARE = {"dtype": "f16", "q_heads": 2, "q_len": 24, "kv_len": 24, "head_dim": 32}
SHARED = {"dtype": "bf16", "q_heads": 4, "kv_shared": "heads"}
FAULTS = {
    "flash": [{**SQUARE, "causal": "top_left", "scale": scale} for scale in (0, -1)],
    "efficient": [
        {**SHARED, "q_len": 33, "kv_len": 33, "head_dim": 256, "mask": "additive", "mask_pattern": "bias"},
        {**SHARED, "q_len": 65, "kv_len": 160, "head_dim": 64, "causal": "top_left"},
    ],
    "cudnn": [
        {**SQUARE, "mask": "additive", "mask_pattern": "random", "mask_dtype": "f32"},
        {**SQUARE, "mask": "bool", "mask_pattern": "hidden_row"},
        {**SQUARE, "mask": "bool", "mask_pattern": "hide_last", "scores": "needle_last", "score_gain": 12},
        {**SQUARE, "causal": "top_left", "scale": 0},
    ],
}


def cases_of(kernel):
    crossed = [form | options for form in FORMS.get(kernel, []) for options in OPTIONS]
    # FlashInfer's mask replaces the causal rule, which its ALiBi needs.
    crossed = [case for case in crossed if not {"mask", "alibi"} <= {*case}]
    return [BASE | case for case in crossed + SERVING.get(kernel, [])]


def verdicts(result):
    return result["kernels"][0]["verdicts"]


@pytest.mark.parametrize("kernel", FORMS | SERVING)
def test_arguments_and_results_are_translated(cli, kernel):
    use_stand_ins(cli)
    cases = cases_of(kernel)
    assert verdicts(replay(cli, kernel, cases)) == {"pass": len(cases)}


@pytest.mark.parametrize("kernel", ["flash_attn.packed", "flash_attn.cache", "flashinfer.paged"])
def test_a_search_finds_no_fault_in_the_translation(cli, kernel):
    use_stand_ins(cli)
    only = "batch<=8 q_len<=300 kv_len<=1000 strides!=far,farther page_order!=far"
    assert verdicts(cli.fuzz(kernel, "--device", "cuda", "--only", only, runs=150))["pass"] >= 100


@pytest.mark.parametrize(
    ("kernel", "package"), [("flash_attn.cache", "flash-attn"), ("flashinfer.paged", "flashinfer-python")]
)
def test_a_missing_library_names_its_package(cli, kernel, package):
    if importlib.util.find_spec(kernel.partition(".")[0]):
        pytest.skip(f"{package} is installed")
    assert f"pip install {package}" in cli.error("fuzz", "-k", kernel, "--device", "cuda")
    assert "untried" in next(line for line in cli("kernels").stdout.splitlines() if line.startswith(kernel))


@pytest.mark.parametrize("backend", FAULTS)
def test_the_domain_on_cuda_holds_the_known_faults(cli, backend):
    use_stand_ins(cli)
    found = verdicts(replay(cli, f"{STAND_INS}/fused_operators.py:{backend}", FAULTS[backend]))
    assert sum(found.values()) == len(FAULTS[backend]) and found.keys() <= {"pass", "undecided", "nonfinite"}


@pytest.mark.parametrize("backend", ["efficient", "cudnn"])
def test_the_lse_comes_from_the_operator(cli, backend):
    use_stand_ins(cli)
    options = [{"causal": "top_left", "scale": 0.3}, {"v_dim": 32}, {"mask": "bool", "mask_pattern": "random"}]
    options += [{"mask": "additive", "mask_pattern": "bias", "mask_broadcast": axes} for axes in ("bq", "k")]
    cases = [{**BASE, **option} for option in options]
    assert verdicts(replay(cli, f"{STAND_INS}/fused_operators.py:{backend}", cases)) == {"pass": len(cases)}
    assert all(row["lse_error"] is not None for row in cli.sql("SELECT lse_error FROM results"))


@pytest.mark.parametrize(
    ("backend", "head_dim", "shape"),
    [("flash", 64, (2, 4, 7)), ("flash", 12, (2, 4, 7)), ("efficient", 64, (2, 4, 7)), ("cudnn", 64, (2, 4, 7, 1))],
)
def test_the_real_operators_take_the_arguments(monkeypatch, backend, head_dim, shape):
    monkeypatch.setattr(pytorch, "_attend", lambda *_, **__: None)
    q, k = (torch.empty(2, heads, 7, head_dim, dtype=torch.float16, device="meta") for heads in (4, 2))
    mask = None if backend == "flash" else torch.empty(2, 1, 7, 7, dtype=torch.bool, device="meta")
    _, lse = getattr(pytorch, backend)(q, k, k, mask, is_causal=mask is None)
    assert (lse.shape, lse.dtype) == (shape, torch.float32)


def raising(error):
    def call(*_, **__):
        raise error

    return call


def test_each_check_in_the_efficient_back_ends_headers_is_a_refusal(monkeypatch):
    name = "include/ATen/native/transformers/cuda/mem_eff_attention"
    folders = [home / name for home in (Path(torch.__file__).parent, Path(sys.prefix)) if (home / name).exists()]
    if not folders:
        pytest.skip("this PyTorch comes without those headers")
    macros, kernel = ((folders[0] / file).read_text() for file in ("gemm_kernel_utils.h", "kernel_forward.h"))
    subjects = {"ASSIGN_CHECK_OVERFLOW": "key.stride(2)", "CHECK_NOSPARSE_LASTCONTIGUOUS_CUDA": "(*bias)"}
    messages = re.findall(r'"(\w+ is not correctly aligned[^"]*)"', kernel)
    for macro, subject in subjects.items():
        body = re.search(rf"#define {macro}(.*\\\n)+.*", macros)[0]
        messages.append(subject + re.findall(r'"(.*)"', body)[-1])
    assert len(messages) > 5
    monkeypatch.setattr(pytorch, "_pin", lambda backend: None)
    monkeypatch.setattr(attnfuzz, "timed", nullcontext)
    for message in messages:
        monkeypatch.setattr(pytorch, "scaled_dot_product_attention", raising(RuntimeError(message)))
        with pytest.raises(attnfuzz.Refused):
            pytorch.efficient(*[torch.ones(1, 1, 1, 8)] * 3)


@pytest.mark.slow
def test_inductors_own_errors_for_a_tile_that_does_not_fit_are_refusals():
    script = """
import torch, attnfuzz
from attnfuzz.adapters import flex
from torch._inductor.exc import InductorError
from torch._inductor.runtime.triton_heuristics import NoTritonConfigsError
from triton.runtime.errors import OutOfResources

lack = OutOfResources(300_000, 232_448, "shared memory")
for error in (lack, NoTritonConfigsError("No valid triton configs. NoneType: None"), KeyError("a mistake")):
    def compiled(*_, **__):
        raise InductorError(error, None)
    flex._compiled = compiled
    try:
        flex.flex(*[torch.ones(1, 1, 4, 16)] * 3)
    except Exception as raised:
        print(type(raised).__name__)
"""
    output = subprocess.check_output([environment_python("triton"), "-c", script], cwd=ROOT / "python", text=True)
    assert output.split() == ["Refused", "Refused", "InductorError"]


@pytest.fixture
def flash_attn_4(cli):
    """Puts the real files of version 4 on the path, and returns their folder."""
    (packages,) = environment_python("flash-attn-4").parent.parent.glob("lib/python*/site-packages")
    cli.env["PYTHONPATH"] = f"{packages}:{KERNELS}"
    return packages / "flash_attn/cute"


@pytest.mark.slow
def test_the_adapters_of_version_2_do_not_blame_flash_attn_4(cli, flash_attn_4):
    assert "-k flash_attn.cute:flash_attn_func" in cli.error("fuzz", "-k", "flash_attn.dense", "--device", "cuda")
    assert not next(kernel for kernel in cli.json("kernels") if kernel["kernel"] == "flash_attn.dense")["usable"]


@pytest.mark.slow
def test_flash_attn_4_gets_its_options_and_the_window_that_a_case_means(cli, flash_attn_4):
    """Its own signature and its own reading of a window, around plain PyTorch."""
    functions = {
        node.name: node
        for node in ast.parse((flash_attn_4 / "interface.py").read_text()).body
        if isinstance(node, ast.FunctionDef)
    }
    source = f"""from __future__ import annotations
import torch
from styles import core
{ast.unparse(functions["_resolve_causal_local_window"])}
def attend({ast.unparse(functions["flash_attn_func"].args)}):
    causal, _, left, right = _resolve_causal_local_window(causal, *window_size)
    ahead = torch.arange(k.shape[1]) - torch.arange(q.shape[1])[:, None] - (k.shape[1] - q.shape[1])
    right = 0 if causal else right
    seen = (ahead >= (-1e9 if left is None else -left)) & (ahead <= (1e9 if right is None else right))
    heads = (x.transpose(1, 2) for x in (q, k, v))
    return core(*heads, None, softmax_scale, seen, cap=softcap, sinks=learnable_sink)[0].transpose(1, 2)
"""
    only = "window=yes q_len<=40 kv_len<=40 batch<=2 q_heads<=4"
    report = cli.fuzz(f"{cli.write('four.py', source)}:attend", "--only", only, "--no-corners", runs=300)
    assert report["findings"] == [] and verdicts(report)["pass"] > 200
    for field in ("softcap", "sinks"):
        assert cli.sql(
            "SELECT 1 FROM results WHERE verdict = 'pass' AND json_extract(case_line, ?) IS NOT NULL", f"$.{field}"
        )


@pytest.mark.parametrize("module", ["pytorch", "flex"])
def test_tf32_is_turned_off(module):
    code = (
        f"import torch; torch.set_float32_matmul_precision('high'); import attnfuzz.adapters.{module}; "
        "print(torch.get_float32_matmul_precision())"
    )
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT / "python") == b"highest\n"


def test_a_reproducer_holds_the_adapter_without_attnfuzz(cli):
    use_stand_ins(cli)
    case = json.dumps({**BASE, **PAGED[0]})
    source = cli("repro", case, "-k", "flashinfer.paged", "--device", "cuda", "--emit", "python").stdout
    compile(source, "script.py", "exec")
    assert "def _page_lists(" in source and "_LN_2 = " in source and "attnfuzz.timed" not in source


@pytest.mark.gpu
def test_the_triton_example_passes_on_a_gpu(cli):
    need_cuda_build()
    pytest.importorskip("triton", reason="needs Triton")
    cases = [{**BASE, "dtype": dtype, "causal": "top_left", "backward": "yes"} for dtype in ("f32", "f16", "bf16")]
    assert verdicts(replay(cli, EXAMPLE, cases, "--timeout", 60)) == {"pass": 3}


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", ["torch.flash", "torch.efficient", "torch.cudnn", "torch.math", "torch.flex"])
def test_pytorch_passes_ordinary_cases_on_a_gpu(cli, kernel):
    need_cuda_build()
    plain = {**BASE, "kv_heads": 4}
    cases = [plain, {**plain, "q_len": 300, "causal": "top_left", "dtype": "bf16"}, {**plain, "backward": "yes"}]
    assert verdicts(replay(cli, kernel, cases)) == {"pass": 3}


@pytest.mark.gpu
@pytest.mark.parametrize("backend", FAULTS)
def test_the_known_faults_show_on_a_gpu(cli, backend):
    need_cuda_build()
    if not torch.__version__.startswith("2.11."):
        pytest.skip("they were recorded with PyTorch 2.11")
    assert replay(cli, f"torch.{backend}", FAULTS[backend])["findings"]


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", FORMS)
def test_the_real_library_passes_on_a_gpu(cli, kernel):
    need_cuda_build()
    if not importlib.util.find_spec(kernel.partition(".")[0]):
        pytest.skip("its library is not installed")
    assert verdicts(replay(cli, kernel, cases_of(kernel))) == {"pass": len(cases_of(kernel))}
