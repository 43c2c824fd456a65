"""The plugin for ggml's flash_attn_ext, against the real library."""

import json

import pytest
from conftest import PROGRAM, ROOT

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not (PROGRAM.parent / "lib/attnfuzz/kernels/ggml.so").exists(), reason="built without -DATTNFUZZ_GGML=PREFIX"
    ),
]

# The release whose faults the regression file holds. Another may have fixed them.
FAULTY_VERSION = "0.12.0"
PAST_THE_CAPPED_PADDING = "softcap=0|q_len<64|kv_len%64=0|mask!=none|causal!=none"  # That fault is a regression case.


def verdicts(cli, *cases, kernel="ggml.flash", flags=()):
    """Each case's verdict, in order."""
    found = []
    for case in cases:
        run = cli.json("repro", json.dumps(case), "-k", kernel, *flags, code=None)["run"]
        found += [row["verdict"] for row in cli.sql("SELECT verdict FROM results WHERE run = ?", run)]
    return found


def test_search_finds_nothing_where_sums_are_f32(cli):
    report = cli.fuzz("ggml.flash_f32sums", "--only", f"nan_q=none {PAST_THE_CAPPED_PADDING}", "--strict")
    assert report["findings"] == []
    assert report["cases"] >= 2000


def test_search_finds_only_overflow_in_f16(cli):
    report = cli.fuzz("ggml.flash", "--only", f"dtype=f16 nan_q=none {PAST_THE_CAPPED_PADDING}", code=None)
    assert {finding["kind"] for finding in report["findings"]} <= {"nonfinite"}
    assert report["cases"] >= 2000


@pytest.mark.parametrize("dtype", ["f32", "f16", "bf16"])
def test_row_tiled_and_split_paths_pass(cli, dtype):
    common = {"dtype": dtype, "q_heads": 4, "kv_heads": 2, "head_dim": 32, "scores": "needle_last", "values": "one_hot"}
    rows = {**common, "q_len": 5, "kv_len": 9, "causal": "bottom_right"}
    tiled = {**common, "q_len": 70, "kv_len": 130, "mask": "bool", "mask_pattern": "hidden_row"}
    split = {**common, "form": "decode", "kv_len": 700, "capacity": 768, "fill": "nan"}
    assert verdicts(cli, rows, tiled, split, flags=["--param", "threads=3"]) == ["pass"] * 3


@pytest.mark.parametrize(
    "option", [{"sinks": "near"}, {"alibi": "usual"}, {"chunk": 16}, {"v_in_k": "yes", "v_dim": 16}, {"softcap": 2}]
)
def test_its_options_pass_on_both_paths(cli, option):
    common = {"q_heads": 6, "kv_heads": 2, "head_dim": 32, "kv_len": 130, "causal": "bottom_right", **option}
    assert verdicts(cli, {**common, "q_len": 3}, {**common, "q_len": 70}) == ["pass"] * 2


@pytest.mark.parametrize("kv_dtype", ["q8_0", "q4_0"])
def test_blocks_fit_int8_q_and_pass_under_it(cli, kv_dtype):
    flags = ["--only", f"kv_dtype={kv_dtype} no-corners"]
    findings = cli.fuzz("ggml.quantized", *flags, runs=300, code=1)["findings"]
    assert all("int8-q" in finding["fits"] for finding in findings)
    assert cli.fuzz("ggml.quantized", *flags, "--allow", "int8-q")["findings"] == []


def test_regressions_fail_as_recorded(cli):
    lines = (ROOT / "corpus/regressions/ggml.flash.jsonl").read_text().splitlines()
    found = verdicts(cli, *(json.loads(line) for line in lines if not line.startswith("#")))
    (version,) = {row["commit_id"] for row in cli.sql("SELECT commit_id FROM results")}
    if version != FAULTY_VERSION:
        pytest.skip(f"the faults were recorded on ggml {FAULTY_VERSION}, and this is {version}")
    assert found == ["nonfinite", "nan-hidden", "over-budget", "nan-hidden"]
