"""How each kind of figure is measured. Each function returns Markdown: a row of its part's table, or whole blocks."""

from __future__ import annotations

import json
import re
import statistics
from typing import Any

from .bench import Bench
from .host import Failure
from .report import row, table_head

WARM_UP = 20  # Seconds. No scale cuts a library's search below this, since its first case may wait for a compiler.


def script(bench: Bench, name: str, flags: str = "", seeds: int = 0, limit: float = 0, runs: int = 0) -> str:
    flags += f" --seeds {bench.count(seeds)}" if seeds else ""
    flags += f" --limit {bench.time(limit)}" if limit else ""
    flags += f" --runs {bench.count(runs)}" if runs else ""
    return bench.run(f"scripts/{name} --build build {flags}".strip()).output


def flash(bench: Bench, name: str) -> str:
    """The script prints a line for each time, and the page has a row for each shape."""
    ratios: dict[str, dict[str, str]] = {}
    for line in script(bench, name).splitlines()[1:]:
        direction, dtype, *shape, _, _, ratio = line.split()
        ratios.setdefault(" ".join(shape), {})[f"Backward, {dtype}" if direction == "backward" else dtype] = ratio
    columns = list(dict.fromkeys(column for cells in ratios.values() for column in cells))
    rows = [row(shape, *(cells.get(column, "") for column in columns)) for shape, cells in ratios.items()]
    return "\n".join([table_head("B, H, Sq, Sk, D", *columns), *rows])


def night(bench: Bench, name: str, flags: str, minutes: float) -> str:
    """The script samples every two seconds, so its nine periods cannot be much shorter than five."""
    command = f"scripts/{name} {flags} --minutes {bench.time(minutes, least=0.75)} --build build"
    output = bench.run(command, codes=(0, 1)).output  # It exits as the search does.
    if not re.search(r"^[\d,]+ results", output, re.MULTILINE):
        raise Failure(f"`{command}` ended before its last period:\n{output}")
    return output


def barely_over(bench: Bench, steps: int, seeds: int, runs: int) -> str:
    """The kernel adds noise to long rows. At these steps, only a rare element passes its budget."""
    bench.run(f"cc -shared -fPIC -O2 -Ikernels/include -DLOSS_STEPS={steps} tests/kernels/drifting.c -o barely.so -lm")
    seeds, lines = bench.count(seeds), [table_head("`--feedback`", "Seeds on which it was found", "Mean cases")]
    for feedback in ("shape,edges,error", "shape,edges"):
        flags = f"-k ./barely.so --feedback {feedback} --first --effort 0 --runs {bench.count(runs)} --jobs 1"
        searches = [bench.fuzz(f"{flags} --seed {seed}", show=seed == 1) for seed in range(1, seeds + 1)]
        bench.commands += [f"# And so on, to seed {seeds}."] if seeds > 1 else []
        found = sum(bool(search["findings"]) for search in searches)
        cases = round(statistics.mean(search["cases"] for search in searches))
        lines.append(row(f"`{feedback}`", f"{found} of {seeds}", cases))
    return "\n".join(lines)


def _limit(bench: Bench, runs: int, seconds: float) -> str:
    return f"--runs {bench.count(runs)}" if runs else f"--time {bench.time(seconds)}s"


def _fewest_decided(summary: Any) -> int:
    return int(min(kernel["passed"] + kernel["failed"] for kernel in summary["kernels"]))


def _highest(summary: Any, figure: str) -> str:
    highest = max(kernel[f"max_passing_{figure}"] or 0 for kernel in summary["kernels"])
    return f"{highest:.3f}" if highest < 0.9995 else f"{highest:.7f}"


def _findings(summary: Any) -> tuple[int, int]:
    """Outside corners, and in them."""
    corners = sum(finding["corner"] for finding in summary["findings"])
    return len(summary["findings"]) - corners, corners


def false_alarms(bench: Bench, label: str, flags: str, runs: int) -> str:
    summary = bench.fuzz(f"{flags} --runs {bench.count(runs)}")
    quantized = bench.query("SELECT avg(kv_dtype != 'same') AS share FROM results")["share"]
    figures = _fewest_decided(summary), _highest(summary, "ratio"), _highest(summary, "row_ratio")
    return row(label, summary["cases"], *figures, len(summary["findings"]), len(summary["kernels"]), f"{quantized:.0%}")


def gradient_alarms(bench: Bench, label: str, flags: str, runs: int = 0, seconds: float = 0) -> str:
    summary = bench.fuzz(f"{flags} --only backward=yes {_limit(bench, runs, seconds)}")
    cases = min(kernel["cases"] for kernel in summary["kernels"])
    return row(label, cases, _fewest_decided(summary), *_findings(summary))


def adapter(bench: Bench, label: str, flags: str, seconds: float) -> str:
    summary = bench.fuzz(f"{flags} --time {bench.time(seconds, WARM_UP)}s --jobs 1 --threads 1 --seed 1")
    (kernel,) = summary["kernels"]
    if kernel["kernel"].startswith("ggml."):
        bench.libraries.append(f"ggml {kernel['commit_id']}")
    return row(label, summary["cases"], *_findings(summary))


def result_size(bench: Bench, runs: int) -> str:
    cases = bench.fuzz(f"-k cpu.flash --runs {bench.count(runs)}")["cases"]
    size = bench.query(
        """SELECT sum(pgsize) AS whole, sum(pgsize) FILTER (WHERE tbl_name = '_fuzzed') AS results
           FROM dbstat LEFT JOIN sqlite_master USING (name)"""
    )
    return (
        f"By SQLite's `dbstat`, each of the {cases:,} results takes {size['results'] / cases:,.0f} bytes. "
        f"With the corpus and all else in the database, that is {size['whole'] / cases:,.0f}."
    )


def replay(bench: Bench, suites: str) -> str:
    output, usage = bench.run(f"attnfuzz replay {suites} -k cpu.flash --json")
    (kernel,) = json.loads(output)["kernels"]
    return (
        f"It judges {kernel['cases']:,} cases, {kernel['sampled']:,} of them on a sample of rows, "
        f"in {usage.ru_utime + usage.ru_stime:.0f} s of CPU time and {usage.ru_maxrss * 1024 / 1e9:.1f} GB."
    )


def pace(bench: Bench, flags: str, seconds: float) -> str:
    summary = bench.fuzz(f"{flags} --time {bench.time(seconds, WARM_UP)}s")
    return f"It gets {summary['cases']:,} cases, in {summary['seconds']:.1f} s."
