"""What a function's parameters mean, going by their names, and so which forms it can take."""

from __future__ import annotations

from collections.abc import Collection
from inspect import Parameter
from typing import Any

from attnfuzz.declaration import Declaration, suggestion
from attnfuzz.vocabulary import ALIASES, FORMS
from attnfuzz.worker import StartError

_ROLES = {name: role for role, names in ALIASES.items() for name in (role, *names)}
_SPLIT_LATENT = {"q_nope": "q", "ckv_cache": "k"}  # Q and K then come in two parts, of which K's first is V.
_HUGGING_FACE = {"module": "module", "attention_mask": "mask", "scaling": "scale", "dropout": "dropout_p"}
_BESIDE_PAGES = {"seq_lens": "kv_lens", "query_start_loc": "cu_seqlens_q"}  # vLLM's. Elsewhere they may mean more.
_AMBIGUOUS = ("chunk", "chunk_size", "indices")  # As likely a tile's size, or a list of pages.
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

    def __init__(
        self,
        parameters: list[Parameter],
        declared: Declaration,
        params: Collection[str] = (),
        mere: Collection[str] = (),
    ) -> None:
        """Nor have the ambiguous names in `mere`, which the probe has found to mean something else."""
        self.parameters = [p for p in parameters if p.kind != Parameter.VAR_KEYWORD]
        self._by_role: dict[str, Parameter] = {}
        for parameter, role in zip(self.parameters, _roles(self.parameters, declared)):
            if role is not None and parameter.name not in params and parameter.name not in mere:
                self._by_role.setdefault(role, parameter)
        has_values = "v" in self or "v_cache" in self
        self.is_latent = not has_values and ("head_dim_v" in self or "kpe_cache" in self)  # V lies inside K.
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

    def is_ambiguous(self, role: str) -> bool:
        return self.name(role) in _AMBIGUOUS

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
        needs = [need for need in _FORM_NEEDS[form][0].split() if not (self.is_latent and need in ("v", "v_cache"))]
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


def role_by_name(name: str) -> str | None:
    return None if name in _AMBIGUOUS else _ROLES.get(name)


def _roles(parameters: list[Parameter], declared: Declaration) -> list[str | None]:
    """The first three are q, k and v whatever their names, unless the names show another convention."""
    names = [parameter.name for parameter in parameters]
    named = [_named_role(parameter, declared) for parameter in parameters]
    if set(_SPLIT_LATENT) <= set(names):
        return [_SPLIT_LATENT.get(name, role) for name, role in zip(names, named)]
    named = [None if role in (*_SPLIT_LATENT, "q_pe", "kpe_cache") else role for role in named]
    if "block_table" in named:
        named = [_BESIDE_PAGES.get(name, role) for name, role in zip(names, named)]
    leading = ["q", "k", "v"]
    if names[:1] == ["module"] and len(names) > len(leading):
        leading.insert(0, "module")
        named = [_HUGGING_FACE.get(name, role) for name, role in zip(names, named)]
    elif "head_dim_v" in named and named[2:3] not in ([None], ["v"], ["v_cache"]):
        leading.pop()
    for position, (role, parameter) in enumerate(zip(leading, parameters)):
        if parameter.kind != Parameter.KEYWORD_ONLY and named[position] not in ("k_cache", "v_cache"):
            named[position] = role
    return named


def _named_role(parameter: Parameter, declared: Declaration) -> str | None:
    role = _ROLES.get(parameter.name)
    if parameter.name == "mask" and not declared.masks:  # Alone, this name tells neither the type nor the polarity.
        return None
    if role == "window_size" and isinstance(parameter.default, int):  # Libraries count one number in several ways.
        return None
    return role
