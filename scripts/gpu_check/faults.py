"""Faults of PyTorch 2.11 on an H100 that the campaign should find. Only its findings are compared with them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

# As in `attnfuzz fuzz --json`. Its case is minimal, so what the case has is what the fault needs.
Finding = dict[str, Any]
Case = dict[str, Any]


class Fault(NamedTuple):
    kernel: str
    text: str
    kinds: tuple[str, ...]
    needs: Callable[[Case], bool]

    def explains(self, finding: Finding) -> bool:
        return finding["kernel"] == self.kernel and finding["kind"] in self.kinds and self.needs(finding["case"])


def _f32_mask(case: Case) -> bool:
    return bool(case.get("mask_dtype") == "f32" and case["dtype"] != "f32")


def _bool_mask(case: Case) -> bool:
    return bool(case.get("mask") == "bool")


def _loud_hidden_key(case: Case) -> bool:
    return _bool_mask(case) and bool(case.get("score_gain", 0) > 0 or abs(case["scale"] or 0) > 1)


def _shares_heads(case: Case) -> bool:
    return bool(case.get("kv_shared") in ("heads", "both") and case["q_heads"] > 1)


def _shared_and_masked(case: Case) -> bool:
    return _shares_heads(case) and "mask" in case


def _shared_and_causal(case: Case) -> bool:
    return _shares_heads(case) and case["causal"] != "none" and "mask" not in case


def _causal_without_positive_scale(case: Case) -> bool:
    return bool(case["causal"] != "none" and case["scale"] is not None and case["scale"] <= 0)


_WRONG = ("over-budget", "nonfinite")

FAULTS = (
    Fault("torch.cudnn", "an f32 mask on half inputs", _WRONG, _f32_mask),
    Fault("torch.cudnn", "a row that a bool mask hides whole", ("empty-row",), _bool_mask),
    Fault("torch.cudnn", "a hidden key that outscores a bool mask", ("over-budget",), _loud_hidden_key),
    Fault("torch.cudnn", "causal with a scale of zero or less", ("nonfinite",), _causal_without_positive_scale),
    Fault("torch.efficient", "K and V shared over heads, with a mask", _WRONG, _shared_and_masked),
    Fault("torch.efficient", "K and V shared over heads, causal", _WRONG, _shared_and_causal),
    Fault("torch.flash", "causal with a scale of zero or less", ("nonfinite",), _causal_without_positive_scale),
)


def sort_findings(findings: list[Finding]) -> tuple[dict[Fault, list[Finding]], list[Finding]]:
    """The findings of each fault, and the others. A finding counts for one fault at most."""
    found: dict[Fault, list[Finding]] = {fault: [] for fault in FAULTS}
    others: list[Finding] = []
    for finding in findings:
        next((found[fault] for fault in FAULTS if fault.explains(finding)), others).append(finding)
    return found, others
