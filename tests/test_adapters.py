"""The bundled adapters on their real libraries, each in its own environment."""

import json
import re

import pytest
from conftest import ROOT, environment_python

pytestmark = pytest.mark.slow

ENVIRONMENTS = {
    "torch.flash": "torch",
    "torch.flex": "torch",
    "executorch.cache": "executorch",
    "paddle.sdpa": "paddle",
    "onnxruntime.attention": "onnxruntime-1.32.0",
    "onnxruntime.gqa": "onnxruntime-1.32.0",
    "jax.xla": "jax-onnx",
    "jax.splash": "jax-onnx",
    "openvino.sdpa": "openvino",
    "vllm.unified": "serving",
    "vllm.fp8": "serving",
    "sglang.decode": "serving",
    "sglang.extend": "serving",
}
OLD = {"2.4.1": "torch-2.4.1", "2.5.1": "torch-2.5.1", "1.24.2": "jax-onnx"}

# The cases that stay clear of the faults in corpus/regressions/, beside the corners.
SOUND = {
    "torch.flex": "",
    "executorch.cache": "form=cache|dtype=f32 form=decode|shared_buffer=none form=decode|k_strides=contiguous "
    "form=decode|v_strides=contiguous",
    "paddle.sdpa": "values!=one_hot score_bound<2048",
    "onnxruntime.attention": "mask_broadcast=none,b,h,bh dtype=f32|score_bound<60000",
    "onnxruntime.gqa": "",
    "jax.xla": "fill=loud dtype!=bf16|kv_len>1",
    "jax.splash": "mask=none|mask_pattern=random,causal,tree",
    "openvino.sdpa": "",
    "vllm.unified": "window=no|causal!=none alibi=none|sinks=none chunk=0|freed_pages=no "
    "scales_per=tensor|dtype=f32 scales_per=tensor|freed_pages=no",
    "vllm.fp8": "window=no|causal!=none",
    "sglang.decode": "dtype=f32|grouped=yes grouped=no|q_dtype=e4m3",
    "sglang.extend": "sinks!=above sinks=none|score_bound<40",
}
INTERPRETED = "batch<=3 q_heads<=4 q_len<=40 kv_len<=100 head_dim<=64 v_dim<=64"


def flags(kernel, only=""):
    return ["--python", environment_python(ENVIRONMENTS[kernel]), "--threads", 1, *(["--only", only] if only else [])]


def regressions():
    """Each case, once for each version in the line `# VERDICT on VERSION, ...: FAULT` above it."""
    for path in sorted((ROOT / "corpus" / "regressions").glob("*.jsonl")):
        kernel, lines = path.stem, path.read_text().splitlines()
        if kernel.startswith("ggml."):  # A plugin, which test_ggml.py runs.
            continue
        for number, case in enumerate(lines):
            if case.startswith("{"):
                verdict, versions = re.match(r"# (\S+) on ([^:]+): ", lines[number - 1]).groups()
                for version in versions.split(", "):
                    yield pytest.param(kernel, version, case, verdict, id=f"{kernel}-{version}-line{number + 1}")


@pytest.mark.parametrize(
    ("kernel", "runs"),
    [
        ("torch.flex", 2),
        ("executorch.cache", 300),
        ("paddle.sdpa", 300),
        ("onnxruntime.attention", 300),
        ("onnxruntime.gqa", 300),
        ("jax.xla", 60),
        ("jax.splash", 60),
        ("openvino.sdpa", 600),
    ],
)
def test_a_search_finds_nothing_beside_the_known_faults(cli, kernel, runs):
    result = cli.fuzz(kernel, "--no-corners", *flags(kernel, SOUND[kernel]), runs=runs)
    assert result["findings"] == []
    assert result["kernels"][0]["verdicts"]["pass"] >= runs / 2


@pytest.mark.parametrize(
    ("kernel", "suite", "only", "passes"),
    [
        ("executorch.cache", "cache", "head_dim<128 invalid=none", 38),
        ("onnxruntime.gqa", "cache", "dtype=f32 kv_len=131 kv_heads=8", 4),
        ("paddle.sdpa", "sdpa", "kv_len=512 values!=one_hot", 4),
        ("onnxruntime.attention", "sdpa", "kv_len=512 dtype=f32", 8),
        ("jax.xla", "sdpa", "kv_len=512 mask=none", 8),
    ],
)
def test_the_smaller_cases_of_its_suite_pass(cli, kernel, suite, only, passes):
    result = cli.json("replay", suite, "-k", kernel, *flags(kernel, only))
    assert result["kernels"][0]["verdicts"] == {"pass": passes}


@pytest.mark.parametrize(
    ("kernel", "options"),
    [
        ("vllm.unified", "softcap alibi sinks chunk window_left mask kv_dtype scales_per"),
        ("vllm.fp8", "softcap sinks window_left q_dtype"),
        ("sglang.decode", "softcap sinks v_in_k kv_dtype q_dtype"),
        ("sglang.extend", "softcap sinks v_in_k window_left mask kv_dtype"),
    ],
)
def test_a_triton_kernel_passes_with_each_of_its_options(cli, kernel, options):
    wide = ["--param", "bf16_dot=true"] * (kernel == "sglang.extend")
    result = cli.fuzz(kernel, "--no-corners", *wide, *flags(kernel, f"{SOUND[kernel]} {INTERPRETED}"), runs=120)
    assert result["findings"] == [] and cli.sql("SELECT device FROM totals") == [{"device": "triton-interpreter"}]
    passed = cli.sql("SELECT DISTINCT key FROM results, json_each(case_line) WHERE verdict = 'pass'")
    assert set(options.split()) <= {row["key"] for row in passed}


def test_a_search_finds_that_pytorch_sums_dv_in_its_type(cli):
    result = cli.fuzz("torch.flash", "--backward", "--no-corners", *flags("torch.flash"), runs=3000, code=1)
    assert "dv:low-sums" in [fit for finding in result["findings"] for fit in finding["fits"]]


@pytest.mark.parametrize("kernel", ["torch.flash", "jax.xla", "jax.splash"])
def test_its_gradients_pass(cli, kernel):
    case = {"dtype": "bf16", "q_heads": 4, "kv_heads": 2, "q_len": 128, "kv_len": 128, "head_dim": 16, "scale": 1}
    case |= {"causal": "top_left", "backward": "yes"}
    assert cli.json("repro", json.dumps(case), "-k", kernel, *flags(kernel))["kernels"][0]["verdicts"] == {"pass": 1}
    assert [row["output"] for row in cli.sql("SELECT output FROM gradients")] == ["dq", "dk", "dv"]


def test_a_search_finds_sglangs_f16_products(cli):
    result = cli.fuzz("sglang.decode", "--first", *flags("sglang.decode", "kv_dtype=same"), runs=300, code=1)
    assert "dtype f16" in str(result["findings"][0]["needs"])


@pytest.mark.parametrize(
    ("kernel", "options"),
    [
        ("torch.flex", {"softcap": 2, "alibi": "unequal", "chunk": 48}),
        ("onnxruntime.attention", {"softcap": 2, "mask": "additive", "mask_pattern": "bias"}),
        ("onnxruntime.gqa", {"form": "cache", "causal": "bottom_right", "softcap": 2, "sinks": "near"}),
        ("openvino.sdpa", {"sinks": "near"}),
        ("jax.splash", {"scale": 1, "causal": "top_left", "softcap": 2, "sinks": "near", "chunk": 48}),
    ],
)
def test_it_passes_with_its_options_together(cli, kernel, options):
    case = json.dumps({"q_heads": 2, "q_len": 128, "kv_len": 128, "head_dim": 16, **options})
    assert cli.json("repro", case, "-k", kernel, *flags(kernel))["kernels"][0]["verdicts"] == {"pass": 1}


def test_onnx_runtime_composes_causal_with_a_mask_and_zeroes_an_empty_row(cli):
    kernel, case = "onnxruntime.attention", '{"q_len":5,"kv_len":7,"mask":"bool","mask_pattern":"hidden_row"}'
    report = cli.fuzz(kernel, "--no-corners", *flags(kernel, f"{SOUND[kernel]} causal=top_left mask=bool"), runs=200)
    assert report["findings"] == [] and report["kernels"][0]["passed"] > 100
    assert cli.json("repro", case, "-k", kernel, *flags(kernel))["kernels"][0]["verdicts"] == {"pass": 1}


def test_a_release_that_means_something_else_is_not_blamed(cli):
    message = cli.error("fuzz", "-k", "onnxruntime.gqa", "--python", environment_python("onnxruntime-1.23.2"))
    assert "needs onnxruntime 1.24 or later" in message


def test_two_libraries_share_a_run_each_in_its_own_python(cli):
    kernels = ("torch.flash", "paddle.sdpa")
    cli.write(
        "attnfuzz.toml", "".join(f'[kernel."{k}"]\npython = "{environment_python(ENVIRONMENTS[k])}"\n' for k in kernels)
    )
    del cli.env["ATTNFUZZ_PYTHON"]
    only = "kv_len=512 dtype=f32 causal=none mask=none"
    result = cli.json("replay", "sdpa", "-k", kernels[0], "-k", kernels[1], "--only", only)
    assert {entry["kernel"]: entry["verdicts"] for entry in result["kernels"]} == dict.fromkeys(kernels, {"pass": 2})


@pytest.mark.parametrize(("kernel", "version", "case", "verdict"), list(regressions()))
def test_a_recorded_fault_is_still_there(cli, kernel, version, case, verdict):
    python = environment_python(OLD.get(version, ENVIRONMENTS[kernel]))
    (entry,) = cli.json("repro", case, "-k", kernel, "--python", python, code=None)["kernels"]
    if entry["commit_id"].partition("+")[0] != version:
        pytest.skip(f"recorded on {version}, but {entry['commit_id']} is installed")
    assert entry["verdicts"] == {verdict: 1}


@pytest.mark.parametrize(
    ("kernel", "package"),
    [
        ("executorch.cache", "executorch"),
        ("paddle.sdpa", "paddlepaddle"),
        ("onnxruntime.gqa", "onnxruntime onnx"),
        ("jax.xla", "jax"),
        ("openvino.sdpa", "openvino"),
        ("vllm.unified", "vllm"),
        ("sglang.extend", "sglang"),
    ],
)
def test_a_missing_library_names_its_package(cli, kernel, package):
    assert f"pip install {package}" in cli.error("fuzz", "-k", kernel, "--python", environment_python("torch"))
