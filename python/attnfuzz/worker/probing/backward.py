"""Whether a function gives gradients, and whether its backward pass is its own."""

from __future__ import annotations

import dataclasses
import re
from typing import Any, Callable

from attnfuzz.worker.serving.arrays import Array
from attnfuzz.worker.serving.caller import Call
from attnfuzz.worker.signature.conventions import Backward

LOST = "it crashed or hung when the probe asked for gradients"


def _in_graph(torch: Any, out: Array) -> Backward:
    """Names the nodes of the output's graph that are no plain operators."""
    own, built_in, seen, nodes = set(), set(), set(), [out.grad_fn]
    while nodes:
        node = nodes.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        nodes += [following for following, _ in node.next_functions]
        name = re.sub(r"Backward\d*$", "", node.name())
        if function := getattr(node, "_forward_cls", None):
            base = torch.autograd.Function
            if function.backward is not base.backward or function.vjp is not base.vjp:
                own.add(function.__name__.removeprefix("GeneratedBackwardFor_"))
        elif "CppNode" in name:
            own.add(name)
        elif "Attention" in name:
            built_in.add(name)
    no_gradients = "" if out.requires_grad else "its output does not require grad, though its inputs do"
    return Backward(", ".join(sorted(own or built_in)), bool(own), no_gradients)


def find_backward(
    call: Call, torch: Any, is_wanted: Callable[[Backward], bool], announce: Callable[[Backward], None]
) -> Backward:
    """`call` has a dout. `torch` is None for a function that takes that itself. Raises what the function raises.

    Autograd's first backward pass takes a second to import what it needs, so one that is not wanted is not tried.
    """
    found = Backward(is_own=True, no_gradients="")
    if torch is not None:
        announce(Backward(no_gradients=LOST))
        call.run(differentiates=False)
        found = _in_graph(torch, call.result())
        if found.no_gradients or not is_wanted(found):
            return found
    announce(dataclasses.replace(found, no_gradients=LOST))
    call.run()
    call.store_gradients()
    return found
