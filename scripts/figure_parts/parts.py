"""One part for each table or figure of docs/figures.md, in its order, with the sizes of a full run."""

from __future__ import annotations

import json
from functools import partial
from typing import Any, Callable, NamedTuple

from . import measures
from .bench import Bench
from .host import GGML, ROOT
from .report import table_head


class Step(NamedTuple):
    """What is saved at once: a row of a table that takes long, or else a whole part."""

    measure: Callable[[Bench], str]
    minutes: float  # An estimate, for two cores.
    label: str = ""  # Tells the steps of a part apart.
    environment: str = ""  # One of scripts/environment's.
    programs: tuple[str, ...] = ()  # In the build, beside attnfuzz. Each is named as its CMake target.
    scales: bool = True


class Part(NamedTuple):
    name: str
    title: str
    steps: list[Step]
    head: str = ""  # Of the table whose rows the steps give.


ZOO = json.loads((ROOT / "kernels/zoo/zoo.json").read_text())
FORWARD_FAULTS = " ".join(sorted({entry["kind"] for entry in ZOO} - {"control", "gradient", "invariant"}))
GRIDS = ("grid_baseline", "quantized_baseline")
SERVING = "'softcap>0|alibi!=none|sinks!=none|chunk>0|indices!=none|v_in_k=yes'"
SMALL = "'batch<=3 q_heads<=4 q_len<=70 kv_len<=80 head_dim<=32 v_dim<=32'"
TRITON = "examples/triton_attention.py:attend"
ENVIRONMENTS = {  # By the kernel's name, up to its dot.
    "vllm": "serving",
    "sglang": "serving",
    "torch": "torch",
    "executorch": "executorch",
    "paddle": "paddle",
    "onnxruntime": "onnxruntime-1.32.0",
    "jax": "jax-onnx",
    "openvino": "openvino",
    "ggml": GGML,
    "examples/triton_attention": "triton",
}
PLAIN_ADAPTERS = """vllm.unified sglang.decode sglang.extend torch.flash torch.math torch.flex executorch.cache
    paddle.sdpa onnxruntime.attention onnxruntime.gqa jax.xla jax.splash openvino.sdpa ggml.flash ggml.flash_f32sums"""


def controls(*fields: str) -> str:
    """The correct kernels of the zoo that are about one of these fields."""
    chosen = [entry for entry in ZOO if entry["kind"] == "control" and entry["witness"].keys() & set(fields)]
    return " ".join(f"-k zoo.{entry['name']}" for entry in chosen)


def detection(minutes: float, flags: str, seeds: int = 5, limit: int = 60, programs: tuple[str, ...] = ()) -> Step:
    measure = partial(measures.script, name="bench-detection", flags=flags, seeds=seeds, limit=limit)
    return Step(measure, minutes, programs=programs)


def timing(minutes: float, name: str, *programs: str, measure: Callable[..., str] = measures.script) -> Step:
    """A script that times something beside PyTorch. It is no search, so --scale leaves it as it is."""
    return Step(partial(measure, name=name), minutes, environment="torch", programs=programs, scales=False)


def search(
    measure: Callable[..., str], minutes: float, label: str, flags: str, environment: str = "", **size: Any
) -> Step:
    return Step(partial(measure, label=label, flags=flags, **size), minutes, label, environment)


def adapter(kernel: str, flags: str, note: str = "") -> Step:
    environment = ENVIRONMENTS[kernel.partition(".")[0]]
    return search(measures.adapter, 10, f"`{kernel}`{note}", f"-k {kernel} {flags}", environment, seconds=600)


ADAPTER_HEAD = table_head("Adapter", "Cases", "Findings outside corners", "In corners")
alarms, gradient_alarms = partial(search, measures.false_alarms), partial(search, measures.gradient_alarms)

PARTS = [
    Part("detection", "Finding faults", [detection(15, FORWARD_FAULTS, programs=GRIDS)]),
    Part(
        "error-feedback",
        "A kernel that is barely over budget",
        [Step(partial(measures.barely_over, steps=200, seeds=17, runs=2000), 1.5)],
    ),
    Part("quantization", "Faults of quantization", [detection(1.5, "quantized", programs=GRIDS)]),
    Part("gradients", "Faults of gradients", [detection(10, "gradient --summary")]),
    Part("invariants", "Broken invariants", [detection(2, "invariant --summary")]),
    Part("invariant-findings", "Findings for each broken invariant", [detection(25, "invariant --count")]),
    Part(
        "mutants",
        "Mutants",
        [Step(partial(measures.script, name="bench-mutants", limit=10), 15, programs=("grid_baseline",))],
    ),
    Part(
        "conjunctions",
        "Conditions that must meet",
        [Step(partial(measures.script, name="bench-conjunctions", seeds=5, runs=2000), 0.5)],
    ),
    Part("findings", "One finding for each fault", [detection(25, "--count", seeds=1, limit=20)]),
    Part(
        "false-alarms",
        "False alarms",
        [
            alarms(
                35,
                "The correct kernels",
                "-k 'zoo.ok_*' -k 'cpu.*' --no-backward --strict --jobs 1 --seed 1",
                runs=50_000,
            ),
            alarms(
                25,
                "The controls for codes",
                f"{controls('kv_dtype')} --only kv_dtype!=same --strict --jobs 1 --seed 2",
                runs=300_000,
            ),
            alarms(
                8,
                "The controls for ALiBi, sinks and tanh",
                f"{controls('alibi', 'sinks', 'softcap')} --only {SERVING} --strict --jobs 1 --seed 2",
                runs=80_000,
            ),
        ],
        table_head(
            *("`attnfuzz fuzz` with", "Results", "Fewest decided on one kernel", "Highest `ratio`"),
            *("Highest `row_ratio`", "Findings", "Kernels", "Quantized"),
        ),
    ),
    Part(
        "false-alarms-gradients",
        "False alarms on gradients",
        [
            gradient_alarms(
                20,
                "The controls for gradients",
                f"{controls('backward')} --only {SMALL} --strict --seed 1",
                runs=300_000,
            ),
            gradient_alarms(
                3.5,
                "Those and `cpu.flash` at any size",
                f"{controls('backward')} -k cpu.flash --strict --seed 2",
                seconds=200,
            ),
            gradient_alarms(10, "`torch.math`", "-k torch.math --seed 2", "torch", runs=100_000),
        ],
        table_head(
            "`attnfuzz fuzz` with", "Cases on each kernel", "Fewest decided", "Findings outside corners", "In corners"
        ),
    ),
    Part(
        "adapters",
        "Adapters",
        [adapter(kernel, "--no-backward --only kv_dtype=same") for kernel in PLAIN_ADAPTERS.split()],
        ADAPTER_HEAD,
    ),
    Part(
        "adapters-quantized",
        "Adapters on quantized cases",
        [
            adapter(kernel, "--only kv_dtype!=same")
            for kernel in ("vllm.unified", "vllm.fp8", "sglang.decode", "sglang.extend")
        ]
        + [
            adapter("ggml.quantized", f"--allow int8-q --only kv_dtype={encoding}", f" on `{encoding}`")
            for encoding in ("q8_0", "q4_0")
        ],
        ADAPTER_HEAD,
    ),
    Part(
        "adapters-gradients",
        "Adapters on gradients",
        [adapter("torch.flash", "--backward")]
        + [adapter(kernel, "--only backward=yes") for kernel in ("jax.xla", "jax.splash", TRITON)],
        ADAPTER_HEAD,
    ),
    Part("oracle", "The oracle", [timing(3, "bench-oracle", "oracles/oracle_benchmark")]),
    Part("campaign", "A campaign", [timing(5, "bench-campaign")]),
    Part("assert-close", "assert_close", [timing(2, "bench-assert-close")]),
    Part("supervisor", "The supervisor", [timing(1, "bench-supervisor", "campaign/supervisor_benchmark")]),
    Part("flash", "cpu.flash", [timing(1.5, "bench-flash", "kernels/cpu/flash_benchmark", measure=measures.flash)]),
    Part(
        "long-run",
        "A long run",
        [
            Step(
                partial(
                    measures.night,
                    name="bench-night",
                    flags="--db night.db -k cpu.flash -k torch.flash --jobs 2 --seed 1",
                    minutes=45,
                ),
                45,
                environment="torch",
            )
        ],
    ),
    Part("result-size", "The size of a result", [Step(partial(measures.result_size, runs=5000), 0.1)]),
    Part(
        "replay",
        "The pinned suites",
        [Step(partial(measures.replay, suites="sdpa decode cache sparse paged"), 5, scales=False)],
    ),
    Part(
        "slow-to-compile",
        "A kernel that waits on each new shape",
        [
            Step(
                partial(
                    measures.pace, flags="-k tests/kernels/tutorial.py:slow_to_compile --jobs 1 --seed 1", seconds=300
                ),
                5,
                environment="torch",
            )
        ],
    ),
    Part(
        "triton-interpreter",
        "Triton's interpreter",
        [Step(partial(measures.pace, flags=f"-k {TRITON}", seconds=30), 0.5, environment="triton")],
    ),
]
