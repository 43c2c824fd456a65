"""Every field of a case survives every way that a case travels. A new row needs no change here."""

import json
import subprocess
import sys

import numpy
import pytest
from conftest import PROGRAM, ROOT, Cli, compile_plugin
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from test_emit import compile_program

from attnfuzz.vocabulary import NUMERIC_OPTIONS

BUILD = PROGRAM.resolve().parent
TOOL = BUILD / "field_witnesses"
FIELDS = list(map(json.loads, subprocess.check_output([TOOL], text=True).splitlines())) if TOOL.exists() else []
CASES = {f"{field['name']}/{side}": field[side] for field in FIELDS for side in ("with", "without")}
OPTED_IN = " ".join(f"{field['name']}=any" for field in FIELDS)

PARAMETERS = """k v k_cache v_cache out attn_mask causal window_size window_align layout q_heads q_lens kv_lens
    cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k block_table blocks block_q block_k indices alibi_slopes sinks
    q_descale k_descale v_descale k_global_scale v_global_scale kv_dtype dout"""
PYTHON_SPY = f"""
import hashlib, torch, attnfuzz

def bits(x):
    return x.new_empty(x.shape).copy_(x).flatten().view(torch.uint8).numpy().tobytes()

@attnfuzz.kernel(lse=False, backward=True, mask_with_causal=True, strides=True, domain={OPTED_IN!r})
def spy(q, {", ".join(f"{name}=None" for name in [*PARAMETERS.split(), *NUMERIC_OPTIONS])}, tag=None):
    given = [
        (x.stride(), x.data_ptr() % 64, x.dtype, x is out or bits(x))
        if isinstance(x, torch.Tensor) and x.numel() else repr(x)
        for name, x in dict(locals()).items() if name != "tag"
    ]
    with open("calls.log", "a") as log:
        print(f'"{{tag}}"', hashlib.sha256(repr(given).encode()).hexdigest(), file=log)
    raise ValueError("logged")
"""


def take_log(cli):
    log = cli.folder / "calls.log"
    hashes = {tag.strip('"'): value for tag, value in map(str.split, log.read_text().splitlines())}
    log.unlink()
    return hashes


@pytest.fixture(scope="module")
def received(tmp_path_factory):
    """By route, and then by case: a hash of all that the kernel was given."""
    cli = Cli(tmp_path_factory.mktemp("wire"))
    every = json.dumps({"before": [{**case, "params": {"tag": tag}} for tag, case in CASES.items()]})
    cli.write("every.json", every)
    cli.write("spy.py", PYTHON_SPY)
    plugin = compile_plugin(ROOT / "tests/fields/spy.c", cli.folder / "spy.so", f'-DDOMAIN="{OPTED_IN}"')
    routes = {}
    for language, kernel, file, command in [
        ("cpp", plugin, "bug.cc", [cli.folder / "repro"]),
        ("python", "spy.py:spy", "bug.py", [sys.executable, "bug.py"]),
    ]:
        cli("repro", "every.json", "-k", kernel, "--param", "tag=last", "--emit", language, "-o", file)
        routes[language, "worker"] = take_log(cli)
        if language == "cpp":
            compile_program(cli)
        subprocess.run(command, cwd=cli.folder, capture_output=True, timeout=600)
        routes[language, "emitted"] = take_log(cli)
    return routes


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """By case: the values of its answer, and the verdict on that once the file no longer names the case."""
    cli = Cli(tmp_path_factory.mktemp("files"))
    cli.write("cases.jsonl", "\n".join(map(json.dumps, CASES.values())))
    files = {}
    for file in cli.json("export", "cases.jsonl", "-o", "exported/")["files"]:
        path = cli.folder / file["file"]
        arrays, metadata = load_file(path), safe_open(path, "pt").metadata()
        del metadata["attnfuzz_case"]
        save_file({**arrays, "out": arrays["answer"].clone(), "lse": arrays["answer_lse"].clone()}, path, metadata)
        files[file["file"]] = {"case": file["case"], "values": numpy.sort(arrays["answer"].numpy(), axis=None)}
    for result in cli.json("judge", "exported")["results"]:
        files[result["file"]]["result"] = result
    for row in cli.sql("SELECT file, case_id FROM results"):
        files[row["file"]]["id"] = row["case_id"]
    return {tag: file for tag, case in CASES.items() for file in files.values() if file["case"] == case}


def test_the_package_has_the_vocabulary_of_the_program():
    assert len(FIELDS) > 40
    printed = subprocess.check_output([BUILD / "vocabulary"], text=True)
    saved = (ROOT / "python/attnfuzz/vocabulary.json").read_text()
    assert printed == saved, "run: build/vocabulary > python/attnfuzz/vocabulary.json"


@pytest.mark.slow
@pytest.mark.parametrize("field", FIELDS, ids=lambda field: field["name"])
def test_a_field_survives_every_route(field, received, recorded):
    name, (tag, other) = field["name"], (f"{field['name']}/{side}" for side in ("with", "without"))
    assert field["reads_back"] and (name in field["with"]) == field["is_stored"], "the text drops it"

    for language in ("cpp", "python"):
        worker = received[language, "worker"]
        assert worker[tag] != worker[other], f"a {language} kernel is not told of it"
        assert received[language, "emitted"][tag] == worker[tag], f"the emitted {language} makes another call"

    if name != "invalid":  # Such a call has no answer to export.
        ours, theirs = recorded[tag], recorded[other]
        differs = not numpy.array_equal(ours["values"], theirs["values"], equal_nan=True)
        assert ours["result"]["verdict"] == ("pass" if ours["values"].any() else "undecided"), (
            "export or reading drops it"
        )
        assert not differs or ours["id"] != theirs["id"], "the id of a recording ignores it"
        if field["is_option"]:
            assert differs, "the oracle ignores it"
            assert ours["result"]["case"].get(name) == field["with"][name], "reading drops it"

    assert field["shrunk_keeps_it"], "the minimizer drops it"
    assert field["shrunk_without_it"] == "{}", "the minimizer cannot take it out"
    if field["is_feature"]:
        assert field["needs"] and name in f"{field['needs']} {field['region']}", "`needs` leaves it out"
