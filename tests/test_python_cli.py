"""Python kernels through the command line."""

import json
from pathlib import Path

import pytest

pytest.importorskip("torch", reason="Python kernels need PyTorch")

KERNELS = Path(__file__).parent / "kernels"
EXAMPLE = Path(__file__).parents[1] / "examples" / "naive_attention.py"
SMALL = {"q_heads": 2, "q_len": 3, "kv_len": 6, "head_dim": 8}


def attempt(cli, *arguments):
    """Returns the exit code and the JSON output."""
    done = cli(*arguments, "--json", code=None)
    return done.returncode, json.loads(done.stdout)


@pytest.mark.parametrize(
    "kernel",
    [
        "torch.math",
        f"{KERNELS}/styles.py:flash_attn_func",
        f"{KERNELS}/styles.py:flash_attn_varlen_func",
        f"{KERNELS}/styles.py:flash_attn_with_kvcache",
        f"{KERNELS}/styles.py:padded_blocks",
        f"{KERNELS}/declared.py:in_numpy",
    ],
    ids=lambda kernel: kernel.rpartition(":")[2],
)
def test_a_correct_kernel_passes(cli, kernel):
    code, output = attempt(
        cli, "fuzz", "-k", kernel, "--runs", 150, "--seed", 1, "--jobs", 1, "--only", "no-corners batch<=8 kv_len<=2000"
    )
    assert (code, output["findings"]) == (0, [])


@pytest.mark.parametrize(
    ("function", "fields", "kind"),
    [
        ("is_causal_bottom_right", {"causal": "top_left"}, "over-budget"),
        ("heads_by_remainder", {"q_heads": 4, "kv_heads": 2}, "over-budget"),
        ("skips_last_row", {}, "memory"),
        ("drops_a_channel", {}, "error"),
        ("crashes", {}, "crash"),
        ("exits", {}, "crash"),
    ],
)
def test_a_fault_is_a_finding(cli, function, fields, kind):
    code, output = attempt(cli, "repro", json.dumps({**SMALL, **fields}), "-k", f"{KERNELS}/faulty.py:{function}")
    assert (code, [finding["kind"] for finding in output["findings"]]) == (1, [kind])


def test_the_example_passes_in_f32(cli):
    assert attempt(cli, "repro", json.dumps({**SMALL, "causal": "top_left"}), "-k", f"{EXAMPLE}:attend")[0] == 0


def test_a_function_that_accepts_no_call_gets_a_wrapper_to_fill_in(cli):
    done = cli("fuzz", "-k", f"{KERNELS}/faulty.py:never_works", code=None)
    assert done.returncode == 2
    assert "expected five axes" in done.stderr and "def attend(" in done.stderr
