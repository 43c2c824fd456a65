"""Finds out, by a few calls, what a function's signature and declaration leave open.

It picks the nearest reading and never judges: a kernel that is wrong here is fuzzed all the same. Types and shapes that
the kernel declines stay in its domain too, since only the search can tell a limit from a fault.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import Any, Callable, NamedTuple

from attnfuzz.declaration import Declaration
from attnfuzz.vocabulary import LAYOUTS
from attnfuzz.worker import StartError
from attnfuzz.worker.probing import far_pages
from attnfuzz.worker.probing.backward import find_backward
from attnfuzz.worker.probing.calls import Heads, ProbeCall, distance
from attnfuzz.worker.probing.encodings import EncodingProbe, Seen, note_on, readings
from attnfuzz.worker.probing.options import OptionProbe, first_readings, has_questions, is_on_by_default
from attnfuzz.worker.serving import interpreter
from attnfuzz.worker.serving.arrays import Arrays
from attnfuzz.worker.serving.caller import Caller
from attnfuzz.worker.serving.failures import BadResult, is_out_of_memory, loses_device, one_line
from attnfuzz.worker.serving.poison import Poisoner
from attnfuzz.worker.signature.conventions import Backward, Conventions, Equalities
from attnfuzz.worker.signature.options import FIELDS, OptionUse
from attnfuzz.worker.signature.roles import Roles
from attnfuzz.worker.signature.scales import Codes, ScaleUse, possible_codes

# (heads, q_len, kv_len, head_dim), the most widely accepted first. Heads differ from lengths, so that axes show.
_SHAPES = (
    (2, 128, 128, 64),
    (2, 128, 128, 128),
    (2, 128, 128, 32),
    (2, 128, 128, 16),
    (2, 16, 16, 8),
    (2, 1, 128, 64),
    (2, 1, 128, 128),
    (8, 256, 256, 64),
    (1, 128, 128, 64),
    (2, 128, 128, 256),
    (2, 1024, 1024, 64),
    (32, 128, 128, 128),
)
# Likewise for a V inside K, over one key head, and with the channels of V last.
_LATENT_SHAPES = (
    (2, 128, 128, 96, 64),
    (2, 1, 128, 96, 64),
    (16, 2, 128, 576, 512),
    (16, 1, 128, 576, 512),
    (128, 1, 128, 576, 512),
)
_FORMS_BY_CLARITY = ("dense", "padded", "packed", "cache", "paged", "sparse", "decode")
_TRAINING_FORMS = ("dense", "padded", "packed", "sparse")
_FLASH_ATTN_NAMES = ("softmax_scale", "window_size", "cache_seqlens", "cu_seqlens_q", "start_pos")
# Rows of K that it makes in all, to find codes that a function takes. Then it tries only the likeliest on each call.
_MOST_CODED_ROWS = 1_000_000
_EXACT = 0.003  # As a distance. Rounding to bf16 stays far below it.
_CLEARLY_NEARER = 0.01
_ALIKE = 0.5  # A wrong layout gives about 1.


class NoCallWorks(Exception):
    """The text shows the first call tried and what it raised."""


class DeviceLost(Exception):
    """A call left the device unusable, so the worker must end as if it had crashed."""


class _Outcome(NamedTuple):
    trial: ProbeCall
    out: Heads | None  # None if it was malformed.
    lse: str
    scales: ScaleUse  # How it was given any.
    appended: float = math.nan  # As in Seen.

    def distance(self, causal: str) -> float:
        return 2.0 if self.out is None else distance(self.out, self.trial.expected(causal))

    def nearest(self) -> float:
        """To attention in this layout, causal or not."""
        return min(self.distance("none"), self.distance("top_left"))


@dataclasses.dataclass
class Probe:
    function: Callable[..., Any]
    roles: Roles
    declared: Declaration
    arrays: Arrays
    dtypes: tuple[str, ...]
    params: dict[str, Any]
    promised: Equalities
    backward: bool | None  # What --backward or --no-backward says.
    announce: Callable[[Conventions], None]  # Told, before each call, what to assume if the call never returns.

    def __post_init__(self) -> None:
        roles, declared = self.roles, self.declared
        self._forms = sorted(roles.forms, key=_FORMS_BY_CLARITY.index)
        self._like_flash_attn = any(name in roles.of_name for name in _FLASH_ATTN_NAMES)
        # PyTorch defines is_causal. Beside start_pos, where the queries start, that puts them at the last keys.
        named = ("bottom_right" if "start_pos" in roles else "top_left",) if roles.name("causal") == "is_causal" else ()
        self._alignments = declared.causal or named
        self._claims_grouping = "enable_gqa" in roles or "kv_heads" in roles or "module" in roles or roles.is_latent
        # Until the probe knows how to switch these off, they get values that are too mild to matter.
        mild = (role for role in FIELDS if is_on_by_default(roles, role))
        self._idle = tuple(role for role in mild if roles.requires(role) or not roles.is_ambiguous(role))
        unsure = [role for role, field in FIELDS.items() if roles.is_ambiguous(role) and field not in self.promised]
        unsure = [role for role in unsure if not roles.requires(role)]  # These keep their defaults at first.
        self._failure, self._coded_rows = "", 0
        self._possible = possible_codes(roles, self.promised, self.arrays.dtypes)
        # What its calls have, unless the probe is still finding that out.
        self._codes = Codes() if "same" in self.promised.get("kv_dtype", ["same"]) else self._possible[0]
        causal = declared.causal or ("none",)
        if "causal" in roles:
            causal = self._causal(self._alignments or self._usual_alignment())
        self.conventions = Conventions(
            layouts=declared.layout or self._layouts()[:1],
            causal=causal,
            grouped=self._claims_grouping if declared.grouped is None else declared.grouped,
            lse=declared.lse or ("BHS" if "lse" in roles else "none"),
            options=OptionUse(mere=tuple(map(roles.name, unsure))),
        )

    def _causal(self, alignments: tuple[str, ...]) -> tuple[str, ...]:
        return ("none", *alignments) if "causal" in self.roles else alignments

    def _usual_alignment(self) -> tuple[str, ...]:
        return ("bottom_right",) if self._like_flash_attn or self._forms[0] in ("decode", "cache") else ("top_left",)

    def _layouts(self) -> tuple[str, ...]:
        """The likeliest first."""
        if self.declared.layout or {"packed", "paged"}.issuperset(self.roles.forms):
            return self.declared.layout[:1] or ("BSHD",)
        if "module" in self.roles:
            return ("BHSD",)
        first = "BSH" if "q_heads" in self.roles else "BSHD" if self._like_flash_attn else "BHSD"
        layouts = [layout for layout in LAYOUTS if layout != "BSH" or not self.roles.is_latent]
        return tuple(sorted(layouts, key=lambda layout: layout != first))

    def run(self, is_users: bool) -> Conventions:
        """An adapter has declared all but whether it can afford far pages."""
        self._possible *= is_users
        no_gradients = self._why_no_gradients(is_users)
        if self.declared.backward:  # That stands unless a call shows otherwise.
            self.conventions = dataclasses.replace(self.conventions, backward=Backward(no_gradients=""))
        self.conventions = self._read(is_users and not no_gradients, is_users and has_questions(self.roles))
        if no_gradients or not is_users:
            self.conventions = dataclasses.replace(self.conventions, backward=Backward(no_gradients=no_gradients))
        return self._with_far_pages() if "paged" in self._forms and self.declared.strides is None else self.conventions

    def _why_no_gradients(self, is_users: bool) -> str:
        """As far as that is known without a call."""
        if self.declared.backward is False or not (is_users or self.declared.backward):
            return "declared backward=False" if is_users else "the adapter has none on this device"
        if self.roles.is_latent or not set(_TRAINING_FORMS) & set(self._forms):
            return "it takes only caches, pages or a V inside K"
        if self.declared.arrays != "torch" and "dout" not in self.roles:
            return "NumPy has no autograd, and no parameter is named dout"
        return ""

    def _accepted_in(self, *forms: str) -> ProbeCall | None:
        trials = (
            call._replace(layout=self.conventions.layouts[0]) for call in self._candidates() if call.form in forms
        )
        return next((trial for trial in trials if self._try(trial, self.conventions) is not None), None)

    def _with_far_pages(self) -> Conventions:
        if (trial := self._accepted_in("paged")) is None:
            return self.conventions
        caller = Caller(self.function, self.roles, self.conventions, self.arrays)

        def objection(call: ProbeCall) -> str:
            try:
                return far_pages.objection(
                    self.arrays, call, lambda t: caller.prepare(t, call.options(), self.params).run()
                )
            except Exception as error:
                return f"on a large pool it raised {one_line(error)}"

        # It may convert a whole pool of codes, and yet leave one of floats alone.
        coded = [trial._replace(codes=Codes(*words.split())) for words in self.conventions.scales.taken[:1]]
        calls = [trial, *(call for call in coded if call.fills_blocks and self._try(call, self.conventions))]
        return dataclasses.replace(self.conventions, no_far_pages=next(filter(None, map(objection, calls)), ""))

    def _read(self, seeks_backward: bool, seeks_options: bool) -> Conventions:
        declared = self.declared
        open_causal = "causal" in self.roles and not self._alignments
        open_grouped = declared.grouped is None and not self._claims_grouping
        is_settled = len(self._layouts()) == 1 and declared.lse and not open_causal and not open_grouped
        needs_call = not is_settled or seeks_backward or seeks_options or self._possible
        base = self._first_accepted() if needs_call else None
        if base is not None and self._possible:
            base = self._find_encodings(base)
        if seeks_options:
            base = self._find_options(base)
        if is_settled:
            return self._with_backward(base.trial) if base is not None and seeks_backward else self.conventions
        if base is None:
            if declared.domain is None:
                raise NoCallWorks(self._failure)
            self._learn(f"the probe found no call that works, so its conventions are guesses: {self._failure}")
            return self.conventions
        self._learn_from(base)
        if self.conventions.causal == ("none",) and base.distance("top_left") < _EXACT < base.distance("none"):
            self._learn("always causal", causal=self._usual_alignment())
            open_causal = True
        if open_causal:
            self._find_alignment(base.trial)
        elif "causal" in self.roles and not declared.causal:
            self._learn(f"causal {self._alignments[0]}, as the name is_causal says")
        if open_grouped:
            self._find_grouping(base)
        causal = base.trial.causal if base.trial.causal in self.conventions.causal else self.conventions.causal[-1]
        self.conventions = dataclasses.replace(self.conventions, example=base.trial._replace(causal=causal).case_line())
        return self._with_backward(base.trial) if seeks_backward else self.conventions

    def _find_options(self, base: _Outcome | None) -> _Outcome | None:
        """Returns the same call under what it has found."""
        roles = self.roles
        if base is None:
            return None

        def attempt(trial: ProbeCall, use: OptionUse, given: dict[str, Any]) -> Heads | None:
            outcome = self._try(trial, if_lost, use, given)
            return outcome and outcome.out

        use = self.conventions.options
        if_lost = dataclasses.replace(self.conventions, layouts=self.declared.layout or (base.trial.layout,))
        probe = OptionProbe(roles, self.arrays, self.dtypes, self.promised, attempt, dataclasses.replace(use, mere=()))
        self._use(use := probe.run(base.trial, lambda: self._accepted_in("packed", "paged")))
        self._idle = use.always
        for role in use.always:
            self._learn(f"always gets {roles.name(role)}, since nothing switches that off")
        if "indices" in roles and roles.name("indices") not in use.mere:
            slots = ", counting the slots of all sequences" * use.list_slots
            self._learn(f"takes {roles.name('indices')} as [{', '.join(use.list_axes)}]{slots}")
        return self._try(base.trial._replace(idle=self._idle), self.conventions) or base

    def _find_encodings(self, base: _Outcome) -> _Outcome:
        """Returns the same call, with codes that it takes if it takes nothing else."""

        def attempt(trial: ProbeCall, scales: ScaleUse) -> Seen | None:
            outcome = self._try(trial, if_lost, scales=scales)
            return Seen(outcome.out, outcome.appended) if outcome is not None and outcome.out is not None else None

        layouts, self._codes = self.declared.layout or (base.trial.layout,), base.trial.codes
        if_lost = self.conventions = dataclasses.replace(self.conventions, layouts=layouts, scales=base.scales)
        # Only an append shows which types it writes.
        appending = [self._accepted_in("cache")] if "cache" in self._forms and base.trial.form != "cache" else []
        others = (self._accepted_in(form) for form in self._forms if form not in (base.trial.form, "cache"))
        bases = filter(None, itertools.chain(appending, [base.trial], others))
        use = EncodingProbe(self.roles, self.dtypes, self._possible, attempt).run(bases, self.conventions.scales)
        if not use.taken and base.trial.codes:
            use = dataclasses.replace(use, taken=(" ".join(base.trial.codes),), plain=False)
        self.conventions = dataclasses.replace(self.conventions, scales=use)
        if not use.taken:
            return base
        self._learn(note_on(use))
        if not base.trial.codes:
            return base
        self._codes = Codes(*use.taken[0].split())
        dtype = use.fp8_outputs[0] if self._codes.per("q") and use.fp8_outputs else base.trial.dtype
        return self._try(base.trial._replace(codes=self._codes, dtype=dtype), self.conventions) or base

    def _use(self, use: OptionUse) -> None:
        self.conventions = dataclasses.replace(self.conventions, options=use)

    def _with_backward(self, accepted: ProbeCall) -> Conventions:
        """Calls it again, and asks for gradients."""
        found = Backward()

        def announce(if_lost: Backward) -> None:
            nonlocal found
            found = if_lost
            self.announce(dataclasses.replace(self.conventions, backward=if_lost))

        def is_wanted(backward: Backward) -> bool:
            return bool(backward.is_own or self.declared.backward) if self.backward is None else self.backward

        trial = accepted if accepted.form in _TRAINING_FORMS else self._accepted_in(*_TRAINING_FORMS)
        if trial is None or trial.codes:
            return self.conventions
        t = trial.tensors(self.arrays)
        t["dout"] = self.arrays.library.ones_like(t["out"])
        t.update(
            {f"d{name}": self.arrays.library.empty_like(t[name]) for name in ("q", "k", "v", "sinks") if name in t}
        )
        call = Caller(self.function, self.roles, self.conventions, self.arrays).prepare(t, trial.options(), self.params)
        try:
            found = find_backward(call, None if "dout" in self.roles else self.arrays.library, is_wanted, announce)
        except Exception as error:
            if loses_device(error):
                raise DeviceLost(one_line(error)) from error
            found = dataclasses.replace(found, no_gradients=f"asking for gradients raised {one_line(error)}")
        return dataclasses.replace(self.conventions, backward=found)

    def _learn(self, note: str, **fields: Any) -> None:
        self.conventions = dataclasses.replace(self.conventions, notes=(*self.conventions.notes, note), **fields)

    def _learn_from(self, base: _Outcome) -> None:
        trial = base.trial
        sizes = f"{trial.q_heads} heads, q_len {trial.q_len}, kv_len {trial.kv_len}, head_dim {trial.head_dim}"
        self._learn(f"accepts {trial.dtype}, {sizes}", example=trial.case_line())
        if not trial.packed and not self.declared.layout:
            self._learn(f"layout {trial.layout}", layouts=(trial.layout,))
        returns_weights = "module" in self.roles
        if self.conventions.lse == "none" and not self.declared.lse and base.lse != "none" and not returns_weights:
            self._learn(f"returns LSE as {base.lse}", lse=base.lse)

    def _try(
        self,
        trial: ProbeCall,
        if_lost: Conventions,
        use: OptionUse | None = None,
        given: dict[str, Any] | None = None,
        scales: ScaleUse | None = None,
    ) -> _Outcome | None:
        """None if the function raised. `given` has tensors and numeric options, in place of the trial's own."""
        self.announce(if_lost)
        interpreter.mend()
        use, scales = use or self.conventions.options, scales or self.conventions.scales
        conventions = dataclasses.replace(self.conventions, lse=self.declared.lse or "BHS", options=use, scales=scales)
        t, options = trial.tensors(self.arrays), trial.options()
        for name, value in (given or {}).items():
            (options if name in options else t)[name] = value
        call = Caller(self.function, self.roles, conventions, self.arrays).prepare(t, options, self.params)
        poisoner = Poisoner(self.arrays)  # Leftovers in an unwritten row could pass for another layout's answer.
        poisoner.begin(t["out"])
        try:
            call.run()
            call.store_out()
        except BadResult:
            return _Outcome(trial, None, "none", scales)
        except Exception as error:
            if is_out_of_memory(error) and not self.arrays.on_host:  # That is no sign of what the function takes.
                raise StartError(f"the device has no room for a small call: {one_line(error)}") from error
            if loses_device(error):
                raise DeviceLost(one_line(error)) from error
            self._failure = self._failure or f"{trial.case_line()} raised {one_line(error)}"
            return None
        finally:
            poisoner.end()
        other = Caller(self.function, self.roles, dataclasses.replace(conventions, lse="BSH"), self.arrays)
        swapped = other.prepare(t, options, self.params)
        swapped.lse = call.lse
        lse = "BHS" if call.lse_fits() else "BSH" if swapped.lse_fits() else "none"
        appended = self.arrays.floats(t["v_cache"][0, 0, -1, :1])[0] if trial.form == "cache" else math.nan
        return _Outcome(trial, trial.observed(self.arrays, t["out"]), lse, scales, appended)

    def _candidates(self) -> Iterator[ProbeCall]:
        """Without a layout."""
        latent = self.roles.is_latent
        sizes = (64, 16) if latent else (256, 16)
        pages = [(form, size) for form in self._forms for size in (sizes if form == "paged" else (256,))]
        shapes = _LATENT_SHAPES if latent else [(*shape, 0) for shape in _SHAPES]
        for shape, (form, page_size), causal, dtype in itertools.product(
            shapes, pages, self.conventions.causal[:2], self.dtypes
        ):
            heads, q_len, kv_len, head_dim, v_dim = shape
            q_len = 1 if form == "decode" else q_len
            trial = ProbeCall(
                form, "", dtype, heads, 1 if latent else heads, q_len, kv_len, head_dim, causal, page_size
            )
            if (trial := trial._replace(latent=v_dim, idle=self._idle, codes=self._codes)).fills_blocks:
                yield trial

    def _try_each_reading(self, trial: ProbeCall, if_lost: Conventions) -> _Outcome | None:
        """Keeps the first reading of the required options under which it returns something."""
        outcome = None
        for use in first_readings(self.roles, self.conventions.options, trial):
            outcome = self._try(trial, if_lost, use) or outcome
            if outcome is not None and outcome.out is not None:
                self._use(use)
                break
        return outcome

    def _try_each_encoding(self, trial: ProbeCall, if_lost: Conventions) -> _Outcome | None:
        """For a function that takes nothing but codes. Stops at the first way to pass them that gives a likeness."""
        found: _Outcome | None = None
        ways = [(codes, scales) for codes in self._possible for scales in readings(self.roles, ScaleUse(), codes)]
        for codes, scales in ways if self._coded_rows < _MOST_CODED_ROWS else ways[:1]:
            self.conventions = dataclasses.replace(self.conventions, scales=scales)
            # With an fp8 Q, it may return a type of its own choice.
            for dtype in dict.fromkeys((trial.dtype, *self.dtypes)) if codes.per("q") else (trial.dtype,):
                coded = trial._replace(codes=codes, dtype=dtype)
                self._coded_rows += trial.kv_heads * trial.kv_len
                if (outcome := self._try_each_reading(coded, if_lost) if coded.fills_blocks else None) is None:
                    break
                if outcome.nearest() < _ALIKE:
                    return outcome
                if found is None or outcome.nearest() < found.nearest():
                    found = outcome
        return found

    def _first_accepted(self) -> _Outcome | None:
        """Tries each layout until it is accepted once, and stops at the first shape that gives a likeness."""
        tells_heads = "q_heads" in self.roles or "head_dim" in self.roles or bool(self.declared.layout)
        untried = list(self._layouts())
        best: _Outcome | None = None
        for candidate in self._candidates():
            for layout in tuple(untried):
                trial = candidate._replace(layout=layout)
                if layout == "BSH" and not tells_heads:
                    if best is not None:
                        continue  # One head without an axis fits any function that broadcasts: a last resort.
                    trial = trial._replace(q_heads=1, kv_heads=1)
                likeliest = best.trial if best is not None and best.nearest() < _ALIKE else trial
                layouts = self.declared.layout or (likeliest.layout,)
                if_lost = dataclasses.replace(self.conventions, layouts=layouts, example=likeliest.case_line())
                outcome = None if trial.codes and self._possible else self._try_each_reading(trial, if_lost)
                if outcome is None and self._possible and (best is None or best.trial.codes):
                    outcome = self._try_each_encoding(trial, if_lost)
                if outcome is None:
                    continue
                untried.remove(layout)
                if best is None or outcome.nearest() < best.nearest() - _CLEARLY_NEARER:
                    best = outcome
                if best.nearest() < _EXACT:
                    break
            if best is not None and best.nearest() < _ALIKE:
                break
        return best

    def _find_alignment(self, base: ProbeCall) -> None:
        usual = self._usual_alignment()[0]
        short, long = base.kv_len, 2 * base.kv_len
        lengths = [(short, long), (long, short)] if base.q_len == base.kv_len else [(base.q_len, base.kv_len)]
        for q_len, kv_len in lengths[: 1 if base.form == "cache" else 2]:
            trial = base._replace(q_len=q_len, kv_len=kv_len, causal=usual)
            outcome = self._try(trial, dataclasses.replace(self.conventions, example=trial.case_line()))
            if outcome is not None:
                nearest = min(usual, "top_left", "bottom_right", key=outcome.distance)
                return self._learn(f"causal {nearest}", causal=self._causal((nearest,)))
        self._learn(f"causal {usual}, a guess: it declined q_len != kv_len")

    def _find_grouping(self, base: _Outcome) -> None:
        """They work if each head gives what some head gave ungrouped. Whether it is the right one is for the search."""
        trial = base.trial._replace(q_heads=2 * base.trial.q_heads)
        if trial.layout == "BSH" and "q_heads" not in self.roles:
            return
        lost = "crashed or hung on grouped heads; declare grouped=True if it should take them"
        outcome = self._try(trial, dataclasses.replace(self.conventions, notes=(*self.conventions.notes, lost)))
        if outcome is None or outcome.out is None or base.out is None:
            return
        if all(any(distance([head], [known]) < _CLEARLY_NEARER for known in base.out) for head in outcome.out):
            self._learn("takes grouped heads", grouped=True)
        else:
            self._learn("returns something else for grouped heads; declare grouped=True if it should take them")
