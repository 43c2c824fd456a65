"""The Python worker's CUDA path: against a stand-in for torch.cuda, and on a GPU where there is one."""

import importlib.util
import json
import os
import sys

import pytest
from conftest import ROOT
from test_python_worker import PLAIN, Staged, restore_process, start, torch  # noqa: F401 (a fixture)

from attnfuzz.worker import StartError
from attnfuzz.worker.serving import device, protocol
from attnfuzz.worker.serving.forking import can_fork

KERNELS = ROOT / "tests" / "kernels"
STAND_INS = KERNELS / "stand_ins"
SMALL = {"dtype": "f16", "q_heads": 2, "q_len": 3, "head_dim": 8}


def use_stand_ins(cli):
    cli.env["PYTHONPATH"] = os.pathsep.join(map(str, (STAND_INS, KERNELS)))


def need_cuda_build():
    if not torch.backends.cuda.is_built():
        pytest.skip("needs a CUDA build of PyTorch")


def replay(cli, kernel, cases, *flags):
    """The command's JSON for cases that run in order, in one worker unless that is lost."""
    path = cli.write("cases.jsonl", "".join(json.dumps(case) + "\n" for case in cases))
    return cli.json("replay", path, "-k", kernel, "--device", "cuda", *flags, code=None)


@pytest.fixture
def fake(monkeypatch):
    spec = importlib.util.spec_from_file_location("fake_torch_cuda", STAND_INS / "fake_torch_cuda.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.install(monkeypatch.setattr)
    return module


def test_neighbouring_extents_travel_together_and_far_ones_apart():
    extents = [(0, 1100), (1158, 1030), (1 << 33, 2000), (2240, 1024), (5000, 0)]
    packed = b"".join(protocol.EXTENT.pack(*extent) for extent in extents)
    assert device.runs_of(packed) == [(0, 3264), (1 << 33, (1 << 33) + 2000)]


def test_a_view_has_the_strides_offset_and_alignment_of_the_case(fake):
    staged = Staged(PLAIN._replace(dtype="f16"))
    wire = protocol.WireTensor(1, 64 + 6, (1, 2, 3, 2), (0, 0, 5, 2))
    request = staged.request._replace(tensors={"q": wire})
    view, host = (device.arrays_for("torch", name, 0).load(staged.arena, request)["q"] for name in ("cuda", "cpu"))
    assert (view.stride(), view.storage_offset(), view.data_ptr() % 64) == (wire.strides, 3, 6)
    assert torch.equal(view, host) and view.data_ptr() != host.data_ptr()


@pytest.mark.parametrize("kernel", ["styles.py:bare", "torch.math"])
@pytest.mark.parametrize("repeats", [1, 4])
def test_events_give_the_time_and_a_call_waits_once(fake, kernel, repeats):
    started, staged = start(kernel, device="cuda:1"), Staged(PLAIN)
    assert fake.calls[0] == "set_device 1"
    fake.calls.clear()
    reply = started.run(staged.arena, staged.request._replace(repeats=repeats))
    assert (reply.status, reply.ns, fake.calls) == (protocol.OK, 250_000 * repeats, ["synchronize"])
    torch.testing.assert_close(staged.t["out"], staged.answer(PLAIN, None)[0])
    assert started.descriptor()["versions"]["gpu"] == "Mock GPU 1"


def test_every_free_block_of_this_stream_is_poisoned_and_a_large_cache_is_returned(fake, monkeypatch):
    def segment(kind, *sizes, **fields):
        blocks = [{"size": abs(size), "state": "inactive" if size > 0 else "active_allocated"} for size in sizes]
        return {"device": 0, "stream": 0, "segment_type": kind, "blocks": blocks, **fields}

    arrays, filled = device.arrays_for("torch", "cuda", 0), []
    monkeypatch.setattr(arrays, "filled", lambda count, bits: filled.append(2 * count))
    fake.segments += [segment("small", 512, -1024, (2 << 20) - 1536), segment("large", -(4 << 20), 16 << 20)]
    fake.segments += [segment("small", 2048, stream=7), segment("small", 2048, segment_pool_id=(0, 1))]
    arrays.fill_freed(-1)
    arrays.release(failed=False)
    assert filled == [16 << 20, 1 << 20, (1 << 20) - 1536, 512] and "empty_cache" not in fake.calls
    fake.segments.append(segment("large", 1 << 30))
    arrays.fill_freed(-1)
    arrays.release(failed=False)
    assert fake.calls[-1] == "empty_cache"


def test_a_process_with_a_context_is_never_forked(fake, monkeypatch):
    monkeypatch.setattr(os, "listdir", lambda folder: [])  # As if it had one thread and no open files.
    assert "torch.cuda" in sys.modules and can_fork(os.getppid())
    fake.set_device(0)
    assert not can_fork(os.getppid())


@pytest.mark.parametrize(
    ("built", "driver", "count", "message"),
    [
        (False, True, 1, "a build without CUDA"),
        (True, False, 0, "no NVIDIA driver is installed"),
        (True, True, 0, "the driver shows no GPU"),
        (True, True, 2, "no such GPU; the last is cuda:1"),
    ],
)
def test_the_error_says_what_is_missing(fake, monkeypatch, built, driver, count, message):
    fake.count = count
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: built)
    monkeypatch.setattr(device, "_system_library", lambda name: object() if driver else None)
    with pytest.raises(StartError, match=f"cannot use the device 'cuda:2': .*{message}"):
        start("torch.math", device="cuda:2")


def test_without_cuda_the_command_ends_as_for_bad_input(cli):
    cli.env["CUDA_VISIBLE_DEVICES"] = ""
    assert "cannot use the device 'cuda'" in cli.error("fuzz", "-k", "torch.flash", "--device", "cuda")


def check_only_the_middle_call(cli, kernel, verdict, detail):
    result = replay(cli, kernel, [{**SMALL, "kv_len": keys} for keys in (4, 5, 6)])
    assert result["kernels"][0]["verdicts"] == {"pass": 2, verdict: 1}
    assert detail in json.dumps(result)


@pytest.mark.parametrize(
    ("function", "verdict", "detail"),
    [
        ("illegal_access", "error", "illegal memory access"),
        ("asserts_and_raises", "error", "device-side assert"),
        ("fails_to_launch", "error", "invalid argument"),
        ("runs_out_of_memory", "refused", "out of memory"),
        ("finds_no_room_in_cudnn", "refused", "DEVICE_ALLOCATION_FAILED"),
        ("finds_no_room_later", "refused", "too little free memory: RuntimeError: CUDA error: out of memory"),
        ("fails_on_a_full_gpu", "refused", "too little free memory: IndexError"),
        ("writes_past_v", "memory", "memory after v was changed"),
        ("changes_k_and_declines", "memory", "k[0,0,1,2] was changed"),
    ],
)
def test_a_fault_belongs_to_its_own_call(cli, function, verdict, detail):
    use_stand_ins(cli)
    check_only_the_middle_call(cli, f"{STAND_INS}/on_fake_cuda.py:{function}", verdict, detail)


def test_the_default_jobs_fit_the_gpu(cli):
    use_stand_ins(cli)
    cli("fuzz", "-k", f"{STAND_INS}/on_fake_cuda.py:sound", "--device", "cuda", "--runs", 4, "--only", "plain kv_len<9")
    assert cli.sql("SELECT jobs FROM runs") == [{"jobs": 1}]


def test_an_illegal_access_is_no_way_to_reject_an_invalid_call(cli):
    use_stand_ins(cli)
    result = replay(cli, f"{STAND_INS}/on_fake_cuda.py:trusts_its_caller", [{**SMALL, "invalid": "kv_mismatch"}])
    assert result["kernels"][0]["verdicts"] == {"crash": 1} and "illegal memory access" in json.dumps(result)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("function", "verdict", "detail"),
    [
        ("device_assert", "error", "device-side assert"),
        ("runs_out_of_memory", "refused", "out of memory"),
        ("skips_last_row", "memory", "out[0,0,2,0] was left unwritten"),
        ("skips_lse", "memory", "lse[0,0,0] was left unwritten"),
    ],
)
def test_a_fault_belongs_to_its_own_call_on_a_gpu(cli, function, verdict, detail):
    need_cuda_build()
    check_only_the_middle_call(cli, f"{KERNELS}/on_gpu.py:{function}", verdict, detail)
