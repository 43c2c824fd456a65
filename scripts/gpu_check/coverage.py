"""What the runs of each kernel exercised, as a grid of options and a grid of invariants."""

from __future__ import annotations

import textwrap
from dataclasses import dataclass, field
from typing import Any

from . import reports
from .features import FEATURES, Case, Feature
from .table import Outcome

OPTION_COLUMNS = tuple(dict.fromkeys(feature.column for feature in FEATURES))
NOT_PROMISED = "it does not promise that"  # The reason under which such a difference is listed as known.
_NOT_JUDGED = ("undecided", "refused")
_RESULT_WIDTH = 44

_OPTIONS_KEY = (
    "Options: the cases that passed, of those decided. MISSED is declared but not exercised, and - is not declared."
)
_INVARIANTS_KEY = (
    "Invariants: the pairs of calls that held, or that broke. Only a promised one fails, and is in capitals."
)


@dataclass
class Line:
    """One kernel in one grid."""

    outcome: Outcome
    cells: dict[str, str] = field(default_factory=dict)


def _of_replay(report: Any) -> Outcome:
    """A finding that is known has been confirmed, or is on an invariant that nobody promised."""
    findings = [finding for finding in report["findings"] if finding["known"] is None]
    outcome = Outcome(notes=reports.describe_all(findings), data=report)
    for kernel in report["kernels"]:
        outcome.notes += [f"{kernel['kernel']} refused: {refusal['message']}" for refusal in kernel["refusals"]]
    if report["error"]:
        outcome.problems.append(report["error"])
    if findings:
        outcome.problems.append("found " + ", ".join(finding["id"] for finding in findings))
    return outcome


def judge_options(declared: set[Feature], report: Any, results: list[tuple[Case, str]]) -> Line:
    """`results` are the cases of the replay with their verdicts. A feature counts only by a case that was decided."""
    line = Line(_of_replay(report))
    decided = [(case, verdict) for case, verdict in results if verdict not in _NOT_JUDGED]
    missed = [one for one in FEATURES if one in declared and not any(one.is_in(case) for case, _ in decided)]
    for column in OPTION_COLUMNS:
        own = [feature for feature in declared if feature.column == column]
        verdicts = [verdict for case, verdict in decided if any(feature.is_in(case) for feature in own)]
        if any(feature in missed for feature in own):
            line.cells[column] = "MISSED"
        else:
            line.cells[column] = f"{verdicts.count('pass')}/{len(verdicts)}" if own else "-"
    if missed:
        line.outcome.problems.append("no decided case had " + ", ".join(feature.name for feature in missed))
    return line


def judge_invariants(promised: dict[str, bool], report: Any) -> Line:
    """The counts decide, since a known difference under `repeat` also covers the findings on the other four."""
    line = Line(_of_replay(report))
    confirmed = {one["invariant"] for one in report["findings"] if one["known"] not in (None, NOT_PROMISED)}
    tallies = report["kernels"][0]["covered"]["invariants"]
    for name, tally in tallies.items():
        pairs, differ = tally["pairs"], tally["differ"]
        cell = f"broke {differ}/{pairs}" if differ else f"held {pairs}" if pairs else "no pairs"
        line.cells[name] = cell.upper() if promised[name] else cell
        if promised[name] and not pairs:
            line.outcome.problems.append(f"no pair tested its promise of {name}")
        if promised[name] and differ and not confirmed & {name, "repeat"}:
            line.outcome.problems.append(f"it breaks its promise of {name}")
        if differ and differ == tally["in_gradients"]:
            line.outcome.notes.append(f"{report['kernels'][0]['kernel']} breaks {name} only in its gradients")
    if not any(tally["pairs"] for tally in tallies.values()):
        line.outcome.problems.append("no pair was compared")
    return line


def _grid(key: str, lines: dict[str, Line], rehearsal: bool) -> list[str]:
    columns = list(dict.fromkeys(column for line in lines.values() for column in line.cells))
    rows = [["Kernel", *columns, "Result"]]
    for kernel, line in lines.items():
        result = ": ".join(filter(None, line.outcome.result(rehearsal)))
        first, *rest = textwrap.wrap(textwrap.shorten(result, 240, placeholder=" ..."), _RESULT_WIDTH)
        rows.append([kernel, *(line.cells.get(column, "") for column in columns), first])
        rows += [[""] * (1 + len(columns)) + [more] for more in rest]
    widths = [max(map(len, column)) for column in zip(*rows)]
    return [key, *("  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip() for row in rows)]


def summarize(checked: dict[str, tuple[Line, Line]], absent: dict[str, str], rehearsal: bool) -> Outcome:
    """`checked` has each kernel's options and invariants. One that is `absent` shows as not run, and fails nothing."""
    kernels = {**checked, **{name: (Line(Outcome(skipped=why)),) * 2 for name, why in absent.items()}}
    options = {name: lines[0] for name, lines in kernels.items()}
    invariants = {name: lines[1] for name, lines in kernels.items()}
    failed = [name for name, lines in checked.items() if any(line.outcome.problems for line in lines)]
    skipped = {name: line.outcome.skipped for name, lines in checked.items() for line in lines if line.outcome.skipped}
    whole = len(checked.keys() - {*failed, *skipped})
    outcome = Outcome(
        f"{whole} of {len(checked)} kernels passed" + (f"; {len(absent)} not installed" if absent else "")
    )
    if failed:
        outcome.problems.append(f"{', '.join(failed)}; see below")
    if skipped:
        outcome.skipped = f"all or part of {len(skipped)} kernels: {'; '.join(sorted({*skipped.values()}))}"
    elif not checked:
        outcome.skipped = "no kernel for CUDA is installed"
    outcome.notes = [*_grid(_OPTIONS_KEY, options, rehearsal), "", *_grid(_INVARIANTS_KEY, invariants, rehearsal), ""]
    outcome.notes += [note for lines in checked.values() for line in lines for note in line.outcome.notes]
    outcome.data = {
        name: {"options": _saved(options[name], rehearsal), "invariants": _saved(invariants[name], rehearsal)}
        for name in kernels
    }
    return outcome


def _saved(line: Line, rehearsal: bool) -> dict[str, Any]:
    result, reason = line.outcome.result(rehearsal)
    return {"result": result, "reason": reason, "cells": line.cells, "report": line.outcome.data}
