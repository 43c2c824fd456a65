"""The public names of the build at hand. To pin them for a release:

python tests/released.py > tests/fixtures/released/VERSION/interface.json
"""

import inspect
import json
import sys
import tempfile
from pathlib import Path

from conftest import ROOT, Cli, compile_plugin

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


if __name__ == "__main__":
    sys.path.insert(0, str(ROOT / "python"))
    with tempfile.TemporaryDirectory() as folder:
        print(json.dumps(interface(Cli(Path(folder))), indent=0))
