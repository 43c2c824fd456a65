"""Makes each case of an attnfuzz.suite a test. The selected cases of a suite are one run in the database."""

from __future__ import annotations

import hashlib
import json
import shlex
import warnings
from typing import TYPE_CHECKING, Any, Callable

import pytest

if TYPE_CHECKING:  # Every pytest in the environment loads this file, so it imports little until it is used.
    from attnfuzz.api.suites import Case, Suite

_RUN = "attnfuzz_run"  # The property of a test's report.


def pytest_addoption(parser: pytest.Parser) -> None:
    text = "the database of attnfuzz.suite and attnfuzz.fuzz (default: attnfuzz.db)"
    parser.getgroup("attnfuzz").addoption("--attnfuzz-db", metavar="FILE", help=text)


def pytest_configure(config: pytest.Config) -> None:
    if path := config.getoption("attnfuzz_db"):
        from attnfuzz.api import fuzzing

        fuzzing.default_database = config.invocation_params.dir / path


def _suite_of(function: object) -> Suite | None:
    return getattr(function, "attnfuzz_suite", None)


def _label(case: Case) -> str:
    fields = case["case"]
    shape = "x".join(str(fields[name]) for name in ("batch", "q_heads", "q_len", "kv_len", "head_dim"))
    words = [fields.get("form", "dense"), fields["dtype"], shape, "causal" * (fields["causal"] != "none")]
    return "-".join(filter(None, [*words, case["case_id"][:8]]))


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if suite := _suite_of(metafunc.function):
        metafunc.parametrize("attnfuzz_case", suite.cases(), ids=_label, indirect=True)


def _replay_once(request: pytest.FixtureRequest, suite: Suite) -> dict[str, Any]:
    """The first test of a suite runs all that are selected. The others, in any of xdist's workers, read its report."""
    import fcntl

    base = request.getfixturevalue("tmp_path_factory").getbasetemp()
    shared = base.parent if hasattr(request.config, "workerinput") else base
    key = hashlib.sha256(request.node.nodeid.rpartition("[")[0].encode()).hexdigest()[:16]
    with open(shared / f"attnfuzz-{key}.json", "a+", encoding="utf-8") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        file.seek(0)
        if text := file.read():
            return dict(json.loads(text))
        items = [item for item in request.session.items if _suite_of(getattr(item, "function", None)) is suite]
        try:
            report = suite.replay(item.callspec.params["attnfuzz_case"] for item in items)  # type: ignore[attr-defined]
        except (ValueError, TypeError, RuntimeError) as error:  # Each test fails with it.
            report = {"error": str(error)}
        json.dump(report, file)
        return report


def _check(case: Case, report: dict[str, Any], suite: Suite) -> None:
    __tracebackhide__ = True
    if report["error"]:
        pytest.fail(report["error"], pytrace=False)
    (kernel,) = report["kernels"]
    result = report["results"].get(case["case_id"])
    if result is None:
        pytest.skip("the kernel does not take the case: " + "; or ".join(kernel["skipped"]))
    verdict = result["verdict"]
    if verdict == "undecided":
        from attnfuzz.api.judging import UndecidedWarning

        warnings.warn(f"this case proves nothing: {case['description']}", UndecidedWarning, stacklevel=1)
    if verdict in ("pass", "undecided"):
        return
    fails = any(finding["fails_run"] for finding in report["findings"])
    if verdict == "refused" and not any(finding["kind"] == verdict for finding in report["findings"]):
        reasons = "; or ".join(refusal["message"] for refusal in kernel["refusals"])
        pytest.skip(f"the kernel refused the case: {reasons}")
    if not fails and report["findings"]:
        pytest.xfail("known: " + "; ".join(str(finding["known"]) for finding in report["findings"]))
    factor = f", {result['ratio']:.4g}x" if verdict == "over-budget" and result["ratio"] is not None else ""
    flags = ["--db", suite.database] if suite.database != "attnfuzz.db" else []
    rerun = ["attnfuzz", "repro", case["case_id"], *flags]
    head = f"{verdict}{factor} on {case['description']}\nrerun: {shlex.join(rerun)}"
    pytest.fail(f"{head}\n\nThe failures of this suite, shrunk:\n{report['text']}", pytrace=False)


@pytest.fixture(scope="session")
def _attnfuzz_reports() -> dict[Suite, dict[str, Any]]:
    return {}


@pytest.fixture
def attnfuzz_case(request: pytest.FixtureRequest, _attnfuzz_reports: dict[Suite, dict[str, Any]]) -> Callable[[], None]:
    """Checks one case of an attnfuzz.suite when it is called."""
    suite = _suite_of(request.function)
    if suite is None:
        raise TypeError("this fixture serves the tests that attnfuzz.suite makes")

    def check() -> None:
        __tracebackhide__ = True
        if suite not in _attnfuzz_reports:
            _attnfuzz_reports[suite] = _replay_once(request, suite)
        report = _attnfuzz_reports[suite]
        if "run" in report:
            request.node.user_properties.append((_RUN, report["run"]))
        _check(request.param, report, suite)

    return check


def pytest_terminal_summary(terminalreporter: Any) -> None:
    reports = [report for group in terminalreporter.stats.values() for report in group]
    runs = {value for report in reports for name, value in getattr(report, "user_properties", ()) if name == _RUN}
    if runs:
        terminalreporter.write_line(f"attnfuzz logged run {', '.join(sorted(runs))}")
