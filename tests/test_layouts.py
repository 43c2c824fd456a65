"""Memory as models and servers lay it out, for functions that never promised to take it."""

import subprocess
import sys

import pytest
from conftest import ROOT

pytest.importorskip("torch", reason="Python kernels need PyTorch")

KERNELS = ROOT / "tests/kernels/serving.py"


def search(cli, name, *flags, code=0):
    return cli.fuzz(f"{KERNELS}:{name}", "--no-corners", "--only", "kv_len<=300", *flags, runs=120, code=code)


def test_an_exception_on_a_view_is_a_refusal_even_under_strict(cli):
    kernel = search(cli, "needs_contiguous", "--strict")["kernels"][0]
    assert kernel["verdicts"]["refused"] > 0 and "view" in kernel["refusals"][0]["message"]


def test_vllms_names_for_the_lengths_of_a_paged_call_need_no_wrapper(cli):
    (kernel,) = search(cli, "in_vllms_words")["kernels"]
    assert kernel["covered"]["counts"]["form"]["paged"] > 50 and kernel["refused"] == 0


def test_an_exception_that_the_plain_call_raises_too_is_a_finding(cli):
    case = '{"layout":"BSHD","q_heads":2,"kv_len":201,"k_strides":"transposed"}'
    (finding,) = cli.json("repro", case, "-k", f"{KERNELS}:raises_on_any_long_call", code=1)["findings"]
    assert finding["kind"] == "error"


def test_a_wrong_answer_on_a_view_is_a_finding_unless_the_function_opts_out(cli):
    findings = search(cli, "assumes_contiguous", code=1)["findings"]
    assert findings and all("strides" in finding["features"] for finding in findings)
    assert search(cli, "opts_out")["findings"] == []


def test_spare_rows_are_drawn_and_shrunk(cli):
    (finding,) = search(cli, "longest_is_full", "--first", code=1)["findings"]
    assert finding["case"]["spare_keys"] == 1 and "spare rows in K and V" in finding["needs"]


def test_far_pages_go_only_to_a_function_that_can_afford_them(cli):
    far = "SELECT count(*) AS n FROM results WHERE json_extract(case_line, '$.page_order') = 'far'"
    never_drawn = search(cli, "copies_the_pool")["kernels"][0]["never_drawn"]
    assert "does not name" in never_drawn["page_order=far"] and cli.sql(far) == [{"n": 0}]
    assert "page_order=far" not in search(cli, "paged")["kernels"][0]["never_drawn"]
    assert cli.sql(far) != [{"n": 0}]


def test_padded_rows_are_judged_under_a_declared_rule(cli):
    case = '{"form":"padded","layout":"BSHD","q_lens":[2,1],"kv_len":3}'
    cli("repro", case, "-k", f"{KERNELS}:padded")
    cli("repro", case, "-k", f"{KERNELS}:zeroes_padding")
    cli("repro", case, "-k", f"{KERNELS}:zeroes_padding", "--padded-rows", "nan", code=1)
    flags = ["-k", f"{KERNELS}:padded", "--padded-rows", "zero"]
    (finding,) = cli.json("repro", case, *flags, code=1)["findings"]
    assert finding["kind"] == "empty-row" and "past its sequence's length" in finding["detail"]


@pytest.mark.parametrize(
    ("name", "case", "flags"),
    [
        ("padded", '{"form":"padded","layout":"BSHD","q_lens":[2,1],"kv_len":3}', ["--padded-rows", "zero"]),
        ("assumes_contiguous", '{"layout":"BSHD","q_len":3,"kv_len":3,"shared_buffer":"qkv"}', []),
        ("longest_is_full", '{"form":"padded","layout":"BSHD","kv_len":3,"spare_keys":2}', []),
    ],
)
def test_a_reproducer_keeps_the_layout(cli, name, case, flags):
    cli("repro", case, "-k", f"{KERNELS}:{name}", *flags, "--emit", "python", "-o", "report.py")
    done = subprocess.run([sys.executable, "report.py"], cwd=cli.folder, capture_output=True, text=True)
    assert done.returncode == 1 and "Traceback" not in done.stderr, done.stderr


def test_nan_in_freed_pages_excuses_no_error(cli):
    case = '{"form":"paged","kv_len":129,"page_size":4,"head_dim":4,"window_left":80,"freed_pages":"yes","fill":"nan"}'
    cli("repro", case, "-k", "zoo.ok_plain")
    assert cli.json("repro", case, "-k", "zoo.lone_key_dropped", code=1)["findings"][0]["kind"] == "over-budget"
