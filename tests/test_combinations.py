"""What a search covers on purpose, and what it says that it has proved."""

import json
import shlex

import pytest
from conftest import ROOT, compile_plugin, numpy_kernel

NARROW = ["--only", "plain dtype=f16 kv_len<=1024 q_len<=128 head_dim<=64 q_heads<=16 batch<=4"]


def combinations(run):
    return run["kernels"][0]["covered"]["combinations"]


def share(counts):
    return counts["met"] / counts["possible"]


def test_two_thousand_cases_meet_nearly_all_triples_and_the_shapes_of_models(cli):
    met = combinations(cli.fuzz("cpu.flash"))
    assert share(met["pairs"]) > 0.99 and share(met["triples"]) > 0.97
    (large,) = cli.sql("SELECT count(*) AS n FROM results WHERE q_heads >= 16 AND kv_len >= 512")
    assert large["n"] >= 2000 / 400


def test_each_missing_combination_can_be_searched(cli):
    run = cli.fuzz("cpu.flash", runs=30)
    met = combinations(run)
    assert len(met["missing"]) == 5 and met["rising"] and "more time will add" in run["text"]
    assert f"--only {shlex.quote(met['missing'][0])}" in run["text"]
    for only in met["missing"]:
        assert cli.fuzz("cpu.flash", "--only", only, "--no-corners", runs=5)["cases"] == 5


def test_coverage_adds_up_over_runs_of_one_commit_and_over_merged_databases(cli):
    def triples(seed, runs, commit, *flags):
        return combinations(cli.fuzz("cpu.flash", "--commit", commit, *flags, runs=runs, seed=seed))["triples"]["met"]

    first, both = triples(1, 40, "one"), triples(2, 40, "one")
    elsewhere = triples(3, 200, "one", "--db", "other.db")
    assert triples(4, 1, "two") < first < both < elsewhere
    cli("merge", "other.db")
    assert triples(5, 1, "one") > elsewhere
    (stored,) = cli.sql("SELECT covered FROM totals JOIN runs USING (run) WHERE seed = 5")
    assert json.loads(stored["covered"])["combinations"]["with_earlier_runs"]


def test_a_search_says_when_more_time_adds_nothing(cli):
    run = cli.fuzz("cpu.flash", *NARROW, runs=5000)
    assert share(combinations(run)["triples"]) > 0.99 and not combinations(run)["rising"]
    assert "more time would only vary" in run["text"]


def test_a_kernel_that_compiles_first_gets_each_option_alone_on_small_cases(cli):
    rules = "if is_causal: bias = np.triu(np.full((q.shape[2], keys), -np.inf), 1)"
    cli.write("mine.py", numpy_kernel(rules, parameters="is_causal=False", declared="compiles=True"))
    cli.fuzz("mine.py:attend", runs=129 * 4)
    shapes = cli.sql("SELECT dtype, causal, max(q_len * kv_len) AS size FROM results GROUP BY 1, 2")
    assert {(row["dtype"], row["causal"]) for row in shapes} >= {("f16", "none"), ("f32", "none"), ("f16", "top_left")}
    assert max(row["size"] for row in shapes) < 2000


def test_a_call_that_outlasts_the_run_is_cut_off_and_is_no_finding(cli):
    wait = "time.sleep(0.1 if len(calls) < 25 else 600)"
    cli.write("mine.py", numpy_kernel(wait))
    run = cli.json("fuzz", "-k", "mine.py:attend", "--time", 6, "--seed", 1, "--jobs", 1, "--timeout", 900)
    notes = " ".join(run["kernels"][0]["notes"])
    assert run["findings"] == [] and "small ones come first" in notes and "ran out during a call" in notes


def test_the_suites_of_models_have_twenty_in_each_phase(cli):
    for suite in ("models", "models-gpu"):
        cases = [json.loads(line) for line in cli("cases", suite).stdout.splitlines()]
        lengths = [(case.get("q_len", 1), case["kv_len"]) for case in cases]
        prefills, steps = sum(q == keys for q, keys in lengths), sum(q == 1 for q, _ in lengths)
        assert min(prefills, steps, len(cases) - prefills - steps) >= 20


@pytest.mark.slow
@pytest.mark.parametrize(("suite", "verdicts"), [("models", {"pass": 93}), ("huge", {"pass": 7, "undecided": 1})])
def test_the_bundled_kernel_passes_the_large_suites(cli, suite, verdicts):
    run = cli.json("replay", suite, "-k", "cpu.flash", "--jobs", 1)
    assert run["kernels"][0]["verdicts"] == verdicts


def test_the_kernel_that_is_mutated_is_correct(cli):
    plugin = compile_plugin(ROOT / "scripts/mutants/tiled.c", cli.folder / "tiled.so")
    assert cli.fuzz(plugin, "--strict", "--only", "kv_len<=2100 head_dim<=128", runs=400)["findings"] == []
