"""Every code of every encoding means what its reference library says, to the oracles and to the bundled kernels."""

import ctypes
import json
import subprocess

import numpy as np
import pytest
import torch
from conftest import ROOT, environment_python
from safetensors.torch import load_file, save_file

import attnfuzz

BYTES = torch.arange(256, dtype=torch.uint8)
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], dtype=torch.float64)
FP4_BYTES = E2M1[torch.stack([BYTES & 15, BYTES >> 4], -1).flatten().long()]  # The values in BYTES, in order.


def assert_means(cli, codes, values, kv_dtype, **scales):
    """Each row of `codes` is the only key and value of a head, so that the answer is that row."""
    q, v = torch.zeros(1, len(codes), 1, values.shape[1]), codes[None, :, None].contiguous()
    scales = {f"{x}_{name}": value.clone() for name, value in scales.items() for x in "kv"}
    answer, _, budget = (x[0, :, 0] for x in attnfuzz.reference(q, v, v, kv_dtype=kv_dtype, **scales))
    tame = (values.abs() <= 2**32).all(1)
    assert torch.equal(budget.isfinite().all(1), tame) and torch.equal(answer[tame], values[tame].double())

    save_file({"q": q, "k": v, "v": v.clone(), **scales}, cli.folder / "call.safetensors", {"kv_dtype": kv_dtype})
    for oracle, kernel in [("exact", "cpu.flash"), ("fast", "cpu.split"), ("fast", "cpu.math")]:
        (entry,) = cli.json("replay", "call.safetensors", "-k", kernel, "--oracle", oracle)["kernels"]
        assert entry["verdicts"] == {"pass": 1}


@pytest.mark.parametrize(
    ("kv_dtype", "dtype"), [("e4m3", torch.float8_e4m3fn), ("e5m2", torch.float8_e5m2), ("i8", torch.int8)]
)
def test_a_byte_means_what_it_does_in_pytorch(cli, kv_dtype, dtype):
    codes, scale = BYTES.view(dtype)[:, None], torch.tensor([0.3])
    assert_means(cli, codes, codes.double() * scale.double(), kv_dtype, descale=scale)


@pytest.mark.parametrize(
    ("kv_dtype", "dtype", "block", "more"),
    [
        ("nvfp4", torch.float8_e4m3fn, 16, {"global_scale": torch.tensor([0.3])}),
        ("mxfp4", torch.float8_e8m0fnu, 32, {}),
    ],
)
def test_each_fp4_byte_under_each_of_pytorchs_scales(cli, kv_dtype, dtype, block, more):
    scales = BYTES.view(dtype)[:, None]
    values = FP4_BYTES * scales.double() * more.get("global_scale", torch.ones(1)).double()
    by_block = scales.expand(256, 512 // block)[None, :, None].contiguous()
    assert_means(cli, BYTES.expand(256, 256), values, kv_dtype, descale=by_block, **more)


def test_the_scales_that_are_too_large_to_judge_are_read_alike(cli):
    scales = BYTES[:255].view(torch.float8_e8m0fnu).reshape(1, 1, 255, 1)
    k = torch.zeros(1, 1, 255, 1, dtype=torch.int8)
    tensors = {"q": torch.zeros(1, 1, 1, 1), "k": k, "v": k.clone(), "k_descale": scales, "v_descale": scales.clone()}
    save_file(tensors, cli.folder / "call.safetensors")
    cli("export", "call.safetensors", "-o", "again.safetensors")
    assert torch.equal(load_file(cli.folder / "again.safetensors")["k_descale"], scales.float())


@pytest.mark.slow
def test_ml_dtypes_has_the_same_values_and_its_arrays_are_taken():
    script = f"""
import json, sys
sys.path.insert(0, {str(ROOT / "python")!r})
import attnfuzz, ml_dtypes, numpy as np
codes = np.arange(256, dtype="u1").reshape(1, 256, 1, 1)
for dtype in (ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2):
    v = codes.view(dtype)
    answer, tame = attnfuzz.reference(np.zeros(v.shape, "f4"), v, v, k_scale=1, v_scale=1).answer, np.isfinite(v)
    assert tame.sum() > 240 and (answer[tame] == v.astype("f8")[tame]).all()
tables = (codes.flatten()[:16].view(ml_dtypes.float4_e2m1fn), codes.flatten()[:255].view(ml_dtypes.float8_e8m0fnu))
print(json.dumps([table.astype("f8").tolist() for table in tables]))
"""
    e2m1, e8m0 = json.loads(subprocess.check_output([environment_python("jax-onnx"), "-B", "-c", script]))
    assert e2m1 == E2M1.tolist() and e8m0 == BYTES[:255].view(torch.float8_e8m0fnu).double().tolist()


@pytest.mark.slow
@pytest.mark.parametrize(("kv_dtype", "size"), [("q8_0", 32), ("q4_0", 16)])
def test_a_block_means_what_it_does_in_ggml(cli, kv_dtype, size):
    """Every f16 is a scale once, and every byte comes at every place of a block."""
    scales = np.arange(2**16, dtype="<u2")
    codes = (scales[:, None] + scales[:, None] // 256 + 37 * np.arange(size)).astype("u1")
    blocks, values = np.hstack([scales[:, None].view("u1"), codes]), np.empty((2**16, 32), "f4")
    library = ctypes.CDLL(str(environment_python("ggml").parents[1] / "lib/libggml-base.so"))
    pointers = (x.ctypes.data_as(ctypes.c_void_p) for x in (blocks, values))
    getattr(library, f"dequantize_row_{kv_dtype}")(*pointers, ctypes.c_int64(values.size))
    assert_means(
        cli, torch.from_numpy(blocks).reshape(2**13, -1), torch.from_numpy(values).reshape(2**13, -1), kv_dtype
    )
