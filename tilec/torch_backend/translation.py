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
from tilec.torch_backend.recorder import Recorder, aten, is_known, is_view
from tilec.torch_backend.rules.moments import refined_operator  # the package fills the recorder's tables
from tilec.torch_backend.sizes import Size, is_symbolic, size_of, sizes_of

_ALLOCATIONS = {aten.empty, aten.empty_like, aten.new_empty, aten.empty_strided, aten.new_empty_strided}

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
    def __init__(self, module: fx.GraphModule, outer: Translation | None = None) -> None:
        """With `outer`, it is a graph that one of that's operators holds."""
        self._module, graph = module, module.graph
        self.symbols: dict[Size, SymbolSource] = {
            size_of(number): source
            for number, source in reversed(list(_symbol_sources(graph)))
            if is_symbolic(number) and number.node.hint is not None and size_of(number).is_Symbol
        }
        given = (number for number, _ in _symbol_sources(graph) if is_symbolic(number))
        self.hints = {
            size_of(number): number.node.hint for number in given if size_of(number) in self.symbols
        }
        self.symbols |= outer.symbols if outer else {}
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
        self._recorder = Recorder(set(self.symbols), self._device_type, self._inner)
        self._recorder.is_inner = outer is not None
        # Stages move past PyTorch's nodes, which is safe only if none writes to its operands before the end.
        self.copies_back = [node for node in graph.nodes if _is_copy_back(node)]
        others = (node for node in graph.nodes if _is_operator(node) and not _is_copy_back(node))
        self._mutates = any(node.target._schema.is_mutable for node in others)
        # As in the gradient of `index_fill`. Up to PyTorch 2.11 at least, the graph takes its length for 1.
        self._has_false_shapes = any(node.target is aten._unique.default for node in graph.nodes)
        self._fake_mode = detect_fake_mode(tensors)
        late = dict.fromkeys([] if self._mutates else [*self.copies_back, graph.output_node()])
        if late:  # the copy's result is the input itself
            for node in self.copies_back:
                node.replace_all_uses_with(node.all_input_nodes[0])
        for node in [*(node for node in graph.nodes if node not in late), *late]:
            self._translate(node)
        choose_precision(self.operations)

    @property
    def operations(self) -> list[Operation]:
        return self._recorder.operations

    def _inner(self, module: fx.GraphModule) -> tuple[list[Operation], list[Buffer], View]:
        inner = Translation(module, self)
        for name, reason in inner.left.items():
            raise Unsupported(f"a function of it uses {name}, and {reason}")
        tensors = [
            x for x in module.graph.find_nodes(op="placeholder") if isinstance(_value(x), torch.Tensor)
        ]
        nodes = [*tensors, *module.graph.output_node().all_input_nodes]
        if inner.host_scalars or not all(node in inner.views for node in nodes):
            raise Unsupported("a function of it uses a tensor that a kernel cannot take")
        return inner.operations, [inner.views[node].buffer for node in tensors], inner.views[nodes[-1]]

    def _translate(self, node: fx.Node) -> None:
        value = _value(node)
        if node.op == "call_function":
            if node.target is aten._assert_tensor_metadata.default:  # it held for the fake tensor
                return
            if is_symbolic(value) and size_of(value).free_symbols <= self.symbols.keys():
                self.numbers[node] = size_of(value)
                return
            if node.target is operator.getitem and (source := node.all_input_nodes[0]) in self.views:
                self.views[node] = self.views[source][node.args[1]]
                if source in self.aliases:
                    self.aliases.add(node)
                return
        is_higher = isinstance(node.target, torch._ops.HigherOrderOperator)
        if is_higher and not is_known(node.target):
            self.left[str(node.target)] = "it holds graphs of its own"
        is_candidate = is_known(node.target) if is_higher else _is_operator(node) and not _is_copy_back(node)
        if not (is_candidate and self._take(node, node.target)):
            self._leave(node)

    def _take(self, node: fx.Node, target: Any) -> bool:
        recorder = self._recorder
        name = getattr(target, "overloadpacket", target).__name__
        count, shared = len(self.operations), dict(recorder.shared)
        try:
            if self._mutates:
                raise Unsupported("the graph changes a tensor in place")
            if self._has_false_shapes:
                raise Unsupported("the graph does not know the length of `_unique`'s result")
            if not is_known(target) or _value(node) is None or self._fake_mode is None:
                raise Unsupported("tilec has no rule for it")
            recorder.begin(name.removeprefix("_").removeprefix("native_"))
            with self._fake_mode, enable_python_dispatcher(), torch.no_grad(), torch._C._DisableAutocast():
                self.views[node] = self._record(node)
        # A decomposition raises PyTorch's own errors for the cases that it does not cover.
        except (Unsupported, RuntimeError, AssertionError) as reason:
            del self.operations[count:]
            recorder.shared = shared
            if not is_view(target) and getattr(target, "overloadpacket", None) not in _ALLOCATIONS:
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
        args, kwargs = map_arg((node.args, node.kwargs), self._operand)
        results = recorder.record(target, args, dict(kwargs), promised)
        fresh = {buffer for operation in self.operations[count:] for buffer in operation.results}

        def settle(node: fx.Node | None, result: Any, promised: Any) -> Any:
            if node is None or promised is None:
                return None
            if isinstance(promised, torch.Tensor):
                return (
                    recorder.view(result) if is_view(target) else self._as_promised(result, promised, fresh)
                )
            used = {user.args[1]: user for user in node.users if user.target is operator.getitem}
            return [settle(used.get(number), *pair) for number, pair in enumerate(zip(result, promised))]

        return settle(node, results, promised)

    def _operand(self, node: fx.Node) -> Any:
        held = operator.attrgetter(str(node.target))(self._module) if node.op == "get_attr" else None
        return held if isinstance(held, fx.GraphModule) else _value(node)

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
                if getattr(node.target, "overloadpacket", None) in _ALLOCATIONS and not self._mutates:
                    self._recorder.undefined.update(results)
            except Unsupported:
                pass  # whatever reads it finds the reason again
        reads = [view for operand in node.all_input_nodes for view in tree_leaves(self.views.get(operand))]
        self.operations.append(Foreign(tuple(view for view in reads if view), results, node))


def _is_host_scalar(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_cpu and value.ndim == 0 and value.is_floating_point()


def _is_copy_back(node: fx.Node) -> bool:
    """As AOTAutograd ends a graph that mutates an input."""
    if node.target is not aten.copy_.default:
        return False
    return node.all_input_nodes[0].op == "placeholder" and all(user.op == "output" for user in node.users)


def _is_operator(node: fx.Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload)
