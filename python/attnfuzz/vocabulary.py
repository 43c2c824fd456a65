"""The names of options, tensors and types. targets/vocabulary.cc prints them from the tables of the native program."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

_TABLES = json.loads(Path(__file__).with_suffix(".json").read_bytes())

WORDS: dict[str, tuple[str, ...]] = {field: tuple(words) for field, words in _TABLES["words"].items()}
FORMS, LAYOUTS, ALIGNMENTS = WORDS["form"], WORDS["layout"], WORDS["causal"]
ALLOWANCES: tuple[str, ...] = tuple(_TABLES["allowances"])
DEFAULTS: dict[str, Any] = _TABLES["defaults"]  # Of every option.
NUMERIC_OPTIONS: list[str] = _TABLES["numeric"]  # Those that a function takes as one number.
ALIASES: dict[str, list[str]] = _TABLES["aliases"]  # For each thing that a parameter may mean.
UNMODELLED: dict[str, float | None] = _TABLES["unmodelled"]  # By the ending of a name: the value that means off.
DTYPE_SPELLINGS: dict[str, list[str]] = _TABLES["dtypes"]
DTYPE_NAMES = {dtype: spellings[0] for dtype, spellings in DTYPE_SPELLINGS.items()}  # As in NumPy, in the ABI's order.
OUTPUT_BITS: dict[str, int] = _TABLES["outputs"]
