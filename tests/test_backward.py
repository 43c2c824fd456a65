"""The backward pass, from a function's graph to findings, reproducers, recordings and history."""

import json
import re

import numpy as np
import pytest
import torch
from conftest import numpy_kernel
from safetensors.torch import load_file, save_file
from test_emit import CPU_PLUGIN, ZOO, assert_passes, compile_program, emit, execute, run_script

import attnfuzz

MINE = "mine.py:attend"
SMALL = ["--only", "batch<=3 q_heads<=4 q_len<=40 kv_len<=40 head_dim<=16 v_dim<=16", "--no-corners"]
CASE = {"dtype": "f16", "batch": 2, "q_heads": 2, "q_len": 5, "kv_len": 7, "head_dim": 5, "backward": "yes"}

AUTOGRAD = """
import torch
import attnfuzz

def eager(q, k, v):
    return ((q.double() @ k.double().mT / q.shape[3] ** 0.5).softmax(3) @ v.double()).to(q.dtype)

class Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, v):
        ctx.save_for_backward(q, k, v)
        return eager(q, k, v)

    @staticmethod
    def backward(ctx, dout):
        inputs = [x.detach().requires_grad_() for x in ctx.saved_tensors]
        with torch.enable_grad():
            dq, dk, dv = torch.autograd.grad(eager(*inputs), inputs, dout)
        {fault}
        return dq, dk, dv

@attnfuzz.kernel(layout="BHSD", dtypes="f32,f16", grouped=False, lse=False)
def attend(q, k, v):
    return {call}
"""


def autograd_kernel(fault="pass", call="Fused.apply(q, k, v)"):
    return AUTOGRAD.format(fault=fault, call=call)


def returning_kernel(fault="pass"):
    """A NumPy function that takes dout, and starts far sooner than one in PyTorch."""
    backward = f"""if dout is not None:
        p, g = weights / weights.sum(3, keepdims=True), dout.astype("f8")
        ds = p * (g @ v.astype("f8").swapaxes(2, 3) - (g * out).sum(3, keepdims=True)) / q.shape[3] ** 0.5
        dq, dk, dv = ds @ k, ds.swapaxes(2, 3) @ q, p.swapaxes(2, 3) @ g
        {fault}
        return out.astype(q.dtype), tuple(x.astype(q.dtype) for x in (dq, dk, dv))"""
    return numpy_kernel(after=backward, parameters="dout=None")


def backward_results(cli):
    return cli.sql("SELECT count(*) AS n FROM results WHERE backward AND verdict = 'pass'")[0]["n"]


def test_a_backward_pass_of_its_own_is_tested_unless_that_is_turned_off(cli):
    cli.write("mine.py", autograd_kernel("dk[:, :, 3:] *= 0.9"))
    run = cli.fuzz(MINE, *SMALL, "--no-backward", runs=20)
    assert "not tested the backward pass of Fused" in run["text"] and backward_results(cli) == 0
    run = cli.fuzz(MINE, *SMALL, runs=40, code=1)
    (finding,) = run["findings"]
    assert (finding["output"], finding["case"]["kv_len"], finding["case"]["q_len"]) == ("dk", 4, 1)
    assert cli.sql("SELECT output FROM findings") == [{"output": "dk"}]

    cli("repro", finding["id"], "--emit", "python", "-o", "bug.py")
    code, printed = run_script(cli)
    assert code == 1 and "FAIL dk[" in printed
    cli.write("mine.py", autograd_kernel())
    assert_passes(run_script(cli))


@pytest.mark.parametrize("layout", [pytest.param("BSHD", marks=pytest.mark.slow), "BSH"])
def test_a_backward_pass_is_found_in_every_layout(cli, layout):
    arrange = "x.transpose(1, 2)" if layout == "BSHD" else "x.unflatten(2, (num_heads, -1)).transpose(1, 2)"
    call = f"Fused.apply(*({arrange} for x in (q, k, v))).transpose(1, 2)" + ".flatten(2)" * (layout == "BSH")
    source = autograd_kernel("dk = dk * 0.9", call).replace("BHSD", layout)
    cli.write("mine.py", source.replace("attend(q, k, v)", "attend(q, k, v, num_heads)") if layout == "BSH" else source)
    run = cli.fuzz(MINE, *SMALL, "--effort", 0, "--first", runs=40, code=1)
    assert run["findings"][0]["output"] == "dk"
    cli("repro", run["findings"][0]["id"], "--emit", "python", "-o", "bug.py")
    code, printed = run_script(cli)
    assert code == 1 and "FAIL dk[" in printed


def test_plain_operators_are_differentiated_on_request(cli):
    cli.write("mine.py", autograd_kernel(call="eager(q, k, v)"))
    cli.fuzz(MINE, *SMALL, runs=20)
    assert backward_results(cli) == 0
    cli.fuzz(MINE, *SMALL, "--backward", runs=100)
    assert backward_results(cli) > 20


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        (autograd_kernel("raise NotImplementedError('inference only')"), "inference only"),
        pytest.param(autograd_kernel("__import__('os').abort()"), "crashed or hung", marks=pytest.mark.slow),
        pytest.param(autograd_kernel(call="eager(q, k, v).detach()"), "does not require grad", marks=pytest.mark.slow),
        (numpy_kernel(), "dout"),
        (numpy_kernel(parameters="dout=None"), "(dq, dk, dv)"),
    ],
    ids=["raises", "crashes", "detached", "numpy", "returns none"],
)
def test_without_gradients_the_summary_says_why_and_the_forward_pass_is_tested(cli, source, reason):
    cli.write("mine.py", source)
    (kernel,) = cli.fuzz(MINE, *SMALL, "--backward", runs=20)["kernels"]
    assert reason in kernel["untested_backward"] and kernel["verdicts"]["pass"] > 10


def test_a_plugin_without_the_second_entry_runs_forward(cli):
    (kernel,) = cli.fuzz("cpu.math", *SMALL, "--backward", runs=50)["kernels"]
    assert "no entry point" in kernel["untested_backward"] and backward_results(cli) == 0
    assert "exclude each other" in cli.error("fuzz", "-k", "cpu.flash", "--backward", "--no-backward")


def test_a_wrong_forward_pass_is_one_finding(cli):
    cli.write("mine.py", returning_kernel().replace("calls.append(k.shape)", "v = v * (1 + (k.shape[2] > 20))"))
    (finding,) = cli.fuzz(MINE, *SMALL, runs=200, code=1)["findings"]
    assert finding["output"] == "out"


def test_a_known_gradient_hides_no_other(cli):
    cli.write("mine.py", returning_kernel("dv *= 1.1"))
    (finding,) = cli.fuzz(MINE, *SMALL, runs=60, code=1)["findings"]
    assert '"output":"dv"' in cli.list_as_known().read_text().replace(" ", "")
    cli.fuzz(MINE, *SMALL, "--known", "known.txt", runs=60)
    cli.write("mine.py", returning_kernel("dv *= 1.1; dq *= 1.1"))
    findings = cli.fuzz(MINE, *SMALL, "--known", "known.txt", runs=60, code=1)["findings"]
    assert [each["output"] for each in findings if each["id"] != finding["id"]] == ["dq"]


def test_an_allowance_for_one_output_loosens_no_other(cli):
    case = json.dumps(ZOO["dv_summed_in_t"]["witness"])
    (finding,) = cli.json("replay", case, "-k", "zoo.dv_summed_in_t", code=1)["findings"]
    assert finding["output"] == "dv" and "dv:low-sums" in finding["fits"]
    cli("replay", case, "-k", "zoo.dv_summed_in_t", "--allow", "dk:low-sums", code=1)
    cli("replay", case, "-k", "zoo.dv_summed_in_t", "--allow", "dv:low-sums")
    assert "dw" in cli.error("replay", case, "-k", "cpu.flash", "--allow", "dw:low-sums")

    for name, allow in [("plain", []), ("loose", ["--allow", "dv:low-sums"])]:
        cli("export", json.dumps(CASE), "-o", f"{name}.safetensors", *allow)
    plain, loose = (load_file(cli.folder / f"{name}.safetensors") for name in ("plain", "loose"))
    assert [name for name in plain if not plain[name].equal(loose[name])] == ["budget_dv"]


@pytest.mark.parametrize(
    ("fault", "verdict", "sign"),
    [
        ("dq[1, 1, 2, 3] += 0.1", "over-budget", r"FAIL dq\[1, 1, 2, 3\]"),
        ("dv[0, 0, 6] = np.nan", "nonfinite", r"FAIL dv\[0, 0, 6, .*nan"),
        ("dout[0, 0, 0, 0] = 9", "memory", r"FAIL memory is wrong.*dout"),
    ],
)
def test_a_script_fails_until_the_returned_gradients_are_right(cli, fault, verdict, sign):
    cli.write("mine.py", returning_kernel(f"if q.shape[3] == 5: {fault}"))
    assert emit(cli, CASE, MINE, "python") == verdict
    code, printed = run_script(cli)
    assert code == 1 and re.search(sign, printed), printed
    cli.write("mine.py", returning_kernel())
    assert_passes(run_script(cli))


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name == "sink_gradient_of_last" else pytest.mark.slow)
        for name, entry in ZOO.items()
        if entry["kind"] == "gradient"
    ],
)
def test_a_program_calls_both_entries(cli, name):
    assert emit(cli, ZOO[name]["witness"], f"zoo.{name}", "cpp") != "pass"
    compile_program(cli)
    code, printed = execute("./repro", folder=cli.folder)
    assert code == 1 and re.search(r"FAIL d(q|k|v|sinks)\b", printed), printed
    assert_passes(execute("./repro", CPU_PLUGIN, "flash", folder=cli.folder))


@pytest.fixture
def call():
    """q, k and v, dout, and the output and gradients by PyTorch in f64, of a causal call with groups."""
    generator = torch.Generator().manual_seed(1)
    q, k, v, dout = (torch.randn(2, heads, 9, 8, generator=generator).half() for heads in (4, 2, 2, 4))
    leaves = [x.double().requires_grad_() for x in (q, k, v)]
    out = torch.nn.functional.scaled_dot_product_attention(*leaves, is_causal=True, enable_gqa=True)
    return (q, k, v), dout, out.detach(), torch.autograd.grad(out, leaves, dout.double())


@pytest.mark.parametrize("layout", ["BHSD", "BSHD"])
def test_assert_close_and_reference_take_gradients(call, layout):
    def laid_out(*tensors):
        return [x.transpose(1, 2) if layout == "BSHD" else x for x in tensors]

    inputs, (dout, out), (dq, dk, dv) = laid_out(*call[0]), laid_out(*call[1:3]), laid_out(*call[3])
    keywords = {"is_causal": True, "layout": layout, "dout": dout}
    exact = attnfuzz.reference(*inputs, **keywords)
    torch.testing.assert_close(exact.grads, (dq, dk, dv), rtol=0, atol=1e-12)
    assert all(((budget > 0) & (budget < 0.2)).all() for budget in exact.grad_budgets)

    out, dq, dk, dv = (x.half() for x in (out, dq, dk, dv))
    attnfuzz.assert_close(out, *inputs, grads=(dq, dk, dv), **keywords)
    attnfuzz.assert_close(out, *inputs, grads=(None, dk, None), **keywords)
    with pytest.raises(AssertionError, match=r"dk\["):
        attnfuzz.assert_close(out, *inputs, grads=(dq, dk * 1.05, dv), **keywords)
    with pytest.raises(AssertionError, match="dv has shape"):
        attnfuzz.assert_close(out, *inputs, grads=(dq, dk, dq), **keywords)
    with pytest.raises(TypeError, match="both dout= and grads="):
        attnfuzz.assert_close(out, *inputs, **keywords)
    with pytest.raises(ValueError, match="every gradient in grads is None"):
        attnfuzz.assert_close(out, *inputs, grads=[x.grad for x in inputs], **keywords)


def test_a_recording_is_judged_replayed_and_shrunk_with_its_gradients(cli, call):
    inputs, dout, out, gradients = call
    arrays = dict(zip(["q", "k", "v", "dout", "out", "dq", "dk", "dv"], [*inputs, dout, out, *gradients]))
    arrays = {name: x.half().contiguous() for name, x in arrays.items()}
    save_file(arrays, cli.folder / "right.safetensors", {"causal": "top_left"})
    save_file({**arrays, "dv": arrays["dv"].flip(2)}, cli.folder / "wrong.safetensors", {"causal": "top_left"})
    cli("judge", "right.safetensors")
    assert cli.json("judge", "wrong.safetensors", code=1)["results"][0]["output"] == "dv"
    cli("replay", "right.safetensors", "-k", "cpu.flash")
    cli.write("mine.py", returning_kernel("dq[..., 2] = 0"))
    save_file(
        {name: arrays[name][:, :2].contiguous() for name in ("q", "k", "v", "dout")}, cli.folder / "a.safetensors"
    )
    (finding,) = cli.json("replay", "a.safetensors", "-k", MINE, code=1)["findings"]
    assert (finding["output"], finding["case"]["head_dim"]) == ("dq", 3)
    cli("repro", finding["id"], code=1)


def test_gradients_in_every_form_come_back_from_a_file(cli):
    lengths = {"q_lens": [5, 2], "kv_lens": [7, 3]}
    forms = [{"layout": "BSH"}, {"layout": "BSHD", "sinks": "near"}, {"form": "sparse", "block_q": 2, "block_k": 2}]
    forms += [{"form": "padded", **lengths}, {"form": "packed", "kv_heads": 1, **lengths}]
    cli.write("cases.jsonl", "\n".join(json.dumps(CASE | form) for form in forms))
    for file in cli.json("export", "cases.jsonl", "-o", "all/", "--format", "npy")["files"]:
        folder = cli.folder / file["file"]
        for answer in list(folder.glob("answer*.npy")):
            np.save(folder / (answer.name[7:] if "_" in answer.name else "out.npy"), np.load(answer))
    assert [result["verdict"] for result in cli.json("judge", "all")["results"]] == ["pass"] * len(forms)
    assert cli.sql("SELECT count(*) AS n, max(ratio) < 1e-3 AS exact FROM gradients") == [{"n": 16, "exact": 1}]


def test_the_suite_passes(cli):
    (kernel,) = cli.json("replay", "training", "-k", "cpu.flash")["kernels"]
    assert kernel["verdicts"] == {"pass": 100}


def test_drift_bisect_a_baseline_and_the_report_see_a_gradient_get_worse(cli):
    cases = [CASE | {"q_len": 24 + n, "kv_len": 40, "head_dim": 16, "seed": n} for n in range(24)]
    cli.write("cases.jsonl", "\n".join(map(json.dumps, cases)))
    cli.write(".gitignore", "*.db*\n__pycache__\n*.baseline\n")
    cli.git("init", "-q")
    for name, fault in [("old", "pass"), ("same", "dk = +dk"), ("loss", "dk *= 1.001"), ("new", "dk = dk * 1.001")]:
        cli.write("mine.py", returning_kernel(fault))
        cli.git("add", ".")
        cli.git("commit", "-qm", name)
        cli.git("tag", name)
        if name in ("old", "new"):
            cli("replay", "cases.jsonl", "-k", MINE)
        if name == "old":
            cli("drift", "--baseline", "kept.baseline", "--accept")

    for sides in (["old", "new"], ["--baseline", "kept.baseline"]):
        changes = cli.json("drift", *sides, code=1)["changes"]
        assert "dk_rms" in {change["metric"] for change in changes} <= {"dk_rms", "dk_bias", "time"}
    found = cli("bisect", "--drift", "-k", MINE, "--good", "old", "--metric", "dk_rms", "--cases", "cases.jsonl")
    assert cli.git("rev-parse", "loss")[:7] in found.stdout
    cli("report", "-o", "report.html")
    assert re.search(r'"output":\s*"dk"', (cli.folder / "report.html").read_text())


def test_bench_times_both_passes(cli):
    cli.write("cases.jsonl", "\n".join(json.dumps(CASE | {"backward": word}) for word in ("no", "yes")))
    forward, both = cli.json("bench", "cases.jsonl", "-k", "cpu.flash", "--repetitions", 5)["timings"]
    assert both["flops"] == 3.5 * forward["flops"]


SPOILS_ONE_HEAD = """
import torch
import attnfuzz

@attnfuzz.kernel(layout="BHSD", dtypes="f32", grouped=False, lse=False)
def attend(q, k, v, dout=None):
    inputs = [x.detach().requires_grad_() for x in (q, k, v)]
    with torch.enable_grad():
        out = torch.nn.functional.scaled_dot_product_attention(*inputs)
    if dout is None:
        return out.detach()
    dq, dk, dv = torch.autograd.grad(out, inputs, dout)
    if q.shape[1] == 16:
        {fault}
    return out.detach(), (dq, dk, dv)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "kind"), [("dk[0, 1, 7] = torch.nan", "nonfinite"), ("dq[0, 1].view(torch.uint8).fill_(0xFE)", "memory")]
)
def test_a_wild_gradient_fails_a_head_that_the_sample_leaves_out(cli, fault, kind):
    case = json.dumps({"q_heads": 16, "q_len": 3000, "kv_len": 3000, "head_dim": 8, "backward": "yes"})
    cli.write("mine.py", SPOILS_ONE_HEAD.format(fault="dk[0, 1, 7] += 1"))  # It passes, so that head is left out.
    cli("repro", case, "-k", MINE)
    cli.write("mine.py", SPOILS_ONE_HEAD.format(fault=fault))
    (finding,) = cli.json("repro", case, "-k", MINE, code=1)["findings"]
    assert finding["kind"] == kind


def test_max_rms_holds_where_a_gradient_is_undecided(cli):
    case = {"dtype": "bf16", "q_len": 32, "kv_len": 40, "head_dim": 4, "v_dim": 128, "backward": "yes"}
    command = [
        "repro",
        json.dumps({**case, "scores": "needle_last", "score_gain": -2}),
        "-k",
        "cpu.flash",
        "--allow",
        "low-scores",
    ]
    cli(*command, code=None)
    assert cli.sql("SELECT verdict FROM results") == [{"verdict": "undecided"}]
    assert cli.json(*command, "--max-rms", 0.01, code=1)["findings"][0]["kind"] == "inaccurate"
