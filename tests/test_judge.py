"""`attnfuzz judge` on recordings from a GPU, and on files as NumPy and safetensors write them."""

import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

RECORDINGS = Path(__file__).parent / "fixtures" / "recordings"


def dense(scale=0.25, causal=False, bias=0.0, rounded=lambda x: x.astype(np.float16)):
    """Two query heads over one key head, with a correctly rounded output."""
    random = np.random.default_rng(0)
    q, k, v = (rounded(random.standard_normal(shape)) for shape in [(2, 2, 5, 16), (2, 1, 7, 16), (2, 1, 7, 16)])
    scores = q.astype(float) @ k.astype(float).swapaxes(2, 3) * scale + bias
    if causal:
        scores = np.where(np.tri(5, 7, dtype=bool), scores, -np.inf)
    lse = np.log(np.exp(scores).sum(-1))
    return {"q": q, "k": k, "v": v, "out": rounded(np.exp(scores - lse[..., None]) @ v), "lse": lse.astype(np.float32)}


def save_folder(folder, arrays):
    folder.mkdir()
    for name, array in arrays.items():
        np.save(folder / name, array)


@pytest.fixture
def judge(cli):
    def run(*arguments, code=0):
        return cli.json("judge", *arguments, code=code)["results"]

    return run


def test_recordings_from_a_gpu_get_their_verdicts_and_are_logged(cli, judge):
    expected = json.loads((RECORDINGS / "expected.json").read_text())
    results = judge(RECORDINGS, "--commit", "abc", code=1)
    assert sorted(Path(result["file"]).stem for result in results) == sorted(expected)
    for result in results:
        want = expected[Path(result["file"]).stem]
        assert result["verdict"] == want["verdict"]
        assert result["ratio"] == (None if want["ratio"] is None else pytest.approx(want["ratio"], rel=0.02, abs=1e-3))
    rows = [tuple(row.values()) for row in cli.sql("SELECT kernel, commit_id, verdict, dtype FROM results")]
    assert len(rows) == len(expected)
    assert ("torch 2.11 flash on H100", "abc", "nonfinite", "f16") in rows


def test_a_failure_shows_its_worst_element(cli, tmp_path):
    arrays = dense()
    arrays["out"][1, 0, 3, 9] = 5
    np.savez(tmp_path / "a.npz", **arrays)
    text = cli("judge", "a.npz", "--oracle", "exact", code=1).stdout
    assert "over-budget" in text
    assert "out[1,0,3,9] = 5, exact" in text


def test_every_way_of_saving_reads_the_same(judge, tmp_path):
    arrays, settings = dense(0.1, causal=True), {"scale": 0.1, "causal": "top_left"}

    def each(change):
        return {name: change(array) for name, array in arrays.items()}

    save_file(arrays, tmp_path / "clean.safetensors", {"scale": "0.1", "causal": "TOP-LEFT", "format": "pt"})
    np.savez(tmp_path / "stored.npz", **arrays, **settings, note=None, grads=np.zeros((1,) * 6), z=np.ones(2, complex))
    np.savez_compressed(tmp_path / "deflated.npz", **arrays, metadata=json.dumps(settings))
    np.savez(tmp_path / "fortran.npz", **each(np.asfortranarray), scale=[0.1], causal=b"top_left")
    np.savez(tmp_path / "big.npz", **each(lambda x: x.astype(x.dtype.newbyteorder(">"))), **settings)
    np.savez(tmp_path / "wide.npz", **each(lambda x: x.astype(float)), **settings, dtype="torch.half")
    np.savez(
        tmp_path / "bshd.npz", **{**each(lambda x: x.swapaxes(1, 2)), "lse": arrays["lse"]}, **settings, layout="bsnd"
    )
    save_folder(tmp_path / "scalars", {**arrays, **settings})
    save_folder(tmp_path / "windows", {name.upper(): array for name, array in arrays.items()})
    text = json.dumps({"Scale": "0.1", "causal": "top_left", "allow": None}, indent=2).replace("\n", "\r\n")
    (tmp_path / "windows" / "metadata.json").write_bytes(text.encode("utf-8-sig"))
    with zipfile.ZipFile(tmp_path / "zipped.npz", "w") as archive:
        for file in (tmp_path / "windows").iterdir():
            archive.write(file, f"windows/{file.name}")
    results = judge(tmp_path)
    assert len(results) == 10
    assert {(result["verdict"], result["ratio"]) for result in results} == {("pass", results[0]["ratio"])}
    assert 0.05 < results[0]["ratio"] < 1


def test_bf16_in_numpy(cli, judge, tmp_path):
    arrays = dense(rounded=lambda x: ((x.astype(np.float32).view(np.uint32) + 0x8000) & 0xFFFF0000).view(np.float32))
    del arrays["lse"]
    bits = {name: (array.view(np.uint32) >> 16).astype(np.uint16) for name, array in arrays.items()}
    np.savez(tmp_path / "floats.npz", **arrays, dtype="bfloat16")
    np.savez(tmp_path / "signed.npz", **{name: array.view(np.int16) for name, array in bits.items()}, dtype="bf16")
    np.savez(tmp_path / "void.npz", **{name: array.view("V2") for name, array in bits.items()})
    results = judge(tmp_path)
    assert [(result["verdict"], result["ratio"]) for result in results] == [("pass", results[0]["ratio"])] * 3
    np.savez(tmp_path / "bare.npz", **bits)
    assert "give the metadata dtype" in cli.error("judge", "bare.npz")


@pytest.mark.parametrize("shape", [(7,), (5, 7), (2, 5, 7), (2, 1, 1, 7)])
def test_masks_broadcast(judge, tmp_path, shape):
    mask = np.random.default_rng(1).random(shape) < 0.7
    bias = np.where(mask, 0, -np.inf)
    np.savez(tmp_path / "bool.npz", **dense(bias=bias), mask=mask)
    np.savez(tmp_path / "float.npz", **dense(bias=bias), mask=bias)
    np.savez(tmp_path / "inverted.npz", **dense(bias=bias), mask=~mask)
    assert [result["verdict"] for result in judge(tmp_path, code=1)] == ["pass", "pass", "over-budget"]


def test_flags_override_metadata(judge, tmp_path):
    arrays = dense(0.5, causal=True)
    np.save(tmp_path / "result.npy", arrays["out"])
    arrays.update(out=0 * arrays["out"], lse=arrays["lse"].astype(np.float16))
    np.savez(tmp_path / "a.npz", **arrays, scale=2, causal="bottom_right")
    flags = ["--scale", "0.5", "--set", "causal=top_left", "--output", "result.npy"]
    assert judge("a.npz", *flags, code=1)[0]["detail"].startswith("lse[")
    assert judge("a.npz", *flags, "--allow", "low-lse")[0]["verdict"] == "pass"
    hidden = RECORDINGS / "fault-cudnn-hidden-row.safetensors"
    assert judge(hidden, "--empty-rows", "any")[0]["verdict"] == "pass"


def test_an_undecided_recording_is_a_warning_only_beside_a_decided_one(cli, tmp_path):
    np.savez(tmp_path / "a.npz", **{name: dense()[name] for name in ["q", "k", "v", "out"]}, scale=1e9)
    assert "nothing was decided" in cli.error("judge", "a.npz")
    np.savez(tmp_path / "b.npz", **dense())
    assert "undecided" in cli("judge", "a.npz", "b.npz").stdout


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"v": np.zeros((2, 1, 6, 16), np.float16)}, "v has shape [2, 1, 6, 16], but"),
        ({"sacle": 0.1}, "did you mean 'scale'?"),
        ({"mask": None}, "'mask' holds a Python object"),
        ({"allow": ["split", "prescal"]}, "prescale"),
        ({"causal": True}, "ambiguous"),
    ],
)
def test_bad_input_changes_nothing(cli, tmp_path, change, message):
    np.savez(tmp_path / "a.npz", **dense())
    np.savez(tmp_path / "b.npz", **{**dense(), **change})
    error = cli.error("judge", "a.npz", "b.npz")
    assert "b.npz" in error
    assert message in error
    assert not cli.db.exists()


def test_damaged_and_missing_files(cli, tmp_path):
    np.savez(tmp_path / "a.npz", **dense())
    whole = (tmp_path / "a.npz").read_bytes()
    (tmp_path / "cut.npz").write_bytes(whole[:-100])
    (tmp_path / "flipped.npz").write_bytes(whole[:300] + bytes([whole[300] ^ 1]) + whole[301:])
    shutil.copyfile(RECORDINGS / "cudnn-f16-08.safetensors", tmp_path / "cut.safetensors")
    with open(tmp_path / "cut.safetensors", "r+b") as file:
        file.truncate(5000)
    (tmp_path / "notes.txt").write_text("not a recording")
    (tmp_path / "empty").mkdir()
    for name, message in [
        ("cut.npz", "cut short"),
        ("flipped.npz", "checksum"),
        ("cut.safetensors", "cut short"),
        ("notes.txt", "neither a safetensors file nor an .npz"),
        ("empty", "holds no recording"),
        ("absent.npz", "No such file"),
    ]:
        error = cli.error("judge", name)
        assert name in error
        assert message in error


@pytest.mark.parametrize(
    ("name", "changing", "neutral"),
    [
        ("logit_cap", 30.0, 0.0),
        ("attn_logit_softcapping", 50, "None"),
        ("s_aux", np.zeros(2), np.full(2, -np.inf)),
        ("dropout_p", 0.1, 0.0),
        ("key_padding_mask", np.zeros((2, 7), bool), "none"),
        ("k_descale", np.array([[1.0], [0.5]]), np.ones((2, 1))),
        ("slopes", np.array([0.5, 0.25]), np.zeros(2)),
    ],
)
def test_an_option_that_cannot_be_modelled_is_refused_unless_it_is_off(cli, judge, name, changing, neutral):
    np.savez(cli.folder / "on.npz", **dense(), **{name: changing})
    assert f"'{name}' stands for" in cli.error("judge", "on.npz") and not cli.db.exists()
    assert judge("on.npz", "--ignore", name)[0]["ignored"] == [name]
    np.savez(cli.folder / "off.npz", **dense(), **{name: neutral})
    assert judge("off.npz")[0]["ignored"] == [name]


def test_what_is_not_read_is_named(cli):
    save_folder(cli.folder / "calls", {})
    np.savez(cli.folder / "calls/a.npz", **dense(), dq=np.zeros(3), layer=4)
    save_folder(cli.folder / "calls/b", dense())
    for name in ("c.pt", "b/d.npz"):
        cli.write(f"calls/{name}", "")
    assert cli.json("judge", "calls")["left_out"] == ["calls/b/d.npz", "calls/c.pt"]
    text = cli("judge", "calls").stdout
    assert "  ignored layer, dq\n" in text and "left out calls/c.pt" in text


def test_every_row_of_a_large_call_is_judged(cli, judge):
    q, kv = np.zeros((1, 1, 8192, 1), np.float16), np.ones((1, 1, 16384, 1), np.float16)
    out = np.ones_like(q)
    out[0, 0, 3::1000] = 2
    np.savez(cli.folder / "large.npz", q=q, k=kv, v=kv, out=out)
    assert not judge("large.npz", code=1)[0]["sampled"]
    assert judge("large.npz", "--sample", code=None)[0]["sampled"]
