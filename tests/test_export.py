"""`attnfuzz export`, and judging what comes back."""

import json

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

SIZES = {"dtype": "f16", "batch": 2, "q_heads": 4, "kv_heads": 2, "q_len": 5, "kv_len": 40, "head_dim": 16}
RAGGED = {"q_lens": [5, 2], "kv_lens": [17, 40]}
FORMS = [
    {"layout": "BSHD", "mask": "additive", "mask_pattern": "bias", "scale": 0.1, "v_dim": 8, "k_strides": "far"},
    {"form": "padded", **RAGGED, "window_left": 3, "window_right": 1, "fill": "nan"},
    {"form": "decode", "layout": "BSH", "q_len": 1, "kv_lens": [40, 9], "capacity": 64},
    {"form": "cache", "layout": "BSHD", "capacity": 48, "causal": "bottom_right", "steps": [30]},
    {"form": "packed", **RAGGED, "causal": "top_left"},
    {"form": "paged", **RAGGED, "page_size": 8, "page_order": "shuffled", "kv_shared": "batch"},
    {"form": "sparse", "block_q": 2, "block_k": 8, "sparsity": 0.5},
]


def case(**fields):
    return json.dumps({**SIZES, **fields})


def verdicts(cli, *arguments, code=0):
    results = cli.json("judge", *arguments, code=code)["results"]
    return [result["verdict"] for result in results]


def add_tensors(path, tensors):
    with safe_open(path, "np") as file:
        metadata = file.metadata()
    save_file({**load_file(path), **tensors}, path, metadata)


@pytest.mark.parametrize("fields", FORMS, ids=lambda fields: fields.get("form", "dense"))
def test_the_budget_is_where_the_verdict_turns(cli, tmp_path, fields):
    cli("export", case(**fields), "--format", "safetensors", "-o", "a.safetensors")
    arrays = load_file(tmp_path / "a.safetensors")
    budget, budget_lse = (np.where(np.isinf(arrays[name]), 0, arrays[name]) for name in ["budget", "budget_lse"])
    for out, lse, verdict in [(0.99, -0.99, "pass"), (1.01, 0, "over-budget"), (0, 1.01, "over-budget")]:
        results = {"out": arrays["answer"] + out * budget, "lse": arrays["answer_lse"] + lse * budget_lse}
        add_tensors(tmp_path / "a.safetensors", results)
        assert verdicts(cli, "a.safetensors", code=int(verdict != "pass")) == [verdict]


def test_a_file_of_cases_as_npy_folders(cli, tmp_path):
    lines = [case(**fields, dtype="bf16", seed=7) for fields in FORMS]
    (tmp_path / "cases.jsonl").write_text("\n".join([*lines, case(invalid="kv_mismatch")]))
    report = cli.json("export", "cases.jsonl", "--format", "npy", "-o", "out")
    assert len(report["files"]) == len(FORMS)
    assert list(report["skipped"].values()) == [1]
    assert np.load(tmp_path / report["files"][0]["file"] / "q.npy").dtype == np.uint16
    assert verdicts(cli, "out", "--output", "answer.npy", "--lse", "answer_lse.npy") == ["pass"] * len(FORMS)
    np.save(tmp_path / "stray.npy", np.zeros(1))
    assert "cannot read out/" in cli.error("judge", "out", "--output", "stray.npy")
    assert cli.sql("SELECT count(DISTINCT form) AS forms, min(seed) AS seed FROM results") == [{"forms": 7, "seed": 7}]


def test_pages_and_answer_agree_with_numpy(cli, tmp_path):
    cli("export", case(**FORMS[5]), "--format", "npy", "-o", "a")
    a = {file.stem: np.load(file) for file in (tmp_path / "a").glob("*.npy")}
    for b, length in enumerate(a["kv_lens"]):
        rows = slice(*a["cu_seqlens_q"][b : b + 2])
        k, v = (
            a[name][a["block_table"][b]].reshape(-1, 2, 16)[:length].repeat(2, 1) for name in ["k_cache", "v_cache"]
        )
        weights = np.exp(np.einsum("ihd,jhd->hij", a["q"][rows].astype(float), k) / 4)
        want = np.einsum("hij,jhd->ihd", weights / weights.sum(-1, keepdims=True), v)
        np.testing.assert_allclose(a["answer"][rows], want, atol=1e-12)
        np.testing.assert_allclose(a["answer_lse"][:, rows], np.log(weights.sum(-1)), atol=1e-12)


def test_a_cache_that_missed_its_append(cli, tmp_path):
    cli("export", case(**FORMS[3]), "--format", "safetensors", "-o", "a.safetensors")
    arrays = load_file(tmp_path / "a.safetensors")
    add_tensors(tmp_path / "a.safetensors", {"out": arrays["answer"], "k_cache_after": arrays["k_cache"]})
    assert verdicts(cli, "a.safetensors", code=1) == ["memory"]
    arrays["k_cache"][:, 35:40] = arrays["k"]
    add_tensors(tmp_path / "a.safetensors", {"k_cache_after": arrays["k_cache"]})
    assert verdicts(cli, "a.safetensors") == ["pass"]


def test_a_cann_folder(cli, tmp_path):
    fields = {"form": "paged", "batch": 3, "q_len": 24, "kv_len": 294, "head_dim": 32, "causal": "bottom_right"}
    line = case(**fields, q_lens=[20, 24, 23], kv_lens=[150, 207, 294])
    arguments = "3 24 294 4 2 32 1 1 half 1"
    assert arguments in cli("export", line, "--format", "cann", "-o", "a").stdout
    folder = tmp_path / "a"
    # The sizes of a folder that the vendor's generator wrote for these lengths.
    sizes = {"q": 17152, "k": 147456, "v": 147456, "block_table": 36, "mask": 2097152, "dataext": 8}
    sizes.update(q_seqlen=24, kv_seqlen=24, q_ntokens=4, kv_ntokens=4)
    sizes.update(golden=34304, golden_gpu=34304, golden_lse=1072, golden_gpu_lse=1072)
    assert {file.stem: file.stat().st_size for file in folder.glob("*.bin")} == sizes
    assert np.fromfile(folder / "dataext.bin", np.int32).tolist() == [67, 651]
    assert (np.fromfile(folder / "mask.bin", np.float16).reshape(1024, 1024) == 1 - np.tri(1024)).all()

    np.fromfile(folder / "golden.bin", np.float32).astype(np.float16).tofile(tmp_path / "half.bin")
    assert verdicts(cli, "a", "--output", "half.bin", "--lse", "golden_gpu_lse.bin") == ["pass"]
    rounded = ["a", "--output", "golden_gpu.bin", "--lse", "golden_lse.bin"]
    assert verdicts(cli, *rounded, code=1) == ["over-budget"]
    assert verdicts(cli, *rounded, "--allow", "low-lse") == ["pass"]

    (folder / "args.txt").unlink()
    assert "--cann" in cli.error("judge", "a", "--output", "half.bin")
    assert verdicts(cli, "a", "--output", "half.bin", "--cann", arguments) == ["pass"]
    error = cli.error("judge", "a", "--output", "k.bin", "--cann", arguments)
    assert "k.bin has 147456 bytes, but [67, 4, 32] needs 17152 in f16 or 34304 in f32" in error


def test_cases_that_cann_cannot_hold_are_counted(cli, tmp_path):
    (tmp_path / "cases.jsonl").write_text("\n".join([case(), case(dtype="f32"), case(dtype="f32", seed=1)]))
    report = cli.json("export", "cases.jsonl", "--format", "cann", "-o", "out")
    assert (len(report["files"]), report["skipped"]) == (1, {"CANN folders need dtype=f16,bf16": 2})
    assert "need form=dense," in cli.error("export", "sparse", "--format", "cann", "-o", "none")
    assert not (tmp_path / "none").exists()


def test_nothing_is_overwritten(cli, tmp_path):
    (tmp_path / "mine").write_text("kept")
    for kind, path in [("safetensors", "mine"), ("npy", "mine"), ("cann", ".")]:
        assert "exists" in cli.error("export", case(), "--format", kind, "-o", path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["kept"]
