"""A search, from a test or a notebook."""

from __future__ import annotations

import dataclasses
import os
import sys
from collections.abc import Iterable, Mapping
from typing import Any, Callable, Union

from attnfuzz.api import command
from attnfuzz.api.naming import name_kernel
from attnfuzz.vocabulary import INVARIANTS

Kernel = Union[Callable[..., Any], str, "os.PathLike[str]"]

_INVARIANT_SECONDS = 10

default_database: str | os.PathLike[str] = "attnfuzz.db"  # pytest's --attnfuzz-db changes it.


@dataclasses.dataclass(frozen=True, repr=False)
class Run:
    """What a run found. `json` is all that the command's --json gives, and the other members are parts of it."""

    run: str
    cases: int
    seconds: float
    findings: list[dict[str, Any]]
    json: dict[str, Any]

    @property
    def failed(self) -> bool:
        """Corners and known findings do not count."""
        return any(finding["fails_run"] for finding in self.findings)

    def __repr__(self) -> str:
        return str(self.json["text"]).rstrip()


def run_kernel(verb: str, kernel: Kernel, name: str | None, settings: Mapping[str, Any], *sources: str) -> Run:
    """`settings` must hold `db`."""
    if os.environ.get(command.INSIDE):
        raise RuntimeError("attnfuzz imports this file to run the kernel: move the call into a test, or under __main__")
    named = name_kernel(kernel, settings["db"], name)
    flags = command.flags({"kernel": named.kernel, "python": sys.executable, "repo": named.repo, **settings})
    findings = None
    try:
        report = command.run(verb, *flags, *sources)
        findings = report["findings"]
    except ValueError as error:  # After any other error, the database may hold findings that need the kernel.
        findings = None if "\nFAIL " in str(error) else []
        raise
    finally:
        if named.scratch is not None and findings == []:
            named.scratch.unlink(missing_ok=True)
    return Run(report["run"], report["cases"], report["seconds"], findings, report)


def fuzz(
    function: Kernel,
    time: float | str | None = None,
    *,
    name: str | None = None,
    db: str | os.PathLike[str] | None = None,
    check: bool = True,
    **settings: Any,
) -> Run:
    """Searches for `time` (seconds, or a text such as "5m"), and raises AssertionError with the findings, if any.

    `function` is any callable, or a name as for -k. `settings` are the flags of `attnfuzz fuzz`, such as runs=500,
    seed=1, only="dtype=f16" or first=True. `name` keeps the findings of a closure together while its code changes.
    With check=False, the findings are only returned. A kernel on which nothing was judged raises ValueError.
    """
    __tracebackhide__ = True
    run = run_kernel("fuzz", function, name, {"time": time, "db": db or default_database, **settings})
    if check and run.failed:
        raise AssertionError(f"attnfuzz found a fault\n{run!r}")
    return run


def assert_invariant(
    function: Kernel, invariant: str | Iterable[str], time: float | str | None = None, **settings: Any
) -> Run:
    """Raises AssertionError with the smallest pair of calls whose bits differ, if a search finds one.

    `invariant` is "repeat", "batch", "chunks", "placement", "hidden" or "all", or several of them. The other arguments
    are those of `fuzz`, and the search takes ten seconds unless they give a limit. Finite errors of any size pass, but
    a NaN or a crash does not. An invariant that no pair of calls could test raises ValueError.
    """
    __tracebackhide__ = True
    names = (invariant if isinstance(invariant, str) else ",".join(invariant)).lower().replace(",", " ").split()
    if not names:
        raise ValueError(f"assert_invariant needs one of {', '.join(INVARIANTS)}")
    if time is None and settings.get("runs") is None:
        time = _INVARIANT_SECONDS
    run = fuzz(function, time, invariant=names, **{"track_only": True, "no_corners": True, "first": True, **settings})
    tallies = run.json["kernels"][0]["covered"]["invariants"]
    if not run.failed and (untested := [name for name in names if name != "all" and not tallies[name]["pairs"]]):
        raise ValueError(f"no pair of calls tested {' or '.join(untested)}\n{run!r}")
    return run
