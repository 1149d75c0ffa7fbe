"""Evaluates expressions."""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.ir import Block, SSAValue

from tilec import dtypes
from tilec.frontend import tree
from tilec.frontend.files import Defined
from tilec.frontend.folding import BINARY_KINDS
from tilec.frontend.library import BUILTINS, PRELUDE_ONLY
from tilec.frontend.lowering import operators
from tilec.frontend.lowering.attributes import attribute
from tilec.frontend.lowering.branches import choose
from tilec.frontend.lowering.calls import call, inlining
from tilec.frontend.lowering.conversions import as_condition, as_constant_integer
from tilec.frontend.lowering.emitter import Emitter
from tilec.frontend.lowering.indexing import read
from tilec.frontend.lowering.scope import Scope, Unavailable
from tilec.frontend.lowering.values import Builtin, Elements, Range, Tensor, Value, describe, shape_of
from tilec.frontend.lowering.watching import see_value
from tilec.frontend.suggestions import suggest


def evaluate(emit: Emitter, scope: Scope, node: tree.Expression) -> Value:
    """Leaves the emitter at `node`, so what the caller finds wrong with the value is reported there."""
    value = _evaluate(emit, scope, node)
    see_value(scope, node, value)
    emit.at(node)
    return value


def _evaluate(emit: Emitter, scope: Scope, node: tree.Expression) -> Value:
    emit.at(node)
    if isinstance(node, tree.Name):
        return look_up(emit, scope, node.name)
    if isinstance(node, tree.Literal):
        return node.value
    emit.count_step()

    def values(*nodes: tree.Expression | None) -> list[Value]:
        found = [child and evaluate(emit, scope, child) for child in nodes]
        emit.at(node)
        return found

    match node:
        case tree.Binary(operator="and" | "or"):
            return _short_circuit(emit, scope, node)
        case tree.Binary():
            return apply_operator(emit, node.operator, *values(node.left, node.right))
        case tree.Unary():
            return operators.unary(emit, node.operator, *values(node.operand))
        case tree.Comparison():
            return _compare(emit, scope, node, evaluate(emit, scope, node.operands[0]), 0)
        case tree.Conditional(then=then, otherwise=otherwise):
            condition = as_condition(emit, *values(node.condition))
            return choose(emit, condition, lambda: values(then)[0], lambda: values(otherwise)[0])
        case tree.Tuple():
            return operators.checked_tuple(emit, tuple(values(*node.items)))
        case tree.Slice():
            return slice(*values(node.low, node.high, node.step))
        case tree.Subscript():
            base = evaluate(emit, scope, node.base)
            indices = _indices(emit, scope, node)
            return (
                _item(emit, base, indices)
                if isinstance(base, tuple)
                else read(emit, _elements(emit, base, indices))
            )
        case tree.Attribute():
            return attribute(emit, values(node.base)[0], node.name)
        case tree.Call():
            return _call(emit, scope, node)
    raise AssertionError(f"unknown expression {node}")


def apply_operator(emit: Emitter, operator: str, left: Value, right: Value) -> Value:
    if operator == "@":
        return operators.matmul(emit, left, right)
    return operators.binary(emit, BINARY_KINDS[operator], left, right)


def look_up(emit: Emitter, scope: Scope, name: str) -> Value:
    if name in scope.variables:
        value = scope.variables[name]
        if isinstance(value, Unavailable):
            raise emit.error(value.message, value.hint)
        return value
    if found := scope.file.names.get(name):
        return _const(emit, found.node, found) if isinstance(found.node, tree.Const) else found
    if name in BUILTINS:
        return BUILTINS[name]
    if emit.in_prelude:
        return PRELUDE_ONLY[name]
    raise emit.error(
        f"`{name}` is not defined", suggest(name, (*scope.variables, *scope.file.names, *BUILTINS))
    )


def _const(emit: Emitter, node: tree.Const, found: Defined) -> Value:
    if node not in emit.consts:
        with inlining(emit, node), emit.into(Block()):
            value = evaluate(emit, Scope(found.file), node.value)
            if not _is_static(value):
                message = f"a `const` is a number, a type, a fn or a tuple of them, not {describe(value)}"
                raise emit.error(message, "a constant has no type until it is used: leave out `.to(…)`")
        emit.consts[node] = value
    return emit.consts[node]


def _is_static(value: Value) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_static, value))
    return isinstance(value, int | float | str | dtypes.DType | Defined) or (
        isinstance(value, Builtin) and value.name in BUILTINS
    )


def _short_circuit(emit: Emitter, scope: Scope, node: tree.Binary) -> Value:
    left = evaluate(emit, scope, node.left)
    emit.at(node)
    truth = as_condition(emit, left)
    if left is truth:  # on the side where it is the result, its value is known
        left = node.operator == "or"

    def right() -> Value:
        value = evaluate(emit, scope, node.right)
        return as_condition(emit, value) if shape_of(value) and isinstance(truth, SSAValue) else value

    sides = (right, lambda: left) if node.operator == "and" else (lambda: left, right)
    return choose(emit, truth, *sides)


def _compare(emit: Emitter, scope: Scope, node: tree.Comparison, left: Value, position: int) -> Value:
    """`a < b < c` is `a < b and b < c`; on tiles, by element."""
    right = evaluate(emit, scope, node.operands[position + 1])
    emit.at(node)
    holds = apply_operator(emit, node.operators[position], left, right)
    if position + 1 == len(node.operators):
        return holds
    return operators.binary(emit, "and", holds, _compare(emit, scope, node, right, position + 1))


def _indices(emit: Emitter, scope: Scope, node: tree.Subscript) -> tuple[Value, ...]:
    indices = tuple([evaluate(emit, scope, item) for item in node.indices])
    emit.at(node)
    if not indices:
        raise emit.error("there is no index between the brackets", "a tensor of rank 0 is indexed `x[()]`")
    if any(isinstance(item, tree.Tuple) and item.is_list for item in node.indices):
        raise emit.error("a list cannot be an index", "gather with an integer tile, such as `arange(n)`")
    return indices[0] if len(indices) == 1 and isinstance(indices[0], tuple) else indices


def _elements(emit: Emitter, base: Value, indices: tuple[Value, ...]) -> Elements:
    if not isinstance(base, Tensor | SSAValue):
        hint = (
            "pass compile-time parameters by keyword: `other(x, D=64)`" if isinstance(base, Defined) else None
        )
        hint = "its positions are the tile `m.index`" if isinstance(base, Range) else hint
        hint = "read an optional input under `if … is not None:`" if base is None else hint
        raise emit.error(f"{describe(base)} cannot be indexed", hint)
    return Elements(base, indices)


def elements_of(emit: Emitter, scope: Scope, node: tree.Subscript) -> Elements:
    """A subscript, without reading it."""
    base = evaluate(emit, scope, node.base)
    if isinstance(base, tuple):
        raise emit.error("the items of a tuple cannot be assigned to, loaded or stored")
    return _elements(emit, base, _indices(emit, scope, node))


def _item(emit: Emitter, items: tuple[Value, ...], indices: Sequence[Value]) -> Value:
    if len(indices) != 1:
        raise emit.error("a tuple takes one index")
    if isinstance(part := indices[0], slice):
        low, high = (
            x if x is None else as_constant_integer(emit, x, "a tuple's index")
            for x in (part.start, part.stop)
        )
        step = (
            1 if part.step is None else as_constant_integer(emit, part.step, "the step of a slice", least=1)
        )
        return items[low:high:step]
    position = as_constant_integer(emit, part, "a tuple's index")
    if not -len(items) <= position < len(items):
        raise emit.error(f"a tuple of {len(items)} has no item {position}")
    return items[position]


def _call(emit: Emitter, scope: Scope, node: tree.Call) -> Value:
    callee = evaluate(emit, scope, node.callee)
    arguments: list[Value] = []
    if isinstance(callee, Builtin) and callee.takes_elements:
        if not node.arguments or not isinstance(node.arguments[0], tree.Subscript):
            raise emit.error(f"the first argument of `{callee.name}` must be a subscript, such as `x[m, n]`")
        arguments.append(elements_of(emit, scope, node.arguments[0]))
    arguments += [evaluate(emit, scope, argument) for argument in node.arguments[len(arguments) :]]
    keywords = {keyword.name: evaluate(emit, scope, keyword.value) for keyword in node.keywords}
    emit.at(node)
    name = node.callee.name if isinstance(node.callee, tree.Name) else None
    if name in BUILTINS and name in scope.variables and not isinstance(callee, Builtin | Defined):
        hint = "a variable hides the built-in function of this name: rename the variable"
        raise emit.error(f"`{name}` is {describe(callee)} here, which cannot be called", hint)
    return call(emit, callee, arguments, keywords)
