"""A `fn` of one loaded file, as a compile-time argument of another file's kernel."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NoReturn, Self

from tilec.errors import ArgumentError

if TYPE_CHECKING:
    from tilec.frontend.files import Defined

_LENT: dict[str, Function] = {}


class Function(str):
    """Public. What `kernels.gelu` gives for a `fn`.

    Constants are plain data, so it is a string: the name, and a digest of the source that keeps caches right.
    """

    __module__ = "tilec"  # which pickles name
    _origin: tuple[str, str, Mapping[str, str], str]
    _defined: Defined | None

    def __new__(cls, name: str, file: str, sources: Mapping[str, str], digest: str) -> Self:
        function = super().__new__(cls, f"{name}@{digest[:16]}")
        if file.startswith("<"):  # the kernel's own text may go by the same name
            sources = {f"<{function}>" if each == file else each: text for each, text in sources.items()}
            file = f"<{function}>"
        function._origin, function._defined = (name, file, sources, digest), None
        _LENT.setdefault(str(function), function)
        return function

    def __reduce__(self) -> tuple[Any, ...]:
        return Function, self._origin

    def __call__(self, *arguments: object, **keywords: object) -> NoReturn:
        name = self._origin[0]
        raise ArgumentError(
            f"`{name}` is a fn, not a kernel", hint=f"a kernel can take it, as in `act=kernels.{name}`"
        )


def lent_function(constant: str) -> Defined | None:
    from tilec.frontend.files import Loader  # imports lark, which a warm start does without

    if (function := _LENT.get(constant)) and function._defined is None:
        name, file, sources, _ = function._origin
        function._defined = Loader(sources).load(file, sources[file]).names[name]
    return function._defined if function else None


def constant_for(defined: Defined) -> str | None:
    return next((constant for constant, function in _LENT.items() if function._defined is defined), None)


def lent_source(file: str) -> str:
    """The latest text of that name, or none."""
    texts = (function._origin[2] for function in reversed(_LENT.values()))
    return next((sources[file] for sources in texts if file in sources), "")
