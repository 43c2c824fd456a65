"""The Python worker's parts, in this process: name mapping, the probe, results, exceptions and source text."""

import json
import mmap
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import attnfuzz
from attnfuzz.worker import StartError
from attnfuzz.worker.probing.calls import ProbeCall
from attnfuzz.worker.serving import protocol
from attnfuzz.worker.serving.failures import one_line
from attnfuzz.worker.serving.kernel import Kernel, Settings
from attnfuzz.worker.serving.loading import adapters, load

torch = pytest.importorskip("torch", reason="the Python worker's tests need PyTorch")

KERNELS = Path(__file__).parent / "kernels"
PLAIN = ProbeCall("dense", "BHSD", "f32", q_heads=2, kv_heads=2, q_len=3, kv_len=5, head_dim=4)


@pytest.fixture(autouse=True)
def restore_process(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    with torch.enable_grad():
        yield


def equalities(domain):
    """Stands for the harness, which parses domains."""
    return {field: words.split(",") for field, words in re.findall(r"(?<!\S)(\w+)=([^|\s]+)(?!\S)", domain)}


def start(name, announce=lambda guess: None, **settings):
    return Kernel(load(str(KERNELS / name) if ".py:" in name else name), Settings(**settings), announce, equalities)


class Staged:
    """A trial's tensors, with random values, in an arena."""

    def __init__(self, trial, params=None, **options):
        self.arena = mmap.mmap(-1, 1 << 22)
        self.t, wires, end = {}, {}, 64
        generator = torch.Generator().manual_seed(0)
        for name, made in trial.tensors(start("torch.math")._arrays).items():
            flat = torch.frombuffer(self.arena, dtype=made.dtype, offset=end, count=made.numel())
            self.t[name] = flat.as_strided(made.shape, made.stride())
            noisy = made.is_floating_point() and name not in ("out", "lse")
            self.t[name].copy_(torch.randn(made.shape, generator=generator) if noisy else made)
            code = protocol.DTYPES.index(str(made.dtype).removeprefix("torch."))
            wires[name] = protocol.WireTensor(code, end, tuple(made.shape), made.stride())
            end += (made.nbytes // 64 + 2) * 64
        extent = protocol.EXTENT.pack(0, end)
        self.request = protocol.Request(0, 1, end, trial.options() | options, wires, extent, params or {})

    def run(self, kernel):
        return kernel.run(self.arena, self.request)

    def answer(self, trial, scale):
        """From PyTorch's own attention. For the cache form, it holds only once the append has been made."""
        q, k, v = self.t["q"], self.t.get("k_cache", self.t.get("k")), self.t.get("v_cache", self.t.get("v"))
        if trial.packed:
            q, k, v = (x.flatten(0, -3).transpose(0, 1)[None] for x in (q, k, v))
        k, v = (x[:, :, : trial.kv_len].repeat_interleave(trial.q_heads // trial.kv_heads, 1) for x in (k, v))
        shift = {"none": trial.kv_len, "top_left": 0, "bottom_right": trial.kv_len - trial.q_len}[trial.causal]
        bias = torch.full((trial.q_len, trial.kv_len), -torch.inf).triu(shift + 1)
        scores = q @ k.transpose(-1, -2) * (scale or trial.head_dim**-0.5) + bias
        out, lse = scores.softmax(-1) @ v, scores.logsumexp(-1)
        return (out[0].transpose(0, 1), lse[0]) if trial.packed else (out, lse)


@pytest.mark.parametrize(
    ("name", "clauses", "lse"),
    [
        ("styles.py:bare", "form=dense layout=BHSD causal=none", False),
        ("styles.py:short_only", "form=dense layout=BHSD causal=none", False),
        ("styles.py:with_weights", "form=dense layout=BHSD causal=none", False),
        ("styles.py:Layer", "form=dense layout=BHSD causal=none,top_left", False),
        ("styles.py:Layer.forward", "form=dense layout=BHSD causal=none,top_left", False),
        ("styles.py:tutorial", "form=dense layout=BHSD causal=none,top_left scale=any", False),
        ("styles.py:tokens_first", "form=dense layout=BSHD causal=none,top_left grouped=any", True),
        ("styles.py:merged_heads", "form=dense layout=BSH causal=none grouped=any", False),
        (
            "styles.py:always_causal",
            "form=dense layout=BHSD causal=top_left grouped=any scale=any mask=none,bool,additive mask_broadcast=any",
            False,
        ),
        (
            "torch.nn.functional:scaled_dot_product_attention",
            "form=dense layout=BHSD causal=none,top_left grouped=any scale=any mask=none,bool,additive "
            "mask_broadcast=any mask=none|causal=none",
            False,
        ),
        (
            "styles.py:flash_attn_func",
            "form=dense layout=BSHD causal=none,bottom_right grouped=any scale=any window=any "
            "window_align=bottom_right",
            True,
        ),
        (
            "styles.py:flash_attn_with_kvcache",
            "form=decode,cache,paged layout=BSHD causal=none,bottom_right grouped=any scale=any ragged_q=no "
            "kv_shared=any kv_shared=none|form=paged",
            True,
        ),
        (
            "styles.py:sdpa_with_kv_cache",
            "form=cache layout=BSHD causal=none,bottom_right grouped=any ragged_q=no ragged_kv=no",
            False,
        ),
        ("styles.py:padded_blocks", "form=padded,sparse layout=BHSD causal=none grouped=any", False),
        # A fault changes neither the reading nor the domain.
        ("faulty.py:is_causal_bottom_right", "form=dense layout=BHSD causal=none,top_left grouped=any", False),
        ("faulty.py:unnormalized", "form=dense layout=BSHD causal=none,bottom_right grouped=any", False),
        ("faulty.py:drops_last_tile", "form=dense layout=BHSD causal=none grouped=any", False),
        ("faulty.py:heads_by_remainder", "form=dense layout=BHSD causal=none grouped=any", False),
    ],
)
def test_names_and_probe_give_the_domain(name, clauses, lse):
    descriptor = start(name).descriptor()
    assert descriptor["domain"].replace(" dtype=f32,f16,bf16", "").replace(" backward=any", "") == clauses
    assert descriptor["outputs"] & 3 == (3 if lse else 1)


@pytest.mark.parametrize(
    ("name", "fields", "scale"),
    [
        ("torch.flash", {"causal": "top_left"}, 0.25),
        ("torch.math", {}, None),
        ("styles.py:like_pytorch", {"q_heads": 4, "causal": "top_left"}, 0.75),
        ("styles.py:tokens_first", {"layout": "BSHD"}, None),
        ("styles.py:merged_heads", {"layout": "BSH", "q_heads": 4}, None),
        ("styles.py:flash_attn_func", {"layout": "BSHD", "causal": "bottom_right"}, -2.0),
        ("styles.py:flash_attn_varlen_func", {"form": "packed", "causal": "bottom_right"}, 0.5),
        ("styles.py:flash_attn_varlen_func", {"form": "paged", "page_size": 2}, None),
        ("styles.py:flash_attn_with_kvcache", {"form": "decode", "layout": "BSHD", "q_len": 1}, None),
        ("styles.py:flash_attn_with_kvcache", {"form": "cache", "layout": "BSHD", "causal": "bottom_right"}, None),
        ("styles.py:flash_attn_with_kvcache", {"form": "paged", "page_size": 2, "q_heads": 4}, 0.5),
        ("styles.py:sdpa_with_kv_cache", {"form": "cache", "layout": "BSHD", "causal": "bottom_right"}, None),
        ("styles.py:padded_blocks", {"form": "sparse"}, None),
    ],
)
@pytest.mark.parametrize("device", ["cpu", "cpu:0"])
def test_the_call_and_its_source_give_the_answer(name, fields, scale, device):
    trial = PLAIN._replace(**fields)
    options = {"scale": scale}
    kernel, staged, again = start(name, device=device), Staged(trial, **options), Staged(trial, **options)
    reply = staged.run(kernel)
    assert (reply.status, reply.message, reply.written) == (protocol.OK, "", kernel.descriptor()["outputs"] & 3)
    out, lse = staged.answer(trial, scale)
    torch.testing.assert_close(staged.t["out"], out)
    if reply.written == 3:
        torch.testing.assert_close(staged.t["lse"], lse)

    source, scope = kernel.source(again.request), {}
    assert source.startswith("# arrays: torch\n") and not re.search(r"(import|from) attnfuzz|attnfuzz\.", source)
    exec(source, scope)
    emitted = scope["run"](again.t)
    assert list(emitted) == ["out", "lse"][: reply.written.bit_length()]
    assert all(torch.equal(x, staged.t[name]) for name, x in emitted.items())


def test_the_source_of_a_decorated_file_runs_without_attnfuzz(tmp_path):
    source = start("declared.py:breaks_its_promise").source(Staged(PLAIN).request)
    assert source.startswith("# arrays: numpy\n")
    script = tmp_path / "script.py"
    script.write_text(source + "print(run(dict.fromkeys('qkv', numpy.full((1, 1, 2, 1), 7, 'f4')))['out'].ravel())")
    assert subprocess.check_output([sys.executable, "-I", script], text=True) == "[7. 7.]\n"


def test_function_apply_gets_a_scale_and_a_shape_that_it_takes():
    kernel = start("styles.py:Tutorial.apply")
    example = json.loads(kernel.descriptor()["example"])
    assert (example["dtype"], example["q_len"], example["kv_len"], example["head_dim"]) == ("f16", 128, 128, 64)
    assert "        False,\n        0.5,\n    )" in kernel.source(Staged(PLAIN).request)
    reply = Staged(PLAIN).run(kernel)
    assert (reply.status, reply.message) == (protocol.REFUSED, "AssertionError: assert q.dtype == torch.float16")


def test_a_known_descriptor_replaces_the_probe():
    guesses = []
    first = start("styles.py:tokens_first", guesses.append).descriptor()
    assert len(guesses) == 5 and all(guess.keys() == first.keys() for guess in guesses)
    known = json.loads(json.dumps(first))
    assert start("styles.py:tokens_first", guesses.append, known=known).descriptor() == first
    assert len(guesses) == 5


def test_params_are_passed_as_given():
    kernel = start("faulty.py:needs_more", params={"workspace": "a"})
    staged = Staged(PLAIN, params={"workspace": '{x}"\n'})
    assert staged.run(kernel).status == protocol.OK
    assert """workspace='{x}"\\n',""" in kernel.source(staged.request)


def test_a_shape_that_a_kernel_changes_in_place_does_not_reach_the_next_call():
    staged, arrays = Staged(PLAIN), start("torch.math")._arrays
    arrays.load(staged.arena, staged.request)["q"].transpose_(1, 2).unsqueeze_(0).requires_grad_()
    q = arrays.load(staged.arena, staged.request)["q"]
    assert q.stride() == staged.t["q"].stride() and q.equal(staged.t["q"]) and not q.requires_grad


@pytest.mark.parametrize("head_dim", [2, 64, 8192])
@pytest.mark.parametrize("dtype", ["f32", "bf16"])
def test_an_unwritten_row_holds_the_poison(head_dim, dtype):
    kernel, staged = start("faulty.py:skips_last_row"), Staged(PLAIN._replace(head_dim=head_dim, dtype=dtype))
    staged.run(start("styles.py:bare"))  # Leaves the right answer in freed memory.
    assert staged.run(kernel).status == protocol.OK
    words = set(staged.t["out"][:, :, -1].view(torch.int16).flatten().tolist())
    assert words <= {protocol.POISON - 65536, protocol.FRESH_BYTE * 0x101 - 65536}
    assert staged.t["out"][:, :, :-1].isfinite().all()


@pytest.mark.parametrize(
    ("name", "head_dim", "status", "message"),
    [
        ("faulty.py:drops_a_channel", 4, protocol.ERROR, "out has shape [1, 2, 3, 3], but the call needs [1, 2, 3, 4]"),
        ("faulty.py:widens", 4, protocol.ERROR, "out has type torch.float64, but the call needs torch.float32"),
        ("declared.py:breaks_its_promise", 4, protocol.OK, ""),
        ("declared.py:breaks_its_promise", 6, protocol.REFUSED, "no six channels"),
        (
            "declared.py:breaks_its_promise",
            8,
            protocol.ERROR,
            'IndexError: eight channels; raised at declared.py:20: raise IndexError("eight channels")',
        ),
    ],
)
def test_status_of_a_call(name, head_dim, status, message):
    assert Staged(PLAIN._replace(head_dim=head_dim)).run(start(name))[:2] == (status, message)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_exception_on_an_invalid_call_is_a_refusal_even_in_a_declared_domain():
    assert Staged(PLAIN._replace(q_heads=3)).run(start("torch.math")).status == protocol.REFUSED


def test_a_kernel_that_reshapes_k_in_place_does_not_make_its_call_invalid(tmp_path):
    (tmp_path / "turns.py").write_text(
        "import attnfuzz\n"
        "@attnfuzz.kernel(layout='BHSD', domain='dtype=f32')\n"
        "def attend(q, k, v):\n"
        "    scores = q @ k.transpose_(2, 3)\n"
        "    return scores.softmax(-1) @ v if q.shape[3] != 6 else [][0]\n"
    )
    assert Staged(PLAIN._replace(head_dim=6)).run(start(f"{tmp_path}/turns.py:attend")).status == protocol.ERROR


def test_a_message_is_one_line():
    assert one_line(RuntimeError("first\nsecond")) == "RuntimeError: first"


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("absent.py:f", {}, "absent.py: no such file"),
        ("styles.py:bar", {}, "has no 'bar'; did you mean 'bare'?"),
        ("torch.flsh", {}, "did you mean 'torch.flash'?"),
        ("no_such_module.ops:f", {}, "no module 'no_such_module'"),
        ("styles.py:flash_attn_with_kvcache", {"params": {"num_split": 1}}, "did you mean 'num_splits'?"),
        ("faulty.py:needs_more", {}, "return needs_more(q, k, v, <workspace>)"),
        ("faulty.py:never_works", {}, "raised ValueError: expected five axes\nWrite a wrapper"),
        ("torch.cudnn", {}, "pass --device cuda"),
        ("torch.math", {"device": "cuda:99"}, "cannot use the device 'cuda:99'"),
    ],
)
def test_start_up_errors(name, settings, message):
    with pytest.raises(StartError, match=re.escape(message)):
        start(name, **settings)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x = 1\ndef f(:\n", "line 2: SyntaxError"),
        ("\n\nimport no_such_module\n", "line 3: ModuleNotFoundError: No module named 'no_such_module' .*--python"),
        ("import sys\nsys.exit(4)\n", "line 2: SystemExit: 4"),
        ("import attnfuzz\nattnfuzz.kernel(stride=True)\n", "line 2: TypeError: .*did you mean 'strides'"),
        ("import attnfuzz\nattnfuzz.kernel(allow='prescal')\n", "line 2: ValueError: .*did you mean 'prescale'"),
    ],
)
def test_an_import_failure_names_the_line_and_cause(tmp_path, text, message):
    (tmp_path / "broken.py").write_text(text)
    with pytest.raises(StartError, match=f"broken.py: {message}"):
        load(f"{tmp_path}/broken.py:f")


def test_the_decorator_changes_nothing_and_imports_no_array_library():
    def attend(q, k, v):
        return v

    assert attnfuzz.kernel(attend) is attnfuzz.kernel(strides=True)(attend) is attend
    code = "import sys, attnfuzz; print({'torch', 'numpy'} & set(sys.modules))"
    environment = {**os.environ, "PYTHONPATH": str(Path(attnfuzz.__file__).parents[1])}
    assert subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True).stdout == b"set()\n"


def test_each_adapter_names_a_function_in_the_package():
    for entry in adapters().values():
        module, function = entry["target"].split(":")
        path = Path(attnfuzz.__file__).parents[1].joinpath(*module.split(".")).with_suffix(".py")
        assert f"\ndef {function}(" in path.read_text()
