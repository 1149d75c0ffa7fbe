"""Finds where a model repeats its heads of keys and values for attention, which can share them instead."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor, fx

from tilec.torch_backend.sizes import Sizes, sizes_of, times

# These change no tensor, so one that is read before them may as well be read after.
_HARMLESS = {"getitem", "expand", "reshape", "view", "flatten", "unsqueeze", "transpose", "contiguous", "to"}
_HARMLESS |= {"repeat_interleave", "size", "mul", "gt", "eq"}


class _Repeated(NamedTuple):
    copy: fx.Node
    source: fx.Node
    spare: int | None  # the source's dimension of 1 that is expanded
    repeats: int
    transposes: list[tuple[Any, ...]]  # between the copy and attention


def unrepeat_heads(attention: fx.Node) -> int:
    """Gives it the keys and values as they were before, and says how often each head was repeated."""
    found = [_repeated(node) for node in attention.args[1:3]]
    both = [x for x in found if x]
    if len(both) != 2 or both[0].repeats != both[1].repeats:
        return 1
    node = min(x.copy for x in both)
    while node is not attention:
        if _name(node) not in _HARMLESS or "out" in node.kwargs:
            return 1
        node = node.next
    graph = attention.graph
    with graph.inserting_before(attention):
        for number, (_, node, spare, _, transposes) in enumerate(both, 1):
            node = node if spare is None else graph.call_method("squeeze", (node, spare))
            for dims in transposes:
                node = graph.call_method("transpose", (node, *dims))
            attention.update_arg(number, node)
    return both[0].repeats


def _name(node: Any) -> str | None:
    is_call = isinstance(node, fx.Node) and node.op in ("call_method", "call_function")
    return getattr(node.target, "__name__", str(node.target)) if is_call else None


def _shape(node: Any) -> Sizes:
    value: Any = node.meta.get("example_value") if isinstance(node, fx.Node) else None
    return sizes_of(value.shape) if isinstance(value, Tensor) else ()


def _repeated(node: Any) -> _Repeated | None:
    heads, transposes = 1, []
    while _name(node) in ("transpose", "contiguous") and node.args and not node.kwargs:
        node, *dims = node.args
        if dims and all(isinstance(dim, int) for dim in dims):
            transposes.insert(0, tuple(dims))
            heads = {dims[0] % 4: dims[1] % 4, dims[1] % 4: dims[0] % 4}.get(heads, heads)
        elif dims:
            return None
    if len(shape := _shape(node)) != 4 or not node.args:
        return None
    if _name(node) == "repeat_interleave":
        source, spare = node.args[0], None
        own = _shape(source) if isinstance((*node.args, node.kwargs.get("repeats"))[1], int) else ()
    elif _name(node) in ("reshape", "flatten") and _name(expanded := node.args[0]) == "expand":
        source, spare, spread = expanded.args[0], heads + 1, _shape(expanded)
        own = _shape(source)
        if len(own) != 5 or own != (*spread[:spare], 1, *spread[spare + 1 :]):
            return None
        own = (*own[:spare], *own[spare + 1 :])
    else:
        return None
    if len(own) != 4 or not (repeats := shape[heads] / own[heads]).is_Integer:
        return None
    is_heads_only = shape == (*own[:heads], times(own[heads], repeats), *own[heads + 1 :])
    return _Repeated(node, source, spare, int(repeats), transposes) if is_heads_only else None
