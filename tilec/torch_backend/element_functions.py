"""A graph on single elements, such as `flex_attention`'s `score_mod`, as a formula on whole tiles."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from tilec.ir import Value
from tilec.torch_backend.elements import TYPES
from tilec.torch_backend.operations import (
    Buffer,
    Foreign,
    Gather,
    Map,
    Operation,
    Position,
    Unsupported,
    View,
)
from tilec.torch_backend.sizes import Size
from tilec.torch_backend.windows import window_of
from tilec.torch_backend.writer import Writer


class _Term:
    """`build` takes the writer, and the operands' values. An argument or a table has none."""

    def __init__(self, build: Callable[..., Any] | None = None, *operands: _Term) -> None:
        self.build, self.operands = build, operands


def _number(size: Size) -> _Term:
    return _Term(lambda writer: writer.number(size))


class ElementFunction:
    """Its `arguments` are single numbers, and its `tables` the tensors that it indexes."""

    def __init__(
        self,
        operations: Sequence[Operation],
        arguments: Sequence[Buffer],
        tables: Sequence[Buffer],
        result: View,
    ) -> None:
        self._makers = {x: op for op in operations if not isinstance(op, Foreign) for x in op.results}
        self._given = {buffer: _Term() for buffer in (*arguments, *tables)}
        self._arguments, self._tables, self.table_count = arguments, tables, len(tables)
        self._element = functools.cache(self._find_element)
        if result.buffer.count != 1 and result.shape:
            raise Unsupported("a function of it gives several numbers for a score")
        self._result = self._element(result, tuple(_number(length - 1) for length in result.shape))

    def build(self, writer: Writer, arguments: Sequence[Value], tables: Sequence[View]) -> Value:
        values: dict[_Term, Any] = dict(zip(self._given.values(), (*arguments, *tables)))

        def value_of(term: _Term) -> Any:
            if term.build and term not in values:
                values[term] = term.build(writer, *map(value_of, term.operands))
            return values[term]

        return value_of(self._result)

    def _find_element(self, view: View, at: tuple[_Term, ...]) -> _Term:
        buffer, window = view.buffer, window_of(view)
        if window is None:
            raise Unsupported("a function of it reshapes a tensor")
        place = list(map(_number, window.starts))
        for index, (dim, step) in ((index, step) for index, step in zip(at, window.steps) if step):
            is_same = step == 1 and window.starts[dim] == 0 and not place[dim].operands
            moved = _Term(lambda _, start, i, step: start + i * step, place[dim], index, _number(step))
            place[dim] = _Term(lambda _, i: i, index) if is_same else moved
        if buffer in self._arguments:
            return _Term(lambda _, x: x.to(TYPES[buffer.dtype]), self._given[buffer])
        if buffer in self._tables:
            return _Term(_load, self._given[buffer], *place)
        return self._computed(self._makers.get(buffer), tuple(place) if buffer.shape else ())

    def _computed(self, maker: Operation | None, place: tuple[_Term, ...]) -> _Term:
        if isinstance(maker, Map):
            read = maker.reads[0].buffer if maker.reads else None
            if maker.origin == "index" and read and read in self._arguments:
                return self._given[read]  # a position, which needs no wrapping round

            def compute(writer: Writer, *operands: Value) -> Value:
                return maker.formula(writer.k, *operands, *map(writer.scalar, maker.scalars))

            return _Term(compute, *(self._element(view, place) for view in maker.reads))
        if isinstance(maker, Gather):
            table, indices = maker.reads[0], (self._element(view, place) for view in maker.reads[1:])
            layout = (*maker.lengths, *table.shape), (*maker.strides, *table.strides)
            return self._element(View(table.buffer, *layout, table.offset), (*indices, *place))
        if isinstance(maker, Position):
            return place[0]
        raise Unsupported(f"a function of it uses {maker.origin if maker else 'an operator with no rule'}")


def _load(writer: Writer, table: View, *place: Value) -> Value:
    order = table.memory_order
    return writer.tensor(table.dims(order), "table")[tuple(place[dim] for dim in order)]
