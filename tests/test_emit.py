"""repro --emit: each program is run, fails while its fault is there and passes once it is gone."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest
from conftest import PROGRAM, ROOT, environment_python

ZOO = {entry["name"]: entry for entry in json.loads((ROOT / "kernels/zoo/zoo.json").read_text())}
CPU_PLUGIN = PROGRAM.parent / "lib/attnfuzz/kernels/cpu.so"

# What each program must print, by verdict.
SIGNS = {
    "over-budget": r"FAIL (out|lse|dq|dk|dv|dsinks)\[.*exact.*budget",
    "nonfinite": r"FAIL (out|lse|dq|dk|dv|dsinks)\[.*= -?(nan|inf)",
    "empty-row": r"FAIL out\[.*exact 0, budget 0",
    "nan-hidden": r"FAIL .*NaN",
    "memory": r"FAIL (memory is wrong|.* was left unwritten|.* is wrong after the append)",
    "accepted-invalid": r"FAIL the call is invalid",
    "error": r"FAIL (error|out is)",
    "hang": r"FAIL the call hangs|Timeout",
    "crash": r"",
}

# A correct NumPy kernel, with places for one fault: before the work, and after it.
KERNEL = """
import os, signal, time
import numpy as np
import attnfuzz

calls = []

@attnfuzz.kernel(arrays="numpy", layout="BHSD", strides=True, invalid=True, lse=True, dtypes="f32,f16")
def attend(q, k, v, attn_mask=None):
    marked = q.shape[-1] == 5  # The probe uses no such head size.
    calls.extend([q.shape] if marked else [])
    if marked: {before}
    if k.shape[2] != v.shape[2]:
        raise ValueError("k and v differ in length")
    scores = q.astype("f8") @ k.astype("f8").swapaxes(2, 3) / q.shape[-1] ** 0.5
    weights = np.exp(scores) * (1 if attn_mask is None else attn_mask)
    total = weights.sum(3, keepdims=True)
    out = (weights @ v.astype("f8") / np.where(total == 0, 1, total)).astype(q.dtype)
    lse = np.log(total[..., 0] + 1e-300).astype("f4")
    if marked: {after}
    return out, lse
"""

CACHE_KERNEL = """
import numpy as np
import attnfuzz

@attnfuzz.kernel(arrays="numpy", layout="BHSD", dtypes="f32")
def attend(q, k_cache, v_cache, k, v, cache_seqlens):
    out = np.empty_like(q)
    for b, start in enumerate(cache_seqlens):
        end = start + k.shape[2]
        k_cache[b, :, start:end], v_cache[b, :, start:end] = k[b], v[b]
        weights = np.exp(q[b].astype("f8") @ k_cache[b, :, :end].swapaxes(1, 2) / q.shape[-1] ** 0.5)
        out[b] = weights @ v_cache[b, :, :end] / weights.sum(2, keepdims=True)
        if q.shape[-1] == 5: {after}
    return out
"""

PADDED_KERNEL = """
import numpy as np
import attnfuzz

@attnfuzz.kernel(arrays="numpy", layout="BHSD", dtypes="f32", empty_rows="any", padded_rows="zero")
def attend(q, k, v, q_lens, causal=False):
    out = np.full_like(q, {padding})
    for b, length in enumerate(q_lens):
        weights = np.exp(q[b, :, :length].astype("f8") @ k[b].swapaxes(1, 2) / q.shape[-1] ** 0.5)
        weights = np.tril(weights, k.shape[2] - length) if causal else weights
        out[b, :, :length] = weights @ v[b] / (weights.sum(2, keepdims=True) + 1e-300)
    return out
"""

SMALL = {"dtype": "f16", "q_heads": 2, "q_len": 3, "kv_len": 4, "head_dim": 5}
HIDDEN_ROW = {"mask": "bool", "mask_pattern": "hidden_row"}

# name: verdict, the case's other fields, the fault before the work, and the fault after it.
FAULTS = {
    "out": ("over-budget", {}, "pass", "out[0, 1, 2, 3] += 0.1"),
    "lse": ("over-budget", {}, "pass", "lse /= np.log(2)"),
    "large": ("over-budget", {"q_len": 1100, "kv_len": 300}, "pass", "out[0, 1, 777, 3] += 0.1"),
    "far": ("over-budget", {"k_strides": "farther"}, "k = k[:, :1] if k.strides[1] > 2**32 else k", "pass"),
    "offset": ("over-budget", {"v_offset": 3, "v_strides": "inner"}, "v = v * (v.ctypes.data % 64 != 6)", "pass"),
    "stride_0": ("over-budget", {"kv_shared": "heads"}, "v = v * (v.strides[1] != 0)", "pass"),
    "earlier": ("over-budget", {"before": [{"head_dim": 5}]}, "pass", "out += calls[0] != q.shape"),
    "flaky": ("over-budget", {}, "pass", "out += len(calls) % 7 == 0"),
    "nonfinite": ("nonfinite", {}, "pass", "out[0, 0, 1, 1] = np.inf"),
    "empty_row": ("empty-row", HIDDEN_ROW, "pass", "out[:, :, 0] = np.nan"),
    "nan_hidden": ("nan-hidden", {"nan_q": "one"}, "pass", "out = np.nan_to_num(out)"),
    "input": ("memory", {}, "pass", "k[0, 1, 2, 3] = 0"),
    "unwritten": ("memory", {}, "pass", "new = np.empty_like(out); new[:, :, 1:] = out[:, :, 1:]; out = new"),
    "invalid": ("accepted-invalid", {"invalid": "kv_mismatch"}, "v = v[:, :, : k.shape[2]]", "pass"),
    "shape": ("error", {}, "pass", "out = out[..., 1:]"),
    "signal": ("crash", {}, "os.kill(os.getpid(), signal.SIGSEGV)", "pass"),
    "exit": ("crash", {}, "os._exit(0)", "pass"),
    "hang": ("hang", {}, "time.sleep(1000)", "pass"),
}


def execute(*command, folder):
    """The exit code, and all that was printed."""
    env = {**os.environ, "PYTHONDONTWRITEBYTECODE": "1"}
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=120, check=False)
    return done.returncode, done.stdout + done.stderr


def run_script(cli, python=sys.executable):
    """Isolated, so that no PYTHONPATH leads to attnfuzz."""
    return execute(python, "-I", "-B", "bug.py", folder=cli.folder)


def emit(cli, case, kernel, language, *flags):
    file = "bug.py" if language == "python" else "bug.cc"
    return cli.json("repro", json.dumps(case), "-k", kernel, "--emit", language, "-o", file, *flags)["verdict"]


def compile_program(cli):
    """With the command in its own first comment."""
    command = re.search(r"^//   (c\+\+ .*) && ", (cli.folder / "bug.cc").read_text(), re.MULTILINE)[1].split()
    assert execute(*command, folder=cli.folder) == (0, "")


def assert_fails(result, verdict):
    code, printed = result
    assert code != 0, printed
    assert "Traceback" not in printed
    assert re.search(SIGNS[verdict], printed), printed


def assert_passes(result):
    code, printed = result
    assert code == 0, printed
    assert "ok  " in printed


@pytest.mark.parametrize("name", FAULTS)
def test_script_fails_until_the_function_is_fixed(cli, name):
    verdict, fields, before, after = FAULTS[name]
    cli.write("mine.py", KERNEL.format(before=before, after=after))
    limit = ["--timeout", "300ms"] if verdict == "hang" else []
    assert emit(cli, {**SMALL, **fields}, "mine.py:attend", "python", *limit) == verdict
    assert_fails(run_script(cli), verdict)
    cli.write("mine.py", KERNEL.format(before="pass", after="pass"))
    assert_passes(run_script(cli))


def test_script_replays_cache_steps_and_checks_the_cache(cli):
    case = {"form": "cache", "batch": 2, "head_dim": 5, "q_len": 2, "start_pos": 3, "steps": [2, 1], "capacity": 8}
    cli.write("mine.py", CACHE_KERNEL.format(after="v_cache[b, :, end - 1] *= start != 2"))
    assert emit(cli, case, "mine.py:attend", "python") == "memory"
    result = run_script(cli)
    assert_fails(result, "memory")
    assert "from the start of v_cache" in result[1]
    cli.write("mine.py", CACHE_KERNEL.format(after="pass"))
    assert_passes(run_script(cli))


def test_script_checks_the_right_rows_when_their_list_has_repeats(cli):
    """It checks rows 1, 2, 3, 4, 5 and 5, which end and count as 0 to 5 do."""
    case = {"form": "padded", "batch": 2, "q_len": 3, "q_lens": [3, 2], "kv_len": 2, "head_dim": 5}
    cli.write("mine.py", PADDED_KERNEL.format(padding="q.shape[-1] == 5"))
    assert emit(cli, {**case, "causal": "bottom_right"}, "mine.py:attend", "python") == "empty-row"
    assert_fails(run_script(cli), "empty-row")
    cli.write("mine.py", PADDED_KERNEL.format(padding=0))
    assert_passes(run_script(cli))


def test_script_holds_max_rms(cli):
    cli.write("mine.py", KERNEL.format(before="pass", after="out *= 1.01"))
    flags = ["--max-rms", "2", "--track-only"]
    assert emit(cli, {**SMALL, "q_len": 40}, "mine.py:attend", "python", *flags) == "inaccurate"
    code, printed = run_script(cli)
    assert (code, "FAIL RMS error" in printed) == (1, True)
    cli.write("mine.py", KERNEL.format(before="pass", after="pass"))
    assert_passes(run_script(cli))


@pytest.mark.slow
def test_script_of_a_stored_torch_finding_is_short(cli):
    source = "import torch\ndef attend(q, k, v):\n    return torch.nn.functional.scaled_dot_product_attention({})\n"
    cli.write("mine.py", source.format("q, k[:, :, :16], v[:, :, :16]"))
    finding = cli.fuzz("mine.py:attend", "--only", "dtype=bf16 no-corners", runs=100, code=1)["findings"][0]
    runs = cli.sql("SELECT count(*) FROM results")
    script = cli("repro", finding["id"], "--emit", "python").stdout
    assert cli.sql("SELECT count(*) FROM results") == runs
    assert len(script.splitlines()) < 130
    assert not re.search("attnfuzz|numpy|zlib", script.replace(str(cli.folder), ""))
    cli.write("bug.py", script)
    assert_fails(run_script(cli), "over-budget")
    cli.write("mine.py", source.format("q, k, v"))
    assert_passes(run_script(cli))


@pytest.mark.parametrize(
    ("dtype", "length"),
    [
        ("bf16", 24),
        ("f16", 3000),
        *(pytest.param(*more, marks=pytest.mark.slow) for more in [("f16", 24), ("f32", 12), ("bf16", 3000)]),
    ],
    ids=str,
)
def test_script_passes_the_very_same_bits(cli, dtype, length):
    cli.write(
        "mine.py",
        "import torch\n"
        "def attend(q, k, v):\n"
        "    if q.shape[-1] == 5:\n"
        "        bits = [x.flatten().view(torch.uint8).tolist() for x in (q, k, v)]\n"
        "        open('bits.txt', 'w').write(str(bits))\n"
        "    return torch.nn.functional.scaled_dot_product_attention(q, k, v)\n",
    )
    emit(cli, {"dtype": dtype, "kv_len": length, "head_dim": 5, "value_gain": -13}, "mine.py:attend", "python")
    assert ("zlib" in (cli.folder / "bug.py").read_text()) == (length > 100)
    bits = cli.folder / "bits.txt"
    from_harness = bits.read_text()
    bits.unlink()
    assert_passes(run_script(cli))
    assert bits.read_text() == from_harness


@pytest.mark.slow
@pytest.mark.parametrize(
    ("environment", "fields", "verdict"),
    [
        ("torch-2.8.0", {"causal": "top_left", "scale": 0}, "nonfinite"),
        ("torch-2.4.1", HIDDEN_ROW, "empty-row"),
        ("torch-2.5.1", {"nan_q": "all"}, "nan-hidden"),
    ],
)
def test_script_shows_a_real_fault_of_pytorch(cli, environment, fields, verdict):
    python = environment_python(environment)
    assert execute(python, "-I", "-c", "import attnfuzz", folder=cli.folder)[0] != 0
    case = {"q_len": 2, "kv_len": 2, "head_dim": 8, **fields}
    assert emit(cli, case, "torch.flash", "python", "--python", python) == verdict
    assert_fails(run_script(cli, python), verdict)


# Between them they have every verdict and every optional part of the program. The others are slow tests.
QUICK = {
    *("packed_lse_transposed", "page_offset_int32", "zero_stride_is_unset", "key_index_int16", "plan_keeps_scale"),
    *("merge_race", "value_tail_loaded", "empty_row_divides", "nan_sum_is_empty", "append_wraps_in_block"),
    *("store_tail_overruns", "lone_query_dropped", "capacity_off_by_one", "shared_memory_limit"),
    *("split_count_divides_by_zero", "large_page_stalls"),
}


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in QUICK else pytest.mark.slow)
        for name, entry in ZOO.items()
        if entry["verdict"] != "pass"
    ],
)
def test_cpp_program_fails_on_the_zoo_and_passes_on_a_correct_kernel(cli, name):
    entry = ZOO[name]
    limit = ["--timeout", "300ms"] if entry["verdict"] == "hang" else []
    assert emit(cli, entry["witness"], f"zoo.{name}", "cpp", *limit) == entry["verdict"]
    compile_program(cli)
    assert_fails(execute("./repro", folder=cli.folder), entry["verdict"])
    assert_passes(execute("./repro", CPU_PLUGIN, "flash", folder=cli.folder))


def test_names_and_params_stay_text(cli):
    folder = cli.folder / "a\"b'\\ @NAME@ {x} ??/ é\n#error coding: no"
    folder.mkdir(parents=True)
    shutil.copy(CPU_PLUGIN, folder)
    assert emit(cli, {**SMALL, "params": {'x"\\': '");\n'}}, f"{folder}/cpu.so:split", "cpp") == "pass"
    compile_program(cli)
    assert_passes(execute("./repro", folder=cli.folder))

    (folder / "mine.py").write_text(KERNEL.format(before="pass", after="pass"))
    assert emit(cli, SMALL, f"{folder}/mine.py:attend", "python") == "pass"
    assert_passes(run_script(cli))


def test_json_holds_the_program_and_no_run_is_logged(cli):
    arguments = ["repro", json.dumps(ZOO["lse_base2"]["witness"]), "-k", "zoo.lse_base2", "--emit", "cpp"]
    report = cli.json(*arguments)
    assert report["program"] == cli(*arguments).stdout
    assert (report["run"], [finding["kind"] for finding in report["findings"]]) == (None, ["over-budget"])
    assert not cli.db.exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["{}", "-k", "cpu.flash", "--emit", "python"], "cpu.flash is a native kernel: use --emit cpp"),
        (["{}", "-k", "torch.flash", "--emit", "cpp"], "torch.flash is a Python kernel: use --emit python"),
        (["{}", "-k", "cpu.flash", "--emit", "rust"], "--emit takes python or cpp"),
        (["{}", "--emit", "cpp"], "--emit takes one kernel"),
        (["[{},{}]", "-k", "cpu.flash", "--emit", "cpp"], "--emit takes one case"),
        (["{}", "-k", "cpu.flash", "-o", "bug.cc"], "add --emit"),
        (["{}", "-k", "cpu.flash", "--emit", "cpp", "-o", "missing/bug.cc"], "cannot write missing/bug.cc"),
    ],
)
def test_bad_usage(cli, arguments, message):
    assert message in cli.error("repro", *arguments)


def test_a_program_is_not_written_over_the_database(cli):
    cli.fuzz("cpu.math", runs=5)
    assert "is a database's file" in cli.error("repro", "{}", "-k", "cpu.flash", "--emit", "cpp", "-o", "attnfuzz.db")
    assert cli.sql("SELECT cases FROM runs") == [{"cases": 5}]
