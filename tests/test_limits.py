"""Large inputs work up to the limits of docs/limits.md. Past them comes a refusal that takes little memory."""

import io
import json
import os
import resource
import struct
import subprocess
import zipfile

import numpy as np
import pytest
from safetensors.numpy import save_file

MIB, GIB = 2**20, 2**30
MILLION = 2**20
KERNEL = ("-k", "cpu.flash")
TINY = '{"kv_len":3}'


def refusal(cli, *arguments, memory=256 * MIB):
    """The message of a command that is refused although no process of it may map more than `memory`."""
    done = subprocess.run(
        [cli.program, *map(str, arguments)],
        cwd=cli.folder,
        env=cli.env,
        capture_output=True,
        text=True,
        timeout=300,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (memory, memory)),
    )
    assert done.returncode == 2, done.stderr
    assert "out of memory" not in done.stderr and len(done.stderr) < 1000
    return done.stderr


def sparse_file(path, start, size):
    path.write_bytes(start)
    os.truncate(path, size)
    return path


def npy_header(shape, descr="<f4"):
    file = io.BytesIO()
    np.lib.format.write_array_header_1_0(file, {"descr": descr, "fortran_order": False, "shape": shape})
    return file.getvalue()


def zip_of_zeros(path, name, start, mebibytes):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive, archive.open(name, "w") as entry:
        entry.write(start)
        for _ in range(mebibytes):
            entry.write(bytes(MIB))
    return path


@pytest.mark.parametrize("form", ["dense", "decode", "paged"])
def test_a_million_keys_are_judged(cli, form):
    case = {"dtype": "f16", "form": form, "kv_len": MILLION, "head_dim": 16, "scores": "needle_last"}
    cli("replay", cli.write("cases.jsonl", json.dumps(case)), *KERNEL)
    assert "1 passed" in cli("repro", json.dumps(case), *KERNEL).stdout


@pytest.mark.parametrize("key, code", [(-1, 0), pytest.param(-2, 1, marks=pytest.mark.slow)])
def test_a_recording_of_a_million_keys_is_judged(cli, key, code):
    k = np.zeros((1, 1, MILLION, 8), np.float16)
    k[:, :, -1] = 16
    v = np.random.default_rng(1).standard_normal(k.shape, np.float32).astype(np.float16)
    save_file({"q": np.ones_like(k[:, :, :1]), "k": k, "v": v, "out": v[:, :, [key]]}, cli.folder / "a.safetensors")
    assert ("pass", "FAIL")[code] in cli("judge", "a.safetensors", code=code).stdout


def test_a_million_paged_keys_of_eight_heads_are_within_the_limits(cli):
    case = {"dtype": "f16", "form": "paged", "q_heads": 32, "kv_heads": 8, "kv_len": MILLION, "head_dim": 128}
    assert "1 skipped: outside --only" in refusal(cli, "export", json.dumps(case), "-o", "x", "--only", "dtype=f32")


@pytest.mark.parametrize("lines", [pytest.param(MILLION, marks=pytest.mark.slow), 20_000])
def test_a_long_list_of_cases_is_read(cli, lines):
    cli.write("cases.json", "[" + ",\n".join(f'{{"seed":{n}}}' for n in range(lines)) + "]")
    assert f"{lines} skipped" in refusal(cli, "export", "cases.json", "-o", "x", "--only", "dtype=f16", memory=GIB)


CACHE = {"form": "cache", "kv_len": MILLION}
LARGE_CASES = {
    "size": ({"kv_len": 2**31}, "limits of 0 to 1073741824"),
    "keys": ({"kv_len": 2**30, "head_dim": 2}, "limit is 2^30"),
    "mask": ({"q_len": 2**16, "kv_len": 2**16, "mask": "bool"}, "limit is 2^30"),
    "blocks": ({"form": "sparse", "batch": 2**20, "kv_len": 1024, "q_heads": 64, "kv_heads": 1, "block_k": 1}, "2^30"),
    "scores": ({"q_len": 2**22, "kv_len": 2**22}, "limit is 2^42"),
    "one step": ({**CACHE, "head_dim": 64, "q_heads": 64, "kv_heads": 1, "steps": [MILLION - 1]}, "limit is 2^30"),
    "masks of steps": ({**CACHE, "mask": "additive", "steps": [1000] * 1000}, "limit is 64 GiB"),
    "params of steps": ({**CACHE, "steps": [1] * 2**16, "params": {"a": "b" * 2 * MIB}}, "limit is 64 GiB"),
    "steps": ({**CACHE, "steps": [1] * (2**16 + 1)}, "limit of 65536"),
    "lengths": ({"form": "packed", "kv_lens": [1] * (2**18 + 1)}, "limit of 262144"),
    "before": ({"before": [{}] * 1025}, "limit of 1024"),
    "scores of before": ({"before": [{"q_len": MILLION, "kv_len": MILLION}] * 5}, "limit is 2^42"),
    "text": ({"params": {"a": "b" * 4 * MIB}}, "limit of 4 MiB"),
    "objects": ({"steps": [{}] * 500_000}, "limit of 65536"),
    "fields": ({"params": {f"p{n}": 1 for n in range(1001)}}, "limit of 1000 fields"),
    "long value": ({"dtype": "f" * MIB}, "dtype is one of"),
}


@pytest.mark.parametrize("name", LARGE_CASES)
def test_a_case_past_a_limit_is_refused(cli, name):
    case, message = LARGE_CASES[name]
    cli.write("cases.jsonl", f"{TINY}\n{json.dumps(case)}\n")
    text = refusal(cli, "replay", "cases.jsonl", *KERNEL, memory=512 * MIB if name == "objects" else 256 * MIB)
    assert "cases.jsonl, line 2: " in text and message in text


@pytest.mark.parametrize("command", ["repro", "replay", "minimize", "bench", "export"])
def test_every_command_refuses_an_inline_case(cli, command):
    rest = ("-o", "x") if command == "export" else KERNEL
    assert "limit is 2^30" in refusal(cli, command, '{"kv_len":1e9,"head_dim":128}', *rest)
    assert "limit of 16 levels" in refusal(cli, command, '{"params":' + "[" * 100_000, *rest)


@pytest.mark.parametrize(
    "only, message",
    [
        ("kv_len=1e9 head_dim=128", "limit is 2^30"),
        ("q_len>=1e7 kv_len=1e7..2e7", "limit is 2^42"),
        ("kv_len=1e10", "limits of 0 to 1073741824"),
        ("batch=1e8 form=packed ragged_kv=yes", "no case satisfies"),
        ("plain " * 1000, "limit of 4096 clauses"),
    ],
    ids=range(5),
)
def test_only_cannot_force_a_huge_case(cli, only, message):
    assert message in refusal(cli, "fuzz", *KERNEL, "--runs", 1, "--jobs", 1, "--only", only)


@pytest.mark.parametrize(
    "text, message",
    [
        ("#" * 2**17, "limit of 64 KiB"),
        ("[kernel" + ".a" * 30_000 + "]", "limit of 16 levels"),
        ("param = " + "{a=" * 100 + "1" + "}" * 100, "limit of 16 levels"),
        ("only = " + "[" * 30_000, "nested"),
        ('only = "kv_len=1e9 head_dim=128"', "limit is 2^30"),
    ],
    ids=range(5),
)
def test_the_configuration_has_limits(cli, text, message):
    cli.write("attnfuzz.toml", text)
    assert message in refusal(cli, "repro", TINY, *KERNEL)


def test_a_nested_param_is_a_string(cli):
    brackets = "[" * 60_000 + "]" * 60_000
    assert (
        f'a="{brackets}"' in cli.json("repro", TINY, *KERNEL, "--param", f"a={brackets}")["kernels"][0]["never_varied"]
    )


def test_text_files_have_limits(cli):
    large = sparse_file(cli.folder / "large", b"", 257 * MIB)
    assert "limit of 256 MiB" in refusal(cli, "replay", large, *KERNEL)
    assert "limit of 1 MiB" in refusal(cli, "repro", TINY, *KERNEL, "--known", large)
    assert "limit of 4194304" in refusal(cli, "replay", cli.write("many", "{}" * (2**22 + 1)), *KERNEL)
    assert "`ulimit -v` allows 256 MiB" in refusal(cli, "replay", cli.write("many", "{}" * MILLION), *KERNEL)


def test_devices_are_refused(cli):
    os.mkfifo(cli.folder / "pipe")
    assert "is not text" in refusal(cli, "replay", "/dev/zero", *KERNEL)
    assert "is not text" in refusal(cli, "repro", TINY, *KERNEL, "--known", "/dev/zero")
    for file in ("pipe", "/dev/zero"):
        assert "not a regular file" in refusal(cli, "judge", file)


@pytest.mark.parametrize("writer", ["echo '{}'", "sleep 3; echo '{}'"])
def test_cases_may_come_from_a_pipe(cli, writer):
    os.mkfifo(cli.folder / "pipe")
    with subprocess.Popen(["sh", "-c", f"exec >pipe; {writer}"], cwd=cli.folder):
        assert "1 passed" in cli("replay", "pipe", *KERNEL).stdout


def test_an_endless_pipe_is_refused(cli):
    os.mkfifo(cli.folder / "pipe")
    with subprocess.Popen(["sh", "-c", "exec yes >pipe"], cwd=cli.folder):
        assert "limit of 256 MiB" in refusal(cli, "replay", "pipe", *KERNEL, memory=768 * MIB)


@pytest.mark.parametrize(
    "header, message",
    [
        ('{"q":{"dtype":"F32","shape":[1073741824],"data_offsets":[0,4294967296]}}', "cut short"),
        ('{"q":{"dtype":"F32","shape":[1073741824],"data_offsets":[0,0]}}', "needs 4294967296"),
        ('{"q":{"dtype":"F32","shape":[65536,65536],"data_offsets":[0,0]}}', "limit of 8 GiB"),
        ('{"__metadata__":' + "[" * 100_000, "limit of 16 levels"),
        ("{" + " " * MIB + "}", "limit of 1 MiB"),
    ],
    ids=range(5),
)
def test_a_safetensors_header_cannot_ask_for_memory(cli, header, message):
    (cli.folder / "a.safetensors").write_bytes(struct.pack("<Q", len(header)) + header.encode())
    assert message in refusal(cli, "judge", "a.safetensors")


def test_a_huge_recording_is_refused(cli):
    assert "limit of 16 GiB" in refusal(cli, "judge", sparse_file(cli.folder / "a.npz", b"PK\3\4", 17 * GIB))


def test_a_folder_of_arrays_has_limits(cli):
    (cli.folder / "q.npy").write_bytes(npy_header((GIB,)) + bytes(64))
    assert "has 64 bytes of data" in refusal(cli, "judge", ".")
    header = npy_header((36 * MIB,), "<u4")  # Each element is widened to eight bytes.
    sparse_file(cli.folder / "q.npy", header, len(header) + 144 * MIB)
    assert "needs about 288 MiB of memory" in refusal(cli, "judge", ".")
    cli.write("metadata.json", '{"a":' + "[" * 100_000)
    assert "limit of 16 levels" in refusal(cli, "judge", ".")


@pytest.mark.parametrize(
    "name, start, mebibytes, message",
    [
        ("q.npy", b"", 250, "not an .npy file"),
        ("q.npy", npy_header((4,)), 250, "needs 16"),
        ("metadata.json", b"{", 250, "limit of 1 MiB"),
        ("q.npy", npy_header((300 * MIB // 4,)), 300, "`ulimit -v` allows 256 MiB"),
    ],
    ids=range(4),
)
def test_a_zip_bomb_is_not_unpacked(cli, name, start, mebibytes, message):
    assert message in refusal(cli, "judge", zip_of_zeros(cli.folder / "a.npz", name, start, mebibytes))


def test_the_case_in_a_recording_cannot_ask_for_a_mask(cli):
    x = np.ones((1, 1, 2**13, 1), np.float32)
    case = json.dumps({"q_len": 2**13, "kv_len": 2**13, "mask": "additive"})
    save_file({"q": x, "k": x, "v": x, "out": x}, cli.folder / "a.safetensors", {"attnfuzz_case": case, "allow": "x"})
    assert "'x'" in refusal(cli, "judge", "a.safetensors")  # The allowances are read last.


@pytest.mark.parametrize(
    "text",
    [
        '\ufeff{"kv_len":2}\r\n{"kv_len":3}\r\n',
        '[\n  // One\n  {"kv_len":2},\n  # Two\n  {"kv_len":3},\n]',
    ],
)
def test_files_of_cases_may_be_marked_or_commented(cli, text):
    assert "2 passed" in cli("replay", cli.write("cases.json", text), *KERNEL).stdout


def test_text_that_is_not_plain_gets_its_cause(cli):
    (cli.folder / "wide").write_bytes("{}".encode("utf-16"))
    assert "UTF-16" in cli.error("replay", "wide", *KERNEL)
    assert "line 2: a case is" in (error := cli.error("replay", cli.write("joined", "{}\n\ufeff{}"), *KERNEL))
    assert "\\ufeff" in error
    assert "not CR" in cli.error("repro", TINY, *KERNEL, "--known", cli.write("known", "# One\r# Two\r"))
    assert "Is a directory" in cli.error("repro", TINY, *KERNEL, "--known", ".")


def test_an_error_in_a_list_names_its_own_line(cli):
    assert "line 3: " in cli.error("replay", cli.write("a.json", '[\n{},\n{"kv_len":-1}\n]'), *KERNEL)
    assert "never closed" in cli.error("replay", cli.write("a.json", "[\n{},\n{}"), *KERNEL)


@pytest.mark.parametrize("command", ["repro", "replay", "minimize", "bench", "export"])
def test_a_legal_case_that_does_not_fit_is_refused(cli, command):
    rest = ("-o", "x") if command == "export" else KERNEL
    text = refusal(cli, command, '{"kv_len":1048576,"head_dim":256}', *rest, memory=GIB)
    assert "kv_len 1048576" in text and "GiB of memory, and `ulimit -v` allows 1 GiB" in text


def test_the_answer_to_every_row_must_fit(cli):
    case = '{"dtype":"f16","q_len":1048576,"kv_len":4096,"head_dim":64}'
    assert "needs about" in refusal(cli, "repro", case, *KERNEL, "--all-rows", memory=GIB)
