"""What a step reports, and the table of all steps."""

from __future__ import annotations

import textwrap
from dataclasses import dataclass, field
from typing import Any

PASS, FAIL, NOT_RUN, REHEARSED = "pass", "FAIL", "not run", "rehearsed"
WIDTHS = (34, 34, 24, 30)

TARGETS = {
    1: "The CUDA oracle",
    2: "The bundled CUDA kernels",
    3: "The speed of cuda.flash",
    4: "The pace of one job",
    5: "A campaign on PyTorch",
    6: "What each kernel declares",
    0: "The tests",
}


@dataclass
class Outcome:
    measured: str = ""
    problems: list[str] = field(default_factory=list)  # What went wrong. These fail a rehearsal too.
    shortfall: str = ""  # How it missed a target that only a GPU can meet.
    skipped: str = ""  # Why some or all of it did not run. It then does not pass.
    notes: list[str] = field(default_factory=list)  # For a person to read, under the table.
    data: Any = None  # For results.json.

    def result(self, rehearsal: bool) -> tuple[str, str]:
        """The result and its reason."""
        reasons = self.problems + ([self.shortfall] if self.shortfall and not rehearsal else [])
        if reasons:
            return FAIL, "; ".join(reasons)
        if self.skipped:
            return NOT_RUN, self.skipped
        return (REHEARSED, "no GPU") if rehearsal else (PASS, "")


@dataclass
class Row:
    step: str
    number: int  # Its key in TARGETS.
    what: str
    target: str
    result: str
    reason: str = ""
    measured: str = ""
    seconds: float = 0
    notes: list[str] = field(default_factory=list)
    data: Any = None


def worst(rows: list[Row]) -> str:
    return min((row.result for row in rows), key=[FAIL, NOT_RUN, REHEARSED, PASS].index)


def _lines(*cells: str, indent: str = "") -> list[str]:
    columns = [textwrap.wrap(cells[0], WIDTHS[0], initial_indent=indent, subsequent_indent=indent)]
    columns += [textwrap.wrap(cell, width, break_on_hyphens=False) for cell, width in zip(cells[1:], WIDTHS[1:])]
    return [
        "  ".join("".join(column[n : n + 1]).ljust(width) for column, width in zip(columns, WIDTHS)).rstrip()
        for n in range(max(map(len, columns)))
    ]


def render(heading: list[str], rows: list[Row]) -> str:
    """One row for each target, with its steps beneath it."""
    rule = "-" * (sum(WIDTHS) + 2 * (len(WIDTHS) - 1))
    lines = [*heading, "", *_lines("What", "Measured", "Target", "Result")]
    for number, title in TARGETS.items():
        steps = [row for row in rows if row.number == number]
        lines += [rule, *_lines(f"{number or '+'} {title}", "", "", worst(steps))]
        for row in steps:
            result = f"{row.result}: {row.reason}" if row.reason else row.result
            result = textwrap.shorten(result, 240, placeholder=" ...")
            lines += _lines(f"{row.step}: {row.what}", row.measured or "-", row.target, result, indent="  ")
    lines.append(rule)
    for row in rows:
        if row.notes:
            lines += ["", f"{row.step}:", *(f"  {note}".rstrip() for note in row.notes)]
    return "".join(character if character.isprintable() or character == "\n" else "?" for character in "\n".join(lines))
