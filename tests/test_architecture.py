"""The tree keeps to docs/architecture.md, and the manual's links lead somewhere."""

import re

import pytest
from conftest import ROOT

USES = {
    "base": "",
    "cases": "base",
    "recordings": "cases",
    "oracles": "cases",
    "invariants": "cases",
    "kernels": "cases",
    "harness": "oracles invariants kernels",
    "db": "recordings oracles invariants",
    "search": "harness",
    "triage": "search db",
    "campaign": "triage",
    "emit": "harness db",
    "targets": "campaign",
    "history": "harness db",
    "cluster": "campaign",
}
TEST_SUPPORT = {ROOT / "kernels/common/direct_run.h", ROOT / "kernels/common/direct_run.cc"}


def may_use(folder):
    return {folder}.union(*map(may_use, USES[folder].split()))


@pytest.mark.parametrize("folder", USES)
def test_a_folder_includes_only_what_it_may_use(folder):
    sources = {path for path in (ROOT / folder).rglob("*") if path.suffix in (".h", ".cc", ".cuh", ".cu")}
    sources -= TEST_SUPPORT
    assert sources
    for source in sources:
        if not source.stem.endswith(("_test", "_benchmark")):
            assert set(re.findall(r'#include "(\w+)/', source.read_text())) <= may_use(folder), source


def test_no_two_headers_define_a_type_of_one_name():
    """The linker would silently take the templates of one for the other."""
    texts = [header.read_text() for folder in [*USES, "cli"] for header in (ROOT / folder).rglob("*.h")]
    pattern = r"^(?:struct|class|enum class) (\w+) (?:: .*)?\{"
    names = [name for text in texts if "namespace attnfuzz {" in text for name in re.findall(pattern, text, re.M)]
    assert len(names) > 100 and [name for name in set(names) if names.count(name) > 1] == []


@pytest.mark.parametrize("folder", ["search", "triage", "campaign"])
def test_the_search_knows_nothing_of_the_zoo(folder):
    sources = list((ROOT / folder).iterdir())
    assert sources
    assert [source.name for source in sources if "zoo" in source.read_text()] == []


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))], ids=lambda page: page.name
)
def test_links_lead_to_files(page):
    links = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []
