"""The bundled CUDA kernels and their zoo, through the program: under the emulator, and on a GPU if there is one."""

import json

import pytest

SMALL = "batch<=3 q_heads<=4 q_len<=140 kv_len<=300"
PATIENCE = ("--timeout", "2m")  # The emulator is far slower than any kernel that the default limit is meant for.

# Small cases of each suite that have a needle, which the emulator runs in seconds.
SMALLEST = {
    "sdpa": "q_len=512 causal=top_left values=one_hot",
    "decode": "values=one_hot",
    "cache": "q_len=1 kv_len<=200 kv_heads<=16 values=one_hot",
    "sparse": "q_len=1024 block_q=256 block_k=128 dtype=bf16 values=one_hot",
    "paged": "form=paged dtype=bf16 causal=top_left ragged_kv=yes values=one_hot",
}


def search(cli, cuda, name, *flags, runs, code=0):
    """A GPU gets ten times the cases, and of any size."""
    limits = () if cuda.real else ("--only", SMALL, *PATIENCE)
    return cli.fuzz(cuda.kernel(name), *flags, *limits, runs=runs * (10 if cuda.real else 1), code=code)


@pytest.mark.parametrize(
    ("name", "flags"),
    [("cuda.flash", ()), ("cuda.split", ("--param", "num_splits=0,1,3,7")), ("cuda_zoo.ok_plain", ())],
)
def test_a_search_of_every_form_finds_nothing(cli, cuda, name, flags):
    report = search(cli, cuda, name, "--strict", *flags, runs=400)
    [summary] = report["kernels"]
    assert (report["findings"], summary["refusals"]) == ([], [])
    assert len(summary["covered"]["counts"]["form"]) == 7
    assert summary["verdicts"]["pass"] > report["cases"] / 2


@pytest.mark.parametrize("suite", SMALLEST)
def test_the_suites_pass(cli, cuda, suite):
    limits = () if cuda.real else ("--only", SMALLEST[suite], *PATIENCE)
    report = cli.json("replay", suite, "-k", cuda.kernel("cuda.flash"), *limits)
    assert report["findings"] == []
    assert report["kernels"][0]["verdicts"]["pass"] > 0


@pytest.mark.parametrize(
    ("name", "kinds", "needs"),
    [
        ("missing_barrier", {"over-budget", "nonfinite"}, lambda case: case["kv_len"] > 64),
        ("store_past_row", {"memory", "over-budget"}, lambda case: case.get("v_dim", case["head_dim"]) % 2 == 1),
        ("stale_shared_memory", {"nonfinite", "empty-row"}, lambda case: case["kv_len"] % 16 != 0),
    ],
)
def test_a_search_finds_the_fault(cli, cuda, name, kinds, needs):
    finding = search(cli, cuda, f"cuda_zoo.{name}", "--first", "--no-corners", runs=1000, code=1)["findings"][0]
    assert finding["kind"] in kinds
    assert needs(finding["case"])


@pytest.mark.gpu
def test_a_search_finds_the_grid_limit(cli):
    """The emulator would take minutes over the large cases that pass on the way."""
    [finding] = cli.fuzz("cuda_zoo.grid_limit", "--first", "--no-corners", runs=50000, code=1)["findings"]
    assert finding["kind"] == "error"
    assert finding["case"]["batch"] * finding["case"]["q_heads"] > 65535


def test_a_launch_past_the_grid_limit_is_an_error(cli, cuda):
    case = json.dumps({"dtype": "f16", "batch": 65536})
    [finding] = cli.json("repro", case, "-k", cuda.kernel("cuda_zoo.grid_limit"), code=1)["findings"]
    assert finding["kind"] == "error"
    assert finding["detail"].startswith("invalid")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cuda.flash", "cuda.split"])
def test_the_kernels_count_past_the_grid_limit(cli, cuda, name):
    case = json.dumps({"dtype": "f16", "form": "cache", "batch": 65537, "kv_len": 2, "head_dim": 2})
    assert cli.json("repro", case, "-k", cuda.kernel(name), *PATIENCE)["kernels"][0]["verdicts"] == {"pass": 1}
