"""Compile-time parameters and `tune` constants: between the caller's plain data and the frontend's values."""

from __future__ import annotations

import numpy as np
from xdsl.ir import SSAValue

from tilec import dtypes
from tilec.abi.signature import Constant
from tilec.errors import ArgumentError
from tilec.frontend import limits, tree
from tilec.frontend.files import Defined
from tilec.frontend.folding import Number
from tilec.frontend.functions import constant_for, lent_function
from tilec.frontend.library import BUILTINS
from tilec.frontend.lowering.conversions import as_constant_integer
from tilec.frontend.lowering.emitter import Emitter
from tilec.frontend.lowering.expressions import evaluate, look_up
from tilec.frontend.lowering.scope import Scope
from tilec.frontend.lowering.values import Builtin, Value, describe, is_function
from tilec.frontend.suggestions import suggest


def kind_of(emit: Emitter, value: Value) -> str:
    if isinstance(value, Number):
        return "a truth value" if isinstance(value, bool) else "a number"
    if isinstance(value, dtypes.DType):
        return "a type"
    if is_function(value):
        return "a fn"
    raise emit.error(f"expected a type, a number, a truth value or a fn, not {describe(value)}")


def to_constant(emit: Emitter, scope: Scope, value: Value) -> Constant:
    kind_of(emit, value)
    if isinstance(value, Number):
        return value
    if isinstance(value, Defined):  # by the name under which this file imports it, if it does
        names = (name for name, found in scope.file.names.items() if found == value)
        return constant_for(value) or next(names, value.node.name)
    assert isinstance(value, dtypes.DType | Builtin)
    return value.name


def from_constant(emit: Emitter, scope: Scope, name: str, given: Constant, default: Value) -> Value:
    """The value of an override, which must be of the default's kind."""
    kind = kind_of(emit, default)
    value = given.item() if isinstance(given, np.generic) else given
    problem = (
        f"`{name}` must be {kind}, not {given!r}"
        if _is_small(value)
        else f"`{name}` has more than {limits.CONSTANT_BITS} bits"
    )
    hint = None
    if isinstance(default, Number) and isinstance(value, Number) and _is_small(value):
        if isinstance(default, bool) and value in (0, 1):
            return bool(value)
        if not isinstance(default, bool) and not isinstance(value, bool):
            return float(value) if isinstance(default, float) else value
    elif isinstance(default, dtypes.DType) and isinstance(value, str):
        if value in dtypes.BY_NAME:
            return dtypes.BY_NAME[value]
        hint = suggest(value, dtypes.BY_NAME) or f"the types are {', '.join(dtypes.BY_NAME)}"
    elif is_function(default) and isinstance(value, str):
        if value == to_constant(emit, scope, default):
            return default
        if lent := lent_function(value):
            return lent
        known = (*scope.file.names, *BUILTINS)
        if value in known and is_function(found := look_up(emit, Scope(scope.file), value)):
            return found
        hint = suggest(value, set(known) - {value}, habits=False)
    raise ArgumentError(problem, emit.place, hint)


def _is_small(value: object) -> bool:
    return not isinstance(value, int) or value.bit_length() <= limits.CONSTANT_BITS


def tune(emit: Emitter, scope: Scope, node: tree.Tune) -> None:
    choices = evaluate(emit, scope, node.choices)
    if not isinstance(choices, tuple) or not choices:
        raise emit.error("expected the values that tuning may try, such as `(64, 128, 256)`")
    listed = tuple(to_constant(emit, scope, choice) for choice in choices)
    default = evaluate(emit, scope, node.default)
    kind = kind_of(emit, default)
    for choice in choices:
        if kind_of(emit, choice) != kind:
            raise emit.error(f"`{node.name}` is {kind}, but tuning would try {describe(choice)}")
    emit.at(node)
    if node.name in scope.passed_tunes:
        scope.bind(node.name, passed_constant(emit, node.name, scope.passed_tunes[node.name], default))
        return
    emit.tunables.setdefault(node.name, listed)
    given = emit.overrides.get(node.name)
    scope.bind(node.name, default if given is None else from_constant(emit, scope, node.name, given, default))


def passed_constant(emit: Emitter, name: str, value: Value, default: Value) -> Value:
    """A compile-time argument from one kernel to another."""
    if isinstance(value, SSAValue):
        value = as_constant_integer(emit, value, f"`{name}`")
    if kind_of(emit, value) != kind_of(emit, default):
        raise emit.error(f"`{name}` must be {kind_of(emit, default)}, not {describe(value)}")
    return value
