"""ALiBi, sinks, chunks, key lists, latent attention and masks on pages, from a function's names to the verdict."""

import json

import numpy as np
import pytest
import torch
from conftest import ROOT, environment_python

import attnfuzz

OPTIONS = f"{ROOT}/tests/kernels/options.py"
SMALL = ["--only", "batch<=3 q_heads<=4 q_len<=40 kv_len<=100 head_dim<=32 v_dim<=32", "--no-corners"]
SIZES = {"batch": 2, "q_heads": 4, "kv_heads": 2, "q_len": 9, "kv_len": 40, "head_dim": 8}


def passed_with(cli):
    """The fields of the cases that passed, alone and with their values."""
    cases = [json.loads(row["case_line"]) for row in cli.sql("SELECT case_line FROM results WHERE verdict = 'pass'")]
    return cases, {text for case in cases for name, value in case.items() for text in (name, f"{name}={value}")}


@pytest.mark.parametrize(
    ("function", "gets", "never", "always"),
    [
        ("everything", "softcap alibi=usual alibi=per_sequence sinks=precise chunk indices", "", ""),
        ("always_capped", "", "", "softcap"),
        ("capped_unless_none", "softcap", "", ""),
        ("bound_cap", "softcap=7.5", "", "softcap"),
        ("own_defaults", "scale window_left window_right", "", ""),
        ("always_chunked", "", "", "chunk"),
        ("tiled", "", "chunk indices", ""),
        ("always_sinks", "", "sinks=precise", "sinks"),
        ("bf16_sinks", "sinks", "sinks=precise", ""),
        ("shared_slopes", "alibi=unequal", "alibi=per_sequence", ""),
        ("lists_by_head", "", "", "indices"),
        ("latent_paged", "indices page_order=shuffled", "", "v_in_k"),
        ("latent_in_parts", "batch", "", "v_in_k"),
        ("masked_pages", "mask=bool mask=additive mask_pattern=tree", "", ""),
        ("like_hugging_face", "sinks mask=additive kv_heads", "mask=bool", ""),
    ],
)
def test_a_function_gets_its_options_by_their_names_and_passes(cli, function, gets, never, always):
    run = cli.fuzz(f"{OPTIONS}:{function}", *SMALL, runs=300)
    cases, seen = passed_with(cli)
    assert run["findings"] == [] and run["kernels"][0]["refused"] == 0 and len(cases) > 150
    assert set(gets.split()) <= seen and not set(never.split()) & seen
    for field in ("softcap", "chunk", "sinks", "indices", "v_in_k"):
        assert all(field in case for case in cases) == (field in always.split())


def test_the_summary_says_why_an_option_is_left_out(cli):
    assert "did not see chunk_size act as that option" in cli.fuzz(f"{OPTIONS}:tiled", *SMALL, runs=20)["text"]
    run = cli.fuzz(f"{OPTIONS}:masked_unless_paged", *SMALL, runs=300)
    assert run["findings"] == [] and "did not see the mask act" in run["kernels"][0]["never_drawn"]["packed_mask"]


@pytest.mark.parametrize(
    ("function", "needs"), [("first_sequences_slopes", "per_sequence"), ("chunks_one_key_late", "chunk")]
)
def test_the_probe_does_not_excuse_a_faulty_option(cli, function, needs):
    findings = cli.fuzz(f"{OPTIONS}:{function}", *SMALL, runs=200, code=1)["findings"]
    assert all(needs in finding["needs"] for finding in findings)


@pytest.mark.parametrize(
    ("kernel", "convention"),
    [
        ("cap_after_bias", "cap-after-bias"),
        ("sink_scaled", "scaled-sink"),
        ("lse_without_sink", "lse-without-sink"),
        ("alibi_shifts_lse", "lse-shifted-by-alibi"),
    ],
)
def test_a_finding_says_which_convention_it_fits(cli, kernel, convention):
    (finding,) = cli.fuzz(f"zoo.{kernel}", "--no-corners", runs=1000, code=1)["findings"]
    assert convention in finding["fits"]


def test_a_plugin_gets_no_packed_mask_unless_it_names_that(cli):
    cli.write(
        "mine.py",
        f"import sys\nsys.path.append({str(ROOT / 'tests/kernels')!r})\nfrom options import *\n"
        "import attnfuzz\nattend = attnfuzz.kernel(masked_pages, domain='packed_mask=no')\n",
    )
    case = json.dumps({"form": "paged", "kv_len": 9, "mask": "bool"})
    assert "it needs packed_mask=no" in cli("repro", case, "-k", "mine.py:attend", code=2).stdout


@pytest.mark.parametrize(
    ("options", "is_lowered"),
    [
        ({"chunk": 16, "causal": "bottom_right"}, True),
        ({"indices": "mixed", "top_k": 7}, True),
        ({"alibi": "per_sequence", "causal": "top_left", "mask": "bool", "mask_pattern": "random"}, True),
        ({"alibi": "unequal", "mask": "additive", "mask_pattern": "bias", "window_align": "top_left"}, True),
        ({"alibi": "usual", "dtype": "f16"}, True),
        ({"alibi": "unequal", "dtype": "f16"}, False),  # Its mask has Q's type, which would round the bias.
        ({"v_in_k": "yes"}, True),
        ({"sinks": "near"}, False),
    ],
)
def test_an_option_is_lowered_where_that_keeps_the_answer(cli, options, is_lowered):
    kernel = f"{ROOT}/tests/kernels/styles.py:like_pytorch"
    (entry,) = cli.json("repro", json.dumps(SIZES | options), "-k", kernel, code=0 if is_lowered else 2)["kernels"]
    assert entry["verdicts"] == ({"pass": 1} if is_lowered else {})


def test_a_clause_compares_the_lengths_of_each_sequence(cli):
    cli.fuzz("cpu.flash", "--only", "form=packed q_lens<=kv_lens batch=2..4 q_len<=50 kv_len<=50", runs=300)
    cases = [case for case in passed_with(cli)[0] if "kv_lens" in case]
    assert len(cases) > 50
    for case in cases:
        assert all(q <= k for q, k in zip(case.get("q_lens", [case.get("q_len", 1)] * 4), case["kv_lens"]))


@pytest.mark.parametrize("kernel", ["cpu.flash", "cpu.split"])
def test_the_suite_passes(cli, kernel):
    (entry,) = cli.json("replay", "serving", "-k", kernel, "--only", "q_len<100")["kernels"]
    assert entry["verdicts"] == {"pass": 23}


@pytest.fixture
def call():
    """Inputs, keywords, and the output by PyTorch in f64."""
    generator = torch.Generator().manual_seed(1)
    q, k = (torch.randn(2, heads, tokens, 8, generator=generator) for heads, tokens in [(4, 9), (1, 40)])
    indices = torch.rand(2, 9, 40, generator=generator).argsort(-1)[..., :30]
    indices[:, :, 25:] = -1
    keywords = {"alibi_slopes": torch.rand(2, 4, generator=generator), "sinks": torch.tensor([-1.0, 0, 1, 2])}
    keywords |= {"indices": indices, "attention_chunk": 32, "head_dim_v": 6, "softcap": 3.0}
    places, keys = torch.arange(31, 40)[:, None], torch.arange(40)
    scores = 3 * (q.double() @ k.double().mT / 8**0.5 / 3).tanh()
    scores -= keywords["alibi_slopes"][..., None, None].double() * (places - keys).abs()
    shown = (indices[..., None] == keys).any(-2)[:, None] & (places // 32 == keys // 32)
    weights = scores.exp() * shown
    return (
        q,
        k,
        keywords,
        weights / (weights.sum(-1, True) + keywords["sinks"].double().exp()[:, None, None]) @ k[..., :6].double(),
    )


def test_assert_close_and_reference_take_them(call):
    q, k, keywords, out = call
    torch.testing.assert_close(attnfuzz.reference(q, k, None, **keywords).answer, out)
    attnfuzz.assert_close(out.float(), q, k, k[..., :6], **keywords)
    for name in ("alibi_slopes", "sinks", "indices", "attention_chunk"):
        with pytest.raises(AssertionError, match="over-budget"):
            attnfuzz.assert_close(out.float(), q, k, None, **keywords | {name: None})


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"sinks": torch.zeros(3)}, r"sinks has shape \[3\], but should be \[H\]"),
        ({"sinks": torch.full((4,), torch.nan)}, "sinks holds nan"),
        ({"alibi_slopes": torch.zeros(4, 2)}, r"alibi_slopes has shape \[4, 2\]"),
        ({"indices": torch.zeros(2, 9, 2, dtype=torch.int32)}, "the key 0 twice"),
        ({"indices": torch.full((2, 9, 1), 40)}, "the key 40, but keys count from 0"),
        ({"indices": torch.zeros(2, 4, 9, 1, dtype=torch.int32)}, "one list for all heads"),
        ({"attention_chunk": 2.5}, "chunk must be a whole number"),
    ],
)
def test_bad_input_is_refused_by_name(call, changed, message):
    q, k, keywords, _ = call
    with pytest.raises(ValueError, match=message):
        attnfuzz.reference(q, k, None, **keywords | changed)


def test_latent_attention_takes_a_count_of_heads_but_no_gradients(cli, call):
    q, k, _, _ = call
    out = (q @ k.mT / 8**0.5).softmax(-1) @ k[..., :6]
    np.savez(cli.folder / "heads.npz", q=q, k=k, out=out, head_dim_v=6, q_heads=4, start_pos=1, sink="-inf")
    assert "start_pos" in cli("judge", "heads.npz").stdout
    np.savez(cli.folder / "dk.npz", q=q, k=k, out=out, head_dim_v=6, dout=out, dk=k)
    assert "V inside K has no backward pass" in cli.error("judge", "dk.npz")


def test_a_recording_keeps_them_through_judge_replay_and_shrinking(cli, call):
    q, k, keywords, out = call
    keywords["chunk"] = keywords.pop("attention_chunk")
    np.savez(cli.folder / "call.npz", q=q, k=k, out=out.float(), **keywords)
    cli("judge", "call.npz")
    cli("judge", "call.npz", "--ignore", "sinks", code=1)
    cli("replay", "call.npz", "-k", "cpu.split")
    cli("export", "call.npz", "-o", "again/", "--format", "npy")
    np.testing.assert_allclose(np.load(cli.folder / "again/answer.npy"), out, atol=1e-12)
    (finding,) = cli.json("replay", "call.npz", "-k", "zoo.list_padding_wraps", code=1)["findings"]
    cli("repro", finding["id"], code=1)


@pytest.mark.parametrize(
    ("options", "clause"),
    [
        ({"sinks": "near"}, "sinks=none"),
        ({"alibi": "usual"}, "alibi=none"),
        ({"chunk": 4}, "chunk=0"),
        ({"indices": "full"}, "indices=none"),
        ({"v_in_k": "yes"}, "v_in_k=no"),
        ({"form": "paged", "mask": "bool"}, "mask=none"),
    ],
)
def test_a_format_that_cannot_hold_an_option_names_it(cli, options, clause):
    case = json.dumps(SIZES | {"dtype": "f16"} | options)
    assert f"CANN folders need {clause}" in cli.error("export", case, "--format", "cann", "-o", "folder")


def test_a_form_that_cannot_hold_an_option_names_it(cli):
    assert "indices full needs a form other than sparse" in cli.error(
        "repro", '{"form":"sparse","indices":"full"}', "-k", "cpu.flash"
    )
    assert "v_in_k yes needs a v_dim of at most" in cli.error("repro", '{"v_dim":2,"v_in_k":true}', "-k", "cpu.flash")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "option"),
    [
        ("models.llama.modeling_llama:eager_attention_forward", "kv_heads"),
        ("models.gemma2.modeling_gemma2:eager_attention_forward", "softcap"),
        ("models.gpt_oss.modeling_gpt_oss:eager_attention_forward", "sinks"),
        ("integrations.sdpa_attention:sdpa_attention_forward", "causal=top_left"),
    ],
)
def test_hugging_faces_functions_need_no_wrapper(cli, function, option):
    python = environment_python("transformers")
    flags = ["--python", python, "--allow", "low-scores", "--empty-rows", "any", "--only", "dtype!=f16"]
    run = cli.fuzz(f"transformers.{function}", *SMALL, *flags, runs=300)  # In f16, eager q.k overflows unscaled.
    cases, seen = passed_with(cli)
    assert run["findings"] == [] and len(cases) > 200 and {option, "mask=additive"} <= seen


def test_the_summary_names_the_options_that_were_judged(cli):
    text = cli.fuzz("cpu.flash", "--only", "form=paged sinks=near kv_dtype=e4m3 alibi=none kv_len<=64", runs=20)["text"]
    (covered,) = (line for line in text.splitlines() if line.startswith("  covered"))
    assert " sinks=near" in covered and " kv_dtype=e4m3" in covered and "alibi" not in covered
