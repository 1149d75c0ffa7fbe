"""Moves to the GPU the constants that a model makes on the CPU, as in `x[0] = 1` or `x[torch.arange(n), i]`.

Else PyTorch runs what reads them, copies them in each call, and cannot record the graph.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import free_symbols
from torch.fx.node import map_arg
from torch.utils._python_dispatch import _disable_current_modes

aten = torch.ops.aten
_MOST_ELEMENTS = 1 << 20
# These keep every digit of a CPU's number beside a narrower tensor.
_ARITHMETIC = {aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor}
# These give the same, wherever the operand is.
_INDIFFERENT = {aten._to_copy, aten.copy, aten.fill, aten.index, aten.index_put, aten.masked_fill, aten.where}
_INDIFFERENT |= {aten.maximum, aten.minimum, aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge}


def move_constants(module: fx.GraphModule) -> None:
    graph, needed = module.graph, set[fx.Node]()
    constants = _constants(graph)
    readers = [node for node in graph.nodes if _can_take_them(node) and constants & {*node.all_input_nodes}]
    values: dict[fx.Node, Any] = {}
    needed.update(*(reader.all_input_nodes for reader in readers))
    for node in reversed(graph.nodes):
        needed.update(node.all_input_nodes if node in needed and node in constants else ())
    with _disable_current_modes(), torch.no_grad(), torch._C._DisableAutocast():
        for node in (node for node in graph.nodes if node in needed and node in constants):
            args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
            is_held = node.op == "get_attr"
            values[node] = (
                operator.attrgetter(node.target)(module) if is_held else node.target(*args, **kwargs)
            )
        for reader in readers:
            reader.args = map_arg(reader.args, lambda x, at=reader: _moved(module, at, x, values.get(x)))
    for node in reversed(graph.nodes):
        is_check = node.target is aten._assert_tensor_metadata.default and node.args[0] in values
        if is_check or (node in values and not node.users):
            graph.erase_node(node)
    if readers:
        module.recompile()


def _constants(graph: fx.Graph) -> set[fx.Node]:
    found = set[fx.Node]()
    for node in graph.nodes:
        value, target = node.meta.get("val"), node.target
        if not isinstance(value, Tensor) or not value.is_cpu or value.layout != torch.strided:
            continue
        if free_symbols(value) or value.numel() > _MOST_ELEMENTS:
            continue
        if node.op == "get_attr":  # any other than a literal might change
            is_constant = all(user.target is aten.lift_fresh_copy.default for user in node.users)
        else:
            is_constant = (
                isinstance(target, torch._ops.OpOverload)
                and target.namespace == "aten"
                and not target._schema.is_mutable
                and torch.Tag.nondeterministic_seeded not in target.tags
                and found.issuperset(node.all_input_nodes)
            )
        if is_constant:
            found.add(node)
    return found


def _can_take_them(node: fx.Node) -> bool:
    is_listed = node.target in _ARITHMETIC or getattr(node.target, "overloadpacket", None) in _INDIFFERENT
    return is_listed and isinstance(result := node.meta.get("val"), Tensor) and not result.is_cpu


def _moved(module: fx.GraphModule, reader: fx.Node, operand: fx.Node, value: Tensor | None) -> Any:
    if value is None:
        return operand
    result, graph = reader.meta["val"], module.graph
    is_wider = result.is_floating_point() and result.itemsize == 2 and value.dtype != result.dtype
    if reader.target in _ARITHMETIC and is_wider:
        return value.item()
    if value.ndim and value.dtype in (torch.bool, torch.uint8) and reader.target is not aten._to_copy.default:
        return operand  # the host has to count a mask's elements
    with graph.inserting_before(reader):
        if value.ndim:
            name = f"{operand.name}_for_{reader.name}"
            module.register_buffer(name, value.to(result.device))
            node = graph.get_attr(name)
            fake = result.fake_mode.from_tensor(getattr(module, name), static_shapes=True)
        else:
            args, settings = ([], value.item()), {"dtype": value.dtype, "device": result.device}
            node = graph.call_function(aten.full.default, args, settings)
            with result.fake_mode:
                fake = torch.empty([], **settings)
    # The partitioner asks each node which pass it belongs to.
    node.meta = {key: x for key, x in reader.meta.items() if key == "partitioner_tag"} | {"val": fake}
    return node
