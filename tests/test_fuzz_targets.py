"""The standard libFuzzer targets, build/fuzz_*."""

import json
import os
import re
import shutil
import subprocess

import pytest
from conftest import PROGRAM, ROOT

pytestmark = pytest.mark.skipif(
    not (PROGRAM.parent / "fuzz_sdpa").exists(), reason="the targets are built by clang only"
)

FORMS = {
    "sdpa": {"dense", "padded"},
    "decode": {"decode"},
    "cache": {"cache"},
    "paged": {"packed", "paged"},
    "sparse": {"sparse"},
}

# Reads one element past V and then serves the call, so that only ASan can tell.
OVERRUN = """
#define attnfuzz_get_plugin naive_plugin
#include "naive.c"
#undef attnfuzz_get_plugin

static int32_t overrun(const attnfuzz_call* call) {
  const attnfuzz_tensor* v = attnfuzz_find_tensor(call, "v");
  (void)((volatile float*)v->data)[v->shape[0] * v->shape[1] * v->shape[2] * v->shape[3]];
  return naive_plugin()->kernels->run(call);
}
static const attnfuzz_kernel faulty = {sizeof faulty, 0, "overrun", overrun, "dtype=f32"};
static const attnfuzz_plugin wrapped = {ATTNFUZZ_ABI_MAJOR, ATTNFUZZ_ABI_MINOR, 1, &faulty};
const attnfuzz_plugin* attnfuzz_get_plugin(void) { return &wrapped; }
"""


def fuzz(folder, target, *arguments, **variables):
    command = [PROGRAM.parent / f"fuzz_{target}", "-seed=1", *arguments]
    env = {**os.environ, **{f"ATTNFUZZ_{name.upper()}": value for name, value in variables.items()}}
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, errors="replace", timeout=600)


def counts(done):
    """Of the inputs that passed, were undecided, were refused and were skipped."""
    assert done.returncode == 0, done.stderr
    return [*map(int, re.search(r"(\d+) passed, (\d+) undecided, (\d+) refused, (\d+) skipped", done.stderr).groups())]


@pytest.mark.parametrize("target", FORMS)
def test_target_runs_clean_on_its_own_forms(tmp_path, target):
    corpus = tmp_path / "corpus"
    corpus.mkdir()
    passed, _, refused, skipped = counts(fuzz(tmp_path, target, "-runs=300", corpus))
    assert passed >= 100  # Of the rest, which are undecided, a seed gives from a quarter to a half.
    assert (refused, skipped) == (0, 0)
    assert {json.loads(file.read_text()).get("form", "dense") for file in corpus.iterdir()} == FORMS[target]


def test_inputs_that_are_no_case_of_the_target_are_skipped(tmp_path):
    inputs = {"junk": b"\xff\x00{", "misspelt": b'{"qlen":3}', "paged": b'{"form":"paged"}', "dense": b'{"kv_len":3}'}
    for name, data in inputs.items():
        (tmp_path / name).write_bytes(data)
    assert counts(fuzz(tmp_path, "sdpa", "-detect_leaks=0", *inputs)) == [1, 0, 0, 3]


def test_wrong_verdict_leaves_a_crash_file_that_repro_fails_on(cli):
    done = fuzz(cli.folder, "sdpa", "-runs=5000", kernel="zoo.heads_interleaved")
    (crash,) = cli.folder.glob("crash-*")
    assert done.returncode != 0
    assert "FAIL zoo.heads_interleaved  over-budget" in done.stderr
    assert f"case   {crash.read_text()}" in done.stderr
    assert re.search(r"worst  (out|lse)\[.*exact.*budget", done.stderr)
    assert cli.json("repro", crash.name, "-k", "zoo.heads_interleaved", code=1)["findings"][0]["kind"] == "over-budget"
    cli("repro", crash.name, "-k", "cpu.flash")


def test_only_narrows_the_cases(tmp_path):
    assert counts(fuzz(tmp_path, "sdpa", "-runs=100", kernel="zoo.heads_interleaved", only="grouped=no"))[0] > 50


def test_asan_sees_a_read_past_a_tensor(tmp_path):
    clang = shutil.which("clang-19") or shutil.which("clang")
    if clang is None:
        pytest.skip("clang is not in PATH")
    (tmp_path / "overrun.c").write_text(OVERRUN)
    includes = [f"-I{ROOT}/kernels/include", f"-I{ROOT}/examples/plugin"]
    flags = ["-shared", "-fPIC", "-g", "-fsanitize=address,fuzzer-no-link"]
    subprocess.run([clang, *flags, *includes, "overrun.c", "-o", "overrun.so", "-lm"], cwd=tmp_path, check=True)
    done = fuzz(tmp_path, "sdpa", "-runs=10", kernel="overrun.so")
    assert done.returncode != 0
    assert "use-after-poison" in done.stderr
    assert "READ of size 4" in done.stderr


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"kernel": "missing.so"}, "missing.so does not exist"),
        ({"kernel": "torch.flash"}, "torch.flash is not native"),
        ({"only": "form=paged"}, "cpu.flash takes no case with"),
    ],
)
def test_bad_settings_stop_it_without_a_crash_file(tmp_path, variables, message):
    done = fuzz(tmp_path, "sdpa", "-runs=10", **variables)
    assert done.returncode == 2
    assert message in done.stderr
    assert list(tmp_path.iterdir()) == []
