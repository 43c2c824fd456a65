"""When a run uses the CUDA oracle. oracles/cuda/oracle_test.cc tests its answers."""

import json
import shutil

import pytest
from conftest import EMULATED, PROGRAM

KERNEL = f"{EMULATED}/unruly_cuda.so:behaves"
SMALL = json.dumps({"q_len": 3, "kv_len": 48, "head_dim": 8})
LARGE = json.dumps({"q_len": 256, "kv_len": 1700, "head_dim": 8})
FAILED = "the CPU judges its large cases too, since the CUDA oracle failed: "


@pytest.fixture
def module(cli, tmp_path, mock_driver):
    """Gives `cli` a copy of the program that has no CUDA oracle, and returns the path at which it looks for one."""
    resources = tmp_path / "copy" / "lib" / "attnfuzz"
    resources.mkdir(parents=True)
    for entry in (PROGRAM.resolve().parent / "lib" / "attnfuzz").iterdir():
        if entry.name != "cuda_oracle.so":
            (resources / entry.name).symlink_to(entry)
    cli.program = shutil.copy(PROGRAM, tmp_path / "copy")
    return resources / "cuda_oracle.so"


def notes(cli, case, *flags):
    [kernel] = cli.json("replay", case, "-k", KERNEL, *flags)["kernels"]
    assert kernel["verdicts"] == {"pass": 1}
    return kernel["notes"]


def test_it_gives_the_figures_of_the_cpu_which_stands_in_when_it_is_missing(cli, module):
    assert notes(cli, LARGE) == [FAILED + "this build was made without the CUDA Toolkit"]
    module.symlink_to(EMULATED / "cuda_oracle.so")
    assert notes(cli, LARGE) == []
    on_cpu, on_device = cli.sql("SELECT ratio, rms FROM results")
    assert on_device == pytest.approx(on_cpu, rel=1e-3)
    assert on_device["ratio"] != on_cpu["ratio"], "the CPU rounds the budget's own products, so the two must differ"


def test_it_is_loaded_only_for_a_large_case(cli, module):
    module.write_text("not a library")
    assert notes(cli, SMALL) == []
    [note] = notes(cli, LARGE)
    assert note.startswith(FAILED + str(module))


@pytest.mark.gpu
def test_it_judges_every_row_of_a_case_that_the_cpu_would_sample(cli):
    case = json.dumps({"dtype": "f16", "q_heads": 4, "q_len": 4096, "kv_len": 4096, "head_dim": 64})
    [kernel] = cli.json("replay", case, "-k", "cuda.flash")["kernels"]
    assert (kernel["verdicts"], kernel["sampled"], kernel["notes"]) == ({"pass": 1}, 0, [])
