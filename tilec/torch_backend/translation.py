"""From a graph of ATen operators to a list of operations.

A node is taken whole or not at all: if any step of its decomposition is unsupported, PyTorch runs it.
"""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from sympy import Symbol
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves

from tilec.torch_backend.operations import Buffer, Foreign, Operation, Unsupported, View
from tilec.torch_backend.precision import choose_precision
from tilec.torch_backend.recorder import Recorder, is_known, is_view
from tilec.torch_backend.rules.moments import refined_operator  # the package fills the recorder's tables
from tilec.torch_backend.sizes import Size, is_symbolic, size_of, sizes_of

# Where the graph finds a symbol: an input, or its `size` or `stride` along a dimension.
SymbolSource = tuple[fx.Node, str | None, int]


def _value(node: fx.Node) -> Any:
    return node.meta.get("val")


def _symbol_sources(graph: fx.Graph) -> Iterator[tuple[Any, SymbolSource]]:
    for node in graph.find_nodes(op="placeholder"):
        value = _value(node)
        if isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested:
            for method in ("stride", "size"):
                yield from ((n, (node, method, dim)) for dim, n in enumerate(getattr(value, method)()))
        else:
            yield value, (node, None, 0)


class Translation:
    def __init__(self, graph: fx.Graph) -> None:
        self.symbols: dict[Size, SymbolSource] = {
            size_of(number): source
            for number, source in reversed(list(_symbol_sources(graph)))
            if is_symbolic(number) and number.node.hint is not None and size_of(number).is_Symbol
        }
        self.views: dict[fx.Node, Any] = {}  # a View, or a list of them for a node with several results
        self.aliases: set[fx.Node] = set()  # the nodes that only view another
        self.numbers: dict[fx.Node, Size] = {}  # the nodes that follow from the symbols
        # Tensors of one number on the CPU, in a GPU's graph. Dynamo passes Python's dynamic floats so.
        self.host_scalars: dict[Size, fx.Node] = {}
        self.taken: Counter[str] = Counter()
        self.left: dict[str, str] = {}  # for each operator that PyTorch runs, why

        tensors = [x for x in tree_leaves(list(map(_value, graph.nodes))) if isinstance(x, torch.Tensor)]
        # Beside a GPU's work, the CPU's is a few scalars, for which PyTorch is far quicker than `ref`.
        self._device_type = "cuda" if any(x.is_cuda for x in tensors) else "cpu"
        self._recorder = Recorder(set(self.symbols), self._device_type)
        # Stages move past PyTorch's nodes, which is safe only if none writes to its operands.
        self._mutates = any(_is_operator(node) and node.target._schema.is_mutable for node in graph.nodes)
        self._fake_mode = detect_fake_mode(tensors)
        for node in graph.nodes:
            self._translate(node)
        choose_precision(self.operations)

    @property
    def operations(self) -> list[Operation]:
        return self._recorder.operations

    def _translate(self, node: fx.Node) -> None:
        value = _value(node)
        if node.op == "call_function":
            if node.target is torch.ops.aten._assert_tensor_metadata.default:  # it held for the fake tensor
                return
            if is_symbolic(value) and size_of(value).free_symbols <= self.symbols.keys():
                self.numbers[node] = size_of(value)
                return
            if node.target is operator.getitem and (source := node.all_input_nodes[0]) in self.views:
                self.views[node] = self.views[source][node.args[1]]
                if source in self.aliases:
                    self.aliases.add(node)
                return
        if isinstance(node.target, torch._ops.HigherOrderOperator):
            self.left[node.target.name()] = "it holds graphs of its own"
        if not (_is_operator(node) and self._take(node, node.target)):
            self._leave(node)

    def _take(self, node: fx.Node, target: Any) -> bool:
        recorder = self._recorder
        name, count, shared = target.overloadpacket.__name__, len(self.operations), dict(recorder.shared)
        try:
            if self._mutates:
                raise Unsupported("the graph changes a tensor in place")
            if not is_known(target) or _value(node) is None or self._fake_mode is None:
                raise Unsupported("tilec has no rule for it")
            recorder.begin(name.removeprefix("_").removeprefix("native_"))
            with self._fake_mode, enable_python_dispatcher(), torch.no_grad(), torch._C._DisableAutocast():
                self.views[node] = self._record(node)
        # A decomposition raises PyTorch's own errors for the cases that it does not cover.
        except (Unsupported, RuntimeError, AssertionError) as reason:
            del self.operations[count:]
            recorder.shared = shared
            if not is_view(target):
                self.left.setdefault(name, str(reason).partition("\n")[0])
            return False
        if is_view(target):
            self.aliases.add(node)
        else:
            self.taken[name] += 1
        return True

    def _record(self, node: fx.Node) -> Any:
        recorder, target, promised = self._recorder, refined_operator(node), _value(node)
        for operand in node.all_input_nodes:
            if isinstance(view := self.views.get(operand), View):
                recorder.bind(_value(operand), view)
            elif _is_host_scalar(_value(operand)) and self._device_type == "cuda":
                symbol = Symbol(f"{operand.name}.item")
                self.host_scalars[symbol] = operand
                recorder.bind_scalar(_value(operand), symbol)
        count = len(self.operations)
        args, kwargs = map_arg((node.args, node.kwargs), _value)
        results = recorder.record(target, args, dict(kwargs), promised)
        fresh = {buffer for operation in self.operations[count:] for buffer in operation.results}

        def settle(result: torch.Tensor, promised: torch.Tensor) -> View:
            return recorder.view(result) if is_view(target) else self._as_promised(result, promised, fresh)

        if isinstance(promised, torch.Tensor):
            return settle(results, promised)
        used = [user.args[1] for user in node.users if user.target is operator.getitem]
        return [
            settle(*pair) if number in used and pair[1] is not None else None
            for number, pair in enumerate(zip(results, promised))
        ]

    def _as_promised(self, result: torch.Tensor, promised: torch.Tensor, fresh: set[Buffer]) -> View:
        """A buffer of its own with the promised strides, which a decomposition need not give."""
        view, wanted = self._recorder.view(result), self._recorder.describe(promised)
        if sizes_of(result.shape) != wanted.shape:
            raise Unsupported("its decomposition gives another shape")
        if view.buffer in fresh and vars(view.buffer) == vars(wanted) and view == view.buffer.whole:
            fresh.remove(view.buffer)
            return view
        self._recorder.copy(view, promised)
        return self._recorder.view(promised)

    def _leave(self, node: fx.Node) -> None:
        results = ()
        if isinstance(_value(node), torch.Tensor):
            try:
                results = (self._recorder.describe(_value(node)),)
                self.views[node] = results[0].whole
            except Unsupported:
                pass  # whatever reads it finds the reason again
        reads = [view for operand in node.all_input_nodes for view in tree_leaves(self.views.get(operand))]
        self.operations.append(Foreign(tuple(view for view in reads if view), results, node))


def _is_host_scalar(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_cpu and value.ndim == 0 and value.is_floating_point()


def _is_operator(node: fx.Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload)
