"""A kernel author's first day, with each next command taken from what the last one printed."""

import re
import shlex

KERNEL = """
import attnfuzz
import numpy as np

@attnfuzz.kernel(arrays="numpy", dtypes="f16")
def attend(q, k, v):
    peak, total, out = np.full((*q.shape[:3], 1), -np.inf), 0, 0
    for j in range(0, k.shape[2], 64):
        scores = q.astype(float) @ k[:, :, j : j + 64].astype(float).swapaxes(2, 3) / q.shape[3] ** 0.5
        keep = np.exp(peak - (peak := np.maximum(peak, scores.max(3, keepdims=True))))
        weights = np.exp(scores - peak)
        total = total * keep + weights.sum(3, keepdims=True)
        out = out + weights @ v[:, :, j : j + 64].astype(float)
    return (out / total).astype(q.dtype)
"""


def test_find_fix_lose_accuracy_and_bisect(cli):
    def commit(subject, source):
        cli.write("mine.py", source)
        cli.git("add", "mine.py")
        cli.git("commit", "-m", subject)

    def next_command(text, pattern):
        return shlex.split(re.search(pattern, text)[1])

    cli.git("init")
    commit("Write a kernel", KERNEL)
    search = ["--runs", 300, "--seed", 1, "--jobs", 1, "--no-corners"]
    repro = next_command(cli("fuzz", "-k", "mine.py:attend", *search, code=1).stdout, "rerun   attnfuzz (.*)")
    cli(*repro, code=1)

    fixed = KERNEL.replace("out = out +", "out = out * keep +")
    commit("Rescale the sum", fixed)
    fuzz = next_command(cli(*repro).stdout, "passes here; `attnfuzz (.*)`")
    assert f"finding {repro[1]} no longer fails" in cli(*fuzz, *search).stdout

    cli("replay", "-k", "mine.py:attend")
    rounded = fixed.replace("+ weights @", "+ weights.astype(q.dtype) @")
    commit("Round the weights", rounded)
    commit("Add a comment", rounded + "# The end.")
    cli("replay", "-k", "mine.py:attend")
    bisect = next_command(cli("drift", code=1).stdout, "blame   attnfuzz (.*)")
    assert cli.json(*bisect)["subject"] == "Round the weights"
