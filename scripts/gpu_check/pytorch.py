"""The steps that search PyTorch's back ends."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from typing import Any

from . import faults, reports
from .setup import Setup
from .table import Outcome

PACE = 500

# The pace is that of judging, so it leaves out the known faults, whose shrinking would fill the few seconds. It also
# leaves out what the back ends launch unchecked, each time at the cost of a context: rows that are not aligned, and a
# batch or heads beyond a grid's 65,535.
PACE_CASES = [
    "--only",
    "q_len<=256 kv_len<=256 kv_shared=none strides=contiguous,transposed offsets=0 batch<=65535 q_heads<=65535",
    "--no-corners",
]

# Each back end has a run of its own, or else all would wait for cuDNN's plans. The numbers are shares of the cores.
BACK_ENDS = {"torch.cudnn": 6, "torch.efficient": 6, "torch.flash": 3, "torch.math": 1}


def pace(setup: Setup) -> Outcome:
    outcome, rates = Outcome(data={}), {}
    for kernel in ("torch.flash", "torch.efficient"):
        report = setup.search(setup.torch_kernel(kernel), setup.sizes.pace_seconds, 1, *PACE_CASES)
        outcome.data[kernel] = report
        outcome.notes += reports.describe_all(report["findings"])
        if report["error"]:
            outcome.problems.append(f"{kernel}: {report['error']}")
        else:
            rates[setup.torch_kernel(kernel)] = reports.judged(report) / report["seconds"]
    outcome.measured = ", ".join(f"{kernel} {int(rate):,}/s" for kernel, rate in rates.items())
    if slow := [kernel for kernel, rate in rates.items() if rate < PACE]:
        outcome.shortfall = f"too slow on {' and '.join(slow)}"
    return outcome


def campaign(setup: Setup) -> Outcome:
    shares = {setup.torch_kernel(kernel): share for kernel, share in BACK_ENDS.items()}
    flags = ["--known", setup.confirmed] if setup.confirmed else []  # That changes the report, and not the search.

    def search(kernel: str) -> Any:
        jobs = max(1, setup.cores * shares[kernel] // sum(shares.values()))
        own = ["--param", "with_lse=false"] if kernel == "torch.cudnn" else []  # One plan for each shape, and not two.
        return setup.search(kernel, setup.sizes.campaign_seconds, jobs, *flags, *own, db="campaign.db")

    with ThreadPoolExecutor(len(shares)) as pool:
        return judge_campaign(dict(zip(shares, pool.map(search, shares))), setup.sizes.campaign_seconds)


def judge_campaign(runs: dict[str, Any], seconds: float) -> Outcome:
    found, others = faults.sort_findings([finding for report in runs.values() for finding in report["findings"]])
    unconfirmed = [finding for finding in others if finding["known"] is None]
    missed = sum(not findings for findings in found.values())
    cases = sum(map(reports.judged, runs.values()))
    outcome = Outcome(
        f"{len(found) - missed} of {len(found)} known faults in {cases:,} cases; other findings: {len(others)}",
        data=runs,
    )
    for kernel, report in runs.items():
        # A search that was stopped while it shrank its last findings has still had all of its time.
        if report["error"] and not (report["error"] == "out of time" and report["seconds"] >= seconds):
            outcome.problems.append(f"{kernel}: {report['error']}")
    counts = {"missed": missed, "to confirm": len(unconfirmed)}
    outcome.shortfall = ", ".join(f"{count} {word}" for word, count in counts.items() if count)
    for fault, findings in found.items():
        ids = ", ".join(finding["id"] for finding in findings)
        outcome.notes.append(f"{'found ' if ids else 'MISSED'}  {fault.kernel}: {fault.text}  {ids}".rstrip())
    if unconfirmed:
        outcome.notes += ["", "Confirm each of these as real and list it in --confirmed, or fix it as attnfuzz's own:"]
        outcome.notes += reports.describe_all(unconfirmed)
    return outcome
