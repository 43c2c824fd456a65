"""The command `query`."""

import csv
import io

import pytest


@pytest.fixture(autouse=True)
def database(cli):
    cli("repro", '{"kv_len":3}', "-k", "cpu.math", "--commit", '=1+1,"x"')


def test_each_format_keeps_text_as_text(cli):
    sql = "SELECT commit_id, kv_len, scale, -1.5 AS real, 1e999 AS infinite FROM results"
    assert cli.json("query", sql) == [
        {"commit_id": '=1+1,"x"', "kv_len": 3, "scale": None, "real": -1.5, "infinite": None}
    ]
    assert list(csv.reader(io.StringIO(cli("query", "--csv", sql).stdout)))[1] == ['\'=1+1,"x"', "3", "", "-1.5", "inf"]
    assert cli("query", "SELECT kv_len, verdict FROM results").stdout == "kv_len  verdict\n3       pass\n"
    assert cli.json("query", "SELECT * FROM results WHERE 0") == []


@pytest.mark.parametrize(
    "sql",
    [
        "DELETE FROM _pinned",
        "DROP VIEW results",
        "SELECT 1; DELETE FROM _pinned",
        "PRAGMA user_version = 7",
        "PRAGMA journal_mode = DELETE",
        "ATTACH 'other.db' AS other",
        "VACUUM INTO 'other.db'",
        "SELEC 1",
        "",
    ],
)
def test_it_only_reads(cli, sql):
    before = cli.db.read_bytes()
    cli.error("query", sql)
    assert cli.db.read_bytes() == before
    assert [path.name for path in cli.folder.iterdir()] == ["attnfuzz.db"]
