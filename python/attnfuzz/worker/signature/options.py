"""How a function takes the options of serving kernels, and the clauses of its domain that follow."""

from __future__ import annotations

import dataclasses

from attnfuzz.vocabulary import ALIASES, NUMERIC_OPTIONS
from attnfuzz.worker.signature.roles import Roles

# The field of a case for each role that an option's parameter may have.
FIELDS = {"softcap": "softcap", "chunk": "chunk", "alibi_slopes": "alibi", "sinks": "sinks", "indices": "indices"}
_PACKED = ("packed", "paged")


@dataclasses.dataclass(frozen=True)
class OptionUse:
    """What the names leave open. The defaults are the ways of the C ABI."""

    mere: tuple[str, ...] = ()  # Parameters with an ambiguous name that are no option.
    off_by_none: tuple[str, ...] = ()  # Numeric options that None switches off, and 0 does not.
    always: tuple[str, ...] = ()  # Options that nothing switches off.
    sink_type: str = "float32"  # "same" is that of q.
    module_sinks: bool = False  # It reads module.sinks, as Hugging Face's gpt-oss does.
    slopes_by_sequence: bool = True
    packed_mask: bool = True
    list_axes: str = "BSK"  # Of `indices`. H is the query heads, G the key heads and T the packed queries.
    list_slots: bool = False  # Its keys count through all the rows of K, or all the slots of the pages.
    list_forms: tuple[str, ...] = ()  # If it takes them so in these forms only.
    latent_axis: bool = False  # ckv_cache and kpe_cache have an axis of heads.
    latent_heads: bool = True  # With V inside K, it takes more than one key head.


def takes(roles: Roles, use: OptionUse, role: str) -> bool:
    return role in roles or (role == "sinks" and use.module_sinks)


def option_clauses(roles: Roles, use: OptionUse) -> list[str]:
    clauses = [f"{name}=any" for name in NUMERIC_OPTIONS if name in roles and name not in FIELDS]
    for role, field in FIELDS.items():
        if takes(roles, use, role):
            clauses.append(f"{field}=any")
        if role in use.always:
            clauses.append(f"{field}>0" if role in NUMERIC_OPTIONS else f"{field}!=none")
    clauses += ["alibi!=per_sequence"] * ("alibi_slopes" in roles and not use.slopes_by_sequence)
    clauses += ["sinks!=precise"] * (use.sink_type != "float32")
    clauses += ["packed_mask=any"] * ("mask" in roles and use.packed_mask and bool({*_PACKED} & {*roles.forms}))
    clauses += [f"indices=none|form={','.join(use.list_forms)}"] * bool(use.list_forms)
    clauses += ["indices=none|page_order!=far"] * use.list_slots  # A slot may pass 32 bits.
    if roles.is_latent:
        clauses += ["v_in_k=yes", "own_v_dim=any"] + ["kv_heads=1"] * (not use.latent_heads)
        clauses += ["own_v_dim=yes"] * ("kpe_cache" in roles)
    return clauses


def unused_reasons(roles: Roles, use: OptionUse) -> dict[str, str]:
    """Why it never gets each option that it does not, or some value of it."""
    reasons = {}
    for role, field in {"scale": "scale", **FIELDS}.items():
        names = [role, *ALIASES[role]]
        if mere := [name for name in use.mere if name in names]:
            reasons[field] = f"the probe did not see {mere[0]} act as that option; declare {field}=any if it should"
        elif not takes(roles, use, role):
            reasons[field] = f"no parameter named {' or '.join(names)}"
    if "alibi_slopes" in roles and not use.slopes_by_sequence:
        reasons["alibi"] = "the probe did not see slopes of shape [B, H] work; declare alibi=any if they should"
    if use.sink_type != "float32":
        reasons["sinks"] = "it takes no sinks in f32"
    if "mask" not in roles:
        reasons["packed_mask"] = "no parameter named attn_mask"
    elif not use.packed_mask:
        reasons["packed_mask"] = "the probe did not see the mask act there; declare packed_mask=any if it should"
    if not roles.is_latent:
        reasons["v_in_k"] = "it has a V of its own"
    return reasons
