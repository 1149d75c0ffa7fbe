"""The host's side of a graph: a Python function that allocates, calls kernels, and runs PyTorch's nodes."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx

from tilec.torch_backend.operations import Buffer, Foreign, View
from tilec.torch_backend.scheduling import Schedule
from tilec.torch_backend.sizes import Size, evaluator, same_strides
from tilec.torch_backend.translation import Translation
from tilec.torch_backend.writer import IN_RANGE, KernelCall

Boxed = Callable[[list[Any]], Any]
Loader = Callable[[KernelCall], Callable[..., None]]

_OUT_OF_RANGE = "index out of range in a graph compiled by tilec"


def laid_out(tensor: Tensor, strides: tuple[int, ...]) -> Tensor:
    """PyTorch's kernels do not always give the strides that their fake versions promise."""
    actual = tensor.stride()
    if actual == strides or same_strides(actual, strides, tensor.shape):
        return tensor
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


def check_shape(tensor: Tensor, shape: tuple[int, ...], name: str) -> None:
    if tensor.shape != shape:
        raise RuntimeError(f"{name} gave the shape {list(tensor.shape)}, and its fake version {list(shape)}")


def strided(tensor: Tensor, shape: tuple[int, ...], strides: tuple[int, ...], offset: int) -> Tensor:
    return tensor.as_strided(shape, strides, tensor.storage_offset() + offset)


def check_indices(in_range: Tensor) -> None:
    """On a GPU it is a device-side assertion, as in PyTorch's own kernels, so that the host need not wait."""
    if in_range.is_cuda:
        torch.ops.aten._assert_async.msg(in_range, _OUT_OF_RANGE)
    elif not in_range.item():
        raise IndexError(_OUT_OF_RANGE)


class HostProgram:
    """The function takes a list of the graph's inputs and empties it, so that each is freed early."""

    def __init__(self, module: fx.GraphModule, translation: Translation, schedule: Schedule) -> None:
        self._module, self._translation = module, translation
        self._steps, self._homes = schedule
        self._graph = fx.Graph()
        self._nodes: dict[fx.Node, fx.Node] = {}  # from the old graph's
        self._sizes: dict[Size, fx.Node] = {}
        self._views: dict[View, fx.Node] = {}
        self._memory: dict[Buffer, fx.Node] = {}
        self._flags: dict[torch.device, fx.Node] = {}
        foreign = [step for step in self._steps if isinstance(step, Foreign)]
        self._makers = {buffer: step.node for step in foreign for buffer in step.results}
        self._seen_by_pytorch = {view.buffer for step in foreign for view in step.reads}

    def build(self, load: Loader) -> Boxed:
        inputs = self._graph.placeholder("inputs")
        for number, node in enumerate(self._module.graph.find_nodes(op="placeholder")):
            self._nodes[node] = self._call(operator.getitem, inputs, number)
        self._graph.call_method("clear", (inputs,))
        for symbol, (node, method, dim) in self._translation.symbols.items():
            given = self._nodes[node]
            self._sizes[symbol] = self._graph.call_method(method, (given, dim)) if method else given
        for step in self._steps:
            if isinstance(step, KernelCall):
                self._launch(step, load)
            elif step.node.op != "placeholder":
                if step.node.op == "output":
                    for flag in self._flags.values():
                        self._call(check_indices, flag)
                self._nodes[step.node] = self._graph.node_copy(step.node, self._node)
        return fx.GraphModule(self._module, self._graph).forward

    def _call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> fx.Node:
        return self._graph.call_function(function, args, kwargs)

    def _launch(self, call: KernelCall, load: Loader) -> None:
        views = call.inputs | call.outputs
        declared = {size for view in views.values() for size in view.shape}
        numbers = {name: size for name, size in call.sizes.items() if size not in declared} | call.scalars
        arguments = {name: self._view(view) for name, view in views.items()}
        arguments |= {name: self._size(size) for name, size in numbers.items()}
        if call.checks_indices:
            if call.device not in self._flags:
                self._flags[call.device] = self._call(torch.ones, 1, dtype=torch.int32, device=call.device)
            arguments[IN_RANGE] = self._flags[call.device]
        self._call(load(call), **arguments)

    def _size(self, size: Size) -> Any:
        if size.is_number:
            return int(size) if size.is_Integer else float(size)
        if size not in self._sizes and size in self._translation.host_scalars:
            tensor = self._nodes[self._translation.host_scalars[size]]
            self._sizes[size] = self._graph.call_method("item", (tensor,))
        elif size not in self._sizes:
            function, symbols = evaluator(size)
            self._sizes[size] = self._call(function, *(self._sizes[symbol] for symbol in symbols))
        return self._sizes[size]

    def _all(self, sizes: Sequence[Size]) -> tuple[Any, ...]:
        return tuple(map(self._size, sizes))

    def _view(self, view: View) -> fx.Node:
        view = replace(view, buffer=self._homes.get(view.buffer, view.buffer))
        if view.buffer not in self._memory:
            self._provide(view)
        if view not in self._views:
            memory, layout = self._memory[view.buffer], (self._all(view.shape), self._all(view.strides))
            self._views[view] = (
                self._graph.call_method("as_strided", (memory, *layout))
                if view.offset == 0
                else self._call(strided, memory, *layout, self._size(view.offset))
            )
        return self._views[view]

    def _provide(self, first: View) -> None:
        buffer, view = first.buffer, first.buffer.whole
        if maker := self._makers.get(buffer):
            if maker.op == "call_function":
                source = maker.all_input_nodes[0] if maker.target is operator.getitem else maker
                self._call(check_shape, self._nodes[maker], self._all(buffer.shape), str(source.target))
            memory = self._call(laid_out, self._nodes[maker], self._all(buffer.strides))
        else:
            if buffer not in self._seen_by_pytorch and first.is_complete:
                view = first  # saves making a view of it
            layout = self._all(view.shape), self._all(view.strides)
            memory = self._call(torch.empty_strided, *layout, dtype=buffer.dtype, device=buffer.device)
        self._memory[buffer] = self._views[view] = memory

    def _node(self, node: fx.Node) -> Any:
        """What PyTorch's nodes get for a node of the old graph."""
        translation = self._translation
        if node not in self._nodes:
            if node in translation.numbers:
                return self._size(translation.numbers[node])
            if node in translation.aliases:
                self._nodes[node] = self._graph.node_copy(node, self._node)
            else:
                return translation.views[node] and self._view(translation.views[node])
        return self._nodes[node]
