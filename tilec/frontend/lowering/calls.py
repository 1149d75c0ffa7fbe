"""What all calls share: matching arguments to parameters, and the limits on inlining."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

from tilec.dtypes import DType
from tilec.errors import CompileError
from tilec.frontend import limits, tree
from tilec.frontend.files import Defined
from tilec.frontend.lowering.emitter import Emitter
from tilec.frontend.lowering.values import Builtin, Value, describe
from tilec.frontend.suggestions import suggest_keyword

_TOO_MANY_HINTS = {
    "max": "for the greater of two, write `maximum(a, b)`; to reduce, `max(x, axis=1)`",
    "min": "for the lesser of two, write `minimum(a, b)`; to reduce, `min(x, axis=1)`",
    "arange": "it counts from 0: write `start + arange(n)`",
}


def call(emit: Emitter, callee: Value, arguments: Sequence[Value], keywords: Mapping[str, Value]) -> Value:
    if isinstance(callee, Defined):
        return emit.inline(callee, arguments, keywords)
    if not isinstance(callee, Builtin):
        hint = f"convert with `x.to({callee})`" if isinstance(callee, DType) else None
        raise emit.error(f"{describe(callee)} cannot be called", hint)
    parameters = _parameters(callee.build)
    positional = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
    named = [p.name for p in parameters if p.kind is p.KEYWORD_ONLY]
    is_variadic = any(p.kind is p.VAR_POSITIONAL for p in parameters)
    if is_variadic and len(arguments) >= len(positional) and keywords.keys() <= set(named):
        return callee.build(emit, *arguments, **keywords)
    required = [p.name for p in parameters if p.default is p.empty and p.kind is not p.VAR_POSITIONAL]
    return callee.build(
        emit, **match_arguments(emit, callee.name, positional, named, required, arguments, keywords)
    )


@functools.lru_cache(maxsize=256)
def _parameters(build: Callable[..., Value]) -> list[inspect.Parameter]:
    return list(inspect.signature(build).parameters.values())[1:]


def match_arguments(
    emit: Emitter,
    callee: str,
    positional: Sequence[str],
    named: Collection[str],
    required: Collection[str],
    arguments: Sequence[Value],
    keywords: Mapping[str, Value],
) -> dict[str, Value]:
    """The arguments by name. `named` are the parameters that only a keyword can give."""
    usage = f"it is `{callee}({', '.join([*positional, *(f'{name}=' for name in named)])})`"
    matched = dict(zip(positional, arguments))
    for name, value in keywords.items():
        if name not in positional and name not in named:
            raise emit.error(
                f"`{callee}` has no parameter `{name}`", suggest_keyword(name, (*positional, *named)) or usage
            )
        if name in matched:
            raise emit.error(f"`{callee}` is given `{name}` twice", usage)
        matched[name] = value
    if len(arguments) > len(positional):
        counted = "1 argument" if len(positional) == 1 else f"{len(positional)} arguments"
        message = f"`{callee}` takes {counted} without a name, not {len(arguments)}"
        raise emit.error(message, _TOO_MANY_HINTS.get(callee, usage))
    for name in required:
        if name not in matched:
            raise emit.error(f"`{callee}` needs its argument `{name}`", usage)
    return matched


@contextlib.contextmanager
def inlining(emit: Emitter, definition: tree.Definition) -> Iterator[None]:
    """Around the lowering of a definition at the place where it is used."""
    if definition in emit.calls:
        circle = " uses ".join(
            f"`{d.name}`" for d in (*emit.calls[emit.calls.index(definition) :], definition)
        )
        hint = None if isinstance(definition, tree.Const) else "calls are inlined: write a loop instead"
        raise emit.error(f"`{definition.name}` is recursive: {circle}", hint)
    if len(emit.calls) > limits.NESTING and not emit.in_prelude:
        raise emit.error(f"inlining is {limits.TOO_DEEP}")
    site = emit.place
    emit.calls.append(definition)
    try:
        yield
    except CompileError as error:
        if error.place != site and "`, used at " not in (error.hint or ""):
            note = f"this is in `{definition.name}`, used at {site}"
            error.hint = f"{error.hint}; {note}" if error.hint else note
        raise
    finally:
        emit.calls.pop()
        emit.place = site
