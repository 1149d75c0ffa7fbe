"""Lets an editor see the values that lowering finds. A compile watches nothing."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import NamedTuple

from tilec.frontend import tree
from tilec.frontend.lowering.scope import Scope, Unavailable
from tilec.frontend.lowering.values import Value


class Seen(NamedTuple):
    """An expression's value, or that of the variable `name` as a block's first statement is reached."""

    kernel: str | None  # whose own text this is; None in a fn or a const
    node: tree.Node
    name: str | None
    value: Value


_SEEN: ContextVar[list[Seen] | None] = ContextVar("seen", default=None)


@contextlib.contextmanager
def watching() -> Iterator[list[Seen]]:
    """Lists what this thread's lowering sees, up to an error if there is one."""
    seen: list[Seen] = []
    token = _SEEN.set(seen)
    try:
        yield seen
    finally:
        _SEEN.reset(token)


def see_value(scope: Scope, node: tree.Expression, value: Value) -> None:
    if (seen := _SEEN.get()) is not None:
        seen.append(Seen(scope.kernel, node, None, value))


def see_variables(scope: Scope, first: tree.Statement) -> None:
    if (seen := _SEEN.get()) is not None:
        for name, value in scope.assigned.items():
            if not isinstance(value, Unavailable):
                seen.append(Seen(scope.kernel, first, name, value))


def seen_so_far() -> list[Seen]:
    """For a loop that is built again to take back what its wrong guess showed."""
    return _SEEN.get() or []
