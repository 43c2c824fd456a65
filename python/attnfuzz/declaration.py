"""What a kernel says about itself, beyond the names of its parameters."""

from __future__ import annotations

import dataclasses
import difflib
import functools
import re
from collections.abc import Iterable, Mapping
from typing import Any, Callable, TypeVar, overload

from attnfuzz.vocabulary import ALIGNMENTS, ALLOWANCES, DTYPE_SPELLINGS, FORMS, INVARIANTS, LAYOUTS, WORDS

Function = TypeVar("Function", bound=Callable[..., Any])

_LISTS = {
    "forms": FORMS,
    "layout": LAYOUTS,
    "dtypes": WORDS["dtype"],
    "causal": ALIGNMENTS[1:],
    "masks": WORDS["mask"][1:],
    "allow": ALLOWANCES,
    "invariant": (*INVARIANTS, "all"),
    "devices": None,
    "libraries": None,
    "notes": None,
}
_CHOICES = {
    "arrays": ("torch", "numpy"),
    "lse": ("none", "BHS", "BSH"),
    **dict.fromkeys(("empty_rows", "padded_rows"), ("zero", "nan", "any")),
}
_ATTRIBUTE = "__attnfuzz__"


class Refused(Exception):
    """Raise this to decline a call. Unlike other exceptions, it is no finding inside a declared domain."""


@dataclasses.dataclass(frozen=True)
class Declaration:
    """The keywords of `kernel`. What is left None or empty comes from the parameters' names and from the probe."""

    forms: tuple[str, ...] = ()
    layout: tuple[str, ...] = ()
    dtypes: tuple[str, ...] = ()
    causal: tuple[str, ...] = ()  # The alignments that causal attention may have.
    masks: tuple[str, ...] = ()
    mask_with_causal: bool = False
    grouped: bool | None = None
    own_v_dim: bool = False
    strides: bool | None = None  # Also storage offsets, and axes shared by stride 0. None: the views that models pass.
    zero_sizes: bool = False
    invalid: bool = False  # It promises to raise on an invalid call.
    arrays: str = "torch"
    allow: tuple[str, ...] = ()
    invariant: tuple[str, ...] = ()  # What the bits of its outputs do not depend on.
    empty_rows: str = "zero"
    padded_rows: str = "any"
    lse: str | None = None  # The order of its axes, or "none". True stands for "BHS".
    backward: bool | None = None  # Whether it gives gradients. None: if the probe finds a backward pass of its own.
    compiles: bool = False
    devices: tuple[str, ...] = ()  # The kinds of device that it runs on, such as "cuda".
    libraries: tuple[str, ...] = ()  # Modules whose versions are logged. An adapter's version is the first one's.
    notes: tuple[str, ...] = ()
    domain: str | None = None  # In the syntax of --only. With one, an exception is a finding.


def suggestion(word: str, known: Iterable[str]) -> str:
    """The tail of a message about a misspelt word."""
    close = difflib.get_close_matches(word, list(known), n=1)
    return f"; did you mean '{close[0]}'?" if close else ""


def _word(keyword: str, value: object, known: tuple[str, ...]) -> str:
    text = str(value).removeprefix("torch.").lower()
    for word in known:
        if text in (word.lower(), *DTYPE_SPELLINGS.get(word, ())):
            return word
    raise ValueError(f"attnfuzz.kernel: {keyword} takes {', '.join(known)}, not {value!r}{suggestion(text, known)}")


def _normalized(keyword: str, value: Any) -> object:
    if keyword in _LISTS:
        if isinstance(value, str):
            value = [value] if keyword == "notes" else re.findall(r"[^,\s]+", value)
        known = _LISTS[keyword]
        items = value if isinstance(value, Iterable) else [value]
        return tuple(_word(keyword, item, known) if known else str(item) for item in items)
    if keyword == "lse" and isinstance(value, bool):
        return "BHS" if value else "none"
    if keyword in _CHOICES:
        return _word(keyword, value, _CHOICES[keyword])
    kind = str if keyword == "domain" else bool
    if not isinstance(value, kind):
        raise TypeError(f"attnfuzz.kernel: {keyword} takes a {kind.__name__}, not {value!r}")
    return value


def _resolved(keywords: Mapping[str, Any], device: str) -> Declaration:
    values = {name: value(device) if callable(value) else value for name, value in keywords.items()}
    fields: dict[str, Any] = {name: _normalized(name, value) for name, value in values.items() if value is not None}
    return Declaration(**fields)


@overload
def kernel(function: Function, /, **keywords: Any) -> Function: ...
@overload
def kernel(**keywords: Any) -> Callable[[Function], Function]: ...
def kernel(function: Any = None, /, **keywords: Any) -> Any:
    """Declares what a kernel accepts, and leaves it callable as before. The keywords are Declaration's fields.

    A list may be one string with commas. Any value may be a function of the kind of device ("cpu", "cuda", ...).
    """
    known = [field.name for field in dataclasses.fields(Declaration)]
    for name in keywords:
        if name not in known:
            raise TypeError(f"attnfuzz.kernel has no keyword '{name}'{suggestion(name, known)}")
    _resolved({name: value for name, value in keywords.items() if not callable(value)}, "cpu")  # Fail on this line.

    def declare(target: Any) -> Any:
        try:
            setattr(target, _ATTRIBUTE, keywords)
        except AttributeError:  # A built-in or a bound method, such as Function.apply.
            return declare(functools.partial(target))
        return target

    return declare if function is None else declare(function)


def declaration_of(layers: Iterable[object], device: str) -> Declaration:
    """The first declaration among a callable and those that it wraps, for this kind of device."""
    return _resolved(next((getattr(layer, _ATTRIBUTE) for layer in layers if hasattr(layer, _ATTRIBUTE)), {}), device)
