"""scripts/figures, on its quickest parts. No test here asserts a time."""

import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import suppress

import pytest
from conftest import PROGRAM, ROOT
from night import wait_for

sys.path.insert(0, str(ROOT / "scripts"))

from figure_parts import host, main, measures, report  # noqa: E402
from figure_parts.bench import Bench, Done  # noqa: E402
from figure_parts.parts import PARTS, Part, Step  # noqa: E402

PAGE = (ROOT / "docs/figures.md").read_text()


@pytest.fixture
def out(tmp_path):
    return tmp_path / "figures.md"


@pytest.fixture
def figures(out, monkeypatch, capsys):
    """Runs the command in this process, and returns what it printed."""
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def run(*arguments, code=0, build=PROGRAM.parent):
        flags = ["--out", out, *(["--build", build] if build else []), *arguments]
        monkeypatch.setattr(sys, "argv", ["figures", *map(str, flags)])
        assert main.main() == code, capsys.readouterr()
        return "".join(capsys.readouterr())

    return run


def stand_in(monkeypatch, *steps):
    """Replaces the parts with one table."""
    monkeypatch.setattr(main, "PARTS", [Part("table", "A table", list(steps), report.table_head("Row", "Figure"))])


def noted(label, calls, **keywords):
    return Step(lambda _: calls.append(label) or report.row(label, 1000), 1, label, **keywords)


def raising(label, error):
    def measure(_):
        raise error

    return Step(measure, 1, label)


@pytest.fixture
def commands(tmp_path, monkeypatch):
    """The command with which each step begins, at full scale."""
    bench, found = Bench(tmp_path, PROGRAM.parent, None, 1), []

    def note(command, **_):
        found.append(command)
        raise host.Failure

    monkeypatch.setattr(bench, "run", note)
    for step in (step for part in PARTS for step in part.steps):
        with suppress(host.Failure):
            step.measure(bench)
    return " ".join(found).split()


def test_a_part_runs_each_script_that_the_page_names(commands):
    named = set(re.findall(r"scripts/bench-[\w-]+", PAGE))
    assert named and named <= set(commands)


def test_a_part_searches_each_adapter_that_the_page_names(commands):
    adapters = PAGE.partition("\n## Adapters\n")[2].partition("\n## ")[0]
    named = set(re.findall(r"^\| `([^` ]+)", adapters, re.MULTILINE))
    assert named and named <= set(commands)


def test_the_list_has_each_part_once():
    listed = subprocess.check_output([sys.executable, ROOT / "scripts/figures", "--list"], text=True).splitlines()
    assert [line.split()[0] for line in listed[:-1]] == list(dict.fromkeys(part.name for part in PARTS))
    assert all(len({step.label for step in part.steps}) == len(part.steps) for part in PARTS)


def test_a_scaled_report_names_its_machine_once_and_shows_the_commands_as_run(figures, out):
    figures("--part", "result-size", "--scale", 0.01)
    figures("--part", "error-feedback", "--scale", 0.01)
    text = out.read_text().partition(report.STATE)[0]
    assert text.count(host.machine()) == text.count(host.commit()) == text.count("--scale 0.01") == 1
    assert "attnfuzz fuzz -k cpu.flash --runs 50 --json\n" in text
    assert re.search(r"each of the 50 results takes [1-9][\d,]* bytes", text)
    assert re.search(r"^\| `shape,edges,error` \| [01] of 1 \|", text, re.MULTILINE)


@pytest.mark.parametrize(("name", "cells"), [("false-alarms", 8), ("false-alarms-gradients", 5)])
def test_a_row_of_false_alarms_fits_its_table(tmp_path, name, cells):
    (part,) = (part for part in PARTS if part.name == name)
    line = part.steps[2 if name == "false-alarms" else 0].measure(Bench(tmp_path, PROGRAM.parent, None, 0.0002))
    assert line.count("|") == part.head.splitlines()[0].count("|") == cells + 1


def test_a_counted_finding_is_shown_with_a_case_that_reproduces_it(cli, tmp_path_factory):
    bench = Bench(tmp_path_factory.mktemp("bench"), PROGRAM.parent, None, 1)
    measures.false_alarms(bench, "faulty", "-k zoo.lse_base2 --jobs 1 --seed 1", runs=30)
    heading, _, case = bench.commands[1].partition(": ")
    assert heading == "# zoo.lse_base2 over-budget"
    cli("repro", case, "-k", "zoo.lse_base2", code=1)


def test_an_interrupted_table_continues_from_its_last_row(figures, out, monkeypatch):
    calls = []
    stand_in(monkeypatch, noted("a", calls), raising("b", KeyboardInterrupt()))
    figures(code=130)
    assert "| a | 1,000 |" in out.read_text() and "**Not measured:** b" in out.read_text()
    stand_in(monkeypatch, noted("a", calls), noted("b", calls))
    figures()
    assert calls == ["a", "b"] and "|---|--:|\n| a | 1,000 |\n| b | 1,000 |\n" in out.read_text()
    figures("--again")
    assert calls == ["a", "b", "a", "b"]


@pytest.mark.parametrize("changed", ["commit", "machine", "scale"])
def test_other_conditions_start_a_new_report_and_keep_the_old(figures, out, monkeypatch, changed):
    calls = []
    stand_in(monkeypatch, noted("a", calls))
    figures()
    before = out.read_text()
    if changed != "scale":
        monkeypatch.setattr(host, changed, lambda: "another")
    figures("--scale", 0.5 if changed == "scale" else 1)
    assert calls == ["a", "a"] and [path.read_text() for path in out.parent.glob("figures-*.md")] == [before]


def test_what_cannot_run_is_counted_with_its_reason_and_spares_the_rest(figures, out, monkeypatch):
    calls = []
    steps = {
        "There is no environment named absent": noted("a", calls, environment="absent"),
        "the build lacks unbuilt": noted("b", calls, programs=("unbuilt",)),
        "KeyError: 'fault'": raising("c", KeyError("fault")),
        "ended with status 2": Step(lambda bench: bench.fuzz("-k no.such"), 1, "d"),
    }
    stand_in(monkeypatch, *steps.values(), noted("e", calls))
    printed = figures(code=1)
    assert calls == ["e"] and "Failed: 1" in printed and printed.count("Not measured") == len(steps)
    assert all(reason in printed and reason in out.read_text() for reason in steps)
    assert "4 of 5 measurements remain" in figures(code=1)


def test_it_overwrites_no_other_file(figures, out):
    out.write_text(PAGE)
    assert "is no report" in figures("--part", "result-size", code=2)
    assert out.read_text() == PAGE


def test_it_builds_the_programs_of_the_chosen_parts_through_common_sh(tmp_path, monkeypatch):
    (tmp_path / "scripts").mkdir()
    (tmp_path / "scripts/common.sh").write_text('install_toolchain() { :; }\nbuild() { echo "$@" >built; }\n')
    monkeypatch.setattr(host, "ROOT", tmp_path)
    monkeypatch.setattr(host, "install", lambda name: tmp_path / name)
    main.prepare([step for part in PARTS if part.name in ("oracle", "adapters") for step in part.steps], None)
    expected = f"build -DATTNFUZZ_GGML={tmp_path}/ggml -- cpu_program oracle_benchmark\n"
    assert (tmp_path / "built").read_text() == expected


def test_a_signal_also_ends_the_search_below_a_script(tmp_path, out):
    (tmp_path / "attnfuzz").write_text(f"#!/bin/sh\necho $$ >{tmp_path}/pid\nexec {shutil.which('sleep')} 600\n")
    (tmp_path / "attnfuzz").chmod(0o755)
    flags = ["--part", "invariants", "--build", tmp_path, "--out", out]
    with subprocess.Popen(
        [sys.executable, ROOT / "scripts/figures", *flags], env={**os.environ, "TMPDIR": str(tmp_path)}
    ) as run:
        pid = wait_for(lambda: (tmp_path / "pid").exists() and (tmp_path / "pid").read_text().strip())
        run.terminate()
    assert run.returncode == 130
    wait_for(lambda: not os.path.exists(f"/proc/{pid}/cwd"))


def test_the_times_of_cpu_flash_become_a_row_for_each_shape(tmp_path, monkeypatch):
    bench = Bench(tmp_path, PROGRAM.parent, None, 1)
    printed = "pass dtype shape\nforward  f16  1, 2, 3  1.0  2.0  0.50\nbackward  f16  1, 2, 3  1.0  4.0  0.25\n"
    monkeypatch.setattr(bench, "run", lambda _: Done(printed, None))
    head, _, line = measures.flash(bench, "bench-flash").splitlines()
    assert head.endswith("| f16 | Backward, f16 |") and line == "| 1, 2, 3 | 0.50 | 0.25 |"


def test_the_tables_of_a_script_stand_apart():
    table = "| a |\n|---|\n| 1 |"
    assert report.spaced(f"x\n{table}\n{table}\ny\n") == f"x\n\n{table}\n\n{table}\n\ny"
