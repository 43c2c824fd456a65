"""Finds out which encodings and which shapes of scale a function takes.

Its calls have scales of 1 and the same code in every channel. So most faults of scales and of packing cannot show, and
are left for the search, while a function that takes the codes for another type gives another size.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
import statistics
from collections.abc import Iterable, Iterator, Sequence
from typing import Callable, NamedTuple, Optional

from attnfuzz.worker.probing.calls import Heads, ProbeCall
from attnfuzz.worker.signature.roles import Roles
from attnfuzz.worker.signature.scales import Codes, ScaleUse


class Seen(NamedTuple):
    out: Heads
    appended: float  # The last code of V's first head, after an append.


Attempt = Callable[[ProbeCall, ScaleUse], Optional[Seen]]  # None if it gave no output.

_SEQUENCES, _QUERIES = 3, 16  # Like no other axis, so that a wrong order of axes cannot broadcast.
_NEAR = 0.08
_LARGE = 1000
_LEAST_LARGE_CODE = {"e4m3": 200, "e5m2": 800, "i8": 60}  # One that clamps for a narrower type stays below these.


def readings(roles: Roles, use: ScaleUse, codes: Codes) -> Iterator[ScaleUse]:
    """The ways to pass those scales, the likeliest first. One without axes leaves PyTorch's types as they are."""
    wants_number = isinstance(roles.default("k_descale"), (int, float))
    kinds = {codes.per(operand) for operand in "qk"}
    choices: dict[str, Sequence[object]] = {}
    if "tensor" in kinds or codes.kv_dtype == "nvfp4":
        choices["one"] = ("float", "[]", "[1]") if wants_number else ("[]", "[1]", "float")
    if "head" in kinds:
        choices |= {"head_axes": (False, True), "query_heads": (False, True)[: 1 + bool(codes.per("q"))]}
    if "token" in kinds:
        choices["token_axis"] = (True, False)
    if "block" in kinds:
        choices["as_bytes"] = (False, True)
    # A way that has worked stays.
    settled = {name for words in use.taken for name in _decided_by(Codes(*words.split()))}
    open_choices = {name: values for name, values in choices.items() if name not in settled}
    for values in itertools.product(*open_choices.values()):
        yield dataclasses.replace(use, **dict(zip(open_choices, values)))  # type: ignore[arg-type]


def _decided_by(codes: Codes) -> list[str]:
    fields = {"tensor": "one", "head": "head_axes", "token": "token_axis", "block": "as_bytes"}
    decided = [fields[per] for operand in "qk" if (per := codes.per(operand))]
    return decided + ["query_heads"] * (codes.per("q") == "head") + ["one"] * (codes.kv_dtype == "nvfp4")


def note_on(use: ScaleUse) -> str:
    taken = [Codes(*words.split()) for words in use.taken]
    types = ", ".join(dict.fromkeys(codes.kv_dtype for codes in taken))
    pers = " or ".join(dict.fromkeys(filter(None, (codes.per("k") for codes in taken))))
    queries = ", ".join(dict.fromkeys(codes.q_dtype for codes in taken if codes.per("q")))
    only = "" if use.plain else "only "
    return (
        f"takes {only}K and V in {types}"
        + f", with a scale per {pers}" * bool(pers)
        + f", and Q in {queries}" * bool(queries)
    )


def _sizes(out: Heads) -> list[float]:
    """Of each head's output. NaN counts as infinite."""
    return [statistics.median(abs(x) if x == x else math.inf for x in head) for head in out]


def _is_right(seen: Seen) -> bool:
    return all(abs(size - 1) < _NEAR for size in _sizes(seen.out))


@dataclasses.dataclass
class EncodingProbe:
    roles: Roles
    dtypes: tuple[str, ...]
    possible: list[Codes]
    attempt: Attempt

    def run(self, bases: Iterable[ProbeCall], use: ScaleUse) -> ScaleUse:
        """`bases` are calls that it has accepted under `use`. It may take codes only in some forms and types."""
        for base in bases:
            trial = self._telling(base, use)
            for dtype in sorted(self.dtypes, key=lambda dtype: dtype == "f32"):
                found = self._survey(trial._replace(dtype=dtype, signs=True), use)
                if found.taken:
                    plain = (base._replace(codes=Codes(), dtype=dtype) for dtype in self.dtypes)
                    takes_plain = not base.codes or any(self.attempt(call, use) for call in plain)
                    return dataclasses.replace(found, plain=takes_plain)
        return use

    def _telling(self, base: ProbeCall, use: ScaleUse) -> ProbeCall:
        """With as much as it takes of fewer queries, more sequences and grouped heads."""
        for change in ({"q_len": min(base.q_len, _QUERIES)}, {"batch": _SEQUENCES}, {"q_heads": 2 * base.q_heads}):
            trial = base._replace(**change)  # type: ignore[arg-type]
            seen = self.attempt(trial._replace(signs=True), use)
            base = trial if seen is not None and (base.codes or _is_right(seen)) else base
        return base

    def _survey(self, base: ProbeCall, use: ScaleUse) -> ScaleUse:
        doubtful: dict[Codes, ScaleUse] = {}
        nonfinite: dict[Codes, ScaleUse] = {}
        for codes in self.possible:
            trial = base._replace(codes=codes)
            outputs = self.dtypes if codes.per("q") else (base.dtype,)
            for reading in readings(self.roles, use, codes) if trial.fills_blocks else ():
                seen = {dtype: x for dtype in outputs if (x := self.attempt(trial._replace(dtype=dtype), reading))}
                if not seen:
                    continue
                dtype = next(iter(seen))
                if codes.per("q"):
                    reading = dataclasses.replace(reading, fp8_outputs=tuple(seen))
                taken = dataclasses.replace(reading, taken=(*use.taken, " ".join(codes)))
                if _is_right(seen[dtype]) and self._appends_its_type(trial._replace(dtype=dtype), reading):
                    use = taken if self._tells_scales_apart(trial._replace(dtype=dtype), reading) else use
                    break
                (doubtful if max(_sizes(seen[dtype].out)) < math.inf else nonfinite).setdefault(codes, taken)
        if not use.taken:  # Then it is wrong, which is for the search to show.
            return next(iter((doubtful or nonfinite).values()), use)
        taken_types = {words.split()[0] for words in use.taken}
        misread = dict.fromkeys(codes.kv_dtype for codes in doubtful if codes.kv_dtype not in taken_types)
        return dataclasses.replace(use, misread=tuple(misread))

    def _appends_its_type(self, trial: ProbeCall, use: ScaleUse) -> bool:
        """Reading takes only a cast, which works on types that the function never meant to write."""
        if trial.form != "cache" or trial.codes.kv_dtype not in _LEAST_LARGE_CODE:
            return True
        seen = self.attempt(trial._replace(appended=_LARGE), use)
        return seen is not None and not seen.appended < _LEAST_LARGE_CODE[trial.codes.kv_dtype]

    def _tells_scales_apart(self, trial: ProbeCall, use: ScaleUse) -> bool:
        """A kernel that was written for fewer scales may read the first of more without a word."""
        codes = trial.codes
        coarser = [" ".join(codes._replace(scales_per=per)) for per in ("tensor", "head")]
        if codes.per("v") not in ("head", "token") or not set(coarser) & set(use.taken):
            return True
        seen = self.attempt(trial._replace(raised=codes.scales_per), use)
        if seen is None:
            return False
        return not _is_right(seen) if codes.scales_per == "head" else abs(_sizes(seen.out)[0] - 2) < 0.5
