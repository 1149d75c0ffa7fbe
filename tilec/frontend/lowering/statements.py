"""Runs statements."""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.dialects.builtin import StringAttr
from xdsl.ir import SSAValue

from tilec.dialects import tile
from tilec.dialects.syntax import place_of
from tilec.errors import ArgumentError
from tilec.frontend import tree
from tilec.frontend.lowering import loops, stages
from tilec.frontend.lowering.branches import BROKEN, RESULT, SKIPPING, branch
from tilec.frontend.lowering.constants import tune
from tilec.frontend.lowering.conversions import as_condition, materialize
from tilec.frontend.lowering.emitter import Emitter
from tilec.frontend.lowering.expressions import apply_operator, elements_of, evaluate
from tilec.frontend.lowering.hints import pin_choices
from tilec.frontend.lowering.indexing import read, write
from tilec.frontend.lowering.scope import Scope
from tilec.frontend.lowering.updates import updated
from tilec.frontend.lowering.values import Elements, Tensor, Tiles, Value, describe, shape_of
from tilec.frontend.lowering.watching import see_value, see_variables


def run_body(emit: Emitter, scope: Scope, body: Sequence[tree.Statement]) -> None:
    if body:
        see_variables(scope, body[0])
    for position, node in enumerate(body, 1):
        emit.at(node)
        if not isinstance(node, tree.If):
            _run(emit, scope, node)
        elif _if(emit, scope, node, body[position:]):
            return
        skipping = scope.variables.get(SKIPPING)
        if skipping is True:
            return
        if isinstance(skipping, SSAValue) and position < len(body):
            return _unless(emit, scope, skipping, body[position:])


def _jumps(body: tree.Body) -> bool:
    last = body[-1] if body else None
    return isinstance(last, tree.Return) or (isinstance(last, tree.Jump) and last.keyword != "pass")


def _unless(emit: Emitter, scope: Scope, skipping: SSAValue, rest: Sequence[tree.Statement]) -> None:
    def go_on(layer: Scope) -> None:
        layer.variables[SKIPPING] = False
        run_body(emit, layer, rest)

    branch(emit, scope, skipping, lambda layer: layer.bind(SKIPPING, True), go_on)


def _if(emit: Emitter, scope: Scope, node: tree.If, rest: Sequence[tree.Statement]) -> bool:
    """Says whether it has run `rest` too: if a side jumps, that goes on the other, with no flag to test."""
    condition = as_condition(emit, evaluate(emit, scope, node.condition))
    emit.at(node)
    if isinstance(condition, bool):
        run_body(emit, scope, node.then if condition else node.otherwise)
        return False
    then, otherwise = sides = node.then, node.otherwise
    if takes_rest := any(map(_jumps, sides)):
        then, otherwise = (side if _jumps(side) else [*side, *rest] for side in sides)
    branch(emit, scope, condition, lambda s: run_body(emit, s, then), lambda s: run_body(emit, s, otherwise))
    return takes_rest


def _run(emit: Emitter, scope: Scope, node: tree.Statement) -> None:
    match node:
        case tree.Evaluate(value=tree.Literal(value=str())) | tree.Jump(keyword="pass"):
            pass
        case tree.Evaluate():
            value = evaluate(emit, scope, node.value)
            if not isinstance(node.value, tree.Call | tree.Conditional | tree.Binary) and value is not ...:
                raise emit.error(
                    "this value is not used", "assign it to a name or to a tensor's elements, with `=`"
                )
        case tree.Assign():
            value = evaluate(emit, scope, node.value)
            for target in node.targets:
                _assign(emit, scope, target, value)
        case tree.Update():
            _update(emit, scope, node)
        case tree.For():
            sequence = evaluate(emit, scope, node.head.value)
            if isinstance(sequence, Tiles):
                emit.need_stage("a loop over `tiles`")
            loop = loops.unrolled_loop if isinstance(sequence, tuple) else loops.for_loop
            loop(emit, scope, node, sequence, lambda layer: run_body(emit, layer, node.body))
        case tree.While(condition=test):
            emit.need_stage("`while`")
            loops.while_loop(
                emit, scope, node, lambda s: evaluate(emit, s, test), lambda s: run_body(emit, s, node.body)
            )
        case tree.Jump():
            _jump(emit, scope, node.keyword)
        case tree.Return():
            _return(emit, scope, node)
        case tree.Hint():
            pin_choices(emit, scope, node)
        case tree.Check():
            _check(emit, scope, node)
        case _:
            _run_kernel_statement(emit, scope, node)


def _run_kernel_statement(emit: Emitter, scope: Scope, node: tree.Statement) -> None:
    keyword = type(node).__name__.lower()
    if scope.kernel is None or emit.in_stage:
        hint = (
            "name every axis in one `grid`, or loop with `for`"
            if keyword == "grid" and scope.kernel
            else None
        )
        raise emit.error(
            f"`{keyword}` belongs in a kernel's own body, not in a {'grid' if scope.kernel else 'fn'}", hint
        )
    match node:
        case tree.Grid():
            stages.grid(emit, scope, node, lambda layer: run_body(emit, layer, node.body))
        case tree.Temp():
            dtype, shape = stages.tensor_type(emit, scope, node.element, node.shape)
            emit.at(node)
            tensor = stages.temp(emit, node.name, dtype, shape)
            if node.fill is not None:
                stages.fill(emit, scope.kernel, tensor, evaluate(emit, scope, node.fill))
            scope.bind(node.name, tensor)
        case tree.Tune():
            tune(emit, scope, node)
        case tree.Example() if len(emit.calls) == 1:  # a callee's example means nothing to its caller
            for binding in node.values:
                emit.example.append((binding, evaluate(emit, scope, binding.value)))


def _assign(emit: Emitter, scope: Scope, target: tree.Expression, value: Value) -> None:
    emit.at(target)
    if isinstance(target, tree.Subscript):
        _write(emit, scope, target, elements_of(emit, scope, target), value)
    elif isinstance(target, tree.Tuple):
        if not isinstance(value, tuple) or len(value) != len(target.items):
            raise emit.error(f"cannot unpack {describe(value)} into {len(target.items)} targets")
        for item, part in zip(target.items, value):
            _assign(emit, scope, item, part)
    elif isinstance(target, tree.Name):
        _warn_of_renaming(emit, scope, target.name)
        _name_temp(emit, target.name, value)
        scope.bind(target.name, value)
        see_value(scope, target, value)


def _write(emit: Emitter, scope: Scope, target: tree.Subscript, elements: Elements, value: Value) -> None:
    if isinstance(target.base, tree.Name) and isinstance(elements.base, SSAValue):
        scope.bind(target.base.name, updated(emit, elements, value))
    else:
        write(emit, elements, value)


def _name_temp(emit: Emitter, name: str, value: Value) -> None:
    """After `h = matmul(x, w)`, messages speak of `h`, and not of the callee's `c`."""
    if isinstance(value, Tensor) and isinstance(temp := value.memory.owner, tile.TempOp):
        made = place_of(temp)
        if made and (made.file, made.line) == (emit.place.file, emit.place.line):
            temp.label = StringAttr(name)


def _warn_of_renaming(emit: Emitter, scope: Scope, name: str) -> None:
    old = scope.variables.get(name) if scope.kernel else None
    if isinstance(old, Tensor) and old.access == "out" and old.memory.first_use is None:
        remedy = f"index it, `{name}[…] = …`" if emit.in_stage else f"pass it, `other(x, result={name})`"
        emit.warn(f"this gives the name `{name}` a new meaning; to write the `out` tensor, {remedy}")


def _update(emit: Emitter, scope: Scope, node: tree.Update) -> None:
    elements = elements_of(emit, scope, node.target) if isinstance(node.target, tree.Subscript) else None
    old = read(emit, elements) if elements else evaluate(emit, scope, node.target)
    value = evaluate(emit, scope, node.value)
    emit.at(node)
    emit.count_step()
    new = apply_operator(emit, node.operator, old, value)
    emit.at(node.target)
    if elements and isinstance(node.target, tree.Subscript):
        _write(emit, scope, node.target, elements, new)
    else:
        _assign(emit, scope, node.target, new)


def _jump(emit: Emitter, scope: Scope, keyword: str) -> None:
    if not scope.in_loop:
        hint = "to skip an iteration of a grid, put its statements under `if`" if emit.in_stage else None
        raise emit.error(f"`{keyword}` must be inside a `for` or a `while`", hint)
    scope.variables[SKIPPING] = True
    if keyword == "break":
        emit.need_stage("`break`")
        scope.variables[BROKEN] = True


def _return(emit: Emitter, scope: Scope, node: tree.Return) -> None:
    if scope.kernel is not None:
        raise emit.error(
            "a kernel has no `return`", "its results are its `out` tensors; to skip work, use `if`"
        )
    if scope.in_loop:
        raise emit.error(
            "`return` cannot be inside a loop", "assign the result, `break`, and return after it"
        )
    scope.variables[RESULT] = node.value and evaluate(emit, scope, node.value)
    scope.variables[SKIPPING] = True


def _check(emit: Emitter, scope: Scope, node: tree.Check) -> None:
    is_requirement = node.keyword == "require"
    if is_requirement == emit.in_stage:
        where, other = ("outside grids", "assert") if is_requirement else ("inside a grid", "require")
        raise emit.error(f"`{node.keyword}` belongs {where}", f"here, write `{other}`")
    value = evaluate(emit, scope, node.condition)
    if shape_of(value):
        raise emit.error(f"a condition must be a scalar, not {describe(value)}", "write `assert all(c)`")
    holds = as_condition(emit, value)
    default = "the arguments do not meet this requirement" if is_requirement else "the condition is false"
    message = evaluate(emit, scope, node.message) if node.message else default
    if not isinstance(message, str):
        raise emit.error(f"the message must be a string, not {describe(message)}")
    emit.at(node)
    if is_requirement:
        require(emit, holds, message)
    elif holds is not True:
        emit.add(tile.AssertOp(materialize(emit, holds), message))


def require(emit: Emitter, holds: bool | SSAValue, message: str) -> None:
    if holds is False and not emit.regions:  # said now, before what it guards against can fail to compile
        raise ArgumentError(message, emit.place)
    if holds is not True:
        emit.add(tile.RequireOp(materialize(emit, holds), message))
