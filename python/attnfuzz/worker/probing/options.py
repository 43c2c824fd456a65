"""Finds out how a function takes the options of serving kernels, from one call that it has accepted.

Like the rest of the probe it never judges. It asks whether most rows move as an option should move them.
"""

from __future__ import annotations

import dataclasses
import itertools
import statistics
from collections.abc import Collection, Iterator, Sequence
from typing import Any, Callable, Optional

from attnfuzz.vocabulary import DEFAULTS, NUMERIC_OPTIONS
from attnfuzz.worker.probing.calls import Heads, ProbeCall
from attnfuzz.worker.serving.arrays import Arrays
from attnfuzz.worker.signature.options import FIELDS, OptionUse
from attnfuzz.worker.signature.roles import Roles

# Makes a call under a reading, with these tensors and numbers in place of its own. None if it gave no output.
Attempt = Callable[[ProbeCall, OptionUse, dict[str, Any]], Optional[Heads]]

_SEQUENCES = 3  # Like no other axis, so that a wrong order of axes cannot broadcast.
_CHUNK, _SHORT, _LIST_TILE = 32, 16, 128
_NEAR = 0.03  # Between positions, which run from -1 to 1.


def is_on_by_default(roles: Roles, role: str) -> bool:
    """Whether it has the option's parameter, and leaving that out would not switch the option off."""
    default = roles.default(role)
    is_off = default is None or (isinstance(default, (int, float)) and default in (DEFAULTS.get(role), -1))
    return role in roles and not is_off


def has_questions(roles: Roles) -> bool:
    has_packed_mask = "mask" in roles and bool({"packed", "paged"} & set(roles.forms))
    by_name = any(role in roles for role in ("alibi_slopes", "sinks", "indices", "module"))
    numbers = any(is_on_by_default(roles, role) or roles.is_ambiguous(role) for role in ("softcap", "chunk"))
    return has_packed_mask or by_name or numbers or roles.is_latent


def _list_readings(use: OptionUse, trial: ProbeCall) -> Iterator[OptionUse]:
    axes = ["BSK", "BGSK", "BHSK", "BSGK", "BSHK"] + ["TK", "TGK", "THK"] * trial.packed
    for slots, order in itertools.product((False, True)[: 1 + trial.packed], axes):
        yield dataclasses.replace(use, list_axes=order, list_slots=slots)


def first_readings(roles: Roles, use: OptionUse, trial: ProbeCall) -> Iterator[OptionUse]:
    """The ways to pass what it cannot be called without, the likeliest first."""
    for axis in (False, True)[: 1 + ("kpe_cache" in roles)]:
        for sink_type in ("float32", "same")[: 1 + roles.requires("sinks")]:
            reading = dataclasses.replace(use, latent_axis=axis, sink_type=sink_type)
            yield from _list_readings(reading, trial) if roles.requires("indices") else [reading]


def _gap(a: Sequence[float], b: Sequence[float]) -> float:
    gaps = [abs(x - y) for x, y in zip(a, b)]
    return statistics.median(gap if gap == gap else 2.0 for gap in gaps)


def _agree(a: Heads | None, b: Heads | None) -> bool:
    return a is not None and b is not None and all(_gap(x[::2], y[::2]) < _NEAR for x, y in zip(a, b))


@dataclasses.dataclass
class OptionProbe:
    roles: Roles
    arrays: Arrays
    dtypes: tuple[str, ...]
    declared: Collection[str]  # The fields that its domain sets: it has promised those.
    attempt: Attempt
    use: OptionUse

    def run(self, base: ProbeCall, packed: Callable[[], ProbeCall | None]) -> OptionUse:
        """`base` has the options that the function cannot be called without. `packed` finds a packed or paged call."""
        roles, one = self.roles, base
        if roles.is_ambiguous("chunk") and "chunk" not in self.declared and not self._sees_chunks(one):
            self._set(mere=(roles.name("chunk"),))
        elif is_on_by_default(roles, "chunk"):
            one = one._replace(idle=(*one.idle, "chunk"))
        several = one._replace(batch=_SEQUENCES)
        if "kpe_cache" in roles:
            axes = (dataclasses.replace(self.use, latent_axis=axis) for axis in (False, True))
            self.use = next(
                (use for use in axes if self._reads(several, use, {}, lambda _, i: range(base.kv_len))), self.use
            )
        if "indices" in roles:
            self._find_lists(one)
        if "sinks" in roles or "module" in roles:
            self._find_sinks(one)
        if "alibi_slopes" in roles and "alibi" not in self.declared:
            self._set(slopes_by_sequence=self._takes_slopes_by_sequence(several))
        for role in FIELDS:
            if is_on_by_default(roles, role) and roles.name(role) not in self.use.mere:
                self._find_off(one._replace(steep=True), role)
        if roles.is_latent:
            two = one._replace(q_heads=2 * one.q_heads, kv_heads=2)
            out = self.attempt(two, self.use, {}) if self.use.latent_axis or "kpe_cache" not in roles else None
            self._set(latent_heads=out is not None and out[0][1] * out[-1][1] < 0)
        # If it has no other form, the mask can be for nothing else.
        if "mask" in roles and "packed_mask" not in self.declared and set(roles.forms) - {"packed", "paged"}:
            self._set(packed_mask=self._sees_mask(packed()))
        return self.use

    def _set(self, **fields: Any) -> None:
        self.use = dataclasses.replace(self.use, **fields)

    def _reads(
        self, trial: ProbeCall, use: OptionUse, given: dict[str, Any], keys: Callable[[int, int], Collection[int]]
    ) -> bool:
        """Whether query i of sequence b reads about `keys(b, i)`, as far as the causal rule leaves it those."""
        out = self.attempt(trial, use, given)
        if out is None:
            return False

        def means(b: int, causal: str) -> list[float]:
            seen = [[key for key in keys(b, i) if key in trial.shown(causal, i)] for i in range(trial.q_len)]
            return [trial.position(b, statistics.fmean(row)) if row else 0.0 for row in seen]

        return any(
            all(_gap(out[(b + 1) * trial.q_heads - 1][::2], means(b, causal)) < _NEAR for b in range(trial.batch))
            for causal in ("none", "top_left", "bottom_right")
        )

    def _find_lists(self, one: ProbeCall) -> None:
        def keys(b: int, i: int) -> list[int]:
            last = min(i + one.kv_len - one.q_len, one.kv_len - 1)  # So that a causal rule hides none.
            return sorted({last * (b + 1) // 4, last * (b + 1) // 5})

        # A function that means something else by the name may gather a whole tensor for each entry.
        short = one._replace(q_len=min(one.q_len, _SHORT), kv_len=_SHORT)
        one = one if self.attempt(short, self.use, {}) is None else short
        # With more query heads than key heads, the two axes differ. Some kernels take only whole tiles of a list.
        several = one._replace(batch=_SEQUENCES)
        trials = (several._replace(q_heads=2 * one.q_heads), several, one)
        for trial, width in itertools.product(trials, sorted({one.kv_len, _LIST_TILE})):
            rows = [[keys(b, i) for i in range(one.q_len)] for b in range(trial.batch)]
            lists = [[row + [-1] * (width - len(row)) for row in sequence] for sequence in rows]
            given = {"indices": self.arrays.make(lists, "int32")}
            for use in _list_readings(self.use, trial):
                if self._reads(trial, use, given, keys):
                    alike = [form for form in self.roles.forms if form not in ("packed", "paged")]
                    forms = (one.form,) if one.packed else tuple(alike)
                    self.use = dataclasses.replace(use, list_forms=forms if forms != self.roles.forms else ())
                    return
        if self.roles.is_ambiguous("indices") and "indices" not in self.declared:
            self._set(mere=(*self.use.mere, self.roles.name("indices")))

    def _sees_chunks(self, trial: ProbeCall) -> bool:
        def in_chunk(shift: int) -> Callable[[int, int], range]:
            return lambda _, i: range((i + shift) // _CHUNK * _CHUNK, ((i + shift) // _CHUNK + 1) * _CHUNK)

        shifts = {0, trial.kv_len - trial.q_len}
        return any(self._reads(trial, self.use, {"chunk": _CHUNK}, in_chunk(shift)) for shift in shifts)

    def _find_sinks(self, trial: ProbeCall) -> None:
        given = {"sinks": self.arrays.make([16.0] * trial.q_heads, "float32")}  # It takes nearly all the weight.
        halves = [dtype for dtype in self.dtypes if dtype != "f32"]  # Only beside these do the first two types differ.
        for dtype, sink_type in itertools.product((*halves[:1], trial.dtype), ("float32", "same", "bfloat16")):
            use = dataclasses.replace(self.use, sink_type=sink_type)
            if (out := self.attempt(trial._replace(dtype=dtype), use, given)) is not None:
                self.use = dataclasses.replace(use, module_sinks="sinks" not in self.roles and abs(out[0][-1]) < 0.5)
                return

    def _takes_slopes_by_sequence(self, trial: ProbeCall) -> bool:
        """It does if it tells the sequences apart. It also does if it follows the strides of [B, H], even to the wrong
        row. A kernel that was written for [H] raises, or reads the first H numbers in memory."""

        def attend(slopes: Any) -> Heads | None:
            return self.attempt(trial, self.use, {"alibi_slopes": slopes})

        heads, row = trial.q_heads, [0.5 * (h % 2) for h in range(trial.q_heads)]
        shared = attend(self.arrays.make(row, "float32"))
        mixed = attend(self.arrays.make([[0.25] * heads] * (trial.batch - 1) + [row], "float32"))
        if shared is None or mixed is None:
            return mixed is not None
        columns = self.arrays.make([[slope] * trial.batch for slope in row], "float32").swapaxes(0, 1)
        return _agree(mixed[-heads:], shared[-heads:]) or _agree(attend(columns), shared)

    def _find_off(self, trial: ProbeCall, role: str) -> None:
        """Off is what gives the same output as a value that is too mild to matter."""
        without = trial._replace(idle=tuple(other for other in trial.idle if other != role))
        idle = self.attempt(without._replace(idle=(*without.idle, role)), self.use, {})
        by_none = dataclasses.replace(self.use, off_by_none=(*self.use.off_by_none, role))
        if idle is None or _agree(self.attempt(without, self.use, {}), idle):
            return
        if role in NUMERIC_OPTIONS and _agree(self.attempt(without, by_none, {}), idle):
            self.use = by_none
        else:
            self._set(always=(*self.use.always, role))

    def _sees_mask(self, trial: ProbeCall | None) -> bool:
        if trial is None:
            return False
        first = [key == 0 for key in range(trial.kv_len)]
        masks = [self.arrays.make([[[first] * trial.q_len]], "bool")]
        masks.append(self.arrays.make([[[[0.0 if shown else -1e4 for shown in first]] * trial.q_len]], "float32"))
        return any(self._reads(trial, self.use, {"mask": mask}, lambda *_: [0]) for mask in masks)
