"""From failures to findings: minimizing, grouping, explaining and remembering them."""

import json

import pytest
from conftest import PROGRAM, ROOT, compile_plugin, numpy_kernel, unusual

ZOO = json.loads((ROOT / "kernels/zoo/zoo.json").read_text())

MINIMA = {
    "zero_scale_is_default": {"scale": 0},
    "scale_from_padded_dim": {"dtype": "f16", "head_dim": 80},
    "group_by_shift": {"q_heads": 6, "kv_heads": 2},
    "lone_key_dropped": {"kv_len": 65},
    "lone_query_dropped": {"causal": "top_left", "q_len": 33},
    "head_dim_tail_dropped": {"head_dim": 33},
    "q_inner_stride": {"head_dim": 2, "q_strides": "inner"},
    "append_wraps_in_block": {"form": "cache", "q_len": 2, "kv_len": 33},
    "shared_memory_limit": {"q_len": 17, "head_dim": 129},
    "split_count_divides_by_zero": {"kv_len": 0},
    "long_tf32": {"kv_len": 1025},
    "unchecked_heads": {"invalid": "heads", "q_heads": 3, "kv_heads": 2},
    "stale_accumulator": {"before": [{"nan_q": "one"}]},
}


def first_finding(cli, kernel, seed=1):
    cli.db.unlink(missing_ok=True)
    only = ["--only", "chunk=0 indices=none"] * (kernel == "zoo.lone_key_dropped")  # With these, it may give NaN.
    only += ["--only", "freed_pages=no"] * (kernel == "zoo.long_tf32")  # Likewise.
    (finding,) = cli.fuzz(kernel, "--first", "--strict", *only, runs=50_000, seed=seed, code=1)["findings"]
    return finding


@pytest.mark.parametrize("name", MINIMA)
def test_a_fault_shrinks_to_its_exact_minimum_under_one_id(cli, name):
    one, other = (first_finding(cli, f"zoo.{name}", seed) for seed in (1, 2))
    assert unusual(one["case"]) == unusual(other["case"]) == MINIMA[name]
    assert one["id"] == other["id"]
    assert cli.json("repro", other["id"][:5], code=1)["findings"][0]["id"] == other["id"]


@pytest.mark.parametrize(
    ("name", "fits"),
    [
        ("causal_bottom_right", ["bottom_right"]),
        ("window_one_wider", ["wider-left-window"]),
        ("mask_inverted", ["inverted-mask"]),
        ("heads_interleaved", ["interleaved-heads"]),
        ("lse_base2", ["lse-base-2"]),
        ("default_scale_one", ["unit-scale"]),
        ("lone_key_dropped", []),
        ("long_low_sums", []),
    ],
)
def test_a_finding_says_which_convention_it_fits(cli, name, fits):
    assert first_finding(cli, f"zoo.{name}")["fits"] == fits


@pytest.mark.parametrize(
    ("left", "right", "takes", "fits"),
    [
        (1, 1, "", ["wider-window"]),
        (0, -1, "", ["narrower-right-window"]),
        (1, -1, "", ["narrower-right-window", "wider-left-window"]),
        (-1, 0, "window_right=-1", ["narrower-window"]),
    ],
)
def test_a_window_that_is_off_by_one_is_told_on_which_side(cli, left, right, takes, fits):
    wrong = (
        "ahead = np.arange(keys) - np.arange(q.shape[2])[:, None]; "
        f"edges = [max(size + off, 0) if size >= 0 else keys for size, off in zip(window_size, ({left}, {right}))]; "
        "bias = np.where((ahead < -edges[0]) | (ahead > edges[1]), -np.inf, 0)"
    )
    kernel = cli.write("mine.py", numpy_kernel(wrong, parameters="window_size=(-1, -1)"))
    only = f"q_len=kv_len kv_len<=40 causal=none {takes}"
    findings = cli.fuzz(f"{kernel}:attend", "--no-corners", "--only", only, runs=150, code=1)["findings"]
    assert sorted(finding["fits"] for finding in findings) == [[name] for name in fits]


@pytest.mark.parametrize("large_v", [{"value_gain": 13}, {"values": "mirrored"}], ids=str)
def test_an_overflow_of_dout_times_v_is_one_finding_whichever_is_large(cli, large_v):
    case = {"backward": "yes", "dtype": "f16", "head_dim": 32, "kv_len": 10}
    cases = [json.dumps(case | large) for large in ({"dout_gain": 13}, large_v)]
    (finding,) = cli.json("replay", *cases, "-k", "zoo.dp_overflows_f16", code=1)["findings"]
    assert finding["count"] == 2


def test_a_high_bias_and_high_scores_are_one_finding(cli):
    cases = ['{"dtype":"bf16","mask":"additive","mask_pattern":"constant"}', '{"dtype":"bf16","scores":"negative"}']
    assert len(cli.json("replay", *cases, "-k", "zoo.short_row_skips_peak", code=1)["findings"]) == 1


def test_three_faults_show_in_one_run(cli):
    findings = cli.fuzz("zoo.three_faults", "-k", "cpu.flash", code=1)["findings"]
    wrong = sorted(finding["features"] for finding in findings if finding["kind"] != "empty-row")
    assert len(findings) == 3 and wrong == [["kv_len remainder"], ["strides"]]  # A mask or a rule may empty the row.
    assert all(finding["others"] == ["cpu.flash"] for finding in findings)
    assert sum(finding["count"] for finding in findings) == cli.sql("SELECT sum(failed) AS n FROM totals")[0]["n"]


@pytest.mark.parametrize("name", ["small_weights_skipped", "lazy_rescale", "empty_split_divides"])
def test_one_cause_that_shows_in_several_ways_is_one_finding(cli, name):
    assert len(cli.fuzz(f"zoo.{name}", "--strict", runs=1200, code=1)["findings"]) == 1


def test_shrinking_does_not_lose_a_fault_by_sliding_to_another(cli, unruly):
    case = '{"q_len":7,"kv_len":300,"head_dim":8}'
    findings = cli.json("minimize", case, "-k", f"{unruly}:two_faults", code=1)["findings"]
    assert [unusual(finding["case"]) for finding in findings] == [{"kv_len": 101}]


def test_a_flaky_failure_says_how_often_it_recurs(cli):
    """Its chance is seeded. One time in 64, a true coin fails six times in a row, and so counts as steady."""
    cli.write("mine.py", numpy_kernel(after="if keys > 20 and random.Random(len(calls)).random() < 0.5: out *= 2"))
    (finding,) = cli.fuzz("mine.py:attend", "--first", "--only", "plain q_len<=4 kv_len<=64", code=1)["findings"]
    assert 0 < finding["recurred"] < finding["reruns"]
    cli("repro", finding["id"], code=1)


def test_a_param_is_drawn_minimized_and_remembered(cli, unruly):
    (finding,) = cli.fuzz(f"{unruly}:splits", "--param", "splits=1,2,4,8", runs=300, code=1)["findings"]
    assert unusual(finding["case"]) == {"kv_len": 5, "params": {"splits": 4}}
    cli.folder = cli.write("elsewhere/file", "").parent
    cli("repro", finding["id"], "--db", cli.db, code=1)


def test_a_corner_is_a_warning_unless_strict_or_pinned(cli):
    kernel = "zoo.zero_scale_is_default"
    (finding,) = cli.fuzz(kernel, runs=1000)["findings"]
    assert finding["corner"]
    cli.fuzz(kernel, "--strict", runs=10, code=1)
    assert cli.fuzz(kernel, "--no-corners", runs=1000)["findings"] == []
    assert not cli.json("replay", '{"scale":0,"kv_len":4}', "-k", kernel, code=1)["findings"][0]["corner"]
    assert [finding["corner"] for finding in cli.fuzz(kernel, runs=10)["findings"]] == [True]


def test_a_run_retries_the_open_findings_and_marks_the_fixed_ones(cli):
    source = (ROOT / "examples/plugin/naive.c").read_text()

    def build(text):
        compile_plugin(cli.write("mine.c", text), cli.folder / "mine.so")

    build(source.replace("j < keys;", "j < keys && j < 50;"))
    (finding,) = cli.fuzz("mine.so", runs=300, code=1)["findings"]
    assert [again["id"] for again in cli.fuzz("mine.so", runs=1, seed=2, code=1)["findings"]] == [finding["id"]]
    build(source)
    assert cli.fuzz("mine.so", runs=1)["kernels"][0]["fixed"] == [finding["id"]]
    assert cli.sql("SELECT id, status, count FROM findings") == [
        {"id": finding["id"], "status": "fixed", "count": finding["count"] + 1}
    ]
    assert cli.json("findings")["findings"] == []
    assert cli("findings", finding["id"]).stdout.startswith(f"FIXED {finding['id']}  mine.so  over-budget")


def test_max_rms_fails_on_accuracy_and_track_only_on_no_finite_error(cli):
    case = '{"dtype":"bf16","q_len":32,"kv_len":64,"head_dim":32}'
    cli("repro", case, "-k", "zoo.ok_low_scores")
    assert (
        cli.json("repro", case, "-k", "zoo.ok_low_scores", "--max-rms", 1.2, code=1)["findings"][0]["kind"]
        == "inaccurate"
    )
    cli("repro", case, "-k", "zoo.default_scale_one", code=1)
    run = cli.json("repro", case, "-k", "zoo.default_scale_one", "--track-only")["run"]
    assert cli.sql("SELECT ratio > 1 AS logged FROM results WHERE run = ?", run) == [{"logged": 1}]


def test_under_track_only_a_finite_error_hides_no_other_fault(cli):
    hidden = {"before": "q = np.nan_to_num(q)", "after": "out *= 2", "declared": "domain='nan_q=any'"}
    cli.write("hides.py", numpy_kernel(**hidden))
    flags = ["--track-only", "-k", "hides.py:attend"]
    cli("repro", '{"q_len":3,"kv_len":5,"head_dim":4}', *flags)
    (finding,) = cli.json("repro", '{"q_len":3,"kv_len":5,"head_dim":4,"nan_q":"one"}', *flags, code=1)["findings"]
    assert finding["kind"] == "nan-hidden"


def test_a_fault_that_shows_in_two_ways_is_not_shrunk_again_for_each(cli):
    fault = "if keys > 20: (k if v.flat[0] > 0 else out).flat[0] += 9"
    cli.write("mine.py", numpy_kernel("open('calls', 'a').write('.')", fault))
    only = "plain batch=1 q_heads=1 q_len<=4 kv_len<=64 head_dim<=8"
    (finding,) = cli.fuzz("mine.py:attend", "--only", only, runs=1000, code=1)["findings"]
    assert finding["kind"] == "memory" and (cli.folder / "calls").stat().st_size < 2000


def test_the_exact_oracle_gives_the_same_ratio(cli):
    ratios = [
        cli.json("repro", '{"kv_len":65,"head_dim":4}', "-k", "zoo.lone_key_dropped", "--oracle", oracle, code=1)[
            "findings"
        ][0]["ratio"]
        for oracle in ("fast", "exact")
    ]
    assert ratios[0] == pytest.approx(ratios[1], rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "entry", [e for e in ZOO if e["verdict"] != "pass" and "parts" not in e], ids=lambda e: e["name"]
)
def test_one_fault_gives_at_most_two_findings(cli, entry):
    kernel = f"zoo.{entry['name']}"
    first_finding(cli, kernel)
    assert 1 <= len(cli.fuzz(kernel, "--strict", runs=2000, seed=2, code=1)["findings"]) <= 2


def test_edge_coverage_leads_through_nested_branches(cli):
    settings = dict(
        line.split("=", 1) for line in (PROGRAM.parent / "CMakeCache.txt").read_text().splitlines() if "=" in line
    )
    compiler = next(value for name, value in settings.items() if name.startswith("CMAKE_C_COMPILER:"))
    if "clang" not in compiler:
        pytest.skip("coverage counters need clang")
    flags = ["-O1", "-fsanitize-coverage=inline-8bit-counters"]
    plugin = compile_plugin(ROOT / "tests/kernels/nested.c", cli.folder / "nested.so", *flags, compiler=compiler)

    def cases_deep_inside(feedback, seed):
        cli.db.unlink(missing_ok=True)
        small = ["--only", "q_len<=512 batch<=64 q_heads<=64"]
        cli.fuzz(plugin, *small, "--feedback", feedback, runs=2500, seed=seed, code=None)
        return len(cli.sql("SELECT 1 FROM results WHERE batch = 3 AND head_dim % 16 = 8"))

    # Counts of hundreds move little with the draws, as the time to one rare case would.
    guided, unguided = (sum(cases_deep_inside(feedback, seed) for seed in (1, 2, 3)) for feedback in ("edges", "none"))
    assert guided > 3 * unguided > 0
