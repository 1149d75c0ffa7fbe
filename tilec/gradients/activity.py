"""Which values a gradient passes through: those between a tensor that gets one and a result that has one."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

from tilec import dtypes
from tilec.gradients.derivatives import STEPS
from tilec.gradients.graph import Buffer, Node, reachable
from tilec.gradients.inverses import inverse_in


def sources_of(node: Node) -> Sequence[Node]:
    """The inputs that it varies with. An integer has some only if it is made of a float's bits."""
    if node.dtype is dtypes.bool_ or node.kind in ("frozen", "start", "stop", "number", *STEPS):
        return ()
    match node.kind:
        case "load":
            return node.operands[:1]
        case "index":
            return node.operands[0], node.operands[-1]
        case "ptx":
            return node.operands[-1:]
        case "carried":
            return node.detail[0].initial[node.detail[1]], node.detail[0].following[node.detail[1]]
        case "final" if inverse := inverse_in(node):
            return [inverse.matrix]
        case "final":
            return [
                node.detail[0].carried[node.detail[1]],
                *sources_of(node.detail[0].carried[node.detail[1]]),
            ]
        case "cast" | "item" if not node.dtype.is_float and node.operands[0].dtype.is_float:
            return ()
        case _:
            return node.operands


def active_nodes(roots: Iterable[Node], buffers: Collection[Buffer]) -> set[Node]:
    """Those that vary with the buffers. What an opaque load of floats gives may."""
    nodes = reachable(roots)
    active = {x for x in nodes if (x.kind == "load" and x.detail[0] in buffers)}
    active |= {x for x in nodes if x.kind == "opaque" and x.dtype.is_float}
    while True:
        count = len(active)
        for node in nodes:
            if any(x in active for x in sources_of(node)):
                active.add(node)
        if len(active) == count:
            return active


def on_the_way(results: Iterable[Node], active: Collection[Node]) -> list[Node]:
    """The active nodes that the results' gradients reach, the last first."""
    found, waiting = set[Node](), list(results)
    while waiting:
        if (node := waiting.pop()) in active and node not in found:
            found.add(node)
            waiting += sources_of(node)
    return sorted(found, key=lambda node: -node.order)
