"""--invariant: pairs of calls whose bits must agree, from the search to the script, the summary and drift."""

import json
import sys

import pytest
from conftest import compile_plugin, numpy_kernel, unusual
from test_emit import CPU_PLUGIN, ZOO, compile_program, emit, execute, run_script
from test_report import report

import attnfuzz

NAMES = ["repeat", "batch", "chunks", "placement", "hidden"]
BROKEN = {name: entry for name, entry in ZOO.items() if "invariant" in entry}
QUICK = ("odd_sequences_backwards", "tile_follows_page", "values_by_tile_peak")
SMALL = ["--only", "dtype=f32 batch<=4 q_heads<=2 q_len<=8 kv_len<=12 head_dim<=8 no-corners"]
NUDGE = "out = np.nextafter(out.astype(q.dtype), np.inf)"
CAUSAL = "bias = np.where(np.tri(q.shape[2], keys) + (not is_causal), 0, -np.inf)"

# By invariant: when a NumPy kernel nudges its output, and a case on which that breaks it.
NUDGES = {
    "repeat": ("len(calls) % 2", {}),
    "batch": ("len(q) > 2", {"batch": 3}),
    "chunks": ("q.shape[2] == 1", {"q_len": 2, "kv_len": 2, "causal": "top_left"}),
    "placement": ("not k.flags.c_contiguous", {"q_heads": 2, "kv_len": 2, "k_strides": "transposed"}),
    "hidden": ("k[0, 0, -1, 0] > 0", {"kv_len": 2, "causal": "top_left"}),
}


def write_kernel(cli, condition="False", declared=""):
    cli.write("mine.py", numpy_kernel(CAUSAL, f"if {condition}: {NUDGE}", "is_causal=False", declared))
    return "mine.py:attend"


def tallies(result):
    return result["kernels"][0]["covered"]["invariants"]


def slow_but(*quick):
    return [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in BROKEN]


def test_the_zoo_has_two_kernels_that_break_each():
    assert sorted(entry["invariant"] for entry in BROKEN.values()) == sorted(2 * NAMES)


@pytest.mark.parametrize("name", BROKEN)
def test_a_witness_breaks_its_own_invariant_and_fails_only_on_a_promise(cli, name):
    invariant, arguments = BROKEN[name]["invariant"], ["repro", json.dumps(BROKEN[name]["witness"]), "-k"]
    [finding] = cli.json(*arguments, f"zoo.{name}", "--invariant", invariant, code=1)["findings"]
    assert (finding["kind"], finding["invariant"]) == ("bits-differ", invariant)
    assert tallies(cli.json(*arguments, "zoo.ok_delta_from_output", "--invariant", invariant))[invariant]["pairs"] > 0


@pytest.mark.parametrize("name", slow_but(*QUICK))
def test_a_search_finds_one_finding_for_a_broken_promise_and_none_without_it(cli, name):
    invariant, kernel = BROKEN[name]["invariant"], f"zoo.{name}"
    runs = 400 if name in QUICK else 8000
    assert cli.fuzz(kernel, runs=runs)["findings"] == []
    [finding] = cli.fuzz(kernel, "--invariant", invariant, runs=runs, code=1)["findings"]
    assert (finding["kind"], finding["invariant"], finding["minimal"]) == ("bits-differ", invariant, True)
    assert cli.sql("SELECT invariant FROM findings") == [{"invariant": invariant}]
    assert cli.sql("SELECT 1 FROM results WHERE verdict = 'bits-differ'")
    assert cli.json("repro", finding["id"], code=1)["findings"][0]["id"] == finding["id"]


def test_the_smallest_pair_says_what_it_needs_and_how_far_apart_it_is(cli):
    large = {"dtype": "f16", "form": "packed", "batch": 9, "q_heads": 2, "q_len": 3, "kv_len": 700, "head_dim": 16}
    text = cli("minimize", json.dumps(large), "-k", "zoo.splits_from_batch", "--invariant", "batch", code=1).stdout
    [finding] = cli.json("findings")["findings"]
    assert unusual(finding["case"]).keys() - {"seed"} == {"batch", "kv_len"}
    assert "bits-differ, breaking batch" in text and " alone: " in text and " ulp); " in text
    assert finding["needs"] == "batch 4 or more (3 passes); kv_len 257 or more (256 passes)"


def test_gradients_that_are_left_to_chance_are_told_from_the_forward_pass(cli):
    only = ["--only", "backward=yes dtype=f32 kv_len=65..200 q_len<=8 head_dim<=8"]
    result = cli.fuzz("zoo.dq_in_arrival_order", "--invariant", "repeat", *only, runs=30, code=1)
    [finding] = result["findings"]
    assert (finding["output"], finding["case"]["kv_len"]) == ("dq", 65) and "in gradients only" in result["text"]


def test_an_order_of_sums_shows_in_an_output_of_16_bits_and_can_be_bisected(cli):
    step = "-1 if len(q) > 2 and keys > 8 else 1"
    total = f"(weights[..., None] * v[:, :, None]).astype('f4')[:, :, :, :: {step}].cumsum(3)[:, :, :, -1]"
    cli.write("mine.py", numpy_kernel(after=f"out = {total} / weights.sum(3)[..., None]"))
    only = "dtype=f16 batch=2..4 q_heads=1 q_len=1 kv_len=8..16 head_dim<=2 contiguous no-corners"
    [finding] = cli.fuzz("mine.py:attend", "--invariant", "batch", "--only", only, runs=200, code=1)["findings"]
    assert unusual(finding["case"]).keys() - {"seed"} == {"dtype", "batch", "kv_len", "values"}
    assert finding["needs"].startswith("batch 3 or more (2 passes); kv_len 9 or more (8 passes)")

    broken = (cli.folder / "mine.py").read_text()
    cli.git("init", "-q")
    for subject, source in [("good", broken.replace(step, "1")), ("to blame", broken), ("later", broken + "#")]:
        cli.write("mine.py", source)
        cli.git("add", "mine.py")
        cli.git("commit", "-qm", subject)
    assert cli.json("bisect", finding["id"], "--good", "HEAD~2")["commit_id"] == cli.git("rev-parse", "HEAD~1")


def test_the_invariant_kernel_keeps_all_five_and_the_fastest_does_not(cli):
    held = tallies(cli.fuzz("cpu.invariant", "--strict", runs=500))
    assert all(held[name]["promised"] and held[name]["pairs"] > 50 and not held[name]["differ"] for name in NAMES)
    [finding] = cli.fuzz("cpu.flash", "--invariant", "all", "--first", code=1)["findings"]
    assert finding["invariant"] == "chunks"


@pytest.mark.parametrize("name", slow_but("tuned_by_first_call", "dq_in_arrival_order"))
def test_a_program_makes_both_calls(cli, name):
    entry = BROKEN[name]
    assert emit(cli, entry["witness"], f"zoo.{name}", "cpp", "--invariant", entry["invariant"]) == "bits-differ"
    compile_program(cli)
    code, output = execute("./repro", folder=cli.folder)
    assert code == 1 and "in the other call" in output
    assert execute("./repro", CPU_PLUGIN, "invariant", folder=cli.folder)[0] == 0


@pytest.mark.parametrize(
    ("invariant", "condition", "case"),
    [(name, *nudge) for name, nudge in NUDGES.items()]
    + [("repeat", "(1, 1, 11, 5) in calls", {"head_dim": 5, "before": [{"kv_len": 11, "head_dim": 5}]})],
)
def test_a_script_makes_both_calls(cli, invariant, condition, case):
    kernel = write_kernel(cli, condition, f'invariant="{invariant}", strides=True')
    assert emit(cli, case, kernel, "python") == "bits-differ"
    code, output = run_script(cli)
    assert code == 1 and "in the other call" in output
    write_kernel(cli)
    code, output = run_script(cli)
    assert code == 0 and output.startswith("ok ")


def test_a_promise_may_stand_in_the_project_file_or_a_descriptor(cli):
    case = json.dumps(ZOO["splits_from_batch"]["witness"])
    cli.write("attnfuzz.toml", '[kernel."zoo.splits_from_batch"]\ninvariant = ["repeat", "Batch"]\n')
    assert cli.json("replay", case, "-k", "zoo.splits_from_batch", code=1)["findings"][0]["invariant"] == "batch"
    source = cli.write(
        "mine.c",
        """#include "attnfuzz_plugin.h"
        static int32_t run(const attnfuzz_call* call) { return attnfuzz_decline(call, ATTNFUZZ_REFUSED, "no"); }
        static const attnfuzz_kernel kernel = {.size = sizeof kernel, .name = "mine", .run = run, .invariant = "bach"};
        static const attnfuzz_plugin plugin = {ATTNFUZZ_ABI_MAJOR, ATTNFUZZ_ABI_MINOR, 1, &kernel};
        const attnfuzz_plugin* attnfuzz_get_plugin(void) { return &plugin; }""",
    )
    assert "did you mean 'batch'?" in cli.error("fuzz", "-k", compile_plugin(source, cli.folder / "mine.so"))
    with pytest.raises(ValueError, match="did you mean 'chunks'"):
        attnfuzz.kernel(invariant="chunk")


def test_a_promise_that_no_pair_tests_is_no_pass(cli):
    message = cli.error("fuzz", "-k", "cpu.flash", "--invariant", "chunks", "--only", "causal=none", "--runs", 30)
    assert "no pair of calls tested --invariant" in message and "causal attention" in message


def test_a_kernel_that_does_not_repeat_has_one_finding(cli):
    kernel = write_kernel(cli, "random.Random(len(calls)).random() < 0.5")
    [finding] = cli.fuzz(kernel, "--invariant", "all", *SMALL, runs=100, code=1)["findings"]
    assert finding["invariant"] == "repeat" and 0 < finding["recurred"] < finding["reruns"]


def test_a_related_call_that_crashes_is_a_finding_of_its_own_unless_only_leaves_it_out(cli):
    cli.write("mine.py", numpy_kernel("if len(q) == 1 and keys == 11: os.abort()"))
    arguments = [json.dumps({"batch": 2, "kv_len": 11}), "-k", "mine.py:attend", "--invariant", "batch"]
    [finding] = cli.json("replay", *arguments, code=1)["findings"]
    assert (finding["kind"], finding["invariant"], unusual(finding["case"])) == ("crash", None, {"kv_len": 11})
    cli("replay", *arguments, "--only", "batch>=2")


def test_a_finding_stays_open_without_the_flag_may_be_known_and_is_fixed_with_the_kernel(cli):
    kernel = write_kernel(cli, "len(q) > 2")
    promised = [kernel, "--invariant", "batch", *SMALL]
    [finding] = cli.fuzz(*promised, runs=100, code=1)["findings"]
    known = cli.list_as_known()
    assert cli.fuzz(*promised, "--known", known, runs=100, seed=2)["findings"][0]["known"] == "reported"
    write_kernel(cli, "(len(q) > 2) != (q.shape[2] == 1)")
    assert cli.fuzz(kernel, *SMALL, runs=20)["kernels"][0]["fixed"] == []
    others = cli.fuzz(*promised, "--invariant", "chunks", "--known", known, runs=100, code=1)["findings"]
    assert [other["invariant"] for other in others if other["fails_run"]] == ["chunks"]
    write_kernel(cli)
    assert finding["id"] in cli.fuzz(*promised, runs=20)["kernels"][0]["fixed"]


def test_every_search_says_which_held_and_drift_sees_one_stop(cli):
    first = cli.fuzz(write_kernel(cli), *SMALL, "--commit", "1.0", runs=2500)
    assert all(
        tally["pairs"] > 0 and not tally["promised"] for name, tally in tallies(first).items() if name != "placement"
    )
    assert sum(tally["pairs"] for tally in tallies(first).values()) < first["cases"] / 10
    second = cli.fuzz(write_kernel(cli, "len(q) > 1"), *SMALL, "--commit", "1.1", runs=2500)
    assert second["findings"] == [] and "bits held  repeat" in second["text"] and "bits broke batch (" in second["text"]
    for names in ([], ["1.0", "1.1"]):
        [change] = cli.json("drift", *names)["invariants"]
        assert (change["invariant"], change["worse"], change["old"]["differ"]) == ("batch", True, 0)
    assert "batch stopped holding" in cli("drift").stdout and "--invariant batch" in change["rerun"]
    assert "batch started holding" in cli("drift", "1.1", "1.0").stdout
    assert report(cli).kernels["mine.py:attend"]["covered"]["invariants"] == tallies(second)


def test_assert_invariant(cli, monkeypatch):
    monkeypatch.chdir(cli.folder)
    kernel = write_kernel(cli, "len(q) > 2")
    settings = {"runs": 60, "seed": 1, "jobs": 1, "only": SMALL[1], "python": sys.executable}
    assert not attnfuzz.assert_invariant(kernel, ["repeat", "hidden"], **settings).failed
    with pytest.raises(AssertionError, match=r"(?s)breaking batch.*batch 3 or more"):
        attnfuzz.assert_invariant(kernel, "batch", **settings)
    with pytest.raises(ValueError, match="no pair of calls tested chunks"):
        attnfuzz.assert_invariant(kernel, "repeat,chunks", **settings | {"only": SMALL[1] + " causal=none"})
