"""How to read a function where its parameters' names do not tell, and the domain that follows."""

from __future__ import annotations

import dataclasses
from typing import Any

from attnfuzz.declaration import Declaration
from attnfuzz.worker.signature.options import OptionUse, option_clauses, unused_reasons
from attnfuzz.worker.signature.roles import Roles
from attnfuzz.worker.signature.scales import ScaleUse, scale_clauses, unused_codes

Equalities = dict[str, list[str]]  # The fields that a declared domain sets equal to something, and their words.


@dataclasses.dataclass(frozen=True)
class Backward:
    name: str = ""  # Of what has a backward pass that is more than a chain of plain operators.
    is_own: bool = False  # That is not PyTorch's attention.
    no_gradients: str = "the probe found no call to ask for gradients on"  # Why it gives none, if it does not.


@dataclasses.dataclass(frozen=True)
class Conventions:
    layouts: tuple[str, ...] = ("BHSD",)
    causal: tuple[str, ...] = ("none",)  # Every value that a case may have.
    grouped: bool = False
    lse: str = "none"
    example: str = ""  # A case that the kernel accepted.
    notes: tuple[str, ...] = ()
    no_far_pages: str = "the probe could not try them"  # Why it cannot afford them, if it cannot.
    backward: Backward = Backward()
    options: OptionUse = OptionUse()
    scales: ScaleUse = ScaleUse()
    interpreted: bool = False  # By Triton.

    @staticmethod
    def from_json(value: dict[str, Any]) -> Conventions:
        options, scales = OptionUse(**_with_tuples(value["options"])), ScaleUse(**_with_tuples(value["scales"]))
        parts = {"options": options, "scales": scales, "backward": Backward(**value["backward"])}
        return Conventions(**{**_with_tuples(value), **parts})


def _with_tuples(value: dict[str, Any]) -> dict[str, Any]:
    return {name: tuple(item) if isinstance(item, list) else item for name, item in value.items()}


def with_domain_read(declared: Declaration, equal: Equalities) -> Declaration:
    """Takes what the raw domain says of forms, layouts and the like as declared, so that the two cannot disagree."""

    def words(field: str) -> tuple[str, ...]:
        return tuple(word for word in equal.get(field, ()) if word != "none")

    return dataclasses.replace(
        declared,
        forms=declared.forms or words("form"),
        layout=declared.layout or words("layout"),
        dtypes=declared.dtypes or words("dtype"),
        causal=declared.causal or words("causal"),
        masks=declared.masks or words("mask"),
        grouped="yes" in equal["grouped"] if "grouped" in equal else declared.grouped,
    )


def _why_no_far_pages(declared: Declaration, conventions: Conventions) -> str:
    return {True: "", False: "declared strides=False", None: conventions.no_far_pages}[declared.strides]


def _option_clauses(roles: Roles, declared: Declaration, conventions: Conventions) -> list[str]:
    clauses = option_clauses(roles, conventions.options)
    if "module" in roles and "causal" in roles:
        clauses.append("causal=none|q_len>1")  # Hugging Face takes a lone query for the last.
    if "mask" in roles:
        adds = roles.name("mask") in ("attn_bias", "attention_mask")
        masks = declared.masks or (("additive",) if adds else ("bool", "additive"))
        clauses += [f"mask=none,{','.join(masks)}", "mask_broadcast=any"]
        if "none" in conventions.causal and len(conventions.causal) > 1 and not declared.mask_with_causal:
            clauses.append("mask=none|causal=none")
    if "window_size" in roles or "window_left" in roles or "window_right" in roles:
        clauses.append("window=any")
        if "window_size" not in roles:
            clauses += [f"{side}=-1" for side in ("window_left", "window_right") if side not in roles]
    placing = ("window_size", "window_left", "window_right", "chunk", "alibi_slopes")
    if "window_align" not in roles and any(role in roles for role in placing):
        clauses.append(f"window_align={'top_left' if conventions.causal[-1] == 'top_left' else 'bottom_right'}")
    return clauses


def _form_clauses(roles: Roles, declared: Declaration, conventions: Conventions) -> list[str]:
    """What a function cannot be told, it is not given."""
    clauses = []
    if roles.forms != ("dense",):
        if "q_lens" not in roles:
            told = [form for form in ("packed", "paged") if form in roles.forms and "cu_seqlens_q" in roles]
            clauses.append("|".join(["ragged_q=no", *(f"form={form}" for form in told)]))
        if not _tells_key_lengths(roles):
            clauses.append("ragged_kv=no")
    if "paged" in roles.forms and not declared.strides:
        clauses += ["kv_shared=any", "kv_shared=none|form=paged"]  # Shared pages are ordinary.
        clauses += ["page_order!=far"] * bool(_why_no_far_pages(declared, conventions))
    if "sparse" in roles.forms:
        clauses += [f"{size}=128" for size in ("block_q", "block_k") if size not in roles]
    if "BSH" in conventions.layouts and "q_heads" not in roles and "head_dim" not in roles and not declared.layout:
        clauses.append("q_heads=1")
    return clauses


def _storage_clauses(roles: Roles, declared: Declaration, conventions: Conventions) -> list[str]:
    clauses = []
    if declared.strides:
        tensors = ["q", "k", "v", *["mask"] * ("mask" in roles), *["out"] * ("out" in roles)]
        clauses += [f"{tensor}_{kind}=any" for tensor in tensors for kind in ("strides", "offset")]
        clauses += ["kv_shared=any", "mask_expand=any", "shared_buffer=any"]
        if (
            "out" in roles and "BSH" in conventions.layouts
        ):  # Merging the heads of any other would give it a copy to write.
            clauses.append("layout!=BSH|out_strides=contiguous")
    opted = {"own_v_dim": declared.own_v_dim, "empty": declared.zero_sizes, "invalid": declared.invalid}
    return clauses + [f"{field}=any" for field, wanted in opted.items() if wanted]


def domain_text(
    roles: Roles, declared: Declaration, conventions: Conventions, dtypes: tuple[str, ...], equal: Equalities
) -> str:
    """In the opt-in syntax of --only. The declared domain replaces what is said here of the same field."""
    clauses = [
        f"form={','.join(roles.forms)}",
        f"layout={','.join(conventions.layouts)}",
        f"dtype={','.join(dtypes)}",
        f"causal={','.join(conventions.causal)}",
        *["grouped=any"] * conventions.grouped,
        *_option_clauses(roles, declared, conventions),
        *scale_clauses(conventions.scales, equal),
        *_form_clauses(roles, declared, conventions),
        *_storage_clauses(roles, declared, conventions),
    ]
    replaced = tuple(f"{field}=" for field in equal if field != "dtype")
    kept = [clause for clause in clauses if "|" in clause or not clause.startswith(replaced)]
    if not conventions.backward.no_gradients:
        kept.append("backward=any")
    elif "backward" in equal:
        kept.append("backward=no")
    return " ".join([*kept, declared.domain or ""]).strip()


def _tells_key_lengths(roles: Roles) -> bool:
    return any(role in roles for role in ("kv_lens", "cache_seqlens", "cu_seqlens_k"))


def _takes_max_seqlen(roles: Roles) -> bool:
    return "cu_seqlens_q" in roles and ("max_seqlen_q" in roles or "max_seqlen_k" in roles)


def tentative_layouts(roles: Roles, declared: Declaration) -> list[tuple[str, str]]:
    """What models and servers pass, though the function never promised to take it. See kernels/protocol.h."""
    pairs = [("freed_pages=any", "freed_pages=no")]
    if declared.strides is None:
        pairs += [(f"{name}_strides=contiguous,transposed", f"{name}_strides=contiguous") for name in "qkv"]
        pairs += [("shared_buffer=any", "shared_buffer=none"), ("page_order=any", "page_order!=far")]
    if _tells_key_lengths(roles):
        pairs.append(("spare_keys=any", "spare_keys=0"))
    if _takes_max_seqlen(roles):
        pairs.append(("spare_seqlen=any", "spare_seqlen=0"))
    return pairs


def unused_options(roles: Roles, declared: Declaration, conventions: Conventions, equal: Equalities) -> dict[str, str]:
    """Why the kernel never gets each option that it does not."""
    windows = ("window_size", "window_left", "window_right")
    reasons = {
        "mask": "mask" not in roles and "no parameter named attn_mask",
        "causal": conventions.causal == ("none",) and "no parameter named is_causal or causal",
        **unused_reasons(roles, conventions.options),
        **unused_codes(roles, conventions.scales),
        "window": not any(role in roles for role in windows) and "no parameter window_size that takes (left, right)",
        "grouped": not conventions.grouped
        and ("declared so" if declared.grouped is False else "no enable_gqa, and the probe did not see them work"),
        "own_v_dim": not declared.own_v_dim and "needs @attnfuzz.kernel(own_v_dim=True)",
        "strides": not declared.strides and "needs @attnfuzz.kernel(strides=True)",
        "page_order": _why_no_far_pages(declared, conventions),
        "spare_keys": not _tells_key_lengths(roles) and "no parameter named kv_lens or cu_seqlens_k",
        "spare_seqlen": not _takes_max_seqlen(roles) and "no parameters named cu_seqlens_q and max_seqlen_k",
        "empty": not declared.zero_sizes and "needs @attnfuzz.kernel(zero_sizes=True)",
        "invalid": not declared.invalid and "needs @attnfuzz.kernel(invalid=True)",
    }
    return {option: why for option, why in reasons.items() if why and not any(f.endswith(option) for f in equal)}
