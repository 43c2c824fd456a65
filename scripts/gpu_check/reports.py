"""Reading what attnfuzz prints with --json."""

from __future__ import annotations

import json
from typing import Any


def judged(report: Any) -> int:
    """A refused case was not judged."""
    return sum(kernel["cases"] - kernel["verdicts"].get("refused", 0) for kernel in report["kernels"])


def verdicts(report: Any, name: str) -> int:
    return sum(kernel["verdicts"].get(name, 0) for kernel in report["kernels"])


def describe(finding: Any) -> list[str]:
    """Enough to run it again without the database."""
    corner = ", in a corner" if finding["corner"] else ""
    return [
        f"{finding['id']}  {finding['kernel']}  {finding['kind']}{corner}",
        f"  needs  {finding['needs'] or 'nothing in particular'}",
        f"  shows  {(finding['detail'].splitlines() or [''])[0]}",
        f"  case   {json.dumps(finding['case'], separators=(',', ':'))}",
    ]


def describe_all(findings: Any) -> list[str]:
    return [line for finding in findings for line in describe(finding)]
