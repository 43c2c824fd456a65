"""The tree keeps to docs/architecture.md, and the manual's links lead somewhere."""

import re

import pytest
from conftest import ROOT

MAY_USE = {
    "cases": set(),
    "oracles": {"cases"},
    "kernels": {"cases"},
    "harness": {"cases", "oracles", "kernels"},
    "db": {"cases", "oracles"},
    "fuzz": {"cases", "oracles", "kernels", "harness", "db"},
    "history": {"cases", "oracles", "kernels", "harness", "db"},
    "cluster": {"cases", "oracles", "kernels", "harness", "db", "fuzz"},
}
TEST_SUPPORT = {ROOT / "kernels/common/trial.h", ROOT / "kernels/common/trial.cc"}


@pytest.mark.parametrize("folder", MAY_USE)
def test_a_folder_includes_only_what_it_may_use(folder):
    sources = {path for path in (ROOT / folder).rglob("*") if path.suffix in (".h", ".cc", ".cuh", ".cu")}
    sources -= TEST_SUPPORT
    assert sources
    for source in sources:
        if not source.stem.endswith(("_test", "_benchmark")):
            assert set(re.findall(r'#include "(\w+)/', source.read_text())) <= MAY_USE[folder] | {folder}, source


def test_the_search_knows_nothing_of_the_zoo():
    sources = [source for source in (ROOT / "fuzz").glob("*.cc") if source.name != "grid_baseline.cc"]
    assert [source.name for source in sources if "zoo" in source.read_text()] == []


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))], ids=lambda page: page.name
)
def test_links_lead_to_files(page):
    links = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []
