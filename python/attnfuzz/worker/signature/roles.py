"""What a function's parameters mean, going by their names, and so which forms it can take."""

from __future__ import annotations

from collections.abc import Collection
from inspect import Parameter
from typing import Any

from attnfuzz.declaration import Declaration, suggestion
from attnfuzz.vocabulary import ALIASES, FORMS
from attnfuzz.worker import StartError

_ROLES = {name: role for role, names in ALIASES.items() for name in (role, *names)}
_LENGTHS = "kv_lens|cache_seqlens"

# The roles that a form needs ("a|b" for either), and those that a function with the form must be able to do without.
_FORM_NEEDS = {
    "dense": ("k v", "k_cache cu_seqlens_q block_table blocks q_lens kv_lens cache_seqlens start_pos"),
    "padded": (f"k v {_LENGTHS}|q_lens", "k_cache cu_seqlens_q block_table blocks start_pos"),
    "decode": (f"k_cache|k {_LENGTHS}|start_pos", "cu_seqlens_q block_table blocks"),
    "cache": (f"k v k_cache v_cache {_LENGTHS}|start_pos", "cu_seqlens_q block_table blocks"),
    "packed": ("k v cu_seqlens_q cu_seqlens_k|kv_lens", "k_cache block_table blocks start_pos"),
    "paged": (f"k_cache|k block_table {_LENGTHS}|cu_seqlens_k", "blocks start_pos"),
    "sparse": ("k v blocks", "k_cache cu_seqlens_q block_table start_pos"),
}


class Roles:
    """The parameters of a function, by role. A keyword given with --param has none."""

    def __init__(self, parameters: list[Parameter], declared: Declaration, params: Collection[str] = ()) -> None:
        self.parameters = [p for p in parameters if p.kind != Parameter.VAR_KEYWORD]
        self._by_role: dict[str, Parameter] = {}
        for position, parameter in enumerate(self.parameters):
            role = _role(position, parameter, declared)
            if role is not None and parameter.name not in params:
                self._by_role.setdefault(role, parameter)
        if "blocks" not in self:  # Then these are tile sizes of the kernel's own.
            self._by_role.pop("block_q", None)
            self._by_role.pop("block_k", None)
        self.of_name = {parameter.name: role for role, parameter in self._by_role.items()}
        self._check_params(params, takes_any=len(self.parameters) < len(parameters))
        self.forms = self._forms(declared)

    def __contains__(self, role: str) -> bool:
        return role in self._by_role

    def name(self, role: str) -> str:
        """The parameter's own name, or "" if there is none."""
        return self._by_role[role].name if role in self else ""

    def default(self, role: str) -> Any:
        """Parameter.empty if there is none."""
        return self._by_role[role].default if role in self else Parameter.empty

    def requires(self, role: str) -> bool:
        return role in self and self.default(role) is Parameter.empty

    def _check_params(self, params: Collection[str], takes_any: bool) -> None:
        names = [parameter.name for parameter in self.parameters]
        for name in params:
            if name not in names and not (takes_any and name.isidentifier()):
                hint = suggestion(name, names) or f"; it has {', '.join(names)}"
                raise StartError(f"--param {name}: the function has no such parameter{hint}")

    def unfilled(self, params: Collection[str]) -> list[str]:
        """The required parameters that nothing gives a value."""
        required = (p.name for p in self.parameters if p.default is Parameter.empty)
        return [name for name in required if name not in self.of_name and name not in params]

    def _lacks(self, form: str) -> list[str]:
        needs = _FORM_NEEDS[form][0].split()
        return [need.replace("|", " or ") for need in needs if not any(role in self for role in need.split("|"))]

    def _suits(self, form: str) -> bool:
        if self._lacks(form) or any(map(self.requires, _FORM_NEEDS[form][1].split())):
            return False
        if "k_cache" in self and form in ("decode", "paged"):
            return not self.requires("k")  # It would append.
        # Without a word of caches, lengths alone mean a padded batch.
        return form != "decode" or "cache_seqlens" in self or "start_pos" in self

    def _forms(self, declared: Declaration) -> tuple[str, ...]:
        for form in declared.forms:
            if self._lacks(form):
                raise StartError(f"the form {form} needs parameters named {', and '.join(self._lacks(form))}")
        return declared.forms or tuple(filter(self._suits, FORMS))


def _role(position: int, parameter: Parameter, declared: Declaration) -> str | None:
    role = _ROLES.get(parameter.name)
    if position < 3 and parameter.kind != Parameter.KEYWORD_ONLY and role not in ("k_cache", "v_cache"):
        return "qkv"[position]
    if parameter.name == "mask" and not declared.masks:  # Alone, this name tells neither the type nor the polarity.
        return None
    if role == "window_size" and isinstance(parameter.default, int):  # Libraries count one number in several ways.
        return None
    return role
