"""What a kernel may offer beyond plain attention: which of it a case has, and which a kernel declares."""

from __future__ import annotations

from typing import Any, NamedTuple

Case = dict[str, Any]


class Feature(NamedTuple):
    column: str  # Of the table. All encodings share one.
    field: str  # Of a case.
    word: str = ""  # The field's value, where each value is a feature of its own.

    @property
    def name(self) -> str:
        return f"{self.field}={self.word}" if self.word else self.column

    def is_in(self, case: Case) -> bool:
        """Neither our cases nor the database's lines name an option that is off."""
        return self.field in case and self.word in ("", case[self.field])


GRADIENTS = Feature("gradients", "backward")
KV_ENCODINGS = ("e4m3", "e5m2", "i8", "q8_0", "q4_0", "nvfp4", "mxfp4")
Q_ENCODINGS = ("e4m3", "e5m2")
FEATURES = (
    Feature("softcap", "softcap"),
    Feature("ALiBi", "alibi"),
    Feature("sinks", "sinks"),
    Feature("chunk", "chunk"),
    Feature("top-k", "indices"),
    Feature("latent", "v_in_k"),
    *(Feature("quantized", "kv_dtype", word) for word in KV_ENCODINGS),
    *(Feature("quantized", "q_dtype", word) for word in Q_ENCODINGS),
    GRADIENTS,
)


def of_case(case: Case) -> set[Feature]:
    return {feature for feature in FEATURES if feature.is_in(case)}


class Declaration(NamedTuple):
    features: set[Feature]
    dtype: str  # Its cases have only one, since each costs another compilation.
    promised: dict[str, bool]  # For each invariant.


def read_declaration(kernel: Any) -> Declaration:
    """From the kernel's part in the report of a search with --backward and no --only. What it refused still counts."""
    left_out = [key.partition("=") for key, reason in kernel["never_drawn"].items() if reason != "refused"]

    def takes(field: str, word: str) -> bool:
        return not any(name == field and (not words or word in words.split(",")) for name, _, words in left_out)

    found = {feature for feature in FEATURES if takes(feature.field, feature.word)}
    if not any(feature.field == "kv_dtype" for feature in found):  # The report is then silent on Q.
        found = {feature for feature in found if feature.field != "q_dtype"}
    if kernel["untested_backward"]:
        found.remove(GRADIENTS)
    promised = {name: tally["promised"] for name, tally in kernel["covered"]["invariants"].items()}
    return Declaration(found, "bf16" if takes("dtype", "bf16") else "f16", promised)
