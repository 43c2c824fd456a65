"""The public names and the files of the build at hand. To pin them for a release, in tests/fixtures/released/VERSION:

python tests/released.py VERSION
"""

import hashlib
import inspect
import json
import shutil
import sqlite3
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from conftest import ROOT, Cli, compile_plugin

RELEASED = ROOT / "tests/fixtures/released"
CASE = '{"dtype":"f16","q_len":9,"kv_len":65,"head_dim":16}'

# Each builds on the database that the earlier ones left.
COMMANDS = [
    ["replay", CASE, "-k", "zoo.lone_key_dropped", "-k", "cpu.flash"],
    ["drift"],
    ["fuzz", "-k", "cpu.flash", "--runs", 20, "--seed", 1],
    ["repro", CASE, "-k", "zoo.lone_key_dropped"],
    ["minimize", CASE, "-k", "zoo.lone_key_dropped"],
    ["findings"],
    ["judge", ROOT / "tests/fixtures/recordings"],
    ["export", CASE, "-o", "exported.safetensors"],
    ["cases", CASE],
    ["bench", CASE, "-k", "cpu.flash", "--repetitions", 3],
    ["runs"],
    ["kernels"],
    ["report", "-o", "report.html"],
    ["merge", "attnfuzz.db", "--db", "merged.db"],
    ["prune", "--older-than", "0"],
    ["slurm", "--tasks", 1, "--dry-run", "--no-check"],
]
KEYED_BY_DATA = {"covered", "never_drawn", "skipped", "verdicts", "array"}


def key_paths(value, path):
    if isinstance(value, list):
        return {found for item in value for found in key_paths(item, path + "[]")}
    if not isinstance(value, dict) or path.rpartition(".")[2] in KEYED_BY_DATA:
        return {path}
    return {path}.union(*(key_paths(item, f"{path}.{key}") for key, item in value.items()))


def python_names():
    import numpy

    import attnfuzz
    from attnfuzz.api.call import KEYWORDS, Call
    from attnfuzz.declaration import Declaration

    names = {f"kernel({name})" for name in inspect.signature(Declaration).parameters}
    off = dict.fromkeys(
        [
            "dropout_p",
            "softcap",
            "alibi_slopes",
            "rotary_cos",
            "rotary_sin",
            "cache_batch_idx",
            "cache_leftpad",
        ]
    )
    Call(*[numpy.ones((1, 1), "float32")] * 3, off)  # It raises for one that it does not take.
    names |= {f"assert_close({name})" for name in [*KEYWORDS, *off]}
    for name in attnfuzz.__all__:
        member = getattr(attnfuzz, name)
        is_error = inspect.isclass(member) and issubclass(member, Exception)
        names |= {name, *(f"{name}({part})" for part in ([] if is_error else inspect.signature(member).parameters))}
    return names


def interface(cli):
    def complete(line):
        return cli("completion", "--line", f"attnfuzz {line}").stdout.split()

    for commit, flags in [("1.0", []), ("1.1", ["-DFAULT"])]:  # So that drift has a change to list.
        plugin = compile_plugin(ROOT / "tests/kernels/drifting.c", cli.folder / "mine.so", *flags)
        cli(
            "replay", '{"kv_len":2049,"head_dim":8,"scores":"needle_last"}', "-k", plugin, "--commit", commit, code=None
        )
    keys = set()
    for command, *arguments in COMMANDS:
        keys |= key_paths(cli.json(command, *arguments, code=None), command)
    columns = "SELECT v.name || '.' || c.name AS name FROM sqlite_schema v, pragma_table_info(v.name) c"
    names = {
        "flags": {f"{command} {flag}".strip() for command in ["", *complete("")] for flag in complete(f"{command} -")},
        "json": keys,
        "views": {row["name"] for row in cli.sql(f"{columns} WHERE v.type = 'view' AND v.name NOT GLOB '_*'")},
        "python": python_names(),
    }
    return {kind: sorted(found) for kind, found in names.items()}


def tensor_hashes(file):
    """Of the inputs, by their bytes, since NumPy has no bf16 or fp8."""
    from safetensors import deserialize

    tensors = {name: bytes(tensor["data"]) for name, tensor in deserialize(Path(file).read_bytes())}
    inputs = sorted(name for name in tensors if not name.startswith(("answer", "budget")))
    return {name: hashlib.sha256(tensors[name]).hexdigest()[:16] for name in inputs}


# Beside those of 1.0, one case for each kind of figure and option.
MORE_CASES = [
    {"dtype": "bf16", "q_len": 9, "kv_len": 70, "head_dim": 16, "backward": "yes", "sinks": "near", "softcap": 2.5},
    {"dtype": "f16", "form": "paged", "q_len": 3, "kv_len": 40, "head_dim": 32, "kv_dtype": "e4m3", "alibi": "usual"},
    {"q_len": 20, "kv_len": 20, "head_dim": 32, "kv_dtype": "q4_0", "causal": "top_left", "chunk": 8},
    {"q_len": 4, "kv_len": 50, "head_dim": 24, "v_dim": 16, "v_in_k": "yes", "indices": "mixed", "top_k": 8},
]


def witness(name):
    zoo = json.loads((ROOT / "kernels/zoo/zoo.json").read_text())
    return json.dumps(next(entry["witness"] for entry in zoo if entry["name"] == name))


def store(cli, version):
    """Uses the program as its users do, and gives what the database then shows."""
    import numpy

    for name in ("mine.py", "naive.c", "cases.jsonl"):
        shutil.copy(RELEASED / "1.0" / name, cli.folder)
    with (cli.folder / "cases.jsonl").open("a") as file:
        file.writelines(json.dumps(case, separators=(",", ":")) + "\n" for case in MORE_CASES)
    q, k, v = numpy.random.default_rng(0).standard_normal((3, 2, 2, 7, 8), "float32")
    k[1, 1, 3, 5] = 77
    numpy.savez(cli.folder / "call.npz", q=q, k=k, v=v)
    commit = ["--commit", version]
    cli.fuzz("cpu.flash", *commit, runs=20)
    cli.fuzz("zoo.lone_key_dropped", "--only", "plain kv_len=60..70", *commit, runs=20, code=1)
    for name, *flags in (["cap_slope_dropped"], ["splits_from_batch", "--invariant", "batch"]):
        cli("minimize", witness(name), "-k", f"zoo.{name}", *flags, *commit, code=1)
    cli("replay", "call.npz", "-k", "mine.py:attend", *commit, code=1)
    cli("judge", shutil.copy(ROOT / "tests/fixtures/recordings/flash-bf16-09.safetensors", cli.folder), *commit)
    cli("bench", CASE, "-k", "cpu.math", "--repetitions", 3, *commit)
    cli("replay", "cases.jsonl", "-k", "cpu.flash", *commit)
    cli("drift", "-k", "cpu.flash", "--accept", "--baseline", "attnfuzz.baseline")
    cli("replay", "cases.jsonl", "-k", "cpu.flash", "--commit", f"{version}.1")

    recorded = []
    findings = [finding["case"] for finding in cli.json("findings")["findings"]]
    for number, case in enumerate([*findings, *MORE_CASES]):
        (exported,) = cli.json("export", json.dumps(case), "-o", f"{number}.safetensors")["files"]
        hashes = tensor_hashes(cli.folder / exported["file"])
        recorded.append({"case": case, "case_id": exported["case_id"], "sha256": hashes})
    disguise(cli)
    views = cli.sql("SELECT name FROM sqlite_schema WHERE type = 'view' AND name NOT GLOB '_*'")
    return {"recorded": recorded, "views": {v["name"]: cli.json("query", f"SELECT * FROM {v['name']}") for v in views}}


def disguise(cli):
    """Takes this machine's name and folders out of the database."""
    with closing(sqlite3.connect(cli.db, isolation_level=None)) as database:
        database.execute("UPDATE _run SET host = 'example', process = ''")
        texts = "SELECT t.name, c.name FROM sqlite_schema t, pragma_table_info(t.name) c"
        for table, column in database.execute(f"{texts} WHERE t.type = 'table' AND c.type = 'TEXT'").fetchall():
            for own, shown in ((cli.folder, "/srv/kernels"), (sys.executable, "python3"), (ROOT, "/srv/attnfuzz")):
                database.execute(f"UPDATE {table} SET {column} = replace({column}, ?, ?)", (str(own), shown))
        database.execute("VACUUM")


def pin(version):
    target = RELEASED / version
    with tempfile.TemporaryDirectory() as names, tempfile.TemporaryDirectory() as files:
        public, stored = interface(Cli(Path(names))), store(Cli(Path(files)), version)
        target.mkdir()
        for name in ("attnfuzz.db", "attnfuzz.baseline", "cases.jsonl", "mine.py", "naive.c"):
            shutil.copy(Path(files, name), target)
    shutil.copy(ROOT / "kernels/include/attnfuzz_plugin.h", target)
    (target / "interface.json").write_text(json.dumps(public, indent=0) + "\n")
    (target / "stored.json").write_text(json.dumps(stored, separators=(",", ":")).replace("},{", "},\n{") + "\n")


if __name__ == "__main__":
    sys.path.insert(0, str(ROOT / "python"))
    pin(sys.argv[1])
