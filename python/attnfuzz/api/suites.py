"""Pinned cases as pytest's tests. pytest_plugin.py collects and runs them."""

from __future__ import annotations

import dataclasses
import json
import os
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Callable

from attnfuzz.api import command, fuzzing

Case = dict[str, Any]  # As `attnfuzz cases --json` lists it.


@dataclasses.dataclass(eq=False)
class Suite:
    kernel: fuzzing.Kernel
    sources: list[str]
    name: str | None
    settings: dict[str, Any]

    @property
    def database(self) -> str:
        return os.fspath(self.settings.get("db") or fuzzing.default_database)

    def cases(self) -> list[Case]:
        narrowing = {name: self.settings.get(name) for name in ("only", "no_corners", "dtype")}
        listed = command.run("cases", *command.flags({"db": self.database, **narrowing}), *self.sources)["cases"]
        return list({case["case_id"]: case for case in listed}.values())

    def replay(self, cases: Iterable[Case]) -> dict[str, Any]:
        """The JSON of one run of these cases, with `results` by the id of the case."""
        cases = list(cases)
        # A recording must be named by its file, so that the database learns where it lies.
        sources = list(dict.fromkeys(case["file"] for case in cases if case["file"] and os.path.exists(case["file"])))
        lines = [json.dumps(case["case"]) + "\n" for case in cases if case["file"] not in sources]
        with tempfile.TemporaryDirectory(prefix="attnfuzz-") as folder:
            if lines:
                sources.append(os.path.join(folder, "cases.jsonl"))
                Path(sources[-1]).write_text("".join(lines), encoding="utf-8")
            run = fuzzing.run_kernel("replay", self.kernel, self.name, {**self.settings, "db": self.database}, *sources)
        query = f"SELECT case_id, verdict, ratio, rms FROM results WHERE run = '{int(run.run, 16):x}'"
        rows = command.run("query", f"--db={self.database}", query)
        return {**run.json, "results": {row["case_id"]: row for row in rows}}


def suite(
    function: fuzzing.Kernel, *sources: str | os.PathLike[str], name: str | None = None, **settings: Any
) -> Callable[..., None]:
    """A test with one parameter set for each case. Give it a name that pytest collects:

        test_sdpa = attnfuzz.suite(attend, "sdpa", only="dtype=f16")

    `sources` are what `attnfuzz replay` takes, by default the suite drift, and `settings` are its flags.
    """

    def test(attnfuzz_case: Callable[[], None]) -> None:
        __tracebackhide__ = True
        attnfuzz_case()

    vars(test)["attnfuzz_suite"] = Suite(function, [os.fspath(source) for source in sources], name, settings)
    return test
