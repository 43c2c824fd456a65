"""The names of options, tensors and types. targets/vocabulary.cc prints them from the tables of the native program."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, NamedTuple

_TABLES = json.loads(Path(__file__).with_suffix(".json").read_bytes())

WORDS: dict[str, tuple[str, ...]] = {field: tuple(words) for field, words in _TABLES["words"].items()}
FORMS, LAYOUTS, ALIGNMENTS = WORDS["form"], WORDS["layout"], WORDS["causal"]
ALLOWANCES: tuple[str, ...] = tuple(_TABLES["allowances"])
INVARIANTS: tuple[str, ...] = tuple(_TABLES["invariants"])
DEFAULTS: dict[str, Any] = _TABLES["defaults"]  # Of every option.
NUMERIC_OPTIONS: list[str] = _TABLES["numeric"]  # Those that a function takes as one number.
ALIASES: dict[str, list[str]] = _TABLES["aliases"]  # For each thing that a parameter may mean.
UNMODELLED: dict[str, float | None] = _TABLES["unmodelled"]  # By the ending of a name: the value that means off.
DTYPE_SPELLINGS: dict[str, list[str]] = _TABLES["dtypes"]
DTYPE_NAMES = {dtype: spellings[0] for dtype, spellings in DTYPE_SPELLINGS.items()}  # As in NumPy, in the ABI's order.
OUTPUT_BITS: dict[str, int] = _TABLES["outputs"]
GRADIENTS = tuple(name for name in OUTPUT_BITS if name.startswith("d"))  # Each is a "d" and the name of its input.


class Encoding(NamedTuple):
    block: int  # The channels that share a scale and are packed into `block_bytes`. 0 if each code is an element.
    block_bytes: int
    has_global_scale: bool
    scale: str  # The type of its scales, or "" if the blocks hold them.

    def stored(self, channels: int) -> int:
        return channels // self.block * self.block_bytes if self.block else channels

    def channels(self, stored: int) -> int:
        return stored // self.block_bytes * self.block if self.block else stored


ENCODINGS = {name: Encoding(*row) for name, row in _TABLES["encodings"].items()}
