"""Every query in docs/sql.md gives rows, in plain SQLite, on a database that the program made."""

import json
import re
import subprocess

import pytest
from conftest import ROOT, Cli, environment_python

TEXT = (ROOT / "docs/sql.md").read_text()
QUERIES = re.findall(r"^## ([^\n]+)\n.*?^```sql\n(.*?)^```", TEXT, re.MULTILINE | re.DOTALL)


@pytest.fixture(scope="module")
def logged(tmp_path_factory):
    cli = Cli(tmp_path_factory.mktemp("sql"))
    case = json.dumps({"dtype": "f16", "q_len": 16, "kv_len": 70, "head_dim": 32})
    for commit in ("1.0", "1.1"):
        cli("replay", case, "-k", "cpu.flash", "-k", "cpu.math", "--commit", commit)
    cli("replay", case, "-k", "cpu.split", "--kv-dtype", "e4m3,q4_0")
    cli("bench", case, "-k", "cpu.flash", "--repetitions", 5)
    cli.fuzz("cpu.flash", runs=50)
    cli.fuzz("zoo.lone_key_dropped", "--first", code=1)
    return cli


def test_no_query_is_missed():
    assert len(QUERIES) == TEXT.count("```sql") >= 10


@pytest.mark.parametrize("query", [pytest.param(query, id=heading) for heading, query in QUERIES])
def test_the_query_gives_rows(logged, query):
    assert not re.search(r"\b_[a-z]", query), "it reads a private table"
    rows = logged.sql(query)
    assert rows and None not in rows[0].values()
    assert logged("query", query).stdout


@pytest.mark.slow
def test_the_oldest_shell_that_the_manual_names_reads_every_view_and_query(logged):
    release = re.search(r"`sqlite3` shell reads them, from release (\S+) on", (ROOT / "docs/database.md").read_text())[
        1
    ]
    shell = environment_python(f"sqlite-{release}").with_name("sqlite3")
    views = [f"SELECT * FROM {view}" for view in ("results", "runs", "totals", "timings", "findings")]
    for query in views + [query for _, query in QUERIES]:
        assert subprocess.check_output([shell, logged.db, query])
