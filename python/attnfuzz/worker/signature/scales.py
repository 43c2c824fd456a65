"""How a function takes codes and their scales, and the clauses of its domain that follow."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from attnfuzz.vocabulary import DTYPE_NAMES, ENCODINGS, WORDS
from attnfuzz.worker import StartError
from attnfuzz.worker.signature.roles import Roles


class Codes(NamedTuple):
    """The fields of a case that say how it is quantized."""

    kv_dtype: str = "same"
    scales_per: str = "tensor"
    q_dtype: str = "same"

    def __bool__(self) -> bool:
        return self.kv_dtype != "same"

    def per(self, operand: str) -> str:
        """Likewise for the scales of q, k or v: "block" too, or "" if no tensor holds any."""
        if not self or (operand == "q" and self.q_dtype == "same"):
            return ""
        encoding = ENCODINGS[self.kv_dtype]
        return self.scales_per if operand == "q" or not encoding.block else "block" if encoding.scale else ""


@dataclasses.dataclass(frozen=True)
class ScaleUse:
    """What the probe has found. The defaults are the ways of the C ABI."""

    taken: tuple[str, ...] = ()  # Each is the words of a Codes.
    plain: bool = True  # It takes K and V unquantized too.
    misread: tuple[str, ...] = ()  # Encodings that it accepts, but reads or appends as something else.
    fp8_outputs: tuple[str, ...] = ()  # The types that it can return for an fp8 Q.
    one: str = "[1]"  # A scale for the whole tensor: "[1]", "[]" or "float".
    head_axes: bool = False  # Scales of heads have an axis of size 1 for the tokens, and one for the channels.
    query_heads: bool = False  # Those of Q have a number for each query head.
    token_axis: bool = True  # Scales of tokens have an axis of size 1 for the channels.
    as_bytes: bool = False  # Scales of blocks are uint8.


def _lacks(roles: Roles, kv_dtype: str) -> list[str]:
    encoding, operands = ENCODINGS[kv_dtype], "k" if roles.is_latent else "kv"
    endings = ["descale"] * bool(encoding.scale) + ["global_scale"] * encoding.has_global_scale
    return [name for ending in endings for operand in operands if (name := f"{operand}_{ending}") not in roles]


def _has_types(dtypes: Mapping[str, Any], kv_dtype: str) -> bool:
    return all(
        dtypes[DTYPE_NAMES[name]] is not None for name in (kv_dtype, ENCODINGS[kv_dtype].scale) if name in DTYPE_NAMES
    )


def check_declared(roles: Roles, declared: Mapping[str, Sequence[str]], dtypes: Mapping[str, Any]) -> None:
    """Raises StartError unless it can be told of every encoding that its domain names."""
    for name in declared.get("kv_dtype", ()):
        if name in ENCODINGS and _lacks(roles, name):
            raise StartError(f"kv_dtype {name} needs parameters named {' and '.join(_lacks(roles, name))}")
        if name in ENCODINGS and not _has_types(dtypes, name):
            raise StartError(f"kv_dtype {name} needs a newer PyTorch, or for NumPy the package ml_dtypes")
    if set(declared.get("q_dtype", ())) - {"same"} and "q_descale" not in roles:
        raise StartError("an fp8 Q needs a parameter named q_descale")


def possible_codes(roles: Roles, declared: Mapping[str, Sequence[str]], dtypes: Mapping[str, Any]) -> list[Codes]:
    """All that it may take, going by its names and its domain. Each encoding's simplest come first."""
    named = WORDS["kv_dtype"] if "k_descale" in roles or "kv_dtype" in roles else ()
    codes = []
    for name in declared.get("kv_dtype", named):
        if name == "same" or _lacks(roles, name) or not _has_types(dtypes, name):
            continue
        alike = "e5m2" if name == "e5m2" else "e4m3"
        for q_dtype in declared.get("q_dtype", ("same", alike) if "q_descale" in roles else ("same",)):
            has_f32 = q_dtype != "same" or not ENCODINGS[name].block
            pers = declared.get("scales_per", WORDS["scales_per"]) if has_f32 else ("tensor",)
            codes += [Codes(name, per, q_dtype) for per in pers if q_dtype == "same" or _has_types(dtypes, q_dtype)]
    return codes


def scale_clauses(use: ScaleUse, declared: Mapping[str, Sequence[str]]) -> list[str]:
    taken = [Codes(*words.split()) for words in use.taken]
    if not taken:
        return []

    def listed(field: str, among: Sequence[Codes]) -> str:
        has_field = [
            codes for codes in among if field != "scales_per" or {codes.per("q"), codes.per("k")} - {"", "block"}
        ]
        return ",".join(word for word in WORDS[field] if any(getattr(codes, field) == word for codes in has_field))

    clauses = [f"kv_dtype={'same,' * use.plain}{listed('kv_dtype', taken)}"]
    for field in ("q_dtype", "scales_per"):
        if field in declared or not listed(field, taken):
            continue
        clauses.append(f"{field}={listed(field, taken)}")
        for codes in taken:  # What goes with this encoding, and then with this Q too.
            same = ("kv_dtype", "q_dtype")[: 1 + (field == "scales_per")]
            own = listed(field, [other for other in taken if all(getattr(other, f) == getattr(codes, f) for f in same)])
            if own and own != listed(field, taken):
                clauses.append("|".join([*(f"{f}!={getattr(codes, f)}" for f in same), f"{field}={own}"]))
    if use.fp8_outputs:
        clauses.append(f"q_dtype=same|dtype={','.join(use.fp8_outputs)}")
    return list(dict.fromkeys(clauses))


def unused_codes(roles: Roles, use: ScaleUse) -> dict[str, str]:
    """Why it never gets each of these fields, or some value of it."""
    unseen = "the probe did not see it work; declare it in domain= if it should"
    reasons = dict.fromkeys(("kv_dtype", "scales_per", "q_dtype"), unseen)
    if use.misread:
        reasons["kv_dtype"] = f"it takes {', '.join(use.misread)} for something else, and {unseen}"
    if not use.taken and _lacks(roles, "e4m3"):
        reasons["kv_dtype"] = "no parameters named k_descale and v_descale, or k_scale and v_scale"
    if "q_descale" not in roles:
        reasons["q_dtype"] = "no parameter named q_descale"
    return reasons
