"""Recording a model's attention, replaying it on other kernels, and shrinking what fails."""

import json
import shutil
import subprocess
import threading

import pytest
import torch
from conftest import ROOT, environment_python
from safetensors.torch import load_file, save_file
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention as imported_by_name

import attnfuzz

F = torch.nn.functional

# Wrong wherever a key holds 77, which no pattern does.
PICKY = """
import torch

def attend(q, k, v, is_causal=False, enable_gqa=False):
    out = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=is_causal, enable_gqa=enable_gqa)
    return out + 1 if (k == 77).any() else out
"""


def inputs(heads=4, tokens=20, dtype=torch.float32):
    generator = torch.Generator().manual_seed(tokens)
    return [torch.randn(2, count, tokens, 16, generator=generator).to(dtype) for count in (4, heads, heads)]


@pytest.fixture
def odd_key(cli):
    """A folder with one recording, whose key [1, 1, 13] holds 77 in channel 5."""
    q, k, v = inputs(heads=2)
    k[1, 1, 13, 5] = 77
    with attnfuzz.capture(cli.folder / "calls"):
        F.scaled_dot_product_attention(q / 16, k, v, is_causal=True, enable_gqa=True)
    cli.write("picky.py", PICKY)
    return cli.folder / "calls"


def test_every_way_of_calling_is_recorded_once_and_gives_the_same_output(cli):
    q, k, v = inputs()
    attention = torch.nn.MultiheadAttention(16, 2, batch_first=True).eval()
    mask = torch.arange(20).expand(20, 20) % 3 != 1
    calls = [
        lambda: F.scaled_dot_product_attention(q, k, v, mask, scale=0.5),
        lambda: imported_by_name(query=q, key=k, value=v, is_causal=True),
        lambda: F.scaled_dot_product_attention(q[0, :, :5], k[0], v[0], attn_mask=causal_lower_right(5, 20)),
        lambda: imported_by_name(q[:, :, :5], k, v, causal_lower_right(5, 20)),
        lambda: attention(q[0], q[0], q[0], need_weights=False)[0],
    ]
    before = [call() for call in calls]
    with attnfuzz.capture(cli.folder / "calls") as captured:
        for count, (call, out) in enumerate(zip(calls, before), 1):
            assert torch.equal(call(), out) and len(captured.files) == count
        thread = threading.Thread(target=calls[0])
        thread.start()
        thread.join()
        with torch.autocast("cpu", torch.bfloat16):
            imported_by_name(q, k, v, mask.float())
    calls[0]()
    assert F.scaled_dot_product_attention is imported_by_name
    assert sorted((cli.folder / "calls").iterdir()) == captured.files and len(captured.files) == 7
    assert captured.bytes == sum(file.stat().st_size for file in captured.files)
    assert torch.equal(load_file(captured.files[0])["k"], k)
    assert load_file(captured.files[-1])["q"].dtype == torch.bfloat16
    assert [result["verdict"] for result in cli.json("judge", "calls")["results"]] == ["pass"] * 7
    report = cli.json("replay", "calls", "-k", "cpu.flash", "-k", "torch.math")
    assert [kernel["verdicts"] for kernel in report["kernels"]] == [{"pass": 7}] * 2
    files = {row["file"] for row in cli.sql("SELECT file FROM results WHERE source = 'replayed'")}
    assert files <= set(map(str, captured.files)) and len(files) >= 5


def test_what_is_left_out_is_counted_and_nothing_is_replaced(tmp_path):
    small, large = inputs(tokens=4), inputs(tokens=100)
    message = "recorded 2 calls, and left out 1 past max_bytes=30000; 1 of type torch.float64"
    with pytest.warns(UserWarning, match=message), attnfuzz.capture(tmp_path, max_bytes=30_000) as first:
        imported_by_name(*small)
        imported_by_name(*large)
        imported_by_name(*inputs(dtype=torch.float64))
        imported_by_name(*small, dropout_p=0.5)
    assert first.bytes <= 30_000 and "out" not in load_file(first.files[1])
    with pytest.raises(KeyError), attnfuzz.capture(tmp_path) as second:
        imported_by_name(*large)
        raise KeyError
    assert sorted(tmp_path.iterdir()) == first.files + second.files
    assert F.scaled_dot_product_attention is imported_by_name
    with pytest.warns(UserWarning, match="saw no call"), attnfuzz.capture(tmp_path):
        pass


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_autocast_rounds_a_float_mask_whatever_the_type_of_q(cli, dtype):
    alibi = torch.nn.Parameter(torch.arange(200.0).expand(200, 200) * 0.7071)
    with attnfuzz.capture(cli.folder / "calls"), torch.autocast("cpu", torch.bfloat16):
        imported_by_name(*inputs(tokens=200, dtype=dtype), alibi)
    assert [result["verdict"] for result in cli.json("judge", "calls")["results"]] == ["pass"]


def test_no_call_that_pytorch_takes_stops_the_model_or_spoils_the_folder(cli):
    q, k, v = inputs()
    with pytest.warns(UserWarning, match="1 with K and V of different lengths; 1 with a scale that is NaN"):  # noqa: SIM117
        with attnfuzz.capture(cli.folder / "calls") as captured:
            imported_by_name(q, k[:, :2], v, enable_gqa=True)
            imported_by_name(q, k, v[:, :, :9].contiguous())
            imported_by_name(q, k, v, scale=torch.inf)
            imported_by_name(q, k, v, dropout_p=0.1)
    output = cli("judge", "calls", "-k", "mine").stdout
    assert "000001.safetensors, which has no output, as the call had dropout" in output
    assert "1 passed, 0 failed, 0 undecided; 1 file left out" in output
    assert "after eval()" in cli.error("judge", captured.files[1])
    save_file({"q": q, "k": k, "v": v}, cli.folder / "calls/lost.safetensors")
    assert "'out' is missing" in cli.error("judge", "calls")


def test_a_replay_gets_the_recorded_bits_or_their_rounding(cli):
    q, k, v = inputs()
    mask = torch.zeros(2, 1, 20, 20).masked_fill(torch.ones(20, 20).triu(1) > 0, torch.finfo().min)
    save_file({"q": q, "k": k, "v": v, "mask": mask}, cli.folder / "call.safetensors")
    report = cli.json("replay", "call.safetensors", "-k", "cpu.flash", "--dtype", "f32,f16", "--dtype", "bf16,f16")
    assert report["kernels"][0]["verdicts"] == {"pass": 3}
    for row in cli.sql("SELECT case_id, dtype FROM results"):
        dtype = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}[row["dtype"]]
        cli("export", row["case_id"], "-o", f"{row['dtype']}.safetensors")
        got = load_file(cli.folder / f"{row['dtype']}.safetensors")
        assert all(torch.equal(got[name], x.to(dtype)) for name, x in zip("qkv", (q, k, v)))
        assert torch.equal(got["mask"], mask.clamp(min=torch.finfo(dtype).min).to(dtype))


def test_shrinking_crops_to_the_values_that_matter(cli, odd_key):
    (finding,) = cli.json("replay", "calls", "-k", "picky.py:attend", code=1)["findings"]
    case = finding["case"]
    assert [case[size] for size in ("batch", "q_heads", "q_len", "kv_len", "head_dim")] == [1] * 5
    batch, head, _, key, channel = case["origin"]
    assert (batch, head // 2, key, channel) == (1, 1, 13, 5)
    assert finding["needs"] == "the recorded values"
    assert f"from    {odd_key}/000000.safetensors" in cli("findings", finding["id"]).stdout


def test_a_fault_that_needs_no_recording_sheds_it(cli):
    with attnfuzz.capture(cli.folder / "calls"):
        imported_by_name(*inputs(tokens=65))
    (finding,) = cli.json("replay", "calls", "-k", "zoo.lone_key_dropped", code=1)["findings"]
    assert "recording" not in finding["case"] and finding["case"]["q_heads"] == 1


@pytest.mark.slow
def test_a_finding_outlives_its_files_also_in_a_merge(cli, odd_key):
    (finding,) = cli.json("replay", "calls", "-k", "picky.py:attend", code=1)["findings"]
    shutil.rmtree(odd_key)
    assert cli.json("merge", "attnfuzz.db", "--db", "all.db")["changed"]
    assert not cli.json("merge", "attnfuzz.db", "--db", "all.db")["changed"]
    for database in ("attnfuzz.db", "all.db"):
        assert cli.json("repro", finding["id"], "--db", database, code=1)["findings"][0]["id"] == finding["id"]
    assert finding["id"] in [found["id"] for found in cli.fuzz("picky.py:attend", runs=5, code=1)["findings"]]
    cli("repro", finding["id"], "--emit", "python", "-o", "bug.py")
    assert subprocess.run([cli.env["ATTNFUZZ_PYTHON"], "bug.py"], cwd=cli.folder, capture_output=True).returncode == 1
    cli.write("picky.py", PICKY.replace("77", "78"))
    assert cli.fuzz("picky.py:attend", runs=5)["kernels"][0]["fixed"] == [finding["id"]]


def test_a_recording_that_is_unknown_changed_or_gone_is_named(cli, odd_key):
    line = cli("cases", "calls").stdout.strip()
    assert "replay its file once" in cli.error("repro", line, "-k", "cpu.flash")
    cli("replay", "calls", "-k", "cpu.flash")
    cli("repro", line, "-k", "cpu.flash")
    file = odd_key / "000000.safetensors"
    save_file(dict(zip("qkv", inputs())), file)
    assert f"{file} now holds other values" in cli.error("repro", line, "-k", "cpu.flash")
    file.unlink()
    assert f"cannot read {file}" in cli.error("repro", line, "-k", "cpu.flash")
    assert "holds no recording" in cli.error("replay", "calls", "-k", "cpu.flash")
    for change, message in [
        ({"scores": "sink"}, "needs a case with no recording"),
        ({"recording": "xyz"}, "16 hex digits"),
        ({"origin": [1]}, "[batch, head, query, key, channel]"),
    ]:
        assert message in cli.error("cases", json.dumps({**json.loads(line), **change}))
    assert "origin needs a recording" in cli.error("cases", '{"origin":[1,0,0,0,0]}')


def test_recordings_of_every_form_replay(cli):
    forms = ["padded", "decode", "cache", "packed", "paged"]
    for form in forms:
        case = {"form": form, "q_len": 1 if form == "decode" else 3, "kv_lens": [9, 4], "head_dim": 8, "fill": "nan"}
        cli("export", json.dumps({**case, "fill": None if form == "packed" else "nan"}), "-o", f"{form}.safetensors")
        save_file(load_file(cli.folder / f"{form}.safetensors"), cli.write(f"bare/{form}.safetensors", ""))
    assert cli.json("replay", "bare", "-k", "cpu.flash")["kernels"][0]["verdicts"] == {"pass": 5}
    rows = cli.sql("SELECT form FROM results WHERE case_line LIKE '%recording%'")
    assert sorted(row["form"] for row in rows) == sorted(forms)


@pytest.mark.slow
def test_distilgpt2_passes_on_real_kernels_and_fails_on_a_faulty_one(cli):
    script = [environment_python("transformers"), ROOT / "examples/capture_model.py", ROOT / "docs/verdict.md", "calls"]
    subprocess.run(script, cwd=cli.folder, env={**cli.env, "PYTHONPATH": str(ROOT / "python")}, check=True)
    calls = len(list((cli.folder / "calls").iterdir()))
    assert calls >= 12
    report = cli.json("replay", "calls", "-k", "torch.flash", "-k", "cpu.flash", "--dtype", "f32,f16,bf16")
    assert [kernel["verdicts"] for kernel in report["kernels"]] == [{"pass": 3 * calls}] * 2
    assert cli.json("replay", "calls", "-k", "zoo.lazy_rescale", "--dtype", "f16", code=1)["findings"]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_real_models_that_were_captured_under_autocast_pass(cli, dtype):
    """T5 adds a float bias to its scores, and in training mode both have dropout."""
    script = f"""
import attnfuzz, torch
from transformers import AutoModel, AutoTokenizer

text = open({str(ROOT / "docs/verdict.md")!r}).read()
for name in ("distilbert/distilgpt2", "google-t5/t5-small"):
    model = AutoModel.from_pretrained(name, attn_implementation="sdpa")
    model = getattr(model, "encoder", model)
    batch = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt", truncation=True, max_length=200)
    with attnfuzz.capture("calls"), torch.autocast("cpu", torch.{dtype}), torch.no_grad():
        model.eval()(**batch), model.train()(**batch)
"""
    environment = {**cli.env, "PYTHONPATH": str(ROOT / "python")}
    subprocess.run([environment_python("transformers"), "-c", script], cwd=cli.folder, env=environment, check=True)
    report = cli.json("judge", "calls")
    assert [result["verdict"] for result in report["results"]] == ["pass"] * 12 and len(report["left_out"]) == 12
    assert sum(result["case"].get("mask") == "additive" for result in report["results"]) >= 6
