"""Whether a function has a backward pass of its own. attnfuzz does not test one, and must say so."""

from __future__ import annotations

import re
from typing import Any

from attnfuzz.worker.serving.arrays import Array


def own_backward(torch: Any, out: Array) -> str:
    """Names the nodes of the output's graph that are no plain operators of PyTorch."""
    names, seen, nodes = set(), set(), [out.grad_fn]
    while nodes:
        node = nodes.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        nodes += [following for following, _ in node.next_functions]
        if function := getattr(node, "_forward_cls", None):
            base = torch.autograd.Function
            if function.backward is not base.backward or function.vjp is not base.vjp:
                names.add(function.__name__.removeprefix("GeneratedBackwardFor_"))
        elif re.search("CppNode|Attention", node.name()):
            names.add(re.sub(r"Backward\d*$", "", node.name()))
    return ", ".join(sorted(names))
