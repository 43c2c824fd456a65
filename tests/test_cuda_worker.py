"""Plugins on a CUDA device. A test that takes `cuda` runs on the mock driver, and again on a GPU if there is one."""

import json
import os
import re
import shutil
import subprocess
import time
from contextlib import closing

import pytest
from conftest import EMULATED, PROGRAM, ROOT, has_gpu
from night import Night

PLUGIN = EMULATED / "unruly_cuda.so"
NVCC = shutil.which("nvcc") or shutil.which("nvcc", path="/usr/local/cuda/bin")
needs_nvcc = pytest.mark.skipif(NVCC is None, reason="needs the CUDA toolkit")


def case(**fields):
    return json.dumps({"q_len": 3, "kv_len": 48, "head_dim": 8, **fields})


def repro(cli, name, *flags, code=0, **fields):
    return cli.json("repro", case(**fields), "-k", f"{PLUGIN}:{name}", *flags, code=code)


def failure(cli, name, *flags, **fields):
    [finding] = repro(cli, name, *flags, code=1, **fields)["findings"]
    return finding["kind"], finding["detail"]


def verdicts(cli):
    return [row["verdict"] for row in cli.sql("SELECT verdict FROM results")]


@pytest.mark.parametrize("name", ["behaves", "own_stream"])
def test_a_correct_kernel_passes_a_search(cli, cuda, name):
    report = cli.fuzz(f"{PLUGIN}:{name}", "--only", "q_len<=16 kv_len<=32 batch<=2 q_heads<=2", runs=150)
    assert (report["cases"], report["findings"], report["kernels"][0]["refusals"]) == (150, [], [])


@pytest.mark.parametrize(
    ("fields", "misalignment", "stride"),
    [({}, 0, 8), ({"q_offset": 3}, 12, 8), ({"q_strides": "padded_odd"}, 0, 9), ({"q_strides": "far"}, 0, 2**30)],
)
def test_tensors_lie_in_device_memory_as_the_case_says(cli, cuda, fields, misalignment, stride):
    _, detail = failure(cli, "tells", **fields)
    assert json.loads(detail)[:2] == [misalignment, stride]


@pytest.mark.parametrize(
    ("name", "detail"),
    [
        ("overruns", "memory after out was changed"),
        ("scribbles", "k[0,0,40,0] was changed"),
        ("forgets", "out[0,0,0,0] was left unwritten"),
    ],
)
def test_guards_inputs_and_poison_come_back(cli, cuda, name, detail):
    assert failure(cli, name) == ("memory", detail)


def test_a_kernel_with_its_own_runtime_reaches_far_strides(cli, cuda):
    far = case(dtype="f16", q_strides="far", out_strides="farther", k_offset=1)
    cli("repro", far, "-k", cuda.kernel("cuda.flash"))
    assert verdicts(cli) == ["pass"]


def test_a_dead_context_is_a_crash_and_the_next_case_gets_a_fresh_one(cli, cuda):
    suite = cli.write("suite.jsonl", f"{case()}\n{case(kv_len=5)}\n")
    [finding] = cli.json("replay", suite, "-k", f"{PLUGIN}:strays", code=1)["findings"]
    assert (finding["kind"], finding["case"]["kv_len"]) == ("crash", 41)
    assert finding["detail"] == "died of CUDA_ERROR_ILLEGAL_ADDRESS (an illegal memory access was encountered)"
    assert sorted(verdicts(cli)) == ["crash", "pass"]


def test_an_illegal_access_is_no_way_to_reject_an_invalid_call(cli, cuda):
    assert failure(cli, "strays_if_invalid", invalid="kv_mismatch")[0] == "crash"


def test_a_kernel_that_never_ends_is_a_hang(cli, cuda):
    suite = cli.write("suite.jsonl", f"{case()}\n{case(kv_len=5)}\n")
    cli("repro", suite, "-k", f"{PLUGIN}:hangs", "--timeout", "1s" if cuda.real else "100ms", code=1)
    assert sorted(verdicts(cli)) == ["hang", "pass"]


def test_a_run_logs_the_gpu_and_its_driver(cli, mock_driver):
    cli.env["MOCK_CUDA_DEVICES"] = "2"
    repro(cli, "behaves")
    repro(cli, "behaves", "--device", "cuda:1", q_strides="far")
    rows = cli.sql("SELECT device, versions FROM totals ORDER BY device")
    assert [(row["device"], json.loads(row["versions"])) for row in rows] == [
        ("cuda", {"gpu": "Mock GPU 0", "cuda_driver": "12.4"}),
        ("cuda:1", {"gpu": "Mock GPU 1", "cuda_driver": "12.4"}),
    ]


def test_the_drivers_release_comes_from_its_file(cli):
    (cli.folder / "libcuda.so.1").symlink_to(shutil.copy(EMULATED / "libcuda.so.1", cli.folder / "libcuda.so.550.1.2"))
    cli.env["LD_LIBRARY_PATH"] = str(cli.folder)
    repro(cli, "behaves")
    assert json.loads(cli.sql("SELECT versions FROM totals")[0]["versions"])["driver"] == "550.1.2"


def test_events_time_a_call_and_a_benchmarks_repetitions(cli, mock_driver):
    cli.env["MOCK_CUDA_NS"] = "250000"
    repro(cli, "behaves")
    assert cli.sql("SELECT ns FROM results") == [{"ns": 250000}]
    report = cli.json("bench", case(), "-k", f"{PLUGIN}:behaves", "--repetitions", 5, "--repetition-time", "0.2ms")
    assert report["timings"][0]["ns"] * report["timings"][0]["calls"] == pytest.approx(250000)


def test_far_strides_take_little_device_memory(cli, mock_driver):
    cli.env["MOCK_CUDA_MEMORY"] = str(32 << 20)
    suite = cli.write("suite.jsonl", "\n".join(case(q_strides="farther", out_strides="far", seed=n) for n in range(8)))
    cli("replay", suite, "-k", f"{PLUGIN}:behaves")
    assert verdicts(cli) == ["pass"] * 8


def test_a_case_that_does_not_fit_is_not_the_kernels_fault(cli, mock_driver):
    cli.env["MOCK_CUDA_NO_PAGES"] = "1"
    suite = cli.write("suite.jsonl", f"{case(q_strides='far')}\n{case()}\n")
    [kernel] = cli.json("replay", suite, "-k", f"{PLUGIN}:behaves")["kernels"]
    assert [refusal["message"] for refusal in kernel["refusals"]] == [
        "not called: the GPU has too little free memory for the case's tensors"
    ]
    assert sorted(verdicts(cli)) == ["pass", "refused"]
    assert "too little free memory" in cli.error("replay", suite, "-k", f"{PLUGIN}:behaves", "--strict")


def test_memory_that_the_kernel_leaked_is_won_back(cli, mock_driver):
    cli.env["MOCK_CUDA_MEMORY"] = str(10 << 20)
    suite = cli.write("suite.jsonl", "\n".join([*(case(seed=n) for n in range(5)), case(q_strides="far")]))
    cli("replay", suite, "-k", f"{PLUGIN}:leaks")
    assert verdicts(cli) == ["pass"] * 6


def test_calls_that_were_queued_when_a_leak_filled_the_gpu_are_made_again(cli, mock_driver):
    cli.env["MOCK_CUDA_MEMORY"] = str(128 << 20)
    run = cli.fuzz(f"{PLUGIN}:leaks", "--only", "plain q_len<=4 kv_len<=8 batch=1 q_heads=1", runs=800)
    assert run["findings"] == [] and set(verdicts(cli)) <= {"pass", "undecided"}


@pytest.fixture
def taken(cli, mock_driver):
    """Sets how many of the GPU's 1,024 MiB other programs hold."""
    cli.env.update(MOCK_CUDA_MEMORY=str(1 << 30), MOCK_CUDA_TAKEN=str(cli.folder / "taken"))
    return lambda mebibytes: cli.write("next", str(mebibytes << 20)).rename(cli.folder / "taken")


@pytest.mark.parametrize(("gibibytes", "flags", "jobs"), [(8, [], 1), (8, ["-j", 2], 2), (80, [], 2)])
def test_the_default_jobs_fit_the_gpu(cli, mock_driver, gibibytes, flags, jobs):
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("needs two cores")
    cli.env["MOCK_CUDA_MEMORY"] = str(gibibytes << 30)
    summary = cli("fuzz", "-k", f"{PLUGIN}:behaves", "--only", "kv_len<=8 q_len<=8", "--runs", 2, *flags).stdout
    assert cli.sql("SELECT jobs FROM runs") == [{"jobs": jobs}] and ("fits only --jobs 1" in summary) == (jobs == 1)


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("names_workspace", [], "it refused every case"),
        ("names_workspace", ["--strict"], "too little free memory to judge 1 call"),
        ("needs_workspace", [], "too little free memory to judge 1 call"),
        ("ignores_workspace", [], "too little free memory to judge 1 call"),
        ("assumes_workspace", [], "too little free memory to judge 1 call"),
    ],
)
def test_a_failure_on_a_full_gpu_is_neither_a_finding_nor_a_pass(cli, taken, name, flags, message):
    taken(1000)
    assert message in cli.error("replay", case(), "-k", f"{PLUGIN}:{name}", *flags)
    assert verdicts(cli) == ["refused"] and cli.sql("SELECT id FROM findings") == []


def test_a_fault_is_still_found_on_a_gpu_that_others_mostly_hold(cli, taken):
    taken(950)
    assert failure(cli, "strays")[0] == "crash" and failure(cli, "tells")[0] == "error"


@pytest.mark.parametrize(("held", "until"), [(1000, "a moment later"), (1024, "a call is refused")])
def test_a_run_outlasts_another_programs_use_of_the_gpu(cli, taken, held, until):
    night = Night(cli)
    with closing(night):
        night.start("-k", f"{PLUGIN}:names_workspace", "--only", "q_len<=4 kv_len<=8 batch=1 q_heads=1", "-j", 1)
        night.wait_for(night.saved)
        taken(held)
        if until == "a call is refused":
            night.wait_for(lambda: "refused" in verdicts(cli))
        time.sleep(0.1)
        taken(0)
        before = night.saved()
        night.wait_for(lambda: night.saved() > before + 2000)
        run = night.stop()
    (kernel,) = run["kernels"]
    assert (run["findings"], kernel["takes_only"]) == ([], "")
    assert held < 1024 or "too little free memory for a worker" in kernel["refusals"][0]["message"]


@pytest.mark.parametrize(
    ("variables", "device", "message"),
    [
        ({"MOCK_CUDA_DEVICES": "0"}, "cuda", "needs a GPU, and the NVIDIA driver finds none\n"),
        ({"MOCK_CUDA_DEVICES": "0", "CUDA_VISIBLE_DEVICES": ""}, "cuda", "none (CUDA_VISIBLE_DEVICES is '')"),
        ({}, "cuda:1", "there is no device cuda:1: the NVIDIA driver finds only cuda:0\n"),
        ({"MOCK_CUDA_DEVICES": "4"}, "cuda:4", "finds only cuda:0 to cuda:3"),
        ({"MOCK_CUDA_INIT": "803"}, "cuda", "cannot use the device cuda: CUDA_ERROR_SYSTEM_DRIVER_MISMATCH"),
        ({"MOCK_CUDA_INIT": "34"}, "cuda", "is the toolkit's stub"),
        ({}, "cpu", "it is a CUDA kernel, and cannot take --device cpu"),
        *[
            ({}, name, f"is cpu, cuda or cuda:N, not '{name}'")
            for name in ("npu", "cuda:", "cuda:-1", "cuda:0x", "cudas")
        ],
    ],
)
def test_an_unusable_device_is_named(cli, mock_driver, variables, device, message):
    cli.env.update(variables)
    assert message in cli.error("repro", case(), "-k", f"{PLUGIN}:behaves", "--device", device)


def test_a_descriptor_names_a_known_device(cli):
    assert 'must be "cpu" or "cuda", not "tpu"' in cli.error("repro", case(), "-k", f"{PLUGIN}:elsewhere")


def test_a_missing_driver_is_named(cli):
    if has_gpu():  # The loader stops at the first file of that name.
        cli.env["LD_LIBRARY_PATH"] = str(cli.write("libcuda.so.1", "").parent)
    message = cli.error("repro", case(), "-k", f"{PLUGIN}:behaves")
    assert "needs the NVIDIA driver" in message or "needs a GPU" in message
    assert {"cuda.flash", "cuda.split"} <= {kernel["kernel"] for kernel in cli.json("kernels")}


def test_an_old_driver_is_named(cli):
    (cli.folder / "libcuda.so.1").symlink_to(PLUGIN)
    cli.env["LD_LIBRARY_PATH"] = str(cli.folder)
    assert "too old: libcuda.so.1 lacks cuInit" in cli.error("repro", case(), "-k", f"{PLUGIN}:behaves")


@pytest.mark.parametrize("kernel", ["cuda.flash", "cuda.*", "cuda_zoo.*"])
def test_a_build_without_cuda_says_so(tmp_path, kernel):
    home = PROGRAM.resolve().parent
    resources = next(path for path in (home / "lib/attnfuzz", home.parent / "lib/attnfuzz") if path.exists())
    (tmp_path / "lib/attnfuzz/kernels").mkdir(parents=True)
    (tmp_path / "bin").mkdir()
    for path in set(resources.iterdir()) - {resources / "kernels"}:
        (tmp_path / "lib/attnfuzz" / path.name).symlink_to(path)
    command = [shutil.copy(PROGRAM, tmp_path / "bin"), "repro", case(), "-k", kernel]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, "was built without CUDA" in done.stderr) == (2, True)


@needs_nvcc
def test_our_declarations_are_those_of_the_toolkit(tmp_path):
    source = ROOT / "tests/cuda_driver/check_api.cc"
    subprocess.run([NVCC, "-std=c++20", f"-I{ROOT}", "-c", source, "-o", tmp_path / "check.o"], check=True)


@pytest.fixture
def example(tmp_path):
    source, library = ROOT / "examples/cuda_plugin/naive.cu", tmp_path / "naive.so"
    command = [NVCC, "-shared", "-Xcompiler", "-fPIC", f"-I{ROOT}/kernels/include", source, "-o", library]
    subprocess.run(command, check=True)
    return library


@needs_nvcc
def test_the_example_compiles_and_loads(cli, example):
    assert "it is a CUDA kernel" in cli.error("repro", case(), "-k", example, "--device", "cpu")


@needs_nvcc
@pytest.mark.gpu
def test_the_example_passes_a_search(cli, example):
    assert cli.fuzz(example, "--no-corners", "--only", "q_len<=64 kv_len<=256", runs=300)["findings"] == []


@needs_nvcc
def test_an_emitted_program_compiles_with_nvcc(cli, cuda):
    cli("repro", case(), "-k", f"{PLUGIN}:overruns", "--emit", "cpp", "-o", "repro.cc")
    arguments = re.search(r"nvcc (.*-ldl(?: -\w+)*)", (cli.folder / "repro.cc").read_text())[1].split()
    subprocess.run([NVCC, *arguments], cwd=cli.folder, check=True)
    assert (cli.folder / "repro").exists()
