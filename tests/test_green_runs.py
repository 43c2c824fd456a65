"""Ways in which a run could end with exit code 0 and prove nothing."""

import json
import subprocess

import pytest
from conftest import ROOT, numpy_kernel

KERNEL = "mine.py:attend"
SMALL = ["--only", "dtype=f32 batch=1 q_heads=1 q_len<=4 kv_len<=80 head_dim=5"]
UNDECIDED = '{"kv_len":9,"head_dim":8,"scores":"constant","score_gain":30}'


@pytest.mark.parametrize(
    "command", [["replay", UNDECIDED], ["repro", UNDECIDED], ["fuzz", "--only", "kv_len=0", "--runs", 20]]
)
def test_a_command_that_decided_no_case_exits_2(cli, command):
    assert "nothing was" in cli.error(*command, "-k", "cpu.flash", "--only", "invalid=none", "--junit", "junit.xml")
    assert 'errors="1"' in (cli.folder / "junit.xml").read_text()


def test_rejecting_invalid_calls_is_not_enough(cli):
    cli.write("mine.py", numpy_kernel("assert False", declared="invalid=True"))
    assert "refused every ordinary case" in cli.error("replay", "{}", '{"invalid":"kv_mismatch"}', "-k", KERNEL)


@pytest.mark.parametrize(
    "command",
    [
        ["fuzz", "-k", "cpu.flash", "--runs", "20"],
        ["fuzz", "-k", "zoo.default_scale_one", "--runs", "20", "--json"],
        ["findings"],
        ["query", "SELECT * FROM results", "--csv"],
        ["cases", "drift"],
        ["judge", ROOT / "tests/fixtures/recordings/flash-bf16-09.safetensors", "--junit", "junit.xml"],
        ["--version"],
    ],
)
def test_output_that_cannot_be_written_exits_2(cli, command):
    cli.fuzz("cpu.flash", runs=20)
    with open("/dev/full", "w") as full:
        done = subprocess.run([cli.program, *command], cwd=cli.folder, stdout=full, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 2 and "No space left" in done.stderr
    assert "--junit" not in command or 'errors="1"' in (cli.folder / "junit.xml").read_text()


def hanging(numbers):
    """Counts the calls of a search in a file, since a hang ends the worker."""
    count = "with open('count', 'a') as file: file.write('.'); number = file.tell()"
    return numpy_kernel(f"{count}\n    if number in {numbers}: time.sleep(1000)")


def test_one_hang_is_a_stall(cli):
    cli.write("mine.py", hanging({10}))
    (kernel,) = cli.fuzz(KERNEL, *SMALL, "--timeout", "0.5s", runs=30)["kernels"]
    assert any("did not recur" in note for note in kernel["notes"])


@pytest.mark.parametrize(("second", "runs"), [(50, 15), (400, 400)], ids=["on the same case", "later"])
def test_a_second_hang_is_a_flaky_finding(cli, second, runs):
    cli.write("mine.py", hanging({10, second}))
    (finding,) = cli.fuzz(KERNEL, *SMALL, "--timeout", "0.5s", runs=runs, code=1)["findings"]
    assert (finding["kind"], finding["features"], finding["corner"]) == ("hang", ["flaky"], False)
    assert finding["reruns"] > finding["recurred"]


def test_hangs_add_up_over_the_jobs(cli):
    once = "if not os.path.exists(name := str(os.getppid())): open(name, 'w'); time.sleep(1000)"
    cli.write("mine.py", numpy_kernel(once))
    findings = cli.fuzz(KERNEL, *SMALL, "--timeout", "0.5s", "--jobs", 2, runs=30, code=1)["findings"]
    assert [finding["kind"] for finding in findings] == ["hang"]


def test_two_kernels_that_fail_on_one_case_keep_a_finding_each(cli):
    for name in ("a", "b"):
        cli.write(f"{name}.py", numpy_kernel(after="out *= 2 if keys > 20 else 1"))
    findings = cli.fuzz("a.py:attend", "-k", "b.py:attend", *SMALL, runs=60, code=1)["findings"]
    assert len(findings) == len(cli.sql("SELECT id FROM findings")) == 2
    unshrunk = []
    for name in ("a", "b"):
        cli.write(
            f"{name}.py",
            numpy_kernel("if keys == 1 and len(calls) > 1: os.kill(os.getppid(), 15); time.sleep(9)", "out *= 2"),
        )
        unshrunk += cli.json("replay", '{"kv_len":30}', "-k", f"{name}.py:attend", "--db", "cut.db", code=1)["findings"]
    assert [finding["minimal"] for finding in unshrunk] == [False, False] and unshrunk[0]["id"] != unshrunk[1]["id"]


@pytest.mark.parametrize("name", ["q_inner_stride", "aligned_key_loads", "empty_sequence_ends_batch"])
def test_what_a_kernel_declared_is_no_corner(cli, name):
    findings = cli.fuzz(f"zoo.{name}", "--no-corners", "--first", runs=50_000, code=1)["findings"]
    assert not findings[0]["corner"]


def test_a_fit_that_was_first_met_in_a_corner_does_not_stay_there(cli):
    (corner,) = cli.fuzz("zoo.lse_base2", "--only", "scale=0 kv_len<=2", runs=20)["findings"]
    assert corner["corner"] and corner["fits"] == ["lse-base-2"]
    assert not cli.fuzz("zoo.lse_base2", runs=100, code=1)["findings"][0]["corner"]


TRAINING = """
import functools, torch
sdpa = torch.nn.functional.scaled_dot_product_attention

class Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, v): return sdpa(q, k, v)
    @staticmethod
    def backward(ctx, out): return out, None, None

def attend(q, k, v, is_causal=False, sink=None, dropout_p=0.0, splits=1, tile=64, warps=4):
    return sdpa(q, k, v, is_causal=True) if is_causal else Fused.apply(q, k, v) * 1

bound = functools.partial(attend, warps=8)

def plain(q, k, v): return ((q.double() @ k.double().mT / q.shape[3] ** 0.5).softmax(3) @ v.double()).to(q.dtype)
"""


def test_a_summary_lists_what_was_never_varied_and_an_untested_backward_pass(cli):
    cli.write("mine.py", TRAINING)
    params = ["--param", "splits=1,2", "--param", "tile=32"]
    run = cli.fuzz("mine.py:bound", *SMALL, "--no-corners", "--no-backward", *params, runs=30)
    (kernel,) = run["kernels"]
    assert kernel["never_varied"] == ["sink=None", "dropout_p=0.0", "warps=8", "tile=32"]
    assert "sink=None, dropout_p=0.0" in run["text"] and "not tested the backward pass of Fused" in run["text"]
    (plain,) = cli.fuzz("mine.py:plain", *SMALL, runs=10)["kernels"]
    assert (plain["never_varied"], plain["untested_backward"]) == ([], None)


@pytest.mark.parametrize(
    "fault",
    [
        "out *= 1 if calls.count(k.shape) <= 2 else np.nan",
        "out = vars(attend).setdefault(str(k.shape), out)",
    ],
    ids=["right at first", "stored"],
)
@pytest.mark.parametrize("values", [{}, {"scores": "constant", "values": "constant"}], ids=["noise", "unseeded"])
def test_bench_judges_the_calls_that_it_times(cli, fault, values):
    cli.write("mine.py", numpy_kernel(after=fault))
    case = json.dumps({"kv_len": 9, "head_dim": 4, **values})
    run = cli.json("bench", case, "-k", KERNEL, "--repetitions", 1, code=1)
    assert run["timings"] == [] and run["failed"][0]["reason"].startswith("when called again")
    assert cli.sql("SELECT failed FROM totals") == [{"failed": 1}]


def test_bench_times_every_kernel_or_exits_2(cli):
    cli.write("mine.py", numpy_kernel("assert False"))
    assert "nothing was timed on mine.py" in cli.error(
        "bench", "{}", "-k", "cpu.flash", "-k", KERNEL, "--repetitions", 1
    )
